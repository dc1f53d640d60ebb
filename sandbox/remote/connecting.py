"""`connect` and `connect_async`: a client of `sandbox serve`."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from functools import partial
from ssl import SSLContext
from typing import Any, Generic, Self, TypedDict, TypeVar, Unpack

from sandbox.approval import Answer, AnyApprover, Choice, Request
from sandbox.remote.boxes import AsyncRemoteSandbox, ForkOptions, RemoteSandbox, segment
from sandbox.remote.transport import Transport
from sandbox.remote.wire import Offer, SandboxInfo, WaitingRequest, parsed
from sandbox.remote.wire import RemoteError as RemoteError
from sandbox.worker_threads import in_worker_thread

Remote = TypeVar("Remote", RemoteSandbox, AsyncRemoteSandbox)
Files = Mapping[str, bytes | str]


class OpenOptions(TypedDict, total=False):
    """As for a `Sandbox`. An approver's yes counts only with a token that may approve."""

    approver: AnyApprover | None
    run: str
    agent: str


class CreateOptions(OpenOptions, ForkOptions, total=False):
    policy: str | None
    image: str | None
    workdir: str | None
    restrict: Mapping[str, Any] | None
    """A policy document, which can only tighten."""
    volume: bool
    """In a cluster, whether its files survive its pod."""
    jobs_count_as_use: bool


class _Connected(Generic[Remote]):
    """All that the two share. The private methods block, and `AsyncSandboxClient` runs them in worker threads."""

    _kind: type[Remote]

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def _create(self, files: Files | None, options: CreateOptions) -> Remote:
        body = {name: value for name, value in options.items() if name not in OpenOptions.__annotations__}
        body["files"] = {path: data.encode() if isinstance(data, str) else data for path, data in (files or {}).items()}
        return self._box(self._transport.request("POST", "/sandboxes", body), options)

    def _open(self, id: str, options: OpenOptions) -> Remote:
        return self._box(self._transport.request("GET", f"/sandboxes/{segment(id)}"), options)

    def _box(self, info: object, options: OpenOptions) -> Remote:
        given = options.get("approver"), options.get("run", ""), options.get("agent", "")
        return self._kind(self._transport, parsed(SandboxInfo, info), *given)

    def _sandboxes(self) -> list[SandboxInfo]:
        return parsed(list[SandboxInfo], self._transport.request("GET", "/sandboxes"))

    def _remove(self, id: str) -> None:
        self._transport.request("DELETE", f"/sandboxes/{segment(id)}")

    def _offer(self) -> Offer:
        return parsed(Offer, self._transport.request("GET", "/offer"))

    def _pending(self) -> list[Request]:
        return [each.request for each in parsed(list[WaitingRequest], self._transport.request("GET", "/requests"))]

    def _answer(self, id: str, answer: bool | Choice | Answer) -> None:
        if isinstance(answer, bool):
            answer = Choice.ONCE if answer else Choice.NO
        body = {"answer": answer if isinstance(answer, Answer) else Answer(answer)}
        self._transport.request("POST", f"/requests/{segment(id)}/answer", body)

    def _audit(self, filters: Mapping[str, object]) -> list[dict[str, Any]]:
        calls: list[dict[str, Any]] = self._transport.request("GET", "/audit", query=filters)["calls"]
        return calls


class SandboxClient(_Connected[RemoteSandbox]):
    """Thread-safe. What the server refuses raises `RemoteError`."""

    _kind = RemoteSandbox

    def create(self, files: Files | None = None, **options: Unpack[CreateOptions]) -> RemoteSandbox:
        """A sandbox on a new workspace that has these files, by relative path."""
        return self._create(files, options)

    def open(self, id: str, **options: Unpack[OpenOptions]) -> RemoteSandbox:
        return self._open(id, options)

    def sandboxes(self) -> list[SandboxInfo]:
        """Those that the token may see, oldest first."""
        return self._sandboxes()

    def remove(self, id: str) -> None:
        self._remove(id)

    def offer(self) -> Offer:
        """The policies and images that `create` takes."""
        return self._offer()

    def pending(self) -> list[Request]:
        """The requests that wait for an answer, in the sandboxes that the token may see."""
        return self._pending()

    def answer(self, id: str, answer: bool | Choice | Answer) -> None:
        """It takes effect when the call is resumed. An agent's token may not answer."""
        self._answer(id, answer)

    def audit(self, **filters: object) -> list[dict[str, Any]]:
        """The latest calls on record, newest first. It takes `sandbox`, and the filters of `sandbox audit`."""
        return self._audit(filters)

    def close(self) -> None:
        """Close the connections. The sandboxes stay."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncSandboxClient(_Connected[AsyncRemoteSandbox]):
    """`SandboxClient` for asyncio."""

    _kind = AsyncRemoteSandbox

    async def create(self, files: Files | None = None, **options: Unpack[CreateOptions]) -> AsyncRemoteSandbox:
        return await in_worker_thread(partial(self._create, files, options))

    async def open(self, id: str, **options: Unpack[OpenOptions]) -> AsyncRemoteSandbox:
        return await in_worker_thread(partial(self._open, id, options))

    async def sandboxes(self) -> list[SandboxInfo]:
        return await in_worker_thread(self._sandboxes)

    async def remove(self, id: str) -> None:
        await in_worker_thread(partial(self._remove, id))

    async def offer(self) -> Offer:
        return await in_worker_thread(self._offer)

    async def pending(self) -> list[Request]:
        return await in_worker_thread(self._pending)

    async def answer(self, id: str, answer: bool | Choice | Answer) -> None:
        await in_worker_thread(partial(self._answer, id, answer))

    async def audit(self, **filters: object) -> list[dict[str, Any]]:
        return await in_worker_thread(partial(self._audit, filters))

    async def close(self) -> None:
        self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        """`await connect_async(...)` reads naturally, so it works too."""
        return self.__aenter__().__await__()


def connect(url: str, token: str, *, tls: SSLContext | None = None) -> SandboxClient:
    """A client of `sandbox serve`. Nothing is sent yet. `tls` is for a certificate that the system does not trust."""
    return SandboxClient(Transport(url, token, tls))


def connect_async(url: str, token: str, *, tls: SSLContext | None = None) -> AsyncSandboxClient:
    """As `connect`, for asyncio."""
    return AsyncSandboxClient(Transport(url, token, tls))
