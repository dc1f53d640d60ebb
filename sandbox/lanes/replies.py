"""Turns the runner's replies into typed values. They are untrusted: any surprise raises `ValueError`."""

import codecs
from typing import Any, TypeVar

from sandbox.lanes.stream import Reply
from sandbox.model import Captured, Ending, Finished
from sandbox.runner.capture import FOLDER

T = TypeVar("T")

_CONTINUATION = bytes(range(0x80, 0xC0))


def field(fields: dict[str, Any], name: str, kind: type[T]) -> T:
    value = fields.get(name)
    if type(value) is not kind:
        raise ValueError(f"`{name}` is missing or of the wrong type")
    return value


def optional(fields: dict[str, Any], name: str, kind: type[T]) -> T | None:
    return None if fields.get(name) is None else field(fields, name, kind)


def raise_error(fields: dict[str, Any]) -> None:
    """Raise the `OSError` that this reply carries, if it does."""
    if "errno" in fields:
        name = optional(fields, "filename", str)
        raise OSError(field(fields, "errno", int), field(fields, "message", str), *([] if name is None else [name]))


def finished(reply: Reply, keep: int) -> Finished:
    fields = reply[0]
    stdout, stderr, *_ = *captures(reply, keep), Captured(), Captured()
    cwd, exit_code = optional(fields, "cwd", str), optional(fields, "exit_code", int)
    if exit_code is not None and not 0 <= exit_code <= 255:
        raise ValueError("the exit code is out of range")
    if cwd is not None and (not cwd.startswith("/") or "\0" in cwd or len(cwd) > 4096):
        cwd = None  # the command itself can write this
    return Finished(
        Ending(field(fields, "result", str)), exit_code, stdout, stderr, cwd, None, field(fields, "killed", int)
    )


def captures(reply: Reply, keep: int) -> list[Captured]:
    """The streams in a reply. Where one was cut, no character is left split."""
    (fields, payload), found, at = reply, [], 0
    for stream in field(fields, "streams", list)[:2]:
        if not isinstance(stream, dict):
            raise ValueError("a stream is not an object")
        first, last, size = field(stream, "head", int), field(stream, "tail", int), field(stream, "size", int)
        file = optional(stream, "file", str)
        if min(first, last) < 0 or first + last > min(size, keep, len(payload) - at):
            raise ValueError("a stream's sizes do not add up")
        if file is not None and (file.rpartition("/")[0] != FOLDER or not file.isprintable()):
            raise ValueError("a stream's file is out of place")
        head, tail = payload[at : at + first], payload[at + first : at + first + last]
        at += first + last
        if size > first:
            head, tail = split_unfinished(head)[0], skip_unstarted(tail)
        found.append(Captured(head, tail, size, file, field(stream, "saved", int)))
    return found


def split_unfinished(data: bytes) -> tuple[bytes, bytes]:
    """Split off the start of a UTF-8 character at the end, if there is one."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(data[-3:])
    unfinished = decoder.getstate()[0]
    return data[: len(data) - len(unfinished)], unfinished


def skip_unstarted(data: bytes) -> bytes:
    """Drop the end of a UTF-8 character at the start, if there is one."""
    return data[:3].lstrip(_CONTINUATION) + data[3:]
