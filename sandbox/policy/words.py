"""The words of a `bash` rule."""

from __future__ import annotations

import re
from typing import NamedTuple

_PIECE = r"""'([^']*)'|"((?:[^"\\]|\\.)*)"|\\(.)|(\*+)|([^\s'"\\*]+)"""
_PASTED = r"[\xad\u200b\u2060\ufeff]"
_TOKEN = re.compile(rf"{_PIECE}|(\s+)|(.)", re.DOTALL)


class RuleWord(NamedTuple):
    pieces: tuple[str, ...]
    """The literal text round each unquoted `*`."""

    @property
    def text(self) -> str:
        return "*".join(self.pieces)

    @property
    def literal(self) -> bool:
        return len(self.pieces) == 1

    def matches(self, text: str) -> bool:
        pieces = self.pieces
        if len(pieces) == 1:
            return text == pieces[0]
        position, end = len(pieces[0]), len(text) - len(pieces[-1])
        if position > end or not text.startswith(pieces[0]) or not text.endswith(pieces[-1]):
            return False
        for piece in pieces[1:-1]:
            position = text.find(piece, position, end)
            if position == -1:
                return False
            position += len(piece)
        return True


def split_rule(text: str) -> tuple[RuleWord, ...]:
    """Split at spaces, with the shell's quotes. A quoted or escaped `*` is the character itself."""
    words: list[RuleWord] = []
    pieces: list[str] = []
    for token in _TOKEN.finditer(text + " "):
        single, double, escaped, star, plain, space, stray = token.groups()
        if stray is not None:
            raise ValueError(f"a {stray} is not closed")
        if space is not None:
            if pieces:
                words.append(RuleWord(tuple(pieces)))
            pieces = []
            continue
        if plain and (found := re.search(_PASTED if pieces else f"^[–—−“‘„]|{_PASTED}", plain)):
            raise ValueError(f"{found[0]!a} looks pasted from a web page. Type a plain - or quote, or put it in quotes")
        pieces = pieces or [""]
        if star:
            pieces.append("")
        else:
            pieces[-1] += re.sub(r'\\(["\\$`])', r"\1", double) if double else single or escaped or plain or ""
    if pieces:
        raise ValueError("a backslash at the end escapes nothing")
    return tuple(words)
