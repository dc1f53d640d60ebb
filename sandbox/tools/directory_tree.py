"""directory_tree: the shape of a folder, a few levels deep."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from pydantic import Field

from sandbox.fs.globs import Glob, expand
from sandbox.lanes.lane_files import FileKind, FolderEntry
from sandbox.model import Effect
from sandbox.policy import Intent, PolicyContext
from sandbox.tools.base import Outcome, Tool, ToolArguments, ToolContext
from sandbox.tools.file_messages import (
    INCLUDE_IGNORED_HELP,
    KIND_MARKS,
    MAX_ENTRIES,
    OFFSET_HELP,
    call_text,
    display_path,
    lines_that_fit,
    next_arguments,
    printable,
)
from sandbox.tools.path_lookup import PathOrPattern, entries_at, resolve_path
from sandbox.tools.search.scope import SKIPPED_HINT, Scope
from sandbox.tools.search.searcher import Searcher


class DirectoryTreeArguments(ToolArguments):
    path: PathOrPattern = Field(".", description="The folder, absolute or from the working directory.")
    depth: int = Field(3, ge=1, le=100, description="Levels to show.")
    exclude: list[PathOrPattern] | None = Field(
        None, max_length=50, description="Globs for what to leave out. One with no slash matches names at any depth."
    )
    limit: int = Field(500, ge=1, description="The most entries to return.")
    offset: int = Field(0, ge=0, description=OFFSET_HELP)
    include_ignored: bool = Field(False, description=INCLUDE_IGNORED_HELP)


class _TreeRow(NamedTuple):
    path: str
    kind: FileKind
    level: int
    remark: str


class DirectoryTree(Tool[DirectoryTreeArguments]):
    name = "directory_tree"
    description = "Show the folders and files below a folder. Skips ignored files and dependency folders."
    arguments = DirectoryTreeArguments
    effect = Effect.READ_ONLY

    def intent(self, args: DirectoryTreeArguments, policy_context: PolicyContext) -> Intent:
        return Intent(self.name, self.effect, reads=(resolve_path(args.path, policy_context),))

    def run(self, args: DirectoryTreeArguments, context: ToolContext) -> Outcome:
        root, entries, remark = entries_at(context.intent.reads[0], context)
        scope = Searcher(context).scope(root, args.include_ignored)
        walk = _TreeWalk(scope, context, args)
        limit = min(args.limit, MAX_ENTRIES)
        offset = min(args.offset, 1 << 60)
        rows = list(islice(walk.rows(root, entries, 1), offset, offset + limit + 1))
        lines = lines_that_fit(
            "  " * row.level + printable(os.path.basename(row.path)) + KIND_MARKS[row.kind] + row.remark
            for row in rows[:limit]
        )
        name = display_path(root, context.cwd)
        heading = name.rstrip("/") + "/"
        if rows and rows[0].level > 1:
            heading += f"  (continuing in {display_path(os.path.dirname(rows[0].path), context.cwd)}/)"
        more = next_arguments(args, offset=offset + len(lines)) if len(rows) > len(lines) else None
        closing = [remark] if remark else []
        if more:
            closing.append(f"[Showing entries {offset + 1}-{more['offset']}. Next: {call_text(self.name, more)}]")
        if not rows:
            closing.append("[offset is past the end.]" if offset else "[Nothing to show.]")
        if walk.skipped:
            closing.append(f"[{SKIPPED_HINT}]")
        listed = [
            {"path": display_path(row.path, context.cwd), "kind": row.kind.name.lower(), "depth": row.level}
            for row in rows[: len(lines)]
        ]
        data = {"path": name, "entries": listed, "truncated": more is not None, "next": more}
        return Outcome("\n".join([heading, *lines, *closing]), data=data)


class _TreeWalk:
    """Walks depth first and by name. It reads only the folders whose rows are asked for, and follows no link."""

    def __init__(self, scope: Scope, context: ToolContext, args: DirectoryTreeArguments) -> None:
        self._scope, self._context, self._depth = scope, context, args.depth
        texts = (text.removesuffix("/**").rstrip("/") for pattern in args.exclude or () for text in expand(pattern))
        self._excluded: list[Callable[[str], object]] = [
            Glob(text if "/" in text else "**/" + text).regex.fullmatch for text in texts if text
        ]
        self._gitignored: set[str] = set()
        scope.gitignored = self._gitignored
        self.skipped = False

    def rows(self, folder: str, entries: list[FolderEntry], level: int) -> Iterator[_TreeRow]:
        if (".gitignore", FileKind.FILE) in entries:
            self._gitignored.add(folder)
        for name, kind in entries:
            path = os.path.join(folder, name)
            if any(matches(path[len(self._scope.prefix) :]) for matches in self._excluded):
                continue
            if self._scope.skips(path, kind is FileKind.FOLDER):
                self.skipped = True
                continue
            inside, remark = [], ""
            if self._context.is_hidden(path, folder=kind is FileKind.FOLDER):
                remark = "  (hidden by the policy)"
            elif kind is FileKind.FOLDER and level >= self._depth:
                remark = "  ..."
            elif kind is FileKind.FOLDER:
                try:
                    inside = self._scope.files.entries(path)
                except OSError:
                    remark = "  (unreadable)"
            yield _TreeRow(path, kind, level, remark)
            yield from self.rows(path, inside, level + 1)
