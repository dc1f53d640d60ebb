"""Answers questions about the git repositories in and around one workspace. Outside git, the answers are empty.

Two answers bear on what a lane may see or do. `spared` says that a file which is named like a secret may be shown,
because git or a package manager put it there. `host_runs` says that git on the host would execute what is written at a
path. A lane can write the index, so `spared` never takes the index's word for a path that was once withheld from a
lane: marker files in the state folder remember those paths, and what lanes wrote, across processes.
"""

from __future__ import annotations

import hashlib
import os
import re
import stat
import sys
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import takewhile
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from sandbox import places
from sandbox.fs.alias import NO_ALIAS, Alias
from sandbox.fs.files import Stamp, stamp
from sandbox.fs.paths import covered, is_folder, names_in, parents, read_regular, route, status, within
from sandbox.workspace.git import (
    CONTROLS,
    HOOKS,
    Checkout,
    Git,
    Setting,
    blob_ids,
    checkout_around,
    checkout_at,
    in_git_folder,
    is_git_dir,
    object_id,
    pointer,
    programs_in,
)
from sandbox.workspace.imports import dependencies_dir

_T = TypeVar("_T")
_Details = tuple[bytes, bytes, bytes, bytes, bytes]
"""An entry's mode, blob, name, time and size, as git prints them."""

_MAX_INDEX_SEARCHED = 1 << 30
MAX_COMPARED = 16 << 20
"""The largest file whose content is compared with git's."""
_MAX_CACHED_CHECKOUTS = 512
_GITLINK_MODE = (0o160000).to_bytes(4)
_ENTRY = re.compile(rb"(\d+) (\w+) \d\t([^\0]*)\0.*?mtime: (\d+):.*?size: (\d+).*?\n", re.DOTALL)
_INODE = re.compile(rb"([^\0]*)\0.*?ino: (\d+).*?flags: \w+\n", re.DOTALL)
_INCLUDE = re.compile(r"include(if\..*)?\.path")
_KEY = re.compile(r"([\w-]+)(\.(?:.+\.)?)([\w-]+)")
_VENDORED = re.compile(r"/vendor/[^/]+/")
_PLAIN_SETTING = re.compile(
    rb"""\s*(\[(core|user|remote|branch|submodule|extensions)( "[^"]*")?\]|(repositoryformatversion|filemode|bare"""
    rb"|logallrefupdates|ignorecase|precomposeunicode|symlinks|worktree|name|email|url|fetch|remote|merge|active)"
    rb" = [^\\]*)?"
)
"""A line of a config as `git init` and `git clone` write it, which names nothing to run or to include."""


class IndexEntry(NamedTuple):
    """A file as git's index remembers it."""

    path: str
    mode: int
    blob: str
    mtime: int
    size: int


class Head(NamedTuple):
    """What a work tree has checked out."""

    root: str
    branch: str | None
    """None where HEAD is detached."""


class TrackedPaths(NamedTuple):
    """What git tracks among the things that a search would skip. Paths are absolute."""

    ignored_files: frozenset[str] = frozenset()
    """Tracked, although a `.gitignore` names them."""
    folders: frozenset[str] = frozenset()
    """The folders above the tracked files that a search would otherwise skip."""
    generated: tuple[str, ...] = ()
    """Those of `folders` whose name would have them skipped."""

    @classmethod
    def of(cls, ignored: Sequence[str], notable: Sequence[str], generated: Sequence[str], *more: str) -> TrackedPaths:
        """`notable` are further files that a search must find, and `more` further folders."""
        holders = {os.path.dirname(path) for path in (*notable, *ignored)}.union(more)
        folders = frozenset(holders.union(*map(parents, holders)))
        return cls(frozenset(ignored), folders, tuple(path for path in folders if os.path.basename(path) in generated))


def tracked_matching(folder: str, run: RunInLane, *rules: str) -> list[str]:
    """The tracked files in a folder that these `--exclude` options match."""
    git = ("git", "-c", "core.fsmonitor=false", "ls-files", "-z", "--cached", "--ignored", *rules)
    return [os.path.join(folder, name) for name in run(git, folder).split("\0")[:-1]]


