"""The one compiler of glob patterns: for policy rules, `.gitignore` files, the search tools and the shell's words.

These run on the host, and the agent chooses the paths and often the patterns. The obvious regex for `*a*a*a*b` tries
every way to share a name among the stars, and each further star multiplies that by the length of the name. But what
stands between two stars is always best matched at the earliest place where it fits, since that leaves the most for the
rest. So each such piece goes in an atomic group, `(?>...)`, which the engine never enters again. The same holds for
the names between two `**`. A match then takes at most the length of the path times that of the pattern.

RE2 would give the same bound, but costs seven times as much for each path when it is called from Python.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache

MAX_BRACKET_LENGTH = 200
"""A `[` that is not closed within this many characters is plain text."""

_TOKEN = re.compile(rf"\*+|\\.|\[[!^]?\]?[^\]]{{0,{MAX_BRACKET_LENGTH}}}\]|.", re.DOTALL)


def compile_glob(segments: Sequence[str], *, literal_brackets: bool = False) -> re.Pattern[str]:
    """The regex for a pattern that has been split at its slashes, and does not end in `**`.

    `*`, `?` and `[a-z]` stay within one name, and match a leading dot. A segment `**` stands for any number of
    folders. A backslash escapes the next character. With `literal_brackets`, `[id]` also matches that very text.
    A match ends where a name ends, so `fullmatch` tests a path, and `match` tests it and the folders above it.
    """
    runs: list[list[str]] = [[]]
    for segment in segments:
        if segment != "**":
            runs[-1].append(_segment_regex(segment, literal_brackets))
        elif runs[-1] or len(runs) == 1:
            runs.append([])
    source = "/".join(runs[-1])
    if len(runs) > 1:
        first = "".join(segment + "/" for segment in runs[0])
        inner = "".join(f"(?>(?:[^/]++/)*?{'/'.join(run)}/)" for run in runs[1:-1])
        source = f"{first}{inner}(?:[^/]++/)*{source}"
    return re.compile(source + "(?![^/])", re.DOTALL)


def has_broken_brackets(pattern: str) -> bool:
    """Whether a `[` is not closed within its segment or holds a range that runs backwards, and so is plain text."""
    tokens = (token for segment in pattern.split("/") for token in _TOKEN.findall(segment))
    return any(token[0] == "[" and _set_regex(token) is None for token in tokens)


def shell_matches(path: str, word: str) -> bool:
    """Whether a shell word, with its quotes removed, matches a path as a glob. A leading dot is not special here."""
    return _shell_regex(word).fullmatch(path) is not None


@lru_cache(maxsize=1024)
def _shell_regex(word: str) -> re.Pattern[str]:
    """The shell has already dealt with backslashes, and to it `**` is the same as `*`."""
    return compile_glob(["*" if part == "**" else part for part in word.replace("\\", "\\\\").split("/")])


def _segment_regex(segment: str, literal_brackets: bool) -> str:
    pieces = [""]  # What stands before, between and after the stars.
    for token in _TOKEN.findall(segment):
        if token[0] == "*":
            pieces.append("")
        elif token == "?":
            pieces[-1] += "[^/]"
        elif token[0] == "[" and (one_of := _set_regex(token)):
            pieces[-1] += f"(?>{re.escape(token)}|{one_of})" if literal_brackets else one_of
        else:
            pieces[-1] += re.escape(token[-1] if token[0] == "\\" else token)
    if len(pieces) == 1:
        return pieces[0]
    inner = "".join(f"(?>[^/]*?{piece})" for piece in pieces[1:-1])
    return f"(?>{pieces[0]}{inner}[^/]*{pieces[-1]}(?![^/]))"


def _set_regex(token: str) -> str | None:
    """The regex for a token such as `[!a-z_]`, or None if it is no valid set of characters."""
    negated = token[1:2] in ("!", "^")
    members = re.findall("(.)(?:-(.))?", token[2 if negated else 1 : -1], re.DOTALL)
    if not members or any(high and high < low for low, high in members):
        return None
    body = "".join(re.escape(low) + (f"-{re.escape(high)}" if high else "") for low, high in members)
    return f"(?!/)[^{body}]" if negated else f"(?!/)[{body}]"
