"""Gives a new workspace the files of another: on this machine, or through a stream on another.

A private root shares its layers with its twin. Any other workspace is copied, with what the copy needs in order to be a
project of its own: the whole repository if it is a subfolder, its git folder if that lies elsewhere, and what the
parent knew to hide. The twin's lanes have the copy at the parent's path, and never the parent's own files.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from threading import RLock
from typing import IO

from pydantic import TypeAdapter

from sandbox.cancel import Cancel
from sandbox.errors import SetupError
from sandbox.fs import nofollow
from sandbox.fs.alias import Alias
from sandbox.fs.paths import within
from sandbox.fs.reusable_copy import ReusableCopy
from sandbox.fs.tree_copy import copy_tree, pack_tree, unpack_tree
from sandbox.places import host_home, throwaway_dir
from sandbox.policy.layers import grants_file
from sandbox.workspace.door import Workspace
from sandbox.workspace.git_copies import make_self_contained
from sandbox.workspace.mounts.areas import Areas, find_areas
from sandbox.workspace.origin import WorkspaceOrigin, checked_workdir
from sandbox.workspace.root_history import RootHistory, ShellSnapshot
from sandbox.workspace.throwaway import Throwaway

VERSION = 1
MIN_FILES_TO_REUSE = 1000
_MAX_HEADER = 16 << 20


@dataclass(frozen=True, slots=True)
class Handover:
    """What a twin gets beside the files. The two are named as their audit logs will have them."""

    parent: str
    twin: str
    shells: ShellSnapshot


class SpareCopies:
    """The files of a sandbox's closed twins, which its next forks bring up to date instead of copying all anew."""

    def __init__(self) -> None:
        self._lock, self._pid = RLock(), os.getpid()  # Collecting a twin can call `keep` at any moment.
        self._spares: list[tuple[Throwaway, ReusableCopy]] | None = []

    def move_to(self, folder: str) -> ReusableCopy:
        """Put a spare in the place of an empty folder, if there is one."""
        with self._lock:
            if not self._spares:
                return ReusableCopy()
            spare, copy = self._spares.pop()
        try:
            os.rename(spare.top, folder)
        finally:
            spare.remove()
        return copy

    def keep(self, folder: str, copy: ReusableCopy) -> None:
        """Take a closed twin's folder away, if that is worth its disk."""
        with self._lock, suppress(OSError), ExitStack() as on_failure:
            if self._spares is not None and len(copy) >= MIN_FILES_TO_REUSE and self._pid == os.getpid():
                spare = Throwaway("/spare", "")
                on_failure.callback(spare.remove)
                os.rename(folder, spare.top)
                self._spares.append((spare, copy))
                on_failure.pop_all()

    def close(self) -> None:
        with self._lock:
            spares, self._spares = self._spares or [], None
        for spare, _ in spares:
            spare.remove()


