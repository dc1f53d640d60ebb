"""How `sandbox publish` reaches the process that has a job, whichever way in that process is.

For each port on which a job listens, its sandbox holds a lock on a file in the state folder, the **offer**. A person's
command makes the file longer than nothing. The sandbox then publishes the port, and writes the outcome in that file.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sandbox.errors import SandboxError
from sandbox.fs.files import FileLock, is_held, locked
from sandbox.places import workspace_state_dir

_WANTED = b"?"
_ANSWER_TIMEOUT, _POLL = 30.0, 0.05


class PortOffers:
    """One sandbox's. Not thread-safe."""

    def __init__(self, workspace: str) -> None:
        self._workspace = workspace
        self._offers: dict[int, tuple[Path, FileLock]] = {}

    def offer(self, ports: Iterable[int]) -> None:
        """Offer exactly these."""
        ports = set(ports)
        for port in self._offers.keys() - ports:
            path, lock = self._offers.pop(port)
            with lock:
                path.unlink(missing_ok=True)
        for port in ports - self._offers.keys():
            with suppress(OSError):  # Calls reach the port all the same.
                path = _folder(self._workspace) / f"{port}-{os.urandom(4).hex()}"
                self._offers[port] = path, locked(path, create=True)

    def wanted(self) -> list[int]:
        """The ports that a person has asked for, and that are still to be answered."""
        return [port for port, (_, lock) in self._offers.items() if os.pread(lock.descriptor, 8, 0) == _WANTED]

    def answer(self, port: int, on_host: int) -> None:
        os.pwrite(self._offers[port][1].descriptor, b"%d\n" % on_host, 0)


def offered(workspace: str) -> dict[int, Path]:
    """The ports on which the jobs of a workspace's sandboxes listen. Of two that have the same, the newer counts."""
    found = {}
    for path in _folder(workspace).iterdir():
        with suppress(FileNotFoundError):
            made = path.stat().st_mtime
            if is_held(path):
                found[made, path] = int(path.name.partition("-")[0])
            elif made < time.time() - _ANSWER_TIMEOUT:  # Its sandbox has died, and is not just about to lock it.
                path.unlink()
    return {port: path for (_, path), port in sorted(found.items())}


def publish(offer: Path) -> int:
    """Have a job's port published on the host's loopback, and give its number there."""
    deadline = time.monotonic() + _ANSWER_TIMEOUT
    with suppress(FileNotFoundError), offer.open("r+b", buffering=0) as file:
        if not file.read():
            os.pwrite(file.fileno(), _WANTED, 0)
        while is_held(offer) and time.monotonic() < deadline:
            if (answer := os.pread(file.fileno(), 8, 0)).endswith(b"\n"):
                return int(answer)
            time.sleep(_POLL)
    raise SandboxError("The port was not published: its job has stopped listening, or its sandbox does not answer.")


def _folder(workspace: str) -> Path:
    folder = workspace_state_dir(workspace) / "ports"
    folder.mkdir(0o700, exist_ok=True)
    return folder
