"""Makes jobs' ports answer beyond their own lane: in the other write lanes, and on the host if the policy says so.

A call with the network or a rule's `with` has a lane of its own, and so a loopback of its own. To the model there is
still one localhost.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from sandbox.errors import LaneError
from sandbox.lanes.jobs import JobTable
from sandbox.lanes.lane import LiveLane
from sandbox.lanes.lane_files import Files
from sandbox.lanes.network.relay import Acceptor, End, HostListener, spawn
from sandbox.model import Note

_DURING_A_CALL, _BETWEEN_CALLS = 0.05, 0.5
"""Seconds between looks at which ports the jobs listen on."""
MAX_PORTS = 64
_LISTENING = b"0A"


@dataclass(slots=True)
class _JoinedLane:
    private: frozenset[int]
    """The ports that lead out of this lane, which no other may have."""
    calls: int = 0
    relays: dict[int, Acceptor] = field(default_factory=dict)


class PortForwarder:
    """Thread-safe. With one lane and nothing to publish, it has no thread and does nothing."""

    def __init__(self, jobs: JobTable, published: Callable[[], Iterable[int]], note: Callable[[Note], object]) -> None:
        self._jobs, self._wanted, self._note = jobs, published, note
        self._lock = threading.RLock()
        self._members: dict[LiveLane, _JoinedLane] = {}
        self._served: dict[int, LiveLane] = {}
        self._published: dict[int, Acceptor | None] = {}
        self._wake = threading.Event()
        self._watching = self._closed = False

    @property
    def busy(self) -> bool:
        return bool(self._members)

    @contextmanager
    def joined(self, lane: LiveLane, private: Iterable[int] = ()) -> Iterator[None]:
        """Wraps a command in a write lane. The lane stays joined while a job runs in it."""
        with self._lock:
            member = self._members.setdefault(lane, _JoinedLane(frozenset(private)))
            member.calls += 1
            self.update()
        try:
            yield
        finally:
            with self._lock:
                member.calls -= 1
                self.update()

    def add(self, lane: LiveLane) -> None:
        """Take in a lane in which a job has started."""
        with self._lock:
            self._members.setdefault(lane, _JoinedLane(frozenset()))
            self.update()

    def update(self) -> None:
        """Drop the lanes with no call or job, and make the relays match the ports that the jobs listen on now."""
        with self._lock:
            serving = [lane for lane in self._members if self._jobs.running_in(lane) and not self._closed]
            for lane, member in list(self._members.items()):
                if lane not in serving and not member.calls:
                    self._relay(lane, set())
                    del self._members[lane]
            shared = len(self._members) > 1
            self._served = {port: lane for lane in serving if shared for port in self._listening(lane)}
            for lane in self._members:
                self._relay(lane, {port for port, source in self._served.items() if source is not lane})
            self._publish(set(self._wanted() if serving else ()))
            if self._needs_watching and not self._watching:
                self._watching = True
                spawn(self._watch)
            self._wake.set()

    def close(self) -> None:
        """The host's ports are free when this returns."""
        self._closed = True
        self.update()

    @property
    def _needs_watching(self) -> bool:
        return len(self._members) > 1 or bool(self._published)

    def _watch(self) -> None:
        while True:
            with self._lock:
                self.update()
                self._wake.clear()
                if not self._needs_watching:
                    self._watching = False
                    return
                calling = any(member.calls for member in self._members.values())
            self._wake.wait(_DURING_A_CALL if calling else _BETWEEN_CALLS)

    def _listening(self, lane: LiveLane) -> list[int]:
        """The ports of the lane's own servers."""
        ports: set[int] = set()
        for table in ("/proc/1/net/tcp", "/proc/1/net/tcp6"):  # the runner follows no link, and /proc/net is one
            with suppress(OSError, LaneError, ValueError):
                ports |= listening_ports(Files(lane).window(table, 1 << 16).data)  # listeners come first
        member = self._members[lane]
        return sorted(ports - member.private - member.relays.keys())[:MAX_PORTS]

    def _relay(self, lane: LiveLane, ports: set[int]) -> None:
        relays = self._members[lane].relays
        for port in relays.keys() - ports:
            relays.pop(port).close()
        for port in ports - relays.keys():
            with suppress(OSError):  # the lane has a server of its own there
                relays[port] = Acceptor.to(lane.listen(port), partial(self._connect, port))

    def _publish(self, ports: set[int]) -> None:
        for port in self._published.keys() - ports:
            if acceptor := self._published.pop(port):
                acceptor.close()
        for port in sorted(ports - self._published.keys()):
            try:
                self._published[port] = Acceptor.to(HostListener(port), partial(self._connect_from_host, port))
                self._note(Note(f"While jobs run, the user's machine reaches their port {port} at 127.0.0.1:{port}."))
            except OSError as error:
                self._published[port] = None
                self._note(Note(f"Port {port} could not be published on the user's machine: {error.strerror}."))

    def _connect(self, port: int) -> End:
        if lane := self._served.get(port):
            return lane.connect(port)
        raise ConnectionRefusedError(port)

    def _connect_from_host(self, port: int) -> End:
        for lane, member in self._members.copy().items():
            if port not in member.private and port not in member.relays:
                with suppress(OSError):
                    return lane.connect(port)
        raise ConnectionRefusedError(port)


def listening_ports(table: bytes) -> set[int]:
    """From the kernel's table of TCP sockets."""
    rows = (line.split() for line in table.splitlines())
    return {int(row[1].rpartition(b":")[2], 16) for row in rows if row[3:4] == [_LISTENING]}
