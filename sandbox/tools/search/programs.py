"""Runs the programs of one search in the lane, with no shell, under one deadline."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

from sandbox.errors import ToolError
from sandbox.model import Ending, Process
from sandbox.tools.base import ToolContext

MAX_SECONDS = 30.0
"""For all the searches of one call."""
MAX_OUTPUT = 64 << 20
"""Bytes that are kept of what one program prints."""
MAX_ARGUMENT_CHARACTERS = 60_000
_NARROW = "Narrow it with path, glob or a simpler pattern."


class ProgramOutput(NamedTuple):
    code: int
    text: str
    errors: str
    whole: bool
    """Whether `text` is all that the program printed."""

    def all_text(self) -> str:
        if not self.whole:
            raise ToolError(f"The search found too much to hold. {_NARROW}")
        return self.text


class Programs:
    """Runs programs for one call. Its deadline counts from when the first one starts."""

    def __init__(self, context: ToolContext) -> None:
        self._context = context
        self._allowed = min(MAX_SECONDS, context.policy.limits.timeout)

    def run(self, command: Sequence[str], cwd: str, stdin: str | None = None, locale: str = "C.UTF-8") -> ProgramOutput:
        """Run a program to its end. If the lane lacks it, the code is 127."""
        process = Process(
            tuple(command),
            cwd,
            timeout=max(0.01, self._deadline - time.monotonic()),
            keep=MAX_OUTPUT,
            spill=False,
            stdin=None if stdin is None else stdin.encode(errors="surrogateescape"),
            env={"LC_ALL": locale},
            cancel=self._context.cancel,
        )
        with self.in_time():
            finished = self._context.runner.run(process)
        if finished.ending is Ending.TIMEOUT:
            raise self._too_slow()
        if finished.exit_code is None or finished.exit_code > 128:
            raise ToolError(f"The search was stopped ({finished.ending}, code {finished.exit_code}). {_NARROW}")
        out, errors = finished.stdout, finished.stderr
        whole = out.size == len(out.head) + len(out.tail)
        text = (out.head + out.tail if whole else out.head).decode(errors="surrogateescape")
        return ProgramOutput(
            finished.exit_code, text, (errors.head + errors.tail).decode(errors="surrogateescape"), whole
        )

    @contextmanager
    def in_time(self) -> Iterator[None]:
        """Wrap a piece of work in the lane. It raises `ToolError` if that fails, is cancelled or ends too late."""
        deadline = self._deadline
        try:
            yield
        except OSError as error:
            raise ToolError(f"Cannot search there: {error.strerror}.") from None
        if self._context.cancel and self._context.cancel.cancelled:
            raise ToolError("The search was cancelled.")
        if time.monotonic() > deadline:
            raise self._too_slow()

    def shorten_deadline(self, seconds: float) -> None:
        """Allow at most this much more time."""
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    @cached_property
    def _deadline(self) -> float:
        return time.monotonic() + self._allowed

    def _too_slow(self) -> ToolError:
        return ToolError(f"The search was stopped after {self._allowed:g} s. {_NARROW}")


def batches(names: Sequence[str]) -> Iterator[list[str]]:
    """Relative paths as arguments that no program takes for a flag, in batches that fit on a command line."""
    batch: list[str] = []
    room = MAX_ARGUMENT_CHARACTERS
    for name in names:
        batch.append("./" + name)
        room -= len(name) + 10
        if room < 0:
            yield batch
            batch, room = [], MAX_ARGUMENT_CHARACTERS
    if batch:
        yield batch
