"""The searches of one call, and the lines that they found as a page shows them.

`Searcher` uses ripgrep if the lane has it, and otherwise the GNU tools. It then adds what an engine misses: symlinks,
and the files that git tracks in ignored places.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple, TypeVar

from sandbox.errors import ToolError
from sandbox.fs.encoding import readable
from sandbox.fs.globs import with_names
from sandbox.lanes.lane_files import FileKind
from sandbox.text import first_few, plural
from sandbox.tools.base import ToolContext
from sandbox.tools.content.paging import boundary
from sandbox.tools.file_messages import MAX_PAGE, display_path
from sandbox.tools.search.engines import MIN_WIDTH, Findings, GnuTools, Query, Ripgrep, RipgrepMissing, SearchEngine
from sandbox.tools.search.programs import Programs
from sandbox.tools.search.scope import LinkWalk, Scope
from sandbox.workspace.secrets.masking import MAX_NEEDLE, Masking

T = TypeVar("T")

MAX_SINGLE_THREAD_ENTRIES = 4000
"""Up to this many entries, one thread has listed them all before several could have started."""
MAX_HINT_SECONDS = 2.0
MAX_SHOWN = 300
"""Bytes of a line that are shown, of which `_LEAD` come before the match."""
_LEAD = 100
MAX_HITS = MAX_PAGE // 8
"""Lines that are taken from one file, which is more than a page holds."""
_SLACK = MAX_NEEDLE + 4
"""Bytes beyond each end of a clip that show whether it divides a secret or a character."""
_LISTING_LINE = re.compile(r"^(\d+)(?::(\d+):|-)(.*)$", re.MULTILINE)


class Searcher:
    def __init__(self, context: ToolContext) -> None:
        self.context = context
        self.files = context.files
        self._programs = Programs(context)
        self._engine: SearchEngine = Ripgrep(self._programs)

    def scope(self, root: str, include_ignored: bool, named: Sequence[str] = ()) -> Scope:
        return Scope(root, self.context, self._programs, include_ignored, named)

    def list_files(self, scope: Scope, names: Sequence[str], depth: int | None = None) -> tuple[list[str], list[str]]:
        """As `SearchEngine.list_files`, with the links that lead to no folder. Some may lie deeper than `depth`."""
        walk = LinkWalk(scope.copy(), self._programs, depth)
        walk.step()
        few = not walk.rest and walk.size < MAX_SINGLE_THREAD_ENTRIES
        with _in_background(walk.finish) if walk.rest else nullcontext():
            paths, unreadable = self._with_engine(lambda engine: engine.list_files(scope, names, depth, few))
        paths += walk.links(names)
        if extra := self._tracked_but_ignored(scope, names, sniff=False).get(FileKind.FILE):
            paths = list(dict.fromkeys(paths + extra))
        return paths, unreadable

    def search_folder(self, query: Query, scope: Scope, names: Sequence[str]) -> Findings:
        findings = self._with_engine(lambda engine: engine.search_folder(query, scope, names))
        if isinstance(self._engine, Ripgrep) and (extra := self._tracked_but_ignored(scope, names, sniff=True)):
            findings.unreadable += extra.get(FileKind.UNREADABLE, ())
            findings.add(self.search_files(query, scope.root, extra.get(FileKind.FILE, ())))
            binary = extra.get(FileKind.BINARY, ())
            findings.binary += self.search_files(query._replace(max_count=1), scope.root, binary).counts
        return findings

    def search_files(self, query: Query, root: str, paths: Sequence[str]) -> Findings:
        return self._with_engine(lambda engine: engine.search_files(query, root, paths))

    @contextmanager
    def for_a_hint(self) -> Iterator[None]:
        """Wrap a search that only serves a hint. It gets little time, and if it fails, the block just ends."""
        self._programs.shorten_deadline(MAX_HINT_SECONDS)
        with suppress(ToolError):
            yield

    def not_searched(self, binary: Sequence[str], unreadable: Sequence[str]) -> list[str]:
        """A line that says which files were left out, if any were, given their absolute paths."""
        context = self.context
        hidden = {path for path in unreadable if context.is_hidden(path) or context.is_hidden(path, folder=True)}
        groups = (
            ("binary file", binary, " that matched"),
            ("unreadable path", set(unreadable) - hidden, ""),
            ("unreadable path", hidden, " hidden by the policy"),
        )
        told = []
        for noun, paths, which in groups:
            if paths:
                names = first_few((display_path(path, context.cwd) for path in sorted(paths)), 3)
                told.append(f"{plural(len(paths), noun)}{which} ({names})")
        return [f"[Skipped {'; '.join(told)}.]"] if told else []

    def _tracked_but_ignored(self, scope: Scope, names: Sequence[str], *, sniff: bool) -> dict[FileKind, list[str]]:
        paths = with_names(scope.tracked_but_ignored(), names)
        by_kind: dict[FileKind, list[str]] = {}
        for path, facts in zip(paths, self.files.probe([scope.prefix + p for p in paths], sniff=sniff), strict=True):
            by_kind.setdefault(facts.kind, []).append(path)
        return by_kind

    def _with_engine(self, work: Callable[[SearchEngine], T]) -> T:
        try:
            return work(self._engine)
        except RipgrepMissing:
            self._engine = GnuTools(self._programs, self.files)
            return work(self._engine)


@contextmanager
def _in_background(work: Callable[[], None]) -> Iterator[None]:
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(work)
        yield
        done.result()


class Hit(NamedTuple):
    """One line of an engine's listing of a file."""

    number: int
    column: int
    """Of the first match, in bytes from 1. Zero for a line of context."""
    text: str


