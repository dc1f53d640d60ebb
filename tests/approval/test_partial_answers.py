"""An answer with `paths` approves those changes and never more."""

import pytest

from sandbox import Answer, defer
from sandbox.approval import Pending, PendingError
from tests.approval.samples import asking, change
from tests.support import Person, bash

PREVIEW = asking("make", changes=tuple(map(change, ["a.py", "src/b.py", "src/c.py", "src2"])))


@pytest.mark.parametrize(
    ("paths", "resolved"),
    [
        (["a.py"], ("a.py",)),
        (["./src/"], ("src/b.py", "src/c.py")),
        (["/ws/src/c.py", "a.py"], ("a.py", "src/c.py")),
        (["a.py", "src", "src2"], None),
    ],
)
def test_paths_are_resolved_to_the_changes_that_they_cover(paths, resolved):
    assert PREVIEW.resolve(Answer("once", paths=paths)).paths == resolved


@pytest.mark.parametrize("paths", [[], ["b.py"], ["a.py", "typo"], ["sr"], ["/"], [".."], ["."]])
def test_a_path_that_names_no_change_is_refused(paths):
    with pytest.raises(ValueError, match=r"none of the changes|changes nothing at"):
        PREVIEW.resolve(Answer("once", paths=paths))


@pytest.mark.parametrize(("choice", "paths"), [("always", ["a"]), ("direct", ["a"]), ("once", "a"), ("once", [""])])
def test_paths_are_a_list_and_go_only_with_once(choice, paths):
    with pytest.raises(ValueError, match="`paths`"):
        Answer(choice, paths=paths)


@pytest.mark.parametrize(
    ("arguments", "paths"), [({"direct": True}, ["a"]), ({}, []), ({}, ["typo"])], ids=["no parts", "none", "unknown"]
)
def test_an_answer_that_cannot_be_followed_changes_nothing(open_box, workspace, arguments, paths):
    result = bash(open_box(Person(Answer("once", paths=paths))), "touch a b", **arguments)
    assert (result.status, list(workspace.iterdir())) == ("denied", [])


def test_the_queue_carries_the_paths_and_stays_open_after_a_slip(open_box, workspace, command_line):
    box, queue = open_box(defer), Pending(str(workspace))
    call = bash(box, "touch a b").id
    with pytest.raises(PendingError, match="still open"):
        queue.answer(call, Answer("once", paths=["c"]))
    assert command_line("approve", call, "--only", "a").code == 0
    assert queue.entry(call).answer.paths == ("a",)
    assert box.resume(call).applied
    assert [path.name for path in workspace.iterdir()] == ["a"]
    assert "once, only a" in command_line("audit", "show", call).out
