"""glob: files by name."""

from __future__ import annotations

import os
import re
from math import isqrt
from typing import Self
from unicodedata import normalize

from pydantic import Field, model_validator

from sandbox.errors import ToolError
from sandbox.fs.globs import MAX_ALTERNATIVES, Glob, expand, is_fixed, names_of, split_fixed
from sandbox.lanes.lane_files import FileKind
from sandbox.model import Effect
from sandbox.policy import Intent, PolicyContext
from sandbox.tools.base import Outcome, Tool, ToolArguments, ToolContext
from sandbox.tools.file_messages import (
    INCLUDE_IGNORED_HELP,
    OFFSET_HELP,
    FileError,
    display_paths,
    lines_that_fit,
    page_footer,
    printable,
)
from sandbox.tools.path_lookup import PathOrPattern, kind_at, not_a_folder, resolve_path
from sandbox.tools.search.scope import SKIPPED_HINT
from sandbox.tools.search.searcher import Searcher

_AM_PM = re.compile(r" (?=[AP]M\b)")
"""macOS names screenshots with a narrow space there."""


class GlobArguments(ToolArguments):
    pattern: PathOrPattern | None = Field(
        None, description="Such as `src/**/*.{ts,tsx}`. `*` stays within one folder, and `**` crosses any number."
    )
    patterns: list[PathOrPattern] | None = Field(
        None, max_length=50, description="Several patterns. A file may match any."
    )
    path: PathOrPattern = Field(".", description="The folder that patterns start from.")
    limit: int = Field(100, ge=1, description="The most files to return.")
    offset: int = Field(0, ge=0, description=OFFSET_HELP)
    include_ignored: bool = Field(False, description=INCLUDE_IGNORED_HELP)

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

    def intent(self, args: GlobArguments, policy_context: PolicyContext) -> Intent:
        return Intent(self.name, self.effect, reads=tuple(_by_root(args, policy_context)))

    def run(self, args: GlobArguments, context: ToolContext) -> Outcome:
        policy_context, searcher = context.policy_context, Searcher(context)
        roots = _by_root(args, policy_context)
        groups: dict[str, list[str]] = {}
        unreadable: list[str] = []
        remarks = []
        for named, globs in roots.items():
            try:
                root, kind, remark = kind_at(named, context, "search")
                if kind is not FileKind.FOLDER:
                    raise not_a_folder(root, context.cwd)
            except FileError as error:
                if named == resolve_path(args.path, policy_context):
                    raise
                remarks.append(f"[{error}]")
                continue
            remarks += filter(None, [remark])
            groups[root] = groups.get(root, []) + _matching(searcher, root, globs, args.include_ignored, unreadable)

        if len(groups) == len(roots) == 1:
            [(base, paths)] = groups.items()
        else:
            base, paths = "/", list({os.path.join(root, path)[1:] for root in groups for path in groups[root]})
        page = lines_that_fit(
            display_paths(base, _first_sorted(paths, args.offset + args.limit)[args.offset :], context.cwd)
        )
        closing, data = page_footer(self.name, args, args.offset, len(page), len(paths), "files")
        if not paths:
            closing = _no_match_lines(searcher, {root: roots[root] for root in groups if root in roots}, args)
        elif base != "/" and policy_context.in_workspace(base):
            closing += _subfolder_hint(searcher, base, len(paths), args)
        output = "\n".join([*page, *closing, *remarks, *searcher.not_searched((), unreadable)])
        return Outcome(output, data={"files": page, **data})


def _subfolder_hint(searcher: Searcher, root: str, found: int, args: GlobArguments) -> list[str]:
    """Say if `*.py` would match more in subfolders. Other tools match it at any depth, so a model may expect that."""
    text = args.pattern or ""
    if args.patterns or args.offset or "/" in text or not text.startswith("*."):
        return []
    with searcher.for_a_hint():
        everywhere = _matching(searcher, root, [Glob("**/" + one) for one in expand(text)], args.include_ignored, [])
        if (more := len(everywhere) - found) > 0:
            return [f"[Subfolders hold {more:,} more. To match those too, use **/{printable(text)}]"]
    return []


def _first_sorted(paths: list[str], count: int) -> list[str]:
    """A faster `sorted(paths)[:count]`. A sorted sample gives a bound, and only the paths up to it are sorted."""
    if len(paths) > 8 * count:
        bound = sorted(paths[:: max(2, isqrt(len(paths) // count))])[count - 1]
        paths = [path for path in paths if path <= bound]
    return sorted(paths)[:count]


def _by_root(args: GlobArguments, policy_context: PolicyContext) -> dict[str, list[Glob]]:
    """Each pattern, under the resolved folder in which its wildcards start."""
    texts = [text for pattern in (args.pattern, *(args.patterns or ())) if pattern for text in expand(pattern)]
    if len(texts) > MAX_ALTERNATIVES:
        raise ToolError(f"These patterns give over {MAX_ALTERNATIVES} alternatives. Use fewer.")
    roots: dict[str, list[Glob]] = {}
    for text in texts:
        fixed, rest = split_fixed(text + "*" if text.endswith("/") else text)
        folder = fixed if fixed.startswith("~/") else os.path.join(args.path, fixed)
        spellings = dict.fromkeys((rest, normalize("NFC", rest), normalize("NFD", rest), _AM_PM.sub("\u202f", rest)))
        roots.setdefault(resolve_path(folder.rstrip("/") or folder, policy_context), []).extend(map(Glob, spellings))
    return roots


def _matching(
    searcher: Searcher, root: str, globs: list[Glob], include_ignored: bool, unreadable: list[str]
) -> list[str]:
    """The files under `root` that match any of the globs, as relative paths. It adds to `unreadable`."""
    by_folders: dict[tuple[str, ...], list[Glob]] = {}
    for glob in globs:
        by_folders.setdefault(tuple(glob.folders), []).append(glob)
    found = []
    for folders, alike in by_folders.items():
        scope = searcher.scope(root, include_ignored, folders)
        depths = [glob.depth or 0 for glob in alike]
        paths, denied = searcher.list_files(scope, names_of(alike), max(depths) if all(depths) else None)
        unreadable += (scope.prefix + path for path in denied)
        found += [paths] if all(glob.by_name_alone for glob in alike) else [glob.select(paths) for glob in alike]
    if outright := [glob.text for glob in globs if is_fixed(glob.text) and glob.text.strip(".")]:
        facts = searcher.files.probe([os.path.join(root, name) for name in outright])
        found.append([name for name, (kind, _, _) in zip(outright, facts, strict=True) if kind in "fl"])
    return found[0] if len(found) == 1 else list(set().union(*found))


def _no_match_lines(searcher: Searcher, roots: dict[str, list[Glob]], args: GlobArguments) -> list[str]:
    lines = ["No files match. Only files are matched: for all that a folder holds, end the pattern with /**."]
    for root, globs in list(roots.items())[:1]:
        deeper = [Glob("**/" + "/".join(glob.segments)) for glob in globs if glob.depth]
        with searcher.for_a_hint():
            if deeper and (paths := _matching(searcher, root, deeper, args.include_ignored, [])):
                names = ", ".join(display_paths(root, _first_sorted(paths, 3), searcher.context.cwd))
                lines = [f"No files match at that depth. {printable(deeper[0].text)} would find some, such as {names}"]
    return lines if args.include_ignored else [*lines, f"[{SKIPPED_HINT}]"]
