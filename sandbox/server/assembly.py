"""Puts `sandbox serve` together: the sandboxes, the routes, and what runs beside them."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from fastapi import FastAPI
from starlette.middleware import Middleware

from sandbox.server import call_routes, mcp_endpoint, metrics, review, sandbox_routes
from sandbox.server.app import create_app
from sandbox.server.authentication import RequestLimits
from sandbox.server.idempotency import IdempotencyMiddleware, RequestLog
from sandbox.server.operations import OpenQuestions
from sandbox.server.sandboxes import HostedSandboxes
from sandbox.server.tokens import TokenStore

ROUTERS = (call_routes.router, sandbox_routes.router, mcp_endpoint.router, metrics.router, *review.routers)


def service_app(sandboxes: HostedSandboxes, limits: RequestLimits) -> FastAPI:
    log = RequestLog(sandboxes.root / "requests.sqlite")

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with closing(log):
            async with app.state.mcp.run():
                yield

    middleware = [Middleware(IdempotencyMiddleware, log=log)]
    app = create_app(sandboxes, TokenStore().authenticate, ROUTERS, limits, lifespan, middleware)
    app.state.request_log, app.state.questions = log, OpenQuestions()
    app.state.mcp, app.state.metrics = mcp_endpoint.session_manager(limits.body), metrics.Metrics(sandboxes)
    app.add_middleware(metrics.MetricsMiddleware, metrics=app.state.metrics)
    return app
