"""Applies a list of entries to the workspace wholly or not at all, even if the process dies or the disk fills.

1. Everything new is linked or built beside its place, under a temporary name.
2. It is exchanged with what goes, which is thereby set aside. That is checked only now, when nobody can open it any
   more, so whatever the host wrote up to the exchange is a conflict, and is put back.
3. The files that were set aside are saved in the record, and flushed to disk.
4. The record's folder is renamed. That is the commit, and nothing after it needs room.
5. What was set aside is removed, and folders get their modes.

The journal, one JSON object a line, says what is about to happen. How far it got is read from the names that exist, so
ending a transaction is the same for the process that began it and for the next one, and may itself be interrupted.

`ConflictChecker` has the checks that keep a transaction from losing what someone else wrote, or is still writing.
"""

from __future__ import annotations

import json
import os
import stat
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

from sandbox.errors import ChangeError, ConflictError
from sandbox.fs import nofollow, open_files, system
from sandbox.fs.nofollow import ABSENT, NoFollowDir, join
from sandbox.fs.paths import parents
from sandbox.model import Note, Remedy
from sandbox.workspace.changes import content, sqlite
from sandbox.workspace.changes.entries import (
    ChangeRules,
    Node,
    NodeType,
    PathChange,
    Retime,
    is_file,
    is_folder,
    load_entries,
    named,
    node_at,
    relocated,
    replacements,
    same_content,
)
from sandbox.workspace.changes.history import AFTER, BEFORE, RECORD, VERSION, check_version
from sandbox.workspace.changes.workspace_tree import WorkspaceTree
from sandbox.workspace.mounts.quarantine import permit
from sandbox.workspace.watched_files import about_to_replace

_CLOCK_SLACK = 2_000_000_000
_NOT_APPLIED = "Nothing was applied: {} changed in the workspace after the command started. Run it again."
_NOT_UNDONE = "Nothing was undone: {} changed afterwards, and the later work would be lost."
_APPLY_IN_USE = (
    "Nothing was applied: {}, which would lose its later writes or its lock. "
    "Run the command again once that program has finished, or directly, which changes files in place."
)
_UNDO_IN_USE = "Nothing was undone: {}, which would lose its later writes or its lock. Stop it, and try again."


