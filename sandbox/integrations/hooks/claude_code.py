"""Claude Code."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from sandbox.fs.files import Stamp, stamp
from sandbox.fs.paths import within
from sandbox.integrations.hooks import edits
from sandbox.integrations.hooks.agent import Agent, Environ, Reply, home, pre_tool_use
from sandbox.integrations.hooks.events import Edit, Fields, Json, Meaning, Moment, Other, Read, Search, Shell
from sandbox.integrations.hooks.own_rules import as_layers, files_in
from sandbox.model import Remedy
from sandbox.policy.claude_settings import restrictions
from sandbox.policy.layers import Layer
from sandbox.workspace.git import checkout_around

LOCAL_FILE = "settings.local.json"
MANAGED_FOLDER = "/etc/claude-code"

_SPACE = " \t\n\v\f\r\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff" + "".join(map(chr, range(0x2000, 0x200B)))
"""What JavaScript trims. Claude Code does that to a path, and for a search it does so after the hook."""
_TIMEOUT = 120_000
_MOST_TIMEOUT = 600_000
_MARGIN = 10_000
"""Milliseconds more for the agent's own timer, so that ours ends the command and says so."""
_MAY_MOVE = re.compile(r"\b(?:cd|pushd|source|eval)\b|(?:^|[\s;&|({])\.\s")


class ClaudeCode(Agent):
    name = "claude-code"
    title = "Claude Code"
    moments: ClassVar = {
        "PreToolUse": Moment.BEFORE,
        "PostToolUse": Moment.AFTER,
        "PostToolUseFailure": Moment.FAILED,
        "PostToolBatch": Moment.SETTLED,
        "UserPromptSubmit": Moment.PROMPTED,
        "SessionEnd": Moment.OVER,
    }
    prompts = True
    phrases: ClassVar = {
        **Agent.phrases,
        Remedy.BACKGROUND: "use run_in_background=true",
        Remedy.LONGER_TIMEOUT: "set a longer timeout, or run_in_background=true",
    }
    folder = ".claude"
    denial = "Workflow(*)"
    """That tool quotes any file that it is given as a script. The usual spelling is `Workflow`, so this one is ours."""
    advice = (
        "Claude Code's Workflow tool is denied there too, because it reads files before any hook can refuse.\n"
        "Start Claude Code again. It will ask you in its own prompt."
    )

    def meaning(self, tool: str, arguments: Fields, cwd: str, environ: Environ) -> Meaning:
        def path(key: str, default: str | None = None) -> str:
            return arguments.path(key, default=default).strip(_SPACE) or "."

        text = arguments.text
        match tool:
            case "Bash":
                return _bash(arguments, environ)
            case "Monitor" if arguments.values.get("ws") is not None:
                obstacle = "Give Monitor either command or ws." if arguments.values.get("command") else ""
                return Other(urls=(arguments.inner("ws").text("url"),), obstacle=obstacle)
            case "Monitor":
                return Shell(text("command"), _TIMEOUT / 1000, background=True)
            case "Read":
                return Read("read_file", path("file_path"))
            case "NotebookRead":
                return Read("read_file", path("notebook_path"))
            case "LSP":
                return Read("read_file", path("filePath"))
            case "LS":
                return Read("list_directory", path("path", default="."))
            case "Write":
                return Edit("write_file", (edits.writing(path("file_path"), text("content")),))
            case "Edit":
                old, new, everywhere = text("old_string"), text("new_string"), arguments.flag("replace_all")
                return Edit("edit_file", (edits.replacing(path("file_path"), old, new, everywhere),))
            case "MultiEdit" | "NotebookEdit":
                return Edit(
                    "edit_file", (edits.somehow(path("file_path" if tool == "MultiEdit" else "notebook_path")),)
                )
            case "Glob":
                return Search("glob", ((path("path", default="."), path("pattern")),), contents=False)
            case "Grep":
                return Search("grep", ((path("path", default="."), "*"),), contents=True, pin="path", exclude="glob")
            case "WebFetch":
                return Other(urls=(text("url"),))
        return self.unknown(tool, arguments)

    def spell(self, reply: Reply) -> Json | None:
        if reply == Reply("pass"):
            return None
        return pre_tool_use(
            permissionDecision=reply.decision != "pass" and reply.decision,
            permissionDecisionReason=reply.reason,
            updatedInput=reply.arguments,
            additionalContext=reply.note,
        )

    def handler(self, command: str, seconds: int, gate: bool) -> Json:
        return {"type": "command", "command": command, "timeout": seconds} | ({"onFailure": "block"} if gate else {})

    def user_folder(self, environ: Environ) -> str:
        return environ.get("CLAUDE_CONFIG_DIR") or os.path.join(home(environ), self.folder)

    def owns(self, path: str, writing: bool, event: Fields, environ: Environ) -> bool:
        """Plans and memory; and for reading, skills, long results and the output of background commands."""
        settings = os.path.realpath(self.user_folder(environ))
        writable, readable = [f"{settings}/plans"], [f"{settings}/skills", f"{settings}/plugins/cache"]
        if session := _session(event):
            writable.append(f"{os.path.dirname(session)}/memory")
            readable.append(f"{session}/tool-results")
            if os.path.dirname(path).endswith("/tasks"):
                readable.append(_temporary(session, environ))
        return any(within(path, folder) for folder in (writable if writing else writable + readable))

    def scratch_folders(self, event: Fields, environ: Environ) -> tuple[str, ...]:
        session = _session(event)
        return (f"{_temporary(session, environ)}/{os.path.basename(session)}/scratchpad",) if session else ()

    def rules(self, workspace: str, environ: Environ) -> SettingsRules:
        managed = (MANAGED_FOLDER, environ.get("CLAUDE_CODE_MANAGED_SETTINGS_PATH", ""))
        start = os.path.realpath(environ.get("CLAUDE_PROJECT_DIR") or workspace)
        return SettingsRules(start, os.path.realpath(self.user_folder(environ)), tuple(filter(None, managed)))


