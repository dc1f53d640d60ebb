"""What the history costs: a checkpoint beside a shadow repository, saving for undo, a rewind, and the store's size."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

from benchmarks.harness import SOURCE, at_most, call, each, figure, heading, milliseconds, process
from sandbox import places
from sandbox.fs import nofollow

POLICY = "allow: [{bash: sed}, {bash: rm}, {edit: '**'}]\nundo: {size: 32MiB}"
CAP = 32 << 20
GIT = ("git", "-c", "user.name=bench", "-c", "user.email=bench@example.com", "-c", "gc.auto=0")
FILE = "package_0/module_0/file_0.py"
CHANGES = {"1 file": f"sed -i s/value/other/ {FILE}", "1,000 files": "rm -r package_0"}


def store_of(tree):
    return places.workspace_state_dir(str(tree)) / "changes"


async def first_checkpoint(bench, tree, where):
    def first_read(marked):
        with bench.boxes(tree)[bench.backends[0]] as box, ThreadPoolExecutor(1) as beside:
            began = time.perf_counter()
            marking = beside.submit(box.checkpoint) if marked else None
            call(box, "read_file", path=FILE)
            times.setdefault(marked, []).append(1000 * (time.perf_counter() - began))
            assert marking is None or marking.result()

    times = {}
    for marked in (False, True) * 3:
        first_read(marked)
    heading(f"A new sandbox's first read, {where}")
    figure("alone", f"{min(times[False]):10.1f} ms")
    figure("beside a first checkpoint", f"{min(times[True]):10.1f} ms")
    copies = [path for path in store_of(tree).rglob("*") if path.is_file() and path.parent.name != "checkpoints"]
    bench.judge(f"First checkpoint, {where}", "copies nothing", [str(path) for path in copies])


async def checkpoints(bench, tree, boxes, where):
    shadow = (*GIT, f"--git-dir={bench.root}/shadow-{tree.name}", f"--work-tree={tree}")

    def commit(_):
        process(*shadow, "add", "-A")
        process(*shadow, "commit", "-qm", "checkpoint")

    process(*shadow, "init", "-q")
    commit(0)
    editors = cycle(boxes.values())

    def edit():
        call(next(editors), "bash", command=f"sed -i '1i # {time.time_ns()}' {FILE}")

    ours = each(boxes, lambda box, _: box.checkpoint())
    title, target = f"A checkpoint after one edit, {where}", at_most(0.2, "shadow repository")
    await bench.compare(title, {"shadow repository": commit}, ours, target, rounds=5, before=edit)


async def allowed_commands(bench, backend, box, where):
    """Nothing is saved for a file in /tmp, so that is what the command costs without undo."""
    call(box, "bash", "write", command=f"cp {FILE} /tmp/file.py", direct=True)
    plain = {"in /tmp": lambda n: call(box, "bash", "write", command=f"sed -i '1i # {n}' /tmp/file.py", direct=True)}
    saved = {"in the workspace": lambda n: call(box, "bash", "write", command=f"sed -i '1i # {n}' {FILE}")}
    title = f"An allowed `sed -i`, {backend}, {where}"
    await bench.compare(title, plain, saved, at_most(1, "in /tmp", plus=15), rounds=20, pause=0.02)


async def rewinds(box, backend, where):
    heading(f"An allowed command, then a rewind, {backend}, {where}")
    for label, command in CHANGES.items():
        mark = box.checkpoint()
        ran = await milliseconds(lambda _, command=command: call(box, "bash", "write", command=command))
        results = []
        took = await milliseconds(lambda _, mark=mark, results=results: results.append(box.rewind(mark.id)))
        assert results[0].applied and not box.diff(since=mark.id), results
        figure(label, f"{ran:10.1f} ms   rewind {took:8.1f} ms")


def cap(bench):
    tree = bench.workspace({"source.py": SOURCE})
    box, largest = bench.boxes(tree, bench.policy(POLICY))[bench.backends[0]], 0
    for _ in range(24):
        (tree / "data").write_bytes(os.urandom(4 << 20))
        call(box, "bash", "write", command="rm data")
        largest = max(largest, nofollow.usage(store_of(tree)))
    heading("Deleting 96 MiB under an `undo.size` of 32 MiB")
    figure("the store at its largest", f"{largest / (1 << 20):10.1f} MiB")
    bench.judge("The store", "within its cap", ["the store"] * (largest > CAP))


async def run(bench):
    for count in bench.options.trees:
        tree, where = bench.tree(count), f"{count:,} files"
        process(*GIT, "add", "-A", cwd=tree)
        process(*GIT, "commit", "-qm", "all", cwd=tree)
        nofollow.remove(store_of(tree))
        await first_checkpoint(bench, tree, where)
        boxes = bench.boxes(tree, bench.policy(POLICY), approver=lambda request: True)
        await checkpoints(bench, tree, boxes, where)
        for backend, box in boxes.items():
            await allowed_commands(bench, backend, box, where)
            await rewinds(box, backend, where)
            box.close()
    cap(bench)
