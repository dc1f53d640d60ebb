"""HTTP for the client: kept connections, the token, and sending a request again so that it runs once."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from ssl import SSLContext
from typing import Any
from urllib.parse import urlencode

import urllib3
from urllib3.exceptions import HTTPError, LocationParseError, NewConnectionError, SSLError

from sandbox.cancel import Cancel
from sandbox.errors import SetupError
from sandbox.remote.wire import IDEMPOTENCY_KEY, STREAM, RemoteError, dumps

RETRY_FOR = 15.0
"""Seconds for which a request is sent again, after its connection has failed or it was told to wait."""
_TIMEOUT = urllib3.Timeout(connect=10, read=None)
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
            parts = urllib3.util.parse_url(url)
        except LocationParseError:
            parts = urllib3.util.Url()
        if parts.scheme not in ("http", "https") or not parts.host:
            raise SetupError(f"The server's address must be like https://sandbox.example.com, and {url!r} is not.")
        if parts.scheme == "http" and not _is_loopback(parts.host):
            raise SetupError(f"{url} would carry the token in the clear. Beyond loopback, use https://.")
        token = token.strip()
        if not (token and token.isascii() and token.isprintable()):
            raise SetupError("That is not a token. `sandbox token create` on the server prints one.")
        self.url, self._prefix = url.rstrip("/"), (parts.path or "").rstrip("/") + "/v1"
        self._headers = {"Authorization": f"Bearer {token}"}
        secure = {"ssl_context": tls} if parts.scheme == "https" else {}
        self._pool = urllib3.connection_from_url(url, maxsize=_KEPT_CONNECTIONS, timeout=_TIMEOUT, **secure)
        self._has_answered = False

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
            return self._until_answered(method, target, data, headers, on_event)

    def close(self) -> None:
        self._pool.close()

    @contextmanager
    def _cancelling(self, key: str, cancel: Cancel | None) -> Iterator[None]:
        """Stop the request on the server when `cancel` is set, or when its caller leaves it, as by Ctrl-C."""

        def stop() -> None:
            with suppress(HTTPError):
                self._pool.urlopen(
                    "DELETE", f"{self._prefix}/operations/{key}", headers=self._headers, retries=False, timeout=10
                )

        try:
            with (cancel or Cancel()).calling(stop):
                yield
        except BaseException as error:
            if not isinstance(error, RemoteError):
                stop()
            raise

    def _until_answered(
        self, method: str, target: str, data: bytes | None, headers: dict[str, str], on_event: OnEvent | None
    ) -> Any:
        failing_since, pause = None, 0.0
        while True:
            began = time.monotonic()
            try:
                return self._once(method, target, data, headers, on_event)
            except _TryAgain as again:
                now = time.monotonic()
                # An attempt that lasted was being served, as when a proxy gives up on a long call.
                if failing_since is None or (now - began > RETRY_FOR):
                    failing_since, pause = now, 0.0
                if now - failing_since > RETRY_FOR:
                    raise again.error from None
                time.sleep(max(pause, again.after))
                pause = min(1.0, 2 * pause + 0.02)

    def _once(
        self, method: str, target: str, data: bytes | None, headers: dict[str, str], on_event: OnEvent | None
    ) -> Any:
        try:
            response = self._pool.urlopen(
                method, target, data, headers, retries=False, redirect=False, preload_content=on_event is None
            )
            self._has_answered = True
            media_type = response.headers.get("Content-Type", "")
            if response.status >= 300:
                raise self._refusal(response, media_type)
            if on_event and media_type == STREAM:
                return self._outcome(response, on_event)
            return json.loads(response.data) if media_type == "application/json" and response.data else response.data
        except HTTPError as error:
            cause = getattr(error.__cause__, "strerror", None) or error
            if not self._has_answered and isinstance(error, NewConnectionError | SSLError):
                raise RemoteError(f"Cannot reach {self.url}: {cause}.") from None
            lost = f"The connection to {self.url} was lost: {cause}. What was asked of it may or may not have run."
            raise _TryAgain(RemoteError(lost)) from None

    def _refusal(self, response: urllib3.BaseHTTPResponse, media_type: str) -> Exception:
        if media_type != _PROBLEM:
            response.drain_conn()
            error = RemoteError(f"{self.url} answered {response.status} {response.reason}.", response.status)
            return _TryAgain(error) if response.status in _FROM_A_PROXY else error
        error, wait = _problem(json.loads(response.data)), response.headers.get("Retry-After", "")
        return _TryAgain(error, int(wait)) if wait.isdecimal() else error

    def _outcome(self, response: urllib3.BaseHTTPResponse, on_event: OnEvent) -> Any:
        try:
            for line in _lines(response.stream(None)):
                event = json.loads(line)
                if "outcome" in event or "problem" in event:
                    response.drain_conn()
                    if "problem" in event:
                        raise _problem(event["problem"])
                    return event["outcome"]
                on_event(event)
            raise HTTPError("the stream ended early")
        finally:
            response.close()
            response.release_conn()


def _lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    started: list[bytes] = []
    for chunk in chunks:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield b"".join([*started, end])
            started = []
        started.append(rest)


def _problem(details: Mapping[str, Any]) -> RemoteError:
    return RemoteError(details["detail"], details["status"], details.get("type", ""))


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
