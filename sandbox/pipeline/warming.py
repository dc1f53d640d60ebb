"""Starting the read lane before a call has come to need it. A fault is left for that call to report."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Thread
from typing import TYPE_CHECKING

from sandbox.errors import SandboxError
from sandbox.model import Lane
from sandbox.pipeline.caller import Caller

if TYPE_CHECKING:
    from sandbox.pipeline.entry import Pipeline

_STARTS_QUICKLY = ("bubblewrap",)
"""Backends whose lane is up by the time that a first call is judged, so that it delays no call which needs another."""


def warm(pipeline: Pipeline) -> Thread:
    """Load the parser and start the read lane, in a thread."""

    def work() -> None:
        pipeline.ready()
        pipeline.check("bash", {"command": "true"}, Caller())
        _start_read_lane(pipeline)

    return _in_thread(work)


@contextmanager
def head_start(pipeline: Pipeline) -> Iterator[None]:
    """The read lane starts on another processor while the block loads what a first call needs."""
    starting = None
    with suppress(SandboxError):
        if pipeline.lanes.backend in _STARTS_QUICKLY:
            pipeline.policy()
            pipeline.lanes.guard.plan(Lane.READ)  # Here, since a thread would give way at each file that it looks at.
            starting = _in_thread(lambda: _start_read_lane(pipeline))
    try:
        yield
    finally:
        if starting:
            starting.join()


def _start_read_lane(pipeline: Pipeline) -> None:
    with pipeline.lanes.visit(Lane.READ) as visit:
        _ = visit.lane
    pipeline.tell(*visit.notes)


def _in_thread(work: Callable[[], None]) -> Thread:
    thread = Thread(target=_quietly, args=[work], name="sandbox-warm", daemon=True)
    thread.start()
    return thread


def _quietly(work: Callable[[], None]) -> None:
    with suppress(SandboxError, OSError):
        work()
