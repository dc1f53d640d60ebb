"""The classes and functions of a source file. The parsers are C code, so they run only in `outline_worker`."""

import os
import subprocess
import sys
from importlib.util import find_spec
from typing import NamedTuple

from sandbox.errors import SetupError, ToolError
from sandbox.fs.encoding import readable
from sandbox.fs.system import memory_file
from sandbox.tools.content import outline_worker as worker

MAX_SOURCE = 4 << 20
"""Bytes of a file that is outlined."""
MAX_HEADING = 160
"""Characters of a definition's name, and of its line."""

_FAILED = "The parser failed on this file, or ran out of memory. Use search."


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


class OutlineEntry(NamedTuple):
    """A class, function or other definition."""

    name: str
    heading: str
    """The line on which its name stands."""
    line: int
    end: int
    depth: int


def outline(name: str, source: bytes) -> list[OutlineEntry]:
    """The definitions in UTF-8 source, in order. Code with syntax errors gives what can still be made out."""
    grammar = _BY_EXTENSION.get(os.path.splitext(name)[1].lower())
    if grammar is None:
        raise ToolError(f"outline knows these extensions: {' '.join(_BY_EXTENSION)}. For this file, use search.")
    lines, found = source.split(b"\n"), []
    for start, stop, row, last_row, depth in worker.RECORD.iter_unpack(_parse(grammar, source)):
        if row >= len(lines) or depth > worker.MAX_DEPTH:
            raise ToolError(_FAILED)
        heading = readable(lines[row][: 4 * MAX_HEADING]).strip().removesuffix("{").rstrip()[:MAX_HEADING]
        title = readable(source[start : min(stop, start + MAX_HEADING)])
        found.append(OutlineEntry(title.partition("\n")[0], heading, row + 1, last_row + 1, depth))
    return found


def _parse(grammar: Grammar, source: bytes) -> bytes:
    """The worker's records. Each file gets a new worker, so that none can affect another's outline."""
    if sys.platform != "linux" or os.uname().machine not in worker.SYSTEM_CALLS:
        raise ToolError("outline cannot confine its parser on this system or processor. Use search.")
    module = f"tree_sitter_{grammar.module}"
    folders = [_installed_in(package) for package in ("tree_sitter", module)]
    with open(memory_file("outline"), "rb") as answer:  # Unlike a pipe, it is held to the worker's MAX_ANSWER.
        try:
            ended = subprocess.run(
                [sys.executable, "-I", "-S", worker.__file__, module, grammar.entry, grammar.nodes, *folders],
                input=source,
                stdout=answer,
                stderr=subprocess.DEVNULL,
                env={name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"},
                cwd="/",
                timeout=worker.MAX_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise ToolError("This file takes too long to outline. Use search.") from None
        answer.seek(0)
        records = answer.read()
    if ended.returncode or len(records) % worker.RECORD.size:
        raise ToolError(_FAILED)
    return records


def _installed_in(package: str) -> str:
    """The folder to import a package from, found without running any of it."""
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise SetupError(f"The package {package} is missing. Install the sandbox again.")
    return os.path.dirname(os.path.dirname(spec.origin))
