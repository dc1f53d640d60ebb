"""Keeps a job's file watchers working when we replace a file.

An inotify watch is on an inode, and our edits put a new inode in the old one's place. A watcher that does not look the
name up again, such as `node --watch`, would hear of nothing after that. So just before a watched file is replaced, we
open the old inode. Whenever the file at its path changes from then on, by whatever means, the old inode is touched,
which tells the watcher to read that path again. It is let go once no job watches it.
"""

from __future__ import annotations

import os
import stat
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakSet

from sandbox.errors import LaneError
from sandbox.fs import system
from sandbox.fs.files import Stamp, stamp
from sandbox.fs.nofollow import NoFollowDir
from sandbox.fs.paths import within
from sandbox.lanes.jobs import JobTable

MAX_HELD = 256
"""Each takes a descriptor."""
_LOOK_EVERY, _ASK_EVERY = 0.1, 5.0
"""Seconds between looks at the files, and between asking the lanes which inodes are still watched."""


@dataclass(slots=True)
class _OldFile:
    path: str
    descriptor: int
    last_seen: Stamp | None


class WatchedFiles:
    """Thread-safe. It has a thread only while it holds a file."""

    def __init__(self, workspace: str, jobs: JobTable) -> None:
        self.workspace, self._jobs = workspace, jobs
        self._held: dict[int, _OldFile] = {}
        """By inode."""
        self._lock = threading.Lock()
        with _all_lock:
            _all.add(self)

    def hold(self, paths: Iterable[str]) -> None:
        if not (watched := self._watched()) or sys.platform != "linux":
            return
        with self._lock, NoFollowDir(self.workspace) as tree:
            idle = not self._held
            for path in paths:
                with suppress(OSError):
                    found = tree.stat(path)
                    wanted = found and stat.S_ISREG(found.st_mode) and found.st_ino in watched
                    if found and wanted and found.st_ino not in self._held and len(self._held) < MAX_HELD:
                        whole, descriptor = (
                            f"{self.workspace}/{path}",
                            system.open_handle(tree.at(path)),
                        )
                        self._held[found.st_ino] = _OldFile(whole, descriptor, Stamp.of(found))
            if idle and self._held:
                threading.Thread(target=self._follow, name="sandbox-watched-files", daemon=True).start()

    def _watched(self) -> set[int]:
        inodes: set[int] = set()
        for lane in self._jobs.lanes():
            with suppress(LaneError):
                inodes |= lane.watched_inodes()
        return inodes

    def _follow(self) -> None:
        asked = time.monotonic()
        while True:
            time.sleep(_LOOK_EVERY)
            with self._lock:
                for old in self._held.values():
                    _pass_on_change(old, self.workspace)
                if not self._jobs.any_running() or time.monotonic() - asked > _ASK_EVERY:
                    asked = time.monotonic()
                    for inode in self._held.keys() - self._watched():
                        os.close(self._held.pop(inode).descriptor)
                if not self._held:
                    return


def about_to_replace(workspace: str, paths: Iterable[str]) -> None:
    """Call it before replacing files. The paths are relative to the workspace. It does nothing if no job runs."""
    paths = list(paths)
    with _all_lock:
        keepers = [each for each in _all if each.workspace == workspace]
    for each in keepers:
        each.hold(paths)


def _pass_on_change(old: _OldFile, workspace: str) -> None:
    now, handle = stamp(old.path, follow=False), system.descriptor_path(old.descriptor)
    if now is None or now == old.last_seen:
        return
    with suppress(OSError):
        status, name = os.fstat(old.descriptor), os.readlink(handle)
        if status.st_nlink > 1 or (within(name, workspace) and not name.endswith(" (deleted)")):
            return  # It is still one of the user's files, or its replacement is not complete.
        old.last_seen = now
        # It may be a copy for undo by now, so it keeps its content and its time.
        with suppress(OSError), open(handle, "r+b", buffering=0) as file:  # IN_CLOSE_WRITE
            system.allocate(file.fileno(), status.st_size)  # IN_MODIFY
        os.utime(handle, ns=(status.st_atime_ns, status.st_mtime_ns))  # IN_ATTRIB


_all: WeakSet[WatchedFiles] = WeakSet()
"""Those of every sandbox in this process, since one may edit a file that another's job watches."""
_all_lock = threading.Lock()
