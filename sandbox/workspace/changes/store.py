"""Holds, applies and takes back the changes of one workspace. Any number of threads and processes may share it."""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from sandbox.errors import ChangeError, ConflictError, SandboxError
from sandbox.fs import nofollow
from sandbox.fs.nofollow import NoFollowDir
from sandbox.fs.paths import parents
from sandbox.model import Change, ChangeKind
from sandbox.text import size
from sandbox.workspace.changes import content, location
from sandbox.workspace.changes.conflicts import Conflicts
from sandbox.workspace.changes.entries import ANY_MODE, Node, NodeType, PathChange, is_file, look
from sandbox.workspace.changes.records import (
    AFTER,
    APPLIED,
    BEFORE,
    DIRECT,
    RECORD,
    UNDONE,
    History,
    Past,
    Project,
    Record,
)
from sandbox.workspace.changes.report import is_protected, report
from sandbox.workspace.changes.rules import Rules, named
from sandbox.workspace.changes.scan import USE_DIRECT, Scan
from sandbox.workspace.changes.transaction import Transaction
from sandbox.workspace.changes.undo import Reversal, older_than_builds
from sandbox.workspace.repository import MAX_COMPARED

if TYPE_CHECKING:
    from sandbox.policy import Policy
    from sandbox.tools.base import Draft
    from sandbox.workspace.view import ViewLease

_PRUNE_EVERY = 60.0
_BLOCK = 4096
_OTHER_PROJECT = "Nothing was changed: call {} was made in another project, which was at this path before."


