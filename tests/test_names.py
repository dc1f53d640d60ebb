"""A search for the name of a module or a class finds one thing."""

import ast
from collections import defaultdict
from pathlib import Path

import sandbox

SOURCES = sorted(Path(sandbox.__file__).parent.rglob("*.py"))


def repeated(pairs):
    places = defaultdict(list)
    for name, path in pairs:
        places[name].append(str(path))
    assert len(places) > 100
    return {name: paths for name, paths in places.items() if len(paths) > 1}


def test_no_file_name_is_used_twice():
    assert repeated((path.name, path) for path in SOURCES if path.name != "__init__.py") == {}


def test_no_class_name_is_used_twice():
    nodes = ((node, path) for path in SOURCES for node in ast.walk(ast.parse(path.read_text())))
    assert repeated((node.name.lstrip("_"), path) for node, path in nodes if isinstance(node, ast.ClassDef)) == {}
