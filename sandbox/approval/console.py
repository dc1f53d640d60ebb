"""A terminal that a question can be put to."""

from __future__ import annotations

import fcntl
import os
import select
import socket
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from sandbox.cancel import Cancel
from sandbox.places import wants_colour

QUIET = 0.25
"""Seconds without a key before a question appears, so that someone who is typing does not answer it by accident."""
_RESET = "\x18\x1b\\\x1b7\x1b[r\x1b8\x1b[0m\x1b(B\x0f\x1b[?7h"
"""Ends whatever earlier output left in force: an open sequence, margins, hidden text, another character set."""


class Console(Protocol):
    @property
    def colour(self) -> bool: ...

    def size(self) -> tuple[int, int]:
        """Columns and rows."""

    def ask(self, text: str, fresh: bool, cancel: Cancel) -> str | None:
        """Show text and read a line. If `fresh`, it first waits for typing to stop. None: no answer."""

    def close(self) -> None: ...


class Tty:
    """This process's controlling terminal, held against other prompts until it is closed. OSError if there is none."""

    def __init__(self) -> None:
        self._fd = os.open("/dev/tty", os.O_RDWR | os.O_NOCTTY)
        self._dumb = os.environ.get("TERM", "dumb") == "dumb"
        self.colour = wants_colour()
        self._turn: int | None = None

    def size(self) -> tuple[int, int]:
        columns, lines = os.get_terminal_size(self._fd)
        return columns or 80, lines or 24

    def _write(self, text: str) -> None:
        data = memoryview(text.encode(errors="replace"))
        while data:
            data = data[os.write(self._fd, data) :]

    def ask(self, text: str, fresh: bool, cancel: Cancel) -> str | None:
        wake, waker = socket.socketpair()
        with wake, waker, cancel.calling(waker.close):
            return self.converse(text, fresh, wake.fileno())

    def converse(self, text: str, fresh: bool, wake: int) -> str | None:
        """`ask`, given up as soon as the descriptor `wake` can be read."""
        shown, newline, prompt = text.rpartition("\n")
        try:
            if not self._take_turn(wake):
                return None
            with self._mode(lines=False):
                while fresh and self._read(wake, QUIET):
                    pass
                self._write(("\n" if self._dumb else f"{_RESET}\n\x1b[J") * fresh + shown + newline)
            with self._mode(lines=True):
                self._write(prompt)
                line = b""
                try:
                    line = self._read(wake, None)
                finally:
                    self._write("" if line.endswith(b"\n") else "\n")
        except (OSError, termios.error):  # The terminal hung up.
            return None
        return line.decode(errors="replace").strip() if line.endswith(b"\n") else None

    def close(self) -> None:
        os.close(self._fd)
        if self._turn is not None:
            os.close(self._turn)

    def _take_turn(self, wake: int) -> bool:
        """Two prompts on one terminal would each take the other's answer. A session has one terminal."""
        if self._turn is None:
            leader = f"/proc/{os.getsid(0)}"
            self._turn = os.open(leader if os.path.exists(leader) else "/dev/tty", os.O_RDONLY)
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(self._turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            if _ready([wake], 0.05):
                return False

    def _read(self, wake: int, timeout: float | None) -> bytes:
        return os.read(self._fd, 4096) if _ready([self._fd, wake], timeout) == [self._fd] else b""

    @contextmanager
    def _mode(self, lines: bool) -> Iterator[None]:
        """Read whole, echoed lines or single, silent keys. Input that is waiting is thrown away before and after."""
        before = termios.tcgetattr(self._fd)
        mode = termios.tcgetattr(self._fd)
        mode[0] |= termios.ICRNL
        mode[1] |= termios.OPOST | termios.ONLCR
        editing = termios.ICANON | termios.ECHO
        mode[3] = (mode[3] | editing if lines else mode[3] & ~editing) | termios.ISIG
        mode[6][termios.VMIN], mode[6][termios.VTIME] = 1, 0
        termios.tcsetattr(self._fd, termios.TCSAFLUSH, mode)
        try:
            yield
        finally:
            termios.tcsetattr(self._fd, termios.TCSAFLUSH, before)


def _ready(descriptors: list[int], timeout: float | None) -> list[int]:
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poll.poll(timeout and timeout * 1000)]
