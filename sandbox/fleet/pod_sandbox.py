"""One sandbox of the gateway: sending requests to its worker, and saying what happened when no answer comes.

The gateway sends a request again only if no connection was made, so it never causes a second run. A node that fails
sends nothing at all. The kernel finds that out by probing each connection, which a busy worker's kernel still answers.
"""

from __future__ import annotations

import asyncio
import errno
import json
import logging
import socket
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from ssl import SSLContext
from typing import Any, NamedTuple, TypeVar

import aiohttp
from yarl import URL

from sandbox.errors import SandboxError
from sandbox.fleet.kubernetes_api import Pod
from sandbox.fleet.pods import PodLost, Pods, probing_socket
from sandbox.fleet.replicas import Replicas
from sandbox.fleet.trust import GatewayIdentity, certificate_of
from sandbox.fleet.worker_protocol import Introduction, authorization
from sandbox.remote.wire import CUT_OFF, IDEMPOTENCY_KEY, ProblemDetails, SandboxInfo, dumps, parsed
from sandbox.server.responses import Problem
from sandbox.server.tokens import Principal, TokenRole
from sandbox.server.workspaces import ServedWorkspace
from sandbox.text import size
from sandbox.worker_threads import in_worker_thread

T = TypeVar("T")

GATEWAY = Principal("gateway", TokenRole.ADMIN)
"""In whose name the gateway makes its own requests."""
MAX_RESPONSE = 256 << 20
"""Bytes of a response, or of one line of a stream."""
_RESTARTS_WITHIN = 30.0
"""Seconds for which a request waits for a worker that is starting again."""
_INTRODUCED_WITHIN = 30.0
_KEEP_ALIVE = 60
"""Seconds. A worker closes an unused connection later than this, and so never just as a request is sent."""
_NOT_AGAIN = "It was cut off, may have done part of its work, and was not run again."
_NOT_SENT = "Nothing was sent to it this time, though an earlier try of the same request may have run."


class Restarting(Problem):
    """The gateway is stopping, and the same request to the next one is safe."""

    def __init__(self) -> None:
        super().__init__(503, "The gateway is restarting. Send this again.", {"Retry-After": "1"})


class PodRecord(SandboxInfo):
    """What the gateway stores of a sandbox."""

    pod: str
    certificate: str
    """The worker's own. No other can answer for this sandbox."""


def worker_session(silence: float) -> aiohttp.ClientSession:
    """Its connections fail once a pod's kernel has not answered for `silence` seconds."""

    def new_socket(address: aiohttp.AddrInfoType) -> socket.socket:
        return probing_socket(address[0], silence)

    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE, socket_factory=new_socket),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
    )
    session._retry_connection = False  # It would send a PUT again if its connection broke, and has no option for this.
    return session


class Pinned(NamedTuple):
    """A worker's certificate, and the context for connections that accept no other."""

    certificate: str
    tls: SSLContext


class Fleet:
    """What all of a gateway's sandboxes share, and its first words with a pod that has no sandbox yet."""

    def __init__(
        self, pods: Pods, replicas: Replicas, identity: GatewayIdentity, session: aiohttp.ClientSession
    ) -> None:
        self.pods, self.replicas, self.identity, self.session = pods, replicas, identity, session
        self._pinned: dict[str, Pinned] = {}
        """By the UID of a warm pod."""

    async def pin_ahead(self, pod: Pod) -> None:
        """Two handshakes are a third of a claim, so a warm pod has them while it waits."""
        with suppress(PodLost):
            pinned = await self.pin(pod)
            await self._introduction(pod, pinned.tls)
            if pod.name in self.pods.by_name:
                self._pinned[pod.uid] = pinned

    async def pin(self, pod: Pod) -> Pinned:
        """Raises `PodLost` if the pod does not answer, or another does."""
        if pinned := self._pinned.pop(pod.uid, None):
            return pinned
        certificate = await self._introduction(pod, self.identity.introducing)
        return Pinned(certificate, self.identity.context_for(certificate))

    def forget(self, pod: Pod) -> None:
        self._pinned.pop(pod.uid, None)

    async def _introduction(self, pod: Pod, tls: SSLContext) -> str:
        try:
            async with self.session.get(
                _url(pod, "/v1/worker"),
                headers={"Authorization": authorization("0", GATEWAY)},
                ssl=tls,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(_INTRODUCED_WITHIN),
            ) as response:
                return certificate_of(Introduction.model_validate_json(await body_of(response)), pod.uid)
        except (aiohttp.ClientError, OSError, ValueError, SandboxError, Problem) as error:
            raise PodLost(f"Its worker did not introduce itself: {str(error) or type(error).__name__}") from None


