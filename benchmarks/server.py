"""`sandbox serve` on loopback, with its default settings: a warm call, a new sandbox, and many live sandboxes."""

import subprocess
import sys
from pathlib import Path

from benchmarks import peers
from benchmarks.harness import at_most, call, each, figure, heading, process
from sandbox import connect, connect_async

SANDBOX = str(Path(sys.executable).with_name("sandbox"))
MEGABYTES_EACH = 12
AS_QUICK = 1.25
"""How much slower the last sandboxes may be than the first, since two medians never agree exactly."""


async def run(bench):
    token = process(SANDBOX, "token", "create", "bench", "--role", "agent").strip()
    url, pid = serve(bench, "served")
    client = bench.stack.enter_context(connect(url, token))
    await warm_call(bench, client, await bench.stack.enter_async_context(connect_async(url, token)))
    await first_result(bench, client)
    await many_live(bench, client, pid, token)


def serve(bench, root):
    words = [SANDBOX, "serve", "--listen", "127.0.0.1:0", "--root", bench.root / root]
    server = bench.stack.enter_context(subprocess.Popen(words, stdout=subprocess.PIPE, text=True))
    bench.stack.callback(server.terminate)
    return server.stdout.readline().split()[-1], server.pid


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


async def many_live(bench, client, pid, token):
    """The first sandboxes are those of a second, empty server, so that the first and the last can take turns."""

    def create(on, n):
        echo(box := on.create({"a.txt": b"one\n"}), n)
        return box

    for info in client.sandboxes():
        client.remove(info.id)
    count, before = bench.options.sandboxes, megabytes(pid)
    last = [create(client, n) for n in range(count)][-1]
    megabytes_each = (megabytes(pid) - before) / count
    heading(title := f"{count} live sandboxes, each with its read lane")
    figure("the server and all lanes (PSS), each", f"{megabytes_each:10.1f} MB")
    bench.judge(title, f"{MEGABYTES_EACH} MB each", ["memory"] if megabytes_each > MEGABYTES_EACH else [])

    empty, target = bench.stack.enter_context(connect(serve(bench, "empty")[0], token)), at_most(AS_QUICK, "the first")
    first, ours = each({"the first": create(empty, 0)}, echo), each({"the last": last}, echo)
    await bench.compare("A warm echo among them", first, ours, target, rounds=20, burst=10, pause=0.005, warm=20)
    first, ours = each({"the first": empty}, create), each({"the last": client}, create)
    await bench.compare("One more, and its first result", first, ours, target, rounds=15, pause=0.1)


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
