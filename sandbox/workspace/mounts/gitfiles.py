"""Git's settings in a lane: the user's own, from `git_settings`, and what keeps git from opening hidden files.

git fails on a file that it cannot read, so it must have no reason to open a mask. An untracked hidden file is listed in
the ignore file. A tracked one gets a mask of the size and time that the index expects, and git is told to compare
nothing else. A repository's configuration that holds a credential is shown as a copy without it.
"""

import hashlib
import os
import re
from pathlib import Path
from urllib.parse import unquote

from sandbox.fs.files import write_atomically
from sandbox.fs.paths import read_regular, within
from sandbox.lanes.network.clients import FOLDER
from sandbox.lanes.plan import Mount
from sandbox.model import Lane
from sandbox.workspace.git import checkout_around, config_variables
from sandbox.workspace.mounts.git_settings import config_text, lane_settings, overriding_settings, users_ignores
from sandbox.workspace.mounts.guarded_paths import GuardedPaths
from sandbox.workspace.mounts.rootfs import GIT
from sandbox.workspace.repository import Repository

_GIT_FIXED = (
    ("safe.directory", "*"),
    ("core.excludesfile", GIT + "/ignore"),
    ("gc.autodetach", "false"),
    ("maintenance.autodetach", "false"),
)
_GIT_BY_SIZE_AND_TIME = (("core.checkstat", "minimal"), ("core.trustctime", "false"))
SIGNING_PROGRAMS = {"openpgp": "gpg", "x509": "gpgsm", "ssh": "ssh-keygen"}
"""By the signature's format. A call that may sign gets `sign-FORMAT` in their place: see `workspace/signing.py`."""
_SIGN = f'#!/bin/sh\nexec "$SANDBOX_PYTHON" -I -S {FOLDER}/sign.py {{}} {{}} "$@"\n'
_LFS_KEY = "filter.lfs.process"
_LFS_FILTER = b"""\
repository=$(git rev-parse --git-common-dir) || exit
[ ! -w "$repository" ] || exec git-lfs "$@"
storage=$(mktemp -d /sandbox/home/lfs.XXXXXX) || exit
trap 'rm -rf "$storage"' EXIT
GIT_ALTERNATE_OBJECT_DIRECTORIES=$(cd "$repository" && pwd)/objects git -c lfs.storage="$storage" lfs "$@"
"""
"""git-lfs stores each file that git only compares. Where the repository is read-only, it gets a temporary store."""

_CREDENTIAL = re.compile(
    rb"""(?imx)
      (?:https?|ftps?|socks\w*):// (?P<url> (?: [^\s/:@"]*:[^\s/"]* | [^\s/:@"]{20,} ) @ )
    | (?P<header> \bextraheader [ \t]*=[ \t"]* [\w-]*(?:auth|token|key|secret|cookie)[\w-]*: (?:.*\\\n)*.* )
    | (?:^|\]) [ \t]* (?P<setting> [\w-]*(?:token|smtppass|password|secret) [ \t]*= (?![ \t]*(?:true|false)\b) .+ )
    | \bpassword= (?P<helper> [^\s"'\\;$`%]+ )
    """
)
"""A URL's password, or a token as its user; a header; a setting such as `github.token`; an inline helper's reply."""


