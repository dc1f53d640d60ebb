"""Codex. It takes `ask`, and `allow` without new arguments, for a hook's failure, and then goes on."""

from __future__ import annotations

import os
import re
from typing import ClassVar

from sandbox.integrations.hooks import edits
from sandbox.integrations.hooks.agent import Agent, Environ, Reply, home, pre_tool_use
from sandbox.integrations.hooks.events import Edit, Fields, Json, Meaning, Moment, Other, Read, Shell

_TIMEOUT = 120.0
"""Seconds. Codex has no limit of its own to tell a hook."""
_PATCH_IN_SHELL = re.compile(r"\s*(?:cd\s[^\n&]*&&\s*)?apply_?patch\b")


class Codex(Agent):
    name = "codex"
    title = "Codex"
    moments: ClassVar = {"PreToolUse": Moment.BEFORE, "PostToolUse": Moment.AFTER, "Stop": Moment.OVER}
    folder = ".codex"
    file = "hooks.json"
    takes_bom = False
    advice = (
        "Codex skips hooks until you trust them: start it, and do that under /hooks. Until then nothing is checked.\n"
        "Keep `sandbox watch` open in another terminal. That is where you will be asked."
    )

    def meaning(self, tool: str, arguments: Fields, environ: Environ) -> Meaning:
        match tool:
            case "Bash" if _PATCH_IN_SHELL.match(arguments.text("command")):
                return Other(obstacle="The sandbox's shell has no apply_patch. Call the apply_patch tool itself.")
            case "Bash":
                return Shell(arguments.text("command"), _TIMEOUT)
            case "apply_patch":
                return Edit("edit_file", edits.patching(arguments.text("command")))
            case "view_image":
                return Read("read_file", arguments.path("path"))
        return self.unknown(tool, arguments)

    def spell(self, reply: Reply) -> Json | None:
        assert reply.decision != "ask"
        return pre_tool_use(permissionDecision="allow", updatedInput=reply.arguments) if reply.arguments else None

    def handler(self, command: str, seconds: int, gate: bool) -> Json:
        more = {"onFailure": "block", "statusMessage": "sandbox: checking (questions appear in `sandbox watch`)"}
        return {"type": "command", "command": command, "timeout": seconds} | (more if gate else {})

    def user_folder(self, environ: Environ) -> str:
        return environ.get("CODEX_HOME") or os.path.join(home(environ), self.folder)
