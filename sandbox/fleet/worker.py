"""The one sandbox of a pod: getting it ready, its claim, and going on after a restart.

    ROOT/workspace              its files, at the same path in every pod
    ROOT/state                  its history, requests and audit log
    ROOT/worker/identity.pem    the key and certificate that the gateway pins
    ROOT/worker/claim.draft     a claim has begun, so the workspace may have some of its files
    ROOT/worker/claim.json      whose sandbox it is, and the credential for the gateway
    ROOT/worker/requests.sqlite the keys and responses of requests, so that none runs twice

No lane sees any of that but the workspace.
"""

from __future__ import annotations

import json
import os
import ssl
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Lock

from sandbox.audit.log import replications
from sandbox.cancel import Cancel
from sandbox.errors import SandboxError, SetupError
from sandbox.fleet import trust
from sandbox.fleet.protocol import Claim, Introduction
from sandbox.fleet.replicator import Replicator
from sandbox.fs.files import try_lock, write_atomically
from sandbox.lanes.network.addresses import Target
from sandbox.model import Note
from sandbox.policy import PolicySource
from sandbox.remote.wire import SandboxInfo, dumps
from sandbox.server.hosted import Hosted, ServedSandbox, confinement
from sandbox.server.idempotency import RequestLog
from sandbox.server.responses import Problem
from sandbox.server.tokens import Principal
from sandbox.server.workspaces import ServedWorkspace, Workspaces
from sandbox.workspace.throwaway import check_first_files, remove_workspace, write_first_files

VERSION = 1
_LAST_WORDS = 4.0
"""Seconds for which a worker that is ending tries to get its last records out."""


@dataclass(frozen=True, slots=True)
class WorkerSettings:
    root: Path
    """Resolved. The state folder must be inside it."""
    pod_uid: str
    gateway: Target
    gateway_tls: ssl.SSLContext
    policies: Mapping[str, str]
    """By the name that clients use, a shipped policy's name or a file. The sandbox waits under the first."""
    patience: float
    """Seconds for which a call waits for the gateway."""


class Worker(Workspaces):
    """Thread-safe."""

    def __init__(self, settings: WorkerSettings) -> None:
        """Raises `SandboxError` unless it has a sandbox already, or every policy loads and a lane works."""
        self._settings, self._own = settings, settings.root / "worker"
        self._workspace = str(settings.root / "workspace")
        self._own.mkdir(mode=0o700, parents=True, exist_ok=True)
        if (lock := try_lock(self._own)) is None:
            raise SetupError(f"Another worker is using {settings.root}. Each needs a volume of its own.")
        self._root_lock, self._claiming = lock, Lock()
        self._record, self._draft = self._own / "claim.json", self._own / "claim.draft"
        if self._draft.exists() and not self._record.exists():
            remove_workspace(self._workspace)
            self._draft.unlink()
        os.makedirs(self._workspace, exist_ok=True)
        self.identity = self._own / "identity.pem"
        self._certificate = trust.own_certificate(self.identity, "sandbox worker")
        self.request_log = RequestLog(requests := self._own / "requests.sqlite")
        self.replicator = replications[self._workspace] = Replicator(
            self._workspace, settings.gateway, settings.gateway_tls, settings.patience, [Path(f"{requests}-wal")]
        )
        self.hosted: Hosted | None = None
        self._spare: ServedSandbox | None = None
        if self._record.exists():
            self._resume(_read(self._record))
        else:
            self._get_ready()

    def introduction(self) -> Introduction:
        proof = trust.proof(self._certificate, self._settings.pod_uid)
        return Introduction(certificate=self._certificate, proof=proof, claimed=self._spare is None)

    def claim(self, claim: Claim) -> SandboxInfo:
        """A repeat gives the same answer. After any other claim, even one that failed, the worker takes none."""
        with self._claiming:
            if self.hosted and self.hosted.info.id == claim.info.id:
                return self.hosted.info
            if self._spare is None:
                raise Problem(409, "This worker has been claimed.")
            self._require_offered(claim.info.policy)
            check_first_files(claim.files)
            box, self._spare = self._spare, None
            self._draft.touch()
            info = claim.info.model_copy(update={"workspace": self._workspace})
            try:
                if not box.choose_policy(self._settings.policies[info.policy]):
                    box.close()
                    box = self._open(info.policy)
                write_first_files(self._workspace, claim.files)
                _ = box.policy  # The files may include a broken policy.
                stored = {"version": VERSION, "info": info, "credential": claim.credential}
                write_atomically(self._record, dumps(stored), durable=True)
            except BaseException:
                box.close()
                raise
            self._host(info, claim.credential, box)
            return info

    def all(self) -> list[ServedWorkspace]:
        return [self.hosted.served] if self.hosted else []

    def opened(self, workspace: ServedWorkspace) -> AbstractContextManager[ServedSandbox]:
        assert self.hosted
        return self.hosted.using(Cancel())

    def hosted_for(self, id: str, principal: Principal) -> Hosted:
        self.find(id, principal)
        assert self.hosted
        return self.hosted

    def remove(self, hosted: Hosted) -> None:
        """End its calls, and get their records out. Its files go with the pod."""
        hosted.close(for_good=True)
        self.replicator.drain(_LAST_WORDS)

    def add_note(self, note: Note) -> None:
        if self.hosted:
            self.hosted.add_note(note)

    def cancel_calls(self) -> None:
        self.replicator.stop_waiting()
        if self.hosted:
            self.hosted.cancel_calls()

    def close(self) -> None:
        if self.hosted:
            self.remove(self.hosted)
        elif self._spare:
            self._spare.close()
        self.replicator.close()
        self.request_log.close()
        self._root_lock.release()

    def _get_ready(self) -> None:
        first, *others = self._settings.policies
        for name in others:
            PolicySource(self._workspace, self._settings.policies[name]).current()
        self._spare = self._open(first)
        try:
            self._spare.get_ready()
            self._spare.start_write_lane()
        except SandboxError as error:
            self._spare.close()
            raise SetupError(f"No lane can be started, so nothing could run. {error}") from None

    def _resume(self, claim: Claim) -> None:
        hosted = self._host(claim.info, claim.credential, None)
        # Whatever is wrong, such as the workspace's own policy file, the log must get out. The next call tells of it.
        with suppress(SandboxError, Problem), hosted.using(Cancel()) as box:
            box.get_ready()

    def _host(self, info: SandboxInfo, credential: str, box: ServedSandbox | None) -> Hosted:
        self.replicator.start(credential, is_new=box is not None)
        self.hosted = Hosted(info, partial(self._open, info.policy), box)
        return self.hosted

    def _open(self, policy: str) -> ServedSandbox:
        self._require_offered(policy)
        layer = confinement(self._workspace, [str(self._settings.root)], None)
        return ServedSandbox(self._workspace, self._settings.policies[policy], "bubblewrap", layer)

    def _require_offered(self, policy: str) -> None:
        if policy not in self._settings.policies:
            offered = ", ".join(self._settings.policies)
            raise Problem(409, f"This sandbox's pod does not have the policy {policy!r}. It has {offered}.")


def _read(path: Path) -> Claim:
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] > VERSION:
            raise SetupError(f"{path} is from a newer release. Upgrade the worker's image.")
        return Claim.model_validate(stored)
    except (ValueError, KeyError, TypeError):
        raise SetupError(f"{path} is damaged, so this volume's sandbox cannot be served.") from None
