"""glob: files by name."""

from __future__ import annotations

import os
import re
from math import isqrt
from typing import Self
from unicodedata import normalize

from pydantic import Field, model_validator

from sandbox.errors import ToolError
from sandbox.lanes.lane_files import FileKind
from sandbox.model import Effect
from sandbox.policy import Intent, PolicyContext
from sandbox.tools.base import Arguments, Outcome, Tool, ToolContext
from sandbox.tools.paths import Word, folder_at, not_a_folder, resolved
from sandbox.tools.search.globs import MAX_ALTERNATIVES, Glob, expand, is_fixed, names_of, split_fixed
from sandbox.tools.search.scope import SKIPPED
from sandbox.tools.search.searcher import Searcher
from sandbox.tools.wording import INCLUDE_IGNORED, OFFSET, FileError, fitting, paged, printable, shown_below

_AM_PM = re.compile(r" (?=[AP]M\b)")
"""macOS names screenshots with a narrow space there."""


class GlobArguments(Arguments):
    pattern: Word | None = Field(
        None, description="Such as `src/**/*.{ts,tsx}`. `*` stays within one folder, and `**` crosses any number."
    )
    patterns: list[Word] | None = Field(None, max_length=50, description="Several patterns. A file may match any.")
    path: Word = Field(".", description="The folder that patterns start from.")
    limit: int = Field(100, ge=1, description="The most files to return.")
    offset: int = Field(0, ge=0, description=OFFSET)
    include_ignored: bool = Field(False, description=INCLUDE_IGNORED)

    @model_validator(mode="after")
    def _some_pattern(self) -> Self:
        if not self.pattern and not any(self.patterns or ()):
            raise ValueError("give pattern or patterns")
        return self


class GlobTool(Tool[GlobArguments]):
    name = "glob"
    description = "Find files by name, sorted by path. Skips ignored files and dependency folders unless you name them."
    arguments = GlobArguments
    effect = Effect.READ_ONLY

    def intent(self, args: GlobArguments, scene: PolicyContext) -> Intent:
        return Intent(self.name, self.effect, reads=tuple(_by_root(args, scene)))

    def run(self, args: GlobArguments, context: ToolContext) -> Outcome:
        scene, searcher = context.scene, Searcher(context)
        roots = _by_root(args, scene)
        groups: dict[str, list[str]] = {}
        unreadable: list[str] = []
        remarks = []
        for named, globs in roots.items():
            try:
                root, kind, remark = folder_at(named, context, "search")
                if kind is not FileKind.FOLDER:
                    raise not_a_folder(root, scene)
            except FileError as error:
                if named == resolved(args.path, scene):
                    raise
                remarks.append(f"[{error}]")
                continue
            remarks += filter(None, [remark])
            groups[root] = groups.get(root, []) + _matching(searcher, root, globs, args.include_ignored, unreadable)

        if len(groups) == len(roots) == 1:
            [(base, paths)] = groups.items()
        else:
            base, paths = "/", list({os.path.join(root, path)[1:] for root in groups for path in groups[root]})
        page = fitting(shown_below(base, _least(paths, args.offset + args.limit)[args.offset :], scene))
        closing, data = paged(self.name, args, args.offset, len(page), len(paths), "files")
        if not paths:
            closing = _nothing(searcher, {root: roots[root] for root in groups if root in roots}, args)
        elif base != "/" and scene.in_workspace(base):
            closing += _deeper(searcher, base, len(paths), args)
        output = "\n".join([*page, *closing, *remarks, *searcher.not_searched((), unreadable)])
        return Outcome(output, data={"files": page, **data})


def _deeper(searcher: Searcher, root: str, found: int, args: GlobArguments) -> list[str]:
    """Some other tools match `*.py` at any depth, so its few files could be taken for all that there are."""
    text = args.pattern or ""
    if args.patterns or args.offset or "/" in text or not text.startswith("*."):
        return []
    with searcher.for_a_hint():
        everywhere = _matching(searcher, root, [Glob("**/" + one) for one in expand(text)], args.include_ignored, [])
        if (more := len(everywhere) - found) > 0:
            return [f"[Subfolders hold {more:,} more. To match those too, use **/{printable(text)}]"]
    return []


def _least(paths: list[str], count: int) -> list[str]:
    """`sorted(paths)[:count]`. Any `count` of them bound the rest, which spares most of the sorting."""
    if len(paths) > 8 * count:
        bound = sorted(paths[:: max(2, isqrt(len(paths) // count))])[count - 1]
        paths = [path for path in paths if path <= bound]
    return sorted(paths)[:count]


def _by_root(args: GlobArguments, scene: PolicyContext) -> dict[str, list[Glob]]:
    """Each pattern, under the resolved folder in which its wildcards start."""
    texts = [text for pattern in (args.pattern, *(args.patterns or ())) if pattern for text in expand(pattern)]
    if len(texts) > MAX_ALTERNATIVES:
        raise ToolError(f"These patterns give over {MAX_ALTERNATIVES} alternatives. Use fewer.")
    roots: dict[str, list[Glob]] = {}
    for text in texts:
        fixed, rest = split_fixed(text + "*" * text.endswith("/"))
        folder = fixed if fixed.startswith("~/") else os.path.join(args.path, fixed)
        spellings = dict.fromkeys((rest, normalize("NFC", rest), normalize("NFD", rest), _AM_PM.sub("\u202f", rest)))
        roots.setdefault(resolved(folder.rstrip("/") or folder, scene), []).extend(map(Glob, spellings))
    return roots


def _matching(searcher: Searcher, root: str, globs: list[Glob], everything: bool, unreadable: list[str]) -> list[str]:
    """Relative paths, each once."""
    by_folders: dict[tuple[str, ...], list[Glob]] = {}
    for glob in globs:
        by_folders.setdefault(tuple(glob.folders), []).append(glob)
    found = []
    for folders, alike in by_folders.items():
        scope = searcher.scope(root, everything, folders)
        depths = [glob.depth or 0 for glob in alike]
        paths, shut = searcher.list_files(scope, names_of(alike), max(depths) if all(depths) else None)
        unreadable += (scope.prefix + path for path in shut)
        found += [paths] if all(glob.by_name_alone for glob in alike) else [glob.select(paths) for glob in alike]
    if outright := [glob.text for glob in globs if is_fixed(glob.text) and glob.text.strip(".")]:
        facts = searcher.files.probe([os.path.join(root, name) for name in outright])
        found.append([name for name, (kind, _, _) in zip(outright, facts, strict=True) if kind in "fl"])
    return found[0] if len(found) == 1 else list(set().union(*found))


def _nothing(searcher: Searcher, roots: dict[str, list[Glob]], args: GlobArguments) -> list[str]:
    lines = ["No files match. Only files are matched: for all that a folder holds, end the pattern with /**."]
    for root, globs in list(roots.items())[:1]:
        deeper = [Glob("**/" + "/".join(glob.segments)) for glob in globs if glob.depth]
        with searcher.for_a_hint():
            if deeper and (paths := _matching(searcher, root, deeper, args.include_ignored, [])):
                names = ", ".join(shown_below(root, _least(paths, 3), searcher.context.scene))
                lines = [f"No files match at that depth. {printable(deeper[0].text)} would find some, such as {names}"]
    return lines if args.include_ignored else [*lines, f"[{SKIPPED}]"]


TOOL = GlobTool()
