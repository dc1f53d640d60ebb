"""One copy-on-write view of the workspace, and one call's use of it.

A view is a lane in which the workspace is an overlay. Whatever a command writes goes to the overlay's **upper** folder,
in the state folder, where `changes/` reads it afterwards. The workspace itself is never written.

An overlay remembers every name that it has looked up, found or not, and never asks the workspace about it again. So a
view is used for one call only. One that was started ahead is as good as a new one while nothing has come or gone in the
folders that starting it may have looked into. Those lie on the way to a mount, or to a path in the environment.
"""

from __future__ import annotations

import os
import re
import stat
import time
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from threading import Event, Thread
from typing import Any

from sandbox.cancel import Cancel
from sandbox.errors import SandboxError, SetupError, ToolError
from sandbox.fs import files, nofollow
from sandbox.fs.files import Stamp
from sandbox.fs.paths import beneath, covered, names_in, read_regular, status, within
from sandbox.fs.system import file_time_boundary
from sandbox.lanes.backends.backend import USER_MARKS
from sandbox.lanes.lane import LiveLane
from sandbox.lanes.lane_files import Files
from sandbox.lanes.plan import Mode, Plan
from sandbox.lanes.pool import LanePool
from sandbox.lanes.virtual_machine.guest_layers import GuestLayers
from sandbox.model import Access, Ending, Finished, Job, Lane, Note, Process, Remedy
from sandbox.runner import guest_operations
from sandbox.text import size
from sandbox.workspace.mounts import bytecode
from sandbox.workspace.mounts.mount_supervisor import MountSupervisor
from sandbox.workspace.mounts.rootfs import HOME
from sandbox.workspace.view_bases import ViewBase
from sandbox.workspace.view_caches import ViewCaches

MAX_PROOF_FILE, MAX_PROOF_SEARCH = 1 << 20, 1000

_MEASURE_EVERY = 0.05
_ABANDONED_AFTER = 60.0

_RENAME_FAILED = re.compile(rb"(?i)cross-device link|\bEXDEV\b")
_RENAMES = re.compile(r"\.rename\w*\(|\bos\.replace\(|\brename\b")
_HIDES_ERRORS = re.compile(r"2>|&>")
_REPLACED_BENEATH = re.compile(rb"(?i)stale (NFS )?file handle|\bESTALE\b")
_OWNER_UNMAPPED = b"Value too large for defined data type"


