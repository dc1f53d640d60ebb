"""The user's SSH agent, for a lane: it lists keys and signs. It cannot be locked, or made to add, load or drop any."""

from __future__ import annotations

import socket
from collections.abc import Iterator

from sandbox.lanes.network.relay import Acceptor, End, SocketEnd

_LIST, _SIGN = b"\x0b", b"\x0d"
_BIND_SESSION = b"\x1b\0\0\0\x18session-bind@openssh.com"
_FAILURE = b"\0\0\0\x01\x05"
MAX_AGENT_MESSAGE = 256 << 10


def serve(near: End, acceptor: Acceptor, path: str) -> None:
    sock = socket.socket(socket.AF_UNIX)
    with acceptor.holding(SocketEnd(sock)) as agent:
        sock.connect(path)
        replies = _messages(agent)
        for request in _messages(near):
            if request[4:].startswith((_LIST, _SIGN, _BIND_SESSION)):
                agent.sendall(request)
                near.sendall(next(replies, _FAILURE))
            else:
                near.sendall(_FAILURE)


def _messages(end: End) -> Iterator[bytes]:
    """Each with the four bytes that give its length."""
    buffer = b""
    while data := end.recv():
        buffer += data
        while len(buffer) >= (length := 4 + int.from_bytes(buffer[:4])):
            yield buffer[:length]
            buffer = buffer[length:]
        if len(buffer) > MAX_AGENT_MESSAGE:
            return
