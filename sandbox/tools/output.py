"""A process's captured output as text for the model."""

from sandbox.model import Captured
from sandbox.text import size

KEEP = 30_000
"""Bytes of each stream that a result holds."""


def stream_text(stream: Captured) -> str:
    """The whole stream, or its head and tail around a note."""
    cut = stream.size - len(stream.head) - len(stream.tail)
    if cut <= 0:
        return (stream.head + stream.tail).decode(errors="replace")
    head = stream.head.decode(errors="replace")
    tail = stream.tail.decode(errors="replace")
    what = f"The first {size(stream.saved)} are" if 0 < stream.saved < stream.size else "The whole is"
    where = f" {what} in {stream.file}: use read_file or grep on it." if stream.file else ""
    return f"{head}\n[sandbox: {size(cut)} of {size(stream.size)} cut here.{where}]\n{tail}"
