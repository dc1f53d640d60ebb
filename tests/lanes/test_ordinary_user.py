"""The conformance suite again, as a user who is not root, has no name, and whose number is not 1000."""

import os
import shutil
import subprocess
import sys
import tempfile

import pytest

from sandbox.lanes.backends import docker
from tests.machine import ROOT, USER, reachable, same_machine

CHOSEN = {
    "bubblewrap": "not fifty and not ten_thousand and not behaves_as_under_bash",
    # The engine starts, limits and ends a lane in the same way for any user. Who owns its files and sockets differs.
    "docker": "test_walls or test_output or test_channels or killed_host or sweep or runners_socket or overfills",
}


@pytest.mark.skipif(os.getuid() != 0, reason="the suite is already running as an ordinary user")
@pytest.mark.timeout(900)
@pytest.mark.slow
def test_the_backend_conforms_for_an_ordinary_user(backend):
    home = tempfile.mkdtemp(prefix="ordinary-")
    os.chown(home, USER, USER)
    groups = f"--groups={os.stat(docker.find_socket()).st_gid}" if backend == "docker" else "--clear-groups"
    chosen = f"{backend} and ({CHOSEN[backend]})"
    try:
        suite = subprocess.run(
            [
                *("bwrap", *same_machine(), *reachable([ROOT, sys.prefix, sys.base_prefix])),
                *("--cap-add", "ALL", "setpriv", f"--reuid={USER}", f"--regid={USER}", groups, "--inh-caps=-all"),
                *(sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-k", chosen),
                *(f"--basetemp={home}/tests", "tests/lanes/conformance"),
            ],
            cwd=ROOT,
            env={"PATH": "/usr/bin:/bin", "HOME": home, "DOCKER_HOST": f"unix://{docker.find_socket()}"},
            capture_output=True,
            text=True,
        )
    finally:
        shutil.rmtree(home)
    assert suite.returncode == 0, suite.stdout[-8000:] + suite.stderr[-2000:]
