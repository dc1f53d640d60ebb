"""Watches over the mounts that guard hidden and protected paths, and over the writes of a write lane.

The kernel takes a mount off a file that the host deletes or replaces, and moves it along with a file that the host
renames. Whatever has the name afterwards is uncovered. `FallenMounts` notices that.

Seccomp holds each system call that can change a path (`system_calls`) until the thread of the `WriteMonitor` lets it go
on. That thread does three things first. It refuses writes to a protected path that has lost its mount. It has what
stands at the path saved for undo (`undo_log`). And it records when commands make names or open files for writing, so
that the host can tell the user's new files from theirs. That record has only times, which no command can falsify.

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

from sandbox.runner import processes
from sandbox.runner.protocol import BOOT_ID, INTERVAL, MAX_INTERVALS, RECORD, UNFINISHED
from sandbox.runner.system_calls import ALTER, LINK, OPEN, REMOVE, RENAME, RETIME, HeldCall, followed, hold_calls
from sandbox.runner.undo_log import CallLog, UndoLogs, walk

_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_REQUEST, _RESPONSE = struct.Struct("QI4xiI8x6Q"), struct.Struct("QqiI")
_COARSE_CLOCK = 5
_MAKING_NO_NAME = (REMOVE, ALTER, RETIME)
_CLOSE_EVERY = 0.05
"""Seconds after which the paths that commands have finished with are logged, even if calls keep coming."""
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
        self._changing: dict[int, tuple[int, list[str]]] = {}
        """For each thread, the number of the last call that had paths saved, and those paths."""
        self._file_names = {os.path.basename(path) for path in mounts.files}
        self._count = self._start = 0
        self.undo_logs = UndoLogs()
        # The thread starts before the filter, which would hold its own writes for ever.
        filtered = _thread.allocate_lock()
        with filtered:
            _thread.start_new_thread(self._serve, (filtered,))
            self._listener = hold_calls() if processes.read_kernel_file(BOOT_ID) == hosts_boot_id else -1
            self.listening = self._listener >= 0
        if self.listening:
            self._write(0)
            self.undo_logs.announce()

    def note_running(self) -> None:
        """Renew the file's time. `utime` would be held, and might have to wait for a large copy."""
        os.ftruncate(self._record, MAX_INTERVALS * INTERVAL.size)

    def _serve(self, filtered: _thread.LockType) -> None:
        with filtered:
            if not self.listening:
                return
        try:
            waiting, wait, mount_table, close_at = select.poll(), _FIRST_WAIT, open_mount_table(), 0.0
            waiting.register(mount_table, select.POLLPRI)
            waiting.register(self._listener, select.POLLIN)
            while True:
                ready = dict(waiting.poll(wait if self._callers or self.undo_logs.has_open_paths else None))
                if mount_table in ready:
                    self._mounts.check_hidden()
                    self._mounts.check_protected()
                if self._listener in ready:
                    self._answer()
                if self._callers and (not ready or len(self._callers) > MAX_CALLERS):
                    self._end_interval_if_idle()
                if not ready or time.monotonic() > close_at:
                    self._close_finished_paths()
                    close_at = time.monotonic() + _CLOSE_EVERY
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
        call = HeldCall(thread, architecture, number, arguments)
        if call.kind not in _MAKING_NO_NAME:
            if not self._callers:
                self._start = time.clock_gettime_ns(_COARSE_CLOCK)
                self._write(UNFINISHED)
            self._callers[thread] = number
        # The runner's own file operations have been judged by the policy, and the host saves what they replace.
        if _is_runner_thread(thread):
            error = 0
        else:
            error = errno.EROFS if self._refuses(call) else 0 if self._saves(call, number) else errno.EDQUOT
        try:
            fcntl.ioctl(self._listener, _SEND, _RESPONSE.pack(cookie, 0, -error, 0 if error else _CONTINUE))
        except FileNotFoundError:
            return  # the caller has died, or is handling a signal

    def _refuses(self, call: HeldCall) -> bool:
        """Whether the call names a protected path that has no mount, or moves a folder above one.

        A protected file is refused even while it has its mount, which could fall off before the call runs.
        """
        unmounted = self._mounts.writable
        if self._mounts.exposed:
            return True
        try:
            if not unmounted and (call.kind in _MAKING_NO_NAME or call.only_creates):
                return False
            for index in range(len(call.places)):
                if (unmounted or call.text(index).rpartition("/")[2] in self._file_names) and (
                    entry := call.entry(index)
                ):
                    is_source = index < len(call.places) - 1
                    for named in {entry, entry if call.kind == REMOVE else followed(entry)}:
                        if named in self._mounts.files and not is_source:
                            return True
                        if any(_within(named, other) or (is_source and _within(other, named)) for other in unmounted):
                            return True
        except OSError:
            return bool(unmounted)
        return False

    def _saves(self, call: HeldCall, number: int) -> bool:
        """Have all that the call may change saved. Returns whether it may go on."""
        log = self.undo_logs.of(processes.tag_of(call.thread))
        if log is None:
            return True
        try:
            paths = _changed_by(call, log)
        except OSError as error:
            # With a wrong address or a loop of links, or if the caller has died, the call fails in any case.
            unseen = error.errno == errno.ENAMETOOLONG or str(error.filename).endswith("/mem")
            return not unseen or isinstance(error, (FileNotFoundError, ProcessLookupError)) or log.cannot_see()
        self._changing[call.thread] = number, paths
        return not paths or log.before(paths)

    def _close_finished_paths(self) -> None:
        changing = self._changing.items()
        self._changing = {thread: call for thread, call in changing if call[1] and _may_be_in(thread, call[0])}
        self.undo_logs.close_finished({path for _, paths in self._changing.values() for path in paths})

    def _end_interval_if_idle(self) -> None:
        self._callers = {thread: number for thread, number in self._callers.items() if _may_be_in(thread, number)}
        if not self._callers:
            self._write(time.time_ns())
            self._count += 1

    def _write(self, end: int) -> None:
        os.pwrite(self._record, INTERVAL.pack(self._start, end), self._count % MAX_INTERVALS * INTERVAL.size)


