"""The folders of the image store, which all of this user's processes share: how they are filled, held and removed.

An entry's description is written last, so one without it is unfinished. Whoever uses an entry holds a shared lock on
its folder, and whoever fills or removes it an exclusive one.

Entries are removed only when another is added: those that nobody has used for `KEPT_DAYS`, and then those unused for
longest until the new one fits.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sandbox import places
from sandbox.errors import SetupError
from sandbox.fs import nofollow
from sandbox.fs.files import FileLock, locked, try_lock, write_atomically
from sandbox.lanes.backends import bubblewrap
from sandbox.lanes.backends.user_namespace import UserNamespace, user_namespace

KEPT_DAYS = 7
DESCRIPTION, FILES = "image.json", "root"
"""The names in an entry."""
_SPARE_BYTES = 256 << 20
"""Of the disk, which no image may take."""
_RETRY = 0.01


def store_dir() -> Path:
    folder = places.state_dir() / "images"
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder.resolve()


def entry_for(*key: object) -> Path:
    return store_dir() / hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def is_finished(entry: Path) -> bool:
    return (entry / DESCRIPTION).exists()


def namespace(many_ids: bool) -> UserNamespace:
    return user_namespace(bubblewrap.find(str(store_dir())).program, many_ids)


def hold(entry: Path, fill: Callable[[Path], object]) -> FileLock:
    """A shared lock on the finished entry. If need be, `fill` makes its files at a path, and gives its description."""
    while True:
        entry.mkdir(mode=0o700, exist_ok=True)
        if lock := _lock(entry, shared=True):
            if is_finished(entry):
                os.utime(entry)
                return lock
            lock.release()
        if lock := _lock(entry, shared=False):
            with lock:
                if not is_finished(entry):
                    _fill(entry, fill)
        else:
            time.sleep(_RETRY)


def release(lock: FileLock) -> None:
    """An entry's time is that of its last use."""
    with suppress(OSError):
        os.utime(lock.descriptor)
    lock.release()


def make_room(size: int) -> int:
    """Remove entries by the rule, for one of about this size. Returns how many bytes that may take."""

    def room() -> int:
        return shutil.disk_usage(store_dir()).free - _SPARE_BYTES

    used = {}
    for entry in store_dir().iterdir():
        with suppress(FileNotFoundError):
            used[entry] = entry.stat().st_mtime if is_finished(entry) else 0
    for entry in sorted(used, key=used.__getitem__):
        if room() > size and used[entry] > time.time() - KEPT_DAYS * 86400:
            break
        if lock := _lock(entry, shared=False):
            with lock, suppress(SetupError):  # Its files may be owned under a map that this user no longer has.
                (entry / DESCRIPTION).unlink(missing_ok=True)
                _remove(entry)
    return room()


def _fill(entry: Path, fill: Callable[[Path], object]) -> None:
    try:
        _remove(entry / FILES)
        write_atomically(entry / DESCRIPTION, json.dumps(fill(entry / FILES)).encode(), durable=True)
    except BaseException:
        _remove(entry)
        raise


def _lock(entry: Path, shared: bool) -> FileLock | None:
    """It waits only for a shared lock. None if the entry is in use, or was removed in the meantime."""
    lock = None
    with suppress(FileNotFoundError):
        lock = locked(entry, shared=True) if shared else try_lock(entry)
        if lock and os.path.samestat(os.fstat(lock.descriptor), entry.stat()):
            return lock
    if lock:
        lock.release()
    return None


def _remove(path: Path) -> None:
    try:
        nofollow.remove(path)
    except PermissionError:
        namespace(many_ids=True).remove(path)
