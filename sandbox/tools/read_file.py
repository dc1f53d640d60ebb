"""read_file: a page of a file, its outline, its matching lines, or its bytes.

Whatever does not fit in one result is left for a further call, which the result spells out.
"""

from __future__ import annotations

import base64
import os
import re
from dataclasses import replace
from itertools import islice
from mimetypes import MimeTypes
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from sandbox.errors import ToolDenied, ToolError
from sandbox.fs.encoding import Encoding, spelled
from sandbox.lanes.lane_files import Window
from sandbox.model import Effect, Image, Status
from sandbox.policy import Intent, PolicyContext
from sandbox.text import plural, size
from sandbox.tools.base import Outcome, Tool, ToolArguments, ToolContext
from sandbox.tools.content.notebook import NotANotebook, Notebook, is_notebook
from sandbox.tools.content.notebook_page import MAX_OUTPUT, CellText
from sandbox.tools.content.outline import MAX_SOURCE, outline
from sandbox.tools.content.paging import MAX_PIECE, numbered, page_of
from sandbox.tools.file_messages import call_text, display_path, file_error, next_arguments
from sandbox.tools.path_lookup import PathOrPattern, locate, use_existing
from sandbox.tools.search.engines import Query
from sandbox.tools.search.searcher import Searcher, clipped_lines, hits_in
from sandbox.workspace.secrets.masking import MAX_NEEDLE

MAX_TEXT = 150_000
"""Characters of file text in one result."""
MAX_IMAGE = 5 << 20
"""Bytes of an image. Model APIs refuse larger ones."""
MAX_IMAGES = 10
MAX_WINDOW = 1 << 19
"""Bytes that are fetched from the lane for one page."""
MIN_ROOM = 4_000
"""Characters that must be left in a result for a further file to be read."""

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a.{0,26}[\0-\x08\x80-\xff]",
    "image/webp": rb"RIFF....WEBPVP8",
    "application/pdf": rb"%PDF-\d",
    "application/zip": rb"PK\x03\x04",
    "application/gzip": rb"\x1f\x8b\x08",
    "application/x-elf": rb"\x7fELF",
    "application/vnd.sqlite3": rb"SQLite format 3\0",
    "application/wasm": rb"\0asm",
}
_TYPES = tuple(_SIGNATURES)
_SIGNATURE = re.compile(b"|".join(b"(%s)" % pattern for pattern in _SIGNATURES.values()), re.DOTALL)


class ReadFileArguments(ToolArguments):
    path: PathOrPattern | None = Field(None, description="The file, absolute or from the working directory.")
    paths: list[PathOrPattern] | None = Field(None, max_length=100, description="Several files to read in one call.")
    offset: int = Field(1, ge=0, le=1 << 48, description="The first line to show, counted from 1.")
    limit: int = Field(2000, ge=1, description="The most lines to show.")
    byte_offset: int = Field(
        0, ge=0, le=1 << 48, description="For the rest of a clipped line: the byte within line `offset` to go on from."
    )
    outline: bool = Field(False, description="List the classes and functions, with line numbers, in place of the text.")
    search: PathOrPattern | None = Field(
        None, description="A regex. Show only the lines that match it, and those around them."
    )
    context_lines: int = Field(5, ge=0, le=100, description="Lines to show on both sides of each match of `search`.")
    raw: bool = Field(False, description="Show a notebook as the JSON that it is, and not by cell.")
    encoding: Literal["text", "base64"] = Field(
        "text", description="`base64` is for programs: it puts the file's bytes in the result's data, and shows none."
    )

    @model_validator(mode="after")
    def _one_mode(self) -> Self:
        if self.path is None and not self.paths:
            raise ValueError("give path or paths")
        if sum([self.outline, bool(self.search), self.encoding == "base64"]) > 1:
            raise ValueError("outline, search and base64 exclude each other")
        if self.encoding == "base64" and self.paths:
            raise ValueError("base64 reads one path at a time")
        return self

    @property
    def named(self) -> list[str]:
        return list(dict.fromkeys([*filter(None, [self.path]), *(self.paths or ())])) or [""]


