"""A sandbox's views. Each is started ahead if it can be, used once, and ended in the background.

Starting a view takes some hundred milliseconds under Docker, and a used one cannot be used again. So from the first
preview on, one thread keeps a **spare** view ready, and replaces it when the workspace changes under it. A call takes
the spare only if it is still as good as a new view, and otherwise starts its own. A second thread ends used views.
The spare is of the kind that was last asked for: a preview's, or a write view for a call that was given nothing more.

One condition guards all state. No view is started or ended with it held.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from queue import SimpleQueue
from threading import Condition, Thread

from sandbox import places
from sandbox.errors import SandboxError, SetupError
from sandbox.fs.paths import covered, within
from sandbox.fs.system import file_time_boundary, mount_types
from sandbox.lanes.cache_layers import why_no_overlay
from sandbox.lanes.pool import LanePool
from sandbox.lanes.scratch import CLOSED
from sandbox.model import NO_ACCESS, Access, Lane
from sandbox.workspace.mounts.mount_supervisor import MountSupervisor
from sandbox.workspace.view import View, ViewLease, remove_abandoned_layers
from sandbox.workspace.view_bases import ViewBase, ViewBases
from sandbox.workspace.view_caches import ViewCaches

MAX_RENEWALS = 8
"""Spares started between two leases, so that a busy workspace does not keep the engine busy."""

_SPARE_DELAY = 0.05
"""Seconds before a spare is started. A short call has had the processors to itself by then, and a process that makes
just one call has closed."""
_POLL, _IDLE_POLL, _IDLE_AFTER = 0.05, 1.0, 30.0
"""Seconds between checks of the spare, the same once the sandbox is idle, and after how many seconds it is."""
_TRY_AGAIN_AFTER = 60.0


class NoView(SetupError):
    """This machine cannot make a view, or makes one that does not work. Nothing has run."""


class Views:
    """Making one starts nothing. Thread-safe."""

    def __init__(self, lanes: LanePool, mounts: Callable[[], MountSupervisor]) -> None:
        """`mounts` is first called when a view is needed."""
        self._lanes, self._mounts = lanes, mounts
        self.bases = ViewBases(lanes, lambda: self._root)
        self._state = Condition()
        self._starting: View | None = None
        self._spare: View | None = None
        self._spare_access: Access | None = None
        self._in_use: set[View] = set()
        self._renewals_left = 0
        self._last_lease = 0.0
        self._proved = False
        self._failure: str | None = None
        self._closed = False
        self._keeper = Thread(target=self._keep_a_spare, name="sandbox-view-spare", daemon=True)
        self._cleanups: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._cleaner = Thread(target=self._clean_up, name="sandbox-view-cleanup", daemon=True)
        self._cleanups.put(lambda: remove_abandoned_layers(lanes, mounts(), self._root))

    def why_unavailable(self) -> str | None:
        """Why nothing can be previewed now, or None if it can. Starts no lane.

        A view that could not be started or proved counts too, until it is worth trying again.
        """
        if self._failure and time.monotonic() - self._last_lease < _TRY_AGAIN_AFTER:
            return self._failure
        try:
            return self._why_not_on_this_machine
        except SetupError as error:  # There is no backend yet, but there may be one at the next call.
            return str(error)

    def cover(self, path: str) -> bool:
        """Whether a command on a view can write at an absolute path."""
        return within(path, self._lanes.workspace) or covered(path, self._mounts().plan(Lane.PREVIEW).viewed)

    @cached_property
    def _why_not_on_this_machine(self) -> str | None:
        backend = self._lanes.backend  # A virtual machine keeps the layers on its own disk.
        return (why_no_overlay(backend) if backend.on_this_kernel else None) or _why_not_over(self._lanes.workspace)

    @cached_property
    def _root(self) -> Path:
        return places.workspace_state_dir(self._lanes.workspace) / "views"

    @contextmanager
    def lease(self, access: Access | None = None, base: ViewBase | None = None) -> Iterator[ViewLease]:
        """The caller must `release` the lease after the block. The view then ends in the background.

        With `access`, it stands in for the write lane of a call that was given that. No spare lies on a `base`.
        """
        lanes, kind = self._lanes, Lane.PREVIEW if access is None else Lane.WRITE
        self._start_once(self._cleaner)
        view = self._take(access, base)
        lease = ViewLease(
            view, lanes.backend.view_marks, lanes.policy.limits.view, self._caches(), partial(self._retire, view)
        )
        try:
            with self._mounts().recording_changes() as seen, view.tmp.used_by(kind, access or NO_ACCESS):
                if view.lane.caches:
                    view.lane.caches.prune()
                lease.started = base.copied_at if base else file_time_boundary(view.folder)
                lanes.catch_up_for_a_view()
                if not self._proved:  # Only now, because the view keeps whatever the proof looks up.
                    with self._failing_as_no_view():
                        self._proved = view.prove()
                lease.restore_caches()
                yield lease
            lease.touched = seen.touched
            lease.notes += lanes.take_notes()
        except BaseException:
            lease.release()
            raise
        # An interpreter in the workspace may look anywhere in it while it starts.
        if not view.plan.python.startswith(lanes.workspace + "/"):
            self._start_once(self._keeper)

    def keep(self, call_id: str) -> None:
        """Let what a preview wrote in /tmp and in the workspace's caches stand. `Tmp.drop` drops both."""
        tmp = self._mounts().tmp
        self._caches().keep(tmp.held_caches(call_id))
        tmp.keep(call_id, self._lanes.backend.view_marks)

    def release_idle(self) -> None:
        """End the spare, and start no other before the next preview."""
        with self._state:
            self._renewals_left = 0
            if self._spare:
                self._cleanups.put(self._spare.end)
                self._spare = None
                self._state.notify_all()
        self.bases.release_idle()

    def close(self) -> None:
        with self._state:
            self._closed = True
            self._state.notify_all()
            left = [view for view in (self._spare, *self._in_use) if view]
            self._spare, self._in_use = None, set()
        for view in left:
            view.lane.hang_up()
        for view in left:
            _quietly(view.end)
        if self._keeper.is_alive():
            self._keeper.join()
        if self._cleaner.is_alive():
            self._cleanups.put(None)
            self._cleaner.join()
        self.bases.close()

    def _caches(self) -> ViewCaches:
        return ViewCaches(self._lanes.workspace, self._lanes.backend.view_marks, self._lanes.policy)

    def _take(self, access: Access | None, base: ViewBase | None) -> View:
        while view := self._next_spare(access, on_a_base=base is not None):
            if view.access == access and view.is_current():
                break
            self._retire(view)
        view = view or self._start_now(access, base)
        with self._state:
            self._in_use.add(view)
            self._failure = None
            self._state.notify_all()
        return view

    def _next_spare(self, access: Access | None, on_a_base: bool) -> View | None:
        """Take the spare. One that is starting is waited for, unless the workspace has already changed under it."""
        with self._state:
            self._state.wait_for(lambda: not ((v := self._starting) and v.access == access and v.is_undisturbed()))
            if self._closed:
                raise SandboxError(CLOSED)
            self._last_lease = time.monotonic()
            if on_a_base or access not in (None, NO_ACCESS):
                return None
            self._renewals_left, self._spare_access = MAX_RENEWALS, access
            view, self._spare = self._spare, None
            if view:
                self._in_use.add(view)
            return view

    def _start_now(self, access: Access | None, base: ViewBase | None) -> View:
        view = View.planned(self._lanes, self._mounts(), self._root, access, base)
        with self._failing_as_no_view():
            try:
                view.start()
            except SetupError:
                if view.has_current_plan():
                    raise
                # The host removed something that the plan mounts.
                view = View.planned(self._lanes, self._mounts(), self._root, access, base)
                view.start()
        return view

    @contextmanager
    def _failing_as_no_view(self) -> Iterator[None]:
        try:
            yield
        except (SandboxError, OSError) as error:
            self._failure = str(error)
            raise NoView(f"No copy-on-write view of the workspace can be made: {error}") from error

    def _retire(self, view: View) -> None:
        with self._state:
            if view in self._in_use:
                self._in_use.remove(view)
                self._cleanups.put(view.end)

    def _start_once(self, thread: Thread) -> None:
        with self._state:
            if not self._closed and thread.ident is None:
                thread.start()

    def _keep_a_spare(self) -> None:
        while True:
            with self._state:
                self._state.wait_for(lambda: self._closed or self._renewals_left > 0)
                self._state.wait_for(lambda: self._closed, _SPARE_DELAY)
                if self._closed:
                    return
                self._renewals_left -= 1
            try:
                self._wait_until_taken_or_stale(self._start_spare())
            except (SandboxError, OSError):
                self._renewals_left = 0  # The next lease starts its own view, and hears why it cannot.

    def _start_spare(self) -> View:
        view, started = View.planned(self._lanes, self._mounts(), self._root, self._spare_access), False
        with self._state:
            self._starting = view
        try:
            view.start()
            started = True
        finally:
            with self._state:
                self._starting = None
                if started and self._closed:
                    self._cleanups.put(view.end)
                elif started:
                    self._spare = view
                self._state.notify_all()
        return view

    def _wait_until_taken_or_stale(self, view: View) -> None:
        """Return when the spare has been taken, or has gone stale and the workspace is quiet again."""
        earlier, took = None, 0.0
        while True:
            with self._state:
                pause = _POLL if time.monotonic() - self._last_lease < _IDLE_AFTER else _IDLE_POLL
                if self._state.wait_for(lambda: view is not self._spare, max(pause, 10 * took)):
                    return
            began = time.monotonic()
            with suppress(SandboxError, OSError):
                if view.is_current(between_calls=True):
                    took = time.monotonic() - began  # Where the watcher polls, that follows the workspace's size.
                    continue
            stamps = view.stamps()
            if stamps == earlier:
                break
            earlier = stamps
        with self._state:
            if view is self._spare:
                self._spare = None
                self._cleanups.put(view.end)

    def _clean_up(self) -> None:
        while cleanup := self._cleanups.get():
            _quietly(cleanup)


def _why_not_over(workspace: str) -> str | None:
    """Why no overlay can be laid over this workspace, or None if one may."""
    if within(state := os.path.realpath(places.state_dir()), workspace):
        return (
            f"the state folder {state} is inside the workspace. "
            "Set XDG_STATE_HOME to a folder on a local disk, outside the workspace."
        )
    if below := next((point for point in mount_types() if point.startswith(f"{workspace}/")), None):
        return f"another file system is mounted at {below}, and a view would show it empty."
    return None


def _quietly(cleanup: Callable[[], object]) -> None:
    """Nobody waits for a cleanup. What it fails to remove, a later sandbox finds."""
    with suppress(SandboxError, OSError):
        cleanup()
