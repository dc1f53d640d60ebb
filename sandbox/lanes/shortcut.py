"""A socket straight to a container's runner. The engine relays its stdin and stdout through two more processes.

The runner connects before it runs anything, from a folder that only its own lane has. The socket's name is then
removed, so no command ever finds it. A runner that cannot connect, as in a virtual machine, keeps to the relay.
"""

import os
import socket
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sandbox.fs import nofollow
from sandbox.lanes.backends.base import Connection
from sandbox.lanes.plan import Mount, Plan

ADDRESS = "/sandbox/shortcut/socket"


class Offer:
    """Listens until it is closed."""

    def __init__(self, scratch: Path) -> None:
        self._folder = tempfile.mkdtemp(prefix="shortcut-", dir=scratch)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(False)
        folder = os.open(self._folder, os.O_RDONLY)
        with suppress(OSError):
            self._listener.bind(f"/proc/self/fd/{folder}/{os.path.basename(ADDRESS)}")  # the real path may be too long
            self._listener.listen(1)
        os.close(folder)

    def added_to(self, plan: Plan) -> Plan:
        return replace(plan, mounts=(*plan.mounts, Mount(self._folder, os.path.dirname(ADDRESS))))

    def accept(self, relayed: Connection) -> Connection:
        """Once the runner has said that it is connected."""
        return _Shortcut(self._listener.accept()[0], relayed)

    def close(self) -> None:
        self._listener.close()
        nofollow.remove(self._folder)


class _Shortcut(Connection):
    """The relayed connection still carries stderr, and the lane ends with either."""

    def __init__(self, direct: socket.socket, relayed: Connection) -> None:
        self.socket, self._relayed = direct, relayed

    def last_words(self) -> str:
        self._relayed.socket.settimeout(1)
        with suppress(OSError):
            while data := self._relayed.socket.recv(4096):
                self._relayed.unwrap(data)
        return self._relayed.last_words()

    def dispose(self, patience: float) -> None:
        self._relayed.socket.close()
        self._relayed.dispose(patience)
