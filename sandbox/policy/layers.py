"""Which files make up a workspace's policy, in which order, and which of them may loosen it."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

from sandbox import places
from sandbox.policy import files, trust
from sandbox.policy.files import PolicyFile
from sandbox.policy.kept import parsed

SHIPPED = ("default", "read-only", "accept-edits", "ci", "evaluation")
MAX_FILES = 64

Stamp = tuple[int, int, int, int] | None


@dataclass(frozen=True, slots=True)
class Layer:
    file: PolicyFile
    digest: str
    shipped: bool = False
    trusted: bool = True
    """If not, it can only tighten."""
    granted: bool = False
    """Whether it holds answers to prompts. Those silence a default's prompt, and never lift a default's denial."""


def workspace_file(workspace: str) -> Path:
    return Path(workspace, ".sandbox", "policy.yaml")


def grants_file(workspace: str) -> Path:
    return places.workspace_state_dir(workspace) / "grants.yaml"


def stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino


def locate(name: str, folder: str) -> str:
    """The file that `extends` or `--policy` means."""
    if name in SHIPPED:
        return str(places.shipped_dir("policies") / f"{name}.yaml")
    return os.path.abspath(os.path.join(folder, os.path.expanduser(name)))


def fingerprint(layers: list[Layer]) -> str:
    """What `sandbox trust` records. It covers every file that the workspace's file extends, but for our own."""
    return hashlib.sha256(" ".join(layer.digest for layer in layers if not layer.shipped).encode()).hexdigest()


class Loader:
    """One reading of the layers. `stamps` holds every file that was looked for, found or not."""

    def __init__(self, workspace: str) -> None:
        self.stamps: dict[str, Stamp] = {}
        self._workspace = workspace
        self._shipped = {locate(name, "") for name in SHIPPED}
        self._count = 0

    def layers(self, chosen: str) -> list[Layer]:
        """Shipped, system, user, workspace, the file that `locate` chose, and the saved approvals."""
        base = self._chain(locate("default", ""), required=True)
        stack = [
            *self._chain(str(places.system_config_dir() / "policy.yaml")),
            *self._chain(str(places.config_dir() / "policy.yaml")),
            *self._workspace_layers(),
            *self._chain(chosen, required=True),
        ]
        # A file that is named twice counts where it is named last. The default is under all, so naming it adds nothing.
        last = {layer.file.path: layer for layer in stack}
        trusted = {layer.file.path: layer for layer in stack if layer.trusted}
        kept = [
            layer
            for layer in stack
            if layer.file.path != base[0].file.path
            and (layer is last[layer.file.path] or layer is trusted.get(layer.file.path))
        ]
        saved = [replace(layer, granted=True) for layer in self._chain(str(grants_file(self._workspace)))]
        return [*base, *kept, *saved]

    def workspace_chain(self) -> list[Layer]:
        return self._chain(str(workspace_file(self._workspace)))

    def _workspace_layers(self) -> list[Layer]:
        chain = self.workspace_chain()
        if not chain:
            return []
        record = str(trust.record_file(self._workspace))
        self.stamps[record] = stamp(record)
        if trust.recorded(self._workspace) == fingerprint(chain):
            return chain
        return [replace(layer, trusted=False) for layer in chain]

    def _chain(self, path: str, required: bool = False, trail: tuple[str, ...] = ()) -> list[Layer]:
        """A file, after all that it extends."""
        shipped = path in self._shipped
        if not shipped:
            self.stamps[path] = stamp(path)
        content = files.read_bytes(path)
        if content is None:
            if required:
                raise files.error_at(path, None, _missing(path))
            self._refuse_misnamed(path)
            return []
        file = parsed(content, path)
        trail = (*trail, os.path.realpath(path))
        layers = []
        for index, name in enumerate(file.document.extends):
            parent = locate(name, os.path.dirname(trail[-1]))
            self._count += 1
            if os.path.realpath(parent) in trail:
                raise file.error(f"`extends: {name}` goes round in a circle", "extends", index)
            if self._count > MAX_FILES:
                raise file.error(f"a policy can extend at most {MAX_FILES} files in all", "extends", index)
            if not os.path.exists(parent):
                raise file.error(f"`extends: {name}`: {_missing(parent)}", "extends", index)
            layers += self._chain(parent, True, trail)
        return [*layers, Layer(file, hashlib.sha256(content).hexdigest(), shipped)]

    def _refuse_misnamed(self, path: str) -> None:
        """Passing over `policy.yml` in silence would leave its deny rules unenforced."""
        if not path.endswith("policy.yaml"):
            return
        other = path.removesuffix(".yaml") + ".yml"
        self.stamps[other] = stamp(other)
        if self.stamps[other]:
            raise files.error_at(other, None, "a policy here must be named policy.yaml. Rename it")


def _missing(path: str) -> str:
    guess = files.nearest(os.path.basename(path), SHIPPED)
    return "there is no such policy. " + (f"Use `{guess}`" if guess else f"Give a path, or one of {', '.join(SHIPPED)}")
