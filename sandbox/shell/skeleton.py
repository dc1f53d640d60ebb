"""The pre-pass's middle: it builds the skeleton, and rewrites the compound commands that bashlex lacks.

`[[ ]]` becomes a word, `case` a row of `if`s, `select` and the arithmetic `for` a plain `for`. `time` is dropped.
"""

from __future__ import annotations

import re

from sandbox.shell import heredocs
from sandbox.shell.scanner import Scanner, joined
from sandbox.shell.syntax import (
    MAX_COMMANDS,
    MAX_DEPTH,
    Budget,
    Evaluation,
    Kind,
    Leaf,
    RawWord,
    TooBig,
    Unreadable,
)

GAP = r"(?:[ \t]++|\\\n|(?!))*+"
_BLANKS = re.compile(GAP + r"(?:#[^\n]*+)?")
_EMPTY_PARENTHESES = re.compile(r"[ \t]*\([ \t]*\)")
_COMPOUND = re.compile(GAP + r"(?:[({!]|\[\[|(?:if|while|until|for|select|case|function)\b|\w*\\\n)")
_OPENERS = frozenset({"if", "while", "until", "{", "!"})
_MIDDLES = frozenset({"then", "elif", "else", "do"})
_CLOSERS = frozenset({"fi", "done", "}"})
KEYWORDS = _OPENERS | _MIDDLES | _CLOSERS | {"for", "select", "case", "esac", "function", "time", "[[", "coproc"}
ENDS_COMMAND = _CLOSERS | {"x", ")", "> x"}


