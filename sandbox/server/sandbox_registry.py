"""The sandboxes that a service has, wherever they run: who owns each, what may be created, and the records of both.

    ROOT/records/ID.draft     it is being made, and nobody has it yet
    ROOT/records/ID.json      its owner, policy and expiry
    ROOT/records/ID.removed   the same once it is removed, which tells whose audit log is left

A sandbox's files are only ever deleted because its record says so.
"""

from __future__ import annotations

import logging
import os
import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from threading import Lock
from typing import Generic, Protocol, TypeVar

from sandbox.errors import PolicyError, SetupError, explained
from sandbox.fs import stored
from sandbox.fs.files import sync, try_lock, write_atomically
from sandbox.remote.wire import NewFork, NewSandbox, SandboxInfo, dumps
from sandbox.server.responses import Problem
from sandbox.server.tokens import Principal
from sandbox.server.workspaces import ServedWorkspace, Workspaces, no_such_sandbox
from sandbox.workspace.origin import restriction
from sandbox.workspace.throwaway import check_first_files

VERSION = 1


@dataclass(frozen=True, slots=True)
class RegistrySettings:
    root: Path
    policies: Mapping[str, str] = field(default_factory=lambda: {"default": "default", "read-only": "read-only"})
    """By the name that clients use, a shipped policy's name or a file. The first is the default."""
    images: tuple[str, ...] = ()
    """Names, in which `*` stands for any text."""
    max_sandboxes: int = 2000
    max_per_token: int = 1000


class Registered(Protocol):
    """A sandbox that exists."""

    @property
    def info(self) -> SandboxInfo: ...

    @property
    def served(self) -> ServedWorkspace: ...

    @property
    def awake(self) -> bool: ...


H = TypeVar("H", bound=Registered)
Info = TypeVar("Info", bound=SandboxInfo)


