"""A warm `sandbox hook` as a whole process, against `python -c pass`. The target is at most 2x.

Usage: python benchmarks/hooks.py [ROUNDS]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

SANDBOX = str(Path(sys.executable).with_name("sandbox"))
BASELINE = "python -c pass"


def one_round(number, workspace, times):
    def timed(name, command, event=None):
        text = json.dumps(event) if event else ""
        start = time.perf_counter()
        done = subprocess.run(command, cwd=workspace, input=text, capture_output=True, text=True, check=True)
        times[name].append((time.perf_counter() - start) * 1000)
        return done.stdout

    def hook(name, tool, arguments, expected):
        event = {"session_id": "s", "cwd": workspace, "tool_use_id": f"{number} {name}", "tool_name": tool}
        event |= {"hook_event_name": "PreToolUse", "tool_input": arguments}
        answer = json.loads(timed(name, [SANDBOX, "hook", "claude-code"], event))["hookSpecificOutput"]
        if answer["permissionDecision"] != expected:
            raise SystemExit(f"{name}: {answer}")
        return event | {"hook_event_name": "PostToolUse"}, answer

    timed(BASELINE, [sys.executable, "-c", "pass"])
    _, answer = hook("hook: allow a command", "Bash", {"command": "echo hi"}, "allow")
    if timed("the rewritten command", ["bash", "-c", answer["updatedInput"]["command"]]) != "hi\n":
        raise SystemExit("The rewritten command printed something else.")
    hook("hook: deny a command", "Bash", {"command": "sudo ls"}, "deny")
    after, _ = hook("hook: allow a read", "Read", {"file_path": f"{workspace}/README"}, "allow")
    timed("hook: after the tool", [SANDBOX, "hook", "claude-code"], after)


def main(rounds=60):
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        workspace = os.path.realpath(f"{folder}/project")
        os.mkdir(workspace)
        Path(workspace, "README").touch()
        os.environ.update(XDG_STATE_HOME=f"{folder}/state", XDG_CONFIG_HOME=f"{folder}/config")
        os.environ.update(CLAUDE_PROJECT_DIR=workspace, CLAUDE_CONFIG_DIR=f"{folder}/claude")
        try:
            for number in range(rounds + 3):
                one_round(number, workspace, times)
        finally:
            subprocess.run([SANDBOX, "stop"], cwd=workspace, stdout=subprocess.DEVNULL, check=True)
    medians = {name: statistics.median(samples[3:]) for name, samples in times.items()}
    for name, median in medians.items():
        print(f"{name:<26}{median:6.1f} ms  {median / medians[BASELINE]:.2f}x   first: {times[name][0]:.0f} ms")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
