"""The sandbox's /tmp, through which no unapproved call reaches one that has the real workspace, network or a secret.

Commands see one /tmp, but there are two folders, and a layer for each preview:

- The read lane has the **shared** folder, which any call can write unasked.
- The write lane, and every lane that is given the network or a secret, has the **trusted** folder. All that is written
  there is copied to the shared one, before a call that could read it and, while jobs run, during that call.
- The other way, an entry at the top of /tmp is copied only for a command whose text names it. The person who is asked
  sees those files, and the command is refused if they have changed since.
- A preview has an overlay on the shared folder. Its **layer** is merged into that folder, or dropped with its changes.

For each entry that has been copied, we keep its version on both sides. A trusted entry with another version is still to
be **published** to the shared folder. A shared one with another version is **unapproved** until it is **admitted**.

Lanes write these folders while we work in them, so nothing here follows a link. On disk each holds one numbered folder
for /tmp, and one for each folder in it on the way to a mount. A `name` below is a path from there, such as `0/a.txt`.
"""

from __future__ import annotations

import errno
import hashlib
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, RLock, Thread
from typing import NamedTuple

from sandbox import shell
from sandbox.errors import ToolDenied, ToolError
from sandbox.fs import diffs, nofollow
from sandbox.fs.globs import shell_matches
from sandbox.fs.paths import names_in, outermost, parents, status, within
from sandbox.fs.system import copy_range, file_time_boundary, is_opaque
from sandbox.lanes.backends.backend import is_deletion
from sandbox.lanes.plan import Mode, Mount
from sandbox.lanes.scratch import TMP_SIDES
from sandbox.model import Access, Change, ChangeKind, Effect, Lane, Note
from sandbox.policy import Intent, PolicyContext
from sandbox.runner import capture
from sandbox.text import first_few, plural, size, visible

MAX_DEPTH = 200
MAX_SHOWN_FILES, MAX_SHOWN_SIZE = 19, 1 << 20
MAX_SCAN_SHARE = 0.1
"""Of the time, for scans of the trusted folder that no call has asked for."""

_TMP = "/tmp"
_COPY_EVERY = 0.05
_TMPDIR = re.compile(r"\$TMPDIR\b|\$\{TMPDIR\b[^}]*\}")
_IN_TEXT = re.compile(r"(/tmp/[^\s'\"`;|&<>(){}$,:=\\]*)([${]?)")

_Version = tuple[int, ...]
_TRUSTED, _SHARED = 0, 1


def is_trusted(lane: Lane, access: Access) -> bool:
    """Whether a call gets the trusted folder, because it has the real workspace, the network or a secret."""
    return lane is Lane.WRITE or access.network or bool(access.ports) or has_secret(access)


def has_secret(access: Access) -> bool:
    return bool(access.env or access.files or access.ssh_agent or access.signing)


class Named(NamedTuple):
    """What a call's text names in /tmp."""

    paths: frozenset[str] = frozenset()
    """Paths and patterns. `/tmp/f$n` is the pattern `/tmp/f*`."""
    scripts: frozenset[str] = frozenset()
    """Those that seem to be run: a program, or the first operand of one whose effect is unknown."""


def named_in(intent: Intent, context: PolicyContext) -> Named:
    """Naming too much costs a copy and a longer prompt. Naming too little costs a missing file, and never safety."""
    own = intent.typed[0] if intent.typed else intent.command
    text, cwd = own and _TMPDIR.sub(_TMP, intent.prelude + own), intent.cwd or context.cwd
    paths, scripts = list(intent.reads), []
    if text is not None and (_TMP in text or within(cwd, _TMP)):
        paths += [cwd, *(path + "*" if unknown else path for path, unknown in _IN_TEXT.findall(text))]
        for command in shell.analyse(text, cwd, context.home, context.workspace, None).commands:
            words = [os.path.join(command.cwd or "", word.text) for word in command.words if word.text[:1] != "-"]
            paths += [*command.names, *words]
            if command.effect is Effect.UNKNOWN:
                scripts += words[:2]
    in_tmp = frozenset(p for p in map(os.path.normpath, paths) if within(p, _TMP) and not context.in_workspace(p))
    return Named(in_tmp, in_tmp.intersection(map(os.path.normpath, scripts)))


