"""One sandbox's lanes: started when first needed, kept warm, and replaced when their plan changes or they die.

A call takes a `Lease`. Before the call enters its lane, the pool asks its `MountSource` for the plan as it is now. The
warm read or write lane serves the call if it was started from an equal plan, and is replaced otherwise. A call that was
given more, such as the network or a secret, gets a lane of its own, so that no other call can use what it was given.
A lane that is not the warm one ends with its last call or job. Jobs that run under an outdated plan are stopped.

Locks are taken in this order: `_starting`, `_stopping`, `_lock`. The mount source is never called with `_lock` held.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Any, Protocol

from sandbox.errors import LaneError, SandboxError, SetupError
from sandbox.lanes import backends
from sandbox.lanes.backends.backend import Backend
from sandbox.lanes.cache_layers import CacheLayers
from sandbox.lanes.jobs import JobTable
from sandbox.lanes.lane import LiveLane, WriteLog, open_lane
from sandbox.lanes.outdated_plans import newly_protected
from sandbox.lanes.plan import Plan
from sandbox.lanes.scratch import CLOSED, Scratch
from sandbox.lanes.virtual_machine.share_cache import ShareCache, fallen_mount
from sandbox.model import NO_ACCESS, Access, Finished, Job, Lane, Limits, Note, OnOutput, Process
from sandbox.policy import Policy
from sandbox.text import visible

MAX_STARTS = 5
"""Tries to start a lane whose plan keeps changing meanwhile."""
MAX_NOTES = 20


class ObservedChanges(Protocol):
    touched: tuple[str, ...] | None


class SharedTmp(Protocol):
    def used_by(self, lane: Lane, access: Access, at_once: bool, /) -> AbstractContextManager[None]: ...


class MountSource(Protocol):
    """What the pool needs of whoever decides what lanes see. The workspace's `MountSupervisor` documents each."""

    @property
    def tmp(self) -> SharedTmp: ...

    def plan(self, lane: Lane, access: Access = NO_ACCESS) -> Plan: ...

    def why(self, lane: Lane) -> str: ...

    def new_record(self) -> WriteLog | None: ...

    def observe(self, access: Access) -> AbstractContextManager[ObservedChanges]: ...

    def take_notes(self) -> tuple[Note, ...]: ...


@dataclass(slots=True)
class _LaneUse:
    """What keeps a lane open: being the warm one, a call in flight, or a job."""

    kind: Lane
    base: Plan
    """The warm lane's plan at the time. A one-off lane is out of date once that changes."""
    leases: int = 0


