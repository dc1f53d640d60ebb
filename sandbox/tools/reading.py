"""The ways in which read_file shows one file."""

from __future__ import annotations

import base64
import os
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from sandbox.errors import ToolError
from sandbox.fs.encoding import Encoding
from sandbox.lanes.lane_files import Files, Window
from sandbox.model import Image
from sandbox.text import plural, size
from sandbox.tools.base import Outcome, ToolContext
from sandbox.tools.content.formats import binary_type, signed_type
from sandbox.tools.content.paging import PIECE, numbered, page_of
from sandbox.tools.paths import reach
from sandbox.tools.wording import call_text, failure, following, shown

if TYPE_CHECKING:
    from sandbox.tools.read_file import ReadFileArguments

MAX_IMAGE = 5 << 20
"""Model APIs refuse larger ones."""
_WINDOW = 1 << 19


class Reading:
    def __init__(self, args: ReadFileArguments, context: ToolContext, budget: int) -> None:
        self._args, self._context, self._budget = args, context, budget
        self._files = Files(context.runner)
        self._first = max(1, args.offset)
        self._path = self._name = ""

    def of(self, path: str, remark: str = "") -> Outcome:
        args, context = self._args, self._context
        if args.encoding == "base64":
            path, (data, _), found = reach(path, context, "read", self._files.load)
            name = shown(path, context.scene)
            facts = {"path": name, "size": len(data), "content": base64.b64encode(data).decode(), "encoding": "base64"}
            return Outcome(f"{name} ({size(len(data))}) is in the result's data. {remark or found}".strip(), data=facts)
        paging = not (args.outline or args.search)
        length = min(_WINDOW, 2 * PIECE + 300 * args.limit)
        where = (self._first, args.byte_offset) if paging else (1, 0)
        path, (window, encoding), found = reach(path, context, "read", lambda p: self._files.text(p, length, *where))
        self._path, self._name = path, shown(path, context.scene)
        try:
            if window.binary or signed_type(window.head):
                outcome = self._binary(window)
            elif paging:
                outcome = self._page(window, encoding)
            else:
                outcome = self._outline(window) if args.outline else self._search(args.search or "")
        except OSError as error:
            raise failure("read", self._name, error) from None
        unchanged = context.seen.get(path) == window.version
        context.seen[path] = window.version
        parts = [
            remark or found,
            outcome.output,
            "[The file is unchanged since you last read or wrote it.]" * unchanged,
        ]
        facts = {"path": self._name, "size": window.size, "total_lines": window.lines, "unchanged": unchanged}
        return replace(outcome, output="\n".join(filter(None, parts)), data={**facts, **outcome.data})

    def _binary(self, window: Window) -> Outcome:
        media = binary_type(self._path, window.head)
        data = {"type": "binary", "mime_type": media, "total_lines": None}
        facts = f"{media}, {size(window.size)}"
        if not (signed_type(window.head) or "").startswith("image/"):
            return Outcome(f"{self._name} is a binary file ({facts}), so it is not shown.", data=data)
        if window.size > MAX_IMAGE:
            advice = f"Images over {size(MAX_IMAGE)} are not shown: make a smaller copy in /tmp, and read that."
            return Outcome(f"{self._name} is an image ({facts}). {advice}", data=data)
        image = Image(media, self._files.load(self._path, MAX_IMAGE)[0])
        return Outcome(f"{self._name} is an image ({facts}).", data=data | {"type": "image"}, images=(image,))

    def _page(self, window: Window, encoding: Encoding) -> Outcome:
        first, total = self._first, window.lines
        if not window.data and first > 1 and not window.skipped:
            has = plural(total, "line") if total is not None else "fewer lines"
            raise ToolError(f"offset={first} is past the end: {self._name} has {has}.")
        if window.skipped < self._args.byte_offset:
            raise ToolError(f"byte_offset is past the end: line {first} has {plural(window.skipped, 'byte')}.")
        page = page_of(window.data, window.last, self._args.limit, self._budget, window.skipped)
        lines, last = numbered(page.lines, first), first + len(page.lines) - 1
        clipped = []
        for row, resume, end in page.clips:
            rest = {"path": self._name, "offset": first + row, "byte_offset": resume}
            clipped.append(rest)
            lines[row] += f" [Line clipped. The rest: {call_text('read_file', rest)}]" + (end and f" ...{end}")
        more = self._onward(last + 1) if page.more and (total is None or last < total) else None
        if window.skipped and clipped:
            more = clipped[0]
        whole = f"of {total}" if total is not None else f"of a file of {size(window.size)}"
        crlf = b"\r" in window.data and b"\r\n" in window.data  # one byte is found twenty times faster than two
        traits = [encoding.label] * bool(encoding.bom) + ["CRLF line endings"] * crlf
        content = page.content
        if not window.data.isascii() and content.count("\\x") > window.data.count(b"\\x"):
            traits.append("not UTF-8: other bytes are shown as \\xNN")
        closing = f"Lines {first}-{last} {whole}" if lines else "The file is empty"
        closing += f" ({'; '.join(traits)})." if traits else "."
        if more:
            closing += f" Next: {call_text('read_file', more)}"
        elif total is None:
            closing += " That is its end."
        data = {"type": "text", "content": content, "start_line": first, "end_line": last, "clipped": clipped}
        data |= {"truncated": bool(more or clipped), "next": more}
        return Outcome("\n".join([*lines, f"[{closing}]"]), data=data)

    def _outline(self, window: Window) -> Outcome:
        from sandbox.tools.content.outline import MAX_SOURCE, outline

        if window.size > MAX_SOURCE:
            raise ToolError(f"{self._name} is over {size(MAX_SOURCE)}, too large to outline. Use search.")
        source = window.data if window.last else self._files.text(self._path, 2 * MAX_SOURCE)[0].data
        found = [definition for definition in outline(self._path, source) if definition.line >= self._first]
        rows = [(d.line, f"{d.line:6}\t{'  ' * d.depth}{d.heading}  [to line {d.end}]") for d in found]
        lines, more = self._fit(rows)
        closing = f"Outline of {plural(window.lines or 0, 'line')}." if found else "No classes or functions were found."
        data = {"type": "outline", "outline": [definition._asdict() for definition in found[: len(lines)]]}
        return self._listing(lines, closing, more, data)

    def _search(self, pattern: str) -> Outcome:
        from sandbox.tools.search.engine import Query
        from sandbox.tools.search.hits import clipped, hits_in
        from sandbox.tools.search.searcher import Searcher

        query = Query(pattern, before=self._args.context_lines, after=self._args.context_lines)
        folder, name = os.path.split(self._path)
        findings = Searcher(self._context).search_files(query, folder, [name])
        count = findings.counts.get(name, 0)
        if count and name not in findings.listings:
            raise ToolError(f"{count:,} lines match, which is too many to hold. Use a narrower pattern, or grep.")
        onward = (hit for hit in hits_in(findings.listings.get(name, "")) if hit.number >= self._first)
        hits = list(islice(onward, min(self._args.limit, self._budget // 7) + 1))
        rows = []
        for index, (hit, text) in enumerate(zip(hits, clipped(hits, self._path, self._files), strict=True)):
            gap = "--\n" if index and hit.number > hits[index - 1].number + 1 else ""
            rows.append((hit.number, gap + numbered([text], hit.number)[0]))
        lines, more = self._fit(rows)
        matching = [hit.number for hit in hits[: len(lines)] if hit.column]
        closing = f"{plural(count, 'matching line')} in the file." if count else "No matches."
        return self._listing(lines, closing, more, {"type": "search", "match_count": count, "match_lines": matching})

    def _fit(self, rows: list[tuple[int, str]]) -> tuple[list[str], dict[str, Any] | None]:
        """The texts of as many rows as a page holds, and the call that goes on from the next one's line."""
        room = self._budget
        for index, (line, text) in enumerate(rows):
            room -= len(text) + 1
            if room < 0 or (index >= self._args.limit and line > rows[index - 1][0]):
                return [text for _, text in rows[:index]], self._onward(max(line, self._first + 1))
        return [text for _, text in rows], None

    def _listing(self, lines: list[str], closing: str, more: dict[str, Any] | None, data: dict[str, Any]) -> Outcome:
        closing += f" Next: {call_text('read_file', more)}" if more else ""
        return Outcome("\n".join([*lines, f"[{closing}]"]), data=data | {"truncated": bool(more), "next": more})

    def _onward(self, line: int) -> dict[str, Any]:
        return {"path": self._name} | following(self._args, path=None, paths=None, byte_offset=None, offset=line)
