"""The terminal prompt."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

from sandbox.approval.approvers import Approver
from sandbox.approval.console import Console, Tty
from sandbox.approval.layout import BLANK, NARROWEST, Row, Span, Style, paint, rows
from sandbox.approval.listing import totals
from sandbox.approval.rendering import body, headline, label, recap
from sandbox.approval.request import Answer, Choice, Request
from sandbox.cancel import Cancel
from sandbox.places import user_name
from sandbox.text import plural

NO_TERMINAL = "There is no terminal to ask on. A person can run the call in one, or pass --yes or --defer."
_CLOSED = "The prompt was closed without an answer."
_KEYS = {
    Choice.ONCE: "y",
    Choice.SESSION: "s",
    Choice.ALWAYS: "a",
    Choice.ACCEPT_EDITS: "e",
    Choice.DIRECT: "r",
    Choice.NO: "n",
}
_WORDS = {"yes": "y", "once": "y", "session": "s", "always": "a", "no": "n", "none": "n", "view": "v", "?": "v"}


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
    def __init__(self, console: Console, cancel: Cancel) -> None:
        self._console = console
        self._cancel = cancel

    @property
    def _width(self) -> int:
        return max(self._console.size()[0], NARROWEST)

    @property
    def _height(self) -> int:
        return self._console.size()[1]

    def one(self, request: Request) -> Answer:
        choices = {_KEYS[choice]: choice for choice in request.choices}
        options = {key: label(choice) for key, choice in choices.items()}
        options |= {"m": "no, with a message", "v": "view everything"}

        def screen() -> list[Row]:
            menu = [BLANK, *self._menu(options)]
            if request.grants:
                menu += rows(self._width, "  [s] and [a] allow  ", (", ".join(map(str, request.grants)), Style.HUNK))
            return self._fit(body(request, self._width), lambda room: recap(request, self._width, room), menu)

        key = self._choose(screen, options, [request])
        return self._refusal() if key == "m" else _answer(choices[key])

    def many(self, requests: Sequence[Request]) -> list[Answer]:
        options = {"y": "yes to all, once", "n": "no to all", "m": "no, with a message", "o": "one by one"}
        options |= {"1 3": "only these", "v": "view everything"}

        def index(room: int) -> list[Row]:
            return [
                row
                for number, request in enumerate(requests, 1)
                for row in rows(
                    self._width, f"{number:>3}  ", headline(request, self._width // 2), "  ", *totals(request.changes)
                )
            ]

        def screen() -> list[Row]:
            menu = [BLANK, *rows(self._width, "", (f"{len(requests)} calls need approval.", Style.BOLD))]
            return self._fit(self._bodies(requests, False), index, [*menu, *self._menu(options)])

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
                self._page(self._bodies(requests, True))
                lines, fresh = screen(), True
            elif (key in options and key.isalpha()) or (len(requests) > 1 and _numbers(key, len(requests))):
                return key
            else:
                hint = f"Type one of {', '.join(options)}, then Enter."
                lines, fresh = list(rows(self._width, "", (hint, Style.NOTICE))), False

    def _refusal(self) -> Answer:
        return _answer(Choice.NO, self._read([], "Message for the model: ", False))

    def _bodies(self, requests: Sequence[Request], everything: bool) -> list[Row]:
        lines: list[Row] = []
        for number, request in enumerate(requests, 1):
            if len(requests) > 1:
                lines += [BLANK] * (number > 1) + [((f"[{number} of {len(requests)}]", Style.BOLD),)]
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
            prompt = f"{end:,} of {len(lines):,} lines. Enter: {'more, q: ' * (end < len(lines))}back "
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


def _numbers(typed: str, count: int) -> set[int]:
    """`1 3`, `1,3` or `2-4`. Empty unless all of it names requests."""
    chosen: set[int] = set()
    for word in typed.replace(",", " ").split():
        match = re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", word)
        if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= count:
            return set()
        chosen.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return chosen
