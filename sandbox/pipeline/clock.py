"""A command's timeout, which stands still while a person decides about one of its connections."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from time import monotonic

from sandbox.cancel import Cancel
from sandbox.model import Ending, Finished, Process

_BACKSTOP = 24 * 3600.0
"""Seconds beyond its timeout after which the lane ends the command by itself."""


class Clock:
    """For one command, with one pause at a time."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._deadline = 0.0
        self._paused = self._over = self._ran_out = False

    def run(self, run: Callable[[Process], Finished], process: Process) -> Finished:
        stop = Cancel()
        self._deadline = monotonic() + process.timeout
        threading.Thread(target=self._count, args=[stop], name="sandbox-clock", daemon=True).start()
        with ExitStack() as stack:
            stack.callback(self._stop)
            if process.cancel:
                stack.enter_context(process.cancel.calling(stop.cancel))
            finished = run(replace(process, timeout=process.timeout + _BACKSTOP, cancel=stop))
        timed_out = self._ran_out and finished.ending is Ending.CANCELLED
        return replace(finished, ending=Ending.TIMEOUT) if timed_out else finished

    @contextmanager
    def paused(self) -> Iterator[None]:
        began, self._paused = monotonic(), True
        try:
            yield
        finally:
            with self._changed:
                self._deadline += monotonic() - began
                self._paused = False
                self._changed.notify()

    def _stop(self) -> None:
        with self._changed:
            self._over = True
            self._changed.notify()

    def _count(self, stop: Cancel) -> None:
        with self._changed:
            while not self._over and (self._paused or monotonic() < self._deadline):
                self._changed.wait(None if self._paused else min(self._deadline - monotonic(), _BACKSTOP))
            self._ran_out = not self._over
        if self._ran_out:
            stop.cancel()
