"""The macOS side of `fs/system.py`. Lanes run in a virtual machine, so nothing here starts or confines one.

Numbers are those of Apple's headers: fcntl.h, stdio.h, un.h, unistd.h and copyfile.h.
"""

import _socket
import ctypes
import errno
import fcntl
import os
import selectors
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

import psutil  # type: ignore[import-untyped, unused-ignore]

from sandbox import places
from sandbox.errors import SetupError
from sandbox.fs.paths import FileId, Identity, fold_case, names_in, status
from sandbox.fs.polling import FolderPoller

assert sys.platform == "darwin"

IGNORES_CASE = True
"""A volume can be made to heed case, but one path may cross several, so rules never do."""
MAX_FOLDER_PATH = 700
"""A whole path has 1,024 bytes."""

FolderWatcher = FolderPoller
DeviceSelector = selectors.SelectSelector
"""Neither `poll` nor `kqueue` can wait for a terminal."""

_NO_LINKS = "/.nofollow"
"""In a path that starts so, the kernel follows no link."""
_LSOF = "/usr/sbin/lsof"
_PATH_MAX, _FIFO_SIZE = 1024, 8192
_O_SEARCH, _O_EVTONLY = 0x4000_0000 | os.O_DIRECTORY, 0x8000
_RENAME_SWAP, _RENAME_EXCL = 0x2, 0x4
_SYNC_VOLUME_FULLSYNC, _SYNC_VOLUME_WAIT = 0x1, 0x2
_COPYFILE_ACL, _COPYFILE_XATTR, _COPYFILE_NOFOLLOW = 1 << 0, 1 << 2, 3 << 18
_SOL_LOCAL, _LOCAL_PEERCRED, _LOCAL_PEERPID, _XUCRED_SIZE = 0, 1, 2, 76
_UNSUPPORTED = (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY)
_REMOTE = ("nfs", "smbfs", "afpfs", "webdav", "macfuse", "osxfuse")

_libc = ctypes.CDLL(None, use_errno=True)


def children_of(pid: int) -> list[int]:
    return [child.pid for child in psutil.Process(pid).children()]


def make_read_only_for_thread(paths: list[str]) -> None:
    raise OSError(errno.ENOSYS, "macOS has no mount namespaces")


def own_cgroups() -> str:
    return ""


def has_landlock() -> bool:
    return False


def identity(path: str) -> Identity | None:
    if (found := status(path)) is None:
        return None
    links = found.st_nlink if stat.S_ISREG(found.st_mode) else 0
    return Identity(found.st_dev, found.st_ino, None, links)  # APFS never uses an inode number twice.


def reserve_inode(path: str) -> os.stat_result:
    return os.stat(path)


def mount_types() -> dict[str, str]:
    return {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}


def remote_mounts() -> frozenset[str]:
    return frozenset(point for point, kind in mount_types().items() if kind in _REMOTE)


def boot_id() -> bytes | None:
    """It serves to recognise a lane on this kernel, and there is none."""
    return None


def umask() -> int:
    return int(subprocess.check_output(["/bin/sh", "-c", "umask"], env={}), 8)


def file_time_boundary(folder: Path) -> int:
    """APFS takes its times from the clock itself. An older file system is given the two seconds that it may lag."""
    moment = time.time_ns()
    while True:
        os.utime(folder)
        if os.stat(folder).st_ctime_ns > moment or not 0 <= time.time_ns() - moment < 2_000_000_000:
            return moment
        time.sleep(0.0005)


def open_handle(
    path: str | os.PathLike[str], *, folder: bool = False, follow: bool = False, dir_fd: int | None = None
) -> int:
    """It takes the right to enter a folder, or to read a file. Closing that of a file ends this process's locks."""
    flags = (_O_SEARCH if folder else _O_EVTONLY | os.O_NONBLOCK) | (0 if follow else os.O_NOFOLLOW)
    try:
        return os.open(path, flags, dir_fd=dir_fd)
    except OSError as error:
        if folder and error.errno == errno.ELOOP:
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), os.fspath(path)) from None
        raise


@contextmanager
def pinned(path: str) -> Iterator[tuple[str, os.stat_result, tuple[int, ...]]]:
    """The path is one from `descriptor_path`, which no link can divert as it is."""
    yield path, os.lstat(path), ()


def is_handle(fd: int) -> bool:
    return False


def descriptor_path(fd: int) -> str:
    """/dev/fd does not lead into a folder. This is its present path, which fails if a link is put anywhere on it."""
    return _checked_prefix() + _path_of(fd)


@cache
def _checked_prefix() -> str:
    if not os.path.isdir(_NO_LINKS + "/usr"):
        raise SetupError("This macOS cannot open a path without following its links. The sandbox needs macOS 15.2.")
    return _NO_LINKS


def _path_of(fd: int) -> str:
    return os.fsdecode(fcntl.fcntl(fd, fcntl.F_GETPATH, bytes(_PATH_MAX)).partition(b"\0")[0])


def open_descriptors() -> list[int]:
    return list(map(int, os.listdir("/dev/fd")))


def real_folder(path: str) -> str | None:
    try:
        handle = open_handle(path, folder=True, follow=True)
    except OSError:
        return None
    try:
        return _path_of(handle)
    finally:
        os.close(handle)


def real_path(path: str) -> str:
    """`realpath`, spelled as the disk has it. That also undoes a way round through /System/Volumes/Data."""
    above, names = os.path.realpath(path), list[str]()
    while (folder := real_folder(above)) is None and above != "/":
        above, name = os.path.split(above)
        names.insert(0, name)
    folder = folder or "/"
    if names and status(os.path.join(folder, names[0])) and names[0] not in (listed := names_in(folder)):
        names[0] = next((name for name in listed if fold_case(name) == fold_case(names[0])), names[0])
    return os.path.join(folder, *names)


