"""A tool's arguments as JSON Schema: plain, or in the subset that OpenAI's strict mode takes."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import PydanticUserError

from sandbox.errors import SetupError
from sandbox.tools.base import BaseTool

Schema = dict[str, Any]

_NULL = {"type": "null"}
# The keywords that hold further schemas: by name, in a list, or just one.
_NAMED = ("properties", "$defs", "patternProperties")
_LISTED = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLE = ("items", "additionalProperties", "propertyNames", "not")

_STRICT = {
    *("type", "description", "enum", "anyOf", "$ref", "$defs", "items", "properties", "required"),
    *("additionalProperties", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems"),
}
_IN_WORDS = ("default", "format", "pattern", "minLength", "maxLength", "multipleOf", "uniqueItems", "examples")
"""Strict mode takes these only in part, so they move to the description. The pipeline enforces them all the same."""
_DROPPED = ("discriminator", "deprecated", "readOnly", "writeOnly", "contentMediaType", "contentEncoding")

# Strict mode's limits on one schema.
MAX_LEVELS = 10
MAX_PROPERTIES = 5000
MAX_ENUM_VALUES = 1000
MAX_CHARACTERS = 120_000
MAX_LONG_ENUM_CHARACTERS = 15_000
_LONG_ENUM = 250


@dataclass(frozen=True, slots=True)
class Definition:
    """What a model is told about one tool."""

    name: str
    description: str
    parameters: Schema
    strict: bool


def definition(tool: BaseTool[Any], *, strict: bool = False) -> Definition:
    """Describe a tool. Even with `strict`, arguments that have no strict form, such as a free-form map, stay plain."""
    try:
        schema = _plain(tool.arguments.model_json_schema())
    except PydanticUserError as error:
        raise SetupError(f"The arguments of {tool.name} cannot be written as JSON: {error.message}") from None
    schema.pop("description", None)
    if strict:
        try:
            return Definition(tool.name, tool.description, _strict_root(schema), True)
        except _NotStrict:
            pass
    return Definition(tool.name, tool.description, _without_needless_nulls(schema), False)


class _NotStrict(Exception):
    """The schema has no strict form."""


def _plain(schema: Schema) -> Schema:
    """Drop the titles, which only repeat names, and the defaults that are null."""
    for node in _nodes(schema):
        node.pop("title", None)
        if node.get("default", ...) is None:
            del node["default"]
    return schema


def _without_needless_nulls(schema: Schema) -> Schema:
    """An argument that may be left out need not be nullable too: some clients cannot read such unions."""
    for name, argument in schema["properties"].items():
        options = argument.get("anyOf", ())
        if name not in schema.get("required", ()) and len(options) == 2 and options[1] == _NULL:
            del argument["anyOf"]
            schema["properties"][name] = options[0] | argument
    return schema


def _nodes(schema: Schema) -> Iterator[Schema]:
    """The schema, and every schema inside it."""
    yield schema
    children = [schema.get(key) for key in _SINGLE]
    children += [child for key in _LISTED for child in schema.get(key, ())]
    children += [child for key in _NAMED for child in schema.get(key, {}).values()]
    for child in children:
        if isinstance(child, dict):
            yield from _nodes(child)


def _strict_root(plain: Schema) -> Schema:
    """Every property becomes required. An optional argument may be null, which the pipeline reads as left out."""
    schema: Schema = json.loads(json.dumps(plain))
    for node in _nodes(schema):
        _make_strict(node)
    for name, argument in schema["properties"].items():
        if name not in plain.get("required", ()) and _NULL not in argument.get("anyOf", ()):
            described = {"description": argument.pop("description")} if "description" in argument else {}
            schema["properties"][name] = {"anyOf": [*argument.get("anyOf", [argument]), dict(_NULL)], **described}
    _check_size(schema)
    return schema


def _make_strict(node: Schema) -> None:
    """Rewrite one node with strict mode's keywords alone, or raise `_NotStrict`."""
    for key in _DROPPED:
        node.pop(key, None)
    if words := [f"{key}: {json.dumps(node.pop(key), ensure_ascii=False)}" for key in _IN_WORDS if key in node]:
        node["description"] = f"{node.get('description', '')} ({', '.join(words)})".lstrip()
    if "oneOf" in node:
        node["anyOf"] = node.pop("oneOf")
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "$ref" in node and len(node) > 1:  # A reference may have nothing beside it.
        node["anyOf"] = [{"$ref": node.pop("$ref")}]
    if not node.keys() <= _STRICT or node.keys().isdisjoint(("type", "anyOf", "$ref")):
        raise _NotStrict
    if node.get("type") == "array" and "items" not in node:
        raise _NotStrict
    if node.get("type") == "object":
        if "properties" not in node or node.setdefault("additionalProperties", False) is not False:
            raise _NotStrict
        node["required"] = list(node["properties"])


def _check_size(schema: Schema) -> None:
    names = [name for node in _nodes(schema) for key in _NAMED for name in node.get(key, ())]
    enums = [[str(value) for value in node["enum"]] for node in _nodes(schema) if "enum" in node]
    values = [value for enum in enums for value in enum]
    if (
        len(names) > MAX_PROPERTIES
        or len(values) > MAX_ENUM_VALUES
        or sum(map(len, names + values)) > MAX_CHARACTERS
        or any(len(enum) > _LONG_ENUM and sum(map(len, enum)) > MAX_LONG_ENUM_CHARACTERS for enum in enums)
        or _levels(schema, schema.get("$defs", {}), {}) > MAX_LEVELS
    ):
        raise _NotStrict


def _levels(node: Schema, definitions: dict[str, Schema], known: dict[str, int]) -> int:
    """How deep objects and arrays nest. A type that holds itself counts once."""
    if "$ref" in node:
        name = node["$ref"].rpartition("/")[2]
        if name not in known:
            known[name] = 0
            known[name] = _levels(definitions[name], definitions, known)
        return known[name]
    inner = [*node.get("anyOf", ()), *node.get("properties", {}).values(), *filter(None, [node.get("items")])]
    own = int(node.get("type") in ("object", "array"))
    return own + max((_levels(child, definitions, known) for child in inner), default=0)
