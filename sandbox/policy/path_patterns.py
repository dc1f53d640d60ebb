"""The patterns of `read` and `edit` rules: gitignore patterns, which may also start from `~`, `..` or the root.

`parse_pattern` splits each into an absolute base folder and a glob below it, and `fs/globs.py` compiles the glob.
Patterns and paths are compared with their accents composed, since a file system may keep a name in either form.
On macOS, case is ignored too.
"""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from sandbox.fs.alias import NO_ALIAS, Alias
from sandbox.fs.globs import compile_glob, has_broken_brackets
from sandbox.fs.paths import fold_case, within
from sandbox.fs.system import IGNORES_CASE, caseless

GLOB_SYNTAX = re.compile(r"[*?\[\]\\]")
HOME = re.compile(r"(?:~|\$HOME|\$\{HOME\})(?=/|$)")
PASTED = r"^[\s“”‘’„]|\s$|[\xa0\xad\u200b\u2060\ufeff]"
"""What a word processor or a web page slips into a pattern, which then matches nothing."""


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
    if has_broken_brackets(text):
        raise ValueError("a `[` is not closed, or its range runs backwards. Write `\\[` for the character itself")


def escape_pattern(name: str) -> str:
    """The pattern text that stands for exactly this name or path."""
    return re.sub(rf"[*?\[\]\\{{]|^[!#~$]|{PASTED}", r"\\\g<0>", name)


def as_path(text: str) -> str:
    """A policy's text, spelled as this process spells the file system's names."""
    return os.fsdecode(text.encode(errors="surrogateescape"))


def composed(path: str) -> str:
    """The text with each accent joined to its letter (NFC)."""
    return path if path.isascii() else unicodedata.normalize("NFC", path)


class PathPattern(NamedTuple):
    """A gitignore pattern, split into the folder that it starts from and the rest."""

    base: str
    glob: str
    """Relative to `base`. Empty for `base` itself and all below it; `/` if that must be a folder."""
    anywhere: bool = False
    """Whether it matches outside `base` too, as a bare name in a deny rule does."""

    def matches(self, path: str, folder: bool) -> bool:
        """Whether it matches a composed, absolute path, or a folder above that."""
        base = self.base
        if IGNORES_CASE:
            path, base = fold_case(path), fold_case(base)
        if within(path, base):
            rest = path[len(base) :].lstrip("/")
        elif self.anywhere:
            rest = path[1:]
        else:
            return False
        if self.glob in ("", "/"):
            return bool(rest) or folder or not self.glob
        if not rest:
            return self.glob in ("/**", "**") and folder
        regex, folders_only = _compiled(self.glob)
        if folders_only and not folder:
            rest = rest.rpartition("/")[0]
        return bool(rest and regex.match(rest))

    def may_match_below(self, folder: str) -> bool:
        base, folder = caseless(self.base), caseless(folder)
        return self.anywhere or within(base, folder) or (within(folder, base) and bool(self.glob))


@cache
def _compiled(glob: str) -> tuple[re.Pattern[str], bool]:
    """The regex for a gitignore pattern, and whether only a folder can match it."""
    segments = caseless(glob).strip("/").split("/")
    if "/" not in glob.rstrip("/"):
        segments.insert(0, "**")
    folders_only = glob.endswith("/")
    if set(segments) == {"**"}:
        segments = ["*"]
    while segments[-1] == "**":  # `a/**` matches the folder `a` too, so that one mask can hide all of it.
        segments.pop()
        folders_only = True
    return compile_glob(segments), folders_only


def parse_pattern(
    text: str, workspace: str, home: str, *, anywhere: bool, alias: Alias = NO_ALIAS
) -> tuple[PathPattern, ...]:
    """Each meaning of a pattern. `/a` starts at the top of the workspace, and also at that of the file system.

    With an alias, it is read as in a lane, and matches the host's names for what it would match there.
    """
    if alias:
        as_in_lane = parse_pattern(text, alias.in_lane(workspace), home, anywhere=anywhere)
        in_copy = Alias(composed(alias.host), composed(alias.lane))
        return tuple(dict.fromkeys(moved for pattern in as_in_lane for moved in _in_copy(pattern, in_copy)))
    text = composed(as_path(text))
    text = re.sub(r"(\\\\)|\\(/)", r"\1\2", text)  # To git, an escaped slash is a slash.
    if found := HOME.match(text):
        return _on_host(home, text[found.end() :])
    if text.startswith("//"):
        return _on_host("/", text)
    if text == ".." or text.startswith("../"):
        return _on_host(workspace, text)
    if text.startswith("/") and text != "/" and not GLOB_SYNTAX.search(text.split("/")[1]):
        return _anchored(workspace, text), *_on_host("/", text)
    if text.startswith("**/") or ("/" not in text.rstrip("/") and text not in (".", "./", "/")):
        return (PathPattern(composed(workspace), text, anywhere and bool(text.strip("*/"))),)
    return (_anchored(workspace, text),)


def _in_copy(pattern: PathPattern, alias: Alias) -> Iterator[PathPattern]:
    yield pattern._replace(base=alias.on_host(pattern.base))
    if pattern.base == alias.lane or not within(alias.lane, pattern.base):
        return
    # It starts above the copy. What is left of it after the folders on the way there starts at the copy.
    segments = [segment for segment in pattern.glob.split("/") if segment]
    if segments and "/" not in pattern.glob.rstrip("/"):
        segments.insert(0, "**")
    matched = {0}
    for name in alias.lane[len(pattern.base) :].strip("/").split("/"):
        before, matched = matched, set()
        for count in range(len(segments) + 1):
            if count in before and (count == len(segments) or segments[count] == "**"):
                matched.add(count)
                before.add(count + 1)
            elif count in before and compile_glob([caseless(segments[count])]).fullmatch(caseless(name)):
                matched.add(count + 1)
    for count in sorted(matched):
        rest = "".join("/" + segment for segment in segments[count:])
        yield PathPattern(alias.host, rest + "/" * pattern.glob.endswith("/"))


def _anchored(root: str, text: str) -> PathPattern:
    names = [name for name in text.split("/") if name not in ("", ".")]
    fixed = next((index for index, name in enumerate(names) if GLOB_SYNTAX.search(name)), len(names))
    glob = "".join("/" + name for name in names[fixed:]) + ("/" if text.endswith("/") else "")
    return PathPattern(composed(os.path.normpath(os.path.join(root, *names[:fixed]))), glob)


def _on_host(root: str, text: str) -> tuple[PathPattern, ...]:
    """The pattern as spelled and as resolved. Rules see resolved paths, and `~/.aws` may be a link."""
    pattern = _anchored(root, text)
    real = composed(os.path.realpath(pattern.base))
    return (pattern,) if real == pattern.base else (pattern, pattern._replace(base=real))
