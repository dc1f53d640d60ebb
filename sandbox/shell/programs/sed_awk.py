"""Finds out whether a sed script or an awk program writes files, runs commands or uses the network.

Both are usually just filters, and so read-only. A script that cannot be followed counts as running unknown code.
"""

from __future__ import annotations

import re

from sandbox.model import Effect
from sandbox.shell.script import CommandFacts, Word

_PRINTS_LINES = re.compile(r"\d+(?:,(?:\d+|\$))?p")
"""Nearly every script that an agent gives to sed."""
_GAP = re.compile(r"[\s;]*")
_LINE_ADDRESS = re.compile(r"[ \t]*(?:[+~]?\d+(?:[ \t]*~[ \t]*\d+)?|\$)?")
_MODIFIERS = re.compile(r"[ \tIM]*")
_NEGATION = re.compile(r"[ \t!]*")
_BRACKET = re.compile(r"\[\^?\]?(?:\[([:.=])[^\n\]]{0,20}?\1\]|[^\]\n]|(?!))*+\]")
_PLAIN = re.compile(r"[^\\\[\n!-/:-@\]-`{-~]+")
_REST_OF_LINE = re.compile(r"[ \t]*([^\n]*)")
_TEXT = re.compile(r"(?:[^\\\n]++|\\.?|(?!))*+", re.DOTALL)
_LABEL = re.compile(r"[ \t]*[^\s;}#]*")
_NUMBER = re.compile(r"[ \t]*\d*")
_SUBSTITUTE_FLAGS = re.compile(r"[ \tgpiImMe\d]*")
_END = re.compile(r"[ \t]*(?:[;\n}#]|\Z)")
MAX_SED_SCRIPT = 1 << 18

_AWK_TOKEN = re.compile(r"""\#[^\n]*|"(?:[^"\\\n]++|\\.|(?!))*+"|\w+|\|\||>>|>=|\+\+|--|\\\n|[^ \t]""", re.DOTALL)
_AWK_REGEX = re.compile(r"(?:[^/\\\[\n]++|\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\n]|(?!))*+\]|(?!))*+/")
_BEFORE_REGEX = frozenset({"print", "printf", "return", "in", "case", "else", "do"})
_ANY_HARM = re.compile(r"system|@|ARGV|/inet|getline|(?<!\|)\|(?!\|)|print")
MAX_AWK_PROGRAM = 1 << 16


# sed


class _InvalidSed(Exception):
    pass


def examine_sed(script: str, facts: CommandFacts) -> None:
    if _PRINTS_LINES.fullmatch(script):
        return
    try:
        if len(script) > MAX_SED_SCRIPT:
            raise _InvalidSed
        _SedReader(script, facts).read()
    except _InvalidSed:
        facts.escape("the sed script is not understood")


