"""Keeps an agent's own search away from hidden files: by leaving them out where it can be told to, else by refusing."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from sandbox.errors import ToolError
from sandbox.fs.globs import Glob, expand, is_fixed, split_fixed
from sandbox.fs.paths import is_folder, within

MOST_EXCLUDED = 200
MOST_WALKED = 50_000

_USE_THE_SHELL = "Narrow it, or use the shell (rg, grep, find), where hidden files cannot be read."
_BEYOND_OUR_GLOBS = re.compile(r"[(){}]")


def starts(folder: str, pattern: str) -> Iterator[tuple[str, str]]:
    """Where each alternative of a glob starts, and a glob for the names that it can match below there."""
    for alternative in expand(pattern):
        fixed, rest = split_fixed(re.sub(r"[@+!]?\(", "*(", alternative))
        if ".." in rest.split("/")[:-1] or rest.endswith("/.."):
            raise ToolError("A search cannot have .. after a wildcard. Name the folder to start from.")
        start = os.path.join(folder, os.path.expanduser(fixed) if fixed.startswith("~/") else fixed)
        if is_fixed(rest) and os.path.isdir(os.path.join(start, rest)):
            start, rest = os.path.join(start, rest), "*"
        name = rest.rpartition("/")[2]
        yield start, "*" if _BEYOND_OUR_GLOBS.search(rest) or rest.startswith("!") or name in ("", "**") else name


def refuse_if_reached(hidden: Sequence[str], names: str, contents: bool, workspace: str) -> None:
    """The name of a hidden file is no secret. The names in a hidden folder are."""
    matches = _matcher(names)
    for path in hidden:
        if is_folder(path):
            reached = (contents and matches(path)) or any(map(matches, _walk(path)))
        else:
            reached = contents and (matches(path) or matches(os.path.dirname(path)))
        if reached:
            shown = path.removeprefix(f"{workspace}/")
            raise ToolError(f"This search could reach {shown}, which is hidden. {_USE_THE_SHELL}")


def links_among(folder: str, names: str) -> list[str]:
    return [path for path in filter(_matcher(names), _walk(folder)) if os.path.islink(path)]


def exclusions(hidden: Sequence[str], root: str, cwd: str) -> list[str]:
    """Globs for ripgrep, which matches them against paths as seen from the root or from its own directory."""
    if len(hidden) > MOST_EXCLUDED:
        raise ToolError(f"This search could reach {len(hidden):,} hidden paths. {_USE_THE_SHELL}")
    names = (os.path.relpath(path, base) for path in hidden for base in (root, cwd) if within(path, base))
    return list(dict.fromkeys(f"!**/{_literal(name)}" for name in names))


def _literal(name: str) -> str:
    """The agent splits its list of globs at spaces and commas."""
    escaped = re.sub(r"[*?\[\]{}\\!]", r"\\\g<0>", name)
    return re.sub(r"[\s,\ufeff\ud800-\udfff]+", "*", escaped)


def _matcher(names: str) -> Callable[[str], bool]:
    regex = Glob(names.casefold()).regex
    return lambda path: regex.fullmatch(os.path.basename(path).casefold()) is not None


def _walk(folder: str) -> list[str]:
    found = (f"{top}/{name}" for top, folders, files in os.walk(folder) for name in (*folders, *files))
    paths = list(islice(found, MOST_WALKED + 1))
    if len(paths) > MOST_WALKED:
        raise ToolError(f"{folder} is too large to check for hidden files. {_USE_THE_SHELL}")
    return paths
