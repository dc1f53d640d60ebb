"""One page of a file's lines. Lines end at `\\n` and nowhere else, as they do for grep."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import repeat
from operator import add
from typing import NamedTuple

from sandbox.fs.encoding import readable
from sandbox.lanes.lane_files import Window
from sandbox.workspace.secrets.masking import Masking

MAX_LINE = 2000
"""Characters of a line that are shown among other lines."""
MAX_PIECE = 40_000
"""Bytes of a long line that are shown when the call asks for its rest."""
MAX_SHOWN_END = 120
"""Bytes from the end of a clipped line that are shown too."""

_PREFIX = "{:6}\t".format
_CACHED_PREFIXES = 2048


class Clip(NamedTuple):
    """A line that is shown only in part."""

    row: int
    """Its place on the page."""
    resume: int
    """The byte within the line at which the rest starts."""
    end: str
    """Its last characters, if they are known and worth showing."""


class Page(NamedTuple):
    lines: list[str]
    """Without the `\\n`, but with a `\\r` that stood before it."""
    clips: list[Clip]
    more: bool
    """Whether lines follow."""
    ended: bool
    """Whether the last line is whole and has its `\\n`."""

    @property
    def content(self) -> str:
        """The text itself. A clipped line holds only its start."""
        return "\n".join(self.lines) + ("\n" if self.ended else "")


def page_of(stretch: Window, lead: bytes, limit: int, budget: int, masking: Masking) -> Page:
    """Up to `limit` lines and about `budget` characters from the start of a window, which is longer than `MAX_PIECE`.

    If the window starts within a line, the page is the next piece of that line alone. `lead` is then what stands just
    before it, where a secret may have begun.
    """
    window, last, skipped = stretch.data, stretch.last, stretch.skipped
    if skipped:
        limit = 1
    elif page := _plain_page(window, last, limit, budget):
        return page
    lines: list[str] = []
    clips, at, ended = [], 0, False
    while len(lines) < limit and at < len(window) and budget > 0:
        end = window.find(b"\n", at)
        whole = end >= 0 or last
        if not whole and lines:
            break
        raw = window[at:end] if end >= 0 else window[at:]
        keep = boundary(raw, MAX_PIECE) if skipped else _bytes_of_first(raw, MAX_LINE)
        if raw[keep:] in (b"", b"\r"):
            keep = len(raw)
        else:
            end_from = boundary(raw, max(keep, len(raw) - MAX_SHOWN_END))
            ending = readable(masking.excerpt(raw, end_from, len(raw))) if whole and not skipped else ""
            clips.append(Clip(len(lines), skipped + keep, ending.removesuffix("\r")))
        is_cut = skipped or keep < len(raw)
        lines.append(readable(masking.excerpt(lead + raw, len(lead), len(lead) + keep) if is_cut else raw))
        budget -= len(lines[-1]) + (7 if keep == len(raw) else 300)
        ended = end >= 0 and keep == len(raw)
        at += len(raw) + 1
    return Page(lines, clips, at < len(window) or not last, ended)


def _plain_page(window: bytes, last: bool, limit: int, budget: int) -> Page | None:
    """A fast path with no loop over the lines. None unless all the lines asked for fit, and none must be clipped."""
    *whole, rest = window.split(b"\n", min(limit, budget))
    full = len(whole) == limit
    body = window[: len(window) - len(rest)] if full else window
    if not (full or last) or len(body) + 7 * len(whole) > budget:
        return None
    lines = readable(body).split("\n")
    ended = not lines[-1]
    if ended:
        lines.pop()
    if max(map(len, lines), default=0) > MAX_LINE:
        return None
    return Page(lines, [], full and (bool(rest) or not last), ended and bool(lines))


def boundary(data: bytes, at: int) -> int:
    """The nearest place at or before `at` that splits no UTF-8 character."""
    if at >= len(data):
        return len(data)
    return next((place for place in range(at, max(at - 4, -1), -1) if data[place] & 0xC0 != 0x80), at)


def _bytes_of_first(raw: bytes, characters: int) -> int:
    """How many bytes the first `characters` characters take."""
    if len(raw) <= characters:
        return len(raw)
    start = raw[: boundary(raw, 4 * characters)].decode(errors="surrogateescape")[:characters]
    return len(start.encode(errors="surrogateescape"))


def numbered(lines: Sequence[str], first: int) -> list[str]:
    """Lines as `cat -n` shows them, without a closing `\\r`."""
    end = first + len(lines)
    prefixes = _cached_prefixes()[first:end] if end <= _CACHED_PREFIXES else map(_PREFIX, range(first, end))
    return list(map(add, prefixes, map(str.removesuffix, lines, repeat("\r"))))


@cache
def _cached_prefixes() -> list[str]:
    return list(map(_PREFIX, range(_CACHED_PREFIXES)))
