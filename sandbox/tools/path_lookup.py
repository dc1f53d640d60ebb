"""From the path that the model wrote to the file that the policy allows.

A path is resolved on the host, and judged, before the call runs. Two things can still lead to another file: a symlink
in the sandbox's /tmp, which the host cannot see, and a *look-alike*. That is the one existing name that reads the
same as a missing one, such as with curly quotes or another Unicode form, which models cannot tell apart. Each such
file is judged by `require_permitted` before it is used.
"""

from __future__ import annotations

import errno
import os
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from typing import Annotated, Generic, NamedTuple, TypeVar

from pydantic import AfterValidator

from sandbox.errors import ToolDenied
from sandbox.fs.encoding import STRAIGHT_QUOTES
from sandbox.lanes.lane_files import FileKind, FolderEntry
from sandbox.model import Action, Verdict
from sandbox.policy import Intent, PolicyContext
from sandbox.tools.base import ToolContext
from sandbox.tools.file_messages import FileError, display_path, file_error, printable

T = TypeVar("T")

MAX_PATH_OR_PATTERN = 20_000
_CJK = "\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\uff00-\uffef"
_SPACE_BESIDE_CJK = f"(?<=[{_CJK}]) | (?=[{_CJK}])"
_LOOK_ALIKE = "[No file has exactly that name. This is its look-alike, {}]"


def _check_passable(text: str) -> str:
    if "\0" in text:
        raise ValueError("it holds a NUL character")
    if len(text) > MAX_PATH_OR_PATTERN:
        raise ValueError(f"it is longer than {MAX_PATH_OR_PATTERN:,} characters")
    os.fsencode(text)
    return text


PathOrPattern = Annotated[str, AfterValidator(_check_passable)]
"""A path or a pattern: text that the kernel can take as one argument."""


class FoundPath(NamedTuple, Generic[T]):
    """The path that was used, and what using it gave."""

    path: str
    value: T
    remark: str = ""
    """Says so if `path` is not the name that was asked for."""


def resolve_path(text: str, policy_context: PolicyContext) -> str:
    """The absolute path that the model's text leads to, with `~` and symlinks resolved."""
    if text == "~" or text.startswith("~/"):
        text = policy_context.home + text[1:]
    return policy_context.resolve(os.path.join(policy_context.cwd, text))


def locate(text: str, policy_context: PolicyContext) -> FoundPath[None]:
    """As `resolve_path`, but outside the workspace and /tmp it also finds a look-alike.

    There that must happen before the verdict, because the lane mounts only the path that was judged.
    """
    path = resolve_path(text, policy_context)
    in_lanes = policy_context.private_root or policy_context.in_workspace(path) or policy_context.in_scratch(path)
    if in_lanes or os.path.lexists(path):
        return FoundPath(path, None)
    twin, _ = look_alike(path, os.listdir)
    if twin is None:
        return FoundPath(path, None)
    return FoundPath(policy_context.resolve(twin), None, _LOOK_ALIKE.format(display_path(twin, policy_context.cwd)))


def use_existing(path: str, context: ToolContext, verb: str, use: Callable[[str], T]) -> FoundPath[T]:
    """Call `use` on a resolved path, or on its look-alike if it is missing. A failure becomes a `FileError`."""
    try:
        value, real = use_permitted(path, context, use)
        return FoundPath(real, value)
    except FileNotFoundError as missing:
        twin, near = look_alike(path, context.files.names)
        if twin is None:
            names = [display_path(name, context.cwd) for name in near if not context.is_hidden(name)]
            advice = f"Did you mean {' or '.join(names)}?" if names else "Use glob to find it by name."
            if context.policy_context.in_scratch(path):
                advice += " The sandbox has its own /tmp, and cannot see the host's."
            elif path.startswith("/sandbox/") and not context.policy_context.private_root:
                advice = "Each lane has its own $HOME. Have the command write to /tmp, which all share."
            if context.cwd != context.workspace:
                advice += f" The working directory is {printable(context.cwd)}."
            raise file_error(verb, display_path(path, context.cwd), missing, advice) from None
    except OSError as error:
        raise file_error(verb, display_path(path, context.cwd), error) from None
    try:
        value, real = use_permitted(context.policy_context.resolve(twin), context, use)
    except OSError as error:
        raise file_error(verb, display_path(twin, context.cwd), error) from None
    return FoundPath(real, value, _LOOK_ALIKE.format(display_path(twin, context.cwd)))


