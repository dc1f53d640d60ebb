"""From an engine's listing of one file to the lines that a page shows."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from sandbox.tools.content.encoding import readable
from sandbox.tools.content.paging import boundary
from sandbox.tools.files import Files
from sandbox.tools.search.engine import WIDTH, Query

_SHOWN = 300
_LEAD = 100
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
        if index >= stop:
            break
        if index >= start:
            chosen += [*(near for near in context if near.number >= hit.number - query.before), hit]
            last = hit.number
        context, index = [], index + 1
    return chosen


def clipped(hit: Hit, path: str, files: Files) -> str:
    """The line, or the part of it round the match. An engine brings back only the start of a long line."""
    raw = hit.text.removesuffix("\r").removeprefix("\ufeff").encode(errors="surrogateescape")
    if len(raw) <= _SHOWN:
        return readable(raw)
    start = hit.column - 1 - _LEAD if hit.column > _SHOWN - _LEAD else 0
    if start + _SHOWN + 4 > WIDTH and len(raw) > WIDTH - 4:
        try:
            raw = files.text(path, _SHOWN + 8, hit.number, start - 4)[0].data.partition(b"\n")[0].removesuffix(b"\r")
        except OSError:
            return "[...]"
        start = 4
    start, end = boundary(raw, start), boundary(raw, start + _SHOWN)
    return "[...] " * (start > 0) + readable(raw[start:end]) + " [...]" * (end < len(raw))
