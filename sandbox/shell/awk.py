"""What an awk program does besides printing."""

from __future__ import annotations

import re

from sandbox.model import Effect
from sandbox.shell.finding import Finding
from sandbox.shell.script import Word

_TOKEN = re.compile(r"""\#[^\n]*|"(?:[^"\\\n]++|\\.|(?!))*+"|\w+|\|\||>>|>=|\+\+|--|\\\n|[^ \t]""", re.DOTALL)
_REGEX = re.compile(r"(?:[^/\\\[\n]++|\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\n]|(?!))*+\]|(?!))*+/")
_BEFORE_REGEX = frozenset({"print", "printf", "return", "in", "case", "else", "do"})
_ANY_HARM = re.compile(r"system|@|ARGV|/inet|getline|(?<!\|)\|(?!\|)|print")
_LONGEST = 1 << 16


def examine(program: str, finding: Finding) -> None:
    tokens = _tokens(program) if len(program) <= _LONGEST else None
    if tokens is None:
        finding.escape("the awk program is not understood")
        return
    depth: int | None = None  # of parentheses, inside a print statement
    for index, token in enumerate(tokens):
        if token in ("system", "|", "@"):
            finding.escape("the awk program runs a command")
        elif token.startswith('"/inet'):
            finding.connect("the awk program")
        elif token in ("print", "printf"):
            depth = 0
        elif depth is None:
            continue
        elif token in (";", "}") or (token == "\n" and tokens[index - 1] not in (",", "&", "||", "?", ":", "\n")):
            depth = None
        elif token in ("(", ")"):
            depth += 1 if token == "(" else -1
        elif token in (">", ">>") and depth <= 0:
            _redirect(tokens[index + 1 : index + 3], finding)
    if _could_hide_harm(program):
        finding.doubt("the awk program may do more than print")


def _redirect(tokens: list[str], finding: Finding) -> None:
    if tokens and re.fullmatch(r'"[^"\\]*"', tokens[0]) and tokens[1:] in ([], [";"], ["}"], ["\n"]):
        finding.redirect("the awk program", Word(tokens[0][1:-1]))
    else:
        finding.escape("the awk program writes a file", Effect.MUTATING)


def _could_hide_harm(program: str) -> bool:
    """Judged on the raw text, because awks differ on whether a `/` starts a regular expression."""
    found = set(_ANY_HARM.findall(program))
    if "print" in found:
        found.discard("print")
        after = program[program.index("print") :]
        return bool(found - {"|"}) or ">" in after or "|" in after.replace("||", "")
    return bool(found - {"|"})


def _tokens(program: str) -> list[str] | None:
    tokens: list[str] = []
    position = 0
    while match := _TOKEN.search(program, position):
        token, position = match[0], match.end()
        previous = tokens[-1] if tokens else ""
        is_value = previous[-1:].isalnum() or previous[-1:] in tuple('_)]"') or previous in ("++", "--", "//")
        if token == "/" and (previous in _BEFORE_REGEX or not is_value):
            regex = _REGEX.match(program, position)
            if not regex:
                return None
            token, position = "//", regex.end()
        elif token == '"':
            return None
        if token[0] != "#" and token != "\\\n":
            tokens.append(token)
    return tokens
