"""Integrations translate. They get at a sandbox only through its public API."""

import ast
from pathlib import Path

from sandbox import Sandbox, integrations

BELOW_THE_API = ("sandbox.lanes", "sandbox.runner", "sandbox.workspace")


def nodes():
    for path in Path(integrations.__file__).parent.rglob("*.py"):
        yield from ((path.name, node) for node in ast.walk(ast.parse(path.read_text())))


def imported(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def test_they_import_neither_the_lanes_nor_the_workspace():
    imports = {(file, name) for file, node in nodes() for name in imported(node)}
    assert ("handler.py", "sandbox.api.Sandbox") in imports
    assert [(file, name) for file, name in imports if name.startswith(BELOW_THE_API)] == []


def test_they_use_no_private_name_of_a_sandbox(workspace):
    with Sandbox(workspace) as box:
        private = {name for name in dir(box) if name.startswith("_") and not name.startswith("__")}
    assert "_services" in private
    attributes = ((file, node) for file, node in nodes() if isinstance(node, ast.Attribute) and node.attr in private)
    assert [(file, ast.unparse(node)) for file, node in attributes if ast.unparse(node.value) != "self"] == []
