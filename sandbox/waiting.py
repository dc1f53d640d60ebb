"""Waiting, in a plain thread, for what a user's function returned."""

from __future__ import annotations

from collections.abc import Awaitable
from contextlib import suppress
from typing import TYPE_CHECKING

from sandbox.cancel import Cancel

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class Cancelled(Exception):
    """The call was cancelled while it waited."""


def settle(value: object, loop: AbstractEventLoop | None, cancel: Cancel | None) -> object:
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
