"""Byte channels to sockets in a lane, over its stream. A slow reader holds up only its own channel.

Everything here raises `OSError`, as a socket would, also when the lane is gone.
"""

from __future__ import annotations

import errno
import threading
from collections import deque
from contextlib import suppress
from typing import Any

from sandbox.errors import LaneError
from sandbox.lanes import replies
from sandbox.lanes.stream import Exchange, Stream
from sandbox.runner.wire import WINDOW

_PATIENCE = 120.0
_PIECE = 64 << 10


class Channel:
    """One connection. One thread may `recv` while another does `sendall`; any may `close`."""

    def __init__(self, stream: Stream, request: dict[str, Any]) -> None:
        self._exchange, _ = _open(stream, request)
        self._changed = threading.Condition()
        self._pumping = self._ended = self._broken = False
        self._received: deque[bytes] = deque()
        self._window, self._unacknowledged, self._held = WINDOW, 0, 0

    def recv(self) -> bytes:
        """The next bytes, or none once the other side has finished writing or this side has closed."""
        with self._changed:
            while not self._received and not self._ended:
                self._pump()
            data = self._received.popleft() if self._received else b""
            self._held -= len(data)
        self._unacknowledged += len(data)
        if self._unacknowledged >= WINDOW // 4:
            self._exchange.signal({"ack": self._unacknowledged})
            self._unacknowledged = 0
        return data

    def sendall(self, data: bytes) -> None:
        for start in range(0, len(data), _PIECE):
            piece = data[start : start + _PIECE]
            with self._changed:
                while self._window <= 0 and not self._broken:
                    self._pump()
                self._window -= len(piece)
            if not self._broken:
                with suppress(LaneError):
                    self._exchange.send({"data": True}, piece)
                    continue
            raise OSError(errno.EPIPE, "The connection in the lane is closed")

    def shutdown(self) -> None:
        """Say that nothing more will be sent."""
        self._exchange.signal({"eof": True})

    def close(self) -> None:
        """What was sent is still delivered."""
        _close(self._exchange)

    def _pump(self) -> None:
        """Take in one frame, or wait while the other direction's thread does. Called with the condition held."""
        if self._pumping:
            self._changed.wait()
            return
        self._pumping = True
        self._changed.release()
        try:
            fields, payload = self._exchange.receive(3600) or ({}, b"")
        except LaneError:
            fields, payload = {"eof": True, "broken": True}, b""
        finally:
            self._changed.acquire()
            self._pumping = False
            self._changed.notify_all()
        if payload:
            self._received.append(payload)
            self._held += len(payload)
        flooded = self._held > 2 * WINDOW
        self._window += fields["ack"] if isinstance(fields.get("ack"), int) else 0
        self._ended |= "eof" in fields or flooded
        self._broken |= "broken" in fields or flooded


class Listener:
    """A listening socket in the lane, whose connections arrive on the host."""

    def __init__(self, stream: Stream, address: int | str) -> None:
        self._stream = stream
        self._exchange, opened = _open(stream, {"op": "listen", "address": address})
        self.address: int | str = opened if address == 0 and isinstance(opened, int) else address

    def accept(self) -> Channel | None:
        """Wait for the next connection. None once the listener or the lane is closed."""
        with suppress(LaneError):
            while True:
                with suppress(OSError):  # the client gave up, or there are too many
                    if self._exchange.receive(3600):
                        return Channel(self._stream, {"op": "accept", "listener": self._exchange.number})
        return None

    def close(self) -> None:
        _close(self._exchange)


def _open(stream: Stream, request: dict[str, Any]) -> tuple[Exchange, object]:
    exchange = stream.open()
    try:
        exchange.send(request)
        fields, _ = exchange.receive(_PATIENCE) or ({"errno": errno.ETIMEDOUT, "message": "The lane is busy"}, b"")
        replies.raise_error(fields)
    except BaseException as error:
        _close(exchange)
        if isinstance(error, LaneError | ValueError):
            raise OSError(errno.ECONNABORTED, f"The lane is gone: {error}") from None
        raise
    return exchange, fields.get("opened")


def _close(exchange: Exchange) -> None:
    if not exchange.closed:
        exchange.close()
        exchange.signal({"close": True})
