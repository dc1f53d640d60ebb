import os
import subprocess
import sys
from pathlib import Path

import pytest

from sandbox.integrations.scripted import ScriptedModel, ToolCall

EXAMPLES = Path(__file__).parents[2] / "examples"
ONLY_LOOPBACK = """
import os, runpy, sys

def guard(event, args):
    if event == "socket.getaddrinfo" and args[0] not in ("127.0.0.1", b"127.0.0.1"):
        print("The example looked up", args[0], file=sys.stderr, flush=True)
        os._exit(1)

sys.addaudithook(guard)
sys.path.insert(0, sys.argv.pop(1))
runpy.run_module(sys.argv.pop(), run_name="__main__")
"""


def run(name, workspace, typed=""):
    command = [sys.executable, "-c", ONLY_LOOPBACK, EXAMPLES, name]
    done = subprocess.run(command, input=typed, capture_output=True, text=True, cwd=workspace)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", ["with_openai_agents", "with_pydantic_ai", "with_deepagents"])
@pytest.mark.slow
def test_an_agent_shows_the_diff_once_and_then_reads_what_was_approved(name, workspace):
    prompt, answer = run(name, workspace, "y\n").split("Approve? [y/N] ")
    assert "+Hello, world" in prompt
    assert answer.startswith("The last tool said:") and "Hello, world" in answer


@pytest.mark.slow
def test_inspect_finds_the_provider_by_its_entry_point_and_scores_each_sample(workspace):
    assert run("inspect_task", workspace) == "accuracy: 1.0\n"


def agent(*args, cwd):
    environ = {name: value for name, value in os.environ.items() if name in ("PATH", "HOME") or name[:4] == "XDG_"}
    environ |= {name: value for name, value in os.environ.items() if name.startswith("DOCKER_")}
    return subprocess.run(
        [sys.executable, EXAMPLES / "agent.py", *args], cwd=cwd, env=environ, capture_output=True, text=True
    )


def test_the_offline_demo_reads_calculates_is_denied_and_is_approved(workspace):
    done = agent(cwd=workspace)
    outcomes = [line.partition(" -> ")[2] for line in done.stdout.splitlines() if " -> " in line]
    assert (done.returncode, done.stderr) == (0, "")
    assert [outcome.partition(":")[0] for outcome in outcomes] == ["ok"] * 4 + ["denied", "ok", "ok"]
    assert (outcomes[3], outcomes[-1]) == ("ok: 17.0", "ok: 17\\n")
    assert done.stdout.count("(the demo says yes)") == 1
    assert list(workspace.iterdir()) == []


def test_given_an_endpoint_it_works_in_this_folder(workspace):
    mistakes = [
        ToolCall("get_weather", {"city": "Atlantis"}),
        ToolCall("calculator", '{"operation":"divide","a":1,"b":0}'),
    ]
    with ScriptedModel([mistakes, ToolCall("write_file", {"path": "a.txt", "content": "a"}), "Done."]) as model:
        done = agent("--model", "mine", "--base-url", model.openai_url, "--yes", "Do it.", cwd=workspace)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "Done.")
    assert (model.requests[0]["model"], model.requests[0]["messages"][1]["content"]) == ("mine", "Do it.")
    assert "no station in Atlantis" in model.results[0] and "b is 0" in model.results[1]
    assert (workspace / "a.txt").read_text() == "a"