class Forks:
    """Each method waits for the parent's calls that are running, and lets its jobs go on."""

    def __init__(self, workspace: Workspace, origin: WorkspaceOrigin, history: RootHistory | None) -> None:
        self._workspace, self._origin, self._history = workspace, origin, history
        self.spares = SpareCopies()

    def subfolder(self) -> str:
        """Where the workspace lies in what a fork copies."""
        levels = () if self._history else self._areas().levels
        return self._workspace.path.removeprefix(levels[-1]) if levels else ""

    def copy_to(self, twin: str, cancel: Cancel, copy: ReusableCopy | None = None) -> None:
        """`twin` ends in `subfolder()`. The folder before that is empty, or has `copy`, which a service's never has."""
        parent, origin = self._workspace, self._origin
        if self._history:
            with self._snapshot(cancel) as name:
                root = origin.open_root(twin)
                assert root
                try:
                    root.start_from(self._history.root, name)
                finally:
                    root.close()
        else:
            with parent.writing(cancel):
                origin = self._origin_of_copy()
                if copy is not None and self._origin.workdir is None:  # It is the user's own project.
                    origin = replace(origin, project=parent.path)
                tops = Alias(twin.removesuffix(origin.subfolder), parent.path.removesuffix(origin.subfolder))
                self._copy_files(tops, copy_tree if copy is None else copy.update)
        origin.save(twin)
        with suppress(FileNotFoundError):
            shutil.copyfile(grants_file(parent.path), grants_file(twin))

    def send(self, stream: IO[bytes], handover: Handover, cancel: Cancel) -> None:
        """Write a line of JSON with `handover`, and then the files. Of a private root, only what the image lacks."""

        def begin(origin: WorkspaceOrigin) -> None:
            stream.write(
                json.dumps({"version": VERSION, "origin": asdict(origin), "handover": asdict(handover)}).encode()
                + b"\n"
            )

        if self._history:
            with self._snapshot(cancel) as name:
                begin(self._origin)
                self._history.root.send(name, stream)
        else:
            with self._workspace.writing(cancel):
                begin(self._origin_of_copy())
                pack_tree(self._workspace.path, stream)

    @contextmanager
    def _snapshot(self, cancel: Cancel) -> Iterator[str]:
        assert self._history
        name = f"fork-{os.urandom(6).hex()}"
        with self._workspace.writing(cancel):
            self._history.take_snapshot(name)
        try:
            yield name
        finally:
            self._history.root.drop_snapshots([name])

    def _areas(self) -> Areas:
        return find_areas(self._workspace.repository, self._workspace.policy, host_home(), ())

    def _copy_files(self, copy: Alias, fill: Callable[[str, str, set[str]], None]) -> None:
        parent, guarded = self._workspace, self._workspace.guarded_paths()
        beside = (path for path in guarded.hidden if not within(path, parent.path))
        unseen = {*beside, *guarded.ours, *guarded.unlistable, str(throwaway_dir())}
        fill(copy.lane, copy.host, {os.path.relpath(path, copy.lane) for path in unseen})
        checkout = parent.repository.checkout
        if checkout and checkout.root == copy.lane:
            make_self_contained(checkout, copy, parent.repository, self._areas().writable)
        parent.repository.withhold(copy.on_host(path) for path in guarded.hidden if within(path, parent.path))

    def _origin_of_copy(self) -> WorkspaceOrigin:
        parent, origin = self._workspace, self._origin
        alias, context = origin.alias(parent.path), parent.policy_context(parent.path)
        hidden = (path for path in parent.guarded_paths().secret if within(path, parent.path))
        unruled = (path for path in hidden if not parent.policy.book.hiding_either(path, context))
        return replace(
            origin,
            workdir=alias.in_lane(parent.path),
            subfolder=self.subfolder(),
            hidden=tuple(sorted({*origin.hidden, *map(alias.in_lane, unruled)})),
        )


def receive(stream: IO[bytes], workspace: str, room: int) -> Handover:
    """Replace the files of a workspace that is not open by those that `send` wrote.

    It keeps its own image and restriction: the stream has no say in those. The files may take `room` bytes.
    """
    own = WorkspaceOrigin.of(workspace)
    try:
        header = json.loads(stream.readline(_MAX_HEADER))
        theirs, handover = header["origin"], TypeAdapter(Handover).validate_python(header["handover"])
        if header["version"] > VERSION:
            raise SetupError("These files are from a newer release. Upgrade sandbox to take them in.")
        fits = theirs["private_root"] == own.private_root and (
            not own.private_root or theirs["image_id"] == own.image_id
        )
        origin = replace(
            own, workdir=checked_workdir(theirs["workdir"]), hidden=tuple(map(os.fspath, theirs["hidden"]))
        )
    except (ValueError, KeyError, TypeError):
        raise SetupError("That is no stream of a sandbox's files.") from None
    if not fits:
        raise SetupError("These files are from a sandbox on another image, or on another version of this one.")
    if root := origin.open_root(workspace):
        try:
            root.receive(stream, room)
        finally:
            root.close()
    else:
        for name in os.listdir(workspace):
            nofollow.remove(f"{workspace}/{name}")
        unpack_tree(stream, workspace, room)
    origin.save(workspace)
    return handover
