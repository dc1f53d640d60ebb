"""The runner's event loop. While no command runs, it sleeps without a timer."""

from __future__ import annotations

import os
import select
from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    Callback = Callable[[], object]


class Loop:
    """Descriptors are non-blocking, and their callbacks must tolerate being called when nothing is ready."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._watchers: dict[int, Callback] = {}
        self._timers: dict[Callback, float] = {}

    def watch(self, fd: int, callback: Callback, events: int = select.POLLIN) -> None:
        self._watchers[fd] = callback
        self._poll.register(fd, events)

    def unwatch(self, fd: int) -> None:
        if self._watchers.pop(fd, None):
            self._poll.unregister(fd)

    def call_later(self, seconds: float, callback: Callback) -> None:
        """A callback has at most one timer. If it is set twice, the earlier time stands."""
        due = monotonic() + seconds
        self._timers[callback] = min(due, self._timers.get(callback, due))

    def cancel(self, callback: Callback) -> None:
        self._timers.pop(callback, None)

    def run(self) -> None:
        timers, watchers = self._timers, self._watchers
        while True:
            wait = min(max(min(timers.values()) - monotonic(), 0), 3600) * 1000 if timers else None
            for fd, _ in self._poll.poll(wait):
                if fd in watchers:
                    watchers[fd]()
            now = monotonic()
            for callback in [callback for callback, due in timers.items() if due <= now]:
                if timers.pop(callback, None):
                    callback()


class Outbox:
    """Writes to a descriptor without ever blocking. What nobody will read any more is dropped."""

    def __init__(self, loop: Loop, fd: int, on_empty: Callback | None = None) -> None:
        os.set_blocking(fd, False)
        self._loop, self._fd, self._on_empty = loop, fd, on_empty
        self._unsent = bytearray()
        self._finishing = self.broken = False

    def write(self, data: bytes) -> None:
        self._unsent += data
        self._flush()

    def finish(self, data: bytes = b"") -> None:
        """Close once everything is written."""
        self._finishing = True
        self.write(data)

    def close(self) -> None:
        if self._fd >= 0:
            self._loop.unwatch(self._fd)
            os.close(self._fd)
            self._fd = -1

    def _flush(self) -> None:
        try:
            del self._unsent[: os.write(self._fd, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
            self.broken = True
        if self._unsent:
            self._loop.watch(self._fd, self._flush, select.POLLOUT)
            return
        self._loop.unwatch(self._fd)
        if self._on_empty:
            self._on_empty()
        if self._finishing:
            self.close()
