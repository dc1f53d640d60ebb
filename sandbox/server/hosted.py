"""One sandbox of the service: what confines it, and its life between uses."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from threading import Condition
from typing import IO, Any, Unpack

from sandbox.api import Options, Sandbox
from sandbox.cancel import Cancel
from sandbox.fs.paths import within
from sandbox.model import Action, Lane, Note, Status
from sandbox.pipeline.call import CallExecution
from sandbox.policy import PolicySource
from sandbox.policy.layers import Layer, absolute_pattern
from sandbox.policy.merging import WRITABLE
from sandbox.policy.policy_file import Place, PolicyFile
from sandbox.policy.schema import Defaults, Document, Rule
from sandbox.remote.wire import SandboxInfo
from sandbox.server.responses import Problem
from sandbox.server.workspaces import ServedWorkspace, no_such_sandbox
from sandbox.workspace.forking import Handover
from sandbox.workspace.origin import WorkspaceOrigin, start_from_image
from sandbox.workspace.throwaway import write_first_files, write_in_lane

MAX_PREPARED = 256
_CALLS_END_WITHIN = 10.0
_RESTARTED = Note("The server was restarted since the last call. Jobs, /tmp and the working directory did not last.")
_RESTARTED_ON_ROOT = Note(
    "The server was restarted since the last call. Files lasted, but not jobs, the working directory or variables."
)
_STOPPING = (
    "The sandbox's server or pod is being stopped, so this call was cut off, and may have done part of its work. "
    "It will not be run again."
)


def confinement(workspace: str, private: Sequence[str], image: str | None) -> Layer:
    """The last layer of a served sandbox's policy. `private` are the server's own paths, with all other workspaces.

    Nobody is asked about a path outside the workspace, since an approver cannot know what the server keeps there.
    """
    reason, own = "It belongs to the server.", (absolute_pattern(workspace),)
    deny = tuple(
        Rule.model_validate({kind: absolute_pattern(path), "except": own, "reason": reason})
        for path in private
        for kind in ("read", "edit")
    )
    document = Document(deny=deny, defaults=Defaults(outside="deny"), image=image)
    lines: dict[Place, int] = {(Action.DENY, index): index + 1 for index in range(len(deny))}
    return Layer(PolicyFile("sandbox serve", document, lines), hashlib.sha256(ascii(document).encode()).hexdigest())


def start_workspace(
    workspace: str, policy: str, image: str | None, workdir: str | None, restrict: Mapping[str, Any] | None = None
) -> None:
    """Make an empty folder what a new sandbox asks for. Each `ServedSandbox` on that folder then finds it so.

    Under a policy with a read-only root, an image's files are copied only from a `workdir` that is named.
    """
    chosen = PolicySource(workspace, policy).current()
    origin = WorkspaceOrigin(image or chosen.image, durable=True, workdir=workdir, restrict=restrict)
    if chosen.root == WRITABLE and not origin.image:
        raise Problem(422, "This policy has a writable root, and so needs an `image`.")
    if workdir or chosen.root == WRITABLE:
        start_from_image(workspace, policy, origin)
    elif restrict:
        WorkspaceOrigin(durable=True, restrict=restrict).save(workspace)


def as_served(info: SandboxInfo) -> ServedWorkspace:
    return ServedWorkspace(info.id, info.workspace, info.name or info.id, info.owner)


class ServedSandbox(Sandbox):
    """A `Sandbox` that stays open for long, and whose calls come in separate requests."""

    def __init__(self, workspace: str, policy: str, backend: str, confined_by: Layer) -> None:
        super().__init__(workspace, policy, backend=backend, rules=lambda _: [confined_by])
        self.prepared: dict[str, CallExecution] = {}

    def write_first_files(self, files: Mapping[str, bytes]) -> None:
        """Before any call: add files that `check_first_files` has passed, over any that the image has."""
        workspace = self._services.workspace
        if not workspace.root:
            write_first_files(workspace.path, files)
        elif files:
            with workspace.lease(Lane.WRITE) as lease:
                write_in_lane(lease, workspace.workdir, files)

    def copy_to(self, workspace: str, parent: str, twin: str, **options: Unpack[Options]) -> Handover:
        """Fork into an empty folder. The audit logs name the two by these ids. The twin must `continue_from` it."""
        copy = partial(self._services.forks.copy_to, workspace)
        return self._hand_over(parent, twin, lambda _, cancel: copy(cancel), self._caller(options))

    def export_files(self, stream: IO[bytes], parent: str, twin: str, **options: Unpack[Options]) -> None:
        """As `copy_to`, for `forking.receive` on another machine."""
        self._hand_over(parent, twin, partial(self._services.forks.send, stream), self._caller(options))

    def continue_from(self, handover: Handover, **options: Unpack[Options]) -> None:
        self._continue_from(handover, self._caller(options))

    def hold(self, prepared: CallExecution) -> None:
        """Keep a prepared call until a later request finishes it."""
        self.prepared[prepared.call.id] = prepared
        if len(self.prepared) > MAX_PREPARED:
            self._abandon(next(iter(self.prepared)), f"{MAX_PREPARED} later calls were prepared, and it was dropped.")

    def get_ready(self) -> None:
        """Do all that the first call would have to, and raise `SandboxError` if the lane does not start."""
        list(self.tools)  # Each is loaded when it is first used.
        self.check("bash", {"command": "true"})
        self._services.workspace.start_read_lane()
        self._services.audit.open(self.policy)

    def start_write_lane(self) -> None:
        """If commands that write run at once under its policy. Otherwise that lane is seldom needed."""
        if self.check("bash", {"command": "touch a"}).action is Action.ALLOW:
            with self._services.workspace.lease(Lane.WRITE) as lease:
                _ = lease.lane

    def release_lanes(self) -> None:
        """End the lanes that nothing uses. /tmp, the working directory and the session's approvals stay."""
        self._services.workspace.lanes.release_idle()
        self._services.workspace.views.release_idle()

    def resolve_inside(self, path: str) -> str:
        """As `resolve`, but it tells nothing of the links that the server has outside the workspace."""
        path = os.path.join(self.workdir, path)
        resolved = self.resolve(path)
        return resolved if self.has_private_root or within(resolved, self.workdir) else os.path.normpath(path)

    @property
    def has_private_root(self) -> bool:
        return self._services.workspace.root is not None

    def add_note(self, note: Note) -> None:
        self._services.workspace.add_note(note)

    def choose_policy(self, policy: str) -> bool:
        """Before the first call, change the policy and keep the lanes that still fit. False if it must be reopened."""
        before = self.policy
        self._services.source.choose(policy)
        return self._services.source.current().root == before.root

    def close(self) -> None:
        for id in list(self.prepared):
            self._abandon(id, "The sandbox was closed before the call was finished.")
        super().close()

    def _abandon(self, id: str, why: str) -> None:
        if execution := self.prepared.pop(id, None):
            execution.abandon(Status.ERROR, why)


