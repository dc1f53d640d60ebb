"""Which files under a folder a search or a tree covers.

It skips `.git`, what `.gitignore` files name, and folders with the usual names of generated files. There are two
exceptions: a folder that the call names, and whatever git tracks.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Sequence
from functools import partial

from sandbox.fs.gitignore import Gitignore
from sandbox.fs.globs import with_names
from sandbox.fs.paths import parents, within
from sandbox.lanes.lane_files import FileKind
from sandbox.policy.context import OUTSIDE_THE_ROOT
from sandbox.tools.base import ToolContext
from sandbox.tools.search.programs import Programs
from sandbox.workspace.repository import RunInLane, TrackedPaths, tracked_matching

GENERATED_FOLDERS = (
    "node_modules",
    "__pycache__",
    ".venv",
    ".next",
    ".nuxt",
    ".cache",
    "dist",
    "build",
    "out",
    "coverage",
)
SKIPPED_HINT = (
    "Skipped: .git, what .gitignore names, and dependency, cache and build folders such as node_modules and dist. "
    "Set include_ignored=true to include them."
)
_ANY_NAME = "\x01"
MAX_GITIGNORE = 1 << 20


MAX_FOLDERS_PER_STEP = 400
"""Folders that the runner walks in one request."""


class Scope:
    """The files under `root`, less what is skipped. `named` are folders below it that the call names."""

    def __init__(
        self, root: str, context: ToolContext, programs: Programs, include_ignored: bool, named: Sequence[str] = ()
    ) -> None:
        self.copy = partial(Scope, root, context, programs, include_ignored, named)
        """Makes a scope like this one, for another thread: its caches are not thread-safe."""
        self.root, self.prefix = root, root.rstrip("/") + "/"
        self.files = context.files
        workspace = context.workspace
        self.top = workspace if within(root, workspace) else root
        """The highest folder whose `.gitignore` counts."""
        self.gitignored: Collection[str] | None = None
        """If a caller knows them: the only folders below the root that have a `.gitignore`."""
        # The repository's facts are the host's, where a private root's paths mean other files.
        in_root = context.policy_context.private_root
        has_dot_git = self._has_dot_git if in_root else context.repository.has_dot_git
        self._gitignore = Gitignore(
            self.top, self._gitignore_in, lambda folder: self.top == workspace and has_dot_git(folder)
        )
        self.never_entered = OUTSIDE_THE_ROOT if in_root and root == "/" else ()
        self._tracked = TrackedPaths()
        self._entered = {"": True}
        self.skipped_names: tuple[str, ...] = ()
        self.obeys_gitignore = False
        if include_ignored:
            return
        if in_root or self.top == workspace:
            tracked_under = self._tracked_in_root if in_root else context.repository.tracked_under
            self._tracked = tracked_under(root, GENERATED_FOLDERS, lambda git, cwd: programs.run(git, cwd).text)
        self.skipped_names = () if ".git" in named else (".git",)
        if root != self.top and self._is_skipped_whole(root):
            return
        self.skipped_names += tuple(name for name in GENERATED_FOLDERS if name not in named)
        self.obeys_gitignore = not named or not self._is_skipped_whole(self.prefix + "/".join(named))

    def skips(self, path: str, folder: bool) -> bool:
        """Whether an absolute path is skipped, given that its parent is not."""
        if path in (self._tracked.folders if folder else self._tracked.ignored_files):
            return False
        if path in self.never_entered:
            return True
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

    def tracked_generated_folders(self) -> list[str]:
        """Relative paths of the folders that have a skipped name, but in which git tracks files."""
        return [
            path[len(self.prefix) :]
            for path in self._tracked.generated
            if path.startswith(self.prefix) and path.isprintable()
        ]

    def always_skipped(self) -> list[str]:
        """The skipped names that have no exception."""
        excepted = set(map(os.path.basename, self.tracked_generated_folders()))
        return [name for name in self.skipped_names if name not in excepted]

    def tracked_but_ignored(self) -> list[str]:
        """Relative paths that a program which obeys `.gitignore` will miss. They may no longer exist."""
        if not self.obeys_gitignore:
            return []
        return sorted(path[len(self.prefix) :] for path in self._tracked.ignored_files if path.startswith(self.prefix))

    def missed_by_ripgrep(self, paths: Iterable[str]) -> set[str]:
        """The paths that ripgrep should have ignored. It misreads a `.gitignore` with a BOM or that is not UTF-8."""
        rules = self._gitignore_in(self.top) if self.obeys_gitignore else b""
        if rules.decode("utf-8-sig", "ignore").encode() == rules:
            return set()
        return {path for path in paths if self._gitignore.ignores(self.prefix + path, False)}

    def _has_dot_git(self, *folders: str) -> bool:
        found = self.files.probe([os.path.join(folder, ".git") for folder in folders])
        return any(facts.kind in (FileKind.FOLDER, FileKind.FILE) for facts in found)

    def _tracked_in_root(self, root: str, generated: Sequence[str], run: RunInLane) -> TrackedPaths:
        if not self._has_dot_git(root, *parents(root)):
            return TrackedPaths()
        notable = tracked_matching(root, run, *(f"--exclude={name}/" for name in generated))
        return TrackedPaths.of(tracked_matching(root, run, "--exclude-per-directory=.gitignore"), notable, generated)

    def _is_skipped_whole(self, folder: str) -> bool:
        """Whether a search that did not name this folder would find nothing in it."""
        above = self.top.rstrip("/")
        for name in folder[len(above) + 1 :].split("/"):
            above += "/" + name
            if name == ".git" or (name in GENERATED_FOLDERS and above not in self._tracked.folders):
                return True
        inside = f"{folder}/{_ANY_NAME}"
        return self._gitignore.ignores(inside, False) and self._gitignore.ignores(inside, True)

    def _gitignore_in(self, folder: str) -> bytes:
        if self.gitignored is not None and folder.startswith(self.prefix) and folder not in self.gitignored:
            return b""
        try:
            return self.files.load(os.path.join(folder, ".gitignore"), MAX_GITIGNORE)[0]
        except OSError:
            return b""


class LinkWalk:
    """Finds the symlinks in a scope. ripgrep lists them only if it also follows those to folders, so the runner looks.

    The runner reads no `.gitignore`. So it walks in steps, and the skipped folders are dropped between two steps.
    """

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
        folders = [folder for folder in self.rest[-MAX_FOLDERS_PER_STEP:] if scope.enters(folder[2:])]
        del self.rest[-MAX_FOLDERS_PER_STEP:]
        if not folders:
            return
        with self._programs.in_time():
            walked = scope.files.links(scope.root, folders, scope.always_skipped(), self._depth, MAX_FOLDERS_PER_STEP)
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
