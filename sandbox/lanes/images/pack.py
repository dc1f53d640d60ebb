"""Puts a task image's files into a copy of the workers' image, which is how a pod gets them.

A pod has no engine, and no user that could read all of an image as it is. So the files go in as an entry of the store,
all owned by the pod's user. The image's own programs then run only in lanes, and the pods of a node share one copy.
"""

from __future__ import annotations

import io
import re
import tarfile
from functools import partial

from sandbox.errors import SetupError
from sandbox.lanes.backends import docker
from sandbox.lanes.backends.backend import LABEL
from sandbox.lanes.backends.user_namespace import output_of, system_program
from sandbox.lanes.images.store import (
    PACKED,
    PACKED_NAME,
    TRANSFER_TIMEOUT,
    create_container,
    inspect_image,
    local_engine,
    open_image,
)
from sandbox.text import visible

_OWNER = re.compile(r"([1-9]\d*):([1-9]\d*)")


def pack(name: str, base: str, tag: str) -> None:
    """`base` is the workers' image. Both must be in the local engine."""
    from docker import utils

    if "@" in name or name.startswith("sha256:"):
        raise SetupError(f"A pod finds its image by a tag, and {visible(name)} is a digest. Give it a tag first.")
    config = inspect_image(base)["Config"] or {}
    if not (owner := _OWNER.fullmatch(config.get("User") or "")):
        raise SetupError(f"{base} is not the workers' image: its USER is not a UID:GID other than root's.")
    if (labels := config.get("Labels") or {}).get(LABEL) == "packed":
        raise SetupError(f"{base} already holds a task image. Use the workers' own image as the base.")
    with open_image(name, many_ids=False) as image, docker.client_of(local_engine(), "pack the image") as client:
        client.timeout = TRANSFER_TIMEOUT
        settings = {"Image": base, "Labels": labels | {LABEL: "packed"}}
        container = create_container(client, settings)
        try:
            # In the namespace, tar reads even what its owner may not. It gives a link's text the new prefix only if
            # the link is a hard one.
            options = [f"--owner=:{owner[1]}", f"--group=:{owner[2]}", "--numeric-owner", "--format=gnu"]
            options += [
                f"--transform=s,^[.],.{PACKED},S",
                "--create",
                "--file=-",
                "--directory",
                str(image.root.parent),
                ".",
            ]
            with image.namespace.start([system_program("tar"), *options]) as tar:
                assert tar.stdout
                client.put_archive(container, "/", iter(partial(tar.stdout.read, 1 << 20), b""))
                output_of(tar, f"read the image {name}")
            client.put_archive(container, str(PACKED), _archive_of(PACKED_NAME, name))
            client.commit(container, *utils.parse_repository_tag(tag))
        finally:
            client.remove_container(container, v=True, force=True)


def _archive_of(file: str, text: str) -> bytes:
    data, entry = io.BytesIO(), tarfile.TarInfo(file)
    entry.size = len(content := text.encode())
    with tarfile.open(fileobj=data, mode="w") as archive:
        archive.addfile(entry, io.BytesIO(content))
    return data.getvalue()
