"""Text for people: nothing that an agent wrote may act on a terminal."""

import re
from collections.abc import Iterable

_SUSPECT = re.compile(r"[^\x20-\x7e\n\t]")
_BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0d\uffa0\U000e0100-\U000e01ef]"
)
"""Letters and marks that count as printable, and show nothing. The two selectors that emoji need are not among them."""


def visible(text: str, *, one_line: bool = False) -> str:
    """Spell out control characters, escape sequences, bidirectional marks and undecodable bytes."""
    shown = _SUSPECT.sub(_spell, text)
    return shown.replace("\n", "\\n").replace("\t", "\\t") if one_line else shown


def _spell(match: re.Match[str]) -> str:
    character = match[0]
    shows = character.isprintable() and not _BLANK.match(character)
    return character if shows else character.encode("unicode_escape").decode()


def size(count: float) -> str:
    """A number of bytes as people say it."""
    if count < 1024:
        return plural(round(count), "byte").replace(",", "")
    for unit in ("KiB", "MiB", "GiB"):
        count /= 1024
        if count < 1024 or unit == "GiB":
            break
    return f"{count:.1f}".removesuffix(".0") + f" {unit}"


def shortened(text: str, most: int) -> str:
    """The first `most` characters, and an ellipsis if there were more."""
    return text if len(text) <= most else text[:most] + "..."


def first_few(names: Iterable[str], most: int = 5) -> str:
    """A list for a message, such as `a, b and 3 more`, on one line."""
    every = list(names)
    shown = ", ".join(visible(name, one_line=True) for name in every[:most])
    return f"{shown} and {len(every) - most:,} more" if len(every) > most else shown


def plural(count: int, noun: str, nouns: str = "") -> str:
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"
