"""The MCP server's handlers: they start calls, report progress, and put the sandbox's questions to the client's user.

Each call runs as a task of its own, a `CallTask`. How its questions reach a person depends on the client:

- Before protocol 2026-07-28, the server sends the form as a request, and the call waits for the response.
- From then on, the form is the *result* of `tools/call`, and the client answers by repeating the call with our key.
  The task stays alive in between, as an `_OpenForm`, so the command never runs twice.
- A client with no forms gets a `pending` result, and its user answers in a terminal.

The task is one `AsyncSandbox.call`, and the form is its approver. A host is asked about while the command runs, so a
split into `prepare` and `finish` would leave the task just as necessary.
"""

from __future__ import annotations

import asyncio
import os
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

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
from sandbox.integrations.mcp.translation import (
    RESUME,
    ResumeArguments,
    approval_form,
    form_answer,
    how_to_answer_in_a_terminal,
    tool_list,
    tool_result,
)
from sandbox.integrations.prompt import SYSTEM_PROMPT, system_prompt
from sandbox.model import Result, Status
from sandbox.text import visible
from sandbox.tools.registry import validate

Context = ServerRequestContext[Any]

Report = Callable[[float, str], Awaitable[None]]
"""Reports progress. It takes the seconds since the call began, and a line to show."""

MAX_OPEN_FORMS = 256
MAX_PROGRESS_LINE = 200
MAX_WATCHED_WAIT = 45.0
"""Seconds to wait for an answer from `sandbox watch`. Many clients give up on a request after a minute."""
MAX_HOST_WAIT = 20.0
"""Seconds for which an open form about a host may hold up a later call."""

_PROGRESS_INTERVAL = 0.5
_HEARTBEAT_INTERVAL = 5.0
"""Seconds between progress reports while there is no new output."""
_FORM_KEY = "approval"
_HELD_UP = "The question was not answered, and later calls were waiting for this one."
_STALE = "That form was already answered, has expired, or belongs to another call. Nothing ran. Make the call again."
_REPLACED = "A later edit of the same file replaced this one before it was answered."
_NOBODY = "This client cannot ask about a host. The user can allow it in the policy, or keep `sandbox watch` running."


def make_server(box: AsyncSandbox, *, elicit: bool = True) -> Server[Any]:
    """The SDK's low-level server, for one user's client.

    The sandbox's own approver answers if it has one. Otherwise the client's user gets a form, or if the client has
    no forms or `elicit` is false, the call waits in the pending queue.
    """
    if RESUME.name in box.tools:
        raise SetupError(f"The MCP server has its own tool named {RESUME.name}. Choose another with @tool(name=...).")
    return server_with(_Handlers(box, elicit), system_prompt(box.policy))


class ToolHandlers(Protocol):
    def lifespan(self, server: Server[Any]) -> AbstractAsyncContextManager[None]: ...

    async def list_tools(self, context: Context, params: object) -> types.ListToolsResult: ...

    async def call_tool(self, context: Context, params: types.CallToolRequestParams) -> HandlerResult: ...


def server_with(handlers: ToolHandlers, instructions: str = SYSTEM_PROMPT) -> Server[Any]:
    server = Server(
        "sandbox",
        version=__version__,
        instructions=instructions,
        lifespan=handlers.lifespan,
        on_list_tools=handlers.list_tools,
    )
    server.add_request_handler("tools/call", types.CallToolRequestParams, handlers.call_tool)
    server.middleware[:] = [
        partial(_if_traced, each) if type(each).__name__ == "OpenTelemetryMiddleware" else each
        for each in server.middleware
    ]
    return server


async def _if_traced(spans: ServerMiddleware[Any], context: Context, call_next: CallNext) -> HandlerResult:
    """Skip the SDK's tracing unless a tracer is set up. Its spans cost time even when nobody collects them."""
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return await call_next(context)
    return await spans(context, call_next)


@dataclass(frozen=True, slots=True)
class _Question:
    """A request that the pipeline waits on, and the future through which it gets the answer."""

    request: Request
    answer: asyncio.Future[Answer]
    """Cancelled once the pipeline no longer waits for it."""

    def reply(self, answer: Answer) -> None:
        if not self.answer.done():
            self.answer.set_result(answer)


