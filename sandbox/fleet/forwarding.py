"""Passes a sandbox's requests to its pod, and the responses back as they come.

The worker keeps the keys of these requests. So a call goes on while the gateway restarts, and the client's repeat gets
its outcome. The gateway keeps only the keys of its own routes.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from aiohttp import ClientResponse
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from sandbox.errors import SandboxError
from sandbox.fleet.pod_sandbox import PodSandbox, Restarting, body_of, lines_of, loads, refusal, require_success
from sandbox.fleet.pod_sandboxes import PodSandboxes, answer_in_time
from sandbox.integrations.mcp.translation import RESUME, ResumeArguments
from sandbox.model import Result, Status
from sandbox.remote.boxes import segment
from sandbox.remote.wire import CUT_OFF, IDEMPOTENCY_KEY, STREAM, dumps, parsed
from sandbox.server import call_routes, review, sandbox_routes
from sandbox.server.app import as_problem
from sandbox.server.authentication import RoleCheck
from sandbox.server.mcp_endpoint import STANDING
from sandbox.server.responses import Problem
from sandbox.server.review.inbox import inbox_of
from sandbox.server.tokens import Principal
from sandbox.tools.registry import validate
from sandbox.worker_threads import in_worker_thread

_ROUTES = [
    route
    for router in (call_routes.router, sandbox_routes.router, *review.routers)
    for route in router.routes
    if isinstance(route, APIRoute)
    and ("/{id}/" in route.path or route.name in ("answer_question", "cancel_request"))
    and not route.path.endswith("/fork")
]
"""All that act inside one sandbox. A fork needs a second pod, so the gateway serves it."""

_REQUEST_HEADERS = ("Accept", "Content-Type", IDEMPOTENCY_KEY)
_RESPONSE_HEADERS = ("Content-Disposition", "Idempotent-Replayed", "Retry-After")
_MEDIA_TYPES = ("application/json", "application/problem+json", "application/octet-stream")
"""No other is passed on, since a page that came from a pod would run with the origin of the approvers' own."""
_REMEMBERED_KEYS = 65536
_RECORDS_LAG, _FLUSHED_WITHIN = 2.0, 2.0
"""Seconds by which a worker may be late with a read's records, and for which a search waits for them."""

Key = tuple[str, str]
"""A token's name, and the key that it sent."""