class View:
    """A lane and the folder of its layers, which is locked from `start` to `end`."""

    lane: LiveLane
    in_guest: GuestLayers | None = None
    """In a virtual machine, the layers that the host's folders are copies of."""

    def __init__(
        self, lanes: LanePool, mounts: MountSupervisor, folder: Path, access: Access | None, base: ViewBase | None
    ) -> None:
        """With `access` it stands in for the write lane of a call that was given that. Otherwise it is a preview's."""
        self.access, self.base, plan = access, base, plan_of_view(mounts, access)
        self._lanes, self._mounts, self._policy = lanes, mounts, lanes.policy
        self.folder, self.plan = folder, plan
        self.workspace, self.tmp = lanes.workspace, mounts.tmp
        self.root_mode = 0
        """The workspace folder's own mode, which the upper folder must have too."""
        self._looked_up = _looked_up_at_start(plan, lanes.workspace)
        self._stamps: list[Stamp | None] = []

    @classmethod
    def planned(
        cls, lanes: LanePool, mounts: MountSupervisor, root: Path, access: Access | None, base: ViewBase | None = None
    ) -> View:
        """A view of the workspace as it is now, which has yet to be started. Its layers will lie beneath `root`."""
        view = cls(lanes, mounts, root / os.urandom(8).hex(), access, base)
        view._stamps = view.stamps()
        view.root_mode = stat.S_IMODE(os.stat(lanes.workspace).st_mode)
        return view

    def start(self) -> None:
        self.folder.mkdir(parents=True)
        self._lock = files.locked(self.folder)
        try:
            file_time_boundary(self.folder)  # Any later change to the workspace then gives a new stamp.
            plan = _with_layers(self._lanes, self._mounts, self.plan, self.folder, self.root_mode)
            self.lane = self._lanes.launch(self.base.under(plan) if self.base else plan, self.access)
            if not self._lanes.backend.on_this_kernel:
                self.in_guest = GuestLayers(self.lane, self.workspace, self._policy.limits.view)
        except BaseException:
            self._lock.release()
            nofollow.remove(self.folder)
            self.tmp.drop(self.folder.name)
            raise

    def stamps(self) -> list[Stamp | None]:
        return [files.stamp(path, follow=False) for path in self._looked_up]

    def is_undisturbed(self) -> bool:
        return self._lanes.policy is self._policy and self.stamps() == self._stamps

    def has_current_plan(self, between_calls: bool = False) -> bool:
        return plan_of_view(self._mounts, self.access, between_calls) == self.plan

    def is_current(self, between_calls: bool = False) -> bool:
        """Whether a view that nothing has run in is still as good as a new one."""
        outdated = self.lane.caches and self.lane.caches.is_outdated()
        return self.has_current_plan(between_calls) and self.is_undisturbed() and self.lane.alive and not outdated

    def prove(self) -> bool:
        """See a write come back from the view, and read a real file through it. Raises `SetupError` if either fails.

        An engine may accept the overlay's options and mount something else. Returns whether there was a file to read.
        """
        try:
            self._prove_writing()
            return self._prove_reading()
        except (OSError, ToolError) as error:
            raise SetupError(f"a trial of one failed: {error}") from error

    def _prove_writing(self) -> None:
        workspace, name = self._lanes.workspace, f".sandbox-{os.urandom(8).hex()}"
        locked = not self.root_mode & stat.S_IWUSR

        def run(*command: str) -> None:
            finished = self.lane.run(Process(command, workspace, 30, spill=False))
            if finished.exit_code != 0:
                raise ToolError(finished.stderr.head.decode(errors="replace").strip() or finished.ending)

        if locked:
            run("chmod", "u+w", ".")
        try:
            Files(self.lane).replace(f"{workspace}/{name}", None, name.encode())
            if self.in_guest:
                self.in_guest.fetch()
            came_back = read_regular(str(self.folder / "upper" / name)) == name.encode()
            run("rm", name)
        finally:
            if locked:
                run("chmod", "u-w", ".")
        if self.in_guest:
            self.in_guest.fetch()
        if not came_back:
            raise SetupError("the backend mounts one that loses what is written in it.")

    def _prove_reading(self) -> bool:
        """The host does not open the file: closing it would drop any lock that this process holds on it."""
        mounted = {mount.target for mount in self.plan.mounts}
        for path, real in _small_files(self._lanes.workspace, mounted):
            if self.base and real.st_ctime_ns >= self.base.copied_at:
                continue
            if (
                self.in_guest
                and real.st_uid == os.getuid()
                and real.st_mode & stat.S_IWUSR
                and not self._may_write(path)
            ):
                raise SetupError("the engine's share gives the workspace's files to another user in it.")
            try:
                if len(Files(self.lane).load(path)[0]) == real.st_size:
                    return True
            except PermissionError:
                continue
            except OSError:
                pass
            if files.stamp(path, follow=False) == Stamp.of(real):
                raise SetupError("the backend mounts one that does not show the workspace's files.")
        return False

    def _may_write(self, path: str) -> bool:
        """A file that has gone counts as writable."""
        command = ("test", "-w", path, "-o", "!", "-e", path)
        return self.lane.run(Process(command, self.workspace, 30, spill=False)).exit_code == 0

    def end(self) -> None:
        try:
            self.lane.close()
            _remove_layers(self._lanes, self._mounts, self.folder)
        finally:
            self._lock.release()


