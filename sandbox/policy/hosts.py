"""The patterns of `host` rules."""

from __future__ import annotations

import ipaddress
import re
from fnmatch import fnmatchcase
from typing import NamedTuple

_PATTERN = re.compile(r"(?:\[(?P<six>[^\]]+)\]|(?P<name>[\w*.-]+))(?::(?P<port>[0-9]{1,5}))?")


class HostPattern(NamedTuple):
    name: str
    port: int | None

    @classmethod
    def parse(cls, text: str) -> HostPattern:
        if "://" in text:
            host = text.partition("://")[2].partition("/")[0].rpartition("@")[2]
            raise ValueError(f"a host has no scheme or path. Write `{host}`")
        found = _PATTERN.fullmatch(f"[{text}]" if text.count(":") > 1 and "[" not in text else text)
        if not found or not 0 < int(found["port"] or 1) < 65536:
            raise ValueError("expected a host, such as example.com, *.example.com or example.com:8443")
        if text.startswith("."):
            raise ValueError(f'for the subdomains of {text[1:]}, write "*{text}"')
        if found["six"]:
            ipaddress.IPv6Address(found["six"])
        return cls(canonical(found["six"] or found["name"]), int(found["port"]) if found["port"] else None)

    def matches(self, host: str, port: int | None) -> bool:
        """`host` is canonical. With no port, only a pattern for every port matches."""
        if self.port is not None and self.port != port:
            return False
        return fnmatchcase(host, self.name) if "*" in self.name else host == self.name


def canonical(host: str) -> str:
    """One spelling for each host: lower case, ASCII, no final dot, and addresses in their shortest form."""
    host = host.strip("[]").lower()
    try:
        if ":" in host:
            address = ipaddress.IPv6Address(host)
            return str(address.ipv4_mapped or address)
        return (host if host.isascii() else host.encode("idna").decode()).rstrip(".")
    except ValueError:
        return host
