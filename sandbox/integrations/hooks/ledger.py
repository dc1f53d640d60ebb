"""The calls that an agent was told to go on with, and has not yet come back about."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from threading import Lock, Timer

from sandbox.model import Status

Ending = Callable[[Status, str], None]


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
    timer: Timer = field(init=False)


class Ledger:
    """Whoever takes a call out ends it, and only one can."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._open: list[Open] = []

    def add(self, call: Open, expiry: float) -> None:
        why = f"The agent did not report on this call within {expiry:g} s."
        call.timer = Timer(expiry, self._end, ([call], Status.ERROR, why))
        call.timer.daemon = True
        with self._lock:
            self._open.append(call)
            call.timer.start()

    def take(self, call: Open) -> bool:
        with self._lock:
            if call not in self._open:
                return False
            self._open.remove(call)
        call.timer.cancel()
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
        self._end(self._find(session, keys), status, why)

    def dismiss(self, session: str, why: str) -> None:
        self._end([call for call in self._find(session, None) if call.asked], Status.DENIED, why)

    def _find(self, session: str, keys: set[str] | None) -> list[Open]:
        with self._lock:
            return [call for call in self._open if call.session == session and call.keys & (keys or call.keys)]

    def _end(self, calls: Iterable[Open], status: Status, why: str) -> None:
        for call in filter(self.take, calls):
            with call.held:
                call.dropped(status, why)
