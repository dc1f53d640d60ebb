"""Picks out, from all the names in a tree, the few that a rule may hide or protect."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace

from sandbox.model import Action
from sandbox.pathnames import covered, parents, within
from sandbox.policy import Policy, Scene
from sandbox.policy.path_rules import PathMatcher
from sandbox.policy.paths import Pattern, composed
from sandbox.repository import Repository

_MAGIC = re.compile(r"[*?\[\]\\]")
_GIT_DATA = frozenset({"objects", "refs", "logs", "lfs", "rr-cache", "reftable"})


class _OnTheHost(Scene):
    """What we scan is the host's, even under /tmp."""

    def in_scratch(self, path: str) -> bool:
        return False


class Sieve:
    def __init__(self, policy: Policy, repository: Repository, skipped: Iterable[str]) -> None:
        workspace, home = repository.workspace, policy.book.home
        self.policy = policy
        self.scene: Scene = _OnTheHost(workspace, workspace, home, False, os.path.realpath, repository.tracked)
        self._if_untracked = replace(self.scene, tracked=lambda path: False)
        self._if_tracked = replace(self.scene, tracked=lambda path: True)
        self._skipped = frozenset(skipped)
        matchers = guarding(policy)
        self._own_rules = [matcher for matcher in matchers if not matcher.entry.shipped]
        patterns = [pattern for matcher in matchers for pattern in matcher.patterns]
        self._names, self._starts, self._ends = _clues(filter(None, map(_clue, patterns)))
        self._globbed = {pattern.base for pattern in patterns if _clue(pattern)}
        self._whole = {pattern.base for pattern in patterns if not _clue(pattern)}
        self._whole_in: dict[str, set[str]] = {}
        for base in self._whole:
            self._whole_in.setdefault(os.path.dirname(base), set()).add(os.path.basename(base))
        self.bases = frozenset(pattern.base for pattern in patterns)
        """The paths that rules spell out. What a rule with a pattern matches lies beneath one."""
        self.approaches = frozenset(
            folder for p in patterns for folder in (*parents(p.base), *([p.base] if p.glob else []))
        )
        """Folders on the way to those. A link in the place of one would lead round the rule."""

    def suspects(self, folder: str, names: Iterable[str]) -> list[str]:
        """A rule can match a path only if one of its names is among those that this keeps."""
        whole, starts, ends = self._names, self._starts, self._ends
        if spelled := self._whole_in.get(composed(folder)):
            whole |= spelled
        return [n for n in names if n in whole or n.endswith(ends) or n.startswith(starts) or not n.isascii()]

    def suspects_all_in(self, root: str) -> bool:
        """Whether the names in the root's own path leave a rule able to match any name beneath it."""
        if covered(composed(root), self._whole):
            return True
        counts = root != self.scene.workspace or any(within(root, base) and base != root for base in self._globbed)
        return counts and any(
            name in self._names or name.endswith(self._ends) or name.startswith(self._starts)
            for name in root.split("/")
        )

    def matters(self, path: str, folder: bool) -> bool:
        """Whether the path is one of git's landmarks, or a rule matches it unless git tracks it."""
        return path.endswith(("/.git", "/HEAD")) or bool(
            self.policy.hidden(path, self._if_untracked, folder) or self.policy.protected(path, folder)
        )

    def enters(self, folder: str, marked: bool) -> bool:
        """Whether anything in the folder can need a mount of its own."""
        if folder in self._skipped or (marked and self.policy.hidden(folder, self._if_tracked, True)):
            return False
        if ".git/" in folder:
            above, name = os.path.split(folder)
            if name in _GIT_DATA and os.path.lexists(above + "/HEAD") and not os.path.lexists(folder + "/config"):
                return False
        if not self.policy.book.guarded_reads.is_foreign(folder + "/"):
            return True
        subject = composed(folder)
        return any(_tells_apart(pattern, subject, bool(m.spared)) for m in self._own_rules for pattern in m.patterns)


def guarding(policy: Policy) -> list[PathMatcher]:
    """The rules that hide or protect."""
    book = policy.book
    entries = (entry for kind in ("read", "edit") for entry in book.by_kind[kind] if entry.action is not Action.ALLOW)
    return [PathMatcher.of(entry, book.workspace, book.home, book.settings.exempt) for entry in entries]


def is_watched_git_dir(folder: str) -> bool:
    """Whether a folder lies in a `.git`, and not among the objects or refs, which we skip."""
    _, inside, rest = folder.rpartition("/.git/")
    return bool(inside) and _GIT_DATA.isdisjoint(rest.split("/"))


def _tells_apart(pattern: Pattern, folder: str, has_exceptions: bool) -> bool:
    """Whether the pattern may match some of what the folder holds, and not all."""
    return pattern.may_match_below(folder) or (has_exceptions and within(folder, pattern.base))


def _clue(pattern: Pattern) -> list[str] | None:
    """The literal pieces of a name that every path which the pattern matches must hold. None if it has no such name."""
    spelled = (_MAGIC.split(name) for name in reversed(pattern.glob.split("/")))
    return next((pieces for pieces in spelled if pieces[0] or pieces[-1]), ["", ""] if pattern.anywhere else None)


def _clues(found: Iterable[list[str]]) -> tuple[frozenset[str], tuple[str, ...], tuple[str, ...]]:
    """Whole names, starts of names and ends of names."""
    names, starts, ends = {".git", "HEAD"}, set(), set()
    for pieces in found:
        if len(pieces) == 1:
            names.add(pieces[0])
        elif len(pieces[0]) >= len(pieces[-1]):
            starts.add(pieces[0])
        else:
            ends.add(pieces[-1])
    return frozenset(names), tuple(starts), tuple(ends)
