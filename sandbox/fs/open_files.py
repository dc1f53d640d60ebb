"""Finds the files that a program has open for writing, or has locked.

Such a file must not be replaced or deleted: the program would write on into a file that no longer has a name, or hold
a lock that nobody else sees.

The kernel is asked about each file. It refuses a read lease on one that is open or mapped for writing, whatever the
user or the container, so the cost does not grow with the number of processes. /proc is searched once, and only to name
the programs, or where the file cannot be asked: it is another user's, its file system has no leases, or this process
has it open. macOS has no leases, so there the processes' open files are always listed.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Mapping

from sandbox.fs import system
from sandbox.fs.nofollow import ABSENT, NoFollowDir
from sandbox.fs.paths import FileId
from sandbox.text import first_few, visible

_UNKNOWN = "another program"


def holders(folder: str | NoFollowDir, paths: Iterable[str], *, identify: bool = True) -> dict[str, str]:
    """Those of some paths, relative to `folder`, that are open for writing or locked, each with who holds it.

    Without `identify`, no time is spent on finding out who.
    """
    if isinstance(folder, str):
        with NoFollowDir(folder) as tree:
            return holders(tree, paths, identify=identify)
    suspects: dict[str, FileId] = {}
    found = {}
    for path in paths:
        status = folder.stat(path)
        if status and stat.S_ISREG(status.st_mode):
            held = None if folder.is_open_here(status) else _ask_kernel(folder, path)
            if held is None or (held and identify):
                suspects[path] = status.st_dev, status.st_ino
            if held:
                found[path] = _UNKNOWN
    pids = dict(system.writers_and_lockers(set(suspects.values()), identify)) if suspects else {}
    return found | {path: _program(pids[file]) for path, file in suspects.items() if file in pids}


def describe_holders(held: Mapping[str, str]) -> str:
    """A clause for a message, from what `holders` returned."""
    paths, programs = first_few(sorted(held)), first_few(sorted(set(held.values())))
    return f"{paths} {'is' if len(held) == 1 else 'are'} open for writing or locked by {programs}"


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
        return system.is_written_or_locked(fd)
    finally:
        os.close(fd)


def _program(pid: str) -> str:
    name = system.process_name(pid)
    return _UNKNOWN if name is None else f"{visible(name, one_line=True)} (pid {pid})"
