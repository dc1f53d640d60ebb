"""Requests that wait for an answer, shared by every process that works on a workspace.

A request is one file that never changes. Its answer is a second file, whose name holds the digest of the first, so
an answer fits nothing but the request that it was given to. Creating a link and unlinking are atomic: one answer
wins, and one taker.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import re
import threading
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
from sandbox.fs.paths import status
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
        """Ids, each with its file's time. These are kept for days, and need not be read at each poll."""

    def add(self, request: Request, expiry: float = EXPIRY) -> None:
        """Queue a request. It and its answer are void after `expiry` seconds."""
        os.close(self._add(request, expiry, awaited=False))

    def all(self) -> list[Request]:
        """The requests that can be answered now, oldest first."""
        return [entry.request for entry in self.unanswered()]

    def unanswered(self) -> list[PendingRequest]:
        paths = self._folder.glob("*.request")
        files = {(path.stem, file.st_mtime_ns) for path in paths if (file := status(str(path)))}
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
            with path.open("rb") as file:
                data, held = file.read(), _locked(file.fileno())
        except FileNotFoundError:
            return None
        entry = self._parsed(data, path)
        if (entry.awaited and not held) or time.time() > entry.expires + _KEPT_AFTER_EXPIRY:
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
        """Record the first answer. Given the entry that a person saw, it answers that one or nothing."""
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
            os.close(self._create(self._answer_file(now), {"answer": asdict(answer)}))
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
        queued: list[tuple[str, int]] = []
        try:
            for request in requests:
                # One call may ask about several hosts at once.
                id = f"{request.id}-{os.urandom(2).hex()}" if request.host else request.id
                queued.append((id, self._add(replace(request, id=id), _KEPT_AFTER_EXPIRY, awaited=True)))
            return [self._attend(id, cancel, while_watched) for id, _ in queued]
        finally:
            for id, descriptor in queued:
                self._remove(id)
                os.close(descriptor)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Let callers know that a person is there to answer."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            yield
        finally:
            os.close(descriptor)

    def watched(self) -> bool:
        try:
            descriptor = os.open(self._folder, os.O_RDONLY)
        except FileNotFoundError:
            return False
        try:
            return _locked(descriptor, fcntl.LOCK_EX)
        finally:
            os.close(descriptor)

    def _attend(self, id: str, cancel: Cancel, while_watched: bool) -> Answer:
        while True:
            deserted = while_watched and not self.watched()
            if answer := self.wait(id, 0 if deserted else 0.5, cancel):
                return answer
            if deserted or cancel.cancelled or not self._request_file(id).exists():
                why = "`sandbox watch` ended without answering." if deserted else "The request was withdrawn."
                return Answer.unanswered(why)

    def _add(self, request: Request, expiry: float, awaited: bool) -> int:
        if not _ID.fullmatch(request.id):
            raise PendingError(f"{request.id!r} cannot be the id of a request.")
        now, request = time.time(), replace(request, args=dict(request.args), context=dict(request.context))
        stored = {"created": now, "expires": now + expiry, "awaited": awaited, "request": asdict(request)}
        try:
            return self._create(self._request_file(request.id), stored)
        except FileExistsError:
            raise PendingError(f"Request {request.id} is already pending.") from None

    def _create(self, path: Path, content: dict[str, Any]) -> int:
        """Make the whole file appear at once. It is locked for as long as the descriptor stays open."""
        data = json.dumps({"version": VERSION, **content}, default=dict).encode()
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self._folder / f".{os.getpid()}-{threading.get_ident()}"
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            with open(descriptor, "wb", closefd=False) as file:
                file.write(data)
            os.fsync(descriptor)
            os.link(draft, path)
        except BaseException:
            os.close(descriptor)
            raise
        finally:
            draft.unlink()
        return descriptor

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


def _locked(descriptor: int, probe: int = fcntl.LOCK_SH) -> bool:
    try:
        fcntl.flock(descriptor, probe | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        raise PendingError(f"{path} is damaged ({error!r}). Delete it, and make the call again.") from None


def _parse(data: bytes, path: Path) -> PendingRequest:
    digest = hashlib.sha256(data).hexdigest()[:32]
    with _reading(path):
        stored = _load(data, path)
        return PendingRequest(
            _request(stored["request"]), stored["created"], stored["expires"], None, stored["awaited"], digest
        )


def _load(data: bytes, path: Path) -> dict[str, Any]:
    stored: dict[str, Any] = json.loads(data)
    if stored["version"] > VERSION:
        raise PendingError(f"{path} has format {stored['version']}, from a newer release. Upgrade sandbox to read it.")
    return stored


def _request(stored: dict[str, Any]) -> Request:
    return _revive(
        Request,
        stored,
        verdict=lambda verdict: _judged(
            Verdict,
            verdict,
            lane=Lane,
            access=lambda access: _revive(Access, access),
            parts=lambda parts: [_judged(Part, part) for part in parts],
        ),
        changes=lambda changes: [_revive(Change, change, kind=ChangeKind) for change in changes],
        tmp_files=lambda files: [_revive(Change, file, kind=ChangeKind) for file in files],
        grants=lambda grants: [Grant(**grant) for grant in grants],
    )


def _judged(kind: Callable[..., T], stored: dict[str, Any], **convert: Callable[[Any], object]) -> T:
    return _revive(kind, stored, effect=Effect, action=Action, rule=lambda rule: rule and Origin(**rule), **convert)


def _revive(kind: Callable[..., T], stored: dict[str, Any], /, **convert: Callable[[Any], object]) -> T:
    values = {name: convert[name](value) if name in convert else value for name, value in stored.items()}
    return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in values.items()})
