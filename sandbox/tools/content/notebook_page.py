"""A notebook's cells as the model reads them: sources whole, outputs as short text, and pictures as images."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from sandbox.model import Image
from sandbox.tools.content.notebook import joined
from sandbox.workspace.secrets.masking import Masking

MAX_OUTPUT = 2_000
"""Characters of one output among other cells."""

_TEXT_TYPES = ("text/markdown", "text/plain", "text/latex", "application/json", "text/html")
"""Of the forms in which one output is stored, the first of these is shown."""
_STYLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_OVERWRITTEN = re.compile(r"^[^\n]*\r(?=[^\r\n])", re.MULTILINE)
_INLINE_IMAGE = re.compile(r"(data:image/[\w.+-]+;base64,)[A-Za-z0-9+/=]{200,}")

ToImage = Callable[[bytes], Image | None]
"""The image that some bytes are, or None if they are none that a model can see."""


class CellText:
    """One cell, as text and images."""

    def __init__(self, number: int, cell: Mapping[str, Any], masking: Masking) -> None:
        self.number, self._cell, self._masking = number, cell, masking
        self.source = _INLINE_IMAGE.sub(r"\1[...]", joined(cell["source"]))
        self.kind = joined(cell["cell_type"])
        self._outputs = [each for each in _listed(cell.get("outputs")) if isinstance(each, dict)]

    def outline(self) -> str:
        first = self._masking.text(self.source).strip().partition("\n")[0][:120]
        raised = any(output.get("output_type") == "error" for output in self._outputs)
        return f"{self.number:6}\t{self.kind}: {first}" + ("  [raised an error]" if raised else "")

    def searched(self) -> str:
        return "\n".join([self.source, *filter(None, map(_output_text, self._outputs))])

    def shown(self, room: int, output_room: int, image_room: int, to_image: ToImage) -> tuple[str, list[Image]]:
        """In about `room` characters, of which one output may take `output_room`."""
        count = self._cell.get("execution_count")
        ran = "" if self.kind != "code" else f", run {count}" if isinstance(count, int) else ", not run"
        lines = [f"[Cell {self.number}: {self.kind}{ran}]", self._cut(self.source.removesuffix("\n"), room)]
        images: list[Image] = []
        room -= len(lines[-1])
        attachments = self._cell.get("attachments")
        attached = [{"data": data} for data in attachments.values()] if isinstance(attachments, dict) else []
        outputs = [*attached, *self._outputs]
        for index, output in enumerate(outputs):
            if room <= 0:
                lines.append(f"[{len(outputs) - index:,} more outputs are left out.]")
                break
            if image := next(filter(None, map(to_image, _pictures(output))), None):
                fits = len(images) < image_room
                images += [image] * fits
                text = "[Image]" if fits else f"[An image. To see it, read with offset={self.number}.]"
            elif body := _output_text(output):
                heading = "Error" if output.get("output_type") == "error" else "Output"
                text = f"[{heading}]\n{self._cut(body, min(room, output_room))}"
            else:
                text = f"[An output that is not shown: {', '.join(_forms(output)) or 'empty'}.]"
            lines.append(text)
            room -= len(text)
        return "\n".join(filter(None, lines)), images

    def _cut(self, text: str, most: int) -> str:
        if len(text) <= most:
            return text
        text, half = self._masking.text(text), max(most // 2, 1)
        if len(text) <= 2 * half:
            return text
        how = f"read with offset={self.number} and limit=1" if most <= MAX_OUTPUT else "read with raw=true"
        return f"{text[:half]}\n[{len(text) - 2 * half:,} characters are left out. For more, {how}.]\n{text[-half:]}"


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _forms(output: Mapping[str, Any]) -> dict[str, Any]:
    data = output.get("data")
    return data if isinstance(data, dict) else {}


def _pictures(output: Mapping[str, Any]) -> Iterator[bytes]:
    for media_type, content in _forms(output).items():
        if media_type.startswith("image/"):
            with suppress(ValueError):
                yield base64.b64decode(joined(content))


def _output_text(output: Mapping[str, Any]) -> str:
    """What a terminal would show in the end, since tracebacks are coloured and progress bars overwrite themselves."""
    forms = _forms(output)
    if "text" in output:
        text = joined(output["text"])
    elif output.get("output_type") == "error":
        text = "\n".join(map(str, _listed(output.get("traceback")))) or f"{output.get('ename')}: {output.get('evalue')}"
    elif form := next((name for name in _TEXT_TYPES if name in forms), None):
        text = json.dumps(forms[form], ensure_ascii=False) if form == "application/json" else joined(forms[form])
    else:
        return ""
    return _INLINE_IMAGE.sub(r"\1[...]", _OVERWRITTEN.sub("", _STYLE.sub("", text))).rstrip()
