"""Policy files that have been validated, kept in the state folder so that the next process need not do so again.

An entry counts only for the same bytes, read by the same code. Anything else, a damaged entry too, is parsed afresh.
"""

from __future__ import annotations

import hashlib
import marshal
import os
import sys
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import pydantic

from sandbox import places
from sandbox.policy import schema
from sandbox.policy.files import PolicyFile

MOST = 64
_SEAL = hashlib.sha256().digest_size


def folder() -> Path:
    return places.state_dir() / "policies"


@lru_cache(maxsize=16)
def parsed(content: bytes, path: str) -> PolicyFile:
    """What `reader.parse` gives."""
    name = hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
    with suppress(OSError):
        stored = (folder() / name).read_bytes()
        if stored[:_SEAL] == _seal(content, body := stored[_SEAL:]):
            document, lines = marshal.loads(body)
            return PolicyFile(path, _rebuilt(document), lines)

    from sandbox.policy.reader import parse

    file = parse(content, path)
    body = marshal.dumps((_plain(file.document), file.lines))
    with suppress(OSError):
        _make_room()
        (folder() / name).write_bytes(_seal(content, body) + body)
    return file


def _seal(content: bytes, body: bytes) -> bytes:
    return hashlib.sha256(_code() + hashlib.sha256(content).digest() + body).digest()


@cache
def _code() -> bytes:
    """This package's own text stands for its version, since a checkout changes without a new release."""
    sources = (source.read_bytes() for source in sorted(Path(__file__).parent.glob("*.py*")))
    return hashlib.sha256(b"".join([f"{sys.version} {pydantic.VERSION}".encode(), *sources])).digest()


def _plain(value: Any) -> Any:
    """A document holds no lists, so a list can stand for a section."""
    if isinstance(value, schema.Section):
        return [type(value).__name__, {name: _plain(getattr(value, name)) for name in value.model_fields_set}]
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value


def _rebuilt(value: Any) -> Any:
    if isinstance(value, list):
        section, fields = value
        return getattr(schema, section).model_construct(**{name: _rebuilt(field) for name, field in fields.items()})
    return tuple(map(_rebuilt, value)) if isinstance(value, tuple) else value


def _make_room() -> None:
    folder().mkdir(mode=0o700, exist_ok=True)
    for oldest in sorted(folder().iterdir(), key=os.path.getmtime, reverse=True)[MOST - 1 :]:
        oldest.unlink()
