"""Runs tree-sitter's C parsers on one file, as a program of its own that has given up all access to the machine.

It loads its grammar, confines itself, and only then reads the source from stdin. It answers with numbers alone, so a
parser that the source has taken over can do no more than point at the wrong lines. It imports nothing of this package.
"""

from __future__ import annotations

import ctypes
import os
import resource
import struct
import sys
from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from tree_sitter import Node

RECORD = struct.Struct("5I")
"""One definition: the first and last byte of its name, the rows of its name and of its end, and its depth."""
MAX_MEMORY = 1 << 30
MAX_SECONDS = 5
MAX_ANSWER = 32 << 20
MAX_DEPTH = 200

# By machine: the audit architecture, then read, write, mmap, munmap, mremap, brk, madvise, clock_gettime, exit_group.
SYSTEM_CALLS = {
    "x86_64": (0xC000003E, 0, 1, 9, 11, 25, 12, 28, 228, 231),
    "aarch64": (0xC00000B7, 63, 64, 222, 215, 216, 214, 233, 113, 94),
    "riscv64": (0xC00000F3, 63, 64, 222, 215, 216, 214, 233, 113, 94),
}
_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 4, 22, 38
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _REFUSE = 0x7FFF0000, 0x00050001
_NUMBER, _ARCHITECTURE = 0, 4

_BINDINGS = {"variable_declarator", "field_definition", "public_field_definition", "assignment_expression", "pair"}
_FUNCTION_VALUES = {"arrow_function", "function_expression", "generator_function", "class"}


def main(module: str, entry: str, nodes: str, *folders: str) -> None:
    sys.path += folders
    from tree_sitter import Language, Parser

    parser = Parser(Language(getattr(import_module(module), entry)()))
    confine()
    source = b"".join(iter(lambda: os.read(0, 1 << 20), b""))
    sys.stdout.buffer.writelines(_records(parser.parse(source).root_node, frozenset(nodes.split())))
    sys.stdout.buffer.flush()
    os._exit(0)


def confine() -> None:
    """From here on this process can use the descriptors that it has, manage a bounded memory, and exit."""
    for limit, bound in (
        (resource.RLIMIT_AS, MAX_MEMORY),
        (resource.RLIMIT_CPU, MAX_SECONDS + 1),  # This ends it even if the host has died.
        (resource.RLIMIT_FSIZE, MAX_ANSWER),
    ):
        hard = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (bound, bound) if hard == resource.RLIM_INFINITY else (min(bound, hard),) * 2)
    architecture, *allowed = SYSTEM_CALLS[os.uname().machine]
    # Classic BPF: an operation, the steps to skip if true and if false, and a constant.
    steps = [
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_JUMP_IF_EQUAL, 0, len(allowed) + 1, architecture),
        (_LOAD, 0, 0, _NUMBER),
        *((_JUMP_IF_EQUAL, len(allowed) - place, 0, number) for place, number in enumerate(allowed)),
        (_RETURN, 0, 0, _REFUSE),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program, zero = struct.pack("HP", len(steps), ctypes.addressof(code)), ctypes.c_ulong(0)
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    for option, value, pointer in (
        (_PR_SET_DUMPABLE, 0, zero),
        (_PR_SET_NO_NEW_PRIVS, 1, zero),
        (_PR_SET_SECCOMP, 2, program),
    ):
        if prctl(option, ctypes.c_ulong(value), pointer, zero, zero):
            raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def _records(root: Node, wanted: frozenset[str]) -> Iterator[bytes]:
    stack = [(root, 0, 0)]
    while stack:
        node, depth, nesting = stack.pop()
        if _defines(node, wanted):
            label = _label(node)
            yield RECORD.pack(label.start_byte, label.end_byte, label.start_point[0], node.end_point[0], depth)
            depth += 1
        if nesting < MAX_DEPTH:
            stack.extend((child, depth, nesting + 1) for child in reversed(node.named_children) if child.child_count)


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


if __name__ == "__main__":
    main(*sys.argv[1:])
