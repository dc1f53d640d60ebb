"""Questions that come up while a command runs."""

import asyncio
import sys

import pytest
from mcp_types import ElicitResult

from sandbox.approval import Answer, Pending
from tests.lanes.network.servers import OUTSIDE, Handler, Web

pytestmark = pytest.mark.anyio

FETCH = "bash", {"command": "echo run >> /tmp/runs; sh fetch.sh", "network": True}
IMPATIENT = """
import sys
from sandbox.cli import main
from sandbox.integrations.mcp import handlers
handlers.MAX_HOST_WAIT = 0.1
sys.exit(main())
"""


@pytest.fixture
def web(workspace, monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    server = Web(Handler, OUTSIDE, None)
    server.pages["/"] = b"hello"
    (workspace / "fetch.sh").write_text(f"curl -sS http://{OUTSIDE}:{server.server_port}/")
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def options(tmp_path):
    (tmp_path / "policy.yaml").write_text(f"extends: default\nask: [{{host: {OUTSIDE}}}]\n")
    return "--policy", tmp_path / "policy.yaml"


async def test_a_host_gets_a_form_of_its_own_and_the_command_goes_on(connect, person, web, options):
    async with connect(*options, person=person) as client:
        person.answers = ["once", "once"]
        assert (await client.call_tool(*FETCH)).content[0].text == "hello"
        assert f"connect to {OUTSIDE}" in person.forms[1].message
        assert "later" not in person.forms[1].requested_schema["properties"]["choice"]["enum"]
        person.answers = ["once", "no"]
        assert "refused a connection" in (await client.call_tool(*FETCH)).content[0].text
        assert (await client.call_tool("bash", {"command": "cat /tmp/runs"})).content[0].text == "run\nrun\n"
    assert len(web.seen) == 1


@pytest.mark.parametrize("protocol", ["2026-07-28"])
async def test_a_dropped_form_about_a_host_does_not_hold_up_later_calls(connect, person, web, options):
    command = sys.executable, "-c", IMPATIENT, "mcp", "--backend", "bubblewrap"
    async with connect(*options, person=person, command=command) as client:
        first = await client.session.call_tool(*FETCH, allow_input_required=True)
        once = {"approval": ElicitResult(action="accept", content={"choice": "once"})}
        second = await client.session.call_tool(
            *FETCH, request_state=first.request_state, input_responses=once, allow_input_required=True
        )
        assert OUTSIDE in second.input_requests["approval"].params.message
        assert (await client.call_tool("bash", {"command": "echo next"})).content[0].text == "next\n"
    assert web.seen == []


@pytest.mark.parametrize("protocol", ["2025-11-25"])
async def test_without_forms_a_host_is_asked_about_only_while_someone_watches(
    connect, web, options, workspace, eventually
):
    queue = Pending(str(workspace))

    async def approved_call(client):
        call_id = (await client.call_tool(*FETCH)).meta["sandbox"]["id"]
        queue.answer(call_id, Answer("once"))
        return {"id": call_id}

    async with connect(*options) as client:
        unwatched = await client.call_tool("resume_call", await approved_call(client))
        assert "`sandbox watch`" in unwatched.content[0].text and web.seen == []
        ticket = await approved_call(client)
        with queue.watching():
            watched = asyncio.create_task(client.call_tool("resume_call", ticket))
            await eventually(queue.all)
            queue.answer(queue.all()[0].id, Answer("once"))
            assert (await watched).content[0].text == "hello"
