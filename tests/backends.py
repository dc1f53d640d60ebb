"""Helpers for tests that need a backend."""

from contextlib import closing

import pytest

from sandbox.lanes import backends
from sandbox.policy import PolicySource
from sandbox.workspace.door import Workspace

on_each_backend = pytest.mark.parametrize("backend", backends.NAMES)
"""For a test in a folder whose others run on bubblewrap alone, since they check what no backend sees."""


def door_for(workspace, backend):
    return closing(Workspace(str(workspace), PolicySource(str(workspace)).current(), backend))
