"""What the gateway and a worker say to each other, beyond the public routes that the gateway forwards.

    gateway -> worker   GET  /v1/worker           `Introduction`
                        PUT  /v1/worker/archive   the files of a fork's parent, ahead of the claim
                        POST /v1/worker/claim     `Claim`, which gives the worker its one sandbox
                        GET  /v1/worker/archive   its files, for the fork that `twin` names
                        GET  /v1/worker/idle      seconds since the sandbox was last used
                        POST /v1/worker/flush     returns once the gateway has every record
    worker -> gateway   POST /v1/replica          `ReplicaUpdate`, answered by `ReplicaState`

Pods outlive an upgrade of the gateway, so each end passes over the fields that it does not know.
"""

from __future__ import annotations

from typing import Annotated

from pydantic import ConfigDict, Field

from sandbox.audit.database import GENESIS
from sandbox.remote.wire import MAX_FILES, Label, Message, SandboxInfo
from sandbox.server.tokens import Principal, TokenRole

SANDBOX_ID = r"[0-9a-z]{1,40}"
REPLICA_PATH = "/v1/replica"

MAX_UPDATE = 128 << 20
"""Bytes of one `ReplicaUpdate`. It has room for the largest record, and for all waiting requests."""
MAX_WAITING, MAX_WAITING_BYTES = 1000, 32 << 20
"""How many of one sandbox's requests the gateway shows at a time. The others follow as those are answered."""


class Introduction(Message):
    certificate: str = Field(description="The worker's own, as PEM.")
    proof: str = Field(description="That the certificate is this pod's. See `trust.certificate_of`.")
    claimed: bool


class Claim(Message):
    model_config = ConfigDict(defer_build=False)

    info: SandboxInfo = Field(description="The worker fills in where the files are.")
    credential: str = Field(description="What the worker shows with each `ReplicaUpdate`.")
    files: dict[str, bytes] = Field(default={}, max_length=MAX_FILES)


class ReplicaState(Message):
    """What the gateway has on disk."""

    head: tuple[int, str] = Field(default=(0, GENESIS), description="The number and hash of the last record.")
    waiting: frozenset[str] = Field(default=frozenset(), description="The digests of the requests.")


class ReplicaUpdate(Message):
    after: tuple[int, str] = Field(description="The head that `records` follow. At any other, none is taken.")
    records: list[str] = Field(default=[], description="Their bodies, exactly as they were hashed.")
    policies: dict[str, str] = Field(default={}, description="By digest, the texts that the records may name.")
    writers: Annotated[list[Label], Field(max_length=100)] = Field(default=[], description="Those that are alive.")
    waiting: Annotated[dict[str, str | None], Field(max_length=MAX_WAITING)] = Field(
        default={}, description="By digest, the file of each unanswered request, or null if the gateway has it."
    )


def authorization(sandbox: str, principal: Principal) -> str:
    """The header that says which sandbox is meant, and who asks. It is no secret: TLS proves the sender."""
    return f"Bearer {sandbox}:{principal.role}:{principal.name}"


def parse_authorization(token: str) -> tuple[str, Principal] | None:
    try:
        sandbox, role, name = token.split(":", 2)
        return sandbox, Principal(name, TokenRole(role))
    except ValueError:
        return None