class PodSandbox:
    """Only the event loop's thread uses it, but for reading `info`, `served` and `awake`."""

    def __init__(self, record: PodRecord, served: ServedWorkspace, fleet: Fleet, tls: SSLContext | None) -> None:
        self.record, self.served, self._fleet, self._tls = record, served, fleet, tls
        self.info = SandboxInfo(**{name: getattr(record, name) for name in SandboxInfo.model_fields})
        self.last_use: float | None = None
        """The last that this process knows of."""
        self._known_since = time.monotonic()
        self._lost_since: float | None = None
        self._uses = 0
        self._in_flight: dict[asyncio.Timeout, Problem | None] = {}
        """Each request's means of being cut off, and then why it was."""
        self._cause = ""

    @property
    def awake(self) -> bool:
        return bool((pod := self._pod) and not pod.ended and pod.address)

    @property
    def lost(self) -> bool:
        """Whether its files are gone for good."""
        return not self.info.volume and (self._pod is None or self._pod.ended)

    @property
    def silent(self) -> bool:
        return bool(self._pod and self._fleet.pods.is_silent(self._pod))

    def unused_for(self) -> float:
        return 0 if self._uses else time.monotonic() - (self.last_use or self._known_since)

    def lost_for(self) -> float:
        return time.monotonic() - (self._lost_since or self._known_since) if self.lost else 0

    def describe(self, by_worker: SandboxInfo) -> None:
        """Take the worker's word for where the files are, and for nothing else."""
        where = {"workspace": by_worker.workspace, "workdir": by_worker.workdir}
        self.record, self.info = self.record.model_copy(update=where), self.info.model_copy(update=where)

    @asynccontextmanager
    async def request(
        self,
        method: str,
        target: str,
        principal: Principal = GATEWAY,
        headers: Mapping[str, str] | None = None,
        body: bytes | AsyncIterator[bytes] | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """The worker's response. Raises `Problem` if there is none, or if it breaks off during the block."""
        headers = {**(headers or {}), "Authorization": authorization(self.info.id, principal)}
        cutter, response, is_use = asyncio.timeout(None), None, principal is not GATEWAY
        self._uses += is_use
        try:
            async with cutter:
                self._in_flight[cutter] = None
                response = await self._send(method, target, headers, body)
                yield response
        except (aiohttp.ClientError, OSError) as error:
            why = self._in_flight[cutter]
            if isinstance(why, Restarting) and method != "GET" and IDEMPOTENCY_KEY not in headers:
                why = Problem(503, f"The gateway restarted while this was running. {_NOT_AGAIN}", kind=CUT_OFF)
            if why:
                raise why from None
            logging.getLogger("sandbox").warning("A request to the pod %s was cut off: %r", self.record.pod, error)
            await self._note_failure(error)
            raise self._cut_off(_is_silence(error)) from None
        finally:
            del self._in_flight[cutter]
            if response is not None:
                response.release()  # One that was not read to its end is closed, by which the worker knows.
            if is_use:
                self._uses -= 1
                self.last_use = time.monotonic()

    async def ask(self, kind: type[T], method: str, target: str, body: object = None, by: Principal = GATEWAY) -> T:
        """One exchange of JSON. What the worker refuses raises `Problem`."""
        headers, data = {"Content-Type": "application/json"}, None if body is None else dumps(body)
        async with self.request(method, target, by, headers, data) as response:
            await require_success(response)
            return parsed(kind, loads(await body_of(response) or b"null"))

    def cut_requests(self, why: Problem) -> None:
        for cutter, earlier in self._in_flight.items():
            if earlier is None:
                self._in_flight[cutter] = why
                cutter.reschedule(0)

    def pod_changed(self, before: Pod, now: Pod | None) -> bool:
        """Whether its worker has stopped. One that is only not ready may still answer, which its connections show."""
        self._cause = (now or before).trouble or self._cause
        if now and now.uid == before.uid and not now.ended:
            return before.ready and not now.ready
        if not before.ended:
            self._lost_since = time.monotonic()
            self.cut_requests(self._cut_off(self.silent))
        return not before.ended

    @property
    def _pod(self) -> Pod | None:
        return self._fleet.pods.by_name.get(self.record.pod)

    async def _send(self, method: str, target: str, headers: Mapping[str, str], body: Any) -> aiohttp.ClientResponse:
        deadline = time.monotonic() + _RESTARTS_WITHIN
        self._tls = self._tls or self._fleet.identity.context_for(self.record.certificate)
        while not self.lost:
            pod, why = self._pod, "Kubernetes has yet to start it again"
            if pod and pod.address and not pod.ended:
                try:
                    response = await self._fleet.session.request(
                        method, _url(pod, target), headers=headers, data=body, ssl=self._tls, allow_redirects=False
                    )
                    self._fleet.pods.note_answer(pod)
                    return response
                except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
                    why = "its worker does not answer"
                    if _is_silence(error):
                        await self._note_failure(error)
            if self.silent:
                why, deadline = "its node does not answer", 0
            if time.monotonic() >= deadline:
                raise Problem(503, f"The sandbox's pod cannot be reached: {why}. {_NOT_SENT} {self._outlook}")
            await asyncio.sleep(0.1)
        raise Problem(410, f"The sandbox's pod was lost{self._because}. {self._outlook}")

    async def _note_failure(self, error: Exception) -> None:
        if _is_silence(error) and self._pod:
            self._fleet.pods.note_silence(self._pod)
        await in_worker_thread(lambda: self._fleet.replicas.interrupted(self.info.id))

    def _cut_off(self, by_silence: bool) -> Problem:
        what = "node stopped answering" if by_silence else "pod was lost" if self.lost else "worker stopped"
        told = f"The sandbox's {what} while this was running{self._because}. {_NOT_AGAIN} {self._outlook}"
        return Problem(503, told, kind=CUT_OFF)

    @property
    def _because(self) -> str:
        return f" ({self._cause.rstrip('.')[-500:]})" if self._cause and self.lost else ""

    @property
    def _outlook(self) -> str:
        if self.info.volume:
            return "Its files are on a volume, and it goes on once Kubernetes has its pod running again."
        if self.lost:
            return "Its files are gone, and its audit log stays. Create another sandbox."
        return "If the pod does not come back, its files are gone."


async def body_of(response: aiohttp.ClientResponse) -> bytes:
    content = bytearray()
    async for chunk in response.content.iter_any():
        content += chunk
        _require_within_limit(content)
    return bytes(content)


async def lines_of(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """A stream in pieces that each end with a line, so that another line can follow if it breaks off."""
    held = bytearray()
    async for chunk in response.content.iter_any():
        held += chunk
        _require_within_limit(held)
        if b"\n" in chunk:
            end = held.rindex(b"\n") + 1
            yield bytes(held[:end])
            del held[:end]


async def require_success(response: aiohttp.ClientResponse) -> None:
    if response.status >= 300:
        raise refusal(loads(await body_of(response)))


def refusal(details: object) -> Problem:
    """A worker's problem as the gateway's own."""
    read = parsed(ProblemDetails, details)
    return Problem(read.status, read.detail, kind=read.type)


def loads(content: bytes) -> Any:
    with suppress(ValueError):
        return json.loads(content)
    raise Problem(502, "The sandbox's worker gave an answer that cannot be read.")


def _require_within_limit(content: bytearray) -> None:
    if len(content) > MAX_RESPONSE:
        raise Problem(
            502, f"The request ran, but its answer is over the {size(MAX_RESPONSE)} that the gateway carries."
        )


def _url(pod: Pod, target: str) -> URL:
    assert pod.address
    host, port = pod.address
    return URL(f"https://{f'[{host}]' if ':' in host else host}:{port}{target}", encoded=True)


def _is_silence(error: BaseException | None) -> bool:
    """Whether nothing answered, not even to refuse."""
    if error is None:
        return False
    unanswered = getattr(error, "errno", None) in (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)
    return unanswered or isinstance(error, TimeoutError) or _is_silence(error.__cause__)
