"""The thin client. It parses no command: it sends its arguments, and then does the service's input and output."""

import os

from sandbox.service import ipc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _socket import socket
    from typing import Any

    from sandbox.approval.terminal import Tty

INTERRUPTED = 130
_BROKEN_PIPE = 141
MAX_ATTEMPTS = 5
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
    for _ in range(MAX_ATTEMPTS):
        if not os.path.isdir(workspace):
            return None
        path = os.path.join(ipc.socket_folder(), ipc.socket_name(workspace, environ))
        connection = ipc.connect(path)
        if connection is None:
            if not may_start:
                return None
            from sandbox.service.launch import start

            connection = start(path, workspace, ipc.service_environ(environ))
        try:
            if not _is_accepted(connection, *call):
                continue
            last = streams.attach(connection)
        finally:
            streams.close()
            connection.close()
        if last is None:
            break
        if last[0] != ipc.WRONG_WORKSPACE:
            return int(last[1]) if last[0] == ipc.EXIT else None
        workspace = str(last[1])
    from sandbox.service.launch import died

    raise died(path)


def option(words: list[str], name: str) -> str:
    """An option's value, or nothing, read without argparse."""
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word == "--":
            break
        if word.partition("=")[0] == name:
            return word.partition("=")[2] or following
    return ""


def _is_accepted(connection: "socket", *call: object) -> bool:
    try:
        ipc.send(connection, *call)
    except ConnectionError:
        return False
    return ipc.receive(connection) == (ipc.ACCEPTED,)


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

    def attach(self, connection: "socket") -> "tuple[Any, ...] | None":
        """Write, read and prompt as the service asks. Returns its last message, or None if it died."""
        try:
            return self._handle_messages(connection)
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
        return ipc.EXIT, code

    def close(self) -> None:
        if self._tty:
            self._tty.close()
            self._tty = None

    def _handle_messages(self, connection: "socket") -> "tuple[Any, ...] | None":
        while message := ipc.receive(connection):
            kind, *values = message
            if kind == ipc.WRITE:
                self.write(*values)
            elif kind in (ipc.EXIT, ipc.WRONG_WORKSPACE, ipc.RETURNED):
                return message
            elif kind == ipc.CLOSE:
                self.close()
            elif kind != ipc.WITHDRAW:
                reply = self._reply(connection, message)
                try:
                    ipc.send(connection, reply)
                except ConnectionError:
                    continue  # Its last messages may still be there to read.
        return None

    def _reply(self, connection: "socket", message: tuple[object, ...]) -> object:
        if message[0] == ipc.STDIN:
            return self.stdin()
        if self._tty is None:
            from sandbox.approval.terminal import Tty

            try:
                self._tty = Tty()
            except OSError:
                return None
        if message[0] == ipc.ASK:
            return self._tty.ask_until_readable(str(message[1]), bool(message[2]), connection.fileno())
        return self._tty.size() if message[0] == ipc.SIZE else self._tty.colour


def _write(descriptor: int, data: memoryview) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # Node leaves the pipes that it shares in non-blocking mode.
            import select

            select.select([], [descriptor], [])
