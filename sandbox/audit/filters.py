"""Which calls a reader wants, as SQL over the `calls` table."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase

from sandbox.audit.entry import INTERRUPTED, RUNNING
from sandbox.audit.store import OPEN, storable

INVALID = "invalid"
"""Stands for the action of a call that got no verdict."""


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
            tests.append(("time < ?", self.until.timestamp()))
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
            tests.append(("id GLOB ?", _literal(self.id) + "*"))
        if self.text:
            tests.append(("instr(text, ?)", storable(self.text.casefold())))
        if self.path:
            tests.append(_path_test(storable(self.path)))
        return " AND ".join(test[0] for test in tests), [value for test in tests for value in test[1:]]


EVERYTHING = Filter()


def has_path(paths: str, wanted: str) -> bool:
    """As in .gitignore, a name without a slash matches at any depth."""
    patterns = [_literal(wanted) + "/*", wanted + "/*"]
    if "/" not in wanted:
        patterns += [f"*/{pattern}" for pattern in patterns]
    return any(fnmatchcase(path, pattern) for path in paths.split("\n")[1:] for pattern in patterns)


def names_path(command: str, wanted: str) -> bool:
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


def _literal(text: str) -> str:
    return re.sub(r"[*?[]", r"[\g<0>]", storable(text))
