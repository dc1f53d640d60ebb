"""All sandboxes of `sandbox gateway`: giving each a pod, removing and expiring them, and deleting what belongs to none.

A record is written before Kubernetes is asked to make anything, and before it is asked to delete anything. So whenever
the gateway is killed, the next one can tell from the records which pods and volumes nobody has.
"""

from __future__ import annotations

import asyncio
import math
import secrets
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from ssl import SSLContext
from typing import Any, NoReturn, TypeVar

from sandbox.errors import SandboxError
from sandbox.fleet.kubernetes_api import Kubernetes, Pod, PodKind
from sandbox.fleet.pod_sandbox import Fleet, PodRecord, PodSandbox, Restarting, require_success, worker_session
from sandbox.fleet.pods import PodLost, Pods
from sandbox.fleet.replicas import Replicas
from sandbox.fleet.trust import GatewayIdentity
from sandbox.fleet.worker_protocol import Claim
from sandbox.fs.files import sync
from sandbox.policy import PolicySource
from sandbox.policy.merging import AuditTarget
from sandbox.remote.wire import CUT_OFF, NewFork, NewSandbox, SandboxInfo
from sandbox.server.responses import Problem
from sandbox.server.sandbox_registry import RegistrySettings, SandboxRegistry, as_twin, logging_faults, new_info
from sandbox.server.tokens import Principal, TokenRole
from sandbox.server.workspaces import ServedWorkspace
from sandbox.worker_threads import in_worker_thread

T = TypeVar("T")

_ATTEMPTS = 4
"""How many pods one new sandbox may lose as they start."""
_SWEEP_EVERY, _TIDY_EVERY = 0.5, 10.0
_ANSWERS_WITHIN = 15.0
"""Seconds for which the gateway waits for a worker in a matter of its own."""
_AT_ONCE = 32
_IDLE_RECHECK = 60.0


@dataclass(frozen=True, slots=True)
class GatewaySettings(RegistrySettings):
    expire_idle: float | None = None
    """Seconds without use after which a sandbox is removed, if it names no expiry of its own."""
    expire_idle_volumes: float | None = None
    """The same for one on a volume, whose files someone meant to keep."""
    start_timeout: float = 300.0
    silence: float = 5.0
    """Seconds without a sign from a pod after which its calls are cut off."""


@dataclass(slots=True)
class _IdleCheck:
    """When to ask a worker how long its sandbox has been unused. Only it knows of jobs, and of an earlier gateway."""

    due: float
    unanswered: bool = False


