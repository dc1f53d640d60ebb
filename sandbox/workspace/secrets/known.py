"""The secrets that one sandbox knows of: what it gave to commands, what is in hidden files, and what was in git.

Mounts keep a hidden file from a lane, but its values can still turn up: in a copy, in a log, or in an old commit. So
hidden files are read on the host as they change, and git's history is searched for files with hidden names before a
command that can read it. What is found stays in memory.
"""

from __future__ import annotations

import binascii
import hashlib
import json
import os
import re
import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from sandbox import places
from sandbox.errors import SetupError, ToolError
from sandbox.fs.files import Stamp, stamp, write_atomically
from sandbox.fs.paths import covered, is_folder, read_regular
from sandbox.lanes.pool import LanePool
from sandbox.model import Action, Runner
from sandbox.policy import PolicyContext
from sandbox.text import size
from sandbox.workspace.git import Checkout, checkout_at
from sandbox.workspace.mounts.gitfiles import config_files, split_credentials
from sandbox.workspace.mounts.guarded_paths import GuardedPaths
from sandbox.workspace.repository import Repository
from sandbox.workspace.secrets import fingerprints
from sandbox.workspace.secrets.fingerprints import Fingerprint, Fingerprints
from sandbox.workspace.secrets.masking import (
    Finder,
    Literals,
    MaskedJobs,
    MaskedRunner,
    Masking,
    needles,
    needles_in_context,
)
from sandbox.workspace.secrets.values import Values

MAX_FILES = 10_000
MAX_TEXT = 4 << 20
MAX_VALUES = 10_000
"""The files, bytes and values that are taken in at one time. Beyond them `give` refuses, and `refresh` stops."""
MAX_FILE = 256 << 10
"""Bytes that are read of one hidden file."""
MAX_CHECKED_EACH_CALL = 16
"""Further hidden files, and the listings of hidden folders, are checked for changes once a second."""
MAX_REPOSITORIES = 20
MAX_COMMITS = 10_000
"""Of the commits that have not been searched before, only so many of the newest are."""
MAX_BLOBS = 2_000

_TEMPLATES = (".env.example", ".env.sample", ".env.template", ".env.dist", ".env.defaults")
_MASK = re.compile(r"\[masked: ([^\]\n]{1,255}?)\\*\]")
_COMMITS_PER_RUN = 500
_CHANGED_BY_NEW_COMMITS = (
    "",
    "/HEAD",
    "/FETCH_HEAD",
    "/logs/HEAD",
    "/logs/refs/stash",
    "/refs/heads",
    "/refs/tags",
    "/objects/pack",
)
_CHANGE = re.compile(rb":[^\0]* (\w+) [A-Z]+\0([^\0]*)\0")
_HEADER = re.compile(rb"(\w+) blob (\d+)\n")
_T = TypeVar("_T")


