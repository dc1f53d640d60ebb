"""Gemini CLI. New arguments replace the old ones whole, and its tools guess at paths, so those are pinned.

It ignores a hook's `allow`. It honours `ask`, but that also turns a denial by its own rules, or by Plan Mode, into a
question. So we send neither: a person answers from the queue, and its own permissions have their say afterwards.
"""

from __future__ import annotations

import os
import re
import tomllib
from contextlib import suppress
from typing import ClassVar
from urllib.parse import unquote

from sandbox.api import HostFolder
from sandbox.external import ExternalEdit, ExternalOther, ExternalRead, ExternalSearch, FileEdit
from sandbox.fs.paths import within
from sandbox.integrations.hooks.agent import (
    Agent,
    Environ,
    EventError,
    EventKind,
    Fields,
    Json,
    Reply,
    RuleFolders,
    ShellCall,
    Translation,
    home,
    hosts_of,
    prefix_rule,
)
from sandbox.integrations.hooks.client import GEMINI
from sandbox.model import Remedy
from sandbox.policy.schema import Document, Rule

SYSTEM_FOLDER = "/etc/gemini-cli"

_TIMEOUT = 300.0
"""Seconds. Gemini CLI gives up on a command that is silent for as long."""
_URL = re.compile(r"https?://[^\s\"'<>]+", re.IGNORECASE)
_STRAY_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_PLAN_NAME = re.compile(r"(?:\./)?(?:plans/)?[\w-]+\.md")
"""In Plan Mode such a path is in the plans folder. A hook is not told the mode."""


class Gemini(Agent):
    name = GEMINI
    title = "Gemini CLI"
    events: ClassVar = {
        "BeforeTool": EventKind.BEFORE,
        "AfterTool": EventKind.AFTER,
        "BeforeAgent": EventKind.PROMPTED,
        "AfterAgent": EventKind.TURN_ENDED,
    }
    phrases: ClassVar = {**Agent.phrases, Remedy.BACKGROUND: "use is_background=true"}
    folder = ".gemini"
    takes_comments = True
    advice = (
        "Gemini CLI runs no hooks in a folder that you have not trusted, not even your own. Start it again, and trust\n"
        "the folder. Until then nothing is checked.\n"
        "Keep `sandbox ui` open, or `sandbox watch` in the folder where you start it. You will be asked there."
    )

    def translate(self, tool: str, arguments: Fields, cwd: HostFolder, environ: Environ) -> Translation:
        def file() -> str:
            return _resolved(_without_mention(path("file_path"), cwd), cwd)

        text, path = arguments.text, arguments.path
        folder = path("dir_path", "path", default=".")
        match tool:
            case "run_shell_command":
                return ShellCall(text("command"), _TIMEOUT, arguments.flag("is_background"), folder)
            case "read_file":
                return "read_file", ExternalRead(file(), pin="file_path")
            case "list_directory":
                return "list_directory", ExternalRead(folder, pin="dir_path")
            case "write_file":
                # What may name a plan is not pinned to the workspace, where Plan Mode would refuse to write it.
                name = path("file_path")
                has_link = cwd.resolve(name) != os.path.normpath(os.path.join(cwd.path, name))
                may_be_plan = _PLAN_NAME.fullmatch(name) and not has_link
                pin = "" if may_be_plan else "file_path"
                return "write_file", ExternalEdit((FileEdit.writing(file(), text("content")),), pin)
            case "replace":
                old, new, everywhere = text("old_string"), text("new_string"), arguments.flag("allow_multiple")
                target = _saved_plan(path("file_path"), cwd, environ) or file()
                return "edit_file", ExternalEdit((FileEdit.replacing(target, old, new, everywhere),), pin="file_path")
            case "glob":
                pin = "dir_path" if arguments.values.get("dir_path") else ""
                return "glob", ExternalSearch(((_resolved(folder, cwd), path("pattern")),), contents=False, pin=pin)
            case "grep_search" | "search_file_content":
                # Whichever program it searches with, the last name of the glob holds.
                names = path("include_pattern", "include", default="*")
                names = "*" if names.startswith("!") or "{" in names.rpartition("/")[0] else names.rpartition("/")[2]
                place = _resolved(folder, cwd), f"**/{names or '*'}"
                return "grep", ExternalSearch((place,), contents=True, pin="dir_path")
            case "read_many_files":
                places = tuple((".", pattern.replace("\\", "/")) for pattern in arguments.texts("include"))
                return "read_file", ExternalSearch(places, contents=True, follows_links=True)
            case "web_fetch":
                urls = _URL.findall(f"{text('url', default='')} {text('prompt', default='')}")
                return tool, ExternalOther(hosts_of(*urls))
        return self.unknown_tool(tool, arguments)

    def format_reply(self, reply: Reply) -> Json | None:
        assert reply.decision != "ask"
        changed = {"hookEventName": "BeforeTool", "tool_input": reply.arguments}
        return {"hookSpecificOutput": changed} if reply.arguments else {}

    def hook_entry(self, command: str, seconds: int, gate: bool) -> Json:
        return {"type": "command", "name": "sandbox", "command": command, "timeout": seconds * 1000}

    def user_folder(self, environ: Environ) -> str:
        return os.path.join(environ.get("GEMINI_CLI_HOME") or home(environ), self.folder)

    def rules(self, workspace: str, environ: Environ) -> RuleFolders:
        folders = dict.fromkeys((SYSTEM_FOLDER, self.user_folder(environ), f"{workspace}/{self.folder}"))
        return RuleFolders(tuple(f"{folder}/policies" for folder in folders), ".toml", _prefix_rules)

    def owns(self, path: str, writing: bool, event: Fields, environ: Environ) -> bool:
        """This project's plans and memory, and for reading, long results."""
        if (plans := environ.get("GEMINI_PLANS_DIR")) and within(path, os.path.realpath(plans)):
            return True
        transcript = os.path.realpath(event.text("transcript_path", default="") or "/")
        project = os.path.dirname(os.path.dirname(transcript))
        names = ("plans", "memory") if writing else ("plans", "memory", "tool-outputs")
        ours = within(project, os.path.realpath(self.user_folder(environ)))
        return ours and any(within(path, f"{project}/{name}") for name in names)