class Tmp:
    """The two folders and the layers of one sandbox, made by `create`. Thread-safe."""

    def __init__(self, scratch: Path, jobs_running: Callable[[], bool]) -> None:
        self._jobs_running = jobs_running
        self.separate = True
        """False under a policy that lets any command into the write lane unasked. Every lane then shares one folder."""
        self.on_changed: Callable[[Iterable[str]], None] = lambda paths: None
        """Told of the paths that we have written in either folder."""
        self._root = scratch / "tmp"
        self._shared, self._trusted = (scratch / side for side in TMP_SIDES)
        self._layers = self._root / "layers"
        self._lock = RLock()
        self._numbers: dict[str, str] = {}
        """The numbered folder for /tmp, and for each folder in it that is a mount of its own."""
        self._mount_points: set[str] = set()
        self._copied: dict[str, tuple[_Version, _Version]] = {}
        """By name, the versions of the trusted and of the shared entry when they were last the same."""
        self._unpublished, self._next_scan = False, 0.0

    @classmethod
    def create(cls, scratch: Path, jobs_running: Callable[[], bool]) -> Tmp:
        """Make the empty folders in a sandbox's scratch folder."""
        tmp = cls(Path(os.path.realpath(scratch)), jobs_running)
        tmp._layers.mkdir(parents=True, exist_ok=True)
        tmp._numbered_folder(_TMP)
        return tmp

    def mounts(self, lane: Lane, access: Access, others: Iterable[Mount]) -> list[Mount]:
        """/tmp, and the folders in it on the way to the other mounts.

        Each of those is a mount too. Otherwise a command could rename it, and put its own files where the next one
        expects the workspace.
        """
        inside = {mount.target: mount for mount in others if within(mount.target, _TMP)}
        if _TMP in inside:
            return []
        side = self._trusted if self.separate and is_trusted(lane, access) else self._shared
        folders = {_TMP}
        with self._lock:
            for target in outermost(inside):
                folders.update(parents(target))
                self._make_mount_point(side, target, inside[target].is_folder)
            for folder in folders - {_TMP}:
                self._make_mount_point(side, folder, True)
            mode = Mode.VIEW if lane is Lane.PREVIEW else Mode.WRITE
            return [Mount(str(side / self._numbered_folder(folder)), folder, mode) for folder in sorted(folders)]

    def has(self, path: str) -> bool:
        """Whether the sandbox's own /tmp has something at this path."""
        name = self._name(path)
        return name is not None and any(status(f"{side}/{name}") for side in (self._shared, self._trusted))

    @contextmanager
    def used_by(self, lane: Lane, access: Access, at_once: bool = True) -> Iterator[None]:
        """Wrap each call in this, so that the shared folder has all that trusted lanes have written.

        Without `at_once`, which suits a read that names nothing in /tmp, what jobs wrote may wait for the next scan.
        """
        if is_trusted(lane, access):
            self._unpublished = self.separate
            try:
                yield
            finally:
                self._unpublished, self._next_scan = self.separate, 0.0
            return
        done = Event()
        if self._publish(at_once):
            Thread(target=self._keep_publishing, args=[done], name="sandbox-tmp", daemon=True).start()
        try:
            yield
        finally:
            done.set()
            self._free_removed()

    def digest(self, named: Named) -> str:
        """A hash of the versions of the files that a person is asked about, for `admit`. Empty if there are none."""
        if not named.paths:
            return ""
        with self._lock:
            self._publish()
            return _digest(self._unapproved(self._matching(named.paths)) | self._scripts(named))

    def describe(self, named: Named, excerpt: diffs.Excerpt) -> tuple[Change, ...]:
        """The files that `digest` covers, for the person to read. The ones that are named exactly come first."""
        exact, shown = set(map(self._name, named.paths)), []
        with self._lock, nofollow.NoFollowDir(self._shared) as tree:
            entries = self._unapproved(self._matching(named.paths)) | self._scripts(named)
            files = {name: found for name, found in entries.items() if found and not stat.S_ISDIR(found.st_mode)}
            for name in sorted(files, key=lambda name: (name not in exact, name.count("/")))[:MAX_SHOWN_FILES]:
                change = Change(self._path(name), ChangeKind.CREATED, detail=size(files[name].st_size))
                with suppress(OSError):
                    if stat.S_ISLNK(files[name].st_mode):
                        change = Change(change.path, ChangeKind.LINK, detail=f"-> {os.readlink(tree.at(name))}")
                    elif files[name].st_size <= MAX_SHOWN_SIZE:
                        with open(tree.open(name), "rb") as file:
                            change = diffs.describe(change.path, None, file.read(MAX_SHOWN_SIZE), excerpt)
                shown.append(change)
        if left := len(files) - len(shown):
            shown.append(Change(_TMP, ChangeKind.CREATED, detail=plural(left, "more file"), folder=True))
        return tuple(shown)

    def admit(self, named: Named, approved: str | None) -> None:
        """Copy what a command names to the trusted folder. `approved` is the `digest` that a person answered for."""
        if not named.paths and not self._copied:
            return
        with self._lock:
            if named.paths:
                self._publish()
            entries = self._unapproved(self._matching(named.paths))
            if approved not in (None, _digest(entries | self._scripts(named))):
                raise ToolDenied(
                    "Not run: what the command names in /tmp has changed since the user was asked. Make the call again."
                )
            self._free_removed()
            if failures := self._copy(entries, self._shared, self._trusted):
                name, error = next(iter(failures.items()))
                path = visible(self._path(name), one_line=True)
                raise ToolError(f"Not run: {path} could not be given to the command ({error.strerror}).")

    def explain(self, named: Named, output: str, failed: bool) -> tuple[Note, ...]:
        """A note for a command in a trusted lane that may have missed something which it did not name."""
        if not named.paths and _TMP not in output:
            return ()
        words = set(re.findall(r"[\w-]+", output)) if failed and named.paths else set()
        with self._lock:
            wanted = [
                name
                for name in self._tops()
                if _TMP in named.paths or self._path(name) in output or Path(name).stem in words
            ]
            missed = {_top(name) for name, found in self._unapproved(wanted).items() if found}
        if not missed:
            return ()
        paths = first_few(map(self._path, sorted(missed)))
        unseen = f"This command did not see what unapproved calls wrote in {paths}."
        return (Note(f"{unseen} If it needs that, name the path in the command. A comment will do."),)

    def layer(self, owner: str) -> Path:
        """The folder for a view's or a call's layer, which has the shared folder's numbered folders."""
        return self._layers / owner

    def held_caches(self, owner: str) -> Path:
        """A folder that is dropped with a call's layer. It must be gone before `keep`."""
        return self.layer(owner) / "caches"

    def keep(self, owner: str, marks: str) -> None:
        """Merge a layer into the shared folder. `marks` begins the names of the overlay's extended attributes."""
        layer = self.layer(owner)
        with (
            self._lock,
            suppress(FileNotFoundError),
            _writable_tree(layer) as source,
            _writable_tree(self._shared) as target,
        ):
            folders = source.names("")
            while folders:
                folder = folders.pop()
                for name in (f"{folder}/{name}" for name in source.names(folder)):
                    with suppress(*nofollow.ABSENT):  # A call in the read lane has just removed the folder.
                        if _merge(source, target, name, marks):
                            folders.append(name)
                        self.on_changed([f"{self._shared}/{name}"])
        nofollow.remove(layer)

    def keep_file(self, owner: str, path: str) -> None:
        """Share one new file of a layer at once, whatever becomes of the rest."""
        if name := self._name(path):
            with (
                suppress(OSError, ValueError),
                _writable_tree(self.layer(owner)) as source,
                _writable_tree(self._shared) as target,
            ):
                _make_folders(target, os.path.dirname(name), replace=False)
                os.link(source.at(name), target.at(name), follow_symlinks=False)

    def drop(self, owner: str) -> bool:
        """Remove a layer, and say whether anything was written in it."""
        layer = self.layer(owner)
        written = any(path.name != os.path.basename(capture.FOLDER) for path in layer.glob("[0-9]*/*"))
        nofollow.remove(layer)
        return written

    def _publish(self, at_once: bool = True) -> bool:
        """Copy what is new in the trusted folder to the shared one. Returns whether jobs may still add to it."""
        with self._lock:
            began = time.monotonic()
            if self._unpublished and (at_once or began >= self._next_scan):
                # Asked first, so that the scan finds all that a finished job wrote.
                self._unpublished = self._jobs_running()
                found = self._scan(self._trusted, list(self._numbers.values()))
                entries: dict[str, os.stat_result | None] = dict.fromkeys(self._copied.keys() - found.keys())
                entries |= {name: now for name, now in found.items() if self._differs(name, now, _TRUSTED)}
                self._copy(entries, self._trusted, self._shared)
                self._next_scan = began + (time.monotonic() - began) / MAX_SCAN_SHARE
            return self._unpublished

    def _keep_publishing(self, done: Event) -> None:
        with suppress(FileNotFoundError):  # The sandbox has closed.
            while not done.wait(_COPY_EVERY) and self._publish(at_once=False):
                pass

    def _free_removed(self) -> None:
        """An entry that is gone from the top of the shared folder leaves the trusted one too, while no job may use it.

        That plants nothing, and `rm` must free the space.
        """
        with self._lock, suppress(FileNotFoundError):
            if self._copied and not self._unpublished:
                tops = (
                    f"{number}/{name}"
                    for number in self._numbers.values()
                    for name in names_in(f"{self._trusted}/{number}")
                )
                if gone := {top for top in tops if top in self._copied and not status(f"{self._shared}/{top}")}:
                    self._copy({name: None for name in self._copied if _top(name) in gone}, self._shared, self._trusted)

    def _unapproved(self, tops: list[str]) -> dict[str, os.stat_result | None]:
        """What has been written in these entries of the shared folder, where None is a deletion."""
        if not tops or not self.separate:
            return {}
        found, wanted = self._scan(self._shared, tops), set(tops)
        gone = (name for name in self._copied.keys() - found.keys() if _top(name) in wanted)
        entries = dict.fromkeys(gone) | {name: now for name, now in found.items() if self._differs(name, now, _SHARED)}
        if entries:
            file_time_boundary(self._root)  # Any later write then changes a version.
        return entries

    def _scripts(self, named: Named) -> dict[str, os.stat_result]:
        """The trusted files that the command seems to run. They count in the digest, although they need no copy.

        A job may change its other files, such as its log, while a person is asked. It may not change these.
        """
        names = filter(None, map(self._name, named.scripts if self.separate else ()))
        with _writable_tree(self._shared) as tree:
            return {name: found for name in names if name in self._copied and (found := tree.stat(name))}

    def _differs(self, name: str, found: os.stat_result, side: int) -> bool:
        """Whether an entry has changed since it was last copied. `side` is `_TRUSTED` or `_SHARED`."""
        return name not in self._copied or self._copied[name][side] != _version(found)

    def _scan(self, side: Path, names: list[str]) -> dict[str, os.stat_result]:
        """All that is at and below `names` and can be read, but for mount points and the overlay's marks."""
        found: dict[str, os.stat_result] = {}
        folders = []

        def add(name: str, entry: os.stat_result) -> None:
            if name not in self._mount_points and not stat.S_ISCHR(entry.st_mode):
                if "/" in name:
                    found[name] = entry
                if stat.S_ISDIR(entry.st_mode) and name.count("/") < MAX_DEPTH:
                    folders.append(name)

        with nofollow.NoFollowDir(side) as tree:
            for name in names:
                with suppress(PermissionError, *nofollow.ABSENT):
                    add(name, os.lstat(tree.at(name)))
            while folders:
                folder = folders.pop()
                with suppress(PermissionError, *nofollow.ABSENT):
                    descriptor = tree.folder(folder)
                    for inner in tree.names(folder):
                        with suppress(FileNotFoundError):
                            add(f"{folder}/{inner}", os.lstat(inner, dir_fd=descriptor))
        return found

    def _copy(self, entries: dict[str, os.stat_result | None], source: Path, target: Path) -> dict[str, OSError]:
        """Make `target` as `source` is at these names. What cannot be copied is left out of it, and returned."""
        if not entries:
            return {}
        failures, first_copies, inward = {}, dict[int, str](), target == self._trusted
        file_time_boundary(self._root)
        with nofollow.NoFollowDir(source) as origin, _writable_tree(target) as tree:
            for name, found in sorted(entries.items(), key=lambda entry: entry[0].split("/")):
                self._copied.pop(name, None)
                try:
                    _copy_entry(origin, tree, name, found, first_copies)
                    if inward and found and _version(os.lstat(origin.at(name))) != _version(found):
                        raise OSError(errno.ESTALE, "it changed while it was copied")
                except OSError as error:
                    failures[name] = error
                    with suppress(OSError):
                        nofollow.remove(tree.at(name))
            for name, found in entries.items():
                if found and name not in failures and (copy := tree.stat(name)):
                    self._copied[name] = (
                        (_version(copy), _version(found)) if inward else (_version(found), _version(copy))
                    )
        file_time_boundary(self._root)
        self.on_changed(f"{target}/{name}" for name in entries)
        return failures

    def _tops(self) -> list[str]:
        """The names of the entries at the top of the shared /tmp, and of those that were there."""
        with _writable_tree(self._shared) as tree:
            there = {f"{number}/{name}" for number in self._numbers.values() for name in tree.names(number)}
        return sorted(there | set(map(_top, self._copied)))

    def _matching(self, paths: Iterable[str]) -> list[str]:
        """The entries at the top that these paths lie in. All of each is copied: a program needs its virtualenv."""
        patterns = {_top(name) for name in map(self._name, paths) if name}
        if not patterns:
            return []
        return [top for top in self._tops() if top in patterns or any(shell_matches(top, each) for each in patterns)]

    def _name(self, path: str) -> str | None:
        """Where a path in /tmp is on disk, from the top of either folder. None for any other path."""
        above = next((folder for folder in parents(path) if folder in self._numbers), None)
        return above and self._numbers[above] + path[len(above) :]

    def _path(self, name: str) -> str:
        number, _, rest = name.partition("/")
        return f"{list(self._numbers)[int(number)]}/{rest}"

    def _numbered_folder(self, path: str) -> str:
        if path not in self._numbers:
            for side in (self._shared, self._trusted):
                (side / str(len(self._numbers))).mkdir(parents=True, exist_ok=True)
            self._numbers[path] = str(len(self._numbers))
        return self._numbers[path]

    def _make_mount_point(self, side: Path, target: str, is_folder: bool) -> None:
        """Made here, since an engine would make it as root."""
        name = f"{self._numbered_folder(os.path.dirname(target))}/{os.path.basename(target)}"
        self._mount_points.add(name)
        self._copied.pop(name, None)
        point = side / name
        with suppress(OSError):
            if point.is_symlink():
                point.unlink()
            if is_folder:
                point.mkdir()
            else:
                point.touch(exist_ok=False)