class Secrets:
    """What one sandbox masks. It is thread-safe, and reads nothing until it is used.

    Call `refresh` as a call begins. Then run commands through `runner`, read jobs through `jobs`, and pass all else
    that is shown or recorded through `masked`.
    """

    def __init__(
        self,
        lanes: LanePool,
        repository: Repository,
        guarded_paths: Callable[[], GuardedPaths],
        context: Callable[[], PolicyContext],
    ) -> None:
        self.jobs = MaskedJobs(lanes.jobs, self.refresh)
        self._lanes, self._repository, self._context = lanes, repository, context
        self._guarded_paths = guarded_paths
        self._state = places.workspace_state_dir(lanes.workspace)
        self._fingerprint_file = str(self._state / "secret-fingerprints")
        self._lock = threading.RLock()
        self._masking = Masking()
        self._names: set[str] = set()
        self._given: dict[bytes, bytes] = {}
        self._found: dict[bytes, bytes] = {}
        self._prints: list[Fingerprint] = []
        self._guarded: GuardedPaths | None = None
        self._hidden: list[str] = []
        self._files: list[str] = []
        self._configs: list[str] = []
        self._listed = 0.0
        self._stamps: dict[str, Stamp | None] = {}
        self._histories: dict[Checkout, _HistorySearch] = {}
        self._in_git: dict[bytes, bytes] = {}

    def refresh(self, history: bool = False) -> Masking:
        """Take in what has changed. `history` is for a command that may read git's objects."""
        with self._lock:
            known = (len(self._found), len(self._in_git), self._prints)
            first = self._guarded is None
            with suppress(SetupError):  # no lane can start either, and the call reports that
                self._read_files(self._guarded_paths())
                if history or (first and os.access(self._state / "secrets-in-git", os.F_OK)):
                    self._read_history()
            if self._has_changed(self._fingerprint_file):
                self._prints = fingerprints.load(self._fingerprint_file)
            if known != (len(self._found), len(self._in_git), self._prints):
                self._rebuild()
            return self._masking

    def give(self, variables: Mapping[str, str], paths: Sequence[str]) -> Masking:
        """Remember what a command is about to get. Returns what is masked in that command's output alone.

        Raises `ToolError` if it is too much to mask, or cannot be remembered.
        """
        values, room = Values(), MAX_TEXT
        for count, path in enumerate(_files_in(path for path in paths if path not in self._configs)):
            content = _start_of(path, room + 1)
            room -= len(content) if values.add_file(path, content) else 0
            if count >= MAX_FILES or room < 0 or len(values) > MAX_VALUES:
                raise ToolError(
                    f"Not run: the rule's `with` reveals more than {MAX_FILES:,} files, {MAX_VALUES:,} values or "
                    f"{size(MAX_TEXT)} of text, which is too much to mask in the output. "
                    "The user can name just the files that the command needs."
                )
        values.remove(_templates_beside(paths, ()))
        for name, value in variables.items():
            values.add_variable(name, value)
        with self._lock:
            if not (sought := _needles(values)).keys() <= self._given.keys():
                try:
                    fingerprints.save(self._fingerprint_file, _needles(values, fingerprints.MIN_IN_BASE64))
                except OSError as error:
                    why = f"{self._fingerprint_file} cannot be written ({error.strerror})"
                    raise ToolError(f"Not run: later calls could not mask the command's secrets, as {why}.") from None
                self._given = sought | self._given
                self._rebuild()
        return Masking(Literals(needles(values.weak))) if values.weak else Masking()

    def runner(self, runner: Runner, history: bool, own: Masking | None = None) -> Runner:
        """The same runner, with what its commands print masked. `own` is what `give` returned for them."""
        current = (lambda: self.refresh(history=True)) if history else (lambda: self._masking)
        return MaskedRunner(runner, current, self.jobs, own or Masking())

    @property
    def masking(self) -> Masking:
        """As of the last `refresh`."""
        return self._masking

    def text(self, text: str) -> str:
        return self._masking.text(text)

    def excerpt(self, data: bytes, start: int, end: int) -> bytes:
        return self._masking.excerpt(data, start, end)

    def masked(self, value: _T) -> _T:
        """A string, or containers and dataclasses of them, with the secrets replaced."""
        masking = self._masking
        if not masking or masking.text(whole := "\n".join(set(_strings(value)))) is whole:
            return value
        copy: _T = _mapped(value, masking.text)
        return copy

    def masks_in(self, text: str) -> list[str]:
        """The names of our masks that stand in the text."""
        return [name for name in _MASK.findall(text) if name in self._names] if "[masked: " in text else []

    def refuse_masks(self, args: Mapping[str, Any]) -> None:
        """Raises `ToolError` if the arguments of a call that may write hold a mask, which would replace its value."""
        texts = list(_strings(args))
        if args.get("encoding") == "base64":
            with suppress(ValueError):
                texts.append(binascii.a2b_base64(str(args.get("content"))).decode("latin-1"))
        if suspects := [text for text in texts if "[masked: " in text]:
            self.refresh(history=True)
            if names := [name for text in suspects for name in self.masks_in(text)]:
                raise ToolError(
                    f"Nothing was changed: [masked: {names[0]}] only stands for a secret that you were not shown, and "
                    "writing it would put the mask in place of the real value. Leave that text out of the call: change "
                    "the text around it with edit_file, or have the code read the value from its environment."
                )

    def refuse_bytes(self, data: Mapping[str, Any]) -> None:
        """Raises `ToolError` if a tool's data is a file's exact bytes with a secret. A masked copy would be corrupt."""
        if self._masking and data.get("encoding") == "base64" and isinstance(content := data.get("content"), str):
            with suppress(ValueError):
                if self._masking.spans(content.encode()) or self._masking.spans(binascii.a2b_base64(content)):
                    raise ToolError(
                        f"{data.get('path')} holds a secret, so its exact bytes are not given. "
                        "Read it as text, where the secret is masked, or copy it with cp."
                    )

    def git_credentials(self) -> tuple[str, ...]:
        """The configuration files of git that hold a credential. Lanes get them without it, unless given the file."""
        with self._lock:
            self.refresh()
            return tuple(path for path in self._configs if split_credentials(read_regular(path) or b"")[1])

    def refuse_edits(self, paths: Sequence[str]) -> None:
        """Raises `ToolError` for a file that a file tool reads without its credential, and so would write without."""
        if any(path in self._configs and path in self.git_credentials() for path in paths):
            raise ToolError(
                "Nothing was changed: that file holds a credential which you are not shown, and which an edit would "
                "lose. Change it with `git config` or `git remote`."
            )

    def _read_files(self, guarded: GuardedPaths) -> None:
        if guarded is not self._guarded:
            self._guarded, self._listed = guarded, 0.0
            self._configs = config_files(self._repository, guarded)
            self._hidden = sorted(guarded.secret, key=_reading_order)
            if any(matcher.active.action is Action.ASK for matcher in self._lanes.policy.book.guarded_reads.matchers):
                book, context = self._lanes.policy.book, self._context()
                entries = ((path, book.hiding_either(path, context)) for path in self._hidden)
                self._hidden = [path for path, entry in entries if not entry or entry.action is Action.DENY]
        if time.monotonic() - self._listed > 1:
            self._files = list(islice(_files_in(self._hidden), MAX_FILES))
            files, configs = self._files, self._configs
            self._listed = time.monotonic()
        else:
            files, configs = self._files[:MAX_CHECKED_EACH_CALL], self._configs[:MAX_CHECKED_EACH_CALL]
        if len(self._found) > 20 * MAX_VALUES:  # files that keep changing must not fill the memory
            self._found, self._stamps, files, configs = {}, {}, self._files, self._configs
        texts = (read_regular(path) or b"" for path in filter(self._has_changed, configs))
        credentials = [found for text in texts for found in split_credentials(text)[1]]
        if (changed := list(filter(self._has_changed, files))) or credentials:
            contents = ((path, _start_of(path, MAX_FILE)) for path in changed)
            values = _values_of(file for file in contents if not self._is_copy_of_a_fixture(file[1], guarded))
            values.remove(_templates_beside(changed, guarded.hidden))
            for credential in credentials:
                values.add("token", credential, "git credential")
            self._found = _needles(values) | self._found

    def _is_copy_of_a_fixture(self, content: bytes, guarded: GuardedPaths) -> bool:
        """Whether a hidden file equals a tracked one that the default rules spare, as after `cp .env.test .env`."""
        return any(
            self._is_denied(path) and not self._is_denied(path, tracked=True) and not covered(path, guarded.hidden)
            for path in self._repository.tracked_with(content)
        )

    def _is_denied(self, path: str, tracked: bool = False) -> bool:
        entry = self._lanes.policy.book.guarded_reads.find(path, False, whole=True, spared=lambda _: tracked)
        return entry is not None and entry.action is Action.DENY

    def _read_history(self) -> None:
        assert self._guarded
        book = self._lanes.policy.book
        matchers = [(m.active.origin.text, m.active.action, m.active.shipped) for m in book.guarded_reads.matchers]
        rules = hashlib.sha256(ascii(matchers).encode()).hexdigest()
        for checkout in self._checkouts():
            if checkout not in self._histories:
                cache_file = self._state / f"git-history-{places.workspace_key(checkout.root)}"
                self._histories[checkout] = _HistorySearch(self._repository, checkout, cache_file)
            blobs = self._histories[checkout].new_blobs(rules, self._is_denied, MAX_FILE, MAX_TEXT)
            # The default rules spare a tracked file, so its values are no secret in its older versions either.
            spared = {blob for blob in blobs if blob.tracked and not self._is_denied(blob.path, tracked=True)}
            if len(spared) < len(blobs):
                values = _values_of((blob.path, blob.content) for blob in blobs if blob not in spared)
                values.remove(_values_of((blob.path, blob.content) for blob in spared))
                values.remove(_templates_beside((blob.path for blob in blobs), self._guarded.hidden))
                self._in_git = _needles(values) | self._in_git
        if self._in_git:  # a command may copy such a value to a file, which a later process then reads without git
            with suppress(OSError):
                (self._state / "secrets-in-git").touch()

    def _checkouts(self) -> list[Checkout]:
        assert self._guarded
        nested = sorted(path for path in self._guarded.git_dirs if path.endswith("/.git"))[:MAX_REPOSITORIES]
        top = self._repository.checkout
        roots = [*map(os.path.dirname, nested), *(self._repository.gitlinks(top) if top else ())]
        roots = [root for root in roots if not top or root != top.root][:MAX_REPOSITORIES]
        return [checkout for checkout in (top, *map(checkout_at, roots)) if checkout]

    def _has_changed(self, path: str) -> bool:
        was, now = self._stamps.get(path), stamp(path, follow=False)
        self._stamps[path] = now
        return now != was

    def _rebuild(self) -> None:
        labels = self._in_git | self._found | self._given
        finders: list[Finder] = [Literals(labels)] if labels else []
        if self._prints:
            unknown = set(self._prints).difference(map(Fingerprints(self._prints).of, labels))
            if unknown:
                finders.append(Fingerprints(unknown))
        shown = {*map(os.fsdecode, set(labels.values())), *(one.label for one in self._prints)}
        self._names.update(_MASK.findall("\n".join(shown)))
        self._masking = Masking(*finders)


