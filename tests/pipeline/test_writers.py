"""Our calls beside each other, and beside the user's programs, on one workspace."""

import fcntl
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox import Cancel
from tests.support import Person, bash, git


def test_previews_that_conflict_only_with_each_other_are_run_again(open_box, workspace):
    boxes = [open_box(Person(True)), open_box(Person(True))]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda n: bash(boxes[n % 2], f"echo {n} >> log"), range(6)))
    assert [result.applied for result in results] == [True] * 6
    assert sorted((workspace / "log").read_text().split()) == list("012345")


def test_a_preview_that_is_run_again_is_asked_about_again_with_its_new_diff(open_box, workspace):
    (workspace / "a").write_text("one\n")
    other = open_box(Person(True))
    asked = Person(lambda _: bash(other, "echo two >> a").applied, False)
    result = bash(open_box(asked), "tac a > b && mv b a && echo end >> a")
    assert ["two" in request.changes[0].diff for request in asked.asked] == [False, True]
    assert (result.status, (workspace / "a").read_text()) == ("denied", "one\ntwo\n")
    assert "run again" in result.output


def test_a_preview_that_conflicts_with_the_user_is_refused(open_box, workspace):
    asked = Person(lambda _: bool((workspace / "a").write_text("mine")))
    result = bash(open_box(asked), "echo theirs > a")
    assert (result.status, len(asked.asked), (workspace / "a").read_text()) == ("error", 1, "mine")


@pytest.mark.parametrize(
    "write",
    [
        lambda box, **options: box.call("write_file", {"path": "b", "content": ""}, **options),
        lambda box, **options: bash(box, "touch b", **options),
        lambda box, **options: box.call("bash", {"command": "touch b", "direct": True}, **options),
        lambda box, **options: box.undo(**options),
    ],
    ids=["edit", "apply", "direct", "undo"],
)
def test_a_write_waits_for_that_of_another_sandbox(open_box, workspace, write):
    first, second, started, stop = open_box(Person(True)), open_box(Person(True)), threading.Event(), Cancel()
    bash(second, "touch a")
    with ThreadPoolExecutor(2) as pool:
        slow = {"command": "echo; sleep 60", "direct": True}
        pool.submit(first.call, "bash", slow, on_output=lambda *_: started.set(), cancel=stop)
        assert started.wait(30)
        waiting = pool.submit(write, second)
        with pytest.raises(TimeoutError):
            waiting.result(1)
        assert [path.name for path in workspace.iterdir()] == ["a"]
        stop.cancel()
        assert "cancelled" not in waiting.result().output


@pytest.mark.parametrize("mode", ["a", "r"], ids=["open for writing", "locked"])
def test_a_file_tool_leaves_a_file_that_a_program_holds(open_box, workspace, mode):
    (workspace / "app.log").write_text("one\n")
    box = open_box(Person(True))
    with open(workspace / "app.log", mode) as held:
        if mode == "r":
            fcntl.flock(held, fcntl.LOCK_SH)
        result = box.call("write_file", {"path": "app.log", "content": ""})
    assert (result.status, (workspace / "app.log").read_text()) == ("error", "one\n")
    assert "direct=true" in result.output
    assert box.call("write_file", {"path": "app.log", "content": ""}).applied


@pytest.mark.parametrize(
    "command", ["sqlite3 app.db 'select * from t'", "sqlite3 app.db 'select * from t' 2>/dev/null"]
)
def test_a_reader_that_needs_side_files_works_and_asks_nobody(open_box, workspace, backend, command):
    database = sqlite3.connect(workspace / "app.db")
    database.executescript("pragma journal_mode=wal; create table t(x); insert into t values(42)")
    database.close()
    result = bash(open_box(backend=backend), command)
    assert (result.status, result.output, result.changes) == ("ok", "42\n", ())
    assert [path.name for path in workspace.iterdir()] == ["app.db"]


@pytest.mark.parametrize(("written", "works"), [(".git/scratch", True), ("real.txt", False)])
def test_a_reader_is_run_again_only_if_its_writes_are_incidental(open_box, workspace, written, works):
    (workspace / ".gitattributes").write_text("a diff=up\n")
    (workspace / "a").write_text("one\n")
    convert = f'f() {{ touch {written} && tr a-z A-Z < "$1"; }}; f'
    for words in (["init", "-q"], ["add", "."], ["config", "diff.up.textconv", convert]):
        git(workspace, *words)
    result = bash(open_box(), "git diff --cached a")
    assert (result.status == "ok", "+ONE" in result.output) == (works, works)
    assert not (workspace / written).exists()
