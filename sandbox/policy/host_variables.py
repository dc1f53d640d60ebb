"""The user's variables that every command gets without a rule: those that point into the workspace.

`PYTHONPATH=$PWD/src` is part of how a project is set up, and a path is no secret. Other values may be, and stay behind.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from sandbox.fs.paths import within

_LEFT_BEHIND = re.compile(
    r"""
    # The lane has its own.
    PATH | HOME | TMPDIR | SHELL | (?:OLD)?PWD | _ | (?:XDG|SSH|SANDBOX)_\w+
    | (?:\w+_)?(?:PAGER|EDITOR|ASKPASS) | VISUAL
    # bash and git would not do what the command's text says.
    | ENV | CDPATH | BASH_\w+ | GIT_\w+
    # They describe the program that called us, and differ from one of its calls to the next.
    | INIT_CWD | HISTFILE | npm_\w+ | (?:CLAUDE|CODEX|GEMINI|CURSOR|VSCODE|DIRENV)_\w+
    """,
    re.VERBOSE,
)
_FILE_URL = re.compile(r"(?:file://|sqlite[\w+]*:///?|file:)(?=/)")
_FLAG = re.compile(r"-(?:[ILF]|isystem|Wl,-rpath[,=]|-?[\w-]+=)")


def pointing_into(workspace: str, home: str, environ: Mapping[str, str]) -> dict[str, str]:
    """None are where the workspace holds the home folder, since then nearly all do."""
    if within(home, workspace):
        return {}
    return {
        name: value
        for name, value in environ.items()
        if any(_is_inside(path, workspace) for path in _paths_in(name, value)) and not _LEFT_BEHIND.fullmatch(name)
    }


def _paths_in(name: str, value: str) -> list[str]:
    """The paths of a value that is a path, a list of them, a file's URL, or a compiler's flags."""
    if name.endswith("FLAGS"):
        return [path for word in value.split() if (path := _FLAG.sub("", word, count=1)).startswith("/")]
    if url := _FILE_URL.match(value):
        return [value[url.end() :].partition("?")[0]]
    entries = list(filter(None, value.split(":")))
    is_list = name.endswith("PATH") or name in ("PERL5LIB", "RUBYLIB")
    # A relative entry starts from the command's folder, as `PYTHONPATH=src` does.
    return entries if (is_list and "//" not in value) or all(entry.startswith("/") for entry in entries) else []


def _is_inside(path: str, workspace: str) -> bool:
    return not path.startswith("~") and within(os.path.realpath(os.path.join(workspace, path)), workspace)
