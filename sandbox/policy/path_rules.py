"""Which `read` or `edit` rule, if any, decides for a path.

Beyond plain matching, a rule that hides a file hides its backups too, the shipped rules pass over what came with a
dependency and take an agent's worktrees for source, and an allow rule applies inside `.git` only if it names that
folder.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from sandbox.fs.alias import NO_ALIAS, Alias
from sandbox.fs.paths import within
from sandbox.fs.system import caseless
from sandbox.model import STRICTNESS, Action
from sandbox.policy.merging import ActiveRule
from sandbox.policy.path_patterns import PathPattern, composed, parse_pattern
from sandbox.policy.rule_index import PathIndex

_TOOLCHAIN = re.compile(
    r"/(?:usr|bin|sbin|lib|lib32|lib64|libx32|nix/store|gnu/store|etc/alternatives|etc/ssl/certs)(?:/|\Z)"
)
_IN_DEPENDENCY = re.compile(
    r"/(?:node_modules|bower_components|site-packages|dist-packages|Pods|(?:bundler|ruby|\d[.\d]*)/gems|registry/src"
    r"|go/pkg/mod|pkg/mod(?=/.*@v)"
    r"|\.yarn/unplugged|\.cache/uv|\.terraform/modules|lib/python3[.0-9]*t?|target/(?:[^/]+/)?(?:debug|release))/[^/]+/"
)
_IN_VENDOR = re.compile(r"/vendor/[^/]+/")
"""A `vendor` folder may be the project's own, so its secrets stay hidden unless `PolicyContext.spared` says so."""

SOURCE_IN_PROTECTED = {".claude": "worktrees"}
"""Folders that the shipped rules protect, each with the folder in it where a program keeps checkouts of the project."""
_SOURCE = re.compile("|".join(re.escape(f"/{a}/{b}") + r"(?=/|\Z)" for a, b in SOURCE_IN_PROTECTED.items()))

BACKUP_ENDINGS = (
    *("~", "#", ".bak", ".backup", ".old", ".orig", ".rej", ".save", ".tmp"),
    *(".kate-swp", "___jb_old___", "___jb_tmp___", ".swp", ".swo", ".swn", ".swm", ".swl", ".swk"),
)
"""How the names end that editors, `patch` and merge tools give their copies of a file."""
_BACKUP_ENDING = re.compile(rf"(?:\.~\d+~|\.un~|{'|'.join(map(re.escape, BACKUP_ENDINGS))})\Z")
MAX_BACKUP_ENDINGS = 4


def _originals(path: str) -> Iterator[str]:
    """The files of which this may be a backup, or a swap file."""
    folder, _, name = path.rpartition("/")
    for _ in range(MAX_BACKUP_ENDINGS):
        if not (ending := _BACKUP_ENDING.search(name, 1)):
            return
        name = name[: ending.start()].removeprefix("#" if ending[0] == "#" else "")
        yield f"{folder}/{name}"
        if name.startswith(".") and ending[0].startswith((".sw", ".un~", ".kate")):
            yield f"{folder}/{name[1:]}"  # Editors put a dot before the name, and vim does so only where it has none.


def as_plain_source(path: str, workspace: str) -> str:
    """The path as the shipped `edit` rules take it: a worktree under `.claude` is like one in any other folder."""
    if not _SOURCE.search(path) or not within(path, workspace):
        return path
    return workspace + _SOURCE.sub("/worktrees", path[len(workspace) :])


def in_toolchain(path: str) -> bool:
    """Whether a path is among the system's programs, libraries and headers, which every lane has."""
    return _TOOLCHAIN.match(path) is not None


class PathMatcher(NamedTuple):
    """A path rule with its patterns, and the patterns that it spares."""

    active: ActiveRule
    patterns: tuple[PathPattern, ...]
    spared: tuple[PathPattern, ...]

    @classmethod
    def of(
        cls, active: ActiveRule, workspace: str, home: str, exempt: tuple[str, ...] = (), alias: Alias = NO_ALIAS
    ) -> PathMatcher:
        tightens = active.action is not Action.ALLOW
        patterns = parse_pattern(active.rule.pattern, workspace, home, anywhere=tightens, alias=alias)
        spared = active.rule.except_
        if active.shipped and tightens:
            spared += exempt
            # A workspace inside a folder such as ~/.claude is not thereby hidden or protected whole.
            patterns = tuple(p for p in patterns if p.glob.strip("/") or not within(workspace, p.base))
        return cls(
            active,
            patterns,
            tuple(p for t in spared for p in parse_pattern(t, workspace, home, anywhere=True, alias=alias)),
        )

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

    def __init__(
        self,
        rules: Iterable[ActiveRule],
        workspace: str,
        home: str,
        exempt: tuple[str, ...] = (),
        alias: Alias = NO_ALIAS,
    ) -> None:
        self._workspace = composed(workspace)
        self.matchers = tuple(PathMatcher.of(active, workspace, home, exempt, alias) for active in rules)
        self._index = PathIndex((matcher.patterns, matcher) for matcher in self.matchers)

    def may_match(self, path: str) -> bool:
        return caseless(path).endswith(BACKUP_ENDINGS) or bool(self._index.candidates(composed(path)))

    def find(
        self,
        path: str,
        folder: bool = False,
        *,
        whole: bool = False,
        spared: Callable[[str], bool] | None = None,
        default: Action = Action.ASK,
    ) -> ActiveRule | None:
        """The strictest rule that matches and may take the place of `default`. Shipped ones pass over what is `spared`.

        A rule that hides a file hides its backups too.
        """
        subject = composed(path)
        matching = (m for m in self._index.candidates(subject) if m.matches(subject, folder, whole))
        may_be_backup = not folder and caseless(path).endswith(BACKUP_ENDINGS)
        for matcher in self._with_backups(matching, caseless(subject)) if may_be_backup else matching:
            active = matcher.active
            if not active.decides(default):
                continue
            if active.action is Action.ALLOW:
                in_git = "/.git/" in caseless(subject[len(self._workspace) :]) + "/"
                if in_git and ".git" not in active.rule.pattern.split("/"):
                    continue
            elif active.shipped:
                edits = active.rule.kind == "edit"
                if self.is_foreign(subject, edits) or (spared and spared(path)):
                    continue
                if edits and not matcher.matches(as_plain_source(subject, self._workspace), folder, whole):
                    continue
            return active
        return None

    def is_foreign(self, path: str, or_vendored: bool = False) -> bool:
        """Whether a file came with a dependency. Its keys are fixtures and its editor settings are never opened."""
        inside = within(path, self._workspace)
        rest = path[len(self._workspace) :] if inside else path
        found = bool(_IN_DEPENDENCY.search(rest) or (or_vendored and _IN_VENDOR.search(rest)))
        return found and "/.git/" not in caseless(rest) if inside else found or in_toolchain(path)

    def _with_backups(self, matching: Iterable[PathMatcher], path: str) -> list[PathMatcher]:
        inherited = (
            matcher
            for original in _originals(path)
            for matcher in self._index.candidates(original)
            if matcher.active.rule.kind == "read" and matcher.active.action is not Action.ALLOW
            if matcher.matches(original, False) and not any(p.matches(path, False) for p in matcher.spared)
        )
        return sorted((*matching, *inherited), key=lambda matcher: -STRICTNESS[matcher.active.action])
