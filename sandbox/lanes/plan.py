"""A mount plan: everything that a lane can see. A backend turns it into a running lane, and adds nothing."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Protocol

from sandbox.fs.alias import NO_ALIAS, Alias
from sandbox.model import Lane


class Mode(StrEnum):
    READ = "read"
    WRITE = "write"
    VIEW = "view"
    """A copy-on-write view of the source, whose changes land in `Mount.upper`."""
    CACHE = "cache"
    """Copy-on-write too. When a lane starts, `CacheLayers` makes these of the read-only mounts that have a `cache`."""
    LINK = "link"
    """A symlink whose text is the source. Only at the top of the root file system."""


@dataclass(frozen=True, slots=True)
class Cache:
    """What a mount shows of a workspace's `CacheStore`, and adds to it."""

    store: str
    name: str
    """Of its folder in the store."""
    lane: Lane
    of_user: bool
    """Whether the source is the user's own cache, which lies under the store's layers. One of ours lies over them."""
    kept: tuple[str, ...] = ("",)
    """The folders in the mount whose new files are kept, where "" is all of it."""
    usable_read_only: bool = False
    """Whether its tool works on a read-only source, which is all that a machine without overlays can give."""


@dataclass(frozen=True, slots=True)
class Mount:
    """A host path, shown at a path in the lane. A mask is a read-only mount of a mode-000 file or folder."""

    source: str
    target: str
    mode: Mode = Mode.READ
    upper: str = ""
    work: str = ""
    lowers: tuple[str, ...] = ()
    """An overlay's further read-only layers, from the one just beneath the source downwards."""
    cache: Cache | None = None
    cover: str = ""
    """A view's read-only layer above the source, which holds masks."""
    base: str = ""
    """A copy of the source, on which a view lies in the source's place."""
    renames: bool = True
    """Whether a view may record a renamed folder as a reference to the host's, where the engine can."""

    @property
    def is_folder(self) -> bool:
        """A cache is one even if the user has none."""
        return self.cache is not None or os.path.isdir(self.source)


@dataclass(frozen=True, slots=True)
class RootMount:
    """Where a private root is mounted. The namespaces are descriptors, which stay open while a lane may start on it."""

    user_namespace: int
    mount_namespace: int
    path: str
    generation: int = 0
    """Tells apart two mounts that happen to have the same descriptors."""


class RootImage(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def user(self) -> str: ...

    @property
    def home(self) -> str: ...

    @property
    def env(self) -> Mapping[str, str]: ...

    @property
    def tools(self) -> os.PathLike[str] | str | None: ...


class Root(Protocol):
    """What lanes need of a sandbox's private root."""

    @property
    def image(self) -> RootImage: ...

    @property
    def workdir(self) -> str: ...

    def mounted(self) -> RootMount: ...

    def usage(self) -> int:
        """The bytes that the sandbox has added to its image."""


@dataclass(frozen=True, slots=True)
class RootPlan:
    """How one lane has a private root. The paths are the root's own, resolved."""

    mount: RootMount
    user: str
    """Who runs the calls that name nobody, as the image says it."""
    writable: bool
    hidden: tuple[str, ...] = ()
    protected: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Plan:
    mounts: tuple[Mount, ...]
    """Parents before children. The backend adds only /proc, /dev and the runner's own code."""
    env: tuple[tuple[str, str], ...]
    """The whole environment of a command."""
    python: str
    """The interpreter that runs the runner, as the lane sees it."""
    image: str | None = None
    """None for the host's toolchain, which is then among the mounts."""
    generation: int = 0
    """Grows when a mount has fallen off, so that an otherwise equal plan needs a new lane."""
    runtime: str | None = None
    """The engine's name for what runs the container. None is its default."""
    root: RootPlan | None = None
    """With a private root, `mounts` are only read-only additions under /sandbox, and the runner is not on `python`."""

    alias: Alias = NO_ALIAS

    def in_lane(self) -> "Plan":
        """For a backend: with the workspace at its alias."""
        if not (alias := self.alias):
            return self
        moved = (replace(mount, target=alias.in_lane(mount.target)) for mount in self.mounts)
        links = (replace(m, source=alias.in_lane(m.source)) if m.mode is Mode.LINK else m for m in moved)
        env = tuple((name, alias.text_in_lane(value)) for name, value in self.env)
        return replace(self, mounts=tuple(sorted(links, key=lambda mount: mount.target.count("/"))), env=env)

    @property
    def viewed(self) -> list[str]:
        """The host's folders that it has overlays on: the workspace, and its git folder if that lies outside."""
        return [mount.target for mount in self.mounts if mount.mode is Mode.VIEW and mount.source == mount.target]

    @property
    def has_view(self) -> bool:
        return any(mount.mode is Mode.VIEW for mount in self.mounts)
