"""The host's programs as a lane sees them: what PATH offers, read-only, and nothing that is kept beside it.

`Toolchain` works out which folders the programs on PATH need. Installations in the home folder keep tokens next to
their programs, so only the known parts of each are shown. Nothing that the workspace holds can widen that set, but for
a virtualenv's link to a real Python installation.

It also finds the packages that the user has, which `dependencies` mounts.
"""

import glob
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cache
from itertools import product, takewhile
from pathlib import Path

from sandbox.fs.paths import beneath, covered, link_text, names_in, outermost, read_regular, route, within
from sandbox.lanes.plan import Mode, Mount
from sandbox.places import host_home
from sandbox.policy import Policy
from sandbox.policy.merging import own_folders
from sandbox.policy.path_patterns import PathPattern
from sandbox.workspace.mounts.dependencies import Dependencies
from sandbox.workspace.mounts.tool_folders import TOOL_FOLDERS

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store", "/gnu/store")
_SYSTEM_DATA = ("/var/lib/gems/*/*", "/var/lib/ghostscript", "/var/lib/texmf", "/var/cache/fontconfig")
"""Patterns for what the system's programs keep outside /usr."""
_DPKG, _DPKG_IN_LANE = "/var/lib/dpkg", "/sandbox/dpkg"
"""Without its database, dpkg would say that nothing is installed."""
_NEVER_SHOWN = frozenset({"/proc", "/sys", "/dev", "/etc", "/sandbox"})
_FALLBACK_PATH = ("/usr/local/bin", "/usr/bin", "/bin")
_PREFIX_PARTS = ("bin", "sbin", "lib", "lib64", "libexec", "include", "share")
_LAYOUTS = {
    # What marks a kind of installation, and what it needs beyond the usual parts. "" is all of it.
    "pyvenv.cfg": ("pyvenv.cfg",),
    "conda-meta": ("",),
    "lib/jrt-fs.jar": ("",),
    "jre/lib/rt.jar": ("",),
    "pkg/tool": ("",),
    "bin/m2.conf": ("boot", "conf/logging"),
    "Cellar": ("Cellar", "opt", "etc/ca-certificates", "etc/openssl@3"),
}
_SETTINGS_FILES = {
    **dict.fromkeys(("etc/npmrc", "etc/gitconfig", "pip.conf", ".condarc", "condarc", ".npmrc"), b""),
    "conda-meta/state": b"{}",  # from `conda env config vars set`
}
"""Files inside an installation that may hold tokens. They are shown empty, since tools stop at an unreadable one."""

_SHIM = """\
#!/bin/sh
choose() {{
    _version=$PYENV_VERSION _folder=$PWD
    [ -z "$PYENV_DIR" ] || return
    if [ -z "$_version" ]; then
        while [ -n "$_folder" ] && [ ! -f "$_folder/.python-version" ]; do _folder=${{_folder%/*}}; done
        _file=$_folder/.python-version
        [ -f "$_file" ] || _file=$PYENV_ROOT/version
        [ -r "$_file" ] && {{ read -r _version _rest; ! read -r _rest; }} <"$_file" || return
    fi
    case $_version in "" | .* | *[!A-Za-z0-9._-]*) return 1 ;; esac
    _bin=$PYENV_ROOT/versions/$_version/bin
    [ -d "$_bin" ] && return
    _patch=-1
    for _folder in "$PYENV_ROOT/versions/$_version".*; do
        _rest=${{_folder#"$PYENV_ROOT/versions/$_version".}}
        case $_rest in "" | *[!0-9]*) return 1 ;; esac
        [ "$_rest" -le "$_patch" ] || _patch=$_rest _bin=$_folder/bin
    done
    _version=$_version.$_patch
}}
export PYENV_ROOT={root}
if choose && [ -x "$_bin/${{0##*/}}" ] && [ ! -d "$_bin/../conda-meta" ]; then
    export PYENV_VERSION="$_version" PATH="$_bin:$PATH"
    exec "$_bin/${{0##*/}}" "$@"
fi
{fallback}
"""


