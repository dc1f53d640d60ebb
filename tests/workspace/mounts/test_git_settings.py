"""git in a lane obeys the user's settings, at every level, in a preview as in the write lane."""

import pytest

from sandbox.workspace.git import config_variables
from tests.support import Person, bash, on_each_backend, write

COMMIT = "git commit -q --allow-empty -m inside"
HOOK = "printf '#!/bin/sh\\necho hook says no >&2; exit 1\\n' > {0}; chmod +x {0}"
in_both_lanes = pytest.mark.parametrize("direct", [False, True])

HOOKS = {
    "global": "git config --global core.hooksPath '~/hooks'",
    "global, through a link": "ln -s hooks ~/linked; git config --global core.hooksPath ~/linked",
    "the repository's, in the home folder": "ln -s hooks ~/linked; git config core.hooksPath '~/linked'",
    "a link": "ln -s ~/hooks/pre-commit .git/hooks/",
    "included by folder": """
        git config -f ~/work core.hooksPath ~/hooks; git config --global "includeIf.gitdir:$PWD/.path" work
    """,
    "included by the repository": "git config -f ~/work core.hooksPath ~/hooks; git config include.path ~/work",
}


@pytest.mark.parametrize("setup", HOOKS.values(), ids=HOOKS)
def test_a_hook_runs_wherever_it_is_configured(open_box, repo, host, setup):
    host(f"mkdir ~/hooks; {HOOK.format('~/hooks/pre-commit')}\n{setup}")
    box = open_box(Person(True))
    for direct in (False, True):
        result = bash(box, COMMIT, direct=direct)
        assert (result.exit_code, result.stderr) == (1, "hook says no\n")


def test_git_keeps_what_the_user_told_it_never_to_expire(open_box, repo, host):
    host("git config --global gc.reflogExpire never; git config --global gc.reflogExpireUnreachable never")
    host("GIT_COMMITTER_DATE=2001-01-01T00:00 git commit -q --allow-empty -m precious")
    host("git commit -q --amend --allow-empty -m amended")
    assert "precious" in bash(open_box(Person(True)), "git gc -q; git reflog", direct=True).stdout


def test_a_hook_of_the_systems_settings_runs(open_box, repo, host, home, monkeypatch):
    host(f"mkdir ~/hooks; {HOOK.format('~/hooks/pre-commit')}; git config -f ~/system core.hooksPath ~/hooks")
    monkeypatch.setenv("GIT_CONFIG_SYSTEM", str(home / "system"))
    monkeypatch.delenv("GIT_CONFIG_NOSYSTEM", raising=False)
    assert bash(open_box(Person(True)), COMMIT).stderr == "hook says no\n"


def test_settings_in_the_environment_beat_the_repositorys_and_bring_no_credential(open_box, repo, host, monkeypatch):
    host(f"mkdir ~/hooks; {HOOK.format('~/hooks/pre-commit')}; git config core.hooksPath none")
    settings = [
        ("Core.HooksPath", "~/hooks"),
        ("http.extraHeader", "marker"),
        ("url.https://a:marker@b.insteadOf", "c"),
    ]
    for name, value in config_variables(settings).items():
        monkeypatch.setenv(name, value)
    box = open_box(Person(True))
    for direct in (False, True):
        assert bash(box, COMMIT, direct=direct).stderr == "hook says no\n"
        assert "marker" not in bash(box, "env; git config --list", direct=direct).stdout


@on_each_backend
@pytest.mark.slow
def test_hooks_that_are_set_up_meanwhile_run_and_stay_read_only(open_box, backend, repo, host, home):
    box = open_box(Person(True), backend=backend)
    assert bash(box, COMMIT, direct=True).exit_code == 0
    host(f"mkdir ~/hooks; {HOOK.format('~/hooks/pre-commit')}; echo marker > ~/hooks/.env; {HOOKS['global']}")
    write(repo / "try.sh", f"{COMMIT}; cat ~/hooks/.env; touch ~/hooks/x")
    result = bash(box, "sh try.sh", direct=True)
    assert "hook says no" in result.stderr and "Read-only" in result.stderr and "marker" not in result.output


