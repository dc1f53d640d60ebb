"""`Workspace`: the one door to a project's files.

It owns all that one sandbox keeps about them: the facts about git, the mounts and lanes, the views, the stored changes,
the known secrets, and the locks. It decides nothing. The pipeline says what may happen, and the door makes it happen.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from threading import RLock
from typing import Any, Generic, TypeVar

from sandbox.cancel import Cancel
from sandbox.errors import ChangeError, ConflictError, SandboxError, ToolError
from sandbox.external import ExternalCall
from sandbox.fs import open_files
from sandbox.lanes.backends.root_backend import PrivateRootBackend
from sandbox.lanes.lane_files import Files
from sandbox.lanes.network.forwarder import PortForwarder
from sandbox.lanes.network.port_offers import PortOffers
from sandbox.lanes.plan import Root
from sandbox.lanes.pool import LanePool, Lease
from sandbox.lanes.scratch import CLOSED, Scratch
from sandbox.model import NO_ACCESS, Access, Change, Lane, Note, Remedy, Runner, Verdict
from sandbox.policy import Policy, PolicyContext
from sandbox.text import size
from sandbox.workspace.changes.change_store import ChangeStore, HeldChanges
from sandbox.workspace.changes.history import journal_path
from sandbox.workspace.external_access import AccessResolver, ExternalAccess, HostFolder
from sandbox.workspace.locks import ReadWriteLock, WritersLock
from sandbox.workspace.logged_calls import LoggedCalls
from sandbox.workspace.mounts.guarded_paths import GuardedPaths
from sandbox.workspace.mounts.mount_supervisor import MountSupervisor
from sandbox.workspace.mounts.root_mounts import RootMounts, check_root
from sandbox.workspace.policy_context import policy_context, root_context
from sandbox.workspace.repository import Repository
from sandbox.workspace.secrets.known import Secrets
from sandbox.workspace.tmp import Tmp
from sandbox.workspace.tmp_sync import TmpSync
from sandbox.workspace.view_pool import Views
from sandbox.workspace.watched_files import WatchedFiles
from sandbox.workspace.write_views import WriteViews

T = TypeVar("T")
_NOTHING_GUARDED = GuardedPaths()


class OwnConflict(ConflictError):
    """A conflict that arose while another call of ours was writing, so the preview is worth running again."""


@dataclass(frozen=True, slots=True)
class Preview(Generic[T]):
    """What came of running something on a view. With neither `held` nor `error`, it changed nothing."""

    outcome: T
    notes: tuple[Note, ...]
    held: HeldChanges | None
    error: ChangeError | None
    """Why its changes had to be dropped."""
    token: bytes
    """The writers' lock's token when the preview began. It tells `apply` whether another call has written since."""


class Workspace:
    """Thread-safe. Making one scans nothing and starts nothing."""

    def __init__(self, path: str, policy: Policy, backend: str, root: Root | None = None) -> None:
        """`path` is resolved. Raises `SetupError` for an unknown backend, or a policy that does not fit `root`.

        With a private root, `path` is an empty folder that only names the sandbox's state. The owner closes the root.
        """
        check_root(policy, root)
        self.root, self.workdir = root, root.workdir if root else path
        """`workdir` is where calls start, and what rules call the workspace."""
        self._journal, self._writers = str(journal_path(path)), WritersLock(path)
        self.path, self.policy = path, policy
        self.opened = time.time()
        self.repository = Repository(path, policy.alias)
        self._mounts: MountSupervisor | None = None
        self._root_mounts = root and RootMounts(root, lambda: self.policy, lambda plan: self.lanes.launch(plan))
        if root:
            self._context = root_context(root, self._root_files)
            self._scratch = Scratch(root.usage)
        else:
            self._context = policy_context(self.repository, mounted=lambda path: self.mounts.shows(path))
            self._scratch = Scratch()
        self.resolve = self._context.resolve
        runs_on = PrivateRootBackend() if root else backend
        self.lanes: LanePool = LanePool(path, policy, runs_on, self._scratch, lambda: self._root_mounts or self.mounts)
        self.views = Views(self.lanes, lambda: self.mounts)
        self.secrets = Secrets(self.lanes, self.repository, self.guarded_paths, lambda: self.policy_context(path))
        self.ports = PortForwarder(self.lanes.jobs, lambda: self.policy.publish, self.add_note, PortOffers(path))
        self._watched_files = WatchedFiles(path, self.lanes.jobs)
        self.tmp_sync = TmpSync(lambda: self.lease(Lane.READ), lambda: self.policy)
        self.logged_calls = LoggedCalls(self.lanes, lambda: self.store, self.add_note)
        self.write_views = WriteViews(self.lanes, self.views, lambda: self.mounts, lambda: self.store, self.add_note)
        self.on_late_changes: Callable[[str, tuple[Change, ...]], object] = lambda call_id, changes: None
        """Told of what a call changed after its result: as a job, or before its process was killed."""
        self.lock = ReadWriteLock()
        """Every call but a preview holds it while it runs. Whatever writes takes it through `writing`."""
        self._mutex = RLock()
        self._store: ChangeStore | None = None
        self._notes: tuple[Note, ...] = ()
        self._closed = False

    def use(self, policy: Policy) -> None:
        check_root(policy, self.root)
        with self._mutex:
            self.lanes.policy = policy
            if self._mounts:
                self._mounts.use(policy)
            if self._store:
                self._store.use(policy)
            self.policy = policy

    def recover(self) -> None:
        """Finish or roll back what a killed process was applying. Raises `SandboxError` once this is closed."""
        if self._closed:
            raise SandboxError(CLOSED)
        if self._store or os.access(self._journal, os.F_OK):
            for note in self.store.recover():
                self.add_note(note)
        self.write_views.catch_up()

    def close(self) -> None:
        self.write_views.close()
        with self._mutex:
            if self._closed:
                return
            self._closed = True
        self.views.close()
        self.ports.close()
        self.lanes.close()
        self.logged_calls.close()
        if self._mounts:  # Only now, so that its last look sees all that the lanes did.
            self._mounts.close()
        self._scratch.close()

    # Facts

    def policy_context(self, cwd: str) -> PolicyContext:
        return replace(self._context, cwd=cwd, can_preview=not self.root and self.views.why_unavailable() is None)

    def is_folder(self, path: str) -> bool:
        return self._context.is_folder(path) if self.root else os.path.isdir(path)

    @contextmanager
    def _root_files(self) -> Iterator[Files]:
        """For the facts that a verdict needs of a private root. No layer is switched meanwhile."""
        with self.lock.read(Cancel()), self.lease(Lane.READ, user="0") as lease:
            yield Files(lease)
        for note in lease.notes:
            self.add_note(note)

    def host_folder(self, path: str) -> HostFolder:
        """The folder that a path leads to from the top of the workspace. It need not exist."""
        return HostFolder(HostFolder(self.path).resolve(path))

    def guarded_paths(self) -> GuardedPaths:
        """What is hidden and protected now, for a tool that runs with no mounts before it."""
        return _NOTHING_GUARDED if self.root else self.mounts.guarded_paths()

    def explain(
        self, verdict: Verdict, command: str, cwd: str, output: str, environ: Mapping[str, str], prelude: str
    ) -> tuple[Note, ...]:
        """How the sandbox may have shaped what a command that has just run printed."""
        if self._root_mounts:
            return self._root_mounts.explain(verdict, command, output, self.lanes.one_id)
        return self.mounts.explain(verdict, command, cwd, output, environ, prelude)

    def external_access(self, call: ExternalCall, arguments: Mapping[str, Any], cwd: str) -> ExternalAccess:
        """What an agent's own tool would touch on the host. Writing a secret's mask into a file is an obstacle too."""
        if self.root:
            raise ToolError("An agent's own tools run on the host, and cannot work on a private root.")
        context, hidden_under, excerpt = self.policy_context(cwd), self.mounts.hidden_under, self.secrets.excerpt
        access = AccessResolver(call, arguments, self.policy, context, self.tmp_sync, hidden_under, excerpt).access()
        if access.edits:
            try:
                self.secrets.refuse_masks(arguments)
            except ToolError as error:
                return replace(access, obstacle=str(error))
        return access

    def add_note(self, note: Note) -> None:
        """Keep something that happened between calls, for the next result to tell."""
        with self._mutex:
            self._notes += (note,)

    def take_notes(self) -> tuple[Note, ...]:
        if not self._notes:
            return ()
        with self._mutex:
            notes, self._notes = self._notes, ()
        return notes

    # Running and writing

    @property
    def mounts(self) -> MountSupervisor:
        """Decides what each lane sees. It is made, and the scratch folder with it, when first needed."""
        if self._mounts is None:
            with self._mutex:
                if self._mounts is None:
                    if self._closed:
                        raise SandboxError(CLOSED)
                    self._mounts = MountSupervisor(
                        self.repository,
                        self.policy,
                        self._scratch.path,
                        Tmp.create(self._scratch.path, self.lanes.jobs.any_running),
                        self.write_views.any_job_has_the_workspace,
                        self.lanes.tell_writers,
                        self.write_views.note_changed,
                        self.lanes.default_image,
                    )
        return self._mounts

    @property
    def tmp(self) -> Tmp:
        return self.mounts.tmp

    @property
    def store(self) -> ChangeStore:
        """The held changes and the copies for undo."""
        with self._mutex:
            if self._store is None:
                self._store = ChangeStore(self.repository, self.policy, self.secrets.excerpt)
                self._store.on_applied = self.write_views.note_changed
                self._store.on_late_changes = self._tell_of_late_changes
            return self._store

    def _tell_of_late_changes(self, call_id: str, changes: tuple[Change, ...]) -> None:
        self.secrets.refresh()
        self.on_late_changes(call_id, changes)

    def lease(self, lane: Lane, access: Access = NO_ACCESS, user: str = "") -> Lease:
        """One call's use of the read or the write lane, as a context manager."""
        return self.lanes.lease(lane, access, user)

    def start_read_lane(self) -> None:
        with self.lease(Lane.READ) as lease:
            _ = lease.lane
        for note in lease.notes:
            self.add_note(note)

    @contextmanager
    def writing(self, cancel: Cancel) -> Iterator[bytes]:
        """Be the only writer in any process, and the only call in this sandbox. Yields the last writer's token."""
        with self.lock.write(cancel), self._writers.hold(cancel) as token:
            self.store.take_abandoned_logs()
            try:
                yield token
            finally:
                self.lanes.note_changed(None)  # It may have written where nothing watches, as in a dependency.

    def refuse_overfilling(self, growth: int) -> None:
        """Raise `ToolError` if a file tool would take a private root past its limit."""
        limit = self.policy.limits.scratch
        if growth > 0 and self._scratch.quota.used(limit) + growth > limit:
            raise ToolError(
                f"Nothing was written: that would pass the sandbox's limit of {size(limit)} of scratch space. "
                "The user can raise limits.scratch in the policy."
            )

    def refuse_open_files(self, paths: Sequence[str]) -> None:
        """Raise `ToolError` if a program has one of these files open for writing, or locked."""
        if held := open_files.holders(self.path, paths):
            why = f"Nothing was written: {open_files.describe_holders(held)}. Have that program stopped."
            raise ToolError(f"{why} Or, to change the file in place,", remedy=Remedy.DIRECT)

    # Previews

    def preview(self, call_id: str, run: Callable[[Runner], T], cancel: Cancel) -> Preview[T]:
        """Run something on a view, and hold its changes for `apply` or `drop`. Raises `NoView` if nothing could run."""
        held = error = None
        with self.lock.read(cancel):  # It starts from what earlier calls wrote, and then holds up nobody.
            token = self._writers.token()
        with ExitStack() as scanning:
            with self.views.lease() as view:
                outcome = run(view)
                view.hold_tmp(call_id)
                scanning.enter_context(self.lock.read(Cancel()))
            try:
                held = self.store.hold(call_id, view, overtaken=self._writers.token() != token)
            except ChangeError as failure:
                error = failure
            if error or view.overflowed:
                self.tmp.drop(call_id)
            elif held is None:
                self.keep_tmp(call_id)
        if isinstance(error, ConflictError):
            with self._writers.hold(cancel) as latest:
                if latest != token:
                    error = OwnConflict(str(error), error.paths)
        return Preview(outcome, tuple(view.notes), held, error, token)

    def apply(self, held: HeldChanges, token: bytes, cancel: Cancel) -> tuple[Note, ...]:
        """Apply a preview's changes. After a `ChangeError` the workspace is as it was."""
        with self.writing(cancel) as latest:
            try:
                notes = held.apply()
            except ConflictError as error:
                if latest != token:
                    raise OwnConflict(str(error), error.paths) from None
                raise
            self.keep_tmp(held.id)
        return notes

    def drop(self, held: HeldChanges) -> tuple[Note, ...]:
        """Throw a preview's changes away, and with them what it wrote in /tmp."""
        held.drop()
        return (Note("What it wrote in /tmp was dropped too."),) if self.tmp.drop(held.id) else ()

    def keep_tmp(self, call_id: str) -> None:
        """Let what a preview wrote in /tmp and in caches stand."""
        self.views.keep(call_id)
