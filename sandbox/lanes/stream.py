"""The host's end of a lane's stream, shared by any number of threads.

No thread is set aside for reading. Whichever waiter comes first reads for all, so a lone call makes no thread hop.
"""

from __future__ import annotations

import itertools
import os
import select
import socket
import threading
from collections import deque
from contextlib import suppress
from time import monotonic, sleep
from typing import Any
from weakref import WeakSet

from sandbox.errors import LaneError
from sandbox.lanes.backends.base import Connection
from sandbox.runner import wire
from sandbox.text import visible

Reply = tuple[dict[str, Any], bytes]

FORKED = "it belongs to the process that this one was forked from"

_SEND_PATIENCE = 60
_MOST_UNREAD = 2 * wire.MAX_FRAME
_FRAME_COST = 256


class Exchange:
    """One conversation with the runner. One thread at a time may receive, and `close` makes it raise `LaneError`."""

    def __init__(self, stream: Stream, number: int, lock: threading.Lock) -> None:
        self.number = number
        self.inbox: deque[tuple[Reply, int]] = deque()
        self.arrived = threading.Condition(lock)
        self.closed = False
        self._stream = stream

    def send(self, fields: dict[str, Any], payload: bytes = b"") -> None:
        self._stream.write(wire.encode(self.number, fields, payload))

    def signal(self, fields: dict[str, Any]) -> None:
        """Send, unless the lane is gone. Whoever receives will learn of that."""
        with suppress(LaneError):
            self.send(fields)

    def receive(self, wait: float) -> Reply | None:
        """The next frame, or None if none came in time."""
        return self._stream.receive(self, wait)

    def close(self) -> None:
        self._stream.forget(self)

    def __enter__(self) -> Exchange:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Stream:
    """Once it has failed it stays failed, and the lane ends."""

    def __init__(self, connection: Connection) -> None:
        self.failure: str | None = None
        self._connection, self._socket = connection, connection.socket
        self._socket.setblocking(False)
        self._readable = select.poll()
        self._readable.register(self._socket, select.POLLIN)
        self._decoder = wire.Decoder()
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self._numbers = itertools.count()
        self._exchanges: dict[int, Exchange] = {}
        self._waiting: dict[Exchange, None] = {}
        self._reading: object = None
        """On whose behalf a thread is reading, if one is."""
        self._unread = 0
        _streams.add(self)

    def open(self) -> Exchange:
        exchange = Exchange(self, next(self._numbers), self._lock)
        with self._lock:
            self._exchanges[exchange.number] = exchange
        return exchange

    def forget(self, exchange: Exchange) -> None:
        with self._lock:
            exchange.closed = True
            self._exchanges.pop(exchange.number, None)
            while exchange.inbox:
                self._unread -= exchange.inbox.pop()[1]
            exchange.arrived.notify()
            reading_for_it = self._reading is exchange
        if reading_for_it:
            with suppress(LaneError):
                self.write(wire.encode(exchange.number, {"op": "ping"}))  # the answer wakes its reader

    def alive(self) -> bool:
        """Also notices a lane that died while nobody was waiting on it."""
        with self._lock:
            if not self._reading and not self.failure:
                self._take_turn(self, 0)
                self._pass_turn()
        return not self.failure

    def write(self, data: bytes) -> None:
        with self._writing:
            rest = memoryview(data)
            try:
                while rest and not self.failure:
                    try:
                        rest = rest[self._socket.send(rest) :]
                    except BlockingIOError:
                        self._await_room()
            except OSError:
                self.alive()  # reading finds the better reason
                self.fail("it closed its stream")
            except BaseException:
                self.fail("a request was interrupted half sent")
                raise
        if self.failure:
            raise LaneError(self.failure)

    def receive(self, exchange: Exchange, wait: float) -> Reply | None:
        deadline = monotonic() + wait
        with self._lock:
            try:
                while not exchange.inbox:
                    if self.failure or exchange.closed:
                        raise LaneError(self.failure or "the exchange was closed")
                    if wait < 0:
                        return None
                    if self._reading:
                        self._waiting[exchange] = None
                        exchange.arrived.wait(wait)
                    else:
                        self._take_turn(exchange, wait)
                    wait = deadline - monotonic()
                reply, cost = exchange.inbox.popleft()
                self._unread -= cost
                return reply
            finally:
                self._waiting.pop(exchange, None)
                self._pass_turn()

    def fail(self, reason: str) -> LaneError:
        """End the stream, and give the error that every waiter now gets."""
        with self._lock:
            return self._fail(reason)

    def close(self) -> None:
        """Release the socket, after `fail`. No thread may still be using its number."""
        with self._writing:
            while True:
                with self._lock:
                    if not self._reading:
                        self._socket.close()
                        return
                sleep(0.001)

    def disown(self) -> None:
        """In a forked child, which must neither talk over its parent nor keep the lane alive after it."""
        self._lock, self._writing, self._reading = threading.Lock(), threading.Lock(), None
        self.failure = FORKED
        self._socket.close()

    def _fail(self, reason: str) -> LaneError:
        if not self.failure:
            self.failure = reason
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            for exchange in self._waiting:
                exchange.arrived.notify()
        return LaneError(self.failure)

    def _take_turn(self, reader: object, wait: float) -> None:
        """Read once, for everyone. Called with the lock held, which it lets go meanwhile."""
        self._reading = reader
        self._lock.release()
        try:
            data = self._read(wait)
        finally:
            self._lock.acquire()
            self._reading = None
        if data is None or self.failure:
            return
        if not data:
            words = visible(self._connection.last_words())
            self._fail(f"it ended, saying: {words}" if words else "it was killed, or its engine went away")
            return
        try:
            frames = self._decoder.feed(self._connection.unwrap(data))
        except ValueError as error:
            self._fail(f"it broke the protocol ({error})")
            return
        for number, fields, payload, size in frames:
            if exchange := self._exchanges.get(number):
                exchange.inbox.append(((fields, payload), size + _FRAME_COST))
                self._unread += size + _FRAME_COST
                exchange.arrived.notify()
        if self._unread > _MOST_UNREAD:
            self._fail("it broke the protocol (it sent more than was asked for)")

    def _pass_turn(self) -> None:
        if self._waiting and not self._reading:
            next(iter(self._waiting)).arrived.notify()

    def _read(self, wait: float) -> bytes | None:
        try:
            return self._socket.recv(1 << 17) if self._readable.poll(min(wait, 3600) * 1000) else None
        except BlockingIOError:
            return None
        except OSError:
            return b""

    def _await_room(self) -> None:
        writable = select.poll()
        writable.register(self._socket, select.POLLOUT)
        if not writable.poll(_SEND_PATIENCE * 1000):
            self.fail("it stopped reading requests")


def _disown_all() -> None:
    for stream in list(_streams):
        stream.disown()


_streams: WeakSet[Stream] = WeakSet()
os.register_at_fork(after_in_child=_disown_all)
