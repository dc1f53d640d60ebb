"""Running the synchronous core from asyncio, so that both have one implementation."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from typing import TypeVar

from sandbox.cancel import Cancel

T = TypeVar("T")

_CANCEL_GRACE = 5.0


async def in_worker_thread(work: Callable[[], T], cancel: Cancel | None = None) -> T:
    """Cancelling this sets `cancel`, and waits until the work has stopped and its record is closed."""
    import asyncio

    loop = asyncio.get_running_loop()
    future = loop.run_in_executor(_threads(), copy_context().run, work)
    if cancel is None:
        return await future
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        # In a thread too, since stopping a remote call is a request.
        _threads().submit(cancel.cancel)
        # Work that is stopped may raise, and asyncio would log an exception that nobody has looked at.
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([future], timeout=_CANCEL_GRACE)
        raise


@cache
def _threads() -> Executor:
    """Not the loop's own few threads, which a handful of open prompts would use up."""
    return ThreadPoolExecutor(4096, "sandbox-call")


os.register_at_fork(after_in_child=_threads.cache_clear)  # the child has none of them, and would wait for one for ever
