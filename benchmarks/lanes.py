"""What a lane costs, below the pipeline: python benchmarks/lanes.py [BACKEND ...]

Each figure is taken in turns with its baseline, so the ratios hold on a busy machine.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median

from sandbox.isolation.lanes import Lanes
from sandbox.model import Lane
from sandbox.policy import PolicySource
from sandbox.tools.runner import Process

FIRST_RESULT = "import sys; from sandbox import Sandbox; Sandbox(*sys.argv[1:2], backend=sys.argv[2]).call('bash', {'command': 'echo hi'})"  # noqa: E501


def timed(action, count=1, pause=0.0):
    seconds = []
    for number in range(count):
        if pause:
            time.sleep(pause)
        began = time.perf_counter()
        action(number)
        seconds.append(time.perf_counter() - began)
    return seconds


def compare(title, ours, bare, rounds, count=1, pause=0.0):
    mine, theirs = [], []
    for _ in range(rounds):
        mine += timed(ours, count, pause)
        theirs += timed(bare, count, pause)
    print(f"  {title:<32}{median(mine) * 1e3:8.2f} ms  {median(mine) / median(theirs):.2f}x bare")


def bash(command):
    subprocess.run(["bash", "-c", command], capture_output=True, check=True)


def idle(lanes):
    """Proportional memory of the read lane's processes, and the CPU ticks that they take in a second."""
    with lanes.visit(Lane.READ) as visit:
        namespace = visit.run(Process("readlink /proc/self/ns/pid", "/", 5)).stdout.head.decode().strip()
    time.sleep(0.2)
    folders = [link.parents[1] for link in Path("/proc").glob("[0-9]*/ns/pid") if readlink(link) == namespace]

    def ticks():
        return sum(sum(map(int, (each / "stat").read_text().rpartition(")")[2].split()[11:13])) for each in folders)

    before = ticks()
    time.sleep(1)
    memory = sum(int((each / "smaps_rollup").read_text().split("Pss:")[1].split()[0]) for each in folders)
    print(f"  {'idle lane':<32}{memory / 1024:8.2f} MB  {ticks() - before} CPU ticks in a second")


def readlink(link):
    try:
        return os.readlink(link)
    except OSError:
        return None


def measure(backend, workspace):
    with closing(Lanes(workspace, PolicySource(workspace).current(), backend)) as lanes:

        def run(command):
            with lanes.visit(Lane.READ) as visit:
                assert visit.run(Process(command, workspace, 60)).exit_code == 0

        def sixteen(action):
            with ThreadPoolExecutor(16) as pool:
                list(pool.map(action, ["sleep 0.2"] * 16))

        print(backend)
        run("true")
        idle(lanes)
        compare("echo, back to back", lambda n: run(f"echo {n}"), lambda n: bash(f"echo {n}"), 10, 40)
        compare("echo, 5 ms apart", lambda n: run(f"echo {n}"), lambda n: bash(f"echo {n}"), 10, 10, 0.005)
        compare("ls, back to back", lambda _: run("ls"), lambda _: bash("ls"), 10, 20)
        compare("16 times sleep 0.2", lambda _: sixteen(run), lambda _: sixteen(bash), 3)
        flood = "head -c 100000000 /dev/zero"
        compare("100 MB (bare: read by Python)", lambda _: run(flood), lambda _: bash(flood), 3)
        compare("100 MB (bare: | cat)", lambda _: run(flood), lambda _: bash(f"{flood} | cat >/dev/null"), 5)
        plan = lanes.guard.plan(Lane.READ)
        started = []
        print(
            f"  {'start of a lane':<32}{median(timed(lambda _: started.append(lanes.launch(plan)), 5)) * 1e3:8.2f} ms"
        )
        for lane in started:
            lane.close()
    first = timed(lambda _: subprocess.run([sys.executable, "-c", FIRST_RESULT, workspace, backend], check=True), 3)
    print(f"  {'new process, one call, exit':<32}{median(first) * 1e3:8.2f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        os.environ["XDG_STATE_HOME"] = f"{root}/state"
        os.mkdir(f"{root}/project")
        for name in sys.argv[1:] or ("bubblewrap", "docker"):
            measure(name, os.path.realpath(f"{root}/project"))