def test_a_repository_cannot_have_just_any_folder_shown_as_its_hooks(open_lanes, repo, host, home):
    host(
        "mkdir ~/diary; echo marker > ~/diary/day; git config core.hooksPath ~/diary; "
        "ln -s ~/diary/day .git/hooks/pre-push"
    )
    host("git config commit.template ~/diary/day; git config filter.a.clean 'sh ~/diary/day'")
    assert "marker" not in open_lanes().read(f"cat {home}/diary/day; grep -rh marker /sandbox/git").out


def test_a_file_that_the_repository_includes_cannot_have_another_copied(open_lanes, repo, host):
    host("echo marker > ~/diary; git config -f ~/more commit.template ~/diary; git config include.path ~/more")
    assert open_lanes().read("grep -rh marker /sandbox/git").out == ""


@pytest.mark.parametrize(
    ("setup", "runs"), [("global", True), ("a link", False), ("included by the repository", False)]
)
def test_where_outside_paths_are_denied_only_the_user_can_name_hooks_there(open_box, repo, host, setup, runs):
    host(f"mkdir ~/hooks; {HOOK.format('~/hooks/pre-commit')}\n{HOOKS[setup]}")
    output = bash(open_box(Person(True), "defaults: {outside: deny}"), COMMIT).output
    assert ("hook says no" in output, "could not run these hooks" in output) == (runs, not runs)


def test_a_file_of_the_users_that_leads_through_the_workspace_is_not_copied(open_lanes, repo, host):
    host("""
        echo marker > ~/diary; ln -s ~/diary planted; ln -s $PWD/planted ~/message
        git config --global commit.template ~/message; git config --global core.excludesFile ~/message
    """)
    assert open_lanes().read("grep -rh marker /sandbox/git").out == ""


def test_a_hook_that_a_rule_hides_is_not_skipped_in_silence(open_box, repo, host):
    host(f"mkdir ~/hooks; {HOOK.format('~/hooks/pre-commit')}; {HOOKS['global']}")
    result = bash(open_box(Person(True), "deny: [{read: ~/hooks}]"), COMMIT)
    assert "could not run these hooks" in result.output and "hooks/pre-commit" in result.output


@in_both_lanes
def test_conditions_hold_in_nested_repositories_and_after_a_change_of_branch(open_box, repo, host, direct):
    host("""
        git init -q client; ln -s $PWD ~/code; git init -q other; git -C other remote add o https://example.com/a/b
        for name in client release remote; do git config -f ~/$name user.email $name@example.com; done
        git config --global 'includeIf.gitdir:~/code/client/.path' client
        git config --global 'includeIf.onbranch:release/**.path' '~/release'
        git config --global 'includeIf.hasconfig:remote.*.url:https://example.com/**.path' remote
    """)
    script = (
        "for r in . client other; do git -C $r config user.email; done; git switch -qc release/1; git config user.email"
    )
    result = bash(open_box(Person(True)), script, direct=direct)
    assert result.stdout.replace("@example.com", "").split() == ["test", "client", "remote", "release"]


@in_both_lanes
@pytest.mark.slow
def test_the_users_attributes_filters_and_templates_apply(open_box, repo, host, direct):
    host(f"""
        mkdir -p ~/tools ~/template/hooks; printf '#!/bin/sh\\ntr a-z A-Z\\n' > ~/tools/up; chmod +x ~/tools/up
        echo '*.up filter=up' > ~/attributes; echo shout > a.up; {HOOK.format("~/template/hooks/pre-commit")}
        git config --global core.attributesFile '~/attributes'; git config --global filter.up.clean ~/tools/up
        git config --global init.templateDir '~/template'; git config --global alias.staged 'show :a.up'
    """)
    result = bash(
        open_box(Person(True)), f"git add a.up; git staged; git init -q /tmp/r; cd /tmp/r; {COMMIT}", direct=direct
    )
    assert (result.stdout, result.stderr) == ("SHOUT\n", "hook says no\n")


