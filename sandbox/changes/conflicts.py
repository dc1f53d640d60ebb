"""Whether the workspace still is what a list of entries was worked out from."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from sandbox.changes.entries import Entry, Kind, Node, is_folder, look
from sandbox.changes.rules import Rules
from sandbox.pathnames import parents
from sandbox.trees import ABSENT, Tree, join

_CLOCK_SLACK = 2_000_000_000


def during_run(
    entries: Iterable[Entry], host: Tree, rules: Rules, started: int, touched: Collection[str] | None
) -> Iterator[str]:
    """The paths that the host changed between `started` and the scan.

    A file's own ctime tells. What the host deleted or moved leaves a trace only on a folder above, and there
    `touched` tells our paths from their neighbours. Without it, any such trace is a conflict.
    """
    latest = time.time_ns() + _CLOCK_SLACK
    seen = frozenset(touched or ())
    folders: dict[str, bool] = {}

    def recent(node: Node | None) -> bool:
        return node is not None and started < node.ctime <= latest

    def stirred(folder: str) -> bool:
        if folder not in folders:
            node = look(host, folder)
            folders[folder] = recent(node) if node else stirred(folder.rpartition("/")[0])
        return folders[folder]

    for path, before, after in entries:
        parent = path.rpartition("/")[0]
        if touched is None:
            moved = stirred(parent) if before is None else is_folder(before) and recent(before)
        else:
            moved = path in seen or not seen.isdisjoint(parents(path))
        if (moved or (recent(before) and not is_folder(before))) and (after or not rules.disposable(host, path)):
            yield path


def since_scan(entries: Sequence[Entry], host: Tree, rules: Rules, *, by_ctime: bool = True) -> Iterator[str]:
    """The paths that are no longer `before`, and those that are new in a folder that is to go."""
    listed = {entry.path for entry in entries}
    for path, before, after in entries:
        parent = path.rpartition("/")[0]
        if after and parent not in listed and not _is_real_folder(host, parent):
            yield parent
            continue
        found = look(host, path)
        if _stamp(found, by_ctime) != _stamp(before, by_ctime):
            if after or not rules.disposable(host, path):
                yield path
        elif is_folder(before) and not is_folder(after):
            strangers = (child for name in host.names(path) if (child := join(path, name)) not in listed)
            yield from (child for child in strangers if not rules.disposable(host, child))


def new_modes(entries: Iterable[Entry], host: Tree, unlocked: Mapping[str, int]) -> Iterator[str]:
    """The folders whose mode is to change, and no longer is `before`. `unlocked` has the real modes of some."""
    for entry in entries:
        found = look(host, entry.path) if entry.in_place else None
        if found and entry.before and unlocked.get(entry.path, found.mode) != entry.before.mode:
            yield entry.path


def _is_real_folder(host: Tree, path: str) -> bool:
    try:
        host.folder(path)
    except ABSENT:
        return False
    return True


def _stamp(node: Node | None, by_ctime: bool) -> tuple[object, ...] | None:
    if node is None:
        return None
    if node.kind is Kind.FOLDER:
        return (node.kind,)
    return node.kind, node.mode, node.identity, node.ctime if by_ctime else 0
