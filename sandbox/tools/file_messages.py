"""The text that the file tools share: paths as the model sees them, file errors, and the ends of pages."""

from __future__ import annotations

import errno
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from sandbox.errors import ToolError
from sandbox.lanes.lane_files import FileKind
from sandbox.model import MAX_FILE_BYTES, Remedy
from sandbox.text import size

MAX_PAGE = 80_000
"""Characters of one page of names or matches."""
MAX_ENTRIES = 10_000
"""Entries of one page of a listing or a tree."""
OFFSET_HELP = "How many results to skip."
INCLUDE_IGNORED_HELP = "Also cover .git, what .gitignore names, and dependency, cache and build folders."
KIND_MARKS = {
    FileKind.FILE: "",
    FileKind.FOLDER: "/",
    FileKind.LINK: "  (symlink)",
    FileKind.SPECIAL: "  (FIFO, socket or device)",
}

_UNSHOWABLE = re.compile("[\x00-\x1f\x7f\udc80-\udcff]")
_CAUSES = {
    errno.ENOENT: "it does not exist.",
    errno.EISDIR: "it is a directory. Use list_directory to see what it holds.",
    errno.ENOTDIR: "part of that path is a file, not a directory.",
    errno.ELOOP: "a symlink on the way to it loops, or has just changed.",
    errno.EFBIG: f"it is too large. The limit is {size(MAX_FILE_BYTES)}; use bash for more.",
    errno.EMLINK: "it is a hard link, and replacing it would part it from its other names. "
    "To change them all, write to it in place:",
    errno.ESTALE: "it changed in the meantime, and nothing was overwritten. Read it again, then repeat the change.",
    errno.ETXTBSY: "a running program has it open for writing, and would lose what it writes next. The file is as it "
    "was. Have that program stopped, or change the file in place:",
    errno.ENOSPC: "no space is left on the disk. The file is as it was.",
}
_CAUSES[errno.EEXIST] = _CAUSES[errno.ESTALE]
_REMEDIES = {errno.EMLINK: Remedy.DIRECT, errno.ETXTBSY: Remedy.DIRECT}


class FileError(ToolError):
    """A failed file operation. The result's data has its name, such as ENOENT, for programs."""

    def __init__(self, message: str, number: int | None) -> None:
        super().__init__(message, remedy=_REMEDIES.get(number or 0))
        self.data = {"errno": errno.errorcode.get(number or 0, "EIO")}


def file_error(verb: str, name: str, error: OSError, advice: str = "") -> FileError:
    """The lane's `OSError` as an error for the model, such as `Cannot read a.py: it does not exist.`"""
    said = error.strerror or str(error)
    cause = _CAUSES.get(error.errno or 0) or f"{said[:1].lower()}{said[1:]}."
    return FileError(f"Cannot {verb} {name}: {cause} {advice}".rstrip(), error.errno)


def printable(name: str) -> str:
    """A name on one line, with control characters and undecodable bytes spelled out."""
    return _UNSHOWABLE.sub(lambda found: f"\\x{ord(found[0]) & 0xFF:02x}", name)


def display_path(path: str, cwd: str) -> str:
    """A path as the model can pass it back: from the working directory, if it lies below that."""
    if path.startswith(cwd + os.sep):
        path = path[len(cwd) + 1 :]
        return printable("./" + path if path.partition("/")[0] == "~" else path)
    return "." if path == cwd else printable(path)


def display_paths(folder: str, paths: Sequence[str], cwd: str) -> list[str]:
    """`display_path` for many paths that are relative to one folder."""
    if folder == cwd and "~" not in (text := "".join(paths)) and text.isprintable():
        return list(paths)
    return [display_path(f"{folder.rstrip('/')}/{path}", cwd) for path in paths]


def next_arguments(args: BaseModel, **changes: Any) -> dict[str, Any]:
    """The arguments of a call like this one, with some changed. None drops an argument."""
    merged = args.model_dump(exclude_defaults=True) | changes
    return {name: value for name, value in merged.items() if value is not None}


def call_text(tool: str, args: Mapping[str, Any]) -> str:
    return f"{tool}({', '.join(f'{name}={json.dumps(value, ensure_ascii=False)}' for name, value in args.items())})"


def lines_that_fit(lines: Iterable[str]) -> list[str]:
    """As many of the first lines as a page holds."""
    page, room = [], MAX_PAGE
    for line in lines:
        room -= len(line) + 1
        if room < 0:
            break
        page.append(line)
    return page


def page_footer(
    tool: str, args: BaseModel, offset: int, count: int, total: int, noun: str
) -> tuple[list[str], dict[str, Any]]:
    """The closing line, if one is needed, and the data for a page that shows `count` of `total` things."""
    more = next_arguments(args, offset=offset + count) if offset + count < total else None
    data = {"total": total, "truncated": more is not None, "next": more}
    if offset and not count:
        return [f"[offset={offset} is past the end: there are {total} {noun}.]"], data
    if not offset and not more:
        return [], data
    onward = f", truncated. Next: {call_text(tool, more)}" if more else "."
    return [f"[Showing {offset + 1}-{offset + count} of {total} {noun}{onward}]"], data
