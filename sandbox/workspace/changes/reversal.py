"""Works out the net effect of some records, and the entries that take them back.

Theory of operation. The records' entries for one path, in order of time, form its **chain**. Where one entry's `after`
is not the next one's `before`, or the last is not what stands there now, somebody else wrote in between. Such a path is
**shared**, and the other's version always wins:

- If they wrote last, the path stays as it is.
- If a call wrote last, the path goes back to the last version that they wrote.

An undo refuses a shared path. A rewind names it, and takes back the rest. Some paths are only valid together, and stay
together: a folder with what others put in it, the files of a SQLite database, and the state of a git repository.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from sandbox.errors import ChangeError
from sandbox.fs import open_files
from sandbox.fs.diffs import Excerpt
from sandbox.fs.nofollow import NoFollowDir, join
from sandbox.fs.paths import parents
from sandbox.model import Change, Note
from sandbox.workspace import git
from sandbox.workspace.changes import content, sqlite
from sandbox.workspace.changes.describe import describe_changes, is_protected
from sandbox.workspace.changes.entries import (
    ANY_MODE,
    ChangeRules,
    Node,
    NodeType,
    PathChange,
    Retime,
    is_file,
    is_folder,
    named,
    node_at,
    same_content,
)
from sandbox.workspace.changes.git_objects import UNREADABLE
from sandbox.workspace.changes.git_state import HEAD, SYMBOLIC, GitState
from sandbox.workspace.changes.history import BEFORE, INDEXES, ChangeRecord
from sandbox.workspace.changes.transaction import ConflictChecker
from sandbox.workspace.changes.versions import TreeVersion, Versions
from sandbox.workspace.changes.workspace_tree import is_outside

_GIT_OBJECTS = re.compile(
    r"(?:(.*?)/)??(?:objects/(?:[0-9a-f]{2}|pack)(?:/[^/]+)?|lfs(?:/objects(?:/.+)?)?)", re.DOTALL
)
"""Where git and git-lfs keep objects. The group is the git folder."""
_GIT_FOLDER = re.compile(r"(?:.*/)?\.git(?=/|\Z)", re.DOTALL)
_GIT_DATA = re.compile(r"/(objects|refs|logs|lfs)(/|\Z)")
_ALTERNATES = "objects/info/alternates"
_GIT_REMARKS = ("/FETCH_HEAD", "/ORIG_HEAD", "/COMMIT_EDITMSG")
"""Files that git rewrites in passing, and on which no other part of its state depends."""


class _Link(NamedTuple):
    """One entry in a path's chain."""

    time: int
    before: Node | None
    after: Node | None
    record: Path

    def copy(self, path: str, kind: str = BEFORE) -> str:
        return content.saved(f"{self.record}/{kind}", path)


