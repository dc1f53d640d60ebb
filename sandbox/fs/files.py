"""File stamps, atomic writes and file locks: each is done one way, here."""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from sandbox.fs.system import sync_file

StrPath = str | os.PathLike[str]

_LOCK_POLL = 0.005


class Stamp(NamedTuple):
    """Equal stamps mean that a file has not changed, unless it did so twice within one tick of the clock."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> Stamp:
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def stamp(path: StrPath, *, follow: bool = True) -> Stamp | None:
    """None if nothing can be found at the path. Without `follow`, a link is stamped itself."""
    try:
        return Stamp.of(os.stat(path, follow_symlinks=follow))
    except (OSError, ValueError):
        return None


@contextmanager
def replacing(path: StrPath, *, durable: bool, mode: int = 0o600) -> Iterator[str]:
    """Yield the name of an empty file, which takes the place of `path` in one step if the block ends well.

    With `durable`, the content and the new name are on disk by then.
    """
    folder = os.path.dirname(path) or "."
    draft = f"{folder}/.sandbox-draft-{os.urandom(6).hex()}"
    os.close(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))
    try:
        yield draft
        if durable:
            sync(draft)
        os.replace(draft, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise
    if durable:
        sync(folder)


def write_atomically(path: StrPath, data: bytes, *, durable: bool, mode: int = 0o600) -> None:
    """Readers see the old content or the new, and never a part."""
    with replacing(path, durable=durable, mode=mode) as draft, open(draft, "wb") as file:
        file.write(data)


def sync(path: StrPath) -> None:
    """Put a file's content, or a folder's names, on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_file(descriptor)
    finally:
        os.close(descriptor)


class FileLock:
    """A lock on a file or folder. The kernel frees it however its process ends, so it also shows that one is alive.

    Two of them on one path exclude each other, in one process too. As a context manager, it is released at the end.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._pid = os.getpid()

    def release(self) -> None:
        """A forked child gives up only its own copy, and its copy does not keep the parent's lock held."""
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            if os.getpid() == self._pid:
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    def __enter__(self) -> FileLock:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def locked(
    path: StrPath, *, shared: bool = False, create: bool = False, give_up: Callable[[], bool] | None = None
) -> FileLock:
    """Wait for a lock. With `create`, the path is a file that is made if need be, and is opened for writing.

    `give_up` is asked again and again while another holds it. Once it says yes, this raises `BlockingIOError`.
    """
    lock = FileLock(os.open(path, os.O_RDWR | os.O_CREAT if create else os.O_RDONLY, 0o600))
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        while True:
            try:
                fcntl.flock(lock.descriptor, kind | fcntl.LOCK_NB if give_up else kind)
                return lock
            except BlockingIOError:
                if give_up is None or give_up():
                    raise
                time.sleep(_LOCK_POLL)
    except BaseException:
        lock.release()
        raise


def try_lock(path: StrPath, *, shared: bool = False) -> FileLock | None:
    """The lock, or None if another holds it."""
    try:
        return locked(path, shared=shared, give_up=lambda: True)
    except BlockingIOError:
        return None


def is_held(path: StrPath, *, shared: bool = False) -> bool:
    """Whether anyone holds the lock on a path, which need not exist. A shared lock is noticed only with `shared`."""
    try:
        lock = try_lock(path, shared=not shared)
    except FileNotFoundError:
        return False
    if lock:
        lock.release()
    return lock is None
