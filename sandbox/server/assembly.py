"""Puts `sandbox serve` together: the sandboxes, the routes, and what runs beside them."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, nullcontext
from typing import Any

from fastapi import FastAPI
from starlette.middleware import Middleware

from sandbox.server import call_routes, mcp_endpoint, metrics, review, sandbox_routes
from sandbox.server.app import create_app
from sandbox.server.authentication import RequestLimits
from sandbox.server.idempotency import IdempotencyMiddleware, RequestLog
from sandbox.server.operations import OpenQuestions
from sandbox.server.sandbox_registry import SandboxRegistry
from sandbox.server.tokens import TokenStore

ROUTERS = (call_routes.router, sandbox_routes.router, mcp_endpoint.router, metrics.router, *review.routers)


def service_app(
    sandboxes: SandboxRegistry[Any],
    limits: RequestLimits,
    run_mcp_tool: mcp_endpoint.RunTool = mcp_endpoint.run_here,
    first: Sequence[Middleware] = (),
    running: Callable[[], AbstractAsyncContextManager[None]] = nullcontext,
) -> FastAPI:
    """The last three are for sandboxes that run elsewhere. `first` sees a request as soon as it has been let in."""
    log = RequestLog(sandboxes.root / "requests.sqlite")

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with closing(log):
            async with running(), app.state.mcp.run():
                yield

    middleware = [*first, Middleware(IdempotencyMiddleware, log=log)]
    app = create_app(sandboxes, TokenStore().authenticate, ROUTERS, limits, lifespan, middleware)
    app.state.request_log, app.state.questions = log, OpenQuestions()
    app.state.mcp = mcp_endpoint.session_manager(limits.body, run_mcp_tool)
    app.state.metrics = metrics.Metrics(sandboxes)
    app.add_middleware(metrics.MetricsMiddleware, metrics=app.state.metrics)
    return app
