"""One lane's layers for the mounts that have a `Cache`, and the way from there into the workspace's `CacheStore`.

Each such mount is an overlay. From the top down, it has:

1. An upper layer of the lane's own, which takes all that the lane writes.
2. In a preview, what earlier previews kept.
3. What the write lane kept.
4. The user's own cache, which is never written.

After each command, new files in the upper layer are hard-linked into the store: on the trusted side for the write lane,
on the other for a preview, and nowhere for the read lane. No two lanes share an upper layer, so any number can run.

An overlay remembers the names that it has looked up. So a warm lane is replaced once the layers beneath have changed.
"""

from __future__ import annotations

import os
import re
import shutil
import stat
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import count, islice
from math import inf
from pathlib import Path

from sandbox import places
from sandbox.errors import SetupError
from sandbox.fs import files, nofollow
from sandbox.fs.nofollow import NoFollowDir, join
from sandbox.fs.paths import names_in, within
from sandbox.fs.system import can_mark, mount_types
from sandbox.lanes.backends.backend import Backend
from sandbox.lanes.cache_store import MAX_DEPTH, MAX_PRUNING_SHARE, PREVIEWS, TRUSTED, CacheStore
from sandbox.lanes.plan import Cache, Mode, Mount, Plan
from sandbox.model import Lane

MAX_CHECKED_FOLDERS = 100
"""Of each of the user's caches, nearest its top, in which a change shows that the user has installed something."""

_SIDES = {Lane.WRITE: TRUSTED, Lane.PREVIEW: PREVIEWS}
_OLDEST_KERNEL = (5, 11)
_CANNOT_HOLD_LAYERS = ("overlay", "nfs", "fuse", "cifs", "smb", "9p", "virtiofs", "ecryptfs")
_FOLDER, _DELETED = -1, -2
"""In the place of a file's inode."""


def why_no_overlay(backend: Backend) -> str | None:
    """Why this backend can mount no overlay whose layers are in the state folder, or None if it may."""
    if why := backend.why_no_view():
        return why
    if not backend.on_this_kernel:
        return "the engine runs in a virtual machine."
    release = os.uname().release
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < _OLDEST_KERNEL:
        return f"Linux {release} is older than 5.11."
    state, types = os.path.realpath(places.state_dir()), mount_types()
    holder = max((point for point in types if within(state, point)), key=len, default="")
    if types.get(holder, "").startswith(_CANNOT_HOLD_LAYERS) or not can_mark(backend.view_marks):
        return (
            f"the file system of the state folder {state} cannot hold one. "
            "Set XDG_STATE_HOME to a folder on a local disk, outside the workspace."
        )
    return None


