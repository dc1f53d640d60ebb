"""Gemini CLI. New arguments replace the old ones whole, and its tools guess at paths, so those are pinned."""

from __future__ import annotations

import os
import re
from typing import ClassVar

from sandbox.integrations.hooks import edits
from sandbox.integrations.hooks.agent import Agent, Environ, Reply, home
from sandbox.integrations.hooks.client import GEMINI
from sandbox.integrations.hooks.events import Edit, Fields, Json, Meaning, Moment, Other, Read, Search, Shell
from sandbox.pathnames import within

_TIMEOUT = 300.0
"""Seconds. Gemini CLI gives up on a command that is silent for as long."""
_URL = re.compile(r"https?://[^\s\"'<>]+", re.IGNORECASE)


class Gemini(Agent):
    name = GEMINI
    title = "Gemini CLI"
    moments: ClassVar = {"BeforeTool": Moment.BEFORE, "AfterTool": Moment.AFTER, "AfterAgent": Moment.OVER}
    background = "is_background=true"
    folder = ".gemini"
    takes_comments = True
    advice = (
        "Start Gemini CLI again, and keep `sandbox watch` open in another terminal. That is where you will be asked."
    )

    def meaning(self, tool: str, arguments: Fields, environ: Environ) -> Meaning:
        text, path = arguments.text, arguments.path
        folder = path("dir_path", "path", default=".")
        match tool:
            case "run_shell_command":
                return Shell(text("command"), _TIMEOUT, arguments.flag("is_background"), folder)
            case "read_file":
                return Read("read_file", path("file_path"), pin="file_path")
            case "list_directory":
                return Read("list_directory", folder, pin="dir_path")
            case "write_file":
                return Edit("write_file", (edits.writing(path("file_path"), text("content")),), pin="file_path")
            case "replace":
                old, new, everywhere = text("old_string"), text("new_string"), arguments.flag("allow_multiple")
                return Edit("edit_file", (edits.replacing(path("file_path"), old, new, everywhere),), pin="file_path")
            case "glob":
                return Search("glob", ((folder, path("pattern")),), contents=False)
            case "grep_search" | "search_file_content":
                # Whichever program it searches with, the last name of the glob holds.
                names = path("include_pattern", "include", default="*")
                names = "*" if names.startswith("!") or "{" in names.rpartition("/")[0] else names.rpartition("/")[2]
                return Search("grep", ((folder, f"**/{names or '*'}"),), contents=True, pin="dir_path")
            case "read_many_files":
                places = tuple((".", pattern.replace("\\", "/")) for pattern in arguments.texts("include"))
                return Search("read_file", places, contents=True, follows_links=True)
            case "web_fetch":
                return Other(urls=tuple(_URL.findall(f"{text('url', default='')} {text('prompt', default='')}")))
        return self.unknown(tool, arguments)

    def spell(self, reply: Reply) -> Json | None:
        assert reply.decision != "ask"
        answer: Json = {} if reply.decision == "pass" else {"decision": "allow"}
        if reply.arguments:
            answer["hookSpecificOutput"] = {"hookEventName": "BeforeTool", "tool_input": reply.arguments}
        return answer

    def handler(self, command: str, seconds: int, gate: bool) -> Json:
        return {"type": "command", "name": "sandbox", "command": command, "timeout": seconds * 1000}

    def user_folder(self, environ: Environ) -> str:
        return os.path.join(environ.get("GEMINI_CLI_HOME") or home(environ), self.folder)

    def owns(self, path: str, writing: bool, event: Fields, environ: Environ) -> bool:
        """This project's plans and memory, and for reading, long results."""
        transcript = os.path.realpath(event.text("transcript_path", default="") or "/")
        project = os.path.dirname(os.path.dirname(transcript))
        names = ("plans", "memory") if writing else ("plans", "memory", "tool-outputs")
        ours = within(project, os.path.realpath(self.user_folder(environ)))
        return ours and any(within(path, f"{project}/{name}") for name in names)
