"""One sandbox's folder for its /tmp and its lanes' homes, and the clearing up after sandboxes that died.

A sandbox holds a lock on its folder for as long as it lives. The folder's name is also the owner's label on its
containers, so a folder that can be locked says exactly what may be removed.
"""

from __future__ import annotations

import os
import stat
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf
from pathlib import Path
from time import monotonic

from sandbox import places
from sandbox.errors import SandboxError, SetupError
from sandbox.fs import nofollow
from sandbox.fs.files import FileLock, try_lock
from sandbox.lanes import backends
from sandbox.lanes.cache_store import remove_unused_stores

CLOSED = "This sandbox is closed. Make a new one."

TMP_SIDES = ("tmp/shared", "tmp/trusted")
"""The two folders that are /tmp. Each holds copies of the other's files, so only the larger counts."""

_NOISE = 1 << 20
"""Bytes of growth that are too few to blame a command for."""


class Scratch:
    """The folder is made when its `path` is first asked for, and removed when this is closed or collected."""

    def __init__(self, elsewhere: Callable[[], int] = int) -> None:
        """`elsewhere` gives further bytes that count towards the limit."""
        self._lock, self._elsewhere = threading.Lock(), elsewhere
        self._quota: Quota | None = None
        self._closed = False

    @property
    def path(self) -> Path:
        return self.quota.path

    @property
    def quota(self) -> Quota:
        with self._lock:
            if self._quota is None:
                if self._closed:
                    raise SandboxError(CLOSED)
                self._quota = Quota(self._create(), self._elsewhere)
            return self._quota

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._quota:
            self._release()
            self._sweeper.join()

    def _create(self) -> Path:
        """Make a new folder, and begin to remove those of dead sandboxes in the background."""
        try:
            root = Path(os.path.realpath(places.state_dir() / "scratch"))
            root.mkdir(mode=0o700, exist_ok=True)
            path, lock = new_locked_folder(root)
        except OSError as error:
            raise SetupError(
                f"Cannot make a scratch folder ({error}). Set XDG_STATE_HOME to a folder that you can write."
            ) from error
        self._release = weakref.finalize(self, _release, path, lock, os.getpid())
        self._sweeper = threading.Thread(target=_sweep, args=[root], name="sandbox-sweep", daemon=True)
        self._sweeper.start()
        return path


