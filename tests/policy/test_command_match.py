import json
import random

import pytest

from sandbox import shell
from sandbox.policy.command_rules import CommandMatcher


def denying(project, rule, **more):
    return project.use(json.dumps({"deny": [{"bash": rule, **more}]}))


@pytest.mark.parametrize(
    ("rule", "command"),
    [
        ("git push --force", "git push upstream feature --force"),
        ("git push --force", "git push -f"),
        ("git push --force", "git push -uf origin main"),
        ("git push --force", "git push origin +main"),
        ("git push --force", "git --no-pager -C lib -c a=b push --force"),
        ("git push --force", "/usr/bin/git push --force"),
        ("git push --force", "g''it pu\"sh\" \\-\\-force"),
        ("git push --force", "git push --{force,tags}"),
        ("git push -f", "git push --force"),
        ("git push main", "git push origin main"),
        ("git push origin main", "git push origin +HEAD:refs/heads/main"),
        ("git push", "git --namespace a push"),
        ("cargo publish", "cargo +nightly publish"),
        ("npm publish", "npm pub"),
        ("pip install", "pip3.12 install a"),
        ("docker compose down -v", "docker compose down --volumes"),
        ("git commit --no-verify", "git commit -nm 'a message'"),
        ("git commit --no-verify", "git commit --no-verif"),
        ("git reset", "make build; (cd lib && git reset --hard)"),
        ("git reset", "echo $(git reset)"),
        ("git reset", "echo ${unset:-`git reset`}"),
        ("git reset", "timeout 5 env A=1 nice git reset"),
        ("git reset", "bash -c 'git reset'"),
        ("git reset", "ls | xargs git reset"),
        ("git reset", "for i in 1 2; do git reset; done"),
        ("git reset", "undo() { git reset; }; undo"),
        ("git reset", "git reset\necho 'unclosed"),
        ("rm -rf", "rm -r -f out"),
        ("rm -rf", "rm out --force --recursive"),
        ("rm -r -f", "find . -type d -exec /usr/bin/rm -vfR {} +"),
        ("rm -r data", "rm -rf ./data/"),
        ("rm -r data", "rm -rf data/*"),
        ("rm *.db", "rm -f notes.txt main.db"),
        ("find -delete", "find . -name '*.o' -delete"),
        ("curl -X POST", "curl https://example.com -XPOST"),
        ("kubectl delete --namespace=prod", "kubectl --namespace prod delete pod web"),
        ("kubectl delete --namespace prod", "kubectl delete pod web --namespace=prod"),
        ("terraform apply -auto-approve", "terraform -chdir=infra apply -auto-approve=true"),
        ("./deploy.sh", "scripts/../deploy.sh prod"),
        ("scripts/*", "./scripts/release"),
        ("python*", "python3.12 -V"),
        ("npm run deploy*", "npm run deploy:prod"),
        ("mytool wipe", "mytool --profile x wipe"),
        ("*", "ls"),
        ("*", "$anything"),
        ("*", "echo 'unclosed"),
        ("npm publish", "npm --some-new-option https://example.com publish"),
        ("true", "true"),
        ("make cafe\u0301", "make caf\xe9"),
        ("make\xa0caf\xe9", "make cafe\u0301"),
    ],
)
def test_a_deny_rule_matches_however_the_command_is_spelled(project, rule, command):
    verdict = denying(project, rule).bash(command)
    assert (verdict.action, verdict.rule.text) == ("deny", f"bash: {rule}")


