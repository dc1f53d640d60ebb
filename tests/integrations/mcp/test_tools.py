import asyncio
import base64
import os
import sys

import pytest
from mcp_types import Implementation

from sandbox.audit.query.logs import Logs
from sandbox.tools.registry import BUILT_IN_TOOLS

pytestmark = pytest.mark.anyio

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
OWN_SERVER = """
import os
from sandbox import AsyncSandbox, tool
from sandbox.integrations.mcp import serve
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

trace.set_tracer_provider(TracerProvider())

@tool(read_only=True)
def span():
    return trace.get_current_span().name

@tool(read_only=True)
async def noisy():
    print("stray text")
    os.system("echo stray text of a child")
    raise ValueError("caf\\udce9")

serve(AsyncSandbox(backend="bubblewrap", tools=[noisy, span], approver=lambda asked: "ok" in asked.args["path"]))
"""


async def test_tools_are_listed_honestly_and_give_text_images_and_errors(connect, protocol, workspace):
    (workspace / "dot.png").write_bytes(base64.b64decode(PNG))
    (workspace / os.fsdecode(b"caf\xe9")).touch()
    async with connect(client_info=Implementation(name="editor", version="1")) as client:
        assert client.protocol_version == protocol and "preview" in client.instructions
        hints = {tool.name: tool.annotations for tool in (await client.list_tools()).tools}
        assert list(hints) == [*BUILT_IN_TOOLS, "resume_call"]
        changing = {"bash", "write_file", "edit_file", "job_input", "stop_job", "changes", "resume_call"}
        assert {name for name, hint in hints.items() if not hint.read_only_hint} == changing
        assert {name for name, hint in hints.items() if hint.destructive_hint} == changing
        assert {name for name, hint in hints.items() if hint.open_world_hint} == {"bash", "resume_call"}

        hello = await client.call_tool("bash", {"command": "echo hi"})
        assert (hello.content[0].text, hello.is_error, hello.structured_content) == ("hi\n", False, None)
        image = (await client.call_tool("read_file", {"path": "dot.png"})).content[1]
        assert (image.type, image.mime_type, image.data) == ("image", "image/png", PNG)
        assert "caf" in (await client.call_tool("list_directory")).content[0].text

        long = "é" * 1999 + "\n"  # Both ways, many times what a pipe holds.
        assert not (await client.call_tool("write_file", {"path": "/tmp/long", "content": long * 60})).is_error
        assert (await client.call_tool("read_file", {"path": "/tmp/long"})).content[0].text.count(long) == 60

        for name, arguments, status, says in [
            ("bash", {"command": "exit 3"}, "error", "[exit code 3]"),
            ("bash", {"command": "sudo ls"}, "denied", "Denied by the policy"),
            ("bash", {"command": "sleep 30", "timeout": 0.1}, "timeout", "Timed out"),
            ("bash", {"comand": "ls"}, "error", "Did you mean command?"),
            ("reed_file", {}, "error", "Did you mean read_file?"),
            ("resume_call", {}, "error", "id is required"),
            ("resume_call", {"id": "../x"}, "error", "is pending"),
        ]:
            result = await client.call_tool(name, arguments)
            assert (result.is_error, result.meta["sandbox"]["status"]) == (True, status)
            assert says in result.content[0].text
    with Logs.of(str(workspace)) as logs:
        first = next(logs.entries())
    assert (first.id, first.via, first.agent) == (hello.meta["sandbox"]["id"], "mcp", "editor")


async def test_progress_shows_output_and_cancelling_stops_the_command(connect, workspace, sleeper, eventually):
    seen = []

    async def progress(seconds, total, line):
        seen.append((seconds, line))

    async with connect() as client:
        command = f"printf 'first\\nhalf \\033[1mway\\n'; {sleeper.command}"
        call = asyncio.create_task(client.call_tool("bash", {"command": command}, progress_callback=progress))
        await eventually(lambda: any(line == "half \\x1b[1mway" for _, line in seen) and sleeper.running())
        assert (await client.call_tool("bash", {"command": "echo beside"})).content[0].text == "beside\n"
        call.cancel()
        await eventually(lambda: not sleeper.running())
        assert (await client.call_tool("bash", {"command": "echo after"})).content[0].text == "after\n"
    with Logs.of(str(workspace)) as logs:
        assert "cancelled" in " ".join(next(logs.entries()).notes)


@pytest.mark.parametrize("protocol", ["2026-07-28"])
async def test_a_users_own_server_has_their_tools_approver_and_spans_and_may_print(connect, person, workspace):
    noise = []

    async def on_message(message):
        noise.append(message)

    async with connect(command=(sys.executable, "-c", OWN_SERVER), person=person, message_handler=on_message) as client:
        hints = {tool.name: tool.annotations for tool in (await client.list_tools()).tools}
        assert (hints["noisy"].read_only_hint, hints["noisy"].open_world_hint) == (True, True)
        assert (await client.call_tool("noisy")).content[0].text.endswith("caf\\udce9")
        assert (await client.call_tool("span")).content[0].text == "tools/call span"
        for path in ("ok", "other"):
            await client.call_tool("write_file", {"path": path, "content": ""})
    assert (os.listdir(workspace), person.forms, noise) == (["ok"], [], [])
