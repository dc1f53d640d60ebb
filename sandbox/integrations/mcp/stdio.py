"""The server as a process: from its client's first line to the last container's end."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
from typing import Any

import anyio
from mcp.server import Server
from mcp.server.stdio import stdio_server

from sandbox.api import AsyncSandbox
from sandbox.integrations.mcp.server import make_server


def serve(box: AsyncSandbox, *, elicit: bool = True) -> None:
    """Serve on stdin and stdout until the client hangs up, then stop what runs and close the sandbox.

    SIGTERM, SIGINT and SIGHUP do the same, and end the process. Meanwhile, whatever else is printed goes to stderr.
    """
    box.warm()
    asyncio.run(_serve(make_server(box, elicit=elicit), box))


async def _serve(server: Server[Any], box: AsyncSandbox) -> None:
    serving = anyio.CancelScope()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
    try:
        async with stdio_server() as (reader, writer):
            try:
                with serving:
                    await server.run(reader, writer, server.create_initialization_options())
            finally:
                with anyio.CancelScope(shield=True):
                    await box.close()
                sys.stdout.flush()  # While it still leads to stderr.
            if serving.cancel_called:
                os._exit(0)  # The SDK reads stdin in a thread that nothing can stop.
    except* BrokenPipeError:
        pass
