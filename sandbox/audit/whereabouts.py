"""Who makes a call, and in which repository and branch."""

import os

from sandbox.audit.database import Record
from sandbox.places import user_name
from sandbox.workspace.repository import Repository


class Whereabouts:
    def __init__(self, workspace: str) -> None:
        self._fixed = {"workspace": workspace, **whoami()}
        self._repository = Repository(workspace)
        self._kept: tuple[str, object, Record] | None = None

    def now(self) -> Record:
        """In a repository this costs one `stat`, until HEAD changes."""
        if (kept := self._kept) and kept[1] == _stamp(kept[0]):
            return kept[2]
        checkout = self._repository.checkout
        if checkout is None:
            return self._fixed | {"repository": None, "branch": None}
        head = checkout.git_dir + "/HEAD"
        stamp = _stamp(head)
        facts = self._fixed | {"repository": checkout.root, "branch": self._repository.branch()}
        # The reftable format switches branches without touching HEAD.
        self._kept = None if os.path.isdir(checkout.git_dir + "/reftable") else (head, stamp, facts)
        return facts


def _stamp(path: str) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size


def whoami() -> Record:
    return {"user": user_name(), "machine": os.uname().nodename}
