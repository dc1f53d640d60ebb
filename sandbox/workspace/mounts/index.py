"""A picture of the entries that matter in some folders, kept current without scanning them again.

Whatever happened before `refresh` is in the picture after it. Inotify tells us what to look at. A folder that cannot be
watched is checked by its times at each refresh instead, and when events are lost everything is scanned anew.
"""

import errno
import math
import os
import stat
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from sandbox.fs import linux
from sandbox.fs.linux import Inotify
from sandbox.fs.paths import beneath, covered, outermost, status
from sandbox.workspace.mounts.prefilter import RulePrefilter

_COARSEST_CLOCK = 2_000_000_000
"""Nanoseconds. A folder changed more recently than this can change again and keep its times."""

MAX_PATH_BYTES = 3500
"""The longest path of a folder that is scanned. The rest of the kernel's 4,096 is for a name and a backend's root."""


class EntryType(Enum):
    FILE = auto()
    FOLDER = auto()
    LINK = auto()
    SPECIAL = auto()
    """A socket, a FIFO or a device."""
    SEALED = auto()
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
    born: set[str] = field(default_factory=set)
    """Those of `moved` that did not exist before."""
    remarked: bool = False
    """Whether `Tree.marked` changed, or a file with several names appeared."""
    exact: bool = True
    """False if there may be more than the sets hold."""


class Observation:
    """`touched` is filled when its block ends."""

    def __init__(self) -> None:
        self.touched: tuple[str, ...] | None = None
        """Relative paths, or None if they could not be observed. What happens inside a dependency is not seen."""
        self._paths: set[str] = set()
        self._born: set[str] = set()
        self._exact = True

    def add(self, news: FileEvents) -> None:
        self._born |= news.born - self._paths
        self._paths |= news.moved | news.written
        self._exact &= news.exact

    def lose(self) -> None:
        self._exact = False

    def end(self, workspace: str, exact: bool) -> None:
        if self._exact and exact:
            inside = workspace + "/"
            lasting = (path for path in self._paths if path not in self._born or os.path.lexists(path))
            self.touched = tuple(sorted(path[len(inside) :] for path in lasting if path.startswith(inside)))


@dataclass(slots=True)
class _Folder:
    suspect: bool
    """Whether a rule may match any name in it."""
    hidden: bool
    """Whether it is hidden whole. Then only its links, and its files that have other names, are marked."""
    watch: int | None
    times: tuple[int, ...] | None = None
    folders: set[str] = field(default_factory=set)
    marks: set[str] = field(default_factory=set)


