"""All sandboxes of `sandbox serve`: creating them, finding them after a restart, and ending the idle and the expired.

A sandbox's files are in ROOT/workspaces/ID, and `sandbox_registry.py` has its record. Approvals, history and audit are
in the state folder, as for any workspace.
"""

from __future__ import annotations

import os
import secrets
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Event, Thread

from sandbox.api import LOG_FILES, Options
from sandbox.audit.push import catch_up
from sandbox.cancel import Cancel
from sandbox.errors import SandboxError, SetupError
from sandbox.policy import PolicySource
from sandbox.policy.merging import WRITABLE
from sandbox.remote.wire import NewFork, NewSandbox, SandboxInfo
from sandbox.server.hosted import Hosted, ServedSandbox, as_served, confinement, start_workspace
from sandbox.server.operations import CHANNEL
from sandbox.server.sandbox_registry import RegistrySettings, SandboxRegistry, as_twin, logging_faults, new_info
from sandbox.server.workspaces import ServedWorkspace, no_such_sandbox
from sandbox.workspace.git import checkout_around
from sandbox.workspace.throwaway import remove_workspace

SPARES = 2
"""Sandboxes of the default policy that wait with their read lane started, so that a first result comes at once."""
_SPARE_DELAY = 0.02
"""Seconds before a spare is replaced, in which the new sandbox's first call has the interpreter to itself."""
_SWEEP_EVERY = 0.5
_CLOSE_AT_ONCE = 16


@dataclass(frozen=True, slots=True)
class HostingSettings(RegistrySettings):
    backend: str = "auto"
    idle: float = 300.0
    """Seconds without use after which a sandbox gives up its lanes."""
    private_files: tuple[str, ...] = ()
    """Files of the server's, beside its root, that no sandbox may read."""


