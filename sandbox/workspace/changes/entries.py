"""An entry is a change as the file system sees it: what stood at a path before, and what stands there after.

`ChangeRules` is what the policy says of the paths in entries.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from sandbox.fs.nofollow import NoFollowDir, join
from sandbox.model import Action
from sandbox.policy import Policy
from sandbox.text import first_few
from sandbox.workspace.changes import content
from sandbox.workspace.git import Checkout, in_git_folder
from sandbox.workspace.policy_context import policy_context
from sandbox.workspace.repository import Repository


class NodeType(StrEnum):
    FILE = "file"
    FOLDER = "folder"
    LINK = "link"
    SPECIAL = "special"


_KINDS = {stat.S_IFREG: NodeType.FILE, stat.S_IFDIR: NodeType.FOLDER, stat.S_IFLNK: NodeType.LINK}
ANY_MODE = -1
"""The mode of what a file tool is about to create, which is not known yet."""


class Node(NamedTuple):
    """What stands at a path. The order of the fields is part of the stored format. Times are in nanoseconds."""

    kind: NodeType
    mode: int
    size: int = 0
    mtime: int = 0
    ctime: int = 0
    inode: int = 0
    links: int = 1
    uid: int = -1
    gid: int = -1
    used: int = 0
    """Bytes on disk."""
    content: str = ""
    """A link's target, or a file's digest where it was read."""

    @classmethod
    def of(cls, tree: NoFollowDir, path: str, status: os.stat_result) -> Node:
        kind = _KINDS.get(stat.S_IFMT(status.st_mode), NodeType.SPECIAL)
        target = os.readlink(tree.at(path)) if kind is NodeType.LINK else ""
        times, owner = (status.st_mtime_ns, status.st_ctime_ns), (status.st_uid, status.st_gid)
        links = status.st_nlink if kind is NodeType.FILE else 1
        mode, used = stat.S_IMODE(status.st_mode), status.st_blocks * 512
        return cls(kind, mode, status.st_size, *times, status.st_ino, links, *owner, used, target)

    @property
    def identity(self) -> tuple[int, int, int]:
        """Equal for the hard links of one file."""
        return self.inode, self.size, self.mtime


class PathChange(NamedTuple):
    """One entry. A list of them is in the order of a walk, and covers everything in a folder that comes or goes."""

    path: str
    """Relative to the workspace, which is "" itself."""
    before: Node | None
    after: Node | None

    @property
    def in_place(self) -> bool:
        """Whether a folder stays, and only its mode changes."""
        return is_folder(self.before) and is_folder(self.after)


class Retime(NamedTuple):
    """A file whose mtime alone changed. It counts as no change, but is applied and undone with the others."""

    path: str
    size: int
    before: int
    after: int


def node_at(tree: NoFollowDir, path: str) -> Node | None:
    status = tree.stat(path)
    return None if status is None else Node.of(tree, path, status)


def is_folder(node: Node | None) -> bool:
    return node is not None and node.kind is NodeType.FOLDER


def is_file(node: Node | None) -> bool:
    return node is not None and node.kind is NodeType.FILE


def same_content(tree: NoFollowDir, path: str, found: Node | None, wanted: Node | None) -> bool:
    """Whether `found`, at `path`, holds what `wanted` does. Modes and what is in a folder do not count."""
    if found is None or wanted is None:
        return found is wanted
    if found.kind is not NodeType.FILE or wanted.kind is not NodeType.FILE:
        return (found.kind, found.content) == (wanted.kind, wanted.content)
    if found.size != wanted.size:
        return False
    try:
        return content.digest(tree.open(path)) == wanted.content
    except PermissionError:
        return found.mtime == wanted.mtime


def replacements(entries: Iterable[PathChange]) -> list[list[PathChange]]:
    """Group entries by the outermost path that comes, goes or is replaced. That path is the first of its group."""
    groups: list[list[PathChange]] = []
    for entry in entries:
        if groups and entry.path.startswith(groups[-1][0].path + "/"):
            groups[-1].append(entry)
        elif not entry.in_place:
            groups.append([entry])
    return groups


def relocated(path: str, group: Sequence[PathChange], place: str) -> str:
    """Where a path of a group lies while the group's first path has been renamed to `place`."""
    return place + path[len(group[0].path) :]


def load_entries(rows: Iterable[Sequence[Any]]) -> tuple[PathChange, ...]:
    return tuple(PathChange(path, _load_node(before), _load_node(after)) for path, before, after in rows)


def _load_node(row: Sequence[Any] | None) -> Node | None:
    return None if row is None else Node(NodeType(row[0]), *row[1:])


class ChangeRules:
    """What the policy says of the paths in a change, which are relative to the workspace."""

    def __init__(self, repository: Repository, policy: Policy) -> None:
        self.workspace, self.policy, self._repository = repository.workspace, policy, repository
        self._context = policy_context(repository)

    def absolute(self, path: str) -> str:
        whole = f"{self.workspace}/{path}"
        return os.path.normpath(whole) if path.startswith("..") else whole

    def hidden(self, path: str, folder: bool = False) -> bool:
        return self.policy.hidden(self.absolute(path), self._context, folder) is not None

    def hidden_on_host(self, absolute: str) -> bool:
        return self.policy.hidden(absolute, self._context, False) is not None

    @property
    def checkout(self) -> Checkout | None:
        """The checkout that the workspace is, or lies in. A `.git` file that names another's git folder is none."""
        checkout = self._repository.checkout
        return checkout if checkout and self._repository.owns(checkout) else None

    def protected(self, path: str, folder: bool = False) -> bool:
        return bool(path) and self.policy.protects(self.absolute(path), self._context, folder)

    def forbidden(self, path: str, folder: bool) -> bool:
        """Whether a rule denies changing it, so that no call can be granted that."""
        active = self.policy.book.guarding(self.absolute(path), self._context, folder)
        return active is not None and active.action is Action.DENY

    def is_cache(self, path: str, folder: bool) -> bool:
        """Whether a path is named like a cache. Nothing of git's own is."""
        return self.policy.is_cache(path, folder) and not in_git_folder(path)

    def tracked(self, path: str) -> bool:
        return self._repository.tracked(self.absolute(path))

    def note_written(self, path: str, read: Callable[[], bytes | None]) -> None:
        """Keep a file that is named like a secret, and was spared, from being hidden for what a lane wrote in it."""
        whole = self.absolute(path)
        if self.policy.book.guarded_reads.find(whole):
            self._repository.note_written(whole, read() or b"")

    def in_dependency(self, folder: str) -> bool:
        return self.policy.book.guarded_reads.is_foreign(f"{self.workspace}/{folder}/")

    def disposable(self, tree: NoFollowDir, path: str, place: str | None = None) -> bool:
        """Whether what stands at a path is nothing but cache, so that it may go with its folder unlisted.

        `place` is where it lies now, if it has been set aside.
        """
        place = place or path
        folder = is_folder(node_at(tree, place))
        if not self.is_cache(path, folder) or self.hidden(path, folder) or self.tracked(path):
            return False
        return not folder or all(self.disposable(tree, join(path, n), join(place, n)) for n in tree.names(place))


def named(paths: Iterable[str]) -> str:
    """A few paths for a message."""
    return first_few(path or "." for path in sorted(paths))
