"""Decides what each lane sees, and keeps that true while the workspace changes.

The thread that lets a guard act on a change as it happens, without waiting for the next call.

Which paths in the workspace changed during a stretch of time.
"""

import os
import select
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from sandbox import places
from sandbox.errors import SetupError
from sandbox.fs.linux import Identity
from sandbox.fs.paths import covered, within
from sandbox.lanes.plan import Plan
from sandbox.model import NO_ACCESS, Access, Effect, Lane, Verdict
from sandbox.places import host_home
from sandbox.policy import Policy
from sandbox.text import visible
from sandbox.workspace.hints import Explainer, shortfalls
from sandbox.workspace.mounts.activity import Activity, Record
from sandbox.workspace.mounts.areas import check_workspace, own_places, usable
from sandbox.workspace.mounts.guarded_paths import GuardedPaths
from sandbox.workspace.mounts.index import FileEvents, Observation
from sandbox.workspace.mounts.planner import MountPlanner
from sandbox.workspace.mounts.prefilter import guarding
from sandbox.workspace.mounts.quarantine import Quarantine, permit
from sandbox.workspace.mounts.watcher import WorkspaceWatcher
from sandbox.workspace.repository import Repository
from sandbox.workspace.tmp import Tmp

_T = TypeVar("_T")
_NOTHING = GuardedPaths()


@dataclass(slots=True)
class _Issued:
    """The last plan of a lane, and what it rests on."""

    plan: Plan
    survey: GuardedPaths | None
    anchors: dict[str, Identity | None]
    fallen: set[str] = field(default_factory=set)
    why: str = ""


