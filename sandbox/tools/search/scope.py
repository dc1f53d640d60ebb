"""Which files under a folder a search or a tree covers."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from sandbox.fs.paths import within
from sandbox.lanes.lane_files import Files
from sandbox.tools.search.gitignore import Gitignore
from sandbox.tools.search.programs import Programs
from sandbox.tools.search.tracked import Tracked, tracked_in

if TYPE_CHECKING:
    from sandbox.tools.base import ToolContext

BULKY = ("node_modules", "__pycache__", ".venv", ".next", ".nuxt", ".cache", "dist", "build", "out", "coverage")
SKIPPED = (
    "Skipped: .git, what .gitignore names, and dependency, cache and build folders such as node_modules and dist. "
    "Set include_ignored=true to include them."
)
_ANY_NAME = "\x01"
_MAX_GITIGNORE = 1 << 20


class Scope:
    """The files under `root`, less what is skipped. `named` are folders below it that the call names."""

    def __init__(
        self, root: str, context: ToolContext, programs: Programs, everything: bool, named: Sequence[str] = ()
    ) -> None:
        self.twin = partial(Scope, root, context, programs, everything, named)
        """Makes another like it, for another thread."""
        self.root, self.prefix = root, root.rstrip("/") + "/"
        self.files = Files(context.runner)
        workspace = context.scene.workspace
        self.top = workspace if within(root, workspace) else root
        """The highest folder whose `.gitignore` counts."""
        self.gitignored: Collection[str] | None = None
        """If a caller knows them: the only folders below the root that have a `.gitignore`."""
        self._gitignore = Gitignore(
            self.top, self._gitignore_in, lambda folder: self.top == workspace and os.path.lexists(folder + "/.git")
        )
        self._tracked = Tracked()
        self._entered = {"": True}
        self.skipped_names: tuple[str, ...] = ()
        self.obeys_gitignore = False
        if everything:
            return
        if self.top == workspace:
            self._tracked = tracked_in(workspace, root, BULKY, programs)
        self.skipped_names = () if ".git" in named else (".git",)
        if root != self.top and self._shuts_out(root):
            return
        self.skipped_names += tuple(name for name in BULKY if name not in named)
        self.obeys_gitignore = not named or not self._shuts_out(self.prefix + "/".join(named))

    def skips(self, path: str, folder: bool) -> bool:
        """For a path whose parent is not skipped."""
        if path in (self._tracked.folders if folder else self._tracked.ignored_files):
            return False
        name = path.rpartition("/")[2]
        if name in self.skipped_names and (folder or name == ".git"):
            return True
        return self.obeys_gitignore and self._gitignore.ignores(path, folder)

    def covers(self, path: str) -> bool:
        """Whether the file at a relative path is neither skipped nor in a folder that is."""
        return self.enters(path.rpartition("/")[0]) and not self.skips(self.prefix + path, False)

    def enters(self, folder: str) -> bool:
        """As `covers`, for a folder. The root is the empty path."""
        unknown = []
        while (entered := self._entered.get(folder)) is None:
            unknown.append(folder)
            folder = folder.rpartition("/")[0]
        for folder in reversed(unknown):
            entered = self._entered[folder] = entered and not self.skips(self.prefix + folder, True)
        return entered

    def spared(self) -> list[str]:
        """Relative paths of the folders that have a skipped name, but in which git tracks files."""
        return [
            path[len(self.prefix) :]
            for path in self._tracked.bulky
            if path.startswith(self.prefix) and path.isprintable()
        ]

    def always_skipped(self) -> list[str]:
        """The skipped names that have no exception."""
        spared = set(map(os.path.basename, self.spared()))
        return [name for name in self.skipped_names if name not in spared]

    def tracked_but_ignored(self) -> list[str]:
        """Relative paths that a program which obeys `.gitignore` will miss. They may no longer exist."""
        if not self.obeys_gitignore:
            return []
        return sorted(path[len(self.prefix) :] for path in self._tracked.ignored_files if path.startswith(self.prefix))

    def overlooked(self, paths: Iterable[str]) -> set[str]:
        """Those that ripgrep lets through, as it misreads a `.gitignore` with a BOM or a byte that is not UTF-8."""
        rules = self._gitignore_in(self.top) if self.obeys_gitignore else b""
        if rules.decode("utf-8-sig", "ignore").encode() == rules:
            return set()
        return {path for path in paths if self._gitignore.ignores(self.prefix + path, False)}

    def _shuts_out(self, folder: str) -> bool:
        """Whether a search that did not name this folder would find nothing in it."""
        above = self.top.rstrip("/")
        for name in folder[len(above) + 1 :].split("/"):
            above += "/" + name
            if name == ".git" or (name in BULKY and above not in self._tracked.folders):
                return True
        inside = f"{folder}/{_ANY_NAME}"
        return self._gitignore.ignores(inside, False) and self._gitignore.ignores(inside, True)

    def _gitignore_in(self, folder: str) -> bytes:
        if self.gitignored is not None and folder.startswith(self.prefix) and folder not in self.gitignored:
            return b""
        try:
            return self.files.load(os.path.join(folder, ".gitignore"), _MAX_GITIGNORE)[0]
        except OSError:
            return b""
