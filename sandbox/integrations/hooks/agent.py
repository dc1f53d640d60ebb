"""What must be known about an agent program. Each has a module with one subclass."""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from sandbox.integrations.hooks import client
from sandbox.integrations.hooks.events import Fields, Json, Meaning, Moment, Other
from sandbox.model import Remedy

if TYPE_CHECKING:
    from sandbox.policy.source import LayerSource

Environ = Mapping[str, str]


@dataclass(frozen=True, slots=True)
class Reply:
    decision: Literal["allow", "ask", "pass"]
    """`pass` leaves the call to the agent's own permissions."""
    reason: str = ""
    arguments: Json | None = None
    """All of them, if any was changed."""
    note: str = ""
    """For the model."""


class Agent(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    moments: ClassVar[Mapping[str, Moment]]
    """By the name of the event."""
    prompts: ClassVar[bool] = False
    """Whether a hook can make it ask its user, and wait."""
    phrases: ClassVar[Mapping[Remedy, str]] = {
        Remedy.DIRECT: "use `# sandbox: direct` as the first line",
        Remedy.NETWORK: "use `# sandbox: network` as the first line",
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
    """A settings file that it cannot parse is passed over, hooks and all."""
    denial: ClassVar[str] = ""
    """A rule for `permissions.deny` in its settings, against what it would do before any hook runs."""
    advice: ClassVar[str]
    """What the user has yet to do after installing."""

    @abstractmethod
    def meaning(self, tool: str, arguments: Fields, cwd: str, environ: Environ) -> Meaning: ...

    @abstractmethod
    def spell(self, reply: Reply) -> Json | None:
        """The reply as the agent reads it. None is silence."""

    @abstractmethod
    def handler(self, command: str, seconds: int, gate: bool) -> Json:
        """One hook as its settings hold it. A `gate` must refuse when it fails."""

    @abstractmethod
    def user_folder(self, environ: Environ) -> str: ...

    def refusal(self, reason: str) -> Json:
        return client.refusal(self.name, reason)

    def key(self, call: Fields) -> str:
        """The same before and after a call."""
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
        """Its user's rules, which it can no longer apply to a command that is rewritten. Equal ones share lanes."""

    def unknown(self, tool: str, arguments: Fields) -> Other:
        """A built-in tool that takes a command is a shell that we do not know, and would run on the host."""
        if not tool.startswith("mcp_") and any(key in arguments.values for key in ("command", "cmd")):
            return Other(obstacle=f"{tool} would run outside the sandbox. Use the bash tool instead.")
        return Other()


def home(environ: Environ) -> str:
    return environ.get("HOME") or os.path.expanduser("~")


def pre_tool_use(**fields: object) -> Json:
    """The form that Claude Code and Codex share."""
    given = {name: value for name, value in fields.items() if value}
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **given}}
