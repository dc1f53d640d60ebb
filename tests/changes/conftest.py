import pytest

from tests.changes.support import Bench


@pytest.fixture
def bench(workspace):
    return Bench(workspace)