class CacheLayers:
    """Start the lane with `mounts`, and call `end` once it is dead. Thread-safe."""

    def __init__(self, plan: Plan, scratch: Path, limit: int, network: bool, overlays: bool) -> None:
        self._plan, self._limit, self._network = plan, limit, network
        self._caches = {mount: mount.cache for mount in plan.mounts if mount.cache}
        self.overlays = overlays and bool(self._caches)
        """Whether the caches are overlays. A lane that does not start with them is worth trying without."""
        self._folder = scratch / f"cache-layers-{os.urandom(4).hex()}"
        first = next(iter(self._caches.values()), None)
        self._store = first and CacheStore(first.store)
        self._side = first and _SIDES.get(first.lane)
        self._mirrors: list[_Mirror] = []
        self._lock, self._at_end = threading.Lock(), ExitStack()
        self._started, self._next_check = time.time_ns(), inf
        self._version: files.Stamp | None = None

    def mounts(self, backend: Backend) -> tuple[Mount, ...]:
        """The plan's mounts, as a backend takes them."""
        self.overlays = self.overlays and not why_no_overlay(backend)
        try:
            self.prune()
            self._version = self._store.version() if self._store else None
            real = self._as_overlays(backend.name) if self.overlays else self._as_plain_folders()
        except OSError as error:
            raise SetupError(f"Cannot prepare a lane's caches in the state folder: {error}") from error
        return tuple(real[mount] if mount.cache else mount for mount in self._plan.mounts)

    def prune(self) -> None:
        """Call it only before anything has run in the lane."""
        if self._store and self._side:
            self._store.prune((c.name, m.source if c.of_user else None) for m, c in self._caches.items())

    def after_command(self, failed: bool) -> None:
        """Keep what the lane has written so far. A cache that cannot be kept costs a download, so it never raises."""
        # Readers often fail, as grep does with no match, so only their first failure brings the next check forward.
        if failed and (self._side or self._next_check == inf):
            self._next_check = 0.0
        if not self._store or not self._side:
            return
        with self._lock, suppress(OSError):
            if not (written := [mirror for mirror in self._mirrors if mirror.has_changes()]):
                return
            with self._store.locked():
                current = self._store.version() == self._version
                added = sum(mirror.update(everything=not current) for mirror in written)
                if self._side == TRUSTED:
                    self._store.changed()
                    self._version = self._store.version() if current else self._version
                self._store.added(added, self._limit)

    def is_outdated(self) -> bool:
        """Whether a new lane may find a package that this one would not.

        The user's caches are too large to watch. They are looked at once a command has failed, as it would for want
        of a package, and from then on now and then.
        """
        if self._store and self._store.version() != self._version:
            return True
        if (began := time.monotonic()) < self._next_check:
            return False
        users = (mount.source for mount, cache in self._caches.items() if cache.of_user)
        if any(_changed_since(folder, self._started) for folder in users):
            return True
        self._next_check = began + (time.monotonic() - began) / MAX_PRUNING_SHARE
        return False

    def end(self) -> None:
        self.after_command(failed=False)
        with self._lock, suppress(OSError), self._at_end:
            self._mirrors = []
            nofollow.remove(self._folder)

    def _as_overlays(self, backend: str) -> dict[Mount, Mount]:
        work, mounts = self._work_folder(backend), {}
        for number, (mount, cache) in enumerate(self._caches.items()):
            sides = (PREVIEWS, TRUSTED) if cache.lane is Lane.PREVIEW else (TRUSTED,)
            layers = [str(CacheStore(cache.store).folder(side, cache.name)) for side in sides]
            if not cache.of_user:
                layers.insert(0, mount.source)
            elif os.path.isdir(mount.source):
                layers.append(mount.source)
            (own_work := work / str(number)).mkdir(exist_ok=True)
            upper = str(self._upper(cache))
            mounts[mount] = Mount(layers[0], mount.target, Mode.CACHE, upper, str(own_work), tuple(layers[1:]))
        return mounts

    def _as_plain_folders(self) -> dict[Mount, Mount]:
        """For a machine without overlays, where a lane has the user's cache or the workspace's, but not both.

        It is the user's until something has been downloaded, or may be now. A tool then fetches all that it needs.
        """
        mounts = {}
        for mount, cache in self._caches.items():
            kept, users = CacheStore(cache.store).folder(TRUSTED, cache.name), cache.of_user
            has_own = bool(os.listdir(kept))
            if users and cache.usable_read_only and not (has_own or self._network) and os.path.isdir(mount.source):
                mounts[mount] = Mount(mount.source, mount.target)
            elif users and cache.usable_read_only and has_own and cache.lane is not Lane.WRITE:
                mounts[mount] = Mount(str(kept), mount.target)
            else:
                upper = self._upper(cache)
                if not users:
                    shutil.copytree(mount.source, upper, symlinks=True, dirs_exist_ok=True)
                if cache.lane is Lane.WRITE:  # Through a hard link, any other lane could write the trusted side.
                    _Mirror(kept, upper, ("",)).update()
                mounts[mount] = replace(mount, source=str(upper), mode=Mode.WRITE, cache=None)
        return mounts

    def _upper(self, cache: Cache) -> Path:
        upper = self._folder / cache.name
        upper.mkdir(parents=True)
        if self._side:
            self._mirrors.append(_Mirror(upper, CacheStore(cache.store).folder(self._side, cache.name), cache.kept))
        return upper

    def _work_folder(self, backend: str) -> Path:
        """A folder for the overlays' own use, which is this lane's until it ends.

        Under an engine that runs as root, the kernel may leave a file of root's there, which only the next mount can
        clear. So these folders are used again, and are not in scratch, which has to be removable.
        """
        root = Path(os.path.realpath(places.state_dir() / "overlay-work" / backend))
        for number in count():
            (folder := root / str(number)).mkdir(parents=True, exist_ok=True)
            if lock := files.try_lock(folder):
                self._at_end.enter_context(lock)
                break
        self._at_end.callback(_remove_what_can_be, folder)
        return folder


