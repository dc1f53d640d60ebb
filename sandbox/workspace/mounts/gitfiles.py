"""Git's settings in a lane: who the user is, and what keeps git from opening hidden files.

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
from sandbox.lanes.plan import Mount
from sandbox.workspace.git import checkout_around
from sandbox.workspace.mounts.guarded_paths import GuardedPaths
from sandbox.workspace.mounts.rootfs import GIT
from sandbox.workspace.repository import Repository

_GIT_KEYS = re.compile(
    r"(user|author|committer)\.(name|email)|init\.defaultbranch|core\.(autocrlf|eol|safecrlf|whitespace)"
    r"|pull\.(rebase|ff)|push\.(default|autosetupremote|followtags)|fetch\.prune|merge\.conflictstyle"
    r"|rebase\.(autostash|autosquash|updaterefs)|filter\.lfs\.(clean|smudge|process|required)"
)
"""Who the user is, and how they like their history. Nothing that holds a credential or changes what a command means."""
_GIT_FIXED = (
    ("safe.directory", "*"),
    ("core.excludesfile", GIT + "/ignore"),
    ("gc.autodetach", "false"),
    ("maintenance.autodetach", "false"),
)
_GIT_BY_SIZE_AND_TIME = (("core.checkstat", "minimal"), ("core.trustctime", "false"))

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
        self.without_credentials: dict[str, str] = {}
        """For each configuration file that holds a credential, the copy that lacks it."""

    def update(self, repository: Repository, guarded: GuardedPaths) -> None:
        """Call before making a plan that has `mount`."""
        self._folder.mkdir(exist_ok=True)
        repository.make_index_trusted(entry for entries in guarded.indexed.values() for entry in entries)
        chosen = {key: value for _, key, value in repository.settings(repository.checkout) if _GIT_KEYS.fullmatch(key)}
        pairs = (*chosen.items(), *_GIT_FIXED, *(_GIT_BY_SIZE_AND_TIME if guarded.indexed else ()))
        self._write("config", os.fsencode("".join(_config_line(key, value) for key, value in pairs)))
        patterns = sorted({_ignore_pattern(path, repository.workspace) for path in guarded.hidden})
        self._write("ignore", _users_ignores(repository) + os.fsencode("\n".join(("", *patterns, ""))))
        self.without_credentials = {}
        for path in config_files(repository, guarded):
            rest, credentials = split_credentials(read_regular(path) or b"")
            if credentials:  # a copy is mounted by itself, so other content needs another file, and a new lane
                self._write(name := f"config-{hashlib.sha256(rest).hexdigest()[:16]}", rest)
                self.without_credentials[path] = str(self._folder / name)

    def _write(self, name: str, content: bytes) -> None:
        if self._written.get(name) != content:
            write_atomically(self._folder / name, content, durable=False, mode=0o644)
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


def _config_line(key: str, value: str) -> str:
    section, *subsection, name = key.split(".")
    quoted = value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return "[" + section + "".join(f' "{part}"' for part in subsection) + f']\n\t{name} = "{quoted}"\n'


def _ignore_pattern(path: str, workspace: str) -> str:
    checkout = checkout_around(os.path.dirname(path))
    root = checkout.root if checkout else workspace
    return re.sub(r"[\\*?\[ ]", r"\\\g<0>", path[len(root) :]).replace("\n", "?") if within(path, root) else ""


def _users_ignores(repository: Repository) -> bytes:
    """The user's global ignore file. Lanes can read it, so a repository's settings may not choose which file it is."""
    named = [value for _, key, value in repository.settings(None) if key == "core.excludesfile"]
    file = os.path.expanduser(
        named[-1] if named else (os.environ.get("XDG_CONFIG_HOME") or "~/.config") + "/git/ignore"
    )
    planted = within(file, repository.workspace) and os.path.realpath(file) != file
    return b"" if planted else read_regular(file) or b""
