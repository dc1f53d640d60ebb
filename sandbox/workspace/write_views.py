"""Runs the write lane's commands on a view, on machines where that lane cannot be guarded or logged.

On a volume that ignores case, a mount guards only one spelling of a path. Under gVisor and in a virtual machine, the
runner cannot save a file before a command changes it. A **write view** has neither problem. It is the write lane with
all that the call was given, but with an overlay on the workspace. When the command ends, its changes are applied as a
preview's are, with no further question: the call had its answer before it ran.

A job keeps its view, and a thread keeps the two sides in step:

- An overlay does not notice changes beneath it. So each path that changes on the host is written through the view as
  well, which also tells the job's file watchers. In a virtual machine the view lies on a copy (`view_bases.py`).
- What the job has written is applied before each call, at its end, and in between. While it keeps writing, the pauses
  grow, since each time makes a record in the history.

If both have changed a path, the host's version stands.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from threading import Event, Lock, RLock, Thread
from typing import Any

from sandbox.errors import ChangeError, SandboxError, ToolError
from sandbox.fs.nofollow import ABSENT, NoFollowDir, join
from sandbox.fs.paths import beneath, covered
from sandbox.fs.system import file_time_boundary
from sandbox.lanes.lane import LiveLane
from sandbox.lanes.outdated_plans import newly_protected
from sandbox.lanes.pool import LanePool
from sandbox.model import Access, Finished, Job, Lane, Note, Process, Remedy
from sandbox.text import size, visible
from sandbox.workspace.changes.change_store import ChangeStore, Written
from sandbox.workspace.changes.entries import Node, is_file, is_folder, named, node_at
from sandbox.workspace.changes.workspace_tree import WorkspaceTree
from sandbox.workspace.changes.write_scan import SyncState, Version, version_of
from sandbox.workspace.mounts.mount_supervisor import MountSupervisor
from sandbox.workspace.view import plan_of_view
from sandbox.workspace.view_bases import ViewBase
from sandbox.workspace.view_pool import Views

_TICK, _LONGEST_PAUSE = 0.25, 60.0
"""Seconds between looks at the host, and the most between two applies of a job that keeps writing."""
MAX_TRIES = 3
"""Scans in one sync, each after the host has turned out to have changed the same paths."""
MAX_ANNOUNCED, MAX_ANNOUNCED_SIZE = 100, 1 << 20
"""Up to so many changed files, of so many bytes, are written even if the view shows them, for its file watchers."""
_CHUNK = 8 << 20


class OutOfStep(ChangeError):
    """A job's view can no longer follow the workspace. The text follows `because`."""


class WriteViews:
    """The write views of one sandbox. Thread-safe. `note` is told of what befalls a job."""

    def __init__(
        self,
        lanes: LanePool,
        views: Views,
        mounts: Callable[[], MountSupervisor],
        store: Callable[[], ChangeStore],
        note: Callable[[Note], object],
    ) -> None:
        self.lanes, self.views, self.mounts, self.store, self.note = lanes, views, mounts, store, note
        self.open: set[WriteView] = set()
        self.failed: set[str] = set()
        """The commands that needed more than a view can do."""

    def lease(self, call_id: str, command: str, access: Access, strict: bool, for_a_job: bool) -> WriteView:
        """A `strict` call's changes are dropped if what they replace does not fit into `undo.size`."""
        return WriteView(self, call_id, command, access, strict, for_a_job)

    def note_changed(self, paths: Iterable[str] | None) -> None:
        """Be told of files that have changed on the host, for the lanes too. It waits for nothing."""
        if self.open and paths is not None:
            paths = list(paths)
            for view in self.open.copy():
                view.note_changed(paths)
        self.lanes.note_changed(paths)

    def any_job_has_the_workspace(self) -> bool:
        return self.lanes.jobs.any_running() and not all(lane.plan.has_view for lane in self.lanes.jobs.lanes())

    def catch_up(self) -> None:
        """Bring each job's view and the workspace in step."""
        for view in self.open.copy():
            view.catch_up()

    def close(self) -> None:
        """Stop the jobs, and apply what they have written. Call it while their views still run."""
        self.lanes.jobs.stop_all([view.job for view in self.open.copy() if view.job])


