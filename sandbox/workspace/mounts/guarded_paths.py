"""Which paths are hidden and which protected, as things stand.

`GuardedPathFinder.find` starts from the entries that the index has marked, and closes each way round a rule:

- **Links.** A hidden link hides its target. A protected link protects all that it leads through.
- **Hard links.** Every other name of a hidden or protected file is guarded like it.
- **git.** Whatever git on the host would run is protected: hooks, settings, and the files that those name.
- **The sandbox itself.** Its state is hidden, and its code is protected.
- **What cannot be searched** is hidden whole, as is a folder whose masks would take too many mounts.

Finding is too slow to do before every call. So the result also lists what it depends on, and stays in use until
`is_outdated_by` sees one of those paths change. Code that makes the result depend on a new path must add a trigger.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from sandbox.fs.paths import (
    Identity,
    beneath,
    covered,
    is_folder,
    link_text,
    names_in,
    outermost,
    parents,
    route,
    within,
)
from sandbox.fs.system import IGNORES_CASE, caseless, identity
from sandbox.policy.path_rules import SOURCE_IN_PROTECTED
from sandbox.workspace.git import CONTROLS, Checkout, checkout_around, checkout_at, is_git_dir, pointer
from sandbox.workspace.mounts.areas import Areas
from sandbox.workspace.mounts.index import EntryType, FileEvents, WatchedIndex, kind_of
from sandbox.workspace.mounts.prefilter import RulePrefilter
from sandbox.workspace.repository import IndexEntry, Repository

MAX_MASK_MOUNTS = 1500
"""What hidden paths may take of a lane's mounts: one each, and two for each folder that is held in place above them."""

_OURS = "it is the sandbox's own"
_TOO_DEEP = "its path is too long to search for hidden files"
_CROWDED = "it holds too many hidden files to hide them one by one, until the user or an undo removes them"
_SPECIAL = "it is a socket or a FIFO outside the workspace"
_UNLISTED = "its folder cannot be listed on the host"
_UNTRACKED = "it is outside the workspace, and git does not track it"
_GIT_RUNS = "git on the host runs what it names"
_OWN_CODE = "the sandbox itself runs from it"
_ON_THE_WAY = "it is a link on the way to a path that a rule guards"


@dataclass(slots=True)
class GuardedPaths:
    """Absolute paths. `hidden` and `protected` hold only those that exist, each with the reason in words."""

    hidden: dict[str, str] = field(default_factory=dict)
    secret: set[str] = field(default_factory=set)
    """The paths that a rule hides, also where a folder above them is hidden in their stead."""
    ours: set[str] = field(default_factory=set)
    """The sandbox's own paths, which stay hidden whatever a call is given."""
    too_large: set[str] = field(default_factory=set)
    """The folders that are hidden because the one above them is too large to search."""
    protected: dict[str, str] = field(default_factory=dict)
    forbidden: set[str] = field(default_factory=set)
    """The protected paths that stay so beneath a folder which a call may write."""
    around_source: dict[str, str] = field(default_factory=dict)
    """Protected folders, each with the one folder of ordinary source in it. Their other entries are in `protected`."""
    links: dict[str, str] = field(default_factory=dict)
    """The text of those protected paths that are links. Nothing can be mounted on them."""
    special: set[str] = field(default_factory=set)
    """Sockets, FIFOs and devices. A read-only mount does not stop their use, so only the write lane sees them."""
    unlistable: set[str] = field(default_factory=set)
    """The folders that are hidden because we cannot list them."""
    listings: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The entries of each root that holds too many hidden files itself. Lanes get a read-only copy of the listing."""
    indexed: dict[str, tuple[IndexEntry, ...]] = field(default_factory=dict)
    """What git's index holds of hidden paths."""
    git_dirs: set[str] = field(default_factory=set)
    worktrees: set[str] = field(default_factory=set)
    """The `.git` files of the worktrees that those serve, wherever they are."""
    named: set[str] = field(default_factory=set)
    """Paths, existing or not, that are protected only because something else points to them."""
    identities: dict[str, Identity | None] = field(default_factory=dict)
    """Of each path that a lane may have a mount on. A mount has fallen off if its path has a new identity."""
    triggers: set[str] = field(default_factory=set)
    """Any change to one of these paths may change the result."""
    trigger_folders: set[str] = field(default_factory=set)
    """An entry that comes or goes in one of these folders may change the result."""

    def is_outdated_by(self, events: FileEvents) -> bool:
        if events.marks_changed or not events.exact or not events.moved.isdisjoint(self.identities):
            return True
        paths = events.moved | events.written
        if not paths.isdisjoint(self.triggers):
            return True
        if IGNORES_CASE:  # A path that git or a rule spells one way may appear in another.
            watched = set(map(caseless, (*self.triggers, *self.trigger_folders)))
            if any(path in watched or path.rpartition("/")[0] in watched for path in map(caseless, paths)):
                return True
        return any(path.rpartition("/")[0] in self.trigger_folders for path in events.moved)


