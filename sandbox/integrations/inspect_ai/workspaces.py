"""Throwaway workspaces. Their paths are used again, so that a million samples fill a few audit logs, not a million."""

from __future__ import annotations

import os
import tempfile
from threading import Lock

from sandbox.audit.store import log_path
from sandbox.fs import nofollow


class Workspaces:
    def __init__(self) -> None:
        self._lock = Lock()
        self._root = ""
        self._made = 0
        self._free: list[str] = []

    def take(self) -> str:
        """An empty folder, of which the sandbox remembers nothing but the log."""
        with self._lock:
            self._root = self._root or os.path.realpath(tempfile.mkdtemp(prefix="sandbox-samples-"))
            if not self._free:
                self._made += 1
                self._free.append(os.path.join(self._root, str(self._made)))
            workspace = self._free.pop()
        os.mkdir(workspace)
        return workspace

    def give_back(self, workspace: str) -> None:
        """Call it once the workspace's sandbox is closed."""
        nofollow.remove(workspace)
        log = log_path(workspace)
        for kept in log.parent.iterdir():
            if not kept.name.startswith(log.stem):
                nofollow.remove(kept)
        with self._lock:
            self._free.append(workspace)

    def tidy(self) -> None:
        """Remove the folder that holds them, unless one is in use or was kept."""
        with self._lock:
            if self._root and len(self._free) == self._made:
                nofollow.remove(self._root)
                self._root, self._made, self._free = "", 0, []
