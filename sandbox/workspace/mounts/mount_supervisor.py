"""Gives each lane its plan, and keeps that plan true while the workspace changes.

Theory of operation. Every public method that depends on the workspace first calls `_sync`, which takes in all that has
happened there. That gives three guarantees:

1. **A plan is current when it is returned.** The pool asks before each call, and replaces a lane whose plan differs.
2. **A mount that fell off is noticed.** When the host replaces a file, the mount on it is gone although the list of
   mounts would be the same. So the identity of each mounted path is kept, and a new one raises the plan's `generation`.
3. **A lane's new protected paths are quarantined.** The quarantine is **armed** while a write-lane call or a job runs,
   and for one more sync after the last job. At any other time, what appears is the user's, and is accepted.

From the first write-lane call on, a thread also syncs whenever inotify has events, so that the quarantine acts within
milliseconds. If a sync fails, the call is refused, and the next one scans anew. Nothing is accepted meanwhile.

One lock guards all state. The callbacks are called with it held, so they must not wait for the pool's lock.
"""

import os
import select
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import TypeVar

from sandbox import places, shell
from sandbox.errors import SetupError
from sandbox.fs.paths import Identity, covered, read_regular, status, within
from sandbox.fs.system import IGNORES_CASE, FolderWatcher
from sandbox.lanes.plan import Plan
from sandbox.model import NO_ACCESS, Access, Effect, Lane, Note, Verdict
from sandbox.places import host_home
from sandbox.policy import Policy
from sandbox.text import visible
from sandbox.workspace.mounts.activity import Activity, ActivityRecord
from sandbox.workspace.mounts.areas import check_workspace, own_places, usable
from sandbox.workspace.mounts.guarded_paths import GuardedPaths
from sandbox.workspace.mounts.hints import Explainer, RanCommand, access_not_given
from sandbox.workspace.mounts.index import FileEvents, Observation
from sandbox.workspace.mounts.planner import MountPlanner
from sandbox.workspace.mounts.prefilter import guarding
from sandbox.workspace.mounts.quarantine import Quarantine, permit
from sandbox.workspace.mounts.spellings import why_unguarded
from sandbox.workspace.mounts.watcher import WorkspaceWatcher
from sandbox.workspace.repository import MAX_COMPARED, Repository
from sandbox.workspace.tmp import Tmp, has_secret

_T = TypeVar("_T")
_NOTHING = GuardedPaths()

MAX_SYNC_ROUNDS = 3
"""A sync refreshes again after the quarantine has moved something, because that changes the workspace too."""

_CLOCK_TICK = 10_000_000
"""Nanoseconds by which the time of a file may lag the clock."""
_POLL_SECONDS = 0.25
"""Between background syncs while a lane can write, for jobs that have ended and folders that inotify does not cover."""
_BATCH_SECONDS = 0.002
"""For which events may gather after each background sync, so that a build does not keep us busy."""


@dataclass(slots=True)
class _IssuedPlan:
    """The last plan of a lane, and what it rests on."""

    plan: Plan
    guarded: GuardedPaths | None
    """What the plan was made from. None if it must be made again in any case."""
    identities: dict[str, Identity | None]
    """Of the host's paths that it mounts, or mounts something on."""
    fallen: set[str] = field(default_factory=set)
    """Those of them that have been renamed, removed or replaced since."""
    why: str = ""


