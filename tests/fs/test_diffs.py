import random
import subprocess
from functools import partial

import pytest

from sandbox.fs import diffs
from sandbox.model import Change, ChangeKind
from sandbox.workspace.secrets.masking import Masking

describe = partial(diffs.describe, excerpt=Masking().excerpt)


def test_an_edit_shows_as_unified_hunks_with_counts():
    before = b"".join(b"line %d\n" % n for n in range(1, 21))
    after = before.replace(b"line 2\n", b"two\n").replace(b"line 20\n", b"line 20\nend")
    assert describe("a.txt", before, after) == Change(
        "a.txt",
        ChangeKind.MODIFIED,
        "@@ -1,5 +1,5 @@\n line 1\n-line 2\n+two\n line 3\n line 4\n line 5\n"
        "@@ -18,3 +18,4 @@\n line 18\n line 19\n line 20\n+end\n\\ No newline at end of file\n",
        added=2,
        removed=1,
    )


@pytest.mark.parametrize(
    ("before", "after", "kind", "diff", "detail"),
    [
        (None, b"a\n", "created", "@@ -0,0 +1 @@\n+a\n", ""),
        (b"a\n", None, "deleted", "@@ -1 +0,0 @@\n-a\n", ""),
        (None, b"", "created", "", "empty"),
        (b"a\n", b"a\r\n", "modified", "@@ -1 +1 @@\n-a\n+a\r\n", ""),
        (None, b"a\rb\x0cc\xff\n", "created", "@@ -0,0 +1 @@\n+a\rb\x0cc\\xff\n", ""),
        (b"a", b"\0" * 2048, "modified", "", "binary, 1 byte -> 2 KiB"),
        pytest.param(None, b"a" * (5 << 20), "created", "", "too large to show, 5 MiB", id="large"),
    ],
)
def test_each_kind_of_content_is_described(before, after, kind, diff, detail):
    change = describe("f", before, after)
    assert (change.kind, change.diff, change.detail) == (kind, diff, detail)


def test_a_small_edit_of_a_large_file_is_shown_at_its_line():
    before = b"".join(b"line %d\n" % number for number in range(1, 500_000))
    assert len(before) > diffs.MAX_FILE
    change = describe("f", before, before.replace(b"line 250000\n", b"one\ntwo\n"))
    assert change.diff.startswith("@@ -249997,7 +249997,8 @@\n line 249997\n")
    assert (change.added, change.removed) == (2, 1)
    assert describe("f", before, b"first\n" + before + b"last\n").detail.startswith("too large to show")


def test_what_is_cut_is_said_and_still_counted():
    change = describe("f", None, b"some text\n" * 100_000)
    assert len(change.diff) <= diffs.MAX_DIFF
    assert change.detail.startswith("diff cut after")
    assert change.added == 100_000
    assert "more on this line" in describe("f", None, b"x" * 50_000 + b"\n").diff


def test_scattered_edits_in_a_long_file_stay_small():
    for lines in ([b"%d\n" % n for n in range(100_000)], [b"%d\n" % (n % 2) for n in range(100_000)]):
        edited = [b"edited\n" if n % 10_000 == 5 else line for n, line in enumerate(lines)]
        change = describe("f", b"".join(lines), b"".join(edited))
        assert (change.added, change.removed) == (10, 10)


@pytest.mark.parametrize("seed", range(40))
def test_patch_turns_the_old_file_into_the_new(seed, tmp_path):
    rng = random.Random(seed)
    words = rng.choice((2, 20, 5000))
    old = [b"%d\n" % rng.randrange(words) for _ in range(rng.choice((1, 10, 100, 3000)))]
    new = list(old)
    for _ in range(rng.randint(1, 8)):
        at = rng.randint(0, len(new))
        new[at : at + rng.randint(0, 4)] = [b"%d\n" % rng.randrange(words) for _ in range(rng.randint(0, 4))]
    before, after = b"".join(old), b"".join(new) + rng.choice((b"end", b"end\n"))
    (tmp_path / "f").write_bytes(before)
    patch = "--- a/f\n+++ b/f\n" + describe("f", before, after).diff
    subprocess.run(["git", "apply"], input=patch.encode(), cwd=tmp_path, check=True)
    assert (tmp_path / "f").read_bytes() == after
