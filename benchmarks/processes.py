"""Ways in that start a process for each call: a new Python program, the command line and the hook."""

import json
import os
import subprocess
import sys
import time

from benchmarks import peers
from benchmarks.harness import Target, at_most, bash, each, process, within

PYTHON = "python -c pass"
FIRST_RESULT = """
import sys
from sandbox import Sandbox
with Sandbox(sys.argv[1], backend=sys.argv[2]) as box:
    print(box.call("bash", {"command": "echo " + sys.argv[3]}).output, end="", flush=True)
"""
IMPORTS = "from sandbox import Sandbox; import docker"
ONE_MODEL = "import pydantic; pydantic.create_model('Model', number=int)(number=1)"


def hook(sandbox, workspace, n, tool, arguments, expected="allow"):
    """Ask as Claude Code does before a tool, and give the answer."""
    event = {"session_id": "s", "cwd": str(workspace), "tool_use_id": str(n), "hook_event_name": "PreToolUse"}
    event |= {"tool_name": tool, "tool_input": arguments}
    env = os.environ | {"CLAUDE_PROJECT_DIR": str(workspace)}
    answer = json.loads(sandbox("hook", "claude-code", input=json.dumps(event), env=env))["hookSpecificOutput"]
    assert expected in (None, answer["permissionDecision"]), answer
    return answer


async def cold(bench, workspace):
    ending = []

    def first_result(backend, n):
        words = [sys.executable, "-c", FIRST_RESULT, workspace, backend, str(n)]
        ending.append(subprocess.Popen(words, stdout=subprocess.PIPE))
        assert ending[-1].stdout.readline() == b"%d\n" % n

    def settle():
        while ending:
            ending.pop().communicate()
        time.sleep(0.1)

    bench.stack.callback(settle)
    docker = peers.Docker(bench)
    python = {PYTHON: lambda _: process(sys.executable, "-c", "pass")}
    python["one pydantic model"] = lambda _: process(sys.executable, "-c", ONE_MODEL)
    cold_run = {"docker run": lambda n: docker.cold_run(f"echo {n}")}
    cold_run["the imports"] = lambda _: process(sys.executable, "-c", IMPORTS)
    sum_of_both = Target("1.5x docker run + the imports", lambda ms: 1.5 * ms["docker run"] + ms["the imports"])
    for backend in bench.backends:
        others, target = (cold_run, sum_of_both) if backend == "docker" else (python, within(300))
        ours = each({backend: backend}, first_result)
        await bench.compare(
            "From a new Python process to the first result", others, ours, target, rounds=7, before=settle
        )


async def run(bench):
    workspace = bench.workspace({"README": "text\n"})
    await cold(bench, workspace)
    sandbox, codex = bench.command_line(workspace), peers.codex(workspace)
    python = {PYTHON: lambda _: process(sys.executable, "-c", "pass")}
    backends = {name: name for name in bench.backends}
    ours = each(backends, lambda name, n: sandbox("run", "--backend", name, f"echo {n}", expect=f"{n}\n"))
    await bench.compare("sandbox run, starting its service", {}, ours, rounds=2, warm=0, before=lambda: sandbox("stop"))
    others = python | {"codex sandbox": lambda n: codex(f"echo {n}")}
    await bench.compare("sandbox run, warm", others, ours, at_most(2, PYTHON), at_most(0.5, "codex sandbox"), rounds=40)

    rewritten = []

    def allow(n):
        rewritten.append(hook(sandbox, workspace, n, "Bash", {"command": f"echo {n}"})["updatedInput"]["command"])

    ours = {
        "allow a command": allow,
        "run the rewritten command": lambda _: int(bash(rewritten.pop(), workspace)),
        "deny a command": lambda n: hook(sandbox, workspace, n, "Bash", {"command": f"sudo ls {n}"}, "deny"),
        "allow a read": lambda n: hook(sandbox, workspace, n, "Read", {"file_path": f"{workspace}/README"}),
    }
    await bench.compare("sandbox hook, warm", python, ours, at_most(2, PYTHON), rounds=30)
