"""The calls that an agent was told to go on with, and has not yet come back about."""

from __future__ import annotations

import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from threading import TIMEOUT_MAX, Condition, Thread

from sandbox.model import Status

Ending = Callable[[Status, str], None]

MAX_OPEN = 256
"""Each open call can hold a descriptor and a preview's files. Beyond this many, the oldest is ended."""


@dataclass(slots=True, eq=False)
class Open:
    session: str
    keys: set[str]
    held: ExitStack
    """Keeps its sandbox open."""
    ran: Ending
    """The agent says that its tool ran."""
    dropped: Ending
    """The call ends without that."""
    lingers: bool = False
    """Whether it may start after the agent has reported on it, as a background command does."""
    asked: bool = False
    """Whether the main conversation stands still until its user has answered."""
    expiry: float = 0.0
    deadline: float = 0.0


class Ledger:
    """A call is ended once, by whichever thread takes it out first. One thread ends all the calls that expire."""

    def __init__(self) -> None:
        self._lock = Condition()
        self._open: list[Open] = []
        self._expiring: Thread | None = None

    def add(self, call: Open, expiry: float) -> None:
        call.expiry, call.deadline = expiry, time.monotonic() + expiry
        with self._lock:
            self._open.append(call)
            surplus = self._open[:-MAX_OPEN]
            self._lock.notify()
            if self._expiring is None:
                thread = Thread(target=self._expire, name="sandbox-hook-expiry", daemon=True)
                thread.start()
                self._expiring = thread
        self.end(surplus, Status.ERROR, f"The agent did not report on this call before it made {MAX_OPEN} more.")

    def take(self, call: Open) -> bool:
        with self._lock:
            if call not in self._open:
                return False
            self._open.remove(call)
            return True

    def ran(self, session: str, key: str, status: Status, output: str) -> None:
        for call in self._find(session, {key})[:1]:
            if call.lingers and status is Status.OK:
                call.keys = set()
            elif self.take(call):
                with call.held:
                    call.ran(status, output)

    def settle(self, session: str, keys: set[str] | None, status: Status, why: str) -> None:
        """End those of a session's calls that have these keys, or all that the agent has not reported on."""
        self.end(self._find(session, keys), status, why)

    def dismiss(self, session: str, why: str) -> None:
        self.end([call for call in self._find(session, None) if call.asked], Status.DENIED, why)

    def _find(self, session: str, keys: set[str] | None) -> list[Open]:
        with self._lock:
            return [call for call in self._open if call.session == session and call.keys & (keys or call.keys)]

    def end(self, calls: Iterable[Open], status: Status, why: str) -> None:
        for call in filter(self.take, calls):
            with call.held:
                call.dropped(status, why)

    def _expire(self) -> None:
        while True:
            with self._lock:
                call = min(self._open, key=lambda call: call.deadline, default=None)
                left = call.deadline - time.monotonic() if call else TIMEOUT_MAX
                if left > 0 or call is None:
                    self._lock.wait(min(left, TIMEOUT_MAX))
                    continue
            try:
                self.end([call], Status.ERROR, f"The agent did not report on this call within {call.expiry:g} s.")
            except Exception:  # The other calls must still expire.
                traceback.print_exc()
