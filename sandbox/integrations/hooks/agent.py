"""`Agent`: all that the hooks must know about one agent program, and what its three subclasses share.

A subclass translates in both directions: from the agent's event to a `ShellCall` or one of the descriptions in
`sandbox.external`, and from our `Reply` to the JSON that the agent reads. It decides nothing.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, ClassVar, Literal
from urllib.parse import unquote, urlsplit

from sandbox.api import HostFolder
from sandbox.errors import SandboxError
from sandbox.external import ExternalOther, ExternalUse, is_unicode
from sandbox.fs.files import Stamp, stamp
from sandbox.integrations.hooks import client
from sandbox.model import Remedy
from sandbox.policy.layers import Layer
from sandbox.policy.policy_file import PolicyFile, error_at, read_bytes
from sandbox.policy.schema import Document, Rule
from sandbox.policy.source import LayerSource

Json = dict[str, Any]
Environ = Mapping[str, str]

MAX_EVENT_BYTES = 64 << 20


class EventError(SandboxError):
    """The agent sent something that cannot be judged."""


class EventKind(Enum):
    BEFORE = auto()
    """A tool is about to run, and the agent waits for our reply."""
    AFTER = auto()
    FAILED = auto()
    BATCH_ENDED = auto()
    """The calls that the event lists are over, whether or not they ran."""
    PROMPTED = auto()
    """The user has sent a message. That is a checkpoint, and a question that is still open was dismissed."""
    TURN_ENDED = auto()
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


def parse_event(data: bytes) -> Fields:
    if len(data) > MAX_EVENT_BYTES:
        raise EventError(f"The hook's input is over {MAX_EVENT_BYTES >> 20} MiB.")
    try:
        values = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise EventError(f"The hook's input is not JSON: {error}.") from None
    if not isinstance(values, dict):
        raise EventError("The hook's input is not a JSON object.")
    return Fields("The hook's input", values)


@dataclass(frozen=True, slots=True)
class ShellCall:
    """A call of the agent's shell tool, which becomes a call of our `bash`."""

    command: str
    timeout: float
    background: bool = False
    cwd: str = "."
    moves: bool = False
    """Whether the agent expects a `cd` to carry over."""
    settings: Mapping[str, object] = field(default_factory=dict)
    """Arguments to set, beside the command, in the rewritten call."""


Translation = ShellCall | tuple[str, ExternalUse]
"""A command for us to run, or the name under which one of the agent's own tools is judged, with what it would do."""


@dataclass(frozen=True, slots=True)
class Reply:
    decision: Literal["allow", "ask", "deny", "pass"]
    """`pass` leaves the call to the agent's own permissions."""
    reason: str = ""
    arguments: Json | None = None
    """All of them, if any was changed."""
    note: str = ""
    """For the model."""


