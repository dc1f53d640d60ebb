"""The Linux side of `fs/system.py`: every call on the host that only Linux has.

In order: inotify, Landlock, birth times, mounts, the clock for file times, descriptors as paths, extended
attributes, renames that never overwrite, flushing, who is writing to a file, and processes.
"""

import _socket
import ctypes
import errno
import fcntl
import os
import re
import select
import selectors
import signal
import stat
import struct
import sys
import termios
import time
import weakref
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import IO, TYPE_CHECKING

from sandbox import places
from sandbox.fs.paths import FileId, Identity, status

assert sys.platform == "linux" or not TYPE_CHECKING

IGNORES_CASE = False
MAX_FOLDER_PATH = 3500
"""The longest path of a folder that is scanned. The rest of the kernel's 4,096 is for a name and a backend's root."""

DeviceSelector = selectors.PollSelector
"""It can wait for a terminal, /dev/null or a regular file, which the default selector cannot."""
real_path = os.path.realpath

_MODIFY, _ATTRIB, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
_UNMOUNT, _OVERFLOW, _IS_FOLDER = 0x2000, 0x4000, 0x4000_0000
_STRUCTURE = _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE
_WATCHES_PER_SLOT = 64
_LANDLOCK_CREATE_RULESET, _LANDLOCK_WITH_SOCKETS = 444, 9
_ONLY_FOLDER, _NO_FOLLOW, _NOT_ONCE_UNLINKED = 0x100_0000, 0x200_0000, 0x400_0000
_WATCHED = _STRUCTURE | _MODIFY | _ATTRIB | _ONLY_FOLDER | _NO_FOLLOW | _NOT_ONCE_UNLINKED
_EVENT = struct.Struct("iIII")
_FLOCK = struct.Struct("hhqqi4x")
_STATX = struct.Struct("I12xI8xH2xQ40xqI4xqI4x24xII")
_AT_CWD, _AT_NO_FOLLOW, _STATX_BASIC, _STATX_BIRTH = -100, 0x100, 0x7FF, 0x800
_FICLONE = 0x40049409
_RENAME_NO_REPLACE, _RENAME_EXCHANGE = 1, 2
_COARSE_CLOCK = 5  # CLOCK_REALTIME_COARSE, which file times come from.
_REMOTE = ("nfs", "nfs4", "cifs", "smb3", "9p", "virtiofs", "vboxsf", "ceph", "lustre", "afs", "fuse")
_CLONE_NEWNS = 0x20000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_SLAVE = 0x1, 0x20, 0x1000, 0x4000, 0x80000

_libc = ctypes.CDLL(None, use_errno=True)
_statx = getattr(_libc, "statx", None)
_renameat2 = getattr(_libc, "renameat2", None)


class _Slots:
    """A semaphore across processes. A slot is a locked byte of a file, so the kernel frees it when its holder dies."""

    def __init__(self, file: int, first: int, count: int) -> None:
        self.held: list[int] = []
        self._file, self._slots = file, range(first, first + count)
        self._full_until = 0.0

    def take(self) -> bool:
        if time.monotonic() >= self._full_until:
            start, held = self._slots.index(self.held[-1]) if self.held else 0, set(self.held)
            for slot in chain(self._slots[start:], self._slots[:start]):
                if slot not in held and self._lock(slot, fcntl.F_WRLCK):
                    self.held.append(slot)
                    return True
            self._full_until = time.monotonic() + 1  # A scan asks again for each of thousands of folders.
        return False

    def release(self) -> None:
        self._lock(self.held.pop(), fcntl.F_UNLCK)
        self._full_until = 0.0

    def _lock(self, slot: int, kind: int) -> bool:
        try:
            fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, slot, 1, 0))
        except OSError:
            return False
        return True


def _our_share(limit: str) -> int:
    return int(int(Path("/proc/sys/fs/inotify", limit).read_text()) * Inotify.MAX_SHARE)


