"""Finding bubblewrap, and the devices and cgroups that it is given."""

import os
import subprocess
import sys

import pytest

from sandbox.lanes.backends import bubblewrap


def test_a_bwrap_planted_in_the_workspace_is_never_run(workspace, monkeypatch):
    (workspace / "bwrap").write_text(f"#!/bin/sh\n: > {workspace}/ran\n")
    (workspace / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{workspace}:{os.environ['PATH']}")
    assert bubblewrap.find(str(workspace)).version
    assert not (workspace / "ran").exists()


@pytest.mark.parametrize("apparmor", ["0", "1"])
def test_where_namespaces_are_forbidden_doctor_names_the_cause(workspace, tmp_path, apparmor):
    """Only Ubuntu's kernel has AppArmor's switch, so a file stands in for it, and the refusal is the kernel's own."""
    (tmp_path / "switch").write_text(apparmor + "\n")
    code = (
        "import sys, pathlib; from sandbox.cli import commands; import sandbox.lanes.backends.user_namespace as ns;"
        "ns._APPARMOR_FORBIDS = pathlib.Path(sys.argv[1]); commands.run(['doctor', '--backend', 'bubblewrap'])"
    )
    forbid = 'echo 1 > /proc/sys/user/max_user_namespaces && exec unshare -U --map-user=7 --map-group=7 "$@"'
    command = ["unshare", "-Ur", "sh", "-c", forbid, "sh", sys.executable, "-c", code, tmp_path / "switch"]
    said = subprocess.check_output(command, cwd=workspace, text=True)
    assert "FAIL" in said and ("AppArmor forbids user namespaces" in said) == (apparmor == "1")
    assert ("bwrap.apparmor /etc/apparmor.d/bwrap" if apparmor == "1" else "Allow them, or use Docker") in said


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
