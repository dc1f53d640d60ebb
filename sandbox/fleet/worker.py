"""The one sandbox of a pod: getting it ready, its claim, and going on after a restart.

    ROOT/workspace              its files, at the same path in every pod
    ROOT/state                  its history, requests and audit log
    ROOT/worker/identity.pem    the key and certificate that the gateway pins
    ROOT/worker/unclaimed       nobody has the workspace yet, so it may be deleted
    ROOT/worker/archive         the files of a fork's parent, until the claim
    ROOT/worker/claim.json      whose sandbox it is, and the credential for the gateway
    ROOT/worker/requests.sqlite the keys and responses of requests, so that none runs twice

No lane sees any of that but the workspace.
"""

from __future__ import annotations

import os
import shutil
import ssl
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

from sandbox.audit.log import replications
from sandbox.cancel import Cancel
from sandbox.errors import SandboxError, SetupError
from sandbox.fleet import trust
from sandbox.fleet.replicator import Replicator
from sandbox.fleet.worker_protocol import Claim, Introduction
from sandbox.fs import stored
from sandbox.fs.files import replacing, try_lock, write_atomically
from sandbox.fs.paths import names_in
from sandbox.lanes.images.store import packed_image_name
from sandbox.lanes.network.addresses import Target
from sandbox.model import Note
from sandbox.places import state_dir
from sandbox.policy import PolicySource
from sandbox.policy.merging import WRITABLE
from sandbox.remote.wire import SandboxInfo, dumps
from sandbox.server.hosted import Hosted, ServedSandbox, confinement, start_workspace
from sandbox.server.idempotency import RequestLog
from sandbox.server.operations import CHANNEL
from sandbox.server.responses import Problem
from sandbox.server.tokens import Principal
from sandbox.server.workspaces import ServedWorkspace, Workspaces
from sandbox.workspace.forking import Handover, receive
from sandbox.workspace.origin import WorkspaceOrigin
from sandbox.workspace.throwaway import check_first_files, remove_workspace

