"""A `Result` in the two forms that adapters need.

A model's API takes text and a few kinds of image. A framework that hands results to programs wants a command's output
whole, and the bytes of exactly the file that it named.
"""

from __future__ import annotations

from base64 import b64decode, b64encode
from dataclasses import dataclass
from typing import NamedTuple

from sandbox.model import Result, Status
from sandbox.pipeline.messages import with_notes
from sandbox.tools.bash import MAX_STREAM

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
"""An image of any other type makes an API refuse the whole conversation."""


@dataclass(frozen=True, slots=True)
class Picture:
    """An image in base64, as the APIs take it."""

    mime_type: str
    base64: str

    @property
    def url(self) -> str:
        return f"data:{self.mime_type};base64,{self.base64}"


def encodable(text: str) -> str:
    """Spell out lone surrogates, which file names and arguments may hold and UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def for_model(result: Result) -> tuple[str, list[Picture]]:
    """The text and the images to give a model. The text is never blank, which some APIs refuse."""
    text = result.output if result.output.strip() else f"{result.output}(no visible output)"
    pictures = []
    for image in result.images:
        if image.mime_type in _IMAGE_TYPES:
            pictures.append(Picture(image.mime_type, b64encode(image.data).decode()))
        else:
            text += f"\n[sandbox: An image of type {image.mime_type} is left out. Models take PNG, JPEG, GIF and WebP.]"
    return encodable(text), pictures


def with_status(result: Result) -> tuple[str, list[Picture]]:
    """As `for_model`, for an API that has no error flag: any status but `ok` is put before the text."""
    text, pictures = for_model(result)
    return text if result.status is Status.OK else f"[{result.status}]\n{text}", pictures


class OutputStream(NamedTuple):
    """A command's stdout or stderr. A result holds only the ends of a long one, and the rest is in a file."""

    text: str
    """If it is not whole: its head and tail, around a note that says where the rest is."""
    size: int
    file: str | None

    @property
    def whole(self) -> bool:
        return self.size <= MAX_STREAM

    def read_arguments(self, max_size: int) -> dict[str, str] | None:
        """The arguments of the `read_file` call that fetches all of it. None if it is whole, unsaved or too large."""
        return {"path": self.file, "encoding": "base64"} if self.file and MAX_STREAM < self.size <= max_size else None

    def completed(self, read: Result) -> OutputStream:
        """The whole stream, if that call fetched all of it. Otherwise the stream as it was."""
        if read.status is not Status.OK or read.data["size"] != self.size:
            return self
        return OutputStream(file_bytes(read).decode(errors="replace"), 0, None)


def output_streams(result: Result) -> list[OutputStream]:
    """The stdout and the stderr of a command that ran."""
    return [
        OutputStream(result.stdout, result.data.get("stdout_bytes", 0), result.data.get("stdout_file")),
        OutputStream(result.stderr, result.data.get("stderr_bytes", 0), result.data.get("stderr_file")),
    ]


def file_bytes(read: Result) -> bytes:
    """The bytes that a base64 `read_file` gave."""
    return b64decode(read.data["content"])


def is_look_alike(read: Result) -> bool:
    """Whether `read_file` gave a look-alike for a missing file. That helps a model, but a program wants the error."""
    return bool(read.data.get("look_alike"))


def followed_by_notes(text: str, result: Result) -> str:
    """The text, and after it the lines that say how the sandbox may have shaped the result."""
    return with_notes(text, result.notes) + "\n" if result.notes else text
