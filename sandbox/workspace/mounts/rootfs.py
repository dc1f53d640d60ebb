"""What a lane has besides the workspace and the toolchain: /etc, HOME, TMPDIR and the environment.

Each starts empty, and takes from the host only what a list here names. The host's own versions hold credentials in
more places than any rule could list. Once a lane has had a HOME, the host follows no link in it.
"""

import glob
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from sandbox.fs.nofollow import opened_folder
from sandbox.fs.paths import outermost, read_regular, within
from sandbox.lanes.backends.backend import TOOLS
from sandbox.lanes.plan import Mode, Mount
from sandbox.model import Lane
from sandbox.places import user_name

HOME = "/sandbox/home"
GIT = "/sandbox/git"
TMPDIR = "/sandbox/tmp"
"""For temporary files that no other kind of lane sees. It is /var/tmp too."""

_ETC_COPIED = """
    ld.so.cache ld.so.conf localtime timezone os-release lsb-release debian_version alpine-release redhat-release
    protocols services mime.types magic locale.alias shells papersize ssl/openssl.cnf ssl/cert.pem maven/m2.conf
    maven/logging/simplelogger.properties python3/debian_config python3.*/sitecustomize.py
    manpath.config inputrc magic.mime netconfig rpc networks gai.conf libaudit.conf sensors3.conf drirc vconsole.conf
    postgresql-common/user_clusters postgresql-common/supported_versions gdb/gdbinit vim/vimrc vim/vimrc.tiny
    gnutls/config gtk-[234].0/settings.ini chromium/master_preferences perl/Net/libnet.cfg perl/XML/SAX/*.ini
"""
"""Files of the host's /etc that are copied."""
_ETC_MOUNTED = """
    alternatives ssl/certs pki/tls/certs pki/ca-trust/extracted ca-certificates/extracted crypto-policies fonts java
    java-* R php mono texmf ImageMagick-* groff chromium.d firefox firefox-esr libreoffice ghostscript xml sgml terminfo
    ld.so.conf.d libpaper.d emacs groovy ant asciidoc lynx w3m OpenCL vulkan glvnd openmpi octave* ocaml
"""
"""Folders of the host's /etc that are mounted read-only."""

_ENV_FIXED = {
    "HOME": HOME,
    "TMPDIR": "/tmp",
    # pytest clears its old folders by renaming them, which a preview's /tmp refuses.
    "PYTEST_DEBUG_TEMPROOT": TMPDIR,
    "SHELL": "/bin/bash",
    "LANG": "C.UTF-8",
    "TERM": "dumb",
    "PYTHONUNBUFFERED": "1",
    "GIT_CONFIG_SYSTEM": GIT + "/config",
    # Nobody is there to turn a page, close an editor or type a password.
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "MANPAGER": "cat",
    "EDITOR": "false",
    "VISUAL": "false",
    "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
    # The toolchain is read-only, and looking for a newer one only waits for the network.
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "NPM_CONFIG_UPDATE_NOTIFIER": "false",
    "RUSTUP_AUTO_INSTALL": "0",
    "UV_LINK_MODE": "copy",
    # Offline, these would retry for many seconds, and npm for longer than the timeout.
    "PIP_RETRIES": "0",
    "CARGO_NET_RETRY": "0",
    "NPM_CONFIG_FETCH_RETRIES": "0",
}
_ENV_BY_LANE = {
    Lane.READ: {"GIT_OPTIONAL_LOCKS": "0"},
    Lane.PREVIEW: {"GIT_OPTIONAL_LOCKS": "0"},
    Lane.WRITE: {},
}
_ENV_PASSED = ("TZ", "GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL")
_ENV_PASSED_WITH_TOOLCHAIN = (
    "PYENV_VERSION",
    "RBENV_VERSION",
    "NODENV_VERSION",
    "RUSTUP_TOOLCHAIN",
    "CONDA_DEFAULT_ENV",
)
_ENV_PATHS = (
    *("VIRTUAL_ENV", "CONDA_PREFIX", "JAVA_HOME", "GOROOT", "DOTNET_ROOT", "LOCALE_ARCHIVE"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO"),
)
"""Passed on only if the lane has what they name."""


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
    for file in _in_hosts_etc(_ETC_COPIED):
        if (content := read_regular("/etc/" + file, 16 << 20)) is not None:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(content)
    bound = [inner for inner in _in_hosts_etc(_ETC_MOUNTED) if os.path.isdir("/etc/" + inner)]
    for inner in bound:
        (folder / inner).mkdir(parents=True, exist_ok=True)
    return [Mount(str(folder), "/etc"), *(Mount(os.path.realpath("/etc/" + inner), "/etc/" + inner) for inner in bound)]


def image_tools() -> list[Mount]:
    """The mount of the programs that a lane on an image is given, if this machine's can be."""
    from sandbox.lanes.images.tools import tools_folder  # A sandbox with no image starts sooner without.

    return [Mount(str(folder), TOOLS)] if (folder := tools_folder()) else []


def _in_hosts_etc(patterns: str) -> list[str]:
    return [found for pattern in patterns.split() for found in glob.glob(pattern, root_dir="/etc")]


def is_copied_to_etc(path: str) -> bool:
    return any(fnmatchcase(path, "/etc/" + pattern) for pattern in _ETC_COPIED.split())


class Homes:
    """The HOME and TMPDIR folders in scratch. Lanes share none, so a preview cannot plant files for the write lane."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._numbers: dict[object, int] = {}
        self._linked: dict[str, dict[str, str]] = {}

    def mounts(self, lane: str, key: object, links: dict[str, str], seed: Callable[[Path], None]) -> list[Mount]:
        """The mounts for HOME and TMPDIR. Each `key` but None gets its own pair, and `seed` fills a new HOME.

        `links` maps paths in HOME to the targets of symbolic links to make there.
        """
        name = lane if key is None else f"{lane}-{self._numbers.setdefault(key, len(self._numbers))}"
        home, tmp = self._scratch / name / "home", self._scratch / name / "tmp"
        if not home.exists():
            tmp.mkdir(parents=True, exist_ok=True)
            home.mkdir()
            seed(home)
        linked = self._linked.setdefault(name, {})
        for path, target in links.items() - linked.items():
            with suppress(OSError), opened_folder(str((home / path).parent), create=True) as folder:
                with suppress(FileNotFoundError):
                    if os.readlink(os.path.basename(path), dir_fd=folder) != target:
                        os.unlink(os.path.basename(path), dir_fd=folder)
                os.symlink(target, os.path.basename(path), dir_fd=folder)
        linked |= links
        return [Mount(str(home), HOME, Mode.WRITE), Mount(str(tmp), TMPDIR, Mode.WRITE)]


def home_links(home: str, paths: Iterable[str]) -> dict[str, str]:
    """Links that let `~/x` mean in a lane what it means on the host."""
    return {path[len(home) + 1 :]: path for path in outermost(paths) if within(path, home) and path != home}


def lane_environment(lane: Lane, host_tools: bool, shown: Callable[[str], bool]) -> dict[str, str]:
    """A command's variables, before the policy adds its own. `shown` tells whether the lane has a host's path."""
    host = os.environ
    env = _ENV_FIXED | dict.fromkeys(("USER", "LOGNAME"), user_name("user")) | _ENV_BY_LANE[lane]
    env |= {name: host[name] for name in _ENV_PASSED if name in host}
    if host_tools:
        env |= {name: host[name] for name in _ENV_PASSED_WITH_TOOLCHAIN if name in host}
        env |= {name: host[name] for name in _ENV_PATHS if name in host and shown(host[name])}
    return env
