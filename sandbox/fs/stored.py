"""A small JSON file of our own state, which carries the version of its format."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from sandbox.errors import SetupError
from sandbox.fs.files import write_atomically

T = TypeVar("T")

_adapters: dict[type, TypeAdapter[Any]] = {}


def load(path: Path, kind: type[T], version: int) -> T | None:
    """The dataclass that `save` wrote, or None if there is no file. `version` is the latest that the caller knows."""
    try:
        return read(path, kind, version, "Upgrade sandbox to use it.", ". Restore it, or give up that sandbox.")
    except FileNotFoundError:
        return None


def read(path: Path, kind: type[T], version: int, if_newer: str, if_damaged: str) -> T:
    """As `load`, for a file that must exist. The two texts end its errors, `if_damaged` with its own punctuation."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] > version:
            raise SetupError(f"{path} is from a newer release. {if_newer}")
        found: T = (_adapters.get(kind) or _adapters.setdefault(kind, TypeAdapter(kind))).validate_python(stored)
    except (ValueError, KeyError, TypeError):
        raise SetupError(f"{path} is damaged{if_damaged}") from None
    return found


def save(path: Path, value: Any, version: int, *, durable: bool) -> None:
    write_atomically(path, json.dumps({"version": version, **asdict(value)}).encode(), durable=durable)
