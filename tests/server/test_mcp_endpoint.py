"""MCP over streamable HTTP, with the official client, on the current protocol and the one before it."""

import asyncio
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.support import sleep_marker, sleepers, until

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("mode", ["auto", "legacy"])]


@asynccontextmanager
async def mcp_client(served, path, mode, token="agent", **options):
    async with (
        httpx2.AsyncClient(headers=served.headers(token), trust_env=False, timeout=120) as http,
        Client(streamable_http_client(served.url + path, http_client=http), mode=mode, **options) as client,
    ):
        yield client


async def test_a_call_that_needs_approval_waits_for_an_approver_and_never_gets_a_form(served, create, mode):
    box, forms = create({"a.txt": "one\n"}), []

    async def fill(context, params):
        forms.append(params)

    async with mcp_client(served, f"/v1/sandboxes/{box.id}/mcp", mode, elicitation_callback=fill) as client:
        assert {"bash", "resume_call"} <= {tool.name for tool in (await client.list_tools()).tools}
        assert (await client.call_tool("bash", {"command": "cat a.txt"})).content[0].text == "one\n"
        waiting = await client.call_tool("bash", {"command": "echo two > a.txt"})
        id = waiting.meta["sandbox"]["id"]
        assert (waiting.is_error, "Only an approver" in waiting.content[0].text) == (True, True)
        assert (await client.call_tool("resume_call", {"id": id, "wait": 0})).meta["sandbox"]["status"] == "pending"
        served.client("approver").answer(id, True)
        assert not (await client.call_tool("resume_call", {"id": id})).is_error
    assert (box.download("a.txt"), forms) == (b"two\n", [])
    assert [(call["user"], call["via"]) for call in served.client().audit(id=id)] == [("agent", "http:mcp")]


async def test_each_token_has_one_standing_sandbox(served, create, mode):
    folders = []
    for token in ("agent", "other", "agent"):
        async with mcp_client(served, "/mcp", mode, token) as client:
            folders.append((await client.call_tool("bash", {"command": "pwd"})).content[0].text)
    assert folders[0] == folders[2] != folders[1]


async def test_progress_comes_and_cancelling_stops_the_command(served, create, mode):
    marker, progressed = sleep_marker(), asyncio.Event()

    async def on_progress(progress, total, message):
        if message == "started":
            progressed.set()

    async with mcp_client(served, f"/v1/sandboxes/{create().id}/mcp", mode) as client:
        args = {"command": f"echo started; sleep {marker}", "timeout": 170}
        call = asyncio.create_task(client.call_tool("bash", args, progress_callback=on_progress))
        await progressed.wait()
        await asyncio.to_thread(until, lambda: sleepers(marker))
        call.cancel()
        await asyncio.to_thread(until, lambda: not sleepers(marker))