class Inotify:
    """An inotify instance that takes its watches from the share which all of a user's sandboxes have together."""

    MAX_SHARE = 0.5
    """How much of the user's inotify watches, and of their instances, all their sandboxes together may take."""
    STRUCTURE, CREATE, IS_FOLDER, LOST = _STRUCTURE, _CREATE, _IS_FOLDER, _OVERFLOW | _UNMOUNT
    """Bits of an event's mask."""
    NAMES_ALL = True
    """Whether events also name what came and went since the last look."""

    def __init__(self, descriptor: int, slots: _Slots, opened: ExitStack) -> None:
        self.descriptor = descriptor
        self.ran_out = False
        """Whether a folder went without a watch because none was left."""
        self._slots = slots
        self._watches: set[int] = set()
        self.close = weakref.finalize(self, opened.close)
        self.close.atexit = False
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)

    @classmethod
    def open(cls) -> "Inotify | None":
        """None where the system has no inotify, or our share of its instances is used up."""
        with suppress(OSError), ExitStack() as opened:
            instances, watches = _our_share("max_user_instances"), _our_share("max_user_watches")
            file = opened.enter_context(open(places.state_dir() / "inotify.lock", "ab", buffering=0)).fileno()
            if _Slots(file, 0, instances).take() and (fd := _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) >= 0:
                opened.callback(os.close, fd)
                return cls(fd, _Slots(file, instances, watches // _WATCHES_PER_SLOT), opened.pop_all())
        return None

    def watch(self, folder: str) -> int | None:
        if len(self._watches) >= len(self._slots.held) * _WATCHES_PER_SLOT and not self._slots.take():
            self.ran_out = True
            return None
        watch: int = _libc.inotify_add_watch(self.descriptor, os.fsencode(folder), _WATCHED)
        if watch < 0:
            self.ran_out |= ctypes.get_errno() == errno.ENOSPC
            return None
        self._watches.add(watch)
        return watch

    def forget(self, watch: int) -> None:
        _libc.inotify_rm_watch(self.descriptor, watch)
        self._watches.discard(watch)
        if len(self._watches) <= (len(self._slots.held) - 2) * _WATCHES_PER_SLOT:
            self._slots.release()

    def is_quiet(self) -> bool:
        """Whether work between calls had better not ask `pending` now. Here that costs nothing."""
        return False

    def pending(self) -> bool:
        return bool(self._poll.poll(0))

    def events(self) -> Iterator[tuple[int, int, str]]:
        """Watch, mask and name of all that was queued before now. A busy writer cannot keep this going."""
        (size,) = struct.unpack("i", fcntl.ioctl(self.descriptor, termios.FIONREAD, bytes(4)))
        data, start = os.read(self.descriptor, size) if size else b"", 0
        while start < len(data):
            watch, mask, _, length = _EVENT.unpack_from(data, start)
            start += _EVENT.size + length
            yield watch, mask, os.fsdecode(data[start - length : start].rstrip(b"\0"))


FolderWatcher = Inotify


@cache
def has_landlock() -> bool:
    """Whether Landlock can keep a lane from sockets as well as from FIFOs, which takes Linux 7.1."""
    version: int = _libc.syscall(_LANDLOCK_CREATE_RULESET, None, None, 1)
    return version >= _LANDLOCK_WITH_SOCKETS


def identity(path: str) -> Identity | None:
    buffer = ctypes.create_string_buffer(256)
    if _statx and _statx(_AT_CWD, os.fsencode(path), _AT_NO_FOLLOW, _STATX_BASIC | _STATX_BIRTH, buffer) == 0:
        given, links, mode, inode, born, born_ns, changed, changed_ns, major, minor = _STATX.unpack_from(buffer)
        birth = (born, born_ns) if given & _STATX_BIRTH else None if stat.S_ISDIR(mode) else (changed, changed_ns)
        return Identity((major, minor), inode, birth, links if stat.S_ISREG(mode) else 0)
    if (found := status(path)) is None:
        return None
    born = getattr(found, "st_birthtime", 0 if stat.S_ISDIR(found.st_mode) else found.st_ctime_ns)
    return Identity(found.st_dev, found.st_ino, born, found.st_nlink if stat.S_ISREG(found.st_mode) else 0)


def mount_types() -> dict[str, str]:
    """The type of the file system at each mount point."""
    with open("/proc/self/mounts", "rb") as file:
        rows = [line.split(b" ") for line in file]
    return {_unescape(row[1]): row[2].decode(errors="replace") for row in rows}


def remote_mounts() -> frozenset[str]:
    """Where files can change without this kernel knowing, so that inotify stays silent."""
    return frozenset(point for point, kind in mount_types().items() if kind.partition(".")[0] in _REMOTE)


def can_mark(prefix: str) -> bool:
    """Whether we may put such extended attributes on files in the state folder."""
    try:
        os.setxattr(places.state_dir(), f"{prefix.partition('.')[0]}.sandbox", b"")
    except OSError:
        return False
    return True


def make_read_only_for_thread(paths: list[str]) -> None:
    """Give this thread, and the children that it starts, a mount namespace in which these paths are read-only."""

    def check(result: int) -> None:
        if result:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    check(_libc.unshare(_CLONE_NEWNS))
    check(_libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_SLAVE), None))
    for path in map(os.fsencode, paths):
        kept = os.statvfs(path).f_flag & (os.ST_NOSUID | os.ST_NOEXEC)  # `mount` has the same numbers for these.
        check(_libc.mount(path, path, None, ctypes.c_ulong(_MS_BIND), None))
        check(_libc.mount(None, path, None, ctypes.c_ulong(_MS_REMOUNT | _MS_BIND | _MS_RDONLY | kept), None))


