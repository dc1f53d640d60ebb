"""Copies of the project for the views of jobs to lie on, where the engine is in a virtual machine.

An overlay never looks a name up again. On a share, a name that it has seen fails for good, with ESTALE, once the host
has replaced or removed that entry, as editors do. So a job's view lies on a **base**: a copy in which nothing is ever
replaced. What the host adds later is added to the base, and what it changes is written through the view.

A base is on the workspace's own volume, so it spells names in the same way, and shares its blocks where the volume can.
The base of a job that has ended is brought up to date for the next.
"""

from __future__ import annotations

import errno
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from threading import Lock

from sandbox import places
from sandbox.fs import files, nofollow
from sandbox.fs.nofollow import ABSENT, NoFollowDir
from sandbox.fs.paths import beneath, is_folder, outermost, parents, status, within
from sandbox.fs.reusable_copy import ReusableCopy
from sandbox.fs.system import file_time_boundary
from sandbox.fs.tree_copy import copy_tree
from sandbox.lanes.plan import Plan
from sandbox.lanes.pool import LanePool
from sandbox.lanes.virtual_machine.share_cache import CACHE_SECONDS
from sandbox.text import visible
from sandbox.workspace.mounts.masks import make_mount_point

_TOO_LARGE = "one would take more than `limits.view`, or half of the free disk"


class ViewBase:
    """A copy of each folder that a view has an overlay on. Its own folder is locked until `remove`."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        self._folder, self._lock = folder, files.locked(folder)
        self._places: dict[str, str] = {}
        """By the host's folder, where its copy is."""
        self._copies: dict[str, ReusableCopy] = defaultdict(ReusableCopy)
        self.copied_at = 0
        """The base may lack any change whose ctime is later."""
        self.cached_until = 0.0
        """Until when the guest may remember what the base held for an earlier job."""

    def update(self, plan: Plan, hidden: Iterable[str], room: int) -> None:
        """Copy all that the plan's overlays show. Raises `OSError`, as when it would write more than `room` bytes."""
        self.copied_at = file_time_boundary(self._folder)
        mounted = {mount.target: mount for mount in plan.mounts}
        for top in plan.viewed:
            place = self._places.setdefault(top, f"{self._folder}/{len(self._places)}")
            os.makedirs(place, exist_ok=True)
            skipped = {path[len(top) + 1 :] for path in (*mounted, *hidden) if beneath(path, {top})}
            self._copies[top].update(top, place, skipped, self._at_most(room))
            with NoFollowDir(place) as copy:
                for path in outermost(path for path in mounted if beneath(path, {top})):
                    with suppress(*ABSENT):  # It has gone since, and the view will be planned without it.
                        make_mount_point(copy.at(path[len(top) + 1 :]), mounted[path].is_folder)
        time.sleep(max(0.0, self.cached_until - time.monotonic()))

    def under(self, plan: Plan) -> Plan:
        """The plan, with its overlays on these copies."""
        viewed = plan.viewed
        mounts = (replace(m, base=self._places.get(m.source, "")) if m.target in viewed else m for m in plan.mounts)
        return replace(plan, mounts=tuple(mounts))

    def add(self, paths: Collection[str], room: int) -> None:
        """Copy those of the host's entries that are new to a folder of the base, a folder without what it holds.

        It only saves writing them through the view, which is how anything arrives that fails here.
        """
        for top, place in self._places.items():
            new: set[str] = set()
            for path in sorted(path[len(top) + 1 :] for path in paths if within(path, top)):
                above = os.path.dirname(path)
                if above in new or (is_folder(f"{place}/{above}") and not status(f"{place}/{path}")):
                    new.add(path)
            if new:
                with suppress(OSError):
                    copy_tree(top, place, _AllBut(new.union(*map(parents, new))), room=self._at_most(room))

    def remove(self) -> None:
        """What this fails to remove, a later sandbox finds."""
        with self._lock, suppress(OSError):
            nofollow.remove(self._folder)

    def _at_most(self, room: int) -> int:
        return min(room, shutil.disk_usage(self._folder).free // 2)


class _AllBut(Container[str]):
    def __init__(self, paths: set[str]) -> None:
        self._paths = paths

    def __contains__(self, path: object) -> bool:
        return path not in self._paths


class ViewBases:
    """The bases of one sandbox. Thread-safe."""

    def __init__(self, lanes: LanePool, root: Callable[[], Path]) -> None:
        self._lanes, self._root, self._lock = lanes, root, Lock()
        self._spare: ViewBase | None = None
        self._failure: str | None = None
        self._closed = False

    def why_unavailable(self) -> str | None:
        """It follows `because`. A copy that has failed once is not tried again."""
        ours, theirs = status(os.path.realpath(places.state_dir())), status(self._lanes.workspace)
        apart = not ours or not theirs or ours.st_dev != theirs.st_dev
        return "the state folder is on another volume" if apart else self._failure

    def take(self, plan: Plan, hidden: Iterable[str]) -> ViewBase | None:
        """A base that is up to date, for `give_back`. With None, `why_unavailable` says why."""
        if self.why_unavailable():
            return None
        with self._lock:
            base, self._spare = self._spare, None
        try:
            base = base or ViewBase(self._root() / os.urandom(8).hex())
            base.update(plan, hidden, self._lanes.policy.limits.view)
        except BaseException as error:
            if base:
                base.remove()
            if not isinstance(error, OSError):
                raise
            self._failure = (
                _TOO_LARGE if error.errno == errno.EDQUOT else visible(f"copying failed ({error})", one_line=True)
            )
            return None
        return base

    def give_back(self, base: ViewBase) -> None:
        """Call it once no command runs on the base."""
        base.cached_until = time.monotonic() + CACHE_SECONDS
        with self._lock:
            unwanted, self._spare = (base, None) if self._closed else (self._spare, base)
        if unwanted:
            unwanted.remove()

    def release_idle(self) -> None:
        with self._lock:
            spare, self._spare = self._spare, None
        if spare:
            spare.remove()

    def close(self) -> None:
        self._closed = True
        self.release_idle()
