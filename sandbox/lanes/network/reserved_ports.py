"""The ports on which `sandbox serve` and `sandbox ui` take answers. No lane reaches them, whatever allows it.

A server and a lane may belong to different processes. So each reservation is a file in the state folder, which counts
for as long as its server holds the lock on it.
"""

from __future__ import annotations

import errno
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from ipaddress import IPv6Address, ip_address

from sandbox.fs.files import is_held, locked
from sandbox.lanes.network.addresses import Address, AddressScope, Target, scope_of
from sandbox.places import state_dir

RESERVED = "That is the sandbox's own service, which no command may reach. No rule or answer changes that."
ANY_PRIVATE_HOST = "*"
"""As a target's host, it reserves the port at every address that is not public."""


@contextmanager
def reserved(target: Target) -> Iterator[None]:
    """Keep lanes from this port at this host, which may be a proxy's, and at every address of this machine."""
    folder = state_dir() / "reserved-ports"
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / f"{target.port} {target.host}"
    with locked(path, shared=True, create=True):
        yield


def is_reserved(target: Target, addresses: Iterable[Address]) -> bool:
    """`addresses` are those of the target, as far as they are known. The target's name is not looked up."""
    files = (state_dir() / "reserved-ports").glob(f"{target.port} *")
    hosts = [path.name.partition(" ")[2] for path in files if is_held(path, shared=True)]
    if not hosts:
        return False
    reached = set(map(_unmapped, addresses))
    if ANY_PRIVATE_HOST in hosts:
        hosts.remove(ANY_PRIVATE_HOST)
        if any(scope_of(address) is not AddressScope.PUBLIC for address in reached):
            return True
    return (
        target.host in hosts
        or any(map(_is_this_machine, reached))
        or any(not reached.isdisjoint(_addresses_of(host)) for host in hosts if reached)
    )


def _unmapped(address: Address) -> Address:
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def _is_this_machine(address: Address) -> bool:
    """Only an address of this machine can be bound. That sends nothing."""
    if address.is_loopback or address.is_unspecified:
        return True
    try:
        with socket.socket(socket.AF_INET6 if address.version == 6 else socket.AF_INET) as probe:
            probe.bind((str(address), 0))
    except OSError as error:
        return error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
    return True


def _addresses_of(host: str) -> set[Address]:
    with suppress(OSError):
        return {_unmapped(ip_address(entry[4][0])) for entry in socket.getaddrinfo(host, None)}
    return set()
