"""One /tmp for the agent. Its own file tools work on the host's, and its commands on the sandbox's.

The sandbox's copy is the true one. It is copied out before a tool uses a file, and back in after the tool changed it.
"""

from __future__ import annotations

import errno
import os
from contextlib import suppress
from typing import TYPE_CHECKING

from sandbox.errors import ToolError
from sandbox.fs.files import Stamp, stamp
from sandbox.fs.paths import covered, opened_folder, parents, read_regular
from sandbox.lanes.lane_files import MAX_FILE, Files
from sandbox.model import Lane, Process
from sandbox.policy.context import SCRATCH

if TYPE_CHECKING:
    from sandbox.workspace.door import Workspace


class Mirror:
    """Every path is in /tmp, and resolved on the host."""

    def __init__(self) -> None:
        self._copies: dict[str, Stamp | None] = {}
        self._folders: set[str] = set()

    def is_free(self, workspace: Workspace, path: str, agents_own: tuple[str, ...]) -> bool:
        """Whether writing this path on the host disturbs nothing that the host had."""
        if covered(path, agents_own) or self._is_copy(path):
            return True
        if os.path.lexists(path) or workspace.policy.protected(path):
            return False
        return next(filter(os.path.lexists, parents(path))) in (SCRATCH, *self._folders)

    def inside(self, workspace: Workspace, path: str) -> bytes | None:
        """What the sandbox has there. Raises `ToolError` for anything but a file or nothing."""
        try:
            with workspace.lease(Lane.READ) as visit:
                return Files(visit).load(path)[0]
        except FileNotFoundError:
            return None
        except OSError as error:
            what = {errno.EISDIR: "a folder", errno.ELOOP: "behind a link"}.get(error.errno or 0, "no ordinary file")
            raise ToolError(
                f"{path} is {what} in the sandbox's own /tmp, which this tool cannot see. Use a shell command."
            ) from None

    def copy_out(self, path: str, content: bytes | None) -> None:
        """For a path that is free."""
        self._folders.update(folder for folder in parents(path) if not os.path.lexists(folder))
        if content is None:
            if self._is_copy(path):
                os.unlink(path)
        elif content != read_regular(path, MAX_FILE):
            folder, name = os.path.split(path)
            with opened_folder(folder, create=True) as opened:
                with suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=opened)
                with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=opened), "wb") as file:
                    file.write(content)
            self._copies[path] = stamp(path)

    def copy_in(self, workspace: Workspace, path: str, was: Stamp | None) -> None:
        """If the tool has changed the file since it `was` so."""
        if stamp(path) == was or os.path.realpath(path) != path:
            return
        self._copies[path] = stamp(path)
        content, before = read_regular(path, MAX_FILE), self.inside(workspace, path)
        with workspace.lease(Lane.READ) as visit:
            if content is not None:
                Files(visit).replace(path, before, content)
            elif before is not None:
                visit.run(Process(("rm", "-f", "--", path), SCRATCH, workspace.policy.limits.timeout))

    def _is_copy(self, path: str) -> bool:
        return self._copies.get(path) is not None and self._copies[path] == stamp(path)
