"""A sandbox's views. Each is started ahead if it can be, used once, and ended behind the caller's back."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from threading import Condition, Thread
from typing import TYPE_CHECKING

from sandbox import places
from sandbox.errors import SandboxError, SetupError
from sandbox.fs.linux import turn_of_the_clock
from sandbox.model import NO_ACCESS, Lane
from sandbox.workspace.view import View, ViewLease, sweep

if TYPE_CHECKING:
    from sandbox.lanes.pool import LanePool

_HEAD_START = 0.05
"""Seconds before a spare is started, unless calls come back to back. A short call has had the processors to itself by
then, and a process that makes just one call has closed."""
_BACK_TO_BACK = 0.6
_RENEWALS = 8
"""Spares started between two visits, so that a busy workspace does not keep the engine busy."""
_POLL, _IDLE_POLL, _IDLE_AFTER = 0.05, 1.0, 30.0
_TRY_AGAIN_AFTER = 60.0


class NoView(SetupError):
    """This machine cannot make a view, or makes one that does not work. Nothing has run."""


class Views:
    def __init__(self, lanes: LanePool) -> None:
        self._lanes = lanes
        self._root = places.workspace_state_dir(lanes.workspace) / "views"
        self._state = Condition()
        self._starting: set[View] = set()
        self._spares: list[View] = []
        self._in_use: set[View] = set()
        self._renewals = 0
        self._last_visit = 0.0
        self._hurried = False
        self._proved = False
        self._failure: str | None = None
        self._closed = False
        self._keepers: list[Thread] = []
        self._chores: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._janitor = Thread(target=self._do_chores, name="sandbox-view-janitor", daemon=True)
        self._janitor.start()
        self._chores.put(partial(sweep, lanes, self._root))

    @property
    def failure(self) -> str | None:
        """Why the last view could not be started or proved, until it is worth trying again."""
        return self._failure if time.monotonic() - self._last_visit < _TRY_AGAIN_AFTER else None

    @contextmanager
    def visit(self) -> Iterator[ViewLease]:
        """The caller must `release` the visit after the block. The view then ends in the background."""
        lanes = self._lanes
        view = self._take()
        visit = ViewLease(view, lanes.view_marks, lanes.policy.limits.view, partial(self._retire, view))
        try:
            with lanes.guard.recording_changes() as seen, view.tmp.used_by(Lane.PREVIEW, NO_ACCESS):
                visit.started = turn_of_the_clock(view.folder)
                if not self._proved:  # Only now, because the view keeps whatever the proof looks up.
                    with self._failing_as_no_view():
                        self._proved = view.prove()
                yield visit
            visit.touched = seen.touched
            visit.notes += lanes.take_notes()
        except BaseException:
            visit.release()
            raise
        # An interpreter in the workspace may look anywhere in it while it starts.
        if not view.plan.python.startswith(lanes.workspace + "/"):
            self._start_keepers()

    def close(self) -> None:
        with self._state:
            self._closed = True
            self._state.notify_all()
            left = [*self._spares, *self._in_use]
            self._spares.clear()
            self._in_use.clear()
        for view in left:
            view.lane.hang_up()
        for view in left:
            _quietly(view.end)
        for keeper in self._keepers:
            keeper.join()
        self._chores.put(None)
        self._janitor.join()

    def _take(self) -> View:
        self._hurried = time.monotonic() - self._last_visit < _BACK_TO_BACK
        while view := self._next_spare():
            if view.fresh():
                break
            self._retire(view)
        view = view or self._start_now()
        with self._state:
            self._in_use.add(view)
            self._failure = None
            self._state.notify_all()
        return view

    def _next_spare(self) -> View | None:
        with self._state:
            self._state.wait_for(lambda: self._spares or not any(view.undisturbed() for view in self._starting))
            if self._closed:
                raise SandboxError("This sandbox is closed. Make a new one.")
            self._renewals, self._last_visit = _RENEWALS, time.monotonic()
            if not self._spares:
                return None
            self._in_use.add(self._spares[0])
            return self._spares.pop(0)

    def _start_now(self) -> View:
        view = View(self._lanes, self._root)
        with self._failing_as_no_view():
            try:
                view.start()
            except SetupError:
                if view.planned():
                    raise
                view = View(self._lanes, self._root)  # The host removed something that the plan mounts.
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
                self._chores.put(view.end)

    def _start_keepers(self) -> None:
        """Each keeps one spare. The second joins once calls come back to back, so that two views start side by side."""
        with self._state:
            while not self._closed and len(self._keepers) < (2 if self._hurried else 1):
                self._keepers.append(Thread(target=self._keep_a_spare, name="sandbox-view-spare", daemon=True))
                self._keepers[-1].start()

    def _keep_a_spare(self) -> None:
        while True:
            with self._state:
                self._state.wait_for(lambda: self._closed or self._renewals > 0)
                self._state.wait_for(lambda: self._closed or self._hurried, _HEAD_START)
                if self._closed:
                    return
                self._renewals -= 1
            try:
                self._mind(self._start_spare())
            except (SandboxError, OSError):
                self._renewals = 0  # The next visit starts its own view, and hears why it cannot.

    def _start_spare(self) -> View:
        view, started = View(self._lanes, self._root), False
        with self._state:
            self._starting.add(view)
        try:
            view.start()
            started = True
        finally:
            with self._state:
                self._starting.remove(view)
                if started and self._closed:
                    self._chores.put(view.end)
                elif started:
                    self._spares.append(view)
                self._state.notify_all()
        return view

    def _mind(self, view: View) -> None:
        """Return when the spare has been taken, or has gone stale and the workspace is quiet again."""
        earlier = None
        while True:
            with self._state:
                pause = _POLL if time.monotonic() - self._last_visit < _IDLE_AFTER else _IDLE_POLL
                if self._state.wait_for(lambda: view not in self._spares, pause):
                    return
            with suppress(SandboxError, OSError):
                if view.fresh():
                    continue
            stamps = view.stamps()
            if stamps == earlier:
                break
            earlier = stamps
        with self._state:
            if view in self._spares:
                self._spares.remove(view)
                self._chores.put(view.end)

    def _do_chores(self) -> None:
        while chore := self._chores.get():
            _quietly(chore)


def _quietly(chore: Callable[[], object]) -> None:
    """Nobody waits for a chore. What it fails to remove, a later sweep finds."""
    with suppress(SandboxError, OSError):
        chore()
