"""A worker's application: the routes of `sandbox serve` that concern one sandbox, and those of `worker_protocol.py`.

Only the gateway can connect, which the listener sees to. So a request's word for who is asking is taken as it is.
"""

from __future__ import annotations

import asyncio
import io
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from math import inf
from typing import IO, TYPE_CHECKING, cast

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sandbox.cancel import Cancel
from sandbox.fleet.worker import Worker
from sandbox.fleet.worker_protocol import Claim, Introduction, ReplicaState, ReplicaUpdate, parse_authorization
from sandbox.remote.wire import SandboxInfo
from sandbox.server import call_routes, sandbox_routes
from sandbox.server.app import create_app
from sandbox.server.authentication import AsAgent, RequestLimits
from sandbox.server.idempotency import IdempotencyMiddleware
from sandbox.server.operations import CHANNEL, OpenQuestions
from sandbox.server.responses import Problem, WireResponse
from sandbox.server.review import inbox, timeline_routes
from sandbox.server.tokens import Principal
from sandbox.server.workspaces import no_such_sandbox
from sandbox.worker_threads import in_worker_thread

if TYPE_CHECKING:
    from typing_extensions import Buffer

router = APIRouter(prefix="/v1/worker")

_BEFORE_THE_CLAIM = {("GET", "/v1/worker"), ("POST", "/v1/worker/claim"), ("PUT", "/v1/worker/archive")}
_FLUSH_WITHIN = 2.0
_CHUNK, _READ_WITHIN = 256 << 10, 60.0
_NO_LIMITS = RequestLimits(body=1 << 62, rate=inf, open=1 << 62)
"""The gateway has applied them."""


def worker_app(worker: Worker) -> FastAPI:
    shared = (*call_routes.router.routes, *sandbox_routes.router.routes, *timeline_routes.router.routes)
    routes = [route for route in (*shared, *inbox.router.routes) if isinstance(route, APIRoute) and _is_ours(route)]
    middleware = [Middleware(_OneSandbox, worker=worker), Middleware(IdempotencyMiddleware, log=worker.request_log)]
    app = create_app(worker, _principal, [], _NO_LIMITS, None, middleware)
    app.router.routes += [*routes, *router.routes]
    app.state.request_log, app.state.metrics = worker.request_log, None
    app.state.questions = OpenQuestions(lambda: f"{worker.all()[0].id}-")
    return app


def rehearse(app: FastAPI) -> None:
    """Do what libraries put off until their first use, so that the claim and the first call do not wait for it."""
    for model in (Introduction, ReplicaState, ReplicaUpdate, SandboxInfo):
        model.model_rebuild()
    for module in ("encodings.idna", "sandbox.audit.telemetry"):
        with suppress(ImportError):
            import_module(module)

    async def refused_claim() -> None:
        async def receive() -> Message:
            return {"type": "http.request", "body": b"{}"}

        async def send(message: Message) -> None:
            pass

        headers = [(b"authorization", b"Bearer :admin:"), (b"content-type", b"application/json")]
        scope = {"type": "http", "method": "POST", "path": "/v1/worker/claim", "query_string": b"", "headers": headers}
        await app(scope, receive, send)
        await in_worker_thread(tuple)

    asyncio.run(refused_claim())


def _is_ours(route: APIRoute) -> bool:
    """Those that name one sandbox, request or operation. The gateway has the lists, and makes new sandboxes."""
    return "{" in route.path and not route.path.endswith("/fork")


def _principal(token: str) -> Principal | None:
    named = parse_authorization(token)
    return named[1] if named else None


class _OneSandbox:
    """Refuses a request that is meant for another sandbox, and holds a response until the gateway's inbox is current.

    So whoever is told that a call is pending finds its request, and whoever has answered one no longer does.
    """

    def __init__(self, app: ASGIApp, worker: Worker) -> None:
        self._app, self._worker = app, worker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if "principal" not in scope or (scope["method"], scope["path"]) in _BEFORE_THE_CLAIM:
            return await self._app(scope, receive, send)
        named = parse_authorization(Headers(scope=scope)["authorization"].partition(" ")[2])
        assert named
        if self._worker.get(named[0]) is None:
            return await no_such_sandbox(named[0]).response()(scope, receive, send)
        replicator = self._worker.replicator

        async def send_when_current(message: Message) -> None:
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            if (is_last or message.get("status") == 204) and not replicator.is_queue_sent():
                await in_worker_thread(lambda: replicator.flush(_FLUSH_WITHIN))
            await send(message)

        return await self._app(scope, receive, send_when_current)


def _worker(request: Request) -> Worker:
    worker: Worker = request.app.state.workspaces
    return worker


@router.get("")
async def introduce(request: Request) -> Response:
    return WireResponse(_worker(request).introduction())


@router.post("/claim")
async def claim(request: Request, body: Claim) -> Response:
    return WireResponse(await in_worker_thread(lambda: _worker(request).claim(body)), 201)


@router.get("/idle")
async def idle(request: Request) -> Response:
    hosted = _worker(request).hosted
    assert hosted
    return WireResponse(await in_worker_thread(hosted.idle_for))


@router.post("/flush")
async def flush(request: Request) -> Response:
    if not await in_worker_thread(lambda: _worker(request).replicator.flush(_FLUSH_WITHIN)):
        raise Problem(503, "The sandbox's pod cannot get its latest records to the gateway.")
    return Response(status_code=204)


@router.put("/archive")
async def take_archive(request: Request) -> Response:
    with _worker(request).keep_archive() as path, open(path, "wb") as file:
        async for chunk in request.stream():
            file.write(chunk)
    return Response(status_code=204)


@router.get("/archive")
async def give_archive(request: Request, principal: AsAgent, twin: str) -> Response:
    hosted = _worker(request).hosted
    assert hosted

    def export(stream: IO[bytes]) -> None:
        with hosted.using(cancel := Cancel()) as box:
            name = principal.name
            box.export_files(stream, hosted.info.id, twin, user=name, agent=name, via=CHANNEL, cancel=cancel)

    return _WrittenResponse(export)


class _WrittenResponse(Response):
    """Sends what a blocking function writes, as it is written: a copy on disk could fill the pod's storage.

    A failure before the first bytes is an ordinary refusal. A later one breaks the response off.
    """

    def __init__(self, write_all: Callable[[IO[bytes]], None]) -> None:
        self._write_all, self.background = write_all, None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop, held, started = asyncio.get_running_loop(), bytearray(), False

        async def send_held(more: bool) -> None:
            nonlocal started
            if not started:
                started = True
                await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": bytes(held), "more_body": more})
            held.clear()

        class Stream(io.RawIOBase):
            def writable(self) -> bool:
                return True

            def write(self, data: Buffer) -> int:
                held.extend(view := memoryview(data))
                if len(held) >= _CHUNK:
                    asyncio.run_coroutine_threadsafe(asyncio.wait_for(send_held(True), _READ_WITHIN), loop).result()
                return view.nbytes

        await in_worker_thread(lambda: self._write_all(cast("IO[bytes]", Stream())))
        await send_held(False)
