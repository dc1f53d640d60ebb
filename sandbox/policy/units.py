"""Durations and sizes as people write them."""

import re

_SECONDS = {
    name: seconds
    for seconds, names in (
        (0.001, "ms"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
    )
    for name in names.split()
}
_BYTES = {"b": 1} | {
    letter + suffix: (1000 if suffix == "b" else 1024) ** power
    for power, letter in enumerate("kmgt", 1)
    for suffix in ("", "i", "ib", "b")
}
_AMOUNT = r"([0-9]{1,15}(?:\.[0-9]{1,15})?) *([a-z]*) *"
_SMALLEST_SIZE = 1 << 10


def seconds(value: object) -> float:
    """`90`, `90s`, `10m` or `1h30m`."""
    text = str(value).strip().lower()
    if re.fullmatch(r"[0-9]{1,15}(\.[0-9]+)?", text):
        text += "s"
    amounts = re.findall(_AMOUNT, text)
    if not amounts or re.sub(_AMOUNT, "", text) or any(unit not in _SECONDS for _, unit in amounts):
        raise ValueError("expected a duration, such as 90s, 10m or 2h")
    total = sum(float(number) * _SECONDS[unit] for number, unit in amounts)
    if total == 0:
        raise ValueError("a duration must be more than zero")
    return total


def byte_count(value: object) -> int:
    """`2GiB` and `2G` count in powers of 1024, and `2GB` in powers of 1000."""
    found = re.fullmatch(_AMOUNT, str(value).strip().lower())
    if not found or (found[2] or "b") not in _BYTES:
        raise ValueError("expected a size, such as 512MiB or 2GiB")
    count = int(float(found[1]) * _BYTES[found[2] or "b"])
    if count < _SMALLEST_SIZE:
        raise ValueError(f"that is only {count} bytes. Give a unit, as in 512MiB or 2GiB")
    return count


def duration_text(count: float) -> str:
    for unit in "dhms":
        if count % _SECONDS[unit] == 0:
            return f"{count / _SECONDS[unit]:.0f}{unit}"
    return f"{count:.6f}".rstrip("0") + "s"


def size_text(count: int) -> str:
    for unit in ("GiB", "MiB", "KiB"):
        if count % _BYTES[unit.lower()] == 0:
            return f"{count // _BYTES[unit.lower()]}{unit}"
    return str(count)
