"""Which files make up a workspace's policy, in which order, and which of them may loosen it."""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sandbox import places
from sandbox.errors import PolicyError
from sandbox.fs.paths import parents, within
from sandbox.places import host_home
from sandbox.policy import files, trust
from sandbox.policy.files import PolicyFile
from sandbox.policy.reader import parse

SHIPPED = ("default", "read-only", "accept-edits", "ci", "evaluation")
MAX_FILES = 64
_OUTSIDE = "leads outside the workspace, which only a trusted policy may do. Read it, then run `sandbox trust`"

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
    quotable: bool = True
    """Whether an error may show text from it. A file that the workspace's policy chose could be a hidden one."""
    root: str = ""
    """The folder that its relative paths were written for, if that is not the workspace."""

    def written_for(self, root: str) -> Layer:
        from sandbox.policy.anchoring import anchored

        return replace(self, file=anchored(self.file, root), root=root)


def workspace_file(workspace: str) -> Path:
    return Path(workspace, ".sandbox", "policy.yaml")


def enclosing_folders(workspace: str) -> list[str]:
    """The folders above a workspace that can be the top of its project, nearest first.

    The home folder's policy is for working in the home folder itself. In a folder such as /tmp, anyone can leave one.
    """
    home = os.path.realpath(host_home())
    return [folder for folder in parents(workspace) if not within(home, folder) and not _is_shared(folder)]


def _is_shared(folder: str) -> bool:
    shared = stat.S_ISVTX | stat.S_IWOTH
    return os.path.isdir(folder) and os.stat(folder).st_mode & shared == shared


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


def trust_record(layers: list[Layer]) -> trust.TrustRecord:
    """What `sandbox trust` records. It covers every file that the workspace's file extends, but for our own."""
    theirs = [layer for layer in layers if not layer.shipped]
    digest = hashlib.sha256(" ".join(layer.digest for layer in theirs).encode()).hexdigest()
    return trust.TrustRecord(digest, [os.path.realpath(layer.file.path) for layer in theirs])


class Loader:
    """One reading of the layers. `stamps` holds every file that was looked for, found or not."""

    def __init__(self, workspace: str) -> None:
        self.stamps: dict[str, Stamp] = {}
        self._workspace = workspace
        self._workspace_file = str(workspace_file(workspace))
        self._shipped = {locate(name, "") for name in SHIPPED}
        self._count = 0

    def layers(self, chosen: str, enclosing: bool = True) -> list[Layer]:
        """Shipped, system, user, the folders above, workspace, the chosen file, and the saved approvals."""
        base = self._chain(locate("default", ""), required=True)
        named = self._chain(chosen, required=True)
        folders = [*reversed(places.system_config_dirs()), places.config_dir()]
        stack = [layer for folder in folders for layer in self._chain(str(folder / "policy.yaml"))]
        if enclosing:
            stack += self._enclosing_layers()
        if not any(layer.file.path == self._workspace_file for layer in named):
            stack += self._workspace_layers()
        stack += named
        # A file that is named twice counts where it is named last. The default is under all, so naming it adds nothing.
        last = {(layer.file.path, layer.root): layer for layer in stack}
        trusted = {(layer.file.path, layer.root): layer for layer in stack if layer.trusted}
        kept = [
            layer
            for layer in stack
            if layer.file.path != base[0].file.path
            and (layer is last[layer.file.path, layer.root] or layer is trusted.get((layer.file.path, layer.root)))
        ]
        saved = [replace(layer, granted=True) for layer in self._chain(str(grants_file(self._workspace)))]
        return [*base, *kept, *saved]

    def workspace_chain(self) -> list[Layer]:
        """The workspace's file and all that it extends, wherever they are, for a person who is about to trust them."""
        return self._chain(self._workspace_file, may_open=lambda path: True)

    def _enclosing_layers(self) -> list[Layer]:
        """The policies of the folders above, outermost first. Only the nearest policy of all may loosen."""
        found: list[Layer] = []
        has_own = os.path.lexists(self._workspace_file)
        for folder in enclosing_folders(self._workspace):
            settings = str(workspace_file(folder).parent)
            self.stamps[settings] = stamp(settings)
            if not os.path.isdir(settings):
                continue
            loader = Loader(folder)
            loader.stamps = self.stamps
            chain = [layer if layer.shipped else layer.written_for(folder) for layer in loader._workspace_layers()]
            if has_own or found:
                chain = [replace(layer, trusted=False) for layer in chain]
            found = chain + found
        return found

    def _workspace_layers(self) -> list[Layer]:
        """Anyone may have written this file, so it opens nothing outside the workspace that a person did not accept."""
        if not os.path.lexists(self._workspace_file):
            return self._chain(self._workspace_file, may_open=self._is_inside)
        record_file = str(trust.record_file(self._workspace))
        self.stamps[record_file] = stamp(record_file)
        if record := trust.recorded(self._workspace):
            count, accepted = self._count, record.files
            with suppress(PolicyError):
                chain = self._chain(
                    self._workspace_file,
                    may_open=lambda path: accepted is None or path in accepted or self._is_inside(path),
                )
                if trust_record(chain).sha256 == record.sha256:
                    return chain
            self._count = count
        return [replace(layer, trusted=False) for layer in self._chain(self._workspace_file, may_open=self._is_inside)]

    def _is_inside(self, path: str) -> bool:
        return within(path, self._workspace)

    def _chain(
        self,
        path: str,
        required: bool = False,
        trail: tuple[str, ...] = (),
        may_open: Callable[[str], bool] | None = None,
    ) -> list[Layer]:
        """A file, after all that it extends. `may_open` is given for the workspace's files, and sees resolved paths."""
        shipped = path in self._shipped
        if shipped:
            may_open = None
        else:
            self.stamps[path] = stamp(path)
        resolved = os.path.realpath(path)
        if may_open and not may_open(resolved) and os.path.lexists(path):
            raise files.error_at(path, None, f"this link {_OUTSIDE}")
        content = files.read_bytes(path, resolved if may_open else None)
        if content is None:
            if required:
                raise files.error_at(path, None, _missing(path))
            self._refuse_misnamed(path)
            return []
        quotable = may_open is None or resolved == self._workspace_file
        try:
            file = parse(content, path)
        except PolicyError:
            if quotable:
                raise
            raise files.unquoted_error(path) from None
        trail = (*trail, resolved)
        layers = []
        for index, name in enumerate(file.document.extends):
            parent = locate(name, os.path.dirname(resolved))
            self._count += 1
            subject = f"`extends: {name}`" if quotable else "`extends`"
            if self._count > MAX_FILES:
                raise file.error(f"a policy can extend at most {MAX_FILES} files in all", "extends", index)
            if os.path.realpath(parent) in trail:
                raise file.error(f"{subject} goes round in a circle", "extends", index)
            if may_open and parent not in self._shipped and not may_open(os.path.realpath(parent)):
                raise file.error(f"{subject} {_OUTSIDE}", "extends", index)
            if not os.path.exists(parent):
                raise file.error(f"{subject}: {_missing(parent)}", "extends", index)
            layers += self._chain(parent, True, trail, may_open)
        return [*layers, Layer(file, hashlib.sha256(content).hexdigest(), shipped, quotable=quotable)]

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
