import os
import subprocess
import sys
from pathlib import Path

from sandbox.integrations.scripted import ScriptedModel, ToolCall

AGENT = Path(__file__).parents[2] / "examples" / "agent.py"


def agent(*args, cwd):
    environ = {name: value for name, value in os.environ.items() if name in ("PATH", "HOME") or name[:4] == "XDG_"}
    environ |= {name: value for name, value in os.environ.items() if name.startswith("DOCKER_")}
    return subprocess.run([sys.executable, AGENT, *args], cwd=cwd, env=environ, capture_output=True, text=True)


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
