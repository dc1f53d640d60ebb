"""Turns the guarded paths into the plan for one lane: its mounts and its environment.

A lane has nothing of the host but what its plan mounts. `MountPlanner.plan` builds that up in steps, and a later step
replaces an earlier one's mount on the same path:

1. The system: the toolchain or an image, /etc, git's settings, and the packages of the user and the workspace.
2. The areas. The workspace is read-only, copy-on-write or writable, by the kind of lane.
3. In the write lane, a read-only mount on each protected path that the call was not granted.
4. A mask on each hidden path.
5. In the write lane, a **pin** on each folder above those mounts. Otherwise a command could rename the folder, and put
   its own files at the guarded path.
6. The lane's own /tmp, HOME and /var/tmp.

A plan has the workspace at the host's path even if it has an alias, which `Plan.in_lane` puts in at the last moment.

The same inputs give an equal plan. The pool relies on that to tell whether a running lane is still right.
"""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from sandbox.errors import SetupError
from sandbox.fs.paths import beneath, covered, is_folder, outermost, parents, within
from sandbox.fs.system import IGNORES_CASE
from sandbox.lanes.backends.backend import PYTHON
from sandbox.lanes.plan import Mode, Mount, Plan
from sandbox.model import Access, Action, Effect, Lane
from sandbox.policy import Policy
from sandbox.workspace.mounts import bytecode, rootfs
from sandbox.workspace.mounts.areas import RESERVED, Areas
from sandbox.workspace.mounts.dependencies import Dependencies, DependencyMounts
from sandbox.workspace.mounts.gitfiles import GitFiles
from sandbox.workspace.mounts.guarded_paths import GuardedPaths
from sandbox.workspace.mounts.lane_links import links_to_show, with_links
from sandbox.workspace.mounts.masks import Masks, make_mount_point
from sandbox.workspace.mounts.protecting_mounts import protecting_mounts
from sandbox.workspace.mounts.rootfs import Homes, home_links, lane_environment
from sandbox.workspace.mounts.spellings import cover_other_spellings
from sandbox.workspace.mounts.toolchain import Toolchain, quick_pyenv_shims, virtualenvs
from sandbox.workspace.tmp import Tmp, has_secret, is_trusted

MAX_MOUNTS = 2000

_VAR_TMP = "/var/tmp"
_WORKSPACE_MODE = {Lane.READ: Mode.READ, Lane.PREVIEW: Mode.VIEW, Lane.WRITE: Mode.WRITE}


