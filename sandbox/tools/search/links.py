"""The symlinks in a scope. ripgrep lists them only if it also follows those to folders, so the runner looks."""

from __future__ import annotations

from collections.abc import Sequence

from sandbox.tools.search.globs import with_names
from sandbox.tools.search.programs import Programs
from sandbox.tools.search.scope import Scope

STRETCH = 400
"""Folders that the runner walks in one request."""


class LinkWalk:
    """The runner reads no `.gitignore`, so it walks in stretches, between which the skipped folders are dropped."""

    def __init__(self, scope: Scope, programs: Programs, depth: int | None) -> None:
        self._scope, self._programs, self._depth = scope, programs, depth
        self._gitignored: set[str] = set()
        scope.gitignored = self._gitignored
        self._links: list[str] = []
        self.rest = ["."]
        self.size = 0
        """Entries seen."""

    def step(self) -> None:
        scope = self._scope
        folders = [folder for folder in self.rest[-STRETCH:] if scope.enters(folder[2:])]
        del self.rest[-STRETCH:]
        if not folders:
            return
        with self._programs.in_time():
            walked = scope.files.links(scope.root, folders, scope.always_skipped(), self._depth, STRETCH)
        self._links += (link[2:] for link in walked.links)
        self._gitignored.update(scope.prefix + folder[2:] for folder in walked.gitignored)
        self.rest += walked.rest
        self.size += walked.size

    def finish(self) -> None:
        while self.rest:
            self.step()

    def links(self, names: Sequence[str]) -> list[str]:
        """Those found that lead to no folder, and whose own name fits one of `names`, if any are given."""
        return list(filter(self._scope.covers, with_names(self._links, names)))
