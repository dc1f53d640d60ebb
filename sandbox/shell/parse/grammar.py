"""Has bashlex parse a skeleton, and converts its answer to a `SyntaxTree`. No other module imports bashlex.

A skeleton is a script on one line with each leaf replaced by `x`, such as `x && x | x`. Skeletons are few and repeat,
so their trees are cached. A long one is fed to bashlex in pieces, which repeat even where the whole does not.

In a tree, a leaf is its index, and the nodes are:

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
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from sandbox.shell.parse.syntax import MAX_DEPTH, SyntaxTree, TooBig

MAX_CACHED_SKELETON = 600
"""In characters."""
MAX_PIECE_TOKENS = 64
"""A piece ends at the next operator between pipelines once it is this long."""

_OPENS = frozenset({"if", "while", "until", "for", "{", "("})
_CLOSES = frozenset({"fi", "done", "}", ")"})
_lock = threading.Lock()  # bashlex's parsers share their tables and error state


def parse(skeleton: str) -> SyntaxTree | None:
    """The tree of a skeleton, or None if it is not valid bash. Trees are shared: do not change them."""
    return (_cached_tree if len(skeleton) <= MAX_CACHED_SKELETON else _tree)(skeleton)


def _tree(skeleton: str) -> SyntaxTree | None:
    nodes: dict[str, Any] = {}
    leaves = itertools.count()
    parts: list[SyntaxTree | str] = []
    for piece, operator in _pieces(skeleton):
        if piece not in nodes:
            nodes[piece] = _ask_bashlex(piece)
        if (node := nodes[piece]) is None:
            return None
        parts += _convert_parts(node.parts if node.kind == "list" else [node], leaves, 0)
        parts.append(operator)
    return _list(parts) if next(leaves) == skeleton.count("x") else None


_cached_tree = functools.lru_cache(maxsize=4096)(_tree)


def _pieces(skeleton: str) -> Iterator[tuple[str, str]]:
    """Each piece with the operator after it. Cuts are made only after a whole command, outside compound ones."""
    tokens = skeleton.split(" ")
    start = depth = 0
    for index, token in enumerate(tokens[:-1]):
        if token in _OPENS:
            depth += 1
        elif token in _CLOSES:
            depth -= 1
        is_full = depth == 0 and index - start >= MAX_PIECE_TOKENS
        if is_full and token in (";", "&", "&&", "||") and tokens[index - 1] in (*_CLOSES, "x"):
            yield " ".join(tokens[start:index]), token
            start = index + 1
    yield " ".join(tokens[start:]), ";"


def _ask_bashlex(text: str) -> Any:
    """bashlex's node for all of the text, or None."""
    with _lock:
        import bashlex  # It builds its tables on import, which a process that runs no command need not pay for.

        try:
            node = bashlex.parsesingle(text)
        except Exception:  # it reports bad syntax with assertions and attribute errors too
            return None
    return node if node is not None and node.pos == (0, len(text)) else None


def _convert_parts(parts: list[Any], leaves: Iterator[int], depth: int) -> list[SyntaxTree | str]:
    return [part.op if part.kind == "operator" else _convert(part, leaves, depth + 1) for part in parts]


def _convert(node: Any, leaves: Iterator[int], depth: int) -> SyntaxTree:
    if depth > 3 * MAX_DEPTH:
        raise TooBig(f"it is nested more than {MAX_DEPTH} deep")
    if node.kind in ("command", "word", "redirect"):
        return next(leaves)
    if node.kind == "list":
        return _list(_convert_parts(node.parts, leaves, depth))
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


def _list(parts: Iterable[SyntaxTree | str]) -> SyntaxTree:
    """Groups pipelines by the operators between them: `&&` and `||` bind more tightly than `;` and `&`."""
    items: list[SyntaxTree] = []
    chain: list[SyntaxTree | str] = []
    for part in [*parts, ";"]:
        if not isinstance(part, str) or part in ("&&", "||"):
            chain.append(part)
        elif chain:
            item = _joined("chain", chain)
            items.append(["background", item] if part == "&" else item)
            chain = []
    return _joined("list", items)


def _joined(kind: str, children: list[Any]) -> SyntaxTree:
    return children[0] if len(children) == 1 else [kind, *children]
