"""Saves what stands at a path just before a command first changes it, so that the host can take the command back.

Theory of operation. The write monitor holds each system call that may change a path, and calls `CallLog.before` with
that path. Each call of the sandbox has a folder, which the host made and no command can reach. It holds the copies, and
a `log` of JSON lines. The first line is the host's: the `roots` to look after, the `room` for copies, and whether the
call is `strict`. The others are events:

    before TIME PATH STATUS COPY    the command is about to change PATH. STATUS is null if nothing is there.
    closed PATH STATUS              it has finished with PATH for now, and left this
    again TIME PATH                 it is about to change PATH once more, and nobody else has in between
    unsaved PATH                    no copy can be kept. For a strict call, the system call is then refused.

So the log says exactly which versions are the command's own. If a path differs from its last `closed`, somebody else
wrote it, and the next touch starts with a new `before`.

The host takes the events at any time, under a lock on the folder. It then removes the log or, while the command goes
on, replaces it by one that has a new `before` for each path that is still open. All state here follows from the log.
"""

from __future__ import annotations

import errno
import fcntl
import json
import os
import stat
import time

TYPE_CHECKING = False

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from typing import Any

    Status = list[Any]
    """The mode, size, mtime, inode, ctime, links, user, group and blocks, and a link's target."""

UNDO_LOGS = "/sandbox/activity/logs"
LOG, CURRENT, READY = "log", "current", "ready"
BEFORE, CLOSED, AGAIN, UNSAVED = "before", "closed", "again", "unsaved"
BLOCK = 4096
"""What a copy counts for at least."""
MAX_DEPTH = 500
"""The host needs a descriptor for each folder on the way to a path."""

_FOLDER = os.O_RDONLY | os.O_DIRECTORY
_F_SETSIG, _F_SETLEASE, _SIGURG = 10, 1024, 23


def status_of(found: os.stat_result, target: str = "") -> Status:
    times = (found.st_mtime_ns, found.st_ino, found.st_ctime_ns)
    return [found.st_mode, found.st_size, *times, found.st_nlink, found.st_uid, found.st_gid, found.st_blocks, target]


def stamp_of(status: Status | None) -> Status | None:
    """What differs once a path has been written. A folder's size and time follow from what is in it."""
    return status and (status[:1] if stat.S_ISDIR(status[0]) else status[:4])


def room_for(status: Status) -> int:
    return max(min(int(status[1]), int(status[8]) * 512), BLOCK)


def real_path(path: str, flags: int = 0) -> str:
    """Where a path leads. The kernel finds that several times faster than `os.path.realpath`."""
    handle = os.open(path, os.O_PATH | flags)
    try:
        return os.readlink(f"/proc/self/fd/{handle}")
    finally:
        os.close(handle)


def read_events(data: bytes) -> Iterator[Any]:
    """The header, then the events. A line that a kill or a full disk cut short announced nothing that happened."""
    for line in data.split(b"\n"):
        try:
            yield json.loads(line)
        except ValueError:
            continue


class UndoLogs:
    """The logs of one lane. The main thread calls `expect` and `started`, and the monitor's thread all else."""

    def __init__(self) -> None:
        self._folder = os.open(UNDO_LOGS, _FOLDER)
        self._latest = ""
        self._calls: dict[int | None, str] = {}
        """By the tag of its processes, the call that each command belongs to."""
        self._logs: dict[str, CallLog] = {}

    def announce(self) -> None:
        """Tell the host that system calls are held here."""
        os.close(os.open(READY, os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=self._folder))

    def expect(self) -> None:
        """A command is about to start. The host has left the name of its call."""
        try:
            self._latest = os.readlink(CURRENT, dir_fd=self._folder)
        except FileNotFoundError:
            self._latest = ""

    def started(self, tag: int, others: Iterable[int]) -> None:
        self._calls = {**{other: self._calls.get(other, "") for other in others}, tag: self._latest}

    def of(self, tag: int | None) -> CallLog | None:
        """The log for a process. One whose tag is not known has only just started, or has changed it."""
        name = self._calls.get(tag, self._latest)
        if name in self._logs and self._logs[name].is_removed():  # A call that is run again keeps its name.
            self._logs.pop(name).close()
        if name and name not in self._logs:
            self._drop_ended()
            try:
                self._logs[name] = CallLog(os.open(name, _FOLDER, dir_fd=self._folder))
            except FileNotFoundError:
                return None
        return self._logs.get(name)

    @property
    def has_open_paths(self) -> bool:
        return any(log.open_paths for log in self._logs.values())

    def close_finished(self, busy: set[str]) -> None:
        """Log each path that its command has finished with. A system call may still be under way on those in `busy`."""
        self._drop_ended()
        for log in self._logs.values():
            if log.open_paths:
                log.close_finished(busy)

    def _drop_ended(self) -> None:
        for name in self._logs.keys() - {self._latest, *self._calls.values()}:
            self._logs.pop(name).close()


