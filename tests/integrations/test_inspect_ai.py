import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from inspect_ai.util import OutputLimitExceededError, SandboxUnavailableError

from sandbox import PolicyError
from sandbox.audit.query.logs import Logs, every_log
from sandbox.integrations.inspect_ai import Config, Environment

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def sample(**settings):
    config = Config(backend="bubblewrap", **settings)
    environments = await Environment.sample_init("task", config, {})
    try:
        yield environments["default"]
    finally:
        await Environment.sample_cleanup("task", config, environments, False)


@pytest.fixture(autouse=True)
async def task(private_state):
    yield
    await Environment.task_cleanup("task", None, True)


async def sh(env, script, **options):
    return await env.exec(["bash", "--login", "-c", script], **options)


async def test_a_sample_is_one_machine_with_a_home_jobs_git_and_dotfiles():
    async with sample() as env:
        await env.write_file(".env", "A=1\n")
        await sh(env, "echo kept > ~/note; sleep 600 >/dev/null 2>&1 &")
        await sh(env, "git init -q && git add .env && git -c user.name=a -c user.email=a@example.com commit -qm first")
        result = await sh(env, "cat ~/note; git show HEAD:.env; pgrep -c sleep")
        assert result.stdout == "kept\nA=1\n1\n"
        made = (await sh(env, "f=$(mktemp); echo made > $f; printf %s $f")).stdout
        assert await env.read_file(made) == "made\n"


@pytest.mark.parametrize("scratch", [True, False])
async def test_samples_share_a_log_and_nothing_else(scratch, audit_entries):
    async with sample(scratch=scratch) as first:
        await first.write_file("left", "x")
        assert (await sh(first, "mkdir shut && touch shut/a ~/left /tmp/left /var/tmp/left && chmod 0 shut")).success
    assert not os.path.exists(first.box.workspace)
    async with sample(scratch=scratch) as second:
        assert (await sh(second, "find . ~ /tmp /var/tmp -name left -o -name shut")).stdout == ""
        assert (await second.box.undo()).status == "error"
    assert len(every_log()) == 1
    assert {entry.agent for entry in audit_entries(first.box.workspace)} == {"task"}


async def test_the_log_has_a_commands_variables_and_input(audit_entries):
    async with sample(scratch=False) as env:
        result = await env.exec(["sh", "-c", 'echo "$GREETING"; cat'], input="it's $x", env={"GREETING": "a b"})
        assert result.stdout == "a b\nit's $x"
        assert (await env.exec(["od", "-An", "-tx1"], input=b"\0\xff")).stdout.split() == ["00", "ff"]
        assert ".stdin" not in (await env.exec(["ls", "-A", "/tmp"])).stdout
        first, upload, *_ = audit_entries(env.box.workspace)
    assert "GREETING=a b" in first.command and "s $x" in first.command and first.via == "inspect"
    assert (upload.tool, upload.args["content"]) == ("write_file", "AP8=")


async def test_a_tasks_own_policy_binds_commands_however_they_are_wrapped_and_files(tmp_path):
    policy = tmp_path / "policy.yaml"
    policy.write_text("extends: evaluation\ndeny:\n  - bash: touch\n  - edit: tests/**\n")
    async with sample(policy=str(policy)) as env:
        for options in ({}, {"env": {"A": "1"}}, {"input": "text"}, {"input": b"bytes"}):
            for argv in (["touch", "a"], ["bash", "--login", "-c", "touch a"]):
                with pytest.raises(PermissionError, match="bash: touch"):
                    await env.exec(argv, **options)
        with pytest.raises(PermissionError, match=r"tests/a\.py is protected"):
            await env.write_file("tests/a.py", "")
        assert os.listdir(env.box.workspace) == []


async def test_under_a_policy_that_asks_commands_read_and_change_nothing():
    async with sample(policy="default") as env:
        assert (await sh(env, "echo hi")).stdout == "hi\n"
        with pytest.raises(PermissionError, match="changes were dropped"):
            await sh(env, "touch a")


async def test_no_file_of_the_hosts_can_be_read(tmp_path):
    marker = tmp_path / "marker"
    marker.write_text("marker")
    async with sample() as env:
        await env.exec(["ln", "-s", str(marker), "link"])
        for name in (str(marker), "link"):
            assert not (await env.exec(["cat", name])).success
            with pytest.raises(FileNotFoundError):
                await env.read_file(name)


async def test_output_is_whole_up_to_inspects_limit_and_an_error_past_it():
    async with sample() as env:
        result = await sh(env, "head -c 10M /dev/zero | tr '\\0' x; seq 20000 >&2")
        assert result.stdout == "x" * (10 << 20) and result.stderr.split() == [str(n) for n in range(1, 20001)]
        with pytest.raises(OutputLimitExceededError, match="10 MiB"):
            await sh(env, "head -c 11M /dev/zero")


async def test_a_failed_command_is_never_confused_with_a_failed_sandbox():
    async with sample() as env:
        assert (await env.exec(["no-such-program"])).returncode == 127
        assert "Cannot work in" in (await env.exec(["true"], cwd="missing")).stderr
        await env.write_file("it’s.txt", "other")
        with pytest.raises(FileNotFoundError):
            await env.read_file("it's.txt")
        for variables in ({}, {"A": "1"}):
            with pytest.raises(PermissionError):
                await env.exec(["./it’s.txt"], env=variables)
        with pytest.raises(ValueError, match="list of words"):
            await env.exec("ls -l")
    with pytest.raises(SandboxUnavailableError):
        await env.exec(["true"])


async def test_a_broken_policy_is_named():
    with pytest.raises(PolicyError, match=r"missing\.yaml"):
        await Environment.sample_init("task", "missing.yaml", {})


TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.tool import bash_session, text_editor

@solver
def use_injected_tools():
    async def solve(state, generate):
        await text_editor()(command="create", path="/tmp/sample/a.txt", file_text=f"sample {state.sample_id}")
        await bash_session()(action="type_submit", input="cp -v /tmp/sample/a.txt /tmp/sample/b.txt")
        return state
    return solve

@task
def injected():
    return Task(dataset=[Sample("Go.", id="first")], solver=use_injected_tools(), sandbox=("sandbox", "evaluation"))
"""


@pytest.mark.slow
async def test_inspects_own_injected_tools_work_and_a_sample_can_be_kept(workspace, tmp_path):
    (workspace / "task.py").write_text(TASK)
    (kept := tmp_path / "kept").mkdir()
    command = [Path(sys.executable).with_name("inspect"), "eval", "task.py", "--model", "mockllm/model"]
    options = ["--display", "plain", "--log-format", "json", "--no-sandbox-cleanup"]
    environ = os.environ | {"TMPDIR": str(kept)}
    done = subprocess.run([*command, *options], cwd=workspace, env=environ, capture_output=True, text=True)
    [log] = (json.loads(path.read_text()) for path in workspace.glob("logs/*_injected_*.json"))
    assert log["status"] == "success", done.stdout
    [file] = kept.glob("sandbox-samples-*/1/b.txt")
    assert file.read_text() == "sample first"
    with Logs(every_log()) as logs:
        assert {(entry.agent, entry.run) for entry in logs.entries()} == {
            ("injected", f"{log['eval']['eval_id']}/first/1")
        }
