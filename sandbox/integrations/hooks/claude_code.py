"""Claude Code."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from functools import lru_cache
from typing import ClassVar

from sandbox.errors import PolicyError
from sandbox.integrations.hooks import edits
from sandbox.integrations.hooks.agent import Agent, Environ, Reply, home, pre_tool_use
from sandbox.integrations.hooks.events import Edit, Fields, Json, Meaning, Moment, Other, Read, Search, Shell
from sandbox.model import Action
from sandbox.pathnames import within
from sandbox.policy.claude_code import Conversion
from sandbox.policy.files import PolicyFile
from sandbox.policy.layers import Layer, Stamp, stamp
from sandbox.policy.schema import Document

LOCAL_FILE = "settings.local.json"

_MANAGED = "/etc/claude-code/managed-settings.json"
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
    background = "run_in_background=true"
    longer = "Set a longer timeout"
    folder = ".claude"
    advice = "Start Claude Code again. It will ask you in its own prompt."

    def meaning(self, tool: str, arguments: Fields, environ: Environ) -> Meaning:
        text, path = arguments.text, arguments.path
        match tool:
            case "Bash":
                return _bash(arguments, environ)
            case "Monitor" if "command" in arguments.values:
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
        folders = [f"{settings}/plans"] + [f"{settings}/skills", f"{settings}/plugins/cache"] * (not writing)
        if session := _session(event):
            folders += [f"{os.path.dirname(session)}/memory"] + [f"{session}/tool-results"] * (not writing)
            if not writing and os.path.dirname(path).endswith("/tasks"):
                folders.append(_temporary(session, environ))
        return any(within(path, folder) for folder in folders)

    def scratch_folders(self, event: Fields, environ: Environ) -> tuple[str, ...]:
        session = _session(event)
        return (f"{_temporary(session, environ)}/{os.path.basename(session)}/scratchpad",) if session else ()

    def rules(self, workspace: str, environ: Environ) -> tuple[Layer, ...]:
        project = (f"{workspace}/{self.folder}/{name}" for name in (self.file, LOCAL_FILE))
        files = (_MANAGED, f"{self.user_folder(environ)}/{self.file}", *project)
        return tuple(layer for path in files if (state := stamp(path)) and (layer := _command_rules(path, state)))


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


@lru_cache(16)
def _command_rules(path: str, state: Stamp) -> Layer | None:
    conversion = Conversion()
    with suppress(PolicyError):  # Claude Code passes over such a file too.
        conversion.add_file(path)
    ask, deny = (tuple(rule for rule in conversion.rules[action] if rule.bash) for action in (Action.ASK, Action.DENY))
    if not (ask or deny):
        return None
    return Layer(PolicyFile(path, Document(ask=ask, deny=deny), {}), ascii((path, state)), trusted=False)
