"""MCP over streamable HTTP. The SDK speaks the protocol; each request brings its own token and sandbox.

No form is ever sent. Whoever holds an agent's token cannot approve, so a call that needs approval is left pending.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from threading import Lock
from typing import Any

import mcp_types as types
from fastapi import APIRouter, Request, Response
from mcp.server import Server
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.context import HandlerResult
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import Receive, Scope, Send

from sandbox.errors import SandboxError, ToolError
from sandbox.integrations.mcp.handlers import CallTask, Context, server_with
from sandbox.integrations.mcp.translation import RESUME, ResumeArguments, tool_list, tool_result
from sandbox.model import Result, Status
from sandbox.remote.wire import CallOptions, NewSandbox
from sandbox.server.authentication import AsAgent
from sandbox.server.hosted import Hosted
from sandbox.server.operations import Operation
from sandbox.server.responses import Problem
from sandbox.server.sandbox_routes import hosted, sandboxes_of
from sandbox.tools.registry import Registry, validate
from sandbox.worker_threads import in_worker_thread

router = APIRouter(include_in_schema=False)

STANDING = "mcp"
"""The name of the sandbox that a token gets at /mcp."""
_METHODS = ["GET", "POST", "DELETE"]
_HOW_TO_ANSWER = "Only an approver can answer, on this server's web page. Tell the user."
_creating: defaultdict[str, Lock] = defaultdict(Lock)
"""By a token's name, since a new sandbox may have to wait for a pod."""

RunTool = Callable[[Scope, str, dict[str, Any], str, Callable[[str, str], None]], Awaitable[Result]]
"""Makes a call on `scope["hosted"]`. It takes the tool, its arguments, the client's name and a receiver of output."""


def session_manager(max_body: int, run_tool: RunTool) -> StreamableHTTPSessionManager:
    return StreamableHTTPSessionManager(server_with(_HttpHandlers(run_tool)), max_request_body_size=max_body)


@router.api_route("/v1/sandboxes/{id}/mcp", methods=_METHODS)
async def mcp_on_sandbox(request: Request, principal: AsAgent, id: str) -> Response:
    return _McpResponse(hosted(request, id, principal))


@router.api_route("/mcp", methods=_METHODS)
async def mcp_on_standing_sandbox(request: Request, principal: AsAgent) -> Response:
    """For a client whose settings cannot change: one sandbox for each token, made when it is first needed."""
    sandboxes = sandboxes_of(request)

    def standing() -> Hosted:
        with _creating[principal.name]:
            named = (each for each in sandboxes.hosted() if each.info.name == STANDING)
            own = next((each for each in named if each.info.owner == principal.name), None)
            return own or sandboxes.create(principal.name, NewSandbox(name=STANDING))

    return _McpResponse(await in_worker_thread(standing))


class _McpResponse(Response):
    def __init__(self, sandbox: Hosted) -> None:
        self._sandbox, self.background = sandbox, None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The SDK keeps a session to the user who opened it.
        user = AuthenticatedUser(AccessToken(token="", client_id=scope["principal"].name, scopes=[]))
        await scope["app"].state.mcp.handle_request({**scope, "user": user, "hosted": self._sandbox}, receive, send)


class _HttpHandlers:
    def __init__(self, run_tool: RunTool) -> None:
        self._run_tool = run_tool

    @asynccontextmanager
    async def lifespan(self, server: Server[Any]) -> AsyncIterator[None]:
        yield

    async def list_tools(self, context: Context, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=tool_list(Registry()))

    async def call_tool(self, context: Context, params: types.CallToolRequestParams) -> HandlerResult:
        call_task = CallTask(lambda task: self._run(context, params.name, params.arguments or {}, task))
        result = await call_task.wait(lambda seconds, line: context.session.report_progress(seconds, None, line))
        assert isinstance(result, Result) and context.request is not None
        context.request.app.state.metrics.count_results(result)
        return tool_result(result, _HOW_TO_ANSWER)

    async def _run(self, context: Context, name: str, arguments: dict[str, Any], call_task: CallTask) -> Result:
        assert context.request is not None
        client = context.session.client_params
        agent = client.client_info.name if client else ""
        try:
            return await self._run_tool(context.request.scope, name, arguments, agent, call_task.on_output)
        except (ToolError, SandboxError, Problem) as error:
            return Result(Status.ERROR, str(error))


async def run_here(
    scope: Scope, name: str, arguments: dict[str, Any], agent: str, on_output: Callable[[str, str], None]
) -> Result:
    """The `RunTool` for a sandbox of this process."""
    sandbox: Hosted = scope["hosted"]
    operation = Operation(scope, sandbox, None)
    options = operation.options(CallOptions(via="mcp"))
    options["on_output"] = on_output
    if agent:
        options["agent"] = agent

    def work() -> Result:
        with sandbox.using(operation.cancel) as box:
            if name != RESUME.name:
                return box.call(name, arguments, **options)
            asked = validate(RESUME, arguments)
            assert isinstance(asked, ResumeArguments)
            return box.resume(asked.id, asked.wait, **options)

    return await in_worker_thread(work, operation.cancel)
