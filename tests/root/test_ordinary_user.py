"""The same again for a user who is not root. The image's root is then that very user, who owns our state and Python."""

import os
import sys

import pytest

from tests.machine import run_as_user_with_ids

CHOSEN = "whole_root or no_say or kernel_enforces or any_user or scratch"


@pytest.mark.skipif(os.getuid() != 0, reason="the tests are already running as an ordinary user")
@pytest.mark.slow
def test_a_writable_root_works_for_an_ordinary_user(tmp_path):
    tests = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-k", CHOSEN, "tests/root"]
    suite = run_as_user_with_ids(
        tmp_path, "200000:65536", "sh", "-c", 'exec "$@" --basetemp="$HOME/tests"', "sh", *tests
    )
    assert suite.returncode == 0 and "skipped" not in suite.stdout, suite.stdout[-8000:] + suite.stderr[-2000:]
