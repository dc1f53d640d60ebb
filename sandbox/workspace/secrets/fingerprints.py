"""Lets later processes recognise a value that a command was given, without the value being stored.

A fingerprint is a needle's length, its salted hash, and its shape: two bits for each of its first twelve bytes. Output
is searched for the shape, and only what has it is hashed. The file holds one fingerprint a line, as a JSON array.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from sandbox.fs.files import locked, write_atomically
from sandbox.workspace.secrets.masking import ANCHOR_BYTES, MAX_NEEDLE, Anchors, Span, last_line

MAX_FINGERPRINTS = 20_000
"""Beyond this, the oldest are forgotten."""
MIN_IN_BASE64 = 24
"""The shapes of a value's base64 forms together tell its first nine bytes, so short values are not kept in those."""

_SHAPE = bytes(ord(" ") if chr(byte) in " \t\r\n" else b"abcd"[(byte ^ byte >> 2) & 3] for byte in range(256))
_FIRST_WORD = re.compile(rb"[!-~]*")


class Fingerprint(NamedTuple):
    shape: str
    length: int
    salt: str
    digest: str
    label: str

    def fits(self, needle: bytes) -> bool:
        return len(needle) == self.length and _digest(self.salt, needle) == self.digest


class Fingerprints:
    """The `Finder` of needles that are known only by their fingerprints."""

    def __init__(self, prints: Iterable[Fingerprint]) -> None:
        self._by_shape: dict[bytes, list[Fingerprint]] = defaultdict(list)
        for one in prints:
            self._by_shape[one.shape.encode()].append(one)
        self._anchors = Anchors(self._by_shape)

    def of(self, needle: bytes) -> Fingerprint | None:
        return next((one for one in self._by_shape.get(_shape(needle), ()) if one.fits(needle)), None)

    def spans(self, data: bytes) -> Iterator[Span]:
        for at, shape in self._anchors.candidates(data.translate(_SHAPE)):
            for one in self._by_shape.get(shape, ()):
                if one.fits(data[at : at + one.length]):
                    yield at, at + one.length, os.fsencode(one.label)

    def unfinished(self, data: bytes) -> Span:
        for start in last_line(data):
            shape = _shape(data[start:])
            longer = any(one.length > len(data) - start for one in self._by_shape.get(shape, ()))
            if longer or self._anchors.continues(shape):
                return start, len(data), b""
        return len(data), len(data), b""

    def unstarted(self, data: bytes) -> Span:
        """How a needle ends is not known, so any first word may be the end of one."""
        word = _FIRST_WORD.match(data, 0, MAX_NEEDLE)
        return 0, word.end() if word else 0, b""


def load(path: str) -> list[Fingerprint]:
    try:
        with open(path, "rb") as file:
            return _parsed(file.read())
    except FileNotFoundError:
        return []


def save(path: str, needles: Mapping[bytes, bytes]) -> None:
    """Add the needles that the file lacks, and put it on disk. Any number of processes may do so at once."""
    with locked(f"{path}.lock", create=True):
        prints = load(path)
        known, salt = Fingerprints(prints), os.urandom(8).hex()
        new = [
            Fingerprint(_shape(needle).decode(), len(needle), salt, _digest(salt, needle), os.fsdecode(label))
            for needle, label in needles.items()
            if not known.of(needle)
        ]
        if new:
            lines = (json.dumps(one) + "\n" for one in (prints + new)[-MAX_FINGERPRINTS:])
            write_atomically(path, "".join(lines).encode(), durable=True)


def _parsed(content: bytes) -> list[Fingerprint]:
    """A damaged line loses only itself."""
    prints = []
    for line in content.splitlines():
        with suppress(ValueError, TypeError):
            shape, length, salt, digest, label = json.loads(line)
            if shape:
                prints.append(Fingerprint(str(shape), int(length), str(salt), str(digest), str(label)))
    return prints


def _shape(needle: bytes) -> bytes:
    return needle[:ANCHOR_BYTES].translate(_SHAPE)


def _digest(salt: str, needle: bytes) -> str:
    return hashlib.blake2b(salt.encode() + needle, digest_size=8).hexdigest()
