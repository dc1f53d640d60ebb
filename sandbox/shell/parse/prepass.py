"""The pre-pass: it cuts a script into simple commands, and builds the skeleton that bashlex parses.

`git log | head -3 && ls` becomes three leaves and the skeleton `x | x && x`. Comments, heredoc bodies and blank lines
never reach bashlex. Compound commands that bashlex lacks are rewritten: `[[ ]]` becomes a word, `case` a row of `if`s,
`select` and the arithmetic `for` a plain `for`, and `time` is dropped.

`SkeletonBuilder` handles keywords, and `_ScriptReader` adds words, redirects and operators. Start at `parse_script`.
"""

from __future__ import annotations

import re

from sandbox.shell.parse import grammar
from sandbox.shell.parse.scanner import Heredoc, Scanner, heredoc_body, heredoc_delimiter, joined
from sandbox.shell.parse.syntax import (
    MAX_COMMANDS,
    MAX_DEPTH,
    Binding,
    Budget,
    Evaluation,
    Expansion,
    ExpansionShape,
    Leaf,
    LeafKind,
    ParsedScript,
    RawRedirect,
    RawWord,
    SyntaxTree,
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

MAX_PROBLEMS = 20


class SkeletonBuilder(Scanner):
    """Keeps the skeleton and its leaves, and reads the compound commands that start with a keyword."""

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
        self.heredocs: list[Heredoc] = []
        self.level = 0
        """How many compound commands are open."""

    def _begin(self, kind: LeafKind, start: int, mask: str = "x") -> Leaf:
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
            content, self.position = heredoc_body(
                heredoc, self.text, self.position, self.budget, in_substitution=self.outer is not None
            )
            self.inner = heredoc.leaf.inner
            heredoc.redirect.target = content if heredoc.quoted else joined(self.embedded(content))
        self.inner = inner

    def _keyword(self, keyword: str, start: int) -> None:
        self.leaf = None
        if keyword in ("if", "do", "{", "case"):
            self._nest(1)
        elif keyword in _CLOSERS or keyword == "esac":
            self._nest(-1)
        if keyword == "!" and self.skeleton[-1:] == ["!"]:
            return  # the status is not followed, so one is as good as many
        if keyword in _OPENERS:
            self.skeleton.append(keyword)
        elif keyword in _MIDDLES or keyword in _CLOSERS:
            self._end_command(keyword)
        elif keyword == "time":
            self._time()
        elif keyword == "[[":
            self._test(self._begin(LeafKind.TEST, start))
        elif keyword in ("for", "select"):
            self.skeleton.append("for")
            self._loop_head(self._begin(LeafKind.LOOP, start))
        elif keyword == "case":
            self.skeleton.append("{")
            self._expect_word(self._begin(LeafKind.WORDS, start))
            if not self._take("in", lines=True):
                raise Unreadable("a `case` has no `in`")
            self._end_command()
            self._case_arm()
        elif keyword == "esac":
            self._close("case")
            self._end_command("fi", ";", "}")
        elif keyword == "function":
            self._expect_word(self._begin(LeafKind.WORDS, start))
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
        patterns = self._begin(LeafKind.WORDS, self.position)
        self._take("(")
        while True:
            if self._expect_word(patterns) == "esac" and len(patterns.words) == 1:
                raise Unreadable("a `case` has no clear end")
            if not self._take("|"):
                break
        if not self._take(")"):
            raise Unreadable("a pattern of a `case` has no `)`")
        self._end_command("then")
        self._begin(LeafKind.WORDS, self.position)  # an arm may be empty, a branch may not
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


def parse_script(text: str, budget: Budget) -> ParsedScript:
    """Read a whole script. Its problems are added to the budget's, and what was understood is returned all the same."""
    return _ScriptReader(text, budget).body()


class _ScriptReader(SkeletonBuilder):
    """Reads one script, or the inside of one substitution."""

    def substitution(self) -> ParsedScript:
        if _SPLIT_OPERATOR.match(self.text, self.position):
            raise Unreadable("a line continuation splits an operator")
        reader = _ScriptReader(self.text, self.budget, self.position, self)
        body = reader.body()
        self.position = reader.position
        return body

    def script(self, text: str) -> ParsedScript:
        return parse_script(text, self.budget)

    def body(self) -> ParsedScript:
        budget = self.budget
        depth, earlier, nested = budget.depth, len(budget.problems), self.outer is not None
        tree: SyntaxTree | None = None
        try:
            while True:
                try:
                    budget.depth = depth
                    budget.descend()
                    self._tokens()
                    break
                except Unreadable as problem:
                    budget.problems.append(str(problem))
                    if len(budget.problems) > earlier + MAX_PROBLEMS:
                        raise TooBig(f"it cannot be read in more than {MAX_PROBLEMS} places: {problem}") from None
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
        return ParsedScript(["list", *range(len(self.leaves))] if tree is None else tree, self.leaves, self.text)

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
            and leaf.kind is LeafKind.COMMAND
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
        if leaf is None or leaf.kind is not LeafKind.COMMAND:
            if spelling in KEYWORDS and not (spelling == "time" and self.skeleton[-1:] in (["|"], ["|&"])):
                self._keyword(spelling, start)
                return
            leaf = self._begin(LeafKind.COMMAND, start)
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
        return (Expansion(self.text[start : self.position], True, ExpansionShape.LIST),)

    def _redirect(self, match: re.Match[str]) -> None:
        descriptor = match["descriptor"] or ""
        operator = match["redirect"][len(descriptor) :]
        leaf = self.leaf
        if leaf is None and self.skeleton and self.skeleton[-1] in ENDS_COMMAND:
            leaf = self._begin(LeafKind.REDIRECTS, match.start("redirect"), "> x")
        leaf = leaf or self._begin(LeafKind.COMMAND, match.start("redirect"))
        self.inner = leaf.inner
        if descriptor.startswith("{"):
            leaf.inner.append(Binding(descriptor[1:-1]))
        elif len(descriptor) > 9:
            raise Unreadable("a redirect has an unusual descriptor")
        self._skip_blanks()
        if operator in ("<<", "<<-"):
            redirect = RawRedirect(descriptor, "<<", "")
            delimiter, quoted, self.position = heredoc_delimiter(self.text, self.position)
            self.heredocs.append(Heredoc(leaf, redirect, delimiter, quoted, operator == "<<-"))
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
            leaf.kind = LeafKind.WORDS
            self.skeleton.append("( )")
            return
        self.position = start
        self.inner = []
        inner = self.inner
        if self.text.startswith("((", start) and self.arithmetic():
            leaf = self._begin(LeafKind.ARITHMETIC, start)
            leaf.inner += inner
            leaf.end = self.position
        else:
            self.position += 1
            self._nest(1)
            self.open.append("(")
            self.skeleton.append("(")
