"""Where the body of a heredoc ends."""

from __future__ import annotations

import re
from typing import NamedTuple

from sandbox.shell.syntax import Budget, Leaf, RawRedirect, Unreadable

_DELIMITER = re.compile(
    r"""(?:[^ \t\n;&|<>()'"\\$`]|'[^'\n]*'|"[^"\\$`\n]*"|\\[^\n]|(?!))++(?=[ \t\n;&|)]|[<>](?!\()|\Z)"""
)
_QUOTING = re.compile(r"""'([^']*)'|"([^"]*)"|\\(.)""")
_LINE = re.compile(r"(?:[^\\\n]++|\\.|\\\Z|(?!))*+", re.DOTALL)
_CONTINUATION = re.compile(r"(\\\\)|\\\n")
_LEADING_TABS = re.compile(r"^\t+", re.MULTILINE)


class Heredoc(NamedTuple):
    """A heredoc whose body starts after the next newline."""

    leaf: Leaf
    redirect: RawRedirect
    delimiter: str
    quoted: bool
    strips_tabs: bool


def delimiter(text: str, position: int) -> tuple[str, bool, int]:
    """The delimiter that starts at `position`, whether it is quoted, and where it ends."""
    match = _DELIMITER.match(text, position)
    if not match or match[0].startswith("#") or re.search("[\x01\x7f]", match[0]):
        raise Unreadable("a heredoc has no plain delimiter")
    word = _QUOTING.sub(r"\1\2\3", match[0])
    return word, word != match[0], match.end()


def body(heredoc: Heredoc, text: str, start: int, budget: Budget, *, in_substitution: bool) -> tuple[str, int]:
    """The body that starts at `start`, and where the script goes on. As in bash, the end of the text ends it too."""
    word = heredoc.delimiter
    end = resume = len(text)
    position, found = start, -1
    while position < len(text):
        budget.spend()
        if found < position and (found := text.find(word, position)) < 0:
            found = len(text)
        position = _next_candidate(heredoc, text, position, found)
        line, after = _line(heredoc, text, position)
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


def _line(heredoc: Heredoc, text: str, position: int) -> tuple[str, int]:
    if heredoc.quoted:
        end = text.find("\n", position)
        end = len(text) if end < 0 else end
        return text[position:end], end
    match = _LINE.match(text, position)
    assert match
    return _CONTINUATION.sub(r"\1", match[0]), match.end()
