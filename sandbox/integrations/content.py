"""A result as the text and images that a model's API will take."""

from __future__ import annotations

from base64 import b64encode
from dataclasses import dataclass

from sandbox.model import Result, Status

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
"""Any other makes an API refuse the whole conversation."""


@dataclass(frozen=True, slots=True)
class Picture:
    mime_type: str
    base64: str

    @property
    def url(self) -> str:
        return f"data:{self.mime_type};base64,{self.base64}"


def encodable(text: str) -> str:
    """Spell out lone surrogates, which file names and arguments may hold and UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def for_model(result: Result) -> tuple[str, list[Picture]]:
    """The text is never blank, which some APIs refuse."""
    text = result.output if result.output.strip() else f"{result.output}(no visible output)"
    pictures = []
    for image in result.images:
        if image.mime_type in _IMAGE_TYPES:
            pictures.append(Picture(image.mime_type, b64encode(image.data).decode()))
        else:
            text += f"\n[sandbox: An image of type {image.mime_type} is left out. Models take PNG, JPEG, GIF and WebP.]"
    return encodable(text), pictures


def with_status(result: Result) -> tuple[str, list[Picture]]:
    """For an API that has no error flag: any status but `ok` leads the text."""
    text, pictures = for_model(result)
    return text if result.status is Status.OK else f"[{result.status}]\n{text}", pictures
