"""What kind of file starts with these bytes."""

import re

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


def signed_type(head: bytes) -> str | None:
    """The media type of a binary format that announces itself. Those under `image/` are ones that models can see."""
    found = _SIGNATURE.match(head)
    return _TYPES[found.lastindex - 1] if found and found.lastindex else None


def binary_type(name: str, head: bytes) -> str:
    """The best name for a binary file's type. The extension refines a ZIP, but cannot make a file text."""
    from mimetypes import MimeTypes

    signed, named = signed_type(head), MimeTypes().guess_type(name)[0]
    if named and not named.startswith("text/") and signed in (None, "application/zip"):
        return named
    return signed or "application/octet-stream"
