"""Which writers are alive. Each holds a lock on a file of its own, which the kernel releases however it dies."""

import fcntl
from contextlib import suppress
from pathlib import Path

from sandbox.audit.store import private


class Presence:
    def __init__(self, log: Path, writer: str) -> None:
        folder = _folder(log)
        folder.mkdir(mode=0o700, exist_ok=True)
        self._path = folder / writer
        # The file gets its name only once it is locked, or a sweep could take it for a dead writer's.
        draft = folder / f".{writer}"
        self._file = open(draft, "wb", buffering=0, opener=private)  # noqa: SIM115
        fcntl.flock(self._file, fcntl.LOCK_EX)
        draft.rename(self._path)

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        self._file.close()


def alive(log: Path) -> set[str]:
    """The writers that have this log open. What dead ones left is swept away."""
    found = set()
    for path in _folder(log).glob("[!.]*"):
        with suppress(OSError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                found.add(path.name)
            else:
                path.unlink()
    return found


def _folder(log: Path) -> Path:
    return log.with_name(log.name + "-writers")
