"""Choosing a backend, and starting a lane on it."""

import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from sandbox.errors import SetupError
from sandbox.lanes import backends
from sandbox.lanes.backends import bubblewrap, docker
from sandbox.lanes.plan import Mode, Mount
from sandbox.model import Lane
from tests.support import door_for


@pytest.fixture
def no_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")


def test_auto_takes_docker_when_it_answers(workspace):
    assert backends.choose("auto", str(workspace)).name == "docker"


@pytest.mark.parametrize(
    ("engine", "namespaces", "needs", "expected"),
    [
        ({"on_this_kernel": False}, True, {}, "bubblewrap"),
        ({"on_this_kernel": False}, True, {"image": "tools"}, "docker"),
        ({"has_cgroups": False}, True, {}, "bubblewrap"),
        ({"has_cgroups": False}, False, {}, "docker"),
        ({"has_cgroups": False, "runtimes": ("runsc",)}, True, {"runtime": "runsc"}, "docker"),
    ],
)
def test_auto_takes_the_backend_that_can_do_most(workspace, monkeypatch, engine, namespaces, needs, expected):
    real = docker.describe_engine(docker.find_socket())
    monkeypatch.setattr(docker, "describe_engine", lambda _: replace(real, **engine))
    monkeypatch.setattr(bubblewrap.Bubblewrap, "has_cgroups", True)
    if not namespaces:
        monkeypatch.setattr(bubblewrap, "_ISOLATION", ("--userns", "999"))
    assert backends.choose("auto", str(workspace), **needs).name == expected


def test_nothing_runs_without_the_policys_runtime(open_box, workspace, backend):
    result = open_box(rules="runtime: absent", backend=backend).call("bash", {"command": "echo ran"})
    assert (result.fault, result.stdout) == (True, "") and "the runtime absent" in result.output


def test_auto_falls_to_bubblewrap_without_importing_the_sdk(workspace, no_engine):
    code = (
        "import sys; from sandbox import Sandbox; box = Sandbox(sys.argv[1]);"
        "print(box.call('bash', {'command': 'echo hi'}).stdout, box.backend, 'docker' in sys.modules)"
    )
    said = subprocess.run([sys.executable, "-c", code, workspace], capture_output=True, text=True)
    assert said.stdout.split() == ["hi", "bubblewrap", "False"], said.stderr


def test_with_no_backend_the_error_says_how_to_get_each(no_engine):
    with pytest.raises(SetupError, match=r"No backend works.*No Docker engine answers at .*apt install bubblewrap"):
        backends.choose("auto", "/")  # every bwrap is inside this workspace


def test_an_unknown_backend_is_refused_at_once(workspace):
    with pytest.raises(SetupError, match="Use auto, docker or bubblewrap"):
        door_for(workspace, "podman")


def test_a_lane_that_cannot_start_says_why(workspace, backend):
    with door_for(workspace, backend) as door:
        plan = door.mounts.plan(Lane.READ)
        with pytest.raises(SetupError, match="/no/such/source"):
            door.lanes.launch(replace(plan, mounts=(*plan.mounts, Mount("/no/such/source", "/extra", Mode.READ))))
        with pytest.raises(SetupError, match="/no/such/python"):
            door.lanes.launch(replace(plan, python="/no/such/python"))
        with pytest.raises(SetupError, match="no image called no-such-image"):
            door.lanes.launch(replace(plan, image="no-such-image"))


def test_a_python_that_cannot_use_our_bytecode_gets_the_source(workspace, monkeypatch):
    with door_for(workspace, "bubblewrap") as door:
        plan = door.mounts.plan(Lane.READ)
        door.lanes.launch(plan).close()
        monkeypatch.setattr(sys.implementation, "cache_tag", "another-python")
        with closing(door.lanes.launch(plan)) as lane:
            assert lane.alive
