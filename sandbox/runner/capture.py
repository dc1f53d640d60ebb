"""Keeps the head and tail of a stream in memory, and a long one whole in the sandbox's /tmp."""

from __future__ import annotations

import os

from sandbox.runner.hardening import open_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FOLDER = "/tmp/sandbox-output"
MAX_SAVED_FILES = 200


class Capture:
    """One output stream. Up to `keep` bytes stay in memory, and a longer stream is saved up to `max_saved` bytes.

    All saved streams together take at most three times `max_saved`, because the oldest are deleted.
    """

    def __init__(self, name: str, keep: int, max_saved: int, owner: int = 0) -> None:
        """In a private root, `owner` is the user who can read the saved stream."""
        self._name, self._keep, self._max_saved, self._owner = name, keep, max_saved, owner
        self._head, self._tail = bytearray(), b""
        self._file: str | None = None
        self._fd = -1
        self._saved = 0
        self.size = 0

    def add(self, data: bytes) -> None:
        before, self.size = self.size, self.size + len(data)
        if self.size <= self._keep:
            self._head += data
            return
        half = self._keep // 2
        if before <= self._keep:
            data = b"".join((self._head, data))
            self._head = bytearray(data[: self._keep - half])
            self._open()
        if half:
            self._tail = data[-half:] if len(data) >= half else (self._tail + data)[-half:]
        if self._fd >= 0:
            self._save(data)

    def take(self, keep: int) -> tuple[dict[str, Any], bytes]:
        """End the capture, and give at most `keep` bytes of it, with their description."""
        if keep < self.size <= self._keep:
            whole, self._head, self._keep, self.size = bytes(self._head), bytearray(), keep, 0
            self.add(whole)
        elif keep < self._keep < self.size:
            self._head, self._tail = self._head[: keep - keep // 2], self._tail[len(self._tail) - keep // 2 :]
        self._close()
        sizes = {"head": len(self._head), "tail": len(self._tail), "size": self.size, "saved": self._saved}
        return {**sizes, "file": self._file}, b"".join((self._head, self._tail))

    def _open(self) -> None:
        """Commands of every lane can write in /tmp, so no link in it is followed."""
        if not self._max_saved:
            return
        name = f"{os.urandom(4).hex()}.{self._name}"
        try:
            os.makedirs(FOLDER, exist_ok=True)
            folder = open_folder(FOLDER, os.O_RDONLY)
            try:
                _prune(folder, 2 * self._max_saved)
                self._fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
                if self._owner:
                    os.fchown(self._fd, self._owner, -1)
            finally:
                os.close(folder)
        except OSError:
            return
        self._file = f"{FOLDER}/{name}"

    def _save(self, data: bytes) -> None:
        try:
            self._saved += os.write(self._fd, data[: self._max_saved - self._saved])
        except OSError:
            self._close()
        if self._saved < self.size:
            self._close()

    def _close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1


def _prune(folder: int, budget: int) -> None:
    """Delete the oldest saved streams that are over the budget."""
    try:
        with os.scandir(folder) as entries:
            files = [(entry.stat(follow_symlinks=False), entry.name) for entry in entries if not entry.is_dir()]
        for newer, (status, name) in enumerate(sorted(files, key=lambda file: -file[0].st_mtime_ns)):
            budget -= status.st_size
            if budget < 0 or newer >= MAX_SAVED_FILES:
                os.unlink(name, dir_fd=folder)
    except FileNotFoundError:
        return  # another lane is pruning
