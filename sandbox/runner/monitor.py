"""Watches over the mounts that guard hidden and protected paths, and over the writes of a write lane.

The kernel takes a mount off a file that the host deletes or replaces, and moves it along with a file that the host
renames. Whatever has the name afterwards is uncovered. `FallenMounts` notices that.

`WriteMonitor` records when commands make names or open files for writing, so that the host can tell the user's changes
from theirs. Seccomp holds each such system call until the monitor's thread lets it go on. Only times are recorded. A
path that we read from the caller's memory can differ from the one that the kernel then uses, but no call can run before
we have let it. Paths serve only to refuse writes to a protected path that has lost its mount.

The record is a ring of intervals in a file that only the runner has open. An interval lasts from the first call until
every caller has been seen to leave its call. The file's own time says when a command was last known to be running.
"""

from __future__ import annotations

import _thread
import errno
import fcntl
import os
import select
import struct
import time

from sandbox.runner import hardening, processes
from sandbox.runner.hardening import ALLOW, AND, ARCHITECTURE, ARGUMENTS, JUMP_IF_EQUAL, LOAD, NUMBER, RETURN
from sandbox.runner.protocol import BOOT_ID, INTERVAL, MAX_INTERVALS, RECORD, UNFINISHED

TYPE_CHECKING = False

if TYPE_CHECKING:
    from collections.abc import Sequence

    Signature = tuple[int | None, Sequence[tuple[int | None, int]]]
    """Which argument of a system call holds its open flags, and which hold each folder and path."""


_X86_64, _X86, _ARM64, _ARM, _RISCV64 = 0xC000003E, 0x40000003, 0xC00000B7, 0x40000028, 0xC00000F3
_COLUMNS = {_X86_64: 0, _X86: 1, _ARM: 2, _ARM64: 3, _RISCV64: 3}
# A call's number in each of those columns, the argument with its open flags, and those with each folder and path.
_CREATING = (
    ((83, 39, 39, None), None, [(None, 0)]),  # mkdir
    ((258, 296, 323, 34), None, [(0, 1)]),  # mkdirat
    ((133, 14, 14, None), None, [(None, 0)]),  # mknod
    ((259, 297, 324, 33), None, [(0, 1)]),  # mknodat
    ((88, 83, 83, None), None, [(None, 1)]),  # symlink
    ((266, 304, 331, 36), None, [(1, 2)]),  # symlinkat
    ((86, 9, 9, None), None, [(None, 0), (None, 1)]),  # link
    ((265, 303, 330, 37), None, [(0, 1), (2, 3)]),  # linkat
)
_CALLS = (
    *_CREATING,
    ((2, 5, 5, None), 1, [(None, 0)]),  # open
    ((257, 295, 322, 56), 2, [(0, 1)]),  # openat
    ((437, 437, 437, 437), None, [(0, 1)]),  # openat2, whose flags a filter cannot read
    ((85, 8, 8, None), None, [(None, 0)]),  # creat
    ((82, 38, 38, None), None, [(None, 0), (None, 1)]),  # rename
    ((264, 302, 329, 38), None, [(0, 1), (2, 3)]),  # renameat
    ((316, 353, 382, 276), None, [(0, 1), (2, 3)]),  # renameat2
)
_SIGNATURES = {(arch, call[0][column]): call[1:] for arch, column in _COLUMNS.items() for call in _CALLS}
_NEVER_REPLACING = {(arch, call[0][column]) for arch, column in _COLUMNS.items() for call in _CREATING}
"""Like an open with O_EXCL, these fail if the name exists, so they cannot change a mounted file."""
_IO_URING_SETUP = 425
_SECCOMP = {"x86_64": 317, "aarch64": 277, "riscv64": 277}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_JUMP_IF_ANY_BIT, _NOTIFY = 0x45, 0x7FC00000
_NEW_LISTENER, _UNINTERRUPTED = 8, 32
_RECEIVE, _SEND, _SET_FLAGS, _SAME_CORE, _CONTINUE = 0xC0502100, 0xC0182101, 0x40082104, 1, 1
_REQUEST, _RESPONSE = struct.Struct("QI4xiI8x6Q"), struct.Struct("QqiI")
_AT_CWD, _COARSE_CLOCK = -100, 5
_FIRST_WAIT, MAX_WAIT = 2, 256
"""Milliseconds until we look whether the callers have left their calls. The wait doubles while one has not."""
MAX_CALLERS = 4096


