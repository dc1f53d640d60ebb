"""Where a workspace of our own making came from: an image, or another sandbox.

It is stored in the workspace's state folder, so that whoever opens the workspace again, as `sandbox serve` does after a
restart, gets the same sandbox. A user's own folder has none.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from sandbox.errors import PolicyError, SetupError
from sandbox.fs import stored
from sandbox.fs.alias import NO_ALIAS, Alias
from sandbox.fs.paths import covered
from sandbox.fs.tree_copy import copy_tree
from sandbox.places import workspace_state_dir
from sandbox.policy import PolicySource
from sandbox.policy.layers import Layer, absolute_pattern
from sandbox.policy.merging import ONLY_IF_TRUSTED, WRITABLE
from sandbox.policy.policy_file import parse
from sandbox.text import visible
from sandbox.workspace.mounts.areas import RESERVED

if TYPE_CHECKING:
    from sandbox.lanes.roots.private_root import PrivateRoot

VERSION = 1
MAX_RESTRICTION = 64 << 10

_FILE, ROOT_FOLDER = "origin.json", "root"
_WAS_HIDDEN = "It was hidden in the sandbox that this one is a fork of."


@dataclass(frozen=True, slots=True)
class WorkspaceOrigin:
    image: str | None = None
    image_id: str | None = None
    """What the name meant when the first sandbox was made. Its forks keep to that."""
    private_root: bool = False
    durable: bool = False
    """Whether a private root should outlast a crash of the machine, as a service's should."""
    workdir: str | None = None
    """The path by which commands know the workspace, if that is not its own."""
    subfolder: str = ""
    """For a copy of a whole repository: the workspace's path in it, with a slash before it."""
    project: str | None = None
    """The user's own folder that it descends from, whose policy files govern it."""
    hidden: tuple[str, ...] = ()
    """Paths, as commands know them, that were hidden in the parent for a cause that a copy loses, such as a link."""
    restrict: Mapping[str, Any] | None = None
    """A policy document that can only tighten."""

    @classmethod
    def of(cls, workspace: str) -> WorkspaceOrigin:
        try:
            path = workspace_state_dir(workspace) / _FILE
        except OSError as error:
            remedy = "Set XDG_STATE_HOME to a folder that you can write."
            raise SetupError(f"Cannot make the state folder {error.filename}: {error.strerror}. {remedy}") from error
        return stored.load(path, cls, VERSION) or cls()

    def save(self, workspace: str) -> None:
        stored.save(workspace_state_dir(workspace) / _FILE, self, VERSION, durable=self.durable)

    def alias(self, workspace: str) -> Alias:
        if self.private_root or self.workdir in (None, workspace):
            return NO_ALIAS
        assert self.workdir
        return Alias(workspace.removesuffix(self.subfolder), self.workdir.removesuffix(self.subfolder))

    def layers(self) -> list[Layer]:
        """What it adds to the policy."""
        own: dict[str, Any] = {"image": self.image_id} if self.image_id and not self.private_root else {}
        if self.hidden:
            own["deny"] = [{"read": absolute_pattern(path), "reason": _WAS_HIDDEN} for path in self.hidden]
        added = [_layer("the sandbox's origin", own)] if own else []
        return [*added, restriction(self.restrict)] if self.restrict else added

    def startup(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        if not self.image_id:
            return (), ()
        from sandbox.lanes.images.store import open_image

        with open_image(self.image_id, many_ids=self.private_root) as image:
            return image.startup

    def open_root(self, workspace: str) -> PrivateRoot | None:
        if not self.private_root:
            return None
        from sandbox.lanes.images.store import open_image
        from sandbox.lanes.roots.private_root import PrivateRoot

        assert self.image and self.image_id and self.workdir
        image = replace(open_image(self.image_id), name=self.image)
        return PrivateRoot(workspace_state_dir(workspace) / ROOT_FOLDER, image, self.workdir, durable=self.durable)


NO_ORIGIN = WorkspaceOrigin()
"""That of a user's own folder."""


def restriction(document: Mapping[str, Any]) -> Layer:
    """Raises `PolicyError` for what is no policy document, and for a key that could never tighten one."""
    if not isinstance(document, Mapping) or "extends" in document:
        raise PolicyError("`restrict` takes a policy as a mapping, without `extends`.")
    if loosening := [key for key in ONLY_IF_TRUSTED if document.get(key)]:
        raise PolicyError(f"`restrict` can only tighten, so it cannot have `{loosening[0]}`. Put that in the policy.")
    return replace(_layer("restrict", document), trusted=False)


def _layer(name: str, document: Mapping[str, Any]) -> Layer:
    try:
        text = json.dumps(dict(document), indent=1, ensure_ascii=False).encode(errors="backslashreplace")
    except (TypeError, ValueError) as error:
        raise PolicyError(f"`{name}` takes only JSON values: {error}") from None
    if name == "restrict" and len(text) > MAX_RESTRICTION:
        raise PolicyError(f"`restrict` can have {MAX_RESTRICTION:,} bytes as JSON, and this one has {len(text):,}.")
    return Layer(parse(text, name), hashlib.sha256(text).hexdigest())


def checked_workdir(path: str) -> str:
    if not isinstance(path, str):
        raise SetupError(f"`workdir` must be a string, and not a {type(path).__name__}.")
    if not (path.startswith("/") and "\0" not in path and len(path) < 2048):
        raise SetupError(f"`workdir` must be an absolute path in the image, which {visible(path[:200])!r} is not.")
    return "/" + os.path.normpath(path).lstrip("/")


def start_from_image(workspace: str, policy: str | os.PathLike[str], origin: WorkspaceOrigin) -> WorkspaceOrigin:
    """Give an empty workspace the image's files: a private root if the policy has one, or a copy of the work folder.

    Returns the origin with the image's id and the resolved work folder, and has stored it.
    """
    from sandbox.lanes.images.store import open_image

    name, asked = origin.image, None if origin.workdir is None else checked_workdir(origin.workdir)
    if not (name and isinstance(name, str)):
        raise SetupError("Name an image that Docker has, such as `python:3.12`.")
    source = PolicySource(workspace, policy)
    source.include(lambda _: [restriction(origin.restrict)] if origin.restrict else [])
    origin = replace(origin, private_root=source.current().root == WRITABLE)
    if (by := source.current().managed.origin_of("image")) and (only := source.current().image) != name:
        raise SetupError(f"The managed policy allows only the image {only} ({by.file}:{by.line}).")
    with ExitStack() as opened:
        image = opened.enter_context(open_image(name, many_ids=origin.private_root))
        folder = image.resolve(asked or image.workdir)
        workdir = str(folder).removeprefix(str(image.root)) or "/"
        if covered(workdir, RESERVED) or (os.path.lexists(folder) and not os.path.isdir(folder)):
            raise SetupError(f"{visible(workdir)} cannot be the work folder in {name}. Name another with `workdir`.")
        origin = replace(origin, image_id=image.id, workdir=workdir)
        if root := origin.open_root(workspace):
            opened.callback(root.close)
            root.make_workdir()
        elif workdir in ("/", "/tmp", "/etc", "/usr"):
            raise SetupError(
                f"{workdir} of the image {name} cannot be a workspace under this policy. Name the folder to work in "
                "with `workdir`, or use a policy with `root: writable`, such as `task`."
            )
        elif os.path.isdir(folder):
            copy_tree(str(folder), workspace)
    origin.save(workspace)
    return origin
