"""Watches folders on macOS. The watchfiles library says when to look, and listing them again says what has changed.

watchfiles uses FSEvents, and nothing tells its reader that all earlier changes have arrived: Watchman's manual ("Query
Synchronization") reports events that come after both a marker file's and `FSEventStreamFlushSync`. That will do between
calls. But a call must see what was saved before it began, or a new secret would have no mask. So each call looks for
itself, which costs one `lstat` an entry. kqueue is in time, but takes a descriptor for every file.
"""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING

from sandbox.fs.paths import outermost

if TYPE_CHECKING:
    from watchfiles._rust_notify import RustNotify

_LOOKS_APART = 100
"""Events can be lost, so a look is also due after so many times as long as the last one took."""
_UNASKED = 60.0
"""Seconds after which events that nobody asks about are no longer collected."""

_Listing = dict[str, tuple[int, ...]]
"""By name: the inode, the mode and, but for a folder, the size and the times. The folder's own time has no name."""


class FolderPoller:
    """It is used as `linux.Inotify` is. Of what comes and goes between two looks, it reports only the folder."""

    STRUCTURE, CREATE, IS_FOLDER, LOST = 1, 2, 4, 8
    descriptor = -1
    """There is none to wait on."""
    ran_out = False
    MAX_SHARE = 1.0
    NAMES_ALL = False

    def __init__(self) -> None:
        self._folders: dict[int, tuple[str, _Listing]] = {}
        self._numbers = count()
        self._queue: list[tuple[int, int, str]] = []
        self._paths: set[str] = set()
        self._notify: RustNotify | None = None
        self._due = self._asked = 0.0

    @classmethod
    def open(cls) -> "FolderPoller | None":
        return cls()

    def watch(self, folder: str) -> int | None:
        if os.path.dirname(folder) not in self._paths:  # The library has to start again, with one more root.
            self._stop_listening()
        self._paths.add(folder)
        self._folders[watch := next(self._numbers)] = folder, _listing(folder)
        return watch

    def forget(self, watch: int) -> None:
        self._paths.discard(self._folders.pop(watch)[0])

    def is_quiet(self) -> bool:
        from watchfiles._rust_notify import RustNotify  # Its `watch` function would log each change.

        self._asked = time.monotonic()
        if self._asked > self._due:
            return False
        try:
            if self._notify is None:
                self._notify = RustNotify(list(outermost(self._paths)), False, False, 0, True, True)
                return False
            changes = self._notify.watch(debounce_ms=0, step_ms=1, timeout_ms=1, stop_event=None)
        except (OSError, RuntimeError):
            self._stop_listening()
            return False
        return isinstance(changes, str) or self._paths.isdisjoint(os.path.dirname(path) for _, path in changes)

    def pending(self) -> bool:
        if (began := time.monotonic()) > self._asked + _UNASKED:
            self._stop_listening()
        for watch, (folder, before) in self._folders.items():
            if (now := _listing(folder)) != before:
                self._folders[watch] = folder, now
                self._queue += ((watch, mask, name) for mask, name in self._differences(before, now))
        self._due = began + _LOOKS_APART * (time.monotonic() - began)
        return bool(self._queue)

    def events(self) -> Iterator[tuple[int, int, str]]:
        """Watch, mask and name of what `pending` found."""
        found, self._queue = self._queue, []
        return iter(found)

    def close(self) -> None:
        self._stop_listening()
        self._folders.clear()

    def _stop_listening(self) -> None:
        if self._notify:
            self._notify.close()
            self._notify = None

    def _differences(self, before: _Listing, now: _Listing) -> Iterator[tuple[int, str]]:
        yield from ((self.STRUCTURE, name) for name in before.keys() - now.keys() if name)
        for name, entry in now.items():
            if (old := before.get(name)) == entry:
                continue
            if name and (old is None or old[0] != entry[0] or stat.S_IFMT(old[1]) != stat.S_IFMT(entry[1])):
                yield self.STRUCTURE | (0 if old else self.CREATE), name
            yield self.IS_FOLDER if stat.S_ISDIR(entry[1]) else 0, name


def _listing(folder: str) -> _Listing:
    """Empty if the folder cannot be listed. The one above it reports why."""
    found: _Listing = {}
    with suppress(OSError), os.scandir(folder) as entries:
        found[""] = 0, 0, os.stat(folder).st_mtime_ns
        for entry in entries:
            try:
                status = entry.stat(follow_symlinks=False)
            except OSError:  # Its name is reported all the same, since a rule may hide it.
                found[entry.name] = 0, 0
                continue
            content = () if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            found[entry.name] = status.st_ino, status.st_mode, *content
    return found
