"""A warm call and a preview on each platform that `scripts/platform` can set up. It needs root on Debian 12."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

from benchmarks.harness import call, figure, heading, private_folder
from sandbox import Sandbox
from sandbox.fs.polling import FolderPoller

ROOT = Path(__file__).parents[1]
PLATFORMS = {"old-bubblewrap": "bubblewrap", "rootless-docker": "docker", "podman": "docker", "gvisor": "docker"}
RUNS = {"read": ("echo {}", 100, 0.03), "preview": ("echo {} > file", 5, 2.0)}
"""For each lane, the command, how often it runs, and the seconds between runs."""


def medians(backend):
    found = {}
    with private_folder() as root, Sandbox(tempfile.mkdtemp(dir=root), "accept-edits", backend=backend) as box:
        for lane, (command, count, pause) in RUNS.items():
            times = []
            for number in range(count + 1):
                time.sleep(pause)
                began = time.perf_counter()
                call(box, "bash", lane, command=command.format(number))
                times.append((time.perf_counter() - began) * 1000)
            found[lane] = statistics.median(times[1:])
    return found


async def run(bench):
    heading("Median of a warm echo, and of a preview that is applied")
    here = {backend: ([], backend) for backend in bench.options.backends}
    elsewhere = {name: ([ROOT / "scripts/platform", name], backend) for name, backend in PLATFORMS.items()}
    for name, (prefix, backend) in (here | elsewhere).items():
        found = json.loads(subprocess.check_output([*prefix, sys.executable, "-m", __name__, backend], cwd=ROOT))
        figure(name, f"{found['read']:10.1f} ms   preview {found['preview']:8.1f} ms")
    heading("One look through the workspace, as a call on macOS makes them, but on this machine")
    for count in bench.options.trees:
        poller = FolderPoller()
        for folder, _, _ in os.walk(bench.tree(count)):
            poller.watch(folder)
        figure(f"{count:,} files", f"{statistics.median(timeit.repeat(poller.pending, number=1)) * 1000:10.1f} ms")


if __name__ == "__main__":
    print(json.dumps(medians(sys.argv[1])))