class LanePool:
    """Making one starts nothing. Every method is thread-safe."""

    def __init__(
        self,
        workspace: str,
        policy: Policy,
        backend: str | Backend,
        scratch: Scratch,
        mounts: Callable[[], MountSource],
    ) -> None:
        """`mounts` is called when a lane is first needed. The owner closes it and `scratch`, after the pool."""
        self._wanted = backend if isinstance(backend, str) else "auto"
        self._chosen = None if isinstance(backend, str) else backend
        backends.check_name(self._wanted)
        self.workspace, self.policy = workspace, policy
        """The owner sets `policy` when it changes. Lanes with other limits are then replaced."""
        self._notes: deque[Note] = deque(maxlen=MAX_NOTES)
        self.jobs = JobTable(self._close_if_unused, self._notes.append)
        self._scratch, self._find_mounts = scratch, mounts
        self._found_mounts: MountSource | None = None
        self._lock = threading.RLock()
        self._starting = {Lane.READ: threading.Lock(), Lane.WRITE: threading.Lock()}
        self._stopping = threading.Lock()
        self._warm: dict[Lane, LiveLane] = {}
        self._open: dict[LiveLane, _LaneUse] = {}
        self._threads: list[threading.Thread] = []
        self._share = ShareCache()
        self.one_id = False
        """As `LiveLane.one_id`, once a lane has started."""
        self._closed = False

    @property
    def backend(self) -> Backend:
        """The backend in use. Raises `SetupError` if there is none."""
        if self._chosen is None:
            with self._lock:
                image, runtime = self.policy.image, self.policy.runtime
                untrusted = self.policy.alias.lane or self.workspace  # PATH may lead into a fork's parent.
                self._chosen = self._chosen or backends.choose(self._wanted, untrusted, image, runtime)
        return self._chosen

    def default_image(self) -> str | None:
        """What lanes use if the policy names no image. Without a backend, the first lane says what is wrong."""
        with suppress(SetupError):
            return self.backend.default_image
        return None

    def prepare_image(self, on_output: OnOutput) -> None:
        """Build the default image if lanes need it and the engine lacks it, and show that on a caller's stderr."""
        if self.default_image():
            self.backend.prepare(self.policy.image, lambda line: on_output("stderr", f"{line}\n"))

    def note_changed(self, paths: Iterable[str] | None) -> None:
        """Be told of files that have changed on the host, or with None that any may have. It waits for nothing."""
        if self._chosen and not self._chosen.on_this_kernel:
            self._share.note_changed(paths)

    def catch_up_for_a_view(self) -> None:
        """Call it before a view is used. A view keeps what it first sees, so the read lane looks in its place."""
        if not self.backend.on_this_kernel:
            if self._share.is_behind(self._mounts.plan(Lane.READ)):
                lane = self._enter(Lane.READ, NO_ACCESS)
                try:
                    self._share.catch_up(lane)
                finally:
                    self._leave(lane)
            self._share.wait_for_unknown_changes()

    def lease(self, lane: Lane, access: Access = NO_ACCESS, user: str = "") -> Lease:
        """One call's use of the read or the write lane, as a context manager. `user` is the call's `run_as`."""
        if self.policy.book.one_lane:
            lane, access = Lane.WRITE, replace(access, network=False)
        return Lease(self, lane, NO_ACCESS if access == NO_ACCESS else access, user)

    def launch(self, plan: Plan, access: Access | None = None) -> LiveLane:
        """A lane that the caller must close. Only one that stands in for a write lane with `access` keeps jobs."""
        if access is None:
            return self._start(plan, None, private=False)
        lane = self._start(plan, self.jobs, _is_private(access), access.network)
        lane.access = access
        return lane

    def tell_writers(self, hidden: list[str], protected: list[str]) -> None:
        """Have the write lanes guard paths that have just appeared. It takes no lock, for its caller holds one."""
        for lane, use in self._open.copy().items():
            if use.kind is Lane.WRITE:
                lane.tell_of_paths(hidden, protected)

    def take_notes(self) -> tuple[Note, ...]:
        """What happened between calls, which the next result must say."""
        notes = self._found_mounts.take_notes() if self._found_mounts else ()
        with self._lock:
            while self._notes:
                notes += (self._notes.popleft(),)
        return notes

    def release_idle(self) -> None:
        """End the warm lanes that have no call or job. The next call starts its lane anew."""
        with self._lock:
            for kind, lane in list(self._warm.items()):
                if not self._open[lane].leases and not self.jobs.running_in(lane):
                    del self._warm[kind]
                    self._close_if_unused(lane)

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
        self._end_lanes()

    def end_all(self) -> None:
        """Stop the jobs, and return once every lane is dead. The caller sees to it that no call is running."""
        self.jobs.stop_all([job.id for job in self.jobs.all() if job.running])
        self._end_lanes()

    def _end_lanes(self) -> None:
        with self._lock:
            lanes, self._warm, self._open = list(self._open), {}, {}
        for lane in lanes:
            lane.hang_up()
        for lane in lanes:
            lane.close()
        for thread in self._threads:
            thread.join()

    @property
    def _mounts(self) -> MountSource:
        if self._found_mounts is None:
            self._found_mounts = self._find_mounts()
        return self._found_mounts

    def _start(self, plan: Plan, jobs: JobTable | None, private: bool, network: bool = False) -> LiveLane:
        """In a virtual machine, a mount may be laid on a file that the host has just replaced, and so not hold."""
        for _ in range(MAX_STARTS):
            lane = self._start_once(plan, jobs, private, network)
            with ExitStack() as on_failure:
                on_failure.callback(lane.close)
                if self.backend.on_this_kernel or not (fallen := fallen_mount(lane)):
                    on_failure.pop_all()
                    self.one_id = lane.one_id
                    return lane
                path = visible(fallen, one_line=True)
        raise SetupError(f"The engine's virtual machine keeps no mount on {path}, so nothing ran.")

    def _start_once(
        self, plan: Plan, jobs: JobTable | None, private: bool, network: bool = False, overlays: bool = True
    ) -> LiveLane:
        """An engine or a file system may refuse the overlays for caches, which a lane can do without."""
        backend, mounts = self.backend, self._mounts
        if self._closed:
            raise SandboxError(CLOSED)
        caches = CacheLayers(plan, self._scratch.path, self.policy.limits.cache, network, overlays)
        record = mounts.new_record() if not plan.has_view and jobs else None
        try:
            return open_lane(backend, plan, self.policy.limits, self._scratch, jobs, private, record, caches)
        except BaseException as error:
            caches.end()
            if record:
                record.end()
            if not (isinstance(error, SetupError) and caches.overlays):
                raise
        return self._start_once(plan, jobs, private, network, overlays=False)

    def _enter(self, kind: Lane, access: Access) -> LiveLane:
        """The lane for one call, checked against the plan as it is now. It stays open until `_leave`."""
        if self.jobs.any_running():
            self._stop_jobs_under_old_plans()
        private = _is_private(access)
        with self._starting[kind]:
            base = self._mounts.plan(kind)
            if access is NO_ACCESS or not (private or access.network or self._mounts.plan(kind, access) != base):
                return self._enter_warm(kind, base)
        return self._open_lane(kind, access, private)

    def _enter_warm(self, kind: Lane, plan: Plan) -> LiveLane:
        with self._lock:
            lane = self._warm.get(kind)
            current = lane is not None and self._is_current(lane, plan) and lane.alive
            if lane and current and not (lane.caches and lane.caches.is_outdated()):
                self._open[lane].leases += 1
                return lane
            self._warm.pop(kind, None)
        if lane:
            if not current:  # Jobs can do without the newest downloads.
                self._stop_jobs(lane)
            self._close_if_unused(lane)
        lane = self._open_lane(kind, NO_ACCESS, private=False)
        with self._lock:
            if not self._closed:
                self._warm[kind] = lane
        return lane

    def _open_lane(self, kind: Lane, access: Access, private: bool) -> LiveLane:
        """A mount's source may be deleted or swapped during the start, so the plan is checked again after it."""
        plan = self._mounts.plan(kind, access)
        for _ in range(MAX_STARTS):
            try:
                lane = self._start(plan, self.jobs if kind is Lane.WRITE else None, private, access.network)
            except SetupError:
                if plan == (plan := self._mounts.plan(kind, access)):
                    raise
                continue
            kept, lane.access = False, access
            try:
                base = self._mounts.plan(kind)
                if plan == (plan := base if access is NO_ACCESS else self._mounts.plan(kind, access)):
                    with self._lock:
                        if self._closed:
                            raise SandboxError(CLOSED)
                        self._open[lane], kept = _LaneUse(kind, base, leases=1), True
                    return lane
            finally:
                if not kept:
                    lane.close()
        raise LaneError(
            f"No lane could be started, because {self._mounts.why(kind)} each time. Nothing ran. Try again."
        )

    def _leave(self, lane: LiveLane) -> None:
        with self._lock:
            if use := self._open.get(lane):
                use.leases -= 1
                self._close_if_unused(lane)

    def _is_current(self, lane: LiveLane, plan: Plan) -> bool:
        use, limits = self._open[lane], self.policy.limits
        if lane.exposed or lane.told_of_paths:
            return False
        if use.base is not plan:
            if use.base != plan:
                return False
            use.base = plan
        return lane.limits is limits or _enforced(lane.limits) == _enforced(limits)

    def _stop_jobs_under_old_plans(self) -> None:
        """Comes before a call in any lane, because a job could copy a newly hidden file to the shared /tmp."""
        plan = self._mounts.plan(Lane.WRITE)
        with self._lock:
            writers = [lane for lane, use in self._open.items() if use.kind is Lane.WRITE]
            stale = [lane for lane in writers if not self._is_current(lane, plan)]
        for lane in stale:
            self._stop_jobs(lane)

    def _stop_jobs(self, lane: LiveLane) -> None:
        """Stop the jobs of an outdated lane, and note why.

        They go on unless their lane shows what a new one would hide. Their runner refuses writes to the protected paths
        that are new, or that lost their mounts, as `.git/config` does in every `git config`.
        """
        new_limits = _enforced(lane.limits) != _enforced(self.policy.limits)
        with self._stopping:
            jobs, was_alive, use = self.jobs.running_in(lane), lane.alive, self._open.get(lane)
            if jobs and not new_limits and use:
                plan = self._mounts.plan(Lane.WRITE)
                if not plan.root and (protected := newly_protected(use.base, plan)) is not None:
                    lane.tell_of_paths([], protected)
                    lane.check_mounts()
                    if lane.alive and not lane.exposed:
                        use.base = plan
                        return
            self.jobs.stop_all(jobs)
        if jobs and was_alive and not lane.exposed:
            why = "the policy's limits changed" if new_limits else self._mounts.why(Lane.WRITE)
            which = f"job {jobs[0]} was" if len(jobs) == 1 else f"jobs {', '.join(jobs)} were"
            self._notes.append(
                Note(
                    f"Background {which} stopped, because {why}. That takes a new write lane. "
                    "Start again whatever you still need."
                )
            )

    def _close_if_unused(self, lane: LiveLane) -> None:
        """Close a lane that has no call or job and is not the warm one. Only `close` waits for it to end."""
        with self._lock:
            use = self._open.get(lane)
            if not use or use.leases or lane is self._warm.get(use.kind):
                return
            if not self.jobs.running_in(lane):
                del self._open[lane]
                thread = threading.Thread(target=lane.close, name="sandbox-lane-close", daemon=True)
                thread.start()
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]