class SkeletonBuilder(Scanner):
    def __init__(self, text: str, budget: Budget, position: int = 0, outer: SkeletonBuilder | None = None) -> None:
        super().__init__(text, budget, position)
        self.outer = outer
        """For a substitution, what reads the text around it."""
        self.skeleton: list[str] = []
        self.leaves: list[Leaf] = []
        self.leaf: Leaf | None = None
        """The leaf that the next word or redirect belongs to."""
        self.open: list[str] = []
        """Unclosed subshells and `case`s, which decide what a `)` means."""
        self.heredocs: list[heredocs.Heredoc] = []
        self.level = 0
        """Of compound commands."""

    def _begin(self, kind: Kind, start: int, mask: str = "x") -> Leaf:
        if len(self.leaves) >= MAX_COMMANDS:
            raise TooBig(f"it has more than {MAX_COMMANDS:,} commands")
        if mask == "x" and self.skeleton and self.skeleton[-1] in ENDS_COMMAND:
            self.budget.problems.append("it is not valid bash")
        leaf = self.leaf = Leaf(kind, start)
        self.leaves.append(leaf)
        self.skeleton.append(mask)
        self.inner = leaf.inner
        return leaf

    def _end_command(self, *tokens: str) -> None:
        self.leaf = None
        if self.skeleton and self.skeleton[-1] in ENDS_COMMAND:
            self.skeleton.append(";")
        self.skeleton += tokens

    def _nest(self, step: int) -> None:
        self.level = max(self.level + step, 0)
        if self.level > MAX_DEPTH:
            raise TooBig(f"it is nested more than {MAX_DEPTH} deep")

    def _close(self, opener: str) -> None:
        if not self.open or self.open.pop() != opener:
            raise Unreadable("it is not valid bash")

    def _spelled_word(self) -> tuple[RawWord | None, str]:
        """The next word on this line, and how it is written."""
        self._skip_blanks()
        start = self.position
        return self.word(), self.text[start : self.position].replace("\\\n", "")

    def _skip_blanks(self, *, lines: bool = False) -> None:
        while True:
            match = _BLANKS.match(self.text, self.position)
            assert match
            self.position = match.end()
            if not lines or not self.text.startswith("\n", self.position):
                return
            self.budget.spend()
            self.position += 1
            self._heredoc_bodies()

    def _take(self, token: str, *, lines: bool = False) -> bool:
        """Step over blanks, and over `token` if it is next."""
        self._skip_blanks(lines=lines)
        end = self.position + len(token)
        if not self.text.startswith(token, self.position):
            return False
        if len(token) > 1 and self.text[end : end + 1] not in " \t\n;&|()<>":
            if self.text.startswith("\\\n", end):
                raise Unreadable("a line continuation follows a keyword")
            return False
        self.position = end
        return True

    def _heredoc_bodies(self) -> None:
        outer = self.outer
        while outer:
            if outer.heredocs:
                raise Unreadable("a `$( )` of several lines stands between a heredoc and its body")
            outer = outer.outer
        pending, self.heredocs = self.heredocs, []
        inner = self.inner
        for heredoc in pending:
            content, self.position = heredocs.body(
                heredoc, self.text, self.position, self.budget, in_substitution=self.outer is not None
            )
            self.inner = heredoc.leaf.inner
            heredoc.redirect.target = content if heredoc.quoted else joined(self.embedded(content))
        self.inner = inner

    def _keyword(self, keyword: str, start: int) -> None:
        self.leaf = None
        self._nest((keyword in ("if", "do", "{", "case")) - (keyword in _CLOSERS or keyword == "esac"))
        if keyword == "!" and self.skeleton[-1:] == ["!"]:
            return  # the status is not followed, so one is as good as many
        if keyword in _OPENERS:
            self.skeleton.append(keyword)
        elif keyword in _MIDDLES or keyword in _CLOSERS:
            self._end_command(keyword)
        elif keyword == "time":
            self._time()
        elif keyword == "[[":
            self._test(self._begin(Kind.TEST, start))
        elif keyword in ("for", "select"):
            self.skeleton.append("for")
            self._loop_head(self._begin(Kind.LOOP, start))
        elif keyword == "case":
            self.skeleton.append("{")
            self._expect_word(self._begin(Kind.WORDS, start))
            if not self._take("in", lines=True):
                raise Unreadable("a `case` has no `in`")
            self._end_command()
            self._case_arm()
        elif keyword == "esac":
            self._close("case")
            self._end_command("fi", ";", "}")
        elif keyword == "function":
            self._expect_word(self._begin(Kind.WORDS, start))
            if match := _EMPTY_PARENTHESES.match(self.text, self.position):
                self.position = match.end()
            self.leaf = None
            self.skeleton.append("( )")
        else:
            self.budget.problems.append("`coproc` is not supported")

    def _time(self) -> None:
        self._take("-p")
        self._take("--")
        if self.text.startswith("-\\\n", self.position):
            raise Unreadable("a line continuation splits an option of `time`")
        if self.outer and not self.skeleton and _COMPOUND.match(self.text, self.position):
            raise Unreadable("versions of bash disagree on `time` at the start of `$( )`")

    def _expect_word(self, leaf: Leaf) -> str:
        word, spelling = self._spelled_word()
        if word is None:
            raise Unreadable("a word was expected")
        leaf.words.append(word)
        leaf.end = self.position
        return spelling

    def _loop_head(self, leaf: Leaf) -> None:
        self._skip_blanks()
        if not (self.text.startswith("((", self.position) and self.arithmetic()):
            self._expect_word(leaf)
            if self._take("in", lines=True):
                self._skip_blanks()
                while self.text[self.position : self.position + 1] not in ";\n":
                    self._expect_word(leaf)
                    self._skip_blanks()
        leaf.end = self.position
        self._take(";")
        self._end_command()

    def _case_arm(self) -> None:
        if self._take("esac", lines=True):
            self._nest(-1)
            self.skeleton.append("}")
            return
        self.skeleton.append("if")
        patterns = self._begin(Kind.WORDS, self.position)
        self._take("(")
        while True:
            if self._expect_word(patterns) == "esac" and len(patterns.words) == 1:
                raise Unreadable("a `case` has no clear end")
            if not self._take("|"):
                break
        if not self._take(")"):
            raise Unreadable("a pattern of a `case` has no `)`")
        self._end_command("then")
        self._begin(Kind.WORDS, self.position)  # an arm may be empty, a branch may not
        self._end_command()
        self.open.append("case")

    def _test(self, leaf: Leaf) -> None:
        spellings: list[str] = []
        while not self._take("]]", lines=True):
            self.budget.spend()
            if spellings and spellings[-1] in ("=~", "==", "!=", "="):
                self._pattern(regex=spellings[-1] == "=~")
                spellings.append("pattern")
                continue
            word, spelling = self._spelled_word()
            if word is not None and spelling != "]]":
                if self.text.startswith("(", self.position) and spelling != "!":
                    raise Unreadable("a `(` follows a word in `[[`")
                leaf.words.append(word)
                spellings.append(spelling)
            elif word is None and self.text.startswith(tuple("&|()<>"), self.position):
                self.position += 1
                spellings.append("operator")
            else:
                raise Unreadable("a `[[` is never closed")
        for index, spelling in enumerate(spellings):
            if spelling in ("-eq", "-ne", "-lt", "-le", "-gt", "-ge"):
                leaf.inner.append(Evaluation(" ".join(spellings[max(index - 1, 0) : index + 2 : 2])))
            elif spelling in ("-v", "-R") and not "".join(spellings[index + 1 : index + 2]).isidentifier():
                leaf.inner.append(Evaluation("".join(spellings[index + 1 : index + 2])))
        leaf.end = self.position

    def _pattern(self, *, regex: bool) -> None:
        """The right side of a match in `[[`. Parentheses in it hold anything, blanks and `#` included."""
        level = 0
        while True:
            self.budget.spend()
            self.word()
            character = self.text[self.position : self.position + 1]
            if not character or not (level or character == "(" or (regex and character == "|")):
                return
            level += (character == "(") - (character == ")")
            self.position += 1