class _SedReader:
    def __init__(self, text: str, facts: CommandFacts) -> None:
        self.text = text
        self.position = 0
        self.facts = facts
        self.last_harm = max(map(text.rfind, "wWe"))
        """Past this position, no reading of the script can write or run anything."""

    def read(self) -> None:
        while self._skip(_GAP).end() < len(self.text):
            self._address()
            if self.text.startswith(",", self.position):
                self.position += 1
                self._address()
            self._skip(_NEGATION)
            self._command(self._character())

    def _skip(self, pattern: re.Pattern[str]) -> re.Match[str]:
        match = pattern.match(self.text, self.position)
        if not match:
            raise _InvalidSed
        self.position = match.end()
        return match

    def _character(self) -> str:
        if self.position >= len(self.text):
            raise _InvalidSed
        self.position += 1
        return self.text[self.position - 1]

    def _address(self) -> None:
        if not self._skip(_LINE_ADDRESS)[0].strip() and self.text.startswith(("/", "\\"), self.position):
            self._until("/" if self._character() == "/" else self._character(), regex=True)
        self._skip(_MODIFIERS)

    def _until(self, delimiter: str, *, regex: bool) -> None:
        if delimiter in "\\\n[]" or not delimiter.isascii():
            raise _InvalidSed
        while (character := self._character()) != delimiter:
            if character == "\\":
                self._character()
            elif character == "[" and regex:
                self.position -= 1
                if delimiter in self._skip(_BRACKET)[0] and self.position <= self.last_harm:
                    self.facts.doubt("versions of sed disagree on a delimiter in brackets")
            elif not (delimiter.isalnum() or delimiter.isspace()) and (run := _PLAIN.match(self.text, self.position)):
                self.position = run.end() if delimiter not in run[0] else self.position

    def _command(self, command: str) -> None:
        if command == "s":
            delimiter = self._character()
            self._until(delimiter, regex=True)
            self._until(delimiter, regex=False)
            if "e" in self._skip(_SUBSTITUTE_FLAGS)[0]:
                self.facts.escape("the sed flag e runs a command")
            if self.text.startswith("w", self.position):
                self._command(self._character())
        elif command == "y":
            delimiter = self._character()
            self._until(delimiter, regex=False)
            self._until(delimiter, regex=False)
        elif command in "wWrR":
            file = Word(self._skip(_REST_OF_LINE)[1])
            if command in "wW":
                self.facts.redirect("the sed script", file)
            else:
                self.facts.paths.append(("in", file))
        elif command == "e":
            self._skip(_TEXT)
            self.facts.escape("the sed command e runs a command")
        elif command in "aic":
            if re.search("[wWe]", self._skip(_TEXT)[0].partition("\n")[2]):
                self.facts.doubt("versions of sed disagree on where added text ends")
        elif command == "#":
            self._skip(_REST_OF_LINE)
        elif command in ":btTv":
            if self.text.startswith(("#", "}"), self._skip(_LABEL).end()) and self.position <= self.last_harm:
                self.facts.doubt("versions of sed disagree on where a label ends")
            return
        elif command in "qQlL":
            self._skip(_NUMBER)
        elif command == "{":
            return
        elif command not in "}=dDgGhHnNpPxzF":
            raise _InvalidSed
        if not _END.match(self.text, self.position):
            raise _InvalidSed


# awk


def examine_awk(program: str, facts: CommandFacts) -> None:
    tokens = _awk_tokens(program) if len(program) <= MAX_AWK_PROGRAM else None
    if tokens is None:
        facts.escape("the awk program is not understood")
        return
    depth: int | None = None  # of parentheses, inside a print statement
    for index, token in enumerate(tokens):
        if token in ("system", "|", "@"):
            facts.escape("the awk program runs a command")
        elif token.startswith('"/inet'):
            facts.connect("the awk program")
        elif token in ("print", "printf"):
            depth = 0
        elif depth is None:
            continue
        elif token in (";", "}") or (token == "\n" and tokens[index - 1] not in (",", "&", "||", "?", ":", "\n")):
            depth = None
        elif token in ("(", ")"):
            depth += 1 if token == "(" else -1
        elif token in (">", ">>") and depth <= 0:
            _awk_redirect(tokens[index + 1 : index + 3], facts)
    if _could_hide_harm(program):
        facts.doubt("the awk program may do more than print")


def _awk_redirect(tokens: list[str], facts: CommandFacts) -> None:
    if tokens and re.fullmatch(r'"[^"\\]*"', tokens[0]) and tokens[1:] in ([], [";"], ["}"], ["\n"]):
        facts.redirect("the awk program", Word(tokens[0][1:-1]))
    else:
        facts.escape("the awk program writes a file", Effect.MUTATING)


def _could_hide_harm(program: str) -> bool:
    """Judged on the raw text, because awks differ on whether a `/` starts a regular expression."""
    found = set(_ANY_HARM.findall(program))
    if "print" in found:
        found.discard("print")
        after = program[program.index("print") :]
        return bool(found - {"|"}) or ">" in after or "|" in after.replace("||", "")
    return bool(found - {"|"})


def _awk_tokens(program: str) -> list[str] | None:
    tokens: list[str] = []
    position = 0
    while match := _AWK_TOKEN.search(program, position):
        token, position = match[0], match.end()
        previous = tokens[-1] if tokens else ""
        is_value = previous[-1:].isalnum() or previous[-1:] in tuple('_)]"') or previous in ("++", "--", "//")
        if token == "/" and (previous in _BEFORE_REGEX or not is_value):
            regex = _AWK_REGEX.match(program, position)
            if not regex:
                return None
            token, position = "//", regex.end()
        elif token == '"':
            return None
        if token[0] != "#" and token != "\\\n":
            tokens.append(token)
    return tokens
