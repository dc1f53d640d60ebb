"""A process can install its providers only once, so each case runs in its own."""

import json
import os
import subprocess
import sys

SCRIPT = """
import json, sys
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sandbox.audit import AuditLog
from sandbox.workspace.repository import Repository
from sandbox.model import *
from sandbox.policy import PolicySource

spans, reader, provider = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(spans))
trace.set_tracer_provider(provider)
metrics.set_meter_provider(MeterProvider([reader]))

log, verdict = AuditLog(Repository(sys.argv[1])), Verdict(Effect.READ_ONLY, Action.ALLOW, "")
with trace.get_tracer("app").start_as_current_span("outer", attributes=json.loads(sys.argv[2])):
    call = Call("id-1", "bash", {"command": "PASSWORD=opensesame false"}, "/", agent="builder")
    log.begin(call, verdict, PolicySource(sys.argv[1]).current())
    log.finish(Result(Status.ERROR, "opensesame!", 1, id="id-1", lane=Lane.READ), None)
data = reader.get_metrics_data()
print(json.dumps([
    {s.name: {**s.attributes, "kind": s.kind.name, "child": bool(s.parent)} for s in spans.get_finished_spans()},
    [[m.name, m.data.data_points[0].explicit_bounds] for m in data.resource_metrics[0].scope_metrics[0].metrics]
    if data else [],
]))
"""


def traced(workspace, setting="", outer=()):
    command = [sys.executable, "-c", SCRIPT, workspace, json.dumps(dict(outer))]
    return json.loads(subprocess.check_output(command, env=os.environ | {"SANDBOX_OTEL": setting}))


def test_a_call_is_a_span_after_the_conventions_with_no_content_and_no_invented_ids(workspace):
    spans, metrics = traced(workspace)
    assert spans["execute_tool bash"] == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "bash",
        "gen_ai.tool.type": "function",
        "gen_ai.agent.name": "builder",
        "error.type": "error",
        "process.exit.code": 1,
        "sandbox.call.id": "id-1",
        "sandbox.effect": "read_only",
        "sandbox.action": "allow",
        "sandbox.status": "error",
        "sandbox.lane": "read",
        "kind": "INTERNAL",
        "child": True,
    }
    bounds = [0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28, 2.56, 5.12, 10.24, 20.48, 40.96, 81.92]
    assert metrics == [["gen_ai.execute_tool.duration", bounds]]


def test_content_is_opt_in_and_redacted(workspace):
    span = traced(workspace, "content")[0]["execute_tool bash"]
    assert span["gen_ai.tool.call.arguments"] == '{"command": "PASSWORD=[redacted] false"}'
    assert span["gen_ai.tool.call.result"] == "[redacted]!"


def test_spans_can_be_switched_off(workspace):
    assert traced(workspace, "off") == [{"outer": {"kind": "INTERNAL", "child": False}}, []]


def test_a_call_that_already_has_a_span_is_not_counted_twice(workspace):
    spans, metrics = traced(workspace, outer={"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "bash"})
    assert (list(spans), spans["outer"]["sandbox.action"], metrics) == (["outer"], "allow", [])
