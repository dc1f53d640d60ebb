"""The user namespace in which an image's files have their owners, and the helpers that run inside it.

| The host's user | The image's root is | Its other ids are |
|---|---|---|
| root | the first of root's range in /etc/subuid, or else `_ROOTS_RANGE` | the rest of that range |
| anyone with a range in /etc/subuid, and newuidmap | that user | that range |
| anyone else, as in a pod | that user | not there |

In the first case the host's root is mapped too, just past the image's ids, or a helper could reach neither our state
nor our Python. So commands never run in this namespace: each lane makes one inside it, which leaves that id out.
"""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from sandbox.errors import SetupError
from sandbox.fs import nofollow
from sandbox.fs.files import StrPath
from sandbox.places import user_name
from sandbox.text import visible

IDS = 65536
"""How many users and groups an image has, where it has more than one."""

_ROOTS_RANGE = 0x7000_0000
"""Above all that useradd, systemd and the kubelet give out by default."""
_RANGES = {"uid": Path("/etc/subuid"), "gid": Path("/etc/subgid")}
SYSTEM_PATH = "/usr/bin:/bin:/usr/local/bin:/run/wrappers/bin:/run/current-system/sw/bin"
"""Not the user's PATH, which may lead into a workspace."""
_ENTER, _APPARMOR_PROFILE = (Path(__file__).with_name(name) for name in ("enter_namespace.py", "bwrap.apparmor"))
_APPARMOR_FORBIDS = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")

_lock = threading.Lock()
_made: dict[bool, UserNamespace] = {}


class IdRange(NamedTuple):
    """One line of a uid_map or a gid_map."""

    inside: int
    outside: int
    length: int


class UserNamespace:
    """It lasts as long as this process, and all of its sandboxes share it."""

    def __init__(self, descriptor: int, uids: Sequence[IdRange], gids: Sequence[IdRange]) -> None:
        self.descriptor = descriptor
        self.uids, self.gids = uids, gids
        self.size = IDS if len(uids) > 1 else 1
        self.root = uids[0].outside, gids[0].outside
        """The user and the group that the image's root is on the host."""

    def command(self, words: Sequence[StrPath]) -> list[str]:
        """A command line that runs `words` as the namespace's root. The process must inherit `descriptor`."""
        return [sys.executable, "-I", "-S", str(_ENTER), str(self.descriptor), *map(str, words)]

    def start(self, words: Sequence[StrPath], stdin: IO[bytes] | int = subprocess.PIPE) -> subprocess.Popen[bytes]:
        """Start a helper, with pipes for its output."""
        return subprocess.Popen(
            self.command(words),
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[self.descriptor],
            env={},
            cwd="/",
        )

    def run(self, words: Sequence[StrPath], purpose: str, stdin: IO[bytes] | int = subprocess.DEVNULL) -> bytes:
        """A helper's output. Its failure is a `SetupError` that says "Cannot `purpose`"."""
        with self.start(words, stdin) as helper:
            return output_of(helper, purpose)

    def remove(self, path: StrPath) -> None:
        """Remove whatever is there, whoever in the namespace owns it."""
        if self.size == 1 or os.getuid() == 0:
            nofollow.remove(path)
        else:
            self.run([system_program("rm"), "-rf", "--", path], f"remove {path}")


def system_program(name: str) -> str:
    if found := shutil.which(name, path=SYSTEM_PATH):
        return found
    raise SetupError(f"This machine has no {name} in {SYSTEM_PATH}. Install it.")


def output_of(helper: subprocess.Popen[bytes], purpose: str) -> bytes:
    output, errors = helper.communicate()
    if helper.returncode:
        cause = errors.decode(errors="replace").strip().rpartition("\n")[2] or f"exit code {helper.returncode}"
        raise SetupError(f"Cannot {purpose}: {visible(cause[:500]).rstrip('.')}.")
    return output


