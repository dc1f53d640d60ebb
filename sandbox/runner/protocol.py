"""The frames on a lane's stream, the same in both directions: an exchange's number, JSON fields, and raw bytes.

The host opens an exchange with a frame that has an `op`, under a number that it never uses again. Later frames of that
number belong to the same exchange, so any number of calls, jobs and byte channels share the stream.

    op        the host sends                                 the runner answers
    run       a command; then `ack`, `end`, `end_if_writing` `stream` frames, then a `result` (`supervisor`)
              or `input` for a job's terminal
    output    a job's exchange, and how long to wait         the job's new output, or `over`
    readers   a job's exchange                               what reads its terminal (`pseudo_terminal`)
    watched   nothing                                        the inodes that processes watch with inotify
    file      the `name` of an operation, and its `fields`   an `answer` (`file_operations`)
    mounts    paths to guard besides the plan's              which mounts have fallen off (`monitor`)
    listen, accept, connect, ports                           see `sockets`
    ping      nothing                                        nothing, which wakes the host's reader

A request that fails is answered with `errno`, `message` and `filename`. Exchange 0 carries the runner's `ready`.
"""

from __future__ import annotations

import errno
import json
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Fields = dict[str, Any]
    Frame = tuple[int, Fields, bytes, int]
    """The last is its size on the wire."""

MAX_FRAME = 256 << 20
WINDOW = 256 << 10
"""Bytes that one exchange may stream before the other side acknowledges them."""
TERMINAL_ROWS, TERMINAL_COLUMNS = 40, 160

# The file in which a write lane's runner records for the host when its commands write.
RECORD = "/sandbox/activity/record"
INTERVAL = struct.Struct("qq")
"""A start and an end, in nanoseconds of the clock that file systems use."""
UNFINISHED = (1 << 63) - 1
MAX_INTERVALS = 4096
BOOT_ID = "/proc/sys/kernel/random/boot_id"

_HEADER = struct.Struct("<QII")
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=dict)


def encode(exchange: int, fields: Fields, payload: bytes = b"") -> bytes:
    text = _ENCODER.encode(fields).encode()
    if len(text) + len(payload) > MAX_FRAME:
        raise OSError(errno.EFBIG, f"More than {MAX_FRAME >> 20} MiB at once")
    return _HEADER.pack(exchange, len(text), len(payload)) + text + payload


class Decoder:
    """Turns bytes, however they were split, back into frames. Anything else raises `ValueError`."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Frame]:
        buffer, frames = self._buffer, []
        buffer += data
        while len(buffer) >= _HEADER.size:
            exchange, text_size, payload_size = _HEADER.unpack_from(buffer)
            if text_size + payload_size > MAX_FRAME:
                raise ValueError("a frame is too long")
            middle = _HEADER.size + text_size
            end = middle + payload_size
            if len(buffer) < end:
                break
            fields, payload = _parse(buffer[_HEADER.size : middle]), bytes(memoryview(buffer)[middle:end])
            frames.append((exchange, fields, payload, end))
            del buffer[:end]
        return frames


def _parse(text: bytearray) -> Fields:
    try:
        fields = json.loads(text.decode())
    except (ValueError, RecursionError) as error:
        raise ValueError("a frame's fields are not JSON") from error
    if not isinstance(fields, dict):
        raise ValueError("a frame's fields are not an object")
    return fields
