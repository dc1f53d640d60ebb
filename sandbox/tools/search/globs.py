"""Glob patterns as regexes that cannot backtrack far, since they run on the host."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import cached_property

from sandbox.errors import ToolError
from sandbox.fs.globs import compile_glob

MAX_ALTERNATIVES = 256

_WILD = re.compile(r"[*?\[\\]")
_PLAIN_NAME = re.compile(r"(?:[^*?\[\]\\{}:/]|\*(?!\*))+")
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{},]", re.DOTALL)
_BRACKETS = re.compile(r"\[[^\]/]{1,200}\]")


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
    """A pattern with no braces, for relative paths. `*` and `?` stay within a name, and match a leading dot."""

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
