"""Requests that wait for an answer, shared by every process that works on a workspace.

A request is one file that never changes. Its answer is a second file, whose name holds the digest of the first, so
an answer fits nothing but the request that it was given to. Each file appears by `link` and goes by `unlink`, which
are atomic, so only one answer counts and only one caller takes it.

Locks show who is alive. A caller that waits holds one on its request, which is void without it, and each
`sandbox watch` or open web page holds a shared one on the folder.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from sandbox.approval.request import Answer, Grant, Request
from sandbox.cancel import Cancel
from sandbox.errors import SandboxError
from sandbox.fs.files import FileLock, is_held, locked, stamp
from sandbox.fs.system import sync_file
from sandbox.model import Access, Action, Change, ChangeKind, Effect, Lane, Origin, Part, Verdict
from sandbox.places import workspace_state_dir

T = TypeVar("T")

VERSION = 1
EXPIRY = 3600.0
_KEPT_AFTER_EXPIRY = 7 * 86400.0
_POLL = 0.05
_ID = re.compile(r"[\w-]{1,100}", re.ASCII)
_EXPIRED = Answer.unanswered("The request expired. Make the call again if it is still needed.")


class PendingError(SandboxError):
    """There is no such request, or it can no longer be answered."""


@dataclass(frozen=True, slots=True)
class PendingRequest:
    request: Request
    created: float
    expires: float
    answer: Answer | None
    """A no once the request has expired, whatever was answered."""
    awaited: bool
    """Whether the caller is still waiting, and so needs no `resume`."""
    digest: str


class Pending:
    def __init__(self, workspace: str) -> None:
        self._folder = workspace_state_dir(workspace) / "pending"
        self._parsed = lru_cache(maxsize=64)(_parse)  # For those who poll.
        self._expired: set[tuple[str, int]] = set()
        """The ids and file times of expired requests, which stay for days and need not be read at each poll."""

    def add(self, request: Request, expiry: float = EXPIRY) -> None:
        """Queue a request. It and its answer are void after `expiry` seconds."""
        self._add(request, expiry, awaited=False).release()

    def all(self) -> list[Request]:
        """The requests that can be answered now, oldest first."""
        return [entry.request for entry in self.unanswered()]

    def unanswered(self) -> list[PendingRequest]:
        paths = self._folder.glob("*.request")
        files = {(path.stem, file.mtime_ns) for path in paths if (file := stamp(path))}
        found = {file: entry for file in files - self._expired if (entry := self.entry(file[0]))}
        self._expired = (self._expired & files) | {file for file in found if found[file].answer is _EXPIRED}
        return sorted((entry for entry in found.values() if not entry.answer), key=lambda entry: entry.created)

    def is_open(self, entry: PendingRequest) -> bool:
        """Whether that very request still waits for an answer."""
        return self.entry(entry.request.id) == entry and not entry.answer

    def get(self, id: str) -> Request | None:
        entry = self.entry(id)
        return entry.request if entry else None

    def entry(self, id: str) -> PendingRequest | None:
        if not _ID.fullmatch(id):
            return None
        path = self._request_file(id)
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            return None
        entry = self._parsed(data, path)
        if (entry.awaited and not is_held(path)) or time.time() > entry.expires + _KEPT_AFTER_EXPIRY:
            self._remove(id)
            return None
        return replace(entry, answer=self._answer_to(entry))

    def find(self, start: str) -> PendingRequest:
        """The one request whose id starts as typed."""
        ids = sorted(path.stem for path in self._folder.glob("*.request") if start and path.stem.startswith(start))
        if len(ids) > 1 and start not in ids:
            raise PendingError(f"{start} is the start of several ids: {', '.join(ids)}. Type more of it.")
        entry = self.entry(ids[0]) if ids else None
        if entry is None:
            raise PendingError(f"No request {start} is pending in this workspace. `sandbox pending` lists them.")
        return entry

    def answer(self, id: str | PendingRequest, answer: Answer) -> None:
        """Record the first answer. Given the entry that a person saw, it fails if the request has since changed."""
        shown = self.find(id) if isinstance(id, str) else id
        name = shown.request.id
        now = self.entry(name)
        if now is None or now.digest != shown.digest:
            raise PendingError(f"Request {name} was withdrawn or answered meanwhile.")
        if now.answer is _EXPIRED:
            raise PendingError(f"Request {name} has expired. The call must be made again.")
        if answer.choice not in now.request.choices:
            raise PendingError(f"Request {name} can be answered with: {', '.join(now.request.choices)}.")
        try:
            stored = asdict(now.request.resolve(answer))
        except ValueError as error:
            raise PendingError(f"{error} Request {name} is still open.") from None
        # A release that knows no `paths` refuses a file that has them, and so cannot apply the whole instead.
        if stored["paths"] is None:
            del stored["paths"]
        try:
            self._create(self._answer_file(now), {"answer": stored}).release()
        except FileExistsError:
            raise PendingError(f"Request {name} has already been answered.") from None

    def wait(self, id: str, timeout: float | None = None, cancel: Cancel | None = None) -> Answer | None:
        """The answer, which stays to be taken. None after a timeout, a cancellation or a withdrawal."""
        entry = self.entry(id)
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while entry and self._request_file(id).exists():
            answer = self._answer_to(entry)
            if answer or time.monotonic() >= deadline or (cancel and cancel.cancelled):
                return answer
            time.sleep(_POLL)
        return None

    def take(self, id: str) -> tuple[Request, Answer] | None:
        """Remove an answered or expired request. Only one caller ever gets it."""
        entry = self.entry(id)
        return (entry.request, entry.answer) if entry and entry.answer and self._remove(id) else None

    def withdraw(self, id: str) -> None:
        if _ID.fullmatch(id):
            self._remove(id)

    def ask(self, requests: Sequence[Request], cancel: Cancel, while_watched: bool = False) -> list[Answer]:
        """Queue the requests for as long as this process waits for their answers. `cancel` is the deadline."""
        queued: list[tuple[str, FileLock]] = []
        try:
            for request in requests:
                # One call may ask about several hosts at once.
                id = f"{request.id}-{os.urandom(2).hex()}" if request.host else request.id
                queued.append((id, self._add(replace(request, id=id), _KEPT_AFTER_EXPIRY, awaited=True)))
            return [self._await_answer(id, cancel, while_watched) for id, _ in queued]
        finally:
            for id, lock in queued:
                self._remove(id)
                lock.release()

    def file_of(self, entry: PendingRequest) -> bytes | None:
        """The stored form of a request, for `adopt`. None if it has gone meanwhile."""
        with suppress(FileNotFoundError):
            data = self._request_file(entry.request.id).read_bytes()
            return data if digest_of(data) == entry.digest else None
        return None

    def files(self) -> list[bytes]:
        """The stored form of every request, whether or not anyone still waits for it."""
        return [path.read_bytes() for path in self._folder.glob("*.request")]

    def adopt(self, data: bytes, check: Callable[[PendingRequest], None]) -> tuple[PendingRequest, FileLock | None]:
        """Show a request that waits on another machine, unless `check` raises.

        If its caller waits for it, hold the lock for as long. The first reader after that removes the request.
        """
        check(entry := _parse(data, self._folder))
        path = self._request_file(_checked_id(entry.request.id))
        lock = locked(path) if path.exists() and path.read_bytes() == data else self._link(path, data)
        if not entry.awaited:
            lock.release()
        return entry, lock if entry.awaited else None

    def watching(self) -> FileLock:
        """While this lock is held, callers know that a person is there to answer."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        return locked(self._folder, shared=True)

    def watched(self) -> bool:
        return is_held(self._folder, shared=True)

    def _await_answer(self, id: str, cancel: Cancel, while_watched: bool) -> Answer:
        while True:
            unwatched = while_watched and not self.watched()
            if answer := self.wait(id, 0 if unwatched else 0.5, cancel):
                return answer
            if unwatched or cancel.cancelled or not self._request_file(id).exists():
                why = "The prompt was closed without an answer." if unwatched else "The request was withdrawn."
                return Answer.unanswered(why)

    def _add(self, request: Request, expiry: float, awaited: bool) -> FileLock:
        now, request = time.time(), replace(request, args=dict(request.args), context=dict(request.context))
        stored = {"created": now, "expires": now + expiry, "awaited": awaited, "request": asdict(request)}
        try:
            return self._create(self._request_file(_checked_id(request.id)), stored)
        except FileExistsError:
            raise PendingError(f"Request {request.id} is already pending.") from None

    def _create(self, path: Path, content: dict[str, Any]) -> FileLock:
        return self._link(path, json.dumps({"version": VERSION, **content}, default=dict).encode())

    def _link(self, path: Path, data: bytes) -> FileLock:
        """Make the whole file appear at once, already locked. Unlike an atomic write, this never replaces a file."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self._folder / f".{os.urandom(6).hex()}"
        lock = locked(draft, create=True)
        try:
            draft.write_bytes(data)
            sync_file(lock.descriptor)
            os.link(draft, path)
        except BaseException:
            lock.release()
            raise
        finally:
            draft.unlink()
        return lock

    def _remove(self, id: str) -> bool:
        try:
            self._request_file(id).unlink()
        except FileNotFoundError:
            return False
        for path in self._folder.glob(f"{id}.*.answer"):
            path.unlink(missing_ok=True)
        return True

    def _answer_to(self, entry: PendingRequest) -> Answer | None:
        if time.time() > entry.expires:
            return _EXPIRED
        path = self._answer_file(entry)
        with suppress(FileNotFoundError), _reading(path):
            return Answer(**_load(path.read_bytes(), path)["answer"])
        return None

    def _request_file(self, id: str) -> Path:
        return self._folder / f"{id}.request"

    def _answer_file(self, entry: PendingRequest) -> Path:
        return self._folder / f"{entry.request.id}.{entry.digest}.answer"


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        raise PendingError(f"{path} is damaged ({error!r}). Delete it, and make the call again.") from None


def _checked_id(id: str) -> str:
    if not _ID.fullmatch(id):
        raise PendingError(f"{id!r} cannot be the id of a request.")
    return id


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _parse(data: bytes, path: Path) -> PendingRequest:
    digest = digest_of(data)
    with _reading(path):
        stored = _load(data, path)
        return PendingRequest(
            _request_from_json(stored["request"]), stored["created"], stored["expires"], None, stored["awaited"], digest
        )


def _load(data: bytes, path: Path) -> dict[str, Any]:
    stored: dict[str, Any] = json.loads(data)
    if stored["version"] > VERSION:
        raise PendingError(f"{path} has format {stored['version']}, from a newer release. Upgrade sandbox to read it.")
    return stored


def _request_from_json(stored: dict[str, Any]) -> Request:
    return _from_json(
        Request,
        stored,
        verdict=lambda verdict: _verdict_from_json(
            Verdict,
            verdict,
            lane=Lane,
            access=lambda access: _from_json(Access, access),
            parts=lambda parts: [_verdict_from_json(Part, part) for part in parts],
        ),
        changes=lambda changes: [_from_json(Change, change, kind=ChangeKind) for change in changes],
        tmp_files=lambda files: [_from_json(Change, file, kind=ChangeKind) for file in files],
        grants=lambda grants: [_from_json(Grant, grant) for grant in grants],
    )


def _verdict_from_json(kind: Callable[..., T], stored: dict[str, Any], **convert: Callable[[Any], object]) -> T:
    """A verdict, or one part of it."""
    return _from_json(kind, stored, effect=Effect, action=Action, rule=lambda rule: rule and Origin(**rule), **convert)


def _from_json(kind: Callable[..., T], stored: dict[str, Any], /, **convert: Callable[[Any], object]) -> T:
    """Undo `asdict`: `convert` rebuilds the fields that it names, and lists become tuples."""
    values = {name: convert[name](value) if name in convert else value for name, value in stored.items()}
    return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in values.items()})
