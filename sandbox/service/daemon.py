"""The service's process. It accepts calls until it is idle, stopped, or out of date.

The main thread accepts connections and closes unused sandboxes. Each connection gets a thread that carries out its
command line, and another that listens to the client, so that a client that goes away cancels its call.

A service is out of date once its source files, its workspace folder or its socket have been replaced. It then retires:
it gives up the socket's name, so that the next client starts a new service, and ends when its calls have.
"""

from __future__ import annotations

import os
import select
import signal
import socket
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from threading import Condition, Lock, Thread
from typing import Any

from sandbox.cancel import Cancel
from sandbox.errors import FAILED
from sandbox.fs import system
from sandbox.fs.files import locked, stamp
from sandbox.service import ipc
from sandbox.service.launch import log_file
from sandbox.service.sandbox_pool import SandboxPool, WrongWorkspace
from sandbox.text import visible

_DEFAULT_IDLE = 900.0
_IDLE_WHEN_EMPTY = 2.0
"""Seconds to stay for when no sandbox is open, as after a mistyped command."""
_TICK = 0.5
_SHUTDOWN_TIMEOUT = 5.0


class Client:
    """One thin client, as the service sees it: its command line, its streams and its terminal."""

    def __init__(self, connection: socket.socket, call: tuple[Any, ...]) -> None:
        self.argv: list[str] = call[0]
        self.cwd: str = call[1]
        self.environ: dict[str, str] = call[2]
        self.cancel = Cancel()
        """Set when the client is interrupted or dies, and when the service stops."""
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
            self.send(ipc.WRITE, descriptor, text.encode(errors="surrogateescape"))

    def stdin(self) -> bytes:
        """All of the client's standard input."""
        with self._screen:
            return self.query(ipc.STDIN) or b""

    def console(self) -> RemoteConsole:
        """The client's controlling terminal, for `Terminal`. OSError if it has none."""
        self._screen.acquire()
        colour = self.query(ipc.OPEN)
        if colour is None:
            self._screen.release()
            raise OSError("no terminal")
        return RemoteConsole(self, colour, self._screen)

    def send(self, *message: object) -> None:
        with self._sending, suppress(OSError):  # `_listen` notices that the client is gone.
            ipc.send(self._connection, *message)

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
            while message := ipc.receive(self._connection):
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
        return self._client.query(ipc.SIZE) or (80, 24)

    def ask(self, text: str, fresh: bool, cancel: Cancel) -> str | None:
        self._client.send(ipc.ASK, text, fresh)
        with cancel.calling(lambda: self._client.send(ipc.WITHDRAW)):
            line: str | None = self._client.reply()
        return line

    def close(self) -> None:
        self._client.send(ipc.CLOSE)
        self._screen.release()


Handler = Callable[[Client, SandboxPool], int | None]
"""Carries out the client's command line, and returns its exit code, or None to hand it back untouched."""


