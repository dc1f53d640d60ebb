"""Facts about this machine: its mounts, its clock for file times, and whether it can make a copy-on-write view."""

import os
import re
import sys
import time
from pathlib import Path

from sandbox import places
from sandbox.pathnames import within

_COARSE_CLOCK = 5  # CLOCK_REALTIME_COARSE, which file times come from.
_VIEW_KERNEL = (5, 11)
_NO_UPPER = ("overlay", "nfs", "fuse", "cifs", "smb", "9p", "virtiofs", "ecryptfs")
_REMOTE = ("nfs", "nfs4", "cifs", "smb3", "9p", "virtiofs", "vboxsf", "ceph", "lustre", "afs", "fuse")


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
    if sys.platform != "linux":
        return False
    try:
        os.setxattr(places.state_dir(), f"{prefix.partition('.')[0]}.sandbox", b"")
    except OSError:
        return False
    return True


def why_no_view(workspace: str, marks: str) -> str | None:
    """What stands in the way whichever backend is used."""
    release = os.uname().release
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < _VIEW_KERNEL:
        return f"Linux {release} is older than 5.11."
    state = os.path.realpath(places.state_dir())
    move = "Set XDG_STATE_HOME to a folder on a local disk, outside the workspace."
    if within(state, workspace):
        return f"the state folder {state} is inside the workspace. {move}"
    types = mount_types()
    holder = max((point for point in types if within(state, point)), key=len, default="")
    if types.get(holder, "").startswith(_NO_UPPER) or not can_mark(marks):
        return f"the file system of the state folder {state} cannot hold one. {move}"
    if below := next((point for point in types if point.startswith(f"{workspace}/")), None):
        return f"another file system is mounted at {below}, and a view would show it empty."
    return None


def umask() -> int:
    """Read without setting it, which other threads would see."""
    try:
        with open("/proc/self/status", "rb") as file:
            return int(file.read().partition(b"Umask:")[2].split()[0], 8)
    except (OSError, IndexError):
        return 0o022


def turn_of_the_clock(folder: Path) -> int:
    """A moment that no earlier change is stamped after, and that every change from now on is.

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
