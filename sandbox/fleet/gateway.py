"""Puts `sandbox gateway` together: the application of `sandbox serve`, with its sandboxes in pods."""

from __future__ import annotations

from fastapi import FastAPI
from prometheus_client import Gauge
from starlette.middleware import Middleware

from sandbox.fleet.forwarding import ForwardingMiddleware, run_mcp_tool
from sandbox.fleet.pod_sandboxes import PodSandboxes
from sandbox.server.assembly import service_app
from sandbox.server.authentication import RequestLimits


def gateway_app(sandboxes: PodSandboxes, limits: RequestLimits) -> FastAPI:
    forwarding = Middleware(ForwardingMiddleware, sandboxes=sandboxes)
    app = service_app(sandboxes, limits, run_mcp_tool, [forwarding], sandboxes.running)
    gauges = {
        "sandbox_pods_warm": ("Pods that are ready in a pool.", sandboxes.pods.count_warm),
        "sandbox_sandboxes_lost": ("Sandboxes whose pod is gone.", lambda: sum(s.lost for s in sandboxes.hosted())),
    }
    for name, (meaning, measure) in gauges.items():
        Gauge(name, meaning, registry=app.state.metrics.registry).set_function(measure)
    return app
