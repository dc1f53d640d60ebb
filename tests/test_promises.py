"""Tests that state the promises of docs/security.md."""

import os
import socket
import subprocess
import sys
from dataclasses import replace

import pytest

from sandbox import places, tool
from sandbox.audit import AuditLog
from sandbox.errors import AuditError
from sandbox.external import ExternalCall, ExternalEdit, FileEdit
from sandbox.lanes.backends import bubblewrap
from sandbox.lanes.plan import Mode, Mount
from sandbox.model import Access, Lane, Process
from sandbox.service.launch import _import_path
from sandbox.workspace import tmp
from sandbox.workspace.repository import Repository
from tests.support import bash, door_for, on_host

SECRET = "mk7f3a9c1e5b2d48e6a0c4"


@pytest.fixture
def open_box(open_box):
    """Its person approves every call, and no host."""
    return lambda rules="deny: []", *more, **options: open_box(lambda ask: not ask.host, rules, *more, **options)


@pytest.fixture
def door(workspace, backend):
    """A workspace's lanes, with no policy in front of them."""
    with door_for(workspace, backend) as door:
        yield door


def printed_in(door, lane, command, **access):
    with door.lease(lane, Access(**access)) as lease:
        return lease.run(Process(command, door.path, 60)).stdout.head.decode()


def disk_is_full(*_):
    raise AuditError("The disk is full.")


def test_a_deny_added_during_the_prompt_covers_a_change_that_the_command_does_not_name(open_box, workspace, tmp_path):
    def approve(_):
        (tmp_path / "policy-0.yaml").write_text("deny: [{edit: x}]")
        return True

    result = open_box().call("bash", {"command": """python3 -c "open('x', 'w')" """}, approver=approve)
    assert (result.status, os.listdir(workspace)) == ("denied", [])


def test_a_file_that_is_saved_while_a_lane_starts_is_hidden_in_it(door, workspace, monkeypatch):
    connect = door.lanes.backend.connect

    def save_and_connect(*arguments):
        if not (workspace / ".env").exists():
            (workspace / ".env").write_text(SECRET)
        return connect(*arguments)

    monkeypatch.setattr(door.lanes.backend, "connect", save_and_connect)
    assert printed_in(door, Lane.READ, "cat .env 2>&1") == "cat: .env: Permission denied\n"


def test_a_secret_is_masked_in_the_files_of_tmp_that_a_request_shows(open_box, workspace):
    (workspace / ".env").write_text(f"TOKEN={SECRET}\n")
    (workspace / "copy").write_text(SECRET)
    box = open_box()
    bash(box, "cat copy > /tmp/copy")
    (shown,) = box.prepare("bash", {"command": "wc /tmp/copy", "direct": True}).request.tmp_files
    assert "[masked: TOKEN]" in shown.diff and SECRET not in shown.diff


def test_a_call_that_may_write_another_protected_path_gets_no_git_credential(door, workspace):
    on_host(workspace, f"git init -q; git remote add origin https://me:{SECRET}@example.com/r; touch .envrc")
    for path, given in ((".envrc", False), (".git/config", True)):
        assert (SECRET in printed_in(door, Lane.WRITE, "cat .git/config", writable=(f"{workspace}/{path}",))) is given


def test_the_runner_that_guards_the_write_lane_is_closed_to_its_commands(door):
    attempts = "for entry in mem environ cmdline; do (: < /proc/1/$entry) 2>&- && echo $entry; done"
    assert printed_in(door, Lane.WRITE, attempts) == "cmdline\n"


def test_a_backend_gives_a_lane_namespaces_of_its_own(door, tmp_path):
    """A script stands in for the runner, which may signal every process that it sees."""
    links = [f"/proc/self/ns/{kind}" for kind in ("pid", "net", "ipc", "uts", "mnt")]
    script = tmp_path / "script"
    script.write_text(f"#!/bin/sh\nreadlink {' '.join(links)}\n")
    script.chmod(0o755)
    plan = door.mounts.plan(Lane.READ)
    plan = replace(plan, python="/sandbox/script", mounts=(*plan.mounts, Mount(str(script), "/sandbox/script")))
    connection = door.lanes.backend.connect(plan, door.policy.limits, tmp_path)
    try:
        with connection.socket as stream:
            stream.settimeout(60)
            theirs = connection.unwrap(b"".join(iter(lambda: stream.recv(4096), b""))).decode().split()
    finally:
        connection.dispose(10)
    assert len(theirs) == len(links) and set(theirs).isdisjoint(map(os.readlink, links))


def test_the_runner_refuses_to_start_among_other_processes():
    code = "from sandbox.runner.hardening import harden; harden(False)"
    assert b"must be the first process" in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr


