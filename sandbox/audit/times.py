"""Times as people type them."""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta

from sandbox.errors import AuditError

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "y": 365 * 86400}
_DAYS_BACK = {"today": 0, "yesterday": 1}
_SPAN = re.compile(r"(\d+(?:\.\d+)?) ?([smhdwy])")


def moment(text: str, end: bool = False) -> datetime:
    """A span such as `2h` counts back from now. A whole day or month stands for its start, or with `end` its end."""
    text = text.strip()
    with suppress(ValueError, OverflowError):
        if re.fullmatch(f"(?:{_SPAN.pattern} ?)+", text):
            back = sum(float(count) * _UNITS[unit] for count, unit in _SPAN.findall(text))
            return datetime.now().astimezone() - timedelta(seconds=back)
        found, period = _common(text) or _in_words(text)
        if period != "time":
            day = found.date()
            if period == "day":
                day += timedelta(days=end)
            elif period == "month":
                day = (day.replace(day=1) + timedelta(days=31 * end)).replace(day=1)
            else:
                day = date(day.year + end, 1, 1)
            found = datetime.combine(day, time(), found.tzinfo)
        return found.astimezone()
    raise AuditError(f"Cannot read {text[:100]!r} as a time. Try 2h, 3d, yesterday, 'Dec 24' or '2026-12-24 18:00'.")


def _common(text: str) -> tuple[datetime, str] | None:
    """The usual forms are spared a parser that takes longer to load than the query takes to run."""
    if text.lower() in _DAYS_BACK:
        return datetime.now() - timedelta(days=_DAYS_BACK[text.lower()]), "day"
    with suppress(ValueError):
        return datetime.fromisoformat(text), "day" if len(text) <= 10 else "time"
    return None


def _in_words(text: str) -> tuple[datetime, str]:
    from dateparser.date import DateDataParser

    if re.fullmatch(r"\d{1,3}", text):
        raise ValueError("a number without its unit")
    parser = DateDataParser(["en"], settings={"PREFER_DATES_FROM": "past", "RETURN_TIME_AS_PERIOD": True})
    found = parser.get_date_data(re.sub(r"(?i)^last (?=\w+day)", "", text))
    if found.date_obj is None:
        raise ValueError("not a time")
    counted_back = re.search(r"(?i)\b(ago|now|(?:sec|min|hour|day|week|month|year)\w*)$", text)
    return found.date_obj, "time" if counted_back or found.period not in ("day", "month", "year") else found.period
