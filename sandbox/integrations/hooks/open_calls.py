"""The calls that an agent was told to go on with, and has not yet come back about.

An agent does not always say what became of a call: its user may refuse it, or it may crash. So a call also ends when a
later event shows that it is over, when it expires, or when too many newer ones are open.
"""

from __future__ import annotations

import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from threading import TIMEOUT_MAX, Condition, Thread

from sandbox.model import Status

OnEnd = Callable[[Status, str], None]

MAX_OPEN = 256
"""Each open call can hold a descriptor and a preview's files. Beyond this many, the oldest is ended."""


@dataclass(slots=True, eq=False)
class OpenCall:
    session: str
    keys: set[str]
    """By which the agent may name it in a later event. See `Agent.key`."""
    held: ExitStack
    """Keeps its sandbox open, and is closed when the call ends."""
    on_report: OnEnd
    """Ends it when the agent reports that its tool ran."""
    on_abandon: OnEnd
    """Ends it without a report."""
    background: bool = False
    """Whether it may start after the agent has reported on it, as a background command does."""
    asked: bool = False
    """Whether the main conversation stands still until its user has answered."""
    expiry: float = 0.0
    deadline: float = 0.0


class OpenCalls:
    """A call is ended once, by whichever thread takes it out first. One thread ends all the calls that expire."""

    def __init__(self) -> None:
        self._lock = Condition()
        self._open: list[OpenCall] = []
        self._expiring: Thread | None = None

    def add(self, call: OpenCall, expiry: float) -> None:
        call.expiry, call.deadline = expiry, time.monotonic() + expiry
        with self._lock:
            self._open.append(call)
            surplus = self._open[:-MAX_OPEN]
            self._lock.notify()
            if self._expiring is None:
                thread = Thread(target=self._expire, name="sandbox-hook-expiry", daemon=True)
                thread.start()
                self._expiring = thread
        self.abandon(surplus, Status.ERROR, f"The agent did not report on this call before it made {MAX_OPEN} more.")

    def find(self, session: str, keys: set[str] | None = None) -> list[OpenCall]:
        """A session's calls that have one of these keys, or else all that the agent has not reported on."""
        with self._lock:
            return [call for call in self._open if call.session == session and call.keys & (keys or call.keys)]

    def take(self, call: OpenCall) -> bool:
        """Take a call out, if it is still open. Whoever gets True must end it, and close what it holds."""
        with self._lock:
            if call not in self._open:
                return False
            self._open.remove(call)
            return True

    def report(self, session: str, key: str, status: Status, output: str) -> None:
        """End the oldest call with this key. A background command stays open until it is collected, or expires."""
        for call in self.find(session, {key})[:1]:
            if call.background and status is Status.OK:
                call.keys = set()
            elif self.take(call):
                with call.held:
                    call.on_report(status, output)

    def abandon(self, calls: Iterable[OpenCall], status: Status, why: str) -> None:
        for call in filter(self.take, calls):
            with call.held:
                call.on_abandon(status, why)

    def _expire(self) -> None:
        while True:
            with self._lock:
                call = min(self._open, key=lambda call: call.deadline, default=None)
                left = call.deadline - time.monotonic() if call else TIMEOUT_MAX
                if left > 0 or call is None:
                    self._lock.wait(min(left, TIMEOUT_MAX))
                    continue
            try:
                self.abandon([call], Status.ERROR, f"The agent did not report on this call within {call.expiry:g} s.")
            except Exception:  # The other calls must still expire.
                traceback.print_exc()
