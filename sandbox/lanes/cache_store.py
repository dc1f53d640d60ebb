"""What one workspace keeps of its lanes' downloads and build caches, from call to call and from day to day.

The store has two **sides**. The write lane adds to `trusted`, which every lane reads. Previews add to `previews`, which
only previews read. Each side has a folder for each cache, which lanes get as a read-only layer of an overlay. Only the
host writes those folders, and since their content came from lanes, it follows no link in them.

A cache is kept or evicted whole, because a package that lacks some of its files is worse than none.
"""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sandbox import places
from sandbox.fs import files, nofollow
from sandbox.fs.files import Stamp
from sandbox.fs.nofollow import NoFollowDir, join
from sandbox.fs.paths import link_text, names_in, read_regular

TRUSTED, PREVIEWS = "trusted", "previews"
MAX_DEPTH = 200
MAX_UNUSED_DAYS = 30
MAX_PRUNING_SHARE = 0.01
"""Of the time, for looking for kept files that hide newer ones."""


class CacheStore:
    """It holds no state of its own, so any thread or process may use the same folder."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    @classmethod
    def of(cls, workspace: str) -> CacheStore:
        return cls(_root() / places.workspace_key(workspace))

    def mark_used(self, workspace: str) -> None:
        """Make the store, and keep `remove_unused_stores` from it."""
        self.path.mkdir(parents=True, exist_ok=True)
        os.utime(self.path)
        with suppress(FileExistsError):
            os.symlink(workspace, self.path / "workspace")

    def folder(self, side: str, name: str) -> Path:
        folder = self.path / side / name
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def version(self) -> Stamp | None:
        """It differs once a running lane may no longer see the store as it is."""
        return files.stamp(f"{self.path}/version")

    def size(self) -> int:
        return sum(map(nofollow.usage, self._in_order_of_eviction()))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold this around `changed`, `added` and any write to the folders."""
        self.path.mkdir(parents=True, exist_ok=True)
        with files.locked(self.path):
            yield

    def changed(self) -> None:
        files.write_atomically(self.path / "version", b"", durable=False)
        (self.path / "next-pruning").unlink(missing_ok=True)

    def added(self, length: int, limit: int) -> None:
        """Count new bytes. The store is measured only when that count passes the limit, and then brought under it."""
        total = int(read_regular(f"{self.path}/size") or 0) + length
        if total > limit:
            sizes = {folder: nofollow.usage(folder) for folder in self._in_order_of_eviction()}
            total = sum(sizes.values())
            for folder, size in sizes.items():
                if total > limit and size:
                    self._empty(folder)
                    total -= size
        files.write_atomically(self.path / "size", b"%d" % total, durable=False)

    def clear(self) -> None:
        with suppress(FileNotFoundError), self.locked():
            for folder in self._in_order_of_eviction():
                self._empty(folder)
            (self.path / "size").unlink()

    def prune(self, sources: Iterable[tuple[str, str | None]]) -> None:
        """Remove kept files that would hide newer ones. `sources` has each cache's name, and the user's own folder.

        Tools rewrite their indexes. An old copy would hide all that the user, or the write lane, has installed since.
        """
        began, due = time.time(), self.path / "next-pruning"
        if (stamp := files.stamp(due)) and began < stamp.mtime_ns / 1e9:
            return
        with self.locked():
            for name, users in sources:
                trusted, previews = self.path / TRUSTED / name, self.path / PREVIEWS / name
                if users and remove_superseded(trusted, users):
                    self.changed()
                for below in filter(None, (str(trusted), users)):
                    remove_superseded(previews, below)
            due.touch()
            os.utime(due, (began, began + (time.time() - began) / MAX_PRUNING_SHARE))

    def _in_order_of_eviction(self) -> list[Path]:
        """What previews built can be built again offline, so it goes first. Then what was added to longest ago."""
        sides = ([self.path / side / name for name in names_in(f"{self.path}/{side}")] for side in (PREVIEWS, TRUSTED))
        return [folder for side in sides for folder in sorted(side, key=os.path.getmtime)]

    def _empty(self, folder: Path) -> None:
        """The folder itself stays, since a lane that is starting may be about to mount it."""
        for name in os.listdir(folder):
            nofollow.remove(folder / name)
        self.changed()


def remove_superseded(layer: str | Path, below: str | Path, path: str = "") -> bool:
    """Remove the files at `path` in a layer that are newer in the folder below it. Returns whether there were any."""
    removed, (top, _, name) = False, path.rpartition("/")
    pending = [top]
    with suppress(OSError), NoFollowDir(layer) as ours, NoFollowDir(below) as theirs:
        while pending:
            folder = pending.pop()
            with suppress(OSError):
                names = [name] if name and folder == top else set(ours.names(folder)) & set(theirs.names(folder))
                for each in names:
                    own, other = (os.lstat(each, dir_fd=tree.folder(folder)) for tree in (ours, theirs))
                    if stat.S_ISDIR(own.st_mode) and stat.S_ISDIR(other.st_mode):
                        pending += [join(folder, each)] if folder.count("/") < MAX_DEPTH else []
                    elif other.st_mtime_ns > own.st_mtime_ns:
                        nofollow.remove(ours.at(join(folder, each)))
                        removed = True
    return removed


def remove_unused_stores() -> None:
    """Remove the stores of workspaces that are gone, or that no sandbox has opened for a long time."""
    for name in names_in(str(root := _root())):
        with suppress(OSError):
            workspace = link_text(f"{root}/{name}/workspace")
            unused = time.time() - os.path.getmtime(root / name) > MAX_UNUSED_DAYS * 86400
            if unused or (workspace and not os.path.exists(workspace)):
                nofollow.remove(root / name)


def _root() -> Path:
    return Path(os.path.realpath(places.state_dir() / "caches"))
