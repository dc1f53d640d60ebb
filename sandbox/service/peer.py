"""One client, as the service sees it."""

from __future__ import annotations

import socket
from contextlib import suppress
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any

from sandbox.cancel import Cancel
from sandbox.service import wire
from sandbox.text import visible


class Client:
    """Everything that belongs to one command line. Nothing of it outlives the call."""

    def __init__(self, connection: socket.socket, call: tuple[Any, ...]) -> None:
        self.argv: list[str] = call[0]
        self.cwd: str = call[1]
        self.environ: dict[str, str] = call[2]
        self.cancel = Cancel()
        """Thrown when the client is interrupted or dies, and when the service stops."""
        self._terminals: tuple[bool, bool] = call[3]
        self._connection = connection
        self._sending = Lock()
        self._screen = Lock()
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self._gone = False
        Thread(target=self._listen, name="sandbox-client", daemon=True).start()

    def __call__(self, stream: str, text: str) -> None:
        """A client is its command's `on_output`."""
        self.write(stream, text)

    def write(self, stream: str, text: str) -> None:
        """Write to `stdout` or `stderr`: escaped on a terminal, and never into an open prompt."""
        if not text:
            return
        descriptor = 1 if stream == "stdout" else 2
        if self._terminals[descriptor - 1]:
            text = visible(text.replace("\r\n", "\n"))
        with self._screen:
            self.send(wire.WRITE, descriptor, text.encode(errors="surrogateescape"))

    def stdin(self) -> bytes:
        """All of the client's standard input."""
        with self._screen:
            return self.query(wire.STDIN) or b""

    def console(self) -> RemoteConsole:
        """The client's controlling terminal, for `Terminal`. OSError if it has none."""
        self._screen.acquire()
        colour = self.query(wire.OPEN)
        if colour is None:
            self._screen.release()
            raise OSError("no terminal")
        return RemoteConsole(self, colour, self._screen)

    def send(self, *message: object) -> None:
        with self._sending, suppress(OSError):  # `_listen` notices that the client is gone.
            wire.send(self._connection, *message)

    def query(self, *message: object) -> Any:
        self.send(*message)
        return self.reply()

    def reply(self) -> Any:
        """None if the client is gone."""
        return None if self._gone else self._replies.get()

    def hang_up(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _listen(self) -> None:
        with suppress(OSError):
            while message := wire.receive(self._connection):
                self._replies.put(message[0])
        self._gone = True
        self._replies.put(None)
        self.cancel.cancel()


class RemoteConsole:
    """The client does the reading itself, so that the shell's job control holds: a stopped client takes no keys."""

    def __init__(self, client: Client, colour: bool, screen: Lock) -> None:
        self._client = client
        self._screen = screen
        self.colour = colour

    def size(self) -> tuple[int, int]:
        return self._client.query(wire.SIZE) or (80, 24)

    def ask(self, text: str, fresh: bool, cancel: Cancel) -> str | None:
        self._client.send(wire.ASK, text, fresh)
        with cancel.calling(lambda: self._client.send(wire.WITHDRAW)):
            line: str | None = self._client.reply()
        return line

    def close(self) -> None:
        self._client.send(wire.CLOSE)
        self._screen.release()
