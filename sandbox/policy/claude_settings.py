"""Reads the `permissions` of Claude Code's settings as rules.

`Conversion` writes them as a policy file for `sandbox policy import`. No allow rule comes out covering more commands
than it did. `restrictions` reads only what they deny or ask about, which the hooks add to the policy as a layer.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from sandbox.errors import PolicyError
from sandbox.model import Action
from sandbox.policy.command_match import unmatchable_words
from sandbox.policy.layers import absolute_pattern
from sandbox.policy.path_patterns import escape_pattern
from sandbox.policy.policy_file import dump, error_at, read_bytes
from sandbox.policy.schema import VERSION, Document, Rule
from sandbox.text import visible

_RULE = re.compile(r"\s*([\w*.-]+)(?:\((.*)\))?\s*", re.DOTALL)
_MODES = {"default": "default", "acceptEdits": "accept-edits", "plan": "read-only", "dontAsk": "ci"}
_READERS = {"Read": "read_file", "NotebookRead": "read_file", "Glob": "glob", "Grep": "grep", "LS": "list_directory"}
_EDITORS = ("Edit", "Write", "MultiEdit", "NotebookEdit")
_PACKAGES = ("node_modules", "site-packages")
_SECTIONS = (Action.ALLOW, Action.ASK, Action.DENY)


@dataclass
class Conversion:
    extends: str = "default"
    rules: dict[Action, list[Rule]] = field(default_factory=lambda: {action: [] for action in _SECTIONS})
    left_out: list[str] = field(default_factory=list)
    """What could not be carried over, each with why."""
    _seen: set[tuple[Action, Rule]] = field(default_factory=set)

    def add_file(self, path: str) -> bool:
        """Convert one settings file, and return whether it has any permissions."""
        permissions = _permissions(path)
        for key, value in permissions.items():
            if key in _SECTIONS:
                for item in _texts(value, key, path):
                    self._add(Action(key), item)
            elif key == "additionalDirectories":
                for folder in _texts(value, key, path):
                    self._add_folder(folder)
            elif key == "defaultMode" and isinstance(value, str) and value in _MODES:
                self.extends = _MODES[value]
            else:
                self._leave_out(f"{key}: {json.dumps(value)}", "a policy has no such setting")
        return bool(permissions)

    def text(self) -> str:
        sections = {str(action): [rule.data() for rule in rules] for action, rules in self.rules.items() if rules}
        notes = ["", "# Not carried over:", *(f"#   {item}" for item in self.left_out), ""] if self.left_out else []
        return dump({"version": VERSION, "extends": self.extends, **sections}) + "\n".join(notes)

    def _add(self, action: Action, item: str) -> None:
        try:
            rule = _convert(action, item)
        except ValidationError as error:
            self._leave_out(f"{action}: {item}", error.errors()[0]["msg"].removeprefix("Value error, "))
        except ValueError as error:
            self._leave_out(f"{action}: {item}", str(error))
        else:
            if (action, rule) not in self._seen:
                self._seen.add((action, rule))
                self.rules[action].append(rule)

    def _add_folder(self, folder: str) -> None:
        root, rest = ("~", folder[1:]) if folder.startswith("~") else ("/" if folder[:1] == "/" else "", folder)
        self._add(Action.ALLOW, f"Read({root}{escape_pattern(rest.rstrip('/'))}/**)")
        self._leave_out(f"additionalDirectories: {folder}", "it can be read, but only the workspace can be changed")

    def _leave_out(self, what: str, why: str) -> None:
        self.left_out.append(visible(f"{what} ({why})", one_line=True))


def _convert(action: Action, item: str) -> Rule:
    found = _RULE.fullmatch(item)
    if not found:
        raise ValueError("expected Tool or Tool(pattern)")
    tool, argument = found[1], (found[2] or "").strip()
    whole = argument in ("", "*")
    if tool == "Bash":
        return Rule(bash="*") if whole else _command(action, argument)
    if tool in _EDITORS:
        return Rule(edit="**" if whole else _path(action, argument))
    if tool in _READERS and not whole:
        return Rule(read=_path(action, argument))
    if tool in _READERS:
        if action is Action.ALLOW:
            raise ValueError("reading in the workspace needs no rule")
        return Rule(tool=_READERS[tool])
    if tool == "WebFetch" and argument.startswith("domain:"):
        return Rule(host=argument.removeprefix("domain:").strip())
    if tool == "WebFetch":
        raise ValueError("a host rule binds every command, so name the hosts")
    raise ValueError("that tool does not run through the sandbox")


def _command(action: Action, text: str) -> Rule:
    words = re.sub(r"(:\*|\s+\*)$", "", text).strip()
    if why := unmatchable_words(words or "*"):
        raise ValueError(why.partition(". ")[0])
    return Rule(bash=words or "*", exact=action is Action.ALLOW and not text.endswith("*"))


def _path(action: Action, text: str) -> str:
    """Convert a path. To Claude Code, one leading slash means the project and never the root of the file system."""
    if text.startswith("/") and not text.startswith("//"):
        return "." + text
    return text if action is Action.ALLOW or "/" not in text else _starting_at(".", text)


def _starting_at(start: str, text: str) -> str:
    """A deny or ask pattern, given the pattern of the folder that it starts in.

    One name matches at any depth, even when it is written as `./name` or `name/**`.
    """
    if text.startswith(("//", "~/")) or text == "~":
        return text
    rest = text.removeprefix("./")
    one_name = "/" not in rest.removesuffix("/**").rstrip("/")
    return f"{start.rstrip('/') or '/'}/{'**/' if one_name else ''}{rest}"


def restrictions(path: str, start: str, base: str) -> Document:
    """What a settings file denies to shell commands, or asks about. Nothing that it allows carries over.

    Relative paths begin at `start`, where Claude Code was started, and those with one leading slash at `base`. Like
    Claude Code, this passes over a file or a rule that is malformed, and takes the last of a key that is repeated.
    """
    try:
        settings = json.loads(read_bytes(path) or b"{}")
    except (PolicyError, ValueError, RecursionError):
        return Document()
    start, base = absolute_pattern(start), absolute_pattern(base)
    deny = _restricting(Action.DENY, _strings(settings, "permissions", "deny"), start, base)
    ask = _restricting(Action.ASK, _strings(settings, "permissions", "ask"), start, base)
    return Document(deny=(*deny, *_sandbox_denials(settings, base)), ask=tuple(ask))


def _restricting(action: Action, items: list[str], start: str, base: str) -> list[Rule]:
    """Rules that name a whole tool other than Bash are left out, since Claude Code still applies those."""
    rules: list[Rule] = []
    for item in items:
        if not (found := _RULE.fullmatch(item)):
            continue
        tool, argument = found[1], (found[2] or "").strip()
        kind = "edit" if tool in _EDITORS else "read" if tool in _READERS else ""
        with suppress(ValueError):
            if tool in ("Bash", "WebFetch"):
                rules.append(_convert(action, item))
            elif kind and argument.startswith("!"):
                spared = Rule.model_validate({kind: _starting_at(start, argument[1:])}).pattern
                rules = [r.model_copy(update={"except_": (*r.except_, spared)}) if r.kind == kind else r for r in rules]
            elif kind and argument not in ("", "*"):
                common = {"reason": f"Claude Code's settings say {item}."}
                for pattern, packages in _path_patterns(argument, start, base):
                    rules.append(Rule.model_validate({kind: pattern, "except": packages, **common}))
    return rules


def _path_patterns(text: str, start: str, base: str) -> list[tuple[str, list[str]]]:
    """The patterns for a path rule, each with its exceptions.

    `./dist/**` spares the `dist` folders of installed packages, since no program could load a package without them.
    """
    if re.match("/(?!/)", text):
        return [(base + text, [])]
    pattern, at_the_top = _starting_at(start, text), f"{start}/{text.removeprefix('./')}"
    if pattern in (text, at_the_top) or "/" not in text.rstrip("/"):
        return [(pattern, [])]
    return [(at_the_top, []), (pattern, [f"{start}/**/{name}/*/**" for name in _PACKAGES if name not in text])]


def _sandbox_denials(settings: object, base: str) -> Iterator[Rule]:
    """Claude Code's own sandbox holds only the command that collects our result, so we enforce its denials."""

    def paths(key: str) -> list[str]:
        texts = _strings(settings, "sandbox", "filesystem", key)
        return ["//" + t.lstrip("/") if t[:1] == "/" else t if t[:1] == "~" else f"{base}/{t}" for t in texts]

    found: list[dict[str, object]] = [{"read": path, "except": paths("allowRead")} for path in paths("denyRead")]
    found += [{"edit": path} for path in paths("denyWrite")]
    found += [{"host": host} for host in _strings(settings, "sandbox", "network", "deniedDomains")]
    for rule in found:
        with suppress(ValueError):
            yield Rule.model_validate(rule | {"reason": "Claude Code's settings deny that under `sandbox`."})


def _strings(value: object, *keys: str) -> list[str]:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []


def _permissions(path: str) -> dict[str, Any]:
    content = read_bytes(path)
    if content is None:
        raise error_at(path, None, "there is no such file")
    try:
        settings = json.loads(content, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise error_at(path, error.lineno, f"this is not JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise error_at(path, None, f"cannot read it: {error}") from None
    permissions = settings.get("permissions", {}) if isinstance(settings, dict) else None
    if not isinstance(permissions, dict):
        raise error_at(path, None, "expected an object, with another under `permissions`")
    return permissions


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"`{key}` is given twice. Join the two")
        found[key] = value
    return found


def _texts(value: object, key: str, path: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise error_at(path, None, f"`permissions.{key}` must be a list of strings")
    return value
