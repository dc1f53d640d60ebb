"""Keeps a call in a virtual machine from seeing files as they were before the host last saved them.

The guest remembers names and sizes for a while, and the host cannot tell it to forget. So whatever watches or writes
the host's files reports the paths here. Before a call, its runner asks the share about them anew, and the call waits
until the lane sees what the host sees. All lanes have one cache, so one lane's look serves the others.

A mount can be laid on a file that only the cache still has, and then falls off. So each new lane's mounts are checked.
"""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterable, Iterator
from threading import Lock
from typing import Any

from sandbox.errors import LaneError
from sandbox.fs.paths import beneath, parents, status
from sandbox.lanes.lane import LiveLane
from sandbox.lanes.plan import Mode, Plan
from sandbox.text import visible

CACHE_SECONDS = 1.1
"""How long virtiofs trusts its cache, and a little more. A call waits that long if we cannot name all that changed."""
MAX_PATHS = 1000
MAX_WAIT = 30.0
"""Seconds after which no share is taken to be behind, and a call that still sees an old file fails."""

_SECOND = 1_000_000_000

_Seen = list[int]
"""A path's type, size and time, or nothing."""


class ShareCache:
    """Thread-safe."""

    def __init__(self) -> None:
        self._lock, self._looking = Lock(), Lock()
        self._changed: dict[str, float] = {}
        """The host's paths that no lane has looked at since they changed, and when we heard of that."""
        self._fresh_at = 0.0

    def note_changed(self, paths: Iterable[str] | None) -> None:
        """None stands for paths that are not known. It never waits for a lane."""
        now = time.monotonic()
        named = dict.fromkeys(paths or (), now)
        by_git = any("/.git/" in path for path in named)  # Nothing watches the refs that it may have moved too.
        with self._lock:
            self._changed |= named
            if paths is None or by_git or len(self._changed) > MAX_PATHS:
                self._fresh_at = now + CACHE_SECONDS
            if len(self._changed) > MAX_PATHS:  # The latest are still checked, in case this share is slower.
                self._changed = dict(list(self._changed.items())[-MAX_PATHS // 2 :])

    def is_behind(self, plan: Plan) -> bool:
        """Whether a lane with this plan has something to look at."""
        return bool(self._due(plan))

    def wait_for_unknown_changes(self) -> None:
        time.sleep(max(0.0, self._fresh_at - time.monotonic()))

    def catch_up(self, lane: LiveLane) -> None:
        """Return when a read or a write lane sees all that was reported. Raises `LaneError` if it never does."""
        self.wait_for_unknown_changes()
        with self._looking:
            began, places = time.monotonic(), self._due(lane.plan)
            behind = {path: _on_host(path) for path in places}
            while behind := _still_behind(lane, places, behind):
                if time.monotonic() > began + MAX_WAIT:
                    raise LaneError(
                        f"The engine's virtual machine still shows an old {visible(places[min(behind)], one_line=True)}"
                        ", so nothing ran. Try again, or restart the engine."
                    )
                time.sleep(0.05)
            with self._lock:
                self._changed = {path: at for path, at in self._changed.items() if at >= began or path not in places}

    def _due(self, plan: Plan) -> dict[str, str]:
        with self._lock:
            oldest = time.monotonic() - MAX_WAIT
            self._changed = {path: at for path, at in self._changed.items() if at > oldest}
            paths = list(self._changed)
        return dict(_places(paths, plan)) if paths else {}


def fallen_mount(lane: LiveLane) -> str | None:
    """A mount in the host's folders that a new lane turns out not to have. Ask before any command runs."""
    shown = {mount.target for mount in lane.plan.mounts if mount.source == mount.target}
    inner = [mount.target for mount in lane.plan.mounts if mount.mode is not Mode.LINK and beneath(mount.target, shown)]
    fallen = lane.request("unmounted", {"paths": inner})[0].get("paths") if inner else []
    return next((path for path in inner if not isinstance(fallen, list) or path in fallen), None)


def _places(paths: list[str], plan: Plan) -> Iterator[tuple[str, str]]:
    """Those of the host's paths that a lane shows, each with its name there."""
    targets = {mount.source: mount.target for mount in plan.mounts}
    mounted = {mount.target for mount in plan.mounts}
    for path in paths:
        source = next((above for above in (path, *parents(path)) if above in targets), None)
        if source and os.path.realpath(folder := os.path.dirname(path)) == folder:
            place = targets[source] + path[len(source) :]
            if next(above for above in (place, *parents(place)) if above in mounted) == targets[source]:
                yield path, place


def _still_behind(lane: LiveLane, places: dict[str, str], first: dict[str, _Seen]) -> dict[str, _Seen]:
    """`first` is what the host had when the call began. A file may go on changing, so any later version will do."""
    if not first:
        return {}
    seen = lane.request("look", {"paths": [places[path] for path in first]})[0].get("seen")
    if not isinstance(seen, list) or len(seen) != len(first):
        return first
    pairs = zip(first.items(), seen, strict=True)
    return {path: was for (path, was), shown in pairs if not _is_between(was, shown, _on_host(path))}


def _on_host(path: str) -> _Seen:
    return [stat.S_IFMT(found.st_mode), found.st_size, found.st_mtime_ns] if (found := status(path)) else []


def _is_between(first: _Seen, shown: Any, last: _Seen) -> bool:
    match shown:
        case [stat.S_IFREG, int(size), int(mtime)]:
            unit = _SECOND if mtime % _SECOND == 0 else 1000  # Some shares round times down.
            files = [(host[1], host[2] // unit) for host in (first, last) if host[:1] == [stat.S_IFREG]]
            return (size, mtime // unit) in files or (len(files) == 2 and files[0][1] < mtime // unit <= files[1][1])
        case list():
            return shown[:1] in (first[:1], last[:1])
    return shown is None
