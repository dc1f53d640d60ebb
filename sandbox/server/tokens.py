"""The tokens that open the service, and what each role may do.

A token is 256 random bits, so a plain SHA-256 is as hard to reverse as the token is to guess. Each is one file in the
state folder, named by that hash. Every request reads its file, so a token that is revoked stops working at once.
"""

from __future__ import annotations

import hashlib
import json
import re
import secrets
import time
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path

from sandbox.errors import SandboxError
from sandbox.fs.files import locked, sync, write_atomically
from sandbox.places import state_dir

VERSION = 1
_NAME = re.compile(r"[A-Za-z0-9][\w.@+-]{0,63}", re.ASCII)
_PREFIX = "sbx_"
"""It lets a scanner for secrets recognise a token."""
_ADOPTED = re.compile(_PREFIX + r"[\w-]{32,200}", re.ASCII)


class TokenRole(StrEnum):
    AGENT = "agent"
    """Creates sandboxes, and uses its own. It can never approve."""
    APPROVER = "approver"
    """Reads all requests, history and records, answers and rewinds. It makes no calls."""
    ADMIN = "admin"
    """Does all of that, in every sandbox."""


@dataclass(frozen=True, slots=True)
class Principal:
    """Who makes a request. Sandboxes belong to the name, so a new token of that name takes them over."""

    name: str
    role: TokenRole

    @property
    def may_approve(self) -> bool:
        return self.role is not TokenRole.AGENT

    def sees(self, owner: str) -> bool:
        return self.role is not TokenRole.AGENT or self.name == owner


@dataclass(frozen=True, slots=True)
class StoredToken:
    name: str
    role: TokenRole
    created: float
    expires: float | None

    @property
    def expired(self) -> bool:
        return self.expires is not None and time.time() >= self.expires


class TokenStore:
    def __init__(self) -> None:
        self._folder = state_dir() / "tokens"

    def create(self, name: str, role: TokenRole, lifetime: float | None = None) -> str:
        """Make a token, which cannot be shown again. `lifetime` is in seconds."""
        token, now = _PREFIX + secrets.token_urlsafe(32), time.time()
        self._add(token, StoredToken(name, role, now, None if lifetime is None else now + lifetime), replace=False)
        return token

    def adopt(self, name: str, role: TokenRole, token: str) -> None:
        """Take a token that an installer made, in place of any of that name. Each is taken once, so revoking lasts."""
        if not _ADOPTED.fullmatch(token):
            raise SandboxError(f"The token for {name} must be {_PREFIX} and at least 32 random letters and digits.")
        if not (taken := Path(self._path(token)).with_suffix(".adopted")).exists():
            self._add(token, StoredToken(name, role, time.time(), None), replace=True)
            write_atomically(taken, b"", durable=True)

    def all(self) -> list[StoredToken]:
        return sorted((stored for _, stored in self._stored()), key=lambda stored: stored.name)

    def revoke(self, name: str) -> None:
        found = self._named(name)
        if not found:
            raise SandboxError(f"There is no token named {name}. `sandbox token list` shows them.")
        for path, _ in found:
            path.unlink(missing_ok=True)
        sync(self._folder)

    def authenticate(self, token: str) -> Principal | None:
        stored = _read(self._path(token))
        return Principal(stored.name, stored.role) if stored and not stored.expired else None

    def _add(self, token: str, stored: StoredToken, replace: bool) -> None:
        if not _NAME.fullmatch(name := stored.name):
            raise SandboxError("A token's name is up to 64 letters, digits and `_.@+-`, and starts with no sign.")
        self._folder.mkdir(mode=0o700, exist_ok=True)
        with locked(self._folder):
            for path, other in self._named(name):
                if not (replace or other.expired):
                    raise SandboxError(f"There is already a token named {name}. Revoke it, or choose another name.")
                path.unlink()
            content = json.dumps({"version": VERSION, **asdict(stored)}).encode()
            write_atomically(self._path(token), content, durable=True)

    def _named(self, name: str) -> list[tuple[Path, StoredToken]]:
        return [(path, stored) for path, stored in self._stored() if stored.name == name]

    def _stored(self) -> list[tuple[Path, StoredToken]]:
        return [(path, stored) for path in self._folder.glob("*.json") if (stored := _read(str(path)))]

    def _path(self, token: str) -> str:
        return f"{self._folder}/{hashlib.sha256(token.encode(errors='replace')).hexdigest()}.json"


def _read(path: str) -> StoredToken | None:
    try:
        with open(path, "rb", buffering=0) as file:
            stored = json.loads(file.read())
        if stored["version"] > VERSION:
            raise SandboxError(f"{path} is from a newer release. Upgrade sandbox to use that token.")
        return StoredToken(stored["name"], TokenRole(stored["role"]), stored["created"], stored["expires"])
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        raise SandboxError(f"{path} is damaged. Delete it, and create that token again.") from None