class PodSandboxes(SandboxRegistry[PodSandbox]):
    """Its work is done in the event loop of `running`. The methods that block hand theirs over."""

    settings: GatewaySettings

    def __init__(self, settings: GatewaySettings, kubernetes: Kubernetes, identity: GatewayIdentity) -> None:
        """Raises `SandboxError` unless every offered policy loads and Kubernetes answers."""
        super().__init__(settings)
        self._kubernetes, self._identity = kubernetes, identity
        self._found = self._stored(PodRecord)
        self._policies = {name: PolicySource(self._records, policy) for name, policy in settings.policies.items()}
        self._policy_of = {info.id: info.policy for info in self._found}
        self.replicas = Replicas(self.root, self._collectors)
        for removed in self._records.glob("*.removed"):
            self.replicas.remove(removed.stem)
        if [source for source in self._policies.values() if source.current().audit]:
            self.replicas.catch_up()
        self._by_pod: dict[str, PodSandbox] = {}
        self.pods = Pods(kubernetes)
        self._drafts: set[str] = set()
        """The ids of the sandboxes that this process is making."""
        self._idle_checks: dict[str, _IdleCheck] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._creations: set[asyncio.Task[Any]] = set()
        self._expiring: set[str] = set()
        self._stopping = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._loop = asyncio.get_running_loop()
        async with worker_session(self.settings.silence) as session:
            self._fleet = Fleet(self.pods, self.replicas, self._identity, session)
            for record in self._found:
                self._hosted[record.id] = self._sandbox(record)
            with self.pods.following(self._pod_changed):
                self._in_background(self._keep_sweeping())
                self._in_background(self._keep_tidying())
                try:
                    yield
                finally:
                    for task in self._tasks:
                        task.cancel()
                    await asyncio.gather(*self._tasks, return_exceptions=True)

    def create(self, owner: str, asked: NewSandbox) -> PodSandbox:
        return self._create(owner, asked, None)

    def fork(self, parent: PodSandbox, owner: str, asked: NewFork) -> PodSandbox:
        return self._create(owner, as_twin(parent.info, asked), parent)

    def remove(self, hosted: PodSandbox) -> None:
        self._in_loop(self._remove(hosted))

    def opened(self, workspace: ServedWorkspace) -> NoReturn:
        raise AssertionError("The routes that open a sandbox are forwarded to its pod.")

    def stop(self) -> None:
        """Send the clients of all requests in flight to the next gateway. Their calls go on in the pods."""
        self._stopping = True
        for sandbox in self.hosted():
            sandbox.cut_requests(Restarting())
        for task in self._creations:
            task.cancel()

    def require_running(self) -> None:
        if self._stopping:
            raise Restarting()

    def close(self) -> None:
        self.replicas.close()
        self._root_lock.release()

    def _as_served(self, info: SandboxInfo) -> ServedWorkspace:
        return ServedWorkspace(info.id, self.replicas.path(info.id), info.name or info.id, info.owner)

    def _collectors(self, id: str) -> tuple[AuditTarget, ...]:
        name = self._policy_of.get(id) or next((info.policy for info in self._removed(id)), "")
        source = self._policies.get(name) or self._policies[self._default_policy]
        return source.current().audit

    def _sandbox(self, record: PodRecord, tls: SSLContext | None = None) -> PodSandbox:
        sandbox = self._by_pod[record.pod] = PodSandbox(record, self._as_served(record), self._fleet, tls)
        return sandbox

    # Creating

    def _create(self, owner: str, asked: NewSandbox, parent: PodSandbox | None) -> PodSandbox:
        if asked.volume and not self._kubernetes.templates.has_volumes:
            raise Problem(403, "This gateway does not offer volumes.")
        if "@" in (asked.image or ""):
            raise Problem(422, "On a cluster, name an image by its tag. Packing it has changed its digest.")
        if asked.expires_after is None and asked.expires_after_idle is None:
            default = self.settings.expire_idle_volumes if asked.volume else self.settings.expire_idle
            asked = asked.model_copy(update={"expires_after_idle": default})
        with self._admitted(owner, asked) as policy:
            return self._in_loop(self._create_on_any_pod(owner, asked, policy, parent))

    async def _create_on_any_pod(
        self, owner: str, asked: NewSandbox, policy: str, parent: PodSandbox | None
    ) -> PodSandbox:
        self.require_running()
        task = asyncio.current_task()
        assert task
        self._creations.add(task)
        try:
            for _ in range(_ATTEMPTS):
                try:
                    return await self._create_on_one_pod(owner, asked, policy, parent)
                except PodLost as error:
                    why = str(error)
            raise Problem(503, f"{_ATTEMPTS} pods in a row were lost before the sandbox was ready. The last: {why}")
        except asyncio.CancelledError:
            raise Restarting() from None
        finally:
            self._creations.discard(task)

    async def _create_on_one_pod(
        self, owner: str, asked: NewSandbox, policy: str, parent: PodSandbox | None
    ) -> PodSandbox:
        id, kind = secrets.token_hex(8), PodKind(asked.image or "", asked.workdir or "")
        self._drafts.add(id)
        self._policy_of[id], pod = policy, None
        try:
            credential = await in_worker_thread(partial(self._write_draft, id, asked.volume))
            pod = None if asked.volume else await self.pods.claim(id, kind)
            pod = pod or await self.pods.start(id, kind, asked.volume, self.settings.start_timeout)
            certificate, tls = await self._fleet.pin(pod)
            info = new_info(id, owner, "", policy, asked).model_copy(update={"forked_from": parent and parent.info.id})
            sandbox = self._sandbox(PodRecord(**dict(info), pod=pod.name, certificate=certificate), tls)
            if parent:
                await _copy_files(parent, sandbox)
            claim = Claim.model_construct(info=info, credential=credential, files=asked.files)
            sandbox.describe(await _handing_over(sandbox.ask(SandboxInfo, "POST", "/v1/worker/claim", claim)))
            self._creations.discard(asyncio.current_task())  # From here it is finished, even if the gateway stops.
            await in_worker_thread(partial(self._store, sandbox.record))
            self._hosted[id] = sandbox
            return sandbox
        except BaseException:
            self._policy_of.pop(id)
            self._by_pod.pop(pod.name if pod else "", None)
            self._in_background(self._tidy())
            raise
        finally:
            self._drafts.discard(id)

    def _write_draft(self, id: str, durable: bool) -> str:
        self._record(id, "draft").touch()
        if durable:
            sync(self._records)
        return self.replicas.credential(id)

    # Removing

    async def _remove(self, sandbox: PodSandbox) -> None:
        id = sandbox.info.id
        if not await in_worker_thread(partial(self._store_removal, id)):
            return
        if sandbox.awake and not sandbox.silent:  # It ends its calls, and sends their last records.
            await answer_in_time(sandbox.ask(object, "DELETE", f"/v1/sandboxes/{id}"))
        sandbox.cut_requests(Problem(404, "The sandbox was removed while this was running."))
        self._by_pod.pop(sandbox.record.pod, None)
        self._idle_checks.pop(id, None)
        self._policy_of.pop(id, None)
        await in_worker_thread(partial(self.replicas.remove, id))
        with logging_faults():  # It is tried again as an orphan.
            if sandbox.info.volume:
                await in_worker_thread(partial(self._kubernetes.delete_stateful_set, id))
            else:
                await in_worker_thread(partial(self._kubernetes.delete_pod, sandbox.record.pod))

    async def _keep_tidying(self) -> None:
        while True:
            await self._tidy()
            await asyncio.sleep(_TIDY_EVERY)

    async def _tidy(self) -> None:
        """Delete what a failure or a kill has left. A volume goes only if a record says that it should."""

        def is_had(id: str) -> bool:
            return id in self._drafts or id in self._hosted or self._record(id, "json").exists()

        def tidy(orphans: list[str], lost: list[str]) -> None:
            for name in orphans:
                self._kubernetes.delete_pod(name)
            for id in self._kubernetes.stateful_sets():
                if not is_had(id) and any(self._record(id, state).exists() for state in ("draft", "removed")):
                    self._kubernetes.delete_stateful_set(id)
            for draft in self._records.glob("*.draft"):
                # Kubernetes may yet carry out a request that was sent just before a kill.
                if draft.stem not in self._drafts and time.time() - draft.stat().st_mtime > self._draft_kept:
                    if not is_had(draft.stem):
                        self.replicas.remove(draft.stem)
                    draft.unlink(missing_ok=True)
            for id in lost:
                self.replicas.remove(id)

        claimed = [pod for pod in self.pods.by_name.values() if not (pod.ended or pod.in_stateful_set)]
        orphans = [
            pod.name for pod in claimed if pod.sandbox and pod.name not in self._by_pod and not is_had(pod.sandbox)
        ]
        lost = [sandbox.info.id for sandbox in self.hosted() if sandbox.lost_for() > _TIDY_EVERY]
        with logging_faults():
            await in_worker_thread(partial(tidy, orphans, lost))

    @property
    def _draft_kept(self) -> float:
        return self.settings.start_timeout + 60

    def _pod_changed(self, before: Pod | None, now: Pod | None) -> None:
        if now and now.is_warm and not (before and before.is_warm):
            self._in_background(self._fleet.pin_ahead(now))
        if before and not now:
            self._fleet.forget(before)
        if before and (sandbox := self._by_pod.get(before.name)) and sandbox.pod_changed(before, now):
            self._in_background(in_worker_thread(partial(self.replicas.interrupted, sandbox.info.id)))

    # Expiry

    async def _keep_sweeping(self) -> None:
        while True:
            for sandbox in self.hosted():
                if sandbox.info.id not in self._expiring and len(self._expiring) < _AT_ONCE and self._is_due(sandbox):
                    self._expiring.add(sandbox.info.id)
                    self._in_background(self._expire(sandbox))
            await asyncio.sleep(_SWEEP_EVERY)

    def _is_due(self, sandbox: PodSandbox) -> bool:
        info, now = sandbox.info, time.monotonic()
        if _is_past_its_time(info):
            return True
        if info.expires_after_idle is None:
            return False
        if (check := self._idle_checks.get(info.id)) is None:
            check = self._idle_checks[info.id] = _IdleCheck(now + min(info.expires_after_idle, _IDLE_RECHECK))
        return now >= check.due

    async def _expire(self, sandbox: PodSandbox) -> None:
        try:
            if _is_past_its_time(sandbox.info) or await self._is_abandoned(sandbox):
                await self._remove(sandbox)
        finally:
            self._expiring.discard(sandbox.info.id)

    async def _is_abandoned(self, sandbox: PodSandbox) -> bool:
        """A worker that does not answer is asked once more, and then only the gateway's own clock counts."""
        check, limit = self._idle_checks.get(sandbox.info.id), sandbox.info.expires_after_idle
        if not (check and limit):
            return False
        idle = await answer_in_time(sandbox.ask(float, "GET", "/v1/worker/idle"))
        now, missed_before, check.unanswered = time.monotonic(), check.unanswered, idle is None
        if idle is None and not missed_before:
            check.due = now + min(limit, _IDLE_RECHECK)
            return False
        if idle is not None:
            sandbox.last_use = max(sandbox.last_use or -math.inf, now - idle)
        unused = sandbox.unused_for()
        check.due = now + limit - unused
        return unused >= limit

    def _in_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _in_background(self, work: Coroutine[Any, Any, object]) -> None:
        async def logged() -> None:
            with logging_faults():
                await work

        self._tasks.add(task := self._loop.create_task(logged()))
        task.add_done_callback(self._tasks.discard)


