"""Prometheus metrics. No label holds an id, a token's name or anything that an agent wrote."""

from __future__ import annotations

import time
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.exposition import generate_latest
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sandbox.approval import Pending
from sandbox.model import Result
from sandbox.server.authentication import AsApprover
from sandbox.server.sandbox_registry import SandboxRegistry

router = APIRouter(tags=["operations"])

_SECONDS = (0.002, 0.005, 0.02, 0.05, 0.2, 0.5, 2, 5, 20, 60, 600)


class Metrics:
    def __init__(self, sandboxes: SandboxRegistry[Any]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Histogram(
            "sandbox_request_seconds", "HTTP requests.", ["route", "status"], buckets=_SECONDS, registry=registry
        )
        self._calls = Counter("sandbox_calls", "Results of calls.", ["status", "lane", "fault"], registry=registry)
        gauges = {
            "sandbox_sandboxes": ("Sandboxes that exist.", lambda: len(sandboxes.hosted())),
            "sandbox_sandboxes_awake": ("Those that may have lanes.", lambda: sum(h.awake for h in sandboxes.hosted())),
            "sandbox_requests_waiting": (
                "Requests that wait for an approver.",
                lambda: sum(len(Pending(workspace.path).unanswered()) for workspace in sandboxes.all()),
            ),
        }
        for name, (meaning, measure) in gauges.items():
            Gauge(name, meaning, registry=registry).set_function(measure)

    def count_results(self, outcome: object) -> None:
        for result in outcome if isinstance(outcome, list) else [outcome]:
            if isinstance(result, Result):
                self._calls.labels(result.status, result.lane or "none", str(result.fault).lower()).inc()


class MetricsMiddleware:
    """It stands before authentication, so that refusals count too. They have the route `none`."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, status = time.monotonic(), 500

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        finally:
            route = getattr(scope.get("route"), "name", "none")
            self._metrics.requests.labels(route, status).observe(time.monotonic() - began)


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(request: Request, principal: AsApprover) -> Response:
    """In Prometheus's text format."""
    return Response(generate_latest(request.app.state.metrics.registry), media_type=CONTENT_TYPE_LATEST)