class MountPlanner:
    """Also makes the files in scratch that plans mount. Call `use` before `plan`. Not thread-safe."""

    def __init__(self, workspace: str, home: str, scratch: Path, private: frozenset[str], tmp: Tmp) -> None:
        self._workspace, self._home, self._scratch, self._private = workspace, home, scratch, private
        self._homes, self.tmp = Homes(scratch), tmp
        self._dependencies = DependencyMounts(workspace, scratch)
        self._masks = Masks(scratch / "masks")
        self.git = GitFiles(scratch / "git")
        self._etcs: dict[object, list[Mount]] = {}
        self._shims: dict[str, list[Mount]] = {}
        self._path: str | None = None
        self.toolchain: Toolchain | None = None
        self._tool_mounts: list[Mount] = []

    def use(self, policy: Policy, default_image: str | None = None) -> None:
        """Plan by this policy from now on. Call it again when a virtualenv may have appeared."""
        self._policy, self._image = policy, policy.image or default_image
        self.tmp.separate = policy.book.defaults[Effect.UNKNOWN] is not Action.ALLOW
        self._alias = alias = policy.alias
        environ = {name: alias.text_on_host(value) for name, value in os.environ.items()} if alias else os.environ
        path = alias.text_on_host(policy.env.get("PATH", "")) or environ.get("PATH", "")
        if self._image:
            # An engine in a virtual machine cannot run this machine's programs, so there the image needs its own.
            self.toolchain, self._tool_mounts = None, [] if default_image else rootfs.image_tools()
            return
        if self.toolchain is None or path != self._path:
            found = Toolchain(self._workspace, self._home, self._private)
            found.discover(path, environ)
            self.toolchain, self._path = found, path
        self.toolchain.add_virtualenvs(virtualenvs(self._workspace, self.toolchain.path))
        self.toolchain.find_dependencies(policy, environ)
        self._tool_mounts = self.toolchain.mounts(self._masks.readable_file)
        if (root := self.toolchain.env.get("PYENV_ROOT")) and not within(root, self._workspace):
            if root not in self._shims:
                self._shims[root] = quick_pyenv_shims(root, self._scratch / f"shims-{len(self._shims)}")
            self._tool_mounts += self._shims[root]

    def is_outdated(self) -> bool:
        """Whether `use` would find other packages or settings in the user's home folder."""
        return self.toolchain is not None and self.toolchain.dependencies.is_outdated()

    def plan(self, lane: Lane, areas: Areas, guarded: GuardedPaths, access: Access, outside: GuardedPaths) -> Plan:
        """`access` holds only paths that may be shown. `outside` is what to hide in those beyond the areas."""
        working = {self._workspace: _WORKSPACE_MODE[lane]}
        working |= dict.fromkeys(areas.writable, Mode.WRITE if lane is Lane.WRITE else Mode.READ)
        if lane is Lane.PREVIEW and areas.git_folder:
            working[areas.git_folder] = Mode.VIEW
        working |= {path: Mode.READ for path in areas.readable if not covered(path, areas.writable)}
        extra = [path for path in outermost((*access.readable, *access.files)) if not covered(path, working)]
        shown = working | dict.fromkeys(extra, Mode.READ)
        # Tools keep tokens in their home folder, so a call that can read a secret gets its own.
        private = has_secret(access) or any(within(path, self._home) for path in access.readable)
        found = self.toolchain.dependencies if self.toolchain else Dependencies()
        programs = [mount.target for mount in self._tool_mounts]
        in_home = self._home_links(areas, access, shown)
        packages = self._dependencies.plan(found, lane, private, shown, programs, in_home)
        system = (*self._system_mounts(shown), *packages.mounts)
        # What lies in a folder of the host's that is shown anyway needs no mount, and may have no mount point.
        mounts = {mount.target: mount for mount in system if not covered(mount.target, shown)}
        mounts |= {path: Mount(path, path, mode) for path, mode in shown.items()}
        if lane is Lane.WRITE:
            mounts |= protecting_mounts(guarded, frozenset(access.writable))
        mounts |= self._worktree_stand_ins(guarded, mounts)
        for path, copy in self.git.without_credentials.items():
            if covered(path, shown) and not covered(path, (*access.files, *access.writable)):
                mounts[path] = Mount(copy, path)
        self._hide(mounts, lane, guarded, access, outside)
        listings = guarded.listings
        if IGNORES_CASE:
            ours = [path for path, mount in mounts.items() if self._masks.holds(mount.source)]
            ours += (path for path in self.git.without_credentials if path in mounts and mounts[path].source != path)
            listings = cover_other_spellings(mounts, ours, guarded, self._masks) | listings
        for root, entries in sorted(listings.items()):
            self._copy_listing(mounts, root, entries)
        alias = self._alias
        if alias:
            mounts = self._with_alias(mounts)
        links = links_to_show((*areas.spelled, *found.spelled), mounts)
        mounts = with_links(mounts, links, self._masks, bool(self._image))
        # A protected link can have no mount, but its folder must stay in place too.
        held = [path for path in (*mounts, *guarded.links) if not covered(path, access.writable) or path in mounts]
        pinned = {parent for path in held for parent in parents(path) if _can_be_renamed(parent, mounts)}
        everything = [
            *mounts.values(),
            *self.tmp.mounts(lane, access, mounts.values()),
            *self._masks.pins(sorted(pinned)),
        ]
        home, tmp = self._private_folders(lane, _home_key(lane, access, private), packages.links)
        everything += [home, tmp]
        if not any(within(path, _VAR_TMP) or within(_VAR_TMP, path) for path in (*mounts, *shown)):
            everything.append(replace(tmp, target=_VAR_TMP))
        if len(everything) > MAX_MOUNTS:
            raise _too_many_mounts(guarded)
        if alias:
            everything.remove(mounts[alias.lane])
        everything.sort(key=lambda mount: ((target := alias.in_lane(mount.target)).count("/"), target))
        # What a call with a secret leaves in /tmp is shared with all others, so its temporary files go elsewhere.
        own_tmp = {"TMPDIR": rootfs.TMPDIR} if has_secret(access) or "/tmp" in mounts else {}
        env = self._environment(lane, mounts, packages.env | own_tmp, packages.path)
        env |= {"HOME": self._home} if covered(self._home, extra) else {}
        env |= self.git.variables(lane)
        if lane is Lane.PREVIEW and areas.levels:  # A view is a file system of its own, at whose edge git would stop.
            env["GIT_DISCOVERY_ACROSS_FILESYSTEM"] = "1"
        python = self.toolchain.python if self.toolchain else PYTHON if self._tool_mounts else "python3"
        return Plan(
            tuple(everything), tuple(env.items()), python, self._image, runtime=self._policy.runtime, alias=alias
        )

    def _with_alias(self, mounts: dict[str, Mount]) -> dict[str, Mount]:
        """The mounts without any of the original's, and with a stand-in that has room made for the copy at its path.

        A message may name the host's path, so lanes get a link there, where that covers nothing else.
        """
        host, lane = self._alias
        kept = {path: mount for path, mount in mounts.items() if not self._alias.is_lanes(path)}
        folder, name = os.path.split(host)
        kept[lane] = Mount(host, lane)
        if folder.count("/") > 1 and not covered(folder, (*kept, *RESERVED)):
            others = outermost(path for path in kept if within(path, folder) and not within(path, host))
            holes = {path[len(folder) + 1 :]: kept[path].is_folder for path in others}
            kept[folder] = Mount(self._masks.links({name: lane}, holes), folder)
        return kept

    def _system_mounts(self, shown: Iterable[str]) -> list[Mount]:
        image = bool(self._image)
        points = tuple((path, is_folder(path)) for path in shown if within(path, "/etc") and not image)
        if (image, points) not in self._etcs:
            folder = self._scratch / f"etc-{len(self._etcs)}"
            self._etcs[image, points] = rootfs.etc_mounts(folder, image)
            for path, is_a_folder in points:
                make_mount_point(str(folder) + path.removeprefix("/etc"), is_a_folder)
        return [*self._tool_mounts, *self._etcs[image, points], self.git.mount]

    def _worktree_stand_ins(self, guarded: GuardedPaths, mounts: dict[str, Mount]) -> dict[str, Mount]:
        """Masks for the worktrees that a lane cannot see. git would take them for deleted, and prune their index."""
        unseen = (path for path in guarded.worktrees if not covered(path, mounts) or beneath(path, guarded.hidden))
        return {path: Mount(self._masks.file(), path) for path in unseen if not covered(path, RESERVED | self._private)}

    def _hide(
        self, mounts: dict[str, Mount], lane: Lane, guarded: GuardedPaths, access: Access, outside: GuardedPaths
    ) -> None:
        """Add the masks. A file that the call was given shows through its mask, unless it is the sandbox's own."""
        ours = [path for path in self._private if beneath(path, mounts) and os.path.exists(path)]
        always = {*ours, *outside.special, *guarded.ours.intersection(guarded.hidden)}
        if lane is not Lane.WRITE:
            always |= guarded.special
        by_default = (path for path in (*guarded.hidden, *outside.hidden) if not covered(path, access.files))
        masked = outermost((*always, *by_default))
        for path in access.files:
            if not covered(path, access.writable) and (lane is Lane.WRITE or beneath(path, masked)):
                mounts[path] = Mount(path, path)
        every = frozenset(masked)
        # A read-only mount on a protected path inside a hidden folder would show it through the mask.
        for path in [path for path in mounts if beneath(path, every) and covered(path, guarded.protected)]:
            if path not in access.files:
                del mounts[path]
        inner = [path for path in mounts if beneath(path, every)]
        for path in masked:
            holes = {hole[len(path) + 1 :]: os.path.isdir(hole) for hole in outermost(inner) if within(hole, path)}
            entries = guarded.indexed.get(path, ())
            if entries and not holes and (entries[0].path != path) == is_folder(path):
                mask = self._masks.matching_index(path, entries)
            else:
                mask = self._masks.folder(holes) if is_folder(path) else self._masks.file()
            mounts[path] = Mount(mask, path)

    def _copy_listing(self, mounts: dict[str, Mount], root: str, entries: tuple[str, ...]) -> None:
        """For a root with too many hidden files: mount a copy of its listing, and on that the entries that are shown.

        An overlay cannot be mounted entry by entry, so a view keeps its masks.
        """
        if root not in mounts or (mode := mounts[root].mode) is Mode.VIEW:
            return
        masked = {path for path in entries if path in mounts and mounts[path].source == self._masks.file()}
        mounts[root] = Mount(self._masks.listing(entries, masked), root)
        for path in entries:
            if path in masked:
                del mounts[path]
            elif not os.path.islink(path):
                mounts.setdefault(path, Mount(path, path, mode))

    def _home_links(self, areas: Areas, access: Access, shown: Iterable[str]) -> dict[str, str]:
        named = (*(mount.path for mount in self._policy.mounts), *(self.toolchain.in_home() if self.toolchain else ()))
        hosts = links_to_show(areas.spelled, {path: Mount(path, path) for path in shown})
        links = home_links(self._home, (*shown, *hosts, *access.files, *named))
        return {path: os.path.realpath(target) for path, target in links.items()}

    def _private_folders(self, lane: Lane, key: Access | None, links: dict[str, str]) -> list[Mount]:
        """HOME, and a folder for temporary files. Each `key` has its own pair."""

        def seed(home: Path) -> None:
            if lane is Lane.PREVIEW and self._is_python and self.toolchain:
                base = bytecode.python_prefix(self.toolchain.which("python3"))
                prefixes = (base, *virtualenvs(self._workspace, self.toolchain.path))
                bytecode.seed_bytecode(home / bytecode.BYTECODE, prefixes)

        return self._homes.mounts(lane, key, links, seed)

    def _environment(
        self, lane: Lane, mounts: dict[str, Mount], more: dict[str, str], path: list[str]
    ) -> dict[str, str]:
        env = lane_environment(lane, self.toolchain is not None, lambda path: self.shows(path, mounts)) | more
        if lane is Lane.PREVIEW and self._is_python:
            env["PYTHONPYCACHEPREFIX"] = f"{rootfs.HOME}/{bytecode.BYTECODE}"
        if self.toolchain:
            return env | self.toolchain.env | self._policy.env | {"PATH": ":".join((*self.toolchain.path, *path))}
        del env["LANG"]  # The runner takes this and PATH from the image.
        return env | self._policy.env

    def shows(self, path: str, mounts: dict[str, Mount]) -> bool:
        """Whether a lane with these mounts finds the host's own at this path."""
        mount = _mount_holding(path, mounts)
        if mount and mount.target == "/etc" != mount.source:
            return rootfs.is_copied_to_etc(path)
        return mount is not None and not within(mount.source, str(self._scratch))

    @cached_property
    def _is_python(self) -> bool:
        return bytecode.is_python_project(self._workspace)


