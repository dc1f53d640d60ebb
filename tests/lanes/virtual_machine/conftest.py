import pytest

from sandbox.lanes.backends import docker
from tests.support import GUEST


@pytest.fixture
def as_if_in_a_guest(monkeypatch):
    def find(_):
        backend = docker.Docker(docker.describe_engine(docker.find_socket()))
        backend.on_this_kernel = False
        return backend

    if not GUEST:
        monkeypatch.setattr(docker, "find", find)
