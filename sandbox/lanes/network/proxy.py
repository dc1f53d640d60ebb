"""The HTTP proxy that a lane's programs use, and the client for the user's own proxy behind it.

`serve` speaks to one connection from a lane. It decides nothing: each request's target goes to a `Router`, which
refuses it, or connects to it directly or through the `Upstream` that the user's environment names.
"""

from __future__ import annotations

import re
import select
import socket
import ssl
import threading
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from ipaddress import ip_network
from typing import TypeVar
from urllib.parse import unquote_to_bytes, urlsplit

import h11

from sandbox.lanes.network.addresses import Target
from sandbox.lanes.network.relay import CONNECT_TIMEOUT, Acceptor, End, SocketEnd, splice

_T = TypeVar("_T")
Headers = list[tuple[bytes, bytes]]

MAX_HEAD = 256 << 10
_URL = re.compile(rb"http://(?:[^/?#]*@)?(?P<authority>[^/?#]*)(?P<path>[^#]*)", re.IGNORECASE)
_FOR_ONE_HOP = frozenset(
    b"connection keep-alive proxy-connection proxy-authorization proxy-authenticate te upgrade expect host".split()
)


class Refused(Exception):
    """Why the client gets no connection, as the client and the model are told."""

    def __init__(self, why: str, status: HTTPStatus = HTTPStatus.FORBIDDEN) -> None:
        super().__init__(why)
        self.status = status


@dataclass(frozen=True, slots=True)
class Route:
    end: End
    upstream: Upstream | None = None
    """Set if `end` is the user's proxy, which takes whole URLs, and not the server."""


Router = Callable[[Target, bool], Route]
"""Connects to a target, for a tunnel or for one plain request, or raises `Refused`."""


class _HttpPeer:
    """One side of an HTTP conversation."""

    def __init__(self, role: type[h11.CLIENT] | type[h11.SERVER], end: End) -> None:
        self.state, self.end = h11.Connection(role, MAX_HEAD), end

    def receive(self) -> object:
        while (event := self.state.next_event()) is h11.NEED_DATA:
            self.state.receive_data(self.end.recv())
        return event

    def send(self, *events: h11.Event) -> None:
        self.end.sendall(b"".join(self.state.send(event) or b"" for event in events))


def serve(near: End, acceptor: Acceptor, route: Router) -> None:
    """Each plain request gets a route and a connection of its own, so keeping this one alive leads nowhere new."""
    client = _HttpPeer(h11.SERVER, near)
    try:
        while isinstance(request := client.receive(), h11.Request):
            if request.method == b"CONNECT":
                _tunnel(client, request, acceptor, route)
            else:
                _forward(client, request, acceptor, route)
            if client.state.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                return
            client.state.start_next_cycle()
    except Refused as refusal:
        _refuse(client, refusal)
    except (h11.ProtocolError, ValueError) as error:
        _refuse(client, Refused(f"The proxy cannot take this request: {error}.", HTTPStatus.BAD_REQUEST))


def _tunnel(client: _HttpPeer, request: h11.Request, acceptor: Acceptor, route: Router) -> None:
    target = Target.parse(request.target.decode("ascii"))
    if not isinstance(client.receive(), h11.EndOfMessage):
        raise ValueError("CONNECT has no body")
    with acceptor.holding(route(target, True).end) as far:
        client.send(h11.Response(status_code=200, reason="Connection established", headers=[]))
        if early := client.state.trailing_data[0]:
            far.sendall(early)
        splice(client.end, far)


def _forward(client: _HttpPeer, request: h11.Request, acceptor: Acceptor, route: Router) -> None:
    url = _URL.match(request.target)
    if not url:
        raise ValueError("it takes http:// URLs, and CONNECT for anything else")
    target = Target.parse(url["authority"].decode("ascii"), 80)
    chosen = route(target, False)
    # The server is told the host that was judged, whatever the client's own header says.
    host, path = str(target).removesuffix(":80").encode(), b"/" + url["path"].removeprefix(b"/")
    headers = [(b"Host", host), *_passed_on(request.headers.raw_items()), (b"Connection", b"close")]
    if chosen.upstream:
        path, headers = b"http://" + host + path, [*headers, *chosen.upstream.headers]
    with acceptor.holding(chosen.end):
        server = _HttpPeer(h11.CLIENT, chosen.end)
        if client.state.they_are_waiting_for_100_continue:
            client.send(h11.InformationalResponse(status_code=100, headers=[]))
        _send_request(client, server, h11.Request(method=request.method, target=path, headers=headers))
        try:
            while not isinstance(response := server.receive(), h11.Response):
                pass
        except (h11.RemoteProtocolError, OSError):
            raise Refused(f"{target} gave no proper HTTP answer.", HTTPStatus.BAD_GATEWAY) from None
        headers = _passed_on(response.headers.raw_items())
        client.send(h11.Response(status_code=response.status_code, reason=response.reason, headers=headers))
        while isinstance(event := server.receive(), h11.Data):
            client.send(event)
        client.send(h11.EndOfMessage())


def _send_request(client: _HttpPeer, server: _HttpPeer, event: h11.Event) -> None:
    """A server may answer and hang up before it has the whole body. Its answer still counts."""
    listening = True
    while True:
        if listening:
            try:
                server.send(event)
            except OSError:
                listening = False
        if isinstance(event, h11.EndOfMessage):
            return
        event = data if isinstance(data := client.receive(), h11.Data) else h11.EndOfMessage()


def _passed_on(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    """A body has one framing, so that the next hop cannot read its end as a further request."""
    kept = [(name, value) for name, value in headers if name.lower() not in _FOR_ONE_HOP]
    chunked = any(name.lower() == b"transfer-encoding" for name, _ in kept)
    return [(name, value) for name, value in kept if not (chunked and name.lower() == b"content-length")]


def _refuse(client: _HttpPeer, refusal: Refused) -> None:
    """Once a response has begun, only the cut connection can say that it failed."""
    body = f"sandbox: {refusal}\n".encode(errors="replace")
    headers = [
        ("Content-Type", "text/plain; charset=utf-8"),
        ("Content-Length", str(len(body))),
        ("Connection", "close"),
    ]
    with suppress(h11.LocalProtocolError):
        client.send(h11.Response(status_code=refusal.status, reason=refusal.status.phrase, headers=headers))
        client.send(h11.Data(data=body), h11.EndOfMessage())


# The user's own proxy


@dataclass(frozen=True, slots=True)
class Upstream:
    """The user's own proxy. Its failures are `OSError`, and never show its password."""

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
