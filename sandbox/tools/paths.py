"""From the path that the model wrote to the file that the policy allows."""

from __future__ import annotations

import errno
import os
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Generic, NamedTuple, TypeVar

from pydantic import AfterValidator

from sandbox.errors import ToolDenied
from sandbox.fs.encoding import STRAIGHT_QUOTES
from sandbox.lanes.lane_files import FileKind, Files, FolderEntry
from sandbox.model import Action
from sandbox.tools.wording import FileError, failure, printable, shown

if TYPE_CHECKING:
    from sandbox.policy import PolicyContext
    from sandbox.tools.base import ToolContext

T = TypeVar("T")

_MAX_TEXT = 20_000
_CJK = "\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\uff00-\uffef"
_SPACE_BESIDE_CJK = f"(?<=[{_CJK}]) | (?=[{_CJK}])"
_LOOK_ALIKE = "[No file has exactly that name. This is its look-alike, {}]"


def _passable(text: str) -> str:
    if "\0" in text:
        raise ValueError("it holds a NUL character")
    if len(text) > _MAX_TEXT:
        raise ValueError(f"it is longer than {_MAX_TEXT:,} characters")
    os.fsencode(text)
    return text


Word = Annotated[str, AfterValidator(_passable)]
"""A path or a pattern: text that the kernel can take as one argument."""


class Found(NamedTuple, Generic[T]):
    path: str
    value: T
    remark: str = ""
    """Says so if `path` is not the name that was asked for."""


def resolved(text: str, scene: PolicyContext) -> str:
    if text == "~" or text.startswith("~/"):
        text = scene.home + text[1:]
    return scene.resolve(os.path.join(scene.cwd, text))


def located(text: str, scene: PolicyContext) -> Found[None]:
    """As `resolved`. Outside the workspace a lane gets only what was judged, so there a look-alike is found first."""
    path = resolved(text, scene)
    if scene.in_workspace(path) or scene.in_scratch(path) or os.path.lexists(path):
        return Found(path, None)
    twin, _ = look_alike(path, os.listdir)
    return Found(scene.resolve(twin), None, _LOOK_ALIKE.format(shown(twin, scene))) if twin else Found(path, None)


def reach(path: str, context: ToolContext, verb: str, use: Callable[[str], T]) -> Found[T]:
    """Call `use` on a resolved path, or on the real name behind it: a link's target in /tmp, or one look-alike."""
    scene = context.scene
    try:
        value, real = follow(path, context, use)
        return Found(real, value)
    except FileNotFoundError as missing:
        twin, near = look_alike(path, Files(context.runner).names)
        if twin is None:
            names = [shown(name, scene) for name in near if not context.policy.hidden(name, scene)]
            advice = f"Did you mean {' or '.join(names)}?" if names else "Use glob to find it by name."
            if scene.in_scratch(path):
                advice += " The sandbox has its own /tmp, and cannot see the host's."
            elif path.startswith("/sandbox/"):
                advice = "Each lane has its own $HOME and $TMPDIR. Have the command write to /tmp, which all share."
            if scene.cwd != scene.workspace:
                advice += f" The working directory is {printable(scene.cwd)}."
            raise failure(verb, shown(path, scene), missing, advice) from None
    except OSError as error:
        raise failure(verb, shown(path, scene), error) from None
    try:
        value, real = follow(scene.resolve(twin), context, use)
    except OSError as error:
        raise failure(verb, shown(twin, scene), error) from None
    return Found(real, value, _LOOK_ALIKE.format(shown(twin, scene)))


def follow(path: str, context: ToolContext, use: Callable[[str], T]) -> tuple[T, str]:
    """Call `use` on a resolved path. The host cannot see the links in the sandbox's /tmp, so they are followed here."""
    permit(path, context)
    try:
        return use(path), path
    except OSError as error:
        if error.errno != errno.ELOOP or not context.scene.in_scratch(path):
            raise
    real = Files(context.runner).resolve(path)
    permit(real, context)
    return use(real), real


def permit(path: str, context: ToolContext) -> None:
    """Judge a path that the call's verdict did not cover. It passes only if it needs nothing that the call lacks."""
    intent, scene, judge = context.intent, context.scene, context.policy.judge
    if path in intent.reads or path in intent.edits:
        return
    if intent.edits:
        verdict, granted = judge(replace(intent, edits=(path,)), scene), judge(intent, scene)
        if (verdict.action, verdict.lane, verdict.access) == (granted.action, granted.lane, granted.access):
            return
    else:
        verdict, granted = judge(replace(intent, reads=(path,)), scene), judge(replace(intent, reads=()), scene)
        if (verdict.action, verdict.access) == (granted.action, granted.access):
            return
    if verdict.action is Action.DENY:
        raise ToolDenied(verdict.reason)
    raise ToolDenied(
        f"{shown(path, scene)} needs approval ({verdict.reason}). "
        "Unless that was just declined, name it alone in a new call."
    )


def look_alike(path: str, names_in: Callable[[str], list[str]]) -> tuple[str | None, list[str]]:
    """The one existing path that reads like a missing one. Failing that, a few that are near it."""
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
        key = _as_read(name)
        twins = [name] if name in names else [other for other in names if _as_read(other) == key]
        if len(twins) != 1:
            return None, [os.path.join(folder, near, *missing[index + 1 :]) for near in twins or _near(name, names)][:3]
        folder = os.path.join(folder, twins[0])
    return (None if folder == path else folder), []


def _as_read(name: str) -> str:
    if name.isascii() and name.isprintable():
        return name
    spaced = re.sub(r"\s", " ", unicodedata.normalize("NFC", printable(name)))
    return re.sub(_SPACE_BESIDE_CJK, "", spaced).translate(STRAIGHT_QUOTES)


def _near(name: str, names: list[str]) -> list[str]:
    from difflib import get_close_matches

    stem = os.path.splitext(name)[0].casefold()
    alike = [other for other in names if os.path.splitext(other)[0].casefold() == stem]
    return list(dict.fromkeys(alike + get_close_matches(name, names[:2000], cutoff=0.7)))


def folder_at(path: str, context: ToolContext, verb: str) -> Found[FileKind]:
    """What a search or a listing starts from, which may also be one file."""
    if path == context.scene.workspace:
        permit(path, context)
        return Found(path, FileKind.FOLDER)
    files = Files(context.runner)

    def kind_of(name: str) -> FileKind:
        try:
            files.window(name, 0)
        except IsADirectoryError:
            return FileKind.FOLDER
        return FileKind.FILE

    return reach(path, context, verb, kind_of)


def entries_at(path: str, context: ToolContext) -> Found[list[FolderEntry]]:
    folder, kind, remark = folder_at(path, context, "list")
    if kind is not FileKind.FOLDER:
        raise not_a_folder(folder, context.scene)
    try:
        return Found(folder, Files(context.runner).entries(folder), remark)
    except OSError as error:
        raise failure("list", shown(folder, context.scene), error) from None


def not_a_folder(path: str, scene: PolicyContext) -> FileError:
    return FileError(f"{shown(path, scene)} is a file, not a directory. Use read_file.", errno.ENOTDIR)
