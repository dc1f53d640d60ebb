"""Every tool through every way in, on a small input, a large one and one ten times that. Then the other subcommands.

The hook only judges a file tool, which the agent then runs itself. For bash it is timed with the rewritten command.
"""

import json
import statistics

from benchmarks import peers
from benchmarks.harness import SOURCE, bash, call, each, figure, heading, race
from benchmarks.processes import hook
from sandbox import AsyncSandbox, Sandbox

SIZES = {"small": 1, "large": 20, "ten times": 200}
"""In hundreds of lines or of files."""
POLICY = "extends: accept-edits\nallow: [{bash: make}]"
HOOKED = {
    "bash": "Bash",
    "read_file": "Read",
    "write_file": "Write",
    "edit_file": "Edit",
    "glob": "Glob",
    "grep": "Grep",
}
WAYS = ("sync", "async", "MCP", "command line", "hook")


def cases(size, text):
    """By label: the tool, and its arguments given a number."""
    lines = 100 * size
    return {
        "bash, output": ("bash", lambda n: {"command": f"cat text.py # {n}"}),
        "bash, a long heredoc": ("bash", lambda n: {"command": f"wc -l <<'END'\n{text[:120_000]}\n{n}\nEND"}),
        "bash, many commands": ("bash", lambda n: {"command": "; ".join(f"echo {n} {m}" for m in range(2 * size))}),
        "bash, write lane": ("bash", lambda n: {"command": f"make -s N={n}", "direct": True}),
        "read_file": ("read_file", lambda n: {"path": "text.py", "offset": n % 10 + 1, "limit": lines}),
        "write_file": ("write_file", lambda n: {"path": f"out/{n}.py", "content": text[:100_000]}),
        "edit_file": ("edit_file", lambda n: {"path": "text.py", "old_string": "# end", "new_string": f"{n}\n# end"}),
        "glob": ("glob", lambda n: {"pattern": f"**/*{n % 10}.py"}),
        "grep": ("grep", lambda n: {"pattern": f"needle|{n}x"}),
        "list_directory": ("list_directory", lambda _: {"path": "flat"}),
        "directory_tree": ("directory_tree", lambda _: {"depth": 3}),
        "list_jobs": ("list_jobs", lambda _: {}),
    }


async def ways_in(bench, workspace, policy, backend):
    """Functions of a tool, its arguments and a number."""
    box = bench.stack.enter_context(Sandbox(workspace, policy, lambda _: True, backend))
    async_box = await bench.stack.enter_async_context(AsyncSandbox(workspace, policy, lambda _: True, backend))
    options = ("--policy", policy, "--backend", backend, "--yes")
    client = await peers.mcp_client(bench, workspace, "sandbox", "mcp", *options)
    sandbox = bench.command_line(workspace)

    async def awaited(tool, arguments, _):
        result = await async_box.call(tool, arguments)
        assert result.status == "ok", result

    async def served(tool, arguments, _):
        result = await client.call_tool(tool, arguments)
        assert not result.is_error, result

    def hooked(tool, arguments, n):
        if "path" in arguments:
            arguments = arguments | {"file_path": str(workspace / arguments["path"])}
        answer = hook(sandbox, workspace, n, HOOKED[tool], arguments, None)
        if tool == "bash":
            bash(answer["updatedInput"]["command"], workspace)

    return {
        "sync": lambda tool, arguments, _: call(box, tool, **arguments),
        "async": awaited,
        "MCP": served,
        "command line": lambda tool, arguments, _: sandbox("call", tool, json.dumps(arguments), *options),
        "hook": hooked,
    }


async def tools(bench, label, size):
    text = (SOURCE * size)[: len(SOURCE) * size // 4]
    files = {
        f"src/{n // 500}/{n // 25}/file_{n}.py": SOURCE[:500] + "needle\n" * (n % 9 == 0) for n in range(90 * size)
    }
    files |= {f"flat/{n}.txt": "" for n in range(10 * size)}
    workspace = bench.workspace(files | {"text.py": text + "\n# end\n", "Makefile": "all:\n\t@echo $(N) > made\n"})
    ways = await ways_in(bench, workspace, bench.policy(POLICY), bench.backends[0])
    heading(f"{label}: {100 * size:,} lines and files, {bench.backends[0]}. Median ms")
    figure("", "".join(f"{way:>14}" for way in WAYS))
    for name, (tool, arguments) in cases(size, text).items():
        usable = {way: ways[way] for way in WAYS if way != "hook" or (tool in HOOKED and "lane" not in name)}
        rivals = each(usable, lambda way, n, tool=tool, arguments=arguments: way(tool, arguments(n), n))
        times = await race(rivals, rounds=1, burst=5)
        figure(name, "".join(f"{statistics.median(taken):14.1f}" for taken in times.values()))
    return workspace


async def jobs(bench, workspace):
    def life(box, n):
        job = call(box, "bash", command=f"echo {n}; sleep 60", background=True).data["job"]
        call(box, "job_output", job=job, wait=5)
        call(box, "stop_job", job=job)

    ours = each(bench.boxes(workspace, approver=lambda _: True), life)
    await bench.compare("A job: started, job_output, stop_job", {}, ours, rounds=5)


async def subcommands(bench, workspace):
    sandbox = bench.command_line(workspace)
    lines = (
        "--help",
        "check ls",
        "run --yes touch\tnew",
        "diff",
        "undo",
        "pending",
        "grants",
        "policy show",
        "audit log",
    )
    lines += ("audit stats", "audit verify", "doctor")
    rivals = each({line.expandtabs(1): line for line in lines}, lambda line, _: sandbox(*line.split(" ")))
    await bench.compare("Other subcommands, in the largest workspace", {}, rivals, rounds=2)


async def run(bench):
    for label, size in SIZES.items():
        workspace = await tools(bench, label, size)
    await jobs(bench, workspace)
    await subcommands(bench, workspace)
