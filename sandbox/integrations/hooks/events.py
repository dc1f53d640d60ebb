"""What agents send, and what their tool calls mean, in words that are the same for all of them."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from sandbox.errors import SandboxError
from sandbox.model import Change

Json = dict[str, Any]

MAX_EVENT = 64 << 20


class EventError(SandboxError):
    """The agent sent something that cannot be judged."""


class Moment(Enum):
    BEFORE = auto()
    AFTER = auto()
    FAILED = auto()
    SETTLED = auto()
    """The calls that the event lists are over, whether or not they ran."""
    PROMPTED = auto()
    """The user has sent a message, so a question that is still open was dismissed."""
    OVER = auto()
    """All of the session's calls are over."""


@dataclass(frozen=True, slots=True)
class Fields:
    """A JSON object whose values are checked as they are taken. Null counts as absent."""

    name: str
    values: Json

    def text(self, *keys: str, default: str | None = None) -> str:
        """The first of `keys` that is there."""
        value = self._take(keys, str, "a string", default)
        return str(value)

    def path(self, *keys: str, default: str | None = None) -> str:
        path = self.text(*keys, default=default) or default
        if not path or "\0" in path or not is_unicode(path):
            raise EventError(f"{self.name}: `{keys[0]}` must be a path.")
        return path

    def number(self, key: str, default: float) -> float:
        return float(self._take((key,), (int, float), "a number", default))

    def flag(self, key: str) -> bool:
        return bool(self._take((key,), bool, "true or false", False))

    def texts(self, key: str) -> list[str]:
        items = self._take((key,), list, "a list of strings", None)
        return [Fields(self.name, {key: item}).path(key) for item in items]

    def inner(self, key: str) -> Fields:
        return Fields(key, self._take((key,), dict, "an object", None))

    def _take(self, keys: tuple[str, ...], kind: type | tuple[type, ...], what: str, default: object) -> Any:
        value = next((self.values[key] for key in keys if self.values.get(key) is not None), default)
        if not isinstance(value, kind):
            raise EventError(
                f"{self.name}: `{keys[0]}` must be {what}, and is {'missing' if value is None else 'not'}."
            )
        return value


def parse(data: bytes) -> Fields:
    if len(data) > MAX_EVENT:
        raise EventError(f"The hook's input is over {MAX_EVENT >> 20} MiB.")
    try:
        values = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise EventError(f"The hook's input is not JSON: {error}.") from None
    if not isinstance(values, dict):
        raise EventError("The hook's input is not a JSON object.")
    return Fields("The hook's input", values)


def is_unicode(path: str) -> bool:
    """If not, the agent and we would take it for different files."""
    try:
        path.encode()
    except UnicodeError:
        return False
    return True


@dataclass(frozen=True, slots=True)
class Shell:
    command: str
    timeout: float
    background: bool = False
    cwd: str = "."
    moves: bool = False
    """Whether the agent expects a `cd` to carry over."""
    settings: Mapping[str, object] = field(default_factory=dict)
    """Arguments to set, beside the command, in the rewritten call."""


@dataclass(frozen=True, slots=True)
class Read:
    tool: str
    path: str
    pin: str = ""
    """The argument to replace by the path that was judged, where the tool might read it otherwise."""


@dataclass(frozen=True, slots=True)
class FileEdit:
    path: str
    describe: Callable[[str, bytes | None], Change]
    """The change, given the name to show and what the file holds now."""


@dataclass(frozen=True, slots=True)
class Edit:
    tool: str
    files: tuple[FileEdit, ...]
    pin: str = ""


@dataclass(frozen=True, slots=True)
class Search:
    tool: str
    places: tuple[tuple[str, str], ...]
    """Each a folder or file, and a glob for what is looked at in it."""
    contents: bool
    """Whether it reads files, and not only their names."""
    follows_links: bool = False
    pin: str = ""
    exclude: str = ""
    """The argument that takes ripgrep's globs, if there is one."""


@dataclass(frozen=True, slots=True)
class Other:
    """A tool that we cannot see into."""

    urls: tuple[str, ...] = ()
    obstacle: str = ""


Meaning = Shell | Read | Edit | Search | Other