class _TrackedInCheckout(NamedTuple):
    tracked: TrackedPaths
    submodules: tuple[str, ...]
    stamps: dict[str, Stamp | None]
    """Of the index and of each `.gitignore` that the answer came from."""


RunInLane = Callable[[tuple[str, ...], str], str]
"""Runs a program with its arguments in a folder, and returns what it printed."""


class Repository:
    """A sandbox has one. Each answer is cached until a file that it came from changes."""

    def __init__(self, workspace: str, alias: Alias = NO_ALIAS) -> None:
        self.workspace, self.alias = workspace, alias
        self.entered_by: set[str] = set()
        """The paths by which callers came to the workspace, with their links unresolved."""
        self.git = Git(alias.lane or workspace)  # PATH may lead into a fork's parent.
        self._cache: dict[tuple[str, Checkout | None], tuple[object, Any]] = {}
        self._settings: dict[object, tuple[dict[str, Stamp | None], tuple[Setting, ...]]] = {}
        self._tracked: dict[tuple[str, bool], _TrackedInCheckout] = {}
        self._head: tuple[str, Stamp | None, Head] | None = None

    @property
    def checkout(self) -> Checkout | None:
        return checkout_around(self.workspace)

    @property
    def git_dirs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(checkout[1:])) if (checkout := self.checkout) else ()

    def note_entered_by(self, spelled: str, environ: Mapping[str, str]) -> None:
        """Take in how a caller named the workspace. `PWD` has the links by which their shell got there."""
        paths = (os.path.abspath(os.path.expanduser(spelled)), environ.get("PWD", ""))
        self.entered_by = self.entered_by | {path for path in paths if path.startswith("/")}

    def head(self) -> Head | None:
        """None outside git. Every call asks, so in a repository this costs one `stat` until HEAD changes."""
        if (cached := self._head) and cached[1] == stamp(cached[0]):
            return cached[2]
        if not (checkout := self.checkout):
            return None
        file = checkout.git_dir + "/HEAD"
        stamped, text = stamp(file), read_regular(file) or b""
        # The reftable format keeps HEAD elsewhere, and switches branches without touching this file.
        reftable = text.startswith(b"ref: refs/heads/.invalid")
        if reftable:
            text = b"ref: " + self.git.run(checkout, "symbolic-ref", "-q", "HEAD")
        before, _, name = text.strip().partition(b"ref: refs/heads/")
        head = Head(checkout.root, None if before else os.fsdecode(name) or None)
        self._head = (file, stamped, head) if stamped and not reftable else None
        return head

    def branch(self) -> str | None:
        return head.branch if (head := self.head()) else None

    def root_of(self, folder: str) -> str | None:
        """The top of the work tree that holds a folder."""
        return checkout.root if (checkout := checkout_around(folder)) else None

    def aliases(self, folders: Iterable[str]) -> tuple[tuple[str, str], ...]:
        """The aliases that git has in any of these folders, each with what it stands for.

        git is asked each time: the cache of `settings` would miss an alias in a configuration file that is new.
        """
        checkouts = {
            checkout_around(folder if within(folder, self.workspace) else self.workspace) for folder in folders
        }
        settings = (setting for checkout in checkouts for setting in self.git.settings(checkout))
        return tuple((key.removeprefix("alias."), value) for _, key, value in settings if key.startswith("alias."))

    def remote_url(self, folder: str, words: Iterable[str], *, push: bool) -> str:
        """The URL of the first remote that one of `words` names in a folder's checkout, or else of `origin`."""
        if not within(folder, self.workspace) or not (checkout := checkout_around(folder)):
            return ""
        settings = {key: value for _, key, value in self.settings(checkout)}
        remote = "remote." + next((word for word in words if f"remote.{word}.url" in settings), "origin")
        return (push and settings.get(f"{remote}.pushurl")) or settings.get(f"{remote}.url", "")

    def tracked(self, path: str) -> bool:
        """Whether git tracks this file, or a file in this folder.

        A lane can put any name in the index without reading the file. So an empty entry, or one for a path that was
        ever withheld from a lane, counts only once it holds the file's very content.
        """
        checkout = checkout_around(os.path.dirname(path))
        blobs = self._blobs(checkout, path) if checkout else {}
        if not blobs:
            return False
        withheld = self._was_withheld(path)
        if not withheld and not all(_blob_is(blob, b"") for blob in blobs.values()):
            return True
        contents = ((blob, read_regular(file, MAX_COMPARED)) for file, blob in blobs.items())
        if not any(
            _blob_is(blob, content) for blob, content in contents if content or (content == b"" and not withheld)
        ):
            return False
        if path in blobs:  # one file that is known says nothing for the rest of a folder
            with suppress(FileNotFoundError):
                os.unlink(self._marker(path))
        return True

    def spared(self, path: str) -> bool:
        """Whether the shipped rules leave a path alone although it is named like a secret.

        They do if a package manager or git put its content there, or a lane did. A tracked file that anyone else has
        changed may be a placeholder that was filled in. A folder is spared if a file in it is tracked.
        """
        signs = self.signs_of_a_package_manager(path)
        # A lane can make such a sign, so it counts only for what was never withheld.
        if signs and (not os.path.lexists(path) or (any(map(os.path.lexists, signs)) and not self._was_withheld(path))):
            return True
        tracked = self.tracked(path)
        if not tracked and not signs:
            return False
        if os.path.islink(path):
            return tracked and (not os.path.isfile(path) or self.spared(os.path.realpath(path)))
        found = status(path)
        if not found or not stat.S_ISREG(found.st_mode) or not 0 < found.st_size <= MAX_COMPARED:
            return tracked
        if (content := read_regular(path, MAX_COMPARED)) is None:
            return False
        checkout = checkout_around(os.path.dirname(path))
        rows = list(_rows_under(self._listing(checkout), _name_in, checkout, path)) if checkout else []
        return (
            any(_blob_is(_blob_in(row), content) for row in rows)
            or (len(rows) > 1 and re.search(rb"(?m)^<{7} ", content) is not None)  # a merge's conflict
            or os.access(self._marker(path, content), os.F_OK)
        )

    def signs_of_a_package_manager(self, path: str) -> list[str]:
        """For a path in a `vendor` folder, what Composer, Go or Cargo would have left if the folder were theirs."""
        start = len(self.workspace) if within(path, self.workspace) else 0
        if not (found := _VENDORED.search(path, start)):
            return []
        vendor, package = path[: found.start()] + "/vendor", path[: found.end()]
        return [vendor + "/composer", vendor + "/modules.txt", package + ".cargo-checksum.json"]

    def note_written(self, path: str, content: bytes) -> None:
        """Remember that a lane wrote this content for this path, which is then no secret from it."""
        if content and (self.signs_of_a_package_manager(path) or self.tracked(path)):
            self._mark(self._marker(path, content))

    def note_edited(self, path: str, content: bytes) -> None:
        """`note_written` for a file that the lane was shown, although it has been withheld since it changed."""
        with suppress(FileNotFoundError):
            os.unlink(self._marker(path))
        self.note_written(path, content)

    def withhold(self, paths: Iterable[str]) -> None:
        """Remember, for later processes too, that a lane which can write the index was not shown these paths."""
        for path in paths:
            self._mark(self._marker(path))

    def entries(self, path: str) -> tuple[IndexEntry, ...]:
        """What the index holds at or beneath `path`, whoever put it there."""
        checkout = checkout_around(os.path.dirname(path))
        if not checkout or not self._blobs(checkout, path):
            return ()
        return tuple(_entries(checkout, _rows_under(self._details(checkout), itemgetter(2), checkout, path)))

    def make_index_trusted(self, entries: Iterable[IndexEntry]) -> None:
        """Let git trust the size and time of these entries, so that it need not read their files.

        Git rereads files that are as young as the index. As `git status` would, we check those files and then mark the
        index as newer. That can take up to a second, once.
        """
        newest: dict[Checkout, int] = {}
        for entry in entries:
            if entry.mtime < time.time() and (checkout := checkout_around(os.path.dirname(entry.path))):
                newest[checkout] = max(entry.mtime, newest.get(checkout, 0))
        for checkout, mtime in newest.items():
            index = status(checkout.index_file)
            if not index or mtime < int(index.st_mtime):
                continue
            time.sleep(max(0.0, mtime + 1.02 - time.time()))
            young = _entries(checkout, (row for row in self._details(checkout) if int(row[3]) >= int(index.st_mtime)))
            if not any(map(_changed_with_same_size_and_time, young)) and _stamp(checkout.index_file) == Stamp.of(index):
                with suppress(OSError):
                    os.utime(checkout.index_file, follow_symlinks=False)

    def indexed_blobs(self, checkout: Checkout) -> set[str]:
        """The ids of all the blobs that the index holds, under any name."""
        return set(map(_blob_in, self._listing(checkout)))

    def tracked_with(self, content: bytes) -> list[str]:
        """The files that hold exactly this content, both in the workspace's index and on disk."""
        if not content or not (checkout := self.checkout):
            return []

        def by_blob() -> dict[str, list[bytes]]:
            names: dict[str, list[bytes]] = {}
            for row in self._listing(checkout):
                names.setdefault(_blob_in(row), []).append(_name_in(row))
            return names

        names = self._cached("by blob", checkout, _stamp(checkout.index_file), by_blob)
        blobs = (object_id(b"blob", content, digits) for digits in (40, 64))
        paths = (f"{checkout.root}/{os.fsdecode(name)}" for blob in blobs for name in names.get(blob, ()))
        return [path for path in paths if read_regular(path, MAX_COMPARED) == content]

    def gitlinks(self, checkout: Checkout) -> tuple[str, ...]:
        """The folders that git enters as submodules."""

        def find() -> tuple[str, ...]:
            split = any(name.startswith("sharedindex.") for name in names_in(checkout.git_dir))
            if not split and _GITLINK_MODE not in (read_regular(checkout.index_file, _MAX_INDEX_SEARCHED) or b""):
                return ()
            names = (_name_in(row) for row in self._listing(checkout) if row.startswith(b"160000 "))
            return tuple(os.path.normpath(f"{checkout.root}/{os.fsdecode(name)}") for name in names)

        return self._cached("gitlinks", checkout, _stamp(checkout.index_file), find)

    def unignored(self, paths: Iterable[str]) -> set[str]:
        """Those of the paths at or beneath which `git status` on the host would list something as untracked."""
        asked: dict[Checkout, list[str]] = {}
        for path in paths:
            if checkout := checkout_around(os.path.dirname(path)):
                asked.setdefault(checkout, []).append(path)
        found: set[str] = set()
        for checkout, inside in asked.items():
            names = self.git.run(checkout, "ls-files", "-z", "--others", "--exclude-standard", "--", *inside)
            listed = (f"{checkout.root}/{name}" for name in os.fsdecode(names).split("\0") if name)
            found |= {step for path in listed for step in (path, *parents(path))}.intersection(inside)
        return found

    def has_dot_git(self, folder: str) -> bool:
        return os.path.lexists(folder + "/.git")

    def tracked_under(self, root: str, generated: Sequence[str], run: RunInLane) -> TrackedPaths:
        """What a search of `root` must not skip, although it is ignored or in a folder with a `generated` name.

        It asks the repository around `root`, or else those directly in it, and their submodules. git is run in the
        search's lane, so that it reads only the `.gitignore` files that the search can.
        """
        if checkout := checkout_around(root):
            pending = [(max(checkout.root, self.workspace, key=len), checkout, False)]
        else:
            folders = (f"{root}/{name}" for name in names_in(root))
            pending = [(folder, inner, False) for folder in folders if (inner := _checkout_in(folder))]
        found = []
        for folder, checkout, all_ignored in pending:
            if status(checkout.index_file):
                tracked, submodules, _ = self._tracked_in(folder, checkout, all_ignored, generated, run)
                found.append(tracked)
                inside = (path for path in submodules if within(path, root))
                pending += [(p, inner, p in tracked.ignored_files) for p in inside if (inner := _checkout_in(p))]
        if len(found) == 1:
            return found[0]
        return TrackedPaths(
            frozenset(path for one in found for path in one.ignored_files),
            frozenset(path for one in found for path in one.folders),
            tuple({path for one in found for path in one.generated}),
        )

    def rewrites(self, cwd: str, revisions: tuple[str, ...]) -> tuple[str, ...]:
        """The tracked files that differ between the work tree and HEAD or any of `revisions`.

        Words that name no revision are skipped. `*` stands for one that is not known yet, and gives every tracked file.
        """
        if not (checkout := checkout_around(cwd)):
            return ()
        filters = [setting.key for setting in self.settings(checkout) if setting.key.startswith("filter.")]
        if "*" in revisions or any("=" in key for key in filters):  # `git -c` cannot blank such a key
            names = self.git.run(checkout, "ls-files", "-z")
        else:
            words = ["@{-1}" if word == "-" else word for word in revisions if "\n" not in word]
            asked = "".join(f"{word}^{{tree}}\norigin/{word}^{{tree}}\n" for word in words) + "HEAD^{tree}\n"
            found = self.git.run(checkout, "cat-file", "--batch-check", stdin=os.fsencode(asked))
            compare = ("diff-index", "--name-only", "-z", "--no-renames", "--ignore-submodules=all")
            trees = set(re.findall(rb"^(\w+) tree \d+$", found, re.MULTILINE))
            names = b"".join(self.git.run(checkout, *compare, tree.decode(), "--", without=filters) for tree in trees)
        paths = {os.path.normpath(f"{checkout.root}/{name}") for name in os.fsdecode(names).split("\0") if name}
        return tuple(sorted(path for path in paths if within(path, self.workspace)))

    def settings(self, checkout: Checkout | None) -> tuple[Setting, ...]:
        """The settings in force in a checkout. For None, the user's and the system's alone."""
        if checkout is None and (around := self.checkout):  # saves running git again
            users = takewhile(lambda each: not within(each.file, around.common_dir), self._read_settings(around, None))
            return (*users, *self._from_environment())
        return self._read_settings(checkout, None) + self._from_environment()

    def users_settings(self) -> tuple[Setting, ...]:
        """The user's and the system's settings, without what an `includeIf` adds for this workspace."""
        found = self.settings(None)
        if any(setting.key.startswith("includeif.") for setting in found):
            return self._read_settings(None, None) + self._from_environment()
        return found

    def settings_in(self, file: str) -> tuple[Setting, ...]:
        return self._read_settings(None, file)

    def outside_settings(self) -> set[str]:
        """The files outside the workspace that settings have been read from, or would be."""
        files = {file for stamps, _ in list(self._settings.values()) for file in stamps}
        return {file for file in files if not within(file, self.workspace) and not file.endswith("/HEAD")}

    def _from_environment(self) -> tuple[Setting, ...]:
        found: list[Setting] = []
        for setting in settings_in_variables(os.environ):
            found += [setting, *(self.settings_in(setting.included) if setting.key == "include.path" else ())]
        return tuple(found)

    def _read_settings(self, checkout: Checkout | None, file: str | None) -> tuple[Setting, ...]:
        cached = self._settings.get((checkout, file))
        if cached is None or any(stamp(path) != was for path, was in cached[0].items()):
            sources = [file] if file else [*_user_configs(), *(checkout.config_files if checkout else ())]
            stamps = {path: stamp(path) for path in sources}
            settings = self.git.settings(checkout, file)
            more = {s.file for s in settings} | {s.included for s in settings if _INCLUDE.fullmatch(s.key)}
            if checkout and any(setting.key.startswith("includeif.onbranch:") for setting in settings):
                more.add(checkout.git_dir + "/HEAD")
            cached = self._settings[checkout, file] = ({path: stamp(path) for path in more} | stamps, settings)
        return cached[1]

    def configured(self, checkout: Checkout | None) -> set[str]:
        """Paths beyond a git folder's own controls that git runs or obeys, as they are spelled. They need not exist."""
        paths = set(_user_configs())
        hooks = [checkout.common_dir + "/hooks"] if checkout else []
        for setting in self.settings(self._with_own_settings(checkout)):
            file, key, value = setting
            paths.add(file)
            if _INCLUDE.fullmatch(key):
                paths.add(setting.included)
            elif checkout and key == "core.hookspath" and value:
                folder = os.path.normpath(os.path.join(checkout.root, os.path.expanduser(value)))
                hooks.append(folder.removesuffix("/_"))  # husky's stubs in `_` run the scripts one level up
            elif checkout:
                paths |= programs_in(setting, checkout.root)
        for folder in hooks:
            if within(self.workspace, os.path.realpath(folder)):
                paths.update(f"{folder}/{name}" for name in HOOKS)
            else:
                inside = (f"{folder}/{name}" for name in names_in(folder) if not name.endswith(".sample"))
                paths.update((folder, *filter(os.path.islink, inside)))
        return paths

    def host_runs(self, path: str) -> bool:
        """Whether the host would run or obey what is written at this path in the workspace, whatever the rules say."""
        if not within(path, self.workspace):
            return False
        folder, name = os.path.split(path)
        if covered(path, self.own_code) or (name == ".git" and not is_folder(path)):
            return True
        if name == "HEAD" and os.path.basename(folder) not in ("logs", "origin") and not is_git_dir(folder):
            return True
        for control in (path, *parents(path)):
            above, name = os.path.split(control)
            if name in CONTROLS and (above.endswith("/.git") or "/.git/modules/" in above or is_git_dir(above)):
                return True
        return any(covered(path, self._resolved(checkout)) for checkout in {self.checkout, checkout_around(folder)})

    @cached_property
    def own_code(self) -> frozenset[str]:
        """Where the workspace holds the program that is running now, or its environment."""
        paths = {os.path.dirname(places.__file__), str(places.shipped_dir("policies")), dependencies_dir()}
        for prefix in map(os.path.realpath, {sys.prefix, sys.base_prefix}):
            inside = [f"{prefix}/{part}" for part in ("bin", "lib", "pyvenv.cfg")]
            paths.update(inside if prefix == self.workspace else [prefix])
        real = map(os.path.realpath, paths)
        return frozenset(path for path in real if within(path, self.workspace) and path != self.workspace)

    def owns(self, checkout: Checkout) -> bool:
        """Whether the git folder agrees that it serves this work tree. A `.git` file can name any folder at all."""
        if checkout.git_dir == checkout.root + "/.git":
            return checkout.common_dir == checkout.git_dir
        if pointer(checkout.git_dir + "/gitdir") == checkout.root + "/.git":
            return not within(checkout.git_dir, self.workspace)
        config = checkout.git_dir + "/config"
        trees = (value for file, key, value in self.settings(checkout) if (file, key) == (config, "core.worktree"))
        named = {os.path.realpath(os.path.join(checkout.git_dir, tree)) for tree in trees}
        agrees = checkout.root in named if named else self._is_separate_git_dir(checkout)
        return agrees and checkout.common_dir == checkout.git_dir

    def _is_separate_git_dir(self, checkout: Checkout) -> bool:
        """For a git folder that was moved away from its work tree, and names none.

        It must be no other folder's `.git`, and its index, if it has entries, must have been made from these very
        files: it holds their inode numbers, which nobody who only supplied the files can have chosen.
        """
        bare = [value for _, key, value in self.settings(checkout) if key == "core.bare"]
        if in_git_folder(checkout.git_dir) or not is_git_dir(checkout.git_dir) or bare[-1:] != ["false"]:
            return False

        def is_made_from_these() -> bool:
            rows = _INODE.findall(self.git.run(checkout, "ls-files", "-z", "--debug"))
            found = ((status(f"{checkout.root}/{os.fsdecode(name)}"), int(inode)) for name, inode in rows)
            return not rows or any(file and file.st_ino & 0xFFFF_FFFF == inode for file, inode in found)

        return self._cached("separate", checkout, _stamp(checkout.index_file), is_made_from_these)

    def _tracked_in(
        self, folder: str, checkout: Checkout, all_ignored: bool, generated: Sequence[str], run: RunInLane
    ) -> _TrackedInCheckout:
        """git is asked again only when its index or a `.gitignore` has changed."""
        known = self._tracked.get((folder, all_ignored))
        if known and checkout.index_file in known.stamps and known.stamps == _stamps(known.stamps):
            return known

        listed = partial(tracked_matching, folder, run)
        above = [f"{path}/.gitignore" for path in parents(folder) if within(path, self.workspace)]
        stamps = _stamps([checkout.index_file, f"{folder}/.gitignore", *above])
        notable = listed("--exclude=.gitignore", *(f"--exclude={name}/" for name in generated))
        stamps = _stamps(path for path in notable if path.endswith("/.gitignore")) | stamps
        # Unlike git, newer ripgreps carry the outer rules into an inner repository.
        outer = [f"--exclude-from={file}" for file in above if stamps[file]]
        ignored = listed("--exclude=*") if all_ignored else listed("--exclude-per-directory=.gitignore", *outer)
        submodules = tuple(path for path in self.gitlinks(checkout) if path.startswith(folder + "/"))
        if len(self._tracked) >= _MAX_CACHED_CHECKOUTS:
            self._tracked.clear()
        known = _TrackedInCheckout(TrackedPaths.of(ignored, notable, generated, *submodules), submodules, stamps)
        self._tracked[folder, all_ignored] = known
        return known

    def _with_own_settings(self, checkout: Checkout | None) -> Checkout | None:
        """The checkout, or None if it adds nothing of note to the user's settings, as most nested ones do.

        That saves running git for each of many.
        """
        if checkout is None or checkout == self.checkout:
            return checkout
        text = b"".join(read_regular(file) or b"" for file in checkout.config_files)
        return None if all(map(_PLAIN_SETTING.fullmatch, text.splitlines())) else checkout

    def _resolved(self, checkout: Checkout | None) -> frozenset[str]:
        """Where the `configured` paths lead in the workspace, with the links on the way."""

        def resolve() -> frozenset[str]:
            routes = map(route, self.configured(checkout))
            return frozenset(path for links, end in routes for path in (*links, end) if within(path, self.workspace))

        hooks = _stamp(checkout.common_dir + "/hooks") if checkout else None
        return self._cached("resolved", checkout, (self.settings(self._with_own_settings(checkout)), hooks), resolve)

    def _listing(self, checkout: Checkout) -> list[bytes]:
        """The rows of `ls-files --stage`, in the order of their names."""
        index = _stamp(checkout.index_file)

        def read() -> list[bytes]:
            return self.git.run(checkout, "ls-files", "-sz").split(b"\0")[:-1] if index else []

        return self._cached("listing", checkout, index, read)

    def _blobs(self, checkout: Checkout, path: str) -> dict[str, str]:
        rows = _rows_under(self._listing(checkout), _name_in, checkout, path)
        return {f"{checkout.root}/{os.fsdecode(_name_in(row))}": _blob_in(row) for row in rows}

    def _details(self, checkout: Checkout) -> list[_Details]:
        def read() -> list[_Details]:
            return _ENTRY.findall(self.git.run(checkout, "ls-files", "-sz", "--debug"))

        return self._cached("details", checkout, _stamp(checkout.index_file), read)

    def _cached(self, what: str, checkout: Checkout | None, version: object, make: Callable[[], _T]) -> _T:
        """The last result of `make`, unless `version` has changed since."""
        cached = self._cache.get((what, checkout))
        if cached is None or cached[0] != version:
            cached = self._cache[what, checkout] = (version, make())
        value: _T = cached[1]
        return value

    @cached_property
    def _markers(self) -> str:
        return str(places.state_dir() / "withheld" / "1")

    def _marker(self, path: str, content: bytes = b"") -> str:
        """An empty file, which says that the path was withheld or, with `content`, that a lane wrote that."""
        subject = os.fsencode(path) + (b"\0" + content if content else b"")
        return f"{self._markers}/{hashlib.sha256(subject).hexdigest()[:32]}"

    def _mark(self, marker: str) -> None:
        if not os.path.lexists(marker):
            os.makedirs(self._markers, exist_ok=True)
            os.close(os.open(marker, os.O_CREAT | os.O_WRONLY, 0o600))

    def _was_withheld(self, path: str) -> bool:
        return any(os.access(self._marker(step), os.F_OK) for step in (path, *parents(path)))