class Reversal:
    """`add` the records, oldest first. Then ask for their `net_changes`, or `plan` and `stage` their reverse."""

    def __init__(self, host: NoFollowDir, unlocked: Mapping[str, int], rules: ChangeRules) -> None:
        """`unlocked` has the real modes of the folders that `host` opens up."""
        self.notes: list[Note] = []
        self.retimes: tuple[Retime, ...] = ()
        self._host, self._unlocked, self._rules = host, unlocked, rules
        self._chains: dict[str, list[_Link]] = defaultdict(list)
        self._latest, self._packed_refs = 0, cache(self._read_packed_refs)
        self._planned: dict[str, PathChange] = {}
        self._copies: dict[str, str] = {}
        """For each file to bring back, the saved copy."""
        self._left: set[str] = set()
        """The paths that stay as they are, for the sake of what others wrote."""
        self._shared: set[str] = set()
        """The paths that go back only to what others wrote last."""

    def add(self, record: ChangeRecord, folder: Path, time: int) -> None:
        for path, before, after in record.entries:
            chain = self._chains[path]
            chain.append(_Link(record.times.get(path, time), before, after, folder))
            chain.sort(key=lambda link: link.time)
        undone = (retime._replace(before=retime.after, after=retime.before) for retime in record.retimes)
        self.retimes, self._latest = (*undone, *self.retimes), time

    @property
    def entries(self) -> list[PathChange]:
        return [self._planned[path] for path in in_walk_order(self._planned)]

    def net_changes(self, excerpt: Excerpt) -> tuple[Change, ...]:
        """From before the first record to now, for the paths that the records name."""
        entries, shared = [], set()
        for path in in_walk_order(self._chains):
            chain, found = self._chains[path], self._found(path)
            if not self._is_back(path, found, chain[0]):
                entries.append(PathChange(path, chain[0].before, found))
                if self._last_start(path) or not self._is_as_left(path, found):
                    shared.add(path)
        # New objects tell a commit that was made from one that was only checked out. Alone, they are no change.
        state = [path for path, _, _ in entries if _is_git_state(path) and not self._is_lasting_git_object(path)]
        entries = [entry for entry in entries if state or not self._is_lasting_git_object(entry.path)]
        versions = Versions(
            self._host,
            lambda entry: content.open_saved(self._chains[entry.path][0].copy(entry.path)),
            lambda entry: self._host.open(entry.path),
        )
        changes = describe_lasting(entries, versions, self._rules, excerpt)
        return tuple(with_remark(c, "also changed outside the sandbox") if c.path in shared else c for c in changes)

    def plan(self, *, whole: bool) -> None:
        """Fill in `entries`. With `whole`, it raises `ChangeError` rather than leave any part out."""
        uncopied, special = [], []
        for path in in_walk_order(self._chains):
            chain, found, start = self._chains[path], self._found(path), self._last_start(path)
            wanted = chain[start].before
            if not found and self._was_packed(path):
                self._left.add(path)
                continue
            if self._is_lasting_git_object(path) or self._is_back(path, found, chain[0]):
                continue
            if not self._is_as_left(path, found):
                if not _is_cache(self._rules, PathChange(path, wanted, found)):
                    self._left.add(path)
            elif wanted and is_file(wanted) and not os.path.lexists(chain[start].copy(path)):
                uncopied.append(path)
            else:
                if start and not _is_cache(self._rules, PathChange(path, wanted, found)):
                    self._shared.add(path)
                if wanted and wanted.kind is NodeType.SPECIAL:
                    special.append(path)
                if not (start and self._is_back(path, found, chain[start])):
                    self._plan_path(path, found, chain[start])
        self._leave_unsound_refs()
        self._leave_units(whole)
        if whole:
            self._refuse_part([path for path in uncopied if not self._rules.hidden(path)])
        self._explain(uncopied, special)

    def keep_both_versions(self, label: str, since: int) -> None:
        """Beside each of the user's files that stays, plan a copy of what it was before the records, and say so.

        A file that others changed after `since`, but before any record did, is only named: no earlier copy exists.
        """
        kept = {}
        for path in in_walk_order(self._left | self._shared):
            first, beside = self._chains[path][0], f"{path}.{label}.kept"
            unwanted = _git_folder(path) or self._rules.is_cache(path, False) or self._rules.in_dependency(path)
            guarded = self._rules.hidden(path) or self._rules.hidden(beside) or self._rules.protected(beside)
            if is_file(first.before) and os.path.lexists(first.copy(path)) and not (unwanted or guarded):
                with suppress(OSError):  # The name may be too long.
                    if self._has_folder(beside) and not self._host.stat(beside):
                        self._plan_path(path, None, first, beside)
                        kept[path] = beside
        if left := [path for path in self._left if not _git_folder(path)]:
            self.notes.append(
                Note(f"Left as they are, since they were also changed or opened elsewhere: {named(left)}.")
            )
        firsts = ((path, self._chains[path][0]) for path in self._planned if path in self._chains)
        earlier = {p for p, (at, old, *_) in firsts if old and is_file(old) and 0 < since < old.mtime < at}
        shared = [p for p in (self._shared | earlier) - self._left if not self._rules.is_cache(p, False)]
        if shared := [path for path in shared if not _git_folder(path)]:
            self.notes.append(Note(f"Put back only as far as the last change made elsewhere: {named(shared)}."))
        if kept:
            self.notes.append(Note(f"The earlier version of each is beside it: {named(kept.values())}."))
        if in_git := [path for path in self._left | self._shared if _is_git_state(path)]:
            used = f"git was also used elsewhere, and changed {named(in_git)}."
            self.notes.append(Note(f"{used} Its commits, branches and index stay, and only what was deleted is back."))

    def stage(self, copies: Path, excerpt: Excerpt) -> tuple[Change, ...]:
        """Put the files to bring back into a new folder, and describe what `entries` would change."""
        copies.mkdir(mode=0o700, parents=True)
        entries = self.entries
        for path, _, wanted in entries:
            if is_file(wanted):
                os.link(self._copies[path], content.saved(str(copies), path), follow_symlinks=False)
        changes = describe_lasting(entries, self._versions(), self._rules, excerpt, judged=True)
        # All that goes was made by the calls, and is saved again, so no work is thrown away.
        return tuple(replace(change, discards=False) for change in changes)

    # Comparing

    def _found(self, path: str) -> Node | None:
        found = node_at(self._host, path)
        return found._replace(mode=self._unlocked[path]) if found and path in self._unlocked else found

    def _last_start(self, path: str) -> int:
        """Where the chain's last stretch begins that nobody else interrupted."""
        breaks = (at for at, pair in enumerate(pairwise(self._chains[path]), 1) if not self._follows(path, *pair))
        return max(breaks, default=0)

    def _follows(self, path: str, earlier: _Link, later: _Link) -> bool:
        left, met = earlier.after, later.before
        if left is None or met is None or not (is_file(left) and is_file(met)):
            return (left and (left.kind, left.content)) == (met and (met.kind, met.content))
        if left.size == met.size and left.mode in (met.mode, ANY_MODE):
            if (left.inode, left.ctime) == (met.inode, met.ctime) and left.ctime:
                return True
            if left.content and (digest := met.content or _digest_of(later.copy(path))):
                if digest == left.content:
                    return True
            elif left.mtime == met.mtime:
                return True
        return stages_the_same(self._host, path, earlier.copy(path, INDEXES), later.copy(path))

    def _is_as_left(self, path: str, found: Node | None) -> bool:
        """Whether nobody has changed the path since the last record did."""
        last = self._chains[path][-1]
        if is_folder(found) and is_folder(last.after) and not is_folder(last.before):
            return True  # The mode of a folder that is to go does not matter.
        return self._holds(path, found, last.after) or stages_the_same(self._host, path, last.copy(path, INDEXES), None)

    def _is_back(self, path: str, found: Node | None, link: _Link) -> bool:
        """Whether the path is as it was before a link, or a program has made its cache anew."""
        before, last = link.before, self._chains[path][-1]
        if found and before and not last.after and self._rules.disposable(self._host, path):
            return True
        if found and before and is_file(before) and found.size == before.size and not before.content:
            before = before._replace(content=_digest_of(link.copy(path)))
        return self._holds(path, found, before)

    def _holds(self, path: str, found: Node | None, wanted: Node | None) -> bool:
        """A file whose digest was not taken is known by its size and time."""
        if found and wanted and wanted.mode not in (found.mode, ANY_MODE):
            return False
        if found and wanted and is_file(found) and is_file(wanted) and not wanted.content:
            return (found.size, found.mtime) == (wanted.size, wanted.mtime)
        return same_content(self._host, path, found, wanted)

    def _was_packed(self, path: str) -> bool:
        """Whether a ref that the calls left in a file of its own has been moved to `packed-refs`, as by `git gc`."""
        if not (ref := _git_ref(path)) or not is_file(self._chains[path][-1].after):
            return False
        packed = join(ref[0], "packed-refs")
        return is_file(node_at(self._host, packed)) and os.fsencode(ref[1]) in self._packed_refs(packed)

    def _read_packed_refs(self, path: str) -> set[bytes]:
        return set(content.read_up_to(self._host.open(path), git.MAX_INDEX).split())

    def _is_lasting_git_object(self, path: str) -> bool:
        """Git stores equal content once, so a later commit, stash or index may rely on an object that a call wrote.

        It therefore stays for `git gc` to judge, unless the calls made the whole repository.
        """
        if self._chains[path][0].before or not (match := _GIT_OBJECTS.fullmatch(path)):
            return False
        landmarks = [join(match[1] or "", name) for name in ("HEAD", "objects", "refs")]
        made = any(chain[0].before is None for name in landmarks if (chain := self._chains.get(name)))
        return not made and all(map(self._host.stat, landmarks))

    # Planning

    def _plan_path(self, path: str, found: Node | None, link: _Link, place: str | None = None) -> None:
        """Plan to put what stood before a link at `place`, which is by default its own path."""
        wanted, place = link.before, path if place is None else place
        if wanted and wanted.kind is NodeType.SPECIAL:
            wanted = None
        if wanted and is_file(wanted):
            wanted, self._copies[place] = self._saved(path, wanted, link.copy(path)), link.copy(path)
            if found and is_file(found) and (left := self._chains[path][-1].after) and not git.is_index(path):
                found = found._replace(content=left.content)
        if found or wanted:
            self._planned[place] = PathChange(place, found, wanted)

    def _saved(self, path: str, node: Node, copy: str) -> Node:
        """The old file, with its digest."""
        size = os.lstat(copy).st_size
        if node.content and size == node.size:
            return node
        if size < node.size and not self._rules.is_cache(path, False):
            raise ChangeError(f"The saved copy of {named([path])} is damaged, so nothing was changed.")
        # A cache may have changed before it was set aside. Under release 0.2, so may a file that a program had open.
        return node._replace(size=size, content=content.digest(content.open_saved(copy)))

    def _leave_unsound_refs(self) -> None:
        """Keep a branch that others have checked out since, and bring back no ref whose commit they have pruned."""
        planned, versions = dict(self._planned), self._versions()
        tree = TreeVersion(
            self._host, {p: e.after for p, e in planned.items()}, lambda p: versions.open_new(planned[p])
        )
        with ExitStack() as opened:
            state_of = cache(lambda folder: GitState(tree, folder, folder, opened))
            for path, found, wanted in planned.values():
                if not (ref := _git_ref(path)) or not is_file(wanted or found):
                    continue
                state, name = state_of(ref[0]), ref[1]
                with suppress(*UNREADABLE):
                    if wanted:
                        tip, has_own = state.resolved(name), state.has("objects") and not state.has(_ALTERNATES)
                        unsound = bool(tip) and has_own and not state.objects.has(tip)
                    else:
                        head, first = self._host.stat(join(state.path, HEAD)), self._chains[path][0]
                        moved = head and head.st_mtime_ns > first.time and join(state.path, HEAD) not in self._chains
                        unsound = bool(moved) and state.ref(HEAD) == SYMBOLIC + name and not state.ref(name)
                    if unsound:
                        self._leave({path, f"{state.path}/logs/{name}"} & self._planned.keys())

    def _leave_units(self, whole: bool) -> None:
        """Take out of the plan whatever is only valid together with something that stays."""
        files = [path for path, found, wanted in self._planned.values() if is_file(found) or is_file(wanted)]
        companions = sqlite.companions(self._host, files)
        written = {path for path in companions if path in self._left or self._has_later_data(path)}
        if whole:  # The transaction refuses the rest, and can say more about it.
            self._left |= written
            return
        stay = written | open_files.holders(self._host, [*files, *companions], identify=False).keys()
        databases = set(map(sqlite.database_of, stay))
        self._leave(path for path in files if sqlite.database_of(path) in databases)
        self._leave_folders()
        used = {_git_folder(path) for path in self._left | self._shared if _is_git_state(path)}
        for path, found, _ in list(self._planned.values()) if used else ():
            if _git_folder(path) in used and (found or not _GIT_DATA.search(path)):
                del self._planned[path]
        self._leave_folders()

    def _leave_folders(self) -> None:
        """A folder stays if anything in it does, and nothing comes back into a folder that is gone."""
        for path, found, wanted in reversed(self.entries):
            if is_folder(found) and not is_folder(wanted):
                inside = (join(path, name) for name in self._host.names(path))
                if staying := [
                    p for p in inside if p not in self._planned and not self._rules.disposable(self._host, p)
                ]:
                    del self._planned[path]
                    if wanted or (_git_folder(path) and any(p not in self._chains for p in staying)):
                        self._left.add(path)
        for path, _, wanted in self.entries:
            if wanted and path and not self._has_folder(path):
                self._leave([path])

    def _has_folder(self, path: str) -> bool:
        """Whether the folder that holds a path will be there."""
        above = path.rpartition("/")[0]
        return is_folder(self._planned[above].after if above in self._planned else node_at(self._host, above))

    def _has_later_data(self, path: str) -> bool:
        """Whether others wrote to this file of a database. An empty log and the log's index hold no data."""
        found = None if path.endswith(sqlite.SHM) or path in self._chains else node_at(self._host, path)
        return bool(found and is_file(found) and found.size and found.mtime > self._latest)

    def _leave(self, paths: Iterable[str]) -> None:
        for path in list(paths):
            del self._planned[path]
            self._left.add(path)

    def _refuse_part(self, uncopied: list[str]) -> None:
        if uncopied:
            raise ChangeError(
                f"No copy of {named(uncopied)} was kept, so the call cannot be undone. "
                "What it replaced was over the policy's `undo.size`, or the disk was full."
            )
        later = self._left | self._shared
        outermost = (path for path in later if later.isdisjoint(parents(path)))
        ConflictChecker(self._host, self._rules, self._latest, undo=True).refuse(outermost)

    def _explain(self, uncopied: list[str], special: list[str]) -> None:
        if uncopied:
            why = "since they are hidden, or were over the policy's `undo.size`"
            self.notes.append(Note(f"No copy was kept to bring these back, {why}: {named(uncopied)}."))
        if special:
            self.notes.append(Note(f"Sockets, FIFOs and devices cannot be brought back: {named(special)}."))

    def _versions(self) -> Versions:
        return Versions(
            self._host,
            lambda entry: self._host.open(entry.path),
            lambda entry: content.open_saved(self._copies[entry.path]),
        )


