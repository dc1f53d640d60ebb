"""What a person is asked about a preview, and what their answer applies, from end to end."""

import random

import pytest

from sandbox import Answer
from sandbox.approval import render
from tests.support import Person, bash, git, on_host
from tests.workspace.changes.overlays import sh, snapshot
from tests.workspace.changes.test_preview import random_script

SLOW = pytest.mark.slow


@pytest.fixture
def repo(workspace):
    on_host(
        workspace,
        "git init -q -b main; git config user.name t; git config user.email t@example.com; mkdir -p src/deep; "
        "echo one > a; echo two > b; echo c > src/deep/c; echo build > .gitignore; git add .; git commit -qm first",
    )
    return workspace


def only(*paths):
    return Answer("once", paths=list(paths))


def test_discarding_work_is_shown_with_its_diff_and_can_be_undone(repo, open_box, backend):
    on_host(repo, "echo precious >> a; echo draft > new")
    person = Person(True)
    box = open_box(person, backend=backend)
    result = bash(box, "git reset --hard && git clean -fd")
    prompt = render(*person.asked)
    assert "! modified LOSES WORK a  -1\n! deleted  LOSES WORK new  -1\n" in prompt
    assert "│ -precious\n" in prompt
    assert "discarding uncommitted work in a, new. An undo brings back" in result.output
    assert git(repo, "status", "--short") == ""
    box.undo()
    assert git(repo, "status", "--short") == "M a\n?? new"


def test_a_line_that_edits_and_commits_shows_both(repo, open_box, backend):
    person = Person(True)
    bash(open_box(person, backend=backend), "sed -i s/one/1/ a && git commit -qam 'Use a digit'")
    prompt = render(*person.asked)
    assert "│ +1\n" in prompt
    assert f"1 commit made\n  │ +{git(repo, 'rev-parse', 'HEAD')[:7]} Use a digit (a)\n" in prompt
    assert "objects" not in prompt
    assert git(repo, "status", "--short") == git(repo, "fsck") == ""


def test_git_moves_a_folder_in_a_preview(repo, open_box, backend):
    on_host(repo, "echo untracked > src/u; chmod 444 src/deep/c")
    before, person = snapshot(repo / "src"), Person(True)
    result = bash(open_box(person, backend=backend), "git mv src/ lib")
    assert (result.status, len(person.asked), result.lane) == ("ok", 1, "preview")
    assert git(repo, "status", "--short") == "R  src/deep/c -> lib/deep/c\n?? lib/u"
    assert snapshot(repo / "lib") == before
    prompt = render(*person.asked)
    assert "Changes  2 moved, git's state\n" in prompt
    assert "created  lib/u  moved from src/u\n" in prompt
    assert "deleted" not in prompt
    assert "Why" not in prompt
    assert not any(change.diff or change.discards for change in result.changes)


def test_what_git_cannot_do_on_a_view_is_asked_about_and_run_for_real(repo, open_box):
    command, made = "git mv s* lib", "lib/deep/c"
    person = Person(False, True)
    box = open_box(person)
    assert (bash(box, command).status, (repo / made).exists()) == ("denied", False)
    assert (bash(box, command).status, (repo / made).exists()) == ("ok", True)
    assert "git could not do this in a preview" in render(person.asked[1])


@pytest.mark.parametrize(
    "setting",
    ["index.version 2", *(pytest.param(text, marks=SLOW) for text in ("index.version 4", "index.skipHash true"))],
)
def test_git_on_the_host_finds_the_applied_files_as_its_index_remembers_them(repo, open_box, backend, setting):
    on_host(repo, f"git config {setting}; rm .git/index; git reset -q")
    assert bash(open_box(Person(True), backend=backend), "sed -i s/o/0/ a b && git commit -qam both").applied
    assert git(repo, "diff-index", "HEAD") == git(repo, "fsck") == ""


def test_git_asks_nothing_where_it_ends_up_changing_nothing(repo, open_box):
    on_host(repo, "echo work >> a; printf '#!/bin/sh\nexit 1' > .git/hooks/pre-commit; chmod +x .git/hooks/pre-commit")
    person, before = Person(False), snapshot(repo)
    box = open_box(person)
    for command in ("git checkout main", "git stash -q && cat a && git stash pop", "git commit -am no", "git mv src a"):
        assert bash(box, command).changes == (), command
    assert (person.asked, snapshot(repo)) == ([], before)
    assert bash(box, "git stash create").status == "denied"


ELSEWHERE = {
    "worktree": "git init -q -b main ../main; cd ../main; git commit -q --allow-empty -m 0; "
    "git worktree add -q ../project",
    "subfolder": "git init -q -b project ..; printf '/*\\n!/project\\n' > ../.git/info/exclude",
    "submodule": "git init -q -b project; git commit -q --allow-empty -m 0; cd ..; git init -q; "
    "git submodule -q add ./project; git submodule -q absorbgitdirs",
}


