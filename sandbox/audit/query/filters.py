"""Which calls a reader wants, as SQL over the `calls` table, and reading the times that people type for that."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from fnmatch import fnmatchcase

from sandbox.audit.database import INTERRUPTED, OPEN, RUNNING, storable
from sandbox.audit.query.audited_call import INVALID
from sandbox.errors import AuditError


@dataclass(frozen=True, slots=True)
class Filter:
    """A call must meet every field that is set, and any one value within a field."""

    since: datetime | None = None
    until: datetime | None = None
    tools: tuple[str, ...] = ()
    actions: tuple[str, ...] = ()
    statuses: tuple[str, ...] = ()
    runs: tuple[str, ...] = ()
    agents: tuple[str, ...] = ()
    path: str = ""
    """A file, folder or glob, relative to the workspace."""
    text: str = ""
    """Looked for in the arguments and the rule, whatever the case."""
    id: str = ""
    """The start of a call's id."""
    asked: bool = False

    def sql(self) -> tuple[str, list[object]]:
        """Running and interrupted are one status in the table, so the caller still has to tell those apart."""
        tests: list[tuple[str, *tuple[object, ...]]] = [("asked" if self.asked else "1",)]
        if self.since:
            tests.append(("time >= ?", self.since.timestamp()))
        if self.until:
            # Times are shown rounded to a microsecond, and a call is not before the time that it is shown with.
            tests.append(("time < ?", self.until.timestamp() - 1e-6))
        for column, values in (
            ("status", [OPEN if status in (RUNNING, INTERRUPTED) else status for status in self.statuses]),
            ("tool", self.tools),
            ("action", ["" if action == INVALID else action for action in self.actions]),
            ("run", self.runs),
            ("agent", self.agents),
        ):
            if values:
                tests.append((f"{column} IN ({','.join('?' * len(values))})", *map(storable, values)))
        if self.id:
            tests.append(("id GLOB ?", _glob_escaped(self.id) + "*"))
        if self.text:
            tests.append(("instr(text, ?)", storable(self.text.casefold())))
        if self.path:
            tests.append(_path_test(storable(self.path)))
        return " AND ".join(test[0] for test in tests), [value for test in tests for value in test[1:]]


EVERYTHING = Filter()


def has_path(paths: str, wanted: str) -> bool:
    """Whether the column `paths` has a match. As in .gitignore, a name without a slash matches at any depth."""
    patterns = [_glob_escaped(wanted) + "/*", wanted + "/*"]
    if "/" not in wanted:
        patterns += [f"*/{pattern}" for pattern in patterns]
    return any(fnmatchcase(path, pattern) for path in paths.split("\n")[1:] for pattern in patterns)


def names_path(command: str, wanted: str) -> bool:
    """Whether a command has the path as a whole word."""
    return bool(re.search(rf"(?<![\w.-]){re.escape(wanted)}(?![\w.-])", command))


def _path_test(wanted: str) -> tuple[str, *tuple[object, ...]]:
    """Each `instr` spares most rows the call into Python."""
    if wanted == ".":
        return ("paths != ''",)
    longest = max(re.split(r"[*?]|\[.*?\]", wanted), key=len)
    return (
        "(paths != '' AND instr(paths, ?) AND has_path(paths, ?)"
        " OR tool = 'bash' AND instr(text, ?) AND names_path(text, ?))",
        longest,
        wanted,
        wanted.casefold(),
        wanted.casefold(),
    )


def _glob_escaped(text: str) -> str:
    return re.sub(r"[*?[]", r"[\g<0>]", storable(text))


_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "y": 365 * 86400}
_DAYS_BACK = {"today": 0, "yesterday": 1}
_SPAN = re.compile(r"(\d+(?:\.\d+)?) ?([smhdwy])")


def parse_time(text: str, end: bool = False) -> datetime:
    """A span such as `2h` counts back from now. A whole day or month stands for its start, or with `end` its end."""
    text = text.strip()
    with suppress(ValueError, OverflowError):
        if re.fullmatch(f"(?:{_SPAN.pattern} ?)+", text):
            back = sum(float(count) * _UNITS[unit] for count, unit in _SPAN.findall(text))
            return datetime.now().astimezone() - timedelta(seconds=back)
        found, period = _usual_time(text) or _time_in_words(text)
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


def _usual_time(text: str) -> tuple[datetime, str] | None:
    """The usual forms are spared a parser that takes longer to load than the query takes to run."""
    if text.lower() in _DAYS_BACK:
        return datetime.now() - timedelta(days=_DAYS_BACK[text.lower()]), "day"
    with suppress(ValueError):
        return datetime.fromisoformat(text), "day" if len(text) <= 10 else "time"
    return None


def _time_in_words(text: str) -> tuple[datetime, str]:
    from dateparser.date import DateDataParser

    if re.fullmatch(r"\d{1,3}", text):
        raise ValueError("a number without its unit")
    parser = DateDataParser(["en"], settings={"PREFER_DATES_FROM": "past", "RETURN_TIME_AS_PERIOD": True})
    found = parser.get_date_data(re.sub(r"(?i)^last (?=\w+day)", "", text))
    if found.date_obj is None:
        raise ValueError("not a time")
    counted_back = re.search(r"(?i)\b(ago|now|(?:sec|min|hour|day|week|month|year)\w*)$", text)
    return found.date_obj, "time" if counted_back or found.period not in ("day", "month", "year") else found.period