def _top(name: str) -> str:
    """The entry at the top of /tmp that holds this name."""
    return "/".join(name.split("/", 2)[:2])


def _version(found: os.stat_result) -> _Version:
    """What changes whenever an entry does. No command can set a ctime.

    Unlike a `files.Stamp`, it leaves out a folder's times, which change with each of its entries.
    """
    if stat.S_ISDIR(found.st_mode):
        return (found.st_mode,)
    if stat.S_ISFIFO(found.st_mode) or stat.S_ISSOCK(found.st_mode):  # Using one does not change it.
        return found.st_mode, found.st_ino
    return found.st_mode, found.st_ino, found.st_size, found.st_ctime_ns


def _digest(entries: dict[str, os.stat_result | None]) -> str:
    versions = sorted((name, _version(found) if found else ()) for name, found in entries.items())
    return hashlib.sha256(ascii(versions).encode()).hexdigest() if versions else ""


def _writable_tree(root: Path) -> nofollow.NoFollowDir:
    """A tree to write in, whatever modes a command gave its folders."""
    return nofollow.NoFollowDir(root, unlock=lambda path, mode: None)


def _is_folder(tree: nofollow.NoFollowDir, name: str) -> bool:
    return (found := tree.stat(name)) is not None and stat.S_ISDIR(found.st_mode)


