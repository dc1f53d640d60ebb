"""What the policy says of the paths in a change."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cached_property

from sandbox.fs.nofollow import NoFollowDir, join
from sandbox.places import host_home
from sandbox.policy import Policy, PolicyContext, resolver
from sandbox.text import visible
from sandbox.workspace.changes.entries import is_folder, look
from sandbox.workspace.git import in_git_folder
from sandbox.workspace.repository import Repository

_NAMED = 5


class Rules:
    """Paths are relative to the workspace."""

    def __init__(self, workspace: str, policy: Policy) -> None:
        self.workspace, self.policy = workspace, policy

    @cached_property
    def _repository(self) -> Repository:
        return Repository(self.workspace)

    @cached_property
    def _scene(self) -> PolicyContext:
        return scene_at(self.workspace, self._repository)

    def hidden(self, path: str, folder: bool = False) -> bool:
        return self.policy.hidden(f"{self.workspace}/{path}", self._scene, folder) is not None

    def protected(self, path: str, folder: bool = False) -> bool:
        return bool(path) and self.policy.protects(f"{self.workspace}/{path}", self._scene, folder)

    def cache(self, path: str, folder: bool) -> bool:
        """Whether a path is named like a cache. Nothing of git's own is."""
        return self.policy.is_cache(path, folder) and not in_git_folder(path)

    def tracked(self, path: str) -> bool:
        return self._repository.tracked(f"{self.workspace}/{path}")

    def note_written(self, path: str, read: Callable[[], bytes | None]) -> None:
        """Keep a file that is named like a secret, and was spared, from being hidden for what a lane wrote in it."""
        whole = f"{self.workspace}/{path}"
        if self.policy.book.guarded_reads.find(whole):
            self._repository.note_written(whole, read() or b"")

    def in_dependency(self, folder: str) -> bool:
        return self.policy.book.guarded_reads.is_foreign(f"{self.workspace}/{folder}/")

    def disposable(self, tree: NoFollowDir, path: str, place: str | None = None) -> bool:
        """Whether what stands at a path is nothing but cache, so that it may go with its folder unlisted.

        `place` is where it lies now, if it has been set aside.
        """
        place = place or path
        folder = is_folder(look(tree, place))
        if not self.cache(path, folder) or self.hidden(path, folder) or self.tracked(path):
            return False
        return not folder or all(self.disposable(tree, join(path, n), join(place, n)) for n in tree.names(place))


def scene_at(workspace: str, git: Repository | None = None) -> PolicyContext:
    """For judging with no sandbox at hand: at the top of the workspace, on a machine that can preview."""
    home, git = host_home(), git or Repository(workspace)
    return PolicyContext(workspace, workspace, home, True, resolver(workspace, home), git.spared, git.host_runs)


def named(paths: Collection[str]) -> str:
    """A few paths for a message."""
    shown = ", ".join(visible(path or ".", one_line=True) for path in sorted(paths)[:_NAMED])
    return shown + (f" and {len(paths) - _NAMED:,} more" if len(paths) > _NAMED else "")