class SandboxRegistry(Workspaces, Generic[H]):
    """Thread-safe. Only one process at a time can have a root."""

    def __init__(self, settings: RegistrySettings) -> None:
        self.settings, self.root = settings, settings.root.resolve()
        self._records = self.root / "records"
        for folder in (self.root, self._records):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if (lock := try_lock(self._records)) is None:
            raise SetupError(f"Another server is using {self.root}. Stop it, or choose another root.")
        self._root_lock, self._lock = lock, Lock()
        self._default_policy = next(iter(settings.policies))
        self._hosted: dict[str, H] = {}
        self._creating: list[str] = []
        """The owner of each sandbox that is being made, and so already counts."""

    @abstractmethod
    def create(self, owner: str, asked: NewSandbox) -> H:
        """It blocks, so use it in a thread."""

    def fork(self, parent: H, owner: str, asked: NewFork) -> H:
        """As `create`, with the parent's files, policy and image."""
        raise Problem(501, "This server cannot fork a sandbox.")

    @abstractmethod
    def remove(self, hosted: H) -> None:
        """End its calls, and delete its files, its history and its waiting requests. Its audit log stays."""

    @abstractmethod
    def _as_served(self, info: SandboxInfo) -> ServedWorkspace: ...

    def all(self) -> list[ServedWorkspace]:
        return [hosted.served for hosted in self.hosted()]

    def get(self, id: str) -> ServedWorkspace | None:
        hosted = self._hosted.get(id)
        return hosted.served if hosted else None

    def recorded(self, principal: Principal, only: str | None = None) -> list[ServedWorkspace]:
        found = {each.id: each for each in (*self.all(), *map(self._as_served, self._removed(only)))}
        return [each for each in found.values() if principal.sees(each.owner) and only in (None, each.id)]

    def hosted(self) -> list[H]:
        return list(self._hosted.values())

    def hosted_for(self, id: str, principal: Principal) -> H:
        hosted = self._hosted.get(id)
        if hosted is None or not principal.sees(hosted.info.owner):
            raise no_such_sandbox(id)
        return hosted

    @contextmanager
    def _admitted(self, owner: str, asked: NewSandbox) -> Iterator[str]:
        """Refuse a new sandbox, or count it for the length of the block. Gives the name of its policy."""
        settings, policy = self.settings, self._default_policy if asked.policy is None else asked.policy
        self._require_offered(policy, asked.image, 403)
        if asked.workdir and not asked.image:
            raise Problem(422, "`workdir` is a folder of an image. Name the `image` too.")
        if asked.restrict:
            try:
                restriction(asked.restrict)
            except PolicyError as error:
                raise Problem(422, str(error)) from None
        check_first_files(asked.files)
        with self._lock:
            owners = [*self._creating, *(hosted.info.owner for hosted in self.hosted())]
            if owners.count(owner) >= settings.max_per_token:
                raise Problem(429, f"A token can have {settings.max_per_token:,} sandboxes. Remove one first.")
            if len(owners) >= settings.max_sandboxes:
                raise Problem(429, f"This server can have {settings.max_sandboxes:,} sandboxes. Remove one first.")
            self._creating.append(owner)
        try:
            yield policy
        finally:
            self._creating.remove(owner)

    def _require_offered(self, policy: str, image: str | None, status: int) -> None:
        policies, images = self.settings.policies, self.settings.images
        if policy not in policies:
            raise Problem(status, f"This server does not offer the policy {policy!r}. It offers {', '.join(policies)}.")
        if image is not None and not any(fnmatchcase(image, offered) for offered in images):
            offered = ", ".join(images) or "none"
            raise Problem(status, f"This server does not offer the image {image!r}. It offers {offered}.")

    def _record(self, id: str, state: str) -> Path:
        return self._records / f"{id}.{state}"

    def _store(self, info: SandboxInfo) -> None:
        """Turn a draft into a sandbox that outlasts this process."""
        write_atomically(self._record(info.id, "json"), dumps({"version": VERSION, **dict(info)}), durable=True)
        self._record(info.id, "draft").unlink()

    def _store_removal(self, id: str) -> bool:
        """From here on the sandbox does not exist, also after a kill. False if another caller came first."""
        if self._hosted.pop(id, None) is None:
            return False
        self._record(id, "json").rename(self._record(id, "removed"))
        sync(self._records)
        return True

    def _stored(self, kind: type[Info]) -> list[Info]:
        """The sandboxes that exist, oldest first."""
        return sorted((_read(path, kind) for path in self._records.glob("*.json")), key=lambda info: info.created)

    def _removed(self, only: str | None = None) -> list[SandboxInfo]:
        """There is a record of every sandbox that ever was, so one that is named is read alone."""
        if only is None:
            return [_read(path, SandboxInfo) for path in self._records.glob("*.removed")]
        path = self._record(only, "removed")
        return [_read(path, SandboxInfo)] if only.isalnum() and os.path.exists(path) else []


def new_info(id: str, owner: str, workspace: str, policy: str, asked: NewSandbox) -> SandboxInfo:
    now = time.time()
    return SandboxInfo(
        id=id,
        name=asked.name,
        owner=owner,
        workspace=workspace,
        policy=policy,
        image=asked.image,
        created=now,
        expires=asked.expires_after and now + asked.expires_after,
        expires_after_idle=asked.expires_after_idle,
        workdir=asked.workdir,
        restrict=asked.restrict,
        volume=asked.volume,
        jobs_count_as_use=asked.jobs_count_as_use,
    )


def as_twin(parent: SandboxInfo, asked: NewFork) -> NewSandbox:
    """What to create for a fork. Unless it is given a lifetime, it expires when idle as its parent does."""
    inherited = parent.model_dump(include={"policy", "image", "restrict", "volume", "jobs_count_as_use"})
    if asked.expires_after is None and asked.expires_after_idle is None:
        asked = asked.model_copy(update={"expires_after_idle": parent.expires_after_idle})
    return NewSandbox(**dict(asked), **inherited, workdir=parent.workdir if parent.image else None)


@contextmanager
def logging_faults() -> Iterator[None]:
    """Nobody waits for the work of the background, and one fault must not end all expiry."""
    try:
        yield
    except Exception as error:
        logging.getLogger("sandbox").warning("%s", explained(error))


def _read(path: Path, kind: type[Info]) -> Info:
    if_damaged = ". Restore it, or delete it to give up that sandbox."
    return stored.read(path, kind, VERSION, "Upgrade sandbox to serve this root.", if_damaged)
