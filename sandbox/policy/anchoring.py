"""Rewrites a policy that was written for another folder, so that its relative paths still mean the same files."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from sandbox.places import host_home
from sandbox.policy.files import PolicyFile
from sandbox.policy.path_patterns import HOME, escape_pattern, parse_pattern
from sandbox.policy.schema import SECTIONS, Rule

_DOLLAR_OR_WORKSPACE = re.compile(r"\$\$|\$WORKSPACE\b|\$\{WORKSPACE\}")


def anchored(file: PolicyFile, root: str) -> PolicyFile:
    """The file as it reads when `root` is the workspace. Its examples are left out, since they hold only there."""
    document = file.document
    lines = {place: line for place, line in file.lines.items() if not place or place[0] not in SECTIONS}
    changed: dict[str, Any] = {
        "exempt": _patterns(document.exempt, root),
        "caches": _patterns(document.caches, root),
        "mounts": tuple(mount.model_copy(update={"path": _path(mount.path, root)}) for mount in document.mounts),
        "env": {name: value and _with_workspace(value, root) for name, value in document.env.items()},
    }
    for action in SECTIONS:
        rules: list[Rule] = []
        for index, rule in enumerate(document.rules(action)):
            for form in _rules(rule, root, tightens=action != "allow"):
                lines[action, len(rules)] = file.line(action, index)
                rules.append(form)
        changed[action] = tuple(rules)
    return PolicyFile(file.path, document.model_copy(update=changed), lines)


def absolute_pattern(folder: str, glob: str = "") -> str:
    """The pattern for a folder, or for a glob that starts with a slash below it."""
    return "/" + escape_pattern(_as_text(folder).rstrip("/")) + (glob or ("/" if folder == "/" else ""))


def _rules(rule: Rule, root: str, tightens: bool) -> Iterator[Rule]:
    changed: dict[str, Any] = {"examples": None}
    if rule.with_:
        changed["with_"] = rule.with_.model_copy(update={"files": tuple(_path(f, root) for f in rule.with_.files)})
    if rule.read or rule.edit:
        changed["except_"] = _patterns(rule.except_, root, anywhere=True)
        for pattern in _patterns([rule.pattern], root, anywhere=tightens):
            yield rule.model_copy(update=changed | {rule.kind: pattern})
    else:
        yield rule.model_copy(update=changed)


def _patterns(texts: Iterable[str], root: str, anywhere: bool = False) -> tuple[str, ...]:
    """One text can become two, because a bare name and `/name` also match outside the folder."""
    found = []
    for text in texts:
        if HOME.match(text) or text.startswith("//"):
            found.append(text)
            continue
        for pattern in parse_pattern(text, root, host_home(), anywhere=anywhere):
            if pattern.anywhere:
                found.append(text)
            glob = _as_text(pattern.glob)
            found.append(absolute_pattern(pattern.base, glob if glob[:1] in "/" else f"/**/{glob.removeprefix('**/')}"))
    return tuple(found)


def _path(text: str, root: str) -> str:
    return text if text.split("/")[0] == "~" else os.path.join(_as_text(root), text)


def _with_workspace(value: str, root: str) -> str:
    return _DOLLAR_OR_WORKSPACE.sub(lambda found: "$$" if found[0] == "$$" else root.replace("$", "$$"), value)


def _as_text(path: str) -> str:
    """The reverse of `as_path`."""
    return os.fsencode(path).decode(errors="surrogateescape")
