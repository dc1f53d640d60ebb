"""The caches that previews write in the workspace, and the files that commands write in $TMPDIR."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox.workspace.view_caches import MAX_COPIED
from tests.support import Person, bash, write

SIZES = pytest.mark.parametrize("size", [1, 2 * MAX_COPIED])


def previewed(box, script):
    result = bash(box, f"sh -c \"$(echo '{script}')\"")
    assert result.lane == "preview"
    return result


def caching(text, size=1, folder=".mypy_cache"):
    return f"mkdir -p {folder}; echo {text} > {folder}/a; head -c {size} /dev/zero > {folder}/fill"


def test_pytest_runs_only_the_test_that_failed_last(open_box, workspace, backend, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    write(workspace / "test_a.py", "def test_good(): pass\ndef test_bad(): assert False\n")
    box = open_box(backend=backend)
    first, second = (
        bash(box, f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable} -m pytest -q {more}") for more in ("", "--lf")
    )
    assert "1 failed, 1 passed" in first.stdout and "1 failed in" in second.stdout
    assert first.notes == second.notes == () and os.listdir(workspace) == ["test_a.py"]


@SIZES
def test_a_cache_stays_for_previews_alone_through_calls_that_leave_it_be(open_box, workspace, size):
    write(workspace / "sub/.env", "hidden, so that a view looks into the folder as it starts")
    box = open_box(Person(False))
    previewed(box, caching("one", size, "sub/.mypy_cache"))
    assert previewed(box, "touch declined").status == "denied"
    later = open_box(Person(True))
    assert previewed(later, "cat sub/.mypy_cache/a").output == "one\n"
    assert bash(later, "ls -A sub", direct=True).stdout == ".env\n"


@SIZES
def test_a_changed_cache_stands_or_falls_with_the_changes(open_box, size):
    box = open_box(Person(True, False))
    previewed(box, caching("applied", size) + "; touch a")
    assert previewed(box, "cat .mypy_cache/a").stdout == "applied\n"
    previewed(box, caching("declined", size) + "; touch b")
    assert previewed(box, "cat .mypy_cache/a").stdout == ("applied\n" if size == 1 else "")


@pytest.mark.parametrize("how", ["the user's is newer", "its folder is gone", "a preview removed it", "it is no cache"])
def test_a_cache_that_is_out_of_date_is_dropped(open_box, workspace, how):
    (workspace / "sub").mkdir()
    box = open_box(rules="caches: [.kept]")
    previewed(box, caching("old", folder="sub/.kept") + "; touch -d yesterday sub/.kept/a")
    if how == "the user's is newer":
        write(workspace / "sub/.kept/a", "theirs\n")
    elif how == "its folder is gone":
        (workspace / "sub").rmdir()
    elif how == "a preview removed it":
        previewed(box, "rm -r sub/.kept")
    else:
        box = open_box()
    result = previewed(box, "cat sub/.kept/*")
    assert (result.stdout, result.changes) == ("theirs\n" if how == "the user's is newer" else "", ())


def test_a_compilers_record_stays_only_if_it_names_no_output(open_box):
    box = open_box(Person(True))
    previewed(box, "echo checked > a.tsbuildinfo")
    assert previewed(box, "cat a.tsbuildinfo; echo built > a.tsbuildinfo; echo code > a.js").stdout == "checked\n"
    assert previewed(box, "ls").stdout == "a.js\n"


def test_previews_side_by_side_each_have_the_cache(open_box):
    box = open_box()
    previewed(box, caching("one"))
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda _: previewed(box, "sleep 0.2; cat .mypy_cache/a").stdout, range(3)))
    assert results == ["one\n"] * 3


def test_a_file_in_tmpdir_is_there_for_the_next_call_in_any_lane(open_box):
    box = open_box(Person(True))
    assert bash(box, 'python3 -c "print(6 * 7)" > "$TMPDIR/answer"').lane == "preview"
    for more in ({}, {"direct": True}):
        assert bash(box, 'cat "$TMPDIR/answer"', **more).output == "42\n"
    made = bash(box, "mktemp", direct=True).stdout.strip()
    assert box.call("read_file", {"path": made}).status == "ok"
