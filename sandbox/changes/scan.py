"""Reads a view's upper layer as a list of entries, and copies the new content out of the command's reach.

The layer is untrusted. Only the names in it are visited, and the folders of the workspace that it removes or moves.
"""

from __future__ import annotations

import os
import stat
from collections import defaultdict
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING

from sandbox.changes import content, git_index
from sandbox.changes.entries import Entry, Kind, Node, Retime, is_file, is_folder, look
from sandbox.changes.rules import Rules, in_git, named
from sandbox.errors import ChangeError
from sandbox.pathnames import parents
from sandbox.text import size
from sandbox.trees import Tree, join

if TYPE_CHECKING:
    from sandbox.isolation.view import ViewVisit

MAX_DEPTH = 200
MAX_ENTRIES = 500_000
USE_DIRECT = "Run the command with direct=true to make its changes in the workspace itself."

_SET_ID = stat.S_ISUID | stat.S_ISGID
_LITTER = (".benchmarks",)
"""Folders that test plugins make on every run. They count as caches while they are empty."""


class Left(Enum):
    """What a command did that is never applied, and the note that says so."""

    CACHE = "Caches that the command wrote were thrown away: {}."
    CACHE_REMOVAL = "Removing caches counts as no change, so these are still there: {}. Use direct=true to remove them."
    SPECIAL = "Sockets, FIFOs and devices are not kept from a preview: {}. Use direct=true if they are needed."
    SET_ID = "Setuid and setgid bits are not kept from a preview: {}."
    OWNER = "Only the group of {} changed, which was not kept. Use direct=true if it matters."
    ATTRIBUTES = "Extended attributes and access lists are not kept from a preview: {}. Use direct=true if they matter."
    TIME = "Only the times of {} changed, which was not kept. Use direct=true if they matter."


