"""Cancelling a call from another thread, also while it awaits what a user's async function returned."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Lock
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class Cancel:
    """A one-way switch. Whoever waits on a call's behalf registers how to stop waiting."""

    def __init__(self) -> None:
        self.cancelled = False
        self.fault = ""
        """Set before `cancel` if it is not the caller who gives up. A call that is cut short ends as this fault."""
        self._lock = Lock()
        self._stoppers: list[Callable[[], object]] = []

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            stoppers, self._stoppers = self._stoppers, []
        for stop in stoppers:
            stop()

    @contextmanager
    def calling(self, stop: Callable[[], object]) -> Iterator[None]:
        """Call `stop` once if the switch is thrown before or during the block."""
        with self._lock:
            already = self.cancelled
            if not already:
                self._stoppers.append(stop)
        if already:
            stop()
        try:
            yield
        finally:
            with self._lock:
                if stop in self._stoppers:
                    self._stoppers.remove(stop)


class Cancelled(Exception):
    """The call was cancelled while it waited."""


def await_value(value: object, loop: AbstractEventLoop | None, cancel: Cancel | None) -> object:
    """A plain value as it is, and an awaitable's result: from `loop`, or else from a loop of its own."""
    if not isinstance(value, Awaitable):
        return value
    import asyncio
    from concurrent.futures import CancelledError, ThreadPoolExecutor
    from contextvars import copy_context

    async def wait() -> object:
        task = asyncio.ensure_future(value)

        def stop() -> None:
            with suppress(RuntimeError):  # The loop has just closed.
                task.get_loop().call_soon_threadsafe(task.cancel)

        with (cancel or Cancel()).calling(stop):
            return await task

    try:
        if loop:
            return asyncio.run_coroutine_threadsafe(wait(), loop).result()
        # In a thread, since this one may be blocking a loop of its own, as in a notebook.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(copy_context().run, lambda: asyncio.run(wait())).result()
    except (CancelledError, asyncio.CancelledError):
        raise Cancelled("The call was cancelled.") from None