def can_mark(prefix: str) -> bool:
    """An overlay's layers are in the virtual machine, so no file here has its marks."""
    return False


def attribute(path: str, name: str) -> bytes | None:
    return None


def is_opaque(folder: str, marks: str) -> bool:
    return False


def user_attributes(path: str) -> dict[str, bytes]:
    return {}


def attribute_names(path: str, *, follow: bool = True) -> list[str]:
    """Any file may have an access list. macOS keeps it under this name, which it never lists."""
    return ["com.apple.system.Security"]


def copy_user_attributes(source: str, target: str) -> None:
    _libc.copyfile(os.fsencode(source), os.fsencode(target), None, _COPYFILE_ACL | _COPYFILE_XATTR | _COPYFILE_NOFOLLOW)


def all_attributes(file: str | int) -> dict[str, bytes]:
    """They hold Finder's notes and the quarantine, which no lane sees."""
    return {}


def set_attribute(file: str | int, name: str, value: bytes | None) -> None:
    raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))


def clone_file(source: int, folder: int, name: str) -> int | None:
    """A clone would also have the flags of a locked file, and could then not be removed."""
    locked = getattr(os.fstat(source), "st_flags", 0) & (stat.UF_IMMUTABLE | stat.UF_APPEND)
    if locked or _libc.fclonefileat(source, folder, os.fsencode(name), 0):
        return None
    return os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder)


def exchange(first: str, second: str) -> bool:
    return _rename_with(_RENAME_SWAP, first, second)


def rename_exclusively(source: str, target: str) -> bool:
    return _rename_with(_RENAME_EXCL, source, target)


def _rename_with(flag: int, source: str, target: str) -> bool:
    sys.audit("os.rename", source, target, -1, -1)
    if _libc.renamex_np(os.fsencode(source), os.fsencode(target), flag) == 0:
        return True
    if (code := ctypes.get_errno()) in _UNSUPPORTED:
        return False
    raise OSError(code, os.strerror(code), target)


def sync_file_system(fd: int) -> None:
    if code := _libc.fsync_volume_np(fd, _SYNC_VOLUME_FULLSYNC | _SYNC_VOLUME_WAIT):
        raise OSError(code, os.strerror(code))


def sync_file(fd: int | IO[bytes]) -> None:
    """`fsync` leaves the data in the drive's cache. It is all that a file server offers."""
    try:
        fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        os.fsync(fd)


sync_data = sync_file


def start_writeback(fd: int) -> None:
    """Once every file is with the drive, only the first `sync_file` has to wait for it."""
    with suppress(OSError):
        os.fsync(fd)


def allocate(fd: int, size: int) -> None:
    """It serves to wake inotify, and there is none."""


def copy_range(source: int, target: int, offset: int, count: int) -> int:
    return os.write(target, os.pread(source, min(count, 1 << 20), offset))


def is_written_or_locked(fd: int) -> bool | None:
    """`flock` meets locks of either kind. There are no leases that would tell of a writer."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(fd, fcntl.LOCK_UN)
    except OSError as error:
        return isinstance(error, BlockingIOError) or None
    return None


_writers: tuple[float, dict[FileId, str]] = 0.0, {}
"""Until when the last listing may be used again, and what it found."""


def writers_and_lockers(files: Collection[FileId], fresh: bool = True) -> Iterator[tuple[FileId, str]]:
    """A listing is used again for as long as it took, and never to say that a file is held."""
    global _writers
    until, found = _writers
    if (began := time.monotonic()) > until or fresh or not found.keys().isdisjoint(files):
        found = dict(_list_writers())
        _writers = 2 * time.monotonic() - began, found
    return ((file, found[file]) for file in files if file in found)


def _list_writers() -> Iterator[tuple[FileId, str]]:
    """lsof prints a field a line, behind its letter: a process, and each file's number, access, device and inode."""
    listing = subprocess.run([_LSOF, "-lnPw", "-FpfaDi"], stdin=subprocess.DEVNULL, capture_output=True, env={}).stdout
    if not listing:
        raise OSError(errno.EIO, f"{_LSOF} did not say which files are being written")
    fields: dict[str, str] = {}
    for line in listing.decode(errors="replace").splitlines():
        if line[:1] == "f":
            fields = {"p": fields["p"]}
        fields[line[:1]] = line[1:]
        if line[:1] == "i" and fields.get("a") in ("w", "u") and "D" in fields and line[1:].isdigit():
            yield (int(fields["D"], 16), int(line[1:])), fields["p"]


def process_name(pid: str) -> str | None:
    with suppress(psutil.Error):
        return str(psutil.Process(int(pid)).name())
    return None


def command_line(pid: int) -> str:
    with suppress(psutil.Error):
        return "".join(f"{word}\0" for word in psutil.Process(pid).cmdline())
    return ""


def session_folder() -> str | None:
    folder = places.state_dir() / "terminals" / str(os.getsid(0))
    folder.mkdir(parents=True, exist_ok=True)
    return str(folder)


def usable_cpus() -> int:
    return os.cpu_count() or 1


def peer_credentials(connection: _socket.socket) -> tuple[int, int]:
    """The process id is 0 once the other end has closed."""
    uid, pid = memoryview(connection.getsockopt(_SOL_LOCAL, _LOCAL_PEERCRED, _XUCRED_SIZE)).cast("I")[1], 0
    with suppress(OSError):
        pid = connection.getsockopt(_SOL_LOCAL, _LOCAL_PEERPID)
    return pid, uid


def resize_pipe(fd: int, size: int) -> int:
    """A FIFO's size is fixed."""
    return _FIFO_SIZE


def memory_file(name: str) -> int:
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