class ViewLease:
    """One call's use of a view. It is a `Runner`, and afterwards tells `changes/` where to find what was written."""

    def __init__(self, view: View, marks: str, limit: int, kept: ViewCaches, retire: Callable[[], None]) -> None:
        self.folder, self.upper = view.folder, str(view.folder / "upper")
        """What the command wrote. Untrusted, and there until `release`."""
        self.git_layer = next(
            (
                (os.path.relpath(path, view.workspace), str(view.folder / "git"))
                for path in view.plan.viewed
                if path != view.workspace
            ),
            None,
        )
        """Where the git folder lies outside the workspace: its path from there, and what the command wrote in it."""
        self.marks = marks
        """How the names of the overlay's own extended attributes begin."""
        self.is_preview = view.access is None
        self.renames_folders = self.is_preview and marks != USER_MARKS
        """Whether rename() works on a folder that was there before."""
        self.root_mode = view.root_mode
        self.masked = frozenset(mount.target for mount in view.plan.mounts if mount.source != mount.target)
        """The absolute paths at which the command saw something other than what is there."""
        self.started = 0
        """A file whose ctime is later than this was changed on the host after the lease began."""
        self.touched: tuple[str, ...] | None = None
        """What the host changed during the lease, or None if that could not be observed."""
        self.overflowed = False
        """Whether the command wrote more than `limits.view`."""
        self.notes: tuple[Note, ...] = ()
        self.caches: tuple[str, ...] = ()
        """The paths in `upper` that the scan left out as caches. Later views get them."""
        self._kept, self._retire = kept, retire
        self._call_id: str | None = None
        self.lane, self._limit, self._in_guest = view.lane, limit, view.in_guest
        self._home = next(mount.source for mount in view.plan.mounts if mount.target == HOME)
        self._workspace, self._tmp, self._name = view.workspace, view.tmp, view.folder.name

    def restore_caches(self) -> None:
        """Call it before the command runs. The host cannot write a layer in a virtual machine, which so gets none."""
        if self._in_guest or not self.is_preview:
            return
        masks = [mask for mask in self.masked if within(mask, self._workspace)]

        def is_shown(path: str) -> bool:
            whole = f"{self._workspace}/{path}"
            return not any(within(mask, whole) or within(whole, mask) for mask in masks)

        def copy_up(folders: list[str]) -> None:
            self.lane.run(Process(("touch", "-ac", "--", *folders), self._workspace, 30, spill=False))

        self._kept.restore(self.upper, is_shown, copy_up)

    def release(self) -> None:
        """End the view. The caches that it changed share the fate of what `hold_tmp` holds."""
        try:
            if self._call_id and not self._in_guest:
                self._kept.collect(self.upper, self.caches, self.started, self._tmp.held_caches(self._call_id))
        finally:
            self._call_id = None
            self._retire()

    def hold_tmp(self, call_id: str) -> None:
        """Leave what was written in /tmp with `Tmp`, to keep or drop for this call. Otherwise it ends with the view."""
        self._call_id = call_id
        self._tmp.drop(call_id)
        with suppress(FileNotFoundError):  # There is no layer where the workspace is /tmp itself.
            self._tmp.layer(self._name).rename(self._tmp.layer(call_id))

    def run(self, process: Process) -> Finished:
        stop, done = Cancel(), Event()
        if self.is_preview:
            env = {**bytecode.variables_for(str(process.command)), **process.env}
            process = replace(process, env=env, keep_children=False)
        Thread(
            target=self._stop_when_too_large,
            args=(stop, done, self._measure(walk=False)[1]),
            name="sandbox-view-size",
            daemon=True,
        ).start()
        try:
            with (process.cancel or Cancel()).calling(stop.cancel):
                finished = self.lane.run(replace(process, cancel=stop))
        finally:
            done.set()
            if self.is_preview:
                bytecode.drop_racy_bytecode(self._home, self._workspace, self.started / 1e9)
        if finished.job:
            return finished
        self.fetch()
        for saved in filter(None, (finished.stdout.file, finished.stderr.file)):  # The result names it in any case.
            self._tmp.keep_file(self._name, saved)
        if self.overflowed or nofollow.usage(self.upper, self._limit) > self._limit:
            self.overflowed = True
            self.notes += (
                Note(
                    f"The command wrote more than the {size(self._limit)} of `limits.view`, and all its changes were "
                    "dropped. To let it write to the workspace itself,",
                    Remedy.DIRECT,
                ),
            )
            return replace(finished, ending=Ending.VIEW)
        self.notes += tuple(self._differences(process, finished))
        return finished

    def start(self, process: Process) -> Job:
        raise ToolError("A job cannot outlive a preview.", remedy=Remedy.DIRECT)

    def request(self, op: str, fields: Mapping[str, Any], payload: bytes = b"") -> tuple[dict[str, Any], bytes]:
        answer = self.lane.request(op, fields, payload)
        if op == "write":
            self.fetch()
        return answer

    def fetch(self, unwanted: Mapping[str, object] | None = None) -> None:
        """Bring `upper` up to date. It may lack the data of the files that have their version in `unwanted`."""
        if self._in_guest and not self.overflowed:
            self.overflowed = not self._in_guest.fetch(unwanted)

    def fingerprint(self) -> object:
        """It differs once anything has been written. It also finds out whether the view has `overflowed`."""
        uppers = [self.upper, *(self.git_layer[1:] if self.git_layer else ())]
        fields = {"folders": uppers, "limit": self._limit}
        usage = self._in_guest.usage() if self._in_guest else guest_operations.usage(fields, b"")[0]
        self.overflowed |= usage["used"] > self._limit
        return usage.get("fingerprint")

    def _stop_when_too_large(self, stop: Cancel, done: Event, free_at_first: int) -> None:
        pause = _MEASURE_EVERY
        with suppress(FileNotFoundError, SandboxError):  # The view has just ended.
            while not done.wait(pause):
                began = time.monotonic()
                # No walk finds a file that is open but unlinked. The disk's own count includes other programs'
                # writes, so it is believed only when room is running out.
                used, free = self._measure()
                if free < self._limit < free_at_first - free or used > self._limit:
                    self.overflowed = True
                    stop.cancel()
                    return
                pause = max(_MEASURE_EVERY, 10 * (time.monotonic() - began))

    def _measure(self, walk: bool = True) -> tuple[int, int]:
        """The bytes that the command has written, and those that are free on their disk."""
        if self._in_guest:
            usage = self._in_guest.usage()
            return usage["used"], usage["free"]
        disk = os.statvfs(self.upper)
        return nofollow.usage(self.upper, self._limit) if walk else 0, disk.f_bavail * disk.f_frsize

    def _differences(self, process: Process, finished: Finished) -> Iterator[Note]:
        """Notes on what may have failed only because this is a view."""
        streams, command = (finished.stdout, finished.stderr), str(process.command)
        output = b"\n".join(part for stream in streams for part in (stream.head, stream.tail))
        silenced = _HIDES_ERRORS.search(command) and _RENAMES.search(command)
        if (not self.renames_folders or (self.is_preview and b"/tmp/" in output)) and (
            silenced or _RENAME_FAILED.search(output)
        ):
            where = "In a preview," if self.is_preview else "On this machine a command runs on a view, where"
            yield Note(f"{where} rename() fails on a folder that already existed. Use `mv`, or", Remedy.DIRECT)
        if self._in_guest and _REPLACED_BENEATH.search(output):
            yield Note("If a file was replaced on the host while the command ran, its view lost it. Run it again.")
        if _OWNER_UNMAPPED in output:
            yield Note("A preview cannot change a file that belongs to another user or group.", Remedy.DIRECT)


