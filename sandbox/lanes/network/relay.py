"""The two ends of a connection, one in a lane and one on the host, and the copying between them.

`near` is the end that connected, and `far` is the one that we opened for it. Each direction has a thread.
"""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from selectors import EVENT_READ, DefaultSelector
from typing import Protocol

from sandbox.lanes.stream import Listener

CONNECT_TIMEOUT = 30.0
"""Seconds for a server to take a connection."""
_TIMEOUT_WITH_MORE_TO_TRY = 4.0


class End(Protocol):
    """A lane's `Channel`, or a `SocketEnd`. Failures are `OSError`, and `close` wakes whoever waits."""

    def recv(self) -> bytes: ...

    def sendall(self, data: bytes) -> None: ...

    def shutdown(self) -> None: ...

    def close(self) -> None: ...


class SocketEnd:
    """A socket of the host's. `early` is what has been read from it already."""

    def __init__(self, sock: socket.socket, early: bytes = b"") -> None:
        sock.settimeout(None)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._socket, self._early = sock, early

    def recv(self) -> bytes:
        early, self._early = self._early, b""
        return early or self._socket.recv(1 << 16)

    def sendall(self, data: bytes) -> None:
        self._socket.sendall(data)

    def shutdown(self) -> None:
        socket.socket.shutdown(self._socket, socket.SHUT_WR)  # a TLS socket's own would stop decrypting

    def close(self) -> None:
        """The descriptor goes with the last reference, so no thread can find its number given to another."""
        with suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def __del__(self) -> None:
        self._socket.close()


def dial(addresses: Iterable[object], port: int) -> socket.socket:
    """Connect to the first of these numeric addresses that answers. No name is looked up."""
    left, errors = [str(address) for address in addresses], []
    while left:
        address = left.pop(0)
        try:
            with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as sock:
                sock.settimeout(_TIMEOUT_WITH_MORE_TO_TRY if left else CONNECT_TIMEOUT)
                sock.connect((address, port))
                return socket.socket(fileno=sock.detach())
        except OSError as error:
            errors.append(error)
    raise errors[0]


def splice(near: End, far: End) -> None:
    """Copy both ways until both sides have finished, or one has failed."""

    def copy(source: End, sink: End) -> None:
        try:
            while data := source.recv():
                try:
                    sink.sendall(data)
                except OSError:  # what the sink said before it went is still to be passed on
                    return
            with suppress(OSError):
                sink.shutdown()
        except OSError:
            sink.close()

    outward = spawn(copy, near, far)
    copy(far, near)
    outward.join()


def spawn(work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name="sandbox-network", daemon=True)
    thread.start()
    return thread


class Acceptor:
    """Serves each connection to a listener in a thread, and cuts them all once it is closed or its lane has ended."""

    def __init__(self, listener: Listener | HostListener, serve: Callable[[End, Acceptor], object]) -> None:
        self.address = listener.address
        self._listener, self._serve = listener, serve
        self._ends: set[End] = set()
        self._closed = False
        spawn(self._accept)

    @classmethod
    def to(cls, listener: Listener | HostListener, connect: Callable[[], End]) -> Acceptor:
        """An acceptor that relays each connection to a new one from `connect`."""

        def serve(near: End, acceptor: Acceptor) -> None:
            with acceptor.holding(connect()) as far:
                splice(near, far)

        return cls(listener, serve)

    @contextmanager
    def holding(self, end: End) -> Iterator[End]:
        """Close `end` after the block, or as soon as the acceptor is closed."""
        self._ends.add(end)
        try:
            with closing(end):
                if self._closed:
                    raise ConnectionAbortedError("The lane has ended")
                yield end
        finally:
            self._ends.discard(end)

    def close(self) -> None:
        self._listener.close()

    def _accept(self) -> None:
        while near := self._listener.accept():
            spawn(self._serve_one, near)
        self._closed = True
        for end in self._ends.copy():
            end.close()

    def _serve_one(self, near: End) -> None:
        with suppress(OSError), self.holding(near):
            self._serve(near, self)


class HostListener:
    """A port on the host's loopback."""

    def __init__(self, port: int) -> None:
        self._socket = socket.create_server(("127.0.0.1", port))
        self.address: int = self._socket.getsockname()[1]
        self._waker, self._woken = socket.socketpair()
        self._gone = threading.Event()

    def accept(self) -> SocketEnd | None:
        self._socket.setblocking(False)
        with DefaultSelector() as selector:
            selector.register(self._socket, EVENT_READ)
            selector.register(self._woken, EVENT_READ)
            while all(key.fileobj is self._socket for key, _ in selector.select()):
                with suppress(OSError):  # the client gave up
                    return SocketEnd(self._socket.accept()[0])
        self._socket.close()
        self._woken.close()
        self._gone.set()
        return None

    def close(self) -> None:
        """The port is free again when this returns."""
        self._waker.close()
        self._gone.wait(CONNECT_TIMEOUT)