class ReadFile(Tool[ReadFileArguments]):
    name = "read_file"
    description = (
        "Read text files, with line numbers that are not part of the text, or look at an image. "
        "A notebook is shown by cell, and offset and limit then count cells. "
        "For a large file, start with outline or search."
    )
    arguments = ReadFileArguments
    later_arguments = frozenset({"raw"})
    effect = Effect.READ_ONLY
    max_result = 2 * MAX_TEXT

    def intent(self, args: ReadFileArguments, policy_context: PolicyContext) -> Intent:
        paths = tuple(locate(name, policy_context).path for name in args.named)
        if len(paths) > 1:
            # Files in the workspace need no mount. Each is judged as it is read, so that one denial spares the rest.
            paths = tuple(path for path in paths if not policy_context.in_workspace(path))
        return Intent(self.name, self.effect, reads=paths)

    def separable(self, args: ReadFileArguments) -> bool:
        return len(args.named) > 1

    def run(self, args: ReadFileArguments, context: ToolContext) -> Outcome:
        names = args.named
        if len(names) == 1 and not args.paths:
            path = context.intent.reads[0]
            remark = (
                "" if context.policy_context.in_workspace(path) else locate(names[0], context.policy_context).remark
            )
            return _FileReader(args, context, MAX_TEXT).read(path, remark)
        texts: list[str] = []
        files: list[dict[str, Any]] = []
        outcomes: list[Outcome] = []
        room, denied, more = MAX_TEXT, 0, None
        for index, name in enumerate(names):
            if room < MIN_ROOM or sum(len(outcome.images) for outcome in outcomes) >= MAX_IMAGES:
                more = next_arguments(args, path=None, paths=names[index:])
                texts.append(f"[No room for the other files. Next: {call_text(self.name, more)}]")
                break
            path, _, remark = locate(name, context.policy_context)
            try:
                outcomes.append(_FileReader(args, context, room).read(path, remark))
                text, data = outcomes[-1].output, dict(outcomes[-1].data)
            except ToolError as error:
                denied += isinstance(error, ToolDenied)
                text, data = str(error), {"path": display_path(path, context.cwd), "error": str(error), **error.data}
            texts.append(f"==> {data['path']} <==\n{text}")
            files.append(data)
            room -= len(texts[-1])
        status = Status.OK if outcomes else Status.DENIED if denied == len(names) else Status.ERROR
        images = tuple(image for outcome in outcomes for image in outcome.images)
        return Outcome("\n\n".join(texts), status, {"files": files, "next": more}, images)


