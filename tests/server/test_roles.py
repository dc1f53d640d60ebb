"""Every route, with every role and with another agent's sandbox."""

import re

import pytest

from sandbox import Answer, RemoteError
from sandbox.server.assembly import ROUTERS
from tests.support import Person, bash

EVERYONE = "nobody stranger agent other approver admin"
ANY_TOKEN = "agent other approver admin"
AGENTS, APPROVERS = "agent other admin", "approver admin"
OWNER, OWNER_OR_APPROVER = "agent admin", "agent approver admin"
CALL, YES = {"tool": "bash", "args": {"command": "true"}}, {"answer": {"choice": "once"}}
PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}

ROUTES = [
    # The route, who may use it, its status then, and the body. The sandbox is `agent`'s.
    ("GET /health", EVERYONE, 200, None),
    ("GET /", EVERYONE, 200, None),
    ("GET /ui/{name}", EVERYONE, 404, None),
    ("GET /metrics", APPROVERS, 200, None),
    ("GET /v1/openapi.json", ANY_TOKEN, 200, None),
    ("GET /v1/offer", ANY_TOKEN, 200, None),
    ("GET /v1/sandboxes", ANY_TOKEN, 200, None),
    ("POST /v1/sandboxes", AGENTS, 201, {}),
    ("GET /v1/sandboxes/{id}", OWNER_OR_APPROVER, 200, None),
    ("GET /v1/sandboxes/{id}/state", OWNER, 200, None),
    ("GET /v1/sandboxes/{id}/resolved?path=a", OWNER, 200, None),
    ("GET /v1/sandboxes/{id}/file?path=a", OWNER, 200, None),
    ("PUT /v1/sandboxes/{id}/file?path=b", OWNER, 200, {}),
    ("POST /v1/sandboxes/{id}/warm", OWNER, 204, None),
    ("POST /v1/sandboxes/{id}/calls", OWNER, 200, CALL),
    ("POST /v1/sandboxes/{id}/batches", OWNER, 200, {"calls": [CALL]}),
    ("POST /v1/sandboxes/{id}/checks", OWNER, 200, CALL),
    ("POST /v1/sandboxes/{id}/prepared", OWNER, 200, CALL),
    ("POST /v1/sandboxes/{id}/prepared/{prepared}/finish", OWNER, 200, {}),
    ("GET /v1/sandboxes/{id}/pending/{call}", OWNER, 200, None),
    ("POST /v1/sandboxes/{id}/pending/{call}/resume", OWNER, 200, {}),
    ("POST /v1/sandboxes/{id}/undo", OWNER, 200, {}),
    ("POST /v1/sandboxes/{id}/checkpoints", OWNER, 200, {}),
    ("GET /v1/sandboxes/{id}/history", OWNER_OR_APPROVER, 200, None),
    ("GET /v1/sandboxes/{id}/diff?since=mark", OWNER_OR_APPROVER, 200, None),
    ("POST /v1/sandboxes/{id}/rewind", OWNER_OR_APPROVER, 200, {"id": "mark"}),
    ("POST /v1/sandboxes/{id}/jobs/{job}/follow", OWNER, 422, None),
    ("POST /v1/sandboxes/{id}/fork", OWNER, 201, {}),
    ("POST /v1/sandboxes/{id}/close", OWNER, 204, None),
    ("DELETE /v1/sandboxes/{id}", OWNER, 204, None),
    ("POST /v1/questions/{question}/answer", AGENTS, 404, {"answers": []}),
    ("DELETE /v1/operations/{key}", AGENTS, 204, None),
    *((f"{method} /v1/sandboxes/{{id}}/mcp", OWNER, 400, PING) for method in ("GET", "POST", "DELETE")),
    *((f"{method} /mcp", AGENTS, 400, PING) for method in ("GET", "POST", "DELETE")),
    ("GET /v1/requests", ANY_TOKEN, 200, None),
    ("GET /v1/requests?sandbox={id}", OWNER_OR_APPROVER, 200, None),
    ("POST /v1/requests/{call}/answer", APPROVERS, 204, YES),
    ("GET /v1/audit", ANY_TOKEN, 200, None),
    ("GET /v1/audit?sandbox={id}", OWNER_OR_APPROVER, 200, None),
    ("GET /v1/audit/view", APPROVERS, 200, None),
    ("GET /v1/inbox", APPROVERS, 200, None),
    ("GET /v1/inbox/{call}", APPROVERS, 200, None),
    ("GET /v1/workspaces", APPROVERS, 200, None),
    ("GET /v1/workspaces/{id}/timeline", APPROVERS, 200, None),
    ("GET /v1/workspaces/{id}/diff?since=mark", APPROVERS, 200, None),
    ("POST /v1/workspaces/{id}/rewind", APPROVERS, 409, {"to": "nowhere"}),
    ("POST /v1/workspaces/{id}/undo", APPROVERS, 409, {"id": "nothing"}),
]