class CallLog:
    def __init__(self, folder: int) -> None:
        self.strict = False
        self.open_paths: set[str] = set()
        self._folder, self._log = folder, -1
        self._roots: tuple[str, ...] = ()
        self._room = 0
        self._closed: dict[str, Status | None] = {}
        self._events: list[list[Any]] = []
        self._real_folders: dict[str, bool] = {}
        self._names_by_inode: dict[int, set[str]] = {}
        self._walked = False
        self._locked(lambda: True)

    def close(self) -> None:
        for fd in {self._folder, self._log} - {-1}:
            os.close(fd)

    def is_removed(self) -> bool:
        return not os.fstat(self._folder).st_nlink

    def covers(self, path: str) -> bool:
        return f"{path}/".startswith(self._roots)

    def knows(self, path: str) -> bool:
        return path in self.open_paths or path in self._closed

    def before(self, paths: Iterable[str]) -> bool:
        """Save the paths. Returns whether the system call may go on."""
        return self._locked(lambda: all(self._save(path) for path in paths if path not in self.open_paths))

    def cannot_see(self) -> bool:
        """Note a system call whose path cannot be read. Returns whether it may go on."""
        return self._locked(lambda: self._unsaved(""))

    def close_finished(self, busy: set[str]) -> None:
        def close() -> bool:
            os.utime(self._log)  # If the host dies, this tells for how long the open paths were still ours.
            for path in self.open_paths - busy:
                try:
                    if not _is_being_written(path):
                        self._note(CLOSED, path, self._status(path))
                except OSError:
                    continue
            return True

        self._locked(close)

    def note_new_name(self, path: str, new: str) -> None:
        """A file is about to be linked or renamed."""
        try:
            self._names_by_inode.setdefault(os.lstat(path).st_ino, set()).update((path, new))
        except OSError:
            return

    def other_names(self, path: str) -> list[str]:
        """The hard links of a file, which all change when it is written. Finding them may take one walk."""
        found = os.lstat(path)
        if found.st_nlink < 2 or not stat.S_ISREG(found.st_mode):
            return []
        names = [name for name in self._names_by_inode.get(found.st_ino, ()) if _is_name_of(found, name)]
        if len(names) >= found.st_nlink or self._walked:
            return list(filter(self.covers, names))
        self._walked = True
        for entry in (entry for root in self._roots for entry in walk(root[:-1])):
            self._names_by_inode.setdefault(entry.inode(), set()).add(entry.path)
        return self.other_names(path)

    def _locked(self, work: Callable[[], bool]) -> bool:
        """Do something with the host kept out, and write its events. A log that has ended refuses nothing."""
        fcntl.flock(self._folder, fcntl.LOCK_EX)
        try:
            if self._log < 0 or not os.fstat(self._log).st_nlink:
                self._reopen()
            if self._log < 0:
                return True
            allowed = work()
            data = "".join(f"\n{json.dumps(event)}" for event in self._events).encode()
            if data and os.write(self._log, data) < len(data):
                raise OSError(errno.ENOSPC, "The log was cut short")
            return allowed
        except OSError:
            self._reopen()
            return not self.strict
        finally:
            self._events.clear()
            self._real_folders.clear()
            fcntl.flock(self._folder, fcntl.LOCK_UN)

    def _reopen(self) -> None:
        if self._log >= 0:
            os.close(self._log)
        self._log, self.open_paths, self._closed = -1, set(), {}
        try:
            self._log = os.open(LOG, os.O_RDWR | os.O_APPEND, dir_fd=self._folder)
        except FileNotFoundError:
            return
        header, *events = read_events(os.pread(self._log, os.fstat(self._log).st_size, 0))
        self._roots, self._room = tuple(f"{root}/" for root in header["roots"]), header["room"]
        self.strict = header["strict"]
        for event in events:
            self._take_in(event)

    def _note(self, *event: Any) -> None:
        self._events.append(list(event))
        self._take_in(self._events[-1])

    def _take_in(self, event: list[Any]) -> None:
        if event[0] == CLOSED:
            self.open_paths.discard(event[1])
            self._closed[event[1]] = stamp_of(event[2])
        elif event[0] != UNSAVED:
            self.open_paths.add(event[2])
            if event[0] == BEFORE and event[4]:
                self._room -= room_for(event[3])

    def _save(self, path: str) -> bool:
        if path.count("/") > MAX_DEPTH:
            return self._unsaved(path)
        try:
            status = self._status(path)
        except PermissionError:
            return True  # Nor can the command reach it.
        if path in self._closed and self._closed[path] == stamp_of(status):
            self._note(AGAIN, time.time_ns(), path)
            return True
        copy = None
        if status and stat.S_ISREG(status[0]):
            try:
                if os.statvfs(path).f_flag & os.ST_RDONLY:
                    return True  # It is hidden or protected, and the kernel will refuse.
                # Where something may be lost, large files leave room for the small ones that follow.
                if room_for(status) <= (self._room if self.strict else self._room // 2):
                    copy = self._copy(path, status[0])
            except FileNotFoundError:
                return self._save(path) if self._status(path) != status else self._unsaved(path)
            except OSError:
                pass
            if copy is None and not self._unsaved(path):
                return False
        self._note(BEFORE, time.time_ns(), path, status, copy)
        return True

    def _unsaved(self, path: str) -> bool:
        self._note(UNSAVED, path)
        return not self.strict

    def _status(self, path: str) -> Status | None:
        """None also where a link has taken the place of a folder above."""
        above = path.rpartition("/")[0]
        try:
            found = os.lstat(path)
            if above not in self._real_folders:
                self._real_folders[above] = not above or real_path(above) == above
            if self._real_folders[above]:
                return status_of(found, os.readlink(path) if stat.S_ISLNK(found.st_mode) else "")
        except (FileNotFoundError, NotADirectoryError):
            pass
        return None

    def _copy(self, path: str, mode: int) -> str:
        source, name = _open_to_read(path, mode), os.urandom(8).hex()
        try:
            target = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self._folder)
            try:
                _copy_data(source, target)
                _copy_attributes(source, target)
            except OSError:
                os.unlink(name, dir_fd=self._folder)
                raise
            finally:
                os.close(target)
        finally:
            os.close(source)
        return name


