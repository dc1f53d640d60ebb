"""The MCP server as a process that talks over stdin and stdout.

It reads and writes the two descriptors on the event loop. The SDK's own transport passes each call through three
threads and two tasks, and no signal can end the thread that reads. The descriptors stay in blocking mode, since the
client's shell may share them.
"""

from __future__ import annotations

import asyncio
import json
import os
import select
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import StringIO
from typing import Any

import anyio
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.shared.message import SessionMessage
from mcp_types import INVALID_REQUEST, PARSE_ERROR, ErrorData, JSONRPCError, JSONRPCRequest
from pydantic import ValidationError

from sandbox.api import AsyncSandbox
from sandbox.fs.system import DeviceSelector
from sandbox.integrations.mcp.handlers import make_server


def serve(box: AsyncSandbox, *, elicit: bool = True) -> None:
    """Serve on stdin and stdout until the client hangs up or a signal comes. Then stop what runs, and close `box`.

    Meanwhile, whatever this process or its children print goes to stderr.
    """
    box.warm()
    with _private_streams() as streams, asyncio.Runner(loop_factory=_new_loop) as runner:
        runner.run(_serve(make_server(box, elicit=elicit), box, *streams))


async def _serve(server: Server[Any], box: AsyncSandbox, incoming: int, outgoing: int) -> None:
    serving = anyio.CancelScope()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
    async with box:
        with serving:
            writer = _MessageWriter(outgoing, serving.cancel)
            await server.run(_MessageReader(incoming, writer), writer, server.create_initialization_options())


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


def _new_loop() -> asyncio.AbstractEventLoop:
    """An event loop that can wait for any descriptor. The usual epoll refuses a regular file, and /dev/null."""
    return asyncio.SelectorEventLoop(DeviceSelector())


class _MessageWriter(ObjectSendStream[SessionMessage]):
    def __init__(self, descriptor: int, on_hang_up: Callable[[], object]) -> None:
        self._descriptor, self._on_hang_up = descriptor, on_hang_up
        self._writable = select.poll()
        self._writable.register(descriptor, select.POLLOUT)
        self._unsent = bytearray()
        self._flush_lock = asyncio.Lock()

    async def send(self, item: SessionMessage) -> None:
        await self.write(item.message.model_dump_json(by_alias=True, exclude_unset=True) + "\n")

    async def write(self, lines: str) -> None:
        """If this is cancelled, the rest goes out ahead of the next message, so no line is ever torn."""
        self._unsent += lines.encode()
        await self._flush()

    async def aclose(self) -> None:
        await self._flush()

    async def _flush(self) -> None:
        async with self._flush_lock:
            while self._unsent:
                if not self._writable.poll(0):
                    await anyio.wait_writable(self._descriptor)
                try:
                    del self._unsent[: os.write(self._descriptor, self._unsent[: select.PIPE_BUF])]  # More could block.
                except OSError:
                    self._unsent.clear()
                    self._on_hang_up()


class _MessageReader(ObjectReceiveStream[SessionMessage | Exception]):
    def __init__(self, descriptor: int, writer: _MessageWriter) -> None:
        self._descriptor, self._writer = descriptor, writer
        self._lines: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._partial_line: list[bytes] = []
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(descriptor, self._read)

    async def receive(self) -> SessionMessage | Exception:
        if (line := await self._lines.get()) is None:
            self._end()
            raise anyio.EndOfStream
        try:
            return SessionMessage(JSONRPCRequest.model_validate_json(line, by_name=False))
        except ValidationError:
            return await self._parse_with_sdk(line.decode(errors="replace"))

    async def aclose(self) -> None:
        self._end()

    def _end(self) -> None:
        self._loop.remove_reader(self._descriptor)
        self._lines.put_nowait(None)

    def _read(self) -> None:
        try:
            chunk = os.read(self._descriptor, 1 << 16)
        except OSError:  # A socket that was reset, or a terminal that has gone.
            chunk = b""
        if not chunk:
            self._end()
            return
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            self._lines.put_nowait(b"".join([*self._partial_line, end]))
            self._partial_line = []
        self._partial_line.append(rest)

    async def _parse_with_sdk(self, line: str) -> SessionMessage | Exception:
        """Hand a line that is no valid request to the SDK's transport, which knows what needs an error in reply."""
        reply = StringIO()
        theirs = stdio_server(anyio.wrap_file(StringIO(f"{line}\n")), anyio.wrap_file(reply))
        async with theirs as (reader, writer), reader, writer:
            message: SessionMessage | Exception = await reader.receive()
        if reply.getvalue():  # A cancellation must not wait for a client that is behind with its reading.
            await self._writer.write(reply.getvalue())
        elif isinstance(message, Exception) and (error := _not_a_message(line)):
            await self._writer.send(SessionMessage(JSONRPCError(jsonrpc="2.0", id=None, error=error)))
        return message


def _not_a_message(line: str) -> ErrorData | None:
    """JSON-RPC's error for a line that is neither blank nor a JSON object. The SDK answers no such line."""
    try:
        if not line.strip() or isinstance(json.loads(line), dict):
            return None
    except (ValueError, RecursionError):
        return ErrorData(code=PARSE_ERROR, message="Parse error")
    return ErrorData(code=INVALID_REQUEST, message="Invalid request")
