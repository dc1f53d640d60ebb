"""The workspace as it is before a list of entries, and as it is after, although only one of them is on disk."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from sandbox.fs.diffs import Excerpt
from sandbox.fs.nofollow import ABSENT, NoFollowDir, join
from sandbox.workspace.changes import content
from sandbox.workspace.changes.entries import ChangeRules, Node, PathChange, is_file, is_folder, node_at

MAX_DEPTH = 200


class Versions(NamedTuple):
    """Where the content of entries lies. Each opener gives a descriptor for one side of a file, or raises `OSError`."""

    host: NoFollowDir
    open_old: Callable[[PathChange], int]
    open_new: Callable[[PathChange], int]

    @classmethod
    def held(cls, host: NoFollowDir, copies: str) -> Versions:
        """For entries that have yet to be applied: the old content is in the workspace, and the new in `copies`."""
        return cls(
            host, lambda old: host.open(old.path), lambda new: content.open_saved(content.saved(copies, new.path))
        )

    def trees(self, entries: Sequence[PathChange], rules: ChangeRules, excerpt: Excerpt) -> ChangedTrees:
        by_path = {entry.path: entry for entry in entries}
        old, new = {e.path: e.before for e in entries}, {e.path: e.after for e in entries}
        return ChangedTrees(
            by_path,
            TreeVersion(self.host, old, lambda path: self.open_old(by_path[path])),
            TreeVersion(self.host, new, lambda path: self.open_new(by_path[path])),
            rules,
            excerpt,
        )


class ChangedTrees(NamedTuple):
    """All that it takes to describe a list of entries."""

    entries: Mapping[str, PathChange]
    old: TreeVersion
    new: TreeVersion
    rules: ChangeRules
    excerpt: Excerpt

    def path_of(self, folder: str, name: str) -> str:
        """The two joined, as entries spell a path."""
        path = os.path.relpath(os.path.join(self.rules.workspace, folder, name), self.rules.workspace)
        return "" if path == "." else path


class TreeVersion:
    """One of the two. A path that no entry names is the same in both, and is read from `host`. No link is followed."""

    def __init__(self, host: NoFollowDir, nodes: Mapping[str, Node | None], open_changed: Callable[[str], int]) -> None:
        self._host, self._nodes, self._open_changed = host, nodes, open_changed

    @classmethod
    def unchanged(cls, host: NoFollowDir) -> TreeVersion:
        return cls(host, {}, host.open)

    def node(self, path: str) -> Node | None:
        if path in self._nodes:
            return self._nodes[path]
        try:
            return node_at(self._host, path)
        except PermissionError:
            return None

    def open(self, path: str) -> int:
        if not is_file(self.node(path)):
            raise FileNotFoundError(path)
        return self._open_changed(path) if path in self._nodes else self._host.open(path)

    def read(self, path: str, limit: int = 1 << 20) -> bytes | None:
        """A file's content, or None if there is no file. Raises `ValueError` for one that is larger than `limit`."""
        if (node := self.node(path)) is None or not is_file(node):
            return None
        if node.size > limit:
            raise ValueError(f"{path} is too large")
        return content.read_up_to(self.open(path), limit)

    def names(self, folder: str) -> list[str]:
        if not is_folder(self.node(folder)):
            return []
        names = set(self._changed_names.get(folder, ()))
        with suppress(*ABSENT):
            names.update(self._host.names(folder))
        return sorted(name for name in names if self._nodes.get(join(folder, name), True))

    def files(self, folder: str) -> Iterator[str]:
        """The paths of the files in a folder, at any depth."""
        for name in self.names(folder) if folder.count("/") < MAX_DEPTH else ():
            path = join(folder, name)
            yield from (path,) if is_file(self.node(path)) else self.files(path)

    @cached_property
    def _changed_names(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for path in filter(None, self._nodes):
            folder, _, name = path.rpartition("/")
            names[folder].append(name)
        return names
