"""Codex. It takes `ask`, and `allow` without new arguments, for a hook's failure, and then goes on."""

from __future__ import annotations

import ast
import math
import os
import re
from itertools import product
from typing import ClassVar

from sandbox.fs.paths import parents, within
from sandbox.integrations.hooks import edits
from sandbox.integrations.hooks.agent import Agent, Environ, Reply, home, pre_tool_use
from sandbox.integrations.hooks.events import Edit, Fields, Json, Meaning, Moment, Other, Read, Shell
from sandbox.integrations.hooks.own_rules import RuleFolders, prefix_rule
from sandbox.policy.schema import Document, Rule
from sandbox.workspace.git import checkout_around

SYSTEM_FOLDER = "/etc/codex"
MAX_ALTERNATIVES = 1000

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
        "Keep `sandbox watch` open in the folder where you start it. That is where you will be asked."
    )

    def meaning(self, tool: str, arguments: Fields, cwd: str, environ: Environ) -> Meaning:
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

    def rules(self, workspace: str, environ: Environ) -> RuleFolders:
        top = checkout.root if (checkout := checkout_around(workspace)) else workspace
        project = (f"{folder}/{self.folder}" for folder in (workspace, *parents(workspace)) if within(folder, top))
        folders = dict.fromkeys((SYSTEM_FOLDER, self.user_folder(environ), *project))
        return RuleFolders(tuple(f"{folder}/rules" for folder in folders), ".rules", _prefix_rules)


def _prefix_rules(text: str) -> Document:
    """The file is Starlark, which Python can parse. Nothing in it is run, so a rule's values must be written out."""
    found: dict[str, list[Rule]] = {"forbidden": [], "prompt": []}
    for call in ast.walk(ast.parse(text)):
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "prefix_rule":
            given = dict(zip(("pattern", "decision"), call.args, strict=False))
            given |= {str(keyword.arg): keyword.value for keyword in call.keywords}
            try:
                if "decision" not in given or (decision := ast.literal_eval(given["decision"])) not in found:
                    continue
                pattern = ast.literal_eval(given.get("pattern", ""))
            except (ValueError, SyntaxError):
                raise ValueError(f"the rule in line {call.lineno} is computed. Write out its values") from None
            reason = getattr(given.get("justification"), "value", None)
            choices = [[word] if isinstance(word, str) else word for word in pattern]
            if math.prod(map(len, choices)) > MAX_ALTERNATIVES:
                raise ValueError(f"the rule in line {call.lineno} names more than {MAX_ALTERNATIVES:,} commands")
            found[decision] += (prefix_rule(words, reason) for words in product(*choices))
    return Document(deny=tuple(found["forbidden"]), ask=tuple(found["prompt"]))
