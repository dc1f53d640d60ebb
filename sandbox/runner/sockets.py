"""Byte channels between the host and sockets in the lane.

`listen` sends an `arrived` frame for each connection, and `accept` opens a channel for the oldest. `connect` opens one
to a socket in the lane, and `ports` lists the servers there. A channel's frames are `data`, `ack` and `eof` in both
directions, `close` from the host, and `broken` from the lane when nothing reads there any more.
"""

from __future__ import annotations

import _socket
import errno
import os

from sandbox.runner.loop import Loop, Outbox
from sandbox.runner.protocol import WINDOW

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from sandbox.runner.protocol import Fields

_BACKLOG = 128
_LISTENING = b"0A"
MAX_CHANNELS = 256  # each takes two descriptors, and commands need the rest


class Channels:
    def __init__(self, loop: Loop, send: Callable[..., None]) -> None:
        self.loop, self.send = loop, send
        self.open: dict[int, _ListeningSocket | _ConnectedSocket] = {}

    def receive(self, exchange: int, fields: Fields, payload: bytes) -> None:
        op = fields.get("op")
        if op is None:
            if exchange in self.open:
                self.open[exchange].receive(fields, payload)
            return
        if op == "ports":
            self.send(exchange, {"ports": self.ports_of_commands()})
            return
        if op == "listen":
            listener = self.open[exchange] = _ListeningSocket(self, exchange, fields["address"])
            self.send(exchange, {"opened": listener.address})
            return
        sock = _connect(fields["address"]) if op == "connect" else self._accept(fields["listener"])
        if len(self.open) >= MAX_CHANNELS:
            sock.close()
            raise OSError(errno.EMFILE, "Too many connections at once")
        self.open[exchange] = _ConnectedSocket(self, exchange, sock)
        self.send(exchange, {"opened": True})

    def ports_of_commands(self) -> list[int]:
        """The TCP ports on which anything but the runner listens."""
        own = {each.address for each in self.open.values() if isinstance(each, _ListeningSocket)}
        ports = set()
        for table in ("/proc/net/tcp", "/proc/net/tcp6"):
            try:
                with open(table, "rb") as file:
                    rows = [line.split() for line in file.readlines(1 << 16)]  # listeners come first
            except OSError:
                continue
            ports |= {int(row[1].rpartition(b":")[2], 16) for row in rows if row[3:4] == [_LISTENING]}
        return sorted(ports - own)

    def _accept(self, exchange: int) -> _socket.socket:
        listener = self.open.get(exchange)
        if not isinstance(listener, _ListeningSocket):
            raise OSError(errno.EBADF, "The listener is closed")
        return listener.accept()


class _ListeningSocket:
    """Announces one connection at a time, so that a flood waits in the kernel's backlog."""

    def __init__(self, channels: Channels, exchange: int, address: int | str) -> None:
        self._channels, self._exchange = channels, exchange
        self._path = address if isinstance(address, str) else None
        self._socket = _socket.socket(_socket.AF_UNIX if self._path else _socket.AF_INET)
        try:
            self._socket.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
            self._socket.bind(self._path or ("127.0.0.1", address))
            self._socket.listen(_BACKLOG)
        except OSError:
            self._socket.close()
            raise
        self._socket.setblocking(False)
        self.address = self._path or self._socket.getsockname()[1]
        channels.loop.watch(self._socket.fileno(), self._announce)

    def accept(self) -> _socket.socket:
        self._channels.loop.watch(self._socket.fileno(), self._announce)
        return _socket.socket(fileno=self._socket._accept()[0])  # type: ignore[attr-defined]

    def receive(self, fields: Fields, payload: bytes) -> None:
        self._channels.loop.unwatch(self._socket.fileno())
        self._socket.close()
        del self._channels.open[self._exchange]
        if self._path and os.path.lexists(self._path):
            os.unlink(self._path)

    def _announce(self) -> None:
        self._channels.loop.unwatch(self._socket.fileno())
        self._channels.send(self._exchange, {"arrived": True})


class _ConnectedSocket:
    def __init__(self, channels: Channels, exchange: int, sock: _socket.socket) -> None:
        self._channels, self._loop, self._exchange, self._socket = channels, channels.loop, exchange, sock
        sock.setblocking(False)
        if sock.family != _socket.AF_UNIX:
            sock.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        self._outbox = Outbox(self._loop, os.dup(sock.fileno()), self._written)
        self._window, self._unacknowledged = WINDOW, 0
        self._reading, self._host_is_done = True, False
        self._loop.watch(sock.fileno(), self._read)

    def receive(self, fields: Fields, payload: bytes) -> None:
        if "data" in fields:
            self._unacknowledged += len(payload)
            self._outbox.write(payload)
        elif "ack" in fields:
            self._window += fields["ack"]
            if self._reading:
                self._loop.watch(self._socket.fileno(), self._read)
        elif "eof" in fields:
            self._host_is_done = True
            self._outbox.write(b"")
        elif "close" in fields:
            self._host_is_done = False
            self._loop.unwatch(self._socket.fileno())
            self._socket.close()
            self._outbox.finish()
            del self._channels.open[self._exchange]

    def _read(self) -> None:
        try:
            data = self._socket.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._reading = bool(data)
        self._window -= len(data)
        if not data or self._window <= 0:
            self._loop.unwatch(self._socket.fileno())
        self._channels.send(self._exchange, {"data" if data else "eof": True}, data)

    def _written(self) -> None:
        if self._outbox.broken:
            self._channels.send(self._exchange, {"broken": True})
        elif self._unacknowledged >= WINDOW // 4:
            self._channels.send(self._exchange, {"ack": self._unacknowledged})
            self._unacknowledged = 0
        if self._host_is_done:
            try:
                self._socket.shutdown(_socket.SHUT_WR)
            except OSError:
                return


def _connect(address: int | str) -> _socket.socket:
    """A port is tried on both loopback addresses, because servers told `localhost` differ in which they take."""
    ports = [(_socket.AF_INET, ("127.0.0.1", address)), (_socket.AF_INET6, ("::1", address))]
    errors = []
    for family, where in [(_socket.AF_UNIX, address)] if isinstance(address, str) else ports:
        try:
            sock = _socket.socket(family)
            sock.settimeout(0.1)
            sock.connect(where)
            return sock
        except OSError as error:
            errors.append(error)
    raise errors[0]
