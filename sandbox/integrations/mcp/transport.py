"""Two descriptors as the SDK's streams of messages, on the event loop.

The SDK's own transport passes each call through three threads and two tasks, and no signal can end the thread that
reads. The descriptors stay in blocking mode, since the client's shell may share them.
"""

from __future__ import annotations

import asyncio
import json
import os
import select
import selectors
from collections.abc import Callable
from io import StringIO

import anyio
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp.server.stdio import stdio_server
from mcp.shared.message import SessionMessage
from mcp_types import INVALID_REQUEST, PARSE_ERROR, ErrorData, JSONRPCError, JSONRPCRequest
from pydantic import ValidationError


def new_loop() -> asyncio.AbstractEventLoop:
    """One that can wait for any descriptor: the usual epoll refuses a file, and /dev/null."""
    return asyncio.SelectorEventLoop(selectors.PollSelector())


class Writer(ObjectSendStream[SessionMessage]):
    def __init__(self, descriptor: int, on_hang_up: Callable[[], object]) -> None:
        self._descriptor, self._on_hang_up = descriptor, on_hang_up
        self._writable = select.poll()
        self._writable.register(descriptor, select.POLLOUT)
        self._unsent = bytearray()
        self._waiting = asyncio.Lock()

    async def send(self, item: SessionMessage) -> None:
        await self.write(item.message.model_dump_json(by_alias=True, exclude_unset=True) + "\n")

    async def write(self, lines: str) -> None:
        """If this is cancelled, the rest goes out ahead of the next message, so no line is ever torn."""
        self._unsent += lines.encode()
        await self._flush()

    async def aclose(self) -> None:
        await self._flush()

    async def _flush(self) -> None:
        async with self._waiting:
            while self._unsent:
                if not self._writable.poll(0):
                    await anyio.wait_writable(self._descriptor)
                try:
                    del self._unsent[: os.write(self._descriptor, self._unsent[: select.PIPE_BUF])]  # More could block.
                except OSError:
                    self._unsent.clear()
                    self._on_hang_up()


class Reader(ObjectReceiveStream[SessionMessage | Exception]):
    def __init__(self, descriptor: int, writer: Writer) -> None:
        self._descriptor, self._writer = descriptor, writer
        self._lines: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._begun: list[bytes] = []
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(descriptor, self._read)

    async def receive(self) -> SessionMessage | Exception:
        if (line := await self._lines.get()) is None:
            self._end()
            raise anyio.EndOfStream
        try:
            return SessionMessage(JSONRPCRequest.model_validate_json(line, by_name=False))
        except ValidationError:
            return await self._other(line.decode(errors="replace"))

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
            self._lines.put_nowait(b"".join([*self._begun, end]))
            self._begun = []
        self._begun.append(rest)

    async def _other(self, line: str) -> SessionMessage | Exception:
        """Whatever is not a sound request is left to the SDK's transport, which knows what needs an error in reply."""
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