class FallenMounts:
    """Which guarded paths have lost their mounts, for good. The main thread and the monitor's thread both use it."""

    def __init__(self, hidden: list[str], protected: list[str]) -> None:
        self.exposed: str | None = None
        """A hidden path that commands can read. Nothing may run here any more."""
        self.writable: frozenset[str] = frozenset()
        """Protected paths that no mount covers. The write monitor refuses them by name."""
        self._masks = {path: _identity(path) for path in hidden}
        self._protected = protected
        self.files = {path for path in protected if os.path.isfile(path)}
        """The protected files, whose mounts can fall off at any moment."""

    def check_hidden(self) -> str | None:
        """If this gives None, then whatever a command wrote before now was written with every mask in place."""
        for path, mask in self._masks.items():
            if _identity(path) not in (mask, None):
                self.exposed = self.exposed or path
        return self.exposed

    def check_protected(self) -> None:
        if found := [path for path in self._protected if path not in self.writable and not _is_read_only(path)]:
            self.writable |= set(found)

    def add(self, hidden: list[str], protected: list[str]) -> None:
        """Take in paths that the host has made since the lane started, and that never had a mount."""
        self.exposed = self.exposed or next(iter(hidden), None)
        self._protected = [*self._protected, *protected]
        self.check_protected()


def open_mount_table() -> int:
    """A descriptor that polls as POLLPRI once after each change to the lane's mounts."""
    return os.open("/proc/self/mountinfo", os.O_RDONLY)


def _identity(path: str) -> tuple[int, int] | None:
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino


def _is_read_only(path: str) -> bool:
    try:
        return bool(os.statvfs(path).f_flag & os.ST_RDONLY) and not os.path.islink(path)
    except OSError:
        return False


class WriteMonitor:
    """Where the kernel offers no listener, or the host has another clock, the record stays one unfinished interval."""

    def __init__(self, mounts: FallenMounts, hosts_boot_id: bytes) -> None:
        self._mounts = mounts
        self._record = os.open(RECORD, os.O_WRONLY)
        self._callers: dict[int, int] = {}
        """The number of the call that each thread may still be in."""
        self._file_names = {os.path.basename(path) for path in mounts.files}
        self._count = self._start = 0
        self._listener = _listen() if processes.read_kernel_file(BOOT_ID) == hosts_boot_id else -1
        self.listening = self._listener >= 0
        if self.listening:
            self._write(0)
            _thread.start_new_thread(self._serve, (open_mount_table(),))

    def note_running(self) -> None:
        os.utime(self._record)

    def _serve(self, mount_table: int) -> None:
        try:
            waiting, wait = select.poll(), _FIRST_WAIT
            waiting.register(mount_table, select.POLLPRI)
            waiting.register(self._listener, select.POLLIN)
            while True:
                ready = dict(waiting.poll(wait if self._callers else None))
                if mount_table in ready:
                    self._mounts.check_hidden()
                    self._mounts.check_protected()
                if self._listener in ready:
                    self._answer()
                if not ready or len(self._callers) > MAX_CALLERS:
                    self._end_interval_if_idle()
                wait = _FIRST_WAIT if ready else min(2 * wait, MAX_WAIT)
        finally:
            os._exit(1)  # every command would hang without this thread

    def _answer(self) -> None:
        request = bytearray(_REQUEST.size)
        try:
            fcntl.ioctl(self._listener, _RECEIVE, request)
        except (FileNotFoundError, InterruptedError):
            return
        cookie, thread, number, architecture, *arguments = _REQUEST.unpack(request)
        if not self._callers:
            self._start = time.clock_gettime_ns(_COARSE_CLOCK)
            self._write(UNFINISHED)
        self._callers[thread] = number
        refused = self._refuses(thread, (architecture, number & hardening.WITHOUT_X32), arguments)
        response = _RESPONSE.pack(cookie, 0, -errno.EROFS, 0) if refused else _RESPONSE.pack(cookie, 0, 0, _CONTINUE)
        try:
            fcntl.ioctl(self._listener, _SEND, response)
        except FileNotFoundError:
            return  # the caller has died, or is handling a signal

    def _refuses(self, thread: int, call: tuple[int, int], arguments: list[int]) -> bool:
        """Whether the call names a protected path that has no mount, or moves a folder above one.

        A protected file is refused even while it has its mount, which could fall off before the call runs.
        """
        (flags, places), unmounted = _SIGNATURES.get(call, (None, [])), self._mounts.writable
        if self._mounts.exposed:
            return not _is_runner_thread(thread)
        if not unmounted and (call in _NEVER_REPLACING or (flags is not None and arguments[flags] & os.O_EXCL)):
            return False
        for index, (folder, address) in enumerate(places):
            try:
                path = _read_path(thread, arguments[address])
            except (OSError, OverflowError):
                return bool(unmounted) and not _is_runner_thread(thread)
            if unmounted or path.rpartition("/")[2] in self._file_names:
                is_source = index < len(places) - 1
                for named in _resolve(thread, _AT_CWD if folder is None else _as_int(arguments[folder]), path):
                    if named in self._mounts.files and not is_source:
                        return True
                    if any(_within(named, other) or (is_source and _within(other, named)) for other in unmounted):
                        return True
        return False

    def _end_interval_if_idle(self) -> None:
        self._callers = {thread: number for thread, number in self._callers.items() if _may_be_in(thread, number)}
        if not self._callers:
            self._write(time.time_ns())
            self._count += 1

    def _write(self, end: int) -> None:
        os.pwrite(self._record, INTERVAL.pack(self._start, end), self._count % MAX_INTERVALS * INTERVAL.size)


