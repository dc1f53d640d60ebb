"""Keeps a workspace's guarded paths current, at the cost of almost nothing when the workspace has not changed.

`refresh` runs before every call. It drains the index's events, and finds the guarded paths again only if one of those
events may affect them. inotify reports a change to the watch on the folder above it, so it is silent about paths whose
parent has no watch: the roots themselves, worktrees outside them, and what polled folders hold.
The identities of those are compared instead.
"""

import os
from collections.abc import Iterable

from sandbox.fs.files import Stamp, stamp
from sandbox.fs.paths import Identity, covered, is_folder, names_in, outermost, within
from sandbox.fs.system import FolderWatcher, identity
from sandbox.model import Note
from sandbox.policy import Policy
from sandbox.text import visible
from sandbox.workspace.mounts.areas import Areas, allowed_dependencies, find_areas, own_places
from sandbox.workspace.mounts.guarded_paths import GuardedPathFinder, GuardedPaths
from sandbox.workspace.mounts.index import FileEvents, WatchedIndex
from sandbox.workspace.mounts.lane_links import links_near
from sandbox.workspace.mounts.prefilter import RulePrefilter
from sandbox.workspace.mounts.toolchain import Toolchain
from sandbox.workspace.repository import Repository

MAX_ENTRIES_OUTSIDE = 200_000
"""How much of a folder outside the workspace is searched for hidden files. Beyond that, only its top is shown."""

_TOO_LARGE = "its folder is too large to search for hidden files"
_POLLING = (
    "No inotify watch is left for some of this workspace's folders: a user's sandboxes share at most "
    f"{FolderWatcher.MAX_SHARE:.0%} of the limit. Each call checks those folders instead, which is as safe but slower. "
    "The user can close other sandboxes, or raise fs.inotify.max_user_watches and max_user_instances."
)
_CROWDED_ROOT = (
    "The top of {} holds too many hidden files to hide them one by one. Nothing can be previewed, and no entry there "
    "can be added, replaced or removed, until the user moves those files into a folder or an undo removes them."
)


