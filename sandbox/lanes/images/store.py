"""The image store: each image is unpacked once, for all of this user's sandboxes. It never pulls.

An image comes from the local engine, and has one entry for each id map that its files are owned under. A pod has no
engine, but its own image has such an entry at `PACKED`.
"""

from __future__ import annotations

import json
import os
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from sandbox import places
from sandbox.errors import SetupError
from sandbox.fs.files import FileLock, locked
from sandbox.fs.paths import link_text, read_regular, route
from sandbox.lanes.backends import docker
from sandbox.lanes.backends.backend import LABEL
from sandbox.lanes.backends.user_namespace import UserNamespace, output_of
from sandbox.lanes.images import store_entries
from sandbox.lanes.images.store_entries import DESCRIPTION, FILES
from sandbox.lanes.images.tools import tools_folder
from sandbox.text import visible

PACKED = Path("/opt/sandbox-image")
PACKED_NAME = "name"
"""A file there, beside the description."""
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
"""As an engine gives it to an image that sets none."""
TRANSFER_TIMEOUT, _ENGINE_TIMEOUT = 3600, 120
_FORMAT = 1
"""Of an entry. Raise it when unpacking makes other files."""
_UNPACK = Path(__file__).with_name("unpack.py")


@dataclass(frozen=True, slots=True)
class UnpackedImage:
    """It stays in the store until it is closed. Nothing may write in `root`, nor follow a link there."""

    name: str
    id: str
    root: Path
    env: Mapping[str, str]
    """It always has a PATH."""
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

    @property
    def tools(self) -> Path | None:
        """What to mount at `tools.TOOLS`."""
        return tools_folder()

    def resolve(self, path: str) -> Path:
        """Where a path in the image is on the host, with its links followed as the image means them."""
        found = f"{self.root}{route(path, lambda step: link_text(f'{self.root}{step}'))[1]}"
        if os.path.realpath(found) != found.rstrip("/") or os.path.islink(found):
            raise SetupError(f"In the image {self.name}, {visible(path)} leads through too many links.")
        return Path(found)

    @property
    def startup(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Its ENTRYPOINT and its CMD. No lane runs them by itself."""
        config = _description(self.root.parent)["config"]
        return tuple(config.get("Entrypoint") or ()), tuple(config.get("Cmd") or ())

    def hold(self) -> UnpackedImage:
        """Another hold on the same files, which is closed by itself."""
        return replace(self, _lock=locked(self.root.parent, shared=True))

    def close(self) -> None:
        store_entries.release(self._lock)

    def __enter__(self) -> UnpackedImage:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_image(name: str, many_ids: bool = True) -> UnpackedImage:
    """The image that the local engine has by this name now, or that the store has by this id.

    Without `many_ids`, all of its files are this user's.
    """
    if packed := packed_image_name():
        if (owner := PACKED.stat().st_uid) != os.getuid():
            raise SetupError(f"The image {packed} was packed for the user {owner}. Run as that user, or pack it again.")
        if name not in (packed, _description(PACKED)["id"]):
            raise SetupError(f"This pod has the image {packed}, and not {visible(name)}. Ask for that one by its name.")
        entry, namespace, lock = PACKED, store_entries.namespace(many_ids=False), locked(PACKED, shared=True)
    else:
        namespace = store_entries.namespace(many_ids)
        stored = store_entries.is_finished(_entry(name, namespace))
        image = name if stored else inspect_image(name)["Id"]
        entry = _entry(image, namespace)
        lock = store_entries.hold(entry, partial(_copy_from_engine, name, image, namespace))
    description = _description(entry)
    config = description["config"]
    variables = (line.split("=", 1) for line in config.get("Env") or () if line.find("=") > 0 and "\0" not in line)
    env = {"PATH": DEFAULT_PATH} | dict(variables)
    workdir = os.path.normpath("/" + (config.get("WorkingDir") or "").lstrip("/"))
    return UnpackedImage(
        name, description["id"], entry / FILES, env, workdir, config.get("User") or "", namespace, lock
    )


def packed_image_name() -> str | None:
    """The name of the task image that `sandbox image pack` put into the image that we run in."""
    try:
        return (PACKED / PACKED_NAME).read_text()
    except FileNotFoundError:
        return None


def local_engine() -> docker.DockerEngine:
    """A busy one is waited for, since nothing can stand in for it."""
    return docker.describe_engine(docker.find_socket(), _ENGINE_TIMEOUT)


def create_container(client: Any, config: dict[str, Any], name: str | None = None) -> str:
    return str(client.create_container_from_config(config, name)["Id"])


def _entry(image: str, namespace: UserNamespace) -> Path:
    return store_entries.entry_for(_FORMAT, image, namespace.uids, namespace.gids)


def _description(entry: Path) -> dict[str, Any]:
    return dict(json.loads((entry / DESCRIPTION).read_bytes()))


def inspect_image(name: str) -> dict[str, Any]:
    from docker import errors  # Importing a submodule first can deadlock with a thread that imports the package.

    with docker.client_of(local_engine(), f"look up the image {visible(name)}") as client:
        try:
            found: dict[str, Any] = client.inspect_image(name)  # type: ignore[no-untyped-call]
        except errors.NotFound:
            raise SetupError(
                f"Docker has no image called {visible(name)}. Pull it, or make it with `sandbox image build`."
            ) from None
    if "Id" not in found:  # The name is put into a URL, and so may have led to something else.
        raise SetupError(f"{visible(name)} is not the name of an image.")
    if found.get("Os") not in ("linux", "", None):
        raise SetupError(f"The image {name} is for {visible(found['Os'])}, and a sandbox needs one for Linux.")
    return found


def _copy_from_engine(name: str, image: str, namespace: UserNamespace, folder: Path) -> dict[str, Any]:
    found = inspect_image(image)
    room = store_entries.make_room((found.get("Size") or 0) * 5 // 4)
    with namespace.start([_UNPACK, folder, str(namespace.size), str(room)]) as helper:
        assert helper.stdin
        with suppress(BrokenPipeError), closing(_export(image, folder)) as archive:
            helper.stdin.writelines(archive)
        output_of(helper, f"unpack the image {name}")
    return {"id": image, "config": found.get("Config") or {}}


def _export(image: str, folder: Path) -> Generator[bytes]:
    """The engine merges the layers of a container only, so one is made for that, and never started.

    It is named for the folder that it fills, so the next attempt removes one that a killed process left.
    """
    from docker import errors

    name = f"sandbox-export-{places.workspace_key(str(folder))}"
    config = {"Image": image, "Entrypoint": ["none"], "Labels": {LABEL: "export"}}
    with docker.client_of(local_engine(), "export an image") as client:
        client.timeout = TRANSFER_TIMEOUT
        with suppress(errors.NotFound):
            client.remove_container(name, v=True, force=True)
        container = create_container(client, config, name)
        try:
            yield from client.export(container)
        finally:
            client.remove_container(container, v=True, force=True)
