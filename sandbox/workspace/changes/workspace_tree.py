"""The tree that entries lie in: the workspace, and its git folder where that is elsewhere.

A linked worktree, a submodule and a subfolder of a repository have their git folder outside. Entries name its files as
seen from the workspace, as in `../main/.git/index`. No other path leads out.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from functools import cached_property

from sandbox.fs.nofollow import NoFollowDir, join
from sandbox.fs.paths import within
from sandbox.workspace.repository import Repository


def is_outside(path: str) -> bool:
    return path == ".." or path.startswith("../")


class WorkspaceTree(NoFollowDir):
    def __init__(
        self,
        root: str,
        unlock: Callable[[str, int], object] | None = None,
        git_folder: tuple[str, str] | None = None,
    ) -> None:
        """For a view's upper layer, `git_folder` is the path by which entries name that folder, and its own layer."""
        super().__init__(root, unlock)
        self._root_path, self._git_folder = root, git_folder

    def __exit__(self, *_: object) -> None:
        if outside := self.__dict__.pop("_outside", None):
            outside[1].__exit__()
        super().__exit__()

    def folder(self, path: str) -> int:
        if is_outside(path):
            tree, inner = self._split(path)
            return tree.folder(inner)
        return super().folder(path)

    def at(self, path: str) -> str:
        if is_outside(path):
            tree, inner = self._split(path)
            return tree.at(inner)
        return super().at(path)

    def _split(self, path: str) -> tuple[NoFollowDir, str]:
        if self._outside and within(path, self._outside[0]):
            return self._outside[1], path[len(self._outside[0]) + 1 :]
        raise FileNotFoundError(errno.ENOENT, "It is not in the workspace's repository", path)

    @cached_property
    def _outside(self) -> tuple[str, NoFollowDir] | None:
        if (found := self._git_folder or _git_folder_outside(self._root_path)) is None:
            return None
        name, place = found
        unlock = self._unlock
        return name, NoFollowDir(place, unlock and (lambda path, mode: unlock(join(name, path).rstrip("/"), mode)))


def _git_folder_outside(workspace: str) -> tuple[str, str] | None:
    """A `.git` file can name any folder at all, so that folder must agree that it serves this work tree."""
    repository = Repository(workspace)
    checkout = repository.checkout
    if checkout is None or within(checkout.common_dir, workspace) or not repository.owns(checkout):
        return None
    return os.path.relpath(checkout.common_dir, workspace), checkout.common_dir
