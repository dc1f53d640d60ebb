"""The record, kept outside a workspace, of which version of its policy a person has accepted."""

import json
from pathlib import Path

from sandbox import places
from sandbox.errors import PolicyError

_VERSION = 1


def record_file(workspace: str) -> Path:
    return places.workspace_state_dir(workspace) / "trust.json"


def recorded(workspace: str) -> str | None:
    """The trusted fingerprint. A damaged record trusts nothing."""
    path = record_file(workspace)
    try:
        entry = json.loads(path.read_bytes())
        if entry["version"] > _VERSION:
            raise PolicyError(f"{path} was written by a newer release. Upgrade sandbox, or run `sandbox trust` again.")
        return str(entry["sha256"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def record(workspace: str, fingerprint: str) -> None:
    record_file(workspace).write_text(json.dumps({"version": _VERSION, "sha256": fingerprint}) + "\n")


def withdraw(workspace: str) -> None:
    record_file(workspace).unlink(missing_ok=True)
