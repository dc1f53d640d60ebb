"""Where a workspace's changes are stored. Every call looks for the journal, so this module stands apart."""

from pathlib import Path

from sandbox import places


def root(workspace: str) -> Path:
    return places.workspace_state_dir(workspace) / "changes"


def journal(workspace: str) -> Path:
    """It exists while the workspace is being changed, and after a process died in the midst of that."""
    return root(workspace) / "journal"