class Quota:
    """The bytes in a folder. It is walked only when the disk's free space has moved by enough to matter."""

    def __init__(self, path: Path, elsewhere: Callable[[], int] = int) -> None:
        self.path, self._elsewhere = path, elsewhere
        self._used = 0
        self._watches: set[QuotaWatch] = set()
        self._lock, self._walking = threading.Lock(), threading.Lock()
        self._free, self._trusted_until = self._free_space(), monotonic() + 5
        self._moved = 0.0
        """Since the last walk. A rise counts like a fall, as what other programs free can hide what a command takes."""

    @contextmanager
    def watch(self, limit: int) -> Iterator[QuotaWatch]:
        """Enter before a command starts, so that it is not blamed for what was there already."""
        watch = QuotaWatch(self, limit)
        with self._lock:
            self._watches.add(watch)
            if len(self._watches) > 1:
                for each in self._watches:
                    each.always_alone = False
        try:
            yield watch
        finally:
            with self._lock:
                others = self._watches - {watch}
                if self._used > limit:  # A command writes on between the walk that ends it and its death.
                    self._moved = inf
            try:
                for other in others:
                    other.start_again(cleared=watch.blamed)
            finally:
                with self._lock:
                    self._watches.remove(watch)

    @property
    def commands(self) -> int:
        """How many are running, in any lane."""
        return len(self._watches)

    def used(self, limit: int, polling: bool = False) -> int:
        """The bytes as of the last walk, which is made again if the disk has moved by enough to pass the limit.

        Others may free much of what a command takes in the same moment. So `polling` also walks now and then, and a
        single look, at a command's start or end, walks after a small part of that movement.
        """
        with self._lock:
            free = self._free_space()
            self._moved, self._free = self._moved + abs(self._free - free), free
            room = limit - self._used if polling else min(limit - self._used, limit // 32)
            due = self._moved > max(room, _NOISE // 2) or (polling and monotonic() > self._trusted_until)
        if due:
            with self._walking:
                began, self._moved = monotonic(), 0
                tmp = max(nofollow.usage(self.path / side) for side in TMP_SIDES)
                self._used = tmp + nofollow.usage(self.path, skip=TMP_SIDES) + self._elsewhere()
                self._trusted_until = monotonic() + max(1, 50 * (monotonic() - began))
        return self._used

    def _free_space(self) -> int:
        try:
            status = os.statvfs(self.path)
        except FileNotFoundError:
            return 0
        return status.f_bfree * status.f_frsize


class QuotaWatch:
    """How the folder has grown while one command runs."""

    def __init__(self, quota: Quota, limit: int) -> None:
        self._quota, self._limit = quota, limit
        self._at_start = self._at_last_warning = quota.used(limit)
        self.always_alone = True
        """Whether no other command has run beside it, so that all of the growth is its own."""
        self._warnings = 0
        """How often `has_grown_too_far` has been true, with nobody yet blamed."""
        self.blamed = False
        """Whether the command was ended for the growth."""

    def start_again(self, cleared: bool) -> None:
        """Another command has ended, and may have made the growth so far. `cleared` if it was blamed for that."""
        self._at_last_warning = self._quota.used(self._limit)
        if cleared:
            self._warnings = 0

    def has_grown_too_far(self) -> bool:
        """For a running command: whether the folder is over the limit, and has grown since this was last true."""
        used = self._quota.used(self._limit, polling=True)
        if grown := self._is_excess(self._at_last_warning, used):
            self._at_last_warning, self._warnings = used, self._warnings + 1
        return grown

    def least_to_blame(self) -> int | None:
        """The bytes that the command must have written since its last warning to be ended. None only starts the count.

        If the growth goes on, as with `fallocate`, which writes nothing, it is whichever wrote most in each lane.
        """
        if self._quota.commands == 1 or self._warnings > 10:
            return 0
        return None if self._warnings == 1 else _NOISE // 2

    def overfilled(self) -> bool:
        """For a command that has ended by itself: whether it is to blame for a folder that is over the limit."""
        return self._is_excess(self._at_start, self._quota.used(self._limit)) and self.always_alone

    def _is_excess(self, before: int, now: int) -> bool:
        return now > self._limit and (before <= self._limit or now > before + _NOISE)


def _sweep(root: Path) -> None:
    """Remove what dead sandboxes left. What cannot be removed now is tried again at the next start."""
    with suppress(OSError):
        for folder in root.iterdir():
            with suppress(OSError, SetupError):
                if stat.S_ISDIR(folder.lstat().st_mode) and (lock := try_lock(folder)):
                    with lock:
                        _remove_dead(folder)
        remove_unused_stores()


def _remove_dead(folder: Path) -> None:
    """The files go first, in case an engine does not answer. Symlinks stay till last: backends keep notes in them."""
    for path in list(folder.iterdir()):
        if not path.is_symlink():
            nofollow.remove(str(path))
    backends.remove_leftovers(folder)
    nofollow.remove(str(folder))


def new_locked_folder(root: Path) -> tuple[Path, FileLock]:
    """Tries again if another sandbox's sweep takes the folder for a dead one before it is locked."""
    while True:
        folder = root / os.urandom(6).hex()
        folder.mkdir(mode=0o700)
        with suppress(FileNotFoundError):
            if lock := try_lock(folder):
                if folder.exists():
                    return folder, lock
                lock.release()


def _release(folder: Path, lock: FileLock, pid: int) -> None:
    with lock, suppress(OSError):
        if os.getpid() == pid:  # A forked child leaves its parent's folder alone.
            nofollow.remove(str(folder))