class Scan:
    def __init__(self, visit: ViewVisit, upper: Tree, host: Tree, rules: Rules, copies: str) -> None:
        self.entries: list[Entry] = []
        self.retimes: list[Retime] = []
        self.details: dict[str, str] = {}
        self.left: dict[Left, list[str]] = defaultdict(list)
        self._visit, self._marks = visit, visit.marks
        self._upper, self._host, self._rules, self._copies_path = upper, host, rules, copies
        self._room = rules.policy.limits.view
        self._copied: dict[tuple[Tree, int], Entry] = {}

    def run(self) -> None:
        before, after = look(self._host, ""), Node.of(self._upper, "", self._upper.root)
        if before and after and after.mode not in (self._visit.root_mode, before.mode):
            self.entries.append(Entry("", before, after))
        self._folder("", in_upper=True, lower="", on_host=True)
        if all(self._is_cache(entry.path, entry.before, entry.after) for entry in self.entries):
            self.left[Left.CACHE_REMOVAL] += [entry.path for entry in self.entries[:1]]
            self.entries.clear()
            self.left[Left.TIME] += [retime.path for retime in self.retimes]

    def notes(self) -> tuple[str, ...]:
        return tuple(left.value.format(named(paths)) for left, paths in self.left.items() if paths)

    def _folder(self, path: str, *, in_upper: bool, lower: str | None, on_host: bool) -> None:
        """`lower` is the workspace folder that shows through in the view: the same, a renamed one, or none."""
        if path.count("/") >= MAX_DEPTH:
            raise ChangeError(f"Folders are nested more than {MAX_DEPTH} deep in {named([path[:60]])}. {USE_DIRECT}")
        upper_names = set(self._upper.names(path) if in_upper else ())
        names = set(upper_names)
        if lower != path:
            names.update(self._host.names(path) if on_host else (), self._host.names(lower) if lower else ())
        for name in sorted(names):
            child = join(path, name)
            before = look(self._host, child) if on_host else None
            below = None if lower is None else join(lower, name)
            if name in upper_names:
                after = self._look_above(child)
                source = self._upper, child
                below = self._beneath(child, lower, below) if is_folder(after) else None
            else:
                after = look(self._host, below) if below else None
                source = self._host, below or ""
                if below and after:
                    self._refuse_hidden(below, after, "move")
            litter = name in _LITTER and not before and is_folder(after) and not below and not self._upper.names(child)
            changed_itself = after or (before and lower == path)
            if litter or (changed_itself and self._is_cache(child, before, after)):
                self.left[Left.CACHE if after else Left.CACHE_REMOVAL].append(child)
                if lower == path:
                    continue
                after = None  # Its folder is gone or made anew, and it is lost with that.
            if after and self._has_new_attributes(child, before, source):
                self.left[Left.ATTRIBUTES].append(child)
            self._compare(child, before, after, source)
            if is_folder(before) or is_folder(after):
                stays = is_folder(after)
                in_upper, below = stays and name in upper_names, below if stays else None
                self._folder(child, in_upper=in_upper, lower=below, on_host=is_folder(before))

    def _look_above(self, path: str) -> Node | None:
        status = self._upper.stat(path)
        if status is None or (stat.S_ISCHR(status.st_mode) and status.st_rdev == 0):
            return None
        return Node.of(self._upper, path, status)

    def _beneath(self, path: str, parent: str | None, same_name: str | None) -> str | None:
        """The workspace folder that a folder of the upper layer is merged with."""
        folder = self._upper.inside(path)
        marks = os.listxattr(folder)
        if self._marks + "opaque" in marks and os.getxattr(folder, self._marks + "opaque") == b"y":
            return None
        lower = same_name
        if self._marks == "trusted.overlay." and self._marks + "redirect" in marks:
            origin = os.fsdecode(os.getxattr(folder, self._marks + "redirect"))
            lower = origin[1:] if origin.startswith("/") else None if parent is None else join(parent, origin)
        return lower if lower and is_folder(look(self._host, lower)) else None

    def _is_cache(self, path: str, before: Node | None, after: Node | None) -> bool:
        named_so = all(self._rules.cache(path, is_folder(node)) for node in (before, after) if node)
        return named_so and not (before and self._rules.tracked(path))

    def _has_new_attributes(self, path: str, before: Node | None, source: tuple[Tree, str]) -> bool:
        found = content.attributes(source[0].at(source[1]))
        found = {name: value for name, value in found.items() if not name.startswith("user.overlay.")}
        if found and not before:  # What is new inherits its access lists when it is applied, too.
            above = next(folder for folder in (*parents(path), "") if is_folder(look(self._host, folder)))
            if "system.posix_acl_default" in os.listxattr(self._host.inside(above)):
                return any(name.startswith("user.") for name in found)
        return bool(found) and not (before and found.items() <= content.attributes(self._host.at(path)).items())

    def _compare(self, path: str, before: Node | None, after: Node | None, source: tuple[Tree, str]) -> None:
        if after and after.kind is Kind.SPECIAL:
            self.left[Left.SPECIAL].append(path)
            after = None
        if after and after.kind is Kind.FILE:
            if before and before.kind is Kind.FILE and before.size == after.size:
                before = before._replace(content=self._digest_on_host(path))
                after = after._replace(content=content.digest(self._open(source)))
            same = before is not None and before.kind is Kind.FILE and before.content == after.content != ""
            if after.mode & _SET_ID and not (before and same and before.mode == after.mode):
                self.left[Left.SET_ID].append(path)
                after = after._replace(mode=after.mode & ~_SET_ID)
            if before and same and before.mode == after.mode:
                return self._unchanged(path, before, after)
            if git_index.is_index(path) and self._only_refreshed(path, before, after, source):
                return None
        elif (before and (before.kind, before.mode, before.content)) == (
            after and (after.kind, after.mode, after.content)
        ):
            return None
        if before:
            self._refuse_hidden(path, before, "change" if after else "delete")
        if len(self.entries) >= MAX_ENTRIES:
            raise ChangeError(f"A preview can hold {MAX_ENTRIES:,} changes, and this has more. {USE_DIRECT}")
        if after and after.kind is Kind.FILE:
            after = self._copy(path, after, source)
        return self.entries.append(Entry(path, before, after))

    def _unchanged(self, path: str, before: Node, after: Node) -> None:
        if before.gid != after.gid:
            self.left[Left.OWNER].append(path)
        if before.mtime != after.mtime and before.links == 1 and not (in_git(path) or self._rules.protected(path)):
            self.retimes.append(Retime(path, before.size, before.mtime, after.mtime))

    def _only_refreshed(self, path: str, before: Node | None, after: Node, source: tuple[Tree, str]) -> bool:
        if before and not is_file(before):
            return False
        old = content.read(self._host.open(path), git_index.MAX_INDEX) if before else None
        staged = git_index.difference(old, content.read(self._open(source), git_index.MAX_INDEX))
        if staged and b"" not in staged:
            self.details[path] = f"what git has staged for {named([os.fsdecode(name) for name in staged])}"
        # git writes its index anew, so the mode follows the umask. Only the same bytes with a new mode are a chmod.
        return staged == set() and not (before and before.content == after.content != "")

    def _refuse_hidden(self, path: str, node: Node, verb: str) -> None:
        masked = f"{self._rules.workspace}/{path}" in self._visit.masked
        if masked or (node.kind is not Kind.LINK and self._rules.hidden(path, is_folder(node))):
            raise ChangeError(f"The command would {verb} {named([path])}, which is hidden and must stay as it is.")

    def _digest_on_host(self, path: str) -> str:
        try:
            return content.digest(self._host.open(path))
        except PermissionError:
            return ""

    def _open(self, source: tuple[Tree, str]) -> int:
        tree, path = source
        return tree.open(path, force=tree is self._upper)

    def _copy(self, path: str, node: Node, source: tuple[Tree, str]) -> Node:
        target = content.saved(self._copies, path)
        first = self._copied.get((source[0], node.inode))
        if first and first.after:
            os.link(content.saved(self._copies, first.path), target)
            return first.after
        fd = self._open(source)
        self._room -= os.fstat(fd).st_blocks * 512
        if self._room < 0:
            os.close(fd)
            limit = size(self._rules.policy.limits.view)
            raise ChangeError(f"The changes are larger than the {limit} of `limits.view`. {USE_DIRECT}")
        length, digest = content.copy(fd, target)
        node = node._replace(size=length, content=digest)
        if node.links > 1:
            self._copied[source[0], node.inode] = Entry(path, None, node)
        return node

    @cached_property
    def _copies(self) -> str:
        os.makedirs(self._copies_path, mode=0o700)
        return self._copies_path
