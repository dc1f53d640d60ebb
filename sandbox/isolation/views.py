"""Copy-on-write views of the workspace. Each is started ahead if it can be, used once, and ended behind the caller.

An overlay remembers every name that it has looked up, found or not, and never asks the workspace about it again. So a
spare view is as good as a new one while nothing has come or gone in the folders that starting it may have looked into.
Those are the ones on the way to a mount, or to a path in the environment, and they are checked before it is used.
"""

from __future__ import annotations

import fcntl
import os
import re
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Condition, Event, Thread
from typing import TYPE_CHECKING, Any

from sandbox import places, trees
from sandbox.cancel import Cancel
from sandbox.errors import SandboxError, SetupError, ToolError
from sandbox.isolation.plan import Mode, Plan
from sandbox.model import Lane
from sandbox.text import size
from sandbox.tools.runner import Ending, Finished, Job, Process

if TYPE_CHECKING:
    from sandbox.isolation.lanes import Lanes

_SPARES = {"bubblewrap": 2}
"""One, unless starting is cheap enough that two side by side keep up with calls that come back to back."""
_FIRST_SPARE_AFTER = 0.05
"""Seconds. A process that makes one call has closed by then, and need not wait for a spare to start."""
_RENEWALS = 8
"""Stale spares replaced between two visits, so that a busy workspace does not keep the engine busy."""
_POLL, _IDLE_POLL, _IDLE_AFTER = 0.05, 1.0, 30.0
_ABANDONED_AFTER = 60.0
_COARSE_CLOCK = 5  # CLOCK_REALTIME_COARSE, which file times come from.

_RENAME_FAILED = re.compile(rb"(?i)cross-device link|\bEXDEV\b")
_RENAMES = re.compile(r"\.rename\w*\(|\bos\.replace\(|\brename\b")
_OWNER_UNMAPPED = b"Value too large for defined data type"


class NoView(SetupError):
    """This machine cannot make a view. Nothing has run."""


class _View:
    """A running lane and the folder that holds its layers, locked for as long as this process answers for it."""

    def __init__(self, lanes: Lanes, root: Path) -> None:
        self._lanes, self._policy = lanes, lanes.policy
        self.plan = lanes.guard.plan(Lane.PREVIEW)
        self._touched = _touched_by_start(self.plan, lanes.workspace)
        self.folder = root / os.urandom(8).hex()
        self.folder.mkdir(parents=True)
        self._lock = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            self._stamps = self.stamps()
            _turn_of_the_clock(self.folder)
            self.root_mode = stat.S_IMODE(os.stat(lanes.workspace).st_mode)
            self.lane = lanes.launch(_with_layers(self.plan, self.folder, self.root_mode))
        except BaseException:
            os.close(self._lock)
            trees.remove(self.folder)
            raise

    def stamps(self) -> list[tuple[int, int] | None]:
        return [_stamp(path) for path in self._touched]

    def fresh(self) -> bool:
        same_rules = self._lanes.policy is self._policy and self._lanes.guard.plan(Lane.PREVIEW) == self.plan
        return same_rules and self.lane.alive and self.stamps() == self._stamps

    def end(self) -> None:
        try:
            self.lane.close()
            _erase(self._lanes, self.folder)
        finally:
            os.close(self._lock)


