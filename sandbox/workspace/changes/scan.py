"""Reads a view's upper layer as a list of entries, and copies the new content out of the command's reach.

The layer is untrusted. Only the names in it are walked, and the folders of the workspace that it removes or moves. In
it, a deletion is a 0/0 character device, a folder made anew is marked opaque, and a renamed one has a redirect.

Much that a command writes is no change that anyone should be asked about, and is left out: caches, a mere refresh of
git's index, the traces of a git command that did nothing, and the side files of a database that was only read. Caches
are judged last, since a file that the command moved into a folder with the name of a cache, or staged in git, is
content and must not be lost.
"""

from __future__ import annotations

import os
import stat
from collections import defaultdict
from contextlib import ExitStack, suppress
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

from sandbox.errors import ChangeError
from sandbox.fs import open_files, system
from sandbox.fs.nofollow import ABSENT, NoFollowDir, join
from sandbox.fs.paths import parents
from sandbox.lanes.backends.backend import TRUSTED_MARKS, USER_MARKS, is_deletion
from sandbox.model import Note, Remedy
from sandbox.text import size
from sandbox.workspace import git
from sandbox.workspace.changes import content, sqlite
from sandbox.workspace.changes.entries import (
    ChangeRules,
    Node,
    NodeType,
    PathChange,
    Retime,
    is_file,
    is_folder,
    named,
    node_at,
)
from sandbox.workspace.changes.git_state import is_state, is_trace
from sandbox.workspace.changes.index_refresh import remember_index
from sandbox.workspace.changes.versions import MAX_DEPTH
from sandbox.workspace.changes.workspace_tree import is_outside
from sandbox.workspace.view import ViewLease

MAX_ENTRIES = 500_000

_SET_ID = stat.S_ISUID | stat.S_ISGID
_EMPTY_CACHES = (".benchmarks",)
"""Folders that test plugins make on every run. They count as caches while they are empty."""


class Omitted(Enum):
    """What a command did that is never applied, and the text of the note that says so."""

    CACHE = ""
    """It needs no note, since later previews have it."""
    CACHE_REMOVAL = "Removing caches counts as no change, so these are still there: {}. To remove them,"
    SPECIAL = "Sockets, FIFOs and devices are not kept from a preview: {}. If they are needed,"
    SET_ID = "Setuid and setgid bits are not kept from a preview: {}."
    OWNER = "Only the group of {} changed, which was not kept. If it matters,"
    ATTRIBUTES = "Extended attributes and access lists are not kept from a preview: {}. If they matter,"
    TIME = "Only the times of {} changed, which was not kept. If they matter,"
    CHECKPOINT = "The data in {} is the same, so its files were left as they are. To checkpoint it,"

    def note(self, paths: list[str]) -> Note:
        remedy = None if self is Omitted.SET_ID else Remedy.DIRECT
        return Note(self.value.format(named(paths)), remedy)


class _ScannedPath(NamedTuple):
    """One path, on the host and in the view."""

    path: str
    before: Node | None
    after: Node | None
    source: tuple[NoFollowDir, str]
    """Where `after` lies: in the upper layer, or in a folder of the host that was renamed."""
    below: str | None
    """For a folder, the workspace folder that shows through it."""
    merged: bool
    """Whether the folder that holds it is the host's own, neither made anew nor gone."""


