"""Lanes under load and at rest: batches, a flood of output, real work, and nothing at all."""

import os
import shutil
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from benchmarks.harness import SOURCE, at_most, bash, call, each, figure, heading, within
from sandbox.runner.capture import FOLDER

PROJECT = Path(__file__).parents[1]
FLOOD = "head -c 100000000 /dev/zero"
SUITE = f"{sys.executable} -m pytest -q -p no:cacheprovider tests/policy/test_judge_bash.py -k 'not ssh'"
BUILD = "make -sB -j2 -C c"
MAKEFILE = "all: $(patsubst %.c,%.o,$(wildcard *.c))\nCFLAGS = -O2\n"
UNIT = "#include <stdio.h>\n#include <stdlib.h>\n" + "".join(
    f'int f{n}(int x) {{ for (int i = 0; i < x; i++) printf("%d", rand() % (i + {n + 1})); return x; }}\n'
    for n in range(20)
)


def batch(box, commands):
    assert all(result.status == "ok" for result in box.call_many(("bash", {"command": text}) for text in commands))


def side_by_side(commands, workspace):
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda command: bash(command, workspace), commands))


def core_ticks():
    """How long all cores have been busy, and how long idle."""
    user, nice, system, idle, wait, *rest = map(int, Path("/proc/stat").read_text().split()[1:8])
    return user + nice + system + sum(rest), idle + wait


async def batches(bench, workspace, boxes):
    def searches(n):
        return [f"grep -c 'value + {n}{m}' a.py | cat" for m in range(100)]

    def sleeps(n):
        return [f"sleep 0.2 # {n}"] * 16

    for title, commands, targets in (("100 searches", searches, ()), ("16 x sleep 0.2", sleeps, [within(300)])):
        bare = {"bare bash, 16 threads": lambda n, commands=commands: side_by_side(commands(n), workspace)}
        ours = each(boxes, lambda box, n, commands=commands: batch(box, commands(n)))
        await bench.compare(f"One batch of {title}", bare, ours, *targets, rounds=7)
    heading("Cores kept busy by batches of 100")
    for name, box in boxes.items():
        before = core_ticks()
        for n in range(5):
            batch(box, searches(n))
        busy, idle = (now - then for now, then in zip(core_ticks(), before, strict=True))
        figure(name, f"{os.cpu_count() * busy / (busy + idle):10.2f} of {os.cpu_count()}")


async def flood(bench, boxes):
    saved = bench.workspace()

    def clear():
        """Every run then writes to pages that were just freed. In a virtual machine, new ones cost five times more."""
        (saved / "flood").unlink(missing_ok=True)
        for box in boxes.values():
            call(box, "bash", command=f"rm -rf {FOLDER}")

    others = {
        "bare pipe, to cat": lambda _: bash(f"{FLOOD} | cat >/dev/null"),
        "bare pipe, to cat, to a file": lambda _: bash(f"{FLOOD} | cat >flood", saved),
        "bare pipe, to subprocess.run": lambda _: bash(FLOOD),
    }
    ours = each(boxes, lambda box, _: call(box, "bash", command=FLOOD))
    targets = at_most(2, "bare pipe, to cat"), at_most(1, "bare pipe, to cat, to a file")
    await bench.compare("100 MB of output", others, ours, *targets, rounds=5, burst=5, before=clear)
    tracemalloc.start()
    for rival in ours.values():
        rival(0)
    figure("most memory that the host took meanwhile", f"{tracemalloc.get_traced_memory()[1] / 1e6:10.2f} MB")
    tracemalloc.stop()


def work(box, lane, command, _):
    call(box, "bash", lane, command=command, direct=lane == "write")


async def real_work(bench):
    workspace = bench.workspace({"c/Makefile": MAKEFILE} | {f"c/unit{n}.c": UNIT for n in range(20)})
    for name in ("sandbox", "policies", "tests"):
        shutil.copytree(PROJECT / name, workspace / name)
    shutil.copy(PROJECT / "pyproject.toml", workspace)
    boxes = bench.boxes(workspace, approver=lambda _: True)
    for title, command, lanes in (("A test suite", SUITE, ("write", "preview")), ("A C build", BUILD, ("write",))):
        outside = {"outside": lambda _, command=command: bash(command, workspace)}
        ours = {
            f"{name}, {lane} lane": partial(work, box, lane, command) for name, box in boxes.items() for lane in lanes
        }
        await bench.compare(title, outside, ours, at_most(1.05, "outside"), rounds=5, pause=0.3)


def idle(bench, boxes):
    heading("An idle lane: the memory of its processes, and their CPU time in a second")
    missed = []
    for name, box in boxes.items():
        namespace = call(box, "bash", "read", command="readlink /proc/self/ns/pid").stdout.strip()
        time.sleep(0.2)
        members = []
        for link in Path("/proc").glob("[0-9]*/ns/pid"):
            with suppress(OSError):
                members += [link.parents[1]] * (os.readlink(link) == namespace)
        before = nanoseconds(members)
        time.sleep(1)
        spent = nanoseconds(members) - before
        memory = sum(int((one / "smaps_rollup").read_text().split("Pss:")[1].split()[0]) for one in members) / 1000
        figure(name, f"{memory:10.1f} MB   {spent} ns")
        missed += [name] * (not members or memory >= 15 or spent > 0)
    bench.judge("An idle lane", "under 15 MB, and no CPU", missed)


def nanoseconds(members):
    return sum(int((one / "schedstat").read_text().split()[0]) for one in members)


async def run(bench):
    workspace = bench.workspace({"a.py": SOURCE})
    boxes = bench.boxes(workspace)
    await batches(bench, workspace, boxes)
    await flood(bench, boxes)
    idle(bench, boxes)
    await real_work(bench)
