"""The server as a process: from its client's first line to the last container's end."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import anyio
from mcp.server import Server

from sandbox.api import AsyncSandbox
from sandbox.integrations.mcp.server import make_server
from sandbox.integrations.mcp.transport import Reader, Writer, new_loop


def serve(box: AsyncSandbox, *, elicit: bool = True) -> None:
    """Serve on stdin and stdout until the client hangs up or a signal comes. Then stop what runs, and close `box`.

    Meanwhile, whatever this process or its children print goes to stderr.
    """
    box.warm()
    with _private_streams() as streams, asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(_serve(make_server(box, elicit=elicit), box, *streams))


async def _serve(server: Server[Any], box: AsyncSandbox, incoming: int, outgoing: int) -> None:
    serving = anyio.CancelScope()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
    async with box:
        with serving:
            writer = Writer(outgoing, serving.cancel)
            await server.run(Reader(incoming, writer), writer, server.create_initialization_options())


@contextmanager
def _private_streams() -> Iterator[tuple[int, int]]:
    """Take stdin and stdout for the protocol alone."""
    private = os.dup(0), os.dup(1)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    try:
        yield private
    finally:
        sys.stdout.flush()
        for standard, descriptor in enumerate(private):
            os.dup2(descriptor, standard)
            os.close(descriptor)
