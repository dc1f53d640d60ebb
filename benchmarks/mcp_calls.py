"""bash through `sandbox mcp` on stdio, against an empty tool on the same SDK. The target is at most 2 ms more.

Usage: python benchmarks/mcp_calls.py [ROUNDS]. The official client makes every call.
"""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

from mcp import Client, StdioServerParameters

SANDBOX = str(Path(sys.executable).with_name("sandbox"))
WARM_UP = 20
EMPTY_SERVER = """
import asyncio
import mcp_types as types
from mcp.server import Server
from mcp.server.stdio import stdio_server

async def list_tools(context, params):
    return types.ListToolsResult(tools=[types.Tool(name="bash", input_schema={"type": "object"})])

async def call_tool(context, params):
    return types.CallToolResult(content=[types.TextContent(text="hi\\n")])

async def main():
    server = Server("empty", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())

asyncio.run(main())
"""


async def milliseconds(client):
    start = time.perf_counter()
    if client is None:
        text = subprocess.run(["bash", "-c", "echo hi"], capture_output=True, text=True).stdout
    else:
        text = (await client.call_tool("bash", {"command": "echo hi"})).content[0].text
    elapsed = time.perf_counter() - start
    if text != "hi\n":
        raise SystemExit(f"The call failed: {text}")
    return elapsed * 1000


async def measure(mode, workspace, rounds):
    commands = {"empty tool": [sys.executable, "-c", EMPTY_SERVER]}
    commands |= {f"bash, {backend}": [SANDBOX, "mcp", "--backend", backend] for backend in ("bubblewrap", "docker")}
    async with AsyncExitStack() as stack:
        clients = {}
        for name, (program, *args) in commands.items():
            server = StdioServerParameters(command=program, args=args, cwd=workspace, env=dict(os.environ))
            start = time.perf_counter()
            clients[name] = client = await stack.enter_async_context(Client(server, mode=mode))
            await client.list_tools()
            ready = (time.perf_counter() - start) * 1000
            first = await milliseconds(client)
            print(f"{client.protocol_version}  {name:<18} ready in {ready:5.0f} ms, first call {first:5.1f} ms")
        clients["bare bash, no MCP"] = None
        # Taking turns spreads the machine's noise evenly.
        times = {name: [] for name in clients}
        for _ in range(WARM_UP + rounds):
            for name, client in clients.items():
                times[name].append(await milliseconds(client))
    # On a busy machine, the fastest twentieth is the nearer to a quiet one.
    cuts = {name: statistics.quantiles(taken[WARM_UP:], n=20) for name, taken in times.items()}
    for name, cut in cuts.items():
        figures = [
            f"{label} {cut[at]:5.2f} ms ({cut[at] - cuts['empty tool'][at]:+.2f})"
            for label, at in (("median", 9), ("5th percentile", 0))
        ]
        print(f"{'':12}{name:<18} {', '.join(figures)}")


def main(rounds=300):
    with tempfile.TemporaryDirectory() as folder:
        workspace = Path(folder, "project")
        workspace.mkdir()
        os.environ.update(XDG_STATE_HOME=f"{folder}/state", XDG_CONFIG_HOME=f"{folder}/config")
        for mode in ("legacy", "auto"):
            asyncio.run(measure(mode, workspace, rounds))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