def boot_id() -> bytes | None:
    """Differs between kernels, and between two starts of one."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except FileNotFoundError:
        return None


def umask() -> int:
    """This process's umask. `os.umask` can only read it by setting it, which other threads would see."""
    try:
        with open("/proc/self/status", "rb") as file:
            return int(file.read().partition(b"Umask:")[2].split()[0], 8)
    except (OSError, IndexError):
        return 0o022


def file_time_boundary(folder: Path) -> int:
    """Return a time that separates file times: those of earlier changes are not later, and all from now on are.

    File times lag the clock by up to a few milliseconds. Newer kernels catch up when one file is stamped twice.
    """
    moment = time.time_ns()
    while True:
        for _ in range(3):
            os.utime(folder)
            if os.stat(folder).st_ctime_ns > moment:
                return moment
        if time.clock_gettime_ns(_COARSE_CLOCK) > moment or time.time_ns() < moment:
            return moment
        time.sleep(0.0005)


def _unescape(path: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), path))


def open_handle(
    path: str | os.PathLike[str], *, folder: bool = False, follow: bool = False, dir_fd: int | None = None
) -> int:
    """A descriptor that only refers to a path. It needs no right to read, and closing it ends no lock on the file."""
    flags = os.O_PATH | (os.O_DIRECTORY if folder else 0) | (0 if follow else os.O_NOFOLLOW)
    return os.open(path, flags, dir_fd=dir_fd)


@contextmanager
def pinned(path: str) -> Iterator[tuple[str, os.stat_result, tuple[int, ...]]]:
    """A name for what is at `path` that no link can divert, its status, and the descriptors that the name needs."""
    handle = open_handle(path)
    try:
        yield descriptor_path(handle), os.fstat(handle), (handle,)
    finally:
        os.close(handle)


def reserve_inode(path: str) -> os.stat_result:
    """The status of a file whose inode number no other will get while this process lives."""
    return os.fstat(open_handle(path, follow=True))


def is_handle(fd: int) -> bool:
    return bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_PATH)


def descriptor_path(fd: int) -> str:
    """A short path that leads to what a descriptor refers to, wherever that has been moved."""
    return f"/proc/self/fd/{fd}"


