"""The image store: each image is unpacked once, for all of this user's sandboxes. It never pulls.

An entry is a folder named for the image's id and for the id map that its files are owned under. It holds `root`, and a
description that is written last: one without that is unfinished. Whoever uses an entry holds a shared lock on the
folder, and whoever fills or removes it an exclusive one.

Entries are removed only when another is added: those that nobody has used for `KEPT_DAYS`, and then those unused for
longest until the new one fits.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sandbox import places
from sandbox.errors import SetupError
from sandbox.fs.files import FileLock, locked, try_lock, write_atomically
from sandbox.fs.paths import link_text, read_regular, route
from sandbox.lanes.backends import bubblewrap, docker
from sandbox.lanes.backends.backend import LABEL
from sandbox.lanes.backends.user_namespace import UserNamespace, output_of, user_namespace
from sandbox.text import visible

KEPT_DAYS = 7
_SPARE_BYTES = 256 << 20
"""Of the disk, which no image may take."""
_DESCRIPTION = "image.json"
_UNPACK = Path(__file__).with_name("unpack.py")


@dataclass(frozen=True, slots=True)
class UnpackedImage:
    """It stays in the store until it is closed. Nothing may write in `root`, nor follow a link there."""

    name: str
    id: str
    root: Path
    env: Mapping[str, str]
    workdir: str
    user: str
    """As the image gives it: empty, a name or a number, and perhaps `:group`."""
    namespace: UserNamespace
    _lock: FileLock

    @property
    def home(self) -> str:
        """The home folder of the image's user, as `docker run` would set it."""
        user = self.user.partition(":")[0] or "0"
        for line in (read_regular(str(self.resolve("/etc/passwd"))) or b"").decode(errors="replace").splitlines():
            if len(fields := line.split(":")) > 5 and user in (fields[0], fields[2]):
                return fields[5]
        return "/root" if user in ("0", "root") else "/"

    def resolve(self, path: str) -> Path:
        """Where a path in the image is on the host, with its links followed as the image means them."""
        found = f"{self.root}{route(path, lambda step: link_text(f'{self.root}{step}'))[1]}"
        if os.path.realpath(found) != found.rstrip("/"):
            raise SetupError(f"In the image {self.name}, {visible(path)} leads through too many links.")
        return Path(found)

    def hold(self) -> UnpackedImage:
        """Another hold on the same files, which is closed by itself."""
        return replace(self, _lock=locked(self.root.parent, shared=True))

    def close(self) -> None:
        if self._lock.descriptor >= 0:
            os.utime(self._lock.descriptor)
        self._lock.release()

    def __enter__(self) -> UnpackedImage:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_image(name: str, many_ids: bool = True) -> UnpackedImage:
    """The image that the local engine has by this name now, or that the store has by this id.

    Without `many_ids`, all of its files are this user's.
    """
    namespace = _namespace(many_ids)
    image = name if (_entry(name, namespace) / _DESCRIPTION).exists() else _inspect(name)["Id"]

    def fill(entry: Path) -> None:
        found = _inspect(image)
        _make_room(found.get("Size") or 0)
        with closing(_export(image)) as archive:
            _unpack(archive, entry, namespace, name)
        description = {"id": image, "config": found.get("Config") or {}}
        write_atomically(entry / _DESCRIPTION, json.dumps(description).encode(), durable=True)

    return _opened(name, _entry(image, namespace), namespace, fill)


def store_dir() -> Path:
    folder = places.state_dir() / "images"
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder.resolve()


def _namespace(many_ids: bool) -> UserNamespace:
    return user_namespace(bubblewrap.find(str(store_dir()))._program, many_ids)


def _entry(image: str, namespace: UserNamespace) -> Path:
    return store_dir() / hashlib.sha256(repr((image, namespace.uids, namespace.gids)).encode()).hexdigest()[:32]


def _engine() -> docker.DockerEngine:
    return docker.describe_engine(docker.find_socket())


def _opened(name: str, entry: Path, namespace: UserNamespace, fill: Callable[[Path], None]) -> UnpackedImage:
    while True:
        entry.mkdir(mode=0o700, exist_ok=True)
        if lock := _lock(entry, shared=True):
            if (entry / _DESCRIPTION).exists():
                break
            lock.release()
        if lock := _lock(entry, shared=False):
            with lock:
                if not (entry / _DESCRIPTION).exists():
                    try:
                        namespace.remove(entry / "root")
                        fill(entry)
                    except BaseException:
                        _remove(entry, namespace)
                        raise
        else:
            time.sleep(0.01)
    os.utime(entry)
    description = json.loads((entry / _DESCRIPTION).read_bytes())
    config = description["config"]
    env = dict(line.split("=", 1) for line in config.get("Env") or () if line.find("=") > 0 and "\0" not in line)
    workdir = os.path.normpath("/" + (config.get("WorkingDir") or "").lstrip("/"))
    return UnpackedImage(
        name, description["id"], entry / "root", env, workdir, config.get("User") or "", namespace, lock
    )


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


def _inspect(name: str) -> dict[str, Any]:
    from docker.errors import NotFound

    with docker.client_of(_engine(), f"look up the image {visible(name)}") as client:
        try:
            found = client.inspect_image(name)
        except NotFound:
            raise SetupError(f"Docker has no image called {visible(name)}. Pull it or build it first.") from None
    if found.get("Os") not in ("linux", "", None):
        raise SetupError(f"The image {name} is for {visible(found['Os'])}, and a sandbox needs one for Linux.")
    return found


def _export(image: str) -> Generator[bytes]:
    """The engine merges the layers of a container only, so one is made for that, and never started."""
    config = {
        "Image": image,
        "Entrypoint": ["none"],
        "Labels": {LABEL: "export"},
        "HostConfig": {"NetworkMode": "none"},
    }
    with docker.client_of(_engine(), "export an image") as client:
        client.timeout = 3600
        container = client.create_container_from_config(config)["Id"]
        try:
            yield from client.export(container)
        finally:
            client.remove_container(container, v=True, force=True)


def _unpack(archive: Iterable[bytes], entry: Path, namespace: UserNamespace, name: str) -> None:
    room = shutil.disk_usage(entry).free - _SPARE_BYTES
    with namespace.start([_UNPACK, entry / "root", str(namespace.size), str(room)]) as helper:
        assert helper.stdin
        with suppress(BrokenPipeError):
            helper.stdin.writelines(archive)
        output_of(helper, f"unpack the image {name}")


def _make_room(size: int) -> None:
    used = {}
    for entry in store_dir().iterdir():
        with suppress(FileNotFoundError):
            used[entry] = entry.stat().st_mtime if (entry / _DESCRIPTION).exists() else 0
    for entry in sorted(used, key=used.__getitem__):
        fits = shutil.disk_usage(entry.parent).free > size * 5 // 4 + _SPARE_BYTES
        if fits and used[entry] > time.time() - KEPT_DAYS * 86400:
            break
        if lock := _lock(entry, shared=False):
            with lock, suppress(OSError, SetupError):  # Its files may be owned under a map that we no longer have.
                _remove(entry, _namespace(many_ids=True))


def _remove(entry: Path, namespace: UserNamespace) -> None:
    (entry / _DESCRIPTION).unlink(missing_ok=True)
    namespace.remove(entry)