class OverlayScan:
    """`run` fills in `entries` and `retimes`. New files go to `copies`."""

    def __init__(self, view: ViewLease, upper: NoFollowDir, host: NoFollowDir, rules: ChangeRules, copies: str) -> None:
        self.entries: list[PathChange] = []
        self.retimes: list[Retime] = []
        self._omitted: dict[Omitted, list[str]] = defaultdict(list)
        self._view, self._marks = view, view.marks
        self._upper, self._host, self._rules, self._copies_path = upper, host, rules, copies
        self._bytes_left = rules.policy.limits.view
        self._copied: dict[tuple[NoFollowDir, int], PathChange] = {}
        self._refreshed: set[str] = set()
        """The git folders whose index was only refreshed."""
        self._staged: set[str] = set()
        """What is staged differently, relative to its repository."""
        self._written_caches: list[_ScannedPath] | None = []
        """Paths named like caches, put off until `_lost` is known. None once they are being judged."""
        self._lost: dict[str, Node] = {}
        """The files and links that were deleted or overwritten, and so may have been moved into a cache."""
        self._kept = 0
        """How many paths with the name of a cache have turned out to be none."""

    def run(self) -> None:
        before, after = node_at(self._host, ""), Node.of(self._upper, "", self._upper.root)
        if before and after and after.mode not in (self._view.root_mode, before.mode):
            self.entries.append(PathChange("", before, after))
        self._scan_folder("", in_upper=True, lower="", on_host=True)
        if self._view.git_layer:
            git_folder = self._view.git_layer[0]
            self._scan_folder(git_folder, in_upper=True, lower=git_folder, on_host=True)
            self._refuse_more_than_state(git_folder)
        self._drop_incidental()

    @property
    def is_empty(self) -> bool:
        return not self.entries

    def _drop_incidental(self) -> None:
        self._judge_caches()
        self._view.caches = tuple(self._omitted[Omitted.CACHE])
        self._drop_database_reads()
        if self.entries and all(
            map(is_trace, self.entries)
        ):  # git may also have written files anew, just as they were.
            self.entries, self.retimes = [], []
        if all(not entry.after and self._is_cache(*entry) for entry in self.entries):
            self._omitted[Omitted.CACHE_REMOVAL] += [entry.path for entry in self.entries[:1]]
            self.entries.clear()
            self._omitted[Omitted.TIME] += [retime.path for retime in self.retimes]

    def notes(self) -> tuple[Note, ...]:
        return tuple(kind.note(paths) for kind, paths in self._omitted.items() if paths and kind.value)

    def _scan_folder(self, path: str, *, in_upper: bool, lower: str | None, on_host: bool) -> None:
        """`lower` is the workspace folder that shows through in the view: the same, a renamed one, or none."""
        if path.count("/") >= MAX_DEPTH:
            raise ChangeError(f"Folders are nested more than {MAX_DEPTH} deep in {named([path[:60]])}.", Remedy.DIRECT)
        upper_names = self._names_in_upper(path) if in_upper else set()
        names = set(upper_names)
        if lower != path:
            names.update(self._host.names(path) if on_host else (), self._host.names(lower) if lower else ())
        for name in sorted(names):
            child = join(path, name)
            before = node_at(self._host, child) if on_host else None
            below = None if lower is None else join(lower, name)
            if name in upper_names:
                after = self._node_in_upper(child)
                source = self._upper, child
                below = self._lower_folder(child, lower, below) if is_folder(after) else None
            else:
                after = node_at(self._host, below) if below else None
                source = self._host, below or ""
                if below and after:
                    self._refuse_hidden(below, after, "move")
            found = _ScannedPath(child, before, after, source, below, lower == path)
            changed_itself = after or (before and found.merged)
            if name in _EMPTY_CACHES and not before and is_folder(after) and not below and not self._upper.names(child):
                self._omitted[Omitted.CACHE].append(child)
            elif self._is_git_bookkeeping(found):
                continue
            elif not (changed_itself and self._is_cache(child, before, after)):
                self._scan_path(found)
            elif after and self._written_caches is not None:
                self._written_caches.append(found)
            else:
                self._omit_cache(found)

    def _names_in_upper(self, path: str) -> set[str]:
        return set(self._upper.names(path))

    def _scan_path(self, found: _ScannedPath) -> None:
        path, before, after, source, below, _ = found
        if after and self._has_new_attributes(path, before, source):
            self._omitted[Omitted.ATTRIBUTES].append(path)
        self._compare(path, before, after, source)
        if is_folder(before) or is_folder(after):
            stays = is_folder(after)
            in_upper = stays and source[0] is self._upper
            self._scan_folder(path, in_upper=in_upper, lower=below if stays else None, on_host=is_folder(before))

    def _refuse_more_than_state(self, git_folder: str) -> None:
        """Outside the workspace, a preview may change only what git keeps for itself."""

        def holder(path: str) -> str:
            """The innermost git folder: a worktree and a submodule have their own."""
            marked = (
                above
                for above in parents(path)
                for name in ("commondir", "objects/pack")
                if self._host.stat(join(above, name))
            )
            return next(marked, git_folder)

        outside = (entry for entry in self.entries if is_outside(entry.path))
        others = [e.path for e in outside if not is_state(e, holder(e.path)) or self._rules.protected(e.path)]
        if others:
            raise ChangeError(f"The command would change {named(others)}, outside the workspace.", Remedy.DIRECT)

    def _is_git_bookkeeping(self, found: _ScannedPath) -> bool:
        """Whether a path is git's own housekeeping. Names are sorted, so `index` is seen before `sharedindex.*`."""
        if git.is_shared_index(found.path):
            return found.path.rpartition("/")[0] in self._refreshed and not (found.before and found.after)
        return found.merged and git.is_monitor_state(found.path)

    def _judge_caches(self) -> None:
        caches, self._written_caches = self._written_caches or [], None
        if not caches:
            return
        self._lost = {path: before for path, before, _ in self.entries if before and not is_folder(before)}
        for cache in caches:
            if not cache.merged:
                self._note_lost(cache.path)
        for cache in caches:
            self._omit_cache(cache)
        self.entries.sort(key=lambda entry: entry.path.split("/"))

    def _note_lost(self, path: str) -> None:
        node = node_at(self._host, path)
        if is_folder(node) and path.count("/") < MAX_DEPTH:
            for name in self._host.names(path):
                self._note_lost(join(path, name))
        elif node:
            self._lost[path] = node

    def _omit_cache(self, found: _ScannedPath) -> None:
        """Leave out a path that is named like a cache, except for the files in it that `_is_content` finds."""
        if is_folder(found.after) and (self._lost or self._staged):
            lists: tuple[list[Any], ...] = (self.entries, self.retimes, *(self._omitted[kind] for kind in Omitted))
            kept, lengths = self._kept, [len(items) for items in lists]
            self._scan_path(found)
            if self._kept > kept:
                return
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]
        elif found.after and not is_folder(found.after) and self._is_content(found, found.after):
            self._kept += 1
            self._scan_path(found)
            return
        self._omitted[Omitted.CACHE if found.after else Omitted.CACHE_REMOVAL].append(found.path)
        if not found.merged:  # Its folder is gone or made anew, and it is lost with that.
            self._scan_path(found._replace(after=None))

    def _is_content(self, found: _ScannedPath, node: Node) -> bool:
        """Whether the command staged a file, or moved it here: unchanged, or with the tracked cache that it lay in."""
        names = found.path.split("/")
        if any("/".join(names[start:]) in self._staged for start in range(len(names))):
            return True
        if self._name_in_cache(found.path) in self._lost_from_tracked_caches:
            return True
        origins = {path for key in _move_keys(found.path, node) for path in self._lost_by_key.get(key, ())}
        if origins and node.kind is NodeType.FILE:
            return content.digest(self._open(found.source)) in map(self._digest_on_host, origins)
        return any(self._lost[path].content == node.content for path in origins)

    @cached_property
    def _lost_by_key(self) -> dict[tuple[object, ...], list[str]]:
        found = defaultdict(list)
        for path, node in self._lost.items():
            for key in _move_keys(path, node):
                found[key].append(path)
        return found

    @cached_property
    def _lost_from_tracked_caches(self) -> set[str]:
        rules = self._rules
        return {self._name_in_cache(path) for path in self._lost if rules.is_cache(path, False) and rules.tracked(path)}

    def _name_in_cache(self, path: str) -> str:
        """A path from its outermost cache folder on, which moving the folders above does not change."""
        outermost = min(
            (folder for folder in parents(path) if self._rules.is_cache(folder, True)), key=len, default=path
        )
        return path[outermost.rfind("/") + 1 :]

    def _drop_database_reads(self) -> None:
        entries = {entry.path: entry for entry in self.entries}
        for database in {sqlite.database_of(path) for path in entries if path.endswith(sqlite.SIDE_FILES)}:
            unit = [entries[path] for end in ("", *sqlite.SIDE_FILES) if (path := database + end) in entries]
            if self._holds_the_same_data(database, {entry.path: entry for entry in unit}):
                for entry in unit:
                    del entries[entry.path]
                checkpointed = any(entry.before and not entry.path.endswith(sqlite.SHM) for entry in unit)
                if checkpointed and not open_files.holders(self._host, [database]):
                    self._omitted[Omitted.CHECKPOINT].append(database)
                self.retimes = [retime for retime in self.retimes if sqlite.database_of(retime.path) != database]
        self.entries = list(entries.values())

    def _holds_the_same_data(self, database: str, unit: dict[str, PathChange]) -> bool:
        log = database + sqlite.WAL
        if database + sqlite.JOURNAL in unit or not all(is_file(n) for _, *nodes in unit.values() for n in nodes if n):
            return False
        if (own := unit.get(database)) and not (own.before and own.after and own.before.mode == own.after.mode):
            return False
        with ExitStack() as stack, suppress(*ABSENT, PermissionError):

            def opened(path: str, *, in_view: bool) -> int:
                changed = in_view and path in unit
                fd = content.open_saved(content.saved(self._copies_path, path)) if changed else self._host.open(path)
                stack.callback(os.close, fd)
                return fd

            old_log = node_at(self._host, log)
            new_log = unit[log].after if log in unit else old_log
            return sqlite.same_pages(
                opened(database, in_view=False),
                opened(log, in_view=False) if old_log else None,
                opened(database, in_view=True),
                opened(log, in_view=True) if new_log else None,
                at_any_commit=old_log is not None and old_log.ctime > self._view.started,
            )
        return False

    def _node_in_upper(self, path: str) -> Node | None:
        status = self._upper.stat(path)
        if status is None or is_deletion(status):
            return None
        return Node.of(self._upper, path, status)

    def _lower_folder(self, path: str, parent: str | None, same_name: str | None) -> str | None:
        """The workspace folder that a folder of the upper layer is merged with."""
        folder = self._upper.inside(path)
        if system.is_opaque(folder, self._marks):
            return None
        lower = same_name
        redirect = system.attribute(folder, self._marks + "redirect") if self._marks == TRUSTED_MARKS else None
        if redirect is not None:
            origin = os.fsdecode(redirect)
            if is_outside(path):
                raise ChangeError(f"The command would move {named([path])}, outside the workspace.", Remedy.DIRECT)
            lower = origin[1:] if origin.startswith("/") else None if parent is None else join(parent, origin)
        return lower if lower and is_folder(node_at(self._host, lower)) else None

    def _is_cache(self, path: str, before: Node | None, after: Node | None) -> bool:
        named_so = all(self._rules.is_cache(path, is_folder(node)) for node in (before, after) if node)
        return named_so and not self._rules.tracked(path)

    def _has_new_attributes(self, path: str, before: Node | None, source: tuple[NoFollowDir, str]) -> bool:
        found = system.user_attributes(source[0].at(source[1]))
        found = {name: value for name, value in found.items() if not name.startswith(USER_MARKS)}
        if found and not before:  # What is new inherits its access lists when it is applied, too.
            above = next(folder for folder in (*parents(path), "") if is_folder(node_at(self._host, folder)))
            if "system.posix_acl_default" in system.attribute_names(self._host.inside(above)):
                return any(name.startswith("user.") for name in found)
        return bool(found) and not (before and found.items() <= system.user_attributes(self._host.at(path)).items())

    def _compare(self, path: str, before: Node | None, after: Node | None, source: tuple[NoFollowDir, str]) -> None:
        if after and after.kind is NodeType.SPECIAL:
            self._omitted[Omitted.SPECIAL].append(path)
            after = None
        if after and after.kind is NodeType.FILE:
            if before and before.kind is NodeType.FILE and before.size == after.size:
                before = before._replace(content=self._digest_on_host(path))
                after = after._replace(content=content.digest(self._open(source)))
            same = before is not None and before.kind is NodeType.FILE and before.content == after.content != ""
            if after.mode & _SET_ID and not (before and same and before.mode == after.mode):
                self._omitted[Omitted.SET_ID].append(path)
                after = after._replace(mode=after.mode & ~_SET_ID)
            if before and same and before.mode == after.mode:
                return self._unchanged(path, before, after)
            if git.is_index(path) and self._only_refreshed(path, before, after, source):
                return None
        elif (before and (before.kind, before.mode, before.content)) == (
            after and (after.kind, after.mode, after.content)
        ):
            return None
        if before:
            self._refuse_hidden(path, before, "change" if after else "delete")
        if len(self.entries) >= MAX_ENTRIES:
            raise ChangeError(f"A preview can hold {MAX_ENTRIES:,} changes, and this has more.", Remedy.DIRECT)
        if after and after.kind is NodeType.FILE:
            after = self._copy(path, after, source)
            if is_file(before) and git.is_index(path):
                remember_index(self._host, self._copies, path)
        return self.entries.append(PathChange(path, before, after))

    def _unchanged(self, path: str, before: Node, after: Node) -> None:
        if before.gid != after.gid:
            self._omitted[Omitted.OWNER].append(path)
        if (
            before.mtime != after.mtime
            and before.links == 1
            and not (git.in_git_folder(path) or self._rules.protected(path))
        ):
            self.retimes.append(Retime(path, before.size, before.mtime, after.mtime))

    def _only_refreshed(self, path: str, before: Node | None, after: Node, source: tuple[NoFollowDir, str]) -> bool:
        if before and not is_file(before):
            return False
        folder = path.rpartition("/")[0]

        def on_host(name: str) -> bytes:
            return content.read_up_to(self._host.open(join(folder, name)), git.MAX_INDEX)

        def in_view(name: str) -> bytes:
            tree, index = source
            place = join(index.rpartition("/")[0], name)
            return content.read_up_to(self._open((tree, place)), git.MAX_INDEX) if tree.stat(place) else on_host(name)

        staged = git.staged_difference(on_host if before else None, in_view)
        if staged and b"" not in staged:
            self._staged.update(map(os.fsdecode, staged))
        # git writes its index anew, so the mode follows the umask. Only the same bytes with a new mode are a chmod.
        if staged == set() and not (before and before.content == after.content != ""):
            self._refreshed.add(folder)
        return folder in self._refreshed

    def _refuse_hidden(self, path: str, node: Node, verb: str) -> None:
        masked = self._rules.absolute(path) in self._view.masked
        if masked or (node.kind is not NodeType.LINK and self._rules.hidden(path, is_folder(node))):
            raise ChangeError(f"The command would {verb} {named([path])}, which is hidden and must stay as it is.")

    def _digest_on_host(self, path: str) -> str:
        try:
            return content.digest(self._host.open(path))
        except PermissionError:
            return ""

    def _open(self, source: tuple[NoFollowDir, str]) -> int:
        tree, path = source
        return tree.open(path, force=tree is self._upper)

    def _copy(self, path: str, node: Node, source: tuple[NoFollowDir, str]) -> Node:
        target = content.saved(self._copies, path)
        first = self._copied.get((source[0], node.inode))
        if first and first.after:
            os.link(content.saved(self._copies, first.path), target)
            return first.after
        fd = self._open(source)
        self._bytes_left -= os.fstat(fd).st_blocks * 512
        if self._bytes_left < 0:
            os.close(fd)
            limit = size(self._rules.policy.limits.view)
            raise ChangeError(f"The changes are larger than the {limit} of `limits.view`.", Remedy.DIRECT)
        length, digest = content.copy(fd, target)
        node = node._replace(size=length, content=digest)
        if node.links > 1:
            self._copied[source[0], node.inode] = PathChange(path, None, node)
        return node

    @cached_property
    def _copies(self) -> str:
        os.makedirs(self._copies_path, mode=0o700)
        return self._copies_path


def _move_keys(path: str, node: Node) -> list[tuple[object, ...]]:
    """Keys that a file shares with its moved self: it keeps its name or its time. An empty one must keep its name."""
    by_name = node.kind, node.size, path.rpartition("/")[2]
    return [by_name, (node.kind, node.size, node.mtime)] if node.size else [by_name]
