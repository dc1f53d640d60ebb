"""What we know of git itself: its folders, the programs that its settings name, how to run it, and its index.

A lane can write to a repository, so nothing here trusts one. `Git` runs git on the host in such a way that nothing
which a repository configures is executed, and the index parser raises on anything that it does not understand.
Nothing is cached here. `repository.Repository` asks the questions about one workspace, and caches the answers.
"""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import struct
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import filterfalse
from typing import NamedTuple

from sandbox.fs.paths import is_folder, names_in, parents, read_regular, within
from sandbox.fs.system import real_folder

CONTROLS = ("config", "config.worktree", "commondir", "hooks")
"""The entries of a git folder that decide what git runs."""
HOOKS = ("pre-commit", "prepare-commit-msg", "commit-msg", "post-commit", "pre-merge-commit", "post-merge",
         "pre-rebase", "post-rewrite", "post-checkout", "pre-push", "pre-auto-gc", "post-index-change",
         "reference-transaction", "applypatch-msg", "pre-applypatch", "post-applypatch")  # fmt: skip
"""Those that git runs in a work tree."""
MAX_INDEX = 256 << 20
"""Bytes of an index that are parsed."""

_TIMEOUT = 10
_PASSED_VARIABLES = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM")
_FIXED_VARIABLES = {
    "LC_ALL": "C",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_LITERAL_PATHSPECS": "1",
    # A partial clone fetches what it lacks, through whatever program its config names.
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_ALLOW_PROTOCOL": "",
}
_PROGRAM_KEY = re.compile(
    r"(cmd|command|program|helper|editor|pager|askpass|fsmonitor|gitproxy|external|textconv|driver|difffilter|tunnel"
    r"|clean|smudge|process|(upload|receive)pack|packobjectshook|smtpserver|(tool|browser|man)\..*\.path"
    r"|^(alias|pager)\..*|^submodule\..*\.update)$"
)
"""How the keys end whose values git runs, such as `hook.<name>.command` and `filter.<name>.clean`."""
_COMMAND_WORD = re.compile(r"""[;&|(){}`\n]|(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s;&|(){}`'"\\])+""")
_TOP = re.compile(r"\$\(git rev-parse --show-toplevel\)|`git rev-parse --show-toplevel`|\$\(pwd\)|\$PWD\b|\$\{PWD\}")
_INTERPRETER = re.compile(r"(ba|da|k|z|fi)?sh|python[\d.]*|node|deno|bun|tsx|ruby|perl|php|lua|pwsh|source|\.")
_LAUNCHERS = ("env", "/usr/bin/env", "exec", "run", "xargs", "nice", "time", "!", "if", "then", "else", "do")
_SETTING = re.compile(rb"file:([^\0]*)\0([^\0\n]*)(\n[^\0]*)?\0")
_GIT_FOLDER = r"(?:^|/)\.git/(?:(?:modules|worktrees)/(?:(?!refs/)[^/]+/)+)?"
_INDEX = re.compile(_GIT_FOLDER + r"index\Z")
_SHARED_INDEX = re.compile(_GIT_FOLDER + r"sharedindex\.[0-9a-f]+\Z")
_MONITOR = re.compile(_GIT_FOLDER + r"fsmonitor--daemon(?:\.ipc(?:\.lock)?|/cookies(?:/[^/]+)?)?\Z")
_LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize {}\n"
_EXTENDED = 0x4000
_NAME_LENGTH = 0xFFF
_MAX_NAME = 4096

_IndexRow = tuple[bytes, bytes]
"""A path with its mode, object and flags. An extension that git may not ignore stands under the empty path."""
FileReader = Callable[[str], bytes]
"""Gives the content of a file in the git folder."""


class Checkout(NamedTuple):
    """A work tree and its git folders."""

    root: str
    git_dir: str
    common_dir: str
    """Where objects, config and hooks are. It differs from `git_dir` in a worktree."""

    @property
    def index_file(self) -> str:
        return self.git_dir + "/index"

    @property
    def config_files(self) -> tuple[str, str]:
        """Its own configuration. Neither file need exist."""
        return self.common_dir + "/config", self.git_dir + "/config.worktree"


class Setting(NamedTuple):
    file: str
    key: str
    value: str

    @property
    def included(self) -> str:
        """The file that an `include.path` or an `includeIf` names."""
        return os.path.join(os.path.dirname(self.file), os.path.expanduser(self.value))


def object_id(kind: bytes, content: bytes, digits: int) -> str:
    """git's name for an object, in a repository whose ids have that many digits: 40 with SHA-1, 64 with SHA-256."""
    return hashlib.new("sha1" if digits == 40 else "sha256", b"%s %d\0%s" % (kind, len(content), content)).hexdigest()