def _prefix_rules(text: str) -> Document:
    """The rules that have a `commandPrefix`. A milder one with a higher priority is an exception."""
    prefixes = []
    for rule in tomllib.loads(text).get("rule", ()):
        given = rule.get("commandPrefix") if isinstance(rule, dict) else None
        # A hook is not told the mode, and most calls are made in the default one.
        if given and "default" in rule.get("modes", ["default"]):
            prefixes += [(prefix.split(), rule) for prefix in ([given] if isinstance(given, str) else given)]
    found: dict[str, list[Rule]] = {"deny": [], "ask_user": []}
    for words, rule in prefixes:
        if words and rule.get("decision") in found:
            higher = ((w, r) for w, r in prefixes if r.get("priority", 0) > rule.get("priority", 0))
            spared = [other for other, by in higher if other and by.get("decision") not in ("deny", rule["decision"])]
            found[rule["decision"]].append(prefix_rule(words, rule.get("denyMessage"), spared))
    return Document(deny=tuple(found["deny"]), ask=tuple(found["ask_user"]))


def _resolved(text: str, cwd: HostFolder) -> str:
    """The path with its percent escapes decoded, as its tools do that to the whole absolute path.

    Some decode again after following links, so a path is refused if a second round would lead elsewhere.
    """
    whole = os.path.abspath(os.path.join(cwd.path, text))
    decoded = _decoded(whole)
    path = decoded if decoded != whole or text.startswith("~") else text
    if "\0" in path or _decoded(real := cwd.resolve(path)) != real:
        raise EventError(f"Gemini CLI could take the percent escapes in {text} for another path. Use a shell command.")
    return path


def _decoded(path: str) -> str:
    """As `decodeURIComponent`. Where that fails, Gemini CLI keeps the whole path as it is."""
    with suppress(UnicodeError):
        if not _STRAY_PERCENT.search(path):
            return unquote(path, errors="strict")
    return path


def _without_mention(text: str, cwd: HostFolder) -> str:
    """The `@` of `@src/a.py` is dropped, unless a file or a folder has it in its name."""
    if not text.startswith("@") or cwd.has(text.partition("/")[0]):
        return text
    return text[1:].lstrip("/") or text


def _saved_plan(name: str, cwd: HostFolder, environ: Environ) -> str:
    """The plan of this name, if there is one and the workspace has no such file."""
    plans = environ.get("GEMINI_PLANS_DIR")
    if plans and _PLAN_NAME.fullmatch(name) and not cwd.has(name, follow=False):
        plan = _resolved(os.path.join(plans, name), cwd)
        return plan if cwd.has_file(plan) else ""
    return ""
