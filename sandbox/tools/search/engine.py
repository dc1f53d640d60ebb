"""What ripgrep and its fallback both do. Paths here are relative to the folder that is searched."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from sandbox.tools.search.scope import Scope

WIDTH = 600
"""Characters of a line that an engine brings back at least."""


class Query(NamedTuple):
    pattern: str
    case_insensitive: bool = False
    literal: bool = False
    multiline: bool = False
    before: int = 0
    after: int = 0
    most: int | None = None
    """Matching lines of one file after which an engine may stop."""


@dataclass(slots=True)
class Findings:
    counts: dict[str, int] = field(default_factory=dict)
    """The number of matching lines in each file that has any."""
    listings: dict[str, str] = field(default_factory=dict)
    """Lines as `7:3:text` for a match at byte 3, and `8-text` for context. Missing if there were too many to hold."""
    binary: list[str] = field(default_factory=list)
    """Skipped, although they match."""
    unreadable: list[str] = field(default_factory=list)

    def add(self, other: Findings) -> None:
        self.counts |= other.counts
        self.listings |= other.listings
        self.binary += other.binary
        self.unreadable += other.unreadable


class Missing(Exception):
    """The lane lacks the engine's program."""


class Engine(Protocol):
    def list_files(
        self, scope: Scope, names: Sequence[str], depth: int | None, few: bool
    ) -> tuple[list[str], list[str]]:
        """The regular files whose own name fits one of `names`, if any are given, and the unreadable folders.

        `few` says that there is little to walk.
        """

    def search_folder(self, query: Query, scope: Scope, names: Sequence[str]) -> Findings: ...

    def search_files(self, query: Query, root: str, paths: Sequence[str]) -> Findings:
        """Search these as text, whatever they hold."""
