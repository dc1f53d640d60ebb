"""Real git runs on a real overlay, and what it did is told in its own terms."""

import re

import pytest

from sandbox.summary import summarise

HISTORY = """
git init -q -b main {}; echo one > a; echo two > b; mkdir d; echo x > d/x; echo '*.log' > .gitignore
git add .; git commit -qm first; git checkout -qb side; echo side > b; git commit -qam side
git checkout -q main; echo more >> a; git commit -qam second
"""
CONFLICT = "echo mine > b; git commit -qam mine"
SUBMODULE = (
    "git init -q -b main ../s; (cd ../s; echo s > s; git add .; git commit -m s); "
    "git -c protocol.file.allow=always submodule add ../s s; git commit -m sub"
)
MOVES = "git: branch main moves from ID to ID: "


@pytest.fixture
def changes_of(project, home):
    def run(script, before=":", options=""):
        project.sh(f"exec >/dev/null 2>&1; {HISTORY.format(options)}\n{before}")
        held = project.hold(f"exec >/dev/null 2>&1; {script}")
        return held.changes if held else ()

    return run


def told(changes):
    return [re.sub(r"\b[0-9a-f]{7}\b", "ID", line) for line in summarise(changes).lines()]


def lost(changes):
    return [change.path for change in changes if change.discards]


KEEP_WORK = [
    ("echo w >> a", "git add a", ["git: staged a"]),
    ("echo w >> a; git add a", "git reset", ["git: unstaged a"]),
    ("echo w >> a", "sed -i s/one/1/ a && git commit -am edit", ["modified a", MOVES + "1 commit made"]),
    (":", "git commit --amend -m other", [MOVES + "1 commit rewritten"]),
    (":", "git reset --soft HEAD~", [MOVES + "1 commit dropped"]),
    ("git tag kept", "git reset --hard HEAD~", ["modified a", MOVES + "1 commit left to other refs"]),
    (":", "git switch side", ["modified a, modified b", "git: HEAD goes from branch main to branch side"]),
    (":", "git checkout HEAD~", ["modified a", "git: HEAD goes from branch main to ID (no branch)"]),
    (":", "git tag -a v1 -m v", ["git: tag v1 is created at ID"]),
    (":", "git merge side", ["modified b", MOVES + "1 commit made, 1 commit gained"]),
    (":", "git rebase side", ["modified b", MOVES + "1 commit gained, 1 commit rewritten"]),
    ("echo w >> a", "git mv a c", ["c (moved from a)", "git: staged the removal of a; staged c"]),
    ("echo w >> a; git stash; git stash apply", "git restore a", ["modified a"]),
    ("echo u > u", "mv u v", ["v (moved from u)"]),
    ("echo w >> a", "echo v >> a", ["modified a"]),
    ("echo 'total = old_name + 1' >> a", "sed -i s/old_name/new/ a", ["modified a"]),
    ("echo one > u", "echo more >> u", ["modified u"]),
    ("echo x > x.log", "git clean -fx", ["deleted x.log"]),
    (
        "echo w >> a; echo u > u",
        "git stash -u",
        ["modified a, deleted u", "git: the stash gains an entry: WIP on main: ID second (a, u)"],
    ),
    (
        "echo w >> a; git stash",
        "git stash pop",
        ["modified a", "git: stash@{0} is applied and removed: WIP on main: ID second (a)"],
    ),
    (CONFLICT, "! git merge side", ["modified b", "git: a merge is in progress", "git: conflicts in b"]),
    (f"{CONFLICT}; ! git merge side", "git merge --abort", ["modified b", "git: the merge is over"]),
    (":", "git gc", ["git: the repository is repacked, and nothing is lost"]),
    (
        "git worktree add w side",
        "cd w; git commit --allow-empty -m e",
        [MOVES.replace("main", "side") + "1 commit made"],
    ),
    (SUBMODULE, "cd s; git commit --allow-empty -m e", [MOVES.replace("git:", "git: in s:") + "1 commit made"]),
]


@pytest.mark.parametrize(("before", "script", "expected"), KEEP_WORK, ids=[case[1] for case in KEEP_WORK])
def test_a_command_is_told_by_what_it_does(changes_of, before, script, expected):
    changes = changes_of(script, before)
    assert told(changes) == expected
    assert not lost(changes)


