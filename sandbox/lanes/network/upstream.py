"""The user's own proxy, as their environment names it, over plain TCP or TLS."""

from __future__ import annotations

import select
import socket
import ssl
import threading
from base64 import b64encode
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from ipaddress import ip_network
from typing import TypeVar
from urllib.parse import unquote_to_bytes, urlsplit

import h11

from sandbox.lanes.network.addresses import Target
from sandbox.lanes.network.relay import CONNECT_TIMEOUT, SocketEnd

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Upstream:
    """Its failures are `OSError`, and never show its password."""

    host: str
    port: int
    tls: bool = False
    headers: tuple[tuple[bytes, bytes], ...] = field(default=(), repr=False)

    @classmethod
    def choose(cls, environ: Mapping[str, str], target: Target, tunnel: bool) -> Upstream | None:
        """None where the user's own programs would connect directly."""
        names = ("https_proxy" if tunnel else "http_proxy", "all_proxy")
        name = next((spelt for name in names for spelt in (name, name.upper()) if environ.get(spelt, "").strip()), None)
        if name is None or is_exempt(target, environ.get("no_proxy") or environ.get("NO_PROXY", "")):
            return None
        url = environ[name].strip()
        with suppress(ValueError):
            split = urlsplit(url if "://" in url else f"http://{url}")
            if split.scheme in ("http", "https") and split.hostname:
                login = unquote_to_bytes(f"{split.username}:{split.password or ''}")
                headers = ((b"Proxy-Authorization", b"Basic " + b64encode(login)),) if split.username else ()
                tls = split.scheme == "https"
                return cls(split.hostname, split.port or (443 if tls else 80), tls, headers)
        raise OSError(f"the user's ${name} is not the URL of an HTTP or HTTPS proxy, and no other kind is supported")

    def connect(self) -> SocketEnd:
        return self._end_of(self._dial())

    def tunnel(self, target: Target) -> SocketEnd:
        peer = h11.Connection(h11.CLIENT)
        request = h11.Request(
            method="CONNECT", target=str(target), headers=[(b"Host", str(target).encode()), *self.headers]
        )
        with ExitStack() as stack:
            sock = stack.enter_context(self._dial())
            sock.sendall((peer.send(request) or b"") + (peer.send(h11.EndOfMessage()) or b""))
            try:
                while not isinstance(response := peer.next_event(), h11.Response):
                    if response is h11.NEED_DATA:
                        peer.receive_data(sock.recv(1 << 16))
            except h11.RemoteProtocolError:
                raise OSError("the user's proxy gave no proper answer") from None
            if response.status_code // 100 != 2:
                raise OSError(f"the user's proxy answered {response.status_code}")
            stack.pop_all()
        return self._end_of(sock, peer.trailing_data[0])

    def _end_of(self, sock: socket.socket, early: bytes = b"") -> SocketEnd:
        return _TlsEnd(sock, early) if self.tls else SocketEnd(sock, early)

    def _dial(self) -> socket.socket:
        try:
            sock = socket.create_connection((self.host, self.port), CONNECT_TIMEOUT)
            return ssl.create_default_context().wrap_socket(sock, server_hostname=self.host) if self.tls else sock
        except (OSError, UnicodeError) as error:
            raise OSError(f"the user's proxy at {self.host}:{self.port} does not answer ({error})") from None


def is_exempt(target: Target, no_proxy: str) -> bool:
    """Entries are `*`, domains with their subdomains, addresses and networks. A host may have a port."""
    for entry in no_proxy.lower().replace(",", " ").split():
        with suppress(ValueError):
            if entry == "*" or (target.address is not None and target.address in ip_network(entry, strict=False)):
                return True
        with suppress(ValueError):
            host, port = Target.parse(entry.lstrip("*."), target.port)
            if port == target.port and f".{target.host}".endswith(f".{host}"):
                return True
    return False


class _TlsEnd(SocketEnd):
    """OpenSSL cannot read and write one connection in two threads at once, so they take turns and wait outside it."""

    def __init__(self, sock: socket.socket, early: bytes = b"") -> None:
        super().__init__(sock, early)
        sock.setblocking(False)
        self._lock = threading.Lock()

    def recv(self) -> bytes:
        return self._when_ready(super().recv)

    def sendall(self, data: bytes) -> None:
        while data:
            data = data[self._when_ready(partial(self._socket.send, data)) :]

    def _when_ready(self, step: Callable[[], _T]) -> _T:
        while True:
            waiting = select.poll()
            try:
                with self._lock:
                    return step()
            except ssl.SSLWantReadError:
                waiting.register(self._socket, select.POLLIN)
            except ssl.SSLWantWriteError:
                waiting.register(self._socket, select.POLLOUT)
            waiting.poll(1000)  # the other thread may take in what this one waits for
