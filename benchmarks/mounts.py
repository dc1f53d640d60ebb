"""What guarding a workspace costs: the first plan, and the check before each call. Starts no container."""

import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from sandbox import trees
from sandbox.isolation.guard import Guard
from sandbox.model import Lane
from sandbox.policy import PolicySource

FILES_PER_FOLDER = 20
WORKSPACES = {
    "2,000 files": {"src": 2_000},
    "2,000 files and 100,000 in node_modules": {"src": 2_000, "node_modules": 100_000},
    "100,000 files": {"src": 100_000},
}


def fill(workspace, parts):
    for top, count in parts.items():
        for number in range(count // FILES_PER_FOLDER):
            folder = workspace / top / f"package{number // 10}" / f"part{number % 10}"
            folder.mkdir(parents=True)
            for name in range(FILES_PER_FOLDER):
                os.mknod(folder / f"module{name}.js")
    (workspace / ".env").write_text("KEY=marker\n")
    subprocess.run("git init -q && git add src/package0", shell=True, cwd=workspace, check=True)


def median(action, times, before=lambda: None):
    spans = []
    for _ in range(times):
        before()
        start = time.perf_counter()
        action()
        spans.append(time.perf_counter() - start)
    return statistics.median(spans)


def measure(root, parts):
    workspace = root / "project"
    fill(workspace, parts)
    policy = PolicySource(workspace).current()
    guards = []

    def new_guard():
        if guards:
            guards.pop().close()
        guards.append(Guard(str(workspace), policy, Path(tempfile.mkdtemp(dir=root))))

    def check():
        guards[0].plan(Lane.READ)

    def observed():
        with guards[0].observe():
            guards[0].plan(Lane.WRITE)

    def edit():
        (workspace / "src/next").write_text("text")
        (workspace / "src/next").replace(workspace / "src/edited.js")

    spans = median(check, 5, new_guard), median(check, 2000), median(check, 200, edit), median(observed, 2000)
    guards[0].close()
    return spans


def main():
    print(f"{'workspace':42}{'first plan':>12}{'no change':>12}{'one edit':>12}{'write call':>12}")
    for name, parts in WORKSPACES.items():
        root = Path(tempfile.mkdtemp()).resolve()
        os.environ["XDG_STATE_HOME"] = str(root / "state")
        try:
            first, *checks = measure(root, parts)
        finally:
            trees.remove(root)
        print(f"{name:42}{first * 1e3:9.0f} ms" + "".join(f"{span * 1e6:9.0f} µs" for span in checks))


if __name__ == "__main__":
    main()
