"""How a service starts and ends."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from sandbox.service import ipc, launch
from tests.approval.tmux import ROOT
from tests.support import until


def gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def test_stop_cancels_calls_and_leaves_nothing(sandbox):
    assert sandbox("stop").stdout == "No service is running.\n"
    client = sandbox.begin("echo started; sleep 600")
    client.stdout.readline()
    (service,) = sandbox.services()
    assert sandbox("stop").stdout == "Stopped 1 service.\n"
    assert os.listdir(ipc.socket_folder()) == []
    assert client.wait() == 125 and "service was stopped" in client.stderr.read()
    until(lambda: gone(service))


def test_stop_spares_other_workspaces(sandbox, tmp_path):
    (other := tmp_path / "other").mkdir()
    sandbox.run("true", cwd=other)
    (spared,) = sandbox.services()
    sandbox.run("true")
    sandbox("stop")
    assert sandbox.services() == [spared]


def test_a_service_that_hangs_is_killed_by_stop(sandbox, monkeypatch):
    sandbox.run("true")
    (service,) = sandbox.services()
    os.kill(service, signal.SIGSTOP)
    monkeypatch.setattr(launch, "STOP_TIMEOUT", 0.2)
    assert launch.stop() == 1
    until(lambda: gone(service))


def test_an_idle_service_exits_but_not_while_a_job_runs(sandbox, workspace, tmp_path):
    (other := tmp_path / "other").mkdir()
    idle = {"SANDBOX_IDLE": "0.2"}
    assert sandbox.run("--yes", "--background", "until [ -e done ]; do sleep 0.1; done", env=idle).returncode == 0
    (busy,) = sandbox.services()
    sandbox.run("true", cwd=other, env=idle)
    until(lambda: sandbox.services() == [busy])
    (workspace / "done").touch()
    until(lambda: gone(busy))
    assert sandbox.sockets() == []


def test_a_bad_idle_time_is_named(sandbox):
    done = sandbox.run("true", env={"SANDBOX_IDLE": "soon"})
    assert done.returncode == 125 and "SANDBOX_IDLE must be a number" in done.stderr


def test_a_killed_service_fails_its_call_once_and_is_replaced(sandbox):
    client = sandbox.begin("echo started; sleep 600")
    client.stdout.readline()
    (service,) = sandbox.services()
    os.kill(service, signal.SIGKILL)
    assert client.wait() == 125 and "service ended" in client.stderr.read() and client.stdout.read() == ""
    assert len(sandbox.sockets()) == 1
    assert sandbox.run("echo again").stdout == "again\n"


def test_clients_that_start_at_once_get_one_service(sandbox):
    clients = [sandbox.begin(f"echo {n} >> /tmp/all") for n in range(6)]
    assert [client.wait() for client in clients] == [0] * 6
    assert sandbox.run("sort /tmp/all").stdout.split() == list("012345")
    assert len(sandbox.sockets()) == 1


def test_a_replaced_workspace_gets_a_new_service_and_a_deleted_one_none(sandbox, workspace):
    (workspace / "old").touch()
    assert sandbox.run("ls").stdout == "old\n"
    (first,) = sandbox.services()
    shutil.rmtree(workspace)
    workspace.mkdir()
    (workspace / "new").touch()
    assert sandbox.run("ls").stdout == "new\n"
    until(lambda: gone(first))
    shutil.rmtree(workspace)
    until(lambda: not sandbox.sockets())


def test_after_an_upgrade_the_next_call_runs_the_new_code_and_the_old_call_finishes(sandbox, workspace, tmp_path):
    site = tmp_path / "site"
    for name in ("sandbox", "policies"):
        shutil.copytree(ROOT / name, site / name)
    env = {"PYTHONPATH": str(site)}
    old_call = sandbox.begin("echo started; until [ -e done ]; do sleep 0.1; done; echo finished", env=env)
    old_call.stdout.readline()
    (old,) = sandbox.services()
    with (site / "sandbox/model.py").open("a") as source:
        source.write(f"open({str(tmp_path / 'upgraded')!r}, 'w').close()\n")
    assert sandbox.run("echo new", env=env).stdout == "new\n"
    assert (tmp_path / "upgraded").exists()
    (workspace / "done").touch()
    assert old_call.communicate()[0] == "finished\n"
    until(lambda: gone(old))
    assert len(sandbox.services()) == 1


def test_a_very_long_state_path_works(sandbox, monkeypatch, private_state):
    monkeypatch.setenv("XDG_STATE_HOME", str(private_state / ("long" * 40) / ("er" * 60)))
    assert sandbox.run("echo hi > /tmp/x").returncode == 0
    assert sandbox.run("cat /tmp/x").stdout == "hi\n"


def test_an_unusable_state_folder_is_explained(sandbox, tmp_path):
    (tmp_path / "file").touch()
    done = sandbox.run("true", env={"XDG_STATE_HOME": str(tmp_path / "file")})
    assert done.returncode == 125 and "XDG_STATE_HOME" in done.stderr and "Traceback" not in done.stderr


def test_the_service_imports_nothing_from_the_workspace(sandbox, workspace):
    for name in ("yaml", "pydantic", "sqlite3"):
        (workspace / f"{name}.py").write_text(f"open({str(workspace / 'imported')!r}, 'w').close()")
    assert sandbox.run("echo hi", env={"PYTHONPATH": f".:{workspace}"}).stdout == "hi\n"
    assert not (workspace / "imported").exists()


def test_the_service_keeps_none_of_its_first_callers_descriptors(sandbox):
    reader, writer = os.pipe2(os.O_NONBLOCK)
    with open(reader, "rb", buffering=0) as pipe:
        sandbox.run("true", pass_fds=[writer])
        os.close(writer)
        assert pipe.read() == b""
    (service,) = sandbox.services()
    assert os.readlink(f"/proc/{service}/cwd") == "/"


def test_a_caller_whose_streams_are_closed_can_start_it(sandbox, workspace):
    command = f"{Path(sys.executable).with_name('sandbox')} run --backend bubblewrap 'echo hi; exit 7' <&- >&-"
    assert subprocess.run(["bash", "-c", command], cwd=workspace).returncode == 7
