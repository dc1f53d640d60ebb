"""Results as a program wants them: a command's streams whole, and exactly the file that it named."""

from __future__ import annotations

from base64 import b64decode
from typing import Literal, NamedTuple

from sandbox.model import Result, Status
from sandbox.pipeline.wording import with_notes
from sandbox.tools.output import KEEP

Name = Literal["stdout", "stderr"]
NAMES: tuple[Name, ...] = ("stdout", "stderr")


class Stream(NamedTuple):
    text: str
    """If it is not whole: its head and tail, around a note that says where the rest is."""
    size: int
    file: str | None

    @classmethod
    def of(cls, result: Result, name: Name) -> Stream:
        return cls(getattr(result, name), result.data.get(f"{name}_bytes", 0), result.data.get(f"{name}_file"))

    @property
    def whole(self) -> bool:
        return self.size <= KEEP

    def rest(self, most: int) -> dict[str, str] | None:
        """The arguments of the `read_file` that fetches all of it, if that is needed and at most `most` bytes."""
        return {"path": self.file, "encoding": "base64"} if self.file and KEEP < self.size <= most else None

    def completed(self, read: Result) -> Stream:
        if read.status is not Status.OK or read.data["size"] != self.size:
            return self
        return Stream(content(read).decode(errors="replace"), 0, None)


def content(read: Result) -> bytes:
    """The bytes that a base64 `read_file` gave."""
    return b64decode(read.data["content"])


def is_stand_in(read: Result) -> bool:
    """Whether `read_file` gave a look-alike for a missing file. That helps a model, but a program wants the error."""
    return "[No file has exactly that name." in read.output


def noted(text: str, result: Result) -> str:
    """The text, and after it how the sandbox may have shaped the result."""
    return with_notes(text, result.notes) + "\n" * bool(result.notes)