def blob_ids(content: bytes, digits: int) -> set[str]:
    """The ids that a file may have in git: as it stands, with git's line endings, or as git-lfs points to it."""
    forms = {content, content.replace(b"\r\n", b"\n")}
    if content:
        forms.add(_LFS_POINTER.format(hashlib.sha256(content).hexdigest(), len(content)).encode())
    return {object_id(b"blob", form, digits) for form in forms}


def is_true(value: str) -> bool:
    return value.lower() not in ("", "false", "no", "off", "0")


def config_variables(settings: Sequence[tuple[str, str]]) -> dict[str, str]:
    """The variables that give git these settings, above those of every file."""
    variables = {"GIT_CONFIG_COUNT": str(len(settings))}
    for number, (key, value) in enumerate(settings):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return variables


def checkout_at(folder: str) -> Checkout | None:
    """The checkout whose `.git` is in this very folder."""
    entry = folder + "/.git"
    git_dir = real_folder(entry) or pointer(entry, b"gitdir: ")
    return Checkout(folder, git_dir, pointer(git_dir + "/commondir") or git_dir) if git_dir else None


def checkout_around(path: str) -> Checkout | None:
    """The nearest checkout that is at `path` or above it."""
    for folder in (path, *parents(path)):
        if (
            os.access(folder + "/.git", os.F_OK)
            and not _is_empty(folder + "/.git")
            and (checkout := checkout_at(folder))
        ):
            return checkout
    return None


def _is_empty(entry: str) -> bool:
    """git ignores an empty `.git`. One that only lacks HEAD counts for us: a lane can remove HEAD and put it back."""
    try:
        return not os.access(entry + "/HEAD", os.F_OK) and not os.listdir(entry)
    except OSError:
        return False


def pointer(file: str, prefix: bytes = b"") -> str | None:
    """The resolved path that one of git's one-line files names."""
    text = read_regular(file, 8192)
    if not text or not text.startswith(prefix) or b"\0" in text:
        return None
    return os.path.realpath(os.path.join(os.path.dirname(file), os.fsdecode(text[len(prefix) :].rstrip(b"\r\n"))))


def is_git_dir(folder: str) -> bool:
    """Whether git could take `folder` for a repository. It goes by shape, not by name."""
    head, common, objects, refs = (os.path.lexists(f"{folder}/{n}") for n in ("HEAD", "commondir", "objects", "refs"))
    return head and (common or (objects and refs))


def submodule_dirs(git_dir: str) -> Iterator[str]:
    """The git folders of a repository's submodules, and of theirs. No link is followed."""
    pending = [git_dir + "/modules"]
    while pending:
        if not is_folder(folder := pending.pop()):
            continue
        if is_git_dir(folder):
            yield folder
            pending.append(folder + "/modules")
        else:
            pending += (f"{folder}/{name}" for name in names_in(folder))


def programs_in(setting: Setting, root: str) -> set[str]:
    """The programs and scripts that git runs for a setting, in the work tree at `root`. They need not exist."""
    _, key, value = setting
    if not _PROGRAM_KEY.search(key):
        return set()
    if key.startswith(("alias.", "submodule.")) and not value.startswith("!"):  # otherwise it is one of git's own
        return set()
    command = re.sub(r"\$HOME\b|\$\{HOME\}", "~", _TOP.sub(".", value.removeprefix("!")))
    paths = {os.path.join(root, word) for word in _programs_in(command)}
    if "/" in value and os.path.isfile(whole := os.path.join(root, value)):  # some keys hold a path, spaces and all
        paths.add(whole)
    return {path for path in paths if not os.path.isdir(path)}


def _programs_in(command: str) -> Iterator[str]:
    """Each command's own name, and what it hands to an interpreter. Other operands are data, which stays editable."""
    runs, interpreted, option = True, False, ""
    for word in _COMMAND_WORD.findall(command):
        text = "".join(shlex.split(word)) if word.strip() else word
        if word in ";&|(){}`\n":
            runs, interpreted = True, False
        elif runs and re.fullmatch(r"-[a-z]*c", option):
            yield from _programs_in(text)
            runs = False
        elif not re.match(r"-|\w+=", text):
            # A bare name is looked up on PATH, unless an interpreter opens it or it ends as a script does.
            is_path = "/" in text or (option != "-m" and (interpreted or re.search(r"\w\.[a-z]+$", text)))
            if runs and is_path and text != "run" and not re.search(r"[$%*]", text):
                yield os.path.expanduser(text)
            interpreted = _INTERPRETER.fullmatch(os.path.basename(text)) is not None
            runs = interpreted or text in _LAUNCHERS
        option = word if word.startswith("-") else ""


