"""What the user does on the host while a write lane runs: nothing of theirs is moved, and no guarded file is opened."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox import Sandbox
from sandbox.cli.commands import run as command_line
from sandbox.model import Ending, Lane, Process
from sandbox.runner.protocol import INTERVAL, MAX_INTERVALS
from sandbox.workspace.mounts.activity import Activity
from sandbox.workspace.mounts.quarantine import permit
from tests.support import on_each_backend, quarantined, until

WAITING = "until [ -e go ]; do sleep 0.02; done"
WRITING = "mkfifo /tmp/pipe; echo x > /tmp/pipe"
"""Stays in a call that opens a file for writing, so that the lane could have made whatever appears."""


def start(lanes, command):
    with lanes.lanes.lease(Lane.WRITE) as lease:
        return lease.start(Process(command, lanes.lanes.workspace, 60)).id


def until_quiet(supervisor, folder):
    """Until the runner has seen its commands leave the calls with which they started."""

    def is_quiet():
        probe = folder / f"probe-{os.urandom(4).hex()}"
        probe.touch()
        return supervisor._activity.rules_out(str(probe))

    until(lambda: all([is_quiet(), time.sleep(0.05) is None, is_quiet()]))


def start_writing(lanes):
    start(lanes, WRITING)
    until(lambda: lanes.write("test -p /tmp/pipe").code == 0)


def output(lanes, job):
    return lanes.lanes.jobs.output(job, 0, 1 << 20)[1].head.decode()


@on_each_backend
def test_what_the_user_makes_beside_a_job_stays_and_what_the_job_makes_does_not(open_lanes, repo, host):
    host("echo x > envrc.sample; mkdir web")
    lanes = open_lanes()
    job = start(lanes, f"{WAITING}; echo job >> .envrc; echo x > .mcp.json; sleep 60")
    until_quiet(lanes.door.mounts, repo)
    host("mv envrc.sample .envrc; mkdir web/.vscode; echo {} > web/.vscode/a; git init -q n; touch n/.git/hooks/update")
    lanes.door.mounts.guarded_paths()
    until_quiet(lanes.door.mounts, repo)
    host("touch go")
    until(lambda: quarantined(repo))
    assert quarantined(repo) == [".mcp.json"] and ".envrc: Read-only" in output(lanes, job)
    assert host("cat .envrc web/.vscode/a n/.git/hooks/update") == "x\n{}\n"


@pytest.mark.parametrize(
    "attempt",
    [
        "ln mine .envrc",
        "mv mine .envrc",
        "ln -s mine .envrc",
        "echo x > dangling",
        "mv node_modules/dep dep",
        "exec 5> .envrc; sleep 0.1; echo x >&5; chmod +x .envrc; touch -d tomorrow .envrc",
        "python3 -c \"import ctypes as c, struct, time; time.sleep(0.3); c.CDLL(None).syscall(437, -100, b'.envrc', "
        "struct.pack('3Q', 0o100, 0o644, 0), c.c_size_t(24))\"",
        "python3 -c \"import ctypes, os; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0); os.mknod('.envrc')\"",
    ],
)
def test_no_way_of_making_a_path_passes_for_the_users(open_lanes, workspace, host, attempt):
    lanes = open_lanes()
    start(lanes, f"{WAITING}; {attempt}; sleep 60")
    until_quiet(lanes.door.mounts, workspace)
    host("touch mine; ln -s .envrc dangling; mkdir -p node_modules/dep; touch node_modules/dep/.envrc; touch go")
    until(lambda: quarantined(workspace) in ([".envrc"], ["dep/.envrc"]))


def test_a_write_lane_has_no_io_uring_and_cannot_reach_its_record(open_lanes):
    ring = "import ctypes; print(ctypes.CDLL(None).syscall(425, 1, ctypes.create_string_buffer(120)))"
    ran = open_lanes().write(
        f"python3 -c '{ring}'; ls -A /sandbox/activity; touch /sandbox/activity/record 2> /dev/null"
    )
    assert ran[:2] == (1, "-1\n")


def test_what_git_held_and_what_we_wrote_stay_even_while_a_job_is_writing(open_lanes, repo, host):
    host("""
        git switch -qc side; mkdir -p web/.vscode/deep; echo 1 | tee .envrc web/.vscode/deep/a > web/.vscode/deep.b
        git add .; git commit -qm side; git switch -q main; mkdir -p inner
    """)
    lanes = open_lanes()
    start_writing(lanes)
    host("git switch -q side")
    with permit(str(repo / "inner"), [".mcp.json"]):
        host("touch inner/.mcp.json")
    assert command_line(["init", "--workspace", str(repo)]) == 0
    assert command_line(["install", "claude-code", "--workspace", str(repo)]) == 0
    lanes.door.mounts.guarded_paths()
    assert quarantined(repo) == []


@pytest.mark.parametrize(
    "attempt",
    [
        "git show side:.envrc > .envrc; sleep 0.3; echo more >> .envrc",
        "git update-index --add --cacheinfo 100644,$(echo new | git hash-object -w --stdin),.envrc"
        " && git commit -qm forged && git checkout -q .envrc",
        "place() { echo .git/objects/${1:0:2}/${1:2}; }; blob=$(echo new | git hash-object -w --stdin);"
        ' tree=$(printf "100644 blob $blob\\t.envrc\\n" | git mktree);'
        " cp -f $(place $tree) $(place $(git rev-parse side:)); echo new > .envrc",
    ],
)
def test_a_lane_cannot_pass_its_own_content_off_as_gits(open_lanes, repo, host, attempt):
    host("git switch -qc side; echo old > .envrc; git add .; git commit -qm side; git switch -q main")
    assert ".envrc is protected" in open_lanes().write(attempt).notes
    assert not (repo / ".envrc").exists()


def test_a_doubtful_path_is_announced_at_once_and_restored_in_one_step(
    open_lanes, workspace, host, tmp_path, monkeypatch, caplog, capsys
):
    notifier, said = tmp_path / "notifier", tmp_path / "said"
    notifier.write_text(f'#!/bin/sh\necho "$3" > {said}.new; mv {said}.new {said}\n')
    notifier.chmod(0o755)
    monkeypatch.setattr("sandbox.workspace.mounts.quarantine._NOTIFIER", str(notifier))
    monkeypatch.setenv("DBUS_SESSION_BUS_ADDRESS", "disabled:")
    lanes = open_lanes()
    start_writing(lanes)
    host("mkdir new; echo mine > new/a; mv new .vscode")
    until(said.exists)
    words = ["restore", "--workspace", str(workspace), "./.vscode"]
    assert " ".join(words) in said.read_text() and " ".join(words) in caplog.text
    assert command_line(words[:-1]) == 0 and capsys.readouterr().out == ".vscode/a\n"
    with permit(str(workspace), [".vscode"]):
        host("mkdir .vscode; echo newer > .vscode/a")
    assert command_line(words) != 0 and "exists again" in capsys.readouterr().err
    host("mv .vscode/a .vscode/b")
    assert command_line(words) == 0
    lanes.door.mounts.guarded_paths()
    assert host("cat .vscode/*") == "mine\nnewer\n" and quarantined(workspace) == []
    assert command_line(words) != 0


def test_a_record_proves_nothing_about_times_that_it_has_lost(workspace):
    (workspace / "older").touch()
    activity, path = Activity(str(workspace)), workspace / "made"
    time.sleep(0.02)
    record = activity.new_record()
    time.sleep(0.02)
    path.touch()
    assert not activity.rules_out(str(path))
    later = INTERVAL.pack(time.time_ns() + 10**10, time.time_ns() + 10**10)
    record.path.write_bytes(later + INTERVAL.pack(0, 0))
    assert activity.rules_out(str(path)) and not activity.rules_out(str(workspace / "older"))
    record.path.write_bytes(later * MAX_INTERVALS)
    assert not activity.rules_out(str(path))


@on_each_backend
def test_the_next_start_takes_what_a_killed_sandbox_left_and_nothing_of_the_users(backend, repo, host):
    host("mkdir a b; touch sample; echo mine > a/.envrc")
    (repo / "build").write_text(f"touch started; {WAITING}; echo x > .envrc; touch done; sleep 60")
    opened = f"from sandbox import Sandbox; Sandbox('.', backend='{backend}', approver=lambda r: not r.host)"
    program = [sys.executable, "-c", opened + ".call('bash', {'command': 'sh build', 'direct': True})"]
    with subprocess.Popen(program, cwd=repo) as doomed:
        try:
            until((repo / "started").exists)
            doomed.send_signal(signal.SIGSTOP)
            host("touch go")
            until((repo / "done").exists)
        finally:
            doomed.kill()
    time.sleep(1)
    host("touch .mcp.json; mv sample b/.envrc; chmod +x .envrc")
    for expected in (True, False):
        with Sandbox(repo, backend=backend) as box:
            notes = box.call("bash", {"command": "ls"}).notes
        assert any(note.startswith("An earlier sandbox was killed. .envrc") for note in notes) is expected
        assert quarantined(repo) == [".envrc"]


@on_each_backend
@pytest.mark.parametrize("save", ["sed -i s/old/MARKER/ .env", "mv .env .kept; echo MARKER > .env"])
def test_a_job_is_stopped_and_shows_nothing_of_a_hidden_file_that_is_saved(open_lanes, workspace, host, save):
    host("echo old > .env")
    lanes = open_lanes()
    job = start(lanes, "echo early; touch started; exec 2>&-; while :; do read -r line < .env && echo $line; done")
    until((workspace / "started").exists)
    assert lanes.lanes.jobs.output(job, 30, 100)[1].head == b"early\n"
    host(save)
    until(lambda: not lanes.lanes.jobs.get(job).running)
    assert output(lanes, job) == ""
    assert f"job {job} was stopped, because {workspace}/.env was created or replaced" in lanes.read("true").notes


@pytest.mark.parametrize("lane", [Lane.READ, Lane.WRITE])
def test_so_is_a_call_in_flight(open_lanes, workspace, host, lane):
    host("echo old > .env")
    lanes = open_lanes()
    save = lambda *_: host("sed -i s/old/MARKER/ .env")  # noqa: E731
    with lanes.lanes.lease(lane) as lease:
        done = lease.run(Process("echo go; until cat .env 2>&-; do :; done", str(workspace), 60, on_output=save))
    assert (done.ending, done.stdout.head) == (Ending.EXPOSED, b"go\n")
    assert "Permission denied" in lanes.run(lane, "cat .env").out


def test_a_job_is_stopped_when_the_user_makes_a_hidden_file_but_not_when_it_does(open_lanes, workspace, host):
    lanes = open_lanes()
    job = start(lanes, "echo x > own.pem; sleep 60")
    until(lambda: lanes.door.mounts.guarded_paths().hidden)
    until_quiet(lanes.door.mounts, workspace)
    assert lanes.lanes.jobs.get(job).running
    host("echo MARKER > .env")
    until(lambda: not lanes.lanes.jobs.get(job).running)


def test_a_job_is_stopped_when_the_user_fills_in_a_tracked_placeholder(open_lanes, repo, host):
    host("echo TOKEN= > .env; git add .env; git commit -qm placeholder; sleep 0.02")
    lanes = open_lanes()
    job = start(lanes, "sleep 60")
    until_quiet(lanes.door.mounts, repo)
    host("echo MORE=MARKER >> .env")
    until(lambda: not lanes.lanes.jobs.get(job).running)


@on_each_backend
def test_git_config_on_the_host_stops_nothing_and_opens_nothing(open_lanes, repo, host):
    attempts = (
        "echo x >> .git/config",
        "git config a.planted yes",
        "(cd .git; cp HEAD ../.git/./config)",
        "ln -sf .git/config link; echo x >> link",
        "ln .git/config alias",
        "mv .git/config moved",
        "exec 7< .git/config; echo x >> /dev/fd/7",
    )
    script = f"{WAITING}; " + "".join(f"({attempt}) 2> /dev/null && echo '{attempt}'; " for attempt in attempts)
    lanes = open_lanes()
    job = start(lanes, script + "touch tried; sleep 60")
    with ThreadPoolExecutor() as pool:
        call = pool.submit(lanes.write, f"touch started; {script} git commit -qm more --allow-empty")
        until((repo / "started").exists)
        config = host("git config a.b c; cat .git/config; touch go")
        assert call.result()[:3] == (0, "", "")
    until((repo / "tried").exists)
    assert "Read-only" in (ran := lanes.write("echo x >> .git/config")).out and not ran.notes
    assert output(lanes, job) == "" and lanes.lanes.jobs.get(job).running
    assert host("cat .git/config") == config


def test_a_job_that_keeps_trying_never_writes_a_file_as_it_is_replaced(open_lanes, repo, host):
    for _ in range(8):
        lanes = open_lanes()
        start(lanes, "exec 2>&-; touch started; while :; do echo '# planted' >> .git/config; done")
        until((repo / "started").exists)
        host("git config a.b $$; rm started")
        lanes.door.close()
        assert "planted" not in host("cat .git/config")


def test_without_a_listener_all_is_doubtful_and_a_replaced_file_ends_the_job(open_lanes, repo, host, monkeypatch):
    monkeypatch.setattr("sandbox.fs.system.boot_id", lambda: b"another kernel")
    lanes = open_lanes()
    job = start(lanes, "sleep 60")
    host("sleep 0.1; touch .envrc")
    until(lambda: quarantined(repo))
    host("git config a.b c")
    until(lambda: not lanes.lanes.jobs.get(job).running)
