"""Makes a list of entries true of the workspace, wholly or not at all, whenever the process or the disk gives out.

1. Everything new is linked or built beside its place, under a temporary name. Only this step needs room.
2. What goes is set aside under another temporary name, and what comes is renamed into place.
3. The record's folder is renamed. That is the commit.
4. What was set aside moves to the record or is removed, and folders get their modes.

The journal, one JSON object a line, says what is about to happen. How far it got is read from the names that exist, so
ending a transaction is the same for the process that began it and for the next one, and may itself be interrupted.
"""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from sandbox import trees
from sandbox.changes import content
from sandbox.changes.entries import (
    Entry,
    Kind,
    Node,
    Retime,
    is_file,
    is_folder,
    load_entries,
    look,
    replacements,
    same_content,
)
from sandbox.changes.records import AFTER, BEFORE, VERSION, check_version
from sandbox.changes.rules import named
from sandbox.errors import ChangeError
from sandbox.isolation.quarantine import permit
from sandbox.trees import Tree, join


class Transaction:
    """The caller holds the workspace's lock, and calls `end` whatever happens."""

    def __init__(self, workspace: str, journal: Path, facts: dict[str, Any]) -> None:
        self._journal, self._token = journal, facts["token"]
        self._record, self._committed = (journal.parent / facts[name] for name in ("record", "committed"))
        self._old_copies = str(self._committed / BEFORE)
        self._keep: bool = facts["keep"]
        self._entries = load_entries(facts.get("entries", ()))
        self._retimes = [Retime(*row) for row in facts.get("retimes", ())]
        self._staged: bool = facts.get("staged", False)
        self._workspace = workspace
        self._permit: ExitStack | None = None
        self._ending = False
        self._notes: list[str] = []
        self.unlocked: dict[str, int] = facts.get("unlocked", {})
        """The real modes of the folders that had to be opened up."""
        self.tree = Tree(workspace, self._unlock)

    @classmethod
    def begin(cls, workspace: str, journal: Path, record: Path, committed: Path, *, keep: bool) -> Transaction:
        """`record` is renamed to `committed`. With `keep`, the files that go are saved in it."""
        places = {"record": record, "committed": committed}
        facts: dict[str, Any] = {name: str(place.relative_to(journal.parent)) for name, place in places.items()}
        facts |= {"version": VERSION, "token": os.urandom(6).hex(), "keep": keep}
        _append(journal, facts)
        return cls(workspace, journal, facts)

    @classmethod
    def interrupted(cls, workspace: str, journal: Path) -> Transaction | None:
        facts: dict[str, Any] = {"unlocked": {}}
        with suppress(FileNotFoundError):
            for line in journal.read_bytes().split(b"\n"):
                with suppress(ValueError):  # A line that was cut short announced nothing that then happened.
                    step = json.loads(line)
                    facts |= step | {"unlocked": step.get("unlocked", {}) | facts["unlocked"]}
        if "version" not in facts:
            journal.unlink(missing_ok=True)
            return None
        check_version(facts, journal)
        return cls(workspace, journal, facts)

    def run(
        self, entries: Sequence[Entry], retimes: Sequence[Retime], copies: str, check: Callable[[Sequence[Entry]], None]
    ) -> None:
        """Steps 1 to 3. `check` sees each group of entries just before it is touched, and may raise."""
        _append(self._journal, {"entries": entries, "retimes": retimes}, durable=True)
        self._entries, self._retimes = tuple(entries), list(retimes)
        groups = replacements(entries)
        self._get_permit()
        self._stage(groups, copies)
        _append(self._journal, {"staged": True}, durable=True)
        self._staged = True
        for index, group in enumerate(groups):
            check(group)
            path, before, after = group[0]
            new, old = self._spare_names(index, path)
            if before and not (after and Kind.FOLDER not in (before.kind, after.kind) and self._link(path, old)):
                self._rename(path, old)
            if after:
                self._rename(new, path)
        os.rename(self._record, self._committed)

    def end(self) -> tuple[bool, list[str]]:
        """Finish, or roll back. Returns whether it was committed, and what the user should know."""
        self._ending = True
        committed = self._committed.exists()
        with suppress(OSError):  # A full disk must not keep the workspace half changed.
            self._get_permit()
        with self.tree, self._permit or ExitStack():
            for index, group in enumerate(replacements(self._entries)):
                with suppress(*trees.ABSENT):  # The folder above has been removed since.
                    (self._put_away if committed else self._roll_back)(index, group)
            if committed:
                self._set_times()
                trees.remove(self._committed / AFTER)
                if not self._keep:
                    trees.remove(self._old_copies)
            self._set_modes(self._entries if committed else ())
        self._journal.unlink()
        return committed, self._notes

    def _get_permit(self) -> None:
        """A guard would otherwise quarantine a protected path that appears while a job runs."""
        if self._permit is None:
            self._permit = ExitStack()
            leaders = enumerate(group[0].path for group in replacements(self._entries))
            if paths := [name for index, path in leaders for name in (path, *self._spare_names(index, path))]:
                self._permit.enter_context(permit(self._workspace, paths))

    def _stage(self, groups: Sequence[Sequence[Entry]], copies: str) -> None:
        firsts: dict[tuple[object, ...], str] = {}
        irreplaceable = []
        for index, group in enumerate(groups):
            new, _ = self._spare_names(index, group[0].path)
            for path, before, after in group:
                staged = new + path[len(group[0].path) :]
                if after is None:
                    continue
                if after.links > 1 and firsts.setdefault((after.identity, after.content), staged) != staged:
                    self._link_to(firsts[after.identity, after.content], staged)
                    continue
                self._make(staged, after, path, content.saved(copies, path), replaces=is_file(before))
                if is_file(before) and is_file(after):
                    irreplaceable.append(staged)
        # After a power cut, a file must hold its old content or its new. Sent off together, they share a wait.
        for flush in (_start_writing, os.fdatasync):
            for staged in irreplaceable:
                with suppress(PermissionError), open(self.tree.open(staged), "rb", buffering=0) as file:
                    flush(file.fileno())

    def _make(self, staged: str, node: Node, path: str, copy: str, *, replaces: bool) -> None:
        place = self.tree.at(staged)
        if node.kind is Kind.FOLDER:
            os.mkdir(place, node.mode | 0o700)
        elif node.kind is Kind.LINK:
            os.symlink(node.content, place)
        else:
            # A linked copy shares the file's mode, and must still be readable after a roll-back.
            linked = node.mode & stat.S_IRUSR and content.link(copy, place, (node.uid, node.gid))
            source = content.open_saved(copy)
            if (content.digest(source) if linked else content.copy(source, place)[1]) != node.content:
                raise ChangeError(f"The saved copy of {named([path])} is damaged, so nothing was changed.")
            content.copy_attributes(self.tree.at(path) if replaces else copy, place)
        made = os.lstat(place)
        if (made.st_uid, made.st_gid) != (node.uid, node.gid):
            with suppress(OSError):
                os.chown(place, node.uid, node.gid, follow_symlinks=False)
        if node.kind is not Kind.FOLDER:
            os.utime(place, ns=(made.st_atime_ns, node.mtime), follow_symlinks=False)
        if node.kind is Kind.FILE:
            self.tree.chmod(staged, node.mode)

    def _roll_back(self, index: int, group: Sequence[Entry]) -> None:
        path, before, after = group[0]
        new, old = self._spare_names(index, path)
        aside = self.tree.stat(old)
        if self._staged and after and not self.tree.stat(new) and (aside or not before) and self.tree.stat(path):
            if self._intact(group):
                self._rename(path, new)
            elif not before:
                self._notes.append(f"{named([path])} was changed meanwhile and stays.")
        present = self.tree.stat(path)
        if aside and not present:
            self._rename(old, path)
        elif aside and present and not os.path.samestat(aside, present):
            kept = old.removesuffix(".old") + ".kept"
            self._rename(old, kept)
            self._notes.append(
                f"{named([path])} was changed meanwhile and stays. What it was before is {named([kept])}."
            )
        trees.remove(self.tree.at(old))
        trees.remove(self.tree.at(new))

    def _intact(self, group: Sequence[Entry]) -> bool:
        """Whether what was put in place is there, and holds no later work."""
        listed = {entry.path for entry in group}
        return all(
            same_content(self.tree, path, look(self.tree, path), after)
            and (not is_folder(after) or listed.issuperset(join(path, name) for name in self.tree.names(path)))
            for path, _, after in group
        )

    def _put_away(self, index: int, group: Sequence[Entry]) -> None:
        if not group[0].before:
            return
        _, old = self._spare_names(index, group[0].path)
        try:
            for path, before, _ in group if self._keep else ():
                if before and before.kind is Kind.FILE:
                    self._save(old + path[len(group[0].path) :], before, path)
        except OSError as error:
            self._keep = False
            self._notes.append(f"The old files could not be saved ({error.strerror}), so this cannot be undone.")
        try:
            trees.remove(self.tree.at(old))
        except PermissionError:
            self._notes.append(f"What was {named([group[0].path])} could not be removed. It is now {named([old])}.")

    def _save(self, source: str, node: Node, path: str) -> None:
        target = content.saved(self._old_copies, path)
        found = self.tree.stat(source)
        if found is None or not stat.S_ISREG(found.st_mode):
            return
        if not os.access(self._old_copies, os.F_OK):
            os.mkdir(self._old_copies, 0o700)
        # A file with another name could still be written through that name.
        if node.links == 1:
            with suppress(OSError):
                self.tree.chmod(source, 0o600)
                os.rename(self.tree.at(source), target)
                return
        trees.remove(target + ".part")
        content.copy(self.tree.open(source), target + ".part")
        content.copy_attributes(self.tree.at(source), target + ".part")
        os.utime(target + ".part", ns=(found.st_mtime_ns, found.st_mtime_ns))
        os.rename(target + ".part", target)

    def _set_times(self) -> None:
        for path, size, before, after in self._retimes:
            with suppress(OSError):
                status = os.lstat(self.tree.at(path))
                if stat.S_ISREG(status.st_mode) and (status.st_size, status.st_mtime_ns) == (size, before):
                    os.utime(self.tree.at(path), ns=(status.st_atime_ns, after), follow_symlinks=False)

    def _set_modes(self, entries: Iterable[Entry]) -> None:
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

    def _spare_names(self, index: int, path: str) -> tuple[str, str]:
        stem = join(path.rpartition("/")[0], f".sandbox-{self._token}-{index}")
        return stem + ".new", stem + ".old"

    def _rename(self, path: str, sibling: str) -> None:
        os.rename(self.tree.at(path), self.tree.at(sibling))

    def _link(self, path: str, sibling: str) -> bool:
        """Set a file aside and leave it in place too, so that its name is never missing. Not every disk can."""
        try:
            os.link(self.tree.at(path), self.tree.at(sibling), follow_symlinks=False)
        except OSError:
            return False
        return True

    def _link_to(self, first: str, path: str) -> None:
        parent, _, name = first.rpartition("/")
        folder = os.dup(self.tree.folder(parent))
        try:
            os.link(name, self.tree.at(path), src_dir_fd=folder, follow_symlinks=False)
        finally:
            os.close(folder)


def _start_writing(fd: int) -> None:
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def _append(journal: Path, step: dict[str, Any], *, durable: bool = False) -> None:
    with journal.open("ab") as file:
        file.write(b"\n" + json.dumps(step).encode())
        if durable:
            file.flush()
            os.fdatasync(file)
