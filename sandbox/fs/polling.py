"""Tells what changed in some folders by listing them again, where the kernel cannot say so in time.

The libraries for macOS use FSEvents, and nothing tells its reader that all earlier changes have arrived: Watchman's
manual ("Query Synchronization") reports events that come after both a marker file's and `FSEventStreamFlushSync`. A
call must see what was saved before it began, or a new secret would have no mask. So each call would have to look for
itself all the same, which costs one `lstat` an entry. kqueue is in time, but takes a descriptor for every file.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import count

_Listing = dict[str, tuple[int, ...]]
"""By name: the inode, the mode and, but for a folder, the size and the times."""


class FolderPoller:
    """It is used as `linux.Inotify` is. What comes and goes between two looks is not reported."""

    STRUCTURE, CREATE, IS_FOLDER, LOST = 1, 2, 4, 8
    descriptor = -1
    """There is none to wait on."""
    ran_out = False
    MAX_SHARE = 1.0

    def __init__(self) -> None:
        self._folders: dict[int, tuple[str, _Listing]] = {}
        self._numbers = count()
        self._queue: list[tuple[int, int, str]] = []

    @classmethod
    def open(cls) -> "FolderPoller | None":
        return cls()

    def watch(self, folder: str) -> int | None:
        self._folders[watch := next(self._numbers)] = folder, _listing(folder)
        return watch

    def forget(self, watch: int) -> None:
        del self._folders[watch]

    def pending(self) -> bool:
        for watch, (folder, before) in self._folders.items():
            if (now := _listing(folder)) != before:
                self._folders[watch] = folder, now
                self._queue += ((watch, mask, name) for mask, name in self._differences(before, now))
        return bool(self._queue)

    def events(self) -> Iterator[tuple[int, int, str]]:
        """Watch, mask and name of what `pending` found."""
        found, self._queue = self._queue, []
        return iter(found)

    def close(self) -> None:
        self._folders.clear()

    def _differences(self, before: _Listing, now: _Listing) -> Iterator[tuple[int, str]]:
        yield from ((self.STRUCTURE, name) for name in before.keys() - now.keys())
        for name, entry in now.items():
            if (old := before.get(name)) == entry:
                continue
            if old is None or old[0] != entry[0] or stat.S_IFMT(old[1]) != stat.S_IFMT(entry[1]):
                yield self.STRUCTURE | (0 if old else self.CREATE), name
            yield self.IS_FOLDER if stat.S_ISDIR(entry[1]) else 0, name


def _listing(folder: str) -> _Listing:
    """Empty if the folder cannot be listed. The one above it reports why."""
    found: _Listing = {}
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            try:
                status = entry.stat(follow_symlinks=False)
            except OSError:  # Its name is reported all the same, since a rule may hide it.
                found[entry.name] = 0, 0
                continue
            content = () if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            found[entry.name] = status.st_ino, status.st_mode, *content
    return found
