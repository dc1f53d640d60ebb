"""Messages between a client and the service: length-prefixed tuples.

Both ends are the same user, interpreter and installation (see `address`), so marshal is safe and stable.
"""

import marshal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Protocol

    class Connection(Protocol):
        def recv(self, count: int, /) -> bytes: ...

        def sendall(self, data: bytes, /) -> None: ...


STOP = b"\0\0\0\0"
"""As the first bytes of a connection, ends the service. Every release must understand it."""

# From the service. A client may repeat its call only if the connection ends before ACCEPTED.
ACCEPTED = "accepted"
ELSEWHERE = "elsewhere"  # (workspace): nothing was done; that workspace's service must take the call.
RETURNED = "returned"  # Nothing was done, because the arguments are wrong or the client must do it itself.
WRITE = "write"  # (descriptor, bytes)
EXIT = "exit"  # (code)
# From the service, and answered by the client with a tuple of one value.
STDIN = "stdin"  # -> bytes
OPEN = "open"  # -> whether the terminal has colour, or None if there is no terminal
SIZE = "size"  # -> (columns, rows)
ASK = "ask"  # (text, fresh) -> the line, or None. Any message that follows withdraws the question.
# From the service.
WITHDRAW = "withdraw"
CLOSE = "close"


def encode(*message: "Any") -> bytes:
    data = marshal.dumps(message)
    return len(data).to_bytes(4, "big") + data


def send(connection: "Connection", *message: "Any") -> None:
    connection.sendall(encode(*message))


def receive(connection: "Connection") -> "tuple[Any, ...] | None":
    """The next message; `()` for STOP; None once the other end has gone. It never reads ahead."""
    try:
        length = int.from_bytes(_read(connection, 4), "big")
        message: tuple[Any, ...] = marshal.loads(_read(connection, length)) if length else ()
    except (EOFError, ConnectionError):
        return None
    return message


def _read(connection: "Connection", count: int) -> bytearray:
    data = bytearray()
    while len(data) < count:
        piece = connection.recv(min(count - len(data), 1 << 20))
        if not piece:
            raise EOFError
        data += piece
    return data
