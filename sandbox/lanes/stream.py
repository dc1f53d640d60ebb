"""The host's end of a lane's byte stream, which any number of threads share.

Each request is an `Exchange` of frames (`runner.protocol`). No thread is set aside for reading: whichever waiter comes
first reads for all, and sorts the frames into their exchanges' inboxes. So a lone call never waits for another thread.

The runner is not trusted. The functions that turn its replies into typed values raise `ValueError` at any surprise.

`Channel` and `Listener` carry sockets of the lane over the stream, each with its own window, so that a slow reader
holds up only its own channel. They raise `OSError`, as a socket would, also when the lane is gone.
"""

from __future__ import annotations

import codecs
import errno
import itertools
import os
import select
import socket
import threading
from collections import deque
from contextlib import suppress
from time import monotonic, sleep
from typing import Any, TypeVar
from weakref import WeakSet

from sandbox.errors import LaneError
from sandbox.lanes.backends.backend import Connection
from sandbox.model import Captured, Ending, Finished
from sandbox.runner import protocol
from sandbox.runner.capture import FOLDER
from sandbox.runner.protocol import WINDOW
from sandbox.text import visible

Reply = tuple[dict[str, Any], bytes]

FORKED = "it belongs to the process that this one was forked from"

MAX_UNREAD = 2 * protocol.MAX_FRAME
"""Bytes of frames that may wait in inboxes. Each frame counts `_FRAME_COST` more, so that empty ones add up too."""

_FRAME_COST = 256
_SEND_TIMEOUT, _OPEN_TIMEOUT = 60, 120
_LAST_READS = 16
_PIECE = 64 << 10
_UTF8_CONTINUATION = bytes(range(0x80, 0xC0))
_T = TypeVar("_T")


class Exchange:
    """One conversation with the runner. One thread at a time may receive, and `close` makes it raise `LaneError`."""

    def __init__(self, stream: LaneStream, number: int, lock: threading.Lock) -> None:
        self.number = number
        self.inbox: deque[tuple[Reply, int]] = deque()
        self.arrived = threading.Condition(lock)
        self.closed = False
        self._stream = stream

    def send(self, fields: dict[str, Any], payload: bytes = b"") -> None:
        self._stream.write(protocol.encode(self.number, fields, payload))

    def send_if_alive(self, fields: dict[str, Any]) -> None:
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


class LaneStream:
    """Once it has failed it stays failed, and the lane ends."""

    def __init__(self, connection: Connection) -> None:
        self.failure: str | None = None
        self._connection, self._socket = connection, connection.socket
        self._socket.setblocking(False)
        self._readable = select.poll()
        self._readable.register(self._socket, select.POLLIN)
        self._decoder = protocol.Decoder()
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
                self.write(protocol.encode(exchange.number, {"op": "ping"}))  # the answer wakes its reader

    def alive(self) -> bool:
        """Also notices a lane that died while nobody was waiting on it."""
        with self._lock:
            if not self._reading and not self.failure:
                self._read_for_all(self, 0)
                self._wake_next_reader()
        return not self.failure

    def write(self, data: bytes) -> None:
        with self._writing:
            rest = memoryview(data)
            try:
                while rest and not self.failure:
                    try:
                        rest = rest[self._socket.send(rest) :]
                    except BlockingIOError:
                        self._await_writable()
            except OSError:
                for _ in range(_LAST_READS):  # The better reason is at the end of what the lane has sent.
                    self.alive()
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
                        self._read_for_all(exchange, wait)
                    wait = deadline - monotonic()
                reply, cost = exchange.inbox.popleft()
                self._unread -= cost
                return reply
            finally:
                self._waiting.pop(exchange, None)
                self._wake_next_reader()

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

    def _read_for_all(self, reader: object, wait: float) -> None:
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
            stderr = visible(self._connection.stderr_tail())
            self._fail(f"it ended, saying: {stderr}" if stderr else "it was killed, or its engine went away")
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
        if self._unread > MAX_UNREAD:
            self._fail("it broke the protocol (it sent more than was asked for)")

    def _wake_next_reader(self) -> None:
        if self._waiting and not self._reading:
            next(iter(self._waiting)).arrived.notify()

    def _read(self, wait: float) -> bytes | None:
        try:
            return self._socket.recv(1 << 17) if self._readable.poll(min(wait, 3600) * 1000) else None
        except BlockingIOError:
            return None
        except OSError:
            return b""

    def _await_writable(self) -> None:
        """An engine may keep a dead container's socket open and not read it. Only reading shows that end."""
        writable, deadline = select.poll(), monotonic() + _SEND_TIMEOUT
        writable.register(self._socket, select.POLLOUT)
        while not writable.poll(100) and self.alive():
            if monotonic() > deadline:
                self.fail("it stopped reading requests")


