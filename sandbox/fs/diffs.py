"""What changed in one file, for people to read. Time and size are bounded, and whatever is left out is said."""

from __future__ import annotations

import difflib
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from io import BytesIO
from itertools import pairwise
from typing import NamedTuple

from sandbox.model import Change, ChangeKind
from sandbox.text import plural, size

MAX_FILE = 4 << 20
"""Bytes whose lines are compared: of a file, or of the stretch of a larger one in which the changes lie."""
MAX_DIFF = 200_000
"""Characters of one diff."""
MAX_LINE = 10_000
"""Bytes shown of one line."""

Excerpt = Callable[[bytes, int, int], bytes]
"""Gives the bytes between two offsets, and masks a secret that either divides. No later masking would recognise it."""

_CONTEXT = 3
_BLOCK = 1 << 14
_MAX_EFFORT = 2_000_000
"""Pairs of lines that difflib, which is quadratic at best, may look at for one file."""


class _Replacement(NamedTuple):
    """`old[old_start:old_end]` became `new[new_start:new_end]`."""

    old_start: int
    old_end: int
    new_start: int
    new_end: int


def describe(path: str, before: bytes | None, after: bytes | None, excerpt: Excerpt) -> Change:
    """The change from `before` to `after`, where None is no file."""
    if before is not None and after is not None and max(len(before), len(after)) > MAX_FILE:
        # The files are too large to compare whole, but most edits are small.
        start, tail = _common_ends(before, after)
        old, new = before[start : len(before) - tail], after[start : len(after) - tail]
        if (change := _describe(path, old, new, excerpt, before.count(b"\n", 0, start))).diff:
            return change
    return _describe(path, before, after, excerpt, 0)


def _common_ends(before: bytes, after: bytes) -> tuple[int, int]:
    """The bytes that both start with and end with, in whole lines, less a margin for the diff's context."""
    start = _common_start(before, after)
    tail = _common_start(before[start:][::-1], after[start:][::-1])
    start = before.rfind(b"\n", 0, max(0, start - _BLOCK)) + 1
    return start, len(before) - (before.find(b"\n", len(before) - tail + _BLOCK) + 1 or len(before))


def _common_start(one: bytes, other: bytes) -> int:
    """How many bytes both start with, rounded down to a whole block."""
    blocks = range(0, min(len(one), len(other)) + 1, _BLOCK)
    return next((at for at in blocks if one[at : at + _BLOCK] != other[at : at + _BLOCK]), blocks[-1])


def _describe(path: str, before: bytes | None, after: bytes | None, excerpt: Excerpt, skipped_lines: int) -> Change:
    kind = ChangeKind.CREATED if before is None else ChangeKind.DELETED if after is None else ChangeKind.MODIFIED
    sides = [side for side in (before, after) if side is not None]
    lengths = " -> ".join(size(len(side)) for side in sides)
    if any(b"\0" in side for side in sides):
        return Change(path, kind, detail=f"binary, {lengths}")
    if any(len(side) > MAX_FILE for side in sides):
        return Change(path, kind, detail=f"too large to show, {lengths}")
    if not any(sides):
        return Change(path, kind, detail="empty")
    old, new = BytesIO(before or b"").readlines(), BytesIO(after or b"").readlines()
    edits = list(_edits(old, new))
    shown: list[str] = []
    detail, limit = "", MAX_DIFF
    for line in _unified(old, new, edits, excerpt, skipped_lines):
        limit -= len(line)
        if limit < 0:
            detail = f"diff cut after {plural(len(shown), 'line')}" if shown else "diff left out"
            break
        shown.append(line)
    return Change(
        path,
        kind,
        "".join(shown),
        detail,
        added=sum(edit.new_end - edit.new_start for edit in edits),
        removed=sum(edit.old_end - edit.old_start for edit in edits),
    )


def _edits(old: Sequence[bytes], new: Sequence[bytes]) -> Iterator[_Replacement]:
    """Always a correct way from `old` to `new`, and a short one unless that takes more than `_MAX_EFFORT`."""
    effort = _MAX_EFFORT
    whole = _trim(old, new, _Replacement(0, len(old), 0, len(new)))
    for (i, j), (next_i, next_j) in pairwise(_anchors(old, new, whole)):
        if next_i == i + 1 and next_j == j + 1:
            continue
        gap = _trim(old, new, _Replacement(i + 1, next_i, j + 1, next_j))
        a, b = old[gap.old_start : gap.old_end], new[gap.new_start : gap.new_end]
        cost = len(a) * len(b) * min(len(a), len(b), 200) // 20 + len(a) * len(b)
        if 0 < cost <= effort:
            effort -= cost
            for tag, i1, i2, j1, j2 in difflib.SequenceMatcher(None, a, b).get_opcodes():
                if tag != "equal":
                    yield _Replacement(gap.old_start + i1, gap.old_start + i2, gap.new_start + j1, gap.new_start + j2)
        elif a or b:
            yield from _line_by_line(old, new, gap) if len(a) == len(b) else (gap,)