class HostedSandboxes(SandboxRegistry[Hosted]):
    """The sandboxes that run in this process."""

    settings: HostingSettings

    def __init__(self, settings: HostingSettings) -> None:
        """Raises `SandboxError` unless every offered policy loads and a lane works."""
        root = settings.root.resolve()
        if checkout := checkout_around(str(root)):
            raise SetupError(
                f"The root {root} is inside the git repository {checkout.root}, which every sandbox would then "
                "share. Choose a folder outside it."
            )
        super().__init__(settings)
        self._folders = root / "workspaces"
        self._folders.mkdir(mode=0o700, exist_ok=True)
        self._spares: deque[ServedSandbox] = deque()
        self._closed, self._wake = False, Event()
        self._hosted = {info.id: self._host(info, None) for info in self._recover()}
        self._push_what_is_left()
        self._plain_policy = next((name for name in settings.policies if not self._needs_an_image(name)), None)
        self._backend = self._working_backend() if self._plain_policy else settings.backend
        self._sweeper = Thread(target=self._keep_sweeping, name="sandbox-expiry", daemon=True)
        self._sweeper.start()

    def opened(self, workspace: ServedWorkspace) -> AbstractContextManager[ServedSandbox]:
        if (hosted := self._hosted.get(workspace.id)) is None:
            raise no_such_sandbox(workspace.id)
        return hosted.using(Cancel())

    def create(self, owner: str, asked: NewSandbox) -> Hosted:
        with self._admitted(owner, asked) as policy:
            box = None
            with suppress(IndexError):
                is_plain = (policy, asked.image, asked.restrict) == (self._default_policy, None, None)
                box = self._spares.popleft() if is_plain else None
            if box is None:
                file = self.settings.policies[policy]
                fill = partial(
                    start_workspace, policy=file, image=asked.image, workdir=asked.workdir, restrict=asked.restrict
                )
                box = self._draft(policy, asked.image, self._backend, fill)
            return self._add(box, owner, policy, asked, lambda: box.write_first_files(asked.files))

    def fork(self, parent: Hosted, owner: str, asked: NewFork) -> Hosted:
        twin, cancel, handovers = as_twin(parent.info, asked), Cancel(), []
        options: Options = {"user": owner, "agent": owner, "via": CHANNEL}

        def fill(workspace: str) -> None:
            with parent.using(cancel) as box:
                ids = parent.info.id, os.path.basename(workspace)
                handovers.append(box.copy_to(workspace, *ids, **options | {"cancel": cancel}))

        with self._admitted(owner, twin) as policy:
            box = self._draft(policy, twin.image, self._backend, fill)
            return self._add(box, owner, policy, twin, lambda: box.continue_from(*handovers, **options), parent.info.id)

    def _add(
        self,
        box: ServedSandbox,
        owner: str,
        policy: str,
        asked: NewSandbox,
        finish: Callable[[], None],
        parent: str | None = None,
    ) -> Hosted:
        """Finish a draft and make it a sandbox, or else discard it."""
        try:
            finish()
            _ = box.policy  # The files may include a broken policy.
            info = new_info(os.path.basename(box.workspace), owner, box.workspace, policy, asked)
            info = info.model_copy(update={"workdir": box.workdir, "forked_from": parent})
            self._store(info)
            hosted = self._hosted[info.id] = self._host(info, box)
            return hosted
        except BaseException:
            self._discard(box)
            raise
        finally:
            self._wake.set()

    def remove(self, hosted: Hosted) -> None:
        if self._store_removal(hosted.info.id):
            hosted.close(for_good=True)
            self._delete_files(hosted.info.id)

    def cancel_calls(self) -> None:
        for hosted in self.hosted():
            hosted.cancel_calls()

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._sweeper.join()
        with ThreadPoolExecutor(_CLOSE_AT_ONCE, "sandbox-close") as threads:
            closing = [threads.submit(hosted.close, for_good=True) for hosted in self.hosted()]
            closing += [threads.submit(self._discard, spare) for spare in self._spares]
        self._root_lock.release()
        for each in closing:
            each.result()

    def _as_served(self, info: SandboxInfo) -> ServedWorkspace:
        return as_served(info)

    def _host(self, info: SandboxInfo, box: ServedSandbox | None) -> Hosted:
        return Hosted(info, partial(self._reopen, info), box)

    def _reopen(self, info: SandboxInfo) -> ServedSandbox:
        self._require_offered(info.policy, info.image, 409)
        return self._open(info.id, info.policy, info.image, self._backend)

    def _open(self, id: str, policy: str, image: str | None, backend: str) -> ServedSandbox:
        workspace = str(self._folders / id)
        layer = confinement(workspace, (str(self.root), *self.settings.private_files), image)
        box = ServedSandbox(workspace, self.settings.policies[policy], backend, layer)
        if self.settings.backend == "auto" and box.policy.runtime and backend != "docker":
            box.close()
            return self._open(id, policy, image, "docker")
        return box

    def _draft(
        self, policy: str, image: str | None, backend: str, fill: Callable[[str], None] = lambda _: None
    ) -> ServedSandbox:
        """A sandbox on a new folder, which `fill` is given while it is empty."""
        id = secrets.token_hex(8)
        self._record(id, "draft").touch()
        try:
            (self._folders / id).mkdir()
            fill(str(self._folders / id))
            return self._open(id, policy, image, backend)
        except BaseException:
            self._delete_draft(id)
            raise

    def _discard(self, draft: ServedSandbox) -> None:
        draft.close()
        self._delete_draft(os.path.basename(draft.workspace))

    def _delete_draft(self, id: str) -> None:
        if not self._record(id, "json").exists():
            remove_workspace(str(self._folders / id))
        self._record(id, "draft").unlink()

    def _delete_files(self, id: str) -> None:
        remove_workspace(str(self._folders / id), keep=LOG_FILES)

    def _recover(self) -> list[SandboxInfo]:
        """Finish what a killed server was creating or removing, and give the sandboxes that exist, oldest first."""
        for draft in self._records.glob("*.draft"):
            self._delete_draft(draft.stem)
        for folder in self._folders.iterdir():
            if self._record(folder.name, "removed").exists():
                self._delete_files(folder.name)
        found = self._stored(SandboxInfo)
        if moved := next((info for info in found if info.workspace != str(self._folders / info.id)), None):
            was = Path(moved.workspace).parent.parent
            raise SetupError(f"This root was at {was}. Move it back: history and audit know a workspace by its path.")
        return found

    def _push_what_is_left(self) -> None:
        """Load each offered policy, and send its collectors the records that the last server did not get out."""
        offered = self.settings.policies.items()
        targets = {name: PolicySource(self._folders, policy).current().audit for name, policy in offered}
        if any(targets.values()):
            for info in (*(hosted.info for hosted in self.hosted()), *self._removed()):
                catch_up(info.workspace, targets.get(info.policy, targets[self._default_policy]))

    def _needs_an_image(self, policy: str) -> bool:
        return PolicySource(self._folders, self.settings.policies[policy]).current().root == WRITABLE

    def _working_backend(self) -> str:
        """`auto` prefers bubblewrap here, whose lanes start ten times faster than Docker's."""
        faults = []
        for backend in ("bubblewrap", "docker") if self.settings.backend == "auto" else (self.settings.backend,):
            assert self._plain_policy
            box = self._draft(self._plain_policy, None, backend)
            try:
                box.get_ready()
                return backend
            except SandboxError as error:
                faults.append(str(error))
            finally:
                self._discard(box)
        raise SetupError(" ".join(["No lane can be started, so nothing could run.", *faults]))

    def _keep_sweeping(self) -> None:
        swept = 0.0
        while not self._closed:
            self._wake.clear()
            with suppress(SandboxError, OSError):  # Whoever creates the next sandbox is told.
                self._add_spares()
            if time.monotonic() - swept >= _SWEEP_EVERY:
                swept = time.monotonic()
                for hosted in self.hosted():
                    with logging_faults():
                        self._sweep(hosted)
            if self._wake.wait(_SWEEP_EVERY):
                time.sleep(_SPARE_DELAY)

    def _add_spares(self) -> None:
        for _ in range(SPARES - len(self._spares) if self._plain_policy == self._default_policy else 0):
            box = self._draft(self._default_policy, None, self._backend)
            with suppress(SandboxError):  # Its first call reports that.
                box.get_ready()
            self._spares.append(box)

    def _sweep(self, hosted: Hosted) -> None:
        if hosted.has_expired():
            self.remove(hosted)
        elif hosted.awake and hosted.idle_for() >= self.settings.idle:
            hosted.release_lanes()
