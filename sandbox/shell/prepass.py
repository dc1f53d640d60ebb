"""The pre-pass: it masks each simple command as one word, so that bashlex sees only what it reads correctly.

This module cuts the text into words, redirects and operators. `scanner.py` reads inside words, `skeleton.py` handles
keywords. Comments, heredoc bodies and blank lines never reach bashlex.
"""

from __future__ import annotations

import re

from sandbox.shell import grammar, heredocs
from sandbox.shell.skeleton import ENDS_COMMAND, GAP, KEYWORDS, SkeletonBuilder
from sandbox.shell.syntax import (
    MAX_COMMANDS,
    Binding,
    Body,
    Budget,
    Evaluation,
    Expansion,
    Kind,
    Leaf,
    RawRedirect,
    RawWord,
    Shape,
    TooBig,
    Tree,
    Unreadable,
)

_BARE = r"""(?!\#)(?:[^ \t\n;&|<>()'"\\$`*?\[{~]++|(?<=\w)~|(?!))++"""
_WORD_END = r"(?=[ \t\n;&|)]|\Z)"
_PLAIN_WORDS = re.compile(
    rf"""(?:[ \t]++(?:{_BARE}|'[^']*+'|"(?:[^"\\$`]++|\\[^"\\$`\n]|(?!))*+"){_WORD_END}|(?!)){{1,256}}+"""
)
"""Most of a command's arguments need no more than their quotes taken off, so they are taken in one step."""
_PLAIN_WORD = re.compile(r"""'([^']*)'|"([^"]*)"|([^ \t]+)""")
_TOKEN = re.compile(
    rf"{GAP}(?: (?P<bare>{_BARE}){_WORD_END}"
    + r"""
      | (?P<redirect>(?P<descriptor>\d++|\{[A-Za-z_]\w*+\})?(?:<<[<-]?|<[>&]|>[>|&]|[<>](?!\())|&>>?)
      | (?P<operator>&&|\|[|&]?|;;&?|;&|[;&()\n])
      | (?P<comment>\#[^\n]*+|\Z)
      | (?P<word>)
    )""",
    re.VERBOSE | re.ASCII,
)
_SPLIT_OPERATOR = re.compile(r"(?:\\\n)+[;&|<>(-]")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*+)(?:\[(.*?)\])?\+?=", re.ASCII | re.DOTALL)
_SUBSCRIPTED = re.compile(r"[A-Za-z_]\w*+\[", re.ASCII)
_SEPARATOR = re.compile(r"[\n;&|]|\Z")

_MAX_PROBLEMS = 20


def read(text: str, budget: Budget) -> Body:
    """Read a whole script. Its problems are added to the budget's, and what was understood is returned all the same."""
    return _Reader(text, budget).body()


