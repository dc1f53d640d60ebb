"""The rules in force: each one with where it came from, and with what its layer may do."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sandbox import places
from sandbox.fs.paths import outermost, within
from sandbox.model import Action, Effect, Origin, Part
from sandbox.policy.layers import Layer
from sandbox.policy.path_patterns import escape_pattern
from sandbox.policy.schema import SECTIONS, Extras, Rule

BUILT_IN = "built in"

_PARTICIPLES = {Action.ALLOW: "allowed", Action.ASK: "asked about", Action.DENY: "denied"}


@dataclass(frozen=True, slots=True, eq=False)
class ActiveRule:
    rule: Rule
    action: Action
    origin: Origin
    shipped: bool = False
    trusted: bool = True
    lifts_denial: bool = False
    """Whether it may allow or ask where `defaults` deny. Answers to prompts, and rules that only guard, may not."""

    @property
    def extras(self) -> Extras | None:
        return self.rule.with_ if self.trusted else None

    @property
    def reason(self) -> str:
        return self.rule.reason or f"{_PARTICIPLES[self.action]} by the rule `{self.origin.text}`"

    def part(self, text: str, effect: Effect, span: tuple[int, int] | None = None) -> Part:
        return Part(text, effect, self.action, self.reason, self.origin, span)

    def decides(self, default: Action) -> bool:
        """Whether it takes the place of a default."""
        return self.lifts_denial or default is not Action.DENY or self.action is Action.DENY


HOST_RUNS = ActiveRule(
    Rule.model_construct(edit="**", reason="git or the sandbox, on the host, would run or obey it."),
    Action.ASK,
    Origin("edit: what the host runs", BUILT_IN, 0),
)
"""Speaks for paths that only the repository can tell: `core.hooksPath`, included configs, `.git` files."""


def entries(layers: Sequence[Layer], workspace: str) -> list[ActiveRule]:
    """Deny rules first, then ask, then allow; within each, the later layer first."""
    seal = max((index for index, layer in enumerate(layers) if layer.file.document.sealed), default=0)
    found = list(_built_in(layers, workspace))
    for position, layer in reversed(list(enumerate(layers))):
        in_force = layer.trusted and position >= seal
        lifts = in_force and not layer.shipped and not layer.granted
        for action in SECTIONS if in_force else (Action.DENY, Action.ASK):
            for index, rule in enumerate(layer.file.document.rules(action)):
                origin = Origin(rule.text, layer.file.path, layer.file.line(action, index))
                found.append(ActiveRule(rule, action, origin, layer.shipped, layer.trusted, lifts))
    return sorted(found, key=lambda entry: SECTIONS.index(entry.action))


def own_folders() -> tuple[str, ...]:
    folders = (places.state_dir(), places.config_dir(), *places.system_config_dirs())
    return tuple(dict.fromkeys(os.path.realpath(folder) for folder in folders))


def _built_in(layers: Sequence[Layer], workspace: str) -> Iterator[ActiveRule]:
    """What the sandbox needs for its own safety. No file can lift these."""
    for folder in own_folders():
        yield _fixed(Action.DENY, "read", folder, "The sandbox's own state and settings are out of every tool's reach.")
    code = [os.path.dirname(places.__file__)]
    for prefix in {os.path.realpath(sys.prefix), os.path.realpath(sys.base_prefix)}:
        parts = ("bin", "lib", "lib64", "pyvenv.cfg") if prefix == workspace else ("",)
        code += [os.path.join(prefix, part) for part in parts]
    for path in _outermost(code, workspace):
        yield _fixed(Action.ASK, "edit", path, "The sandbox itself runs from here, on the host.")
    for path in _outermost([layer.file.path for layer in layers], workspace):
        yield _fixed(Action.ASK, "edit", path, "This file is part of the policy in force.")


def _outermost(paths: list[str], workspace: str) -> list[str]:
    """Of those in the workspace, as they are spelled and as they resolve, the ones that no other holds."""
    spellings = {spell(path) for path in paths for spell in (os.path.normpath, os.path.realpath)}
    return outermost(path for path in spellings if within(path, workspace) and path != workspace)


def _fixed(action: Action, kind: str, path: str, reason: str) -> ActiveRule:
    rule = Rule.model_construct(
        None, **{kind: "/" + escape_pattern(os.fsencode(path).decode(errors="surrogateescape")), "reason": reason}
    )
    return ActiveRule(rule, action, Origin(f"{kind}: {path}", BUILT_IN, 0))
