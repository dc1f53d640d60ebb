"""The terminal prompt.

`Terminal` holds the dialogue, and needs only a `Console`. That is `Tty` in the person's own process. In the resident
service it is a proxy for the `Tty` of the client.
"""

from __future__ import annotations

import os
import re
import selectors
import shlex
import socket
import termios
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Protocol

from sandbox.approval.approvers import Approver
from sandbox.approval.rendering import (
    BLANK,
    MIN_WIDTH,
    Row,
    Span,
    Style,
    body,
    change_totals,
    headline,
    label,
    paint,
    recap,
    rows,
)
from sandbox.approval.request import Answer, Choice, Request, with_folders
from sandbox.cancel import Cancel
from sandbox.fs.files import FileLock, locked
from sandbox.fs.system import DeviceSelector, session_folder
from sandbox.model import Change, Role
from sandbox.places import user_name, wants_colour
from sandbox.summary import git_text, summarise
from sandbox.text import plural

NO_TERMINAL = "There is no terminal to ask on. A person can run the call in one, or pass --yes or --defer."
_CLOSED = "The prompt was closed without an answer."
KEYS = {
    Choice.ONCE: "y",
    Choice.SESSION: "s",
    Choice.ALWAYS: "a",
    Choice.ACCEPT_EDITS: "e",
    Choice.DIRECT: "r",
    Choice.NO: "n",
}
_WORDS = {"yes": "y", "once": "y", "session": "s", "always": "a", "no": "n", "none": "n", "view": "v", "?": "v"}
MAX_TO_PICK = 40
QUIET = 0.25
"""Seconds without a key before a question appears, so that someone who is typing does not answer it by accident."""
_RESET = "\x18\x1b\\\x1b7\x1b[r\x1b8\x1b[0m\x1b(B\x0f\x1b[?7h"
"""Ends whatever earlier output left in force: an open sequence, margins, hidden text, another character set."""


class Console(Protocol):
    """A terminal that a question can be put to."""

    @property
    def colour(self) -> bool: ...

    def size(self) -> tuple[int, int]:
        """Columns and rows."""

    def ask(self, text: str, fresh: bool, cancel: Cancel) -> str | None:
        """Show text and read a line. If `fresh`, it first waits for typing to stop. None if no line came."""

    def close(self) -> None: ...


class Tty:
    """This process's controlling terminal, held against other prompts until it is closed. OSError if there is none."""

    def __init__(self) -> None:
        self._fd = os.open("/dev/tty", os.O_RDWR | os.O_NOCTTY)
        self._dumb = os.environ.get("TERM", "dumb") == "dumb"
        self.colour = wants_colour()
        self._prompt_lock: FileLock | None = None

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
            return self.ask_until_readable(text, fresh, wake.fileno())

    def ask_until_readable(self, text: str, fresh: bool, wake: int) -> str | None:
        """`ask`, given up as soon as the descriptor `wake` can be read."""
        shown, newline, prompt = text.rpartition("\n")
        try:
            self._lock_terminal(wake)
            with self._mode(lines=False):
                while fresh and self._read_input(wake, QUIET):
                    pass
                if fresh:
                    shown = ("\n" if self._dumb else f"{_RESET}\n\x1b[J") + shown
                self._write(shown + newline)
            with self._mode(lines=True):
                self._write(prompt)
                line = b""
                try:
                    line = self._read_input(wake, None)
                finally:
                    self._write("" if line.endswith(b"\n") else "\n")
        except (OSError, termios.error):  # The terminal hung up, or the wait for it was given up.
            return None
        return line.decode(errors="replace").strip() if line.endswith(b"\n") else None

    def close(self) -> None:
        os.close(self._fd)
        if self._prompt_lock is not None:
            self._prompt_lock.release()

    def _lock_terminal(self, wake: int) -> None:
        """Wait for other prompts on this terminal, which would take this one's answer. `BlockingIOError` if woken.

        A session has one terminal, so the lock is on a folder that stands for the session.
        """
        if self._prompt_lock is None:
            self._prompt_lock = locked(session_folder() or "/dev/tty", give_up=lambda: bool(_ready([wake], 0.05)))

    def _read_input(self, wake: int, timeout: float | None) -> bytes:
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
    with DeviceSelector() as selector:
        for descriptor in descriptors:
            selector.register(descriptor, selectors.EVENT_READ)
        return [key.fd for key, _ in selector.select(timeout)]


