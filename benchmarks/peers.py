"""Other ways to run an agent's command. Each gives a function from a command to what it printed.

None reaches the network: servers are on loopback, containers have none, and nothing is pulled.
"""

import os
import secrets
import socket
import subprocess
import sys

from benchmarks.harness import call, process
from sandbox import Sandbox

EMPTY_MCP_SERVER = """
import asyncio
import mcp_types as types
from mcp.server import Server
from mcp.server.stdio import stdio_server

async def list_tools(context, params):
    return types.ListToolsResult(tools=[types.Tool(name="bash", input_schema={"type": "object"})])

async def call_tool(context, params):
    return types.CallToolResult(content=[types.TextContent(text=params.arguments["command"][5:] + "\\n")])

async def main():
    server = Server("empty", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())

asyncio.run(main())
"""


async def mcp_client(bench, workspace, *words):
    """The official client, on a server's stdio."""
    from mcp import Client, StdioServerParameters

    server = StdioServerParameters(command=words[0], args=list(words[1:]), cwd=workspace, env=dict(os.environ))
    client = await bench.stack.enter_async_context(Client(server))
    await client.list_tools()
    return client


async def swe_rex_runtime(bench):
    """Through its HTTP server, as it is deployed, but with no container."""
    from swerex.runtime.remote import RemoteRuntime

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token = secrets.token_hex()
    command = [sys.executable, "-m", "swerex.server", "--host=127.0.0.1", f"--port={port}", f"--auth-token={token}"]
    server = bench.stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
    bench.stack.callback(server.terminate)
    runtime = RemoteRuntime(host="http://127.0.0.1", port=port, auth_token=token)
    await runtime.wait_until_alive()
    return runtime


async def swe_rex(bench):
    """Its `execute`, which is many times faster than its shell session."""
    from swerex.runtime.abstract import Command

    runtime = await swe_rex_runtime(bench)

    async def execute(command):
        return (await runtime.execute(Command(command=["bash", "-c", command]))).stdout

    return execute


def sandlock():
    import sandlock

    box = sandlock.Sandbox(fs_readable=["/usr", "/lib", "/lib64", "/bin", "/etc"])
    return lambda command: box.run(["bash", "-c", command]).stdout.decode()


def codex(workspace):
    """In a network namespace of its own, which adds about a millisecond."""
    from codex_cli_bin import bundled_codex_path

    words = ("unshare", "--map-root-user", "--net", bundled_codex_path(), "sandbox", "--", "bash", "-c")
    return lambda command: process(*words, command, cwd=workspace)


class Docker:
    """Containers of the few symlinks that the Docker backend imports, with the host's /usr mounted."""

    def __init__(self, bench):
        import docker

        with Sandbox(bench.workspace(), backend="docker") as box:
            call(box, "bash", command="true")
        self._stack, self._client = bench.stack, docker.from_env()
        self._stack.callback(self._client.close)
        self._image = self._client.images.list("agent-tool-sandbox-host")[0].id

    def cold_run(self, command):
        return process(
            "docker",
            "run",
            "--rm",
            "--pull=never",
            "--network=none",
            "-v/usr:/usr:ro",
            self._image,
            "bash",
            "-c",
            command,
        )

    def exec_run(self):
        container = self._container()
        return lambda command: container.exec_run(["bash", "-c", command]).output.decode()

    def llm_sandbox(self):
        from llm_sandbox import SandboxSession

        session = self._stack.enter_context(SandboxSession(client=self._client, container_id=self._container().id))
        return lambda command: session.execute_command(f"bash -c '{command}'").stdout

    def _container(self):
        container = self._client.containers.run(
            self._image, ["sleep", "3600"], detach=True, remove=True, network_mode="none", volumes=["/usr:/usr:ro"]
        )
        self._stack.callback(container.remove, force=True)
        return container
