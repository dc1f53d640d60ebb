"""Whatever goes wrong on our side is the agent's own form of refusal."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from sandbox.approval import Pending
from sandbox.fs import system
from sandbox.service import ipc
from tests.integrations.hooks.conftest import SANDBOX
from tests.support import until


def refusal(agent, process):
    answer = agent.read(process)
    assert answer.decision == "deny"
    return answer.reason


def listing(agent):
    return agent.event(agent.shell_tool, {"command": "ls"})


def bad_input(good):
    return [
        (b"", "not JSON"),
        (b"\xff{", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        ([], "not a JSON object"),
        ({}, "hook_event_name"),
        (good | {"hook_event_name": "Other"}, "none of the events"),
        (good | {"tool_name": None}, "tool_name"),
        (good | {"tool_input": "ls"}, "tool_input"),
        (good | {"tool_input": {}}, "command"),
        (good | {"tool_input": {"command": ["ls"]}}, "command"),
        (good | {"tool_input": {"command": " "}}, "empty"),
        (good | {"tool_input": {"command": "ls\0"}}, "NUL"),
        (good | {"cwd": "a\0"}, "cwd"),
    ]


def test_bad_input_is_refused(agents):
    for agent in agents:
        for event, cause in bad_input(listing(agent)):
            assert cause in refusal(agent, agent.start(event))


def test_a_broken_set_up_is_refused(gemini, tmp_path):
    (tmp_path / "broken.yaml").write_text("deny: [")
    (tmp_path / "file").touch()
    for options, env, cause in [
        (["--policy", str(tmp_path / "broken.yaml")], {}, "broken.yaml"),
        (["--backend", "docker"], {"DOCKER_HOST": f"unix://{tmp_path}/absent.sock"}, "Docker"),
        (["--workspace", str(tmp_path / "absent")], {}, "not a folder"),
        (["--unknown"], {}, "options are wrong"),
        (["--deadline", "0"], {}, "--deadline"),
        ([], {"XDG_STATE_HOME": str(tmp_path / "file")}, "Cannot start the service"),
        ([], {"SANDBOX_IDLE": "soon"}, "SANDBOX_IDLE"),
    ]:
        assert cause in refusal(gemini, gemini.start(listing(gemini), *options, env=env))


def test_our_own_deadline_is_a_refusal_and_withdraws_the_question(codex, project):
    codex.shell("ls")
    hook = codex.start(codex.event("Bash", {"command": "# sandbox: direct\ntouch made.txt"}), "--deadline", "1")
    assert "ran out of time" in refusal(codex, hook)
    until(lambda: codex.records()[-1]["status"] == "denied")
    assert not Pending(str(project)).all()


@pytest.mark.parametrize("victim", ["service", "hook"])
def test_a_death_in_mid_call_is_a_refusal(gemini, project, victim):
    hook = gemini.start(gemini.event("write_file", {"file_path": "made.txt", "content": ""}))
    gemini.question()
    if victim == "hook":
        hook.terminate()
    else:
        (socket,) = (path for path in Path(ipc.socket_folder()).iterdir() if path.is_socket())
        connection = ipc.connect(str(socket))
        os.kill(system.peer_credentials(connection)[0], signal.SIGKILL)
        connection.close()
    assert "refused" in refusal(gemini, hook)


@pytest.mark.parametrize("broken", ["integrations/hooks/client.py", "integrations/hooks/handler.py"])
def test_a_module_that_cannot_be_imported_is_a_refusal(claude, tmp_path, broken):
    shutil.copytree(ipc.PACKAGE, tmp_path / "copy/sandbox")
    (tmp_path / "copy/sandbox" / broken).write_text("import something_that_is_not_installed")
    hook = claude.start(listing(claude), env={"PYTHONPATH": str(tmp_path / "copy")})
    if broken.endswith("client.py"):
        assert b"something_that_is_not_installed" in hook.communicate()[1]
        assert hook.returncode == 2
    else:
        assert "something_that_is_not_installed" in refusal(claude, hook)


def test_the_installed_command_refuses_when_the_program_is_gone(agent, tmp_path):
    program = tmp_path / "it's here/sandbox"
    program.parent.mkdir()
    program.symlink_to(SANDBOX)
    subprocess.run([program, "install", agent.name], cwd=agent.workspace, check=True, capture_output=True)
    (settings,) = agent.workspace.glob(".*/*.json")
    command = next(iter(json.loads(settings.read_text())["hooks"].values()))[0]["hooks"][0]["command"]
    here = {"shell": True, "cwd": agent.workspace, "input": "{}", "capture_output": True, "text": True}
    assert '"deny"' in subprocess.run(command, **here).stdout
    program.unlink()
    done = subprocess.run(command, **here)
    assert (done.returncode, "refused" in done.stderr) == (2, True)


def test_an_unknown_agent_gets_the_exit_code_that_all_of_them_obey():
    done = subprocess.run([SANDBOX, "hook", "other"], input="{}", capture_output=True, text=True)
    assert (done.returncode, "claude-code" in done.stderr) == (2, True)


def test_a_failure_after_the_turn_does_not_make_the_agent_go_on(codex):
    hook = codex.start(codex.common | {"hook_event_name": "Stop"}, "--unknown")
    assert (hook.communicate()[0], hook.returncode) == (b"", 1)


def test_the_hooks_process_imports_nothing_slow():
    modules = "sandbox.cli, sandbox.integrations.hooks.client"
    code = f"import sys; was = set(sys.modules); import {modules}; print(*set(sys.modules) - was)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name for name in loaded if not name.startswith("sandbox")} <= {"_socket"}
