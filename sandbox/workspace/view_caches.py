"""Carries the caches that previews write in the workspace, such as `.pytest_cache`, from one view to the next.

They never reach the workspace itself. Before a view's command starts, each is put into its upper layer, as if the
command had written it. Afterwards each goes back to the previews' side of the `CacheStore`.

A cache that the command changed stands or falls with the command's changes. Otherwise it could describe files that
were declined.
"""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from sandbox.fs import nofollow
from sandbox.fs.nofollow import NoFollowDir, join
from sandbox.fs.paths import is_folder, names_in
from sandbox.lanes.cache_store import MAX_DEPTH, PREVIEWS, CacheStore, remove_superseded
from sandbox.policy import Policy

MAX_CACHES = 200
MAX_COPIED = 1 << 20
"""Bytes of a cache that every view gets a copy of. A larger one is moved, so one view has it at a time."""
_RECORDS_OF_OUTPUT = (".tsbuildinfo",)
"""Caches that say which files a compiler has written. They would be wrong once the user cleans the workspace, so only
those of a run that wrote nothing else are kept."""


class ViewCaches:
    """The caches of one view. `marks` names the overlay's attributes, which a cache may carry and must match."""

    def __init__(self, workspace: str, marks: str, policy: Policy) -> None:
        self._workspace, self._policy = workspace, policy
        self._store, self._name = CacheStore.of(workspace), f"workspace-{marks.partition('.')[0]}"
        self._restored: list[str] = []

    def restore(self, upper: str, is_shown: Callable[[str], bool], copy_up: Callable[[list[str]], object]) -> None:
        """Put the kept caches in an upper layer. `copy_up` has the view itself make the folders that hold them."""
        kept = self._store.path / PREVIEWS / self._name
        paths = [path for path in map(_path, names_in(str(kept))) if self._has_a_place(path) and is_shown(path)]
        if not paths:
            return
        if folders := sorted({os.path.dirname(path) for path in paths} - {""}):
            copy_up(folders)
        with self._store.locked(), NoFollowDir(upper) as layer:
            for path in paths:
                with suppress(OSError):
                    _copy_or_move(kept / _name(path), layer.at(path))
                    self._restored.append(path)
                    if remove_superseded(upper, self._workspace, path):  # The user's own is newer.
                        nofollow.remove(layer.at(path))

    def collect(self, upper: str, paths: Iterable[str], since: int, held: Path) -> None:
        """Take these caches out of a used layer. Those written after `since` wait in `held` for `keep`."""
        # Python's bytecode has a place of its own, since it would be taken for that of a declined edit.
        paths = [path for path in paths if "__pycache__" not in path.split("/") and self._has_a_place(path)]
        if not paths and not self._restored:
            return
        with suppress(OSError), self._store.locked(), NoFollowDir(upper) as layer:
            kept = self._store.folder(PREVIEWS, self._name)
            records = [path for path in paths if path.endswith(_RECORDS_OF_OUTPUT)]
            if records and (
                any(os.path.lexists(f"{self._workspace}/{path}") for path in records)
                or any(not stat.S_ISDIR(found.st_mode) for found in _entries(layer, "", skip=set(paths)))
            ):
                paths = [path for path in paths if path not in records]
            for path in set(self._restored).difference(paths):
                nofollow.remove(kept / _name(path))
            for path in paths[:MAX_CACHES]:
                with suppress(OSError):
                    if path not in self._restored or _was_written(layer, path, since):
                        held.mkdir(parents=True, exist_ok=True)
                        os.rename(layer.at(path), held / _name(path))
                    elif not os.path.lexists(kept / _name(path)):
                        os.rename(layer.at(path), kept / _name(path))

    def keep(self, held: Path) -> None:
        if names := names_in(str(held)):
            with suppress(OSError), self._store.locked():
                kept, size = self._store.folder(PREVIEWS, self._name), nofollow.usage(held)
                for name in names:
                    nofollow.remove(kept / name)
                    os.rename(held / name, kept / name)
                self._store.added(size, self._policy.limits.cache)
        nofollow.remove(held)

    def _has_a_place(self, path: str) -> bool:
        """Whether the policy takes the path for a cache, and the workspace has the folder that it lies in."""
        folder = os.path.dirname(f"{self._workspace}/{path}")
        return self._policy.is_cache(path, True) and is_folder(folder) and os.path.realpath(folder) == folder


def _name(path: str) -> str:
    return quote(path, "", errors="surrogateescape")


def _path(name: str) -> str:
    return unquote(name, errors="surrogateescape")


def _copy_or_move(source: Path, target: str) -> None:
    """No lane has the source, so it holds still. What cannot be copied, such as a mark for a deletion, is moved."""
    with suppress(OSError):
        if is_folder(str(source)) and nofollow.usage(source, MAX_COPIED) <= MAX_COPIED:
            shutil.copytree(source, target, symlinks=True, copy_function=_copy_file)
            return
        if not is_folder(str(source)) and source.lstat().st_size <= MAX_COPIED:
            _copy_file(str(source), target)
            return
    nofollow.remove(target)
    os.rename(source, target)


def _copy_file(source: str, target: str) -> None:
    if not os.path.isfile(source) or os.path.getsize(source) > MAX_COPIED:  # A sparse file's copy would fill its holes.
        raise shutil.SpecialFileError(source)
    shutil.copy2(source, target, follow_symlinks=False)


def _was_written(layer: NoFollowDir, path: str, since: int) -> bool:
    top = os.lstat(layer.at(path))
    inside = _entries(layer, path) if stat.S_ISDIR(top.st_mode) else ()
    return top.st_mtime_ns > since or any(found.st_mtime_ns > since for found in inside)


def _entries(layer: NoFollowDir, folder: str, skip: Container[str] = ()) -> Iterator[os.stat_result]:
    """The status of all that lies beneath a folder."""
    pending = [folder]
    while pending:
        folder = pending.pop()
        for name in layer.names(folder):
            if (path := join(folder, name)) not in skip:
                yield (found := os.lstat(name, dir_fd=layer.folder(folder)))
                if stat.S_ISDIR(found.st_mode) and path.count("/") < MAX_DEPTH:
                    pending.append(path)
