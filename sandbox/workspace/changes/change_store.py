"""Holds, applies and takes back the changes of one workspace.

`hold` scans a view into a record, `apply` runs a record's entries as a transaction, and `undo` runs their reverse. A
file tool writes for itself, and `remember` makes the same kind of record for it beforehand.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from sandbox.errors import ChangeError, ConflictError, SandboxError
from sandbox.fs import nofollow
from sandbox.fs.diffs import Excerpt
from sandbox.fs.files import locked
from sandbox.fs.nofollow import NoFollowDir, join
from sandbox.fs.paths import parents
from sandbox.model import Change, ChangeKind, Note, Remedy
from sandbox.policy import Policy
from sandbox.text import size
from sandbox.workspace.changes import content
from sandbox.workspace.changes.describe import describe_entries, is_protected
from sandbox.workspace.changes.entries import (
    ANY_MODE,
    ChangeRules,
    Node,
    NodeType,
    PathChange,
    is_file,
    is_folder,
    named,
    node_at,
    same_content,
)
from sandbox.workspace.changes.history import (
    AFTER,
    APPLIED,
    BEFORE,
    DIRECT,
    RECORD,
    UNDONE,
    ChangeHistory,
    ChangeRecord,
    PastCall,
    ProjectIdentity,
    journal_path,
)
from sandbox.workspace.changes.scan import OverlayScan
from sandbox.workspace.changes.transaction import ConflictChecker, Transaction
from sandbox.workspace.repository import MAX_COMPARED, Repository
from sandbox.workspace.view import ViewLease

_PRUNE_EVERY = 60.0
_BLOCK = 4096
_OTHER_PROJECT = "Nothing was changed: call {} was made in another project, which was at this path before."
_BUILT_BY_TIME = ("Cargo.toml", "Makefile", "makefile", "GNUmakefile", "CMakeLists.txt", "meson.build", "build.ninja")
_GIT_OBJECTS = re.compile(
    r"(?:(.*?)/)??(?:objects/(?:[0-9a-f]{2}|pack)(?:/[^/]+)?|lfs(?:/objects(?:/.+)?)?)", re.DOTALL
)
"""Where git and git-lfs keep objects. The group is the git folder."""


@dataclass(frozen=True, slots=True)
class Undone:
    """The outcome of an undo. `id` is the call that was taken back."""

    id: str
    changes: tuple[Change, ...]
    """What the undo itself changed."""
    notes: tuple[Note, ...] = ()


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


class ChangeStore:
    """Any number of threads and processes may share one workspace's changes. A lock on their folder orders them."""

    def __init__(self, repository: Repository, policy: Policy, excerpt: Excerpt) -> None:
        self._repository, self._workspace, self._excerpt = repository, repository.workspace, excerpt
        self._rules = ChangeRules(repository, policy)
        self._history = ChangeHistory(self._workspace)
        self._journal = journal_path(self._workspace)
        self._bytes_left = 0
        self._prune_at = 0.0

    def use(self, policy: Policy) -> None:
        if policy is not self._rules.policy:
            self._rules, self._prune_at = ChangeRules(self._repository, policy), 0.0

    def hold(self, call_id: str, view: ViewLease) -> HeldChanges | None:
        """Take the changes out of a view whose command has ended, and release it. Notes go to `view.notes`."""
        folder = self._history.held(call_id)
        record = None
        try:
            record = None if view.overflowed else self._scan(view, folder)
        except OSError as error:
            dropped = f"The changes cannot be held ({_cause(error)}), and were dropped."
            raise ChangeError(dropped, Remedy.DIRECT) from error
        except ConflictError:
            raise
        except ChangeError as error:
            raise ChangeError(f"{error} All its changes were dropped.", error.remedy) from None
        finally:
            view.release()
            if record is None:
                nofollow.remove(folder)
        return HeldChanges(call_id, record, self) if record else None

    def held(self, call_id: str) -> HeldChanges | None:
        """The changes that a call left waiting, or None once they are applied, dropped or expired."""
        self._prune()
        record = ChangeRecord.load(self._history.held(call_id))
        return HeldChanges(call_id, record, self) if record else None

    def drop(self, call_id: str) -> None:
        with self._locked():
            nofollow.remove(self._history.held(call_id))

    def apply(self, held: HeldChanges) -> tuple[Note, ...]:
        folder, record = self._history.held(held.id), held.record
        old = _replaced_bytes(record.entries)
        keep = old <= self._rules.policy.undo.size
        with self._locked() as notes:
            if not folder.exists():
                raise ChangeError("These changes are no longer held: they were applied or dropped, or they expired.")
            past = PastCall(time.time_ns(), record.size + (old if keep else 0), APPLIED, held.id)
            try:
                if not self._history.is_of_this_project(record, record.started):
                    raise ChangeError(_OTHER_PROJECT.format(held.id))
                with self._transaction(folder, past, keep, notes) as transaction:
                    conflicts = ConflictChecker(transaction.tree, self._rules, record.started)
                    transaction.run(record.entries, record.retimes, AFTER, conflicts)
            except ChangeError:
                nofollow.remove(folder)
                raise
        if not keep:
            notes.append(Note(f"This cannot be undone: it replaced {size(old)}, more than the policy's `undo.size`."))
        self._count_bytes(past.size)
        return tuple(notes)

    def remember(self, call_id: str, file: str, before: bytes | None, after: bytes | None, change: Change) -> None:
        """Save what a file tool is about to replace at an absolute path. The copy is on disk when this returns."""
        if not file.startswith(self._workspace + "/"):
            return
        path, folder = file[len(self._workspace) + 1 :], self._history.held(call_id)
        try:
            self._rules.note_written(path, lambda: after)
            entries, now = self._entries_of_edit(path, before, after), time.time_ns()
            used = ChangeRecord.save(folder, entries, (), (change,), now, ProjectIdentity.at(self._workspace)).size
            copies = []
            if before is not None and len(before) <= self._rules.policy.undo.size:
                (folder / BEFORE).mkdir()
                copies = [content.saved(BEFORE, path), BEFORE]
                used += (folder / copies[0]).write_bytes(before)
            folder = folder.rename(self._history.folder(PastCall(now, used, APPLIED, call_id)))
            if copies:
                content.flush([str(folder / name) for name in (*copies, RECORD, ".", "..")])
        except OSError as error:
            nofollow.remove(folder)
            raise ChangeError(f"Nothing was written, as no copy for undo can be saved ({_cause(error)}).") from error
        self._count_bytes(used)

    def forget(self, call_id: str) -> None:
        """Drop what `remember` saved, since the write did not happen."""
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
                plan = _UndoPlan(transaction.tree, transaction.unlocked, str(copies), rules)
                plan.reverse(record.entries)
                conflicts = ConflictChecker(transaction.tree, rules, past.time, undo=True)
                conflicts.refuse(plan.later_work)
                protected = {change.path for change in record.changes if change.protected}
                changes = describe_entries(
                    plan.entries, transaction.tree, str(copies), rules, {}, protected, self._excerpt
                )
                retimes = [retime._replace(before=retime.after, after=retime.before) for retime in record.retimes]
                transaction.run(plan.entries, retimes, BEFORE, conflicts)
        if plan.objects and not changes:
            notes.append(Note("The git objects that it wrote stay, since a commit may need them."))
        if plan.special:
            notes.append(Note(f"Sockets, FIFOs and devices cannot be brought back: {named(plan.special)}."))
        if stale := _older_than_builds(self._workspace, plan.entries):
            risk = f"The old times are back too, so a build may take {named(stale)} for unchanged."
            notes.append(Note(f"{risk} If you have built since that call, touch them. To do so,", Remedy.DIRECT))
        return Undone(past.id, changes, tuple(notes))

    def recover(self) -> tuple[Note, ...]:
        """End what a dead process left half done, and return notes on it. With nothing to do, it costs one `stat`."""
        notes: list[Note] = []
        if os.access(self._journal, os.F_OK):
            with self._locked() as notes:
                pass
        self._count_bytes(0)
        return tuple(notes)

    def _scan(self, view: ViewLease, folder: Path) -> ChangeRecord | None:
        rules, copies = self._rules, str(folder / AFTER)
        with NoFollowDir(view.upper, lambda *_: None) as upper, NoFollowDir(self._workspace) as host:
            scan = OverlayScan(view, upper, host, rules, copies)
            scan.run()
            view.notes += scan.notes()
            if not scan.entries:
                return None
            ConflictChecker(host, rules, view.started).check_run(scan.entries, view.touched)
            for entry in scan.entries:
                if is_file(entry.after):
                    rules.note_written(entry.path, partial(_read_saved, copies, entry.path))
            protected = {entry.path for entry in scan.entries if is_protected(entry, rules)}
            changes = describe_entries(scan.entries, host, copies, rules, scan.details, protected, self._excerpt)
        if _replaced_bytes(scan.entries) > rules.policy.undo.size:
            changes = tuple(map(_marked_irreversible, changes))
        project = ProjectIdentity.at(self._workspace)
        return ChangeRecord.save(folder, tuple(scan.entries), tuple(scan.retimes), changes, view.started, project)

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

    def _undoable(self, call_id: str | None) -> PastCall:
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
    def _transaction(self, record: Path, outcome: PastCall, keep: bool, notes: list[Note]) -> Iterator[Transaction]:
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
    def _locked(self) -> Iterator[list[Note]]:
        """Keep every other thread and process out, and first end any transaction that a dead one began.

        Yields a list of notes. After a `ChangeError` they are part of its message.
        """
        notes: list[Note] = []
        try:
            with locked(self._history.root):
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
        with suppress(OSError), self._locked():
            self._prune_locked()

    def _prune_locked(self) -> None:
        policy = self._rules.policy
        waiting = policy.approvals.timeout + policy.approvals.expiry
        with suppress(OSError):  # It is tried again later, and must not fail the call that it follows.
            self._bytes_left = self._history.prune(policy.undo.size, policy.undo.age, waiting)
        self._prune_at = time.monotonic() + _PRUNE_EVERY


