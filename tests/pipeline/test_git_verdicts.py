"""An offline git command is previewed, and judged by what it changed."""

import pytest

from sandbox import Answer, Choice, defer
from sandbox.approval import Pending
from tests.support import Person, bash, git, on_each_backend, on_host


@pytest.fixture(autouse=True)
def repository(workspace):
    identity = "git config user.name test; git config user.email test@example.com"
    on_host(workspace, f"git init -qb main; {identity}; echo one > a; git add a; git commit -qm first")


@pytest.mark.parametrize(
    "command",
    ["git add -A", "git stash", "git checkout main", "git reset --hard", "git commit -m x", "git branch -d no"],
)
def test_a_git_command_that_changes_nothing_asks_nothing(open_box, command):
    person = Person(False)
    assert (bash(open_box(person), command).lane, person.asked) == ("preview", [])


@on_each_backend
def test_a_mixed_line_shows_the_file_and_the_commit_before_either_is_made(open_box, workspace, backend):
    person = Person(False, True)
    box, command = open_box(person, backend=backend), "sed -i s/one/two/ a && git commit -qam second"
    assert bash(box, command).status == "denied"
    assert {change.role for change in person.asked[0].changes} == {"file", "git"}
    assert git(workspace, "log", "--format=%s") == "first"
    assert bash(box, command).applied
    assert (git(workspace, "log", "-1", "--format=%s"), git(workspace, "status", "--short")) == ("second", "")


@pytest.mark.parametrize("command", ["git checkout -- a", "git reset --hard", "git commit -qam x", "git stash"])
def test_accepting_edits_does_not_accept_what_git_does(open_box, workspace, command):
    (workspace / "a").write_text("mine\n")
    person = Person(False)
    assert bash(open_box(person, "extends: accept-edits"), command).status == "denied"
    assert Choice.ACCEPT_EDITS not in person.asked[0].choices
    assert git(workspace, "status", "--short") == "M a"


def test_always_covers_later_commits_but_not_one_that_discards_work(open_box, workspace):
    person = Person("always", False)
    box = open_box(person)
    for text in ("two", "three"):
        (workspace / "a").write_text(text)
        assert bash(box, f"git add -A && git commit -qm '{text} more'").applied
    assert len(person.asked) == 1
    for command in ("git commit -q --amend -m other", "git tag v1", "echo x > a && git commit -qam x"):
        assert bash(box, command).status == "denied"
    assert git(workspace, "log", "-1", "--format=%s") == "three more"


@pytest.mark.parametrize(
    ("verb", "others"), [("branch", ["-D b", "--delete b", "-f b HEAD~", "-M b z"]), ("tag", ["-d b", "b -f HEAD~"])]
)
def test_always_to_a_new_name_does_not_cover_removing_or_moving_one(open_box, workspace, verb, others):
    git(workspace, "commit", "--allow-empty", "-m", "second")
    person = Person("always", False)
    box = open_box(person)
    assert [bash(box, f"git {verb} {name}").applied for name in "bc"] == [True, True]
    assert {bash(box, f"git {verb} {words}").status for words in others} == {"denied"}


def test_no_rule_is_offered_for_discarding_work(open_box, workspace):
    (workspace / "a").write_text("mine\n")
    (workspace / "new").write_text("mine\n")
    person = Person(False)
    for command in ("git reset --hard", "git clean -fd", "git restore a"):
        bash(open_box(person), command)
    assert [request.choices for request in person.asked] == [(Choice.ONCE, Choice.DIRECT, Choice.NO)] * 3


def test_a_change_to_gits_configuration_is_shown_as_protected(open_box):
    person = Person(False)
    assert bash(open_box(person, "extends: auto"), "git config core.pager cat").status == "denied"
    assert [(change.path, change.protected) for change in person.asked[0].changes] == [(".git/config", True)]


def test_a_commit_in_a_linked_worktree_is_previewed_too(open_box, workspace, tmp_path):
    workspace.rename(tmp_path / "main")
    git(tmp_path / "main", "worktree", "add", "-q", str(workspace))
    person = Person(True)
    result = bash(open_box(person), "git commit -q --allow-empty -m second")
    assert (result.lane, len(person.asked), git(workspace, "log", "-1", "--format=%s")) == ("preview", 1, "second")


def test_a_command_that_was_approved_unpreviewed_is_resumed_as_it_was_asked(open_box, workspace, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("sandbox.pipeline.decide._can_preview_git", lambda workspace, command: False)
        pending = bash(open_box(defer), "git commit -q --allow-empty -m second")
    Pending(str(workspace)).answer(pending.id, Answer("once"))
    assert open_box().resume(pending.id).lane == "write"
    assert git(workspace, "log", "-1", "--format=%s") == "second"
