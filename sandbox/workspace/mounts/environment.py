"""A command's variables. They start clean: only what is listed here or in the policy comes from the host."""

import os
from collections.abc import Callable, Mapping

from sandbox.model import Lane
from sandbox.places import user_name
from sandbox.workspace.mounts.system import GIT, HOME

TMPDIR = "/sandbox/tmp"
IMAGE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_FIXED = {
    "HOME": HOME,
    "TMPDIR": TMPDIR,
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
    # Offline, npm would retry in silence for longer than the timeout.
    "NPM_CONFIG_FETCH_RETRIES": "0",
}
_BY_LANE = {
    Lane.READ: {"GIT_OPTIONAL_LOCKS": "0"},
    Lane.PREVIEW: {"GIT_OPTIONAL_LOCKS": "0"},
    Lane.WRITE: {},
}
_ALWAYS = ("TZ", "GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL")
_WITH_HOST_TOOLS = ("PYENV_VERSION", "RBENV_VERSION", "NODENV_VERSION", "RUSTUP_TOOLCHAIN", "CONDA_DEFAULT_ENV")
_PATHS = (
    *("VIRTUAL_ENV", "CONDA_PREFIX", "JAVA_HOME", "GOROOT", "DOTNET_ROOT", "LOCALE_ARCHIVE"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO"),
)
"""Passed on only if the lane has what they name."""


def lane_environment(lane: Lane, host_tools: bool, shown: Callable[[str], bool]) -> dict[str, str]:
    host: Mapping[str, str] = os.environ
    env = _FIXED | dict.fromkeys(("USER", "LOGNAME"), user_name("user")) | _BY_LANE[lane]
    env |= {name: host[name] for name in (*_ALWAYS, *(_WITH_HOST_TOOLS if host_tools else ())) if name in host}
    if host_tools:
        env |= {name: host[name] for name in _PATHS if name in host and shown(host[name])}
    return env