def _make_folders(tree: nofollow.NoFollowDir, name: str, replace: bool = True) -> None:
    for folder in () if _is_folder(tree, name) else reversed((name, *parents(name))):
        if not _is_folder(tree, folder):
            if replace:
                nofollow.remove(tree.at(folder))
            os.mkdir(tree.at(folder))


def _copy_entry(
    source: nofollow.NoFollowDir,
    target: nofollow.NoFollowDir,
    name: str,
    found: os.stat_result | None,
    first_copies: dict[int, str],
) -> None:
    """`first_copies` has the first copy of each inode, so that hard links take no more room than they did."""
    if found is None:
        with suppress(*nofollow.ABSENT):
            nofollow.remove(target.at(name))
        return
    if stat.S_ISDIR(found.st_mode):
        _make_folders(target, name)
        os.chmod(target.inside(name), found.st_mode & 0o777 | 0o700)
        return
    _make_folders(target, os.path.dirname(name))
    if stat.S_ISLNK(found.st_mode):
        nofollow.remove(target.at(name))
        os.symlink(os.readlink(source.at(name)), target.at(name))
    elif not stat.S_ISREG(found.st_mode):  # The copy of a socket or a FIFO is not connected to the original.
        nofollow.remove(target.at(name))
        os.mknod(target.at(name), found.st_mode)
    elif first := first_copies.get(found.st_ino):
        nofollow.remove(target.at(name))
        with _closing(os.dup(target.folder(os.path.dirname(first)))) as folder:
            os.link(os.path.basename(first), target.at(name), src_dir_fd=folder, follow_symlinks=False)
    else:
        with _closing(source.open(name)) as reader, _closing(_open_to_write(target.at(name), found)) as writer:
            _copy_content(reader, writer, found.st_size)
            os.fchmod(writer, found.st_mode & 0o777)
            os.utime(writer, ns=(found.st_atime_ns, found.st_mtime_ns))
        first_copies[found.st_ino] = name


