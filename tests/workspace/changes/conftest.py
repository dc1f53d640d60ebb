import pytest

from tests.workspace.changes.support import Bench


@pytest.fixture
def bench(workspace):
    return Bench(workspace)