class ViewVisit:
    """One call's use of a view. It is a `Runner`."""

    def __init__(self, view: _View, marks: str, limit: int, release: Callable[[], None]) -> None:
        self.upper = str(view.folder / "upper")
        """What the command wrote. Untrusted, and there until `release`."""
        self.marks = marks
        """How the names of the overlay's own extended attributes begin."""
        self.root_mode = view.root_mode
        self.started = 0
        """A file whose ctime is later than this was changed on the host after the visit began."""
        self.touched: tuple[str, ...] | None = None
        """What the host changed during the visit, or None if that could not be observed."""
        self.overflowed = False
        self.notes: tuple[str, ...] = ()
        self.release = release
        self._lane, self._limit = view.lane, limit

    def run(self, process: Process) -> Finished:
        stop, done = Cancel(), Event()
        Thread(target=self._watch, args=(stop, done), name="sandbox-view-size", daemon=True).start()
        try:
            with (process.cancel or Cancel()).calling(stop.cancel):
                finished = self._lane.run(replace(process, cancel=stop, keep_children=False))
        finally:
            done.set()
        if self.overflowed or trees.usage(self.upper, self._limit) > self._limit:
            self.overflowed = True
            self.notes += (
                f"The command wrote more than the {size(self._limit)} of `limits.view`, and all its changes were "
                "dropped. Use direct=true to let it write to the workspace itself.",
            )
            return replace(finished, ending=Ending.VIEW)
        self.notes += tuple(self._differences(process, finished))
        return finished

    def start(self, process: Process) -> Job:
        raise ToolError("A job cannot outlive a preview. Use direct=true.")

    def request(self, op: str, fields: Mapping[str, Any], payload: bytes = b"") -> tuple[dict[str, Any], bytes]:
        return self._lane.request(op, fields, payload)

    def _watch(self, stop: Cancel, done: Event) -> None:
        pause = _POLL
        while not done.wait(pause):
            began = time.monotonic()
            if trees.usage(self.upper, self._limit) > self._limit:
                self.overflowed = True
                return stop.cancel()
            pause = max(_POLL, 10 * (time.monotonic() - began))
        return None

    def _differences(self, process: Process, finished: Finished) -> Iterator[str]:
        """Notes on what may have failed only because this is a view."""
        output = b"\n".join(
            part for stream in (finished.stdout, finished.stderr) for part in (stream.head, stream.tail)
        )
        silenced = "/dev/null" in str(process.command) and _RENAMES.search(str(process.command))
        if self.marks == "user.overlay." and (silenced or _RENAME_FAILED.search(output)):
            yield "In a preview, rename() fails on a folder that already existed. Use `mv`, or direct=true."
        if _OWNER_UNMAPPED in output:
            yield "A preview cannot change a file that belongs to another user or group. Use direct=true."


class Views:
    def __init__(self, lanes: Lanes) -> None:
        self.failure: str | None = None
        """Why the last view could not be started."""
        self._lanes = lanes
        self._root = places.workspace_state_dir(lanes.workspace) / "views"
        self._state = Condition()
        self._spares: list[_View] = []
        self._in_use: set[_View] = set()
        self._starting = self._renewals = 0
        self._last_visit = 0.0
        self._closed = False
        self._keepers: list[Thread] = []
        self._chores: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._janitor = Thread(target=self._do_chores, name="sandbox-view-janitor", daemon=True)
        self._janitor.start()
        self._chores.put(self._sweep)

    @contextmanager
    def visit(self) -> Iterator[ViewVisit]:
        """The caller must `release` the visit after the block. The view then ends in the background."""
        lanes = self._lanes
        view = self._take()
        visit = ViewVisit(view, lanes.view_marks, lanes.policy.limits.view, partial(self._retire, view))
        try:
            with lanes.guard.watching() as seen:
                visit.started = _turn_of_the_clock(view.folder)
                yield visit
            visit.touched = seen.touched
            visit.notes += tuple(lanes.take_notes())
        except BaseException:
            visit.release()
            raise
        finally:
            self._start_keepers()

    def close(self) -> None:
        with self._state:
            self._closed = True
            self._state.notify_all()
            left = [*self._spares, *self._in_use]
            self._spares.clear()
            self._in_use.clear()
        # Side by side, since each takes the engine a while.
        enders = [Thread(target=_quietly, args=(view.end,)) for view in left[1:]]
        for ender in enders:
            with suppress(RuntimeError):  # The interpreter is shutting down.
                ender.start()
        for view in left[:1]:
            _quietly(view.end)
        for ender in enders:
            ender.join() if ender.ident else ender.run()
        for keeper in self._keepers:
            keeper.join()
        self._chores.put(None)
        self._janitor.join()

    def _take(self) -> _View:
        while True:
            with self._state:
                self._state.wait_for(lambda: self._spares or not self._starting)
                if self._closed:
                    raise SandboxError("This sandbox is closed. Make a new one.")
                view = self._spares.pop(0) if self._spares else None
                if view:
                    self._in_use.add(view)
                self._renewals, self._last_visit = _RENEWALS, time.monotonic()
            if view is None or view.fresh():
                break
            self._retire(view)
        if view is None:
            try:
                view = _View(self._lanes, self._root)
            except (SandboxError, OSError) as error:
                self.failure = str(error)
                raise NoView(f"No copy-on-write view of the workspace can be made: {error}") from error
        with self._state:
            self._in_use.add(view)
            self._state.notify_all()
        return view

    def _retire(self, view: _View) -> None:
        with self._state:
            if view in self._in_use:
                self._in_use.remove(view)
                self._chores.put(view.end)

    def _start_keepers(self) -> None:
        with self._state:
            if self._keepers or self._closed or _runs_from(self._lanes):
                return
            for _ in range(_SPARES.get(self._lanes.backend, 1)):
                self._keepers.append(Thread(target=self._keep_a_spare, name="sandbox-view-spare", daemon=True))
                self._keepers[-1].start()

    def _keep_a_spare(self) -> None:
        with self._state:
            self._state.wait_for(lambda: self._closed, _FIRST_SPARE_AFTER)
        while True:
            with self._state:
                self._state.wait_for(lambda: self._closed or self._renewals > 0)
                if self._closed:
                    return
                self._renewals -= 1
                self._starting += 1
            view = None
            try:
                view = _View(self._lanes, self._root)
            except (SandboxError, OSError):
                self._renewals = 0  # The next visit starts its own view, and hears why it cannot.
            finally:
                with self._state:
                    self._starting -= 1
                    if view and self._closed:
                        self._chores.put(view.end)
                    elif view:
                        self._spares.append(view)
                    self._state.notify_all()
            if view:
                self._mind(view)

    def _mind(self, view: _View) -> None:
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
            earlier, stamps = view.stamps(), earlier
            if stamps == earlier:
                with self._state:
                    if view in self._spares:
                        self._spares.remove(view)
                        self._chores.put(view.end)
                return

    def _do_chores(self) -> None:
        while chore := self._chores.get():
            _quietly(chore)

    def _sweep(self) -> None:
        """Remove the layers that dead processes left."""
        for folder in self._root.iterdir():
            with suppress(OSError):
                fd = os.open(folder, os.O_RDONLY)
                try:
                    if time.time() - os.fstat(fd).st_mtime > _ABANDONED_AFTER:
                        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        _erase(self._lanes, folder)
                finally:
                    os.close(fd)