class Hosted:
    """A sandbox that exists, open or not. It opens when it is used. Thread-safe."""

    def __init__(self, info: SandboxInfo, open_box: Callable[[], ServedSandbox], box: ServedSandbox | None) -> None:
        """`box` is None for a sandbox that an earlier run of the server created."""
        self.info, self._open_box, self._box = info, open_box, box
        self.served = as_served(info)
        self.awake = box is not None
        """Whether it may have lanes."""
        self._restarted = box is None
        self._changed = Condition()
        self._uses: list[Cancel] = []
        self._last_use = time.monotonic()
        self._removed = False

    @contextmanager
    def using(self, cancel: Cancel) -> Iterator[ServedSandbox]:
        """Closing the sandbox sets `cancel`, and waits for the block to end."""
        with self._changed:
            if self._removed:
                raise no_such_sandbox(self.info.id)
            box = self._box = self._box or self._open_box()
            if self._restarted:
                box.add_note(_RESTARTED_ON_ROOT if box.has_private_root else _RESTARTED)
            self._restarted, self.awake = False, True
            self._uses.append(cancel)
        try:
            yield box
        finally:
            with self._changed:
                self._uses.remove(cancel)
                self._last_use = time.monotonic()
                self._changed.notify_all()

    @property
    def has_private_root(self) -> bool:
        """Known while it is in use."""
        return bool(self._box and self._box.has_private_root)

    def idle_for(self) -> float:
        """Seconds since it was last used. A running job is a use, unless the sandbox was created otherwise."""
        with self._changed:
            jobs = self._box.jobs if self._box and self.info.jobs_count_as_use else ()
            if self._uses or any(job.running for job in jobs):
                self._last_use = time.monotonic()
            return time.monotonic() - self._last_use

    def has_expired(self) -> bool:
        info = self.info
        if info.expires is not None and time.time() >= info.expires:
            return True
        return info.expires_after_idle is not None and self.idle_for() >= info.expires_after_idle

    def release_lanes(self) -> None:
        with self._changed:
            if self._box and not self._uses:
                self._box.release_lanes()
                self.awake = False

    def cancel_calls(self) -> None:
        """For a server that is stopping."""
        for cancel in self._uses.copy():
            cancel.fault = _STOPPING
            cancel.cancel()

    def add_note(self, note: Note) -> None:
        """For the next result, which may be that of a call in flight."""
        if box := self._box:
            box.add_note(note)

    def close(self, for_good: bool = False) -> None:
        """Cancel the calls in flight, and end the lanes and jobs. Unless it is for good, the next use opens it anew."""
        with self._changed:
            box, self._box, uses = self._box, None, self._uses.copy()
            self._removed, self.awake = self._removed or for_good, False
        for cancel in uses:
            cancel.cancel()
        with self._changed:
            self._changed.wait_for(lambda: not any(use in self._uses for use in uses), _CALLS_END_WITHIN)
        if box:
            box.close()