def _changed_by(call: HeldCall, log: CallLog) -> list[str]:
    """The paths that a call may change, of those that the log looks after."""
    if not call.places or (entry := call.entry(len(call.places) - 1)) is None:
        return []
    if call.kind == RENAME:
        sides = [call.entry(0) or "", entry]
        if not all(map(log.covers, sides)):  # Each root is a mount, and nothing is renamed from one to another.
            return []
        # What is in a folder moves with it, and the two sides may be exchanged.
        inside = [found.path[len(side) :] for side in sides if not os.path.islink(side) for found in walk(side)]
        for name in ("", *inside):
            log.note_new_name(sides[0] + name, entry + name)
        return [side + name for side in sides for name in ("", *inside)]
    if call.kind == RETIME:  # A new time alone is not worth a copy.
        return list(filter(log.knows, {entry, followed(entry)}))
    path = followed(entry) if call.kind in (OPEN, ALTER) else entry
    if not log.covers(path):
        return []
    if call.kind == LINK:
        log.note_new_name(call.entry(0) or "", path)
    if not os.path.lexists(path):
        return (
            [] if call.kind in (REMOVE, ALTER) or (call.kind == OPEN and not call.open_flags & os.O_CREAT) else [path]
        )
    if call.kind == REMOVE:
        return [path]
    return [] if call.only_creates else [path, *log.other_names(path)]


def _is_runner_thread(thread: int) -> bool:
    return os.access(f"/proc/1/task/{thread}", os.F_OK)


def _may_be_in(thread: int, number: int) -> bool:
    """Whether a thread may still be in this system call.

    The kernel names the call only of a thread that is asleep, and only if we may trace it.
    """
    state = processes.read_kernel_file(f"/proc/{thread}/syscall").split()[:1]
    if state and state != [b"running"]:
        return state == [b"%d" % number]
    is_zombie = processes.read_kernel_file(f"/proc/{thread}/stat").rpartition(b")")[2].startswith(b" Z")
    return not is_zombie and os.path.exists(f"/proc/{thread}") and not _is_runner_thread(thread)


def _within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")
