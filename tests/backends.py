"""For folders whose tests run on bubblewrap alone, since what they check is worked out before a backend sees it."""

import pytest

from tests.conftest import BACKENDS

on_each_backend = pytest.mark.parametrize("backend", BACKENDS)
