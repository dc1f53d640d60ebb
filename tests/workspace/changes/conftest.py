import pytest

from tests.workspace.changes.overlays import OverlayProject


@pytest.fixture
def project(workspace):
    return OverlayProject(workspace)
