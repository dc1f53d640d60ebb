"""Claude Code. It alone can ask its user for a hook, so our questions appear in its own prompt."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import ClassVar

from sandbox.api import HostFolder, work_trees
from sandbox.approval import Request, render
from sandbox.approval.rendering import diff_rows, paint, recap
from sandbox.external import ExternalEdit, ExternalOther, ExternalRead, ExternalSearch, FileEdit
from sandbox.fs.files import Stamp, stamp
from sandbox.fs.paths import within
from sandbox.integrations.hooks.agent import (
    Agent,
    Environ,
    EventKind,
    Fields,
    Json,
    Reply,
    ShellCall,
    Translation,
    as_layers,
    files_in,
    home,
    hosts_of,
    pre_tool_use,
)
from sandbox.model import Remedy
from sandbox.policy.claude_settings import restrictions
from sandbox.policy.layers import Layer
from sandbox.text import visible

LOCAL_FILE = "settings.local.json"
MANAGED_FOLDER = "/etc/claude-code"

MAX_DESCRIPTION = 1950
"""Its prompt shows 2,000 characters of a command's description, and ten lines of a hook's reason."""
_PROMPT_WIDTH = 76
_RECAP_ROWS = 14

_SPACE = " \t\n\v\f\r\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff" + "".join(map(chr, range(0x2000, 0x200B)))
"""What JavaScript trims. Claude Code does that to a path, and for a search it does so after the hook."""
_TIMEOUT_MS = 120_000
MAX_TIMEOUT_MS = 600_000
_MARGIN_MS = 10_000
"""Milliseconds more for the agent's own timer, so that ours ends the command and says so."""
_MAY_MOVE = re.compile(r"\b(?:cd|pushd|source|eval)\b|(?:^|[\s;&|({])\.\s")


class ClaudeCode(Agent):
    name = "claude-code"
    title = "Claude Code"
    events: ClassVar = {
        "PreToolUse": EventKind.BEFORE,
        "PostToolUse": EventKind.AFTER,
        "PostToolUseFailure": EventKind.FAILED,
        "PostToolBatch": EventKind.BATCH_ENDED,
        "UserPromptSubmit": EventKind.PROMPTED,
        "SessionEnd": EventKind.TURN_ENDED,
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

    def translate(self, tool: str, arguments: Fields, cwd: HostFolder, environ: Environ) -> Translation:
        def path(key: str, default: str | None = None) -> str:
            return arguments.path(key, default=default).strip(_SPACE) or "."

        text = arguments.text
        match tool:
            case "Bash":
                return _bash(arguments, environ)
            case "Monitor" if arguments.values.get("ws") is not None:
                obstacle = "Give Monitor either command or ws." if arguments.values.get("command") else ""
                return tool, ExternalOther(hosts_of(arguments.inner("ws").text("url")), obstacle)
            case "Monitor":
                return ShellCall(text("command"), _TIMEOUT_MS / 1000, background=True)
            case "Read":
                return "read_file", ExternalRead(path("file_path"))
            case "NotebookRead":
                return "read_file", ExternalRead(path("notebook_path"))
            case "LSP":
                return "read_file", ExternalRead(path("filePath"))
            case "LS":
                return "list_directory", ExternalRead(path("path", default="."))
            case "Write":
                return "write_file", ExternalEdit((FileEdit.writing(path("file_path"), text("content")),))
            case "Edit":
                old, new, everywhere = text("old_string"), text("new_string"), arguments.flag("replace_all")
                return "edit_file", ExternalEdit((FileEdit.replacing(path("file_path"), old, new, everywhere),))
            case "MultiEdit" | "NotebookEdit":
                file = path("file_path" if tool == "MultiEdit" else "notebook_path")
                return "edit_file", ExternalEdit((FileEdit.unknown(file),))
            case "Glob":
                return "glob", ExternalSearch(((path("path", default="."), path("pattern")),), contents=False)
            case "Grep":
                places = ((path("path", default="."), "*"),)
                return "grep", ExternalSearch(places, contents=True, pin="path", exclude="glob")
            case "WebFetch":
                return tool, ExternalOther(hosts_of(text("url")))
        return self.unknown_tool(tool, arguments)

    def format_reply(self, reply: Reply) -> Json | None:
        if reply == Reply("pass"):
            return None
        return pre_tool_use(
            permissionDecision=reply.decision != "pass" and reply.decision,
            permissionDecisionReason=reply.reason,
            updatedInput=reply.arguments,
            additionalContext=reply.note,
        )

    def hook_entry(self, command: str, seconds: int, gate: bool) -> Json:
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
        for top in work_trees(start):
            yield f"{top}/{ClaudeCode.folder}/{LOCAL_FILE}", start, start


def _session(event: Fields) -> str:
    """The session's folder, which stands beside its transcript in the project's."""
    transcript = event.text("transcript_path", default="")
    return transcript and os.path.realpath(transcript).removesuffix(".jsonl")


def _temporary(session: str, environ: Environ) -> str:
    base = environ.get("CLAUDE_CODE_TMPDIR") or environ.get("TMPDIR") or "/tmp"
    return os.path.realpath(f"{base}/claude-{os.getuid()}/{os.path.basename(os.path.dirname(session))}")


def _bash(arguments: Fields, environ: Environ) -> ShellCall:
    command, background = arguments.text("command"), arguments.flag("run_in_background")
    usual = environ.get("BASH_DEFAULT_TIMEOUT_MS", "")
    timeout = arguments.number("timeout", 0) or (int(usual) if usual.isdecimal() else _TIMEOUT_MS)
    settings: dict[str, object] = {}
    if not background and 0 < timeout < MAX_TIMEOUT_MS:
        settings["timeout"] = min(int(timeout) + _MARGIN_MS, MAX_TIMEOUT_MS)
    if "dangerouslyDisableSandbox" in arguments.values:
        settings["dangerouslyDisableSandbox"] = False
    moves = not background and _MAY_MOVE.search(command) is not None
    return ShellCall(command, timeout / 1000, background, moves=moves, settings=settings)


# A request in its prompt


def prompt_reason(request: Request) -> str:
    return render(request, width=_PROMPT_WIDTH)


def prompt_description(request: Request, publish: Callable[[str], str]) -> str:
    """The whole request if it fits. Otherwise what matters most, and the file in which `publish` has put the whole."""
    if _length(whole := prompt_reason(request)) <= MAX_DESCRIPTION:
        return whole
    path = visible(publish(render(request, everything=True)))
    head = paint(recap(request, _PROMPT_WIDTH, _RECAP_ROWS), False).rstrip("\n")
    diffs = paint(list(diff_rows(_PROMPT_WIDTH, request.changes, False)), False)
    lines = f"Too long to show whole. Read all of it with: less {path}\n{head}\n{diffs}".splitlines(keepends=True)
    kept = sum(used <= MAX_DESCRIPTION for used in accumulate(map(_length, lines)))
    return "".join(lines[:kept]) + ("… cut here" if kept < len(lines) else "")


def _length(text: str) -> int:
    """The length as JavaScript counts it."""
    return len(text.encode("utf-16-le")) // 2