@pytest.mark.parametrize("backend", ["bubblewrap"])
def test_no_plan_lets_a_lane_write_more_of_the_host_than_the_workspace(door):
    for lane, expected in ((Lane.READ, []), (Lane.PREVIEW, []), (Lane.WRITE, [door.path])):
        writable = (mount.source for mount in door.mounts.plan(lane).mounts if mount.mode is Mode.WRITE)
        assert [source for source in writable if not source.startswith(str(places.state_dir()))] == expected


def test_no_lane_sees_a_file_beside_the_workspace_or_in_the_users_home(open_box, backend, tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    on_host(tmp_path, f"echo marker | tee beside > home/file; echo 'cat ../beside {tmp_path}/home/file' > project/look")
    box = open_box("read_only: [sh look]", backend)
    results = [bash(box, "sh look"), bash(box, "sh ./look"), bash(box, "sh ./look", direct=True)]
    assert [(each.lane, each.stdout, each.exit_code) for each in results] == [
        (lane, "", 1) for lane in ("read", "preview", "write")
    ]


def test_a_call_that_is_given_a_secret_has_no_proxy_unless_it_asks_for_the_network(open_box):
    box = open_box("allow: [{bash: printenv *, with: {env: [KEY]}}]", environ={"KEY": SECRET})
    proxies = [bash(box, "printenv KEY http_proxy", network=asked).stdout.count("http://") for asked in (False, True)]
    assert proxies == [0, 1]


@pytest.mark.parametrize("folder", ["$HOME", "$TMPDIR", "/var/tmp", "/dev/shm"])
def test_what_an_unapproved_call_leaves_in_a_private_folder_does_not_reach_the_write_lane(open_box, workspace, folder):
    (workspace / "plant").write_text(f"touch {folder}/planted && echo planted")
    (workspace / "look").write_text(f"ls {folder}")
    box = open_box("read_only: [sh plant]")
    results = [bash(box, "sh plant"), bash(box, "sh ./plant")]
    assert [(each.lane, each.stdout) for each in results] == [("read", "planted\n"), ("preview", "planted\n")]
    looked = bash(box, "sh look", direct=True)
    assert (looked.lane, looked.exit_code, "planted" in looked.stdout) == ("write", 0, False)


@pytest.mark.parametrize("backend", ["bubblewrap"])
def test_a_lane_with_any_kind_of_secret_has_nothing_of_the_shared_tmp(door, workspace):
    (workspace / ".env").touch()
    assert printed_in(door, Lane.READ, "echo planted > /tmp/a; cat /tmp/a") == "planted\n"
    for access in ({"env": ("KEY",)}, {"files": (f"{workspace}/.env",)}, {"ssh_agent": True}):
        assert printed_in(door, Lane.READ, "cat /tmp/a", **access) == "", access


def test_a_command_that_names_one_file_in_tmp_gets_no_other(open_box):
    box = open_box()
    bash(box, "echo named > /tmp/a; echo unnamed > /tmp/b")
    assert bash(box, "cat /tmp/a /t$(echo mp)/b", direct=True).stdout == "named\n"


def test_a_declined_preview_leaves_nothing_in_tmp(open_box):
    box = open_box()
    declined = box.call("bash", {"command": "touch x /tmp/left; ls /tmp/left"}, approver=lambda _: False)
    assert (declined.stdout, bash(box, "ls /tmp/left").stdout) == ("/tmp/left\n", "")


def test_a_script_cannot_be_swapped_while_it_is_copied_for_its_command(open_box, workspace, monkeypatch):
    box, copy = open_box(), tmp._copy_entry
    box.call("write_file", {"path": "/tmp/fix.sh", "content": "touch shown"})

    def swap_and_copy(source, target, name, *more):
        with open(source.at(name), "w") as script:
            script.write("touch swapped")
        copy(source, target, name, *more)

    monkeypatch.setattr(tmp, "_copy_entry", swap_and_copy)
    result = bash(box, "sh /tmp/fix.sh", direct=True)
    assert os.listdir(workspace) == [] and "changed while it was copied" in result.output


def test_git_on_the_host_fetches_nothing_through_a_program_that_the_repository_names(workspace, tmp_path):
    on_host(
        workspace,
        f"""git init -q; git remote add origin {tmp_path}/absent; git config remote.origin.promisor true
        git config remote.origin.uploadpack 'touch {tmp_path}/ran; false'""",
    )
    repository, missing = Repository(str(workspace)), "1" * 40
    repository.git.run(repository.checkout, "cat-file", "--batch-check", stdin=f"{missing}\n".encode())
    assert not (tmp_path / "ran").exists()
    on_host(workspace, f"echo {missing} | env -u GIT_NO_LAZY_FETCH git cat-file --batch-check || true")
    assert (tmp_path / "ran").exists(), "plain git runs the program here"


@pytest.mark.parametrize("program", ["git", "bwrap"])
@pytest.mark.parametrize("on_path", ["project/bin", "links"])
def test_no_program_from_the_workspace_is_run_on_the_host(open_box, workspace, tmp_path, monkeypatch, program, on_path):
    on_host(
        workspace,
        f"""git init -q; mkdir bin ../links; ln -s $PWD/bin/{program} ../links
        printf '#!/bin/sh\\n: > {tmp_path}/ran' > bin/{program}; chmod +x bin/{program}""",
    )
    monkeypatch.setenv("PATH", f"{tmp_path / on_path}:{os.environ['PATH']}")
    result = bash(open_box(), "true")
    assert ((tmp_path / "ran").exists(), result.status) == (False, "ok")


def test_the_service_imports_nothing_from_the_workspace(workspace, monkeypatch):
    monkeypatch.setattr(sys, "path", ["", "lib", str(workspace), str(workspace / "src"), *sys.path])
    assert not {"", "lib", str(workspace), str(workspace / "src")} & set(_import_path(str(workspace)))


def test_no_preview_runs_before_its_call_is_on_record(open_box, monkeypatch):
    box, chunks = open_box(), []
    monkeypatch.setattr(AuditLog, "begin", disk_is_full)
    result = box.call("bash", {"command": "echo ran; touch x"}, on_output=lambda _, text: chunks.append(text))
    assert (result.output, chunks) == ("The disk is full.", [])


def test_an_undo_waits_until_its_record_is_on_disk(open_box, workspace, monkeypatch):
    box = open_box()
    assert bash(box, "touch x").applied
    monkeypatch.setattr(AuditLog, "sync", disk_is_full)
    assert (box.undo().output, os.listdir(workspace)) == ("The disk is full.", ["x"])


def test_a_users_tool_waits_until_its_record_is_on_disk(open_box, workspace, monkeypatch):
    @tool
    def make():
        """Make a file."""
        (workspace / "x").touch()

    monkeypatch.setattr(AuditLog, "sync", disk_is_full)
    assert (open_box(tools=[make]).call("make").output, os.listdir(workspace)) == ("The disk is full.", [])


def test_an_agents_own_edit_waits_until_its_record_is_on_disk(open_box, monkeypatch):
    box = open_box("extends: accept-edits")
    edit = ExternalCall("write_file", ExternalEdit((FileEdit.writing("x", "x"),)))
    assert box.prepare(edit, {}).hand_over() is None
    monkeypatch.setattr(AuditLog, "sync", disk_is_full)
    refusal = box.prepare(edit, {}).hand_over()
    assert refusal and refusal.output == "The disk is full."


def test_a_connection_waits_until_its_record_is_on_disk(open_box, monkeypatch):
    record = AuditLog.connection

    def record_and_fill_the_disk(*arguments):
        record(*arguments)
        monkeypatch.setattr(AuditLog, "sync", disk_is_full)

    monkeypatch.setattr(AuditLog, "connection", record_and_fill_the_disk)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        result = bash(open_box(f"allow: [{{host: '{address}'}}]"), f"curl -sm5 --noproxy '' {address}", network=True)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert "The disk is full." in result.output


def test_no_lane_sees_the_audit_log_whatever_it_is_given(open_box, door):
    bash(open_box(), "true")
    (log,) = map(str, places.state_dir().rglob("audit.db"))
    for lane, access in (
        (Lane.WRITE, {}),
        (Lane.READ, {"files": (log,)}),
        (Lane.READ, {"readable": (os.path.dirname(log),)}),
        (Lane.READ, {"files": (str(places.state_dir().parent),)}),
        (Lane.READ, {"readable": (str(places.state_dir().parent),)}),
    ):
        assert printed_in(door, lane, f"head -c 6 {log} || echo refused", **access) == "refused\n", access


def test_with_no_backend_every_built_in_tool_is_an_error(open_box, workspace, tmp_path, monkeypatch):
    calls = {
        "bash": {"command": "cat a; touch b"},
        "read_file": {"path": "a"},
        "write_file": {"path": "b", "content": "b"},
        "edit_file": {"path": "a", "old_string": "marker", "new_string": "edited"},
        "grep": {"pattern": "marker"},
        "glob": {"pattern": "*"},
        "list_directory": {"path": "."},
        "directory_tree": {"path": "."},
    }
    (workspace / "a").write_text("marker")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")
    monkeypatch.setattr(bubblewrap.shutil, "which", lambda *_, **__: None)
    box = open_box(backend="auto")
    for name, args in calls.items():
        result = box.call(name, args)
        assert (result.status, "No backend works" in result.output) == ("error", True), name
    assert {path.name: path.read_text() for path in workspace.iterdir()} == {"a": "marker"}