def _home_key(lane: Lane, access: Access, private: bool) -> Access | None:
    """Calls in one kind of lane share a HOME if their keys are equal. A reader that connects gets its own."""
    if private:
        return replace(access, network=False, writable=())
    return Access(network=True) if lane is not Lane.WRITE and is_trusted(lane, access) else None


def _mount_holding(path: str, mounts: dict[str, Mount]) -> Mount | None:
    return next((mounts[target] for target in (path, *parents(path)) if target in mounts), None)


def _can_be_renamed(folder: str, mounts: dict[str, Mount]) -> bool:
    """Whether a lane could rename this folder of the host's. A view refuses that by itself."""
    mount = _mount_holding(folder, mounts)
    return mount is not None and mount.mode is Mode.WRITE and mount.target != folder


def _too_many_mounts(guarded: GuardedPaths) -> SetupError:
    reasons = [*guarded.hidden.values(), *(guarded.protected[path] for path in outermost(guarded.protected))]
    commonest = Counter(reasons).most_common(1)[0][0] if reasons else "they are sockets or FIFOs"
    return SetupError(
        f"Guarding this workspace would take more than {MAX_MOUNTS:,} mounts, mostly for one reason: "
        f"{commonest}. Let a rule name a whole folder instead of the files in it, or choose a smaller workspace."
    )
