"""The only module that knows bashlex: it turns a skeleton into a tree.

A skeleton is a script on one line with each leaf masked as `x`, such as `x && x | x`. Nearly all are just such a row
of commands, which is cut at its operators. Loading bashlex takes longer than the rest of a call, so only the others
go to it. Skeletons are few and repeat, so answers are cached.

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
import re
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from sandbox.shell.syntax import MAX_DEPTH, TooBig, Tree

_FLAT = re.compile(r"x(?: (?:;|&&?|\|\|?) x|(?!))*+(?: &)?")
_PIPE_OR_OPERATOR = re.compile(r"(x(?: \| x|(?!))*+)|(\S+)")
_LONGEST_CACHED = 600
_lock = threading.Lock()  # bashlex's parsers share their tables and error state


def parse(skeleton: str) -> Tree | None:
    """The tree of a skeleton, or None if it is not valid bash. Trees are shared: do not change them."""
    return (_cached if len(skeleton) <= _LONGEST_CACHED else _parse)(skeleton)


def _parse(skeleton: str) -> Tree | None:
    if not _FLAT.fullmatch(skeleton):
        return ask_bashlex(skeleton)
    leaves = itertools.count()
    return _list(
        operator or _joined("pipe", [next(leaves) for _ in pipe.split("|")])
        for pipe, operator in _PIPE_OR_OPERATOR.findall(skeleton)
    )


_cached = functools.lru_cache(maxsize=4096)(_parse)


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
        return _list(part.op if part.kind == "operator" else _convert(part, leaves, depth + 1) for part in node.parts)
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


def _list(parts: Iterable[Tree | str]) -> Tree:
    """From pipelines and the operators between them."""
    items: list[Tree] = []
    chain: list[Tree | str] = []
    for part in [*parts, ";"]:
        if not isinstance(part, str) or part in ("&&", "||"):
            chain.append(part)
        elif chain:
            item = _joined("chain", chain)
            items.append(["background", item] if part == "&" else item)
            chain = []
    return _joined("list", items)


def _joined(kind: str, children: list[Any]) -> Tree:
    return children[0] if len(children) == 1 else [kind, *children]
