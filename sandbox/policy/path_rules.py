"""Which `read` or `edit` rule, if any, speaks for a path."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from sandbox.model import Action
from sandbox.pathnames import within
from sandbox.policy.entries import Entry
from sandbox.policy.paths import PathIndex, Pattern, composed, parse_pattern

_TOOLCHAIN = re.compile(
    r"/(?:usr|bin|sbin|lib|lib32|lib64|libx32|nix/store|gnu/store|etc/alternatives|etc/ssl/certs)(?:/|\Z)"
)
_IN_DEPENDENCY = re.compile(
    r"/(?:node_modules|bower_components|site-packages|dist-packages|vendor|Pods|gems|pkg/mod|registry/src"
    r"|\.yarn/unplugged|\.cache/uv|\.terraform/modules|lib/python3[.0-9]*t?|target/(?:[^/]+/)?(?:debug|release))/[^/]+/"
)


def in_toolchain(path: str) -> bool:
    """Whether a path is among the system's programs, libraries and headers, which every lane has."""
    return _TOOLCHAIN.match(path) is not None


class PathMatcher(NamedTuple):
    entry: Entry
    patterns: tuple[Pattern, ...]
    spared: tuple[Pattern, ...]

    @classmethod
    def of(cls, entry: Entry, workspace: str, home: str, exempt: tuple[str, ...] = ()) -> PathMatcher:
        tightens = entry.action is not Action.ALLOW
        patterns = parse_pattern(entry.rule.pattern, workspace, home, anywhere=tightens)
        spared = entry.rule.except_
        if entry.shipped and tightens:
            spared += exempt
            # A workspace inside a folder such as ~/.claude is not thereby hidden or protected whole.
            patterns = tuple(p for p in patterns if p.glob.strip("/") or not within(workspace, p.base))
        return cls(entry, patterns, tuple(p for t in spared for p in parse_pattern(t, workspace, home, anywhere=True)))

    def matches(self, path: str, folder: bool, whole: bool = False) -> bool:
        """With `whole`, a folder matches only if nothing below it may be spared."""
        for pattern in self.patterns:
            if pattern.matches(path, folder):
                break
        else:
            return False
        if any(pattern.matches(path, folder) for pattern in self.spared):
            return False
        return not (whole and folder and any(pattern.may_match_below(path) for pattern in self.spared))


class PathRules:
    """The rules of one kind, strictest first."""

    def __init__(self, entries: Iterable[Entry], workspace: str, home: str, exempt: tuple[str, ...] = ()) -> None:
        self._workspace = composed(workspace)
        self.matchers = tuple(PathMatcher.of(entry, workspace, home, exempt) for entry in entries)
        self._index = PathIndex((matcher.patterns, matcher) for matcher in self.matchers)

    def may_match(self, path: str) -> bool:
        return bool(self._index.candidates(composed(path)))

    def find(
        self,
        path: str,
        folder: bool = False,
        *,
        whole: bool = False,
        tracked: Callable[[str], bool] | None = None,
        default: Action = Action.ASK,
    ) -> Entry | None:
        """The strictest rule that matches and may take the place of `default`. Shipped ones spare what is `tracked`."""
        subject = composed(path)
        for matcher in self._index.candidates(subject):
            entry = matcher.entry
            if not matcher.matches(subject, folder, whole) or not entry.decides(default):
                continue
            if entry.action is Action.ALLOW:
                if "/.git/" in subject[len(self._workspace) :] + "/" and ".git" not in entry.rule.pattern.split("/"):
                    continue
            elif entry.shipped and (self.is_foreign(subject) or (tracked and tracked(path))):
                continue
            return entry
        return None

    def is_foreign(self, path: str) -> bool:
        """Whether a file came with a dependency. Its keys are fixtures and its editor settings are never opened."""
        if not within(path, self._workspace):
            return in_toolchain(path) or _IN_DEPENDENCY.search(path) is not None
        start = len(self._workspace)
        return _IN_DEPENDENCY.search(path, start) is not None and "/.git/" not in path[start:]