def settings_in_variables(environ: Mapping[str, str]) -> list[Setting]:
    """Those that `GIT_CONFIG_COUNT` announces, which git puts above every file's."""
    count, found = environ.get("GIT_CONFIG_COUNT", ""), []
    for number in range(min(int(count), len(environ)) if count.isdecimal() else 0):
        if key := _KEY.fullmatch(environ.get(f"GIT_CONFIG_KEY_{number}", "")):
            value = environ.get(f"GIT_CONFIG_VALUE_{number}", "")
            found.append(Setting(os.devnull, key[1].lower() + key[2] + key[3].lower(), value))
    return found


def _blob_in(row: bytes) -> str:
    return row.split(b" ")[1].decode()


def _name_in(row: bytes) -> bytes:
    return row.partition(b"\t")[2]


def _rows_under(rows: list[_T], name_of: Callable[[_T], bytes], checkout: Checkout, path: str) -> Iterator[_T]:
    """An index's rows at or beneath a path. One that a lane wrote out of order can hide rows, but not lend any."""
    name = os.fsencode(path[len(checkout.root) + 1 :])
    for first, beyond in ((name, name + b"\0"), (name + b"/", name + b"0")):
        between = rows[bisect_left(rows, first, key=name_of) : bisect_left(rows, beyond, key=name_of)]
        yield from (row for row in between if first <= name_of(row) < beyond)


