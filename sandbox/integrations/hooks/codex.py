"""Codex. It takes `ask`, and `allow` without new arguments, for a hook's failure, and then goes on."""

from __future__ import annotations

import ast
import math
import os
import re
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import ClassVar

from sandbox.api import HostFolder, work_trees
from sandbox.external import ExternalEdit, ExternalOther, ExternalRead, FileEdit, change_as_given
from sandbox.fs.paths import parents, within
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
    pre_tool_use,
    prefix_rule,
)
from sandbox.model import Change, ChangeKind
from sandbox.policy.schema import Document, Rule

SYSTEM_FOLDER = "/etc/codex"
MAX_ALTERNATIVES = 1000

_TIMEOUT = 120.0
"""Seconds. Codex has no limit of its own to tell a hook."""
_PATCH_IN_SHELL = re.compile(r"\s*(?:cd\s[^\n&]*&&\s*)?apply_?patch\b")
_HEADER = re.compile(r"\s*\*\*\* (Add File|Update File|Delete File|Move to):(.*)", re.DOTALL)
_MARK = re.compile(r"\s*\*\*\* (Begin Patch|End Patch|End of File)\s*")
_SPACE = " \t\r\x0b\x0c\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
"""What Codex trims from a path, which is less than Python's `strip` does."""


class Codex(Agent):
    name = "codex"
    title = "Codex"
    events: ClassVar = {
        "PreToolUse": EventKind.BEFORE,
        "PostToolUse": EventKind.AFTER,
        "UserPromptSubmit": EventKind.PROMPTED,
        "Stop": EventKind.TURN_ENDED,
    }
    folder = ".codex"
    file = "hooks.json"
    takes_bom = False
    advice = (
        "Codex skips hooks until you trust them: start it, and do that under /hooks. Until then nothing is checked.\n"
        "Keep `sandbox ui` open, or `sandbox watch` in the folder where you start it. You will be asked there."
    )

    def translate(self, tool: str, arguments: Fields, cwd: HostFolder, environ: Environ) -> Translation:
        match tool:
            case "Bash" if _PATCH_IN_SHELL.match(arguments.text("command")):
                return tool, ExternalOther(
                    obstacle="The sandbox's shell has no apply_patch. Call the apply_patch tool itself."
                )
            case "Bash":
                return ShellCall(arguments.text("command"), _TIMEOUT)
            case "apply_patch":
                return "edit_file", ExternalEdit(_patch_edits(arguments.text("command")))
            case "view_image":
                return "read_file", ExternalRead(arguments.path("path"))
        return self.unknown_tool(tool, arguments)

    def format_reply(self, reply: Reply) -> Json | None:
        assert reply.decision != "ask"
        return pre_tool_use(permissionDecision="allow", updatedInput=reply.arguments) if reply.arguments else None

    def hook_entry(self, command: str, seconds: int, gate: bool) -> Json:
        # Codex stops trusting, and so running, a hook whose entry changes. Rewording this would switch the gate off.
        more = {"onFailure": "block", "statusMessage": "sandbox: checking (questions appear in `sandbox watch`)"}
        return {"type": "command", "command": command, "timeout": seconds} | (more if gate else {})

    def user_folder(self, environ: Environ) -> str:
        return environ.get("CODEX_HOME") or os.path.join(home(environ), self.folder)

    def rules(self, workspace: str, environ: Environ) -> RuleFolders:
        top = next(iter(work_trees(workspace)), workspace)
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


# Its patches


@dataclass
class _PatchSection:
    verb: str
    path: str
    lines: list[str] = field(default_factory=list)


def _patch_edits(patch: str) -> tuple[FileEdit, ...]:
    """Every file that one of Codex's patches touches. Whatever could be taken for a header counts as one."""
    sections: list[_PatchSection] = []
    for line in patch.split("\n"):
        if header := _HEADER.fullmatch(line):
            path = header[2].strip(_SPACE)
            if not path or "\0" in path:
                raise EventError(f"A line of the patch names no file: {line[:80]!r}.")
            sections.append(_PatchSection(header[1], path))
        elif line.startswith("***") and not _MARK.fullmatch(line):
            raise EventError(f"The patch has a line that the sandbox does not understand: {line[:80]!r}.")
        elif sections and not _MARK.fullmatch(line):
            sections[-1].lines.append(line)
    if not sections:
        raise EventError("The patch names no file. Each needs an Add File, Update File or Delete File line.")
    edits = []
    for section, following in zip(sections, [*sections[1:], None], strict=True):
        if section.verb == "Add File":
            content = "".join(f"{line[1:]}\n" for line in section.lines if line[:1] == "+")
            edits.append(FileEdit.writing(section.path, content))
        elif section.verb == "Delete File":
            edits.append(FileEdit.deleting(section.path))
        elif following and following.verb == "Move to" and not section.lines:
            edits.append(FileEdit(section.path, partial(_moved, following.path)))
        else:
            edits.append(FileEdit(section.path, partial(_updated, section)))
    return tuple(edits)


def _moved(target: str, name: str, *_: object) -> Change:
    return Change(name, ChangeKind.DELETED, detail=f"moved to {target}")


def _updated(section: _PatchSection, name: str, before: bytes | None, _: object) -> Change:
    if section.verb != "Move to":
        return change_as_given(name, section.lines, "")
    if before is None:
        return change_as_given(name, section.lines, "moved here", ChangeKind.CREATED)
    return change_as_given(name, section.lines, "replaced by the moved file")
