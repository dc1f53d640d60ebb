"""The MCP handlers: which calls are in flight, and how each client's user is asked."""

from __future__ import annotations

import asyncio
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio
import mcp_types as types
from mcp import MCPError
from mcp.server import Server, ServerRequestContext
from mcp.server.context import CallNext, HandlerResult, ServerMiddleware
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from opentelemetry import trace

from sandbox import __version__
from sandbox.api import AsyncSandbox, Options
from sandbox.approval import Answer, AnyApprover, Choice, Pending, Request
from sandbox.cancel import Cancel
from sandbox.errors import SandboxError, SetupError, ToolError
from sandbox.integrations.mcp import forms
from sandbox.integrations.mcp.catalogue import RESUME, ResumeArguments, listing, tool_result
from sandbox.integrations.mcp.running import Question, Running
from sandbox.integrations.prompt import SYSTEM_PROMPT
from sandbox.model import Result, Status
from sandbox.tools.registry import validate

Context = ServerRequestContext[Any]

_KEY = "approval"
_MOST_OPEN_FORMS = 256
_WATCHED_WAIT = 45.0
"""Under the minute after which many clients give up on a request."""
HOST_GRACE = 20.0
"""Seconds for which an open form about a host may hold up a later call."""
_HELD_UP = "The question was not answered, and later calls were waiting for this one."
_STALE = "That form was already answered, has expired, or belongs to another call. Nothing ran. Make the call again."
_OVERTAKEN = "A later edit of the same file replaced this one before it was answered."
_NOBODY = "This client cannot ask about a host. The user can allow it in the policy, or keep `sandbox watch` running."


def make_server(box: AsyncSandbox, *, elicit: bool = True) -> Server[Any]:
    """The SDK's low-level server, for one user's client.

    The sandbox's own approver answers if it has one. Otherwise the client's user gets a form, or if the client has
    no forms or `elicit` is false, the call waits in the pending queue.
    """
    if RESUME.name in box.tools:
        raise SetupError(f"The MCP server has its own tool named {RESUME.name}. Choose another with @tool(name=...).")
    calls = _Calls(box, elicit)
    server = Server(
        "sandbox",
        version=__version__,
        instructions=SYSTEM_PROMPT,
        lifespan=calls.lifespan,
        on_list_tools=calls.list_tools,
    )
    server.add_request_handler("tools/call", types.CallToolRequestParams, calls.call_tool)
    server.middleware[:] = [
        partial(_if_traced, each) if type(each).__name__ == "OpenTelemetryMiddleware" else each
        for each in server.middleware
    ]
    return server


async def _if_traced(spans: ServerMiddleware[Any], context: Context, call_next: CallNext) -> HandlerResult:
    """The SDK's spans take their time even when nobody collects them."""
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return await call_next(context)
    return await spans(context, call_next)


@dataclass(frozen=True, slots=True)
class _OpenForm:
    """A question that went back as a result. The client answers by repeating the call."""

    call: tuple[str, dict[str, Any]]
    running: Running
    question: Question