class WorkspaceWatcher:
    """Call `start` first, and `close` at the end. Not thread-safe."""

    areas: Areas
    guarded: GuardedPaths

    def __init__(self, repository: Repository, policy: Policy, home: str, scratch: str) -> None:
        self._repository, self._policy, self._home = repository, policy, home
        self._ours = own_places(scratch)
        self._private = frozenset(map(os.path.realpath, self._ours))
        self._prefilter = RulePrefilter(policy, repository, self._private)
        self._elsewhere: list[str] = []
        self._polled: dict[str, Identity | None] = {}
        self._settings: dict[str, Stamp | None] = {}
        """git's configuration files outside the workspace, as they were when last read."""
        self._dependencies: list[str] = []
        self._spelled: set[str] = set()
        self._around_source: set[str] = set()
        self._reported: set[str] = set()
        self.inotify: FolderWatcher | None = None

    def start(self, toolchain: Toolchain | None) -> None:
        """Make the first scan."""
        self._elsewhere = self._in_toolchain(toolchain) if toolchain else []
        self._dependencies = allowed_dependencies(self._repository, self._policy, self._home)
        self._spelled = {os.path.expanduser("~"), *links_near(self._repository.workspace, self._home)}
        self.areas = self._find_areas()
        self.inotify = FolderWatcher.open()
        try:
            self._new_index()
            self.find_again()
        except BaseException:
            self.close()
            raise

    def use_toolchain(self, toolchain: Toolchain | None) -> None:
        """Hide what the rules name in folders that lanes have been given since the start."""
        before, self._elsewhere = self._elsewhere, self._in_toolchain(toolchain) if toolchain else []
        if set(before) != set(self._elsewhere):
            self.find_again()

    def refresh(self) -> FileEvents | None:
        """Take in all that has happened. `guarded` is a new object only if it may have changed."""
        events = self._index.refresh()
        replaced = [path for path, known in self._polled.items() if identity(path) != known]
        if replaced:
            events = events or FileEvents()
            if not set(replaced).isdisjoint(self._index.roots):
                events.exact = False
                self._index.rescan()
        reconfigured = any(stamp(file) != was for file, was in self._settings.items())
        if replaced or reconfigured or (events and self.guarded.is_outdated_by(events)):
            self.find_again()
        return events

    def is_quiet(self) -> bool:
        """Whether a `refresh` would be slow, and is unlikely to find anything."""
        return self.inotify is not None and self.inotify.is_quiet()

    def find_again(self) -> None:
        """Find the guarded paths whether or not an event calls for it."""
        self._settings = {file: stamp(file) for file in self._repository.outside_settings()}
        before, self.areas = self.areas, self._find_areas()
        if self.areas.roots != before.roots:
            self._index.clear()
            self._new_index()
        elif self.areas != before:
            self._finder = GuardedPathFinder(self._index, self._prefilter, self._repository, self.areas)
        guarded = self.guarded = self._finder.find(self._ours, self._elsewhere, self._around_source)
        self._around_source = set(guarded.around_source)
        self._settings = {file: stamp(file) for file in self._repository.outside_settings()} | self._settings
        roots, watches = self._index.roots, self._index.watches
        paths = (*guarded.identities, *(path for path in guarded.triggers if covered(path, roots)))
        unwatched = (path for path in paths if not watches(os.path.dirname(path)))
        # Use the identities that the finder saw, so that the next refresh notices what has changed since.
        seen = {path: guarded.identities[path] if path in guarded.identities else identity(path) for path in unwatched}
        # A path whose folder is missing needs no polling: that folder will cause an event when it appears.
        self._polled = {path: known for path, known in seen.items() if known or os.path.isdir(os.path.dirname(path))}

    def look_for_more(self, spelled: Iterable[str]) -> bool:
        """Take in new dependencies that a rule allows, and links on the way to these paths. True if there were any."""
        before = self.areas
        self._spelled.update(spelled)
        self._dependencies = allowed_dependencies(self._repository, self._policy, self._home)
        if self._find_areas() != before:
            self.find_again()
        return self.areas != before

    @property
    def exact(self) -> bool:
        """Whether inotify covers every folder, so that events name all that changed."""
        return self._index.exact

    def take_notes(self) -> tuple[Note, ...]:
        """Says once, of each limit that the workspace has passed, what that means for calls."""
        notes = {_CROWDED_ROOT.format(visible(root, one_line=True)) for root in self.guarded.listings}
        if not self.inotify or self.inotify.ran_out:
            notes.add(_POLLING)
        new, self._reported = notes - self._reported, notes
        return tuple(map(Note, sorted(new)))

    def find_outside(self, paths: Iterable[str]) -> GuardedPaths:
        """What must be hidden in the paths beyond the areas that one call may read. They are scanned, not watched."""
        paths = [path for path in outermost(paths) if not covered(path, self._index.roots)]
        prefilter = RulePrefilter(self._policy, self._repository, (*self._private, *self._index.roots))
        found = GuardedPaths()
        for path in paths:
            index = WatchedIndex([path] if os.path.isdir(path) else [], prefilter, None, MAX_ENTRIES_OUTSIDE)
            index.rescan()
            one = GuardedPathFinder(index, prefilter, self._repository, self.areas).hidden_only([path])
            if index.entries_left < 0:
                inner = (f"{path}/{name}" for name in names_in(path))
                folders = [entry for entry in inner if is_folder(entry) and entry not in self._index.roots]
                one.hidden |= dict.fromkeys(folders, _TOO_LARGE)
                found.too_large.update(folders)
            found.hidden |= {hidden: why for hidden, why in one.hidden.items() if within(hidden, path)}
            found.special |= one.special
            found.secret |= one.secret
        return found

    def close(self) -> None:
        if self.inotify:
            self.inotify.close()
            self.inotify = None

    def _find_areas(self) -> Areas:
        areas = find_areas(self._repository, self._policy, self._home, self._private, self._dependencies)
        return areas._replace(spelled=tuple(sorted({*areas.spelled, *self._spelled, *self._repository.entered_by})))

    def _in_toolchain(self, toolchain: Toolchain) -> list[str]:
        """Installations are too large to search. Rules apply at their tops, and to the paths that they spell out."""
        candidates = self._prefilter.candidate_names
        tops = (f"{top}/{name}" for top in toolchain.tops() for name in candidates(top, names_in(top)))
        spelled = filter(toolchain.shows, self._prefilter.bases)
        return [path for path in (*tops, *spelled) if self._prefilter.matters(path, os.path.isdir(path))]

    def _new_index(self) -> None:
        self._index = WatchedIndex(self.areas.roots, self._prefilter, self.inotify)
        self._index.rescan()
        self._finder = GuardedPathFinder(self._index, self._prefilter, self._repository, self.areas)
