"""What `sandbox policy` prints: the merged policy as one file, and the JSON Schema for editors."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from sandbox.policy import schema
from sandbox.policy.layers import Layer
from sandbox.policy.merging import BUILT_IN_SOURCE, WRITABLE, ActiveRule
from sandbox.policy.policy_file import dump, inline
from sandbox.policy.rulebook import Rulebook
from sandbox.policy.schema import KINDS, SECTIONS, VERSION, Document
from sandbox.text import visible

_SIZES = ("memory", "scratch", "view", "cache", "size")
_COUNTS = ("cpus", "processes")


def merged_text(book: Rulebook, layers: Sequence[Layer], held_back: Sequence[str]) -> str:
    settings = book.settings
    lines = ["# Merged from these layers, in order:"]
    for layer in layers:
        standing = " (managed)" if layer.managed else "" if layer.trusted else " (not trusted)"
        lines.append(_comment(f"  {layer.file.path}{standing}"))
    if held_back:
        lines += ["# Held back by the managed policy:", *(_comment(f"  {item}") for item in held_back)]
    if settings.ignored:
        lines += ["# Ignored until `sandbox trust`:", *(_comment(f"  {item}") for item in settings.ignored)]
    lines += [_comment(f"The audit log is also pushed to {target.endpoint}") for target in settings.audit[1:]]
    lines.append(f"version: {VERSION}")
    for action in SECTIONS:
        found = [active for active in book.rules if active.action is action]
        lines.append(f"{action}:" if found else f"{action}: []")
        source = None
        for active in found:
            if source != active.origin.file:
                source = active.origin.file
                lines.append("  " + _comment(source))
            lines += _rule_lines(active)
    rest = {
        "defaults": {key: str(action) for key, action in settings.defaults.items()},
        "prompts": settings.prompts,
        "limits": _with_units(settings.limits),
        "approvals": _with_units(settings.approvals),
        "undo": _with_units(settings.undo),
        "audit": settings.audit and {key: value for key, value in asdict(settings.audit[0]).items() if value},
        "image": settings.image,
        "runtime": settings.runtime,
        "root": WRITABLE if settings.root == WRITABLE else None,
        "env": settings.env,
        "mounts": [asdict(mount) for mount in settings.mounts.values()],
        **{key: list(getattr(settings, key)) for key in ("publish", "read_only", "exempt", "caches")},
    }
    return "\n".join(lines) + "\n" + dump({key: value for key, value in rest.items() if value or value is False})


def _rule_lines(active: ActiveRule) -> list[str]:
    data = active.rule.data()
    data.pop("examples", None)
    if not active.extras:
        data.pop("with", None)
    lines = [f"{key}: {inline(value)}" for key, value in data.items()]
    place = "" if active.origin.file == BUILT_IN_SOURCE else f"  # line {active.origin.line}"
    return [f"  - {lines[0]}{place}", *(f"    {line}" for line in lines[1:])]


def _with_units(values: Any) -> dict[str, object]:
    return {
        key: value if key in _COUNTS else schema.size_text(value) if key in _SIZES else schema.duration_text(value)
        for key, value in asdict(values).items()
    }


def _comment(text: str) -> str:
    return f"# {visible(text, one_line=True)}"


class _ForEditors(GenerateJsonSchema):
    def nullable_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> str:
    """`policies/schema.json` is a copy of this."""
    schema = Document.model_json_schema(schema_generator=_ForEditors)
    rule = schema["$defs"]["Rule"]
    rule["oneOf"] = [{"required": [kind]} for kind in KINDS]
    # To an editor `bash: true` is a boolean, and a section whose rules are commented out is null.
    rule["properties"]["bash"]["type"] = ["string", "boolean", "number"]
    for action in SECTIONS:
        schema["properties"][action]["type"] = ["array", "null"]
    return json.dumps({"$schema": _ForEditors.schema_dialect, **schema}, indent=2) + "\n"
