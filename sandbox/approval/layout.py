"""Rows of a prompt.

Every character goes through `rows`, which escapes it and wraps it behind a margin. So text from an agent can neither
act on a terminal nor start a row, and the number of rows is the height on the screen.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from enum import StrEnum
from itertools import islice
from unicodedata import east_asian_width

from sandbox.text import plural, visible


class Style(StrEnum):
    """Values are SGR parameters."""

    PLAIN = ""
    BOLD = "1"
    DIM = "2"
    ADDED = "32"
    REMOVED = "31"
    HUNK = "36"
    NOTICE = "33"
    ALERT = "1;31"
    MARKED = "1;4;33"


Span = tuple[str, Style]
Row = tuple[Span, ...]
BLANK: Row = ()
NARROWEST = 20
_DIFF_STYLES = {"+": Style.ADDED, "-": Style.REMOVED, "@": Style.HUNK}


def diff_lines(diff: str) -> Iterator[Span]:
    return ((line, _DIFF_STYLES.get(line[:1], Style.PLAIN)) for line in diff.removesuffix("\n").split("\n"))


def rows(width: int, margin: str, *spans: str | Span, then: str | None = None) -> Iterator[Row]:
    """One line, wrapped. Rows after the first have the margin `then`, which is indented further unless given."""
    then = " " * (len(margin) + 2) if then is None else then
    row: list[Span] = [(margin, Style.DIM)]
    room = width - len(margin)
    for span in spans:
        text, style = (span, Style.PLAIN) if isinstance(span, str) else span
        text, start = visible(text, one_line=True), 0
        while (end := _fitting(text, start, room)) < len(text):
            space = text.rfind(" ", start, end)
            if space > start + (end - start) // 2:
                end = space + 1
            yield (*row, (text[start:end], style))
            row, room, start = [(then, Style.DIM)], max(width - len(then), 2), end
        row.append((text[start:], style))
        room -= cells(text[start:])
    yield tuple(row)


def quoted(width: int, *spans: str | Span) -> Iterator[Row]:
    """One line of a command, a diff or some output."""
    untabbed = ((s.replace("\t", "    ") if isinstance(s, str) else (s[0].replace("\t", "    "), s[1])) for s in spans)
    return rows(width, "  │ ", *untabbed, then="  ┆ ")


def omitted(width: int, what: str) -> Iterator[Row]:
    return rows(width, "  ", (f"… {what} not shown", Style.NOTICE))


def clipped(width: int, source: Iterable[Row], limit: int | None) -> list[Row]:
    """The first `limit` rows, and a notice that counts the rest."""
    source = iter(source)
    kept = list(islice(source, limit))
    if rest := sum(1 for _ in source):
        kept += omitted(width, plural(rest, "more line"))
    return kept


def paint(lines: Iterable[Row], colour: bool) -> str:
    return "".join(
        "".join(f"\x1b[{style}m{text}\x1b[0m" if colour and style and text else text for text, style in row) + "\n"
        for row in lines
    )


def cells(text: str) -> int:
    """Never less than the text takes on a screen."""
    return len(text) if text.isascii() else sum(map(_cell, text))


def _cell(character: str) -> int:
    return 2 if east_asian_width(character) in "WF" else 1


def _fitting(text: str, start: int, room: int) -> int:
    """Where the longest piece from `start` that fits in `room` ends."""
    piece = text[start : start + room]
    if not piece.isascii():
        for index, character in enumerate(piece):
            room -= _cell(character)
            if room < 0:
                return start + index
    return start + len(piece)
