"""The patterns of `read` and `edit` rules, and an index that finds the few worth trying on a path."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cache
from typing import Generic, NamedTuple, TypeVar

from sandbox.fs.paths import within
from sandbox.policy.rule_index import NameIndex, Slot

T = TypeVar("T")

_MAGIC = re.compile(r"[*?\[\]\\]")
HOME = re.compile(r"(?:~|\$HOME|\$\{HOME\})(?=/|$)")
PASTED = r"^[\s“”‘’„]|\s$|[\xa0\xad\u200b\u2060\ufeff]"
"""What a word processor or a web page slips into a pattern, which then matches nothing."""
_CACHED_FOLDERS = 50_000
_LONGEST_INDEXED = 1024
"""Remembering each folder above a longer path would cost more than trying every pattern."""


def check_pattern(text: str) -> None:
    """Refuse what gitignore would silently take for something else."""
    if found := re.search(PASTED, re.sub(r"\\.", "x", text, flags=re.DOTALL)):
        raise ValueError(
            f"the character {found[0]!a} would have to be part of the name. Remove it, or escape it with \\"
        )
    if text.startswith("!"):
        raise ValueError("a pattern cannot be negated. List what the rule spares under `except`")
    if re.search(r"(?<!\\)\{[^{}]*,[^{}]*\}", text):
        raise ValueError("gitignore patterns have no {a,b}. Write one rule for each")
    if re.search(r"\\(?:\w|$)", text.replace("\\\\", "")):
        raise ValueError("folders are separated by /, and a backslash only escapes the next character")
    if ".." in re.sub(r"^(\.\./)*(\.\.$)?", "", text).split("/"):
        raise ValueError("`..` can stand only at the start of a pattern")
    if "[" in re.sub(r"\[(\w+|[._]+-?)\]", "", text):
        _regex(text)


def escape_pattern(name: str) -> str:
    """The pattern text that stands for exactly this name or path."""
    return re.sub(rf"[*?\[\]\\{{]|^[!#~$]|{PASTED}", r"\\\g<0>", name)


def as_path(text: str) -> str:
    """A policy's text, spelled as this process spells the file system's names."""
    return os.fsdecode(text.encode(errors="surrogateescape"))


def composed(path: str) -> str:
    return path if path.isascii() else unicodedata.normalize("NFC", path)


@cache
def _matcher(glob: str) -> Callable[[str], bool]:
    """Plain names and clear misses are settled without pathspec, so that most processes never pay for its import."""
    name = glob.removeprefix("**/")
    if name and not _MAGIC.search(name):
        needle, end = f"/{name.rstrip('/')}/", "" if name.endswith("/") else "/"
        return lambda path: needle in f"/{path}{end}"
    pieces = [piece.strip("/") for piece in re.split(r"[*?]|\[.*\]|\\.", glob)]
    return lambda path: all(piece in path for piece in pieces) and _regex(glob).search(path) is not None


@cache
def _regex(glob: str) -> re.Pattern[str]:
    from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

    source, _ = GitIgnoreSpecPattern.pattern_to_regex("\\" + glob if glob.startswith("#") else glob)
    if source is None:
        raise ValueError("a `[` is not closed. Write `\\[` for the character itself")
    # A file's name may hold a newline, which `.` would stop at and `$` would forgive.
    return re.compile(re.sub(r"(?<!\\)\$", r"\\Z", source), re.DOTALL)


class Pattern(NamedTuple):
    """A gitignore pattern, split into the folder that it starts from and the rest."""

    base: str
    glob: str
    """Relative to `base`. Empty for `base` itself and all below it; `/` if that must be a folder."""
    anywhere: bool = False
    """Whether it matches outside `base` too, as a bare name in a deny rule does."""

    def matches(self, path: str, folder: bool) -> bool:
        if within(path, self.base):
            rest = path[len(self.base) :].lstrip("/")
        elif self.anywhere:
            rest = path[1:]
        else:
            return False
        if self.glob in ("", "/"):
            return bool(rest) or folder or not self.glob
        if not rest:
            return self.glob in ("/**", "**") and folder
        return _matcher(self.glob)(rest + "/" if folder else rest)

    def may_match_below(self, folder: str) -> bool:
        return self.anywhere or within(self.base, folder) or (within(folder, self.base) and bool(self.glob))


def parse_pattern(text: str, workspace: str, home: str, *, anywhere: bool) -> tuple[Pattern, ...]:
    """Each reading of a pattern. `/a` starts at the top of the workspace, and also at that of the file system."""
    text = composed(as_path(text))
    if found := HOME.match(text):
        return _on_host(home, text[found.end() :])
    if text.startswith("//"):
        return _on_host("/", text)
    if text == ".." or text.startswith("../"):
        return _on_host(workspace, text)
    if text.startswith("/") and text != "/" and not _MAGIC.search(text.split("/")[1]):
        return _anchored(workspace, text), *_on_host("/", text)
    if text.startswith("**/") or ("/" not in text.rstrip("/") and text not in (".", "./", "/")):
        return (Pattern(composed(workspace), text, anywhere and bool(text.strip("*/"))),)
    return (_anchored(workspace, text),)


def _anchored(root: str, text: str) -> Pattern:
    names = [name for name in text.split("/") if name not in ("", ".")]
    fixed = next((index for index, name in enumerate(names) if _MAGIC.search(name)), len(names))
    glob = "".join("/" + name for name in names[fixed:]) + ("/" if text.endswith("/") else "")
    return Pattern(composed(os.path.normpath(os.path.join(root, *names[:fixed]))), glob)


def _on_host(root: str, text: str) -> tuple[Pattern, ...]:
    """Rules see resolved paths, and `~/.aws` may be a link into a folder of dotfiles."""
    pattern = _anchored(root, text)
    real = composed(os.path.realpath(pattern.base))
    return (pattern,) if real == pattern.base else (pattern, pattern._replace(base=real))


class PathIndex(Generic[T]):
    """Files each value under something that any path matching its pattern must hold: a name, or else the base."""

    def __init__(self, entries: Iterable[tuple[Iterable[Pattern], T]]) -> None:
        self._values: list[T] = []
        self._bases: dict[str, list[int]] = {}
        self._names = NameIndex()
        for number, (patterns, value) in enumerate(entries):
            self._values.append(value)
            for pattern in patterns:
                self._names.file(number, self._slots(pattern))
        self._folders = {"": self._bases.get("/", [])}

    def _slots(self, pattern: Pattern) -> list[Slot]:
        slots = [slot for name in reversed(pattern.glob.split("/")) for slot in self._names.slots(_MAGIC.split(name))]
        if pattern.anywhere:
            return slots or [(self._bases, "/")]
        return [*slots, (self._bases, pattern.base)]

    def candidates(self, path: str) -> list[T]:
        """In the order given, the values whose patterns may match a composed path."""
        if len(path) > _LONGEST_INDEXED:
            return self._values
        folder, _, name = path.rpartition("/")
        inherited = self._folders.get(folder)
        numbers = self._names.lookup(name)
        numbers += self._enter(folder) if inherited is None else inherited
        if path in self._bases:
            numbers += self._bases[path]
        return [self._values[number] for number in sorted(set(numbers))] if numbers else []

    def _enter(self, folder: str) -> list[int]:
        known = self._folders
        if len(known) > _CACHED_FOLDERS:
            known = self._folders = {"": known[""]}
        missing = []
        while folder not in known:
            missing.append(folder)
            folder = folder.rpartition("/")[0]
        numbers = known[folder]
        for path in reversed(missing):
            own = [*self._names.lookup(path.rpartition("/")[2]), *self._bases.get(path, ())]
            numbers = known[path] = list({*numbers, *own}) if own else numbers
        return numbers