class MountSupervisor:
    """Thread-safe. Nothing is scanned before the first plan.

    While a write-lane call is observed, or `jobs_running`, protected paths that a lane may have made are quarantined.
    `tell_lanes` hears of the hidden and the protected paths that others make meanwhile.
    """

    def __init__(
        self,
        workspace: str,
        policy: Policy,
        scratch: Path,
        jobs_running: Callable[[], bool] = lambda: False,
        tell_lanes: Callable[[list[str], list[str]], None] = lambda hidden, protected: None,
    ) -> None:
        self._workspace, self._policy, self._jobs_running = workspace, policy, jobs_running
        self._scratch = Path(os.path.realpath(scratch))
        self.tmp = Tmp(self._scratch, jobs_running)
        self._home = host_home()
        self._private = frozenset(map(os.path.realpath, own_places(str(self._scratch))))
        self._repository = Repository(workspace)
        self._activity, self._tell_lanes = Activity(workspace), tell_lanes
        self._quarantine = Quarantine(workspace, self._activity)
        self._last_look = 0
        self._lock = threading.RLock()
        self._layout: MountPlanner | None = None
        self._watch: WorkspaceWatcher | None = None
        self._surveyed: GuardedPaths | None = None
        self._issued: dict[Lane, _Issued] = {}
        self._one_off: tuple[Access, Plan, GuardedPaths] | None = None
        self._explainers: dict[Lane, tuple[Plan, GuardedPaths, Explainer]] = {}
        self._observations: list[Observation] = []
        self._grants: list[frozenset[str]] = []
        self._notes: dict[str, None] = {}
        self._had_jobs = False
        self._closed = False
        self._patrolled = False

    def use(self, policy: Policy) -> None:
        if policy is self._policy:
            return
        with self._lock:
            if self._watch and _shaping(policy) != _shaping(self._policy):
                self._sync()
                self._stop_watching()
                self._surveyed = None
            self._policy = policy

    def plan(self, lane: Lane, access: Access = NO_ACCESS) -> Plan:
        """What the lane must see now. It is the same object as last time unless the lane must be replaced."""
        with self._lock:
            watch = self._sync()
            issued = self._issued.get(lane)
            if issued is None or issued.survey is not watch.survey or issued.fallen:
                issued = self._issue(lane, watch)
            if access is NO_ACCESS or replace(access, network=False, ports=()) == NO_ACCESS:
                return issued.plan
            asked, access = access, usable(access, self._private)
            outside = watch.survey_outside(access.readable)
            self._notes |= dict.fromkeys(shortfalls(asked, outside))
            plan = replace(self._lay_out(lane, watch, access, outside), generation=issued.plan.generation)
            self._one_off = (access, plan, outside)
            return issued.plan if plan == issued.plan else plan

    def survey(self) -> GuardedPaths:
        """What is hidden and protected now, for a tool that runs with no mounts before it."""
        with self._lock:
            return self._sync().survey

    def hidden_under(self, folder: str) -> list[str]:
        """What a lane that was shown a folder of the host's could not read in it."""
        with self._lock:
            watch = self._sync()
            found = {*watch.survey.hidden, *watch.survey_outside([folder]).hidden, *self._private}
        return sorted(path for path in found if path != folder and within(path, folder) and os.path.lexists(path))

    def shows(self, path: str) -> bool:
        """Whether the path is part of the host's toolchain, which every lane has. Scans nothing."""
        with self._lock:
            toolchain = (self._layout if self._layout and self._watch else self._retool()).toolchain
            return toolchain is not None and toolchain.shows(path)

    def new_record(self) -> Record:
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
    def watching(self) -> Iterator[Observation]:
        """Note what changes in the workspace during the block, whoever changes it."""
        seen = Observation()
        with self._lock:
            self._sync()
            self._observations.append(seen)
        try:
            yield seen
        finally:
            self._withdraw(seen, self._observations, lambda: seen.end(self._workspace, self._sync().exact))

    @contextmanager
    def observe(self, access: Access = NO_ACCESS) -> Iterator[Observation]:
        """Goes round each call in the write lane. Git's own files are reported as `.git`."""
        granted = frozenset(usable(access, self._private).writable if access.writable else ())
        with ExitStack() as stack:
            seen = stack.enter_context(self.watching())
            with self._lock:
                survey = self._sync().survey
                if not self._grants:
                    self._quarantine.accept(survey)
                    self._activity.forget_ended()
                beside = self._quarantine.entries_beside(granted, survey)
                if granted:
                    self._quarantine.own_permits.add(stack.enter_context(permit(self._workspace, granted)))
                self._grants.append(granted)
                self._quarantine.arm(frozenset().union(*self._grants))
                if not self._patrolled:
                    post_sentry(self._patrol)
                    self._patrolled = True
            try:
                yield seen
            finally:
                self._withdraw(granted, self._grants, lambda: self._conclude(granted, beside))
        if seen.touched:
            seen.touched = tuple(dict.fromkeys(".git" if p.startswith(".git/") else p for p in seen.touched))

    def take_notes(self) -> tuple[str, ...]:
        """What was quarantined since the last call, and what a plan could not give."""
        with self._lock:
            notes, self._notes = self._notes, {}
            return (*notes, *(self._watch.take_notes() if self._watch else ()), *self._quarantine.take_notes())

    def explain(self, verdict: Verdict, command: str, cwd: str, outcome_text: str) -> tuple[str, ...]:
        """How the sandbox may have shaped what a command that has just run printed."""
        with self._lock:
            issued, watch, layout = self._issued.get(verdict.lane), self._watch, self._layout
            if not issued or not watch or not layout:
                return ()
            plan, survey, access = issued.plan, watch.survey, verdict.access
            widened = access.readable or access.files or access.writable
            if widened and self._one_off and self._one_off[0] == usable(access, self._private):
                access, plan, outside = self._one_off
                survey = replace(survey, hidden=survey.hidden | outside.hidden)
            kept = self._explainers.get(verdict.lane)
            if not kept or kept[0] is not plan or kept[1] is not survey:
                explainer = Explainer(verdict.lane, plan, survey, watch.areas, layout, self._repository, self._home)
                kept = self._explainers[verdict.lane] = (plan, survey, explainer)
        return kept[2].explain(command, cwd, outcome_text, access, self._jobs_running())

    def close(self) -> None:
        """Call it after the lanes have ended: it takes a last look at what they left."""
        with self._lock:
            if self._watch and not self._closed and (self._grants or self._had_jobs):
                with suppress(SetupError):
                    self._sync()
            self._closed = True
            self._activity.close()
            self._stop_watching()

    def _sync(self) -> WorkspaceWatcher:
        try:
            return self._refresh(self._watch or self._start_watching())
        except OSError as error:
            self._stop_watching()
            raise SetupError(f"Cannot check {self._workspace} for hidden and protected paths: {error}") from error

    def _refresh(self, watch: WorkspaceWatcher) -> WorkspaceWatcher:
        # Asked first: whatever a job did before it ended is then among the events that follow.
        jobs = self._jobs_running()
        armed, self._had_jobs = bool(self._grants) or jobs or self._had_jobs, jobs
        for _ in range(3):
            since, now = self._last_look, time.time_ns()
            news = watch.refresh()
            self._last_look = now
            if news is None and watch.survey is self._surveyed:
                break
            if news:
                for seen in self._observations:
                    seen.add(news)
                for issued in self._issued.values():
                    issued.fallen |= news.moved & issued.anchors.keys()
                if any(path.endswith(("/pyvenv.cfg", "/bin/python")) for path in (*news.moved, *news.written)):
                    self._retool()
            before, self._surveyed = self._surveyed or watch.survey, watch.survey
            changed = before is not watch.survey or (news is not None and self._quarantine.is_outdated_by(news))
            if not armed:
                self._quarantine.accept(watch.survey)
                self._quarantine.save(frozenset())
            if not (armed and changed and self._inspect(before, watch.survey, news, since)):
                break
        return watch

    def _inspect(self, before: GuardedPaths, survey: GuardedPaths, news: FileEvents | None, since: int) -> bool:
        """Quarantine what the lanes may have made, and tell them of what others have. True if anything was moved."""

        def is_foreign(path: str) -> bool:
            return self._activity.rules_out(path, since if news and covered(path, news.moved) else 0)

        granted = frozenset().union(*self._grants)
        hidden = [path for path in survey.hidden.keys() - before.hidden.keys() if self._activity.rules_out(path, since)]
        moved, protected = self._quarantine.inspect(survey, granted, is_foreign)
        if hidden or protected:
            self._tell_lanes(hidden, protected)
        self._quarantine.save(granted)
        return moved

    def _withdraw(self, entry: _T, entries: list[_T], last_look: Callable[[], None]) -> None:
        with self._lock:
            try:
                if not self._closed:
                    last_look()
            finally:
                entries.remove(entry)

    def _conclude(self, granted: frozenset[str], beside: dict[str, set[str]]) -> None:
        watch = self._sync()
        if self._quarantine.on_probation:  # not every way of writing a file makes an event
            watch.resurvey()
            self._sync()
        self._quarantine.inspect_after_call(watch.survey, granted, beside)

    def _start_watching(self) -> WorkspaceWatcher:
        if not os.path.isdir(self._workspace):
            raise SetupError(f"The workspace {self._workspace} is gone.")
        toolchain = self._retool().toolchain
        watch = self._watch = WorkspaceWatcher(
            self._repository, self._policy, self._home, str(self._scratch), toolchain
        )
        if self._surveyed is None:  # after a fault, what appeared meanwhile is still to be inspected
            self._quarantine.recover(watch.survey)
            self._quarantine.accept(watch.survey)
        return watch

    def _stop_watching(self) -> None:
        if self._watch:
            self._watch.close()
        self._watch = None
        for seen in self._observations:
            seen.lose()

    def _retool(self) -> MountPlanner:
        if self._closed:
            raise SetupError("This sandbox is closed.")
        if self._layout is None:
            check_workspace(self._workspace, self._private)
            if within(os.path.realpath(places.config_dir()), self._workspace):  # only what exists can be masked
                places.config_dir().mkdir(parents=True, exist_ok=True)
            self._layout = MountPlanner(self._workspace, self._home, self._scratch, self._private, self.tmp)
        self._layout.use(self._policy)
        for issued in self._issued.values():
            issued.survey = None
        return self._layout

    def _issue(self, lane: Lane, watch: WorkspaceWatcher) -> _Issued:
        assert self._layout
        survey, before = watch.survey, self._issued.get(lane)
        if survey.identities.get(self._workspace) is None:
            raise SetupError(f"The workspace {self._workspace} is gone.")
        if lane is not Lane.READ:
            self._repository.withhold(survey.hidden)
        self._layout.git.update(self._repository, survey)
        plan = self._lay_out(lane, watch, NO_ACCESS, _NOTHING)
        held = {path for mount in plan.mounts for path in (mount.source, mount.target)}
        anchors = {path: known and known._replace(links=0) for path, known in survey.identities.items() if path in held}
        why = ""
        if before:
            fallen = [p for p, was in before.anchors.items() if p in before.fallen or anchors.get(p, was) != was]
            plan = replace(plan, generation=before.plan.generation + bool(fallen))
            plan, why = (
                (before.plan, before.why) if plan == before.plan else (plan, self._cause(before, anchors, fallen))
            )
        self._issued[lane] = _Issued(plan, survey, anchors, why=why)
        return self._issued[lane]

    def _lay_out(self, lane: Lane, watch: WorkspaceWatcher, access: Access, outside: GuardedPaths) -> Plan:
        assert self._layout
        try:
            return self._layout.plan(lane, watch.areas, watch.survey, access, outside)
        except OSError as error:
            raise SetupError(f"Cannot prepare a lane in {self._scratch}: {error}") from error

    def _cause(self, before: _Issued, anchors: dict[str, Identity | None], fallen: list[str]) -> str:
        for paths, what in (
            ([path for path in fallen if path in anchors], "was replaced, and had to be guarded anew"),
            (anchors.keys() - before.anchors.keys(), "has to be guarded now"),
            (before.anchors.keys() - anchors.keys(), "is gone, or no longer has to be guarded"),
        ):
            if paths:
                return f"{visible(os.path.relpath(max(paths, key=len), self._workspace), one_line=True)} {what}"
        return "the policy or the toolchain changed"

    def _patrol(self, woken: bool) -> int | None:
        """Look, if there is cause. Returns the descriptor to wait on, which may be -1, or None once closed."""
        with self._lock:
            if self._watch and (woken or self._grants or self._had_jobs):
                with suppress(SetupError):  # the next call meets the same fault, and reports it
                    self._sync()
            if self._closed:
                return None
            return self._watch.inotify.descriptor if self._watch and self._watch.inotify else -1


