"""The parser's output, and the limits on the size of a script.

A `ParsedScript` is a tree whose leaves are simple commands. A leaf's words are still unexpanded: each is literal text
and expansions such as `$x`, and a substitution in it is a `ParsedScript` of its own.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import Any, NamedTuple

MAX_TEXT = 16 << 20
"""Characters in a script."""
MAX_COMMANDS = 5_000
MAX_PIECES = 200_000
"""Words, quoted stretches and expansions. A quoted heredoc is one piece, however long."""
MAX_DEPTH = 40
"""Substitutions, compound commands and wrappers inside one another."""


class Unreadable(Exception):
    """We cannot be sure how bash reads this spot. The rest of the script may still be understood."""


class TooBig(Exception):
    """A limit was passed. Nothing more is read."""


class Budget:
    """Counts the work of one analysis against the limits above, and collects the problems that it meets."""

    __slots__ = ("depth", "excess", "pieces", "problems")

    def __init__(self) -> None:
        self.depth = 0
        self.pieces = 0
        self.problems: list[str] = []
        self.excess = ""
        """The limit that was passed, if one was."""

    def spend(self, pieces: int = 1) -> None:
        self.pieces += pieces
        if self.pieces > MAX_PIECES:
            raise TooBig(f"it has more than {MAX_PIECES:,} words and expansions")

    def descend(self) -> None:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise TooBig(f"it is nested more than {MAX_DEPTH} deep")


class ExpansionShape(Enum):
    """What an expansion can yield."""

    TEXT = auto()
    LIST = auto()
    """Several words even in quotes, as `"$@"` does."""
    NUMBER = auto()
    PIPE = auto()
    """The name of a process substitution."""


class LiteralText(NamedTuple):
    text: str
    quoted: bool


class Expansion(NamedTuple):
    text: str
    """As written."""
    quoted: bool
    shape: ExpansionShape = ExpansionShape.TEXT
    name: str = ""
    """The variable, if the expansion is just its value."""


WordPart = LiteralText | Expansion
RawWord = str | tuple[WordPart, ...]
"""A string if nothing in the word expands."""


class Evaluation(NamedTuple):
    """Text that bash evaluates as arithmetic or as a variable's name. A subscript in a value there runs commands."""

    text: str


class Binding(NamedTuple):
    """A variable that is set in passing, as by `${name:=x}` or `{name}>file`."""

    name: str


class LeafKind(Enum):
    """What an `x` of the skeleton stands for."""

    COMMAND = auto()
    TEST = auto()
    """`[[ ]]`"""
    ARITHMETIC = auto()
    """`(( ))`"""
    LOOP = auto()
    """The head of `for` or `select`: the variable, then the list."""
    WORDS = auto()
    """Words that are expanded but not run: the subject and patterns of `case`, the name of a function."""
    REDIRECTS = auto()
    """Those of a compound command."""


class RawRedirect:
    __slots__ = ("descriptor", "operator", "target")

    def __init__(self, descriptor: str, operator: str, target: RawWord) -> None:
        self.descriptor = descriptor
        self.operator = operator
        self.target = target


class Leaf:
    """A simple command, or something else that the skeleton shows as one word."""

    __slots__ = ("assignments", "end", "inner", "kind", "redirects", "start", "words")

    def __init__(self, kind: LeafKind, start: int) -> None:
        self.kind = kind
        self.start = self.end = start
        self.assignments: list[tuple[str, RawWord]] = []
        """Each name, with the whole word that assigns it."""
        self.words: list[RawWord] = []
        self.redirects: list[RawRedirect] = []
        self.inner: list[ParsedScript | Evaluation | Binding] = []
        """The substitutions, arithmetic and assignments that expanding the words would carry out."""


SyntaxTree = int | list[Any]
"""The index of a leaf, or a list of a node's name and its children. `grammar.py` lists the nodes."""


class ParsedScript(NamedTuple):
    """A script, or the inside of a substitution."""

    tree: SyntaxTree
    leaves: list[Leaf]
    source: str
    """The text that the leaves' positions refer to."""
