"""What write_file and edit_file share."""

from __future__ import annotations

import errno
import os
from typing import TypeVar

from pydantic import BaseModel

from sandbox import diffs
from sandbox.errors import ToolError
from sandbox.model import Change, Effect
from sandbox.policy import Intent, Scene
from sandbox.text import size
from sandbox.tools.base import Context, Draft, EditingTool
from sandbox.tools.content.encoding import encoding_of
from sandbox.tools.files import MAX_FILE, Files
from sandbox.tools.paths import resolved
from sandbox.tools.wording import FileError, failure, shown

A = TypeVar("A", bound=BaseModel)


class FileEditor(EditingTool[A]):
    def intent_for(self, path: str, scene: Scene) -> Intent:
        return Intent(self.name, Effect.MUTATING, edits=(resolved(path, scene),))

    def commit(self, draft: Draft, context: Context) -> None:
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


def change_of(path: str, before: bytes | None, after: bytes, scene: Scene) -> Change:
    """The change as people should see it, which for UTF-16 is its text and not its bytes."""
    if len(after) > MAX_FILE:
        raise FileError(f"That would be {size(len(after))}, and the limit is {size(MAX_FILE)}.", errno.EFBIG)
    name = os.path.relpath(path, scene.workspace) if scene.in_workspace(path) else path
    encoding = encoding_of(after)
    if encoding.wide and before is not None and encoding_of(before) == encoding:
        try:
            before, after = (encoding.decode(side).encode(errors="surrogatepass") for side in (before, after))
        except ToolError:
            return diffs.describe(name, before, after)
    return diffs.describe(name, before, after)
