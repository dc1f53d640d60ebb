"""An index of the few entries in some folders that may need a mount, kept current without scanning them again.

Theory of operation. One scan visits every folder that the prefilter enters, and **marks** each entry that a rule may
match, that belongs to git, or that is a socket, FIFO or device. Names are compared first: only a **candidate**, whose
name or folder fits some rule, is put to the policy itself.

The invariant is that whatever happened before `refresh` is in the index after it:

- Each folder is watched before it is listed, so a change is either in the listing or in the queue of events.
- An event only says where to look. That path is dropped from the index and read again, so their order does not matter.
- A folder that cannot be watched is polled instead: each refresh lists it again if its stamp has changed.
- When the kernel has lost events, everything is scanned anew.

On macOS, a `FolderPoller` stands in for inotify.
"""

import errno
import math
import os
import stat
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from sandbox.fs import system
from sandbox.fs.files import Stamp, stamp
from sandbox.fs.paths import beneath, covered, outermost, status
from sandbox.fs.system import FolderWatcher
from sandbox.workspace.mounts.prefilter import RulePrefilter

_COARSEST_CLOCK = 2_000_000_000
"""Nanoseconds. A folder changed more recently than this can change again and keep its times."""


class EntryType(Enum):
    FILE = auto()
    FOLDER = auto()
    LINK = auto()
    SPECIAL = auto()
    """A socket, a FIFO or a device."""
    UNLISTABLE = auto()
    """A folder that we cannot list, although a lane could get into it."""
    TOO_DEEP = auto()
    """A folder in which nothing could be named to the kernel, or mounted."""


_KINDS = {stat.S_IFREG: EntryType.FILE, stat.S_IFDIR: EntryType.FOLDER, stat.S_IFLNK: EntryType.LINK}


def kind_of(path: str) -> EntryType | None:
    return _KINDS.get(stat.S_IFMT(found.st_mode), EntryType.SPECIAL) if (found := status(path)) else None


@dataclass(slots=True)
class FileEvents:
    """What one refresh learned."""

    moved: set[str] = field(default_factory=set)
    """Paths that were created, removed or renamed."""
    written: set[str] = field(default_factory=set)
    """Paths whose content or mode changed, and all that new folders held."""
    created: set[str] = field(default_factory=set)
    """Those of `moved` that did not exist before."""
    marks_changed: bool = False
    """Whether `WatchedIndex.marked` changed, or a file with several names appeared."""
    exact: bool = True
    """False if the sets may be incomplete, because events were lost or some folder is only polled."""

    def may_include(self, path: str) -> bool:
        """Whether the path may have been written, or have arrived by itself or with a folder."""
        return not self.exact or path in self.written or covered(path, self.moved)


class Observation:
    """Which paths in the workspace changed during a stretch of time. `end` fills in `touched`."""

    def __init__(self) -> None:
        self.touched: tuple[str, ...] | None = None
        """Relative paths, or None if they could not be observed. What happens inside a dependency is not seen."""
        self._paths: set[str] = set()
        self._created: set[str] = set()
        self._exact = True

    def add(self, events: FileEvents) -> None:
        self._created |= events.created - self._paths
        self._paths |= events.moved | events.written
        self._exact &= events.exact

    def mark_incomplete(self) -> None:
        self._exact = False

    def end(self, workspace: str, exact: bool) -> None:
        """A path that was created and removed again does not count."""
        if self._exact and exact:
            inside = workspace + "/"
            lasting = (path for path in self._paths if path not in self._created or os.path.lexists(path))
            self.touched = tuple(sorted(path[len(inside) :] for path in lasting if path.startswith(inside)))


@dataclass(slots=True)
class _IndexedFolder:
    candidate: bool
    """Whether a rule may match any name in it."""
    hidden: bool
    """Whether it is hidden whole. Then only its links, and its files that have other names, are marked."""
    watch: int | None
    stamp: Stamp | None = None
    """Of a polled folder when it was last listed. None if it must be listed again in any case."""
    folders: set[str] = field(default_factory=set)
    marks: set[str] = field(default_factory=set)


