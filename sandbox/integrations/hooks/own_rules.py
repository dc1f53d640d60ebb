"""An agent's own deny and ask rules, as layers of the policy.

The agent checks them against the command that we rewrite a call to, where they never match. So we apply them to the
real one. They can only tighten.
"""

from __future__ import annotations

import hashlib
import os
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from sandbox.fs.files import Stamp, stamp
from sandbox.policy.layers import Layer
from sandbox.policy.policy_file import PolicyFile, error_at, read_bytes
from sandbox.policy.schema import Document, Rule


@dataclass(frozen=True, slots=True)
class RuleFolders:
    """A `LayerSource` for the rule files in some folders."""

    folders: tuple[str, ...]
    suffix: str
    convert: Callable[[str], Document]
    """Takes a file's text. If it raises `ValueError`, every call is refused until the file is mended."""

    def __call__(self, stamps: dict[str, Stamp | None]) -> list[Layer]:
        layers = []
        for path in (path for folder in self.folders for path in files_in(folder, self.suffix, stamps)):
            stamps[path] = stamp(path)
            try:
                layers += as_layers(path, self.convert((read_bytes(path) or b"").decode()))
            except (ValueError, SyntaxError, TypeError) as error:
                raise error_at(path, None, f"the hook cannot apply these rules: {error}") from None
        return layers


def files_in(folder: str, suffix: str, stamps: dict[str, Stamp | None]) -> list[str]:
    stamps[folder] = stamp(folder)
    try:
        return sorted(f"{folder}/{name}" for name in os.listdir(folder) if name.endswith(suffix))
    except OSError:
        return []


def as_layers(path: str, rules: Document) -> list[Layer]:
    """The digest covers only the rules, since agents rewrite these files whenever their user allows something."""
    if not (rules.deny or rules.ask):
        return []
    return [Layer(PolicyFile(path, rules, {}), hashlib.sha256(ascii(rules).encode()).hexdigest(), trusted=False)]


def prefix_rule(words: Iterable[str], reason: str | None, spared: Iterable[Iterable[str]] = ()) -> Rule:
    exceptions = [shlex.join(other) for other in spared]
    return Rule.model_validate({"bash": shlex.join(words), "reason": reason or None, "except": exceptions})
