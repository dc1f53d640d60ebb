"""What write_file and edit_file share."""

from __future__ import annotations

import errno
import os
import re
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from sandbox.errors import ToolDenied, ToolError
from sandbox.fs import diffs
from sandbox.fs.encoding import encoding_of
from sandbox.lanes.lane_files import MAX_FILE, Files
from sandbox.model import Change
from sandbox.policy import Intent, PolicyContext
from sandbox.text import size
from sandbox.tools.base import Arguments, Draft, EditingTool, ToolContext
from sandbox.tools.paths import Word, resolved
from sandbox.tools.wording import FileError, failure, printable, shown

_MARGIN = 1 << 14
_HUNK = re.compile(r"^@@ -(\d+)(\S*) \+(\d+)", re.MULTILINE)


class FileArguments(Arguments):
    path: Word


A = TypeVar("A", bound=FileArguments)


class FileEditor(EditingTool[A]):
    def intent(self, args: A, scene: PolicyContext) -> Intent:
        return Intent(self.name, self.effect, edits=(resolved(args.path, scene),))

    def target(self, path: str, context: ToolContext) -> str:
        """The judged path. One that starts in the workspace may not end up in /tmp, where no rule would see it."""
        scene, real = context.scene, context.intent.edits[0]
        if not path.startswith("~/") and scene.in_workspace(os.path.join(scene.cwd, path)) and scene.in_scratch(real):
            raise ToolDenied(
                f"{printable(path)} leads out of the workspace. To write in the sandbox's /tmp, name that."
            )
        return real

    def commit(self, draft: Draft, context: ToolContext) -> None:
        assert draft.after is not None
        if draft.after == draft.before:
            return
        try:
            was, version = Files(context.runner).replace(draft.path, draft.before, draft.after)
        except OSError as error:
            raise failure("write", shown(draft.path, context.scene), error) from None
        # An edit to a file that changed unseen must not vouch for the rest of it.
        if was is None or context.seen.get(draft.path, was) == was:
            context.seen[draft.path] = version


def change_of(path: str, before: bytes | None, after: bytes, scene: PolicyContext) -> Change:
    """The change as people should see it, which for UTF-16 is its text and not its bytes."""
    if len(after) > MAX_FILE:
        raise FileError(f"That would be {size(len(after))}, and the limit is {size(MAX_FILE)}.", errno.EFBIG)
    name = os.path.relpath(path, scene.workspace) if scene.in_workspace(path) else path
    encoding = encoding_of(after)
    if encoding.wide and before is not None and encoding_of(before) == encoding:
        with suppress(ToolError):
            before, after = (encoding.decode(side).encode(errors="surrogatepass") for side in (before, after))
    if before is None or max(len(before), len(after)) <= diffs.MAX_FILE:
        return diffs.describe(name, before, after)
    # Too large to compare whole, but most edits are small: compare the lines between the ends that stay.
    start = _common_start(before, after)
    tail = _common_start(before[start:][::-1], after[start:][::-1])
    start = before.rfind(b"\n", 0, max(0, start - _MARGIN)) + 1
    tail = len(before) - (before.find(b"\n", len(before) - tail + _MARGIN) + 1 or len(before))
    change = diffs.describe(name, before[start : len(before) - tail], after[start : len(after) - tail])
    if not change.diff:
        return diffs.describe(name, before, after)
    lines = before.count(b"\n", 0, start)
    diff = _HUNK.sub(lambda hunk: f"@@ -{int(hunk[1]) + lines}{hunk[2]} +{int(hunk[3]) + lines}", change.diff)
    return replace(change, diff=diff)


def _common_start(one: bytes, other: bytes) -> int:
    """How many bytes both start with, rounded down to a whole block."""
    blocks = range(0, min(len(one), len(other)) + 1, _MARGIN)
    return next((at for at in blocks if one[at : at + _MARGIN] != other[at : at + _MARGIN]), blocks[-1])