class WatchedIndex:
    """Empty until `rescan`. Roots are resolved folders, and none lies in another. Not thread-safe."""

    def __init__(
        self,
        roots: Iterable[str],
        prefilter: RulePrefilter,
        inotify: FolderWatcher | None,
        max_entries: float = math.inf,
    ) -> None:
        self.roots = tuple(roots)
        self.marked: dict[str, EntryType] = {}
        self.entries_left = max_entries
        """How many more entries may be scanned. Below zero, the index is incomplete."""
        self.link_changes = 0
        """Grows whenever a file with several names may have appeared."""
        self._linked_inodes: set[int] = set()
        self._prefilter, self._inotify = prefilter, inotify
        self._remote: frozenset[str] = frozenset()
        self._folders: dict[str, _IndexedFolder] = {}
        self._watches: dict[int, str] = {}
        self._unwatched: dict[str, _IndexedFolder] = {}

    @property
    def exact(self) -> bool:
        """Whether inotify covers every folder."""
        return not self._unwatched

    def watches(self, folder: str) -> bool:
        return folder in self._folders and folder not in self._unwatched

    def holds(self, folder: str) -> bool:
        return folder in self._folders

    def names_of(self, inodes: set[int]) -> list[str]:
        """Every indexed path that has one of these inodes. This lists each folder, so it is slow."""
        return [path for folder in self._folders for path in _entries_with_inodes(folder, inodes)]

    def rescan(self) -> None:
        self.clear()
        if self._inotify:
            self._remote = system.remote_mounts()
        self.link_changes += 1
        for root in self.roots:
            self._scan(root, True, None)

    def clear(self) -> None:
        for root in self.roots:
            self._drop(root)

    def refresh(self) -> FileEvents | None:
        """Bring the index up to date, and return what changed. None if nothing did."""
        inotify = self._inotify
        pending = inotify is not None and inotify.pending()
        if not pending and not self._unwatched:
            return None
        events, before = FileEvents(exact=self.exact), dict(self.marked)
        stale = self._read_events(inotify, events) if inotify and pending else set()
        if stale is None:
            events.exact = False
            self.rescan()
        else:
            for path in stale:
                self._drop(path)
            for path in stale:
                self._reindex(path, events)
            for path, folder in list(self._unwatched.items()):
                if self._unwatched.get(path) is folder and _may_have_changed(path, folder):
                    self._relist(path, folder)
        events.marks_changed = self._follow_hard_links() or self.marked != before
        events.exact &= self.exact
        return events

    def _follow_hard_links(self) -> bool:
        """Mark the files in hidden folders that have gained a name elsewhere. Returns whether any file gained one.

        inotify reports a hard link only in the folder of the new name, so the old one has to be searched for.
        """
        inodes, self._linked_inodes = self._linked_inodes, set()
        if not inodes:
            return False
        self.link_changes += 1
        for path, folder in self._folders.items():
            for name in _entries_with_inodes(path, inodes) if folder.hidden else ():
                self._add(folder, name, EntryType.FILE, False)
        return True

    def _remember_hard_links(self, paths: Iterable[str]) -> None:
        self._linked_inodes.update(filter(None, map(_inode_if_linked, paths)))

    def _read_events(self, inotify: FolderWatcher, events: FileEvents) -> set[str] | None:
        """The paths to look at again, or None if events were lost."""
        stale, lost = set(), False
        for watch, mask, name in inotify.events():
            lost |= bool(mask & inotify.LOST)
            if watch not in self._watches:
                continue
            path = f"{self._watches[watch]}/{name}" if name else self._watches[watch]
            if mask & inotify.STRUCTURE:
                if mask & inotify.CREATE and path not in events.moved:
                    events.created.add(path)
                events.moved.add(path)
                stale.add(path)
            elif name:
                events.written.add(path)
                if mask & inotify.IS_FOLDER and (
                    self.marked.get(path) is EntryType.UNLISTABLE or not os.access(path, os.R_OK)
                ):
                    stale.add(path)
        return None if lost else set(outermost(stale) if len(stale) > 1 else stale)

    def _reindex(self, path: str, events: FileEvents | None) -> None:
        above, name = os.path.split(path)
        folder = self._folders.get(above)
        if folder and (kind := kind_of(path)):
            candidate = folder.candidate or bool(self._prefilter.candidate_names(above, (name,)))
            self._remember_hard_links((path,))
            if self._add(folder, path, kind, candidate):
                self._scan(path, candidate, events)

    def _add(self, folder: _IndexedFolder, path: str, kind: EntryType, candidate: bool) -> bool:
        """Mark an entry if it matters, and say whether it is a folder to scan."""
        if kind is EntryType.FOLDER and len(os.fsencode(path)) > system.MAX_FOLDER_PATH:
            kind = EntryType.TOO_DEEP
        marked = kind in (EntryType.SPECIAL, EntryType.TOO_DEEP)
        if folder.hidden:
            marked = kind is EntryType.LINK or (kind is EntryType.FILE and _inode_if_linked(path) is not None)
        elif kind is EntryType.LINK and (candidate or beneath(path, self.marked)):
            marked = self._prefilter.matters(path, False, link=True) or self._prefilter.matters(path, True)
        elif candidate and not marked:
            marked = self._prefilter.matters(path, kind is EntryType.FOLDER)
        if marked:
            self.marked[path] = kind
            folder.marks.add(path)
        if kind is not EntryType.FOLDER:
            return False
        folder.folders.add(path)
        return self._prefilter.enters(path)

    def _scan(self, top: str, candidate: bool, events: FileEvents | None) -> None:
        work = [(top, candidate)]
        while work and self.entries_left >= 0:
            path, candidate = work.pop()
            above = self._folders.get(os.path.dirname(path))
            hidden = bool(above and above.hidden) or (path in self.marked and self._prefilter.hides_whole(path))
            if hidden and self.entries_left != math.inf:  # A bounded scan saves its entries for what is shown.
                continue
            candidate = hidden or (candidate and self._prefilter.all_are_candidates(path))
            folder = self._folders[path] = _IndexedFolder(candidate, hidden, self._watch(path))
            if folder.watch is None:
                self._unwatched[path] = folder
            work += self._list(path, folder, events)

    def _list(self, path: str, folder: _IndexedFolder, events: FileEvents | None) -> list[tuple[str, bool]]:
        """Mark those of a folder's entries that matter. Returns its subfolders, and whether each is a candidate."""
        if folder.watch is None:
            now = stamp(path, follow=False)
            folder.stamp = now if now and time.time_ns() - now.ctime_ns > _COARSEST_CLOCK else None
        try:
            with os.scandir(path) as listing:
                entries = list(listing)
        except OSError as error:
            self._listing_failed(path, error)
            return []
        self.entries_left -= len(entries)
        if events:
            events.written.update(entry.path for entry in entries)
            self._remember_hard_links(entry.path for entry in entries)
        names = [entry.name for entry in entries]
        candidates = set(names if folder.candidate else self._prefilter.candidate_names(path, names))
        found = []
        for entry in [
            e for e in entries if not e.is_file(follow_symlinks=False) or (candidates and e.name in candidates)
        ]:
            candidate = entry.name in candidates
            if self._add(folder, entry.path, _kind(entry), candidate):
                found.append((entry.path, candidate))
        return found

    def _relist(self, path: str, folder: _IndexedFolder) -> None:
        """List a polled folder again, and scan its new subfolders."""
        known, unreported = folder.folders, FileEvents()  # What a listing shows need not have been written.
        if self.marked.get(path) is EntryType.UNLISTABLE and (above := self._folders.get(os.path.dirname(path))):
            above.stamp = None  # it may be open again, and only its parent can say what it is then
        for mark in folder.marks:
            self.marked.pop(mark, None)
        folder.folders, folder.marks = set(), set()
        found = self._list(path, folder, unreported)
        for gone in known - {inner for inner, _ in found}:
            self._drop_contents(gone)
        for inner, candidate in found:
            if inner not in self._unwatched or not os.access(inner, os.R_OK):
                self._drop_contents(inner)  # a watch cannot tell us that its folder was replaced
                self._scan(inner, candidate, unreported)

    def _listing_failed(self, path: str, error: OSError) -> None:
        """A folder that a lane could enter, or open with chmod, is marked so that it gets hidden."""
        if error.errno in (errno.ENOENT, errno.ENOTDIR):
            return
        if not isinstance(error, PermissionError):
            raise error
        found, above = status(path), self._folders.get(os.path.dirname(path))
        if above and found and (found.st_uid == os.getuid() or os.access(path, os.X_OK)):
            self.marked[path] = EntryType.UNLISTABLE
            above.marks.add(path)
        if above and above.watch is not None:  # its parent's watch tells us when its mode changes
            self._drop_contents(path)

    def _watch(self, path: str) -> int | None:
        if self._inotify is None or (self._remote and covered(path, self._remote)):
            return None
        watch = self._inotify.watch(path)
        if watch is None or watch in self._watches:  # a bind mount shows one folder at two paths
            return None
        self._watches[watch] = path
        return watch

    def _drop(self, path: str) -> None:
        """Remove an entry from the index, with all that is beneath it."""
        self.marked.pop(path, None)
        if above := self._folders.get(os.path.dirname(path)):
            above.marks.discard(path)
            above.folders.discard(path)
        self._drop_contents(path)

    def _drop_contents(self, top: str) -> None:
        work = [top]
        while work:
            path = work.pop()
            if folder := self._folders.pop(path, None):
                work += folder.folders
                self._unwatched.pop(path, None)
                for mark in folder.marks:
                    self.marked.pop(mark, None)
                if self._inotify and folder.watch is not None:
                    self._inotify.forget(folder.watch)
                    del self._watches[folder.watch]


def _kind(entry: os.DirEntry[str]) -> EntryType:
    if entry.is_dir(follow_symlinks=False):
        return EntryType.FOLDER
    if entry.is_file(follow_symlinks=False):
        return EntryType.FILE
    return EntryType.LINK if entry.is_symlink() else EntryType.SPECIAL


def _inode_if_linked(path: str) -> int | None:
    found = status(path)
    return found.st_ino if found and stat.S_ISREG(found.st_mode) and found.st_nlink > 1 else None


def _entries_with_inodes(folder: str, inodes: set[int]) -> list[str]:
    try:
        with os.scandir(folder) as listing:
            return [entry.path for entry in listing if entry.inode() in inodes]
    except OSError:
        return []


def _may_have_changed(path: str, folder: _IndexedFolder) -> bool:
    return folder.stamp is None or folder.stamp != stamp(path, follow=False)
