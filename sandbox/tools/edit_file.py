"""edit_file: quoted text replaced, and every other byte left as it was."""

from __future__ import annotations

from typing import Self

from pydantic import Field, model_validator

from sandbox.errors import ToolError
from sandbox.fs.encoding import encoding_of
from sandbox.model import Change
from sandbox.text import plural
from sandbox.tools.base import Draft, Outcome, ToolArguments, ToolContext
from sandbox.tools.content.replacement import insert, replace
from sandbox.tools.editing import FileArguments, FileEditor, change_of
from sandbox.tools.file_messages import display_path
from sandbox.tools.path_lookup import PathOrPattern, use_existing

MAX_DIFF_LINES = 80
MAX_DIFF_WIDTH = 400
"""Lines of the diff that the model is shown, and characters of each."""

_OLD = "The text to replace, as it stands in the file, with enough context to be unique."
_NEW = "The text to put in its place."
_ALL = "Replace every exact match."


class StringEdit(ToolArguments):
    old_string: str = Field(description=_OLD)
    new_string: str = Field(description=_NEW)
    replace_all: bool = Field(False, description=_ALL)


class EditFileArguments(FileArguments):
    path: PathOrPattern = Field(description="The file, absolute or from the working directory.")
    old_string: str | None = Field(None, description=_OLD)
    new_string: str | None = Field(None, description=_NEW)
    replace_all: bool = Field(False, description=_ALL)
    edits: list[StringEdit] | None = Field(
        None,
        max_length=200,
        description="Several edits in place of one. Each sees the result of those before it. All are made, or none.",
    )
    insert_line: int | None = Field(
        None, ge=0, le=1 << 48, description="In place of old_string: put new_string after this line. 0 is the top."
    )
    fuzzy: bool = Field(True, description="Accept one match that differs only in whitespace and indentation.")

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if self.insert_line is not None:
            if self.old_string or self.edits or self.new_string is None:
                raise ValueError("with insert_line, give new_string, and neither old_string nor edits")
            return self
        if self.edits and (self.old_string or self.new_string):
            raise ValueError("give old_string and new_string, or edits, but not both")
        if not self.edits and (self.old_string is None or self.new_string is None):
            raise ValueError("give both old_string and new_string, or edits")
        return self


class EditFile(FileEditor[EditFileArguments]):
    name = "edit_file"
    description = (
        "Replace text in a file. old_string must match one place, unless replace_all is set. "
        "Line endings, encoding and all other text stay as they are."
    )
    arguments = EditFileArguments

    def draft(self, args: EditFileArguments, context: ToolContext) -> Draft:
        files = context.files
        path, (before, version), remark = use_existing(
            self.target(args.path, context), context, "edit", lambda name: files.load(name, to_replace=True)
        )
        name = display_path(path, context.cwd)
        encoding = encoding_of(before)
        text = encoding.decode(before)
        edits = args.edits or [
            StringEdit(old_string=args.old_string or "", new_string=args.new_string or "", replace_all=False)
        ]
        remarks, count, inexact = [remark] if remark else [], 0, []
        for number, edit in enumerate(edits, 1):
            which = f"Edit {number} of {len(edits)}: " if len(edits) > 1 else ""
            every = edit.replace_all or args.replace_all
            try:
                text, places, overlooked = (
                    replace(
                        text, edit.old_string, edit.new_string, context.masking, replace_all=every, fuzzy=args.fuzzy
                    )
                    if args.insert_line is None
                    else insert(text, args.insert_line, edit.new_string)
                )
            except ToolError as error:
                error.args = (f"{name} was not changed. {which}{error}",)
                raise
            count += places
            if overlooked:
                inexact.append(overlooked)
                remarks.append(f"[{which}Not an exact match: it matched once, ignoring {overlooked}.]")
        after = encoding.encode(text)
        if after == before:
            raise ToolError(f"{name} was not changed: the edit gives the text that it already has.")
        if context.seen.get(path, version) != version:
            remarks.append("[The file had changed since you last read it. Those changes are kept.]")
        change = change_of(path, before, after, context)
        summary = f"Edited {name}: {plural(count, 'replacement' if args.insert_line is None else 'insertion')}."
        data = {"path": name, "replacements": count, "inexact": inexact, "size": len(after)}
        data |= {"added": change.added, "removed": change.removed}
        output = "\n".join([summary, *remarks, *_changed_lines(context.masking.text(change.diff), change)])
        return Draft(path, before, after, change, Outcome(output, data=data))


def _changed_lines(diff: str, change: Change) -> list[str]:
    lines = [line.removesuffix("\r").replace("\ufeff", "") for line in diff.split("\n")[:-1]]
    rows = [_clipped_diff_line(line, lines[max(0, i - 1) : i + 2]) for i, line in enumerate(lines[:MAX_DIFF_LINES])]
    if len(lines) > MAX_DIFF_LINES:
        rows.append(f"[The diff goes on. In all, {change.added:,} lines were added and {change.removed:,} removed.]")
    elif change.detail:
        rows.append(f"[{change.detail}]")
    return rows


def _clipped_diff_line(line: str, around: list[str]) -> str:
    """The part of a long line that shows the change: from a little before it first differs from its other version."""
    if len(line) <= MAX_DIFF_WIDTH:
        return line
    other = next((near for near in around if {near[:1], line[0]} == {"-", "+"}), "")
    shorter = min(len(line), len(other))
    start = max(1, next((at for at in range(1, shorter) if line[at] != other[at]), shorter) - MAX_DIFF_WIDTH // 4)
    end = start + MAX_DIFF_WIDTH
    return line[0] + ("[...] " if start > 1 else "") + line[start:end] + (" [...]" if end < len(line) else "")
