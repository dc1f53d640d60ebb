"""directory_tree: the shape of a folder, a few levels deep."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from pydantic import Field

from sandbox.lanes.lane_files import FileKind, FolderEntry
from sandbox.model import Effect
from sandbox.policy import Intent, PolicyContext
from sandbox.tools.base import Arguments, Outcome, Tool, ToolContext
from sandbox.tools.paths import Word, entries_at, resolved
from sandbox.tools.search.globs import Glob, expand
from sandbox.tools.search.scope import SKIPPED, Scope
from sandbox.tools.search.searcher import Searcher
from sandbox.tools.wording import INCLUDE_IGNORED, MARKS, OFFSET, call_text, fitting, following, printable, shown


class DirectoryTreeArguments(Arguments):
    path: Word = Field(".", description="The folder, absolute or from the working directory.")
    depth: int = Field(3, ge=1, le=100, description="Levels to show.")
    exclude: list[Word] | None = Field(
        None, max_length=50, description="Globs for what to leave out. One with no slash matches names at any depth."
    )
    limit: int = Field(500, ge=1, description="The most entries to return.")
    offset: int = Field(0, ge=0, description=OFFSET)
    include_ignored: bool = Field(False, description=INCLUDE_IGNORED)


class _Row(NamedTuple):
    path: str
    kind: FileKind
    level: int
    remark: str


class DirectoryTree(Tool[DirectoryTreeArguments]):
    name = "directory_tree"
    description = "Show the folders and files below a folder. Skips ignored files and dependency folders."
    arguments = DirectoryTreeArguments
    effect = Effect.READ_ONLY

    def intent(self, args: DirectoryTreeArguments, scene: PolicyContext) -> Intent:
        return Intent(self.name, self.effect, reads=(resolved(args.path, scene),))

    def run(self, args: DirectoryTreeArguments, context: ToolContext) -> Outcome:
        scene = context.scene
        root, entries, remark = entries_at(context.intent.reads[0], context)
        scope = Searcher(context).scope(root, args.include_ignored)
        walk = _Walk(scope, context, args)
        limit = min(args.limit, 10_000)
        offset = min(args.offset, 1 << 60)
        rows = list(islice(walk.rows(root, entries, 1), offset, offset + limit + 1))
        lines = fitting(
            "  " * row.level + printable(os.path.basename(row.path)) + MARKS[row.kind] + row.remark
            for row in rows[:limit]
        )
        name = shown(root, scene)
        heading = name.rstrip("/") + "/"
        if rows and rows[0].level > 1:
            heading += f"  (continuing in {shown(os.path.dirname(rows[0].path), scene)}/)"
        more = following(args, offset=offset + len(lines)) if len(rows) > len(lines) else None
        closing = [remark] if remark else []
        if more:
            closing.append(f"[Showing entries {offset + 1}-{more['offset']}. Next: {call_text(self.name, more)}]")
        if not rows:
            closing.append("[offset is past the end.]" if offset else "[Nothing to show.]")
        if walk.skipped:
            closing.append(f"[{SKIPPED}]")
        listed = [
            {"path": shown(row.path, scene), "kind": row.kind.name.lower(), "depth": row.level}
            for row in rows[: len(lines)]
        ]
        data = {"path": name, "entries": listed, "truncated": more is not None, "next": more}
        return Outcome("\n".join([heading, *lines, *closing]), data=data)


class _Walk:
    """Depth first and by name. It goes only as far as its rows are asked for, and follows no link."""

    def __init__(self, scope: Scope, context: ToolContext, args: DirectoryTreeArguments) -> None:
        self._scope, self._context, self._depth = scope, context, args.depth
        texts = (text.removesuffix("/**").rstrip("/") for pattern in args.exclude or () for text in expand(pattern))
        self._excluded: list[Callable[[str], object]] = [
            Glob(text if "/" in text else "**/" + text).regex.fullmatch for text in texts if text
        ]
        self._gitignored: set[str] = set()
        scope.gitignored = self._gitignored
        self.skipped = False

    def rows(self, folder: str, entries: list[FolderEntry], level: int) -> Iterator[_Row]:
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
            if self._context.policy.hidden(path, self._context.scene, folder=kind is FileKind.FOLDER):
                remark = "  (hidden by the policy)"
            elif kind is FileKind.FOLDER and level >= self._depth:
                remark = "  ..."
            elif kind is FileKind.FOLDER:
                try:
                    inside = self._scope.files.entries(path)
                except OSError:
                    remark = "  (unreadable)"
            yield _Row(path, kind, level, remark)
            yield from self.rows(path, inside, level + 1)


TOOL = DirectoryTree()