class GuardedPathFinder:
    """Reads an index that the caller keeps current. Only what a lane could change is ever protected."""

    def __init__(self, index: WatchedIndex, prefilter: RulePrefilter, repository: Repository, areas: Areas) -> None:
        self._index, self._prefilter, self._repository, self._areas = index, prefilter, repository, areas
        self._changeable = frozenset((areas.workspace, *areas.writable))
        self._linked: list[str] = []
        self._linked_for: object = None

    def find(self, ours: Iterable[str], elsewhere: Iterable[str], around_source: Container[str] = ()) -> GuardedPaths:
        """`ours` are hidden whatever the rules say. `elsewhere` are paths outside the index that a rule may hide.

        `around_source` is from the last result.
        """
        found = self.hidden_only(elsewhere)
        for path, kind in self._index.marked.items():
            self._protect_by_rule(found, path, kind)
        self._leave_source_open(found, around_source)
        found.hidden |= {path: _SPECIAL for path in found.special if beneath(path, self._areas.only_to_read)}
        for path in ours:
            links, end = route(path)
            self._protect_named(found, links, _OURS)
            if covered(end, self._index.roots) and os.path.exists(end):
                found.hidden[end] = _OURS
                found.ours.add(end)
        self._protect_named(found, self._repository.own_code, _OWN_CODE)
        for path in self._prefilter.approaches:
            if beneath(path, self._changeable):
                found.triggers.add(path)
                if os.path.islink(path):
                    self._protect(found, path, _ON_THE_WAY)
        self._hide_untracked_neighbours(found)
        self._protect_git(found)
        self._guard_hard_links(found)
        found.hidden = {path: why for path, why in found.hidden.items() if not beneath(path, found.hidden)}
        found.special = {path for path in found.special if not covered(path, found.hidden)}
        self._hide_crowded_folders(found)
        found.indexed = {path: entries for path in found.hidden if (entries := self._repository.entries(path))}
        guarded = {*found.hidden, *found.special, *outermost(found.protected), *outermost(found.forbidden)}
        guarded.update(found.around_source, found.around_source.values())
        above = {parent for path in guarded for parent in parents(path) if beneath(parent, self._changeable)}
        mounted = guarded | above | self._changeable | set(self._areas.readable) | found.worktrees
        mounted.update(*found.listings.values())
        found.identities = {path: identity(path) for path in mounted}
        found.worktrees = set(filter(found.identities.get, found.worktrees))  # one may have gone since it was read
        return found

    def hidden_only(self, elsewhere: Iterable[str] = ()) -> GuardedPaths:
        """What the rules hide, and what cannot be searched. That is enough for a folder which is shown read-only."""
        found = GuardedPaths()
        others = ((path, kind) for path in elsewhere if (kind := kind_of(path)))
        for path, kind in (*self._index.marked.items(), *others):
            if kind is EntryType.SPECIAL:
                found.special.add(path)
            elif kind is EntryType.UNLISTABLE:
                found.unlistable.add(path)
                found.hidden[path] = _UNLISTED
            elif kind is EntryType.TOO_DEEP:
                found.hidden[path] = _TOO_DEEP
            elif kind is EntryType.LINK or not beneath(path, found.hidden):
                self._hide_by_rule(found, path, kind)
        return found

    def _hide_by_rule(self, found: GuardedPaths, path: str, kind: EntryType) -> None:
        target = os.path.realpath(path) if kind is EntryType.LINK else path
        rule = self._prefilter.policy.hidden(path, self._prefilter.context, is_folder(target))
        found.triggers.update(self._repository.signs_of_a_package_manager(path))
        if not rule or target != path:  # Whether a file is spared goes by its content.
            found.triggers.add(target)
        if rule and (target == path or self._may_hide_target(target)):
            found.hidden[target] = f"the rule `{rule.text}`"
            found.secret.add(target)

    def _may_hide_target(self, target: str) -> bool:
        """For a link such as `.env -> config/local`, whose secrets are in the target."""
        return (
            kind_of(target) in (EntryType.FILE, EntryType.FOLDER)
            and not within(self._areas.workspace, target)
            and beneath(target, self._index.roots)
            and not self._repository.spared(target)
        )

    def _protect_by_rule(self, found: GuardedPaths, path: str, kind: EntryType) -> None:
        if not beneath(path, self._changeable):
            return
        if rule := self._prefilter.policy.protected(path, os.path.isdir(path)):
            why = f"the rule `{rule.text}`"
            self._protect(found, path, why)
            if self._prefilter.forbids(path):
                found.forbidden.add(path)
            if kind is EntryType.LINK:
                self._protect_named(found, _links_and_end(path)[1:], why)

    def _leave_source_open(self, found: GuardedPaths, before: Container[str]) -> None:
        """Protect a folder such as `.claude` entry by entry, if it holds worktrees.

        It stays so after they have gone. Otherwise it would count as newly protected, and be quarantined.
        """
        for folder in outermost(found.protected):
            name = SOURCE_IN_PROTECTED.get(os.path.basename(folder))
            source = f"{folder}/{name}"
            if not name or not is_folder(folder) or self._prefilter.policy.protected(source, True):
                continue
            found.triggers.add(source)
            if folder in before or is_folder(source):
                found.around_source[folder] = source
                found.trigger_folders.add(folder)
                why = found.protected.pop(folder)
                for path in (f"{folder}/{entry}" for entry in names_in(folder)):
                    if path != source or not is_folder(source):
                        self._protect(found, path, why)

    def _protect(self, found: GuardedPaths, path: str, why: str) -> None:
        found.protected.setdefault(path, why)
        found.named.discard(path)
        if (text := link_text(path)) is not None:
            found.links[path] = text

    def _protect_named(self, found: GuardedPaths, paths: Iterable[str], why: str) -> None:
        """Protect paths that a link or a setting points to. One that is missing is protected once it appears."""
        for path in paths:
            known = next((folder for folder in parents(path) if is_folder(folder)), "")
            if path not in found.protected and beneath(path, self._changeable) and self._index.holds(known):
                if os.path.lexists(path):
                    self._protect(found, path, why)
                found.named.add(path)
                found.triggers.add(path)

    def _hide_untracked_neighbours(self, found: GuardedPaths) -> None:
        """Above a workspace that is a subfolder of its repository, lanes see only what git needs."""
        for level in self._areas.levels:
            found.trigger_folders.add(level)
            for name in names_in(level):
                path = f"{level}/{name}"
                needed = name in (".git", "node_modules") or within(self._areas.workspace, path)
                needed |= path in self._areas.spelled
                if not needed and not os.path.islink(path) and not self._repository.tracked(path):
                    found.hidden.setdefault(path, _UNTRACKED)

    def _protect_git(self, found: GuardedPaths) -> None:
        """Find every git folder, bare ones too, and protect all that can make git on the host run a program."""
        entries = []
        for path, kind in self._index.marked.items():
            folder, name = os.path.split(path)
            if caseless(name) == ".git":
                entries.append(path)
            elif caseless(name) == caseless("HEAD"):
                found.triggers.update(f"{folder}/{part}" for part in ("objects", "refs", "commondir"))
                if is_git_dir(folder):
                    found.git_dirs.add(folder)
            if kind is EntryType.LINK and "/.git/" in caseless(path) and beneath(path, self._changeable):
                self._protect(found, path, _GIT_RUNS)
        checkouts = self._follow_gitlinks(found, entries)
        for git_dir in found.git_dirs:
            found.triggers.update(f"{git_dir}/{name}" for name in (*CONTROLS, "index", "gitdir"))
            if (entry := pointer(git_dir + "/gitdir")) and pointer(entry, b"gitdir: ") == git_dir:
                found.worktrees.add(entry)
            found.trigger_folders.add(git_dir + "/hooks")
            hooks = names_in(git_dir + "/hooks") if is_folder(git_dir + "/hooks") else []
            for path in (f"{git_dir}/{name}" for name in (*CONTROLS, *(f"hooks/{hook}" for hook in hooks))):
                if not path.endswith(".sample") and beneath(path, self._changeable) and os.path.lexists(path):
                    self._protect(found, path, _GIT_RUNS)
        for path in {path for checkout in (*checkouts, None) for path in self._repository.configured(checkout)}:
            steps = _links_and_end(path)
            if not (os.path.basename(steps[-1]) in CONTROLS and os.path.dirname(steps[-1]) in found.git_dirs):
                found.trigger_folders.add(steps[-1])
                self._protect_named(found, steps, _GIT_RUNS)

    def _follow_gitlinks(self, found: GuardedPaths, entries: list[str]) -> set[Checkout]:
        """The checkouts at these `.git` entries, and their submodules. Each `.git` that is a file is protected.

        git enters every submodule that its index names, also in the dependency folders that our scan skips.
        """
        checkouts: set[Checkout] = set()
        if around := checkout_around(self._areas.workspace):
            entries.append(around.root + "/.git")
        found.triggers.add(self._areas.workspace + "/.gitignore")  # notes say whether git would list a hidden file
        seen = set(entries)
        for entry in entries:
            found.triggers.add(entry)
            if os.path.realpath(os.path.dirname(entry)) != os.path.dirname(entry):
                continue
            if is_folder(entry):
                found.git_dirs.add(entry)
            elif beneath(entry, self._changeable) and os.path.lexists(entry):
                self._protect(found, entry, _GIT_RUNS)
            if checkout := checkout_at(os.path.dirname(entry)):
                checkouts.add(checkout)
                found.triggers.add(checkout.index_file)
                more = {link + "/.git" for link in self._repository.gitlinks(checkout)} - seen
                more = {path for path in more if beneath(path, self._changeable)}
                seen |= more
                entries += more
        return checkouts

    def _guard_hard_links(self, found: GuardedPaths) -> None:
        """Guard the other names of guarded files. The slow search is repeated only if a name may have appeared."""
        hidden = {*found.hidden, *(path for path in self._index.marked if beneath(path, found.hidden))}
        guarded = (*sorted(hidden), *outermost(found.protected))
        linked = {path: known for path in guarded if (known := identity(path)) and known.links > 1}
        inodes = {known.inode for known in linked.values()}
        if inodes and self._linked_for != (inodes, self._index.link_changes):
            self._linked_for, self._linked = (inodes, self._index.link_changes), self._index.names_of(inodes)
        names = _by_identity(self._linked if inodes else ())
        for path, known in linked.items():
            why = f"it is a hard link to {os.path.relpath(path, self._areas.workspace)}"
            if path in hidden:
                found.hidden |= {name: why for name in names[known] if name not in found.hidden}
            else:
                self._protect_named(found, names[known], why)

    def _hide_crowded_folders(self, found: GuardedPaths) -> None:
        """Where masks would take too many mounts, hide the folders that hold most of them.

        A folder with tracked files goes only if even the read lane, which holds no folder in place, would be refused.
        """
        roots, workspace = frozenset(self._index.roots), self._areas.workspace
        if len(masks := {*found.hidden, *found.special}) > MAX_MASK_MOUNTS:
            for folder, count in Counter(map(os.path.dirname, masks)).items():
                if folder in roots and 2 * count > MAX_MASK_MOUNTS:  # A root cannot be hidden.
                    found.listings[folder] = tuple(f"{folder}/{name}" for name in sorted(names_in(folder)))
                    found.trigger_folders.add(folder)
        while True:
            masks = {path for path in (*found.hidden, *found.special) if os.path.dirname(path) not in found.listings}
            inside = _mounts_inside(masks, roots)
            excess = len(masks) + 2 * len(inside) - MAX_MASK_MOUNTS
            if excess <= 0:
                return
            folders = [folder for folder, mounts in inside.items() if mounts > 1 and not within(workspace, folder)]
            untracked = [folder for folder in folders if not self._repository.entries(folder)]
            if sum(inside[folder] for folder in outermost(untracked)) >= excess:
                folders = untracked
            elif len(masks) > MAX_MASK_MOUNTS:
                excess = len(masks) - MAX_MASK_MOUNTS
            else:
                return
            if not (chosen := _most_crowded(folders, inside, excess)):
                return
            found.hidden = {path: why for path, why in found.hidden.items() if not beneath(path, chosen)}
            found.hidden |= dict.fromkeys(chosen, _CROWDED)
            found.special = {path for path in found.special if not beneath(path, chosen)}