def _needles(values: Values, in_base64: int = 0) -> dict[bytes, bytes]:
    return needles_in_context(values.weak) | needles(values.strong, in_base64)


def _values_of(files: Iterable[tuple[str, bytes]]) -> Values:
    """The values in some files, each given as its path and content, as far as the limits allow."""
    values, room = Values(), MAX_TEXT
    for path, content in files:
        room -= len(content) if values.add_file(path, content) else len(content) // 16
        if room < 0 or len(values) > MAX_VALUES:
            break
    return values


def _templates_beside(paths: Iterable[str], hidden: Container[str]) -> Values:
    """The values of the readable examples that these files may have been copied from. Those are no secret."""
    folders = {os.path.dirname(path) for path in paths if ".env" in os.path.basename(path)}
    templates = (f"{folder}/{name}" for folder in folders for name in _TEMPLATES)
    return _values_of((path, _start_of(path, MAX_FILE)) for path in templates if not covered(path, hidden))


def _reading_order(path: str) -> tuple[bool, bool, int, str]:
    """If not all can be read, dotenv files come first, then other single files, and those nearer the top."""
    return ".env" not in os.path.basename(path), is_folder(path), path.count("/"), path


def _files_in(paths: Iterable[str]) -> Iterator[str]:
    for path in paths:
        if is_folder(path):
            yield from (f"{folder}/{name}" for folder, _, names in os.walk(path) for name in sorted(names))
        else:
            yield path