class Transaction:
    """One apply or undo. The caller holds the store's lock, and calls `end` whatever happens."""

    def __init__(self, workspace: str, journal: Path, state: dict[str, Any]) -> None:
        self._journal, self._token = journal, state["token"]
        self._record, self._committed = (journal.parent / state[name] for name in ("record", "committed"))
        self._keep: bool = state["keep"]
        """False only in a journal of release 0.3 or earlier, whose undo saved nothing."""
        self._entries = load_entries(state.get("entries", ()))
        self._retimes = [Retime(*row) for row in state.get("retimes", ())]
        self._staged: bool = state.get("staged", False)
        self._inodes: list[int | None] | None = state.get("inodes")
        """The inode of each group's new version, which tells it from the old. Release 0.2 wrote none."""
        self._workspace = workspace
        self._permit: ExitStack | None = None
        self._ending = False
        self._notes: list[Note] = []
        self.unlocked: dict[str, int] = state.get("unlocked", {})
        """The real modes of the folders that had to be opened up."""
        self.tree = WorkspaceTree(workspace, self._unlock)

    @classmethod
    def begin(cls, workspace: str, journal: Path, record: Path, committed: Path) -> Transaction:
        """Start the journal. The commit renames `record`, with the old files saved in it, to `committed`."""
        places = {"record": record, "committed": committed}
        state: dict[str, Any] = {name: str(place.relative_to(journal.parent)) for name, place in places.items()}
        state |= {"version": VERSION, "token": os.urandom(6).hex(), "keep": True}
        _append(journal, state)
        return cls(workspace, journal, state)

    @classmethod
    def interrupted(cls, workspace: str, journal: Path) -> Transaction | None:
        """The transaction that a dead process left in the journal, if any."""
        state: dict[str, Any] = {"unlocked": {}}
        with suppress(FileNotFoundError):
            for line in journal.read_bytes().split(b"\n"):
                with suppress(ValueError):  # A line that was cut short announced nothing that then happened.
                    step = json.loads(line)
                    state |= step | {"unlocked": step.get("unlocked", {}) | state["unlocked"]}
        if "version" not in state:
            journal.unlink(missing_ok=True)
            return None
        check_version(state, journal)
        return cls(workspace, journal, state)

    def run(
        self, entries: Sequence[PathChange], retimes: Sequence[Retime], conflicts: ConflictChecker, unsaved: Set[str]
    ) -> None:
        """Steps 1 to 4. No copy is kept of the old files at the paths in `unsaved`."""
        conflicts.check_all(entries, self.unlocked)
        _append(self._journal, {"entries": entries, "retimes": retimes}, durable=True)
        self._entries, self._retimes = tuple(entries), list(retimes)
        groups = replacements(entries)
        self._ensure_permit()
        about_to_replace(self._workspace, (entry.path for entry in entries if is_file(entry.before)))
        self._inodes = self._stage(groups, conflicts.undo)
        _append(self._journal, {"staged": True, "inodes": self._inodes}, durable=True)
        self._staged = True
        for index, group in enumerate(groups):
            self._put_in_place(index, group, conflicts)
        self._save_old_files(self._record, unsaved)
        removals = [(index, group) for index, group in enumerate(groups) if group[0].before]
        if removals or conflicts.undo:
            folders = {group[0].path.rpartition("/")[0] for group in groups}
            content.flush(folders, lambda folder: os.open(self.tree.inside(folder), os.O_RDONLY))
        for index, group in removals:  # Again, for a program that was in the midst of opening a file.
            conflicts.check_set_aside(group, self._temporary_names(index, group[0].path)[1])
        os.rename(self._record, self._committed)

    def end(self) -> tuple[bool, list[Note]]:
        """Finish, or roll back. Returns whether it was committed, and what the user should know."""
        self._ending = True
        committed = self._committed.exists()
        with suppress(OSError):  # A full disk must not keep the workspace half changed.
            self._ensure_permit()
        with self.tree, self._permit or ExitStack():
            if committed and any(entry.before for entry in self._entries):
                content.flush([str(self._committed.parent)])
            if committed and self._keep and self._inodes is None:  # Release 0.2 saved them after the commit.
                self._save_old_files(self._committed, frozenset())
            # Last first, so that a file which has just been found in conflict is back at once.
            for index, group in reversed(list(enumerate(replacements(self._entries)))):
                with suppress(*ABSENT):  # The folder above has been removed since.
                    (self._remove_old if committed else self._roll_back)(index, group)
            if committed:
                self._set_times()
                nofollow.remove(self._committed / AFTER)
                if not self._keep:
                    nofollow.remove(self._committed / BEFORE)
            elif self._keep:
                nofollow.remove(self._record / BEFORE)
            self._set_modes(self._entries if committed else ())
        self._journal.unlink()
        return committed, self._notes[::-1]

    def _ensure_permit(self) -> None:
        """Announce our paths. A protected one that appears while a job runs would otherwise be quarantined."""
        if self._permit is None:
            self._permit = ExitStack()
            leaders = enumerate(group[0].path for group in replacements(self._entries))
            if paths := [name for index, path in leaders for name in (path, *self._temporary_names(index, path))]:
                self._permit.enter_context(permit(self._workspace, paths))

    def _stage(self, groups: Sequence[Sequence[PathChange]], restoring: bool) -> list[int | None]:
        """Step 1. Returns the inode of what was built for each group."""
        firsts: dict[tuple[object, ...], str] = {}
        irreplaceable, inodes = [], []
        for index, group in enumerate(groups):
            new, _ = self._temporary_names(index, group[0].path)
            for path, before, after in group:
                staged = relocated(path, group, new)
                if after is None:
                    continue
                if after.links > 1 and firsts.setdefault((after.identity, after.content), staged) != staged:
                    self._link_to(firsts[after.identity, after.content], staged)
                    continue
                self._make(staged, after, path, replaces=is_file(before))
                if is_file(after) and (is_file(before) or restoring):
                    irreplaceable.append(staged)
            inodes.append(os.lstat(self.tree.at(new)).st_ino if group[0].after else None)
        # After a power cut, a file must hold its old content or its new, and so must one that has no copy left.
        content.flush(irreplaceable, self.tree.open)
        return inodes

    def _make(self, staged: str, node: Node, path: str, *, replaces: bool) -> None:
        copy = content.saved(str(self._record / AFTER), path)
        place = self.tree.at(staged)
        if node.kind is NodeType.FOLDER:
            os.mkdir(place, node.mode | 0o700)
        elif node.kind is NodeType.LINK:
            os.symlink(node.content, place)
        else:
            # A linked copy shares the file's mode, and must still be readable after a roll-back. An original that
            # was saved for undo has a second name in its own record, and so is never linked: a write would destroy it.
            linked = node.mode & stat.S_IRUSR and content.link_copy(copy, place, (node.uid, node.gid))
            fd = content.open_saved(copy)
            if (content.digest(fd) if linked else content.copy(fd, place)[1]) != node.content:
                raise ChangeError(f"The saved copy of {named([path])} is damaged, so nothing was changed.")
            system.copy_user_attributes(self.tree.at(path) if replaces else copy, place)
        made = os.lstat(place)
        if (made.st_uid, made.st_gid) != (node.uid, node.gid):
            with suppress(OSError):
                os.chown(place, node.uid, node.gid, follow_symlinks=False)
        if node.kind is not NodeType.FOLDER:
            os.utime(place, ns=(made.st_atime_ns, node.mtime), follow_symlinks=False)
        if node.kind is NodeType.FILE:
            self.tree.chmod(staged, node.mode)

    def _put_in_place(self, index: int, group: Sequence[PathChange], conflicts: ConflictChecker) -> None:
        path, before, after = group[0]
        new, old = self._temporary_names(index, path)
        conflicts.check_group(group)
        try:
            self._replace(path, new if after else None, old if before else None)
        except (FileExistsError, *ABSENT):
            conflicts.refuse([path])
        if before:
            conflicts.check_set_aside(group, old)

    def _roll_back(self, index: int, group: Sequence[PathChange]) -> None:
        path, before, after = group[0]
        new, old = self._temporary_names(index, path)
        if self._inodes and before and after:
            # Between an exchange and the rename that follows it, the one temporary name is the wrong one.
            ours = self._inodes[index]
            at_new, at_old = self.tree.stat(new), self.tree.stat(old)
            if at_new and not at_old and at_new.st_ino != ours:
                self._rename(new, old)
            elif at_old and not at_new and at_old.st_ino == ours:
                self._rename(old, new)
        aside = self.tree.stat(old)
        if self._staged and after and not self.tree.stat(new) and (aside or not before) and self.tree.stat(path):
            if self._intact(group, path):
                with suppress(FileExistsError, FileNotFoundError):
                    self._replace(path, old if aside else None, new)
                if self.tree.stat(new) and not self._intact(group, new):
                    self._keep_in_workspace(new, f"{named([path])} was written to as it was put back. That version is")
            elif not before:
                self._notes.append(Note(f"{named([path])} was changed meanwhile and stays."))
        if aside := self.tree.stat(old):
            try:
                self._replace(path, old, None)
            except FileExistsError:
                if not ((present := self.tree.stat(path)) and os.path.samestat(aside, present)):
                    self._keep_in_workspace(
                        old, f"{named([path])} was changed meanwhile and stays. What it was before is"
                    )
        nofollow.remove(self.tree.at(old))
        nofollow.remove(self.tree.at(new))

    def _keep_in_workspace(self, temporary: str, why: str) -> None:
        """Leave a version in the workspace for good, and say where."""
        kept = temporary.removesuffix(".old") + ".kept"
        self._rename(temporary, kept)
        self._notes.append(Note(f"{why} {named([kept])}."))

    def _intact(self, group: Sequence[PathChange], top: str) -> bool:
        """Whether what was staged is at `top`, holds no later work, and is not about to."""
        wanted = {relocated(path, group, top): after for path, _, after in group}
        return not open_files.holders(self.tree, wanted, identify=False) and all(
            same_content(self.tree, path, node_at(self.tree, path), after)
            and (not is_folder(after) or all(join(path, name) in wanted for name in self.tree.names(path)))
            for path, after in wanted.items()
        )

    def _remove_old(self, index: int, group: Sequence[PathChange]) -> None:
        _, old = self._temporary_names(index, group[0].path)
        try:
            if group[0].before:
                nofollow.remove(self.tree.at(old))
        except PermissionError:
            self._notes.append(
                Note(f"What was {named([group[0].path])} could not be removed. It is now {named([old])}.")
            )

    def _save_old_files(self, record: Path, unsaved: Set[str]) -> None:
        folder, saved = record / BEFORE, []
        try:
            folder.mkdir(0o700, exist_ok=True)
            for index, group in enumerate(replacements(self._entries)):
                _, old = self._temporary_names(index, group[0].path)
                for path, before, _ in group:
                    source = relocated(path, group, old)
                    found = self.tree.stat(source) if is_file(before) and path not in unsaved else None
                    if found and stat.S_ISREG(found.st_mode):
                        saved.append(content.saved(str(folder), path))
                        self._save(source, found, saved[-1])
            if saved:
                content.flush([*saved, str(folder), str(record / RECORD), str(record)])
        except OSError as error:
            raise ChangeError(
                f"Nothing was changed, as no copy for undo can be saved ({error.strerror}). "
                f"Check the disk of {self._journal.parent}, or run the command directly, without undo.",
                Remedy.DIRECT,
            ) from error

    def _save(self, source: str, found: os.stat_result, target: str) -> None:
        """Save an old file. A hard link costs no room, and is safe if the file has no other name to be written by."""
        readable = os.access(self.tree.at(source), os.R_OK)
        if found.st_nlink == 1 and readable:
            with suppress(OSError):
                return os.link(self.tree.at(source), target, follow_symlinks=False)
        with ExitStack() as stack:
            if not readable:
                self.tree.chmod(source, 0o600)
                stack.callback(self.tree.chmod, source, stat.S_IMODE(found.st_mode))
            fd = self.tree.open(source)
        nofollow.remove(target)
        content.copy(fd, target)
        return system.copy_user_attributes(self.tree.at(source), target)

    def _set_times(self) -> None:
        for path, size, before, after in self._retimes:
            with suppress(OSError):
                status = os.lstat(self.tree.at(path))
                if stat.S_ISREG(status.st_mode) and (status.st_size, status.st_mtime_ns) == (size, before):
                    os.utime(self.tree.at(path), ns=(status.st_atime_ns, after), follow_symlinks=False)

    def _set_modes(self, entries: Iterable[PathChange]) -> None:
        folders = {entry.path: entry for entry in entries if is_folder(entry.after)}
        for path in folders:
            with suppress(OSError):
                self.tree.folder(path)  # Whatever must be opened up on the way is then known.
        for path in sorted(folders.keys() | self.unlocked.keys(), reverse=True):
            _, before, after = folders.get(path, (path, None, None))
            with suppress(OSError):
                place = self.tree.inside(path)
                if after and after.mtime and not is_folder(before):
                    os.utime(place, ns=(after.mtime, after.mtime))
                os.chmod(place, after.mode if after else self.unlocked[path])

    def _unlock(self, path: str, mode: int) -> None:
        if path not in self.unlocked:
            try:
                _append(self._journal, {"unlocked": {path: mode}})
            except OSError:
                if not self._ending:
                    raise
            self.unlocked[path] = mode

    def _temporary_names(self, index: int, path: str) -> tuple[str, str]:
        stem = join(path.rpartition("/")[0], f".sandbox-{self._token}-{index}")
        return stem + ".new", stem + ".old"

    def _rename(self, path: str, sibling: str) -> None:
        os.rename(self.tree.at(path), self.tree.at(sibling))

    def _replace(self, path: str, incoming: str | None, outgoing: str | None) -> None:
        """Move what is at `path` to `outgoing`, and `incoming` to `path`. Nothing is ever overwritten.

        On a file system that cannot exchange two names, `path` is missing for a moment.
        """
        if incoming and outgoing and system.exchange(self.tree.at(incoming), self.tree.at(path)):
            return self._rename(incoming, outgoing)
        if outgoing:
            self._rename(path, outgoing)
        return system.rename_to_free_name(self.tree.at(incoming), self.tree.at(path)) if incoming else None

    def _link_to(self, first: str, path: str) -> None:
        parent, _, name = first.rpartition("/")
        folder = os.dup(self.tree.folder(parent))
        try:
            os.link(name, self.tree.at(path), src_dir_fd=folder, follow_symlinks=False)
        finally:
            os.close(folder)