class _Mirror:
    """Hard-links the files of one folder into another, and repeats deletions. A lane may be writing the source."""

    def __init__(self, source: Path, target: Path, tops: Iterable[str]) -> None:
        self._source, self._target, self._tops = source, target, tuple(tops)
        self._linked: dict[str, int] = {}
        """The inode of each entry at the last update."""
        self._found: dict[str, int] | None = None

    def has_changes(self) -> bool:
        self._found = self._scan()
        return self._found != self._linked

    def update(self, everything: bool = False) -> int:
        """Returns the bytes added. With `everything`, entries are linked again that may have left the target."""
        found, self._found, added = self._scan() if self._found is None else self._found, None, 0
        with NoFollowDir(self._source) as source, NoFollowDir(self._target) as target:
            for path in self._linked.keys() - found.keys():
                with suppress(OSError):
                    nofollow.remove(target.at(path))
            for path, inode in found.items():
                if everything or self._linked.get(path) != inode:
                    with suppress(*nofollow.ABSENT, PermissionError):
                        added += _link(source, target, path, inode)
        os.utime(self._target)
        self._linked = found
        return added

    def _scan(self) -> dict[str, int]:
        """Folders come before what they hold."""
        found: dict[str, int] = {}
        pending = [""] if os.listdir(self._source) else []
        with NoFollowDir(self._source) as tree:
            while pending:
                folder = pending.pop()
                all_kept = any(not top or within(folder, top) for top in self._tops)
                with suppress(OSError), os.scandir(tree.inside(folder)) as entries:
                    for entry in entries:
                        path = join(folder, entry.name)
                        if entry.is_dir(follow_symlinks=False):
                            if path.count("/") < MAX_DEPTH and (all_kept or any(within(t, path) for t in self._tops)):
                                found[path] = _FOLDER
                                pending.append(path)
                        elif all_kept:
                            plain = entry.is_file(follow_symlinks=False) or entry.is_symlink()
                            found[path] = entry.inode() if plain else _DELETED
        return found


def _link(source: NoFollowDir, target: NoFollowDir, path: str, inode: int) -> int:
    """Make one entry of the target what it is in the source, and return its size. The newer of two files stays."""
    there = target.stat(path)
    if inode == _DELETED:
        nofollow.remove(target.at(path))
        return 0
    found = os.lstat(source.at(path))
    if there and inode == _FOLDER and stat.S_ISDIR(there.st_mode):
        return 0
    if there and (there.st_ino == inode or there.st_mtime_ns > found.st_ctime_ns):
        return 0
    if there:
        nofollow.remove(target.at(path))
    if inode == _FOLDER:
        os.mkdir(target.at(path))
    else:
        os.link(source.at(path), target.at(path), follow_symlinks=False)
    return max(found.st_blocks * 512, 4096)


def _changed_since(top: str, since: int) -> bool:
    folders = [top]
    for folder in islice(folders, MAX_CHECKED_FOLDERS):
        with suppress(OSError), os.scandir(folder) as entries:
            if os.stat(folder).st_ctime_ns > since:
                return True
            inner = islice(entries, max(0, MAX_CHECKED_FOLDERS - len(folders)))
            folders += [entry.path for entry in inner if entry.is_dir(follow_symlinks=False)]
    return False


def _remove_what_can_be(folder: Path) -> None:
    for name in names_in(str(folder)):
        with suppress(OSError):
            nofollow.remove(folder / name)