class Git:
    """Runs git on the host. Use it only for plumbing that reads.

    A command that compares the work tree would run the repository's filters, so it must name those in `without`.
    """

    def __init__(self, workspace: str) -> None:
        self._workspace = workspace
        self._program: str | None = None

    def run(self, checkout: Checkout | None, *words: str, stdin: bytes = b"", without: Iterable[str] = ()) -> bytes:
        """What git printed, which is nothing if it is missing or hangs. `without` names settings to blank."""
        if self._program is None:
            self._program = self._find()
        if not self._program:
            return b""
        place = [f"--git-dir={checkout.git_dir}", f"--work-tree={checkout.root}"] if checkout else []
        blanked = [word for key in ("core.fsmonitor", *without) for word in ("-c", key + "=")]
        try:
            return subprocess.run(
                [self._program, "--no-pager", *place, *blanked, *words],
                input=stdin,
                capture_output=True,
                cwd=checkout.root if checkout else "/",
                env={name: os.environ[name] for name in _PASSED_VARIABLES if name in os.environ} | _FIXED_VARIABLES,
                timeout=_TIMEOUT,
            ).stdout
        except (OSError, ValueError, subprocess.TimeoutExpired):
            return b""

    def settings(self, checkout: Checkout | None, file: str | None = None) -> tuple[Setting, ...]:
        """Every setting in force, or in one file and all that it includes, weakest first.

        Sections and names are in lower case, and a name that stands alone has the value `true`.
        """
        source = ("--includes", "--file", file) if file else ()
        listing = self.run(checkout, "config", *source, "--list", "--show-origin", "-z")
        base = checkout.root if checkout else "/"
        fields = (map(os.fsdecode, found) for found in _SETTING.findall(listing))
        return tuple(Setting(os.path.join(base, at), key, value[1:] if value else "true") for at, key, value in fields)

    def _find(self) -> str:
        """The first git on PATH that no lane can have written."""
        for folder in (*os.get_exec_path(), "/usr/bin"):
            program = folder + "/git"
            if folder.startswith("/") and os.access(program, os.X_OK):
                real = os.path.realpath(program)
                if not any(within(path, self._workspace) for path in (real, os.path.realpath(folder))):
                    return real
        return ""


def in_git_folder(path: str) -> bool:
    return "/.git/" in f"/{path}/"


def is_index(path: str) -> bool:
    return _INDEX.search(path) is not None


def is_shared_index(path: str) -> bool:
    """Whether a path is the base of a split index. A refresh may write a new one, and delete expired ones."""
    return _SHARED_INDEX.search(path) is not None


def is_monitor_state(path: str) -> bool:
    """Whether a path is the socket or a marker of git's file monitor, which mean nothing once it has ended."""
    return _MONITOR.search(path) is not None


def staged_difference(before: FileReader | None, after: FileReader) -> set[bytes] | None:
    """The paths that are staged differently, or None if either side is no index that we can read.

    The set is empty after a mere refresh, in which git only renews the file times that it remembers.
    """
    for hash_size in (20, 32):
        try:
            old, new = without_shared_entries(before, after, hash_size) if before else (None, after)
            return {path for path, _ in (_staged_rows(old, hash_size) if old else set()) ^ _staged_rows(new, hash_size)}
        except (ValueError, IndexError, struct.error, FileNotFoundError):
            continue
    return None


