"""Reads one word of bash: where it ends, which parts are quoted, and which commands its expansions would run.

It also finds the end of a heredoc. Where bash's own reading is in doubt, or differs between versions, it raises
`Unreadable` and does not guess.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from typing import NamedTuple

from sandbox.shell.parse.syntax import (
    Binding,
    Budget,
    Evaluation,
    Expansion,
    ExpansionShape,
    Leaf,
    LiteralText,
    ParsedScript,
    RawRedirect,
    RawWord,
    Unreadable,
    WordPart,
)

_UNQUOTED = re.compile(r"""[^ \t\n;&|<>()'"\\$`]+""")
_IN_QUOTES = re.compile(r"""(?:[^"\\$`]++|\\[^"\\$`\n]|(?!))++""")
_IN_HEREDOC = re.compile(r"(?:[^\\$`]++|\\[^\\$`\n]|(?!))++")
_IN_BRACKETS = re.compile(r"""[^\\$`'"()\[\]}<>]+""")
_EXPANDS = re.compile(r"[*?\[{]|(?:^|[=:])~")
_NAME = re.compile(r"[A-Za-z_]\w*|[\d@*#?$!-]", re.ASCII)
_PARAMETER = re.compile(r"([#!](?!\}))?([A-Za-z_]\w*|\d+|[@*#?$!-])", re.ASCII)
_BACKTICKS = re.compile(r"`((?:[^`\\]++|\\.|(?!))*+)`", re.DOTALL)
_STARTS_WITH_ERROR = re.compile(r"[ \t]*[|;)][^\n]*")
"""Stray backticks in a quoted pattern often enclose a line that starts with a syntax error. Bash runs none of it."""
_ANSI_C = re.compile(r"\$'((?:[^'\\]++|\\.|(?!))*+)'", re.DOTALL)
_ANSI_ESCAPE = re.compile(r"\\(?:([0-7]{1,3})|x([0-9a-fA-F]{1,2})|(.))", re.DOTALL)
_ANSI_LETTERS = dict(zip("abeEfnrtv\\'\"?", "\a\b\x1b\x1b\f\n\r\t\v\\'\"?", strict=True))
_SPLIT_NAME = re.compile(r"(?:\\\n)+[^ \t\n]")
_CLOSERS = {"(": ")", "[": "]"}

_DELIMITER = re.compile(
    r"""(?:[^ \t\n;&|<>()'"\\$`]|'[^'\n]*'|"[^"\\$`\n]*"|\\[^\n]|(?!))++(?=[ \t\n;&|)]|[<>](?!\()|\Z)"""
)
_QUOTING = re.compile(r"""'([^']*)'|"([^"]*)"|\\(.)""")
_LINE = re.compile(r"(?:[^\\\n]++|\\.|\\\Z|(?!))*+", re.DOTALL)
_CONTINUATION = re.compile(r"(\\\\)|\\\n")
_LEADING_TABS = re.compile(r"^\t+", re.MULTILINE)


class Scanner(ABC):
    """Reads words from `text` at `position`. The substitutions and arithmetic in them are added to `inner`."""

    def __init__(self, text: str, budget: Budget, position: int = 0) -> None:
        self.text = text
        self.budget = budget
        self.position = position
        self.inner: list[ParsedScript | Evaluation | Binding] = []

    @abstractmethod
    def substitution(self) -> ParsedScript:
        """Read commands up to and including the `)` that closes them."""

    @abstractmethod
    def script(self, text: str) -> ParsedScript:
        """Read other text as a whole script."""

    def word(self) -> RawWord | None:
        """The word that starts here, if one does."""
        text = self.text
        parts: list[WordPart] = []
        expands = False
        while self.position < len(text):
            self.budget.spend()
            at = self.position
            if match := _UNQUOTED.match(text, at):
                self.position = match.end()
                run = match[0]
                expands = expands or _EXPANDS.search(run) is not None
                if parts and type(parts[-1]) is LiteralText and not parts[-1].quoted:  # after a line continuation
                    run = parts.pop().text + run
                    self.budget.spend(len(run) // 1024)
                parts.append(LiteralText(run, False))
            elif text[at] == "'":
                parts.append(LiteralText(self._single_quoted(), True))
            elif text[at] == '"':
                self.position += 1
                parts += self.quoted(_IN_QUOTES) or [LiteralText("", True)]
            elif text[at] == "\\":
                self.position = min(at + 2, len(text))
                if text[at + 1 : at + 2] != "\n":
                    parts.append(LiteralText(text[at + 1 : at + 2] or "\\", True))
            elif text.startswith("$'", at):
                parts.append(self._ansi_c())
            elif text.startswith('$"', at):
                self.position += 1
            elif text[at] in "$`":
                parts.append(self._expansion(quoted=False))
            elif text.startswith(("<(", ">("), at):
                parts.append(self._process_substitution())
            else:
                break
        if not parts:
            return None
        return tuple(parts) if expands else joined(parts)

    def quoted(self, plain: re.Pattern[str] = _IN_HEREDOC) -> list[WordPart]:
        """The inside of double quotes, or by default all the remaining text, read as the body of a heredoc."""
        text = self.text
        parts: list[WordPart] = []
        while self.position < len(text):
            self.budget.spend()
            at = self.position
            if match := plain.match(text, at):
                self.position = match.end()
                parts.append(LiteralText(match[0], True))
            elif text[at] == '"':
                self.position += 1
                return parts
            elif text[at] == "\\":
                self.position += 2
                parts.append(LiteralText(text[at + 1 : at + 2].strip("\n"), True))
            else:
                parts.append(self._expansion(quoted=True, in_quotes=plain is _IN_QUOTES))
        if plain is _IN_QUOTES:
            raise Unreadable("a double quote is never closed")
        return parts

    def embedded(self, text: str) -> list[WordPart]:
        """Read other text as the body of a heredoc."""
        saved = self.text, self.position
        self.text, self.position = text, 0
        try:
            return self.quoted()
        finally:
            self.text, self.position = saved

    def arithmetic(self) -> bool:
        """Read `((...))` from here. If it turns out to be two opening parentheses, stay here and return False."""
        start, found = self.position, len(self.inner)
        self.position += 2
        expression = self._bracketed(")", quoted=True)
        if self.text.startswith(")", self.position):
            self.position += 1
            self.inner.append(Evaluation(expression))
            return True
        if self.text.startswith("\\\n", self.position):
            raise Unreadable("a line continuation splits an operator")
        self.budget.spend(self.position - start)  # this stretch is read twice
        self.position = start
        del self.inner[found:]
        return False

    def _single_quoted(self) -> str:
        start = self.position + 1
        end = self.text.find("'", start)
        if end < 0:
            raise Unreadable("a single quote is never closed")
        self.position = end + 1
        return self.text[start:end]

    def _ansi_c(self) -> WordPart:
        match = _ANSI_C.match(self.text, self.position)
        if not match:
            raise Unreadable("a single quote is never closed")
        self.position = match.end()
        self.budget.spend(match[1].count("\\") // 16)
        try:
            return LiteralText(_ANSI_ESCAPE.sub(_ansi_character, match[1]), True)
        except ValueError:
            return Expansion(match[0], True)

    def _process_substitution(self) -> WordPart:
        start = self.position
        self.position += 2
        self.inner.append(self.substitution())
        self.budget.spend((self.position - start) // 256)
        return Expansion(self.text[start : self.position], True, ExpansionShape.PIPE)

    def _expansion(self, *, quoted: bool, in_quotes: bool = False) -> WordPart:
        """What starts with the `$` or backtick here."""
        text, start = self.text, self.position
        shape, name = ExpansionShape.TEXT, ""
        self.position += 1
        if text[start] == "`":
            match = _BACKTICKS.match(text, start)
            if not match:
                raise Unreadable("a backtick is never closed")
            self.position = match.end()
            if in_quotes:
                _refuse_exposed_braces(match[1].partition('"')[2])
            escape = r'\\([$`\\"])|\\\n' if in_quotes else r"\\([$`\\])|\\\n"
            if not _STARTS_WITH_ERROR.fullmatch(match[1]):
                self.inner.append(self.script(re.sub(escape, r"\1", match[1])))
        elif text.startswith("((", start + 1) and self.arithmetic():
            shape = ExpansionShape.NUMBER
        elif text.startswith("(", start + 1):
            self.position += 1
            body = self.substitution()
            self.inner.append(body)
            if quoted and (message := _heredoc_to_cat(body)) is not None:
                return LiteralText(message.rstrip("\n"), True)
        elif text.startswith("[", start + 1):
            self.position += 1
            self.inner.append(Evaluation(self._bracketed("]", quoted=True)))
            shape = ExpansionShape.NUMBER
        elif text.startswith("{", start + 1):
            shape, name = self._parameter(quoted)
        else:
            match = _NAME.match(text, start + 1)
            self.position = match.end() if match else start + 1
            if _SPLIT_NAME.match(text, self.position):
                raise Unreadable("a line continuation splits an expansion")
            if not match:
                return LiteralText("$", quoted)
            name = match[0]
            shape = (
                ExpansionShape.LIST if name == "@" else ExpansionShape.NUMBER if name in "#?$" else ExpansionShape.TEXT
            )
        self.budget.spend((self.position - start) // 256)  # each level of nesting keeps a copy
        return Expansion(text[start : self.position], quoted, shape, name)

    def _parameter(self, quoted: bool) -> tuple[ExpansionShape, str]:
        """`${...}`, from its brace."""
        match = _PARAMETER.match(self.text, self.position + 1)
        if not match:
            raise Unreadable("a `${` names no variable")
        mark, name = match.groups()
        self.position = match.end()
        subscript = ""
        if self.text.startswith("[", self.position):
            self.position += 1
            subscript = self._bracketed("]", quoted=True)
            if "}" in re.sub(r"\$\{#?\w+(?:\[[@*]\])?\}", "", subscript):
                raise Unreadable("a subscript holds a brace")
            if subscript not in ("@", "*"):
                self.inner.append(Evaluation(subscript))
        operator = self.text[self.position : self.position + 2]
        if operator[:1] not in tuple("}:-=?+#%/^,@*") or operator == ":\\":
            raise Unreadable("a `${` has no operator that bash knows")
        slices = operator[0] == ":" and operator[1:] not in tuple("-=?+")
        rest = self._bracketed("}", quoted=quoted or slices)
        if slices:
            self.inner.append(Evaluation(rest))
        elif operator[0] == "=" or operator == ":=":
            self.inner.append(Binding(name))
        if (operator[0] == "@" and rest not in ("@Q", "@U", "@L", "@u")) or (
            mark == "!" and subscript not in ("@", "*")
        ):
            self.inner.append(Evaluation(f"${name}"))
        if mark == "#":
            return ExpansionShape.NUMBER, ""
        if mark or "@" in (name, subscript) or "@" in rest:
            return ExpansionShape.LIST, ""
        return ExpansionShape.TEXT, "" if rest or subscript else name

    def _bracketed(self, closer: str, *, quoted: bool) -> str:
        """Read past `closer`, and return what came before it. With `quoted`, single quotes stop no expansion."""
        self.budget.descend()
        text, start, level = self.text, self.position, 0
        while self.position < len(text):
            self.budget.spend()
            at = self.position
            character = text[at]
            if match := _IN_BRACKETS.match(text, at):
                self.position = match.end()
            elif character == "'":
                inside = self._single_quoted()
                if quoted:
                    _refuse_exposed_braces("'" if '"' in inside else "")
                    self.embedded(inside)
            elif character == '"':
                self.position += 1
                parts = self.quoted(_IN_QUOTES)
                if quoted and closer != ")":
                    _refuse_exposed_braces("".join(part.text for part in parts if type(part) is LiteralText))
            elif text.startswith("$'", at):
                part = self._ansi_c()
                if quoted and re.search(r"""[$`'"}\\]""", part.text):
                    raise Unreadable("bash may expand the result of a `$'` again")
            elif character in "$`":
                self._expansion(quoted=quoted)
            elif closer == "}" and text.startswith(("<(", ">("), at):
                if quoted:
                    raise Unreadable("a process substitution stands in a quoted `${`")
                self._process_substitution()
            else:
                self.position += 2 if character == "\\" else 1
                level += (_CLOSERS.get(character) == closer) - (character == closer)
                if level < 0:
                    self.budget.depth -= 1
                    return text[start:at]
        raise Unreadable(f"a closing `{closer}` is missing")


def joined(parts: list[WordPart]) -> RawWord:
    """The parts as one string if they are all text."""
    if all(type(part) is LiteralText for part in parts):
        return "".join([part.text for part in parts])
    return tuple(parts)


def _refuse_exposed_braces(text: str) -> None:
    """Brace expansion takes quotes inside quotes, as in `"${x:-"{a,b}"}"`, for the end of the quoting."""
    if text != "{}" and ("{" in text or "'" in text):
        raise Unreadable("braces may be expanded inside nested quotes")


def _ansi_character(match: re.Match[str]) -> str:
    """Raises ValueError where the value depends on the locale, or cuts the word short."""
    if match[3]:
        if match[3] in "uUcx":
            raise ValueError(match[0])
        return _ANSI_LETTERS.get(match[3], match[0])
    code = int(match[1], 8) if match[1] else int(match[2], 16)
    if not 1 < code < 127:
        raise ValueError(match[0])
    return chr(code)


def _heredoc_to_cat(body: ParsedScript) -> str | None:
    """The text of `cat <<'EOF'`, which is how agents write a commit message."""
    if body.tree != 0:
        return None
    leaf = body.leaves[0]
    if leaf.words != ["cat"] or leaf.assignments or len(leaf.redirects) != 1:
        return None
    redirect = leaf.redirects[0]
    if redirect.operator == "<<" and not redirect.descriptor and isinstance(redirect.target, str):
        return redirect.target
    return None


# Heredocs


class Heredoc(NamedTuple):
    """A heredoc whose body starts after the next newline."""

    leaf: Leaf
    redirect: RawRedirect
    delimiter: str
    quoted: bool
    strips_tabs: bool


def heredoc_delimiter(text: str, position: int) -> tuple[str, bool, int]:
    """The delimiter that starts at `position`, whether it is quoted, and where it ends."""
    match = _DELIMITER.match(text, position)
    if not match or match[0].startswith("#") or re.search("[\x01\x7f]", match[0]):
        raise Unreadable("a heredoc has no plain delimiter")
    word = _QUOTING.sub(r"\1\2\3", match[0])
    return word, word != match[0], match.end()


def heredoc_body(heredoc: Heredoc, text: str, start: int, budget: Budget, *, in_substitution: bool) -> tuple[str, int]:
    """The body that starts at `start`, and where the script goes on. As in bash, the end of the text ends it too."""
    word = heredoc.delimiter
    end = resume = len(text)
    position, found = start, -1
    while position < len(text):
        budget.spend()
        if found < position and (found := text.find(word, position)) < 0:
            found = len(text)
        position = _next_candidate(heredoc, text, position, found)
        line, after = _heredoc_line(heredoc, text, position)
        bare = line.lstrip("\t") if heredoc.strips_tabs else line
        if word in (line, bare):
            end, resume = position, min(after + 1, len(text))
            break
        if in_substitution and bare.startswith(word) and ")" in bare[len(word) :]:
            if not bare.startswith(word + ")") or after - position != len(line):
                raise Unreadable("versions of bash disagree on where a heredoc in `$( )` ends")
            end, resume = position, after - len(bare) + len(word)
            break
        position = after + 1
    content = text[start:end]
    if not heredoc.quoted and "\\\n" in content:
        content = _CONTINUATION.sub(r"\1", content)
    return _LEADING_TABS.sub("", content) if heredoc.strips_tabs else content, resume


def _next_candidate(heredoc: Heredoc, text: str, position: int, found: int) -> int:
    """The start of the line where the delimiter was `found`, or of an earlier one that a continuation joins."""
    if not heredoc.quoted and (joint := text.find("\\\n", position, found)) >= 0:
        found = joint
    return max(position, text.rfind("\n", position, found) + 1)


def _heredoc_line(heredoc: Heredoc, text: str, position: int) -> tuple[str, int]:
    if heredoc.quoted:
        end = text.find("\n", position)
        end = len(text) if end < 0 else end
        return text[position:end], end
    match = _LINE.match(text, position)
    assert match
    return _CONTINUATION.sub(r"\1", match[0]), match.end()