class WatchedIndex:
    """Not thread-safe. Roots are resolved folders, and none lies in another."""

    def __init__(
        self, roots: Iterable[str], sieve: RulePrefilter, inotify: Inotify | None, most: float = math.inf
    ) -> None:
        self.roots = tuple(roots)
        self.marked: dict[str, EntryType] = {}
        self.room = most
        """How many more entries may be scanned. Below zero, the picture is incomplete."""
        self.link_changes = 0
        """Grows whenever a file with several names may have appeared."""
        self._linked_inodes: set[int] = set()
        self._sieve, self._inotify = sieve, inotify
        self._remote = linux.remote_mounts() if inotify else frozenset()
        self._folders: dict[str, _Folder] = {}
        self._watches: dict[int, str] = {}
        self._unwatched: dict[str, _Folder] = {}
        self.rescan()

    @property
    def exact(self) -> bool:
        """Whether inotify covers every folder."""
        return not self._unwatched

    def watches(self, folder: str) -> bool:
        return folder in self._folders and folder not in self._unwatched

    def holds(self, folder: str) -> bool:
        return folder in self._folders

    def names_of(self, inodes: set[int]) -> list[str]:
        """It takes a walk: no file knows its own names."""
        return [path for folder in self._folders for path in _entries_among(folder, inodes)]

    def rescan(self) -> None:
        self.clear()
        self.link_changes += 1
        for root in self.roots:
            self._scan(root, True, None)

    def clear(self) -> None:
        for root in self.roots:
            self._drop(root)

    def refresh(self) -> FileEvents | None:
        """None if nothing happened."""
        inotify = self._inotify
        pending = inotify is not None and inotify.pending()
        if not pending and not self._unwatched:
            return None
        news, before = FileEvents(exact=self.exact), dict(self.marked)
        stale = self._read(inotify, news) if inotify and pending else set()
        if stale is None:
            news.exact = False
            self.rescan()
        else:
            for path in stale:
                self._drop(path)
            for path in stale:
                self._look(path, news)
            for path, folder in list(self._unwatched.items()):
                if self._unwatched.get(path) is folder and (folder.times is None or folder.times != _times(path)):
                    self._relist(path, folder)
        news.remarked = self._follow_hard_links() or self.marked != before
        news.exact &= self.exact
        return news

    def _follow_hard_links(self) -> bool:
        """A new name of a file is announced only where it appears, so look for the old one in the hidden folders."""
        inodes, self._linked_inodes = self._linked_inodes, set()
        if not inodes:
            return False
        self.link_changes += 1
        for path, folder in self._folders.items():
            for name in _entries_among(path, inodes) if folder.hidden else ():
                self._add(folder, name, EntryType.FILE, False)
        return True

    def _note_new(self, paths: Iterable[str]) -> None:
        self._linked_inodes.update(filter(None, map(_inode_if_linked, paths)))

    def _read(self, inotify: Inotify, news: FileEvents) -> set[str] | None:
        """The paths to look at again, or None if events were lost."""
        stale, lost = set(), False
        for watch, mask, name in inotify.events():
            lost |= bool(mask & (linux.OVERFLOW | linux.UNMOUNT))
            if watch not in self._watches:
                continue
            path = f"{self._watches[watch]}/{name}" if name else self._watches[watch]
            if mask & linux.STRUCTURE:
                if mask & linux.CREATE and path not in news.moved:
                    news.born.add(path)
                news.moved.add(path)
                stale.add(path)
            elif name:
                news.written.add(path)
                if mask & linux.IS_FOLDER and (
                    self.marked.get(path) is EntryType.SEALED or not os.access(path, os.R_OK)
                ):
                    stale.add(path)
        return None if lost else set(outermost(stale) if len(stale) > 1 else stale)

    def _look(self, path: str, news: FileEvents | None) -> None:
        above, name = os.path.split(path)
        folder = self._folders.get(above)
        if folder and (kind := kind_of(path)):
            suspect = folder.suspect or bool(self._sieve.suspects(above, (name,)))
            self._note_new((path,))
            if self._add(folder, path, kind, suspect):
                self._scan(path, suspect, news)

    def _add(self, folder: _Folder, path: str, kind: EntryType, suspect: bool) -> bool:
        """Mark an entry if it matters, and say whether it is a folder to scan."""
        if kind is EntryType.FOLDER and len(os.fsencode(path)) > MAX_PATH_BYTES:
            kind = EntryType.TOO_DEEP
        marked = kind in (EntryType.SPECIAL, EntryType.TOO_DEEP)
        if folder.hidden:
            marked = kind is EntryType.LINK or (kind is EntryType.FILE and _inode_if_linked(path) is not None)
        elif kind is EntryType.LINK and (suspect or beneath(path, self.marked)):
            marked = self._sieve.matters(path, False, link=True) or self._sieve.matters(path, True)
        elif suspect and not marked:
            marked = self._sieve.matters(path, kind is EntryType.FOLDER)
        if marked:
            self.marked[path] = kind
            folder.marks.add(path)
        if kind is not EntryType.FOLDER:
            return False
        folder.folders.add(path)
        return self._sieve.enters(path)

    def _scan(self, top: str, suspect: bool, news: FileEvents | None) -> None:
        work = [(top, suspect)]
        while work and self.room >= 0:
            path, suspect = work.pop()
            above = self._folders.get(os.path.dirname(path))
            hidden = bool(above and above.hidden) or (path in self.marked and self._sieve.hides_whole(path))
            if hidden and self.room != math.inf:  # It must not use up the room that the rest needs.
                continue
            suspect = hidden or (suspect and self._sieve.suspects_all_in(path))
            folder = self._folders[path] = _Folder(suspect, hidden, self._watch(path))
            if folder.watch is None:
                self._unwatched[path] = folder
            work += self._list(path, folder, news)

    def _list(self, path: str, folder: _Folder, news: FileEvents | None) -> list[tuple[str, bool]]:
        """Sift a folder's entries, and return the folders to scan next."""
        if folder.watch is None:
            times = _times(path)
            folder.times = times if times and time.time_ns() - times[-1] > _COARSEST_CLOCK else None
        try:
            with os.scandir(path) as listing:
                entries = list(listing)
        except OSError as error:
            self._unlisted(path, error)
            return []
        self.room -= len(entries)
        if news:
            news.written.update(entry.path for entry in entries)
            self._note_new(entry.path for entry in entries)
        names = [entry.name for entry in entries]
        suspects = set(names if folder.suspect else self._sieve.suspects(path, names))
        found = []
        for entry in [e for e in entries if not e.is_file(follow_symlinks=False) or (suspects and e.name in suspects)]:
            suspect = entry.name in suspects
            if self._add(folder, entry.path, _kind(entry), suspect):
                found.append((entry.path, suspect))
        return found

    def _relist(self, path: str, folder: _Folder) -> None:
        known, unreported = folder.folders, FileEvents()  # What a listing shows need not have been written.
        if self.marked.get(path) is EntryType.SEALED and (above := self._folders.get(os.path.dirname(path))):
            above.times = None  # it may be open again, and only its parent can say what it is then
        for mark in folder.marks:
            self.marked.pop(mark, None)
        folder.folders, folder.marks = set(), set()
        found = self._list(path, folder, unreported)
        for gone in known - {inner for inner, _ in found}:
            self._forget(gone)
        for inner, suspect in found:
            if inner not in self._unwatched or not os.access(inner, os.R_OK):
                self._forget(inner)  # a watch cannot tell us that its folder was replaced
                self._scan(inner, suspect, unreported)

    def _unlisted(self, path: str, error: OSError) -> None:
        if error.errno in (errno.ENOENT, errno.ENOTDIR):
            return
        if not isinstance(error, PermissionError):
            raise error
        found, above = status(path), self._folders.get(os.path.dirname(path))
        if above and found and (found.st_uid == os.getuid() or os.access(path, os.X_OK)):
            self.marked[path] = EntryType.SEALED
            above.marks.add(path)
        if above and above.watch is not None:  # its parent's watch tells us when its mode changes
            self._forget(path)

    def _watch(self, path: str) -> int | None:
        if self._inotify is None or (self._remote and covered(path, self._remote)):
            return None
        watch = self._inotify.watch(path)
        if watch is None or watch in self._watches:  # a bind mount shows one folder at two paths
            return None
        self._watches[watch] = path
        return watch

    def _drop(self, path: str) -> None:
        self.marked.pop(path, None)
        if above := self._folders.get(os.path.dirname(path)):
            above.marks.discard(path)
            above.folders.discard(path)
        self._forget(path)

    def _forget(self, top: str) -> None:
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
    return (
        EntryType.FILE
        if entry.is_file(follow_symlinks=False)
        else EntryType.LINK
        if entry.is_symlink()
        else EntryType.SPECIAL
    )


def _inode_if_linked(path: str) -> int | None:
    found = status(path)
    return found.st_ino if found and stat.S_ISREG(found.st_mode) and found.st_nlink > 1 else None


def _entries_among(folder: str, inodes: set[int]) -> list[str]:
    try:
        with os.scandir(folder) as listing:
            return [entry.path for entry in listing if entry.inode() in inodes]
    except OSError:
        return []


def _times(path: str) -> tuple[int, ...] | None:
    return (found.st_ino, found.st_mtime_ns, found.st_ctime_ns) if (found := status(path)) else None
