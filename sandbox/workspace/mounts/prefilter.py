"""Picks out, from all the names in a tree, the few that a rule may hide or protect."""

import os
import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from sandbox.fs import system
from sandbox.fs.paths import parents, within
from sandbox.model import Action
from sandbox.policy import Policy
from sandbox.policy.context import SCRATCH
from sandbox.policy.path_patterns import PathPattern, composed
from sandbox.policy.path_rules import BACKUP_ENDINGS, PathMatcher, as_plain_source
from sandbox.policy.rule_index import PathIndex
from sandbox.workspace.policy_context import policy_context
from sandbox.workspace.repository import Repository

_ALWAYS_CANDIDATES = (".git", "HEAD", *("*" + ending for ending in BACKUP_ENDINGS))
"""Names that matter whatever the rules spell: those that mark a repository, and backups, which may copy a secret."""
_REPOSITORY_SIGNS = ("/.git", system.caseless("/HEAD"))
_GIT_DATA = frozenset({"objects", "refs", "logs", "lfs", "rr-cache", "reftable"})


class _Indexes(NamedTuple):
    every: PathIndex[None]
    own: PathIndex[None]
    """Of the rules that are not shipped."""
    strictest: PathIndex[None]
    """Of those that hide, or forbid an edit."""

    @classmethod
    def of(cls, matchers: list[PathMatcher], workspace: str) -> "_Indexes":
        own = (m for m in matchers if not m.active.shipped)
        strictest = (m for m in matchers if m.active.rule.kind == "read" or m.active.action is Action.DENY)
        return cls(*(_index_of(some, workspace) for some in (matchers, own, strictest)))


class RulePrefilter:
    """Tells a scan which folders to enter and which names to judge.

    Trying the rules on each of 100,000 paths would take too long. So the scan first calls `candidate_names` on each
    folder's names, unless `all_are_candidates` says that its path already fits a rule. What passes goes to `matters`.
    """

    def __init__(self, policy: Policy, repository: Repository, skipped: Iterable[str]) -> None:
        workspace = repository.workspace
        self.policy = policy
        self.context = replace(policy_context(repository, can_preview=False), resolve=system.real_path, host_tmp=True)
        self._unless_spared = replace(self.context, spared=lambda path: False)
        self._even_if_spared = replace(self.context, spared=lambda path: True)
        self._skipped = frozenset(skipped)
        matchers = guarding(policy)
        self._own_rules = [matcher for matcher in matchers if not matcher.active.shipped]
        patterns = [pattern for matcher in matchers for pattern in matcher.patterns]
        top = composed(workspace)
        # A rule that hides a folder of workspaces, but for this one, must not have each name in this one judged.
        inside = [m for m in matchers if not any(not p.glob and within(top, p.base) for p in m.spared)]
        self._outside = _Indexes.of(matchers, workspace)
        self._inside = self._outside if len(inside) == len(matchers) else _Indexes.of(inside, workspace)
        starts_above = any(p.glob.strip("/") and p.base != top and within(top, p.base) for p in patterns)
        self._top = "/" if starts_above else workspace
        """The names in the workspace's own path count only if a glob starts above it."""
        self.candidate_names = self._outside.every.candidate_names
        self.bases = frozenset(pattern.base for pattern in patterns)
        """The paths that rules spell out. What a rule with a pattern matches lies beneath one."""
        self.approaches = frozenset(
            {*(p.base for p in patterns if p.glob), *(folder for base in self.bases for folder in parents(base))}
        )
        """Folders on the way to those. A link in the place of one would lead round the rule."""

    def all_are_candidates(self, folder: str) -> bool:
        """In a folder that is protected whole, only what is hidden or forbidden needs a mount of its own."""
        top = self._top if within(folder, self._top) else "/"
        indexes = self._inside if within(folder, self.context.workspace) else self._outside
        if self.policy.protected(folder, True):
            return indexes.strictest.all_are_candidates(folder, top)
        plain = as_plain_source(folder, self.context.workspace)
        return indexes.every.all_are_candidates(plain, top) or (
            plain != folder and indexes.own.all_are_candidates(folder, top)
        )

    def forbids(self, path: str) -> bool:
        """Whether a deny rule protects the path, so that no approval opens it."""
        active = self.policy.book.guarded_edits.find(path, os.path.isdir(path), whole=True)
        return active is not None and active.action is Action.DENY

    def matters(self, path: str, folder: bool, link: bool = False) -> bool:
        """Whether the path marks a git repository, or a rule matches it unless it is spared.

        The repositories in a dependency are its package manager's business.
        """
        if self.policy.hidden(path, self._unless_spared, folder):
            return True
        edits = self.policy.book.guarded_edits
        rule = edits.find(path, folder, whole=True)
        if rule and not rule.shipped:
            return True
        key = system.caseless(path)
        if rule or key.endswith(_REPOSITORY_SIGNS) or (link and "/.git/" in key):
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
        if not self.policy.book.guarded_reads.is_foreign(folder + "/") or _needs_search_for_sockets(
            folder, self.policy
        ):
            return True
        subject = composed(folder)
        return any(_tells_apart(pattern, subject, bool(m.spared)) for m in self._own_rules for pattern in m.patterns)


def guarding(policy: Policy) -> list[PathMatcher]:
    """The rules that hide or protect."""
    return [*policy.book.guarded_reads.matchers, *policy.book.guarded_edits.matchers]


def _index_of(matchers: Iterable[PathMatcher], workspace: str) -> PathIndex[None]:
    patterns = [PathPattern(workspace, name, anywhere=True) for name in _ALWAYS_CANDIDATES]
    patterns += (pattern for matcher in matchers for pattern in matcher.patterns)
    return PathIndex([(patterns, None)], spread=False)


def is_watched_git_dir(folder: str) -> bool:
    """Whether a folder lies in a `.git`, and not among the objects or refs, which we skip."""
    _, inside, rest = folder.rpartition("/.git/")
    return bool(inside) and _GIT_DATA.isdisjoint(rest.split("/"))


def _needs_search_for_sockets(folder: str, policy: Policy) -> bool:
    """Landlock keeps a lane from sockets and FIFOs without a search, but for those beneath a folder that it may write.

    Another runtime may have no Landlock. In a virtual machine, as on other systems, the host's lead nowhere.
    """
    return sys.platform == "linux" and (bool(policy.runtime) or not system.has_landlock() or within(folder, SCRATCH))


def _tells_apart(pattern: PathPattern, folder: str, has_exceptions: bool) -> bool:
    """Whether the pattern may match some of what the folder holds, and not all."""
    return pattern.may_match_below(folder) or (has_exceptions and within(folder, pattern.base))
