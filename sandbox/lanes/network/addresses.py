"""What a connection's target is, and whether an address is public, private or local. It looks no name up."""

from __future__ import annotations

import re
import socket
from contextlib import suppress
from enum import StrEnum
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address
from typing import NamedTuple

from sandbox.policy.hosts import canonical

Address = IPv4Address | IPv6Address

_AUTHORITY = re.compile(r"(?:\[(?P<six>[0-9A-Fa-f:.]+)\]|(?P<name>[\w.-]{1,254}))(?::(?P<port>\d{1,5}))?", re.ASCII)
_NAME = re.compile(r"[\w-]{1,63}(\.[\w-]{1,63})*")
_ENDS_IN_NUMBER = re.compile(r"(^|\.)(\d+|0x[0-9a-f]*)$")
_ENDS_IN_IPV4 = tuple(map(IPv6Network, ("::ffff:0:0/96", "::ffff:0:0:0/96", "64:ff9b::/96", "::/96")))
"""Mapped, translated, NAT64 and the old compatible form."""
_GLOBAL_IPV6 = IPv6Network("2000::/3")
_METADATA = frozenset(map(ip_address, ("168.63.129.16", "100.100.100.200", "192.0.0.192", "fd00:ec2::254")))
"""Clouds' services for the machine itself that lie outside the link-local ranges."""


class AddressScope(StrEnum):
    PUBLIC = "public"
    PRIVATE = "private"
    LOOPBACK = "loopback"
    LINK_LOCAL = "link-local"


class Target(NamedTuple):
    host: str
    """In the policy's spelling. A number, however it was written, is the address that it stands for."""
    port: int

    @classmethod
    def parse(cls, authority: str, default_port: int = 0) -> Target:
        found = _AUTHORITY.fullmatch(authority)
        port = int(found["port"] or default_port) if found else 0
        if found and 0 < port < 65536:
            with suppress(ValueError, OSError):
                return cls(canonical(str(IPv6Address(found["six"]))) if found["six"] else _name(found["name"]), port)
        raise ValueError("the target is not a host and a port")

    @property
    def address(self) -> Address | None:
        try:
            return ip_address(self.host)
        except ValueError:
            return None

    @property
    def is_localhost(self) -> bool:
        return self.host in ("localhost", "127.0.0.1", "::1", "0.0.0.0") or self.host.endswith(".localhost")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def scope_of(address: Address) -> AddressScope:
    """An IPv6 address that carries an IPv4 address has the scope of that."""
    if address.is_loopback or address.is_unspecified:
        return AddressScope.LOOPBACK
    if address.is_link_local or address in _METADATA:
        return AddressScope.LINK_LOCAL
    if isinstance(address, IPv6Address):
        if any(address in network for network in _ENDS_IN_IPV4):
            return scope_of(IPv4Address(address.packed[-4:]))
        if address.sixtofour:
            return scope_of(address.sixtofour)
        if address not in _GLOBAL_IPV6:
            return AddressScope.PRIVATE
    return AddressScope.PUBLIC if address.is_global and not address.is_multicast else AddressScope.PRIVATE


def name_opens(target: Target, scope: AddressScope) -> bool:
    """Whether a rule that names this host opens such an address too. Whoever owns a name chooses where it points."""
    return scope is AddressScope.PRIVATE or (scope is AddressScope.LOOPBACK and target.is_localhost)


def _name(text: str) -> str:
    name = canonical(text)
    if not _NAME.fullmatch(name):
        raise ValueError(name)
    return socket.inet_ntoa(socket.inet_aton(name)) if _ENDS_IN_NUMBER.search(name) else name
