"""Turns what a job writes to its terminal into the text that a person would read there. It does no I/O.

pyte keeps the screen. A reading gives what is new since the last: only the added text if the job just went on writing,
else all from the first line that it rewrote, and the whole screen of a full-screen program. Lines that wrapped are
joined again, so that a secret is still in one piece when it is masked.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Any

import pyte

from sandbox.runner.protocol import TERMINAL_COLUMNS, TERMINAL_ROWS

_ALTERNATE_SCREEN = frozenset({47, 1047, 1049})
_INVISIBLE = re.compile(rb"\x1b\[[<=>?]?[\d;:]*m|\x1b[P^_][^\x1b]{0,4096}\x1b\\")
"""Colours, and messages to the terminal itself, parts of which pyte would print."""


class TerminalScreen:
    def __init__(self) -> None:
        self._screen = _ScrollingScreen()
        self._stream = pyte.ByteStream(self._screen)
        self._shown = ""
        """The screen's text at the last reading."""

    def read(self, data: bytes) -> str:
        """Take in more output, and give the new text."""
        for piece in re.split(rb"(?=\x1b)", _INVISIBLE.sub(b"", data)):
            with suppress(TypeError, ValueError, LookupError, AssertionError):  # pyte's answers to odd sequences
                self._stream.feed(piece)
        scrolled, shown = self._screen.take_scrolled(), self._shown
        self._shown = self._screen.text()
        text = scrolled + self._shown
        same = len(os.path.commonprefix((shown, text)))  # noqa: RUF071
        if not shown[same:].strip(" "):
            return text[same:]
        start = 0 if self._screen.is_alternate and not scrolled else text.rfind("\n", 0, same) + 1
        return ("" if shown.endswith("\n") else "\n") + text[start:]


class _ScrollingScreen(pyte.Screen):
    """Also keeps the lines that leave the top, and knows which lines go on in the next."""

    def __init__(self) -> None:
        self.is_alternate = self._drawing = False
        self._scrolled: list[str] = []
        super().__init__(TERMINAL_COLUMNS, TERMINAL_ROWS)

    def take_scrolled(self) -> str:
        scrolled, self._scrolled = self._scrolled, []
        return "".join(scrolled)

    def text(self) -> str:
        """Down to the cursor, or to the last line that has anything on it."""
        last = max((self.cursor.y, *(y for y in range(self.lines) if self._cells(y).strip())))
        width = self.cursor.x if last == self.cursor.y else 0
        return "".join(map(self._line, range(last))) + max(
            self._cells(last).rstrip(), self._cells(last, width), key=len
        )

    def draw(self, data: str) -> None:
        self._drawing = True
        try:
            for piece in re.split("[\u200b-\u200f\u2060\ufe00-\ufe0f\ufeff]", data):  # pyte stops at these
                super().draw(piece)
        finally:
            self._drawing = False

    def linefeed(self) -> None:
        vars(self.buffer[self.cursor.y])["wraps"] = self._drawing
        super().linefeed()

    def index(self) -> None:
        top, bottom = self.margins or (0, self.lines - 1)
        if self.cursor.y == bottom and top == 0 and not self.is_alternate:
            self._scrolled.append(self._line(0))
        super().index()

    def set_mode(self, *modes: int, **options: Any) -> None:
        self._switch(modes, alternate=True)
        super().set_mode(*modes, **options)

    def reset_mode(self, *modes: int, **options: Any) -> None:
        self._switch(modes, alternate=False)
        super().reset_mode(*modes, **options)

    def _switch(self, modes: tuple[int, ...], alternate: bool) -> None:
        """A full-screen program starts on an empty screen, and leaves one."""
        if alternate != self.is_alternate and not _ALTERNATE_SCREEN.isdisjoint(modes):
            if alternate:
                self._scrolled.append(self.text())
            self.is_alternate = alternate
            self.buffer.clear()
            self.cursor_position()

    def _line(self, y: int) -> str:
        wraps = vars(self.buffer[y]).get("wraps") and not self.is_alternate
        return self._cells(y) if wraps else self._cells(y).rstrip() + "\n"

    def _cells(self, y: int, width: int | None = None) -> str:
        line = self.buffer[y]
        return "".join([line[x].data for x in range(max(line, default=-1) + 1 if width is None else width)])