class Agent(ABC):
    """One agent program: how it speaks to hooks, and where it keeps its settings. It holds no state."""

    name: ClassVar[str]
    title: ClassVar[str]
    events: ClassVar[Mapping[str, EventKind]]
    """What each event that we hook means, by the agent's name for it."""
    prompts: ClassVar[bool] = False
    """Whether a hook can make it ask its user, and wait."""
    phrases: ClassVar[Mapping[Remedy, str]] = {
        Remedy.DIRECT: "use `# sandbox: direct` as the first line",
        Remedy.NETWORK: "use `# sandbox: network` as the first line",
        Remedy.FILES: "use `# sandbox: files=PATH` as the first line",
        Remedy.PORTS: "use `# sandbox: ports=PORT` as the first line",
        Remedy.BACKGROUND: "use `# sandbox: background` as the first line",
        Remedy.LONGER_TIMEOUT: "make `# sandbox: timeout=SECONDS` the first line, or `# sandbox: background`",
        Remedy.FOLLOW_JOB: "to read its output, send that to a file in /tmp. End it with kill",
    }
    """How its model follows each remedy, with the shell tool that it has."""
    folder: ClassVar[str]
    """Where its settings are, in a project and by default in the home folder."""
    file: ClassVar[str] = "settings.json"
    takes_comments: ClassVar[bool] = False
    takes_bom: ClassVar[bool] = True
    """Whether its settings may start with a byte order mark. It ignores a file that it cannot parse, hooks and all."""
    denial: ClassVar[str] = ""
    """A rule for `permissions.deny` in its settings, against what it would do before any hook runs."""
    advice: ClassVar[str]
    """What the user has yet to do after installing."""

    @abstractmethod
    def translate(self, tool: str, arguments: Fields, cwd: HostFolder, environ: Environ) -> Translation:
        """Say what one of its tool calls would do. Raises `EventError` for arguments that cannot be judged."""

    @abstractmethod
    def format_reply(self, reply: Reply) -> Json | None:
        """The reply as the agent reads it, or None to print nothing."""

    @abstractmethod
    def hook_entry(self, command: str, seconds: int, gate: bool) -> Json:
        """One hook as its settings hold it. A `gate` runs before a call, and must refuse the call if it fails."""

    @abstractmethod
    def user_folder(self, environ: Environ) -> str: ...

    def refusal(self, reason: str) -> Json:
        return client.refusal(self.name, reason)

    def key(self, call: Fields) -> str:
        """What identifies a call, in the events both before and after it."""
        given = call.text("tool_use_id", default="")
        return given or json.dumps([call.values.get("tool_name"), call.values.get("tool_input")], sort_keys=True)

    def owns(self, path: str, writing: bool, event: Fields, environ: Environ) -> bool:
        """Whether a path outside the workspace is the agent's own working memory, which it guards itself."""
        return False

    def scratch_folders(self, event: Fields, environ: Environ) -> tuple[str, ...]:
        """Folders that it makes in the host's /tmp for its model to write in."""
        return ()

    @abstractmethod
    def rules(self, workspace: str, environ: Environ) -> LayerSource:
        """Its user's own deny and ask rules, as layers of the policy. Hooks with equal sources share a sandbox.

        The agent checks them against the command that we rewrite a call to, where they never match. So we apply them to
        the real one. They can only tighten the policy.
        """

    def unknown_tool(self, tool: str, arguments: Fields) -> Translation:
        """A built-in tool that takes a command is a shell that we do not know, and would run on the host."""
        if not tool.startswith("mcp_") and any(key in arguments.values for key in ("command", "cmd")):
            return tool, ExternalOther(obstacle=f"{tool} would run outside the sandbox. Use the bash tool instead.")
        return tool, ExternalOther()


def home(environ: Environ) -> str:
    return environ.get("HOME") or os.path.expanduser("~")


def pre_tool_use(**fields: object) -> Json:
    """The form that Claude Code and Codex share."""
    given = {name: value for name, value in fields.items() if value}
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **given}}


def hosts_of(*urls: str) -> tuple[str, ...]:
    """The hosts that these URLs name, read as browsers read them, since the agents do."""
    with suppress(ValueError):
        plain = (re.sub(r"^\s*(\w+):/*", r"\1://", url.replace("\\", "/")) for url in urls)
        return tuple(unquote(host) for url in plain if (host := urlsplit(url).hostname))
    raise EventError("That is not a URL.")


# An agent's own rules


@dataclass(frozen=True, slots=True)
class RuleFolders:
    """A `LayerSource` for the rule files in some folders."""

    folders: tuple[str, ...]
    suffix: str
    convert: Callable[[str], Document]
    """Takes a file's text. If it raises `ValueError`, every call is refused until the file is mended."""

    def __call__(self, stamps: dict[str, Stamp | None]) -> list[Layer]:
        layers = []
        for path in (path for folder in self.folders for path in files_in(folder, self.suffix, stamps)):
            stamps[path] = stamp(path)
            try:
                layers += as_layers(path, self.convert((read_bytes(path) or b"").decode()))
            except (ValueError, SyntaxError, TypeError) as error:
                raise error_at(path, None, f"the hook cannot apply these rules: {error}") from None
        return layers


def files_in(folder: str, suffix: str, stamps: dict[str, Stamp | None]) -> list[str]:
    stamps[folder] = stamp(folder)
    try:
        return sorted(f"{folder}/{name}" for name in os.listdir(folder) if name.endswith(suffix))
    except OSError:
        return []


def as_layers(path: str, rules: Document) -> list[Layer]:
    """The digest covers only the rules, since agents rewrite these files whenever their user allows something."""
    if not (rules.deny or rules.ask):
        return []
    return [Layer(PolicyFile(path, rules, {}), hashlib.sha256(ascii(rules).encode()).hexdigest(), trusted=False)]


def prefix_rule(words: Iterable[str], reason: str | None, spared: Iterable[Iterable[str]] = ()) -> Rule:
    exceptions = [shlex.join(other) for other in spared]
    return Rule.model_validate({"bash": shlex.join(words), "reason": reason or None, "except": exceptions})
