"""Listening for HTTP: the address, the rule about TLS, and the server that runs an application there."""

from __future__ import annotations

import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from ipaddress import ip_address
from ssl import CERT_NONE, CERT_REQUIRED, SSLError
from threading import Thread
from urllib.parse import urlsplit

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from sandbox.errors import SetupError
from sandbox.lanes.network.addresses import Target
from sandbox.lanes.network.reserved_ports import reserved
from sandbox.text import size

MAX_HEADERS = 64 << 10
_KEEP_ALIVE = 75
"""Seconds for which an unused connection stays open. A proxy's own time is mostly 60, and must be the shorter."""
_SHUTDOWN_GRACE = 2
_BACKLOG = 2048


@dataclass(frozen=True, slots=True)
class Tls:
    """How requests are encrypted on their way: with the server's own certificate, by a proxy before it, or both."""

    certificate: str | None = None
    key: str | None = None
    proxy_url: str | None = None
    clients: str | None = None
    """A file of certificates. If it is given, only a client that has the key of one can connect."""


class _BoundedHeaders(HttpToolsProtocol):
    """The parser would keep headers of any size, before any token has been seen. h11 does not, but is slower."""

    _unparsed = 0

    def data_received(self, data: bytes) -> None:
        self._unparsed += len(data)
        super().data_received(data)
        if self._unparsed > MAX_HEADERS and not self.transport.is_closing():
            self.send_400_response(f"A request's headers can have at most {size(MAX_HEADERS)}.")

    def on_headers_complete(self) -> None:
        self._unparsed = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def shutdown(self) -> None:
        """Closing TLS waits for a reply, which a client that is not reading never sends."""
        if not self.transport.is_closing():  # A TLS transport that is closed twice can no longer be used.
            super().shutdown()
        if self.transport.is_closing() and not self.transport.get_write_buffer_size():
            self.transport.abort()


class HttpListener:
    """A bound port. It is bound at once, so that `url` is known and a fault shows before anything else starts."""

    def __init__(self, address: str, tls: Tls | None = None) -> None:
        """`address` is `HOST:PORT`. Port 0 takes any that is free."""
        self._tls = tls = tls or Tls()
        self._proxy = _proxy_target(tls.proxy_url) if tls.proxy_url else None
        host, port = _host_and_port(address)
        try:
            family, *_, where = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            if not (ip_address(where[0]).is_loopback or tls.certificate or tls.proxy_url):
                raise SetupError(
                    f"Beyond loopback, {address} needs TLS, or tokens would cross the network in the clear. Give "
                    "--tls-cert and --tls-key, or --tls-proxy with the https:// address of the proxy in front."
                )
            self.socket = socket.create_server(where, family=family, backlog=_BACKLOG)
        except (OSError, UnicodeError) as error:
            raise SetupError(f"Cannot listen on {address}: {getattr(error, 'strerror', error)}.") from None
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Each connection inherits it.
        self._target = Target(host.lower(), self.socket.getsockname()[1])
        self.url = f"{'https' if tls.certificate else 'http'}://{self._target}"
        self.public_url = (tls.proxy_url or self.url).rstrip("/")
        """The address for a link that a person opens."""

    def serve(
        self, app: ASGIApp, started: Callable[[], object] = tuple, stopping: Callable[[], object] = tuple
    ) -> None:
        """Serve until a signal comes. `stopping` is called before the requests in flight are waited for."""

        class Server(uvicorn.Server):
            async def startup(self, sockets: list[socket.socket] | None = None) -> None:
                await super().startup(sockets)
                if self.started:
                    started()

            async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
                stopping()
                await super().shutdown(sockets)

        with self._configured(app) as config, ExitStack() as stack:
            # uvicorn raises the signal again once it has stopped, which would end the process before its clean-up.
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: None))
            Server(config).run([self.socket])

    @contextmanager
    def serving(self, app: ASGIApp) -> Iterator[None]:
        """Serve in a thread of its own for the length of the block, as for a program's second port."""
        with self._configured(app) as config:
            server = uvicorn.Server(config)
            thread = Thread(target=server.run, args=[[self.socket]], name="sandbox-listener", daemon=True)
            thread.start()
            try:
                yield
            finally:
                server.should_exit = True
                thread.join()

    @contextmanager
    def _configured(self, app: ASGIApp) -> Iterator[uvicorn.Config]:
        config = uvicorn.Config(
            app,
            ssl_certfile=self._tls.certificate,
            ssl_keyfile=self._tls.key,
            ssl_ca_certs=self._tls.clients,
            ssl_cert_reqs=CERT_REQUIRED if self._tls.clients else CERT_NONE,
            loop="asyncio",
            http=_BoundedHeaders,
            ws="none",
            lifespan="on",
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE,
            timeout_graceful_shutdown=_SHUTDOWN_GRACE,
        )
        with self.socket, ExitStack() as stack:
            try:
                config.load()
            except (OSError, SSLError) as error:
                raise SetupError(f"Cannot use the TLS certificate and key: {error}. Both must be PEM files.") from None
            for target in filter(None, (self._target, self._proxy)):
                stack.enter_context(reserved(target))
            yield config


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 1 << 16):
        raise SetupError(f"{address!r} is not HOST:PORT, such as 127.0.0.1:8400 or [::1]:8400.")
    return host.removeprefix("[").removesuffix("]"), int(port)


def _proxy_target(url: str) -> Target:
    try:
        if (parts := urlsplit(url)).scheme == "https":
            return Target.parse(parts.netloc, 443)
    except ValueError:
        pass
    raise SetupError(f"The proxy's address must be like https://sandbox.example.com, and {url!r} is not.")
