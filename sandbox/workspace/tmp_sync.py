"""Gives an agent one /tmp, although its own file tools use the host's and its commands use the sandbox's.

The sandbox's copy of a file is the true one. It is copied out to the host before a tool uses the file, and back in
after the tool has changed it. What the host already had in its /tmp is never overwritten by a copy.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from sandbox.errors import ToolError
from sandbox.fs.files import Stamp, stamp
from sandbox.fs.nofollow import opened_folder
from sandbox.fs.paths import covered, parents, read_regular
from sandbox.lanes.lane_files import Files
from sandbox.lanes.pool import Lease
from sandbox.model import MAX_FILE_BYTES, Process
from sandbox.policy import Policy
from sandbox.policy.context import SCRATCH

Stamps = dict[str, Stamp | None]


class TmpSync:
    """Every path that it takes is in /tmp, and resolved on the host."""

    def __init__(self, read_lane: Callable[[], Lease], policy: Callable[[], Policy]) -> None:
        self._read_lane, self._policy = read_lane, policy
        self._copies: Stamps = {}
        """The host's files that are copies of the sandbox's, as they were when last copied."""
        self._folders: set[str] = set()
        """The host's folders that were made for such copies."""

    def is_free(self, path: str, agent_scratch: tuple[str, ...]) -> bool:
        """Whether writing this path on the host disturbs nothing that the host had."""
        if covered(path, agent_scratch) or self._is_copy(path):
            return True
        if os.path.lexists(path) or self._policy().protected(path):
            return False
        return next(filter(os.path.lexists, parents(path))) in (SCRATCH, *self._folders)

    def read_inside(self, path: str) -> bytes | None:
        """What the sandbox has there. Raises `ToolError` for anything but a file or nothing."""
        try:
            with self._read_lane() as lease:
                return Files(lease).load(path)[0]
        except FileNotFoundError:
            return None
        except OSError as error:
            what = {errno.EISDIR: "a folder", errno.ELOOP: "behind a link"}.get(error.errno or 0, "no ordinary file")
            raise ToolError(
                f"{path} is {what} in the sandbox's own /tmp, which this tool cannot see. Use a shell command."
            ) from None

    def copy_out(self, contents: Mapping[str, bytes | None], edits: Iterable[str]) -> Stamps:
        """Make free paths on the host hold what `read_inside` found. Returns the stamps of `edits`, for `copy_in`."""
        for path, content in contents.items():
            self._copy_out(path, content)
        return {path: stamp(path) for path in edits}

    def copy_in(self, stamps: Stamps) -> None:
        """Bring those files that have changed on the host into the sandbox, or delete them there."""
        for path, was in stamps.items():
            if stamp(path) != was and os.path.realpath(path) == path:
                self._copy_in(path)

    def _copy_in(self, path: str) -> None:
        self._copies[path] = stamp(path)
        content, before = read_regular(path, MAX_FILE_BYTES), self.read_inside(path)
        with self._read_lane() as lease:
            if content is not None:
                Files(lease).replace(path, before, content)
            elif before is not None:
                lease.run(Process(("rm", "-f", "--", path), SCRATCH, self._policy().limits.timeout))

    def _copy_out(self, path: str, content: bytes | None) -> None:
        self._folders.update(folder for folder in parents(path) if not os.path.lexists(folder))
        if content is None:
            if self._is_copy(path):
                os.unlink(path)
        elif content != read_regular(path, MAX_FILE_BYTES):
            folder, name = os.path.split(path)
            with opened_folder(folder, create=True) as opened:
                with suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=opened)
                with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=opened), "wb") as file:
                    file.write(content)
            self._copies[path] = stamp(path)

    def _is_copy(self, path: str) -> bool:
        return self._copies.get(path) is not None and self._copies[path] == stamp(path)
