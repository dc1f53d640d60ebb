"""What earlier commands leave behind for later ones, and where a word's path then leads."""

from __future__ import annotations

import re
from collections.abc import Mapping
from posixpath import normpath
from typing import NamedTuple

from sandbox.shell.script import Word
from sandbox.shell.syntax import Body, Tree

LONGEST_PATH = 4096
_MAX_OTHERS = 8
_CLIMBS_BACK = re.compile(r"(?:^|/)(?!\.\.?/)[^/]+/+(?:\./+)*\.\.(?:/|$)")
LOST: frozenset[str | None] = frozenset({None})


class State(NamedTuple):
    cwd: str | None
    """Where the shell is if every `cd` ran and worked."""
    others: frozenset[str | None] = frozenset()
    """Where else it may be. None stands for anywhere."""
    previous: str | None = None
    variables: tuple[str, ...] = ()
    functions: Mapping[str, tuple[Tree, Body]] = {}
    exports_all: bool = False
    confused: str = ""
    """The command after which names may no longer mean what they seem to."""

    def moved(self, directory: Word) -> State:
        """The state after a change of directory that worked."""
        if len(directory.text) + len(self.cwd or "") > LONGEST_PATH:
            return self._replace(cwd=None, others=LOST, previous=self.cwd)
        if not directory.known:
            guess = directory.guess if directory.guess.startswith("/tmp") else None
            return self._replace(cwd=guess and place(guess, None), others=LOST, previous=self.cwd)
        others = frozenset() if directory.text.startswith("/") else {place(directory.text, at) for at in self.others}
        return self._replace(cwd=place(directory.text, self.cwd), others=frozenset(others), previous=self.cwd)

    def or_else(self, others: frozenset[str | None]) -> State:
        joined = (self.others | others) - {self.cwd}
        return self._replace(others=joined if len(joined) <= _MAX_OTHERS else LOST)

    def exporting(self, *names: str) -> State:
        return self._replace(variables=tuple(dict.fromkeys(self.variables + names))) if names else self


def place(path: str, cwd: str | None) -> str | None:
    if not path.startswith("/"):
        if cwd is None:
            return None
        path = f"{cwd}/{path}"
    if "/." in path or "//" in path or path.endswith("/"):
        return normpath("/" + path.lstrip("/"))
    return path


def climbs_back(path: str) -> bool:
    """Whether it has a `name/..`, which leads elsewhere than it seems to if `name` is a link."""
    return ".." in path and _CLIMBS_BACK.search(path) is not None
