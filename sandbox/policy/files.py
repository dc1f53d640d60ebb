"""A policy file: its bytes, what it says once it is validated, and errors that name its lines."""

from __future__ import annotations

import os
import shlex
import stat
from collections.abc import Iterable
from difflib import get_close_matches
from typing import NamedTuple

from sandbox.errors import PolicyError
from sandbox.fs.nofollow import NoFollowDir
from sandbox.policy.schema import Document
from sandbox.text import size, visible

MAX_BYTES = 4 << 20

Place = tuple[str | int, ...]
"""The keys and list positions that lead to a value, such as `("deny", 0, "except")`."""


class PolicyFile(NamedTuple):
    path: str
    document: Document
    lines: dict[Place, int]

    def line(self, *place: str | int) -> int:
        return line_of(self.lines, place)

    def error(self, cause: str, *place: str | int) -> PolicyError:
        return error_at(self.path, self.line(*place), cause)


def read_bytes(path: str, resolved: str | None = None) -> bytes | None:
    """Read a file, or return None if there is none. A FIFO or a device is an error, never a wait.

    A caller that has checked where `path` leads passes that as `resolved`. No link is then followed, so one that is
    swapped in after the check cannot lead elsewhere.
    """

    def opener(name: str, flags: int) -> int:
        if resolved is None:
            return os.open(name, flags | os.O_NONBLOCK)
        with NoFollowDir("/") as tree:
            return os.open(tree.at(resolved[1:]), flags | os.O_NONBLOCK | os.O_NOFOLLOW)

    try:
        with open(path, "rb", opener=opener) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise error_at(path, None, "a policy must be a regular file")
            content = file.read(MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        if os.path.islink(path):
            raise error_at(path, None, "this link leads nowhere") from None
        return None
    except OSError as error:
        raise error_at(path, None, f"cannot read the policy: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise error_at(path, None, f"a policy can be at most {size(MAX_BYTES)}")
    return content


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that a misspelled word most likely means."""
    return next(iter(get_close_matches(word.lower(), list(choices), n=1)), None)


def line_of(lines: dict[Place, int], place: Place) -> int:
    while place and place not in lines:
        place = place[:-1]
    return lines.get(place, 1)


def error_at(path: str, line: int | None, cause: str) -> PolicyError:
    return PolicyError(visible(f"{path}:{line}: {cause}." if line else f"{path}: {cause}.", one_line=True))


def unquoted_error(path: str) -> PolicyError:
    """The error for a file that a workspace's policy extends. That may be a secret, so nothing of it is quoted."""
    command = shlex.join(["sandbox", "policy", "test", "--policy", path])
    return error_at(path, None, f"this is not a valid policy. `{command}` shows the line and the cause")