def hits_in(listing: str) -> Iterator[Hit]:
    return (Hit(int(line[1]), int(line[2] or 0), line[3]) for line in _LISTING_LINE.finditer(listing))


def hits_between(listing: str, start: int, stop: int, query: Query) -> list[Hit]:
    """The matching lines from number `start` up to `stop`, with their context, which ends at any other match."""
    chosen: list[Hit] = []
    context: list[Hit] = []
    index, last = 0, None
    for hit in hits_in(listing):
        if not hit.column:
            (chosen if last is not None and hit.number <= last + query.after else context).append(hit)
            continue
        if index >= stop or len(chosen) > MAX_HITS:
            break
        if index >= start:
            chosen += [*(near for near in context if near.number >= hit.number - query.before), hit]
            last = hit.number
        context, index = [], index + 1
    return chosen


def clipped_lines(hits: Sequence[Hit], path: str, context: ToolContext) -> list[str]:
    """Each line, or the part of it around the match. An engine brings back only the start of a long line."""
    raws = [hit.text.removesuffix("\r").removeprefix("\ufeff").encode(errors="surrogateescape") for hit in hits]
    starts = [hit.column - 1 - _LEAD if hit.column > MAX_SHOWN - _LEAD else 0 for hit in hits]
    far = {
        hit.number: start - _SLACK
        for hit, raw, start in zip(hits, raws, starts, strict=True)
        if start + MAX_SHOWN + _SLACK > MIN_WIDTH and len(raw) > MIN_WIDTH - _SLACK
    }
    try:
        pieces = context.files.pieces(path, MAX_SHOWN + 2 * _SLACK, list(far.items())) if far else []
    except OSError:
        pieces = [b""] * len(far)
    texts = {
        line: _clip(piece.removesuffix(b"\r"), _SLACK, context.masking) for line, piece in zip(far, pieces, strict=True)
    }
    return [
        texts.get(hit.number) or _clip(raw, start if len(raw) > MAX_SHOWN else 0, context.masking)
        for hit, raw, start in zip(hits, raws, starts, strict=True)
    ]


def _clip(raw: bytes, start: int, masking: Masking) -> str:
    first, end = boundary(raw, start), boundary(raw, start + MAX_SHOWN)
    shown = masking.excerpt(raw, first, end) if masking and end - first < len(raw) else raw[first:end]
    return ("[...] " if start > 0 else "") + readable(shown) + (" [...]" if end < len(raw) else "")