def remove_abandoned_layers(lanes: LanePool, mounts: MountSupervisor, root: Path) -> None:
    """Remove the layers that dead processes left."""
    for folder in root.iterdir():
        with suppress(OSError):
            # A new folder's owner may not have taken the lock yet.
            if time.time() - folder.stat().st_mtime > _ABANDONED_AFTER and (lock := files.try_lock(folder)):
                with lock:
                    _remove_layers(lanes, mounts, folder)


def plan_of_view(mounts: MountSupervisor, access: Access | None, between_calls: bool = False) -> Plan:
    """A write view has the project as a preview does, with no mount that protects, and all else as the write lane."""
    if access is None:
        return mounts.plan(Lane.PREVIEW, between_calls=between_calls)
    preview, write = (mounts.plan(lane, access, between_calls=between_calls) for lane in (Lane.PREVIEW, Lane.WRITE))
    roots = preview.viewed
    both = [mount for mount in write.mounts if not covered(mount.target, roots)]
    # A renamed folder would refer to the host's, which goes when a job's changes are applied.
    both += (replace(mount, renames=False) for mount in preview.mounts if covered(mount.target, roots))
    both.sort(key=lambda mount: (mount.target.count("/"), mount.target))
    for_git = ((name, value) for name, value in preview.env if name == "GIT_DISCOVERY_ACROSS_FILESYSTEM")
    return replace(write, mounts=tuple(both), env=(*write.env, *for_git))


