"""A warm `sandbox run 'echo hi'` as a whole process, against `python -c pass`. The target is at most 2x.

Usage: python benchmarks/service.py [ROUNDS]. It also times `codex sandbox`, if that is on PATH.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SANDBOX = str(Path(sys.executable).with_name("sandbox"))


def milliseconds(command, cwd):
    start = time.perf_counter()
    done = subprocess.run(command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    elapsed = time.perf_counter() - start
    if done.returncode or done.stdout != ("" if command[-1] == "pass" else "hi\n"):
        raise SystemExit(f"{command} failed: {done.stdout}{done.stderr}")
    return elapsed * 1000


def main(rounds=60):
    with tempfile.TemporaryDirectory() as folder:
        workspace = Path(folder, "project")
        workspace.mkdir()
        os.environ.update(XDG_STATE_HOME=f"{folder}/state", XDG_CONFIG_HOME=f"{folder}/config")
        commands = {"python -c pass": [sys.executable, "-c", "pass"]}
        if codex := shutil.which("codex"):
            commands["codex sandbox"] = [codex, "sandbox", "--", "bash", "-c", "echo hi"]
        try:
            for backend in ("bubblewrap", "docker"):
                commands[f"sandbox run, {backend}"] = command = [SANDBOX, "run", "--backend", backend, "echo hi"]
                print(f"first call, {backend}: {milliseconds(command, workspace):.0f} ms, service and lane included")
                subprocess.run([SANDBOX, "stop"], cwd=workspace, stdout=subprocess.DEVNULL, check=True)
            # Taking turns spreads the machine's noise evenly. The first rounds warm everything up.
            samples = [[milliseconds(command, workspace) for command in commands.values()] for _ in range(rounds + 3)]
        finally:
            subprocess.run([SANDBOX, "stop"], cwd=workspace, stdout=subprocess.DEVNULL, check=True)
    medians = [statistics.median(times) for times in zip(*samples[3:], strict=True)]
    for name, median in zip(commands, medians, strict=True):
        print(f"{name:<26}{median:6.1f} ms  {median / medians[0]:.2f}x")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