@pytest.mark.parametrize(
    "layout", ["worktree", *(pytest.param(name, marks=SLOW) for name in ("subfolder", "submodule"))]
)
def test_git_is_previewed_and_undone_where_its_folder_lies_outside(workspace, open_box, backend, layout):
    on_host(workspace, ELSEWHERE[layout])
    on_host(workspace, "git config user.name t; git config user.email t@example.com; echo one > a; git add a")
    on_host(workspace, "git commit -qm first; echo work >> a")
    person, first = Person(False, True), git(workspace, "rev-parse", "HEAD")
    box = open_box(person, backend=backend)
    unchanged = bash(box, "git status --short && git checkout project")
    assert unchanged.status == "ok", unchanged.output
    assert [change.discards for change in bash(box, "git reset --hard").changes] == [True]
    assert "git: the stash gains an entry" in bash(box, "git stash").output
    assert "git: stash@{0} is applied and removed" in bash(box, "git stash pop").output
    assert "git: branch project moves from" in bash(box, "git commit -am second").output
    assert (len(person.asked), git(workspace, "log", "-1", "--format=%s")) == (4, "second")
    assert box.undo().status == "ok"
    assert (git(workspace, "rev-parse", "HEAD"), git(workspace, "diff", "--shortstat")[:6]) == (first, "1 file")

    planted = bash(box, """python3 -c "open('$(git rev-parse --git-common-dir)/hooks/post-commit', 'w')" """)
    assert (planted.status, len(person.asked)) == ("error", 4)
    assert "hooks/post-commit, outside the workspace" in planted.output


@pytest.mark.parametrize(("meanwhile", "status"), [("git status", "ok"), ("git rm --cached b", "error")])
def test_a_refresh_of_the_index_while_a_person_decides_is_no_conflict_but_staging_is(repo, open_box, meanwhile, status):
    def look_first(request):
        index = (repo / ".git/index").read_bytes()
        on_host(repo, f"touch -d 2001-01-01 b; {meanwhile}")
        return (repo / ".git/index").read_bytes() != index

    on_host(repo, "echo work >> a")
    box = open_box(look_first)
    assert bash(box, "git commit -qam second").status == status
    assert status == "error" or box.undo().status == "ok"
    assert git(repo, "rev-list", "--count", "HEAD") == "1"


def test_build_output_is_one_short_question(repo, open_box):
    person = Person(True)
    result = bash(open_box(person), "mkdir build; for n in $(seq 200); do echo $n > build/$n.txt; done")
    prompt = render(*person.asked)
    assert prompt.startswith("sandbox: Keep what this command wrote in build/?\n")
    assert prompt.endswith("  folder   build/  build output: 201 created\n")
    assert result.notes == ("Applied to the workspace: build/ (build output: 201 created).",)


def test_only_the_approved_files_are_applied_and_the_model_is_told_which(repo, open_box, backend):
    before = snapshot(repo)
    box = open_box(Person(only("a", "new/in/here")), backend=backend)
    result = bash(box, "sed -i s/o/0/ a b; mkdir -p new/in new/other; echo 1 > new/in/here; echo 2 > new/other/no")
    assert on_host(repo, "cat a b; find new") == "0ne\ntwo\nnew\nnew/in\nnew/in/here\n"
    assert [change.path for change in result.changes] == ["a", "new", "new/in/here"]
    assert "Applied to the workspace: modified a, created new/, created new/in/here." in result.output
    assert "Not applied, whatever the output above says: modified b, created new/other/no." in result.output
    box.undo()
    assert snapshot(repo) == before


@pytest.mark.parametrize(
    ("paths", "status", "commits"),
    [(["a"], "M a", "1"), (["a", ".git"], "M b", "2"), (["a", ".git/refs/heads/main"], "M a", "1")],
)
def test_gits_state_is_applied_whole_or_not_at_all(repo, open_box, paths, status, commits):
    bash(open_box(Person(only(*paths))), "sed -i s/o/0/ a b && git commit -qam both && git tag v1")
    assert (git(repo, "status", "--short"), git(repo, "rev-list", "--count", "HEAD")) == (status, commits)
    assert git(repo, "fsck") == ""


def test_a_part_that_cannot_stand_alone_applies_nothing(repo, open_box):
    before = snapshot(repo)
    result = bash(open_box(Person(only("a/inner"))), "rm a; mkdir a; echo 1 > a/inner")
    assert (result.status, result.applied, snapshot(repo)) == ("denied", False, before)
    assert "cannot be applied without the others" in result.output


def test_any_part_of_any_preview_changes_only_what_was_approved(workspace, tmp_path, open_box):
    rng, twin, chosen = random.Random(1), tmp_path / "twin", []
    twin.mkdir()
    sh(workspace, random_script(rng, twin, 30))

    def some(request):
        chosen[:] = [change.path for change in request.changes if rng.random() < 0.5] or [request.changes[0].path]
        return only(*chosen)

    box = open_box(some)
    for _ in range(8):
        before = snapshot(workspace)
        result = bash(box, random_script(rng, twin, 8))
        assert result.status in ("ok", "denied"), result.output
        after, wanted = snapshot(workspace), snapshot(twin)
        for path in {*before, *after}:
            approved = any(f"{path}/".startswith(f"{each}/") for each in chosen)
            on_the_way = path not in before and any(each.startswith(f"{path}/") for each in chosen)
            assert after.get(path) in (before.get(path), *[wanted.get(path)] * (approved or on_the_way)), path
        assert all(after.get(c.path) == wanted.get(c.path) for c in result.changes if result.applied)
        sh(tmp_path, f"rm -rf twin; cp -a {workspace} twin")


def test_a_pending_preview_keeps_its_git_effects_and_can_be_approved_in_part(repo, open_box, command_line):
    on_host(repo, "echo precious >> a")
    box = open_box(Person(Answer("later")))
    waiting = bash(box, "git checkout -q -- a && git tag v1 && echo new > c")
    assert "discarding uncommitted work in a" in waiting.output
    shown = command_line("pending", waiting.id).out
    assert "LOSES WORK a" in shown
    assert "tag v1 is created" in shown
    assert command_line("approve", waiting.id, "--only", "c", "--only", ".git").code == 0
    assert box.resume(waiting.id).applied
    assert (git(repo, "status", "--short"), git(repo, "tag")) == ("M a\n?? c", "v1")
