"""Finds the files that a program has open for writing, or has locked.

Such a file must not be replaced or deleted: the program would write on into a file that no longer has a name, or hold
a lock that nobody else sees.

The kernel is asked about each file. It refuses a read lease on one that is open or mapped for writing, whatever the
user or the container, so the cost does not grow with the number of processes. /proc is searched once, and only to name
the programs, or where the file cannot be asked: it is another user's, its file system has no leases, or this process
has it open.
"""

from __future__ import annotations

import fcntl
import os
import signal
import stat
import struct
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from sandbox.fs.nofollow import ABSENT, NoFollowDir
from sandbox.text import visible

MAX_NAMED = 5

_ANY_LOCK = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
_UNKNOWN = "another program"

_FileId = tuple[int, int]
"""A device and an inode."""


def holders(folder: str | NoFollowDir, paths: Iterable[str], *, identify: bool = True) -> dict[str, str]:
    """Those of some paths, relative to `folder`, that are open for writing or locked, each with who holds it.

    Without `identify`, no time is spent on finding out who.
    """
    if isinstance(folder, str):
        with NoFollowDir(folder) as tree:
            return holders(tree, paths, identify=identify)
    suspects: dict[str, _FileId] = {}
    found = {}
    for path in paths:
        status = folder.stat(path)
        if status and stat.S_ISREG(status.st_mode):
            held = None if folder.is_open_here(status) else _ask_kernel(folder, path)
            if held is None or (held and identify):
                suspects[path] = status.st_dev, status.st_ino
            if held:
                found[path] = _UNKNOWN
    pids = dict(_search_processes(set(suspects.values()))) if suspects else {}
    return found | {path: _program(pids[file]) for path, file in suspects.items() if file in pids}


def describe(held: Mapping[str, str]) -> str:
    """A clause for a message, from what `holders` returned."""
    paths = ", ".join(visible(path, one_line=True) for path in sorted(held)[:MAX_NAMED])
    more = f" and {len(held) - MAX_NAMED:,} more" if len(held) > MAX_NAMED else ""
    programs = ", ".join(sorted(set(held.values()))[:MAX_NAMED])
    return f"{paths}{more} {'is' if len(held) == 1 else 'are'} open for writing or locked by {programs}"


def _ask_kernel(tree: NoFollowDir, path: str) -> bool | None:
    """Whether a file is held, or None if the kernel will not say."""
    try:
        fd = tree.open(path)
    except BlockingIOError:  # A file server has a write lease on it.
        return True
    except ABSENT:
        return False
    except PermissionError:
        return None
    try:
        if struct.unpack_from("h", fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _ANY_LOCK))[0] != fcntl.F_UNLCK:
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
        return None if _is_remote(fd) else True
    except OSError:
        return None
    finally:
        os.close(fd)
    return False


def _is_remote(fd: int) -> bool:
    device = os.fstat(fd).st_dev
    mounts = (line.split() for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    wanted = b"%d:%d" % (os.major(device), os.minor(device))
    return any(row[2] == wanted and row[row.index(b"-") + 1].startswith((b"nfs", b"cifs", b"smb")) for row in mounts)


def _search_processes(files: Collection[_FileId]) -> Iterator[tuple[_FileId, str]]:
    """The files that are locked, or that a process we may look into writes to, each with a process id."""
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
                        status = os.stat(link)
                        if (file := (status.st_dev, status.st_ino)) in files:
                            yield file, pid
            for line in Path(f"/proc/{pid}/maps").read_text(errors="replace").split("\n"):
                if " rw-s " in line[:40]:
                    _, _, _, device, inode, *_ = line.split()
                    if (file := _file_id(*device.split(":"), inode)) in files:
                        yield file, pid


def _file_id(*numbers: str) -> _FileId:
    major, minor, inode = numbers
    return os.makedev(int(major, 16), int(minor, 16)), int(inode)


def _program(pid: str) -> str:
    try:
        name = Path(f"/proc/{pid}/comm").read_text(errors="replace").removesuffix("\n")
    except OSError:
        return _UNKNOWN
    return f"{visible(name, one_line=True)} (pid {pid})"
