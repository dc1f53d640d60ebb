"""Works out the entries that take a call back, from what is in the workspace now."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence

from sandbox.errors import ChangeError
from sandbox.fs.nofollow import NoFollowDir, join
from sandbox.workspace.changes import content
from sandbox.workspace.changes.entries import (
    ANY_MODE,
    Node,
    NodeType,
    PathChange,
    is_file,
    is_folder,
    look,
    same_content,
)
from sandbox.workspace.changes.rules import Rules, named

_BUILT_BY_TIME = ("Cargo.toml", "Makefile", "makefile", "GNUmakefile", "CMakeLists.txt", "meson.build", "build.ninja")
_GIT_OBJECTS = re.compile(
    r"(?:(.*?)/)??(?:objects/(?:[0-9a-f]{2}|pack)(?:/[^/]+)?|lfs(?:/objects(?:/.+)?)?)", re.DOTALL
)
"""Where git and git-lfs keep objects. The group is the git folder."""


def older_than_builds(workspace: str, entries: Iterable[PathChange]) -> list[str]:
    """The files that an undo rewrites, in a project whose build rereads only what is newer than its output."""
    if not any(os.path.exists(f"{workspace}/{name}") for name in _BUILT_BY_TIME):
        return []
    return [path for path, found, old in entries if is_file(found) and is_file(old)]


class Reversal:
    def __init__(self, host: NoFollowDir, unlocked: Mapping[str, int], copies: str, rules: Rules) -> None:
        self.entries: list[PathChange] = []
        self.later_work: list[str] = []
        self.special: list[str] = []
        """Sockets, FIFOs and devices, which cannot be brought back."""
        self.objects = False
        """Whether git objects that the call wrote are left in place."""
        self._host, self._unlocked, self._copies, self._rules = host, unlocked, copies, rules

    def plan(self, entries: Sequence[PathChange]) -> None:
        created = {entry.path for entry in entries if entry.before is None}
        for entry in entries:
            path, before, after = entry
            if before is None and self._is_git_object(path, created):
                self.objects = True
                continue
            found = look(self._host, path)
            if found and path in self._unlocked:
                found = found._replace(mode=self._unlocked[path])
            if before and before.kind is NodeType.SPECIAL:
                self.special.append(path)
                before = None
            if self._holds(entry, found, after):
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

    def _holds(self, entry: PathChange, found: Node | None, wanted: Node | None) -> bool:
        if found and wanted and wanted.mode not in (found.mode, ANY_MODE) and (entry.in_place or not is_folder(found)):
            return False
        return same_content(self._host, entry.path, found, wanted)

    def _is_back(self, entry: PathChange, found: Node | None, before: Node | None) -> bool:
        """Whether someone has put the path back already, or a program has made its cache anew."""
        if found and before and not entry.after and self._rules.disposable(self._host, entry.path):
            return True
        if found and before and before.kind is NodeType.FILE:
            before = self._saved(entry.path, before)
        return self._holds(entry, found, before)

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
        if size < node.size and not self._rules.cache(path, False):
            raise ChangeError(f"The saved copy of {named([path])} is damaged, so nothing was changed.")
        # A cache may have changed before it was set aside. Under release 0.2, so may a file that a program had open.
        return node._replace(size=size, content=content.digest(content.open_saved(copy)))