class GitFiles:
    """The folder that lanes see at `GIT`. Its files are replaced in place, so a change needs no new lane."""

    def __init__(self, folder: Path) -> None:
        self.mount = Mount(str(folder), GIT)
        self._folder = folder
        self._written: dict[str, bytes] = {}
        self._overriding: list[tuple[str, str]] = []
        self._lfs: str | None = None
        """The arguments of git-lfs, if it is the filter."""
        self.without_credentials: dict[str, str] = {}
        """For each configuration file that holds a credential, the copy that lacks it."""

    def update(self, repository: Repository, guarded: GuardedPaths) -> None:
        """Call before making a plan that has `mount`."""
        self._folder.mkdir(exist_ok=True)
        repository.make_index_trusted(entry for entries in guarded.indexed.values() for entry in entries)
        pairs = (*lane_settings(repository, self._store), *_GIT_FIXED)
        self._write("config", config_text((*pairs, *(_GIT_BY_SIZE_AND_TIME if guarded.indexed else ()))))
        self._overriding = overriding_settings(repository.workspace, self._store)
        self._write("lfs", _LFS_FILTER)
        for form, program in SIGNING_PROGRAMS.items():
            self._write(f"sign-{form}", _SIGN.format(form, program).encode(), 0o755)
        filters = [value for _, key, value in repository.settings(repository.checkout) if key == _LFS_KEY]
        self._lfs = filters[-1].removeprefix("git-lfs") if filters and filters[-1].startswith("git-lfs ") else None
        patterns = sorted({_ignore_pattern(path, repository.workspace) for path in guarded.hidden})
        self._write("ignore", users_ignores(repository) + os.fsencode("\n".join(("", *patterns, ""))))
        self.without_credentials = {}
        for path in config_files(repository, guarded):
            rest, credentials = split_credentials(read_regular(path) or b"")
            if credentials:  # a copy is mounted by itself, so other content needs another file, and a new lane
                self._write(name := f"config-{hashlib.sha256(rest).hexdigest()[:16]}", rest)
                self.without_credentials[path] = str(self._folder / name)

    def variables(self, lane: Lane) -> dict[str, str]:
        """What a lane's environment needs beyond the usual. Unlike `config`, it overrides a repository's settings."""
        lfs = [] if lane is Lane.WRITE or self._lfs is None else [(_LFS_KEY, f"sh {GIT}/lfs{self._lfs}")]
        return config_variables(pairs) if (pairs := self._overriding + lfs) else {}

    def _store(self, content: bytes) -> str:
        self._write(name := hashlib.sha256(content).hexdigest()[:16], content)
        return f"{GIT}/{name}"

    def _write(self, name: str, content: bytes, mode: int = 0o644) -> None:
        if self._written.get(name) != content:
            write_atomically(self._folder / name, content, durable=False, mode=mode)
            self._written[name] = content


def config_files(repository: Repository, guarded: GuardedPaths) -> list[str]:
    """The configuration of every repository that lanes see, and the files in the workspace that it includes."""
    own = (f"{folder}/{name}" for folder in sorted(guarded.git_dirs, key=len) for name in ("config", "config.worktree"))
    paths = [os.path.realpath(path) for path in own if os.path.isfile(path)]
    if any(b"[include" in (read_regular(path) or b"").lower() for path in paths):
        files = {os.path.realpath(setting.file) for setting in repository.settings(repository.checkout)}
        paths += sorted(files.intersection(guarded.protected))
    return list(dict.fromkeys(paths))


def split_credentials(config: bytes) -> tuple[bytes, list[str]]:
    """A configuration file's text without its credentials, and the credentials that were removed."""
    credentials: list[str] = []

    def remove(found: re.Match[bytes]) -> bytes:
        kind = found.lastgroup or ""
        text = os.fsdecode(found[kind])
        if kind == "url":
            user, _, password = text[:-1].partition(":")
            parts = [password, user] if len(user) >= 20 or password in ("", "x-oauth-basic") else [password]
            credentials.extend((*parts, *map(unquote, parts)))
        elif kind == "helper":
            credentials.append(text)
        else:
            value = text.partition(":" if kind == "header" else "=")[2].strip(' \t\r"')
            credentials.append(value.rpartition(" ")[2])
        return config[found.start() : found.start(kind)]

    return _CREDENTIAL.sub(remove, config), credentials


def _ignore_pattern(path: str, workspace: str) -> str:
    checkout = checkout_around(os.path.dirname(path))
    root = checkout.root if checkout else workspace
    return re.sub(r"[\\*?\[ ]", r"\\\g<0>", path[len(root) :]).replace("\n", "?") if within(path, root) else ""