def _entries(checkout: Checkout, rows: Iterable[_Details]) -> Iterator[IndexEntry]:
    for mode, blob, name, mtime, size in rows:
        if not {b"..", b".", b""} & set(name.split(b"/")):
            yield IndexEntry(f"{checkout.root}/{os.fsdecode(name)}", int(mode, 8), blob.decode(), int(mtime), int(size))


def _user_configs() -> tuple[str, ...]:
    home = os.path.expanduser("~")
    usual = (home + "/.gitconfig", (os.environ.get("XDG_CONFIG_HOME") or home + "/.config") + "/git/config")
    return (*usual, chosen) if (chosen := os.environ.get("GIT_CONFIG_GLOBAL")) else usual


def _stamp(path: str) -> Stamp | None:
    return stamp(path, follow=False)


def _stamps(paths: Iterable[str]) -> dict[str, Stamp | None]:
    return {path: _stamp(path) for path in paths}


def _checkout_in(folder: str) -> Checkout | None:
    """The checkout at a folder, unless a link leads there."""
    return checkout_at(folder) if os.access(folder + "/.git", os.F_OK) and os.path.realpath(folder) == folder else None


def _blob_is(blob: str, content: bytes) -> bool:
    return blob in blob_ids(content, len(blob))


def _changed_with_same_size_and_time(entry: IndexEntry) -> bool:
    found = status(entry.path)
    if not found or (found.st_size, int(found.st_mtime)) != (entry.size, entry.mtime) or is_folder(entry.path):
        return False
    link = os.path.islink(entry.path)
    content = os.fsencode(os.readlink(entry.path)) if link else read_regular(entry.path, MAX_COMPARED)
    return content is None or not _blob_is(entry.blob, content)
