"""Builds an image for lanes from the shipped Dockerfile."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from io import BytesIO
from itertools import chain
from threading import Lock
from typing import TYPE_CHECKING, Any

from sandbox import places
from sandbox.errors import SetupError
from sandbox.lanes.backends.backend import LABEL
from sandbox.text import visible

if TYPE_CHECKING:
    from docker import APIClient

_PACKAGE = re.compile(r"[a-z0-9][\w.+:=~/-]*", re.ASCII)
_PROXIES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
"""Docker keeps these out of the image and its history."""
_COLOUR = re.compile(r"\x1b\[\d+m")
_NO_NETWORK = re.compile(r"Temporary failure resolving|Could not (resolve|connect)|Failed to fetch")

_building = Lock()
_onlookers: list[Callable[[str], object]] = []
"""Whoever waits for the default image sees its progress, whichever thread builds it."""


def build_if_missing(client: APIClient, tag: str, show: Callable[[str], object]) -> None:
    _onlookers.append(show)
    try:
        with _building:
            if client.images(f"{tag}:latest", quiet=True):
                return
            first = f"Building the image {tag}, once: an engine in a virtual machine cannot use this machine's tools."
            for line in chain([first], build(client, tag, None, (), os.environ, None, fresh=False)):
                for onlooker in list(_onlookers):
                    onlooker(visible(line))
    except SetupError as error:
        raise SetupError(f"{error} Run `sandbox image build`, or name an image under `image:` in the policy.") from None
    finally:
        _onlookers.remove(show)


def build(
    client: APIClient,
    tag: str,
    base: str | None,
    packages: Sequence[str],
    environ: Mapping[str, str],
    network: str | None,
    fresh: bool,
) -> Iterator[str]:
    """Gives lines of progress as they come, and raises `SetupError` if the build fails."""
    if odd := [package for package in packages if not _PACKAGE.fullmatch(package)]:
        raise SetupError(f"{odd[0]!r} is not the name of a Debian package.")
    arguments = {name: environ[name] for name in _PROXIES if name in environ}
    arguments |= {"PACKAGES": " ".join(packages)} | ({"BASE": base} if base else {})
    dockerfile = BytesIO((places.shipped_dir("images") / "Dockerfile").read_bytes())
    options: dict[str, Any] = {"buildargs": arguments, "network_mode": network, "labels": {LABEL: "image"}}
    yield from progress(
        client.build(fileobj=dockerfile, tag=tag, nocache=fresh, rm=True, forcerm=True, decode=True, **options)
    )


def progress(events: Iterator[dict[str, Any]]) -> Iterator[str]:
    """The engine's events as lines for people."""
    unfinished, offline, running = "", False, False
    for event in events:
        if "error" in event:
            hint = " The build could not reach its packages: try --network host, or set http_proxy." if offline else ""
            cause = "its last step failed, as shown above" if running else str(event["error"]).rstrip(". \n")
            raise SetupError(f"The image was not built: {cause}.{hint}")
        if "status" in event and not event.get("progressDetail"):  # A step of pulling the base, not a byte count.
            yield f"{event['id']}: {event['status']}" if "id" in event else event["status"]
        *lines, unfinished = (unfinished + _COLOUR.sub("", event.get("stream", ""))).split("\n")
        for line in (line.rstrip().rpartition("\r")[2] for line in lines):
            offline |= _NO_NETWORK.search(line) is not None
            if line.startswith("Step "):
                running = " : RUN " in line
                yield line.partition(" : RUN ")[0] + " : add what the lanes need" if running else line
            elif line and not line.startswith((" --->", "Removing intermediate")):
                yield line
