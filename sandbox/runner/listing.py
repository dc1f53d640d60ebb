"""The file operations that look at names."""

from __future__ import annotations

import codecs
import errno
import os
import stat
import time

from sandbox.runner.opening import FOLDER, SNIFF, Descriptor, descend, open_folder, open_in

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox.runner.wire import Fields

    Listing = tuple[list[str], list[str], bool, int]
    """A folder's folders and links, whether it has a `.gitignore`, and the number of its entries."""

_COARSEST_CLOCK = 2_000_000_000
"""Nanoseconds. A folder changed more recently than this can change again and keep its times."""
_MOST_LISTINGS = 100_000

_listings: dict[tuple[int, int], tuple[tuple[int, int], Listing]] = {}
"""By device and inode, with the folder's times."""


def entries(fields: Fields, _: bytes) -> tuple[Fields, bytes]:
    """A folder's names, each after a letter for its kind."""
    with open_folder(fields["path"]) as folder, os.scandir(folder) as found:
        names = [
            ("l" if e.is_symlink() else "d" if e.is_dir() else "f" if e.is_file() else "s") + e.name + "\0"
            for e in found
        ]
    return {}, os.fsencode("".join(names))


def links(fields: Fields, folders: bytes) -> tuple[Fields, bytes]:
    """The symlinks, but for those to folders, down to `depth` in some folders below `path`, which start with `.`.

    It goes depth first and enters no folder named in `skip`. After about `effort` folders it gives back the rest.
    """
    rest = os.fsdecode(folders).split("\0")[:-1]
    found: list[str] = []
    gitignored, size, effort, depth, skip = [], 0, fields.get("effort", 1), fields.get("depth"), fields.get("skip", ())
    with open_folder(fields["path"]) as root:
        while rest and effort > 0:
            folder = rest.pop()
            inner, names, has_gitignore, count = _listing(root, folder)
            if inner and (not depth or folder.count("/") + 1 < depth):
                rest += [f"{folder}/{name}" for name in inner if name not in skip]
            if names:
                found += [path for name in names if not _leads_to_folder(root, path := f"{folder}/{name}")]
            if has_gitignore:
                gitignored.append(folder)
            size, effort = size + count, effort - 1 - count // 200
    return {"links": found, "gitignored": gitignored, "rest": rest, "size": size}, b""


def _listing(root: int, folder: str) -> Listing:
    """A folder is read again only if it has changed. One that cannot be read holds nothing."""
    try:
        facts = os.stat(folder, dir_fd=root, follow_symlinks=False)
        key, times = (facts.st_dev, facts.st_ino), (facts.st_mtime_ns, facts.st_ctime_ns)
        if (known := _listings.get(key)) and known[0] == times:
            return known[1]
        settled = time.time_ns() - max(times) > _COARSEST_CLOCK
        inner, names, has_gitignore, count = [], [], False, 0
        with Descriptor(os.open(folder, os.O_RDONLY | FOLDER, dir_fd=root)) as opened, os.scandir(opened) as found:
            for entry in found:
                count += 1
                if entry.is_file(follow_symlinks=False):
                    has_gitignore = has_gitignore or entry.name == ".gitignore"
                elif entry.is_symlink():
                    names.append(entry.name)
                elif entry.is_dir():
                    inner.append(entry.name)
    except OSError:
        return [], [], False, 0
    listing = inner, names, has_gitignore, count
    if len(_listings) >= _MOST_LISTINGS:
        _listings.clear()
    if settled:
        _listings[key] = times, listing
    return listing


def _leads_to_folder(root: int, link: str) -> bool:
    try:
        return stat.S_ISDIR(os.stat(link, dir_fd=root).st_mode)
    except OSError:
        return False


def probe(fields: Fields, paths: bytes) -> tuple[Fields, bytes]:
    """For each path: its kind, its size, and a link's text. With `sniff`, files may be `b`inary or `u`nreadable."""
    found: list[tuple[str, int, str]] = []
    folder, parent = None, -1
    try:
        for path in os.fsdecode(paths).split("\0")[:-1]:
            above, name = os.path.split(path)
            try:
                if above != folder:
                    opened = descend(above)
                    if folder is not None:
                        os.close(parent)
                    folder, parent = above, opened
                found.append(_probe(parent, name or ".", fields["sniff"]))
            except OSError as error:
                found.append(("u" if error.errno == errno.EACCES else "-", 0, ""))
    finally:
        if folder is not None:
            os.close(parent)
    return {"found": found}, b""


def _probe(parent: int, name: str, sniff: bool) -> tuple[str, int, str]:
    facts = os.stat(name, dir_fd=parent, follow_symlinks=False)
    if stat.S_ISLNK(facts.st_mode):
        return "l", 0, os.readlink(name, dir_fd=parent)
    if not stat.S_ISREG(facts.st_mode):
        return "d" if stat.S_ISDIR(facts.st_mode) else "s", 0, ""
    if sniff:
        with open_in(parent, name) as file:
            head = file.read(SNIFF)
        if b"\0" in head and not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "b", facts.st_size, ""
    return "f", facts.st_size, ""


def resolve(fields: Fields, _: bytes) -> tuple[Fields, bytes]:
    """Where a path leads in this lane, for the host to judge."""
    return {}, os.fsencode(os.path.realpath(fields["path"]))
