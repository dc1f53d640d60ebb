"""One sandbox's folder for its /tmp and its lanes' homes, and the clearing up after sandboxes that died.

A sandbox holds a lock on its folder for as long as it lives. The folder's name is also the owner's label on its
containers, so a folder that can be locked says exactly what may be removed.
"""

import fcntl
import os
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from time import monotonic

from sandbox import places
from sandbox.errors import SetupError
from sandbox.fs import nofollow

TMP_SIDES = ("tmp/shared", "tmp/trusted")
"""The two folders that are /tmp. Each holds copies of the other's files, so only the larger counts."""

_ENGINE = "engine"
_NOISE = 1 << 20


class Scratch:
    def __init__(self) -> None:
        try:
            root = Path(os.path.realpath(places.state_dir() / "scratch"))
            root.mkdir(mode=0o700, exist_ok=True)
            self.path, lock = _claim_new(root)
        except OSError as error:
            raise SetupError(
                f"Cannot make a scratch folder ({error}). Set XDG_STATE_HOME to a folder that you can write."
            ) from error
        self.owner = self.path.name
        self.quota = Quota(str(self.path))
        self._release = weakref.finalize(self, _release, self.path, lock, os.getpid())
        self._sweeper = threading.Thread(target=sweep, args=[root], name="sandbox-sweep", daemon=True)
        self._sweeper.start()

    def remember_engine(self, socket: str) -> None:
        """Call before creating anything on a Docker engine, so that a later sweep knows where to look."""
        with suppress(FileExistsError):
            os.symlink(socket, self.path / _ENGINE)

    def close(self) -> None:
        self._release()
        self._sweeper.join()


class Quota:
    """The bytes in a folder. It is walked only when the disk's free space has fallen by enough to matter."""

    def __init__(self, path: str) -> None:
        self.used = 0
        self.users: set[object] = set()
        """The commands that are running, in any lane."""
        self._path = path
        self._lock = threading.Lock()
        self._free, self._trusted_until = self._free_space(), monotonic() + 5

    def exceeded(self, limit: int, before: int, thorough: bool) -> bool:
        """Whether the folder is over the limit and has grown since it held `before`.

        `thorough` also walks it now and then, in case others free as much as it takes.
        """
        free = self._free_space()
        moved = abs(self._free - free) if self.used > limit else self._free - free
        self._free = max(self._free, free) if self.used <= limit else self._free
        if moved > max(limit - self.used, _NOISE // 2) or (thorough and monotonic() > self._trusted_until):
            with self._lock:
                began = monotonic()
                copies = min(nofollow.usage(f"{self._path}/{side}") for side in TMP_SIDES)
                self.used, self._free = nofollow.usage(self._path) - copies, free
                self._trusted_until = monotonic() + max(1, 50 * (monotonic() - began))
        return self.used > limit and (before <= limit or self.used > before + _NOISE)

    def _free_space(self) -> int:
        try:
            status = os.statvfs(self._path)
        except FileNotFoundError:
            return 0
        return status.f_bfree * status.f_frsize


def sweep(root: Path) -> None:
    """Remove what dead sandboxes left. What cannot be removed now is tried again at the next start."""
    with suppress(OSError):
        for name in os.listdir(root):
            with suppress(OSError, SetupError):
                lock = _lock(root / name)
                try:
                    _bury(root / name)
                finally:
                    os.close(lock)


def _bury(folder: Path) -> None:
    from sandbox.lanes.backends import cgroups

    cgroups.sweep(folder.name)
    with os.scandir(folder) as entries:
        for path in [entry.path for entry in entries if entry.name != _ENGINE]:
            nofollow.remove(path)
    if (folder / _ENGINE).exists():
        from sandbox.lanes.backends import docker

        docker.sweep(os.readlink(folder / _ENGINE), folder.name)
    nofollow.remove(str(folder))


def _claim_new(root: Path) -> tuple[Path, int]:
    while True:
        folder = root / os.urandom(6).hex()
        folder.mkdir(mode=0o700)
        with suppress(BlockingIOError, FileNotFoundError):  # another's sweep got to it first
            lock = _lock(folder)
            if folder.exists():
                return folder, lock
            os.close(lock)


def _lock(folder: Path) -> int:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(fd)
        raise
    return fd


def _release(folder: Path, lock: int, pid: int) -> None:
    if os.getpid() == pid:
        with suppress(OSError):
            nofollow.remove(str(folder))
    os.close(lock)
