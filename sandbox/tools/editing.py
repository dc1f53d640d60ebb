"""What write_file and edit_file share: the path that was judged, the diff to approve, and the write itself."""

from __future__ import annotations

import errno
import os
from contextlib import suppress
from typing import TypeVar

from sandbox.errors import ToolDenied, ToolError
from sandbox.fs import diffs
from sandbox.fs.encoding import encoding_of
from sandbox.model import MAX_FILE_BYTES, Change
from sandbox.policy import Intent, PolicyContext
from sandbox.policy.judge_paths import name_in_workspace
from sandbox.text import size
from sandbox.tools.base import Draft, EditingTool, ToolArguments, ToolContext
from sandbox.tools.file_messages import FileError, display_path, file_error, printable
from sandbox.tools.path_lookup import PathOrPattern, resolve_path


class FileArguments(ToolArguments):
    path: PathOrPattern


A = TypeVar("A", bound=FileArguments)


class FileEditor(EditingTool[A]):
    """A tool that changes the one file that its `path` argument names."""

    def intent(self, args: A, policy_context: PolicyContext) -> Intent:
        return Intent(self.name, self.effect, edits=(resolve_path(args.path, policy_context),))

    def target(self, path: str, context: ToolContext) -> str:
        """The path that was judged. A link may not lead from the workspace into /tmp, where no rule would see it."""
        policy_context, real = context.policy_context, context.intent.edits[0]
        if (
            not path.startswith("~/")
            and policy_context.in_workspace(os.path.join(policy_context.cwd, path))
            and policy_context.in_scratch(real)
        ):
            raise ToolDenied(
                f"{printable(path)} leads out of the workspace. To write in the sandbox's /tmp, name that."
            )
        return real

    def commit(self, draft: Draft, context: ToolContext) -> None:
        if draft.after != draft.before:
            self._write(draft, context)
        if not draft.known_to_model:
            context.seen.pop(draft.path, None)

    def _write(self, draft: Draft, context: ToolContext) -> None:
        assert draft.after is not None
        try:
            was, version = context.files.replace(draft.path, draft.before, draft.after)
        except OSError as error:
            raise file_error("write", display_path(draft.path, context.cwd), error) from None
        # If the file had changed since the model read it, the model still has not seen all of the new version.
        if was is None or context.seen.get(draft.path, was) == was:
            context.seen[draft.path] = version


def change_of(path: str, before: bytes | None, after: bytes, context: ToolContext) -> Change:
    """The change as people should see it, which for UTF-16 is its text and not its bytes."""
    if len(after) > MAX_FILE_BYTES:
        raise FileError(f"That would be {size(len(after))}, and the limit is {size(MAX_FILE_BYTES)}.", errno.EFBIG)
    name = name_in_workspace(path, context.policy_context)
    encoding = encoding_of(after)
    if encoding.wide and before is not None and encoding_of(before) == encoding:
        with suppress(ToolError):
            before, after = (encoding.decode(side).encode(errors="surrogatepass") for side in (before, after))
    return diffs.describe(name, before, after, context.masking.excerpt)