Restriction = Mapping[str, Any]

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
    """By the name that clients use, a shipped policy's name or a file. The first that suits the pod is kept warm."""
    workdir: str | None
    """The folder of the pod's task image that claims are expected to ask for."""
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
        self._record, self._draft = self._own / "claim.json", self._own / "unclaimed"
        self._archive = self._own / "archive"
        self.identity = self._own / "identity.pem"
        self._certificate = trust.own_certificate(self.identity, "sandbox worker")
        self.request_log = RequestLog(requests := self._own / "requests.sqlite")
        self.replicator = replications[self._workspace] = Replicator(
            self._workspace, settings.gateway, settings.gateway_tls, settings.patience, [Path(f"{requests}-wal")]
        )
        self.hosted: Hosted | None = None
        self._image = packed_image_name()
        self._spare: ServedSandbox | None = None
        if self._record.exists():
            self._resume(_read(self._record))
        else:
            self._get_ready()

    def introduction(self) -> Introduction:
        proof = trust.proof(self._certificate, self._settings.pod_uid)
        return Introduction(certificate=self._certificate, proof=proof, claimed=self._spare is None)

    def keep_archive(self) -> AbstractContextManager[str]:
        """Gives the file to write a parent's files to. The claim starts from them if the block ends well."""
        self._require_unclaimed()
        return replacing(self._archive, durable=False)

    def claim(self, claim: Claim) -> SandboxInfo:
        """A repeat gives the same answer. After any other claim, even one that failed, the worker takes none."""
        with self._claiming:
            if self.hosted and self.hosted.info.id == claim.info.id:
                return self.hosted.info
            self._require_unclaimed()
            self._require_offered(claim.info.policy)
            check_first_files(claim.files)
            if self._archive.exists() != bool(claim.info.forked_from):
                raise Problem(409, "The parent's files did not reach the new pod. Fork again.")
            spare, self._spare = self._spare, None
            assert spare
            with ExitStack() as on_failure:
                on_failure.callback(spare.close)
                box, handover = self._fit(spare, claim.info)
                on_failure.callback(box.close)
                box.write_first_files(claim.files)
                _ = box.policy  # The files may include a broken policy.
                info = claim.info.model_copy(update={"workspace": self._workspace, "workdir": box.workdir})
                self.replicator.start(claim.credential, is_new=True)
                if handover:
                    box.continue_from(handover, user=info.owner, agent=info.owner, via=CHANNEL)
                record = {"version": VERSION, "info": info, "credential": claim.credential}
                write_atomically(self._record, dumps(record), durable=True)
                on_failure.pop_all()
            self._draft.unlink()
            self.hosted = Hosted(info, partial(self._open, info.policy, info.image), box)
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
        if not self._draft.exists() and names_in(self._workspace):
            raise SetupError(f"{self._workspace} has files, but is nobody's sandbox. Give the worker an empty volume.")
        self._draft.touch()
        self._archive.unlink(missing_ok=True)
        settings, image = self._settings, self._image
        roots = {name: PolicySource(self._own, file).current().root for name, file in settings.policies.items()}
        policy = min(roots, key=lambda name: (roots[name] == WRITABLE) != bool(image))
        self._start_anew(policy, image, settings.workdir, None)
        self._spare = self._open(policy, image)
        try:
            self._spare.get_ready()
            self._spare.start_write_lane()
        except SandboxError as error:
            self._spare.close()
            raise SetupError(f"No lane can be started, so nothing could run. {error}") from None

    def _fit(self, spare: ServedSandbox, info: SandboxInfo) -> tuple[ServedSandbox, Handover | None]:
        """The sandbox that a claim asks for: the one that waited if that will do, and otherwise a new one."""
        same_folder = info.workdir == self._settings.workdir or (
            spare.has_private_root and info.workdir == spare.workdir
        )
        is_plain = info.image == self._image and same_folder and not (info.restrict or info.forked_from)
        if is_plain and spare.choose_policy(self._settings.policies[info.policy]):
            return spare, None
        spare.close()
        self._start_anew(info.policy, info.image, info.workdir, info.restrict)
        handover = None
        if info.forked_from:
            with self._archive.open("rb") as archive:
                self._archive.unlink()
                handover = replace(
                    receive(archive, self._workspace, shutil.disk_usage(self._own).free),
                    parent=info.forked_from,
                    twin=info.id,
                )
        return self._open(info.policy, info.image), handover

    def _start_anew(self, policy: str, image: str | None, workdir: str | None, restrict: Restriction | None) -> None:
        remove_workspace(self._workspace)
        os.mkdir(self._workspace)
        start_workspace(self._workspace, self._settings.policies[policy], image, workdir, restrict)

    def _resume(self, claim: Claim) -> None:
        self._draft.unlink(missing_ok=True)
        self.replicator.start(claim.credential, is_new=False)
        self.hosted = Hosted(claim.info, partial(self._open, claim.info.policy, claim.info.image), None)
        # Whatever is wrong, such as the workspace's own policy file, the log must get out. The next call tells of it.
        with suppress(SandboxError, Problem), self.hosted.using(Cancel()) as box:
            box.get_ready()

    def _open(self, policy: str, image: str | None) -> ServedSandbox:
        self._require_offered(policy)
        # A private root has none of the pod's folders, and may have some of its own by their names.
        private = [] if WorkspaceOrigin.of(self._workspace).private_root else [str(self._own), str(state_dir())]
        layer = confinement(self._workspace, private, image)
        return ServedSandbox(self._workspace, self._settings.policies[policy], "bubblewrap", layer)

    def _require_unclaimed(self) -> None:
        if self._spare is None:
            raise Problem(409, "This worker has been claimed.")

    def _require_offered(self, policy: str) -> None:
        if policy not in self._settings.policies:
            offered = ", ".join(self._settings.policies)
            raise Problem(409, f"This sandbox's pod does not have the policy {policy!r}. It has {offered}.")


def _read(path: Path) -> Claim:
    if_damaged = ", so this volume's sandbox cannot be served."
    return stored.read(path, Claim, VERSION, "Upgrade the worker's image.", if_damaged)