def _mounts_inside(masks: set[str], roots: frozenset[str]) -> Counter[str]:
    """For each folder between the masks and a root, the mounts that hiding it whole would make needless."""
    folders = {parent for folder in set(map(os.path.dirname, masks)) for parent in (folder, *parents(folder))}
    folders = {folder for folder in folders if any(within(folder, root) for root in roots)} - roots
    inside = Counter(above for above in map(os.path.dirname, masks) if above in folders)
    for folder in sorted(folders, key=len, reverse=True):
        if (above := os.path.dirname(folder)) in folders:
            inside[above] += inside[folder] + 2
    return inside


def _most_crowded(folders: list[str], inside: Counter[str], excess: int) -> set[str]:
    """The folders to hide in order to save `excess` mounts, or as many as can be saved.

    To hide as little as possible, a subfolder is taken instead of its parent if it saves more than half as many.
    """
    fullest = {os.path.dirname(folder): folder for folder in sorted(folders, key=inside.__getitem__)}
    chosen = set()
    for top in sorted(outermost(folders), key=inside.__getitem__, reverse=True):
        folder = top
        while folder in fullest and 2 * inside[fullest[folder]] > inside[top]:
            folder = fullest[folder]
        chosen.add(folder)
        if (excess := excess - inside[folder]) <= 0:
            break
    return chosen


def _by_identity(paths: Iterable[str]) -> defaultdict[Identity | None, list[str]]:
    found = defaultdict(list)
    for path in paths:
        found[identity(path)].append(path)
    return found


def _links_and_end(path: str) -> list[str]:
    links, end = route(path)
    return [*links, end]