def walk(top: str) -> Iterator[os.DirEntry[str]]:
    """All that is beneath a folder, as far as it can be listed. No link is followed."""
    pending = [top]
    while pending:
        try:
            entries = list(os.scandir(pending.pop()))
        except OSError:
            continue
        pending += (entry.path for entry in entries if entry.is_dir(follow_symlinks=False))
        yield from entries


def _is_name_of(file: os.stat_result, path: str) -> bool:
    try:
        return os.path.samestat(file, os.lstat(path))
    except OSError:
        return False


def _open_to_read(path: str, mode: int) -> int:
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        return os.open(path, flags)
    except PermissionError:
        os.chmod(path, stat.S_IMODE(mode) | stat.S_IRUSR)
    try:
        return os.open(path, flags)
    finally:
        os.chmod(path, stat.S_IMODE(mode))


def _copy_data(source: int, target: int) -> None:
    """Holes stay holes."""
    size, offset = os.fstat(source).st_size, 0
    while offset < size:
        try:
            offset = os.lseek(source, offset, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            break
        end = os.lseek(source, offset, os.SEEK_HOLE)
        os.lseek(target, offset, os.SEEK_SET)
        while offset < end:
            offset += os.sendfile(target, source, offset, end - offset) or size
    if os.lseek(target, 0, os.SEEK_END) < size:
        os.ftruncate(target, size)


def _copy_attributes(source: int, target: int) -> None:
    try:
        for name in os.listxattr(source):
            if name.startswith(("user.", "system.posix_acl_")):
                os.setxattr(target, name, os.getxattr(source, name))
    except OSError:
        return


def _is_being_written(path: str) -> bool:
    """The kernel refuses a read lease on a file that is open or mapped for writing."""
    try:
        if not stat.S_ISREG(os.lstat(path).st_mode):
            return False
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except (FileNotFoundError, NotADirectoryError):
        return False
    try:
        fcntl.fcntl(fd, _F_SETSIG, _SIGURG)
        fcntl.fcntl(fd, _F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(fd, _F_SETLEASE, fcntl.F_UNLCK)
    except OSError:
        return True
    finally:
        os.close(fd)
    return False
