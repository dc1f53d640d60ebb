"""Deny and ask rules bind what a command starts by way of a launcher, a git alias or text that is fed to a shell."""

import json
import subprocess

import pytest

from sandbox import Sandbox
from tests.shell.helpers import lines

RULES = json.dumps({"deny": [{"bash": "git push"}, {"bash": "npm publish"}, {"bash": "yarn publish"}, {"bash": "rm"}]})


@pytest.mark.parametrize(
    "command",
    lines(r"""
        setarch i686 -R git push
        setarch -R git push
        linux32 git push
        sg staff 'cd a; git push'
        sg staff -c 'git push'
        runuser -u me -- git push
        setpriv --reuid 1000 --regid 1000 --clear-groups git push
        unshare -S 0 -r git push
        choom -n 5 -- git push
        chrt -T 5 -d 0 git push
        runcon -t a_t git push
        chroot --userspec me / git push
        nice --new-flag value git push
        ifne git push
        pee cat 'git push'
        lckdo lock git push
        parallel -j 2 git push ::: a b
        parallel git {} ::: status push
        parallel ::: ls 'git push'
        parallel ::: git ::: push
        parallel -- ls 'git push'
        ls | parallel 'cd {} && git push'
        corepack npm@10 publish
        npx npm@latest publish
        npm --registry https://example.com exec -- git push
        pnpm -C web npm publish
        bun run rm a
        yarn workspace web publish
        yarn workspaces foreach -A npm publish
        uv run --index https://example.com git push
        conda run -p ./env git push
        conda run --no-such-flag value git push
        rustup +nightly run stable git push
        cargo watch -s 'git push'
        go run example.com/cmd/rm@v1 a
        bundle exec --gemfile Other git push
        pyenv exec git push
        nvm exec 20 npm publish
        fnm exec --using=20 npm publish
        volta run --node 20 npm publish
        mise x node@20 -- npm publish
        rvm 3.3 do git push
        tmux new -d -s job 'git push'
        timeout 5 linux64 corepack npm publish
        /usr/libexec/git-core/git-push origin
        "$(git --exec-path)"/git-push
        git -c alias.up=push up
        git -c Alias.UP='push -f' -C lib Up
        git -c alias.a=b -c alias.b=push a
        git -c alias.g='!git' g push
        git -c alias.f='!f() { git push; }; f' f
        git config alias.up push && git up
        echo git push | sh
        echo -e 'ls\ngit push' | bash -s
        printf '%s\n' ls 'git push' | bash
        printf 'git %s' push | tee log | env bash
        { echo ls; echo 'git push'; } | (cd a; bash)
        cat <<'E' | sh⏎git push⏎E
        timeout 5 bash <<E⏎git push⏎E
        linux64 bash <<< 'git push'
        { bash; } <<< 'git push'
        bash /dev/stdin <<< 'git push'
        bash <(echo git push)
        bash < <(echo git push)
        source <(echo git push)
        eval "$(echo git push)"
        echo 'git push' | xargs -I{} sh -c {}
        echo 'git push' | parallel
        echo 'git push' | at now + 1 minute
        echo "echo 'git push' | sh" | sh
    """),
)
def test_a_deny_rule_binds_what_a_command_may_start(project, command):
    verdict = project.use(RULES).bash(command)
    assert (verdict.action, verdict.rule and verdict.rule.file) == ("deny", str(project.file))


@pytest.mark.parametrize(
    "command",
    lines(r"""
        linux64 echo git push
        uv run --frozen echo git push
        pnpm rm lodash
        pnpm --filter web rm lodash
        yarn add rm
        go run . rm
        python -m venv rm
        parallel echo git push ::: a
        git -c alias.status=push status
        git -c alias.a=b -c alias.b=a a
        echo 'git push'; ls | bash
        { echo 'git push'; ls | bash; } | cat
        echo 'git push' | bash script.sh
        echo 'git push' | bash -c "grep $x"
        echo 'git push' | source ./env.sh
        echo "it's" | bash
    """),
)
def test_text_that_is_not_run_is_not_denied(project, command):
    assert project.use(RULES).bash(command).action != "deny"


def test_a_guess_takes_nothing_from_an_allow_rule_and_gets_no_secret(project):
    project.use("{allow: [{bash: pnpm}], ask: [{bash: gh, with: {env: [TOKEN]}}]}")
    assert project.bash("pnpm curl example.com").action == "allow"
    verdict = project.bash("pnpm gh")
    assert (verdict.action, verdict.access.env) == ("ask", ())


def test_a_launcher_that_may_turn_out_to_run_a_denied_command_is_not_allowed(project):
    project.use("{allow: [{bash: parallel}], deny: [{bash: git push}]}")
    assert [project.bash(f"ls | parallel {program}").action for program in ("gzip", "git")] == ["allow", "preview"]


@pytest.mark.parametrize(
    ("rule", "command", "matches"),
    [
        ("git branch -D", "git branch --force --delete a", True),
        ("git branch -D", "git branch -fd a", True),
        ("git branch -D", "git branch -D a", True),
        ("git branch -D", "git branch -d a", False),
        ("git branch --delete --force", "git branch -D a", True),
        ("git branch -d", "git branch -D a", True),
        ("git branch -M", "git branch -m -f a", True),
        ("git push --delete", "git push origin :old", True),
        ("git push --delete", "git push origin a:b", False),
        ("git worktree remove --force", "git worktree remove -f a", True),
        ("npm install -g", "npm i --global a", True),
        ("docker rm --force", "docker rm -f a", True),
    ],
)
def test_flags_that_mean_the_same_match_each_other(project, rule, command, matches):
    assert (project.use(json.dumps({"deny": [{"bash": rule}]})).bash(command).action == "deny") is matches


def test_the_aliases_of_a_repository_are_seen_through_as_they_change(workspace, tmp_path):
    (tmp_path / "policy.yaml").write_text(RULES)
    for folder in (workspace, workspace / "lib"):
        subprocess.run(["git", "init", "-q", folder], check=True)

    with Sandbox(workspace, policy=tmp_path / "policy.yaml", backend="bubblewrap") as box:

        def denied(command):
            return box.check("bash", {"command": command}).action == "deny"

        assert not denied("git up")
        for folder, name, value in ((".", "up", "push -u"), (".", "ship", "!make && git up"), ("lib", "out", "push")):
            subprocess.run(["git", "-C", workspace / folder, "config", f"alias.{name}", value], check=True)
        assert all(map(denied, ["git up", "linux64 git ship", "git -C lib out", "cd lib && git out"]))
        assert not denied("git out")