LOSE_WORK = [
    ("echo work >> a; echo work > u", "git reset --hard && git clean -fd", ["a", "u"], "-work\n"),
    ("echo work >> a; echo work >> b", "git checkout -- a", ["a"], "-work\n"),
    ("echo work >> a; git stash; git stash pop", "git restore a", ["a"], "-work\n"),
    ("echo work >> a", "git reset --hard; echo next >> a", ["a"], "-work\n"),
    ("sed -i s/one/work/ a", "git restore a && sed -i s/more/less/ a", ["a"], "-work\n"),
    ("echo work >> a", "git checkout -f side", ["a"], "-work\n"),
    ("echo work >> a; git add a", "git reset --hard", ["a"], "-work\n"),
    ("echo work >> a; git add a; git show HEAD:a > a", "git reset --hard", [".git/index"], "-work\n"),
    ("echo work > u", "git add u; git reset --hard", ["u"], "-work\n"),
    ("echo work >> a; git stash; echo z >> b; git stash", "git stash drop stash@{1}", [".git/refs/stash"], "-work\n"),
    ("echo work > u; git stash -u; git gc", "git stash clear", [".git/refs/stash"], "-work\n"),
    (":", "git reset --hard HEAD~", [".git/refs/heads/main"], " second (a)\n"),
    ("git gc", "git branch -D side", [".git/refs/heads/side"], " side (b)\n"),
    ("git checkout --detach; git commit --allow-empty -m adrift", "git switch main", [".git/HEAD"], " adrift\n"),
    (f"{CONFLICT}; ! git rebase side; echo work > b", "git rebase --abort", ["b"], "-work\n"),
    (f"{SUBMODULE}; echo work > s/s", "git submodule foreach git reset --hard", ["s/s"], "-work\n"),
    ("git worktree add w side; echo work > w/b", "git -C w restore .", ["w/b"], "-work\n"),
    ("git branch -D side", "git reflog expire --expire=now --all; git gc --prune=now", [".git"], ""),
    ("git gc", "rm .git/objects/pack/*.pack", [".git"], ""),
    (":", "rm -rf .git", [".git"], ""),
]


@pytest.mark.parametrize(("before", "script", "paths", "shown"), LOSE_WORK, ids=[case[1] for case in LOSE_WORK])
def test_work_that_would_be_lost_is_flagged_with_its_diff(changes_of, before, script, paths, shown):
    changes = changes_of(script, before)
    assert lost(changes) == paths
    assert all(shown in change.diff for change in changes if change.discards)
    assert not any("/objects" in change.path for change in changes)


@pytest.mark.parametrize(
    "script",
    ["git reset --hard", "git checkout main", "git add -A", "git stash", "git merge HEAD~", "! git commit -m x"],
)
def test_a_command_that_changes_nothing_has_no_changes(changes_of, script):
    assert changes_of(script, "touch -d 2001-01-01 a") == ()


@pytest.mark.parametrize("options", ["--object-format=sha256", "--ref-format=reftable"])
def test_other_formats_of_repository_are_read_too(changes_of, options):
    many = "for n in $(seq 400); do echo create refs/tags/t$n main~; done | git update-ref --stdin; git gc"
    changes = changes_of("git reset --hard HEAD~; git tag -d t399", f"{many}; echo work > b", options)
    assert told(changes)[1:] == [
        MOVES + "1 commit dropped",
        "git: tag t399 is deleted (was ID)",
        "discarding uncommitted work in b",
    ]


def test_a_file_with_gits_line_endings_changed_is_not_taken_for_work(changes_of):
    assert not lost(
        changes_of("git switch side", "git config core.autocrlf true; rm a; git checkout a; grep -q $'\\r' a")
    )


@pytest.mark.parametrize("path", ["info/attributes", "objects/info/alternates", "notes.txt", "refs/heads/broken"])
def test_what_no_statement_accounts_for_is_listed_with_its_diff(changes_of, path):
    changes = changes_of(f"git branch new; echo marker > .git/{path}")
    assert [change.diff for change in changes if change.path == f".git/{path}"] == ["@@ -0,0 +1 @@\n+marker\n"]


def test_what_a_rebase_would_go_on_to_run_is_shown(changes_of):
    changes = changes_of("! git rebase --exec 'touch marker' side", CONFLICT)
    assert "to do: exec touch marker" in "".join(change.diff for change in summarise(changes).git)


def test_describing_runs_nothing_that_the_command_configured(changes_of, tmp_path):
    run = f"'touch {tmp_path}/ran'"
    settings = ("core.fsmonitor", "core.pager", "filter.x.clean", "diff.x.textconv", "diff.external")
    script = "; ".join(f"git config {key} {run}" for key in settings)
    changes = changes_of(f"git reset --hard HEAD~; {script}; echo '* filter=x diff=x' > .gitattributes", "echo w >> a")
    assert lost(changes) == ["a", ".git/refs/heads/main"]
    assert [change.path for change in changes if change.protected] == [".git/config"]
    assert not (tmp_path / "ran").exists()


def test_a_hidden_file_in_a_dropped_stash_is_named_but_not_shown(changes_of):
    [change] = changes_of("git stash drop", "echo KEY=marker > .env; git stash -u")
    assert change.diff == "@@ .env (not shown)\n"