class _Reader(SkeletonBuilder):
    """Reads one script, or the inside of one substitution."""

    def substitution(self) -> Body:
        if _SPLIT_OPERATOR.match(self.text, self.position):
            raise Unreadable("a line continuation splits an operator")
        reader = _Reader(self.text, self.budget, self.position, self)
        body = reader.body()
        self.position = reader.position
        return body

    def script(self, text: str) -> Body:
        return read(text, self.budget)

    def body(self) -> Body:
        budget = self.budget
        depth, earlier, nested = budget.depth, len(budget.problems), self.outer is not None
        tree: Tree | None = None
        try:
            while True:
                try:
                    budget.depth = depth
                    budget.descend()
                    self._tokens()
                    break
                except Unreadable as problem:
                    budget.problems.append(str(problem))
                    if len(budget.problems) > earlier + _MAX_PROBLEMS:
                        raise TooBig(f"it cannot be read in more than {_MAX_PROBLEMS} places: {problem}") from None
                    self._skip_command()
            if len(self.skeleton) > 6 * MAX_COMMANDS:
                raise TooBig(f"it has more than {6 * MAX_COMMANDS:,} commands, operators and keywords")
            if self.skeleton and len(budget.problems) == earlier:
                tree = grammar.parse(" ".join(self.skeleton).removesuffix(" ;"))
                if tree is None:
                    budget.problems.append("it is not valid bash")
        except TooBig as problem:
            if nested:
                raise
            budget.excess = str(problem)
            budget.problems.append(str(problem))
        budget.depth = depth
        return Body(["list", *range(len(self.leaves))] if tree is None else tree, self.leaves, self.text)

    def _skip_command(self) -> None:
        match = _SEPARATOR.search(self.text, self.position)
        self.position = match.start() if match else len(self.text)
        self.leaf = None
        if self.position == len(self.text):
            self.outer = None

    def _tokens(self) -> None:
        text, budget = self.text, self.budget
        while self.position < len(text):
            budget.spend()
            match = _TOKEN.match(text, self.position)
            assert match and match.lastgroup
            kind = match.lastgroup
            self.position = match.end()
            if kind == "bare":
                self._add_word(match[kind], match[kind], match.start(kind))
                self._plain_words()
            elif kind == "word":
                self._complex_word()
                self._plain_words()
            elif kind != "comment":
                if match[kind] != "\n" and _SPLIT_OPERATOR.match(text, self.position):
                    raise Unreadable("a line continuation splits an operator")
                if kind == "redirect":
                    self._redirect(match)
                elif match[kind] == ")" and self.outer and not self.open:
                    if self.heredocs:
                        budget.problems.append("a heredoc has no body inside its `$( )`")
                    return
                else:
                    self._operator(match[kind])
        if self.outer:
            raise Unreadable("a closing `)` is missing")

    def _plain_words(self) -> None:
        leaf = self.leaf
        if (
            leaf
            and leaf.words
            and leaf.kind is Kind.COMMAND
            and (match := _PLAIN_WORDS.match(self.text, self.position))
        ):
            words = _PLAIN_WORD.findall(match[0])
            leaf.words += map("".join, words)
            self.budget.spend(len(words))
            self.position = leaf.end = match.end()

    def _complex_word(self) -> None:
        start = self.position
        self.inner = []
        inner = self.inner
        word, spelling = self._spelled_word()
        if word is None:
            raise Unreadable("a word was expected")
        if self.text.startswith(("<", ">"), self.position) and re.fullmatch(r"\d+|\{.*\}", spelling, re.DOTALL):
            raise Unreadable("a redirect has an unusual descriptor")
        if self.text.startswith("(", self.position) and _ASSIGNMENT.fullmatch(spelling):
            word = self._array(word, start)
        self._add_word(word, spelling, start)
        if inner:
            self.leaves[-1].inner += inner

    def _add_word(self, word: RawWord, spelling: str, start: int) -> None:
        leaf = self.leaf
        if leaf is None or leaf.kind is not Kind.COMMAND:
            if spelling in KEYWORDS and not (spelling == "time" and self.skeleton[-1:] in (["|"], ["|&"])):
                self._keyword(spelling, start)
                return
            leaf = self._begin(Kind.COMMAND, start)
        leaf.end = self.position
        if leaf.words:
            leaf.words.append(word)
        elif "=" in spelling and (match := _ASSIGNMENT.match(spelling)):
            leaf.assignments.append((match[1], word))
            if match[2] is not None:
                if match[2].count("[") != match[2].count("]") or re.search(r"""\\|['"].*\]""", match[2], re.DOTALL):
                    raise Unreadable("a subscript has no clear end")
                leaf.inner.append(Evaluation(match[2]))
        elif "[" in spelling and _SUBSCRIPTED.match(spelling):
            raise Unreadable("a subscript has no clear end")
        else:
            leaf.words.append(word)

    def _array(self, name: RawWord, start: int) -> RawWord:
        self.position += 1
        while not self._take(")", lines=True):
            word, spelling = self._spelled_word()
            if word is None or (spelling.startswith("[") and "]" not in spelling):
                raise Unreadable("an array is not closed")
            if spelling.startswith("["):
                self.inner.append(Evaluation(spelling))
        if self.text[self.position : self.position + 1] not in " \t\n;&|)":
            raise Unreadable("text follows an array")
        return (Expansion(self.text[start : self.position], True, Shape.LIST),)

    def _redirect(self, match: re.Match[str]) -> None:
        descriptor = match["descriptor"] or ""
        operator = match["redirect"][len(descriptor) :]
        leaf = self.leaf
        if leaf is None and self.skeleton and self.skeleton[-1] in ENDS_COMMAND:
            leaf = self._begin(Kind.REDIRECTS, match.start("redirect"), "> x")
        leaf = leaf or self._begin(Kind.COMMAND, match.start("redirect"))
        self.inner = leaf.inner
        if descriptor.startswith("{"):
            leaf.inner.append(Binding(descriptor[1:-1]))
        elif len(descriptor) > 9:
            raise Unreadable("a redirect has an unusual descriptor")
        self._skip_blanks()
        if operator in ("<<", "<<-"):
            redirect = RawRedirect(descriptor, "<<", "")
            delimiter, quoted, self.position = heredocs.delimiter(self.text, self.position)
            self.heredocs.append(heredocs.Heredoc(leaf, redirect, delimiter, quoted, operator == "<<-"))
        else:
            target = "-" if operator in (">&", "<&") and self._take("-") else self.word()
            if target is None:
                raise Unreadable(f"`{operator}` has no target")
            redirect = RawRedirect(descriptor, operator, target)
        leaf.redirects.append(redirect)
        leaf.end = self.position

    def _operator(self, operator: str) -> None:
        leaf, self.leaf = self.leaf, None
        if operator == "\n":
            self._end_command()
            self._heredoc_bodies()
        elif operator == "(":
            self._parenthesis(leaf)
        elif operator == ")":
            self._close("(")
            self._nest(-1)
            self._end_command(")")
        elif operator in (";;", ";&", ";;&"):
            self._close("case")
            self._end_command("fi", ";")
            self._case_arm()
        else:
            self.skeleton.append(operator)

    def _parenthesis(self, leaf: Leaf | None) -> None:
        start = self.position - 1
        if leaf:
            if len(leaf.words) != 1 or leaf.assignments or leaf.redirects or not self._take(")"):
                raise Unreadable("a `(` stands inside a command")
            leaf.kind = Kind.WORDS
            self.skeleton.append("( )")
            return
        self.position = start
        self.inner = []
        inner = self.inner
        if self.text.startswith("((", start) and self.arithmetic():
            leaf = self._begin(Kind.ARITHMETIC, start)
            leaf.inner += inner
            leaf.end = self.position
        else:
            self.position += 1
            self._nest(1)
            self.open.append("(")
            self.skeleton.append("(")
