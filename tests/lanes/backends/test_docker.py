"""Finding the Docker engine, and what it is asked to create."""

import gc
import hashlib
import json
import os
import subprocess
from contextlib import closing
from dataclasses import replace

import pytest

from sandbox.errors import SetupError
from sandbox.fs import system
from sandbox.lanes.backends import docker
from sandbox.lanes.plan import Mount, Plan
from sandbox.model import Lane, Limits, Process
from tests.support import door_for

INFO = {"ServerVersion": "28.0", "NCPU": 4, "KernelVersion": os.uname().release, "OperatingSystem": "Debian"}


@pytest.fixture
def contexts(tmp_path, monkeypatch):
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    monkeypatch.delenv("DOCKER_CONTEXT", raising=False)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    for name in ("one", "two"):
        folder = tmp_path / "contexts/meta" / hashlib.sha256(name.encode()).hexdigest()
        folder.mkdir(parents=True)
        (folder / "meta.json").write_text(json.dumps({"Endpoints": {"docker": {"Host": f"unix:///{name}.sock"}}}))
    (tmp_path / "config.json").write_text('{"currentContext": "one"}')


def test_the_engine_is_found_by_host_then_context_then_the_current_context(contexts, monkeypatch):
    assert docker.find_socket() == "/one.sock"
    monkeypatch.setenv("DOCKER_CONTEXT", "two")
    assert docker.find_socket() == "/two.sock"
    monkeypatch.setenv("DOCKER_HOST", "unix:///three.sock")
    assert docker.find_socket() == "/three.sock"


def test_a_context_made_by_the_docker_command_is_followed(tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(docker.find_socket())
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "config"))
    for step in (("create", "mine", "--docker", f"host=unix://{tmp_path}/link"), ("use", "mine")):
        subprocess.run(["docker", "context", *step], check=True, capture_output=True)
    assert docker.find_socket() == f"{tmp_path}/link"


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("DOCKER_CONTEXT", "typo", "no Docker context called 'typo'"),
        ("DOCKER_HOST", "ssh://example.com", "Unix socket"),
    ],
)
def test_an_engine_that_cannot_be_used_is_not_swapped_for_the_default(contexts, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(SetupError, match=message):
        docker.find_socket()


def configured(info, *mounts):
    described = docker.from_info("", "1.52", {**INFO, **info})
    return docker.Docker(described).configure(Plan(mounts, (), "python3"), Limits(cpus=16), "owner")


def test_on_a_rootless_engine_the_caller_is_root_and_unsupported_cpu_limits_are_left_out():
    config = configured({"SecurityOptions": ["name=seccomp,profile=builtin", "name=rootless"]})
    assert (config["User"], config["HostConfig"]["GroupAdd"], config["HostConfig"]["NanoCpus"]) == ("0:0", [], 0)


def test_an_engine_is_not_asked_for_more_cpus_than_it_has():
    assert configured({"CpuCfsQuota": True})["HostConfig"]["NanoCpus"] == 4e9


def test_what_is_mounted_below_a_read_only_folder_is_read_only_too(monkeypatch):
    monkeypatch.setattr(system, "mount_types", lambda: dict.fromkeys(["/", "/w/disk", "/w/masked/disk", "/w2"], "ext4"))
    mounts = configured({}, Mount("/w", "/w"), Mount("/mask", "/w/masked"))["HostConfig"]["Mounts"]
    assert [(each["Target"], each["ReadOnly"]) for each in mounts] == [
        ("/w", True),
        ("/w/masked", True),
        ("/w/disk", True),
    ]


def test_an_engine_that_remaps_users_is_made_to_mount_every_cgroup_read_only_once_more(workspace, monkeypatch):
    def cgroup_mounts():
        with door_for(workspace, "docker") as door, door.lease(Lane.READ) as lease:
            mounts = lease.run(Process("cat /proc/self/mounts", "/", 30)).stdout.head.decode().splitlines()
        rows = [row.split() for row in mounts]
        return [(row[1], row[3][:2]) for row in rows if row[2].startswith("cgroup")]

    plain, describe = cgroup_mounts(), docker.describe_engine
    monkeypatch.setattr(docker, "describe_engine", lambda path: replace(describe(path), remaps_users=True))
    added = cgroup_mounts()[len(plain) :]
    assert plain and set(added) == {(point, "ro") for point, _ in plain}


def test_an_images_path_keeps_its_order_after_the_folders_that_the_plan_adds(workspace):
    with door_for(workspace, "docker") as door:
        plan = door.mounts.plan(Lane.READ)
        door.lanes.launch(plan).close()
        image = docker.find("").configure(plan, Limits(), "")["Image"]
        with closing(door.lanes.launch(replace(plan, image=image, env=(("PATH", "/bin:/tools"),)))) as lane:
            path = lane.run(Process("echo $PATH", "/", 30)).stdout.head
    assert path == b"/tools:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin\n"


def test_a_lane_leaves_no_descriptor_for_the_garbage_collector_to_close(workspace):
    with door_for(workspace, "docker") as door:
        plan = door.mounts.plan(Lane.READ)
        door.lanes.launch(plan).close()
        gc.collect()
        gc.disable()
        try:
            before = len(os.listdir("/proc/self/fd"))
            door.lanes.launch(plan).close()
            assert len(os.listdir("/proc/self/fd")) <= before
        finally:
            gc.enable()
