import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, workspace, typed=""):
    command = [sys.executable, EXAMPLES / f"{name}.py"]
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
