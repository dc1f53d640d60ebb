"""From an engine's listing of one file to the lines that a page shows."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sandbox.fs.encoding import readable
from sandbox.lanes.lane_files import Files
from sandbox.tools.content.paging import boundary
from sandbox.tools.search.engine import WIDTH, Query
from sandbox.tools.wording import PAGE

_SHOWN = 300
_LEAD = 100
_MOST_LINES = PAGE // 8
"""More than a page holds."""
_SLACK = 4
"""Bytes of the longest character, which no clip may split."""
_LINE = re.compile(r"^(\d+)(?::(\d+):|-)(.*)$", re.MULTILINE)


class Hit(NamedTuple):
    number: int
    column: int
    """Of the first match, in bytes from 1. Zero for a line of context."""
    text: str


def hits_in(listing: str) -> Iterator[Hit]:
    return (Hit(int(line[1]), int(line[2] or 0), line[3]) for line in _LINE.finditer(listing))


def hits_between(listing: str, start: int, stop: int, query: Query) -> list[Hit]:
    """Matching lines `start` to `stop`, with their context. That ends at any other match."""
    chosen: list[Hit] = []
    context: list[Hit] = []
    index, last = 0, None
    for hit in hits_in(listing):
        if not hit.column:
            (chosen if last is not None and hit.number <= last + query.after else context).append(hit)
            continue
        if index >= stop or len(chosen) > _MOST_LINES:
            break
        if index >= start:
            chosen += [*(near for near in context if near.number >= hit.number - query.before), hit]
            last = hit.number
        context, index = [], index + 1
    return chosen


def clipped(hits: Sequence[Hit], path: str, files: Files) -> list[str]:
    """Each line, or the part of it round the match. An engine brings back only the start of a long line."""
    raws = [hit.text.removesuffix("\r").removeprefix("\ufeff").encode(errors="surrogateescape") for hit in hits]
    starts = [hit.column - 1 - _LEAD if hit.column > _SHOWN - _LEAD else 0 for hit in hits]
    far = {
        hit.number: start - _SLACK
        for hit, raw, start in zip(hits, raws, starts, strict=True)
        if start + _SHOWN + _SLACK > WIDTH and len(raw) > WIDTH - _SLACK
    }
    try:
        pieces = files.pieces(path, _SHOWN + 2 * _SLACK, list(far.items())) if far else []
    except OSError:
        pieces = [b""] * len(far)
    texts = {line: _part(piece.removesuffix(b"\r"), _SLACK) for line, piece in zip(far, pieces, strict=True)}
    return [
        texts.get(hit.number) or _part(raw, start if len(raw) > _SHOWN else 0)
        for hit, raw, start in zip(hits, raws, starts, strict=True)
    ]


def _part(raw: bytes, start: int) -> str:
    first, end = boundary(raw, start), boundary(raw, start + _SHOWN)
    return "[...] " * (start > 0) + readable(raw[first:end]) + " [...]" * (end < len(raw))
