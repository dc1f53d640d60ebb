"""Jupyter notebooks of format 4: finding their cells in the JSON, and changing cells while every other byte stays.

Each program that saves notebooks has its own indentation, escaping and order of keys. Writing the whole file anew would
bury an edit in a diff of all of that, so an edit is spliced into the text.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from sandbox.errors import ToolError
from sandbox.text import plural
from sandbox.tools.content.replacement import AmbiguousMatch, Replaced, replace
from sandbox.workspace.secrets.masking import Masking

_Keys = Mapping[str, type | tuple[type, ...]]
_REQUIRED_AT_TOP: _Keys = {"metadata": dict, "nbformat_minor": int}
_REQUIRED: Mapping[str, _Keys] = {
    "code": {"metadata": dict, "outputs": list, "execution_count": (int, type(None))},
    "markdown": {"metadata": dict},
    "raw": {"metadata": dict},
}
_FIRST_MINOR_WITH_IDS = 5
_PUNCTUATION = re.compile(r"[\s,:]*")
_INDENT = re.compile(r"\r?\n[ \t]*")
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_DECODER = json.JSONDecoder()


class NotANotebook(ToolError):
    """The message says what is wrong with the text."""


class _Value(NamedTuple):
    """A JSON value, and where it stands in the text."""

    start: int
    end: int
    value: Any


def is_notebook(path: str) -> bool:
    return path.lower().endswith(".ipynb")


def joined(text: object) -> str:
    """A notebook stores text as one string, or as a list of lines."""
    return "".join(map(str, text)) if isinstance(text, list) else str(text)


def notebook_in(text: str) -> Notebook | None:
    try:
        return Notebook(text)
    except NotANotebook:
        return None


def require_valid(name: str, after: str, before: str = "", advice: str = "") -> None:
    """Raise `ToolError` if a change would leave no valid notebook. One that was incomplete before may stay so."""
    try:
        if (missing := Notebook(after).missing()) and not ((old := notebook_in(before)) and old.missing()):
            raise NotANotebook(missing)
    except NotANotebook as error:
        raise ToolError(f"{name} was not changed. That would be no valid notebook, as {error}.{advice}") from None


class Notebook:
    """A parsed notebook. Cells are numbered from 1, and each change gives the new text of the whole file."""

    def __init__(self, text: str) -> None:
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise NotANotebook(f"it is not valid JSON ({error})") from None
        if not isinstance(document, dict) or document.get("nbformat") != 4:
            raise NotANotebook("it has no `nbformat` of 4")
        if not isinstance(cells := document.get("cells"), list):
            raise NotANotebook("it has no list of `cells`")
        for number, cell in enumerate(cells, 1):
            if not isinstance(cell, dict) or joined(cell.get("cell_type")) not in _REQUIRED:
                raise NotANotebook(f"cell {number} has no `cell_type` of code, markdown or raw")
            if not isinstance(cell.get("source"), str | list):
                raise NotANotebook(f"cell {number} has no `source`")
        self.text, self._document = text, document
        self.cells: list[dict[str, Any]] = cells

    def missing(self) -> str:
        """The first key that the format demands and the notebook lacks, in words. Reading and editing need none."""
        cells = ((f"cell {n}", cell, _REQUIRED[joined(cell["cell_type"])]) for n, cell in enumerate(self.cells, 1))
        for name, part, required in [("it", self._document, _REQUIRED_AT_TOP), *cells]:
            for key, kind in required.items():
                if not isinstance(part.get(key, NotImplemented), kind):
                    return f"{name} has no valid `{key}`"
        return ""

    def source(self, number: int) -> str:
        if not 1 <= number <= len(self.cells):
            raise ToolError(f"There is no cell {number}: the notebook has {plural(len(self.cells), 'cell')}.")
        return joined(self.cells[number - 1]["source"])

    def replace(
        self, old: str, new: str, masking: Masking, *, cell: int | None, replace_all: bool, fuzzy: bool
    ) -> Replaced:
        """Replace text in the sources of cells. Text that stands only in the rest of the JSON is replaced there."""
        numbers = range(1, len(self.cells) + 1) if cell is None else [cell]
        exact = [number for number in numbers if old and old in self.source(number)]
        if cell is None and not exact and (not old or old in self.text):
            return replace(self.text, old, new, masking, replace_all=replace_all, fuzzy=False)
        found: dict[int, Replaced] = {}
        for number in exact or numbers:
            try:
                found[number] = replace(self.source(number), old, new, masking, replace_all=replace_all, fuzzy=fuzzy)
            except ToolError as error:
                if exact or cell is not None or isinstance(error, AmbiguousMatch) or old == new:
                    error.args = (f"In cell {number}: {error}",)
                    raise
        if not found:
            raise ToolError("old_string is in no cell. Quote one cell's source, without its heading or its outputs.")
        places = sum(each.places for each in found.values())
        if len(found) > 1 and not (exact and replace_all):
            cells = ", ".join(map(str, list(found)[:20]))
            raise AmbiguousMatch(f"old_string matches in cells {cells}. Give `cell`, or set replace_all.", places)
        text = self.with_sources({number: each.text for number, each in found.items()})
        return Replaced(text, places, next(iter(found.values())).inexact)

    def with_sources(self, sources: Mapping[int, str]) -> str:
        _, cells = self._cell_values()
        pieces: list[str] = []
        at = 0
        for number in sorted(sources):
            self.source(number)
            old = _member(self.text, cells[number - 1].start, "source")
            new = sources[number] if isinstance(old.value, str) else _LINE.findall(sources[number])
            pieces += self.text[at : old.start], self._spelled(new, old.start)
            at = old.end
        return "".join([*pieces, self.text[at:]])

    def with_new_cell(self, after: int, kind: str, source: str) -> str:
        if after:
            self.source(after)
        cell: dict[str, Any] = {"cell_type": kind, "metadata": {}, "source": _LINE.findall(source)}
        if kind == "code":
            cell |= {"execution_count": None, "outputs": []}
        minor = self._document.get("nbformat_minor")
        if isinstance(minor, int) and minor >= _FIRST_MINOR_WITH_IDS:
            # A pending request is bound to the exact edit, so the same edit must give the same id again.
            cell["id"] = hashlib.sha256(ascii((self.text, after, source)).encode()).hexdigest()[:8]
        cell = dict(sorted(cell.items()))
        (whole, cells), text = self._cell_values(), self.text
        if not cells:
            return text[: whole.start] + self._spelled([cell], whole.start) + text[whole.end :]
        gap, spelled = text[whole.start + 1 : cells[0].start], self._spelled(cell, cells[0].start)
        if not after:
            return f"{text[: cells[0].start]}{spelled},{gap}{text[cells[0].start :]}"
        return f"{text[: cells[after - 1].end]},{gap}{spelled}{text[cells[after - 1].end :]}"

    def without_cell(self, number: int) -> str:
        self.source(number)
        whole, cells = self._cell_values()
        if len(cells) == 1:
            start, end = whole.start + 1, whole.end - 1
        elif number == 1:
            start, end = cells[0].start, cells[1].start
        else:
            start, end = cells[number - 2].end, cells[number - 1].end
        return self.text[:start] + self.text[end:]

    def _cell_values(self) -> tuple[_Value, list[_Value]]:
        whole = _member(self.text, self.text.index("{"), "cells")
        return whole, list(_values(self.text, whole.start))

    def _spelled(self, value: object, at: int) -> str:
        """JSON for a value that is to stand at a place, with the file's own indentation, line endings and escapes."""
        text = self.text
        escaped = text.isascii() and "\\u" in text.replace("\\\\", "").replace("\\u001b", "")
        first = _INDENT.match(text, text.index("{") + 1)
        if not first:
            return json.dumps(value, ensure_ascii=escaped)
        unit = first[0].lstrip("\r\n")
        margin = _INDENT.match(text, text.rindex("\n", 0, at))
        assert margin
        newline = first[0].removesuffix(unit) + margin[0][1:]
        return json.dumps(value, ensure_ascii=escaped, indent=unit).replace("\n", newline)


def _values(text: str, start: int) -> Iterator[_Value]:
    """The items of the array at `start` of valid JSON. For an object, its keys and values by turns."""
    at = start + 1
    while (gap := _PUNCTUATION.match(text, at)) and text[gap.end()] not in "]}":
        value, at = _DECODER.raw_decode(text, gap.end())
        yield _Value(gap.end(), at, value)


def _member(text: str, start: int, name: str) -> _Value:
    """The value of a key of the object at `start`. Of a repeated key the last counts, as it does for every reader."""
    values = _values(text, start)
    return [value for key, value in zip(values, values, strict=True) if key.value == name][-1]