class WriteView:
    """One call's view, used as a `Lease` is. After the block, call `finish` or `follow`. Raises `NoView` on entry."""

    def __init__(
        self, owner: WriteViews, call_id: str, command: str, access: Access, strict: bool, for_a_job: bool
    ) -> None:
        self._owner, self._call_id, self._command, self._access, self._strict = owner, call_id, command, access, strict
        self._mounts, self._store, self._workspace = owner.mounts(), owner.store(), owner.lanes.workspace
        self._wants_base = for_a_job and not owner.lanes.backend.on_this_kernel
        self._base: ViewBase | None = None
        self.job: str | None = None
        self.notes: tuple[Note, ...] = ()
        self.touched: tuple[str, ...] | None = ()
        self.names_tmp = True
        self._entered, self._lasting = ExitStack(), ExitStack()
        self._syncing, self._noting, self._over = RLock(), Lock(), Event()
        self._changed: set[str] = set()
        """The host's absolute paths that the view has yet to be given."""
        self._folder_inodes: dict[str, int] = {}
        self._told: set[Note] = set()
        self._fingerprint: object = None
        self._pause, self._applied_at, self._git_seen = _TICK, 0.0, 0
        self._stopped = False

    def __enter__(self) -> WriteView:
        self._plan = self._mounts.plan(Lane.WRITE)
        with ExitStack() as on_failure:
            self._owner.open.add(self)
            on_failure.callback(self._owner.open.discard, self)
            bases = self._owner.views.bases
            if self._wants_base and (base := bases.take(plan_of_view(self._mounts, self._access), self._hidden())):
                self._base = base
                on_failure.callback(bases.give_back, base)
            self.view = self._entered.enter_context(self._owner.views.lease(self._access, self._base))
            self._lasting = on_failure.pop_all()
        self._lasting.callback(self.view.release)
        self._lasting.callback(self._over.set)
        self._state, self._git_seen = SyncState(self.view.started), self.view.started
        Thread(target=self._keep_in_step, name="sandbox-write-view", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.close()
        self.notes, self.view.notes = self._reworded(self.view.notes), ()

    @property
    def lane(self) -> LiveLane:
        return self.view.lane

    def run(self, process: Process) -> Finished:
        return self.view.run(process)

    def start(self, process: Process) -> Job:
        return self.lane.start(process)

    def request(self, op: str, fields: Mapping[str, Any], payload: bytes = b"") -> tuple[dict[str, Any], bytes]:
        return self.view.request(op, fields, payload)

    def finish(self) -> Written:
        """Apply what a command that has ended wrote. The caller is the workspace's only writer."""
        with self._lasting:
            try:
                written = self._store.apply_writes(self._call_id, self.view, None, self._strict)[0]
            except ChangeError as error:
                return Written(notes=self._reworded([Note(str(error), error.remedy)]), dropped=True)
        return Written(written.changes, notes=self._reworded(written.notes))

    def follow(self, job: str) -> None:
        """Keep the view for as long as a job runs in it."""
        self._lasting.enter_context(self._store.marked_as_running(self._call_id))
        self.job = job
        if not (self._base or self._owner.lanes.backend.on_this_kernel):
            why = self._owner.views.bases.why_unavailable() or "the call did not ask for a background job"
            self._tell(Note(f"It has no copy of the workspace, because {why}. Editing a file it has read may stop it."))
        self._owner.lanes.jobs.when_over(job, self._end_job)

    def note_changed(self, paths: list[str]) -> None:
        with self._noting:
            self._changed.update(paths)

    def catch_up(self) -> None:
        if self.job:
            self._pause = _TICK
            self._step(apply=True)

    def _keep_in_step(self) -> None:
        pause = _TICK
        while not self._over.wait(pause):
            began = time.monotonic()
            self._step(apply=began > self._applied_at + self._pause, between_calls=True)
            pause = max(_TICK, 5 * (time.monotonic() - began))

    def _step(self, apply: bool, between_calls: bool = False) -> None:
        """It never raises. What fails is told once, and tried again unless the job has to stop."""
        with self._syncing:
            if self._over.is_set() or self._stopped:
                return
            try:
                if (self._state.is_last or self._may_go_on(between_calls)) and self.job:
                    self._give(self._take_changed())
                    if apply:
                        self._apply()
            except OutOfStep as error:
                self._stopped = True
                self._tell(Note(f"It was stopped and its latest changes were dropped, because {error}.", error.remedy))
                Thread(target=self._owner.lanes.jobs.stop, args=[self.job], daemon=True).start()
            except ChangeError as error:
                self._back_off()
                again = "" if self._state.is_last else " The sandbox tries again while the job runs."
                self._tell(Note(f"{error}{again}"))
            except (SandboxError, OSError) as error:  # A file that the job is writing may go while it is read.
                if self._state.is_last:
                    self._tell(Note(f"Its latest changes could not be read, and were dropped: {error}"))

    def _end_job(self) -> None:
        with self._syncing, self._lasting:
            self._state.is_last = True
            self._step(apply=True)
        self._store.tell_of_job(self._call_id)

    def _may_go_on(self, between_calls: bool) -> bool:
        """End the commands if the view shows what a new one would hide. No mount can be added to it."""
        plan = self._mounts.plan(Lane.WRITE, between_calls=between_calls)
        if plan is not self._plan and newly_protected(self._plan, plan) is None:
            masks = {m.target for m in plan.mounts if m.source != m.target} - {m.target for m in self._plan.mounts}
            self.lane.tell_of_paths([min(masks, default=self._workspace)], [])
            return False
        self._plan = plan
        return True

    # From the view to the host

    def _apply(self) -> None:
        view, state = self.view, self._state
        for _ in range(MAX_TRIES):
            fingerprint = view.fingerprint()
            if fingerprint == self._fingerprint and not state.is_last:
                return
            view.started, view.touched = file_time_boundary(view.folder), ()
            view.fetch({} if state.is_last else {path: pair[0] for path, pair in state.agreed.items()})
            if view.overflowed:
                limit = size(self._owner.lanes.policy.limits.view)
                raise OutOfStep(f"it wrote more than the {limit} of `limits.view`", Remedy.DIRECT)
            written, scan = self._store.apply_writes(self._call_id, view, state, self._strict)
            if not scan.overtaken:
                break
            self._give(scan.overtaken)
        else:
            raise ChangeError(f"Its changes were not applied, as {named(scan.overtaken)} kept changing on the host.")
        with WorkspaceTree(self._workspace) as host:
            for path in (*(entry.path for entry in scan.entries), *(retime.path for retime in scan.retimes)):
                scan.seen[path] = scan.seen.get(path, (None, None))[0], version_of(node := node_at(host, path))
                if node and is_folder(node):
                    self._folder_inodes[path] = node.inode
        state.agreed |= scan.seen
        state.in_upper, self._fingerprint = scan.in_upper, fingerprint
        if scan.entries:
            self._back_off()
        self._tell(*written.notes)

    def _back_off(self) -> None:
        self._applied_at, self._pause = time.monotonic(), min(2 * self._pause, _LONGEST_PAUSE)

    # From the host to the view

    def _take_changed(self) -> set[str]:
        """Nothing watches git's refs and objects, so they are looked through whenever its other files change."""
        with self._noting:
            changed, self._changed = self._changed, set()
        roots = self.lane.plan.viewed
        changed = {path for path in changed if beneath(path, roots)}
        if git_folders := {path.partition("/.git/")[0] + "/.git" for path in changed if "/.git/" in path}:
            since, self._git_seen = self._git_seen, file_time_boundary(self.view.folder)
            changed.update(path for folder in git_folders for path in _changed_files(folder, since))
        return {os.path.relpath(path, self._workspace) for path in changed}

    def _give(self, paths: set[str]) -> None:
        """Make the view show what the host has at these paths, and in those of them that are new folders."""
        if not paths:
            return
        announce, done = len(paths) <= MAX_ANNOUNCED, set[str]()
        covers = {mount.target for mount in self.lane.plan.mounts if beneath(mount.target, self.lane.plan.viewed)}
        covers |= self._hidden()
        try:
            with WorkspaceTree(self._workspace) as host:
                while paths:
                    nodes = {path: node_at(host, path) for path in sorted(paths) if self._is_shown(path, covers)}
                    nodes = {path: node for path, node in nodes.items() if self._is_new(path, node)}
                    done |= paths
                    paths = self._give_nodes(host, nodes, announce) - done
        except BaseException:
            self.note_changed([self._absolute(path) for path in paths])
            raise

    def _give_nodes(self, host: NoFollowDir, nodes: dict[str, Node | None], announce: bool) -> set[str]:
        """Returns the paths in those that are folders."""
        inside: set[str] = set()
        paths = [self._absolute(path) for path in nodes]
        if self._base:
            self._base.add(paths, self._owner.lanes.policy.limits.view)
        shown = self.lane.request("versions", {"paths": paths})[0].get("versions")
        for (path, node), in_view in zip(nodes.items(), _checked(shown, len(nodes)), strict=True):
            wanted = version_of(node)
            if in_view != wanted or (announce and node and is_file(node) and node.size <= MAX_ANNOUNCED_SIZE):
                with suppress(PermissionError, *ABSENT):  # The host's file cannot be read, or has changed again.
                    in_view = self._put(host, path, node)
            self._state.agreed[path] = in_view, wanted
            if node and is_folder(node):
                self._folder_inodes[path] = node.inode
                with suppress(PermissionError, *ABSENT):
                    inside.update(join(path, name) for name in host.names(path))
        return inside

    def _put(self, host: NoFollowDir, path: str, node: Node | None) -> Version:
        """Returns what the view then has. A folder that the host has removed may stay there, empty."""
        fields = {"path": self._absolute(path), "version": version_of(node), "at": 0}
        with ExitStack() as opened:
            file = opened.enter_context(open(host.open(path), "rb")) if is_file(node) else None
            while True:
                data = file.read(_CHUNK) if file else b""
                try:
                    answer = self.lane.request("put", fields | {"last": len(data) < _CHUNK}, data)[0]
                except (OSError, ToolError) as error:
                    cause = getattr(error, "strerror", None) or error
                    raise OutOfStep(f"it cannot be shown the new {visible(path, one_line=True)} ({cause})") from error
                if len(data) < _CHUNK:
                    return _checked([answer.get("version")], 1)[0]
                fields["at"] = file.tell() if file else 0

    def _hidden(self) -> set[str]:
        return {path for path in self._mounts.guarded_paths().hidden if not covered(path, self._access.files)}

    def _is_shown(self, path: str, covers: set[str]) -> bool:
        whole = self._absolute(path)
        return not covered(whole, covers) and (covered(whole, self._access.files) or not self._store.is_hidden(path))

    def _is_new(self, path: str, node: Node | None) -> bool:
        """Not what we have applied from the view, or given to it already."""
        if path not in self._state.agreed or self._state.agreed[path][1] != version_of(node):
            return True
        return node is not None and is_folder(node) and self._folder_inodes.get(path) != node.inode

    def _absolute(self, path: str) -> str:
        return os.path.normpath(f"{self._workspace}/{path}")

    # What the model is told

    def _tell(self, *notes: Note) -> None:
        for note in self._reworded(notes):
            if note not in self._told:
                self._told.add(note)
                self._owner.note(Note(f"From job {self.job}: {note.text}", note.remedy))

    def _reworded(self, notes: Iterable[Note]) -> tuple[Note, ...]:
        """The call is direct already. What a view cannot do takes the real write lane, if that can be guarded."""
        notes = tuple(notes)
        if not any(note.remedy is Remedy.DIRECT for note in notes):
            return notes
        self._owner.failed.add(self._command)
        way = "ask the user to run it" if self._mounts.why_unguarded() else "make the same call again, to ask the user"
        return tuple(Note(n.worded({Remedy.DIRECT: way})) if n.remedy is Remedy.DIRECT else n for n in notes)


def _checked(versions: object, count: int) -> list[Version]:
    """A runner's answer is only ever compared, so its shape is all that matters."""
    if not isinstance(versions, list) or len(versions) != count:
        raise OutOfStep("its lane broke the protocol")
    return versions


def _changed_files(top: str, since: int) -> Iterable[str]:
    for folder, _, names in os.walk(top):
        for path in (f"{folder}/{name}" for name in names):
            with suppress(OSError):
                if os.lstat(path).st_ctime_ns >= since:
                    yield path