def _disown_all() -> None:
    for stream in list(_streams):
        stream.disown()


_streams: WeakSet[LaneStream] = WeakSet()
os.register_at_fork(after_in_child=_disown_all)


# Replies


def required_field(fields: dict[str, Any], name: str, kind: type[_T]) -> _T:
    value = fields.get(name)
    if type(value) is not kind:
        raise ValueError(f"`{name}` is missing or of the wrong type")
    return value


def optional_field(fields: dict[str, Any], name: str, kind: type[_T]) -> _T | None:
    return None if fields.get(name) is None else required_field(fields, name, kind)


def raise_error(fields: dict[str, Any]) -> None:
    """Raise the `OSError` that this reply carries, if it does."""
    if "errno" in fields:
        name = optional_field(fields, "filename", str)
        raise OSError(required_field(fields, "errno", int), required_field(fields, "message", str), name)


def parse_finished(reply: Reply, keep: int) -> Finished:
    fields = reply[0]
    stdout, stderr, *_ = *parse_captures(reply, keep), Captured(), Captured()
    cwd, exit_code = optional_field(fields, "cwd", str), optional_field(fields, "exit_code", int)
    if exit_code is not None and not 0 <= exit_code <= 255:
        raise ValueError("the exit code is out of range")
    if cwd is not None and (not cwd.startswith("/") or "\0" in cwd or len(cwd) > 4096):
        cwd = None  # the command itself can write this
    variables = optional_field(fields, "variables", dict)
    if variables and not all(isinstance(value, str | None) for value in variables.values()):
        raise ValueError("a variable's value is not text")
    return Finished(
        Ending(required_field(fields, "result", str)),
        exit_code,
        stdout,
        stderr,
        cwd,
        None,
        required_field(fields, "killed", int),
        variables,
    )


def parse_captures(reply: Reply, keep: int) -> list[Captured]:
    """The streams in a reply. Where one was cut, no character is left split."""
    (fields, payload), found, at = reply, [], 0
    for stream in required_field(fields, "streams", list)[:2]:
        if not isinstance(stream, dict):
            raise ValueError("a stream is not an object")
        first, last, size = (
            required_field(stream, "head", int),
            required_field(stream, "tail", int),
            required_field(stream, "size", int),
        )
        file = optional_field(stream, "file", str)
        if min(first, last) < 0 or first + last > min(size, keep, len(payload) - at):
            raise ValueError("a stream's sizes do not add up")
        if file is not None and (file.rpartition("/")[0] != FOLDER or not file.isprintable()):
            raise ValueError("a stream's file is out of place")
        head, tail = payload[at : at + first], payload[at + first : at + first + last]
        at += first + last
        if size > first:
            head, tail = split_unfinished(head)[0], skip_unstarted(tail)
        found.append(Captured(head, tail, size, file, required_field(stream, "saved", int)))
    return found


def parse_readers(fields: dict[str, Any]) -> list[tuple[str, list[str]]]:
    found = []
    for reader in required_field(fields, "readers", list):
        match reader:
            case [str(cwd), list(words)] if "\0" not in cwd and all(isinstance(word, str) for word in words):
                found.append((cwd, words))
            case _:
                raise ValueError("a process is described wrongly")
    return found