def open_descriptors() -> list[int]:
    return list(map(int, os.listdir("/proc/self/fd")))


def real_folder(path: str) -> str | None:
    """`realpath` of a folder, or None if there is none. The kernel resolves it several times faster than Python."""
    try:
        handle = open_handle(path, folder=True, follow=True)
    except OSError:
        return None
    try:
        return os.readlink(descriptor_path(handle))
    finally:
        os.close(handle)


def attribute_names(path: str, *, follow: bool = True) -> list[str]:
    """The names of a file's extended attributes."""
    return os.listxattr(path, follow_symlinks=follow)


def attribute(path: str, name: str) -> bytes | None:
    """The value of an extended attribute, or None if the file has none of that name."""
    return os.getxattr(path, name) if name in os.listxattr(path) else None


def is_opaque(folder: str, marks: str) -> bool:
    """Whether a folder in an overlay's upper layer hides the one below it. `marks` is the prefix of its attributes."""
    return attribute(folder, marks + "opaque") == b"y"


def user_attributes(path: str) -> dict[str, bytes]:
    """Access lists and users' extended attributes, as far as they can be read. No link is followed."""
    found = {}
    with suppress(OSError):
        for name in os.listxattr(path, follow_symlinks=False):
            if name.startswith(("user.", "system.posix_acl_")):
                found[name] = os.getxattr(path, name, follow_symlinks=False)
    return found


def copy_user_attributes(source: str, target: str) -> None:
    with suppress(OSError):
        for name, value in user_attributes(source).items():
            os.setxattr(target, name, value, follow_symlinks=False)


def all_attributes(file: str | int) -> dict[str, bytes]:
    """Every extended attribute that can be read. A path is followed."""
    found = {}
    with suppress(OSError):
        for name in os.listxattr(file):
            found[name] = os.getxattr(file, name)
    return found


def set_attribute(file: str | int, name: str, value: bytes | None) -> None:
    """Set one that `all_attributes` gave, or with None remove it."""
    if value is None:
        os.removexattr(file, name)
    else:
        os.setxattr(file, name, value)


def clone_file(source: int, folder: int, name: str) -> int | None:
    """Make and open a file that shares another's blocks. None, with nothing made, if the file system cannot."""
    made = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    try:
        fcntl.ioctl(made, _FICLONE, source)
    except OSError:
        os.close(made)
        os.unlink(name, dir_fd=folder)
        return None
    return made


def exchange(first: str, second: str) -> bool:
    """Swap two names in one step. Returns false, having done nothing, if the file system cannot."""
    return _rename_with(_RENAME_EXCHANGE, first, second)


def rename_exclusively(source: str, target: str) -> bool:
    """Rename, or raise `FileExistsError`. Returns false, having done nothing, if the file system cannot."""
    return _rename_with(_RENAME_NO_REPLACE, source, target)


def _rename_with(flag: int, source: str, target: str) -> bool:
    """Returns false if the C library or the file system lacks the flag."""
    if _renameat2 is None:
        return False
    sys.audit("os.rename", source, target, -1, -1)
    if _renameat2(_AT_CWD, os.fsencode(source), _AT_CWD, os.fsencode(target), flag) == 0:
        return True
    if (code := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
        return False
    raise OSError(code, os.strerror(code), target)


def sync_file_system(fd: int) -> None:
    """Put on disk the whole file system that holds a file."""
    if _libc.syncfs(fd):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def sync_file(fd: int | IO[bytes]) -> None:
    """Put a file, or a folder's names, on disk."""
    os.fsync(fd)


def allocate(fd: int, size: int) -> None:
    """Reserve room for a file. That changes no byte of it, and inotify reports a write."""
    os.posix_fallocate(fd, 0, size)


def copy_range(source: int, target: int, offset: int, count: int) -> int:
    """Copy some bytes at an offset to the target's position, and return how many."""
    return os.sendfile(target, source, offset, count)


def sync_data(fd: int) -> None:
    """Put a file's content on disk, without waiting for its times."""
    os.fdatasync(fd)


def start_writeback(fd: int) -> None:
    """Start writing a file to disk, and do not wait. Files that are started together share one wait later."""
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def is_written_or_locked(fd: int) -> bool | None:
    """Whether any program has a file open or mapped for writing, or locked. None if the kernel will not say."""
    try:
        any_lock = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
        if _FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, any_lock))[0] != fcntl.F_UNLCK:
            return True
        # Both are given up by hand, since a child that another thread has just forked shares the descriptor.
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(fd, fcntl.LOCK_UN)
        # Whoever opens the file during the lease sends us a signal. The usual SIGIO kills, and SIGURG is ignored.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        # NFS refuses every lease that its server has not delegated, so there a refusal proves nothing.
        return None if _is_on_a_file_server(fd) else True
    except OSError:
        return None
    return False


