"""A cgroup for one bubblewrap lane, where the machine delegates part of its cgroup v2 tree to us.

Nothing relies on this having worked: the runner reads its limits back, and itself watches any that it does not find.
"""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from sandbox.model import Limits

_ROOT = Path("/sys/fs/cgroup")
_NEEDED = {"memory", "pids"}
_PERIOD = 100_000


def create(limits: Limits, owner: str) -> str | None:
    parent = _our_parent()
    if parent is None:
        return None
    folder = parent / f"sandbox-{owner}-{os.urandom(4).hex()}"
    try:
        folder.mkdir()
    except OSError:
        return None
    for name, value in (
        ("memory.max", limits.memory),
        ("memory.swap.max", 0),
        ("pids.max", limits.processes),
        ("cpu.max", f"{round(limits.cpus * _PERIOD)} {_PERIOD}"),
    ):
        with suppress(OSError):
            (folder / name).write_text(str(value))
    return str(folder)


def enter(folder: str, pid: int) -> None:
    """If the move is refused, lift the limits, so that the runner does not take them for its own."""
    try:
        Path(folder, "cgroup.procs").write_text(str(pid))
    except OSError:
        for name in ("memory.max", "pids.max", "cpu.max"):
            with suppress(OSError):
                Path(folder, name).write_text("max")


def remove(folder: str) -> None:
    with suppress(OSError):
        os.rmdir(folder)


def sweep(owner: str) -> None:
    """Remove what a dead sandbox left."""
    if parent := _our_parent():
        for folder in parent.glob(f"sandbox-{owner}-*"):
            remove(str(folder))


def delegated_parent(root: Path, membership: str) -> Path | None:
    """The nearest cgroup above ours that we may add to, and whose children get the controllers that we need.

    It has to be below systemd's `user@.service`, or else the root of a container's own tree: root may write anywhere,
    but the rest of the tree is not ours to change.
    """
    own = next((line[3:] for line in membership.splitlines() if line.startswith("0::")), "/")
    for place in Path(own.lstrip("/")).parents:
        folder = root / place
        given = any(part.startswith("user@") for part in place.parts) or (root / "cgroup.type").exists()
        with suppress(OSError):
            controllers = set((folder / "cgroup.subtree_control").read_text().split())
            if given and controllers >= _NEEDED and os.access(folder / "cgroup.procs", os.W_OK):
                return folder
    return None


@cache
def _our_parent() -> Path | None:
    try:
        return delegated_parent(_ROOT, Path("/proc/self/cgroup").read_text())
    except OSError:
        return None
