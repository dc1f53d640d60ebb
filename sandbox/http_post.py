"""Posting JSON from the host to an address that the operator chose: the audit's collector, and the webhook."""

from __future__ import annotations

import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from sandbox.errors import SandboxError

TIMEOUT = 10.0
_MAX_REPLY = 1 << 16


class DeliveryError(SandboxError):
    """The receiver could not be reached, or did not accept the message."""


def checked_address(url: str) -> str:
    """Raises `ValueError` unless what is posted there travels encrypted, or stays on this machine."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or not _is_plain(url):
        raise ValueError("expected an address such as https://collector.example.com:4318")
    if parts.username is not None:
        raise ValueError("an address cannot hold a user name or a password")
    if parts.scheme == "http" and not _is_loopback(parts.hostname):
        raise ValueError("an address beyond loopback needs https")
    return url


def _is_plain(url: str) -> bool:
    return url.isascii() and url.isprintable() and " " not in url


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def post_json(url: str, body: bytes, headers: Mapping[str, str], ca_file: str | None = None) -> bytes:
    """The start of the reply. A redirect is a failure, since following it would drop the body or leak the headers."""
    import ssl  # These take longer to load than a policy does, which needs only the check above.
    from http.client import HTTPException
    from urllib import request

    parts = urlsplit(url)
    opener = request.OpenerDirector()  # It has no handler for redirects.
    try:
        if parts.scheme == "https":
            opener.add_handler(request.HTTPSHandler(context=ssl.create_default_context(cafile=ca_file)))
        if not _is_loopback(parts.hostname or ""):
            opener.add_handler(request.ProxyHandler())
        opener.add_handler(request.HTTPHandler())
        message = request.Request(url, body, {**headers, "Content-Type": "application/json", "User-Agent": "sandbox"})
        with opener.open(message, timeout=TIMEOUT) as reply:
            if not 200 <= reply.status < 300:
                raise DeliveryError(f"{parts.netloc} answered with status {reply.status}.")
            return bytes(reply.read(_MAX_REPLY))
    except (OSError, HTTPException) as error:
        raise DeliveryError(f"Cannot reach {parts.netloc}: {getattr(error, 'reason', error)}.") from error