class Terminal(Approver):
    """Asks on the controlling terminal, whatever stdin and stdout are."""

    channel = "terminal"

    def __init__(self, console: Callable[[], Console] = Tty) -> None:
        self._console = console

    def ask(self, requests: Sequence[Request], cancel: Cancel) -> list[Answer]:
        try:
            console = self._console()
        except OSError:
            return [Answer.unanswered(NO_TERMINAL)] * len(requests)
        with closing(console):
            dialogue = _Dialogue(console, cancel)
            try:
                return dialogue.many(requests) if len(requests) > 1 else [dialogue.one(requests[0])]
            except EOFError:
                return [Answer(Choice.NO, _CLOSED, channel=self.channel)] * len(requests)


class _Dialogue:
    """The questions and answers of one prompt. Its methods raise `EOFError` if no answer comes."""

    def __init__(self, console: Console, cancel: Cancel) -> None:
        self._console = console
        self._cancel = cancel

    @property
    def _width(self) -> int:
        return max(self._console.size()[0], MIN_WIDTH)

    @property
    def _height(self) -> int:
        return self._console.size()[1]

    def one(self, request: Request) -> Answer:
        choices = {KEYS[choice]: choice for choice in request.choices}
        options = {key: label(choice) for key, choice in choices.items()}
        options |= {"p": "pick files"} if request.selectable else {}
        options |= {"m": "no, with a message", "v": "view everything"}

        def screen() -> list[Row]:
            menu = [BLANK, *self._menu(options)]
            if request.grants:
                keys = "[s] and [a] allow" if Choice.ALWAYS in request.choices else "[s] allows"
                menu += rows(self._width, f"  {keys}  ", (", ".join(map(str, request.grants)), Style.HUNK))
            return self._fit(body(request, self._width), lambda room: recap(request, self._width, room), menu)

        while (key := self._choose(screen, options, [request])) == "p":
            if picked := self._pick(request):
                return picked
        return self._refusal() if key == "m" else _answer(choices[key])

    def many(self, requests: Sequence[Request]) -> list[Answer]:
        options = {"y": "yes to all, once", "n": "no to all", "m": "no, with a message", "o": "one by one"}
        options |= {"1 3": "only these", "v": "view everything"}

        def index(room: int) -> list[Row]:
            return [
                row
                for number, request in enumerate(requests, 1)
                for row in rows(
                    self._width,
                    f"{number:>3}  ",
                    headline(request, self._width // 2),
                    "  ",
                    *change_totals(request.changes),
                )
            ]

        def screen() -> list[Row]:
            menu = [BLANK, *rows(self._width, "", (f"{len(requests)} calls need approval.", Style.BOLD))]
            return self._fit(self._all_requests(requests, False), index, [*menu, *self._menu(options)])

        key = self._choose(screen, options, requests)
        if key == "o":
            return [self.one(request) for request in requests]
        if key == "m":
            return [self._refusal()] * len(requests)
        chosen = range(1, len(requests) + 1) if key == "y" else _numbers(key, len(requests))
        return [_answer(Choice.ONCE if number in chosen else Choice.NO) for number in range(1, len(requests) + 1)]

    def _choose(self, screen: Callable[[], list[Row]], options: dict[str, str], requests: Sequence[Request]) -> str:
        lines, fresh = screen(), True
        while True:
            typed = self._read(lines, "> ", fresh).lower()
            key = _WORDS.get(typed, typed)
            if key == "v":
                self._page(self._all_requests(requests, True))
                lines, fresh = screen(), True
            elif (key in options and key.isalpha()) or (len(requests) > 1 and _numbers(key, len(requests))):
                return key
            else:
                hint = f"Type one of {', '.join(options)}, then Enter."
                lines, fresh = list(rows(self._width, "", (hint, Style.NOTICE))), False

    def _pick(self, request: Request) -> Answer | None:
        """A yes to some of the changes. None if the person goes back."""
        groups = _groups_to_pick(request.selectable)
        paths, lines = list(groups), [BLANK]
        for number, (path, changes) in enumerate(groups.items(), 1):
            name = path if [path] == [change.path for change in changes if not change.folder] else f"{path}/"
            git = "; ".join(git_text(change) for change in changes if change.role == Role.GIT)
            totals = [git] if git else change_totals(changes)
            lines += rows(self._width, f"{number:>3}  ", *totals, "  ", (name, Style.BOLD))
        lines += rows(self._width, "", "Type numbers, as 1 3 or 2-4, or paths. Enter alone goes back.")
        while typed := self._read(lines, "Apply only: ", False):
            try:
                chosen = [paths[number - 1] for number in _numbers(typed, len(paths))] or shlex.split(typed)
                return request.resolve(replace(_answer(Choice.ONCE), paths=chosen))
            except ValueError as error:
                lines = list(rows(self._width, "", (str(error), Style.NOTICE)))
        return None

    def _refusal(self) -> Answer:
        return _answer(Choice.NO, self._read([], "Message for the model: ", False))

    def _all_requests(self, requests: Sequence[Request], everything: bool) -> list[Row]:
        lines: list[Row] = []
        for number, request in enumerate(requests, 1):
            if len(requests) > 1:
                if number > 1:
                    lines.append(BLANK)
                lines.append(((f"[{number} of {len(requests)}]", Style.BOLD),))
            lines += body(request, self._width, everything)
        return lines

    def _fit(self, lines: list[Row], summary: Callable[[int], list[Row]], menu: list[Row]) -> list[Row]:
        """Where the start scrolls off the screen, the foot says so and repeats what matters most."""
        room = self._height - len(menu) - 1
        if len(lines) <= room:
            return lines + menu
        notice = f"↑ {plural(len(lines), 'line')}, more than fit on this screen. Scroll up, or type v."
        return [*lines, BLANK, *summary(room - 3), *rows(self._width, "", (notice, Style.NOTICE)), *menu]

    def _page(self, lines: list[Row]) -> None:
        step = max(self._height - 2, 1)
        for start in range(0, len(lines), step):
            end = min(start + step, len(lines))
            prompt = f"{end:,} of {len(lines):,} lines. Enter: {'more, q: ' if end < len(lines) else ''}back "
            if self._read(lines[start:end], prompt, False):
                return

    def _menu(self, options: dict[str, str]) -> Iterator[Row]:
        row: list[Span] = []
        for key, text in options.items():
            item = [(f"  [{key}]", Style.BOLD), (f" {text}", Style.PLAIN)]
            if row and sum(len(piece) for piece, _ in row + item) > self._width:
                yield from rows(self._width, "", *row)
                row = []
            row += item
        yield from rows(self._width, "", *row)

    def _read(self, lines: list[Row], prompt: str, fresh: bool) -> str:
        line = self._console.ask(paint(lines, self._console.colour) + prompt, fresh, self._cancel)
        if line is None:
            raise EOFError
        return line


def _answer(choice: Choice, message: str = "") -> Answer:
    return Answer(choice, message, user_name(), Terminal.channel)


def _groups_to_pick(changes: Sequence[Change]) -> dict[str, list[Change]]:
    """An entry for each file, folder of output and repository. While those are too many, a top folder becomes one."""
    choices = summarise(changes).choices
    parents = set(map(os.path.dirname, choices))  # Picking one of these would pick all that is in it.
    by_top: dict[str, list[str]] = {}
    for path in choices:
        if path not in parents:
            by_top.setdefault(path.partition("/")[0], []).append(path)
    count = sum(map(len, by_top.values()))
    groups: dict[str, list[Change]] = {}
    for top, paths in sorted(by_top.items(), key=lambda item: -len(item[1])):
        together = count > MAX_TO_PICK and len(paths) > 1
        groups |= {path: [] for path in ([top] if together else paths)}
        count -= len(paths) - 1 if together else 0
    for change in changes:
        if owner := next((path for path in with_folders(change.path) if path in groups), None):
            groups[owner].append(change)
    return dict(sorted(groups.items()))


def _numbers(typed: str, count: int) -> set[int]:
    """`1 3`, `1,3` or `2-4`. Empty unless all of it names entries of the list."""
    chosen: set[int] = set()
    for word in typed.replace(",", " ").split():
        match = re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", word)
        if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= count:
            return set()
        chosen.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return chosen