class ForwardingMiddleware:
    """It stands behind authentication, and before the gateway's own log of keys."""

    def __init__(self, app: ASGIApp, sandboxes: PodSandboxes) -> None:
        self._app, self._sandboxes = app, sandboxes
        self._sent_to: dict[Key, str | None] = {}
        """The sandbox of each request that may still be running. None for a cancellation that overtook its request."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if "principal" not in scope:
            return await self._app(scope, receive, send)
        for route in _ROUTES:
            if (found := route.path_regex.match(scope["path"])) and scope["method"] in (route.methods or ()):
                scope["route"] = route
                return await self._forward(_Relay(Request(scope, receive), send), route, found.groupdict())
        if scope["path"].startswith("/v1/audit"):
            await self._flush_logs(Request(scope))
        return await self._app(scope, receive, send)

    async def _forward(self, relay: _Relay, route: APIRoute, named: Mapping[str, str]) -> None:
        request = relay.request
        try:
            for dependency in route.dependant.dependencies:
                if isinstance(dependency.call, RoleCheck):
                    await dependency.call(request)
            body = await request.body()
            if (sandbox := await self._addressee(request, route, named)) is None:
                return await relay.respond(Response(status_code=204))
            key = await self._note_key(request, sandbox)
            self._sandboxes.require_running()
            if await relay.pass_on(sandbox, body) and key:
                self._sent_to.pop(key, None)
        except (Problem, HTTPException, SandboxError) as error:
            await relay.refuse(as_problem(error))
        except ClientDisconnect:
            pass

    async def _addressee(self, request: Request, route: APIRoute, named: Mapping[str, str]) -> PodSandbox | None:
        """None for the cancellation of a request that has not come yet."""
        principal: Principal = request.scope["principal"]
        if route.name == "answer_request":
            inbox, visible = await inbox_of(request), self._sandboxes.visible_to(principal)
            id = (await in_worker_thread(lambda: inbox.find(visible, named["id"]))).workspace.id
        elif route.name == "answer_question":
            id = named["question"].partition("-")[0]
        elif route.name == "cancel_request":
            key = principal.name, named["key"][:200]
            if (id := self._sent_to.get(key) or "") == "" or not self._sandboxes.get(id):
                self._remember(key, None)
                return None
        else:
            id = named["id"]
        return self._sandboxes.hosted_for(id, principal)

    async def _note_key(self, request: Request, sandbox: PodSandbox) -> Key | None:
        if (given := request.headers.get(IDEMPOTENCY_KEY)) is None:
            return None
        principal: Principal = request.scope["principal"]
        key = principal.name, given[:200]
        cancelled = key in self._sent_to and self._sent_to[key] is None
        self._remember(key, sandbox.info.id)
        if cancelled:
            await sandbox.ask(object, "DELETE", f"/v1/operations/{quote(given, safe='')}", by=principal)
        return key

    def _remember(self, key: Key, sandbox: str | None) -> None:
        self._sent_to[key] = sandbox
        if len(self._sent_to) > _REMEMBERED_KEYS:
            del self._sent_to[next(iter(self._sent_to))]

    async def _flush_logs(self, request: Request) -> None:
        """A search then finds the calls that were made just before it."""
        principal, only = request.scope["principal"], request.query_params.get("sandbox")
        flushes = [
            answer_in_time(sandbox.ask(object, "POST", "/v1/worker/flush"), _FLUSHED_WITHIN)
            for sandbox in self._sandboxes.hosted()
            if sandbox.unused_for() < _RECORDS_LAG and sandbox.awake and not sandbox.silent
            if principal.sees(sandbox.info.owner) and only in (None, sandbox.info.id)
        ]
        await asyncio.gather(*flushes)


class _Relay:
    """One request on its way to a worker, and the response on its way back."""

    def __init__(self, request: Request, send: Send) -> None:
        self.request, self._send = request, send
        self._streaming = False
        self._outcome_type = request.scope["route"].response_model

    async def pass_on(self, sandbox: PodSandbox, body: bytes) -> bool:
        """False if the client left first. The worker then sees its own connection close, and does as a server would."""
        leaving = asyncio.timeout(None)

        async def watch() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass
            leaving.reschedule(0)

        watching = asyncio.create_task(watch())
        try:
            async with leaving:
                response = await self._exchange(sandbox, body)
        except TimeoutError:
            return False
        finally:
            watching.cancel()
        await (self.respond(response) if response else self._send({"type": "http.response.body"}))
        return True

    async def respond(self, response: Response) -> None:
        await response(self.request.scope, self.request.receive, self._send)

    async def refuse(self, problem: Problem) -> None:
        if problem.details.type == CUT_OFF and self._outcome_type in (Result, list[Result]):
            self.request.app.state.metrics.count_results(Result(Status.ERROR, "", fault=True))
        if not self._streaming:
            await self.respond(problem.response())
        elif isinstance(problem, Restarting):  # A client asks again if a stream has no last line.
            await self._send({"type": "http.response.body"})
        else:
            await self._send({"type": "http.response.body", "body": dumps({"problem": problem.details}) + b"\n"})

    async def _exchange(self, sandbox: PodSandbox, body: bytes) -> Response | None:
        """The whole response, or None once all of a stream has been passed on."""
        scope, given = self.request.scope, self.request.headers
        target = quote(scope["path"]) + (f"?{quote(query, safe='%&=+')}" if (query := scope["query_string"]) else "")
        headers = {name: given[name] for name in _REQUEST_HEADERS if name in given}
        async with sandbox.request(scope["method"], target, scope["principal"], headers, body or None) as response:
            kept = {name: response.headers[name] for name in _RESPONSE_HEADERS if name in response.headers}
            kept["X-Content-Type-Options"] = "nosniff"
            if response.content_type == STREAM:
                await self._stream(response, kept)
                return None
            content = await body_of(response)
        if response.status == 200 and "Idempotent-Replayed" not in kept:
            self._count(lambda: loads(content))
        media_type = response.content_type if response.content_type in _MEDIA_TYPES else "text/plain"
        return Response(content, response.status, kept, media_type if content or response.status != 204 else None)

    async def _stream(self, response: ClientResponse, headers: dict[str, str]) -> None:
        sent = {**headers, "Content-Type": STREAM, "X-Accel-Buffering": "no"}
        raw = [(name.lower().encode(), value.encode()) for name, value in sent.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})
        self._streaming, lines = True, b""
        async for lines in lines_of(response):
            await self._send({"type": "http.response.body", "body": lines, "more_body": True})
        if "Idempotent-Replayed" not in headers:
            self._count(lambda: loads(lines[lines.rfind(b"\n", 0, -1) + 1 :])["outcome"])

    def _count(self, outcome: Callable[[], object]) -> None:
        if self._outcome_type in (Result, list[Result]):
            with suppress(Problem, SandboxError, KeyError, TypeError):
                self.request.app.state.metrics.count_results(parsed(self._outcome_type, outcome()))


async def run_mcp_tool(
    scope: Scope, name: str, arguments: dict[str, Any], agent: str, on_output: Callable[[str, str], None]
) -> Result:
    """MCP is spoken here, which saves each pod its libraries. The call has no key, so cancelling this stops it."""
    sandbox: PodSandbox = scope["hosted"]
    route, body = "calls", dict[str, object](tool=name, args=arguments)
    if name == RESUME.name:
        asked = validate(RESUME, arguments)
        assert isinstance(asked, ResumeArguments)
        route, body = f"pending/{segment(asked.id)}/resume", {"wait": asked.wait}
    target, data = f"/v1/sandboxes/{sandbox.info.id}/{route}", dumps({**body, "via": "mcp", "agent": agent[:256]})
    headers, event = {"Accept": STREAM, "Content-Type": "application/json"}, {}
    try:
        async with sandbox.request("POST", target, scope["principal"], headers, data) as response:
            await require_success(response)
            async for lines in lines_of(response):
                for event in map(loads, lines.splitlines()):
                    if output := event.get("output"):
                        on_output(output["stream"], output["text"])
    except Problem as problem:
        told = problem.details.detail
        if sandbox.lost and sandbox.info.name == STANDING:  # Its client has no way to create another.
            await in_worker_thread(lambda: scope["app"].state.workspaces.remove(sandbox))
            told += " The next call does so, and starts with no files."
        return Result(Status.ERROR, told, fault=problem.details.status not in range(400, 410))
    if "outcome" not in event:
        raise refusal(event.get("problem"))
    return parsed(Result, event["outcome"])
