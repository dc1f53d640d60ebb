"""Ends a command before the pod runs out of memory.

Each lane holds its own commands to the policy's limit, but several lanes together, or a policy with a higher limit,
can pass the pod's. The kernel would then choose: often the worker, and on cgroup v2 every process of the container.
"""

from __future__ import annotations

import os
import signal
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from threading import Event, Thread

from sandbox.fs import cgroups
from sandbox.model import Note
from sandbox.runner import processes
from sandbox.text import size

_MARGINS = 64 << 20, 512 << 20
"""The least and the most that is kept free. Between those it is a fifth."""
_FASTEST_GROWTH = 4 << 30
"""Bytes a second. The next look comes before the room that is left could be taken at this rate."""
_PAUSES = 0.01, 1.0
_SMALL = 16 << 20
"""A command that has less is ended only while the pod goes on filling, as by files in /dev/shm. It may be the one that
deletes them."""


@contextmanager
def guarding_memory(tell: Callable[[Note], object]) -> Iterator[None]:
    """`tell` is called just before a command is ended, so that its own result can say why."""
    stop, limit = Event(), cgroups.own_limits().memory
    if limit < inf:
        arguments = (int(limit), cgroups.own_memory_use, tell, stop)
        Thread(target=guard, args=arguments, name="sandbox-memory", daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def guard(limit: int, in_use: Callable[[], int], tell: Callable[[Note], object], stop: Event) -> None:
    most, pause, room = limit - min(max(limit // 5, _MARGINS[0]), _MARGINS[1]), 0.0, 0
    ending: set[int] = set()
    while not stop.wait(pause):
        before, room = room, most - in_use()
        pause = min(max(room / _FASTEST_GROWTH, _PAUSES[0]), _PAUSES[1])
        # Memory comes back only as the last command that was ended goes, and no second one should pay for that.
        if room > 0 or processes.memory_and_threads(list(ending))[0] >= _SMALL:
            continue
        used, pids = max(((processes.memory_and_threads(pids)[0], pids) for pids in _commands()), default=(0, []))
        if used >= _SMALL or (pids and room < before - _SMALL // 4):
            had = f"all commands together came close to the {size(limit)} of memory that the sandbox's pod has"
            tell(Note(f"A command that used {size(used)} was stopped, because {had}. Run less at a time."))
            processes.signal_each(signal.SIGKILL, pids)
            ending = set(pids)


def _commands() -> list[list[int]]:
    """The processes of each command in this process's lanes. They descend from one lane, and share a tag."""
    children = defaultdict(list)
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if fields := processes.read_kernel_file(f"/proc/{pid}/stat").rpartition(b")")[2].split():
            children[int(fields[1])].append(pid)
    commands, untagged = defaultdict(list), processes.tag_of(os.getpid())
    unseen = [(pid, pid) for pid in children[os.getpid()]]
    while unseen:
        lane, pid = unseen.pop()
        unseen += [(lane, child) for child in children.pop(pid, ())]
        if (tag := processes.tag_of(pid)) not in (None, untagged):
            commands[lane, tag].append(pid)
    return list(commands.values())