def _append(journal: Path, step: dict[str, Any], *, durable: bool = False) -> None:
    with journal.open("ab") as file:
        file.write(b"\n" + json.dumps(step).encode())
        if durable:
            file.flush()
            system.sync_data(file.fileno())


class ConflictChecker:
    """Checks that one apply or undo loses nothing that someone else wrote, or is still writing.

    Each check raises `ConflictError`, or `ChangeError` for a file that is in use.
    `since` is when the command started or, for an undo, when its changes were applied.
    """

    def __init__(self, host: NoFollowDir, rules: ChangeRules, since: int, *, undo: bool = False) -> None:
        self._host, self._rules, self._since, self.undo = host, rules, since, undo

    def refuse(self, paths: Iterable[str]) -> None:
        if found := set(paths):
            raise ConflictError((_NOT_UNDONE if self.undo else _NOT_APPLIED).format(named(found)), found)

    def check_run(self, entries: Sequence[PathChange], touched: Collection[str] | None) -> None:
        """Check for what the host changed between the command's start and the scan."""
        companions = self._check_holders(entries)
        self.refuse([*self._changed_during_run(entries, touched), *self._written_since(companions)])

    def check_all(self, entries: Sequence[PathChange], unlocked: Mapping[str, int]) -> None:
        """Check for what changed since the scan. `unlocked` has the real modes of folders that we made accessible."""
        companions = self._check_holders(entries)
        self.refuse([*self._changed(entries, by_ctime=True), *self._written_since(companions)])
        for entry in entries:
            found = node_at(self._host, entry.path) if entry.in_place else None
            if found and entry.before and unlocked.get(entry.path, found.mode) != entry.before.mode:
                self.refuse([entry.path])

    def check_group(self, group: Sequence[PathChange]) -> None:
        """Check one replacement just before it is made.

        The ctime is left out, since setting an earlier file aside has changed it for all of that file's hard links.
        """
        self.refuse(self._changed(group, by_ctime=False))

    def check_set_aside(self, group: Sequence[PathChange], aside: str) -> None:
        """Check what has just been renamed to `aside`, where no program will open it any more.

        Open files are checked first: a writer that has closed its file by then has changed its time, which the second
        check sees. The writers are not named, since that is slow.
        """
        files = {relocated(path, group, aside): path for path, before, _ in group if is_file(before)}
        held = open_files.holders(self._host, files, identify=False)
        self._refuse_held({files[place]: program for place, program in held.items()})
        self.refuse(self._changed(group, by_ctime=False, aside=aside))

    def _check_holders(self, entries: Sequence[PathChange]) -> set[str]:
        """Refuse files that are in use. Returns the other files of the SQLite databases among the entries."""
        files = [path for path, before, after in entries if is_file(before) or is_file(after)]
        companions = sqlite.companions(self._host, files)
        self._refuse_held(open_files.holders(self._host, [*files, *companions]))
        return companions

    def _refuse_held(self, held: Mapping[str, str]) -> None:
        if held and self.undo:
            raise ChangeError(_UNDO_IN_USE.format(open_files.describe_holders(held)))
        if held:
            raise ChangeError(_APPLY_IN_USE.format(open_files.describe_holders(held)), Remedy.DIRECT)

    def _written_since(self, companions: Iterable[str]) -> Iterator[str]:
        """Those files of a database that were written meanwhile. An empty log and the log's index hold no data.

        An undo goes by the mtime, because undoing later calls puts that back, but not the ctime.
        """
        for path in companions:
            node = None if path.endswith(sqlite.SHM) else node_at(self._host, path)
            if node and is_file(node) and node.size and self._is_recent(node.mtime if self.undo else node.ctime):
                yield path

    def _is_recent(self, moment: int) -> bool:
        return self._since < moment <= time.time_ns() + _CLOCK_SLACK

    def _changed_during_run(self, entries: Iterable[PathChange], touched: Collection[str] | None) -> Iterator[str]:
        """The paths of entries that the host also changed while the command ran.

        A written file shows that in its ctime. A deletion or a move shows only in the ctime of a folder above, which a
        change to a neighbour moves too. `touched`, from the watcher, tells the two apart. Without it, and inside a
        dependency, which is not watched, any recent ctime on such a folder is a conflict.
        """
        host, rules, seen = self._host, self._rules, frozenset(touched or ())

        @cache
        def has_trace(folder: str) -> bool:
            node = node_at(host, folder)
            return self._is_recent(node.ctime) if node else has_trace(folder.rpartition("/")[0])

        @cache
        def has_trace_in_dependency(folder: str) -> bool:
            if not rules.in_dependency(folder):
                return False
            node = node_at(host, folder)
            return bool(node and self._is_recent(node.ctime)) or has_trace_in_dependency(folder.rpartition("/")[0])

        for path, before, after in entries:
            parent = path.rpartition("/")[0]
            recent = before is not None and self._is_recent(before.ctime)
            if touched is None:
                moved = recent if before else has_trace(parent)
            elif path in seen or not seen.isdisjoint(parents(path)):
                moved = True
            else:
                moved = recent and rules.in_dependency(path) if before else has_trace_in_dependency(parent)
            if (moved or (recent and not is_folder(before))) and (after or not rules.disposable(host, path)):
                yield path

    def _changed(self, entries: Sequence[PathChange], *, by_ctime: bool, aside: str | None = None) -> Iterator[str]:
        """The paths that are no longer `before`, and those that are new in a folder that is to go."""
        host, rules, listed = self._host, self._rules, {entry.path for entry in entries}
        for path, before, after in entries:
            parent = path.rpartition("/")[0]
            place = relocated(path, entries, aside) if aside else path
            if after and parent not in listed and not _is_real_folder(host, parent):
                yield parent
            elif _comparable(node_at(host, place), by_ctime) != _comparable(before, by_ctime):
                if after or not rules.disposable(host, path, place):
                    yield path
            elif is_folder(before) and not is_folder(after):
                for name in host.names(place):
                    child = join(path, name)
                    if child not in listed and not rules.disposable(host, child, join(place, name)):
                        yield child


def _is_real_folder(host: NoFollowDir, path: str) -> bool:
    try:
        host.folder(path)
    except ABSENT:
        return False
    return True


def _comparable(node: Node | None, by_ctime: bool) -> tuple[object, ...] | None:
    if node is None:
        return None
    if node.kind is NodeType.FOLDER:
        return (node.kind,)
    return node.kind, node.mode, node.identity, node.ctime if by_ctime else 0