def shape(route):
    return re.sub(r"\{.*?\}", "{}", route.partition("?")[0])


def test_the_table_has_every_route():
    declared = {f"{method} {route.path}" for router in ROUTERS for route in router.routes for method in route.methods}
    assert {shape(route) for route, *_ in ROUTES} == {*map(shape, declared), "GET /health", "GET /v1/openapi.json"}


def test_each_route_serves_exactly_its_roles(served, create):
    def new_box():
        box = create({"a": ""})
        box.checkpoint("mark")
        return box

    box, found, expected = new_box(), {}, {}
    for route, allowed, status, body in ROUTES:
        for who in EVERYONE.split():
            target = new_box() if route == "DELETE /v1/sandboxes/{id}" else box
            names = {"id": target.id, "job": "1", "question": "x", "key": "x", "name": "x"}
            if "{call}" in route:
                names["call"] = box.call("write_file", {"path": "c", "content": ""}).id
            if "{prepared}" in route:
                names["prepared"] = box.prepare("bash", CALL["args"]).id
            headers = {"Accept": "application/json, text/event-stream"}
            headers |= {"Authorization": "Bearer sbx_guess"} if who == "stranger" else {}
            token = None if who in ("nobody", "stranger") else who
            found[route, who] = served.http(*route.format(**names).split(), token, headers, json=body).status_code
            # To another agent, a sandbox that its owner could use does not exist.
            refusal = 401 if token is None else 404 if who == "other" and "agent" in allowed else 403
            expected[route, who] = status if who in allowed.split() else refusal
    assert found == expected


def test_lists_show_an_agent_only_its_own(served, create):
    ours, theirs = create(), create(token="other")
    calls = {box.id: bash(box, "touch x").id for box in (ours, theirs)}
    for name, seen in (("agent", [ours]), ("other", [theirs]), ("approver", [ours, theirs])):
        client, ids = served.client(name), [calls[box.id] for box in seen]
        assert [info.id for info in client.sandboxes()] == [box.id for box in seen]
        assert [request.id for request in client.pending()] == ids
        assert {call["id"] for call in client.audit()} & set(calls.values()) == set(ids)
    assert ours.resume(calls[theirs.id]).status == "error"


def test_an_approver_can_approve_part_of_a_pending_call_or_give_it_a_hidden_file(served, create):
    box, approver = create({".env": "KEY=marker-1618033988749\n"}), served.client("approver")
    part, asks = bash(box, "touch a b"), bash(box, "# sandbox: files=.env\nwc -l < .env")
    approver.answer(part.id, Answer("once", paths=["b"]))
    approver.answer(asks.id, True)
    assert ([change.path for change in box.resume(part.id).changes], box.resume(asks.id).stdout) == (["b"], "1\n")


def test_an_agent_cannot_approve_by_any_route(served, create):
    box = create()
    waiting, prepared = bash(box, "touch x"), box.prepare("bash", {"command": "touch y"})
    for attempt in (
        lambda: served.client().answer(waiting.id, True),
        lambda: box.finish(prepared, Answer("once", by="approver")),
        lambda: box.call("bash", {"command": "touch z"}, approver=Person(True)),
        lambda: box.call("bash", {"command": "touch z"}, approver=Person("always")),
    ):
        with pytest.raises(RemoteError) as refused:
            attempt()
        assert refused.value.status == 403
    assert served.http("POST", f"/v1/sandboxes/{box.id}/pending/{waiting.id}/resume", json=YES).status_code == 403
    assert box.call("bash", {"command": "touch z"}, approver=Person(False)).status == "denied"
    assert (box.resume(waiting.id).status, list(served.folder_of(box).iterdir())) == ("pending", [])


def test_the_record_has_the_tokens_names_whatever_the_client_says(served, create):
    box = create(agent="a model")
    waiting = bash(box, "touch x")
    assert "An approver can answer" in waiting.output
    served.client("approver").answer(waiting.id, Answer("once", by="somebody else"))
    assert box.resume(waiting.id).applied
    bash(served.client("admin").open(box.id), "true")
    by_admin, by_agent = served.client("approver").audit(sandbox=box.id)
    assert (by_agent["user"], by_agent["agent"], by_agent["via"]) == ("agent", "a model", "http")
    assert [approval["by"] for approval in by_agent["approvals"]] == ["approver"]
    assert by_admin["user"] == "admin"
    with pytest.raises(RemoteError):
        served.client().create(user="admin")
