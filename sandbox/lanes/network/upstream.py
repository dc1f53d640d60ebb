"""The user's own proxy, as their environment names it."""

from __future__ import annotations

import socket
from base64 import b64encode
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from ipaddress import ip_network
from urllib.parse import unquote_to_bytes, urlsplit

import h11

from sandbox.lanes.network.addresses import Target
from sandbox.lanes.network.relay import PATIENCE, SocketEnd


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
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme in ("http", "https") and parts.hostname:
                login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
                headers = ((b"Proxy-Authorization", b"Basic " + b64encode(login)),) if parts.username else ()
                tls = parts.scheme == "https"
                return cls(parts.hostname, parts.port or (443 if tls else 80), tls, headers)
        raise OSError(f"the user's ${name} is not the URL of an HTTP or HTTPS proxy, and no other kind is supported")

    def connect(self) -> SocketEnd:
        return self._plug(self._dial())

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
        return self._plug(sock, peer.trailing_data[0])

    def _plug(self, sock: socket.socket, early: bytes = b"") -> SocketEnd:
        if not self.tls:
            return SocketEnd(sock, early)
        from sandbox.lanes.network.tls import TlsPlug

        return TlsPlug(sock, early)

    def _dial(self) -> socket.socket:
        try:
            sock = socket.create_connection((self.host, self.port), PATIENCE)
            if not self.tls:
                return sock
            from sandbox.lanes.network.tls import secure

            return secure(sock, self.host)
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
