"""Holds, applies and takes back the changes of one workspace.

`hold` scans a view into a record, and `apply` runs a record's entries as a transaction. An undo or a rewind is held and
applied in the same way, with entries that `reversal` works out. A file tool writes for itself, and `remember` makes the
same kind of record for it beforehand. What commands and an agent's own tools write becomes one through `write_log`.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from sandbox.errors import ChangeError, ConflictError, SandboxError
from sandbox.fs import nofollow
from sandbox.fs.diffs import Excerpt
from sandbox.fs.files import FileLock, is_held, locked
from sandbox.fs.nofollow import NoFollowDir
from sandbox.fs.paths import parents, within
from sandbox.model import Change, ChangeKind, Note, Remedy
from sandbox.policy import Policy
from sandbox.workspace import git
from sandbox.workspace.changes import content, write_log
from sandbox.workspace.changes.describe import describe_changes, is_protected
from sandbox.workspace.changes.entries import (
    ANY_MODE,
    ChangeRules,
    Node,
    NodeType,
    PathChange,
    Retime,
    is_file,
    is_folder,
    named,
    node_at,
)
from sandbox.workspace.changes.history import (
    AFTER,
    APPLIED,
    BEFORE,
    DIRECT,
    INCIDENTAL,
    INDEXES,
    RECORD,
    REWIND,
    RUN_START,
    UNDO,
    UNDONE,
    ChangeHistory,
    ChangeRecord,
    Checkpoint,
    PastCall,
    ProjectIdentity,
    journal_path,
    still_standing,
)
from sandbox.workspace.changes.index_refresh import refresh_applied_indexes, with_refreshed_indexes
from sandbox.workspace.changes.reversal import Reversal, describe_lasting, is_secret, with_remark
from sandbox.workspace.changes.scan import OverlayScan
from sandbox.workspace.changes.source_times import with_renewed_sources
from sandbox.workspace.changes.transaction import ConflictChecker, Transaction
from sandbox.workspace.changes.versions import Versions
from sandbox.workspace.changes.workspace_tree import WorkspaceTree
from sandbox.workspace.changes.write_log import Touch, WriteRecorder
from sandbox.workspace.changes.write_scan import SyncState, WriteScan
from sandbox.workspace.repository import MAX_COMPARED, Repository
from sandbox.workspace.view import ViewLease

IRREVERSIBLE = "cannot be undone"
"""Stands in the `detail` of a change whose old content does not fit into `undo.size`."""

_Scan = TypeVar("_Scan", bound=OverlayScan)

_PRUNE_EVERY = 60.0
_ON_A_VIEW = ".view"
_OTHER_PROJECT = "Nothing was changed: call {} was made in another project, which was at this path before."


@dataclass(frozen=True, slots=True)
class Undone:
    """The outcome of an undo or a rewind. `id` is the call that was taken back, or the checkpoint."""

    id: str
    changes: tuple[Change, ...]
    """What the undo itself changed."""
    notes: tuple[Note, ...] = ()


@dataclass(frozen=True, slots=True)
class Written:
    """What a call wrote straight into the workspace."""

    changes: tuple[Change, ...] = ()
    unsaved: tuple[str, ...] = ()
    """The paths of which no copy could be kept. A strict call was refused them."""
    notes: tuple[Note, ...] = ()
    dropped: bool = False
    """Whether it ran on a view whose changes could not be applied."""


@dataclass(frozen=True, slots=True)
class HeldChanges:
    """Changes that wait for an answer. They are a copy that no lane can reach, and they outlive the process."""

    id: str
    record: ChangeRecord = field(repr=False)
    store: ChangeStore = field(repr=False)

    @property
    def changes(self) -> tuple[Change, ...]:
        return self.record.changes

    @property
    def digest(self) -> str:
        """A hash of exactly what `apply` would do."""
        return self.record.digest

    def apply(self) -> tuple[Note, ...]:
        """Returns notes. After a `ChangeError` the workspace is as it was, and the changes are dropped."""
        return self.store.apply(self)

    def drop(self) -> None:
        self.store.drop(self.id)

    def only(self, entries: Sequence[PathChange], retimes: Sequence[Retime], changes: Sequence[Change]) -> HeldChanges:
        """Hold just this part from now on."""
        part = replace(self.record, entries=tuple(entries), retimes=tuple(retimes), changes=tuple(changes))
        return self.store.rewrite(self.id, part)


class ChangeStore:
    """Any number of threads and processes may share one workspace's changes. A lock on their folder orders them."""

    def __init__(self, repository: Repository, policy: Policy, excerpt: Excerpt) -> None:
        self._repository, self._workspace, self._excerpt = repository, repository.workspace, excerpt
        self._rules = ChangeRules(repository, policy)
        self.history = ChangeHistory(self._workspace)
        self._journal = journal_path(self._workspace)
        self.on_late_changes: Callable[[str, tuple[Change, ...]], object] = lambda call_id, changes: None
        """Told of what a call changed after its result: as a job, or before its process was killed."""
        self.on_applied: Callable[[Iterable[str]], object] = lambda paths: None
        """Told of the absolute paths that an apply has written. No watcher reports those in a dependency."""
        self._bytes_left = 0
        self._prune_at = 0.0

    @property
    def room(self) -> int:
        return self._rules.policy.undo.size

    def use(self, policy: Policy) -> None:
        if policy is not self._rules.policy:
            self._rules, self._prune_at = ChangeRules(self._repository, policy), 0.0

    def hold(self, call_id: str, view: ViewLease, *, overtaken: bool = False) -> HeldChanges | None:
        """Take the changes out of a view whose command has ended, and release it. Notes go to `view.notes`.

        It was `overtaken` if another call has written to the workspace since it started.
        """
        try:
            return self._hold(call_id, view, OverlayScan, overtaken)[0]
        finally:
            view.release()

    def apply_writes(
        self, call_id: str, view: ViewLease, state: SyncState | None, strict: bool
    ) -> tuple[Written, WriteScan]:
        """Apply what was written in a view that stands in for the write lane. A job's has a `state`.

        If `strict`, nothing is applied unless all that it replaces can be saved.
        """
        held, scan = self._hold(call_id, view, partial(WriteScan, state=state))
        notes, view.notes = view.notes, ()
        if held and strict and (lost := _too_large(held.record.entries, self.room)):
            held.drop()
            why = f"Its changes were dropped, as no copy of {named(lost)} fits into `undo.size`."
            raise ChangeError(why, Remedy.DIRECT)
        return Written(held.changes, notes=notes + held.apply()) if held else Written(notes=notes), scan

    @contextmanager
    def marked_as_running(self, call_id: str) -> Iterator[None]:
        """While a job runs on a view, an undo that names no call passes it over, in any process."""
        with locked(mark := self.history.logs / f"{call_id}{_ON_A_VIEW}", create=True):
            try:
                yield
            finally:
                mark.unlink(missing_ok=True)

    def tell_of_job(self, call_id: str) -> None:
        """Report the net changes of a job that has ended on a view."""
        with suppress(SandboxError, OSError):
            with self._locked() as notes, self._reversal(self._since(0, {call_id}), notes) as reversal:
                changes = reversal.net_changes(self._excerpt)
            self._tell_late(call_id, changes)

    def is_hidden(self, path: str) -> bool:
        return self._rules.hidden(path)

    def _hold(
        self, call_id: str, view: ViewLease, scanner: Callable[..., _Scan], overtaken: bool = False
    ) -> tuple[HeldChanges | None, _Scan]:
        folder, rules = self.history.held(call_id), self._rules
        record = None
        try:
            if overtaken:
                self._refuse_overlap(view)
            with (
                WorkspaceTree(view.upper, lambda *_: None, view.git_layer) as upper,
                WorkspaceTree(self._workspace) as host,
            ):
                scan = scanner(view, upper, host, rules, str(folder / AFTER))
                record = None if view.overflowed else self._scan(scan, view, host, folder)
        except OSError as error:
            dropped = f"The changes cannot be held ({_cause(error)}), and were dropped."
            raise ChangeError(dropped, Remedy.DIRECT) from error
        except ConflictError:
            raise
        except ChangeError as error:
            raise ChangeError(f"{error} All its changes were dropped.", error.remedy) from None
        finally:
            if record is None:
                nofollow.remove(folder)
        return HeldChanges(call_id, record, self) if record else None, scan

    def held(self, call_id: str) -> HeldChanges | None:
        """The changes that a call left waiting, or None once they are applied, dropped or expired."""
        self._prune()
        record = ChangeRecord.load(self.history.held(call_id))
        return HeldChanges(call_id, record, self) if record else None

    def drop(self, call_id: str) -> None:
        with self._locked():
            nofollow.remove(self.history.held(call_id))

    def rewrite(self, call_id: str, record: ChangeRecord) -> HeldChanges:
        with self._locked():
            return HeldChanges(call_id, record.save(self._still_held(call_id)), self)

    def apply(self, held: HeldChanges) -> tuple[Note, ...]:
        record = held.record
        too_large = _too_large(record.entries, self._rules.policy.undo.size)
        # An undo removes a hidden file that its call made, and a write view may replace one that it was granted.
        replaced = (path for path, old, _ in record.entries if is_file(old))
        unsaved = too_large | {path for path in replaced if is_secret(self._rules, path)}
        used = record.size + sum(_room_for(old) for path, old, _ in record.entries if path not in unsaved)
        with self._locked() as notes:
            folder, undo = self._still_held(held.id), record.state != APPLIED
            past = PastCall(time.time_ns(), used, record.state, held.id, record.target if record.state == UNDO else "")
            if not (undo or record.changes):  # Only caches or times.
                past = past._replace(state=INCIDENTAL, changed=False)
            try:
                if not self.history.is_of_this_project(record, record.started):
                    raise ChangeError(_OTHER_PROJECT.format(held.id))
                with self._transaction(folder, past, notes) as transaction:
                    _keep_indexes(folder, record.entries)
                    conflicts = ConflictChecker(transaction.tree, self._rules, record.started, undo=undo)
                    entries = with_refreshed_indexes(record.entries, transaction.tree, str(folder / AFTER))
                    entries = with_renewed_sources(
                        entries, record.changes, transaction.tree, str(folder / AFTER), None if undo else record.started
                    )
                    if entries != record.entries:
                        replace(record, entries=entries).save(folder)
                    transaction.run(entries, record.retimes, conflicts, unsaved)
            except ChangeError:
                nofollow.remove(folder)
                raise
            if not undo:
                refresh_applied_indexes(entries, self._workspace)
        self.on_applied(self._rules.absolute(entry.path) for entry in entries)
        if too_large:
            notes.append(
                Note(f"The change to {named(too_large)} cannot be undone: it is over the policy's `undo.size`.")
            )
        self._count_bytes(past.size)
        return (*notes, *record.notes)

    def remember(self, call_id: str, file: str, before: bytes | None, after: bytes | None, change: Change) -> None:
        """Save what a file tool is about to replace at an absolute path. The copy is on disk when this returns."""
        if not file.startswith(self._workspace + "/"):
            return
        path, folder = file[len(self._workspace) + 1 :], self.history.held(call_id)
        try:
            self._rules.note_written(path, lambda: after)
            entries, now = self._entries_of_edit(path, before, after), time.time_ns()
            used = ChangeRecord(entries, (), (change,), now, ProjectIdentity.at(self._workspace)).save(folder).size
            copies = []
            if before is not None and len(before) <= self._rules.policy.undo.size:
                (folder / BEFORE).mkdir()
                copies = [content.saved(BEFORE, path), BEFORE]
                used += (folder / copies[0]).write_bytes(before)
            folder = folder.rename(self.history.folder(PastCall(now, used, APPLIED, call_id)))
            if copies:
                content.flush([str(folder / name) for name in (*copies, RECORD, ".", "..")])
        except OSError as error:
            nofollow.remove(folder)
            raise ChangeError(f"Nothing was written, as no copy for undo can be saved ({_cause(error)}).") from error
        self._count_bytes(used)

    def forget(self, call_id: str) -> None:
        """Drop what `remember` saved, since the write did not happen."""
        for past in self.history.done():
            if past.id == call_id:
                nofollow.remove(self.history.folder(past))

    def remember_direct(self, call_id: str, changed: bool = True) -> None:
        """Note a call that ran with no copies kept. `changed` is false only if it is known to have changed nothing."""
        with suppress(OSError):
            self.history.add_direct(call_id, changed)

    def begin_log(self, lane: Path, call_id: str, strict: bool) -> FileLock:
        """Have a lane save what its next command replaces. Keep the lock until `end_log` has returned."""
        checkout, roots = self._rules.checkout, [self._workspace]
        if checkout and not within(checkout.common_dir, self._workspace):
            roots.append(checkout.common_dir)
        return write_log.begin(self.history, lane, call_id, roots, self.room, strict)

    def end_log(self, call_id: str, *, as_job: bool = False) -> Written:
        """Put on record what a command wrote, once its last process has ended."""
        with self._locked() as notes:
            moment = time.time_ns() + write_log.MARGIN
            recorder = self._record_writes(lambda recorder: recorder.take_log(call_id, moment, goes_on=False), notes)
            changes = self._net_changes_of(call_id, recorder, notes)
        if as_job:
            self._tell_late(call_id, changes)
        self._count_bytes(0)
        return Written(changes, tuple(recorder.unsaved))

    def before_own_tool(self, call_id: str, files: Iterable[str]) -> dict[str, Touch]:
        """Save the files, by their absolute paths, that an agent's own tool is about to write. `drop` frees them."""
        paths = [file[len(self._workspace) + 1 :] for file in files if file.startswith(self._workspace + "/")]
        if not paths:
            return {}
        self.take_abandoned_logs()
        (folder := self.history.held(call_id)).mkdir(mode=0o700, exist_ok=True)
        with WorkspaceTree(self._workspace) as host:
            recorder = WriteRecorder(self.history, host, {}, self._rules, self._excerpt)
            return {path: recorder.touch(path, str(folder)) for path in write_log.with_missing_folders(host, paths)}

    def after_own_tool(self, call_id: str, touches: Mapping[str, Touch]) -> tuple[Change, ...]:
        with self._locked() as notes:
            at, project = time.time_ns(), ProjectIdentity.at(self._workspace)
            recorder = self._record_writes(lambda recorder: recorder.save(call_id, touches, at, project), notes)
            changes = self._net_changes_of(call_id, recorder, notes)
        self._count_bytes(0)
        return changes

    def take_abandoned_logs(self) -> None:
        """Call it before writing. What a killed process's command left can be told only until something changes it."""
        if not all(write_log.logged_calls(self.history).values()):
            self._prune()

    def take_logs(self) -> None:
        """Put on record what running jobs have written so far."""
        with self._locked() as notes:
            self._take_logs(notes)
        self._count_bytes(0)

    def checkpoint(self, name: str | None, run: str, own_id: str = "") -> Checkpoint:
        """Mark this moment. That copies only what a job has open, since all else is saved when it is changed."""
        with self._locked() as notes:
            checkpoint = Checkpoint(own_id or os.urandom(6).hex(), name, self._take_logs(notes) / 1e9, run)
            self.history.add_checkpoint(checkpoint)
        self._count_bytes(0)
        return checkpoint

    def start_run(self, run: str) -> None:
        """Mark the start of a run, unless another process has. Unless a command is writing, this waits for no lock."""
        own_id = content.digest_bytes(run.encode(errors="backslashreplace"))[:12] if run else os.urandom(6).hex()
        with suppress(OSError):  # A call that changes anything meets the same fault, and reports it.
            if self.history.has_checkpoint(own_id):
                return
            if write_log.logged_calls(self.history):
                self.checkpoint(RUN_START, run, own_id)
            else:
                self.history.add_checkpoint(Checkpoint(own_id, RUN_START, time.time(), run))

    def changes_since(self, point: str | None, calls: Container[str] | None = None) -> tuple[Change, ...]:
        """The net effect of all calls, or of `calls`, since a checkpoint or from a call on. None is the very start."""
        with self._locked() as notes:
            self._take_logs(notes)
            with self._reversal(self._since(self.history.moment(point)[1], calls), notes) as reversal:
                return reversal.net_changes(self._excerpt)

    def undo(self, call_id: str | None = None, own_id: str = "") -> Undone:
        """`own_id` names the record of the undo itself."""
        held = self.hold_undo(own_id or os.urandom(6).hex(), call_id)
        return Undone(held.record.target, held.changes, held.apply())

    def take_back(self, call_id: str) -> bool:
        """Undo what a call has written so far, and keep no record of either, since it is about to start again."""
        if any(past.id == call_id for past in self.history.done()):
            try:
                self.undo(call_id, own_id := os.urandom(6).hex())
            except ChangeError:
                return False
            self.forget(call_id)
            self.forget(own_id)
        return True

    def rewind(self, point: str, own_id: str = "") -> Undone:
        held = self.hold_rewind(own_id or os.urandom(6).hex(), point)
        return Undone(held.record.target, held.changes, held.apply())

    def hold_undo(self, own_id: str, call_id: str | None = None) -> HeldChanges:
        """Work out how to take a call back: by default, the latest that stands. It refuses to lose later work."""
        with self._locked() as notes:
            self._take_logs(notes)
            self._prune_locked()
            records = self._undoable(call_id)
            with self._reversal(records, notes) as reversal:
                reversal.plan(whole=True)
                return self._hold_reversal(own_id, reversal, UNDO, records[0].id)

    def hold_rewind(self, own_id: str, point: str | None, calls: Container[str] | None = None) -> HeldChanges:
        """Work out how to take back what `changes_since` shows. What others wrote stays."""
        with self._locked() as notes:
            self._take_logs(notes)
            self._prune_locked()
            target, moment = self.history.moment(point)
            with self._reversal(self._since(moment, calls), notes) as reversal:
                reversal.plan(whole=False)
                reversal.keep_both_versions(target, moment)
                if unseen := [past.id for past in self.history.ran_directly() if past.changed and past.time > moment]:
                    reversal.notes.append(Note(f"No copies were kept for call {named(unseen)}, whose changes stay."))
                return self._hold_reversal(own_id, reversal, REWIND, target)

    def recover(self) -> tuple[Note, ...]:
        """End what a dead process left half done, and return notes on it. With nothing to do, it costs one `stat`."""
        notes: list[Note] = []
        if os.access(self._journal, os.F_OK):
            with self._locked() as notes:
                pass
        self._count_bytes(0)
        return tuple(notes)

    def _refuse_overlap(self, view: ViewLease) -> None:
        """Two calls that add one to a counter write the same bytes, which the scan alone would take for no change."""
        with NoFollowDir(view.upper, lambda *_: None) as upper:
            both = (path for path in view.touched or () if (node := node_at(upper, path)) and not is_folder(node))
            lost = [path for path in both if not self._rules.is_cache(path, False) and not git.in_git_folder(path)]
            ConflictChecker(upper, self._rules, view.started).refuse(lost)

    def _scan(self, scan: OverlayScan, view: ViewLease, host: NoFollowDir, folder: Path) -> ChangeRecord | None:
        rules, copies = self._rules, str(folder / AFTER)
        scan.run()
        view.notes += scan.notes()
        if scan.is_empty:
            return None
        ConflictChecker(host, rules, view.started).check_run(scan.entries, view.touched)
        for entry in scan.entries:
            if is_file(entry.after):
                rules.note_written(entry.path, partial(_read_saved, copies, entry.path))
        if isinstance(scan, WriteScan):
            changes = describe_lasting(scan.entries, Versions.held(host, copies), rules, self._excerpt)
        else:
            protected = {entry.path for entry in scan.entries if is_protected(entry, rules)}
            changes = describe_changes(scan.entries, Versions.held(host, copies), rules, self._excerpt, protected)
        changes = _marked_irreversible(changes, _too_large(scan.entries, rules.policy.undo.size))
        project = ProjectIdentity.at(self._workspace)
        return ChangeRecord(tuple(scan.entries), tuple(scan.retimes), changes, view.started, project).save(folder)

    def _still_held(self, call_id: str) -> Path:
        if not (folder := self.history.held(call_id)).exists():
            raise ChangeError("These changes are no longer held: they were applied or dropped, or they expired.")
        return folder

    def _take_logs(self, notes: list[Note], *, of_the_living: bool = True) -> int:
        """Put on record what all calls have logged, in any process. Returns the moment up to which that is complete."""
        moment = time.time_ns()
        for call_id, alive in write_log.logged_calls(self.history).items():
            if of_the_living or not alive:
                take = partial(WriteRecorder.take_log, call_id=call_id, moment=moment, goes_on=alive, died=not alive)
                recorder = self._record_writes(take, notes)
                if not alive:
                    with suppress(ChangeError):  # It may have run in a project that has been replaced since.
                        self._tell_late(call_id, self._net_changes_of(call_id, recorder, notes))
        return moment

    def _record_writes(self, work: Callable[[WriteRecorder], None], notes: list[Note]) -> WriteRecorder:
        try:
            with WorkspaceTree(self._workspace) as host:
                work(recorder := WriteRecorder(self.history, host, {}, self._rules, self._excerpt))
        except PermissionError:  # Opening up folders takes a journal, and a running command would notice.
            with self._opened_up(notes) as opened:
                work(recorder := WriteRecorder(self.history, opened.tree, opened.unlocked, self._rules, self._excerpt))
        self._bytes_left -= sum(past.size for past, _ in recorder.saved)
        return recorder

    def _net_changes_of(self, call_id: str, recorder: WriteRecorder, notes: list[Note]) -> tuple[Change, ...]:
        if len(recorder.saved) < 2 and not recorder.in_parts:
            return tuple(change for _, record in recorder.saved for change in record.changes)
        with self._reversal([past for past in self.history.done() if past.id == call_id], notes) as reversal:
            return reversal.net_changes(self._excerpt)

    def _tell_late(self, call_id: str, changes: tuple[Change, ...]) -> None:
        if changes:
            with suppress(SandboxError):  # The call is over, so there is nothing left to refuse.
                self.on_late_changes(call_id, changes)

    def _opened_up(self, notes: list[Note]) -> AbstractContextManager[Transaction]:
        """A transaction that is never run. Its tree opens up the folders that shut us out, and its end shuts them."""
        name = os.urandom(6).hex()
        return self._transaction(self.history.held(name), PastCall(0, 0, UNDO, name), notes)

    def _since(self, moment: int, calls: Container[str] | None) -> list[PastCall]:
        later = (past for past in self.history.done() if past.time > moment and past.state != UNDONE)
        return [past for past in later if calls is None or past.id in calls]

    @contextmanager
    def _reversal(self, records: Sequence[PastCall], notes: list[Note]) -> Iterator[Reversal]:
        history = self.history
        loaded = [(past, history.record(past)) for past in records]
        if loaded and not history.is_of_this_project(loaded[0][1], loaded[0][0].time):
            raise ChangeError(_OTHER_PROJECT.format(records[0].id))
        with self._opened_up(notes) as transaction:
            reversal = Reversal(transaction.tree, transaction.unlocked, self._rules)
            for past, record in loaded:
                reversal.add(record, history.folder(past), past.time)
            yield reversal

    def _hold_reversal(self, own_id: str, reversal: Reversal, state: str, target: str) -> HeldChanges:
        folder, entries = self.history.held(own_id), tuple(reversal.entries)
        try:
            changes = reversal.stage(folder / AFTER, self._excerpt)
            changes = _marked_irreversible(changes, _too_large(entries, self._rules.policy.undo.size))
            record = ChangeRecord(
                entries, reversal.retimes, changes, time.time_ns(), ProjectIdentity.at(self._workspace)
            )
            record = replace(record, state=state, target=target, notes=tuple(reversal.notes))
            return HeldChanges(own_id, record.save(folder), self)
        except BaseException:
            nofollow.remove(folder)
            raise

    def _entries_of_edit(self, path: str, old: bytes | None, new: bytes | None) -> tuple[PathChange, ...]:
        with NoFollowDir(self._workspace) as host:
            found = node_at(host, path)
            missing = [folder for folder in parents(path) if not found and not host.stat(folder)]
        known = found if found and found.kind is NodeType.FILE else Node(NodeType.FILE, ANY_MODE)
        before, after = (
            None if data is None else known._replace(size=len(data), content=content.digest_bytes(data))
            for data in (old, new)
        )
        folders = (PathChange(folder, None, Node(NodeType.FOLDER, ANY_MODE)) for folder in reversed(missing))
        return (*folders, PathChange(path, before, after))

    def _undoable(self, call_id: str | None) -> list[PastCall]:
        """The records of a call whose changes stand."""
        on_views = (mark.stem for mark in self.history.logs.glob(f"*{_ON_A_VIEW}") if is_held(mark))
        past = self.history.find(call_id, running={*write_log.logged_calls(self.history), *on_views})
        standing = still_standing(self.history.done())
        if past.state == DIRECT:
            earlier = [other.id for other in standing if other.state in (APPLIED, REWIND) and call_id is None]
            raise ChangeError(
                f"Call {past.id} ran with no copies kept, so it cannot be undone."
                + (f" The latest call that can be undone is {earlier[-1]}: give its id." if earlier else "")
            )
        if past not in standing:
            raise ChangeError(f"Call {past.id} has been undone already.")
        return [part for part in standing if part.id == past.id]

    @contextmanager
    def _transaction(self, record: Path, outcome: PastCall, notes: list[Note]) -> Iterator[Transaction]:
        transaction = None
        try:
            committed = self.history.folder(outcome)
            transaction = Transaction.begin(self._workspace, self._journal, record, committed)
            yield transaction
        except OSError as error:
            raise ChangeError(f"Nothing was changed, as the changes cannot be written ({_cause(error)}).") from error
        finally:
            if transaction:
                notes += self._end(transaction)[1]

    @contextmanager
    def _locked(self) -> Iterator[list[Note]]:
        """Keep every other thread and process out, and first end any transaction that a dead one began.

        Yields a list of notes. After a `ChangeError` they are part of its message.
        """
        notes: list[Note] = []
        try:
            with locked(self.history.root):
                if transaction := Transaction.interrupted(self._workspace, self._journal):
                    committed, notes = self._end(transaction)
                    fate = "finished" if committed else "rolled back"
                    text = f"An earlier change to the workspace was interrupted, and has now been {fate}."
                    notes.insert(0, Note(text))
                yield notes
        except ChangeError as error:
            error.args = (" ".join([str(error), *(note.text for note in notes)]),)
            raise

    def _end(self, transaction: Transaction) -> tuple[bool, list[Note]]:
        try:
            return transaction.end()
        except OSError as error:
            raise SandboxError(
                f"A change to {self._workspace} is half made, and cannot be ended ({_cause(error)}). "
                "Mend that, and the next call will finish it or roll it back."
            ) from error

    def _count_bytes(self, used: int) -> None:
        """Prune the history once the new records have used up `undo.size`, and every so often in any case."""
        self._bytes_left -= used
        if self._bytes_left < 0 or time.monotonic() >= self._prune_at:
            self._prune()

    def _prune(self) -> None:
        with suppress(OSError), self._locked() as notes:
            self._take_logs(notes, of_the_living=False)
            write_log.remove_ended_lanes(self.history)
            self._prune_locked()

    def _prune_locked(self) -> None:
        policy = self._rules.policy
        waiting = policy.approvals.timeout + policy.approvals.expiry
        with suppress(OSError):  # It is tried again later, and must not fail the call that it follows.
            self._bytes_left = self.history.prune(policy.undo.size, policy.undo.age, waiting)
        self._prune_at = time.monotonic() + _PRUNE_EVERY


