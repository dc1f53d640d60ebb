"""The record, kept outside a workspace, of which version of its policy a person has accepted."""

import json
from pathlib import Path
from typing import NamedTuple

from sandbox import places
from sandbox.errors import PolicyError

_VERSION = 1


class TrustRecord(NamedTuple):
    sha256: str
    files: list[str] | None
    """The resolved paths of the accepted files. Older records do not list them."""


def record_file(workspace: str) -> Path:
    return places.workspace_state_dir(workspace) / "trust.json"


def recorded(workspace: str) -> TrustRecord | None:
    """What was last accepted. A damaged record trusts nothing."""
    path = record_file(workspace)
    try:
        entry = json.loads(path.read_bytes())
        if entry["version"] > _VERSION:
            raise PolicyError(f"{path} was written by a newer release. Upgrade sandbox, or run `sandbox trust` again.")
        return TrustRecord(str(entry["sha256"]), list(entry["files"]) if "files" in entry else None)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def record(workspace: str, accepted: TrustRecord) -> None:
    record_file(workspace).write_text(json.dumps({"version": _VERSION, **accepted._asdict()}) + "\n")


def withdraw(workspace: str) -> None:
    record_file(workspace).unlink(missing_ok=True)
