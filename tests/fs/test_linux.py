"""Calls that only Linux has stand in fs/linux.py, so that a port or an audit has one file to read."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import sandbox

PACKAGE = Path(sandbox.__file__).parent
MAY_NAME_THEM = (
    "fs/linux.py",
    "fs/darwin.py",  # It needs ctypes for Apple's own calls.
    "lanes/backends/mount_views.py",  # It is a program of its own, which only bubblewrap's backend starts.
    "lanes/backends/root_launcher.py",  # So is this, which only a lane on a private root starts.
    "lanes/backends/enter_namespace.py",  # So is this, which runs a helper in a user namespace.
    "lanes/images/unpack.py",  # It is such a helper.
    "lanes/roots/",  # A private root is an overlay in a user namespace, and is loaded only for a sandbox that has one.
    "fleet/memory_guard.py",  # It runs only in a pod.
    "fleet/pod_filter.py",  # So does this.
    "runner/",  # It runs in a lane, where the rest of the package is not.
    "tools/content/outline_worker.py",  # It is a program of its own that confines itself, and imports nothing of ours.
    "service/ipc.py",  # Each command line imports it to reach its service, and fs/linux.py would slow that down.
)
IN_A_LANE = ("/proc/self/mounts", "/proc/(net", "/proc/sys", "/proc/bus", "/proc/fs", "/proc/irq")
"""Paths that we only hand to a lane, or look for in a command."""

LINUX_ONLY = re.compile(
    r"ctypes|O_PATH|O_TMPFILE|O_NOATIME|(get|set|list|remove)xattr|memfd_create|pipe2|eventfd|pidfd_\w+|splice|unshare"
    r"|setns|sched_[gs]etaffinity|posix_f(advise|allocate)|fdatasync|copy_file_range|epoll|EPOLL\w+|SO_PEERCRED"
    r"|F_OFD_\w+|F_[GS]ET(LEASE|SIG|PIPE_SZ)"
)


def linux_only_names(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(attr=name) if LINUX_ONLY.fullmatch(name):
                yield name
            case ast.Import(names=names):
                yield from filter(LINUX_ONLY.fullmatch, (alias.name for alias in names))
            case ast.ImportFrom(module=str(module), names=names) if not module.startswith("sandbox"):
                yield from filter(LINUX_ONLY.fullmatch, (module, *(alias.name for alias in names)))
            case ast.Constant(value=str(text)):
                in_proc = text.startswith("/proc/") and not text.startswith(IN_A_LANE) and text != "/proc/"
                if in_proc or text == "O_PATH":
                    yield text
            case ast.JoinedStr(values=[ast.Constant(value="/proc/"), *_]):
                yield "/proc/"


def test_no_other_module_names_a_call_that_only_linux_has():
    modules = {str(path.relative_to(PACKAGE)): path for path in PACKAGE.rglob("*.py")}
    found = {name: names for name, path in modules.items() if (names := set(linux_only_names(path.read_text())))}
    assert {name: names for name, names in found.items() if not name.startswith(MAY_NAME_THEM)} == {}
    assert all(any(name.startswith(allowed) for name in found) for allowed in MAY_NAME_THEM)


@pytest.mark.parametrize(
    "source",
    [
        "os.open(path, os.O_PATH)",
        "getattr(os, 'O_PATH', 0)",
        "import ctypes",
        "from ctypes import CDLL",
        "from os import listxattr",
        "open('/proc/self/status')",
        "open(f'/proc/{pid}/comm')",
    ],
)
def test_such_a_call_is_noticed(source):
    assert list(linux_only_names(source))


def test_the_package_imports_without_those_names():
    code = f"""
import fcntl, os, re, select, socket
for module in (fcntl, os, select, socket):
    for name in filter(re.compile({LINUX_ONLY.pattern!r}).fullmatch, dir(module)):
        delattr(module, name)
assert not hasattr(os, "O_PATH")
from sandbox import Sandbox
import sandbox.cli.served, sandbox.integrations.hooks.handler
"""
    subprocess.run([sys.executable, "-c", code], check=True)
