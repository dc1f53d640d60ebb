"""Notices when the lane runs out of memory or processes, and finds the command to blame.

A cgroup enforces a limit only if the lane can read that limit back from it. Otherwise the runner measures for itself.
"""

from __future__ import annotations

import os
import resource

from sandbox.runner import processes
from sandbox.runner.hardening import GVISOR, kernel_version

_ROOT = "/sys/fs/cgroup"
# For cgroup v2, then v1: the file that holds the limit, the file that counts its hits, and the counter's name there.
_CGROUP_FILES = {
    "memory": (
        ("memory.max", "memory.events", b"oom_kill"),
        ("memory/memory.limit_in_bytes", "memory/memory.oom_control", b"oom_kill"),
    ),
    "processes": (("pids.max", "pids.events", b"max"), ("pids/pids.max", "pids/pids.events", b"max")),
}
_LIMITS = ("memory", "processes")
_NICER = 15


class _HitCounter:
    """How often the kernel enforced one limit."""

    def __init__(self, path: str, name: bytes) -> None:
        self._fd, self._name, self._count = os.open(path, os.O_RDONLY), name, 0
        self.grew()

    def grew(self) -> bool:
        before, self._count = self._count, processes.counter(os.pread(self._fd, 512, 0), self._name)
        return self._count > before


class LimitEnforcer:
    """`enforcers` says what enforces each limit: a `cgroup`, the `runner`, or CPU `affinity`."""

    def __init__(self, memory: int, count: int, cpus: float, own_users: bool, shares_memory: bool) -> None:
        """`own_users` says that the lane is known to have a user namespace of its own.

        `shares_memory` says that it is under one limit with the host's process, as in a pod.
        """
        self._shares_memory = shares_memory
        self._limits = {"memory": memory, "processes": count}
        self._hits: dict[str, _HitCounter] = {}
        self._peaks: dict[int, tuple[int, int]] = {}
        for limit, versions in _CGROUP_FILES.items():
            for limit_file, hits_file, name in versions:
                value = processes.read_kernel_file(f"{_ROOT}/{limit_file}").strip()
                if value.isdigit() and int(value) <= self._limits[limit]:
                    self._hits[limit] = _HitCounter(f"{_ROOT}/{hits_file}", name)
        self.enforcers = {limit: "cgroup" if limit in self._hits else "runner" for limit in _LIMITS}
        self.enforcers["cpus"] = _limit_cpus(cpus)
        if "processes" not in self._hits:
            _limit_forks(count, own_users)

    def prefer_as_victim(self, pid: int) -> None:
        """Have the kernel kill even the smallest process of a command before the runner, as far as it can be told."""
        if "memory" in self._hits or self._shares_memory:
            try:
                with open(f"/proc/{pid}/oom_score_adj", "wb", buffering=0) as file:
                    file.write(b"1000")
                if self._shares_memory:  # Many busy processes must not keep those that measure them from running.
                    os.setpriority(os.PRIO_PROCESS, pid, os.getpriority(os.PRIO_PROCESS, 0) + _NICER)
            except OSError:
                return

    def hit(self) -> str | None:
        """The limit that the kernel has enforced since it was last asked."""
        grown = [limit for limit, hits in self._hits.items() if hits.grew()]
        return grown[0] if grown else None

    def exceeded(self, commands: dict[int, list[int]]) -> str | None:
        """Measure the commands, given each tag's processes. Gives the limit that they are past."""
        usage = {tag: processes.memory_and_threads(pids) for tag, pids in commands.items()}
        hit = self.hit()
        if hit:  # the kernel's victim is gone by now, but it was there the time before
            for tag, (memory, threads) in usage.items():
                usage[tag] = max(memory, self._peaks.get(tag, (0, 0))[0]), threads
        self._peaks = usage
        if hit:
            return hit
        if "processes" not in self._hits and sum(n for _, n in usage.values()) > self._limits["processes"]:
            return "processes"
        if "memory" in self._hits or sum(size for size, _ in usage.values()) <= self._limits["memory"]:
            return None
        if GVISOR:  # It counts shared pages for each process, but its whole machine is this lane.
            table = processes.read_kernel_file("/proc/meminfo")
            exact = (processes.counter(table, b"AnonPages:") + processes.counter(table, b"Shmem:")) << 10
        else:
            exact = sum(map(processes.exact_memory, commands.values()))
        return "memory" if exact > self._limits["memory"] else None

    def last_usage(self, limit: str, tag: int) -> int:
        """How much memory, or how many threads, a command had when it was last measured."""
        return self._peaks.get(tag, (0, 0))[_LIMITS.index(limit)]


def _limit_cpus(cpus: float) -> str:
    quota = processes.read_kernel_file(f"{_ROOT}/cpu.max") or processes.read_kernel_file(
        f"{_ROOT}/cpu/cpu.cfs_quota_us"
    )
    if quota[:1].isdigit():
        return "cgroup"
    cores = sorted(os.sched_getaffinity(0))
    wanted = -int(-cpus // 1)
    if wanted < len(cores):
        first = int.from_bytes(os.urandom(2), "big") % len(cores)  # so that lanes do not all use the same cores
        os.sched_setaffinity(0, (cores[first:] + cores[:first])[:wanted])
    return "affinity"


def _limit_forks(count: int, own_users: bool) -> None:
    """Stop a fork bomb between two measurements.

    That takes a user namespace of the lane's own, as one that maps one user is. Before Linux 5.14, or in the
    namespace of a rootless engine, the limit would count other processes too.
    """
    own_users = own_users or processes.read_kernel_file("/proc/self/uid_map").split()[2:] == [b"1"]
    if own_users and kernel_version() >= (5, 14):
        hard = resource.getrlimit(resource.RLIMIT_NPROC)[1]
        most = 2 * count + 16 if hard < 0 else min(2 * count + 16, hard)
        resource.setrlimit(resource.RLIMIT_NPROC, (most, most))
