"""edit_file: quoted text replaced, and every other byte left as it was."""

from __future__ import annotations

from typing import Literal, Self

from pydantic import Field, model_validator

from sandbox.errors import ToolError
from sandbox.fs.encoding import encoding_of
from sandbox.model import Change
from sandbox.text import plural
from sandbox.tools.base import Draft, Outcome, ToolArguments, ToolContext
from sandbox.tools.content.notebook import is_notebook, notebook_in, require_valid
from sandbox.tools.content.replacement import Replaced, insert, replace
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
    cell: int | None = Field(
        None, ge=0, description="In a notebook: the cell to edit. With no old_string, new_string is all its source."
    )
    cell_edit: Literal["insert_code", "insert_markdown", "delete"] | None = Field(
        None, description="Delete `cell`, or put new_string after it as a new cell. 0 is the top."
    )
    raw: bool = Field(False, description="Edit a notebook's JSON, and not the sources of its cells.")

    @property
    def of_whole_cell(self) -> bool:
        return self.cell is not None and self.insert_line is None and not (self.old_string or self.edits)

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if self.cell_edit and not self.of_whole_cell:
            raise ValueError("with cell_edit, give cell, and none of old_string, edits and insert_line")
        if self.cell is not None and self.raw:
            raise ValueError("cell and raw exclude each other")
        if self.of_whole_cell:
            if self.new_string is None and self.cell_edit != "delete":
                raise ValueError("give new_string")
            return self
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
        "Line endings, encoding and all other text stay as they are. "
        "In a notebook, quote a cell's source as it is shown."
    )
    arguments = EditFileArguments
    later_arguments = frozenset({"cell", "cell_edit", "raw"})

    def draft(self, args: EditFileArguments, context: ToolContext) -> Draft:
        files = context.files
        path, (before, version), remark = use_existing(
            self.target(args.path, context), context, "edit", lambda name: files.load(name, to_replace=True)
        )
        name = display_path(path, context.cwd)
        encoding = encoding_of(before)
        original = text = encoding.decode(before)
        edits = args.edits or [
            StringEdit(old_string=args.old_string or "", new_string=args.new_string or "", replace_all=False)
        ]
        remarks, count, inexact = [remark] if remark else [], 0, []
        for number, edit in enumerate(edits, 1):
            which = f"Edit {number} of {len(edits)}: " if len(edits) > 1 else ""
            try:
                text, places, overlooked = _edited(text, edit, args, is_notebook(path), context)
            except ToolError as error:
                error.args = (f"{name} was not changed. {which}{error}",)
                raise
            count += places
            if overlooked:
                inexact.append(overlooked)
                remarks.append(f"[{which}Not an exact match: it matched once, ignoring {overlooked}.]")
        if is_notebook(path) and notebook_in(original):
            require_valid(name, text, original)
        after = encoding.encode(text)
        if after == before:
            raise ToolError(f"{name} was not changed: the edit gives the text that it already has.")
        if context.seen.get(path, version) != version:
            remarks.append("[The file had changed since you last read it. Those changes are kept.]")
        change = change_of(path, before, after, context)
        inserts = args.insert_line is not None or args.cell_edit
        kind = "deletion" if args.cell_edit == "delete" else "insertion" if inserts else "replacement"
        summary = f"Edited {name}: {plural(count, kind)}."
        if args.cell_edit:
            remarks.append("[The cells after it have new numbers.]")
        data = {"path": name, "replacements": count, "inexact": inexact, "size": len(after)}
        data |= {"added": change.added, "removed": change.removed}
        output = "\n".join([summary, *remarks, *_changed_lines(context.masking.text(change.diff), change)])
        return Draft(path, before, after, change, Outcome(output, data=data))


def _edited(text: str, edit: StringEdit, args: EditFileArguments, by_cell: bool, context: ToolContext) -> Replaced:
    old, new, every = edit.old_string, edit.new_string, edit.replace_all or args.replace_all
    notebook = notebook_in(text) if by_cell and not args.raw else None
    if notebook is None:
        if args.cell is not None:
            raise ToolError("It is not a valid notebook, so it has no cells. Leave `cell` out.")
        if args.insert_line is not None:
            return insert(text, args.insert_line, new)
        return replace(text, old, new, context.masking, replace_all=every, fuzzy=args.fuzzy)
    if args.insert_line is None and not args.of_whole_cell:
        return notebook.replace(old, new, context.masking, cell=args.cell, replace_all=every, fuzzy=args.fuzzy)
    if args.cell is None:
        raise ToolError("In a notebook, insert_line counts the lines of one cell. Give `cell`, or set raw=true.")
    if args.cell_edit == "delete":
        return Replaced(notebook.without_cell(args.cell), 1)
    if args.cell_edit:
        return Replaced(notebook.with_new_cell(args.cell, args.cell_edit.removeprefix("insert_"), new), 1)
    if args.insert_line is not None:
        new = insert(notebook.source(args.cell), args.insert_line, new).text
    return Replaced(notebook.with_sources({args.cell: new}), 1)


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
