"""Notices when a mount no longer covers its path.

The kernel takes a mount off a file that the host deletes or replaces, and moves it along with a file that the host
renames. Whatever has the name afterwards is uncovered.
"""

from __future__ import annotations

import os


class Mounts:
    """The main thread and the write monitor's thread both use it. What is uncovered stays so."""

    def __init__(self, hidden: list[str], protected: list[str]) -> None:
        self.exposed: str | None = None
        """A hidden path that commands can read. Nothing may run here any more."""
        self.writable: frozenset[str] = frozenset()
        """Protected paths that no mount covers. The write monitor refuses them by name."""
        self._masks = {path: _identity(path) for path in hidden}
        self._protected = protected
        self.files = {path for path in protected if os.path.isfile(path)}
        """The protected files, whose mounts can fall off at any moment."""

    def check_hidden(self) -> str | None:
        """If this gives None, then whatever a command wrote before now was written with every mask in place."""
        for path, mask in self._masks.items():
            if _identity(path) not in (mask, None):
                self.exposed = self.exposed or path
        return self.exposed

    def check_protected(self) -> None:
        if found := [path for path in self._protected if path not in self.writable and not _is_read_only(path)]:
            self.writable |= set(found)

    def add(self, hidden: list[str], protected: list[str]) -> None:
        """Take in paths that the host has made since the lane started, and that never had a mount."""
        self.exposed = self.exposed or next(iter(hidden), None)
        self._protected = [*self._protected, *protected]
        self.check_protected()


def open_mount_table() -> int:
    """A descriptor that polls as POLLPRI once after each change to the lane's mounts."""
    return os.open("/proc/self/mountinfo", os.O_RDONLY)


def _identity(path: str) -> tuple[int, int] | None:
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino


def _is_read_only(path: str) -> bool:
    try:
        return bool(os.statvfs(path).f_flag & os.ST_RDONLY) and not os.path.islink(path)
    except OSError:
        return False
