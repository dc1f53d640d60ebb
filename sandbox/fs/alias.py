"""`Alias`: a folder that lanes have at another path than the host does."""

from __future__ import annotations

from typing import NamedTuple

from sandbox.fs.paths import within


class Alias(NamedTuple):
    """A copy of a project keeps the original's path in its lanes, so that absolute paths in it lead to the copy."""

    host: str
    lane: str

    def on_host(self, path: str) -> str:
        """The copy may itself lie beneath the lanes' path, so a path that is the host's already stays as it is."""
        if within(path, self.lane) and not within(path, self.host):
            return self.host + path[len(self.lane) :]
        return path

    def in_lane(self, path: str) -> str:
        return self.lane + path[len(self.host) :] if within(path, self.host) else path