def _with_layers(plan: Plan, folder: Path, root_mode: int) -> Plan:
    upper, work = folder / "upper", folder / "work"
    upper.mkdir()
    upper.chmod(root_mode)
    work.mkdir(exist_ok=True)
    mounts = (replace(m, upper=str(upper), work=str(work)) if m.mode is Mode.VIEW else m for m in plan.mounts)
    return replace(plan, mounts=tuple(mounts))


def _erase(lanes: Lanes, folder: Path) -> None:
    trees.remove(folder / "upper")
    try:
        trees.remove(folder)
    except PermissionError:
        # Under an engine that runs as root, the kernel leaves a file of root's in the work folder. Mounting clears it.
        lanes.launch(_with_layers(lanes.guard.plan(Lane.PREVIEW), folder, 0o700)).close()
        trees.remove(folder)


def _quietly(chore: Callable[[], object]) -> None:
    """Nobody waits for a chore. What it fails to remove, a later sweep finds."""
    with suppress(SandboxError, OSError):
        chore()


def _runs_from(lanes: Lanes) -> bool:
    """Whether the runner's own interpreter is in the workspace, so that starting it may look anywhere."""
    return lanes.guard.plan(Lane.PREVIEW).python.startswith(lanes.workspace + "/")


def _touched_by_start(plan: Plan, workspace: str) -> list[str]:
    named = [mount.target for mount in plan.mounts] + [part for _, value in plan.env for part in value.split(":")]
    found = {workspace}
    for path in named:
        while path.startswith(workspace + "/") and path not in found:
            found.add(path)
            path = os.path.dirname(path)
    return sorted(found)


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns


def _turn_of_the_clock(folder: Path) -> int:
    """A moment that no earlier change is stamped after, and that every change from now on is.

    File times lag the clock by up to a few milliseconds. Newer kernels catch up when one file is stamped twice.
    """
    moment = time.time_ns()
    while True:
        for _ in range(3):
            os.utime(folder)
            if os.stat(folder).st_ctime_ns > moment:
                return moment
        if time.clock_gettime_ns(_COARSE_CLOCK) > moment or time.time_ns() < moment:
            return moment
        time.sleep(0.0005)