def without_shared_entries(before: FileReader, after: FileReader, hash_size: int) -> tuple[FileReader, FileReader]:
    """Two indexes less the entries that are the same in both, which in a large repository are nearly all.

    They come back whole if an entry depends on those before it: in version 4, and in a split index.
    """
    # An entry is padded with NULs to whole words of eight bytes. Its name starts two bytes later if it is extended.
    flags = 40 + hash_size
    plain, extended = ((flags + length) // 8 * 8 for length in (2, 4))
    head = rb"(?:(?=.{%d}[\x40-\x7f\xc0-\xff]).{%d}|.{%d})" % (flags, extended, plain)
    entry = re.compile(head + rb"(?:.{7}[^\0]|(?!))*+.{7}\0|.+", re.DOTALL)  # `.+` ends the search in a damaged file
    sides = []
    for data in (before("index"), after("index")):
        entries = entry.findall(data, 12)[: int.from_bytes(data[8:12])]
        rest = data[12 + sum(map(len, entries)) :]
        whole = len(entries) == int.from_bytes(data[8:12])
        if data[:8] not in (b"DIRC\0\0\0\2", b"DIRC\0\0\0\3") or not whole or _may_be_split(rest):
            return before, after
        sides.append((data[:8], entries, rest))
    shared = set(sides[0][1]).intersection(sides[1][1])

    def reader(start: bytes, entries: list[bytes], rest: bytes) -> FileReader:
        kept = list(filterfalse(shared.__contains__, entries))
        return lambda _: b"".join([start, len(kept).to_bytes(4), *kept, rest])

    return reader(*sides[0]), reader(*sides[1])


def staged_blobs(read: FileReader, digits: int) -> dict[str, str | None]:
    """The id of what an index holds for each path, or None for a conflict. Raises `ValueError` if it is unreadable."""
    end = 4 + digits // 2
    try:
        rows = _staged_rows(read, digits // 2)
    except (IndexError, struct.error, FileNotFoundError) as error:
        raise ValueError from error
    return {os.fsdecode(name): None if facts[end] & 0x30 else facts[4:end].hex() for name, facts in rows if name}


def may_stage(index: bytes, ids: Iterable[str]) -> bool:
    """False if an index certainly holds none of these blobs, which a search tells far sooner than reading it does."""
    return _may_be_split(index) or any(bytes.fromhex(id) in index for id in ids)


def _may_be_split(data: bytes) -> bool:
    """The extension's name is followed by its size, which is small."""
    return b"link\0" in data


def _staged_rows(read: FileReader, hash_size: int) -> set[_IndexRow]:
    """A split index lists only how it differs from its base: which rows are deleted, which replaced, and the new."""
    rows, extensions = _parse_index(read("index"), hash_size)
    link = extensions.pop(b"link", b"")
    if any(link[:hash_size]):
        base, inherited = _parse_index(read(f"sharedindex.{link[:hash_size].hex()}"), hash_size)
        extensions = inherited | extensions
        bitmaps = _bitmaps(link[hash_size:], len(base))
        deleted, replaced = set(next(bitmaps, ())), next(bitmaps, [])
        for position, (name, facts) in zip(replaced, rows[: len(replaced)], strict=True):
            base[position] = name or base[position][0], facts
        rows = [row for position, row in enumerate(base) if position not in deleted] + rows[len(replaced) :]
    return {*rows, *((b"", signature + data) for signature, data in extensions.items())}


def _bitmaps(data: bytes, limit: int) -> Iterator[list[int]]:
    """The set bits of each of some EWAH bitmaps, in which a marker word gives a run and a count of literal words."""
    while data:
        (count,) = struct.unpack_from(">4xI", data)
        words, data = struct.unpack_from(f">{count}Q", data, 8), data[12 + 8 * count :]
        bits: list[int] = []
        at = position = 0
        while at < count:
            run, literals = 64 * (words[at] >> 1 & 0xFFFF_FFFF), words[at + 1 : at + 1 + (words[at] >> 33)]
            if position + run + 64 * len(literals) > limit + 64:
                raise ValueError
            if words[at] & 1:
                bits += range(position, position + run)
            position += run
            for word in literals:
                bits += (position + bit for bit in range(64) if word >> bit & 1)
                position += 64
            at += 1 + len(literals)
        yield bits


def row_offsets(data: bytes, hash_size: int) -> Iterator[tuple[bytes, int]]:
    """The name of each row of an index file, and where the row starts. Raises `ValueError` if it is unreadable."""
    offsets: list[int] = []
    try:
        rows = _parse_index(data, hash_size, offsets)[0]
    except (IndexError, struct.error) as error:
        raise ValueError from error
    return zip((name for name, _ in rows), offsets, strict=True)


def _parse_index(
    data: bytes, hash_size: int, offsets: list[int] | None = None
) -> tuple[list[_IndexRow], dict[bytes, bytes]]:
    """The rows of one file in order, and the extensions that git may not ignore."""
    signature, version, count = struct.unpack_from(">4sII", data)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError
    found, at, name = [], 12, b""
    for _ in range(count):
        if offsets is not None:
            offsets.append(at)
        start = at + 42 + hash_size
        flags = int.from_bytes(data[start - 2 : start])
        facts = data[at + 24 : at + 28] + data[at + 40 : start - 2] + (flags & ~_NAME_LENGTH).to_bytes(2)
        if flags & _EXTENDED:
            facts, start = facts + data[start : start + 2], start + 2
        kept = b""
        if version == 4:
            dropped, start = _varint(data, start)
            kept = name[: len(name) - dropped]
        end = data.index(b"\0", start)
        name = kept + data[start:end]
        if len(name) > _MAX_NAME:
            raise ValueError
        at = end + 1 if version == 4 else at + (end - at + 8) // 8 * 8
        found.append((name, facts))
    extensions: dict[bytes, bytes] = {}
    while at < len(data) - hash_size:
        signature, size = struct.unpack_from(">4sI", data, at)
        if not signature[:1].isupper():
            if signature in extensions:
                raise ValueError
            extensions[signature] = data[at + 8 : at + 8 + size]
        at += 8 + size
    if at != len(data) - hash_size:
        raise ValueError
    return found, extensions


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = data[at] & 0x7F
    while data[at] & 0x80:
        at += 1
        value = (value + 1) << 7 | data[at] & 0x7F
        if value > _MAX_NAME:
            raise ValueError
    return value, at + 1
