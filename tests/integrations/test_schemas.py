import copy
import enum
from collections.abc import Callable
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import pytest
from jsonschema import Draft202012Validator
from openai.lib._pydantic import _ensure_strict_json_schema
from pydantic import BaseModel, ConfigDict, Field, create_model

from sandbox import SetupError, tool
from sandbox.integrations.schemas import definition
from sandbox.tools.registry import BUILT_IN_TOOLS, Registry, validate

# The keywords that OpenAI documents for strict mode.
KEYWORDS = {"type", "description", "enum", "anyOf", "$ref", "$defs", "items", "properties", "required"}
KEYWORDS |= {"additionalProperties", "pattern", "format", "multipleOf", "minItems", "maxItems"}
KEYWORDS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}


def assert_strict(schema):
    def check(node):
        assert node.keys() <= KEYWORDS
        assert "type" in node or "anyOf" in node or list(node) == ["$ref"]
        if node.get("type") == "object":
            assert (node["additionalProperties"], node["required"]) == (False, list(node["properties"]))
        inner = [*node.get("properties", {}).values(), *node.get("$defs", {}).values(), *node.get("anyOf", ())]
        for child in [*inner, node["items"]] if node.get("type") == "array" else inner:
            check(child)

    assert schema["type"] == "object"
    check(schema)
    Draft202012Validator.check_schema(schema)
    mended = copy.deepcopy(schema)
    assert _ensure_strict_json_schema(mended, path=(), root=mended) == schema  # The SDK finds nothing to mend.


def taking(hint, *default):
    def function(value):
        return value

    function.__annotations__, function.__defaults__ = {"value": hint}, default
    return tool(function)


class Colour(enum.Enum):
    RED = "red"


class Cat(BaseModel):
    kind: Literal["cat"]
    title: str = "none"


class Dog(BaseModel):
    kind: Literal["dog"]
    default: Colour = Field(Colour.RED, description="A field named as a keyword is.")


class Tree(BaseModel):
    children: list["Tree"] = []


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str


def nested(levels):
    return create_model(f"Level{levels}", inner=(nested(levels - 1), ...)) if levels else int


@pytest.mark.parametrize("name", BUILT_IN_TOOLS)
def test_every_built_in_tool_is_strict(name):
    exported = definition(Registry()[name], strict=True)
    assert exported.strict and exported.description
    assert_strict(exported.parameters)


@pytest.mark.parametrize("name", BUILT_IN_TOOLS)
def test_the_plain_form_has_one_type_and_a_description_for_each_argument(name):
    schema = definition(Registry()[name]).parameters
    Draft202012Validator.check_schema(schema)
    assert all({"type", "description"} <= argument.keys() for argument in schema["properties"].values())
    assert "title" not in schema and "description" not in schema


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("bash", {"command": "ls"}),
        ("read_file", {"path": "a"}),
        ("write_file", {"path": "a", "content": ""}),
        ("edit_file", {"path": "a", "edits": [{"old_string": "a", "new_string": "b", "replace_all": False}]}),
        ("glob", {"pattern": "*"}),
        ("grep", {"pattern": "a"}),
        ("directory_tree", {}),
    ],
)
def test_nulls_from_a_strict_model_mean_the_defaults(name, given):
    built_in = Registry()[name]
    schema = definition(built_in, strict=True).parameters
    sent = dict.fromkeys(schema["properties"]) | given
    Draft202012Validator(schema).validate(sent)
    assert validate(built_in, sent) == validate(built_in, given)


@pytest.mark.parametrize(
    ("hint", "sent"),
    [
        (Annotated[str, Field(min_length=1, pattern="^a")], "a"),
        (int | str, 1),
        (Literal["only"], "only"),
        (Colour, "red"),
        (Annotated[Colour, "A colour."], "red"),
        (date, "2020-01-02"),
        (Decimal, "1.5"),
        (Path, "a"),
        (set[int], [1]),
        (tuple[int, ...], [1, 2]),
        (list[Cat], [{"kind": "cat", "title": "Sir"}]),
        (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog", "default": "red"}),
        (Tree, {"children": [{"children": []}]}),
        (nested(2), {"inner": {"inner": 1}}),
    ],
)
@pytest.mark.parametrize("default", [(), (None,)])
def test_a_custom_tool_is_strict_where_it_can_be_and_takes_what_its_schema_allows(hint, sent, default):
    custom = taking(hint, *default)
    exported = definition(custom, strict=True)
    assert exported.strict
    assert_strict(exported.parameters)
    validator = Draft202012Validator(exported.parameters)
    validator.validate({"value": sent})
    validate(custom, {"value": sent})
    assert validator.is_valid({"value": None}) == bool(default)


@pytest.mark.parametrize(
    ("hint", "sent"),
    [
        (dict[str, int], {"any": 1}),
        (dict, {"any": [1]}),
        (Any, 3),
        (list, [1, "a"]),
        (tuple[int, str], [1, "a"]),
        (Open, {"name": "a", "more": 1}),
        (list[dict[str, str]] | None, [{"a": "b"}]),
        (Literal[1, "a"], "a"),
        (Literal[tuple(f"v{n}" for n in range(1001))], "v7"),
    ],
)
def test_a_tool_with_no_strict_form_keeps_its_plain_one(hint, sent):
    custom = taking(hint)
    exported = definition(custom, strict=True)
    assert exported == definition(custom)
    assert not exported.strict
    Draft202012Validator(exported.parameters).validate({"value": sent})


def test_strict_mode_ends_at_ten_levels():
    assert [definition(taking(nested(levels)), strict=True).strict for levels in (9, 10)] == [True, False]


def test_what_strict_mode_cannot_say_is_put_in_words():
    schema = definition(taking(Annotated[str, Field(max_length=3), "A code."], "abc"), strict=True).parameters
    assert schema["properties"]["value"]["description"] == 'A code. (default: "abc", maxLength: 3)'


def test_an_argument_that_json_cannot_hold_is_a_clear_error():
    with pytest.raises(SetupError, match="arguments of function cannot be written as JSON"):
        definition(taking(Callable[[], int]))