def _start_of(path: str, length: int) -> bytes:
    """The start of a file, or nothing if it is unreadable, or a link, which a lane may have made."""
    with suppress(OSError):
        if os.path.isfile(path):
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
                return file.read(length) or b""
    return b""


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    """The value with `change` applied to each plain string in it."""
    if type(value) is str:
        return change(value)
    if isinstance(value, Mapping):
        return {key: _mapped(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, change) for item in value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{name: _mapped(getattr(value, name), change) for name in value.__dataclass_fields__})
    return value


def _strings(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), str):
            yield value
        elif isinstance(value, list | tuple):
            pending += value
        elif hasattr(value, "__dataclass_fields__"):
            pending += (getattr(value, name) for name in value.__dataclass_fields__)
        elif isinstance(value, Mapping):
            pending += value.values()


class _Blob(NamedTuple):
    path: str
    content: bytes
    tracked: bool
    """Whether the index holds the same content now, under any name."""


class _HistorySearch:
    """Finds the files with hidden names that one repository still holds, in stashes, old commits and other branches.

    `cache_file` tells later processes what has been searched. It holds ids and names, and no content.
    """

    def __init__(self, repository: Repository, checkout: Checkout, cache_file: Path) -> None:
        self._repository, self._checkout, self._cache_file = repository, checkout, cache_file
        self._stamped = [
            folder + name for folder in {checkout.git_dir, checkout.common_dir} for name in _CHANGED_BY_NEW_COMMITS
        ]
        self._stamps: object = None
        self._returned: set[str] = set()

    def new_blobs(self, rules: str, is_guarded: Callable[[str], bool], each: int, total: int) -> list[_Blob]:
        """The blobs whose path `is_guarded`, up to `each` bytes a blob and `total` in all, if any of them is new.

        `rules` names what `is_guarded` depends on. When that changes, all commits are searched again.
        """
        stamps = (rules, [stamp(path, follow=False) for path in self._stamped])
        if stamps == self._stamps:
            return []
        self._stamps, paths = stamps, self._search(rules, is_guarded)
        if paths.keys() <= self._returned:
            return []
        self._returned.update(paths)
        wanted = []
        for blob, length in re.findall(
            r"(\w+) blob (\d+)", self._run("cat-file", "--batch-check", lines=paths).decode()
        ):
            if int(length) <= min(each, total):
                wanted.append(blob)
                total -= int(length)
        tracked = self._repository.indexed_blobs(self._checkout)
        blobs, printed, at = [], self._run("cat-file", "--batch", lines=wanted), 0
        while header := _HEADER.match(printed, at):
            at = header.end() + int(header[2]) + 1
            blob = header[1].decode()
            blobs.append(_Blob(paths[blob], printed[header.end() : at - 1], blob in tracked))
        return blobs

    def _search(self, rules: str, is_guarded: Callable[[str], bool]) -> dict[str, str]:
        """By id, the path of each guarded blob. Only the commits that the cache does not cover are searched.

        A tip is a commit that a ref or a reflog names. git is given only the new tips to start from: with `--all`, it
        would walk the whole history each time, just to learn that the oldest tag has been searched.
        """
        searched, blobs = self._load(rules)
        tips = set(self._run("rev-list", "--no-walk", "--all", "--reflog", "--ignore-missing").decode().split())
        if not (new := tips.difference(searched)):
            return blobs
        bounds = [*new, *(f"^{tip}" for tip in searched)]
        commits = self._run("rev-list", "--ignore-missing", f"-{MAX_COMMITS}", "--stdin", lines=bounds).decode().split()
        judged: dict[bytes, bool] = {}
        whole = True
        for start in range(0, len(commits), _COMMITS_PER_RUN):
            compare = ("diff-tree", "--stdin", "--always", "--root", "-r", "-c", "-z", "--raw", "--no-renames")
            changes = self._run(*compare, lines=commits[start : start + _COMMITS_PER_RUN])
            whole = whole and bool(changes)
            for blob, name in _CHANGE.findall(changes):
                if name not in judged:
                    judged[name] = is_guarded(self._path(name))
                if judged[name] and blob.strip(b"0") and len(blobs) < MAX_BLOBS:
                    blobs.setdefault(blob.decode(), self._path(name))
        if commits and whole:
            self._save(rules, sorted(tips), blobs)
        return blobs

    def _path(self, name: bytes) -> str:
        return f"{self._checkout.root}/{os.fsdecode(name)}"

    def _run(self, *words: str, lines: Iterable[str] = ()) -> bytes:
        return self._repository.git.run(self._checkout, *words, stdin="".join(f"{line}\n" for line in lines).encode())

    def _load(self, rules: str) -> tuple[list[str], dict[str, str]]:
        with suppress(ValueError, TypeError, KeyError):
            cached = json.loads(read_regular(str(self._cache_file), 64 << 20) or b"")
            if cached["rules"] == rules:
                return list(cached["tips"]), dict(cached["blobs"])
        return [], {}

    def _save(self, rules: str, tips: list[str], blobs: dict[str, str]) -> None:
        """The cache only saves time, so a failure to write it is no error."""
        data = json.dumps({"rules": rules, "tips": tips, "blobs": blobs}).encode()
        with suppress(OSError):
            write_atomically(self._cache_file, data, durable=False)
