"""An HTTP proxy for one connection from a lane. It decides nothing: each request's target goes to a `Router`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

import h11

from sandbox.lanes.network.addresses import Target
from sandbox.lanes.network.relay import Acceptor, End, splice
from sandbox.lanes.network.upstream import Upstream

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