def _replaced_bytes(entries: Iterable[PathChange]) -> int:
    return sum(max(min(old.size, old.used), _BLOCK) for _, old, _ in entries if old and is_file(old))


def _marked_irreversible(change: Change) -> Change:
    if change.kind not in (ChangeKind.DELETED, ChangeKind.MODIFIED):
        return change
    return replace(change, detail="; ".join(filter(None, (change.detail, "cannot be undone"))))


def _cause(error: OSError) -> str:
    name = os.path.basename(error.filename) if isinstance(error.filename, str) else ""
    plain = name and not name.startswith(".sandbox-") and not name.isdigit()
    return f"{error.strerror}: {named([name])}" if plain else str(error.strerror or error)


def _read_saved(copies: str, path: str) -> bytes | None:
    return content.read_up_to(content.open_saved(content.saved(copies, path)), MAX_COMPARED)


def _older_than_builds(workspace: str, entries: Iterable[PathChange]) -> list[str]:
    """The files that an undo rewrites, in a project whose build rereads only what is newer than its output."""
    if not any(os.path.exists(f"{workspace}/{name}") for name in _BUILT_BY_TIME):
        return []
    return [path for path, found, old in entries if is_file(found) and is_file(old)]


class _UndoPlan:
    """Works out the entries that take a call back, from what is in the workspace now."""

    def __init__(self, host: NoFollowDir, unlocked: Mapping[str, int], copies: str, rules: ChangeRules) -> None:
        self.entries: list[PathChange] = []
        self.later_work: list[str] = []
        """Paths that were changed again after the call. They rule the undo out."""
        self.special: list[str] = []
        """Sockets, FIFOs and devices, which cannot be brought back."""
        self.objects = False
        """Whether git objects that the call wrote are left in place."""
        self._host, self._unlocked, self._copies, self._rules = host, unlocked, copies, rules

    def reverse(self, entries: Sequence[PathChange]) -> None:
        created = {entry.path for entry in entries if entry.before is None}
        for entry in entries:
            path, before, after = entry
            if before is None and self._is_git_object(path, created):
                self.objects = True
                continue
            found = node_at(self._host, path)
            if found and path in self._unlocked:
                found = found._replace(mode=self._unlocked[path])
            if before and before.kind is NodeType.SPECIAL:
                self.special.append(path)
                before = None
            if self._matches(entry, found, after):
                if before and before.kind is NodeType.FILE:
                    before = self._saved(path, before)
                    if found and found.kind is NodeType.FILE and after:
                        found = found._replace(content=after.content)
                if found or before:
                    self.entries.append(PathChange(path, found, before))
            elif not self._is_back(entry, found, before):
                self.later_work.append(path)

    def _is_git_object(self, path: str, created: set[str]) -> bool:
        """Git stores equal content once, so a later commit, stash or index may rely on an object that the call wrote.

        It therefore stays for `git gc` to judge, unless the call made the whole repository.
        """
        if not (match := _GIT_OBJECTS.fullmatch(path)):
            return False
        landmarks = [join(match[1] or "", name) for name in ("HEAD", "objects", "refs")]
        return all(landmark not in created and self._host.stat(landmark) for landmark in landmarks)

    def _matches(self, entry: PathChange, found: Node | None, wanted: Node | None) -> bool:
        if found and wanted and wanted.mode not in (found.mode, ANY_MODE) and (entry.in_place or not is_folder(found)):
            return False
        return same_content(self._host, entry.path, found, wanted)

    def _is_back(self, entry: PathChange, found: Node | None, before: Node | None) -> bool:
        """Whether someone has put the path back already, or a program has made its cache anew."""
        if found and before and not entry.after and self._rules.disposable(self._host, entry.path):
            return True
        if found and before and before.kind is NodeType.FILE:
            before = self._saved(entry.path, before)
        return self._matches(entry, found, before)

    def _saved(self, path: str, node: Node) -> Node:
        """The old file, with its digest."""
        copy = content.saved(self._copies, path)
        try:
            size = os.lstat(copy).st_size
        except FileNotFoundError:
            raise ChangeError(
                f"No copy of {named([path])} was kept, so the call cannot be undone. "
                "What it replaced was larger than the policy's `undo.size`, or the disk was full."
            ) from None
        if node.content and size == node.size:
            return node
        if size < node.size and not self._rules.is_cache(path, False):
            raise ChangeError(f"The saved copy of {named([path])} is damaged, so nothing was changed.")
        # A cache may have changed before it was set aside. Under release 0.2, so may a file that a program had open.
        return node._replace(size=size, content=content.digest(content.open_saved(copy)))
