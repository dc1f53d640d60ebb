"""The thin client. It knows no command: it sends its arguments, then lends the service its streams and terminal."""

import os

from sandbox.service import address, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _socket import socket
    from typing import Any

    from sandbox.approval.terminal import Tty

INTERRUPTED = 130
_BROKEN_PIPE = 141
_ATTEMPTS = 5
_SHUT_WR = 1


def forward(
    argv: list[str], workspace: str | None = None, streams: "Streams | None" = None, may_start: bool = True
) -> int | None:
    """Have the service carry out a command line, and return its exit code. Raises `SandboxError` if it cannot.

    None means that nothing was done, because the arguments or the workspace are wrong, or no service takes the call.
    """
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        raise FileNotFoundError("The current directory no longer exists. Change to one that does.") from None
    # With one of its streams closed, the socket would take that number and get the command's output.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
    # A guess that saves a round trip. The service parses the arguments, and corrects it.
    workspace = os.path.realpath(workspace or os.path.expanduser(option(argv, "--workspace")) or cwd)
    environ = dict(os.environ)
    call = argv, cwd, environ, (os.isatty(1), os.isatty(2))
    streams = streams or Streams()
    for _ in range(_ATTEMPTS):
        if not os.path.isdir(workspace):
            return None
        path = os.path.join(address.folder(), address.name(workspace, environ))
        connection = address.connect(path)
        if connection is None:
            if not may_start:
                return None
            from sandbox.service.launch import start

            connection = start(path, workspace, address.shaping(environ))
        try:
            if not _offer(connection, *call):
                continue
            last = streams.lend(connection)
        finally:
            streams.close()
            connection.close()
        if last is None:
            break
        if last[0] != wire.ELSEWHERE:
            return int(last[1]) if last[0] == wire.EXIT else None
        workspace = str(last[1])
    from sandbox.service.launch import failure

    raise failure(path)


def option(words: list[str], name: str) -> str:
    """An option's value, or nothing, read without argparse."""
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word == "--":
            break
        if word.partition("=")[0] == name:
            return word.partition("=")[2] or following
    return ""


def _offer(connection: "socket", *call: object) -> bool:
    try:
        wire.send(connection, *call)
    except ConnectionError:
        return False
    return wire.receive(connection) == (wire.ACCEPTED,)


class Streams:
    """This process's own streams and terminal."""

    def __init__(self) -> None:
        self._stdin: bytes | None = None
        self._tty: Tty | None = None

    def stdin(self) -> bytes:
        if self._stdin is None:
            with open(0, "rb", closefd=False) as stdin:
                self._stdin = stdin.read()
        return self._stdin

    def write(self, descriptor: int, data: bytes) -> None:
        _write(descriptor, memoryview(data))

    def lend(self, connection: "socket") -> "tuple[Any, ...] | None":
        """The service's last message, or None if it died."""
        try:
            return self._serve(connection)
        except KeyboardInterrupt:
            code = INTERRUPTED
        except BrokenPipeError:
            code = _BROKEN_PIPE
        # Hanging up cancels the call. The service closes its end once the command is gone.
        try:
            connection.shutdown(_SHUT_WR)
            while connection.recv(1 << 16):
                pass
        except (KeyboardInterrupt, OSError):
            pass
        return wire.EXIT, code

    def close(self) -> None:
        if self._tty:
            self._tty.close()
            self._tty = None

    def _serve(self, connection: "socket") -> "tuple[Any, ...] | None":
        while message := wire.receive(connection):
            kind, *values = message
            if kind == wire.WRITE:
                self.write(*values)
            elif kind in (wire.EXIT, wire.ELSEWHERE, wire.RETURNED):
                return message
            elif kind == wire.CLOSE:
                self.close()
            elif kind != wire.WITHDRAW:
                reply = self._reply(connection, message)
                try:
                    wire.send(connection, reply)
                except ConnectionError:
                    continue  # Its last words may still be there to read.
        return None

    def _reply(self, connection: "socket", message: tuple[object, ...]) -> object:
        if message[0] == wire.STDIN:
            return self.stdin()
        if self._tty is None:
            from sandbox.approval.terminal import Tty

            try:
                self._tty = Tty()
            except OSError:
                return None
        if message[0] == wire.ASK:
            return self._tty.ask_until_readable(str(message[1]), bool(message[2]), connection.fileno())
        return self._tty.size() if message[0] == wire.SIZE else self._tty.colour


def _write(descriptor: int, data: memoryview) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # Node leaves the pipes that it shares in non-blocking mode.
            import select

            select.select([], [descriptor], [])