@dataclass(frozen=True, slots=True)
class SettingsRules:
    """A `LayerSource` for the deny and ask rules in Claude Code's settings."""

    start: str
    """The folder in which it was started."""
    user_folder: str
    managed_folders: tuple[str, ...]

    def __call__(self, stamps: dict[str, Stamp | None]) -> list[Layer]:
        layers: list[Layer] = []
        for path, start, base in dict.fromkeys(self._files(stamps)):
            stamps[path] = stamp(path)
            layers += as_layers(path, restrictions(path, start, base))
        return layers

    def _files(self, stamps: dict[str, Stamp | None]) -> Iterator[tuple[str, str, str]]:
        """Each file, with where its relative paths begin, and where those with one leading slash do."""
        start = self.start
        for folder in self.managed_folders:
            yield f"{folder}/managed-settings.json", start, start
            drop_ins = files_in(f"{folder}/managed-settings.d", ".json", stamps)
            yield from ((path, start, start) for path in drop_ins if not os.path.basename(path).startswith("."))
        yield f"{self.user_folder}/remote-settings.json", start, start
        yield f"{self.user_folder}/{ClaudeCode.file}", start, self.user_folder
        yield from ((f"{start}/{ClaudeCode.folder}/{name}", start, start) for name in (ClaudeCode.file, LOCAL_FILE))
        # Local settings are kept at the top of the repository, and for a worktree at the top of the main one.
        if checkout := checkout_around(start):
            for top in (checkout.root, checkout.common_dir.removesuffix("/.git")):
                yield f"{top}/{ClaudeCode.folder}/{LOCAL_FILE}", start, start


def _session(event: Fields) -> str:
    """The session's folder, which stands beside its transcript in the project's."""
    transcript = event.text("transcript_path", default="")
    return transcript and os.path.realpath(transcript).removesuffix(".jsonl")


def _temporary(session: str, environ: Environ) -> str:
    base = environ.get("CLAUDE_CODE_TMPDIR") or environ.get("TMPDIR") or "/tmp"
    return os.path.realpath(f"{base}/claude-{os.getuid()}/{os.path.basename(os.path.dirname(session))}")


def _bash(arguments: Fields, environ: Environ) -> Shell:
    command, background = arguments.text("command"), arguments.flag("run_in_background")
    usual = environ.get("BASH_DEFAULT_TIMEOUT_MS", "")
    timeout = arguments.number("timeout", 0) or (int(usual) if usual.isdecimal() else _TIMEOUT)
    settings: dict[str, object] = {}
    if not background and 0 < timeout < _MOST_TIMEOUT:
        settings["timeout"] = min(int(timeout) + _MARGIN, _MOST_TIMEOUT)
    if "dangerouslyDisableSandbox" in arguments.values:
        settings["dangerouslyDisableSandbox"] = False
    moves = not background and _MAY_MOVE.search(command) is not None
    return Shell(command, timeout / 1000, background, moves=moves, settings=settings)