class _Calls:
    def __init__(self, box: AsyncSandbox, elicit: bool) -> None:
        self._box, self._elicit = box, elicit
        self._running: set[Running] = set()
        self._forms: dict[str, _OpenForm] = {}

    @asynccontextmanager
    async def lifespan(self, server: Server[Any]) -> AsyncIterator[None]:
        try:
            yield
        finally:
            for running in self._running:
                running.stop()
            with anyio.CancelScope(shield=True):
                await asyncio.gather(*(running.task for running in self._running), return_exceptions=True)

    async def list_tools(self, context: Context, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=listing(self._box.tools))

    async def call_tool(self, context: Context, params: types.CallToolRequestParams) -> HandlerResult:
        call = params.name, params.arguments or {}
        if params.request_state is None:
            running = self._start(context, *call)
        elif (opened := self._forms.get(params.request_state)) and opened.call == call:
            del self._forms[params.request_state]
            running, question = opened.running, opened.question
            question.settle(forms.answer(question.request, (params.input_responses or {}).get(_KEY)))
        else:
            return tool_result(Result(Status.ERROR, _STALE), self._box.workspace)
        news = await running.next(lambda seconds, line: context.session.report_progress(seconds, None, line))
        if isinstance(news, Result):
            return tool_result(news, self._box.workspace)
        return self._open_form(_OpenForm(call, running, news))

    def _start(self, context: Context, name: str, arguments: dict[str, Any]) -> Running:
        self._overtake(name, arguments)
        running = Running(partial(self._work, context, name, arguments))
        self._running.add(running)
        running.task.add_done_callback(lambda _: self._running.discard(running))
        return running

    async def _work(self, context: Context, name: str, arguments: dict[str, Any], running: Running) -> Result:
        options: Options = {"via": "mcp", "approver": self._approver(context, running)}
        if client := context.session.client_params:
            options["agent"] = client.client_info.name
        if context.meta and context.meta.get("progress_token") is not None:
            options["on_output"] = running.on_output
        try:
            if name == RESUME.name:
                asked = validate(RESUME, arguments)
                assert isinstance(asked, ResumeArguments)
                return await self._box.resume(asked.id, asked.wait, **options)
            result = await self._box.call(name, arguments, **options)
            if result.status is Status.PENDING and Pending(self._box.workspace).watched():
                return await self._box.resume(result.id, _WATCHED_WAIT, **options)
            return result
        except (ToolError, SandboxError) as error:
            return Result(Status.ERROR, str(error))

    def _approver(self, context: Context, running: Running) -> AnyApprover:
        if self._box.approver:
            return self._box.approver
        capabilities = context.session.client_capabilities
        modes = capabilities.elicitation if capabilities else None
        if not self._elicit or modes is None or (modes.form is None and modes.url is not None):
            return _queue
        return running.ask if context.protocol_version in MODERN_PROTOCOL_VERSIONS else partial(_elicit, context)

    def _open_form(self, opened: _OpenForm) -> types.InputRequiredResult:
        """The state is a random key to a call that waits here, so a client can neither forge nor reuse it."""
        state = secrets.token_urlsafe(24)
        self._forms[state] = opened
        if len(self._forms) > _MOST_OPEN_FORMS:
            self._forms.pop(next(iter(self._forms))).running.stop()
        request = types.ElicitRequest(params=forms.form(opened.question.request))
        return types.InputRequiredResult(input_requests={_KEY: request}, request_state=state)

    def _overtake(self, name: str, arguments: dict[str, Any]) -> None:
        """A client may drop a form without a word, so one that would hold up a new call is answered with no.

        An open edit holds up the next of its file. A command that waits for a host holds up every call.
        """
        path = self._edited(self._box.cwd, name, arguments) if self._forms else None
        for opened in self._forms.values():
            question = opened.question
            if question.answer.done():
                continue
            if question.request.host:
                asyncio.get_running_loop().call_later(HOST_GRACE, question.settle, _no(_HELD_UP))
            elif path and self._edited(question.request.cwd, *opened.call) == path:
                question.settle(_no(_OVERTAKEN))

    @staticmethod
    def _edited(cwd: str, name: str, arguments: dict[str, Any]) -> str | None:
        path = arguments.get("path")
        if name not in ("write_file", "edit_file") or not isinstance(path, str) or "\0" in path:
            return None
        return os.path.realpath(os.path.join(cwd, os.path.expanduser(path)))


def _no(why: str) -> Answer:
    """A no that no person gave."""
    return Answer(Choice.NO, why, channel="none")


async def _elicit(context: Context, request: Request) -> Answer:
    """Before 2026-07-28, the server sends the form as a request of its own."""
    form = forms.form(request)
    try:
        filled = await context.session.elicit_form(form.message, form.requested_schema, context.request_id)
    except MCPError:
        return await _queue(request)
    return forms.answer(request, filled)


async def _queue(request: Request) -> Answer:
    """Leave the call pending. A connection cannot be, so it waits only while `sandbox watch` runs."""
    if not request.host:
        return Answer(Choice.LATER, channel="queue")
    pending, withdrawn = Pending(request.workspace), Cancel()
    if not pending.watched():
        return _no(_NOBODY)
    try:
        return (await asyncio.to_thread(pending.ask, [request], withdrawn, while_watched=True))[0]
    finally:
        withdrawn.cancel()
