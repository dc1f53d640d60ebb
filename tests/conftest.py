"""Every test gets its own state and settings, and a test that takes `backend` runs on each real backend."""

import pytest

from sandbox.service.launch import stop as stop_services

BACKENDS = ("docker", "bubblewrap")


@pytest.fixture(autouse=True)
def private_state(tmp_path_factory, monkeypatch):
    root = tmp_path_factory.mktemp("xdg")
    for variable, name in (("XDG_STATE_HOME", "state"), ("XDG_CONFIG_HOME", "config"), ("XDG_CONFIG_DIRS", "system")):
        monkeypatch.setenv(variable, str(root / name))
    monkeypatch.setattr("sandbox.places.SYSTEM_CONFIG_DIR", root / "etc" / "sandbox")
    yield root
    stop_services()


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def workspace(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    return folder
