"""The limits that cgroups put on this process, as they do inside a container or a pod."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from math import inf
from pathlib import Path
from typing import NamedTuple

from sandbox.fs import system

ROOT = Path("/sys/fs/cgroup")


class CgroupLimits(NamedTuple):
    """Each is infinite where there is none."""

    memory: float = inf
    cpus: float = inf
    processes: float = inf


@cache
def own_limits() -> CgroupLimits:
    try:
        return limits_of(ROOT, system.own_cgroups())
    except OSError:
        return CgroupLimits()


def own_memory_use() -> int:
    """Bytes that count against the tightest limit on memory, and that the kernel cannot simply drop."""
    return memory_use(_own_memory_folder())


def memory_use(folder: Path) -> int:
    words = (folder / "memory.stat").read_text().split()
    counts = dict(zip(words[::2], map(int, words[1::2]), strict=True))
    in_v1, in_v2 = ("total_rss", "total_shmem"), ("anon", "shmem", "slab_unreclaimable", "pagetables")
    names = in_v1 if "total_rss" in counts else in_v2
    return sum(counts.get(name, 0) for name in names)


@cache
def _own_memory_folder() -> Path:
    return min(_folders(ROOT, system.own_cgroups()), key=_memory_limit)


def _memory_limit(folder: Path) -> float:
    """Version 1 has no word for none, and gives the largest number of whole pages."""
    limits = (*_numbers(folder, "memory.max"), *_numbers(folder, "memory.limit_in_bytes"))
    return min((limit for limit in limits if limit < 1 << 62), default=inf)


def limits_of(root: Path, membership: str) -> CgroupLimits:
    """The tightest limits of a process's cgroups and of all above them, given its /proc/PID/cgroup."""
    memory = cpus = processes = inf
    for folder in _folders(root, membership):
        memory = min(memory, _memory_limit(folder))
        processes = min(processes, *_numbers(folder, "pids.max"), inf)
        match _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota > 0:
                cpus = min(cpus, quota / period)
    return CgroupLimits(memory, cpus, processes)


def _folders(root: Path, membership: str) -> Iterator[Path]:
    """A container may be told its path on the host, and yet have that folder as its root. The last parent is that."""
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or {"memory", "cpu", "pids"}.intersection(controllers.split(",")):
            own = Path(path.lstrip("/"))
            yield from (root / controllers / place for place in (own, *own.parents) if ".." not in place.parts)


def _numbers(folder: Path, *names: str) -> list[int]:
    """Empty if a file is missing, or says `max`."""
    with suppress(OSError, ValueError):
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    return []