def _with_layers(lanes: LanePool, mounts: MountSupervisor, plan: Plan, folder: Path, root_mode: int) -> Plan:
    """The plan, with new upper and work folders for each overlay. That of /tmp is where `limits.scratch` counts it."""
    layered = []
    for mount in plan.mounts:
        if mount.mode is Mode.VIEW:
            upper, work, mode = folder / "upper", folder / "work", root_mode
            if mount.source == mount.target != lanes.workspace:
                upper, work, mode = folder / "git", folder / "git-work", 0o755
            elif mount.target != lanes.workspace:
                way = os.path.basename(mount.source)
                upper, work, mode = mounts.tmp.layer(folder.name) / way, folder / f"work-{way}", 0o755
            upper.mkdir(parents=True)
            upper.chmod(mode)
            work.mkdir(exist_ok=True)
            mount = replace(mount, upper=str(upper), work=str(work))
        layered.append(mount)
    return replace(plan, mounts=tuple(layered))


def _remove_layers(lanes: LanePool, mounts: MountSupervisor, folder: Path) -> None:
    nofollow.remove(folder / "upper")
    nofollow.remove(folder / "git")
    mounts.tmp.drop(folder.name)
    try:
        nofollow.remove(folder)
    except PermissionError:
        # Under an engine that runs as root, the kernel leaves a file of root's in the work folder. Mounting clears it.
        lanes.launch(_with_layers(lanes, mounts, mounts.plan(Lane.PREVIEW), folder, 0o700)).close()
        mounts.tmp.drop(folder.name)
        nofollow.remove(folder)


def _looked_up_at_start(plan: Plan, workspace: str) -> list[str]:
    named = [mount.target for mount in plan.mounts] + [part for _, value in plan.env for part in value.split(":")]
    roots = {workspace, *plan.viewed}
    found = set(roots)
    for path in named:
        while beneath(path, roots) and path not in found:
            found.add(path)
            path = os.path.dirname(path)
    return sorted(found)


def _small_files(workspace: str, skipped: Container[str]) -> Iterator[tuple[str, os.stat_result]]:
    """Files to prove a view with. Those nearest the top come first, and the search is bounded."""
    paths = [workspace]
    for path in islice(paths, MAX_PROOF_SEARCH):
        found = status(path)
        if found and stat.S_ISDIR(found.st_mode):
            inner = (f"{path}/{name}" for name in names_in(path)[:MAX_PROOF_SEARCH])
            paths += [path for path in inner if path not in skipped]
        elif found and stat.S_ISREG(found.st_mode) and found.st_size <= MAX_PROOF_FILE:
            yield path, found
