"""Arithmetic on absolute, normalised paths, and careful reads of files that a lane may have made."""

import os
import stat
import unicodedata
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

MAX_LINKS = 40
"""How many symlinks the kernel follows in one path."""

FileId = tuple[int, int]
"""A device and an inode."""


class Identity(NamedTuple):
    """Tells a file from one that took its place, although file systems reuse inode numbers at once."""

    device: object
    inode: int
    birth: object
    links: int
    """Names of a regular file. 0 for anything else."""


def within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies beneath it."""
    return path.startswith(folder) and (folder == "/" or path[len(folder) : len(folder) + 1] in ("", "/"))


def fold_case(path: str) -> str:
    """One text for all the spellings that a file system takes for the same, if it ignores case and Unicode form."""
    if path.isascii():
        return path.lower()
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", path).casefold())


def parents(path: str) -> Iterator[str]:
    """The folders above `path`, which may be relative, nearest first, without the root."""
    while (cut := path.rfind("/")) > 0:
        path = path[:cut]
        yield path


def beneath(path: str, folders: Container[str]) -> bool:
    """Whether one of `folders` is above `path`."""
    while (cut := path.rfind("/")) > 0:
        path = path[:cut]
        if path in folders:
            return True
    return False


def covered(path: str, paths: Container[str]) -> bool:
    """Whether `path` is one of `paths` or lies beneath one."""
    return path in paths or beneath(path, paths)


def outermost(paths: Iterable[str]) -> list[str]:
    """Those of the paths that lie beneath no other, sorted."""
    every = set(paths)
    return sorted(path for path in every if not beneath(path, every))


def route(path: str, read_link: Callable[[str], str | None] | None = None) -> tuple[list[str], str]:
    """The links that are followed on the way to `path`, and where they end. `read_link` stands in for `link_text`."""
    links: list[str] = []
    here, rest = "", path.split("/")[::-1]
    while rest:
        name = rest.pop()
        if name == "..":
            here = here.rpartition("/")[0]
        elif name not in ("", "."):
            text = (read_link or link_text)(f"{here}/{name}") if len(links) < MAX_LINKS else None
            if text is None:
                here = f"{here}/{name}"
            else:
                links.append(f"{here}/{name}")
                here = "" if text.startswith("/") else here
                rest += text.split("/")[::-1]
    return links, here or "/"


def link_text(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None


def status(path: str) -> os.stat_result | None:
    """What is at `path` itself, or None if nothing can be found there."""
    try:
        return os.lstat(path)
    except (OSError, ValueError):
        return None


def is_folder(path: str) -> bool:
    """A folder itself, not a link to one."""
    return (found := status(path)) is not None and stat.S_ISDIR(found.st_mode)


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def read_regular(path: str, limit: int = 1 << 20) -> bytes | None:
    """A regular file of at most `limit` bytes. Never waits on a FIFO."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (OSError, ValueError):
        return None
    try:
        found = os.fstat(descriptor)
        return os.read(descriptor, found.st_size) if stat.S_ISREG(found.st_mode) and found.st_size <= limit else None
    finally:
        os.close(descriptor)
