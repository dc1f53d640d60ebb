"""Makes jobs' ports answer beyond their own lane: in every other lane, and on the host if a person or a rule says so.

Each lane has a loopback of its own, but to the model there is one localhost. A job with a secret or the network is
**private**: only calls in a write lane reach it, since an unapproved call could use it to get at what it holds.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from sandbox.errors import LaneError
from sandbox.lanes.jobs import JobTable
from sandbox.lanes.lane import LiveLane
from sandbox.lanes.network.port_offers import PortOffers
from sandbox.lanes.network.relay import Acceptor, End, HostListener, spawn
from sandbox.model import Note, Remedy
from sandbox.text import first_few

_DURING_A_CALL, _BETWEEN_CALLS = 0.05, 0.5
"""Seconds between looks at which ports the jobs listen on."""
MAX_PORTS = 64
MAX_ANNOUNCED = 5
"""Ports that results tell of while jobs run. A test suite may open hundreds."""


@dataclass(slots=True)
class _JoinedLane:
    private: frozenset[int]
    """The ports that lead out of this lane, which no other may have."""
    approved: bool = True
    """Whether its calls may reach private jobs."""
    calls: int = 0
    relays: dict[int, Acceptor] = field(default_factory=dict)


class PortForwarder:
    """Thread-safe. With no job, it has no thread and does nothing."""

    def __init__(
        self,
        jobs: JobTable,
        published: Callable[[], Iterable[int]],
        note: Callable[[Note], object],
        offers: PortOffers | None = None,
    ) -> None:
        self._offers = offers
        self._jobs, self._wanted, self._note = jobs, published, note
        self._lock = threading.RLock()
        self._members: dict[LiveLane, _JoinedLane] = {}
        self._served: dict[int, LiveLane] = {}
        self._published: dict[int, Acceptor | None] = {}
        self._asked_for: dict[int, Acceptor] = {}
        """What `sandbox publish` has put on the host, by the job's port."""
        self._announced: set[int] = set()
        self._wake = threading.Event()
        self._serving = self._watching = self._closed = False

    @property
    def busy(self) -> bool:
        return bool(self._members)

    @contextmanager
    def joined(self, lane: LiveLane, private: Iterable[int] = (), approved: bool = True) -> Iterator[None]:
        """Wraps a command. The lane stays joined while a job runs in it."""
        with self._lock:
            member = self._members.setdefault(lane, _JoinedLane(frozenset(private), approved))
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
            self._serving = bool(serving)
            self._served = {port: lane for lane in serving for port in self._listening(lane)}
            for lane, member in self._members.items():
                others = {port: source for port, source in self._served.items() if source is not lane}
                self._relay(lane, {port for port in others if member.approved or not others[port].access.private})
            self._publish(set(self._wanted() if serving else ()))
            self._answer_offers()
            if not serving:
                self._announced.clear()
                while self._asked_for:
                    self._asked_for.popitem()[1].close()
            if serving and not self._watching:
                self._watching = True
                spawn(self._watch)
            self._wake.set()

    def close(self) -> None:
        """The host's ports are free when this returns."""
        self._closed = True
        self.update()

    def announce(self) -> tuple[Note, ...]:
        """A note on the ports that jobs listen on now, and that no result has told of."""
        if self._served.keys() <= self._announced or len(self._announced) >= MAX_ANNOUNCED:
            return ()  # Without the lock, which is held while a lane is asked for its ports.
        with self._lock:
            new = sorted(self._served.keys() - self._announced - self._published.keys() - self._asked_for.keys())
            new = new[: MAX_ANNOUNCED - len(self._announced)]
            self._announced.update(new)
        if not new:
            return ()
        port = str(new[0]) if len(new) == 1 else "PORT"
        which = f"port {port}" if len(new) == 1 else f"ports {', '.join(map(str, new))}"
        return (Note(f"A job listens on {which}. To open it in a browser, the user runs `sandbox publish {port}`."),)

    def why_unreached(self, text: str) -> tuple[Note, ...]:
        """For an unapproved command, given its text and its output: a note if it may have wanted a private job."""
        private = [str(port) for port, lane in self._served.items() if lane.access.private]
        named = [port for port in private if re.search(rf"\b{port}\b", text)]
        if not (ports := named or (private if re.search("onnection refused|ECONNREFUSED", text) else [])):
            return ()
        why = f"The job on port {first_few(ports)} holds a secret or the network, so this command could not reach it."
        return (Note(f"{why} To ask for that,", Remedy.DIRECT),)

    def _watch(self) -> None:
        while True:
            with self._lock:
                self.update()
                self._wake.clear()
                if not self._serving:
                    self._watching = False
                    return
                calling = len(self._members) > 1 and any(member.calls for member in self._members.values())
            self._wake.wait(_DURING_A_CALL if calling else _BETWEEN_CALLS)

    def _listening(self, lane: LiveLane) -> list[int]:
        """The ports of the lane's own servers."""
        with suppress(LaneError):
            return sorted(lane.served_ports() - self._members[lane].private)[:MAX_PORTS]
        return []

    def _relay(self, lane: LiveLane, ports: set[int]) -> None:
        relays, approved = self._members[lane].relays, self._members[lane].approved
        for port in relays.keys() - ports:
            relays.pop(port).close()
        for port in ports - relays.keys():
            with suppress(OSError):  # the lane has a server of its own there
                relays[port] = Acceptor.to(lane.listen(port), partial(self._connect, port, approved))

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

    def _answer_offers(self) -> None:
        if self._offers is None:
            return
        self._offers.offer(self._served)
        for port in self._offers.wanted():
            with suppress(OSError):
                acceptor = self._published.get(port) or self._asked_for.get(port)
                if acceptor is None:
                    acceptor = Acceptor.to(_listen_on_host(port), partial(self._connect_from_host, port))
                    self._asked_for[port] = acceptor
                self._offers.answer(port, int(acceptor.address))

    def _connect(self, port: int, approved: bool) -> End:
        if (lane := self._served.get(port)) and (approved or not lane.access.private):
            return lane.connect(port)
        raise ConnectionRefusedError(port)

    def _connect_from_host(self, port: int) -> End:
        for lane, member in self._members.copy().items():
            if member.approved and port not in member.private and port not in member.relays:
                with suppress(OSError):
                    return lane.connect(port)
        raise ConnectionRefusedError(port)


def _listen_on_host(port: int) -> HostListener:
    """On the same port if the host has it free."""
    try:
        return HostListener(port)
    except OSError:
        return HostListener(0)