class CallTask:
    """A running call. It can outlive the MCP request that began it, so a question never makes it start again."""

    def __init__(self, work: Callable[[CallTask], Coroutine[Any, Any, Result]]) -> None:
        self._started = self._reported = time.monotonic()
        self._tail = self._shown = ""
        self._questions: deque[_Question] = deque()
        self._wake = asyncio.Event()
        self.task = asyncio.create_task(work(self))
        self.task.add_done_callback(lambda _: self._wake.set())

    async def ask(self, request: Request) -> Answer:
        """The approver, for a question that must go back as the request's result."""
        question = _Question(request, asyncio.get_running_loop().create_future())
        self._questions.append(question)
        self._wake.set()
        return await question.answer

    def on_output(self, stream: str, text: str) -> None:
        """Called from another thread. Only the end is kept, so a flood of output costs nothing."""
        self._tail = (self._tail + text[-2 * MAX_PROGRESS_LINE :])[-2 * MAX_PROGRESS_LINE :]

    async def wait(self, report: Report) -> Result | _Question:
        """Wait for the result or for a question. Cancelling this stops the command."""
        loop = asyncio.get_running_loop()
        try:
            while not self.task.done():
                if self._questions:
                    return self._questions.popleft()
                self._wake.clear()
                await self._progress(report)
                tick = loop.call_later(_PROGRESS_INTERVAL, self._wake.set)
                await self._wake.wait()
                tick.cancel()
        except BaseException:
            self.stop()
            raise
        return self.task.result()

    def stop(self) -> None:
        # Only once: a second cancellation would not wait for the command to end.
        if not self.task.cancelling():
            self.task.cancel()

    async def _progress(self, report: Report) -> None:
        now, line = time.monotonic(), "".join(self._tail.rstrip().splitlines()[-1:])[-MAX_PROGRESS_LINE:]
        if now - self._reported >= (_HEARTBEAT_INTERVAL if line == self._shown else _PROGRESS_INTERVAL / 2):
            self._reported, self._shown = now, line
            await report(round(now - self._started, 2), visible(line, one_line=True) or "Working")


@dataclass(frozen=True, slots=True)
class _OpenForm:
    """A question that went back as a result. The client answers by repeating the call."""

    call: tuple[str, dict[str, Any]]
    call_task: CallTask
    question: _Question