class _FileReader:
    """Reads one file in the mode that the arguments ask for, in about `budget` characters."""

    def __init__(self, args: ReadFileArguments, context: ToolContext, budget: int) -> None:
        self._args, self._context, self._budget = args, context, budget
        self._files = context.files
        self._first = max(1, args.offset)
        self._path = self._name = self._not_a_notebook = ""

    def read(self, path: str, remark: str = "") -> Outcome:
        """`remark` is set if `path` is already a look-alike of the name that was asked for."""
        args, context = self._args, self._context
        if args.encoding == "base64":
            path, (data, _), found = use_existing(path, context, "read", self._files.load)
            name = display_path(path, context.cwd)
            facts = {"path": name, "size": len(data), "content": base64.b64encode(data).decode(), "encoding": "base64"}
            facts["look_alike"] = bool(remark or found)
            return Outcome(f"{name} ({size(len(data))}) is in the result's data. {remark or found}".strip(), data=facts)
        paging = not (args.outline or args.search)
        length = min(MAX_WINDOW, 2 * MAX_PIECE + 300 * args.limit)
        where = (self._first, args.byte_offset) if paging else (1, 0)
        path, (window, encoding), found = use_existing(
            path, context, "read", lambda p: self._files.text(p, length, *where)
        )
        self._path, self._name = path, display_path(path, context.cwd)
        try:
            if window.binary or _type_by_signature(window.head):
                outcome = self._binary(window)
            elif is_notebook(path) and window.size and not args.raw and (cells := self._notebook(encoding)):
                outcome = cells
            elif paging:
                outcome = self._page(window, encoding)
            else:
                outcome = self._outline(window) if args.outline else self._search(args.search or "")
        except OSError as error:
            raise file_error("read", self._name, error) from None
        unchanged = context.seen.get(path) == window.version
        context.seen[path] = window.version
        lines = [remark or found, self._not_a_notebook, outcome.output]
        if unchanged:
            lines.append("[The file is unchanged since you last read or wrote it.]")
        facts = {"path": self._name, "size": window.size, "total_lines": window.lines, "unchanged": unchanged}
        return replace(outcome, output="\n".join(filter(None, lines)), data={**facts, **outcome.data})

    def _binary(self, window: Window) -> Outcome:
        media = _binary_type(self._path, window.head)
        data = {"type": "binary", "mime_type": media, "total_lines": None}
        facts = f"{media}, {size(window.size)}"
        if not (_type_by_signature(window.head) or "").startswith("image/"):
            return Outcome(f"{self._name} is a binary file ({facts}), so it is not shown.", data=data)
        if window.size > MAX_IMAGE:
            advice = f"Images over {size(MAX_IMAGE)} are not shown: make a smaller copy in /tmp, and read that."
            return Outcome(f"{self._name} is an image ({facts}). {advice}", data=data)
        image = Image(media, self._files.load(self._path, MAX_IMAGE)[0])
        return Outcome(f"{self._name} is an image ({facts}).", data=data | {"type": "image"}, images=(image,))

    def _notebook(self, encoding: Encoding) -> Outcome | None:
        """The cells that the arguments ask for. None if the file is not a notebook after all."""
        args = self._args
        try:
            notebook = Notebook(encoding.decode(self._files.load(self._path)[0]))
        except NotANotebook as error:
            self._not_a_notebook = f"[This is shown as text, and not by cell, as {error}.]"
            return None
        total = plural(len(notebook.cells), "cell")
        if self._first > max(len(notebook.cells), 1):
            past = f"offset={self._first} is past the end: {self._name} has {total}"
            raise ToolError(f"{past}. For the lines of its JSON, set raw=true.")
        cells = [CellText(number, cell, self._context.masking) for number, cell in enumerate(notebook.cells, 1)]
        cells = cells[self._first - 1 :]
        if args.search:
            cells = _matching_cells(cells, args.search)
        texts: list[str] = []
        images: list[Image] = []
        room = self._budget
        for cell in cells[: args.limit]:
            if args.outline:
                text = cell.outline()
            else:
                each = self._budget // 2 if args.limit == 1 else MAX_OUTPUT
                text, pictures = cell.shown(self._budget, each, MAX_IMAGES - len(images), _as_image)
            if (room := room - len(text)) < 0 and texts:
                break
            texts.append(spelled(text) + ("" if args.outline else "\n"))
            images += () if args.outline else pictures
        more = self._next_call(cells[len(texts)].number) if len(texts) < len(cells) else None
        shown = [{"cell": c.number, "type": c.kind, "source": spelled(c.source)} for c in cells[: len(texts)]]
        closing = f"{len(texts):,} of {total}{' match' if args.search and not more else ''}."
        return replace(self._listing(texts, closing, more, {"type": "notebook", "cells": shown}), images=tuple(images))

    def _page(self, window: Window, encoding: Encoding) -> Outcome:
        first, total = self._first, window.lines
        if not window.data and first > 1 and not window.skipped:
            has = plural(total, "line") if total is not None else "fewer lines"
            raise ToolError(f"offset={first} is past the end: {self._name} has {has}.")
        if window.skipped < self._args.byte_offset:
            raise ToolError(f"byte_offset is past the end: line {first} has {plural(window.skipped, 'byte')}.")
        masking, lead = self._context.masking, b""
        if masking and (length := min(window.skipped, MAX_NEEDLE)):
            lead = b"".join(self._files.pieces(self._path, length, [(first, window.skipped - length)]))
        page = page_of(window, lead, self._args.limit, self._budget, masking)
        lines, last = numbered(page.lines, first), first + len(page.lines) - 1
        clipped_lines = []
        for row, resume, end in page.clips:
            rest = {"path": self._name, "offset": first + row, "byte_offset": resume}
            clipped_lines.append(rest)
            lines[row] += f" [Line clipped. The rest: {call_text('read_file', rest)}]" + (end and f" ...{end}")
        more = self._next_call(last + 1) if page.more and (total is None or last < total) else None
        if window.skipped and clipped_lines:
            more = clipped_lines[0]
        whole = f"of {total}" if total is not None else f"of a file of {size(window.size)}"
        traits = [encoding.label] if encoding.bom else []
        if b"\r" in window.data and b"\r\n" in window.data:  # One byte is found twenty times faster than two.
            traits.append("CRLF line endings")
        content = page.content
        if not window.data.isascii() and content.count("\\x") > window.data.count(b"\\x"):
            traits.append("not UTF-8: other bytes are shown as \\xNN")
        closing = f"Lines {first}-{last} {whole}" if lines else "The file is empty"
        closing += f" ({'; '.join(traits)})." if traits else "."
        if more:
            closing += f" Next: {call_text('read_file', more)}"
        elif total is None:
            closing += " That is its end."
        data = {"type": "text", "content": content, "start_line": first, "end_line": last, "clipped": clipped_lines}
        data |= {"truncated": bool(more or clipped_lines), "next": more}
        return Outcome("\n".join([*lines, f"[{closing}]"]), data=data)

    def _outline(self, window: Window) -> Outcome:
        if window.size > MAX_SOURCE:
            raise ToolError(f"{self._name} is over {size(MAX_SOURCE)}, too large to outline. Use search.")
        source = window.data if window.last else self._files.text(self._path, 2 * MAX_SOURCE)[0].data
        source = self._context.masking.excerpt(source, 0, len(source))
        found = [definition for definition in outline(self._path, source) if definition.line >= self._first]
        rows = [(d.line, f"{d.line:6}\t{'  ' * d.depth}{d.heading}  [to line {d.end}]") for d in found]
        lines, more = self._fit(rows)
        closing = f"Outline of {plural(window.lines or 0, 'line')}." if found else "No classes or functions were found."
        data = {"type": "outline", "outline": [definition._asdict() for definition in found[: len(lines)]]}
        return self._listing(lines, closing, more, data)

    def _search(self, pattern: str) -> Outcome:
        query = Query(pattern, before=self._args.context_lines, after=self._args.context_lines)
        folder, name = os.path.split(self._path)
        findings = Searcher(self._context).search_files(query, folder, [name])
        count = findings.counts.get(name, 0)
        if count and name not in findings.listings:
            raise ToolError(f"{count:,} lines match, which is too many to hold. Use a narrower pattern, or grep.")
        onward = (hit for hit in hits_in(findings.listings.get(name, "")) if hit.number >= self._first)
        hits = list(islice(onward, min(self._args.limit, self._budget // 7) + 1))
        rows = []
        for index, (hit, text) in enumerate(zip(hits, clipped_lines(hits, self._path, self._context), strict=True)):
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
                return [text for _, text in rows[:index]], self._next_call(max(line, self._first + 1))
        return [text for _, text in rows], None

    def _listing(self, lines: list[str], closing: str, more: dict[str, Any] | None, data: dict[str, Any]) -> Outcome:
        closing += f" Next: {call_text('read_file', more)}" if more else ""
        return Outcome("\n".join([*lines, f"[{closing}]"]), data=data | {"truncated": bool(more), "next": more})

    def _next_call(self, line: int) -> dict[str, Any]:
        return {"path": self._name} | next_arguments(self._args, path=None, paths=None, byte_offset=None, offset=line)


def _matching_cells(cells: list[CellText], pattern: str) -> list[CellText]:
    import re2  # It is slow to load. Unlike `re`, it cannot be made to run for ever.

    options = re2.Options()
    options.log_errors = False
    try:
        regex = re2.compile(f"(?m){pattern}".encode(errors="replace"), options)
    except re2.error:
        raise ToolError("search is not a valid regex. Escape what is meant literally.") from None
    return [cell for cell in cells if regex.search(cell.searched().encode(errors="replace"))]


def _as_image(data: bytes) -> Image | None:
    media = _type_by_signature(data) or ""
    return Image(media, data) if media.startswith("image/") and len(data) <= MAX_IMAGE else None


def _type_by_signature(head: bytes) -> str | None:
    """The media type of a binary format that announces itself. Those under `image/` are ones that models can see."""
    found = _SIGNATURE.match(head)
    return _TYPES[found.lastindex - 1] if found and found.lastindex else None


def _binary_type(name: str, head: bytes) -> str:
    """The best name for a binary file's type. The extension refines a ZIP, but cannot make a file text."""
    signed, named = _type_by_signature(head), MimeTypes().guess_type(name)[0]
    if named and not named.startswith("text/") and signed in (None, "application/zip"):
        return named
    return signed or "application/octet-stream"
