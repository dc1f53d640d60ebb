"""Keeps the survey of a workspace current."""

import os
import sys
from collections.abc import Iterable

from sandbox.fs.linux import MAX_INOTIFY_SHARE, Identity, Inotify, identity
from sandbox.fs.paths import covered, names_in, outermost, within
from sandbox.policy import Policy
from sandbox.text import visible
from sandbox.workspace.mounts.areas import find_areas, own_places
from sandbox.workspace.mounts.guarded_paths import GuardedPathFinder, GuardedPaths
from sandbox.workspace.mounts.index import FileEvents, WatchedIndex
from sandbox.workspace.mounts.prefilter import RulePrefilter
from sandbox.workspace.mounts.toolchain import Toolchain
from sandbox.workspace.repository import Repository

MAX_ENTRIES_OUTSIDE = 200_000
"""How much of a folder outside the workspace is searched for hidden files. Beyond that, only its top is shown."""

TOO_LARGE = "its folder is too large to search for hidden files"
_POLLING = (
    "No inotify watch is left for some of this workspace's folders: a user's sandboxes share at most "
    f"{MAX_INOTIFY_SHARE:.0%} of the limit. Each call checks those folders instead, which is as safe but slower. "
    "The user can close other sandboxes, or raise fs.inotify.max_user_watches and max_user_instances."
)
_CROWDED_ROOT = (
    "The top of {} holds too many hidden files to hide them one by one. Nothing can be previewed, and no entry there "
    "can be added, replaced or removed, until the user moves those files into a folder or an undo removes them."
)


class WorkspaceWatcher:
    """Not thread-safe."""

    def __init__(
        self, repository: Repository, policy: Policy, home: str, scratch: str, toolchain: Toolchain | None
    ) -> None:
        self._repository, self._policy, self._home = repository, policy, home
        self._ours = own_places(scratch)
        self._private = frozenset(map(os.path.realpath, self._ours))
        self._sieve = RulePrefilter(policy, repository, self._private)
        self._elsewhere = self._in_toolchain(toolchain) if toolchain else []
        self._polled: dict[str, Identity | None] = {}
        self.inotify = Inotify.open()
        self._reported: set[str] = set()
        self.areas = find_areas(repository, policy, home, self._private)
        try:
            self._plant()
            self.resurvey()
        except BaseException:
            self.close()
            raise

    def refresh(self) -> FileEvents | None:
        """Take in all that has happened. `survey` is a new object only if it may have changed."""
        news = self._tree.refresh()
        replaced = [path for path, known in self._polled.items() if identity(path) != known]
        if replaced:
            news = news or FileEvents()
            if not set(replaced).isdisjoint(self._tree.roots):
                news.exact = False
                self._tree.rescan()
        if replaced or (news and self.survey.is_outdated_by(news)):
            self.resurvey()
        return news

    def resurvey(self) -> None:
        areas = find_areas(self._repository, self._policy, self._home, self._private)
        if areas != self.areas:
            self.areas = areas
            self._tree.clear()
            self._plant()
        survey = self.survey = self._surveyor.survey(self._ours, self._elsewhere)
        roots, watches = self._tree.roots, self._tree.watches
        paths = (*survey.identities, *(path for path in survey.triggers if covered(path, roots)))
        unwatched = (path for path in paths if not watches(os.path.dirname(path)))
        # As the survey saw it, so that what has changed since counts as news.
        seen = {path: survey.identities[path] if path in survey.identities else identity(path) for path in unwatched}
        # A missing folder is announced where it appears.
        self._polled = {path: known for path, known in seen.items() if known or os.path.isdir(os.path.dirname(path))}

    @property
    def exact(self) -> bool:
        return self._tree.exact

    def take_notes(self) -> tuple[str, ...]:
        """Says once, of each limit that the workspace has passed, what that means for calls."""
        notes = {_CROWDED_ROOT.format(visible(root, one_line=True)) for root in self.survey.listings}
        if self.inotify.ran_out if self.inotify else sys.platform == "linux":
            notes.add(_POLLING)
        new, self._reported = notes - self._reported, notes
        return tuple(sorted(new))

    def survey_outside(self, paths: Iterable[str]) -> GuardedPaths:
        """What must be hidden in paths that one call may read."""
        paths = [path for path in outermost(paths) if not covered(path, self._tree.roots)]
        sieve = RulePrefilter(self._policy, self._repository, (*self._private, *self._tree.roots))
        found = GuardedPaths()
        for path in paths:
            tree = WatchedIndex([path] if os.path.isdir(path) else [], sieve, None, MAX_ENTRIES_OUTSIDE)
            one = GuardedPathFinder(tree, sieve, self._repository, self.areas).hidden_only([path])
            if tree.room < 0:
                inner = (f"{path}/{name}" for name in names_in(path))
                folders = (p for p in inner if os.path.isdir(p) and not os.path.islink(p) and p not in self._tree.roots)
                one.hidden |= dict.fromkeys(folders, TOO_LARGE)
            found.hidden |= {hidden: why for hidden, why in one.hidden.items() if within(hidden, path)}
            found.special |= one.special
        return found

    def close(self) -> None:
        if self.inotify:
            self.inotify.close()
            self.inotify = None

    def _in_toolchain(self, toolchain: Toolchain) -> list[str]:
        """Installations are too large to search. Rules apply at their tops, and to the paths that they spell out."""
        tops = (f"{top}/{name}" for top in toolchain.tops() for name in self._sieve.suspects(top, names_in(top)))
        spelled = filter(toolchain.shows, self._sieve.bases)
        return [path for path in (*tops, *spelled) if self._sieve.matters(path, os.path.isdir(path))]

    def _plant(self) -> None:
        self._tree = WatchedIndex(self.areas.roots, self._sieve, self.inotify)
        self._surveyor = GuardedPathFinder(self._tree, self._sieve, self._repository, self.areas)
