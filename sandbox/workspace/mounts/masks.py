"""The files and folders in scratch that lanes are shown in place of the host's. No lane can change them.

A mask has mode 000, and lanes have no capabilities, so opening one fails with EACCES. An empty file would mislead: a
program would take it for the real content, and `git add` would commit it.
"""

import hashlib
import os
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path

from sandbox.fs.paths import is_folder, link_text, parents
from sandbox.fs.system import IGNORES_CASE
from sandbox.lanes.plan import Mount
from sandbox.workspace.repository import IndexEntry

PINS = "/sandbox/pins"

_NOT_EMPTY = b"hidden by the sandbox\n"
"""Programs take a file of size 0 for empty without opening it."""


class Masks:
    """Each method returns the path to mount. Equal requests get the same path, so that equal plans compare equal."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._made: dict[object, str] = {}

    def file(self) -> str:
        return self._once("file", lambda path: _create_file(path, _NOT_EMPTY, 0))

    def readable_file(self, content: bytes) -> str:
        return self._once(("readable", content), lambda path: _create_file(path, content, 0o444))

    def folder(self, holes: Mapping[str, bool] | None = None) -> str:
        """A mask for a folder. `holes` are mount points in it, by relative path, each with whether it is a folder."""

        def make(top: str) -> None:
            os.mkdir(top)
            for hole, is_a_folder in (holes or {}).items():
                make_mount_point(f"{top}/{hole}", is_a_folder)
            _make_unlistable(top, [f"{top}/{hole}" for hole in holes or ()])

        return self._once(("folder", *sorted((holes or {}).items())), make)

    def matching_index(self, hidden: str, entries: tuple[IndexEntry, ...]) -> str:
        """A mask whose files have the sizes and times that git's index expects, so that git finds them unchanged."""

        def make(top: str) -> None:
            paths = {top + entry.path[len(hidden) :]: entry for entry in entries}
            for path, entry in paths.items():
                os.makedirs(os.path.dirname(path), exist_ok=True)
                if entry.mode == 0o160000:
                    os.mkdir(path)
                elif entry.mode == 0o120000 and path != top:
                    os.symlink(link_text(entry.path) or "?", path)
                else:
                    _create_file(path, b"", entry.mode & 0o100, entry.size)
                os.utime(path, (entry.mtime, entry.mtime), follow_symlinks=False)
            if top not in paths:
                _make_unlistable(top, paths)

        # A link in the index must not lead us out of the mask.
        files = {entry.path for entry in entries}
        entries = tuple(entry for entry in entries if files.isdisjoint(parents(entry.path)))
        return self._once(("matching_index", hashlib.sha256(ascii(entries).encode()).digest()), make)

    def listing(self, paths: Iterable[str], masked: Container[str]) -> str:
        """A copy of a folder's listing: its links, masks for the `masked` files, and mount points for the rest."""
        entries = tuple((os.path.basename(p), p in masked, link_text(p), is_folder(p)) for p in paths)

        def make(top: str) -> None:
            os.mkdir(top)
            for name, is_masked, text, is_a_folder in entries:
                if is_masked:
                    _create_file(f"{top}/{name}", b"", 0, size=len(_NOT_EMPTY))
                elif text is not None:
                    os.symlink(text, f"{top}/{name}")
                else:
                    make_mount_point(f"{top}/{name}", is_a_folder)
                    if IGNORES_CASE:  # Another spelling finds the mount point itself, which must not pass for empty.
                        os.chmod(f"{top}/{name}", 0)

        return self._once(("listing", hashlib.sha256(ascii(entries).encode()).digest()), make)

    def layer(self, top: str, files: Mapping[str, str | None]) -> str:
        """An overlay's layer to lie above the folder `top`. At each relative path it has a mask, or a file's copy."""
        modes = {folder: os.stat(f"{top}/{folder}").st_mode & 0o7777 for path in files for folder in parents(path)}
        contents = {path: source and Path(source).read_bytes() for path, source in files.items()}

        def make(layer: str) -> None:
            for path, content in contents.items():
                os.makedirs(os.path.dirname(f"{layer}/{path}"), exist_ok=True)
                if isinstance(content, bytes):
                    _create_file(f"{layer}/{path}", content, 0o444)
                else:
                    _create_file(f"{layer}/{path}", _NOT_EMPTY, 0)
            for folder in sorted(modes, reverse=True):  # A view shows a folder as its topmost layer has it.
                os.chmod(f"{layer}/{folder}", modes[folder])

        return self._once(("layer", *sorted(contents.items()), *sorted(modes.items())), make)

    def holds(self, path: str) -> bool:
        return os.path.dirname(path) == str(self._folder)

    def links(self, links: Mapping[str, str], holes: Mapping[str, bool]) -> str:
        """A folder with only these links and mount points, each by its relative path."""

        def make(top: str) -> None:
            for hole, is_a_folder in holes.items():
                make_mount_point(f"{top}/{hole}", is_a_folder)
            for link, text in links.items():
                os.makedirs(os.path.dirname(f"{top}/{link}"), exist_ok=True)
                os.symlink(text, f"{top}/{link}")

        return self._once(("links", *sorted(links.items()), None, *sorted(holes.items())), make)

    def pins(self, folders: list[str]) -> list[Mount]:
        """Mounts that keep these folders from being renamed or removed.

        The kernel refuses that for a folder with anything mounted on it, anywhere in the lane. Mounting it on itself
        would also break `rename` and `link` into it, and so `git mv`. Instead it is mounted aside, and covered there.
        The cover gets to the same place through a link, since Docker allows each target once.
        """

        def make(top: str) -> None:
            os.mkdir(top)
            os.symlink(".", top + "/over")
            for number in range(len(folders)):
                os.mkdir(f"{top}/{number}")

        if not folders:
            return []
        mounts = [Mount(self._once(("pins", len(folders)), make), PINS)]
        for number, folder in enumerate(folders):
            mounts += [Mount(folder, f"{PINS}/{number}"), Mount(self.folder(), f"{PINS}/over/{number}")]
        return mounts

    def _once(self, key: object, make: Callable[[str], None]) -> str:
        if key not in self._made:
            self._folder.mkdir(exist_ok=True)
            path = f"{self._folder}/{os.urandom(6).hex()}"
            make(path)
            self._made[key] = path
        return self._made[key]


def make_mount_point(path: str, is_folder: bool) -> None:
    os.makedirs(path if is_folder else os.path.dirname(path), exist_ok=True)
    if not os.path.lexists(path):
        _create_file(path, b"", 0o444)


def _create_file(path: str, content: bytes, mode: int, size: int | None = None) -> None:
    with open(path, "xb") as file:
        file.write(content)
        file.truncate(size)
        os.fchmod(file.fileno(), mode)


def _make_unlistable(top: str, paths: Iterable[str]) -> None:
    """Leave no folder listable, and only those on the way to `paths` passable."""
    passable = {parent for path in paths for parent in parents(path) if len(parent) >= len(top)}
    for folder in passable:
        os.chmod(folder, 0o111)
    if not passable:
        os.chmod(top, 0)
