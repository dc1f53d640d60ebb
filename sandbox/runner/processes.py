"""Which process belongs to which command.

Each command gets a number, its tag, as its hard limit on file locks. Linux has not enforced that limit since
2.4, but every descendant inherits it, through `setsid`, double forks and `env -i` alike, and none can raise it. Tags
grow, so a process that lowers its own can pass only for an older command, or for none.
"""

from __future__ import annotations

import os
import resource

_RLIMIT_LOCKS = 10
_PAGE = resource.getpagesize()
_UNTAGGED = resource.getrlimit(_RLIMIT_LOCKS)[1]

FIRST_TAG = (_UNTAGGED & (1 << 30) - 1) // 2


def set_tag(pid: int, tag: int) -> None:
    resource.prlimit(pid, _RLIMIT_LOCKS, (tag, tag))


def tag_of(pid: int) -> int | None:
    try:
        tag = resource.prlimit(pid, _RLIMIT_LOCKS)[1]
        if tag == _UNTAGGED:  # forked in the moment before its program was given the tag
            return resource.prlimit(os.getpgid(pid), _RLIMIT_LOCKS)[1]
        return tag
    except ProcessLookupError:
        return _UNTAGGED if os.path.exists(f"/proc/{pid}") else None
    except OSError:
        return None


def census() -> dict[int | None, list[int]]:
    """Every process but the runner, by tag, oldest first."""
    found: dict[int | None, list[int]] = {}
    for name in os.listdir("/proc"):
        if name.isdigit() and name != "1" and (tag := tag_of(int(name))) is not None:
            found.setdefault(tag, []).append(int(name))
    return found


def none_left() -> bool:
    """Whether the runner is alone. Unlike a census, this cannot miss a process that keeps forking."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return True
    return False


def send(signal: int, pids: list[int]) -> None:
    for pid in pids:
        try:
            os.kill(pid, signal)
        except OSError:
            continue


def weigh(pids: list[int]) -> tuple[int, int]:
    """Resident bytes, with shared pages counted each time, and threads."""
    memory = threads = 0
    for pid in pids:
        if fields := read(f"/proc/{pid}/stat").rpartition(b")")[2].split():
            threads += int(fields[17])
            memory += int(fields[21]) * _PAGE
    return memory, threads


def weigh_exactly(pids: list[int]) -> int:
    """Bytes that the kernel cannot take back, with shared pages counted once. Slow for large processes."""
    total = 0
    for pid in pids:
        rollup = read(f"/proc/{pid}/smaps_rollup")
        own = counter(rollup, b"Pss_Anon:") + counter(rollup, b"Pss_Shmem:")
        total += own << 10 or weigh([pid])[0]
    return total


def written(pids: list[int]) -> int:
    """Bytes that these processes, and the children that they waited for, wrote to storage."""
    return sum(counter(read(f"/proc/{pid}/io"), b"write_bytes:") for pid in pids)


def read(path: str) -> bytes:
    """A small file of the kernel's, or nothing if it is gone."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(4096)
    except OSError:
        return b""


def counter(text: bytes, name: bytes) -> int:
    words = text.split()
    return int(words[words.index(name) + 1]) if name in words else 0
