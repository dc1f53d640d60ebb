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
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache

from sandbox.errors import ToolError

MAX_ALTERNATIVES = 256
MAX_BRACKET_LENGTH = 200
"""A `[` that is not closed within this many characters is plain text."""

_WILD = re.compile(r"[*?\[\\]")
_PLAIN_NAME = re.compile(r"(?:[^*?\[\]\\{}:/]|\*(?!\*))+")
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{},]", re.DOTALL)
_BRACKETS = re.compile(rf"\[[^\]/]{{1,{MAX_BRACKET_LENGTH}}}\]")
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


def expand(pattern: str) -> list[str]:
    """`a.{ts,tsx}` as `a.ts` and `a.tsx`. Braces with no comma between them are plain text."""
    done: list[str] = []
    todo = [pattern]
    while todo:
        text = todo.pop()
        if marks := _first_group(text):
            head, tail = text[: marks[0]], text[marks[-1] + 1 :]
            todo += [head + text[marks[i - 1] + 1 : marks[i]] + tail for i in range(len(marks) - 1, 0, -1)]
        else:
            done.append(text)
        if len(done) + len(todo) > 4 * MAX_ALTERNATIVES or len(set(done)) > MAX_ALTERNATIVES:
            raise ToolError(f"The braces in this pattern give over {MAX_ALTERNATIVES} alternatives. Use fewer.")
    return list(dict.fromkeys(done))


def _first_group(text: str) -> list[int] | None:
    """Where the braces and commas stand of the first group to close."""
    open_groups: list[list[int]] = []
    for mark in _BRACE_OR_ESCAPE.finditer(text):
        if mark[0] == "{":
            open_groups.append([mark.start()])
        elif open_groups and mark[0] in ",}":
            open_groups[-1].append(mark.start())
            if mark[0] == "}" and len(group := open_groups.pop()) > 2:
                return group
    return None


def split_fixed(pattern: str) -> tuple[str, str]:
    """The leading folders that hold no wildcard, with their last slash, and the rest."""
    wild = _WILD.search(pattern)
    cut = pattern.rfind("/", 0, wild.start() if wild else len(pattern)) + 1
    return pattern[:cut], pattern[cut:]


def is_fixed(pattern: str) -> bool:
    return _WILD.search(pattern) is None


class Glob:
    """A search pattern for relative paths, after its braces have been expanded."""

    def __init__(self, text: str, *, literal_brackets: bool = True) -> None:
        """With `literal_brackets`, `[id]` also matches itself, as the folders of some web frameworks need."""
        self.text = text
        self.segments = [segment for segment in text.split("/") if segment not in ("", ".")] or ["*"]
        if self.segments[-1] == "**":
            self.segments.append("*")
        self._literal_brackets = literal_brackets

    @property
    def name(self) -> str | None:
        """A pattern for the file's own name that ripgrep and find read as we do, if there is one."""
        return self.segments[-1] if _PLAIN_NAME.fullmatch(self.segments[-1]) else None

    @property
    def by_name_alone(self) -> bool:
        return self.name is not None and self.segments[:-1] == ["**"]

    @property
    def depth(self) -> int | None:
        return None if "**" in self.segments else len(self.segments)

    @property
    def folders(self) -> list[str]:
        """The folders that it names outright."""
        return [segment for segment in self.segments[:-1] if is_fixed(segment)]

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return compile_glob(self.segments, literal_brackets=self._literal_brackets)

    def select(self, paths: Iterable[str]) -> list[str]:
        """The paths that match. Brackets that some of them hold literally are taken to mean just that."""
        found = list(filter(self.regex.fullmatch, paths))
        for brackets in _BRACKETS.findall(self.text):
            found = [path for path in found if brackets in path] or found
        return found


def names_of(globs: Sequence[Glob]) -> tuple[str, ...]:
    """Patterns for file names that let through all that the globs match. Empty if only "any name" does."""
    names = tuple(dict.fromkeys(glob.name or "*" for glob in globs))
    return () if "*" in names else names


def with_names(paths: list[str], names: Sequence[str]) -> list[str]:
    """The paths whose own name fits one of `names`. With no names, all of them."""
    if not (names and paths):
        return paths
    return list({path: None for name in names for path in Glob("**/" + name).select(paths)})