async def answer_in_time(asking: Coroutine[Any, Any, T], within: float = _ANSWERS_WITHIN) -> T | None:
    """None if the worker refuses, fails or is too slow."""
    with suppress(Problem, SandboxError, TimeoutError):
        return await asyncio.wait_for(asking, within)
    return None


async def _handing_over(step: Coroutine[Any, Any, T]) -> T:
    """A step that gives a new pod its sandbox. Another pod may do better if this one failed, but not if it refused."""
    try:
        return await step
    except Problem as problem:
        if problem.details.status == 410 or problem.details.type == CUT_OFF:
            raise PodLost("It stopped as it was given the sandbox.") from None
        raise


async def _copy_files(parent: PodSandbox, twin: PodSandbox) -> None:
    """The bytes pass through the gateway, so that no pod has to trust or reach another."""
    forking = Principal(twin.info.owner, TokenRole.ADMIN)  # The route has checked that it may use the parent.
    try:
        async with parent.request("GET", f"/v1/worker/archive?twin={twin.info.id}", forking) as archive:
            await require_success(archive)
            async with twin.request("PUT", "/v1/worker/archive", body=archive.content.iter_any()) as response:
                await require_success(response)
    except Problem as problem:
        if problem.details.type != CUT_OFF:
            raise
        raise Problem(503, "One of the two pods failed while the files were copied, so no fork was made.") from None


def _is_past_its_time(info: SandboxInfo) -> bool:
    return info.expires is not None and time.time() >= info.expires