class Daemon:
    """`listener` is the descriptor of the socket at `path`, which the first client made."""

    def __init__(self, workspace: str, path: str, listener: int, handler: Handler) -> None:
        self._path = path
        self._log = log_file(path)
        self._handler = handler
        self._idle = _idle_seconds()
        self._pool = SandboxPool(workspace)
        self._listener = socket.socket(fileno=listener)
        self._listener.set_inheritable(False)
        self._listener.listen(socket.SOMAXCONN)  # Again, so that clients are told this process's id.
        self._workspace = workspace, system.reserve_inode(workspace)
        self._socket = system.reserve_inode(path)
        self._sources = {source: _source_stamp(source) for source in _sources()}
        self._wake, self._waker = os.pipe()
        os.set_blocking(self._wake, False)
        os.set_blocking(self._waker, False)
        self._state = Condition()
        self._clients: set[Client] = set()
        self._last_call = time.monotonic()
        self._retired = self._stopping = False

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: self._stop())
        next_check = time.monotonic() + _TICK
        try:
            while not self._finished():
                ready, _, _ = select.select([self._listener.fileno(), self._wake], [], [], _TICK)
                if self._wake in ready:
                    os.read(self._wake, 4096)
                if self._listener.fileno() in ready:
                    Thread(target=self._handle_connection, args=self._listener.accept()[:1], daemon=True).start()
                if time.monotonic() >= next_check:
                    self._periodic_check()
                    next_check = time.monotonic() + _TICK
        finally:
            self._shut_down()

    def _finished(self) -> bool:
        with self._state:
            if not self._clients and (self._retired or self._unneeded()):
                self._stopping = True
            return self._stopping

    def _unneeded(self) -> bool:
        return not self._pool.any_open() and time.monotonic() - self._last_call > _IDLE_WHEN_EMPTY

    def _periodic_check(self) -> None:
        if not _is_still(*self._workspace) or not _is_still(self._path, self._socket):
            self._retire()
        self._pool.close_unused(self._idle)

    def _handle_connection(self, connection: socket.socket) -> None:
        with connection:
            call = ipc.receive(connection) if system.peer_credentials(connection)[1] == os.getuid() else None
            if call == ():
                connection.detach()  # It closes when this process ends, which is what `stop` waits for.
                self._stop()
            if not call:
                return
            if not _is_still(*self._workspace) or any(
                _source_stamp(path) != was for path, was in self._sources.items()
            ):
                self._retire()
            with self._state:
                if self._retired or self._stopping:
                    self._retire()
                    return
                client = Client(connection, call)
                self._clients.add(client)
            try:
                client.send(ipc.ACCEPTED)
                client.send(*self._carry_out(client))
            finally:
                client.hang_up()
                with self._state:
                    self._clients.remove(client)
                    self._last_call = time.monotonic()
                    self._state.notify_all()

    def _carry_out(self, client: Client) -> tuple[object, ...]:
        try:
            code = self._handler(client, self._pool)
        except WrongWorkspace as wrong:
            return ipc.WRONG_WORKSPACE, wrong.workspace
        except Exception as error:
            traceback.print_exc()
            client.write("stderr", f"sandbox: internal error: {error!r}. The details are in {self._log}.\n")
            return ipc.EXIT, FAILED
        if code is None:
            return (ipc.RETURNED,)
        if self._stopping and client.cancel.cancelled:
            client.write("stderr", "sandbox: the call was cancelled, because the service was stopped.\n")
            return ipc.EXIT, FAILED
        return ipc.EXIT, code

    def _retire(self) -> None:
        """Give up the socket's name, and take no more calls. `stop` still finds the renamed socket."""
        with self._state:
            if not self._retired:
                self._retired = True
                with suppress(OSError), locked(os.path.dirname(self._path)):
                    if _is_still(self._path, self._socket):
                        os.rename(self._path, retired := f"{self._path}.{os.getpid()}")
                        self._path = retired
        self._wake_main_thread()

    def _stop(self) -> None:
        self._stopping = True
        self._wake_main_thread()

    def _wake_main_thread(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._waker, b"x")

    def _shut_down(self) -> None:
        self._retire()
        Thread(target=self._refuse_connections, daemon=True).start()
        with self._state:
            clients = list(self._clients)
        for client in clients:
            Thread(target=client.cancel.cancel, daemon=True).start()
        # A client that has stopped reading must not keep the service alive.
        for _ in range(2):
            with self._state:
                if self._state.wait_for(lambda: not self._clients, _SHUTDOWN_TIMEOUT):
                    break
            for client in clients:
                client.hang_up()
        self._pool.close()
        with suppress(OSError), locked(os.path.dirname(self._path)):
            if _is_still(self._path, self._socket):
                os.unlink(self._path)
            if _is_still(self._log, os.fstat(2)) and not os.path.getsize(self._log):
                os.unlink(self._log)

    def _refuse_connections(self) -> None:
        """Those who connected at the last moment need not wait for the lanes to close before they try again."""
        while True:
            self._handle_connection(self._listener.accept()[0])


def _idle_seconds() -> float:
    typed = os.environ.get(ipc.IDLE_VARIABLE) or _DEFAULT_IDLE
    try:
        return float(typed)
    except ValueError:
        raise SystemExit(f"{ipc.IDLE_VARIABLE} must be a number of seconds, not {typed!r}.") from None


def _is_still(path: str, known: os.stat_result) -> bool:
    """Whether a path still leads to the file that was found there."""
    try:
        return os.path.samestat(os.stat(path), known)
    except OSError:
        return False


def _sources() -> Iterator[str]:
    """Every source file of the package, since an edit to a checkout may change any one."""
    for folder, folders, files in os.walk(ipc.PACKAGE):
        folders[:] = [name for name in folders if name != "__pycache__"]
        yield from (os.path.join(folder, name) for name in files if name.endswith(".py"))


def _source_stamp(path: str) -> tuple[int, int, int] | None:
    """It leaves out the ctime, which changes when an installer links the same file into another environment."""
    found = stamp(path)
    return found and (found.inode, found.size, found.mtime_ns)
