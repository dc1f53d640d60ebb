"""Warm bash, through the Python API and MCP, beside every peer."""

import asyncio
import inspect
import os
import sys

from benchmarks import peers
from benchmarks.harness import SOURCE, Target, at_most, bash, call, each
from sandbox import AsyncSandbox

BARE = "bare bash"
PAUSE = 0.005
"""Seconds between calls. No agent calls sooner."""
READS = (
    "ls -l src | head -{n}",
    "grep -c 'value + {n}' src/a.py || true",
    "sed -n 1,{n}p src/a.py",
    "git status -s {n}",
)


async def echo(run, n):
    printed = run(f"echo {n}")
    printed = await printed if inspect.isawaitable(printed) else printed
    assert printed.strip() == str(n), printed


def through_api(boxes, lane):
    return {name: lambda text, box=box: call(box, "bash", lane, command=text).stdout for name, box in boxes.items()}


async def through_async_api(bench, workspace, backend):
    box = await bench.stack.enter_async_context(AsyncSandbox(workspace, backend=backend))

    async def run(command):
        return (await box.call("bash", {"command": command})).stdout

    return run


async def through_mcp(bench, workspace, *words):
    client = await peers.mcp_client(bench, workspace, *words)

    async def run(command):
        return (await client.call_tool("bash", {"command": command})).content[0].text

    return run


async def run(bench):
    workspace = bench.workspace({"src/a.py": SOURCE})
    docker = peers.Docker(bench)
    bare = {BARE: lambda command: bash(command, workspace).decode()}
    quick = {"SWE-ReX execute": await peers.swe_rex(bench), "sandlock": peers.sandlock()}
    slow = {"docker exec_run": docker.exec_run(), "llm-sandbox": docker.llm_sandbox()}
    slow |= {"codex sandbox": peers.codex(workspace)}
    ours = through_api(bench.boxes(workspace), "read")
    half = Target("half the fastest peer", lambda medians: min(medians[name] for name in quick) / 2)
    targets = at_most(1.25, BARE), half

    await bench.compare(
        "echo, every peer", each(bare | quick | slow, echo), each(ours, echo), rounds=5, burst=8, pause=PAUSE
    )
    others = each(bare | quick, echo)
    await bench.compare("echo, 5 ms apart", others, each(ours, echo), *targets, rounds=15, burst=10, pause=PAUSE)

    await starts(bench, workspace)

    def read(run, n):
        return run(READS[n % len(READS)].format(n=n))

    title = "ls, grep, sed and git status, 5 ms apart"
    await bench.compare(title, each(bare, read), each(ours, read), targets[0], rounds=10, burst=20, pause=PAUSE)

    awaited = {name: await through_async_api(bench, workspace, name) for name in bench.backends}
    threaded = {"bare bash, asyncio.to_thread": lambda command: asyncio.to_thread(bare[BARE], command)}
    await bench.compare(
        "echo, AsyncSandbox", each(bare | threaded, echo), each(awaited, echo), rounds=12, burst=10, pause=PAUSE
    )
    await write_lane(bench, workspace)

    servers = {name: await through_mcp(bench, workspace, "sandbox", "mcp", "--backend", name) for name in ours}
    empty = await through_mcp(bench, workspace, sys.executable, "-c", peers.EMPTY_MCP_SERVER)
    others = each({"empty tool": empty, "docker exec_run": slow["docker exec_run"]} | bare, echo)
    targets = at_most(1, "empty tool", plus=2), at_most(0.5, "docker exec_run")
    await bench.compare(
        "echo, MCP on stdio", others, each(servers, echo), *targets, rounds=6, burst=20, warm=5, pause=PAUSE
    )


async def starts(bench, workspace):
    """What the container itself adds to each program, with nothing of ours between them."""
    loop = "for i in {1..200}; do bash -c 'echo %d' >/dev/null; done"
    inside = each(through_api(bench.boxes(workspace), "read"), lambda run, n: run(loop % n))
    await bench.compare("200 starts of bash, in one call", {BARE: lambda n: bash(loop % n)}, inside, rounds=9)


async def write_lane(bench, workspace):
    boxes = bench.boxes(workspace, bench.policy("allow: [{bash: touch}]"))
    journal = bench.stack.enter_context(open(bench.root / "journal", "wb", buffering=0))  # noqa: SIM115

    def touch(n):
        bash(f"touch -d @{n} src/a.py", workspace)

    def flushed(n):
        journal.write(bytes(4096))
        os.fsync(journal)
        touch(n)

    await bench.compare(
        "touch, allowed by a rule, in the write lane",
        {BARE: touch, "one fsync, then bare bash": flushed},
        each(through_api(boxes, "write"), lambda run, n: run(f"touch -d @{n} src/a.py")),
        Target("1.25x bare bash + one fsync", lambda ms: 0.25 * ms[BARE] + ms["one fsync, then bare bash"]),
        rounds=12,
        burst=10,
        pause=PAUSE,
    )
