"""How a shell call gets from the hook to the agent's shell tool.

The call stays in the service. The agent is given a command that only reads a FIFO, the ticket, which has a random name
in a folder that no lane and no file tool can reach. Opening it lets that one call go on, once, and brings its output.
Reading is all that it takes, so it also works inside an agent's own sandbox, where sockets are forbidden.
"""

from __future__ import annotations

import os
import re
import select
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from threading import Lock, Thread

from sandbox import places
from sandbox.cancel import Cancel
from sandbox.integrations.hooks.client import COLLECT, CWD, Pipe
from sandbox.service import wire

_KEPT = 7 * 86400
_LABEL = 100
_UNSAFE_IN_LABEL = re.compile(r"[^A-Za-z0-9 _./:=,+@%|&;<>*#-]")


class Ticket:
    """It is also its command's `on_output`, which drops what is written before it is opened."""

    errors = "surrogateescape"

    def __init__(self, cancel: Cancel) -> None:
        self._cancel = cancel
        self._folder = _folder(str(places.state_dir()))
        self._name = os.urandom(16).hex()
        self._path = f"{self._folder}/{self._name}"
        self._pipe: Pipe | None = None
        self._thread: Thread | None = None
        self._sending = Lock()

    def command(self, program: str, text: str, moves: bool) -> str:
        """What the agent is to run. With `moves`, its shell ends up in the folder in which the call does.

        The last word only reminds a person of the text. No shell gives any of its characters a meaning inside quotes.
        """
        label = _UNSAFE_IN_LABEL.sub("_", " ".join(text[: 4 * _LABEL].split()))
        label = label if len(label) <= _LABEL else f"{label[:_LABEL]}..."
        line = shlex.join([program, "hook", COLLECT, self._folder, self._name, *["--cwd"] * moves, f"for: {label}"])
        return f'{{ __cwd=$({line} {CWD}>&1 >&4); }} 4>&1 && cd -- "${{__cwd:-.}}"' if moves else line

    def issue(self, on_open: Callable[[], int]) -> None:
        """Once the ticket is opened, `on_open` runs in a thread and gives the exit code."""
        os.mkfifo(self._path, 0o600)
        self._thread = Thread(target=self._serve, args=(on_open,), name="sandbox-ticket", daemon=True)
        self._thread.start()

    def revoke(self) -> None:
        """Wake the thread that waits. The caller has seen to it that `on_open` will do nothing."""
        with suppress(FileNotFoundError):
            reader = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
            if self._thread:
                self._thread.join(1)
            os.close(reader)

    def __call__(self, stream: str, text: str) -> None:
        self.write(1 if stream == "stdout" else 2, text.encode(errors=self.errors))

    def write(self, descriptor: int, data: bytes) -> None:
        if data:
            self._send(wire.WRITE, descriptor, data)

    def _send(self, *message: object) -> None:
        with self._sending, suppress(OSError):  # `_watch` notices that the reader is gone.
            if self._pipe:
                wire.send(self._pipe, *message)

    def _serve(self, on_open: Callable[[], int]) -> None:
        descriptor = os.open(self._path, os.O_WRONLY)
        os.unlink(self._path)
        self._pipe = Pipe(descriptor)
        over, end = os.pipe()
        watcher = Thread(target=self._watch, args=(descriptor, over), name="sandbox-ticket-watch", daemon=True)
        watcher.start()
        try:
            self._send(wire.ACCEPTED)
            code = on_open()
            os.write(end, b"x")
            watcher.join()
            self._send(wire.EXIT, code)
        finally:
            os.close(end)
            watcher.join()
            with self._sending:
                self._pipe = None
                os.close(descriptor)
                os.close(over)

    def _watch(self, descriptor: int, over: int) -> None:
        poll = select.poll()
        poll.register(descriptor, select.POLLERR)
        poll.register(over, select.POLLIN)
        if over not in dict(poll.poll()):
            self._cancel.cancel()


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
    """Made, and rid of what dead services left."""
    folder = f"{state}/tickets"
    os.makedirs(folder, 0o700, exist_ok=True)
    for entry in os.scandir(folder):
        with suppress(OSError):
            if entry.stat().st_mtime < time.time() - _KEPT:
                os.unlink(entry)
    return folder
