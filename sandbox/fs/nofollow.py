"""Reads and removes folder trees that a lane wrote, without following a symlink below the root that was given.

A lane can swap a link in for any folder at any time. So each folder on the way is opened from the one above it, and
the last name is used relative to that descriptor.
"""

from __future__ import annotations

import errno
import os
import stat
import subprocess
import tempfile
import time
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from typing import Self

from sandbox.fs.system import descriptor_path, is_handle, open_descriptors, open_handle, pinned

_BLOCK = 4096

ABSENT = (FileNotFoundError, NotADirectoryError)


class NoFollowDir:
    """A folder in which no symlink is followed. Paths are relative, and the root is "". It is not thread-safe.

    With `unlock`, a folder that its owner may not read, write or enter is made accessible. `unlock` is first called
    with its path and its mode, so that the mode can be put back.
    """

    def __init__(self, root: str | os.PathLike[str], unlock: Callable[[str, int], object] | None = None) -> None:
        self._unlock = unlock
        self._names: list[str] = []
        self._fds = [open_handle(root, folder=True, follow=True)]
        self.root = os.fstat(self._fds[0])
        """The status of the root before any mode was changed."""
        self._current: str | None = None
        self._open_here: dict[tuple[int, int], list[int]] = {}
        self._list_again_at = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._fds:
            os.close(self._fds.pop())

    def folder(self, path: str) -> int:
        """A descriptor for `dir_fd`, valid until the tree is next used. Walking in order costs one open a folder."""
        if path == self._current:
            return self._fds[-1]
        names = path.split("/") if path else []
        if not {"", ".", ".."}.isdisjoint(names):
            raise ValueError(f"not a plain relative path: {path!r}")
        if not self._names:
            self._open_up(self._fds[0])
        self._current = None
        while self._names != names[: len(self._names)]:
            self._names.pop()
            os.close(self._fds.pop())
        for name in names[len(self._names) :]:
            unlock = self._unlock and partial(self._unlock, "/".join([*self._names, name]))
            self._fds.append(_open_folder(name, self._fds[-1], unlock))
            self._names.append(name)
            self._open_up(self._fds[-1])
        self._current = path
        return self._fds[-1]

    def at(self, path: str) -> str:
        """A short name for `path`, valid until the tree is next used. Its last part may be a symlink."""
        parent, _, name = path.rpartition("/")
        if name == "..":
            raise ValueError(f"not a plain relative path: {path!r}")
        return f"{descriptor_path(self.folder(parent))}/{name}"

    def inside(self, path: str) -> str:
        """Like `at`, for what must be a real folder."""
        return descriptor_path(self.folder(path))

    def stat(self, path: str) -> os.stat_result | None:
        try:
            return os.lstat(self.at(path))
        except ABSENT:
            return None

    def names(self, path: str) -> list[str]:
        try:
            return os.listdir(self.inside(path))
        except PermissionError as error:
            raise PermissionError(error.errno, error.strerror, path) from None

    def open(self, path: str, *, force: bool = False) -> int:
        """Open a regular file to read. `force` makes it readable for good, if it is not.

        Closing any descriptor of a file ends all of a process's POSIX locks on it, and the program that imports us may
        rely on some, as SQLite does. So for a file that this process has open, the result is a copy made by a child.
        """
        with pinned(self.at(path)) as (name, status, needed):
            _check_regular(status, path)
            if force and not os.access(name, os.R_OK):
                os.chmod(name, 0o600)
            if self.is_open_here(status) and os.access(name, os.R_OK):
                return _copied_by_child(name, needed)
            return os.open(name, os.O_RDONLY | os.O_NONBLOCK)

    def is_open_here(self, status: os.stat_result) -> bool:
        """Whether this process has a file open. Listing its descriptors again takes a tenth of the time at most."""
        if (began := time.monotonic()) >= self._list_again_at:
            self._open_here = _descriptors_by_file()
            self._list_again_at = began + 10 * (time.monotonic() - began)
        for fd in self._open_here.get((status.st_dev, status.st_ino), ()):
            with suppress(OSError):
                if os.path.samestat(os.fstat(fd), status) and not is_handle(fd):
                    return True
        return False

    def chmod(self, path: str, mode: int) -> None:
        """Set the mode of a regular file."""
        with pinned(self.at(path)) as (name, status, _):
            _check_regular(status, path)
            os.chmod(name, mode)

    def _open_up(self, fd: int) -> None:
        if self._unlock and (mode := _mode_that_shuts_us_out(fd)) is not None:
            self._unlock("/".join(self._names), mode)
            os.chmod(descriptor_path(fd), mode | 0o700)


