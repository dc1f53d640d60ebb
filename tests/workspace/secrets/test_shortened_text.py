"""Wherever a tool shortens a line, the cut may fall inside a secret. No part of it may show on either side."""

from itertools import product

import pytest

from sandbox import Sandbox, tool
from sandbox.external import ExternalCall, ExternalEdit, FileEdit
from sandbox.fs import diffs
from sandbox.tools import edit_file
from sandbox.tools.content import outline, paging, replacement
from sandbox.tools.search import searcher

SECRET = "Qz7Wk2Xv9Jp4Rm8Tn3Yb6Hc5"
PARTS = [SECRET[start : start + 3] for start in range(len(SECRET) - 2)]
SHOWN = (3, 12, 21)
"""How much of the secret lies before a cut."""
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16")


@pytest.fixture(params=["in a hidden file", "known only by its fingerprint"])
def box(request, workspace, tmp_path):
    if request.param == "in a hidden file":
        (workspace / ".env").write_text(f"TOKEN={SECRET}\n")
    else:
        policy = tmp_path / "gives.yaml"
        policy.write_text("allow: [{bash: printenv TOKEN, with: {env: [TOKEN]}}]")
        with Sandbox(workspace, policy=policy) as earlier:
            assert earlier.call("bash", {"command": "printenv TOKEN"}, environ={"TOKEN": SECRET}).exit_code == 0
    asked = []
    with Sandbox(workspace, approver=lambda request: asked.append(request) or True) as box:
        box.asked = asked
        yield box


def across(cut, shown, start=""):
    """A line in which the secret lies across this column."""
    return start + "." * (cut - shown - len(start)) + SECRET + "." * 700


def assert_masked(said):
    text = repr(said)
    assert [part for part in PARTS if part in text] == []
    assert "[masked" in text


def test_no_part_of_a_secret_shows_in_a_long_line_or_its_rest(box, workspace):
    for shown, encoding in product(SHOWN, ENCODINGS):
        end = SECRET + "." * (paging.MAX_SHOWN_END - len(SECRET) + shown)
        line = across(paging.MAX_LINE + paging.MAX_PIECE, shown, across(paging.MAX_LINE, shown)) + end
        (workspace / "long.txt").write_text(f"{line}\r\n", encoding)
        results = [box.call("read_file", {"path": "long.txt"})]
        while rest := results[-1].data["clipped"]:
            results.append(box.call("read_file", rest[0]))
        assert len(results) == 3
        for result in results:
            assert_masked(result)


def test_no_part_of_a_secret_shows_in_the_lines_that_a_search_finds(box, workspace):
    for match_at, shown, encoding in product((0, 250, 400, 5000), SHOWN, ENCODINGS):
        first = max(0, match_at - 100)
        start = across(first, shown)[:match_at] if first else ""
        (workspace / "long.txt").write_text(
            across(first + searcher.MAX_SHOWN, shown, start + "wanted") + "\n", encoding
        )
        assert_masked(box.call("grep", {"pattern": "wanted", "path": "long.txt"}))
        assert_masked(box.call("read_file", {"path": "long.txt", "search": "wanted"}))


def test_no_part_of_a_secret_shows_in_an_outline(box, workspace):
    for shown in (12, 21):
        (workspace / "a.py").write_text(across(outline.MAX_HEADING, shown, 'def connect(token="') + '"): pass\n')
        assert_masked(box.call("read_file", {"path": "a.py", "outline": True}))


def test_no_part_of_a_secret_shows_in_an_edits_result_or_hint(box, workspace):
    for shown in (12, 21):
        (workspace / "a.txt").write_text(across(edit_file.MAX_DIFF_WIDTH, shown, "old") + "\n")
        assert_masked(box.call("edit_file", {"path": "a.txt", "old_string": "old", "new_string": "new"}))
        (workspace / "a.txt").write_text(across(replacement.MAX_HINT_WIDTH, shown, "old") + "\n")
        assert_masked(box.call("edit_file", {"path": "a.txt", "old_string": "odd" + "." * 250, "new_string": "new"}))


def test_no_part_of_a_secret_shows_in_the_diff_of_an_edit_a_preview_or_a_script_in_tmp(box, workspace):
    (workspace / "a.txt").write_text(across(diffs.MAX_LINE, 12, "one") + "\n")
    assert_masked(box.call("edit_file", {"path": "a.txt", "old_string": "one", "new_string": "two"}).changes)
    assert_masked(box.call("bash", {"command": "sed -i s/two/six/ a.txt"}).changes)
    assert_masked(box.asked[-1].changes)
    assert_masked(box.undo().changes)
    box.call("bash", {"command": "cp a.txt /tmp/a.txt"})
    box.call("bash", {"command": "wc /tmp/a.txt", "direct": True})
    assert_masked(box.asked[-1].tmp_files)


def test_no_part_of_a_secret_shows_in_the_diff_of_an_agents_own_tool(box, workspace):
    (workspace / "a.txt").write_text(across(diffs.MAX_LINE, 12) + "\n")
    call = box.prepare(ExternalCall("write_file", ExternalEdit((FileEdit.writing("a.txt", "new\n"),))), {})
    assert_masked(call.request.changes)
    call.abandon()


def test_no_part_of_a_secret_shows_in_a_long_result_of_a_users_own_tool(box):
    @tool(read_only=True)
    def dump(shown: int) -> str:
        """Says much."""
        return across(dump.max_result // 2, shown) + "." * dump.max_result

    box.register(dump)
    assert_masked(box.call("dump", {"shown": 21}))