@pytest.mark.parametrize(
    ("rule", "command"),
    [
        ("git push -f", "git push origin hot-fix"),
        ("git push --force", "git push --force-with-lease"),
        ("git push --force-with-lease", "git push --force"),
        ("git push --force", "git fetch --force && git push"),
        ("git push", "git stash push"),
        ("git push", "git --no-pager stash push"),
        ("npm publish", "npm --silent run publish"),
        ("git push", "git log --grep push"),
        ("git push", "echo git push"),
        ("git push", "git commit -m 'git push'"),
        ("git push", "cat <<'END'\ngit push\nEND"),
        ("git commit -n", "git commit -m'no thanks'"),
        ("git commit --allow-empty", "git commit --all"),
        ("rm -rf", "rm -r out"),
        ("rm -rf", "rm -- -rf"),
        ("rm", "rmdir out"),
        ("rm '*'", "rm file"),
        ("find -delete", "find . -depth -ls"),
        ("scripts/*", "ls"),
        ("scripts/*", "./tools/release"),
    ],
)
def test_a_deny_rule_leaves_other_commands_alone(project, rule, command):
    assert denying(project, rule).bash(command).action != "deny"


@pytest.mark.parametrize(
    "command",
    [
        "sudo ls",
        "echo y | /usr/bin/sudo -u root id",
        "rm -rf /",
        "rm -fr //",
        "rm -rf /*",
        "cd / && rm -rf *",
        "rm -rf ~",
        "rm -rf ~/*",
        'rm -rf "${HOME}/"',
        "mkfs.ext4 /dev/vdb",
        "dd if=/dev/zero of=/dev/vda",
        "echo x > /dev/nvme0n1",
        "cat image | tee /dev/sdb",
    ],
)
def test_the_default_policy_denies_what_is_never_right_and_says_what_to_do(project, command):
    verdict = project.bash(command)
    assert verdict.action == "deny"
    assert verdict.rule.file.endswith("default.yaml")
    assert verdict.reason.count(".") >= 2


@pytest.mark.parametrize(
    "command",
    ["rm -rf build /tmp/x", "rm -rf ./*", "rm -rf ~/x", "man sudo", "echo x > /dev/stderr", "ls | tee /dev/null"],
)
def test_the_default_policy_does_not_deny_their_neighbours(project, command):
    assert project.bash(command).action != "deny"


def test_an_exception_to_a_deny_rule_spares_only_its_leading_words(project):
    denying(project, "git push", **{"except": ["git push fork"]})
    assert project.bash("git push fork main").action == "ask"
    assert project.bash("git push origin fork").action == "deny"
    assert project.bash("git push fork && git push").action == "deny"


def test_an_exception_to_an_allow_rule_takes_away_every_spelling(project):
    project.use("allow: [{bash: git, except: [git reset --hard]}]")
    assert project.bash("git reset").action == "allow"
    assert project.bash("git -C . reset HEAD~ --hard").action == "ask"


@pytest.mark.parametrize("section", ["allow", "deny"])
def test_the_index_finds_exactly_the_rules_that_trying_each_one_finds(project, section):
    pick = random.Random(7)
    programs = ["git", "rm", "tool", "./tool"]
    words = ["push", "run", "a", "ab", "a/b", "./a", "-f", "-rf", "--force", "--forc", "--name=a", "--name", "-n"]
    rules = {
        " ".join(
            [pick.choice([*programs, "t*", "*l", "*"]), *pick.sample([*words, "*", "a*", "*b"], pick.randint(1, 2))]
        )
        for _ in range(200)
    }
    book = project.use(json.dumps({section: [{"bash": rule} for rule in sorted(rules)]})).policy.book
    matchers = [CommandMatcher.of(active, project.home) for active in book.by_kind["bash"] if active.action == section]
    hits = 0
    for _ in range(150):
        text = " ".join([pick.choice(programs), *pick.sample(words, pick.randint(0, 4))])
        command = shell.analyse(text, project.workspace, project.home).commands[0]
        allowed = [matcher.active for matcher in book.commands.allowing(command)]
        found = allowed if section == "allow" else book.commands.guarding(command)[0]
        assert found == [matcher.active for matcher in matchers if matcher.match(command).name == "YES"], text
        hits += bool(found)
    assert hits > 50