class Toolchain:
    """The folders of the host that every lane is shown. Empty until `discover`."""

    def __init__(self, workspace: str, home: str, private: Iterable[str]) -> None:
        self._workspace, self._home, self._private = workspace, home, frozenset(private)
        self._shown: set[str] = set()
        self._prefixes: set[str] = {"/usr", "/usr/local"}
        self._system: frozenset[str] = frozenset()
        self._packages: frozenset[str] = frozenset()
        self._environments: set[str] = set()
        self.path: list[str] = []
        """The lanes' PATH."""
        self.programs: list[str] = []
        """The folders on PATH that are the host's own."""
        self.env: dict[str, str] = {}
        """The variables that tell tools where their folders are."""
        self.dependencies = Dependencies()
        self.python = ""
        """The interpreter for the runner."""

    def discover(self, path: str, environ: Mapping[str, str]) -> None:
        """Find what the programs on this PATH need. Call it once."""
        self._system = frozenset(
            (*filter(os.path.lexists, _SYSTEM), *(p for each in _SYSTEM_DATA for p in glob.glob(each)))
        )
        folders = (os.path.normpath(entry) if entry.startswith("/") else entry for entry in path.split(":"))
        self.path = [folder for folder in dict.fromkeys((*folders, *_FALLBACK_PATH)) if folder]
        self.programs = [f for f in self.path if f.startswith("/") and not self._leads_through_workspace(f)]
        self.env |= {"DPKG_ADMINDIR": _DPKG_IN_LANE} if os.path.isdir(_DPKG) else {}
        self._add_managers(environ)
        for folder in dict.fromkeys(map(os.path.realpath, (*self.programs, "/etc/alternatives"))):
            self._add_link_targets(folder)
        for folder in self.programs:
            self._add_installation(folder)
        for variable in ("JAVA_HOME", "GOROOT"):
            if environ.get(variable, "").startswith("/"):
                self._add_installation(os.path.normpath(environ[variable]) + "/bin")
        self.python = self._add_runner_python()

    def find_dependencies(self, policy: Policy, environ: Mapping[str, str]) -> None:
        """Find the user's versions, packages and settings as they are now, but for those that a rule hides."""

        # Packages are too many to search, so a folder that a user's wildcard is aimed at is withheld whole.
        users = (
            each for rule in policy.book.guarded_reads.matchers if not rule.active.shipped for each in rule.patterns
        )
        aimed = [pattern for pattern in users if pattern.glob.strip("/") and not within(self._home, pattern.base)]

        def may_show(path: str) -> bool:
            spellings, folder = {path, os.path.realpath(path)}, os.path.isdir(path)
            if folder and any(_reaches_into(pattern, each) for pattern in aimed for each in spellings):
                return False
            if any(policy.book.guarded_reads.find(each, folder, whole=True) for each in spellings):
                return False
            return self._may_show(path) and not any(beneath(own, spellings) for own in self._private)

        self._add_managers(environ)
        self.dependencies = Dependencies.find(self._home, environ, may_show)
        self._packages = frozenset(folder.path for folder in self.dependencies.packages.values())
        inside = [(row.find(self._home, environ), each) for row in TOOL_FOLDERS for each in row.environments]
        inside += [(prefix, "envs/*") for prefix in self._prefixes]  # conda's, in its own installation
        found = (path for root, each in inside for path in glob.glob(f"{glob.escape(root)}/{each}"))
        self._environments = set(map(os.path.realpath, found))

    def add_virtualenvs(self, folders: Iterable[str]) -> None:
        """Show the interpreters that virtualenvs in the workspace were made from."""
        for folder in folders:
            links, python = route(folder + "/bin/python")
            prefix = os.path.dirname(os.path.dirname(python))
            if covered(python, self._system) or glob.glob(glob.escape(prefix) + "/lib/py*/os.py"):
                self._add_python(links, python)

    def mounts(self, file_with: Callable[[bytes], str]) -> list[Mount]:
        mounts = [
            Mount(text, top, Mode.LINK) for top in self._system if (text := link_text(top)) and top.count("/") == 1
        ]
        linked = {mount.target for mount in mounts}
        # In a folder of packages, only the runner's own Python needs to be read-only.
        own = os.path.dirname(os.path.dirname(self.python))
        shown = outermost(
            (*self._system, *(p for p in self._shown if within(p, own) or not covered(p, self._packages)))
        )
        mounts += [Mount(os.path.realpath(path), path) for path in shown if path not in linked and os.path.exists(path)]
        mounts += [Mount(_DPKG, _DPKG_IN_LANE)] if "DPKG_ADMINDIR" in self.env else []
        tops = {*shown, *self._packages}
        for prefix, (name, blank) in product(self._prefixes | self._environments, _SETTINGS_FILES.items()):
            if _is_plain_file(path := f"{prefix}/{name}") and beneath(path, tops):
                mounts.append(Mount(file_with(blank), path))
        return sorted(mounts, key=lambda mount: mount.target)

    def in_home(self) -> list[str]:
        """What is shown of the home folder, which tools and commands look for in HOME."""
        return [path for path in self._shown if within(path, self._home) and not covered(path, self._packages)]

    def tops(self) -> list[str]:
        """The folders that are shown beyond the system's own, and those of them that are on PATH."""
        folders = {*self._shown, *self._packages, *(folder for folder in self.programs if covered(folder, self._shown))}
        return [folder for folder in folders if os.path.realpath(folder) == folder]

    def shows(self, path: str) -> bool:
        return self._shows_read_only(path) or covered(path, self._packages)

    def which(self, program: str) -> str | None:
        candidates = (f"{folder}/{program}" for folder in self.programs)
        return next((path for path in candidates if os.access(path, os.X_OK)), None)

    def _add_managers(self, environ: Mapping[str, str]) -> None:
        for row in TOOL_FOLDERS:
            root = row.find(self._home, environ)
            parts = list(filter(os.path.exists, (f"{root}/{part}" for part in row.programs)))
            if parts and (self.which(row.tool) or any(covered(folder, parts) for folder in self.path)):
                self.env |= {row.variable: root} if row.variable else {}
                for part in parts:
                    self._show(part)

    def _add_link_targets(self, folder: str) -> None:
        """pipx, uv, npm and the alternatives system put links on PATH, and the programs elsewhere."""
        try:
            with os.scandir(folder) as listing:
                texts = [link_text(entry.path) or "" for entry in listing if entry.is_symlink()]
        except OSError:
            return
        for text in texts:
            if "/" not in text or text.startswith(("/usr/", "/etc/", "/bin/", "/lib/", "/nix/store/")):
                continue
            target = os.path.normpath(os.path.join(folder, text))
            if covered(target, self._system) or self._leads_through_workspace(target):
                continue
            links, end = route(target)
            if os.path.isfile(end) and os.access(end, os.X_OK):
                for program in {target, end, *filter(os.path.isfile, links)}:
                    self._add_program(program)

    def _add_program(self, program: str) -> None:
        above, marker, _ = program.partition("/node_modules/")
        folder = os.path.dirname(program)
        if marker:
            self._show(above + "/node_modules")
        elif os.path.basename(folder) in ("bin", "sbin", "libexec"):
            self._add_installation(folder)
        else:
            self._show(folder if folder.startswith("/opt/") else program)

    def _add_installation(self, programs: str) -> None:
        """Show a folder of programs, with the libraries beside it."""
        self._show(programs)
        prefix, name = os.path.split(programs)
        if name == ".bin" and prefix.endswith("/node_modules"):
            self._show(prefix)
        if name not in ("bin", "sbin", "libexec") or prefix in self._prefixes or within(self._home, prefix):
            return
        self._prefixes.add(prefix)
        if prefix == self._home + "/.local":  # its `share` and `state` hold every program's data
            self.env["PYTHONUSERBASE"] = prefix
            self._show(prefix + "/lib")
        else:
            more = (part for mark, parts in _LAYOUTS.items() if os.path.lexists(f"{prefix}/{mark}") for part in parts)
            for part in (*more, *_PREFIX_PARTS):
                self._show(os.path.normpath(f"{prefix}/{part}"))
        if os.path.lexists(prefix + "/pyvenv.cfg"):
            self.add_virtualenvs([prefix])

    def _add_python(self, links: list[str], python: str) -> None:
        """Show an installation at its own path, and at each that a link on the way spells for it."""
        prefix = os.path.dirname(os.path.dirname(python))
        spelled = (os.path.normpath(os.path.join(os.path.dirname(link), link_text(link) or "")) for link in links)
        for path in {python, *spelled}:
            alias = os.path.dirname(os.path.dirname(path))
            if os.path.realpath(alias) == prefix and not within(self._home, prefix):
                self._prefixes.add(alias)
                for part in ("bin", "lib", "lib64", "include", *(() if prefix.endswith("/.local") else ("share",))):
                    self._show(f"{alias}/{part}")
            elif os.path.realpath(path) == python:
                self._show(path)

    def _add_runner_python(self) -> str:
        """The interpreter that runs us. Where the workspace holds it, it is protected."""
        python = os.path.realpath(sys.executable)
        base = f"{sys.base_prefix}/bin/python{sys.version_info.major}.{sys.version_info.minor}"
        if within(python, sys.prefix) and os.path.exists(base):  # a virtualenv made with copies
            python = os.path.realpath(base)
        self._add_python([], python)
        return python

    def _leads_through_workspace(self, path: str) -> bool:
        """Whether the path, or a link on the way, is in the workspace, so that a command could redirect it."""
        links, end = route(path)
        return any(within(step, self._workspace) for step in (*links, end))

    def _shows_read_only(self, path: str) -> bool:
        return covered(path, self._system) or covered(path, self._shown)

    def _show(self, path: str) -> None:
        if not self._shows_read_only(path) and os.path.exists(path) and self._may_show(path):
            self._shown.update((path, os.path.realpath(path)))

    def _may_show(self, path: str) -> bool:
        """Every path that is shown passes these checks."""
        for spelling in {path, os.path.realpath(path)}:
            too_wide = spelling in ("/", "/tmp", "/run", "/var") or within(self._home, spelling)
            if too_wide or covered(spelling, _NEVER_SHOWN) or covered(spelling, self._private):
                return False
        return not self._leads_through_workspace(path)