def user_namespace(program: str, many_ids: bool = True) -> UserNamespace:
    """With as many ids as this machine gives, or else with one. `program` is bubblewrap."""
    with _lock:
        if many_ids not in _made:
            uids, gids = id_map("uid", os.getuid(), many_ids), id_map("gid", os.getgid(), many_ids)
            if len(uids) > 1 and len(gids) > 1:
                with suppress(SetupError):  # newuidmap cannot work under no_new_privs, nor root without CAP_SETUID.
                    _made[many_ids] = UserNamespace(make_namespace(program, uids, gids), uids, gids)
        if many_ids not in _made:
            uids, gids = id_map("uid", os.getuid(), False), id_map("gid", os.getgid(), False)
            _made[many_ids] = UserNamespace(make_namespace(program, uids, gids), uids, gids)
        return _made[many_ids]


def id_map(kind: str, own: int, many_ids: bool) -> list[IdRange]:
    """The map to try. `kind` is "uid" or "gid", and `own` is this process's."""
    start = _subordinate_range(kind) if many_ids else None
    if many_ids and os.getuid() == 0:
        return [IdRange(0, start or _ROOTS_RANGE, IDS), IdRange(IDS, own, 1)]
    return [IdRange(0, own, 1), *([IdRange(1, start, IDS - 1)] if start else ())]


def _subordinate_range(kind: str) -> int | None:
    with suppress(OSError):
        for line in _RANGES[kind].read_text(errors="replace").splitlines():
            with suppress(ValueError):
                owner, start, length = line.split(":")
                if owner in (user_name(), str(os.getuid())) and int(length) >= IDS:
                    return int(start)
    return None


def make_namespace(program: str, uids: Sequence[IdRange], gids: Sequence[IdRange]) -> int:
    """A descriptor of a user namespace in which this user may mount. Raises `SetupError` if the machine forbids that.

    bubblewrap makes it, so that where AppArmor allows that only to named programs, the one profile is enough. It is
    kept waiting for its map of users, and so never gets as far as running anything.
    """
    command = [program, "--unshare-user", "--info-fd", "1", "--userns-block-fd", "0", "--", "/nonexistent"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env={}, start_new_session=True) as maker:
        assert maker.stdout and maker.stderr
        if not (info := maker.stdout.read()):
            raise SetupError(with_remedy(maker.stderr.read().decode(errors="replace").strip()))
        try:
            child = Path("/proc", str(json.loads(info)["child-pid"]))
            if len(gids) == 1:
                (child / "setgroups").write_text("deny")
            _write_map(child, "uid", uids)
            _write_map(child, "gid", gids)
            return os.open(child / "ns/user", os.O_RDONLY)
        except OSError as error:
            raise SetupError(with_remedy(f"Cannot set up a user namespace: {error.strerror}")) from None
        finally:
            os.killpg(maker.pid, signal.SIGKILL)


def _write_map(process: Path, kind: str, ranges: Sequence[IdRange]) -> None:
    if len(ranges) == 1 or os.getuid() == 0:
        (process / f"{kind}_map").write_text("\n".join(" ".join(map(str, line)) for line in ranges))
        return
    command = [f"new{kind}map", process.name, *(str(number) for line in ranges for number in line)]
    mapped = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env={"PATH": SYSTEM_PATH})
    if mapped.returncode:
        raise SetupError(mapped.stderr.decode(errors="replace"))


def with_remedy(failure: str) -> str:
    """What to do about a user namespace that could not be made, or was made with no rights in it."""
    with suppress(OSError):
        if _APPARMOR_FORBIDS.read_text().strip() == "1":
            return (
                f"{failure} (AppArmor forbids user namespaces here. To allow them for bubblewrap, run `sudo cp "
                f"{_APPARMOR_PROFILE} /etc/apparmor.d/bwrap && sudo apparmor_parser -r /etc/apparmor.d/bwrap`.)"
            )
    return f"{failure} (This machine may not let ordinary programs make user namespaces. Allow them, or use Docker.)"
