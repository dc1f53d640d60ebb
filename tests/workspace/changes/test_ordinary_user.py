"""Previews again, as a user who is not root. Docker then mounts the view with more privilege than its caller has."""

import os
import shutil
import subprocess
import sys
import tempfile

import pytest

from sandbox.lanes.backends import docker
from tests.machine import ROOT, USER, reachable, same_machine

TESTS = (
    "tests/workspace/changes/test_preview.py::test_accepting_equals_running_directly_and_declining_or_undoing_equals_nothing",
    "tests/workspace/changes/test_preview.py::test_renaming_a_folder_works_or_the_result_says_why_not",
    "tests/workspace/test_view.py::test_no_layer_is_left_after_closing_not_even_an_abandoned_one",
    "tests/workspace/test_tmp.py::test_what_a_preview_does_in_tmp_stands_or_falls_with_its_changes",
    "tests/workspace/test_tmp.py::test_read_only_files_and_folders_are_copied_too",
)


@pytest.mark.skipif(os.getuid() != 0, reason="the suite is already running as an ordinary user")
@pytest.mark.slow
def test_previews_work_for_an_ordinary_user(backend):
    home, socket = tempfile.mkdtemp(prefix="ordinary-"), docker.find_socket()
    os.chown(home, USER, USER)
    try:
        suite = subprocess.run(
            [
                *("bwrap", *same_machine(), *reachable([ROOT, sys.prefix, sys.base_prefix]), "--cap-add", "ALL"),
                *("setpriv", f"--reuid={USER}", f"--regid={USER}", f"--groups={os.stat(socket).st_gid}"),
                *("--inh-caps=-all", sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"),
                "--slow",
                *(f"--basetemp={home}/tests", *(f"{test}[{backend}]" for test in TESTS)),
            ],
            cwd=ROOT,
            env={"PATH": "/usr/bin:/bin", "HOME": home, "DOCKER_HOST": f"unix://{socket}", "ROUNDS": "1", "SEED": "2"},
            capture_output=True,
            text=True,
        )
    finally:
        shutil.rmtree(home)
    assert suite.returncode == 0, suite.stdout[-8000:] + suite.stderr[-2000:]