def describe_lasting(
    entries: Sequence[PathChange], versions: Versions, rules: ChangeRules, excerpt: Excerpt, *, judged: bool = False
) -> tuple[Change, ...]:
    """The changes of some entries. Caches come and go with the rest, but as in a preview they count as no change.

    Unless they are to be `judged`, only a rule marks one as protected. Asking what git would run is slow.
    """
    lasting = [entry for entry in entries if not _is_cache(rules, entry)]
    if judged:
        protected = {entry.path for entry in lasting if is_protected(entry, rules)}
    else:
        nodes = ((path, after or before) for path, before, after in lasting if path)
        protected = {path for path, node in nodes if rules.policy.protected(rules.absolute(path), is_folder(node))}
    changes = describe_changes(lasting, versions, rules, excerpt, protected)
    # They are stored, and a command may have written a secret that it was given.
    return tuple(replace(change, diff=_masked(change.diff, excerpt)) if change.diff else change for change in changes)


def is_secret(rules: ChangeRules, path: str) -> bool:
    """Whether no copy of a file may be kept. One that git tracks was shown to the call that changed it."""
    return rules.hidden(path) and not rules.tracked(path)


def stages_the_same(host: NoFollowDir, path: str, one: str, other: str | None) -> bool:
    """Whether two copies of git's index differ only by a refresh, as by `git status`. None is the live one."""

    def reader(copy: str | None) -> git.FileReader:
        def read(name: str) -> bytes:
            live = join(path.rpartition("/")[0], name)
            fd = content.open_saved(copy) if copy and name == "index" else host.open(live)
            return content.read_up_to(fd, git.MAX_INDEX)

        return read

    return git.is_index(path) and git.staged_difference(reader(one), reader(other)) == set()


