"""All sandboxes of `sandbox serve`: creating them, finding them after a restart, and ending the idle and the expired.

    ROOT/workspaces/ID        a sandbox's files
    ROOT/records/ID.draft     its folder exists, and nobody has it yet
    ROOT/records/ID.json      its owner, policy and expiry
    ROOT/records/ID.removed   the same once it is removed, which tells whose audit log is left

A folder is only ever deleted because its record says so. Approvals, history and audit are in the state folder, as for
any workspace.
"""

from __future__ import annotations

import json
import logging
import os
import secrets
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Event, Lock, Thread

from sandbox.audit.database import FILE_NAME
from sandbox.audit.push import catch_up
from sandbox.cancel import Cancel
from sandbox.errors import SandboxError, SetupError, explained
from sandbox.fs.files import sync, try_lock, write_atomically
from sandbox.policy import PolicySource
from sandbox.remote.wire import NewSandbox, SandboxInfo, dumps
from sandbox.server.hosted import Hosted, ServedSandbox, as_served, confinement
from sandbox.server.responses import Problem
from sandbox.server.tokens import Principal
from sandbox.server.workspaces import ServedWorkspace, Workspaces, no_such_sandbox
from sandbox.workspace.git import checkout_around
from sandbox.workspace.throwaway import check_first_files, remove_workspace, write_first_files

VERSION = 1
SPARES = 2
"""Sandboxes of the default policy that wait with their read lane started, so that a first result comes at once."""
_SPARE_DELAY = 0.02
"""Seconds before a spare is replaced, in which the new sandbox's first call has the interpreter to itself."""
_SWEEP_EVERY = 0.5
_CLOSE_AT_ONCE = 16


@dataclass(frozen=True, slots=True)
class HostingSettings:
    root: Path
    policies: Mapping[str, str] = field(default_factory=lambda: {"default": "default", "read-only": "read-only"})
    """By the name that clients use, a shipped policy's name or a file. The first is the default."""
    images: tuple[str, ...] = ()
    backend: str = "auto"
    max_sandboxes: int = 2000
    max_per_token: int = 1000
    idle: float = 300.0
    """Seconds without use after which a sandbox gives up its lanes."""
    private_files: tuple[str, ...] = ()
    """Files of the server's, beside its root, that no sandbox may read."""