@contextmanager
def opened_folder(path: str, *, create: bool = False) -> Iterator[int]:
    """A `dir_fd` for a folder, reached through no link: a lane may swap one in at any time."""
    descriptor = open_handle("/", folder=True)
    try:
        for name in filter(None, path.split("/")):
            if create and not os.access(name, os.F_OK, dir_fd=descriptor):
                os.mkdir(name, dir_fd=descriptor)
            above, descriptor = descriptor, open_handle(name, folder=True, dir_fd=descriptor)
            os.close(above)
        yield descriptor
    finally:
        os.close(descriptor)


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def remove(path: str | os.PathLike[str]) -> None:
    """Remove whatever is there, however deep and whatever its modes."""
    try:
        top = _open_folder(path)
    except ABSENT:
        with suppress(*ABSENT):
            os.unlink(path)
        return
    try:
        # Folders are moved up to the top before they are emptied, so depth costs no descriptors.
        prefix, numbers = os.urandom(8).hex(), count()
        pending = _empty(top, top, lambda: f"{prefix}{next(numbers)}")
        while pending:
            name = pending.pop()
            fd = _open_folder(name, top)
            try:
                pending += _empty(fd, top, lambda: f"{prefix}{next(numbers)}")
            finally:
                os.close(fd)
            os.rmdir(name, dir_fd=top)
    finally:
        os.close(top)
    os.rmdir(path)


def _empty(fd: int, top: int, fresh_name: Callable[[], str]) -> list[str]:
    """Empty a folder, and return the names in `top` of its subfolders that held something."""
    _make_accessible(fd)
    full = []
    for name in os.listdir(descriptor_path(fd)):
        try:
            os.unlink(name, dir_fd=fd)
        except FileNotFoundError:
            pass
        except (IsADirectoryError, PermissionError):  # POSIX has the second for a folder, and Linux the first.
            if not stat.S_ISDIR(os.lstat(name, dir_fd=fd).st_mode):
                raise
            try:
                os.rmdir(name, dir_fd=fd)
            except OSError:
                full.append(name if fd == top else _move_to_top(name, fd, fresh_name(), top))
    return full


def _move_to_top(name: str, fd: int, new_name: str, top: int) -> str:
    child = _open_folder(name, fd)
    try:
        _make_accessible(child)
    finally:
        os.close(child)
    os.rename(name, new_name, src_dir_fd=fd, dst_dir_fd=top)
    return new_name


def usage(path: str | os.PathLike[str], limit: float = float("inf"), skip: Container[str] = ()) -> int:
    """Bytes on disk of a tree that may be in use, counted until they pass `limit`. Each name costs at least a block.

    A folder that cannot be read counts as empty, and so do those in `skip`, which are relative to the tree.
    """
    total, seen = 0, set()
    pending = [""]
    with suppress(*ABSENT), NoFollowDir(path) as tree:
        while pending and total <= limit:
            if (folder := pending.pop()) in skip:
                continue
            with suppress(OSError), os.scandir(tree.inside(folder)) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):
                        status = entry.stat(follow_symlinks=False)
                        total += _BLOCK if status.st_ino in seen else max(status.st_blocks * 512, _BLOCK)
                        if stat.S_ISDIR(status.st_mode):
                            pending.append(join(folder, entry.name))
                        elif status.st_nlink > 1:
                            seen.add(status.st_ino)
    return total


def _descriptors_by_file() -> dict[tuple[int, int], list[int]]:
    """This process's descriptors, by device and inode."""
    found: dict[tuple[int, int], list[int]] = {}
    for fd in open_descriptors():
        with suppress(OSError):
            status = os.fstat(fd)
            found.setdefault((status.st_dev, status.st_ino), []).append(fd)
    return found


def _check_regular(status: os.stat_result, path: str) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise FileNotFoundError(errno.ENOENT, "No longer a regular file", path)


def _open_folder(
    name: str | os.PathLike[str], above: int | None = None, unlock: Callable[[int], object] | None = lambda mode: None
) -> int:
    """Where a handle takes the right to enter, a folder of ours is opened up first, once `unlock` has its mode."""
    try:
        return open_handle(name, folder=True, dir_fd=above)
    except PermissionError:
        status = os.lstat(name, dir_fd=above)
        if not unlock or not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise
    unlock(stat.S_IMODE(status.st_mode))
    os.chmod(name, stat.S_IMODE(status.st_mode) | 0o700, dir_fd=above, follow_symlinks=False)
    return open_handle(name, folder=True, dir_fd=above)


def _copied_by_child(name: str, needed: tuple[int, ...]) -> int:
    with tempfile.TemporaryFile() as copy:
        if subprocess.run(["/bin/cat", name], stdout=copy, stderr=subprocess.DEVNULL, pass_fds=needed).returncode:
            raise OSError(errno.EIO, "A file that this process has open cannot be copied")
        copy.seek(0)
        return os.dup(copy.fileno())


def _mode_that_shuts_us_out(fd: int) -> int | None:
    """The mode of a folder of ours, if that keeps us out."""
    status = os.fstat(fd)
    if status.st_mode & 0o700 == 0o700 or status.st_uid != os.geteuid() or os.access(descriptor_path(fd), 0o7):
        return None
    return stat.S_IMODE(status.st_mode)


def _make_accessible(fd: int) -> None:
    if _mode_that_shuts_us_out(fd) is not None:
        os.chmod(descriptor_path(fd), 0o700)
