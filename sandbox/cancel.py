"""Cancellation of a call from another thread."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock


class Cancel:
    """A one-way switch. Whoever waits on a call's behalf registers how to stop waiting."""

    def __init__(self) -> None:
        self.cancelled = False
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
