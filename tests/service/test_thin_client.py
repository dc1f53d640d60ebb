"""What a caller sees."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.approval.tmux import terminal
from tests.support import sleep_marker, sleepers, until


def test_calls_share_one_service_whose_socket_no_lane_sees(sandbox, backend):
    first = sandbox("run", "--backend", backend, "echo kept > /tmp/note; echo out; echo err >&2; exit 3")
    assert (first.returncode, first.stdout, first.stderr) == (3, "out\n", "err\n")
    (service,) = sandbox.services()
    assert sandbox("run", "--backend", backend, "cat /tmp/note").stdout == "kept\n"
    assert sandbox.services() == [service]
    (socket,) = sandbox.sockets()
    assert socket.stat().st_mode & 0o777 == 0o600 and socket.parent.stat().st_mode & 0o777 == 0o700
    look = f"python3 -c 'import os; print(os.path.exists(\"{socket}\"))'"
    for flags in ([], ["--direct"]):
        assert sandbox("run", "--backend", backend, "--yes", *flags, look).stdout == "False\n"


def test_exit_codes_tell_a_timeout_a_refusal_and_a_failure_apart(sandbox, workspace):
    denied = sandbox.run("--yes", "sudo ls")
    assert denied.returncode == 126 and "root" in denied.stderr and denied.stdout == ""
    unasked = sandbox.run("echo said; touch notes.txt")
    assert (unasked.returncode, unasked.stdout) == (126, "said\n") and "no terminal" in unasked.stderr
    late = sandbox.run("--timeout", "0.5", "echo early; sleep 30")
    assert (late.returncode, late.stdout) == (124, "early\n") and "Timed out" in late.stderr
    assert sandbox.run("--policy", "nonesuch.yaml", "ls").returncode == 125
    assert sandbox.run("--", "echo", "a  b", "$HOME").stdout == "a  b $HOME\n"
    assert list(workspace.iterdir()) == []
    log = [json.loads(line) for line in sandbox("audit", "log", "--json").stdout.splitlines()]
    assert sorted(call["status"] for call in log) == ["denied", "denied", "ok", "timeout"]


def test_a_warm_call_imports_next_to_nothing(sandbox, workspace):
    sandbox.run("true")
    code = "import sys; old = set(sys.modules); from sandbox.cli import main; main(); print(*set(sys.modules) - old)"
    command = [sys.executable, "-c", code, "run", "--backend", "bubblewrap", "true"]
    loaded = set(subprocess.run(command, cwd=workspace, capture_output=True, text=True, check=True).stdout.split())
    thin = {f"sandbox.service.{name}" for name in ("thin_client", "ipc")}
    assert loaded - {"_socket"} == {"sandbox", "sandbox.cli", "sandbox.service", *thin}


def test_each_call_starts_in_its_callers_directory(sandbox, workspace, tmp_path):
    (workspace / "sub").mkdir()
    assert sandbox.run("cd sub && pwd").stdout == f"{workspace}/sub\n"
    assert sandbox.run("pwd").stdout == f"{workspace}\n"
    assert sandbox.run("--workspace", "..", "pwd", cwd=workspace / "sub").stdout == f"{workspace}/sub\n"
    assert sandbox.run("--workspace=project", "pwd", cwd=tmp_path).stdout == f"{workspace}\n"
    assert len(sandbox.services()) == 1


def test_a_call_that_reached_the_wrong_service_is_passed_on(sandbox, workspace, tmp_path):
    (other := tmp_path / "other").mkdir()
    for wrong in (other, tmp_path / "missing"):
        assert sandbox.run("--workspace", wrong, "--workspace", workspace, "pwd").stdout == f"{workspace}\n"
    until(lambda: len(sandbox.services()) == 1)


def test_options_last_one_call_and_a_changed_policy_applies_to_the_next(sandbox, workspace):
    assert sandbox.run("--yes", "touch a").returncode == 0
    assert sandbox.run("touch b").returncode == 126
    assert [path.name for path in workspace.iterdir()] == ["a"]
    (workspace / "p.yaml").write_text("deny: [{bash: ls}]")
    assert sandbox.run("--policy", "p.yaml", "ls").returncode == 126
    assert sandbox.run("ls").returncode == 0
    (workspace / "p.yaml").write_text("deny: [")
    broken = sandbox.run("--policy", "p.yaml", "ls")
    assert broken.returncode == 125 and "p.yaml:" in broken.stderr
    (workspace / "p.yaml").write_text("deny: []")
    assert sandbox.run("--policy", "p.yaml", "ls").returncode == 0


@pytest.mark.parametrize(
    "policy",
    [
        "env: [MARKER]\nallow: [{bash: ./show}]",
        "allow: [{bash: ./show, with: {env: [MARKER]}}]",
    ],
)
def test_one_callers_variables_never_reach_another(sandbox, workspace, tmp_path, policy):
    (tmp_path / "p.yaml").write_text(policy)
    (script := workspace / "show").write_text('#!/bin/sh\necho "${#MARKER}"')
    script.chmod(0o755)
    for env, seen in (({"MARKER": "abc"}, "3\n"), ({}, "0\n"), ({"MARKER": "abcde"}, "5\n")):
        assert sandbox.run("--policy", "../p.yaml", "./show", env=env).stdout == seen
    (service,) = sandbox.services()
    assert b"MARKER" not in Path(f"/proc/{service}/environ").read_bytes()


def test_each_caller_gets_its_own_path(sandbox, workspace):
    (workspace / "bin").mkdir()
    (tool := workspace / "bin/greet").write_text("#!/bin/sh\necho hello")
    tool.chmod(0o755)
    assert sandbox.run("greet", env={"PATH": f"{workspace}/bin:/usr/bin:/bin"}).stdout == "hello\n"
    assert sandbox.run("greet").returncode == 127
    assert sandbox("stop").stdout == "Stopped 2 services.\n"


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_output_streams_and_an_interrupted_or_dead_client_cancels(sandbox, number, code):
    marker = sleep_marker()
    client = sandbox.begin(f"echo started; sleep {marker}")
    assert client.stdout.readline() == "started\n"
    until(lambda: sleepers(marker))
    client.send_signal(number)
    assert client.wait() == code
    until(lambda: not sleepers(marker), timeout=20)
    assert "Traceback" not in client.stderr.read()
    assert sandbox.run("echo fine").stdout == "fine\n"


def test_a_reader_that_stalls_holds_up_nobody_else_and_one_that_leaves_cancels(sandbox):
    client = sandbox.begin("yes")
    assert client.stdout.readline() == "y\n"
    assert sandbox.run("echo fine").stdout == "fine\n"
    client.stdout.close()
    assert client.wait() == 141


def test_long_output_reaches_a_pipe_whole(sandbox):
    assert sandbox.run("seq 200000").stdout.split() == [str(n) for n in range(1, 200001)]


def test_any_tool_can_be_called(sandbox, workspace, tmp_path):
    (tmp_path / "args").write_text(json.dumps({"path": "a.txt", "content": "hello\n" * 50_000}))
    with (tmp_path / "args").open() as stdin:
        assert sandbox("call", "--backend", "bubblewrap", "--yes", "write_file", "-", stdin=stdin).returncode == 0
    done = sandbox("call", "--backend", "bubblewrap", "--json", "read_file", '{"path": "a.txt", "limit": 1}')
    assert "hello" in json.loads(done.stdout)["output"]


def test_a_bad_call_gets_a_result_that_says_how_to_correct_it(sandbox):
    for tool, arguments, code, hint in [
        ("read_fil", "{}", 125, "read_file"),
        ("read_file", '{"pth": "a"}', 125, "path"),
        ("read_file", '{"path": ', 125, "JSON"),
        ("read_file", '{"path": "missing.txt"}', 1, "missing.txt"),
    ]:
        done = sandbox("call", "--backend", "bubblewrap", tool, arguments)
        assert done.returncode == code and hint in done.stdout, done


def test_with_no_engine_there_is_one_message_and_nothing_runs(sandbox, workspace, tmp_path):
    env = {"DOCKER_HOST": f"unix://{tmp_path}/absent.sock"}
    done = sandbox("run", "--backend", "docker", "--yes", "--direct", "touch a", env=env)
    assert done.returncode == 125 and "Docker" in done.stderr and "Traceback" not in done.stderr
    assert list(workspace.iterdir()) == []


def test_mistakes_in_the_command_line_come_back_as_messages(sandbox, tmp_path):
    for words, complaint in ((["--timeout", "soon", "ls"], "--timeout"), (["--workspace", "../no", "ls"], "/no")):
        done = sandbox.run(*words)
        assert done.returncode == 125 and complaint in done.stderr and "Traceback" not in done.stderr
    assert "--yes" in sandbox.run("--help").stdout


def test_the_prompt_is_on_the_callers_terminal_and_holds_up_no_reader(sandbox, workspace):
    sandbox.run("true")
    with terminal(workspace) as screen:
        screen.enter("echo y | sandbox run --backend bubblewrap 'echo hello > a.txt' | cat; echo ended $?")
        assert "+hello" in screen.prompt()
        assert sandbox.run("ls; echo listed").stdout == "listed\n"
        screen.enter("y")
        screen.wait("ended 0")
    assert (workspace / "a.txt").read_text() == "hello\n"


def test_ctrl_c_at_the_prompt_and_a_closed_terminal_mean_no(sandbox, workspace):
    with terminal(workspace) as screen:
        screen.enter("sandbox run --backend bubblewrap 'touch a'; echo ended $?")
        screen.prompt()
        screen.press("C-c")
        screen.wait("ended 130")
        screen.enter("clear; sandbox run --backend bubblewrap 'touch b'")
        screen.prompt("touch b")
    until(lambda: sandbox("audit", "log", "--json", "--status", "denied").stdout.count("\n") == 2)
    assert list(workspace.iterdir()) == []


def test_a_prompt_that_times_out_is_withdrawn(sandbox, workspace, tmp_path):
    (tmp_path / "p.yaml").write_text("approvals: {timeout: 1s}")
    with terminal(workspace, columns=250) as screen:
        screen.enter("sandbox run --backend bubblewrap --policy ../p.yaml 'touch a'; echo ended $?")
        assert "Nobody answered" in screen.wait("ended 126")


def test_a_commands_output_cannot_act_on_the_terminal(sandbox, workspace):
    with terminal(workspace) as screen:
        screen.enter(r"""sandbox run --backend bubblewrap "printf '\e[%sJ\n' 2" """)
        screen.wait(r"\x1b[2J")


def test_bytes_that_are_not_text_pass_through_a_pipe_unchanged(sandbox, workspace):
    (workspace / "data").write_bytes(data := bytes(range(256)) * 400)
    assert sandbox.begin("cat data").stdout.buffer.read() == data


def test_check_and_undo_start_no_service_and_answer_alike_through_one(sandbox, workspace):
    (workspace / "sub").mkdir()
    (workspace / "sub/mine.yaml").write_text("deny: [{bash: ls}]")

    def answers():
        lines = ("check", "--policy", "mine.yaml", "--workspace", "..", "ls; cat ../x"), ("undo", "--workspace", "..")
        done = [sandbox(*line, "--backend", "bubblewrap", cwd=workspace / "sub", env=imports) for line in lines]
        told = [[line for line in each.stderr.splitlines() if not line.startswith("import time")] for each in done]
        return [(each.returncode, each.stdout) for each in done], told, ["sandbox.api" in each.stderr for each in done]

    imports = {"PYTHONPROFILEIMPORTTIME": "1"}
    *alone, imported = answers()
    assert imported == [True, True]
    assert not sandbox.sockets()
    sandbox.run("true")
    assert answers() == (*alone, [False, False])

    sandbox("call", "write_file", "--backend", "bubblewrap", "--yes", '{"path": "a", "content": ""}')
    assert (workspace / "a").exists()
    assert sandbox("undo").stdout.startswith("Took back")
    assert not (workspace / "a").exists()


def test_an_option_after_an_unquoted_command_is_not_taken_for_ours(sandbox, workspace):
    done = sandbox.run("touch", "a", "--yes")
    assert (done.returncode, list(workspace.iterdir())) == (125, [])
    assert "in quotes" in done.stderr
    assert sandbox.run("--", "echo", "a", "--", "--yes").stdout == "a -- --yes\n"
    assert sandbox.run("--yes", "touch", "a").returncode == sandbox.run("touch b", "--yes").returncode == 0
