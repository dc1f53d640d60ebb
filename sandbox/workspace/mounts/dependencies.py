"""The packages that the user already has, and those that lanes download: the mounts, links and variables for both.

Each package folder of `TOOL_FOLDERS` that the user has is a copy-on-write mount at its own path, because environments
and indexes hold absolute paths. One more such mount, at `OWN`, stands for the others, and for the rest of `~/.cache`. A
lane's HOME has links to all of them. `lanes.cache_layers` keeps what is written there.
"""

import glob
import json
import os
import re
import shutil
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from sandbox.fs.paths import beneath, covered, names_in, outermost, read_regular, within
from sandbox.lanes.cache_store import CacheStore
from sandbox.lanes.plan import Cache, Mount
from sandbox.model import Lane
from sandbox.workspace.mounts.rootfs import HOME
from sandbox.workspace.mounts.tool_folders import ALL, TOOL_FOLDERS, ToolFolder, variables_for_finding

OWN = "/sandbox/cache"

_GENERAL = ".cache"
_LOGIN = re.compile(r"""(?i)://[^/\s]*@|://\S*\?|(?:token|password|secret|api.?key|_env"\."\w+)"?\s*=""")
"""In a URL, under a key that says so, or among the variables that a tool is installed with."""
_LOGIN_FOR_HTTP = re.compile(rb"(?i)https?://[^/\s]*@")


class UsersFolder(NamedTuple):
    """A part of a tool's folder that the user has."""

    path: str
    row: ToolFolder


class Dependencies:
    """What the user's home folder has for lanes. With none of it, as for an image, lanes still keep their downloads."""

    def __init__(self) -> None:
        self.packages: dict[str, UsersFolder] = {}
        """By their usual path in a home folder, like `settings`."""
        self.settings: dict[str, bytes] = {}
        self.roots: dict[str, ToolFolder] = {}
        """The folders that their tools must find at the user's path."""
        self.spelled: list[str] = []
        """The paths of the package folders that lead through a link, as environments in them may spell their own."""
        self._looked_at: dict[str, object] = {}
        self._listed: dict[str, set[str]] = {}

    @classmethod
    def find(cls, home: str, environ: Mapping[str, str], may_show: Callable[[str], bool]) -> "Dependencies":
        found, environ = cls(), variables_for_finding(home, environ)
        for row in TOOL_FOLDERS:
            if row.only_if_there and row.variable and not environ.get(row.variable):
                continue
            root = row.find(home, environ)
            for place, part in product(row.places(home, environ), (*row.programs, *row.packages, *row.settings)):
                found._looked_at[f"{place}/{part}"] = _state(f"{place}/{part}")
            holders = (os.path.dirname(f"{root}/{each.partition('*')[0]}") for each in (*row.environments, *row.clones))
            for folder in filter(os.path.isdir, holders):
                found._listed[folder] = set(names_in(folder))
            configs = (path for each in row.clones for path in glob.glob(f"{glob.escape(root)}/{each}"))
            if any(_LOGIN_FOR_HTTP.search(read_regular(path) or b"") for path in configs):
                continue
            entries: list[str] = []
            if row.entries:
                names = found._listed[root] = set(names_in(root))
                entries = sorted(name for name in names if any(fnmatchcase(name, each) for each in row.entries))
            for part in (*row.packages, *entries, *row.settings):
                path, usual = os.path.normpath(f"{root}/{part}"), os.path.normpath(f"{row.usual}/{part}")
                expected = row.named_in and shutil.which(row.tool, path=environ.get("PATH"))
                if not (os.path.exists(path) or expected) or not may_show(path):
                    continue
                if row.named_in:
                    found.settings[row.named_in[0]] = os.fsencode(f"{row.named_in[1]}={os.path.realpath(path)}\n")
                if part in row.settings:
                    found.settings[usual] = chosen_settings(path, row.settings[part])
                elif expected or (os.path.isdir(path) and os.access(path, os.R_OK | os.X_OK)):
                    found.packages[usual] = UsersFolder(os.path.realpath(path), row)
                    found.spelled += [path] if found.packages[usual].path != path else []
            if row.own_files and os.path.isdir(root) and may_show(root):
                found.roots[os.path.realpath(root)] = row
        return found

    def is_outdated(self) -> bool:
        """Whether a tool's folder or an environment has come or gone, or settings have changed."""
        if any(set(names_in(folder)) != names for folder, names in self._listed.items()):
            return True
        return any(_state(path) != state for path, state in self._looked_at.items())


class DependencyPlan(NamedTuple):
    """What one lane gets."""

    mounts: list[Mount]
    links: dict[str, str]
    """All links for its HOME."""
    env: dict[str, str]
    path: list[str]
    """For the end of its PATH: its own counterparts of the user's folders for installed programs."""


