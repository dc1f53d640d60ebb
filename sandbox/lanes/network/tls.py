"""A TLS connection to the user's proxy."""

from __future__ import annotations

import select
import socket
import ssl
import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from sandbox.lanes.network.relay import SocketEnd

T = TypeVar("T")


def secure(sock: socket.socket, host: str) -> ssl.SSLSocket:
    return ssl.create_default_context().wrap_socket(sock, server_hostname=host)


class TlsPlug(SocketEnd):
    """OpenSSL cannot read and write one connection in two threads at once, so they take turns and wait outside it."""

    def __init__(self, sock: socket.socket, early: bytes = b"") -> None:
        super().__init__(sock, early)
        sock.setblocking(False)
        self._turn = threading.Lock()

    def recv(self) -> bytes:
        return self._patiently(super().recv)

    def sendall(self, data: bytes) -> None:
        while data:
            data = data[self._patiently(partial(self._socket.send, data)) :]

    def _patiently(self, step: Callable[[], T]) -> T:
        while True:
            waiting = select.poll()
            try:
                with self._turn:
                    return step()
            except ssl.SSLWantReadError:
                waiting.register(self._socket, select.POLLIN)
            except ssl.SSLWantWriteError:
                waiting.register(self._socket, select.POLLOUT)
            waiting.poll(1000)  # the other thread may take in what this one waits for
