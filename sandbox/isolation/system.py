"""The lanes' /etc: as much of the host's as tools need, an account for the user, and git's settings."""

import glob
import os
import pwd
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from sandbox.hostgit import Setting
from sandbox.isolation.plan import Mount
from sandbox.pathnames import read_regular

HOME = "/sandbox/home"
GIT = "/sandbox/git"

_COPIED = """
    ld.so.cache ld.so.conf localtime timezone os-release lsb-release debian_version alpine-release redhat-release
    protocols services mime.types magic locale.alias shells papersize ssl/openssl.cnf ssl/cert.pem maven/m2.conf
    maven/logging/simplelogger.properties python3/debian_config python3.*/sitecustomize.py
"""
_BOUND = """
    alternatives ssl/certs pki/tls/certs pki/ca-trust/extracted ca-certificates/extracted crypto-policies fonts java
    java-* R php mono texmf ImageMagick-* groff
"""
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


def user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return "user"


def etc_mounts(folder: Path, image: bool) -> list[Mount]:
    """Fill `folder`. It is the whole /etc on the host's toolchain, and adds a few files to an image's."""
    folder.mkdir()
    name, uid, gid = user_name(), os.getuid(), os.getgid()
    # A rootless engine runs the user as root.
    accounts = {0: ("root", 0, HOME), 65534: ("nobody", 65534, "/nonexistent"), uid: (name, gid, HOME)}
    groups = {0: "root", 65534: "nogroup"} | ({gid: name} if gid else {})
    files = {
        "passwd": "".join(f"{n}:x:{u}:{g}:{n}:{home}:/bin/bash\n" for u, (n, g, home) in accounts.items()),
        "group": "".join(f"{group}:x:{number}:\n" for number, group in groups.items()),
        "gitconfig": f"[include]\n\tpath = {GIT}/config\n",
    }
    if not image:
        files |= {
            "hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
            "hostname": "sandbox\n",
            "resolv.conf": "options attempts:1 timeout:1\n",
            "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
        }
    for file, text in files.items():
        (folder / file).write_text(text)
    if image:
        return [Mount(str(folder / file), f"/etc/{file}") for file in files]
    (folder / "mtab").symlink_to("/proc/self/mounts")
    for file in _on_host(_COPIED):
        if (content := read_regular("/etc/" + file, 16 << 20)) is not None:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(content)
    bound = [inner for inner in _on_host(_BOUND) if os.path.isdir("/etc/" + inner)]
    for inner in bound:
        (folder / inner).mkdir(parents=True, exist_ok=True)
    return [Mount(str(folder), "/etc"), *(Mount(os.path.realpath("/etc/" + inner), "/etc/" + inner) for inner in bound)]


class GitFiles:
    """The folder that lanes see at `GIT`. Its files are replaced in place, so a change needs no new lane."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.mount = Mount(str(folder), GIT)
        self._folder = folder
        self._written: dict[str, bytes] = {}

    def update(self, settings: Iterable[Setting], ignores: bytes, excluded: Iterable[str], twins: bool) -> None:
        """`excluded` are hidden paths, each relative to a repository. Ignoring them keeps git from opening them."""
        chosen = {key: value for _, key, value in settings if _GIT_KEYS.fullmatch(key)}
        pairs = (*chosen.items(), *_GIT_FIXED, *(_GIT_BY_SIZE_AND_TIME if twins else ()))
        self._write("config", os.fsencode("".join(_config_line(key, value) for key, value in pairs)))
        patterns = ("/" + re.sub(r"[\\*?\[ ]", r"\\\g<0>", path).replace("\n", "?") for path in sorted(excluded))
        self._write("ignore", ignores + os.fsencode("".join(f"\n{pattern}" for pattern in patterns) + "\n"))

    def _write(self, name: str, content: bytes) -> None:
        if self._written.get(name) != content:
            (self._folder / "next").write_bytes(content)
            (self._folder / "next").replace(self._folder / name)
            self._written[name] = content


def _config_line(key: str, value: str) -> str:
    section, *subsection, name = key.split(".")
    quoted = value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return "[" + section + "".join(f' "{part}"' for part in subsection) + f']\n\t{name} = "{quoted}"\n'


def _on_host(patterns: str) -> list[str]:
    return [found for pattern in patterns.split() for found in glob.glob(pattern, root_dir="/etc")]


def is_copied(path: str) -> bool:
    return any(fnmatchcase(path, "/etc/" + pattern) for pattern in _COPIED.split())
