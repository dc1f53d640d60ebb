"""Make an agent's text fit to store: secrets out, size bounded."""

import hashlib
import math
import re
import string
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

MARK = "[redacted]"

COMMAND = 64 << 10
ARGUMENT = 4 << 10
ARGUMENTS = 32 << 10
"""Characters kept of a command, of any other string, and of all those others together."""
_VALUES = 500
_DEPTH = 12
_MARGIN = 1024
"""How far past a cut we look for a secret that lies across it."""
_REMEMBERED = 32

# Every secret that the patterns know comes with one of these words, or has a long run of token characters.
_CUES = re.compile(
    b"pass|pwd|secret|token|key|credential|auth|bearer|cookie|://|sig|"
    b"curl|mysql|mariadb|login|redis-cli|identified|xox|xapp"
)
_TOKEN_CHARACTERS = (string.ascii_letters + string.digits + "_+-").encode()
_SHAPE = bytes(ord("x") if byte in _TOKEN_CHARACTERS else ord(" ") for byte in range(256))
_LONG_RUN = b"x" * 20
_SECRET_NAME = re.compile(
    r"(?i)(?:pass(?:word|wd|phrase)|pwd|secret|token|credentials?|authorization|cookie"
    r"|(?:api|access|secret|private)[_-]?key)$"
)


def fingerprint(text: str) -> dict[str, Any]:
    """The size and SHA-256 of the text as UTF-8, without a second copy of it in memory."""
    digest, size = hashlib.sha256(), 0
    for start in range(0, len(text), 1 << 18):
        chunk = _bytes(text[start : start + (1 << 18)])
        digest.update(chunk)
        size += len(chunk)
    return {"bytes": size, "sha256": digest.hexdigest()}


class Redactor:
    """Serves one call. A secret seen once is also taken out where it turns up later with nothing to give it away."""

    __slots__ = ("_known", "_mask_values", "_room", "_values", "cut")

    def __init__(self, mask_values: Callable[[str], str] = str) -> None:
        """`mask_values` first takes out the secrets that are known by value."""
        self._known: list[str] = []
        self._mask_values = mask_values

    def text(self, text: str, limit: int = 1024) -> str:
        """At most about `limit` characters: the whole, or its head and tail."""
        text = self._mask_values(text)
        if len(text) <= limit:
            return self._mask(text, _spans_of_short(text) if len(text) <= 256 else _spans(text), 0, len(text))
        keep = limit // 2
        front, back = text[: keep + _MARGIN], text[-(keep + _MARGIN) :]
        head = self._mask(front, _spans(front), 0, keep)
        tail = self._mask(back, _spans(back), len(back) - keep, len(back))
        return f"{head}\n[{len(text) - 2 * keep:,} characters cut]\n{tail}"

    def arguments(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """Afterwards `cut` has the size and hash of each string that was not kept whole."""
        self.cut: dict[str, Any] = {}
        self._room, self._values = ARGUMENTS, _VALUES
        kept = self._object(args, "", 0)
        if self._known:
            kept = self._forget(kept)
        return kept

    def _object(self, value: Mapping[Any, Any], place: str, depth: int) -> dict[str, Any]:
        kept: dict[str, Any] = {}
        for key, item in value.items():
            if (self._values <= 0 and depth) or len(kept) >= _VALUES:
                kept["..."] = f"[{len(value) - len(kept):,} more cut]"
                break
            name = self.text(str(key), 128)
            if _names_a_secret(name) and isinstance(item, str | int) and not isinstance(item, bool) and item != "":
                self._remember(str(item))
                kept[name] = MARK
            else:
                kept[name] = self._value(item, f"{place}.{name}" if place else name, depth + 1)
        return kept

    def _value(self, value: object, place: str, depth: int) -> Any:
        self._values -= 1
        if isinstance(value, str):
            limit = COMMAND if place == "command" else ARGUMENT if place in ("path", "cwd") else self._share(value)
            if len(value) > limit:
                self.cut[place] = fingerprint(value)
            return self.text(value, limit)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int):
            return int(value) if value.bit_length() < 64 else f"[a number of {value.bit_length():,} bits]"
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else str(value)
        if depth > _DEPTH:
            return "[nested too deeply, cut]"
        if isinstance(value, Mapping):
            return self._object(value, place, depth)
        if isinstance(value, list | tuple):
            kept: list[Any] = []
            for item in value:
                if self._values <= 0:
                    return [*kept, f"[{len(value) - len(kept):,} more cut]"]
                kept.append(self._value(item, f"{place}.{len(kept)}", depth + 1))
            return kept
        return f"[{type(value).__name__}]"

    def _share(self, value: str) -> int:
        limit = max(64, min(ARGUMENT, self._room))
        self._room -= min(len(value), limit)
        return limit

    def _forget(self, value: Any) -> Any:
        """A second look at what was kept before a later argument showed it to be secret."""
        if isinstance(value, dict):
            return {key: self._forget(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._forget(item) for item in value]
        return self._mask(value, (), 0, len(value)) if isinstance(value, str) else value

    def _remember(self, secret: str) -> None:
        if 6 <= len(secret) <= _MARGIN and len(self._known) < _REMEMBERED and secret not in self._known:
            self._known.append(secret)

    def _mask(self, text: str, spans: tuple[tuple[int, int], ...], start: int, stop: int) -> str:
        """`text[start:stop]`, with a mark for each stretch of secrets that reaches into it."""
        if not spans and not self._known:
            return text[start:stop]
        for begin, end in islice(spans, _REMEMBERED):
            self._remember(text[begin:end])
        places = [*spans, *(match.span() for secret in self._known for match in re.finditer(re.escape(secret), text))]
        pieces: list[str] = []
        for begin, end in sorted(places):
            if begin < stop and end > start:
                if begin > start or not pieces:
                    pieces += text[start:begin], MARK
                start = end
        return "".join(pieces) + text[start:stop]


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _spans(text: str) -> tuple[tuple[int, int], ...]:
    data = text.encode("ascii", "replace")  # one byte a character, so that places in it are places in the text
    long_run = _LONG_RUN in data.translate(_SHAPE)
    if not long_run and not _CUES.search(data.lower()):
        return ()
    from sandbox.audit.patterns import matcher

    return tuple(matcher(long_run).spans(data))


_spans_of_short = lru_cache(maxsize=2048)(_spans)


@lru_cache(maxsize=256)
def _names_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))
