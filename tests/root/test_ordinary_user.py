"""The same again for a user who is not root. The image's root is then that very user, who owns our state and Python."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from sandbox.lanes.backends import docker
from tests.machine import ROOT, USER
from tests.support import write

CHOSEN = "whole_root or no_say or kernel_enforces or any_user or scratch"


@pytest.mark.skipif(os.getuid() != 0, reason="the tests are already running as an ordinary user")
@pytest.mark.slow
def test_a_writable_root_works_for_an_ordinary_user(tmp_path):
    for name in ("subuid", "subgid"):
        write(tmp_path / "etc" / name, f"{USER}:200000:65536\n")
    write(tmp_path / "etc/passwd", f"user:x:{USER}:{USER}::/:/bin/sh\n")
    (tmp_path / "open").mkdir()
    # Not in bubblewrap, where newuidmap would not be setuid. An overlay's folder has the mode of its top layer.
    closed = {p for path in (ROOT, sys.base_prefix) for p in Path(path).resolve().parents if not p.stat().st_mode & 1}
    layers = {"/etc": tmp_path / "etc"} | dict.fromkeys(sorted(closed), tmp_path / "open")
    script = "".join(f"mount -t overlay -o lowerdir={top}:{folder} none {folder} && " for folder, top in layers.items())
    socket = docker.find_socket()
    become = ["setpriv", f"--reuid={USER}", f"--regid={USER}", f"--groups={os.stat(socket).st_gid}"]
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, USER, USER)
        tests = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-k", CHOSEN]
        command = ["unshare", "-m", "sh", "-c", script + 'exec "$@"', "sh", *become, *tests]
        env = {"PATH": "/usr/bin:/bin", "HOME": home, "DOCKER_HOST": f"unix://{socket}"}
        suite = subprocess.run(
            [*command, f"--basetemp={home}/tests", "tests/root"], env=env, cwd=ROOT, capture_output=True, text=True
        )
    assert suite.returncode == 0 and "skipped" not in suite.stdout, suite.stdout[-8000:] + suite.stderr[-2000:]
