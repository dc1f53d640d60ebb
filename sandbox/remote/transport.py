"""HTTP for the client: kept connections, the token, and sending a request again so that it runs once."""

from __future__ import annotations

import json
import os
import socket
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from ipaddress import ip_address
from ssl import SSLCertVerificationError, SSLContext, create_default_context
from typing import Any
from urllib.parse import urlencode, urlsplit

from sandbox.cancel import Cancel
from sandbox.errors import SetupError
from sandbox.remote.wire import IDEMPOTENCY_KEY, STREAM, RemoteError, dumps

RETRY_FOR, _CANCEL_FOR = 60.0, 1.5
"""Seconds for which a request is sent again, after its connection has failed or it was told to wait. An upgrade of a
gateway takes a good part of that."""
_BEING_SERVED = 15.0
_CONNECT_TIMEOUT = 10.0
if sys.platform == "darwin":
    _IDLE = socket.TCP_KEEPALIVE
else:
    _IDLE = socket.TCP_KEEPIDLE
_PROBES = {_IDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3}
"""A call can be silent for an hour, so only the kernel's probes find that its server's machine is gone."""
_KEPT_CONNECTIONS = 64
_FROM_A_PROXY = (502, 503, 504)
_PROBLEM = "application/problem+json"

OnEvent = Callable[[dict[str, Any]], None]


class _TryAgain(Exception):
    def __init__(self, error: RemoteError, after: float = 0.0) -> None:
        self.error, self.after = error, after