def mounted_under(policy: Policy) -> Callable[[str], bool]:
    """`PolicyContext.mounted` for judging with no sandbox at hand. The toolchain is found when first needed."""

    @cache
    def toolchain() -> Toolchain:
        found = Toolchain(policy.workspace, host_home(), own_folders())
        found.discover(policy.env.get("PATH") or os.environ.get("PATH", ""), os.environ)
        found.add_virtualenvs(virtualenvs(policy.workspace, found.path))
        found.find_dependencies(policy, os.environ)
        return found

    return lambda path: not policy.image and toolchain().shows(path)


def virtualenvs(workspace: str, path: Iterable[str]) -> list[str]:
    """Those at the top of the workspace, and those in it that are on PATH."""
    on_path = (os.path.dirname(folder) for folder in path if within(folder, workspace))
    at_top = (f"{workspace}/{name}" for name in names_in(workspace) if "env" in name)
    return [folder for folder in {*on_path, *at_top} if os.access(folder + "/pyvenv.cfg", os.F_OK)]


def _reaches_into(pattern: PathPattern, folder: str) -> bool:
    """Whether a wildcard may match something in the folder, going by where it starts."""
    if not beneath(folder, {pattern.base}):
        return within(pattern.base, folder)
    steps = takewhile(lambda step: step != "**", pattern.glob.strip("/").split("/"))
    return not pattern.anywhere and all(map(fnmatchcase, folder[len(pattern.base) + 1 :].split("/"), steps))


def _is_plain_file(path: str) -> bool:
    return os.path.isfile(path) and os.path.realpath(path) == path


def quick_pyenv_shims(root: str, folder: Path) -> list[Mount]:
    """A mount that replaces pyenv's shims, or none if they are not the ones that we know.

    pyenv's own start a dozen shells to choose a version. Ours choose the same one in one shell, or leave it to pyenv.
    """
    shims = root + "/shims"
    last = (read_regular(shims + "/python3") or b"").strip().rpartition(b"\n")[2]
    if not last.startswith(b"exec ") or not last.endswith(b'pyenv" exec "$program" "$@"'):
        return []
    fallback = os.fsdecode(last).replace('"$program"', '"${0##*/}"')
    folder.mkdir()
    script = folder / "python3"
    script.write_bytes(os.fsencode(_SHIM.format(root=shlex.quote(root), fallback=fallback)))
    script.chmod(0o755)
    for name in names_in(shims):
        if name != "python3" and not name.startswith("."):
            os.link(script, f"{folder}/{name}")
    return [Mount(str(folder), shims)]
