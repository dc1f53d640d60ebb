"""Clients that have no forms."""

import asyncio
import os

import pytest

from sandbox.approval import Answer, Pending

pytestmark = pytest.mark.anyio

WRITE = "write_file", {"path": "a.txt", "content": "a"}


def line_for(command, result):
    [line] = [line for line in result.content[0].text.splitlines() if line.startswith(f"  sandbox {command}")]
    return line


async def test_the_user_types_what_the_result_says_and_the_model_finishes_the_call_once(connect, user, workspace):
    async with connect() as client:
        pending = await client.call_tool("bash", {"command": "echo run >> /tmp/runs; echo line >> a.txt"})
        ticket = {"id": pending.meta["sandbox"]["id"]}
        assert pending.is_error and f'resume_call(id="{ticket["id"]}")' in pending.content[0].text
        early = await client.call_tool("resume_call", ticket | {"wait": 0})
        assert early.meta["sandbox"]["status"] == "pending" and line_for("approve", early)
        assert (await client.call_tool("resume_call", ticket | {"choice": "once"})).is_error
        assert os.listdir(workspace) == []

        finishing = asyncio.create_task(client.call_tool("resume_call", ticket))
        assert "+line" in await asyncio.to_thread(user, line_for("pending", pending))
        await asyncio.to_thread(user, line_for("approve", pending))
        assert (await finishing).meta["sandbox"]["applied"]
        assert "used once" in (await client.call_tool("resume_call", ticket)).content[0].text
        assert (await client.call_tool("bash", {"command": "cat /tmp/runs a.txt"})).content[0].text == "run\nline\n"


@pytest.mark.parametrize("protocol", ["2026-07-28"])
async def test_defer_sends_no_form_and_a_pending_call_outlives_the_server(connect, person, user, workspace):
    async with connect("--defer", person=person) as client:
        pending = await client.call_tool(*WRITE)
    user(line_for("approve", pending).replace("approve", "reject -m 'Not that file'", 1))
    async with connect("--defer", person=person) as client:
        result = await client.call_tool("resume_call", {"id": pending.meta["sandbox"]["id"]})
    assert result.meta["sandbox"]["status"] == "denied" and "Not that file" in result.content[0].text
    assert (person.forms, os.listdir(workspace)) == ([], [])


@pytest.mark.parametrize("protocol", ["2025-11-25"])
async def test_while_someone_watches_the_call_waits_for_their_answer(connect, workspace, eventually):
    queue = Pending(str(workspace))
    async with connect() as client:
        with queue.watching():
            call = asyncio.create_task(client.call_tool(*WRITE))
            await eventually(queue.all)
            queue.answer(queue.all()[0].id, Answer("once"))
            assert (await call).meta["sandbox"]["applied"]
