"""The only module that knows bashlex: it turns a skeleton into a tree.

A skeleton is a script on one line with each leaf masked as `x`, such as `x && x | x`. Skeletons are few and repeat, so
answers are cached. Importing bashlex builds its tables, which takes longer than the rest of a call, so its answers for
the commonest skeletons ship in skeletons.json. `python -m sandbox.shell.grammar` writes that file.

The nodes of a tree:

    ["list", a, b, ...]           one after another, or the branches of an `if`
    ["chain", a, "&&", b, ...]    joined by `&&` and `||`
    ["pipe", a, b, ...]
    ["loop", head, body]
    ["subshell", a]
    ["background", a]
    ["function", name, body]
"""

from __future__ import annotations

import functools
import itertools
import json
import os
import threading
from collections.abc import Iterator
from typing import Any

from sandbox.shell.syntax import MAX_DEPTH, TooBig, Tree

_SHIPPED = os.path.join(os.path.dirname(__file__), "skeletons.json")
_LONGEST_CACHED = 600
_lock = threading.Lock()  # bashlex's parsers share their tables and error state


def parse(skeleton: str) -> Tree | None:
    """The tree of a skeleton, or None if it is not valid bash. Trees are shared: do not change them."""
    return _cached(skeleton) if len(skeleton) <= _LONGEST_CACHED else ask_bashlex(skeleton)


@functools.lru_cache(maxsize=4096)
def _cached(skeleton: str) -> Tree | None:
    known = shipped().get(skeleton)
    return ask_bashlex(skeleton) if known is None else known


@functools.cache
def shipped() -> dict[str, Tree]:
    with open(_SHIPPED, encoding="ascii") as file:
        answers: dict[str, Tree] = json.load(file)
    return answers


def common_skeletons() -> Iterator[str]:
    for length in range(4):
        for operators in itertools.product(("|", "&&", "||", ";"), repeat=length):
            yield " ".join(["x", *(f"{operator} x" for operator in operators)])
    for length in (4, 5):
        for operators in itertools.product(("|", "&&"), repeat=length):
            yield " ".join(["x", *(f"{operator} x" for operator in operators)])


def ask_bashlex(skeleton: str) -> Tree | None:
    with _lock:
        import bashlex

        try:
            node = bashlex.parsesingle(skeleton)
        except Exception:  # it reports bad syntax with assertions and attribute errors too
            return None
    if node is None or node.pos != (0, len(skeleton)):
        return None
    leaves = itertools.count()
    tree = _convert(node, leaves, 0)
    return tree if next(leaves) == skeleton.count("x") else None


def _convert(node: Any, leaves: Iterator[int], depth: int) -> Tree:
    if depth > 3 * MAX_DEPTH:
        raise TooBig(f"it is nested more than {MAX_DEPTH} deep")
    if node.kind in ("command", "word", "redirect"):
        return next(leaves)
    if node.kind == "list":
        return _convert_list(node.parts, leaves, depth)
    parts = node.list if node.kind == "compound" else list(node.parts)
    for index, part in enumerate(parts):
        if isinstance(getattr(part, "word", ""), list):  # bashlex files a second `elif` under a keyword
            parts[index + 1 : index + 1] = part.word
    children = [
        _convert(part, leaves, depth + 1) for part in parts if part.kind not in ("reservedword", "operator", "pipe")
    ]
    if node.kind == "compound":
        inside = ["subshell", *children] if getattr(parts[0], "word", "") == "(" else ["list", *children]
        return ["list", next(leaves), inside] if node.redirects else inside  # redirects are opened first
    if node.kind == "pipeline":
        return ["pipe" if len(children) > 1 else "list", *children]
    return [{"if": "list", "function": "function"}.get(node.kind, "loop"), *children]


def _convert_list(parts: list[Any], leaves: Iterator[int], depth: int) -> Tree:
    items: list[Tree] = []
    chain: list[Any] = []
    for part in [*parts, None]:
        if part is not None and part.kind != "operator":
            chain.append(_convert(part, leaves, depth + 1))
        elif part is not None and part.op in ("&&", "||"):
            chain.append(part.op)
        elif chain:
            item = chain[0] if len(chain) == 1 else ["chain", *chain]
            items.append(["background", item] if part is not None and part.op == "&" else item)
            chain = []
    return items[0] if len(items) == 1 else ["list", *items]


if __name__ == "__main__":
    _rows = (f"{json.dumps(skeleton)}: {json.dumps(ask_bashlex(skeleton))}" for skeleton in common_skeletons())
    with open(_SHIPPED, "w", encoding="ascii") as _file:
        _file.write("{\n" + ",\n".join(_rows) + "\n}\n")
