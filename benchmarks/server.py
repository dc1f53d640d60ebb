"""`sandbox serve` on loopback, with its default settings: a warm call, a new sandbox, and many live sandboxes."""

import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks import peers
from benchmarks.harness import at_most, call, figure, heading, milliseconds, process
from sandbox import connect, connect_async

MEGABYTES_EACH = 12
AS_QUICK = 1.25
"""How much slower the last sandboxes may be than the first, since two medians never agree exactly."""


async def run(bench):
    sandbox = str(Path(sys.executable).with_name("sandbox"))
    token = process(sandbox, "token", "create", "bench", "--role", "agent").strip()
    words = [sandbox, "serve", "--listen", "127.0.0.1:0", "--root", bench.root / "served"]
    server = bench.stack.enter_context(subprocess.Popen(words, stdout=subprocess.PIPE, text=True))
    bench.stack.callback(server.terminate)
    url = server.stdout.readline().split()[-1]
    client = bench.stack.enter_context(connect(url, token))
    await warm_call(bench, client, await bench.stack.enter_async_context(connect_async(url, token)))
    await first_result(bench, client)
    await many_live(bench, client, server.pid)


def echo(box, n):
    assert call(box, "bash", command=f"echo {n}").stdout == f"{n}\n"


async def warm_call(bench, client, async_client):
    execute, box, async_box = await peers.swe_rex(bench), client.create(), await async_client.create()

    async def theirs(n):
        assert await execute(f"echo {n}") == f"{n}\n"

    async def awaited(n):
        assert (await async_box.call("bash", {"command": f"echo {n}"})).stdout == f"{n}\n"

    ours = {"connect": lambda n: echo(box, n), "connect_async": awaited}
    targets = at_most(1, "SWE-ReX"), at_most(0.5, "SWE-ReX")
    await bench.compare("A warm echo", {"SWE-ReX": theirs}, ours, *targets, rounds=40, burst=10, pause=0.005, warm=20)


async def first_result(bench, client):
    docker = peers.Docker(bench)

    def theirs(n):
        assert docker.cold_run(f"echo {n}") == f"{n}\n"

    def ours(policy):
        return lambda n: echo(client.create({"a.txt": b"one\n"}, policy=policy), n)

    title, others = "A new sandbox and its first result", {"docker run": theirs}
    target = at_most(1 / 8, "docker run")
    await bench.compare(title, others, {"create": ours(None)}, target, rounds=15, pause=0.1)
    await bench.compare(f"{title}, with no spare", others, {"create": ours("read-only")}, rounds=10, pause=0.1)


async def many_live(bench, client, pid):
    for info in client.sandboxes():
        client.remove(info.id)
    count, boxes, before = bench.options.sandboxes, [], megabytes(pid)
    some = max(5, count // 10)

    def create(n):
        boxes.append(client.create({"a.txt": b"one\n"}))
        echo(boxes[-1], n)

    async def warm(sample):
        return statistics.median([await milliseconds(lambda n, box=box: echo(box, n)) for box in sample * 5])

    created = [await milliseconds(create) for _ in range(some)]
    warm_at_first = await warm(boxes)
    created += [await milliseconds(create) for _ in range(count - some)]
    timings = {
        "create and first result, back to back": [
            statistics.median(created[:some]),
            statistics.median(created[-some:]),
        ],
        "a warm echo": [warm_at_first, await warm(boxes[-some:])],
    }
    each = (megabytes(pid) - before) / count
    heading(title := f"{count} live sandboxes, each with its read lane")
    figure("the server and all lanes (PSS), each", f"{each:10.1f} MB")
    for label, (first, last) in timings.items():
        figure(label, f"{first:10.2f} ms for the first {some}, {last:.2f} ms for the last")
    bench.judge(title, f"{MEGABYTES_EACH} MB each", ["memory"] if each > MEGABYTES_EACH else [])
    slower = [label for label, (first, last) in timings.items() if last > AS_QUICK * first]
    bench.judge(title, f"the last within {AS_QUICK}x of the first", slower)


def megabytes(pid):
    """The memory of a process and of all below it. A page that several share is divided among them."""
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        children = [
            child for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()
        ]
    except (FileNotFoundError, ProcessLookupError):
        return megabytes(pid) if Path(f"/proc/{pid}/exe").exists() else 0  # One of its threads may have ended.
    kibibytes = sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
    return kibibytes * 1024 / 1e6 + sum(map(megabytes, children))
