"""OpenTelemetry spans and a metric, after the GenAI conventions for `execute_tool`.

They are made from the records, so they are redacted and bounded like them. This module loads only in a process that
has loaded OpenTelemetry itself, and it configures no exporter.
"""

from __future__ import annotations

import json
import os
import time
from dataclasses import dataclass

from opentelemetry import metrics, trace

from sandbox.audit.database import Record, storable
from sandbox.model import Status

_OPERATION = "execute_tool"
_tracer = trace.get_tracer("sandbox")
_duration = metrics.get_meter("sandbox").create_histogram(
    "gen_ai.execute_tool.duration",
    unit="s",
    description="How long a tool call took.",
    explicit_bucket_boundaries_advisory=[0.01 * 2**power for power in range(14)],  # The conventions' 0.01 to 81.92.
)


@dataclass(frozen=True, slots=True)
class Trace:
    span: trace.Span
    ours: bool
    """False if the caller already had a span for this call, which we only add to."""
    labels: dict[str, str]
    content: bool
    started: float

    def answered(self, approval: Record) -> None:
        facts = {f"sandbox.approval.{key}": approval[key] for key in ("choice", "channel", "waited")}
        self.span.add_event("sandbox.approval", facts)

    def end(self, outcome: Record) -> None:
        failed = outcome["status"] not in (Status.OK, Status.PENDING)
        error = {"error.type": "sandbox_fault" if outcome["fault"] else outcome["status"]} if failed else {}
        facts = {
            "sandbox.status": outcome["status"],
            "sandbox.lane": outcome["lane"],
            "process.exit.code": outcome["exit_code"],
            "gen_ai.tool.call.result": outcome["output"]["excerpt"] if self.content else None,
        }
        _set(self.span, facts)
        if self.ours:
            self.span.set_attributes(error)
            if failed:
                self.span.set_status(trace.StatusCode.ERROR)
            self.span.end()
            _duration.record(time.monotonic() - self.started, self.labels | error)


def start_trace(call: Record) -> Trace | None:
    """None if nobody collects spans, or `SANDBOX_OTEL` is `off`."""
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return None
    setting = os.environ.get("SANDBOX_OTEL")
    if setting == "off":
        return None
    tool, verdict = storable(call["tool"]), call["verdict"] or {}
    labels = {"gen_ai.operation.name": _OPERATION, "gen_ai.tool.name": tool, "gen_ai.tool.type": "function"}
    span = trace.get_current_span()
    around = getattr(span, "attributes", None) or {}
    covered = around.get("gen_ai.operation.name") == _OPERATION and around.get("gen_ai.tool.name") == tool
    ours = not (covered and span.is_recording()) or "sandbox.call.id" in around
    if ours:
        span = _tracer.start_span(f"{_OPERATION} {tool}", kind=trace.SpanKind.INTERNAL, attributes=labels)
    facts = {
        "gen_ai.agent.name": call["agent"] or None,
        "gen_ai.conversation.id": call["run"] or None,
        "gen_ai.tool.call.arguments": json.dumps(call["args"]) if setting == "content" else None,
        "sandbox.call.id": call["id"],
        "sandbox.effect": verdict.get("effect"),
        "sandbox.action": verdict.get("action"),
        "sandbox.rule": (verdict.get("rule") or {}).get("text"),
    }
    _set(span, facts)
    return Trace(span, ours, labels, setting == "content", time.monotonic())


def _set(span: trace.Span, facts: Record) -> None:
    for key, value in facts.items():
        if value is not None:
            span.set_attribute(key, storable(value) if isinstance(value, str) else value)
