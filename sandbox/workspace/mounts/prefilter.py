"""Picks out, from all the names in a tree, the few that a rule may hide or protect."""

import os
import re
import sys
from collections.abc import Iterable
from dataclasses import replace

from sandbox.fs import linux
from sandbox.fs.paths import covered, parents, within
from sandbox.model import Action
from sandbox.policy import Policy, PolicyContext
from sandbox.policy.context import SCRATCH
from sandbox.policy.path_patterns import Pattern, composed
from sandbox.policy.path_rules import BACKUP_ENDINGS, PathMatcher
from sandbox.workspace.repository import Repository

_MAGIC = re.compile(r"[*?\[\]\\]")
_GIT_DATA = frozenset({"objects", "refs", "logs", "lfs", "rr-cache", "reftable"})


class _OnTheHost(PolicyContext):
    """What we scan is the host's, even under /tmp."""

    def in_scratch(self, path: str) -> bool:
        return False


class _Clues:
    """For each of some patterns, something that every path which it matches must hold, and that is quick to find."""

    def __init__(self, patterns: Iterable[Pattern], workspace: str) -> None:
        self._workspace = workspace
        self._whole: set[str] = set()
        self._whole_in: dict[str, set[str]] = {}
        self._start_above = False
        names, starts, ends = {".git", "HEAD"}, set(), set(BACKUP_ENDINGS)
        for pattern in patterns:
            spelled = (_MAGIC.split(name) for name in reversed(pattern.glob.split("/")))
            pieces = next((p for p in spelled if p[0] or p[-1]), ["", ""] if pattern.anywhere else None)
            if pieces is None:
                self._whole.add(pattern.base)
                self._whole_in.setdefault(os.path.dirname(pattern.base), set()).add(os.path.basename(pattern.base))
                continue
            self._start_above |= pattern.base != workspace and within(workspace, pattern.base)
            if len(pieces) == 1:
                names.add(pieces[0])
            elif len(pieces[0]) >= len(pieces[-1]):
                starts.add(pieces[0])
            else:
                ends.add(pieces[-1])
        self._names, self._starts, self._ends = frozenset(names), tuple(starts), tuple(ends)

    def suspects(self, folder: str, names: Iterable[str]) -> list[str]:
        """A pattern can match a path only if one of its names is among those that this keeps."""
        whole, starts, ends = self._names, self._starts, self._ends
        if spelled := self._whole_in.get(composed(folder)):
            whole |= spelled
        return [n for n in names if n in whole or n.endswith(ends) or n.startswith(starts) or not n.isascii()]

    def suspects_all_in(self, folder: str) -> bool:
        """Whether the folder's own path leaves a pattern able to match any name beneath it."""
        inside = within(folder, self._workspace) and not self._start_above
        names = filter(None, folder[len(self._workspace) if inside else 0 :].split("/"))
        return covered(composed(folder), self._whole) or bool(self.suspects("", names))


class RulePrefilter:
    def __init__(self, policy: Policy, repository: Repository, skipped: Iterable[str]) -> None:
        workspace, home = repository.workspace, policy.book.home
        self.policy = policy
        self.scene: PolicyContext = _OnTheHost(workspace, workspace, home, False, os.path.realpath, repository.spared)
        self._unless_spared = replace(self.scene, spared=lambda path: False)
        self._even_if_spared = replace(self.scene, spared=lambda path: True)
        self._skipped = frozenset(skipped)
        matchers = guarding(policy)
        self._own_rules = [matcher for matcher in matchers if not matcher.entry.shipped]
        patterns = [pattern for matcher in matchers for pattern in matcher.patterns]
        self._clues = _Clues(patterns, workspace)
        strictest = (m for m in matchers if m.entry.rule.kind == "read" or m.entry.action is Action.DENY)
        self._strictest = _Clues((pattern for matcher in strictest for pattern in matcher.patterns), workspace)
        self.suspects = self._clues.suspects
        self.bases = frozenset(pattern.base for pattern in patterns)
        """The paths that rules spell out. What a rule with a pattern matches lies beneath one."""
        self.approaches = frozenset(
            {*(p.base for p in patterns if p.glob), *(folder for base in self.bases for folder in parents(base))}
        )
        """Folders on the way to those. A link in the place of one would lead round the rule."""

    def suspects_all_in(self, folder: str) -> bool:
        """In a folder that is protected whole, only what is hidden or forbidden needs a mount of its own."""
        return (self._strictest if self.policy.protected(folder, True) else self._clues).suspects_all_in(folder)

    def forbids(self, path: str) -> bool:
        """Whether a deny rule protects the path, so that no approval opens it."""
        entry = self.policy.book.guarded_edits.find(path, os.path.isdir(path), whole=True)
        return entry is not None and entry.action is Action.DENY

    def matters(self, path: str, folder: bool, link: bool = False) -> bool:
        """Whether the path is one of git's landmarks, or a rule matches it unless it is spared.

        The repositories in a dependency are its package manager's business.
        """
        if self.policy.hidden(path, self._unless_spared, folder):
            return True
        edits = self.policy.book.guarded_edits
        rule = edits.find(path, folder, whole=True)
        if rule and not rule.shipped:
            return True
        if rule or path.endswith(("/.git", "/HEAD")) or (link and "/.git/" in path):
            return not edits.is_foreign(path.partition("/.git/")[0] + ("/" if "/.git/" in path else ""), True)
        return False

    def hides_whole(self, folder: str) -> bool:
        """Whether a rule hides all that the folder holds, and spares none of it."""
        return self.policy.hidden(folder, self._even_if_spared, True) is not None

    def enters(self, folder: str) -> bool:
        """Whether anything in the folder can need a mount of its own, or be another name of something that does."""
        if folder in self._skipped:
            return False
        if ".git/" in folder:
            above, name = os.path.split(folder)
            if name in _GIT_DATA and os.path.lexists(above + "/HEAD") and not os.path.lexists(folder + "/config"):
                return False
        if not self.policy.book.guarded_reads.is_foreign(folder + "/") or _needs_search_for_sockets(folder):
            return True
        subject = composed(folder)
        return any(_tells_apart(pattern, subject, bool(m.spared)) for m in self._own_rules for pattern in m.patterns)


def guarding(policy: Policy) -> list[PathMatcher]:
    """The rules that hide or protect."""
    return [*policy.book.guarded_reads.matchers, *policy.book.guarded_edits.matchers]


def is_watched_git_dir(folder: str) -> bool:
    """Whether a folder lies in a `.git`, and not among the objects or refs, which we skip."""
    _, inside, rest = folder.rpartition("/.git/")
    return bool(inside) and _GIT_DATA.isdisjoint(rest.split("/"))


def _needs_search_for_sockets(folder: str) -> bool:
    """Landlock keeps a lane from sockets and FIFOs without a search, but for those beneath a folder that it may write.

    On other systems lanes run in a virtual machine, where the host's lead nowhere.
    """
    return sys.platform == "linux" and (not linux.has_landlock() or within(folder, SCRATCH))


def _tells_apart(pattern: Pattern, folder: str, has_exceptions: bool) -> bool:
    """Whether the pattern may match some of what the folder holds, and not all."""
    return pattern.may_match_below(folder) or (has_exceptions and within(folder, pattern.base))