def split_unfinished(data: bytes) -> tuple[bytes, bytes]:
    """Split off the start of a UTF-8 character at the end, if there is one."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(data[-3:])
    unfinished = decoder.getstate()[0]
    return data[: len(data) - len(unfinished)], unfinished


def skip_unstarted(data: bytes) -> bytes:
    """Drop the end of a UTF-8 character at the start, if there is one."""
    return data[:3].lstrip(_UTF8_CONTINUATION) + data[3:]


# Sockets in the lane


class Channel:
    """One connection. One thread may `recv` while another does `sendall`; any may `close`."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._changed = threading.Condition()
        self._receiving = self._ended = self._broken = False
        self._received: deque[bytes] = deque()
        self._window, self._unacknowledged, self._held = WINDOW, 0, 0

    def recv(self) -> bytes:
        """The next bytes, or none once the other side has finished writing or this side has closed."""
        with self._changed:
            while not self._received and not self._ended:
                self._receive_frame()
            data = self._received.popleft() if self._received else b""
            self._held -= len(data)
        self._unacknowledged += len(data)
        if self._unacknowledged >= WINDOW // 4:
            self._exchange.send_if_alive({"ack": self._unacknowledged})
            self._unacknowledged = 0
        return data

    def sendall(self, data: bytes) -> None:
        for start in range(0, len(data), _PIECE):
            piece = data[start : start + _PIECE]
            with self._changed:
                while self._window <= 0 and not self._broken:
                    self._receive_frame()
                self._window -= len(piece)
            if not self._broken:
                with suppress(LaneError):
                    self._exchange.send({"data": True}, piece)
                    continue
            raise OSError(errno.EPIPE, "The connection in the lane is closed")

    def shutdown(self) -> None:
        """Say that nothing more will be sent."""
        self._exchange.send_if_alive({"eof": True})

    def close(self) -> None:
        """What was sent is still delivered."""
        _close_socket(self._exchange)

    def _receive_frame(self) -> None:
        """Take in one frame, or wait while the other direction's thread does. Called with the condition held."""
        if self._receiving:
            self._changed.wait()
            return
        self._receiving = True
        self._changed.release()
        try:
            fields, payload = self._exchange.receive(3600) or ({}, b"")
        except LaneError:
            fields, payload = {"eof": True, "broken": True}, b""
        finally:
            self._changed.acquire()
            self._receiving = False
            self._changed.notify_all()
        if payload:
            self._received.append(payload)
            self._held += len(payload)
        flooded = self._held > 2 * WINDOW
        self._window += fields["ack"] if isinstance(fields.get("ack"), int) else 0
        self._ended |= "eof" in fields or flooded
        self._broken |= "broken" in fields or flooded


class Listener:
    """A listening socket in the lane, whose connections arrive on the host."""

    def __init__(self, stream: LaneStream, exchange: Exchange, address: int | str) -> None:
        self._stream, self._exchange, self.address = stream, exchange, address

    def accept(self) -> Channel | None:
        """Wait for the next connection. None once the listener or the lane is closed."""
        with suppress(LaneError):
            while True:
                with suppress(OSError):  # the client gave up, or there are too many
                    if self._exchange.receive(3600):
                        request = {"op": "accept", "listener": self._exchange.number}
                        return Channel(_open_socket(self._stream, request)[0])
        return None

    def close(self) -> None:
        _close_socket(self._exchange)


def open_channel(stream: LaneStream, address: int | str) -> Channel:
    return Channel(_open_socket(stream, {"op": "connect", "address": address})[0])


def open_listener(stream: LaneStream, address: int | str) -> Listener:
    exchange, opened = _open_socket(stream, {"op": "listen", "address": address})
    return Listener(stream, exchange, opened if address == 0 and isinstance(opened, int) else address)


def _open_socket(stream: LaneStream, request: dict[str, Any]) -> tuple[Exchange, object]:
    exchange = stream.open()
    try:
        exchange.send(request)
        fields, _ = exchange.receive(_OPEN_TIMEOUT) or ({"errno": errno.ETIMEDOUT, "message": "The lane is busy"}, b"")
        raise_error(fields)
    except BaseException as error:
        _close_socket(exchange)
        if isinstance(error, LaneError | ValueError):
            raise OSError(errno.ECONNABORTED, f"The lane is gone: {error}") from None
        raise
    return exchange, fields.get("opened")


def _close_socket(exchange: Exchange) -> None:
    if not exchange.closed:
        exchange.close()
        exchange.send_if_alive({"close": True})
