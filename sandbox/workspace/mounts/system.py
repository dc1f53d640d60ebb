"""The lanes' /etc: as much of the host's as tools need, an account for the user, and where git's settings are."""

import glob
import os
from fnmatch import fnmatchcase
from pathlib import Path

from sandbox.fs.paths import read_regular
from sandbox.lanes.plan import Mount
from sandbox.places import user_name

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


def etc_mounts(folder: Path, image: bool) -> list[Mount]:
    """Fill `folder`. It is the whole /etc on the host's toolchain, and adds a few files to an image's."""
    (folder / "ssh").mkdir(parents=True)
    name, uid, gid = user_name("user"), os.getuid(), os.getgid()
    # A rootless engine runs the user as root.
    accounts = {0: ("root", 0, HOME), 65534: ("nobody", 65534, "/nonexistent"), uid: (name, gid, HOME)}
    groups = {0: "root", 65534: "nogroup"} | ({gid: name} if gid else {})
    files = {
        "passwd": "".join(f"{n}:x:{u}:{g}:{n}:{home}:/bin/bash\n" for u, (n, g, home) in accounts.items()),
        "group": "".join(f"{group}:x:{number}:\n" for number, group in groups.items()),
        "gitconfig": f"[include]\n\tpath = {GIT}/config\n",
        "ssh/ssh_config": "Include /dev/shm/.sandbox/ssh_config\n",  # written for a call that has the network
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
        (folder / file).chmod(0o644)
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


def _on_host(patterns: str) -> list[str]:
    return [found for pattern in patterns.split() for found in glob.glob(pattern, root_dir="/etc")]


def is_copied(path: str) -> bool:
    return any(fnmatchcase(path, "/etc/" + pattern) for pattern in _COPIED.split())