class MountSupervisor:
    """Thread-safe. Nothing is scanned before the first plan.

    `tell_lanes` is given the hidden and the protected paths that others make while a write lane runs. No mount can be
    added to a running lane, so its runner refuses writes to a protected one, and ends the lane for a hidden one.
    `on_changed` is given the paths that change on the host, or None if they are not all known.
    """

    def __init__(
        self,
        repository: Repository,
        policy: Policy,
        scratch: Path,
        tmp: Tmp,
        jobs_running: Callable[[], bool] = lambda: False,
        tell_lanes: Callable[[list[str], list[str]], None] = lambda hidden, protected: None,
        on_changed: Callable[[Iterable[str] | None], None] = lambda paths: None,
        default_image: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._repository, self._workspace = repository, repository.workspace
        self._policy, self._jobs_running = policy, jobs_running
        self._scratch = Path(os.path.realpath(scratch))
        self.tmp, self._default_image = tmp, default_image
        self._on_changed = tmp.on_changed = on_changed
        self._home = host_home()
        self._private = frozenset(map(os.path.realpath, own_places(str(self._scratch))))
        self._activity, self._tell_lanes = Activity(self._workspace), tell_lanes
        self._quarantine = Quarantine(repository, self._activity)
        self._last_sync = 0
        self._lock = threading.RLock()
        self._planner: MountPlanner | None = None
        self._watcher: WorkspaceWatcher | None = None
        self._inspected: GuardedPaths | None = None
        self._issued: dict[Lane, _IssuedPlan] = {}
        self._one_off: tuple[Access, Plan, GuardedPaths] | None = None
        """The last plan for a call with extra access, and what was hidden in that. It is kept for `explain`."""
        self._explainers: dict[Lane, tuple[Plan, GuardedPaths, Explainer]] = {}
        self._observations: list[Observation] = []
        self._grants: list[frozenset[str]] = []
        """For each write-lane call that is running, the protected paths that it may write."""
        self._hidden_by_call: set[str] = set()
        """Files that the last write-lane call was shown, and that became hidden while it ran."""
        self._notes: dict[Note, None] = {}
        self._had_jobs = False
        self._closed = False
        self._has_thread = False

    def use(self, policy: Policy) -> None:
        """Go by this policy from now on. The workspace is scanned again only if plans may differ."""
        if policy is self._policy:
            return
        with self._lock:
            if self._watcher and _plan_inputs(policy) != _plan_inputs(self._policy):
                self._sync()
                self._stop_watching()
                self._inspected = None
            self._policy = policy

    def plan(self, lane: Lane, access: Access = NO_ACCESS, *, between_calls: bool = False) -> Plan:
        """What the lane must see now. It is the same object as last time unless the lane must be replaced.

        A thread that asks again and again `between_calls` may get a late answer, on which no call may be started.
        """
        with self._lock:
            watcher = self._watcher if between_calls and self._watcher and self._watcher.is_quiet() else self._sync()
            if lane is not Lane.READ and self._planner and self._planner.is_outdated():
                self._update_planner()
            issued = self._issued.get(lane)
            if issued is None or issued.guarded is not watcher.guarded or issued.fallen:
                issued = self._issue(lane, watcher)
            # A reader that connects does not share /tmp and HOME with unapproved calls, so its plan differs.
            if access is NO_ACCESS or (lane is Lane.WRITE and replace(access, network=False, ports=()) == NO_ACCESS):
                return issued.plan
            asked, access = access, usable(access, self._private)
            outside = watcher.find_outside(access.readable)
            self._notes |= dict.fromkeys(access_not_given(asked, outside))
            plan = replace(self._make_plan(lane, watcher, access, outside), generation=issued.plan.generation)
            self._one_off = (access, plan, outside)
            return issued.plan if plan == issued.plan else plan

    def guarded_paths(self) -> GuardedPaths:
        """What is hidden and protected now."""
        with self._lock:
            return self._sync().guarded

    def why_unguarded(self, on_a_view: bool = False) -> str | None:
        """Why the write lane's mounts would not hold against a command, as with another spelling. None if they do."""
        if not IGNORES_CASE:
            return None
        with self._lock:
            watcher = self._sync()
            viewed = (self._workspace, watcher.areas.git_folder) if on_a_view else ()
            writable = (top for top in (self._workspace, *watcher.areas.writable) if top not in viewed)
            return why_unguarded(watcher.guarded, writable)

    def check_direct_commands(self, on_a_view: bool = False) -> None:
        if why := self.why_unguarded(on_a_view):
            raise SetupError(f"Nothing ran. {why}")

    def hidden_under(self, folder: str) -> list[str]:
        """What a lane that was shown a folder of the host's could not read in it."""
        with self._lock:
            watcher = self._sync()
            found = {*watcher.guarded.hidden, *watcher.find_outside([folder]).hidden, *self._private}
        return sorted(path for path in found if path != folder and within(path, folder) and os.path.lexists(path))

    def shows(self, path: str) -> bool:
        """Whether every lane has the path, as part of the host's toolchain or as a dependency. Scans nothing."""
        with self._lock:
            if self._watcher and covered(path, self._watcher.areas.only_to_read):
                return True
            toolchain = (self._planner if self._planner and self._watcher else self._update_planner()).toolchain
            return toolchain is not None and toolchain.shows(path)

    def new_record(self) -> ActivityRecord:
        """Where a write lane that is about to start records when it writes."""
        with self._lock:
            try:
                return self._activity.new_record()
            except OSError as error:
                raise SetupError(f"Cannot prepare a write lane in the state folder: {error}") from error

    def why(self, lane: Lane) -> str:
        """Why the lane's plan last changed, to follow `because`."""
        return issued.why if (issued := self._issued.get(lane)) else ""

    @contextmanager
    def recording_changes(self) -> Iterator[Observation]:
        """Note what changes in the workspace during the block, whoever changes it."""
        seen = Observation()
        with self._lock:
            self._sync()
            self._observations.append(seen)
        try:
            yield seen
        finally:
            self._sync_and_remove(seen, self._observations, lambda: seen.end(self._workspace, self._sync().exact))

    @contextmanager
    def observe(self, access: Access = NO_ACCESS) -> Iterator[Observation]:
        """Wrap each call in the write lane in this. It arms the quarantine, and records what changes.

        Git's own files are reported as `.git`.
        """
        granted = frozenset(usable(access, self._private).writable if access.writable else ())
        with ExitStack() as stack:
            seen = stack.enter_context(self.recording_changes())
            with self._lock:
                guarded = self._sync().guarded
                if not self._grants:
                    self._quarantine.accept(guarded)
                    self._activity.forget_ended()
                    self._hidden_by_call = set()
                beside = self._quarantine.entries_beside(granted, guarded)
                if granted:
                    self._quarantine.own_permits.add(stack.enter_context(permit(self._workspace, granted)))
                self._grants.append(granted)
                self._quarantine.arm(frozenset().union(*self._grants))
                if not self._has_thread:
                    sync = weakref.WeakMethod(self._sync_in_background)
                    threading.Thread(target=_keep_syncing, args=[sync], name="sandbox-watcher", daemon=True).start()
                    self._has_thread = True
            try:
                yield seen
            finally:
                self._sync_and_remove(granted, self._grants, lambda: self._inspect_after_call(granted, beside))
        if seen.touched:
            seen.touched = tuple(dict.fromkeys(".git" if p.startswith(".git/") else p for p in seen.touched))

    def take_notes(self) -> tuple[Note, ...]:
        """What was quarantined since the last call, and what a plan could not give."""
        with self._lock:
            notes, self._notes = self._notes, {}
            return (*notes, *(self._watcher.take_notes() if self._watcher else ()), *self._quarantine.take_notes())

    def explain(
        self,
        verdict: Verdict,
        command: str,
        cwd: str,
        output: str,
        environ: Mapping[str, str] = os.environ,
        prelude: str = "",
    ) -> tuple[Note, ...]:
        """How the sandbox may have shaped what a command that has just run printed."""
        with self._lock:
            issued, watcher, planner = self._issued.get(verdict.lane), self._watcher, self._planner
            if not issued or not watcher or not planner:
                return ()
            if self._hidden_by_call and verdict.lane is Lane.WRITE and not has_secret(verdict.access):
                self._spare_edited(shell.analyse(command, cwd, self._home, self._workspace), watcher)
            plan, guarded, access = issued.plan, watcher.guarded, verdict.access
            widened = access.readable or access.files or access.writable
            if widened and self._one_off and self._one_off[0] == usable(access, self._private):
                access, plan, outside = self._one_off
                hidden, secret = guarded.hidden | outside.hidden, guarded.secret | outside.secret
                guarded = replace(guarded, hidden=hidden, secret=secret)
            kept = self._explainers.get(verdict.lane)
            if not kept or kept[0] is not plan or kept[1] is not guarded:
                facts = (verdict.lane, plan, guarded, watcher.areas, planner, self._repository, self._policy)
                kept = self._explainers[verdict.lane] = (plan, guarded, Explainer(*facts, self._look_for_more))
        return kept[2].explain(RanCommand(command, cwd, output, environ, prelude), access, self._jobs_running())

    def close(self) -> None:
        """Call it after the lanes have ended: it inspects what they left."""
        with self._lock:
            if self._watcher and not self._closed and (self._grants or self._had_jobs):
                with suppress(SetupError):
                    self._sync()
            self._closed = True
            self._activity.close()
            self._stop_watching()

    def _spare_edited(self, script: shell.Script, watcher: WorkspaceWatcher) -> None:
        """Go on showing a tracked fixture, such as a `.env` for tests, that a command with no secret edited by name.

        Its name in the command is needed because times alone cannot tell a build's write from the user's beside it.
        """
        named = {os.path.realpath(path) for command in script.commands for path in command.writes}
        edited, self._hidden_by_call = self._hidden_by_call & named, set()
        for path in edited:
            content, found = read_regular(path, MAX_COMPARED), status(path)
            if content and found and not self._activity.rules_out(path, found.st_ctime_ns - _CLOCK_TICK):
                self._repository.note_edited(path, content)
        if edited:
            watcher.find_again()

    def _look_for_more(self, spelled: Iterable[str]) -> bool:
        with self._lock, suppress(SetupError, OSError):
            return not self._closed and self._sync().look_for_more(spelled)
        return False

    def _sync(self) -> WorkspaceWatcher:
        """Take in all that has happened in the workspace. The caller holds the lock."""
        try:
            return self._refresh(self._watcher or self._start_watching())
        except OSError as error:
            self._stop_watching()
            raise SetupError(f"Cannot check {self._workspace} for hidden and protected paths: {error}") from error

    def _refresh(self, watcher: WorkspaceWatcher) -> WorkspaceWatcher:
        # Asked first: whatever a job did before it ended is then among the events that follow.
        jobs = self._jobs_running()
        armed, self._had_jobs = bool(self._grants) or jobs or self._had_jobs, jobs
        for _ in range(MAX_SYNC_ROUNDS):
            since, now = self._last_sync, time.time_ns()
            events = watcher.refresh()
            self._last_sync = now
            if events is None and watcher.guarded is self._inspected:
                break
            if events:
                self._on_changed(chain(events.moved, events.written))
                if not events.exact or (armed and not FolderWatcher.NAMES_ALL):  # A lane may have made what is gone.
                    self._on_changed(None)
                for seen in self._observations:
                    seen.add(events)
                for issued in self._issued.values():
                    issued.fallen |= events.moved & issued.identities.keys()
                if any(path.endswith(("/pyvenv.cfg", "/bin/python")) for path in (*events.moved, *events.written)):
                    self._update_planner()
            before, self._inspected = self._inspected or watcher.guarded, watcher.guarded
            changed = before is not watcher.guarded or (events is not None and self._quarantine.is_outdated_by(events))
            if not armed:
                self._quarantine.accept(watcher.guarded)
                self._quarantine.save(frozenset())
            if not (armed and changed and self._inspect(before, watcher.guarded, events, since)):
                break
        return watcher

    def _inspect(self, before: GuardedPaths, guarded: GuardedPaths, events: FileEvents | None, since: int) -> bool:
        """Quarantine what the lanes may have made, and tell them of what others have. True if anything was moved."""

        def is_foreign(path: str) -> bool:
            return self._activity.rules_out(path, since if events and covered(path, events.moved) else 0)

        def has_foreign_content(path: str) -> bool:
            """An unchanged file exposes nothing new. It becomes hidden when `rm -r vendor` removes what spared it."""
            if events is None or events.may_include(path):
                return self._activity.rules_out(path, since)
            changed = found.st_ctime_ns if (found := status(path)) else 0  # its event may still be on the way
            return changed > since - _CLOCK_TICK and self._activity.rules_out(path, changed - _CLOCK_TICK)

        granted = frozenset().union(*self._grants)
        newly_hidden = guarded.hidden.keys() - before.hidden.keys()
        hidden = list(filter(has_foreign_content, newly_hidden))
        if self._grants:
            self._hidden_by_call |= newly_hidden.difference(hidden)
        moved, protected = self._quarantine.inspect(guarded, granted, is_foreign)
        if hidden or protected:
            self._tell_lanes(hidden, protected)
        self._quarantine.save(granted)
        return moved

    def _sync_and_remove(self, entry: _T, entries: list[_T], sync: Callable[[], None]) -> None:
        """End an observation or a grant. It must still be in force for the sync that takes in its last events."""
        with self._lock:
            try:
                if not self._closed:
                    sync()
            finally:
                entries.remove(entry)

    def _inspect_after_call(self, granted: frozenset[str], beside: dict[str, set[str]]) -> None:
        watcher = self._sync()
        if self._quarantine.on_probation:  # not every way of writing a file makes an event
            watcher.find_again()
            self._sync()
        self._quarantine.inspect_after_call(watcher.guarded, granted, beside)

    def _start_watching(self) -> WorkspaceWatcher:
        if not os.path.isdir(self._workspace):
            raise SetupError(f"The workspace {self._workspace} is gone.")
        toolchain = self._update_planner().toolchain
        watcher = WorkspaceWatcher(self._repository, self._policy, self._home, str(self._scratch))
        watcher.start(toolchain)
        self._watcher = watcher
        self._on_changed(None)
        if self._inspected is None:  # after a fault, what appeared meanwhile is still to be inspected
            self._quarantine.recover(watcher.guarded)
            self._quarantine.accept(watcher.guarded)
        return watcher

    def _stop_watching(self) -> None:
        if self._watcher:
            self._watcher.close()
        self._watcher = None
        for seen in self._observations:
            seen.mark_incomplete()

    def _update_planner(self) -> MountPlanner:
        """Have the planner look at the policy and the toolchain again, and each plan be made anew."""
        if self._closed:
            raise SetupError("This sandbox is closed.")
        if self._planner is None:
            check_workspace(self._workspace, self._private)
            if within(os.path.realpath(places.config_dir()), self._workspace):  # only what exists can be masked
                places.config_dir().mkdir(parents=True, exist_ok=True)
            self._planner = MountPlanner(self._workspace, self._home, self._scratch, self._private, self.tmp)
        self._planner.use(self._policy, self._default_image())
        if self._watcher:
            self._watcher.use_toolchain(self._planner.toolchain)
        for issued in self._issued.values():
            issued.guarded = None
        return self._planner

    def _issue(self, lane: Lane, watcher: WorkspaceWatcher) -> _IssuedPlan:
        """Make a lane's plan. The old object is kept if the new one is equal and none of its mounts fell off."""
        assert self._planner
        guarded, before = watcher.guarded, self._issued.get(lane)
        if guarded.identities.get(self._workspace) is None:
            raise SetupError(f"The workspace {self._workspace} is gone.")
        if lane is not Lane.READ:
            self._repository.withhold(guarded.hidden)
        self._planner.git.update(self._repository, guarded)
        self._on_changed(f"{self._planner.git.mount.source}/{name}" for name in ("config", "ignore"))
        plan = self._make_plan(lane, watcher, NO_ACCESS, _NOTHING)
        held = {path for mount in plan.mounts for path in (mount.source, mount.target)}
        # A new hard link does not make a mount fall off.
        identities = {p: known and known._replace(links=0) for p, known in guarded.identities.items() if p in held}
        why = ""
        if before:
            fallen = [p for p, was in before.identities.items() if p in before.fallen or identities.get(p, was) != was]
            plan = replace(plan, generation=before.plan.generation + bool(fallen))
            if plan == before.plan:
                plan, why = before.plan, before.why
            else:
                why = self._why_changed(before, identities, fallen)
        self._issued[lane] = _IssuedPlan(plan, guarded, identities, why=why)
        return self._issued[lane]

    def _make_plan(self, lane: Lane, watcher: WorkspaceWatcher, access: Access, outside: GuardedPaths) -> Plan:
        assert self._planner
        try:
            return self._planner.plan(lane, watcher.areas, watcher.guarded, access, outside)
        except OSError as error:
            raise SetupError(f"Cannot prepare a lane in {self._scratch}: {error}") from error

    def _why_changed(self, before: _IssuedPlan, identities: dict[str, Identity | None], fallen: list[str]) -> str:
        for paths, what in (
            ([path for path in fallen if path in identities], "was replaced, and had to be guarded anew"),
            (identities.keys() - before.identities.keys(), "has to be guarded now"),
            (before.identities.keys() - identities.keys(), "is gone, or no longer has to be guarded"),
        ):
            if paths:
                return f"{visible(os.path.relpath(max(paths, key=len), self._workspace), one_line=True)} {what}"
        return "the policy or the toolchain changed"

    def _sync_in_background(self, woken: bool) -> int | None:
        """Sync if events woke the thread or a lane can write. Returns the descriptor to wait on, -1, or None to end."""
        with self._lock:
            if self._watcher and (woken or self._grants or self._had_jobs):
                jobs_ended = self._had_jobs and not self._jobs_running()  # Until a sync, the quarantine stays armed.
                if jobs_ended or not self._watcher.is_quiet():
                    with suppress(SetupError):  # the next call meets the same fault, and reports it
                        self._sync()
            if self._closed:
                return None
            return self._watcher.inotify.descriptor if self._watcher and self._watcher.inotify else -1


def _keep_syncing(method: Callable[[], Callable[[bool], int | None] | None]) -> None:
    """The background thread. `method` is a weak reference, so that the thread does not keep a supervisor alive."""
    woken = False
    while (sync := method()) and (descriptor := sync(woken)) is not None:
        del sync
        time.sleep(_BATCH_SECONDS)
        waiting = select.poll()
        if descriptor >= 0:
            waiting.register(descriptor, select.POLLIN)
        woken = bool(waiting.poll(_POLL_SECONDS * 1000))


def _plan_inputs(policy: Policy) -> object:
    """What a plan depends on. Most changes of policy are saved approvals, which leave it alone."""
    return (
        [(m.active.origin.text, m.active.shipped, m.patterns, m.spared) for m in guarding(policy)],
        policy.image,
        policy.runtime,
        policy.env,
        policy.mounts,
        policy.book.defaults[Effect.UNKNOWN],
        policy.book.defaults["outside"],
        [(m.patterns, m.spared) for m in policy.book.allowed_reads.matchers],
    )