def use_permitted(path: str, context: ToolContext, use: Callable[[str], T]) -> tuple[T, str]:
    """Call `use` on a permitted path, following links in /tmp and HOME. Returns its value and the real path."""
    require_permitted(path, context)
    try:
        return use(path), path
    except OSError as error:
        if error.errno != errno.ELOOP or not (context.policy_context.in_scratch(path) or path.startswith("/sandbox/")):
            raise
    real = context.files.resolve(path)
    require_permitted(real, context)
    return use(real), real


def require_permitted(path: str, context: ToolContext) -> None:
    """Raise `ToolDenied` unless the call's verdict covers a path, or would have been the same with that path."""
    intent = context.intent

    def judge(asked: Intent) -> Verdict:
        return context.policy.judge(asked, context.policy_context)

    if path in intent.reads or path in intent.edits:
        return
    if intent.edits:
        verdict, granted = judge(replace(intent, edits=(path,))), judge(intent)
        if (verdict.action, verdict.lane, verdict.access) == (granted.action, granted.lane, granted.access):
            return
    else:
        verdict, granted = judge(replace(intent, reads=(path,))), judge(replace(intent, reads=()))
        if (verdict.action, verdict.access) == (granted.action, granted.access):
            return
    if verdict.action is Action.DENY:
        raise ToolDenied(verdict.reason)
    raise ToolDenied(
        f"{display_path(path, context.cwd)} needs approval ({verdict.reason}). "
        "Unless that was just declined, name it alone in a new call."
    )


def look_alike(path: str, names_in: Callable[[str], list[str]]) -> tuple[str | None, list[str]]:
    """The one existing path that reads like a missing one, or else None and a few paths that are spelled similarly."""
    folder, missing = path, list[str]()
    names = None
    while names is None and folder != "/":
        folder, name = os.path.split(folder)
        missing.insert(0, name)
        with suppress(OSError):
            names = names_in(folder)
    for index, name in enumerate(missing):
        try:
            names = names_in(folder) if index or names is None else names
        except OSError:
            return None, []
        key = _visual_key(name)
        twins = [name] if name in names else [other for other in names if _visual_key(other) == key]
        if len(twins) != 1:
            return None, [
                os.path.join(folder, near, *missing[index + 1 :]) for near in twins or _similar_names(name, names)
            ][:3]
        folder = os.path.join(folder, twins[0])
    return (None if folder == path else folder), []


def _visual_key(name: str) -> str:
    """A key that is equal for names that read the same."""
    if name.isascii() and name.isprintable():
        return name
    spaced = re.sub(r"\s", " ", unicodedata.normalize("NFC", printable(name)))
    return re.sub(_SPACE_BESIDE_CJK, "", spaced).translate(STRAIGHT_QUOTES)


def _similar_names(name: str, names: list[str]) -> list[str]:
    stem = os.path.splitext(name)[0].casefold()
    alike = [other for other in names if os.path.splitext(other)[0].casefold() == stem]
    return list(dict.fromkeys(alike + get_close_matches(name, names[:2000], cutoff=0.7)))


def kind_at(path: str, context: ToolContext, verb: str) -> FoundPath[FileKind]:
    """Whether the path that a search or a listing starts from is a folder or a file."""
    if path == context.workspace:
        require_permitted(path, context)
        return FoundPath(path, FileKind.FOLDER)
    files = context.files

    def kind_of(name: str) -> FileKind:
        try:
            files.window(name, 0)
        except IsADirectoryError:
            return FileKind.FOLDER
        return FileKind.FILE

    return use_existing(path, context, verb, kind_of)


def entries_at(path: str, context: ToolContext) -> FoundPath[list[FolderEntry]]:
    """The entries of the folder at a path."""
    folder, kind, remark = kind_at(path, context, "list")
    if kind is not FileKind.FOLDER:
        raise not_a_folder(folder, context.cwd)
    try:
        return FoundPath(folder, context.files.entries(folder), remark)
    except OSError as error:
        raise file_error("list", display_path(folder, context.cwd), error) from None


def not_a_folder(path: str, cwd: str) -> FileError:
    return FileError(f"{display_path(path, cwd)} is a file, not a directory. Use read_file.", errno.ENOTDIR)
