"""The classes and functions of a source file. Each grammar ships in its own wheel, and loads when first needed."""

from __future__ import annotations

import os
import time
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from sandbox.errors import ToolError
from sandbox.tools.content.encoding import readable

if TYPE_CHECKING:
    from tree_sitter import Language, Node

MAX_SOURCE = 4 << 20
_PATIENCE = 5.0
_HEADING = 160
_MAX_DEPTH = 200


class Grammar(NamedTuple):
    module: str
    nodes: str
    """The types of node that define something."""
    entry: str = "language"


_JS = "class_declaration function_declaration generator_function_declaration method_definition"
_TS = f"""{_JS} abstract_class_declaration abstract_method_signature interface_declaration enum_declaration
    type_alias_declaration internal_module method_signature function_signature"""
_C = "function_definition struct_specifier union_specifier enum_specifier"
_JAVA = """class_declaration interface_declaration enum_declaration record_declaration method_declaration
    constructor_declaration"""
_GRAMMARS = {
    ".py .pyi .pyw": Grammar("python", "class_definition function_definition"),
    ".js .jsx .mjs .cjs": Grammar("javascript", _JS),
    ".ts .mts .cts": Grammar("typescript", _TS, "language_typescript"),
    ".tsx": Grammar("typescript", _TS, "language_tsx"),
    ".go": Grammar("go", "function_declaration method_declaration type_spec"),
    ".rs": Grammar(
        "rust",
        "function_item function_signature_item struct_item enum_item trait_item impl_item mod_item macro_definition",
    ),
    ".java": Grammar("java", _JAVA),
    ".c": Grammar("c", _C),
    ".h .cc .cpp .cxx .hh .hpp .hxx": Grammar("cpp", f"{_C} class_specifier namespace_definition"),
    ".cs": Grammar("c_sharp", f"{_JAVA} struct_declaration namespace_declaration"),
    ".rb .rake": Grammar("ruby", "class module method singleton_method"),
    ".php": Grammar("php", f"{_JAVA} trait_declaration function_definition", "language_php"),
    ".sh .bash": Grammar("bash", "function_definition"),
    ".kt .kts": Grammar("kotlin", "class_declaration object_declaration function_declaration"),
    ".swift": Grammar("swift", "class_declaration protocol_declaration function_declaration init_declaration"),
}
_BY_EXTENSION = {extension: grammar for names, grammar in _GRAMMARS.items() for extension in names.split()}
_BINDINGS = {"variable_declarator", "field_definition", "public_field_definition", "assignment_expression", "pair"}
_FUNCTION_VALUES = {"arrow_function", "function_expression", "generator_function", "class"}


class Definition(NamedTuple):
    name: str
    heading: str
    """The line on which its name stands."""
    line: int
    end: int
    depth: int


def outline(name: str, source: bytes) -> list[Definition]:
    """The definitions in UTF-8 source, in order. Code with syntax errors gives what can still be made out."""
    grammar = _BY_EXTENSION.get(os.path.splitext(name)[1].lower())
    if grammar is None:
        raise ToolError(f"outline knows these extensions: {' '.join(_BY_EXTENSION)}. For this file, use search.")
    from tree_sitter import Parser

    deadline = time.monotonic() + _PATIENCE
    # Feeding the parser in pieces lets us starve it of input once its time is up.
    tree = Parser(_language(grammar)).parse(lambda at, _: source[at : at + 4096] * (time.monotonic() < deadline))
    if time.monotonic() >= deadline:
        raise ToolError("This file takes too long to outline. Use search.")
    wanted, lines = frozenset(grammar.nodes.split()), source.split(b"\n")
    found, stack = [], [(tree.root_node, 0, 0)]
    while stack:
        node, depth, nesting = stack.pop()
        if _defines(node, wanted):
            label = _label(node)
            row = label.start_point[0]
            heading = readable(lines[row][: 4 * _HEADING]).strip().removesuffix("{").rstrip()[:_HEADING]
            title = readable(source[label.start_byte : min(label.end_byte, label.start_byte + _HEADING)])
            found.append(Definition(title.partition("\n")[0], heading, row + 1, node.end_point[0] + 1, depth))
            depth += 1
        if nesting < _MAX_DEPTH:
            stack.extend((child, depth, nesting + 1) for child in reversed(node.named_children) if child.child_count)
    return found


@cache
def _language(grammar: Grammar) -> Language:
    from tree_sitter import Language

    return Language(getattr(import_module(f"tree_sitter_{grammar.module}"), grammar.entry)())


def _defines(node: Node, wanted: frozenset[str]) -> bool:
    if node.type in wanted:
        return not node.type.endswith("_specifier") or node.child_by_field_name("body") is not None
    if node.type not in _BINDINGS:
        return False
    value = node.child_by_field_name("value") or node.child_by_field_name("right")
    return value is not None and value.type in _FUNCTION_VALUES


def _label(node: Node) -> Node:
    """The node that names a definition. C wraps a function's name in declarators."""
    for field in ("name", "declarator", "property", "left", "key", "type"):
        if label := node.child_by_field_name(field):
            while label.type.endswith("_declarator") and label.named_children:
                label = label.child_by_field_name("declarator") or label.named_children[-1]
            return label
    return node