def _open_to_write(path: str, original: os.stat_result) -> int:
    """In place if that can be, so that `tail -f` follows a log. Holes are never written, so those need a new file."""
    if original.st_blocks * 512 >= original.st_size:
        with suppress(OSError):
            descriptor = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            found = os.fstat(descriptor)
            if stat.S_ISREG(found.st_mode) and found.st_nlink == 1:
                return descriptor
            os.close(descriptor)
    nofollow.remove(path)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)


def _copy_content(reader: int, writer: int, length: int) -> None:
    fresh, at = os.fstat(writer).st_size == 0, 0
    while at < length:
        end = length
        if fresh:
            try:
                at = os.lseek(reader, at, os.SEEK_DATA)
                end = min(os.lseek(reader, at, os.SEEK_HOLE), length)
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                break
        os.lseek(writer, at, os.SEEK_SET)
        if at >= end or not (sent := copy_range(reader, writer, at, end - at)):
            break
        at += sent
    os.ftruncate(writer, length)


@contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _merge(layer: nofollow.NoFollowDir, target: nofollow.NoFollowDir, name: str, marks: str) -> bool:
    """Move one entry of an overlay's upper folder down. Returns True for a folder whose entries are still to move."""
    found = os.lstat(layer.at(name))
    if stat.S_ISDIR(found.st_mode):
        opaque = is_opaque(layer.inside(name), marks)
        if not opaque and _is_folder(target, name) and name.count("/") < MAX_DEPTH:
            os.chmod(target.inside(name), stat.S_IMODE(found.st_mode) | 0o700)
            return True
    if not stat.S_ISREG(found.st_mode) or _is_folder(target, name):
        nofollow.remove(target.at(name))
    if not is_deletion(found):
        os.rename(layer.at(name), target.at(name))
    return False