def _is_runner_thread(thread: int) -> bool:
    """The runner's own file operations have been judged by the policy."""
    return os.path.exists(f"/proc/1/task/{thread}")


def _may_be_in(thread: int, number: int) -> bool:
    """Whether a thread may still be in this system call.

    The kernel names the call only of a thread that is asleep, and only if we may trace it.
    """
    state = processes.read_kernel_file(f"/proc/{thread}/syscall").split()[:1]
    if state and state != [b"running"]:
        return state == [b"%d" % number]
    is_zombie = processes.read_kernel_file(f"/proc/{thread}/stat").rpartition(b")")[2].startswith(b" Z")
    return not is_zombie and os.path.exists(f"/proc/{thread}") and not _is_runner_thread(thread)


def _as_int(argument: int) -> int:
    return (argument + (1 << 31)) % (1 << 32) - (1 << 31)


def _within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def _read_path(thread: int, address: int) -> str:
    memory = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        return os.fsdecode(os.pread(memory, 4096, address).partition(b"\0")[0])
    finally:
        os.close(memory)


def _resolve(thread: int, folder: int, path: str) -> tuple[str, ...]:
    """Where a caller's path leads, without and with following a link at its end."""
    for alias, meaning in (("/proc/self/", ""), ("/proc/thread-self/", ""), ("/dev/fd/", "fd/")):
        if path.startswith(alias):
            path = f"/proc/{thread}/{meaning}{path.removeprefix(alias)}"
    path = os.path.join(f"/proc/{thread}/cwd" if folder == _AT_CWD else f"/proc/{thread}/fd/{folder}", path)
    above, name = os.path.split(path)
    try:
        entry = os.path.normpath(os.path.join(os.path.realpath(above), name))
        return entry, os.path.realpath(entry)
    except (OSError, RecursionError):  # the caller has died, or its links are too many for the kernel too
        return ()


def _listen() -> int:
    """Install the filter, and give its listener. -1 before Linux 5.5, or inside a container that has a listener."""
    call = _SECCOMP.get(os.uname().machine)
    if call is None or hardening.kernel_version() < (5, 5):
        return -1
    flags = _NEW_LISTENER | (_UNINTERRUPTED if hardening.kernel_version() >= (5, 19) else 0)
    listener = hardening.with_filter(_filter(), lambda program: hardening.LIBC.syscall(call, 1, flags, program))
    if listener >= 0 and hardening.kernel_version() >= (6, 6):
        fcntl.ioctl(listener, _SET_FLAGS, _SAME_CORE)
    return listener


def _filter() -> hardening.Steps:
    """io_uring is refused, because its operations make no system calls."""
    steps = [(LOAD, 0, 0, ARCHITECTURE)]
    for architecture, column in _COLUMNS.items():
        block = [(LOAD, 0, 0, NUMBER), (AND, 0, 0, hardening.WITHOUT_X32)]
        block += [(JUMP_IF_EQUAL, 0, 1, _IO_URING_SETUP), (RETURN, 0, 0, hardening.REFUSE)]
        for numbers, flags, _ in _CALLS:
            then = [(RETURN, 0, 0, _NOTIFY)]
            if flags is not None:
                test = [(LOAD, 0, 0, ARGUMENTS + 8 * flags), (_JUMP_IF_ANY_BIT, 0, 1, _WRITING)]
                then = [*test, *then, (RETURN, 0, 0, ALLOW)]
            if (number := numbers[column]) is not None:
                block += [(JUMP_IF_EQUAL, 0, len(then), number), *then]
        steps += [(JUMP_IF_EQUAL, 0, len(block) + 1, architecture), *block, (RETURN, 0, 0, ALLOW)]
    return [*steps, (RETURN, 0, 0, _NOTIFY)]