class Transport:
    """Thread-safe. It follows no redirect and uses no proxy, so the token goes only to the address that was given."""

    def __init__(self, url: str, token: str, tls: SSLContext | None) -> None:
        try:
            parts = urlsplit(url)
            scheme, host, port = parts.scheme, parts.hostname or "", parts.port
        except ValueError:
            scheme = host = ""
        if scheme not in ("http", "https") or not host:
            raise SetupError(f"The server's address must be like https://sandbox.example.com, and {url!r} is not.")
        if scheme == "http" and not _is_loopback(host):
            raise SetupError(f"{url} would carry the token in the clear. Beyond loopback, use https://.")
        token = token.strip()
        if not (token and token.isascii() and token.isprintable()):
            raise SetupError("That is not a token. `sandbox token create` on the server prints one.")
        self.url, self._prefix = url.rstrip("/"), parts.path.rstrip("/") + "/v1"
        self._headers = {"Authorization": f"Bearer {token}"}
        self._new_connection: Callable[..., HTTPConnection] = (
            partial(HTTPSConnection, host, port or 443, context=tls or create_default_context())
            if scheme == "https"
            else partial(HTTPConnection, host, port or 80)
        )
        self._kept: deque[HTTPConnection] = deque()
        self._pid, self._was_reached = os.getpid(), False
        weakref.finalize(self, _close_all, self._kept)

    def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: Mapping[str, Any] | None = None,
        cancel: Cancel | None = None,
        on_event: OnEvent | None = None,
    ) -> Any:
        """The response's JSON value, or its bytes. With `on_event` it is a stream, and this is its outcome."""
        headers, target = dict(self._headers), self._prefix + path
        if query:
            target += "?" + urlencode({name: value for name, value in query.items() if value is not None}, True)
        if body is not None:
            headers["Content-Type"] = "application/octet-stream" if isinstance(body, bytes) else "application/json"
        if on_event:
            headers["Accept"] = STREAM
        data = body if isinstance(body, bytes | None) else dumps(body)
        if method == "GET":
            return self._until_answered(method, target, data, headers, on_event)
        key = headers[IDEMPOTENCY_KEY] = os.urandom(16).hex()
        with self._cancelling(key, cancel):
            return self._until_answered(method, target, data, headers, on_event, cancel=cancel)

    def close(self) -> None:
        _close_all(self._kept)

    @contextmanager
    def _cancelling(self, key: str, cancel: Cancel | None) -> Iterator[None]:
        """Stop the request on the server when `cancel` is set, or when its caller leaves it, as by Ctrl-C."""

        def stop() -> None:
            with suppress(RemoteError):
                self._until_answered(
                    "DELETE", f"{self._prefix}/operations/{key}", None, self._headers, None, _CANCEL_FOR
                )

        try:
            with (cancel or Cancel()).calling(stop):
                yield
        except BaseException as error:
            if not isinstance(error, RemoteError):
                stop()
            raise

    def _until_answered(
        self,
        method: str,
        target: str,
        data: bytes | None,
        headers: dict[str, str],
        on_event: OnEvent | None,
        patience: float = RETRY_FOR,
        cancel: Cancel | None = None,
    ) -> Any:
        failing_since, pause = None, 0.0
        while True:
            began = time.monotonic()
            try:
                return self._once(method, target, data, headers, on_event)
            except _TryAgain as again:
                now = time.monotonic()
                # An attempt that lasted was being served, as when a proxy gives up on a long call.
                if failing_since is None or (now - began > _BEING_SERVED):
                    failing_since, pause = now, 0.0
                if now - failing_since > (_CANCEL_FOR if cancel and cancel.cancelled else patience):
                    raise again.error from None
                time.sleep(max(pause, again.after))
                pause = min(1.0, 2 * pause + 0.02)

    def _once(
        self, method: str, target: str, data: bytes | None, headers: dict[str, str], on_event: OnEvent | None
    ) -> Any:
        with self._connection() as connection:
            with self._losing_the_connection():
                # A server that refuses a large body may hang up before it has all of it. Its answer still counts.
                with suppress(BrokenPipeError, ConnectionResetError):
                    connection.request(method, target, data, headers)
                response = connection.getresponse()
                media_type = response.getheader("Content-Type", "")
                content = b"" if media_type == STREAM else response.read()
            if on_event and media_type == STREAM:
                return self._outcome(response, on_event)
        if response.status >= 300:
            raise self._refusal(response, media_type, content)
        return json.loads(content) if media_type == "application/json" and content else content

    @contextmanager
    def _connection(self) -> Iterator[HTTPConnection]:
        """A kept connection or a new one, which is kept if the block ends well."""
        if self._pid != os.getpid():  # A forked child would read its parent's answers.
            self._pid = os.getpid()
            self.close()
        try:
            connection = self._kept.pop()
        except IndexError:
            connection = self._connect()
        try:
            yield connection
        except BaseException:
            connection.close()
            raise
        if connection.sock and len(self._kept) < _KEPT_CONNECTIONS:
            self._kept.append(connection)
        else:
            connection.close()

    def _connect(self) -> HTTPConnection:
        connection = self._new_connection(timeout=_CONNECT_TIMEOUT)
        try:
            connection.connect()
        except OSError as error:
            connection.close()
            if self._was_reached and not isinstance(error, SSLCertVerificationError):
                raise self._lost(error) from None
            raise RemoteError(f"Cannot reach {self.url}: {error.strerror or error}.") from None
        connection.sock.settimeout(None)
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _PROBES.items():
            connection.sock.setsockopt(socket.IPPROTO_TCP, option, value)
        self._was_reached = True
        return connection

    @contextmanager
    def _losing_the_connection(self) -> Iterator[None]:
        try:
            yield
        except (OSError, HTTPException) as error:
            self.close()  # The other kept connections are as old.
            raise self._lost(error) from None

    def _lost(self, error: Exception) -> _TryAgain:
        cause = getattr(error, "strerror", None) or error
        return _TryAgain(RemoteError(f"The connection to {self.url} was lost ({cause}). The request may have run."))

    def _refusal(self, response: HTTPResponse, media_type: str, content: bytes) -> Exception:
        if media_type != _PROBLEM:
            error = RemoteError(f"{self.url} answered {response.status} {response.reason}.", response.status)
            return _TryAgain(error) if response.status in _FROM_A_PROXY else error
        error, wait = _problem(json.loads(content)), response.getheader("Retry-After", "")
        return _TryAgain(error, int(wait)) if wait.isdecimal() else error

    def _outcome(self, response: HTTPResponse, on_event: OnEvent) -> Any:
        while True:
            with self._losing_the_connection():
                if not (line := response.readline()).endswith(b"\n"):
                    raise HTTPException("the stream ended early")
                event = json.loads(line)
                if "problem" in event:
                    raise _problem(event["problem"])
                if "outcome" in event:
                    response.read()
                    return event["outcome"]
            on_event(event)


def _close_all(connections: deque[HTTPConnection]) -> None:
    with suppress(IndexError):
        while True:
            connections.pop().close()


def _problem(details: Mapping[str, Any]) -> RemoteError:
    return RemoteError(details["detail"], details["status"], details.get("type", ""))


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
