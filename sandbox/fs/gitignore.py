"""The rules of `.gitignore` files, read as plain data."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from sandbox.fs.globs import Glob


class _GitignoreRule(NamedTuple):
    matches: Callable[[str], object]
    anchored: bool
    folders_only: bool
    ignores: bool


@lru_cache(maxsize=128)
def _parse_gitignore(content: bytes) -> tuple[_GitignoreRule, ...]:
    """The file's rules, last first, since the last one that matches decides."""
    rules = []
    for line in reversed(content.decode("utf-8-sig", "surrogateescape").split("\n")):
        text = line.removesuffix("\r")
        text = text if text.endswith("\\ ") else text.rstrip(" ")
        pattern = text.removeprefix("!").removesuffix("/")
        if pattern.strip("/.") and not text.startswith("#"):
            matches = Glob(pattern, literal_brackets=False).regex.fullmatch
            rules.append(_GitignoreRule(matches, "/" in pattern, text.endswith("/"), not text.startswith("!")))
    return tuple(rules)


def _is_ignored_by(content: bytes, path: str, folder: bool) -> bool | None:
    """Whether a `.gitignore` ignores a path below its folder, or None if no rule names it."""
    name = path.rpartition("/")[2]
    for matches, anchored, folders_only, ignores in _parse_gitignore(content):
        if (folder or not folders_only) and matches(path if anchored else name):
            return ignores
    return None


_is_folder_ignored_by = lru_cache(maxsize=1 << 14)(_is_ignored_by)
"""The same with a cache, since each search asks about the same folders."""


class Gitignore:
    """The `.gitignore` rules that hold below the folder `top`, with or without a repository.

    `load` gives a folder's `.gitignore`, or no bytes. A folder that `is_repository` inherits no rules.
    """

    def __init__(self, top: str, load: Callable[[str], bytes], is_repository: Callable[[str], bool]) -> None:
        self._top, self._load, self._is_repository = top, load, is_repository
        self._chains: dict[str, list[tuple[int, bytes]]] = {}
        self._folders = {top: False}

    def ignores(self, path: str, folder: bool) -> bool:
        """Whether a rule names this path or a folder above it."""
        if folder and path in self._folders:
            return self._folders[path]
        parent = os.path.dirname(path)
        unknown = [parent]
        while unknown[-1] not in self._folders:
            unknown.append(os.path.dirname(unknown[-1]))
        for above in reversed(unknown[:-1]):
            self.ignores(above, True)
        ignored = self._folders[parent] or self._named(parent, path, folder)
        if folder:
            self._folders[path] = ignored
        return ignored

    def _named(self, parent: str, path: str, folder: bool) -> bool:
        if parent not in self._chains:
            inherited = [] if parent == self._top else self._chains[os.path.dirname(parent)]
            inherited = [] if inherited and self._is_repository(parent) else inherited
            own = self._load(parent)
            self._chains[parent] = [(len(parent.rstrip("/")) + 1, own), *inherited] if own else inherited
        for cut, content in self._chains[parent]:
            if (
                verdict := (_is_folder_ignored_by if folder else _is_ignored_by)(content, path[cut:], folder)
            ) is not None:
                return verdict
        return False
