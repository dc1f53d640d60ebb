"""The service's life: it accepts calls until it is idle, stopped, or out of date."""

from __future__ import annotations

import os
import select
import signal
import socket
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from threading import Condition, Thread

from sandbox.errors import FAILED
from sandbox.service import address, wire
from sandbox.service.boxes import Boxes, Elsewhere
from sandbox.service.launch import credentials, locked, log_file
from sandbox.service.peer import Client

Handler = Callable[[Client, Boxes], int | None]
"""Carries out the client's command line, and returns its exit code, or None to hand it back untouched."""

IDLE = 900.0
_UNUSED = 2.0
"""Seconds to stay for when no sandbox is open, as after a mistyped command."""
_TICK = 0.5
_GRACE = 5.0


class Server:
    def __init__(self, workspace: str, path: str, listener: int, handler: Handler) -> None:
        self._path = path
        self._log = log_file(path)
        self._handler = handler
        self._idle = _idle_seconds()
        self._boxes = Boxes(workspace)
        self._listener = socket.socket(fileno=listener)
        self._listener.set_inheritable(False)
        self._listener.listen(socket.SOMAXCONN)  # Again, so that clients are told this process's id.
        # While a descriptor is open, no new folder or socket can get the same inode number.
        self._workspace = workspace, os.open(workspace, os.O_PATH)
        self._socket = os.open(path, os.O_PATH)
        self._sources = {source: _stamp(source) for source in _sources()}
        self._wake, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._state = Condition()
        self._clients: set[Client] = set()
        self._last_call = time.monotonic()
        self._retired = self._stopping = False

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: self._stop())
        next_tidy = time.monotonic() + _TICK
        try:
            while not self._finished():
                ready, _, _ = select.select([self._listener.fileno(), self._wake], [], [], _TICK)
                if self._wake in ready:
                    os.read(self._wake, 4096)
                if self._listener.fileno() in ready:
                    Thread(target=self._attend, args=self._listener.accept()[:1], daemon=True).start()
                if time.monotonic() >= next_tidy:
                    self._tidy()
                    next_tidy = time.monotonic() + _TICK
        finally:
            self._shut_down()

    def _finished(self) -> bool:
        with self._state:
            if not self._clients and (self._retired or self._unneeded()):
                self._stopping = True
            return self._stopping

    def _unneeded(self) -> bool:
        return not self._boxes.any_open() and time.monotonic() - self._last_call > _UNUSED

    def _tidy(self) -> None:
        if not _is_still(*self._workspace) or not _is_still(self._path, self._socket):
            self._retire()
        self._boxes.close_unused(self._idle)

    def _attend(self, connection: socket.socket) -> None:
        with connection:
            call = wire.receive(connection) if credentials(connection)[1] == os.getuid() else None
            if call == ():
                connection.detach()  # It closes when this process ends, which is what `stop` waits for.
                self._stop()
            if not call:
                return
            if not _is_still(*self._workspace) or any(_stamp(path) != was for path, was in self._sources.items()):
                self._retire()
            with self._state:
                if self._retired or self._stopping:
                    self._retire()
                    return
                client = Client(connection, call)
                self._clients.add(client)
            try:
                client.send(wire.ACCEPTED)
                client.send(*self._carry_out(client))
            finally:
                client.hang_up()
                with self._state:
                    self._clients.remove(client)
                    self._last_call = time.monotonic()
                    self._state.notify_all()

    def _carry_out(self, client: Client) -> tuple[object, ...]:
        try:
            code = self._handler(client, self._boxes)
        except Elsewhere as elsewhere:
            return wire.ELSEWHERE, elsewhere.workspace
        except Exception as error:
            traceback.print_exc()
            client.write("stderr", f"sandbox: internal error: {error!r}. The details are in {self._log}.\n")
            return wire.EXIT, FAILED
        if code is None:
            return (wire.RETURNED,)
        if self._stopping and client.cancel.cancelled:
            client.write("stderr", "sandbox: the call was cancelled, because the service was stopped.\n")
            return wire.EXIT, FAILED
        return wire.EXIT, code

    def _retire(self) -> None:
        """Give up the address to a successor, and finish the calls in hand. `stop` still finds the renamed socket."""
        with self._state:
            if not self._retired:
                self._retired = True
                with suppress(OSError), locked(os.path.dirname(self._path)):
                    if _is_still(self._path, self._socket):
                        os.rename(self._path, retired := f"{self._path}.{os.getpid()}")
                        self._path = retired
        self._nudge()

    def _stop(self) -> None:
        self._stopping = True
        self._nudge()

    def _nudge(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._waker, b"x")

    def _shut_down(self) -> None:
        self._retire()
        Thread(target=self._turn_away, daemon=True).start()
        with self._state:
            clients = list(self._clients)
        for client in clients:
            Thread(target=client.cancel.cancel, daemon=True).start()
        # A client that has stopped reading must not keep the service alive.
        for _ in range(2):
            with self._state:
                if self._state.wait_for(lambda: not self._clients, _GRACE):
                    break
            for client in clients:
                client.hang_up()
        self._boxes.close()
        with suppress(OSError), locked(os.path.dirname(self._path)):
            if _is_still(self._path, self._socket):
                os.unlink(self._path)
            if _is_still(self._log, 2) and not os.path.getsize(self._log):
                os.unlink(self._log)

    def _turn_away(self) -> None:
        """Those who connected at the last moment need not wait for the lanes to close before they try again."""
        while True:
            self._attend(self._listener.accept()[0])


def _idle_seconds() -> float:
    typed = os.environ.get(address.IDLE_VARIABLE) or IDLE
    try:
        return float(typed)
    except ValueError:
        raise SystemExit(f"{address.IDLE_VARIABLE} must be a number of seconds, not {typed!r}.") from None


def _is_still(path: str, descriptor: int) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(descriptor))
    except OSError:
        return False


def _sources() -> Iterator[str]:
    """An upgrade rewrites every file; an edit to a checkout, only one."""
    for folder, folders, files in os.walk(address.PACKAGE):
        folders[:] = [name for name in folders if name != "__pycache__"]
        yield from (os.path.join(folder, name) for name in files if name.endswith(".py"))


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
