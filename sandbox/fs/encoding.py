"""Bytes to text and back, with nothing lost. A BOM names the encoding; without one it is UTF-8."""

from __future__ import annotations

import codecs
import re
from typing import NamedTuple

from sandbox.errors import ToolError

_BOMS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
STRAIGHT_QUOTES = str.maketrans("‘’“”", "''\"\"")
_RAW = re.compile("[\udc80-\udcff]")
_SPELLED = re.compile(r"\\x([89a-f][0-9a-f])")


class Encoding(NamedTuple):
    bom: bytes = b""
    codec: str = "utf-8"

    @property
    def wide(self) -> bool:
        return self.codec != "utf-8"

    @property
    def label(self) -> str:
        return self.codec.upper() if self.wide else "UTF-8 with a BOM" if self.bom else "UTF-8"

    def decode(self, data: bytes) -> str:
        """In UTF-8, a byte that is not valid becomes a lone surrogate, which `encode` turns back."""
        try:
            return data[len(self.bom) :].decode(self.codec, self._errors)
        except UnicodeError as error:
            raise ToolError(f"The file starts as {self.label} but is not valid as that ({error}). Use bash.") from None

    def encode(self, text: str) -> bytes:
        try:
            return self.bom + text.encode(self.codec, self._errors)
        except UnicodeError:
            raise ToolError("The new text holds half of a surrogate pair, which is no character.") from None

    @property
    def _errors(self) -> str:
        return "surrogatepass" if self.wide else "surrogateescape"


UTF8 = Encoding()


def encoding_of(head: bytes) -> Encoding:
    return next((Encoding(bom, codec) for bom, codec in _BOMS if head.startswith(bom)), UTF8)


def readable(data: bytes) -> str:
    """UTF-8 as the model sees it: a byte that is not valid is spelled `\\xe9`."""
    return data.decode(errors="backslashreplace")


def spelled(text: str) -> str:
    """Decoded text as the model sees it."""
    return _RAW.sub(lambda raw: f"\\x{ord(raw[0]) & 0xFF:02x}", text).encode(errors="replace").decode()


def is_legacy(text: str) -> bool:
    """Whether decoded text holds bytes that are not UTF-8."""
    return not text.isascii() and _RAW.search(text) is not None


def unspelled(quoted: str, text: str) -> str:
    """Turn each `\\xe9` that the model copied from a reading of `text` back into its byte."""
    raw = {}
    for digits in set(_SPELLED.findall(quoted)):
        byte = chr(0xDC00 + int(digits, 16))
        if byte in text and f"\\x{digits}" not in text:
            raw[digits] = byte
    return _SPELLED.sub(lambda escape: raw.get(escape[1], escape[0]), quoted)


def refuse_mixing(new: str, text: str) -> None:
    """We do not know a legacy file's encoding, so we cannot write a character into it that is not ASCII."""
    if new.isascii() or not is_legacy(text):
        return
    if foreign := sorted(char for char in set(new) if not char.isascii() and char not in text):
        raise ToolError(
            f"The file is not UTF-8, so writing {spelled(foreign[0])!r} as UTF-8 would mix two encodings. "
            "Keep the new text to ASCII, or first convert the file with iconv."
        )
