"""How a shell call gets from the hook to the agent's shell tool.

The call stays in the service. The agent is given a command that only reads a FIFO, the ticket, which has a random name
in a folder that no lane and no file tool can reach. Opening it lets that one call go on, once, and brings its output.
Reading is all that it takes, so it also works inside an agent's own sandbox, where sockets are forbidden.

A ticket that waits holds no thread. Its FIFO is kept full, so it becomes writable only once somebody has read from it,
and one thread waits for that on all of them.
"""

from __future__ import annotations

import os
import re
import select
import selectors
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from threading import Lock, Thread

from sandbox import places
from sandbox.cancel import Cancel
from sandbox.fs.system import resize_pipe
from sandbox.integrations.hooks.client import COLLECT, CWD, Pipe
from sandbox.service import ipc
from sandbox.text import shortened

_PIPE_SIZE = 1 << 16
MAX_AGE = 7 * 86400
"""Seconds after which a file in the tickets' folder must be one that a dead service left."""
MAX_LABEL = 100
_UNSAFE_IN_LABEL = re.compile(r"[^A-Za-z0-9 _./:=,+@%|&;<>*#-]")


class Ticket:
    """One call's FIFO. It also serves as the call's `on_output`, and drops what is written before it is opened."""

    def __init__(self, cancel: Cancel) -> None:
        self._cancel = cancel
        self._folder = _folder(str(places.state_dir()))
        self._name = os.urandom(16).hex()
        self._path = f"{self._folder}/{self._name}"
        self._pipe: Pipe | None = None
        self._sending = Lock()

    def command(self, program: str, text: str, moves: bool) -> str:
        """What the agent is to run. With `moves`, its shell ends up in the folder in which the call does.

        The last word only reminds a person of the text. No shell gives any of its characters a meaning inside quotes.
        """
        label = _UNSAFE_IN_LABEL.sub("_", " ".join(text[: 4 * MAX_LABEL].split()))
        options = ["--cwd"] if moves else []
        line = shlex.join(
            [program, "hook", COLLECT, self._folder, self._name, *options, f"for: {shortened(label, MAX_LABEL)}"]
        )
        return f'{{ __cwd=$({line} {CWD}>&1 >&4); }} 4>&1 && cd -- "${{__cwd:-.}}"' if moves else line

    def issue(self, on_open: Callable[[], int]) -> None:
        """Once the ticket is opened, `on_open` runs in a thread and gives the exit code."""
        os.mkfifo(self._path, 0o600)
        _UNREAD.add(self._path, lambda filled: self._serve(filled, on_open))

    def revoke(self) -> None:
        """Remove the FIFO. `on_open` may be starting just now, so the caller first makes sure that it does nothing."""
        _UNREAD.remove(self._path)

    def __call__(self, stream: str, text: str) -> None:
        self.write(1 if stream == "stdout" else 2, text.encode(errors="surrogateescape"))

    def write(self, descriptor: int, data: bytes) -> None:
        if data:
            self._send(ipc.WRITE, descriptor, data)

    def _send(self, *message: object) -> None:
        with self._sending, suppress(OSError):  # `_watch` notices that the reader is gone.
            if self._pipe:
                ipc.send(self._pipe, *message)

    def _serve(self, filled: int, on_open: Callable[[], int]) -> None:
        """Run the call for the process that has read from the ticket.

        The FIFO is opened again, since `filled` is open for reading too, and would never tell that the reader has gone.
        """
        try:
            descriptor = os.open(self._path, os.O_WRONLY)
        finally:
            os.close(filled)
            os.unlink(self._path)
        with suppress(OSError):  # Past the user's share of pipe buffers, output only comes in smaller pieces.
            resize_pipe(descriptor, _PIPE_SIZE)
        self._pipe = Pipe(descriptor)
        over, end = os.pipe()
        watcher = Thread(target=self._watch, args=(descriptor, over), name="sandbox-ticket-watch", daemon=True)
        watcher.start()
        try:
            code = on_open()
            os.write(end, b"x")
            watcher.join()
            self._send(ipc.EXIT, code)
        finally:
            os.close(end)
            watcher.join()
            with self._sending:
                self._pipe = None
                os.close(descriptor)
                os.close(over)

    def _watch(self, descriptor: int, over: int) -> None:
        """Cancel the call if the reader goes away before `over` says that it has ended."""
        poll = select.poll()
        poll.register(descriptor, select.POLLERR)
        poll.register(over, select.POLLIN)
        if over not in dict(poll.poll()):
            self._cancel.cancel()


class _UnreadTickets:
    """The tickets that nobody has read yet."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._tickets: dict[str, tuple[int, Callable[[int], None]]] = {}
        self._selector: selectors.BaseSelector | None = None

    def add(self, path: str, on_read: Callable[[int], None]) -> None:
        """`on_read` gets a thread of its own, and must close the descriptor that it is given."""
        with self._lock, ExitStack() as undo:
            undo.callback(os.unlink, path)
            descriptor = os.open(path, os.O_RDWR)
            undo.callback(os.close, descriptor)
            size = resize_pipe(descriptor, 1)  # The kernel rounds it up to a page.
            overhead = len(ipc.encode(ipc.ACCEPTED, b""))
            os.write(descriptor, ipc.encode(ipc.ACCEPTED, bytes(size - overhead)))
            if _has_room(descriptor):
                raise OSError(f"The file system of {path} does not tell when a FIFO is read.")
            if self._selector is None:
                selector = selectors.DefaultSelector()
                Thread(target=self._dispatch, args=(selector,), name="sandbox-tickets", daemon=True).start()
                self._selector = selector
            self._selector.register(descriptor, selectors.EVENT_WRITE)
            self._tickets[path] = descriptor, on_read
            undo.pop_all()

    def remove(self, path: str) -> None:
        with self._lock:
            if path in self._tickets:
                os.close(self._take(path)[0])
                Path(path).unlink(missing_ok=True)

    def _take(self, path: str) -> tuple[int, Callable[[int], None]]:
        assert self._selector
        self._selector.unregister(self._tickets[path][0])
        return self._tickets.pop(path)

    def _dispatch(self, selector: selectors.BaseSelector) -> None:
        while True:
            ready = {key.fd for key, _ in selector.select()}
            with self._lock:
                # A descriptor's number may have passed to another ticket since the event, so each is asked again.
                paths = [path for path, (fd, _) in self._tickets.items() if fd in ready and _has_room(fd)]
                for descriptor, on_read in map(self._take, paths):
                    try:
                        Thread(target=on_read, args=(descriptor,), name="sandbox-ticket", daemon=True).start()
                    except RuntimeError:  # No thread is to be had. The reader sees the end, and says that nothing came.
                        os.close(descriptor)


def _has_room(descriptor: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLOUT)
    return bool(poll.poll(0))


_UNREAD = _UnreadTickets()


@contextmanager
def published(name: str, text: str) -> Iterator[str]:
    """A file beside the tickets, for a person to read."""
    path = Path(_folder(str(places.state_dir())), f"{name}.txt")
    path.write_text(text, "utf-8")
    try:
        yield str(path)
    finally:
        path.unlink(missing_ok=True)


@cache
def _folder(state: str) -> str:
    """Make the tickets' folder, and remove from it what dead services left."""
    folder = f"{state}/tickets"
    os.makedirs(folder, 0o700, exist_ok=True)
    for entry in os.scandir(folder):
        with suppress(OSError):
            if entry.stat().st_mtime < time.time() - MAX_AGE:
                os.unlink(entry)
    return folder
