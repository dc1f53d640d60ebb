"""list_directory: all that one folder holds."""

from __future__ import annotations

import os
from typing import Any

from pydantic import Field

from sandbox.lanes.lane_files import FileKind
from sandbox.model import Effect
from sandbox.policy import Intent, PolicyContext
from sandbox.text import size
from sandbox.tools.base import Outcome, Tool, ToolArguments, ToolContext
from sandbox.tools.file_messages import (
    KIND_MARKS,
    MAX_ENTRIES,
    OFFSET_HELP,
    display_path,
    lines_that_fit,
    page_footer,
    printable,
)
from sandbox.tools.path_lookup import PathOrPattern, entries_at, resolve_path


class ListDirectoryArguments(ToolArguments):
    path: PathOrPattern = Field(".", description="The folder, absolute or from the working directory.")
    limit: int = Field(200, ge=1, description="The most entries to return.")
    offset: int = Field(0, ge=0, description=OFFSET_HELP)


class ListDirectory(Tool[ListDirectoryArguments]):
    name = "list_directory"
    description = "List one folder by name, with the sizes of its files. Nothing is skipped."
    arguments = ListDirectoryArguments
    effect = Effect.READ_ONLY

    def intent(self, args: ListDirectoryArguments, policy_context: PolicyContext) -> Intent:
        return Intent(self.name, self.effect, reads=(resolve_path(args.path, policy_context),))

    def run(self, args: ListDirectoryArguments, context: ToolContext) -> Outcome:
        folder, entries, remark = entries_at(context.intent.reads[0], context)
        page = entries[args.offset : args.offset + min(args.limit, MAX_ENTRIES)]
        paths = [os.path.join(folder, entry.name) for entry in page]
        lines, rows = [], []
        for entry, path, facts in zip(page, paths, context.files.probe(paths), strict=True):
            row: dict[str, Any] = {"name": printable(entry.name), "kind": entry.kind.name.lower()}
            line = row["name"] + KIND_MARKS[entry.kind]
            if context.is_hidden(path, folder=entry.kind is FileKind.FOLDER):
                row["hidden"] = True
                line += "  (hidden by the policy)"
            elif entry.kind is FileKind.LINK:
                row["target"] = printable(facts.target)
                line = f"{row['name']} -> {row['target']}"
            elif facts.kind is FileKind.FILE:
                row["size"] = facts.size
                line += f"  ({size(facts.size)})"
            lines.append(line)
            rows.append(row)
        lines = lines_that_fit(lines)
        name = display_path(folder, context.cwd)
        closing, data = page_footer(self.name, args, args.offset, len(lines), len(entries), "entries")
        output = "\n".join([*lines, *(closing if entries else [f"{name} is empty."]), *filter(None, [remark])])
        return Outcome(output, data={"path": name, "entries": rows[: len(lines)], **data})
