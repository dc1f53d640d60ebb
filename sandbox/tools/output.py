"""A process's captured output as text for the model."""

import codecs

from sandbox.text import size
from sandbox.tools.runner import Captured

KEEP = 30_000
"""Bytes of each stream that a result holds."""

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def stream_text(stream: Captured) -> str:
    """The whole stream, or its head and tail around a note. No character is split at the cut."""
    cut = stream.size - len(stream.head) - len(stream.tail)
    if cut <= 0:
        return (stream.head + stream.tail).decode(errors="replace")
    head = codecs.getincrementaldecoder("utf-8")("replace").decode(stream.head)
    tail = stream.tail.lstrip(_CONTINUATION_BYTES).decode(errors="replace")
    where = f" The whole is in {stream.file}: use read_file or grep on it." if stream.file else ""
    return f"{head}\n[sandbox: {size(cut)} of {size(stream.size)} cut here.{where}]\n{tail}"