def _is_on_a_file_server(fd: int) -> bool:
    device = os.fstat(fd).st_dev
    mounts = (line.split() for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    wanted = b"%d:%d" % (os.major(device), os.minor(device))
    return any(row[2] == wanted and row[row.index(b"-") + 1].startswith((b"nfs", b"cifs", b"smb")) for row in mounts)


def writers_and_lockers(files: Collection[FileId], fresh: bool = True) -> Iterator[tuple[FileId, str]]:
    """Those of the files that are locked, or that a process we may look into writes to, each with a process id.

    Without `fresh`, a system on which asking is slow may answer from a moment ago.
    """
    with suppress(OSError):
        for line in Path("/proc/locks").read_text().splitlines():
            *_, pid, place, _, _ = line.split()
            is_lock = "ADVISORY" in line and place.count(":") == 2
            if is_lock and (file := _file_id(*place.split(":"))) in files:
                yield file, pid
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    # The link's own mode says how the file was opened.
                    if os.lstat(link := f"/proc/{pid}/fd/{fd}").st_mode & stat.S_IWUSR:
                        found = os.stat(link)
                        if (file := (found.st_dev, found.st_ino)) in files:
                            yield file, pid
            for line in Path(f"/proc/{pid}/maps").read_text(errors="replace").split("\n"):
                if " rw-s " in line[:40]:
                    _, _, _, device, inode, *_ = line.split()
                    if (file := _file_id(*device.split(":"), inode)) in files:
                        yield file, pid


def _file_id(*numbers: str) -> FileId:
    major, minor, inode = numbers
    return os.makedev(int(major, 16), int(minor, 16)), int(inode)


def children_of(pid: int) -> list[int]:
    """The children of a process that has one thread."""
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def own_cgroups() -> str:
    """The kernel's list of this process's cgroups, one hierarchy a line."""
    return Path("/proc/self/cgroup").read_text()


def process_name(pid: str) -> str | None:
    try:
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").removesuffix("\n")
    except OSError:
        return None


def command_line(pid: int) -> str:
    """A process's arguments, each ended by NUL. Empty if it is gone."""
    with suppress(OSError), open(f"/proc/{pid}/cmdline", errors="replace") as file:
        return file.read()
    return ""


def session_folder() -> str | None:
    """A folder that the processes of this session, and no others, agree on. None if the session's leader is gone."""
    folder = f"/proc/{os.getsid(0)}"
    return folder if os.path.exists(folder) else None


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0))


def peer_credentials(connection: _socket.socket) -> tuple[int, int]:
    """The process id and the user id at the other end of a Unix socket."""
    pid, uid, _ = memoryview(connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)).cast("I")
    return pid, uid


def resize_pipe(fd: int, size: int) -> int:
    """Set how many bytes a pipe holds, and return what the kernel rounded that up to."""
    return fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, size)


def memory_file(name: str) -> int:
    """A new file that is in no folder and on no disk."""
    return os.memfd_create(name)