def test_no_credential_of_the_users_reaches_a_lane(open_lanes, repo, host):
    host("""
        git config --global url.https://me:marker@example.com/.insteadOf https://example.com/
        git config --global alias.api '!curl -H "Authorization: token marker" example.com'
        git config --global alias.env '!API_TOKEN=marker deploy'; git config --global github.token marker
        git config -f ~/more http.extraHeader 'X: marker'; git config --global includeIf.onbranch:main.path more
    """)
    assert open_lanes().read("grep -r marker /sandbox/git; git config user.name").out == "Test User\n"


@pytest.fixture
def lfs(repo, host):
    host("""
        git lfs install >/dev/null; git lfs track '*.bin' >/dev/null; echo one > a.bin; git add -A; git commit -qm large
    """)


@on_each_backend
def test_a_changed_lfs_file_is_seen_without_a_write_and_committed_as_a_pointer(open_box, backend, lfs, repo, host):
    host("echo two > a.bin")
    box = open_box(person := Person(True), backend=backend)
    assert bash(box, "git status -s && git cat-file --filters HEAD:a.bin").output == " M a.bin\none\n"
    assert "a.bin (LFS:" in bash(box, "git lfs status").stdout
    assert bash(box, "sh -c 'python3 -V; git diff --stat'").exit_code == 0 and not person.asked
    assert bash(box, "git commit -qam two").exit_code == 0
    assert host("git show HEAD:a.bin").startswith("version https://git-lfs")
    assert host("rm a.bin; git checkout -q a.bin; cat a.bin") == "two\n"


def test_lfs_works_in_a_linked_worktree(open_lanes, lfs, host, tmp_path):
    host("git lfs install --local; git worktree add -q ../tree; echo two > ../tree/a.bin")
    assert open_lanes(folder=tmp_path / "tree").read("git status -s")[:2] == (0, " M a.bin\n")


INSTALL = "npm install --offline --no-audit --no-fund"
HUSKY = "#!/bin/sh\ngit config core.hooksPath .husky/_ && mkdir -p .husky/_ && echo true > .husky/_/pre-commit"


@pytest.fixture
def husky(repo, host):
    write(repo / "package.json", {"name": "a", "version": "1.0.0", "scripts": {"prepare": "PATH=tools:$PATH husky"}})
    write(repo / "tools/husky", HUSKY).chmod(0o755)
    write(repo / ".husky/pre-commit", "npm test")


@on_each_backend
@pytest.mark.slow
def test_an_install_that_sets_up_hooks_says_so_in_its_one_question(open_box, backend, husky, repo, host):
    result = bash(open_box(person := Person(True), backend=backend), INSTALL, direct=True)
    assert result.exit_code == 0 and "moved" not in result.output
    assert host("git config core.hooksPath; cat .husky/_/pre-commit") == ".husky/_\ntrue\n"
    (request,) = person.asked
    assert request.verdict.access.writable == (f"{repo}/.git/config", f"{repo}/.husky/_")


def test_an_allowed_install_is_asked_about_only_until_its_hooks_are_set_up(open_box, husky, host):
    box = open_box(rules="allow: [{bash: npm install}, {bash: npm test}]")

    def action(command):
        return box.check("bash", {"command": command}).action

    assert [action(c) for c in ("npm install", "npm install --ignore-scripts", "npm test")] == ["ask", "allow", "allow"]
    assert [action(c) for c in ("npm install --omit optional", "npm install left-pad")] == ["ask", "allow"]
    host("tools/husky")
    assert action("npm install") == "allow"
