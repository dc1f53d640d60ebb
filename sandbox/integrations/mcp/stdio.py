"""The server as a process: from its client's first line to the last container's end."""

from __future__ import annotations

import asyncio
import os
import select
import signal
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import anyio
from mcp.server import Server
from mcp.server.stdio import stdio_server

from sandbox.api import AsyncSandbox
from sandbox.integrations.mcp.server import make_server


def serve(box: AsyncSandbox, *, elicit: bool = True) -> None:
    """Serve on stdin and stdout until the client hangs up or a signal comes. Then stop what runs, and close `box`.

    Meanwhile, whatever this process or its children print goes to stderr.
    """
    box.warm()
    with _wire() as wire:
        asyncio.run(_serve(make_server(box, elicit=elicit), box, wire))


async def _serve(server: Server[Any], box: AsyncSandbox, wire: Any) -> None:
    serving = anyio.CancelScope()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
    async with box:
        try:
            with serving:
                async with stdio_server(wire, wire) as (reader, writer):
                    await server.run(reader, writer, server.create_initialization_options())
        except* ConnectionError:
            pass


class _Wire:
    """Stdin and stdout, on the event loop.

    The SDK's own take three trips to a thread for each call, and no signal can end the thread that reads.
    """

    def __init__(self) -> None:
        self.incoming, self.outgoing = os.dup(0), os.dup(1)
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(self.incoming, select.POLLIN)
        self._writable.register(self.outgoing, select.POLLOUT)

    async def __aiter__(self) -> AsyncIterator[str]:
        begun: list[bytes] = []
        while True:
            if not self._readable.poll(0):
                await anyio.wait_readable(self.incoming)
            if not (chunk := os.read(self.incoming, 1 << 16)):
                return
            *ends, rest = chunk.split(b"\n")
            for end in ends:
                yield b"".join([*begun, end]).decode(errors="replace")
                begun = []
            begun.append(rest)

    async def write(self, text: str) -> None:
        left = memoryview(text.encode())
        while left:
            if not self._writable.poll(0):
                await anyio.wait_writable(self.outgoing)
            left = left[os.write(self.outgoing, left[: select.PIPE_BUF]) :]  # More could block.

    async def flush(self) -> None:
        """Nothing is buffered."""


@contextmanager
def _wire() -> Iterator[_Wire]:
    """Take stdin and stdout for the protocol alone."""
    wire = _Wire()
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    try:
        yield wire
    finally:
        sys.stdout.flush()
        for private, standard in ((wire.incoming, 0), (wire.outgoing, 1)):
            os.dup2(private, standard)
            os.close(private)