class DependencyMounts:
    """Makes the small folders in scratch that these mounts need. Not thread-safe."""

    def __init__(self, workspace: str, scratch: Path) -> None:
        store = CacheStore.of(workspace)
        store.mark_used(workspace)
        self._store, self._scratch = str(store.path), scratch
        self._made: dict[str, str] = {}

    def plan(
        self,
        found: Dependencies,
        lane: Lane,
        has_secret: bool,
        shown: Collection[str],
        programs: Collection[str],
        links: dict[str, str],
    ) -> DependencyPlan:
        """`shown` are the host's paths that the lane has anyway, and `links` lead to those from its HOME.

        A call that has a secret adds only to the folders of known tools: others keep tokens in `~/.cache`.
        """
        users = {usual: each for usual, each in found.packages.items() if not covered(each.path, shown)}
        mounts = [
            Mount(path, path, cache=Cache(self._store, quote(usual, ""), lane, True, ALL, row.usable_read_only))
            if row.packages
            else Mount(path, path)
            for usual, (path, row) in users.items()
            if not covered(path, programs)
        ]
        env = {row.variable: path for path, row in users.values() if row.variable and row.packages == ALL}
        env["CARGO_INSTALL_ROOT"] = OWN + "/.cargo"

        own = (*(usual for usual in _PACKAGES if usual not in users), *_INSTALLS)
        on_path = {usual: links[usual] for usual in _INSTALLS if usual in links and covered(links[usual], programs)}
        every = {usual: f"{OWN}/{usual}" for usual in (_GENERAL, *own, *found.settings)}
        every |= {usual: each.path for usual, each in users.items()}
        every |= {path: target for path, target in links.items() if path not in on_path}
        top = self._top_of_own(own, every, on_path, found.settings)
        mounts.append(Mount(top, OWN, cache=Cache(self._store, "own", lane, False, own if has_secret else ALL)))

        taken = {*shown, *programs}
        for root, row in found.roots.items():
            if not covered(root, taken):
                mounts.append(self._stand_in(root, row, {*taken, *(mount.target for mount in mounts)}))
                env[row.variable] = root
        more_path = [every[usual] for usual in on_path if usual.endswith("/bin")]
        return DependencyPlan(mounts, {path: every[path] for path in outermost(every)}, env, more_path)

    def _top_of_own(
        self, own: Collection[str], links: dict[str, str], on_path: dict[str, str], settings: dict[str, bytes]
    ) -> str:
        """The top layer of `OWN`. It has the `links` that cannot be in HOME, because a folder above them leads here.

        The lane's own folder for programs takes the place of one `on_path`, and so leads on to each program in that.
        """
        inner = {f"{usual}/{name}": f"{path}/{name}" for usual, path in on_path.items() for name in names_in(path)}
        tops = {_GENERAL, *own}
        to_users = (path for path in links if beneath(path, tops) and not within(links[path], OWN))
        inner |= {path: links[path] for path in outermost(to_users)}
        return self._folder(outermost(tops), dict(sorted(inner.items())), settings)

    def _stand_in(self, root: str, row: ToolFolder, others: Collection[str]) -> Mount:
        """A read-only folder at the user's path. It holds the mounts that lie in it, and links into the lane's HOME."""
        inside = {path[len(root) + 1 :]: os.path.isdir(path) for path in outermost(others) if beneath(path, {root})}
        names = (name for name in (*row.packages, *row.own_files) if not any(within(path, name) for path in inside))
        links = {name: f"{HOME}/{row.usual}/{name}" for name in names}
        files = {name: b"" for name, is_folder in inside.items() if not is_folder}
        return Mount(self._folder([name for name in inside if name not in files], links, files), root)

    def _folder(self, folders: list[str], links: dict[str, str], files: dict[str, bytes]) -> str:
        """A folder with this content. The same content gives the same folder, so that plans are equal."""
        if (key := repr((folders, links, files))) not in self._made:
            top = self._scratch / f"dependencies-{len(self._made)}"
            for path in folders:
                (top / path).mkdir(parents=True, exist_ok=True)
            for path, content in files.items():
                (top / path).parent.mkdir(parents=True, exist_ok=True)
                (top / path).write_bytes(content)
            for path, target in links.items():
                (top / path).parent.mkdir(parents=True, exist_ok=True)
                (top / path).symlink_to(target)
            self._made[key] = str(top)
        return self._made[key]


_PACKAGES = [
    os.path.normpath(f"{row.usual}/{part}") for row in TOOL_FOLDERS if not row.only_if_there for part in row.packages
] + [row.usual for row in TOOL_FOLDERS if row.entries]
_INSTALLS = list(dict.fromkeys(f"{row.usual}/{part}" for row in TOOL_FOLDERS for part in row.installs))


def chosen_settings(path: str, keys: tuple[str, ...]) -> bytes:
    """A file of TOML or of `key=value` lines, with only these keys, and no line that may hold a login."""
    text = (read_regular(path) or b"").decode("utf-8-sig", errors="replace")
    lines: list[tuple[str, str]] = []
    if not path.endswith(".toml"):
        lines = [(line.partition("=")[0].strip(), line) for line in text.splitlines()]
    else:
        with suppress(tomllib.TOMLDecodeError, RecursionError):
            for names, value in _leaves(tomllib.loads(text), ()):
                lines.append((".".join(names), f"{'.'.join(map(_toml, names))} = {_toml(value)}"))
    chosen = (line for key, line in lines if any(fnmatchcase(key, pattern) for pattern in keys))
    return "".join(f"{line}\n" for line in chosen if not _LOGIN.search(line)).encode()


def _leaves(table: dict[str, Any], above: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*above, name))
        else:
            yield (*above, name), value


def _toml(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(name)} = {_toml(inner)}" for name, inner in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False, default=str)


def _state(path: str) -> object:
    """What changes when a folder comes or goes, or a file is written."""
    if not os.access(path, os.F_OK):  # Most are absent, and this is the quickest way to see that.
        return None
    return os.path.isdir(path) or read_regular(path)
