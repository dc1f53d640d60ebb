"""The folders in scratch that lanes can write: the shared /tmp, and each lane's HOME and TMPDIR.

Once a lane has had one of these, the host follows no link in it.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from sandbox.isolation.environment import TMPDIR
from sandbox.isolation.plan import Mode, Mount
from sandbox.isolation.system import HOME
from sandbox.pathnames import opened_folder, outermost, parents, status, within


class Homes:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._ways = {"/tmp": scratch / "tmp"}
        self._ways["/tmp"].mkdir(parents=True, exist_ok=True)
        self._numbers: dict[object, int] = {}

    def private(self, lane: str, key: object, links: dict[str, str], seed: Callable[[Path], None]) -> list[Mount]:
        """HOME and TMPDIR. Calls with another `key` than None get their own. `links` go by their path in HOME."""
        name = lane if key is None else f"{lane}-{self._numbers.setdefault(key, len(self._numbers))}"
        home, tmp = self._scratch / name / "home", self._scratch / name / "tmp"
        if not home.exists():
            tmp.mkdir(parents=True, exist_ok=True)
            home.mkdir()
            seed(home)
        for path, target in links.items():
            with suppress(OSError), opened_folder(str((home / path).parent), create=True) as folder:
                os.symlink(target, os.path.basename(path), dir_fd=folder)
        return [Mount(str(home), HOME, Mode.WRITE), Mount(str(tmp), TMPDIR, Mode.WRITE)]

    def tmp(self, mounts: Iterable[Mount]) -> list[Mount]:
        """/tmp, and the folders in it on the way to `mounts`.

        Each of those is a mount too. Otherwise any lane could rename it, and put its own files where the write lane
        expects the workspace.
        """
        inside = {mount.target: mount.source for mount in mounts if within(mount.target, "/tmp")}
        if "/tmp" in inside:
            return []
        ways = {"/tmp"}
        for target in outermost(inside):
            ways.update(parents(target))
            self._mount_point(target, os.path.isdir(inside[target]))
        for way in ways - {"/tmp"}:
            self._mount_point(way, True)
        return [Mount(str(self._way(way)), way, Mode.WRITE) for way in sorted(ways)]

    def has(self, path: str) -> bool:
        """Whether the sandbox's own /tmp has something at this path."""
        way = next((folder for folder in parents(path) if folder in self._ways), None)
        return way is not None and status(f"{self._ways[way]}{path[len(way) :]}") is not None

    def _way(self, path: str) -> Path:
        if path not in self._ways:
            self._ways[path] = self._scratch / "ways" / str(len(self._ways))
            self._ways[path].mkdir(parents=True)
        return self._ways[path]

    def _mount_point(self, target: str, is_folder: bool) -> None:
        """Made here, since an engine would make it as root."""
        point = self._way(os.path.dirname(target)) / os.path.basename(target)
        with suppress(OSError):
            if point.is_symlink():
                point.unlink()
            if is_folder:
                point.mkdir()
            else:
                point.touch(exist_ok=False)


def home_links(home: str, paths: Iterable[str]) -> dict[str, str]:
    """Links that let `~/x` mean in a lane what it means on the host."""
    return {path[len(home) + 1 :]: path for path in outermost(paths) if within(path, home) and path != home}
