"""Worktrees in the workspace, and jobs that run while protected paths come and go."""

import pytest

from tests.support import Person, bash, on_each_backend, quarantined, until, write

TREE = ".claude/worktrees/fix"


@pytest.fixture
def claude(repo, host):
    host("mkdir .claude .vscode; echo {} | tee .claude/settings.json > .vscode/s; git add -A; git commit -qm settings")


@on_each_backend
def test_a_worktree_under_claude_is_source_but_for_its_own_settings(open_lanes, claude, repo, host):
    host(f"git worktree add -q {TREE}")
    lanes = open_lanes()
    assert lanes.write(f"cd {TREE}; echo two > a.txt; mkdir out; touch out/x; git add -A; git commit -qm two")[:3] == (
        0,
        "",
        "",
    )
    for path in (
        ".claude/new",
        ".claude/settings.json",
        *(f"{TREE}/{p}" for p in (".git", ".claude/new", ".vscode/s")),
    ):
        assert "Read-only" in lanes.write(f"echo x >> {path}").out, path
    for attempt in ("mv .claude c", "mv .claude/worktrees .claude/w", f"git -C {TREE} config core.pager x"):
        assert lanes.write(attempt).code != 0, attempt
    assert "was moved" in lanes.write(f"echo x > {TREE}/.envrc").notes


def test_the_rules_judge_a_worktrees_files_as_they_do_the_projects(open_box, repo):
    def actions(rules):
        box = open_box(rules=f"extends: accept-edits\n{rules}")
        paths = (f"{TREE}/a.py", f"{TREE}/.claude/settings.json", f"{TREE}/.envrc", ".claude/worktrees-old/a.py")
        return [box.check("write_file", {"path": path, "content": ""}).action for path in paths]

    assert actions("") == ["allow", "ask", "ask", "ask"]
    assert actions("deny: [{edit: .claude}]") == ["deny"] * 4


def test_a_rule_of_the_users_holds_in_those_worktrees(open_lanes, claude, host):
    host(f"git worktree add -q {TREE}")
    for rule in (".claude", "'.claude/worktrees/*/*.txt'"):
        assert "Read-only" in open_lanes(f"deny: [{{edit: {rule}}}]").write(f"echo x >> {TREE}/a.txt").out


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("tree", [TREE, "trees/fix"])
@pytest.mark.slow
def test_a_worktree_is_added_moved_and_removed(open_box, claude, repo, host, tree, direct):
    box = open_box(Person(True))
    steps = (f"add -q {tree}", f"move {tree} {tree}-moved", "remove fix-moved", f"add -q {tree}2")
    for step in steps:
        result = bash(box, f"git worktree {step}", direct=direct)
        assert result.exit_code == 0, result.output
    host(f"rm -r {tree}2")
    assert bash(box, "git worktree prune", direct=direct).stderr == ""
    assert len(host("git worktree list").splitlines()) == 1 and quarantined(repo) == []
    assert (repo / ".claude/settings.json").exists()


@pytest.mark.parametrize("setup", ["rm -r .claude", "true", "mkdir .claude/worktrees"])
@pytest.mark.slow
def test_making_a_worktree_there_opens_nothing_else_in_claude(open_box, claude, repo, host, setup):
    host(setup)
    write(repo / "plant.sh", "echo planted > .claude/settings.local.json; echo planted >> .claude/settings.json")
    bash(open_box(Person(True)), f"git worktree add -q {TREE}; sh plant.sh", direct=True)
    assert (repo / TREE / "a.txt").exists() and "planted" not in host("cat .claude/*.json || true")


def test_a_worktree_outside_is_refused_before_git_makes_its_branch(open_box, repo, host, tmp_path):
    result = bash(open_box(Person(True)), "git worktree add ../beside -b side")
    assert result.status == "denied" and ".claude/worktrees/beside" in result.output
    assert host("git branch --list side") == ""
    (tmp_path / "trees").mkdir()
    box = open_box(Person(True), f"mounts: [{{path: {tmp_path}/trees, writable: true}}]")
    assert bash(box, f"git worktree add -q {tmp_path}/trees/side").exit_code == 0
    assert host("git status -sb", tmp_path / "trees/side") == "## side\n"


LOOP = "until [ -e stop ]; do sleep 0.05; done; echo x >> .envrc; echo x >> .git/config; touch .vscode/new; echo ended"


@on_each_backend
def test_a_job_outlives_git_and_new_protected_paths_and_cannot_write_them(open_box, backend, claude, repo, host):
    host("echo marker > .env")
    box = open_box(Person(True), backend=backend)
    write(repo / "job.sh", LOOP)
    job = bash(box, "sh job.sh", background=True).job
    for change in (
        "git config a.b c",
        "git rm -qr .vscode; git commit -qm gone",
        "git checkout -q HEAD~ -- .vscode; echo export A=1 > .envrc",
        f"git worktree add -q {TREE}; git worktree add -q ../beside; git init -q inner",
        "python3 -m venv --without-pip .venv; git config --global core.autocrlf input",
    ):
        host(change)
        assert bash(box, "true").notes == (), change
    for command in ("git config c.d e", "git stash -q", "git stash pop -q", f"git worktree remove {TREE}"):
        result = bash(box, command)
        assert result.exit_code == 0 and "stopped" not in result.output, result.output
    assert [one.running for one in box.jobs] == [True]
    host("touch stop")
    until(lambda: not box.jobs[0].running)
    output = box.call("job_output", {"job": job}).output
    assert output.count("Read-only") == 3 and "ended" in output


@pytest.mark.parametrize("change", ["a new secret", "a mount withdrawn"])
def test_a_job_that_could_see_too_much_is_stopped(open_box, repo, host, tmp_path, change):
    (tmp_path / "home/data").mkdir()
    box = open_box(Person(True), "mounts: [~/data]")
    bash(box, "sleep 600", background=True)
    write(*((repo / ".env", "A=marker") if change == "a new secret" else (tmp_path / "policy-0.yaml", "mounts: []")))
    bash(box, "true")
    until(lambda: not box.jobs[0].running)


def test_a_tracked_fixture_stays_shown_after_a_command_edits_it_but_not_after_the_user_does(open_box, repo, host):
    host("echo MODE=one > .env; git add .env; git commit -qm fixture")
    box = open_box(Person(True))
    assert "hidden" not in bash(box, "sed -i s/one/two/ .env", direct=True).output
    assert bash(box, "cat .env; git status -s").output == "MODE=two\n M .env\n"
    host("echo KEY=marker >> .env")
    assert "marker" not in bash(box, "sh -c 'cat .e*'; touch .env", direct=True).output
    assert bash(box, "cat .env").status == "denied"