class _Handlers:
    def __init__(self, box: AsyncSandbox, elicit: bool) -> None:
        self._box, self._elicit = box, elicit
        self._tasks: set[CallTask] = set()
        self._forms: dict[str, _OpenForm] = {}

    @asynccontextmanager
    async def lifespan(self, server: Server[Any]) -> AsyncIterator[None]:
        try:
            yield
        finally:
            for call_task in self._tasks:
                call_task.stop()
            with anyio.CancelScope(shield=True):
                await asyncio.gather(*(call_task.task for call_task in self._tasks), return_exceptions=True)

    async def list_tools(self, context: Context, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=tool_list(self._box.tools))

    async def call_tool(self, context: Context, params: types.CallToolRequestParams) -> HandlerResult:
        call = params.name, params.arguments or {}
        if params.request_state is None:
            call_task = self._start(context, *call)
        elif (opened := self._forms.get(params.request_state)) and opened.call == call:
            del self._forms[params.request_state]
            call_task, question = opened.call_task, opened.question
            question.reply(form_answer(question.request, (params.input_responses or {}).get(_FORM_KEY)))
        else:
            return tool_result(Result(Status.ERROR, _STALE))
        outcome = await call_task.wait(lambda seconds, line: context.session.report_progress(seconds, None, line))
        if isinstance(outcome, Result):
            return tool_result(outcome, how_to_answer_in_a_terminal(outcome.id, self._box.workspace))
        return self._open_form(_OpenForm(call, call_task, outcome))

    def _start(self, context: Context, name: str, arguments: dict[str, Any]) -> CallTask:
        self._decline_blocking_forms(name, arguments)
        call_task = CallTask(partial(self._run, context, name, arguments))
        self._tasks.add(call_task)
        call_task.task.add_done_callback(lambda _: self._tasks.discard(call_task))
        return call_task

    async def _run(self, context: Context, name: str, arguments: dict[str, Any], call_task: CallTask) -> Result:
        options: Options = {"via": "mcp", "approver": self._approver(context, call_task)}
        if client := context.session.client_params:
            options["agent"] = client.client_info.name
        if context.meta and context.meta.get("progress_token") is not None:
            options["on_output"] = call_task.on_output
        try:
            if name == RESUME.name:
                asked = validate(RESUME, arguments)
                assert isinstance(asked, ResumeArguments)
                return await self._box.resume(asked.id, asked.wait, **options)
            result = await self._box.call(name, arguments, **options)
            if result.status is Status.PENDING and Pending(self._box.workspace).watched():
                return await self._box.resume(result.id, MAX_WATCHED_WAIT, **options)
            return result
        except (ToolError, SandboxError) as error:
            return Result(Status.ERROR, str(error))

    def _approver(self, context: Context, call_task: CallTask) -> AnyApprover:
        if self._box.approver:
            return self._box.approver
        capabilities = context.session.client_capabilities
        modes = capabilities.elicitation if capabilities else None
        if not self._elicit or modes is None or (modes.form is None and modes.url is not None):
            return _queue
        return call_task.ask if context.protocol_version in MODERN_PROTOCOL_VERSIONS else partial(_elicit, context)

    def _open_form(self, opened: _OpenForm) -> types.InputRequiredResult:
        """Send a question as a result. Its state is a random key, so a client can neither forge nor reuse it."""
        state = secrets.token_urlsafe(24)
        self._forms[state] = opened
        if len(self._forms) > MAX_OPEN_FORMS:
            self._forms.pop(next(iter(self._forms))).call_task.stop()
        request = types.ElicitRequest(params=approval_form(opened.question.request))
        return types.InputRequiredResult(input_requests={_FORM_KEY: request}, request_state=state)

    def _decline_blocking_forms(self, name: str, arguments: dict[str, Any]) -> None:
        """Answer no to each open form that would hold up a new call, since a client may drop a form silently.

        An edit that waits holds up the next edit of its file. A command that waits for a host holds up every call.
        """
        path = self._edited_path(self._box.cwd, name, arguments) if self._forms else None
        for opened in self._forms.values():
            question = opened.question
            if question.answer.done():
                continue
            if question.request.host:
                asyncio.get_running_loop().call_later(MAX_HOST_WAIT, question.reply, _automatic_no(_HELD_UP))
            elif path and self._edited_path(question.request.cwd, *opened.call) == path:
                question.reply(_automatic_no(_REPLACED))

    def _edited_path(self, cwd: str, name: str, arguments: dict[str, Any]) -> str | None:
        path = arguments.get("path")
        if name not in ("write_file", "edit_file") or not isinstance(path, str):
            return None
        return self._box.resolve(os.path.join(cwd, os.path.expanduser(path)))


def _automatic_no(why: str) -> Answer:
    """A no that no person gave."""
    return Answer.unanswered(why)


async def _elicit(context: Context, request: Request) -> Answer:
    """Before 2026-07-28, the server sends the form as a request of its own."""
    form = approval_form(request)
    try:
        filled = await context.session.elicit_form(form.message, form.requested_schema, context.request_id)
    except MCPError:
        return await _queue(request)
    return form_answer(request, filled)


async def _queue(request: Request) -> Answer:
    """Leave the call pending. A connection cannot be left pending, so it waits, and only while `sandbox watch` runs."""
    if not request.host:
        return Answer(Choice.LATER, channel="queue")
    pending, withdrawn = Pending(request.workspace), Cancel()
    if not pending.watched():
        return _automatic_no(_NOBODY)
    try:
        return (await asyncio.to_thread(pending.ask, [request], withdrawn, while_watched=True))[0]
    finally:
        withdrawn.cancel()