def _trim(old: Sequence[bytes], new: Sequence[bytes], edit: _Replacement) -> _Replacement:
    old_start, old_end, new_start, new_end = edit
    while old_start < old_end and new_start < new_end and old[old_start] == new[new_start]:
        old_start, new_start = old_start + 1, new_start + 1
    while old_start < old_end and new_start < new_end and old[old_end - 1] == new[new_end - 1]:
        old_end, new_end = old_end - 1, new_end - 1
    return _Replacement(old_start, old_end, new_start, new_end)


def _anchors(old: Sequence[bytes], new: Sequence[bytes], span: _Replacement) -> list[tuple[int, int]]:
    """The longest ordered run of lines that occur once on each side, between the two ends of `span`."""
    in_old, in_new = Counter(old[span.old_start : span.old_end]), Counter(new[span.new_start : span.new_end])
    place = {new[j]: j for j in range(span.new_start, span.new_end) if in_new[new[j]] == 1 == in_old[new[j]]}
    pairs = [(i, place[old[i]]) for i in range(span.old_start, span.old_end) if old[i] in place]
    ends: list[int] = []
    ranks = []
    for _, j in pairs:
        rank = bisect_left(ends, j)
        ends[rank : rank + 1] = [j]
        ranks.append(rank)
    run, wanted = [(span.old_end, span.new_end)], len(ends) - 1
    for pair, rank in zip(reversed(pairs), reversed(ranks), strict=True):
        if rank == wanted:
            run.append(pair)
            wanted -= 1
    return [(span.old_start - 1, span.new_start - 1), *reversed(run)]


def _line_by_line(old: Sequence[bytes], new: Sequence[bytes], gap: _Replacement) -> Iterator[_Replacement]:
    shift, start = gap.new_start - gap.old_start, None
    for i in range(gap.old_start, gap.old_end + 1):
        if i < gap.old_end and old[i] != new[i + shift]:
            start = i if start is None else start
        elif start is not None:
            yield _Replacement(start, i, start + shift, i + shift)
            start = None


def _unified(
    old: Sequence[bytes], new: Sequence[bytes], edits: Sequence[_Replacement], excerpt: Excerpt, skipped_lines: int
) -> Iterator[str]:
    """The hunks, numbered as if `skipped_lines` lines stood before both sides."""
    hunks: list[list[_Replacement]] = []
    for edit in edits:
        if not hunks or edit.old_start - hunks[-1][-1].old_end > 2 * _CONTEXT:
            hunks.append([])
        hunks[-1].append(edit)
    for hunk in hunks:
        first, last = hunk[0], hunk[-1]
        lead, trail = min(_CONTEXT, first.old_start), min(_CONTEXT, len(old) - last.old_end)
        old_range = _range(skipped_lines + first.old_start - lead, skipped_lines + last.old_end + trail)
        new_range = _range(skipped_lines + first.new_start - lead, skipped_lines + last.new_end + trail)
        yield f"@@ -{old_range} +{new_range} @@\n"
        at = first.old_start - lead
        for edit in hunk:
            yield from (_line(" ", line, excerpt) for line in old[at : edit.old_start])
            yield from (_line("-", line, excerpt) for line in old[edit.old_start : edit.old_end])
            yield from (_line("+", line, excerpt) for line in new[edit.new_start : edit.new_end])
            at = edit.old_end
        yield from (_line(" ", line, excerpt) for line in old[at : at + trail])


def _range(start: int, end: int) -> str:
    return str(end) if end - start == 1 else f"{start + (end > start)},{end - start}"


def _line(sign: str, line: bytes, excerpt: Excerpt) -> str:
    body = line.removesuffix(b"\n")
    shown = excerpt(body, 0, MAX_LINE) if len(body) > MAX_LINE else body
    text = sign + shown.decode(errors="backslashreplace") + "\n"
    if len(body) > MAX_LINE:
        text += f"\\ {size(len(body) - MAX_LINE)} more on this line\n"
    return text if line.endswith(b"\n") else text + "\\ No newline at end of file\n"