def _masked(text: str, excerpt: Excerpt) -> str:
    data = os.fsencode(text)
    return os.fsdecode(excerpt(data, 0, len(data)))


def _is_cache(rules: ChangeRules, entry: PathChange) -> bool:
    return rules.is_cache(entry.path, is_folder(entry.after or entry.before)) and not rules.tracked(entry.path)


def with_remark(change: Change, remark: str) -> Change:
    return replace(change, detail="; ".join(filter(None, (change.detail, remark))))


def in_walk_order(paths: Iterable[str]) -> list[str]:
    return sorted(paths, key=lambda path: path.split("/"))


def _digest_of(copy: str) -> str:
    """Empty if the copy was not kept."""
    try:
        return content.digest(content.open_saved(copy))
    except FileNotFoundError:
        return ""


def _git_folder(path: str) -> str | None:
    if is_outside(path):  # Only the repository is reached there, whatever its folder is called.
        return ".."
    return match[0] if (match := _GIT_FOLDER.match(path)) else None


def _git_ref(path: str) -> tuple[str, str] | None:
    """The git folder and the name of a ref that has a file of its own."""
    if (top := _git_folder(path)) is None or (at := path.find("/refs/", len(top))) < 0 or path[:at].endswith("/logs"):
        return None
    return path[:at], path[at + 1 :]


def _is_git_state(path: str) -> bool:
    return _git_folder(path) is not None and not path.endswith(_GIT_REMARKS)
