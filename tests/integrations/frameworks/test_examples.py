import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"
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
def test_an_agent_shows_the_diff_once_and_then_reads_what_was_approved(name, workspace):
    prompt, answer = run(name, workspace, "y\n").split("Approve? [y/N] ")
    assert "+Hello, world" in prompt
    assert answer.startswith("The last tool said:") and "Hello, world" in answer


def test_inspect_finds_the_provider_by_its_entry_point_and_scores_each_sample(workspace):
    assert run("inspect_task", workspace) == "accuracy: 1.0\n"