class HostedSandboxes(Workspaces):
    """Thread-safe. Only one process at a time can have a root."""

    def __init__(self, settings: HostingSettings) -> None:
        """Raises `SandboxError` unless every offered policy loads and a lane works."""
        self.settings, self.root = settings, settings.root.resolve()
        if checkout := checkout_around(str(self.root)):
            raise SetupError(
                f"The root {self.root} is inside the git repository {checkout.root}, which every sandbox would then "
                "share. Choose a folder outside it."
            )
        self._folders, self._records = self.root / "workspaces", self.root / "records"
        for folder in (self.root, self._folders, self._records):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if (lock := try_lock(self._records)) is None:
            raise SetupError(f"Another server is using {self.root}. Stop it, or choose another root.")
        self._root_lock, self._lock = lock, Lock()
        self._creating: list[str] = []
        """The owner of each sandbox that is being made, and so already counts."""
        self._spares: deque[ServedSandbox] = deque()
        self._default_policy = next(iter(settings.policies))
        self._closed, self._wake = False, Event()
        self._hosted = {info.id: self._host(info, None) for info in self._recover()}
        self._push_what_is_left()
        self._backend = self._working_backend()
        self._sweeper = Thread(target=self._keep_sweeping, name="sandbox-expiry", daemon=True)
        self._sweeper.start()

    def all(self) -> list[ServedWorkspace]:
        return [hosted.served for hosted in self.hosted()]

    def get(self, id: str) -> ServedWorkspace | None:
        hosted = self._hosted.get(id)
        return hosted.served if hosted else None

    def opened(self, workspace: ServedWorkspace) -> AbstractContextManager[ServedSandbox]:
        if (hosted := self._hosted.get(workspace.id)) is None:
            raise no_such_sandbox(workspace.id)
        return hosted.using(Cancel())

    def recorded(self, principal: Principal) -> list[ServedWorkspace]:
        removed = map(as_served, self._removed())
        return [workspace for workspace in (*self.all(), *removed) if principal.sees(workspace.owner)]

    def hosted(self) -> list[Hosted]:
        return list(self._hosted.values())

    def hosted_for(self, id: str, principal: Principal) -> Hosted:
        hosted = self._hosted.get(id)
        if hosted is None or not principal.sees(hosted.info.owner):
            raise no_such_sandbox(id)
        return hosted

    def create(self, owner: str, asked: NewSandbox) -> Hosted:
        policy = self._default_policy if asked.policy is None else asked.policy
        self._require_offered(policy, asked.image, 403)
        check_first_files(asked.files)
        self._take_place(owner)
        box = None
        try:
            with suppress(IndexError):
                box = self._spares.popleft() if (policy, asked.image) == (self._default_policy, None) else None
            box = box or self._draft(policy, asked.image, self._backend)
            write_first_files(box.workspace, asked.files)
            _ = box.policy  # The files may include a broken policy.
            now, id = time.time(), os.path.basename(box.workspace)
            info = SandboxInfo(
                id=id,
                name=asked.name,
                owner=owner,
                workspace=box.workspace,
                policy=policy,
                image=asked.image,
                created=now,
                expires=asked.expires_after and now + asked.expires_after,
                expires_after_idle=asked.expires_after_idle,
            )
            write_atomically(self._record(id, "json"), dumps({"version": VERSION, **dict(info)}), durable=True)
            self._record(id, "draft").unlink()
            hosted = self._hosted[id] = self._host(info, box)
            return hosted
        except BaseException:
            if box:
                self._discard(box)
            raise
        finally:
            self._creating.remove(owner)
            self._wake.set()

    def remove(self, hosted: Hosted) -> None:
        """End its calls, and delete its files, its history and its waiting requests. Its audit log stays."""
        id = hosted.info.id
        if self._hosted.pop(id, None):
            self._record(id, "json").rename(self._record(id, "removed"))
            sync(self._records)
            hosted.close(for_good=True)
            self._delete_files(id)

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

    def _require_offered(self, policy: str, image: str | None, status: int) -> None:
        policies, images = self.settings.policies, self.settings.images
        if policy not in policies:
            raise Problem(status, f"This server does not offer the policy {policy!r}. It offers {', '.join(policies)}.")
        if image is not None and image not in images:
            offered = ", ".join(images) or "none"
            raise Problem(status, f"This server does not offer the image {image!r}. It offers {offered}.")

    def _take_place(self, owner: str) -> None:
        settings = self.settings
        with self._lock:
            owners = [*self._creating, *(hosted.info.owner for hosted in self.hosted())]
            if owners.count(owner) >= settings.max_per_token:
                raise Problem(429, f"A token can have {settings.max_per_token:,} sandboxes. Remove one first.")
            if len(owners) >= settings.max_sandboxes:
                raise Problem(429, f"This server can have {settings.max_sandboxes:,} sandboxes. Remove one first.")
            self._creating.append(owner)

    def _host(self, info: SandboxInfo, box: ServedSandbox | None) -> Hosted:
        return Hosted(info, partial(self._reopen, info), box)

    def _reopen(self, info: SandboxInfo) -> ServedSandbox:
        self._require_offered(info.policy, info.image, 409)
        return self._open(info.id, info.policy, info.image, self._backend)

    def _open(self, id: str, policy: str, image: str | None, backend: str) -> ServedSandbox:
        workspace = str(self._folders / id)
        layer = confinement(workspace, (str(self.root), *self.settings.private_files), image)
        box = ServedSandbox(workspace, self.settings.policies[policy], backend, layer)
        if self.settings.backend == "auto" and box.policy.image and backend != "docker":
            box.close()
            return self._open(id, policy, image, "docker")
        return box

    def _draft(self, policy: str, image: str | None, backend: str) -> ServedSandbox:
        """A sandbox on a new, empty folder."""
        id = secrets.token_hex(8)
        self._record(id, "draft").touch()
        try:
            (self._folders / id).mkdir()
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
        remove_workspace(str(self._folders / id), keep=Path(FILE_NAME).stem)

    def _record(self, id: str, state: str) -> Path:
        return self._records / f"{id}.{state}"

    def _recover(self) -> list[SandboxInfo]:
        """Finish what a killed server was creating or removing, and give the sandboxes that exist, oldest first."""
        for draft in self._records.glob("*.draft"):
            self._delete_draft(draft.stem)
        for folder in self._folders.iterdir():
            if self._record(folder.name, "removed").exists():
                self._delete_files(folder.name)
        found = sorted(map(_read, self._records.glob("*.json")), key=lambda info: info.created)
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

    def _removed(self) -> list[SandboxInfo]:
        return [_read(path) for path in self._records.glob("*.removed")]

    def _working_backend(self) -> str:
        """`auto` prefers bubblewrap here, whose lanes start ten times faster than Docker's."""
        faults = []
        for backend in ("bubblewrap", "docker") if self.settings.backend == "auto" else (self.settings.backend,):
            box = self._draft(self._default_policy, None, backend)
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
                    with _logging_faults():
                        self._sweep(hosted)
            if self._wake.wait(_SWEEP_EVERY):
                time.sleep(_SPARE_DELAY)

    def _add_spares(self) -> None:
        for _ in range(SPARES - len(self._spares)):
            box = self._draft(self._default_policy, None, self._backend)
            with suppress(SandboxError):  # Its first call reports that.
                box.get_ready()
            self._spares.append(box)

    def _sweep(self, hosted: Hosted) -> None:
        if hosted.has_expired():
            self.remove(hosted)
        elif hosted.awake and hosted.idle_for() >= self.settings.idle:
            hosted.release_lanes()


@contextmanager
def _logging_faults() -> Iterator[None]:
    """Nobody waits for the work of the background, and one fault must not end all expiry."""
    try:
        yield
    except Exception as error:
        logging.getLogger("sandbox").warning("%s", explained(error))


def _read(path: Path) -> SandboxInfo:
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] > VERSION:
            raise SetupError(f"{path} is from a newer release. Upgrade sandbox to serve this root.")
        return SandboxInfo.model_validate(stored)
    except (ValueError, KeyError, TypeError):
        raise SetupError(f"{path} is damaged. Restore it, or delete it to give up that sandbox.") from None
