"""Whether a list of entries can be made true without losing what someone else wrote, or is still writing."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache

from sandbox.errors import ChangeError, ConflictError
from sandbox.fs import open_files
from sandbox.fs.nofollow import ABSENT, NoFollowDir, join
from sandbox.fs.paths import parents
from sandbox.workspace.changes import sqlite
from sandbox.workspace.changes.entries import Node, NodeType, PathChange, is_file, is_folder, look, relocated
from sandbox.workspace.changes.rules import Rules, named

_CLOCK_SLACK = 2_000_000_000
_NOT_APPLIED = "Nothing was applied: {} changed in the workspace after the command started. Run it again."
_NOT_UNDONE = "Nothing was undone: {} changed after that call, and the later work would be lost."
_APPLY_IN_USE = (
    "Nothing was applied: {}, which would lose its later writes or its lock. "
    "Run the command with direct=true to change files in place, or run it again once that program has finished."
)
_UNDO_IN_USE = "Nothing was undone: {}, which would lose its later writes or its lock. Stop it, and undo again."


class Conflicts:
    """The checks of one apply or undo. Each raises `ConflictError`, or `ChangeError` for a file that is in use.

    `since` is when the command started or, for an undo, when its changes were applied.
    """

    def __init__(self, host: NoFollowDir, rules: Rules, since: int, *, undo: bool = False) -> None:
        self._host, self._rules, self._since, self._undo = host, rules, since, undo

    def refuse(self, paths: Iterable[str]) -> None:
        if found := set(paths):
            raise ConflictError((_NOT_UNDONE if self._undo else _NOT_APPLIED).format(named(found)), found)

    def check_run(self, entries: Sequence[PathChange], touched: Collection[str] | None) -> None:
        """Check the time from the command's start to the scan."""
        companions = self._check_holders(entries)
        self.refuse([*self._changed_during_run(entries, touched), *self._written_since(companions)])

    def check_all(self, entries: Sequence[PathChange], unlocked: Mapping[str, int]) -> None:
        """Check the time since the scan. `unlocked` has the real modes of the folders that were opened up."""
        companions = self._check_holders(entries)
        self.refuse([*self._changed(entries, by_ctime=True), *self._written_since(companions)])
        for entry in entries:
            found = look(self._host, entry.path) if entry.in_place else None
            if found and entry.before and unlocked.get(entry.path, found.mode) != entry.before.mode:
                self.refuse([entry.path])

    def check_group(self, group: Sequence[PathChange]) -> None:
        """Check one replacement just before it is made. Setting a file aside has moved the ctime of its other names."""
        self.refuse(self._changed(group, by_ctime=False))

    def check_set_aside(self, group: Sequence[PathChange], aside: str) -> None:
        """Check what has just lost its name to `aside`, where no program will open it any more.

        Holders come first, since one that is gone by then has left its mark. They are not named, which takes long.
        """
        files = {relocated(path, group, aside): path for path, before, _ in group if is_file(before)}
        held = open_files.holders(self._host, files, identify=False)
        self._refuse_held({files[place]: program for place, program in held.items()})
        self.refuse(self._changed(group, by_ctime=False, aside=aside))

    def _check_holders(self, entries: Sequence[PathChange]) -> set[str]:
        """Returns the files that are no entries, but are one unit with some."""
        files = [path for path, before, after in entries if is_file(before) or is_file(after)]
        companions = sqlite.companions(self._host, files)
        self._refuse_held(open_files.holders(self._host, [*files, *companions]))
        return companions

    def _refuse_held(self, held: Mapping[str, str]) -> None:
        if held:
            raise ChangeError((_UNDO_IN_USE if self._undo else _APPLY_IN_USE).format(open_files.describe(held)))

    def _written_since(self, companions: Iterable[str]) -> Iterator[str]:
        """An empty log and the log's index hold no data. Undoing later calls puts back the mtime, but not the ctime."""
        for path in companions:
            node = None if path.endswith(sqlite.SHM) else look(self._host, path)
            if node and is_file(node) and node.size and self._is_recent(node.mtime if self._undo else node.ctime):
                yield path

    def _is_recent(self, moment: int) -> bool:
        return self._since < moment <= time.time_ns() + _CLOCK_SLACK

    def _changed_during_run(self, entries: Iterable[PathChange], touched: Collection[str] | None) -> Iterator[str]:
        """A file's own ctime tells. What the host deleted or moved leaves a trace only on a folder above.

        There `touched` tells our paths from their neighbours. Without it, and inside a dependency, which is not
        watched, any such trace is a conflict.
        """
        host, rules, seen = self._host, self._rules, frozenset(touched or ())

        @cache
        def has_trace(folder: str) -> bool:
            node = look(host, folder)
            return self._is_recent(node.ctime) if node else has_trace(folder.rpartition("/")[0])

        @cache
        def has_trace_in_dependency(folder: str) -> bool:
            if not rules.in_dependency(folder):
                return False
            node = look(host, folder)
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
            elif _stamp(look(host, place), by_ctime) != _stamp(before, by_ctime):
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


def _stamp(node: Node | None, by_ctime: bool) -> tuple[object, ...] | None:
    if node is None:
        return None
    if node.kind is NodeType.FOLDER:
        return (node.kind,)
    return node.kind, node.mode, node.identity, node.ctime if by_ctime else 0