@dataclass(frozen=True, slots=True)
class Undone:
    id: str
    changes: tuple[Change, ...]
    """What the undo itself changed."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Held:
    """Changes that wait for an answer. They are a copy that no lane can reach, and they outlive the process."""

    id: str
    record: Record = field(repr=False)
    store: Store = field(repr=False)

    @property
    def changes(self) -> tuple[Change, ...]:
        return self.record.changes

    @property
    def digest(self) -> str:
        """Of exactly what `apply` would do."""
        return self.record.digest

    def apply(self) -> tuple[str, ...]:
        """Returns notes. After a `ChangeError` the workspace is as it was, and the changes are dropped."""
        return self.store.apply(self)

    def drop(self) -> None:
        self.store.drop(self.id)


class Store:
    def __init__(self, workspace: str, policy: Policy) -> None:
        self._workspace = workspace
        self._rules = Rules(workspace, policy)
        self._history = History(workspace)
        self._journal = location.journal(workspace)
        self._room = 0
        self._prune_at = 0.0

    def use(self, policy: Policy) -> None:
        if policy is not self._rules.policy:
            self._rules, self._prune_at = Rules(self._workspace, policy), 0.0

    def hold(self, call_id: str, visit: ViewLease) -> Held | None:
        """Take the changes out of a finished visit, and free its view. What is left out is added to `visit.notes`."""
        folder = self._history.held(call_id)
        record = None
        try:
            record = None if visit.overflowed else self._scan(visit, folder)
        except OSError as error:
            raise ChangeError(
                f"The changes cannot be held ({_cause(error)}), and were dropped. {USE_DIRECT}"
            ) from error
        except ConflictError:
            raise
        except ChangeError as error:
            raise ChangeError(f"{error} All its changes were dropped.") from None
        finally:
            visit.release()
            if record is None:
                nofollow.remove(folder)
        return Held(call_id, record, self) if record else None

    def held(self, call_id: str) -> Held | None:
        """None once they are applied, dropped or expired."""
        self._prune()
        record = Record.load(self._history.held(call_id))
        return Held(call_id, record, self) if record else None

    def drop(self, call_id: str) -> None:
        with self._locked():
            nofollow.remove(self._history.held(call_id))

    def apply(self, held: Held) -> tuple[str, ...]:
        folder, record = self._history.held(held.id), held.record
        old = _replaced_bytes(record.entries)
        keep = old <= self._rules.policy.undo.size
        with self._locked() as notes:
            if not folder.exists():
                raise ChangeError("These changes are no longer held: they were applied or dropped, or they expired.")
            past = Past(time.time_ns(), record.size + old * keep, APPLIED, held.id)
            try:
                if not self._history.is_of_this_project(record, record.started):
                    raise ChangeError(_OTHER_PROJECT.format(held.id))
                with self._transaction(folder, past, keep, notes) as transaction:
                    conflicts = Conflicts(transaction.tree, self._rules, record.started)
                    transaction.run(record.entries, record.retimes, AFTER, conflicts)
            except ChangeError:
                nofollow.remove(folder)
                raise
        if not keep:
            notes.append(f"This cannot be undone: it replaced {size(old)}, more than the policy's `undo.size`.")
        self._spend(past.size)
        return tuple(notes)

    def remember(self, call_id: str, draft: Draft) -> None:
        """Save what a file tool is about to replace. The copy is on disk when this returns."""
        if not draft.path.startswith(self._workspace + "/"):
            return
        path, folder = draft.path[len(self._workspace) + 1 :], self._history.held(call_id)
        try:
            self._rules.note_written(path, lambda: draft.after)
            entries, now = self._drafted(path, draft), time.time_ns()
            used = Record.save(folder, entries, (), (draft.change,), now, Project.at(self._workspace)).size
            copies = []
            if draft.before is not None and len(draft.before) <= self._rules.policy.undo.size:
                (folder / BEFORE).mkdir()
                copies = [content.saved(BEFORE, path), BEFORE]
                used += (folder / copies[0]).write_bytes(draft.before)
            folder = folder.rename(self._history.folder(Past(now, used, APPLIED, call_id)))
            if copies:
                content.flush([str(folder / name) for name in (*copies, RECORD, ".", "..")])
        except OSError as error:
            nofollow.remove(folder)
            raise ChangeError(f"Nothing was written, as no copy for undo can be saved ({_cause(error)}).") from error
        self._spend(used)

    def forget(self, call_id: str) -> None:
        """The write that was remembered did not happen."""
        for past in self._history.done():
            if past.id == call_id:
                nofollow.remove(self._history.folder(past))

    def remember_direct(self, call_id: str, changed: bool = True) -> None:
        """Note a call in the write lane. `changed` is false only if it is known to have changed nothing."""
        with suppress(OSError):
            self._history.add_direct(call_id, changed)

    def undo(self, call_id: str | None = None) -> Undone:
        """Take a call back: by default, the latest whose changes stand."""
        rules = self._rules
        with self._locked() as notes:
            self._prune_locked()
            past = self._undoable(call_id)
            record, folder = self._history.record(past), self._history.folder(past)
            if not self._history.is_of_this_project(record, past.time):
                raise ChangeError(_OTHER_PROJECT.format(past.id))
            copies = folder / BEFORE
            with self._transaction(folder, past._replace(state=UNDONE, size=record.size), False, notes) as transaction:
                reversal = Reversal(transaction.tree, transaction.unlocked, str(copies), rules)
                reversal.plan(record.entries)
                conflicts = Conflicts(transaction.tree, rules, past.time, undo=True)
                conflicts.refuse(reversal.later_work)
                protected = {change.path for change in record.changes if change.protected}
                changes = report(reversal.entries, transaction.tree, str(copies), rules, {}, protected)
                retimes = [retime._replace(before=retime.after, after=retime.before) for retime in record.retimes]
                transaction.run(reversal.entries, retimes, BEFORE, conflicts)
        if reversal.objects and not changes:
            notes.append("The git objects that it wrote stay, since a commit may need them.")
        if reversal.special:
            notes.append(f"Sockets, FIFOs and devices cannot be brought back: {named(reversal.special)}.")
        if stale := older_than_builds(self._workspace, reversal.entries):
            notes.append(
                f"The old times are back too, so a build may take {named(stale)} for unchanged. "
                "If you have built since that call, touch what was restored, with direct=true."
            )
        return Undone(past.id, changes, tuple(notes))

    def recover(self) -> tuple[str, ...]:
        """End what a dead process left half done, and return notes on it. With nothing to do, it costs one `stat`."""
        notes: list[str] = []
        if os.access(self._journal, os.F_OK):
            with self._locked() as notes:
                pass
        self._spend(0)
        return tuple(notes)

    def _scan(self, visit: ViewLease, folder: Path) -> Record | None:
        rules, copies = self._rules, str(folder / AFTER)
        with NoFollowDir(visit.upper, lambda *_: None) as upper, NoFollowDir(self._workspace) as host:
            scan = Scan(visit, upper, host, rules, copies)
            scan.run()
            visit.notes += scan.notes()
            if not scan.entries:
                return None
            Conflicts(host, rules, visit.started).check_run(scan.entries, visit.touched)
            for entry in scan.entries:
                if is_file(entry.after):
                    rules.note_written(entry.path, partial(_read_saved, copies, entry.path))
            protected = {entry.path for entry in scan.entries if is_protected(entry, rules)}
            changes = report(scan.entries, host, copies, rules, scan.details, protected)
        if _replaced_bytes(scan.entries) > rules.policy.undo.size:
            changes = tuple(map(_for_good, changes))
        project = Project.at(self._workspace)
        return Record.save(folder, tuple(scan.entries), tuple(scan.retimes), changes, visit.started, project)

    def _drafted(self, path: str, draft: Draft) -> tuple[PathChange, ...]:
        with NoFollowDir(self._workspace) as host:
            found = look(host, path)
            missing = [folder for folder in parents(path) if not found and not host.stat(folder)]
        known = found if found and found.kind is NodeType.FILE else Node(NodeType.FILE, ANY_MODE)
        before, after = (
            None if data is None else known._replace(size=len(data), content=content.digest_bytes(data))
            for data in (draft.before, draft.after)
        )
        folders = (PathChange(folder, None, Node(NodeType.FOLDER, ANY_MODE)) for folder in reversed(missing))
        return (*folders, PathChange(path, before, after))

    def _undoable(self, call_id: str | None) -> Past:
        past = self._history.find(call_id)
        if past.state == UNDONE:
            raise ChangeError(f"Call {past.id} has been undone already.")
        if past.state == DIRECT:
            earlier = [other.id for other in self._history.done() if other.state == APPLIED and call_id is None]
            raise ChangeError(
                f"Call {past.id} ran in the write lane, where no copies are kept, so it cannot be undone."
                + (f" The latest call that can be undone is {earlier[-1]}: give its id." if earlier else "")
            )
        return past

    @contextmanager
    def _transaction(self, record: Path, outcome: Past, keep: bool, notes: list[str]) -> Iterator[Transaction]:
        transaction = None
        try:
            committed = self._history.folder(outcome)
            transaction = Transaction.begin(self._workspace, self._journal, record, committed, keep=keep)
            yield transaction
        except OSError as error:
            raise ChangeError(f"Nothing was changed, as the changes cannot be written ({_cause(error)}).") from error
        finally:
            if transaction:
                notes += self._end(transaction)[1]

    @contextmanager
    def _locked(self) -> Iterator[list[str]]:
        """Keeps every other thread and process out, and first ends what a dead one began.

        Yields a list of notes. After a `ChangeError` they are part of its message.
        """
        fd = os.open(self._history.root, os.O_RDONLY)
        notes: list[str] = []
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            if transaction := Transaction.interrupted(self._workspace, self._journal):
                committed, notes = self._end(transaction)
                fate = "finished" if committed else "rolled back"
                notes.insert(0, f"An earlier change to the workspace was interrupted, and has now been {fate}.")
            yield notes
        except ChangeError as error:
            error.args = (" ".join([str(error), *notes]),)
            raise
        finally:
            os.close(fd)

    def _end(self, transaction: Transaction) -> tuple[bool, list[str]]:
        try:
            return transaction.end()
        except OSError as error:
            raise SandboxError(
                f"A change to {self._workspace} is half made, and cannot be ended ({_cause(error)}). "
                "Mend that, and the next call will finish it or roll it back."
            ) from error

    def _spend(self, used: int) -> None:
        self._room -= used
        if self._room < 0 or time.monotonic() >= self._prune_at:
            self._prune()

    def _prune(self) -> None:
        with suppress(OSError), self._locked():
            self._prune_locked()

    def _prune_locked(self) -> None:
        policy = self._rules.policy
        waiting = policy.approvals.timeout + policy.approvals.expiry
        with suppress(OSError):  # It is tried again later, and must not fail the call that it follows.
            self._room = self._history.prune(policy.undo.size, policy.undo.age, waiting)
        self._prune_at = time.monotonic() + _PRUNE_EVERY


def _replaced_bytes(entries: Iterable[PathChange]) -> int:
    return sum(max(min(old.size, old.used), _BLOCK) for _, old, _ in entries if old and is_file(old))


def _for_good(change: Change) -> Change:
    if change.kind not in (ChangeKind.DELETED, ChangeKind.MODIFIED):
        return change
    return replace(change, detail="; ".join(filter(None, (change.detail, "cannot be undone"))))


def _cause(error: OSError) -> str:
    name = os.path.basename(error.filename) if isinstance(error.filename, str) else ""
    plain = name and not name.startswith(".sandbox-") and not name.isdigit()
    return f"{error.strerror}: {named([name])}" if plain else str(error.strerror or error)


def _read_saved(copies: str, path: str) -> bytes | None:
    return content.read(content.open_saved(content.saved(copies, path)), MAX_COMPARED)