class Lease:
    """A `Runner` that enters its lane when first used. `notes` and `touched` are filled in when the block ends."""

    def __init__(self, lanes: LanePool, kind: Lane, access: Access, user: str = "") -> None:
        self._user = user
        self.notes: tuple[Note, ...] = ()
        self.touched: tuple[str, ...] | None = None
        self._lanes, self._kind, self._access = lanes, kind, access
        self._lane: LiveLane | None = None
        self._using_tmp = ExitStack()
        self.names_tmp = True
        """Set to False, before the first use, for a call whose text names nothing in /tmp."""
        self._observing: tuple[AbstractContextManager[ObservedChanges], ObservedChanges] | None = None
        self._lock = threading.Lock()

    @property
    def lane(self) -> LiveLane:
        """The running lane, for its byte channels."""
        with self._lock:
            if self._lane is None:
                if self._kind is Lane.WRITE and not self._observing:
                    observer = self._lanes._mounts.observe(self._access)
                    self._observing = observer, observer.__enter__()
                self._lane = self._lanes._enter(self._kind, self._access)
                self._using_tmp.enter_context(self._lanes._mounts.tmp.used_by(self._kind, self._access, self.names_tmp))
            if not self._lanes.backend.on_this_kernel:
                self._lanes._share.catch_up(self._lane)
            return self._lane

    def run(self, process: Process) -> Finished:
        return self.lane.run(replace(process, user=self._user) if self._user else process)

    def start(self, process: Process) -> Job:
        return self.lane.start(replace(process, user=self._user))

    def request(self, op: str, fields: Mapping[str, Any], payload: bytes = b"") -> tuple[dict[str, Any], bytes]:
        return self.lane.request(op, {**fields, "user": self._user} if self._user else fields, payload)

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._using_tmp.close()
        if self._lane:
            self._lanes._leave(self._lane)
        if self._observing:
            observer, seen = self._observing
            observer.__exit__(None, None, None)
            self.touched = seen.touched
        if error is None:  # otherwise no result carries them, and they wait for the next
            self.notes = self._lanes.take_notes()


def _is_private(access: Access) -> bool:
    return bool(access.env or access.files or access.ports or access.ssh_agent or access.signing)


def _enforced(limits: Limits) -> tuple[float, ...]:
    """The limits that a lane is given at its start."""
    return limits.memory, limits.cpus, limits.processes, limits.scratch
