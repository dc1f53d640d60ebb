"""Finding and choosing a backend."""

import hashlib
import json
import os
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from sandbox.errors import SetupError
from sandbox.fs import linux
from sandbox.lanes import backends
from sandbox.lanes.backends import bubblewrap, docker
from sandbox.lanes.plan import Mode, Mount, Plan
from sandbox.model import Lane, Limits, Process
from sandbox.policy import PolicySource
from sandbox.workspace.door import Workspace

INFO = {"ServerVersion": "28.0", "NCPU": 4, "KernelVersion": os.uname().release, "OperatingSystem": "Debian"}


@pytest.fixture
def no_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")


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


def door_for(workspace, backend):
    return closing(Workspace(str(workspace), PolicySource(str(workspace)).current(), backend))


def test_auto_takes_docker_when_it_answers(workspace):
    assert backends.choose("auto", str(workspace)).name == "docker"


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


def test_a_bwrap_planted_in_the_workspace_is_never_run(workspace, monkeypatch):
    (workspace / "bwrap").write_text(f"#!/bin/sh\n: > {workspace}/ran\n")
    (workspace / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{workspace}:{os.environ['PATH']}")
    assert bubblewrap.find(str(workspace)).version
    assert not (workspace / "ran").exists()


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
    monkeypatch.setattr(linux, "mount_types", lambda: dict.fromkeys(["/", "/w/disk", "/w/masked/disk", "/w2"], "ext4"))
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


@pytest.mark.skipif(os.getuid() != 0, reason="Only root owns the device nodes.")
@pytest.mark.parametrize("without", ["", "-sys_admin"])
def test_root_cannot_change_a_device_node_though_the_state_folder_is_nodev(workspace, tmp_path, without):
    node, state = tmp_path / "full", tmp_path / "state"
    os.mknod(node, 0o20644, os.stat("/dev/full").st_rdev)
    state.mkdir()
    mode = node.stat().st_mode
    code = (
        "import sys; from sandbox import Sandbox; box = Sandbox(sys.argv[1], backend='bubblewrap');"
        "print(box.call('bash', {'command': 'echo > /dev/null && python3 -c \\'import os; os.fchmod(0, 0o600)\\' "
        "< /dev/full', 'direct': True}, approver=lambda request: True).output)"
    )
    mounts = f'mount --bind {node} /dev/full && mount -t tmpfs -o nodev none {state} && exec "$@"'
    drop = ["setpriv", f"--bounding-set={without}"] if without else []
    command = ["unshare", "--mount", "sh", "-c", mounts, "sh", *drop, sys.executable, "-c", code, workspace]
    said = subprocess.check_output(command, env=os.environ | {"XDG_STATE_HOME": str(state)}, text=True)
    assert ("Run as an ordinary user" if without else "Read-only file system") in said
    assert node.stat().st_mode == mode


def test_a_lane_that_cannot_start_says_why(workspace, backend):
    with door_for(workspace, backend) as door:
        plan = door.mounts.plan(Lane.READ)
        with pytest.raises(SetupError, match="/no/such/source"):
            door.lanes.launch(replace(plan, mounts=(*plan.mounts, Mount("/no/such/source", "/extra", Mode.READ))))
        with pytest.raises(SetupError, match="/no/such/python"):
            door.lanes.launch(replace(plan, python="/no/such/python"))
        with pytest.raises(SetupError, match=r"no image called no-such-image|only Docker runs images"):
            door.lanes.launch(replace(plan, image="no-such-image"))


def test_an_images_path_keeps_its_order_after_the_folders_that_the_plan_adds(workspace):
    with door_for(workspace, "docker") as door:
        plan = door.mounts.plan(Lane.READ)
        door.lanes.launch(plan).close()
        image = docker.find("").configure(plan, Limits(), "")["Image"]
        with closing(door.lanes.launch(replace(plan, image=image, env=(("PATH", "/bin:/tools"),)))) as lane:
            path = lane.run(Process("echo $PATH", "/", 30)).stdout.head
    assert path == b"/tools:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin\n"


def test_a_python_that_cannot_use_our_bytecode_gets_the_source(workspace, monkeypatch):
    with door_for(workspace, "bubblewrap") as door:
        plan = door.mounts.plan(Lane.READ)
        door.lanes.launch(plan).close()
        monkeypatch.setattr(sys.implementation, "cache_tag", "another-python")
        with closing(door.lanes.launch(plan)) as lane:
            assert lane.alive


@pytest.mark.parametrize(
    ("own", "controllers", "expected"),
    [
        ("user.slice/user@7.service/app.slice/term.scope", "cpu memory pids", "user.slice/user@7.service/app.slice"),
        ("user.slice/user@7.service/app.slice/term.scope", "pids", None),
        ("system.slice/ssh.service", "cpu memory pids", None),
    ],
)
def test_a_cgroup_is_made_only_in_a_delegated_tree(tmp_path, own, controllers, expected):
    folder = tmp_path / own
    folder.mkdir(parents=True)
    while folder != tmp_path:
        folder = folder.parent
        (folder / "cgroup.subtree_control").write_text(controllers)
        (folder / "cgroup.procs").touch()
    assert bubblewrap.delegated_cgroup(tmp_path, f"1:cpu:/\n0::/{own}\n") == (expected and tmp_path / expected)
