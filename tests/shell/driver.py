"""Runs inside the sandbox: gives each script in scripts.json to real bash, and writes what happened to results.json."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

TOOLS = "bash cat env timeout nice nohup xargs sort uniq shuf sed awk find tar gzip rm sh"
STUB = """#!/bin/sh
printf '%s\\0' {name} "$@" > "{logs}/$$"
exit {status}
"""
FILES = {"f1.txt": "b\na\n", "f2.txt": "f1.txt\n", "-omade": "a\n"}


def snapshot(folder):
    return {path.name: (path.stat().st_ino, path.read_bytes()) for path in folder.iterdir()}


def run(script, root):
    folder, logs = root / "folder", root / "logs"
    for path in (folder, logs):
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir()
    for name, content in FILES.items():
        (folder / name).write_text(content)
    before = snapshot(folder)
    process = subprocess.Popen(
        [root / "bin/bash", "-c", "--", script],
        cwd=folder,
        env={"PATH": str(root / "bin"), "HOME": "/nowhere", "LC_ALL": "C.UTF-8"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.communicate(timeout=20)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    calls = [log.read_bytes().decode(errors="replace").split("\0")[:-1] for log in logs.iterdir()]
    return {"calls": [call for call in calls if call], "changed": not folder.exists() or snapshot(folder) != before}


def main():
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        (root / "bin").mkdir()
        for tool in TOOLS.split():
            (root / "bin" / tool).symlink_to(shutil.which(tool))
        for stub, status in (("yep", 0), ("nope", 1), ("other", 0)):
            (root / "bin" / stub).write_text(STUB.format(name=stub, logs=root / "logs", status=status))
            (root / "bin" / stub).chmod(0o755)
        results = [run(script, root) for script in json.loads(Path("scripts.json").read_text())]
    Path("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