def _room_for(old: Node | None) -> int:
    return content.room_for(old.size, old.used) if old and is_file(old) else 0


def _too_large(entries: Iterable[PathChange], room: int) -> set[str]:
    """The paths whose old files do not fit into `room` bytes, when the smallest are saved first."""
    left_out = set()
    for needed, path in sorted((_room_for(old), path) for path, old, _ in entries if is_file(old)):
        room -= needed
        if room < 0:
            left_out.add(path)
    return left_out


def _marked_irreversible(changes: Sequence[Change], paths: set[str]) -> tuple[Change, ...]:
    """Some paths, such as git's objects, have no change of their own. Then every deletion and edit is marked."""
    unlisted = paths.difference(change.path for change in changes)
    return tuple(
        with_remark(change, IRREVERSIBLE) if change.path in paths or (unlisted and _replaces(change)) else change
        for change in changes
    )


def _replaces(change: Change) -> bool:
    return change.kind in (ChangeKind.DELETED, ChangeKind.MODIFIED)


def _keep_indexes(record: Path, entries: Iterable[PathChange]) -> None:
    """Keep git's index as the call leaves it, to tell later whether others staged anything or only refreshed it."""
    for path, _, new in entries:
        if is_file(new) and git.is_index(path):
            (record / INDEXES).mkdir(exist_ok=True)
            nofollow.remove(kept := content.saved(str(record / INDEXES), path))
            content.copy(content.open_saved(content.saved(str(record / AFTER), path)), kept)


def _cause(error: OSError) -> str:
    name = os.path.basename(error.filename) if isinstance(error.filename, str) else ""
    plain = name and not name.startswith(".sandbox-") and not name.isdigit()
    return f"{error.strerror}: {named([name])}" if plain else str(error.strerror or error)


def _read_saved(copies: str, path: str) -> bytes | None:
    return content.read_up_to(content.open_saved(content.saved(copies, path)), MAX_COMPARED)
