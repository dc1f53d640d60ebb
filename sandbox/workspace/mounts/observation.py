"""Which paths in the workspace changed during a stretch of time."""

import os

from sandbox.workspace.mounts.index import FileEvents


class Observation:
    """`touched` is filled when its block ends."""

    def __init__(self) -> None:
        self.touched: tuple[str, ...] | None = None
        """Relative paths, or None if they could not be observed. What happens inside a dependency is not seen."""
        self._paths: set[str] = set()
        self._born: set[str] = set()
        self._exact = True

    def add(self, news: FileEvents) -> None:
        self._born |= news.born - self._paths
        self._paths |= news.moved | news.written
        self._exact &= news.exact

    def lose(self) -> None:
        self._exact = False

    def end(self, workspace: str, exact: bool) -> None:
        if self._exact and exact:
            inside = workspace + "/"
            lasting = (path for path in self._paths if path not in self._born or os.path.lexists(path))
            self.touched = tuple(sorted(path[len(inside) :] for path in lasting if path.startswith(inside)))