def _shaping(policy: Policy) -> object:
    """What a plan depends on. Most changes of policy are saved approvals, which leave it alone."""
    return (
        [(m.entry.origin.text, m.entry.shipped, m.patterns, m.spared) for m in guarding(policy)],
        policy.image,
        policy.env,
        policy.mounts,
        policy.book.defaults[Effect.UNKNOWN],
    )


Patrol = Callable[[bool], int | None]
"""Hears whether its descriptor woke it. Returns the one to wait on next, -1 for none, or None to stop."""

_ROUND = 0.25
"""Seconds between looks at whether jobs still run, and at folders that inotify does not cover."""
_BATCH = 0.002
"""Seconds for which events may gather after each look, so that a build does not keep us busy."""


def post_sentry(patrol: Patrol) -> None:
    """`patrol` is a bound method. The thread does not keep its object alive."""
    threading.Thread(target=_repeat, args=[weakref.WeakMethod(patrol)], name="sandbox-sentry", daemon=True).start()


def _repeat(patrol: Callable[[], Patrol | None]) -> None:
    woken = False
    while (look := patrol()) and (descriptor := look(woken)) is not None:
        del look
        time.sleep(_BATCH)
        waiting = select.poll()
        if descriptor >= 0:
            waiting.register(descriptor, select.POLLIN)
        woken = bool(waiting.poll(_ROUND * 1000))
