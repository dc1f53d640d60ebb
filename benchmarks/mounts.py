"""What guarding a workspace costs: the first plan, and the check before each call. Starts no container."""

import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks.harness import figure, milliseconds, within
from sandbox.model import Lane
from sandbox.policy import PolicySource
from sandbox.workspace.mounts.mount_supervisor import MountSupervisor
from sandbox.workspace.repository import Repository


async def measure(bench, count):
    tree = bench.tree(count)
    scratch = Path(tempfile.mkdtemp(dir=bench.root))
    guard = bench.stack.enter_context(
        closing(MountSupervisor(Repository(str(tree)), PolicySource(tree).current(), scratch))
    )

    def check(_):
        guard.plan(Lane.READ)

    def observed(_):
        with guard.observe():
            guard.plan(Lane.WRITE)

    def edit():
        (tree / "next").write_text("text")
        (tree / "next").replace(tree / "edited.js")

    first = await milliseconds(check)
    ours = {"read lane": check, "write lane": observed}
    await bench.compare(f"The check after an edit, {count:,} files", {}, ours, within(1), rounds=200, before=edit)
    await bench.compare(f"The check with no change, {count:,} files", {}, ours, within(1), rounds=1000)
    figure("the first plan", f"{first:10.1f} ms")


async def run(bench):
    for count in bench.options.trees:
        await measure(bench, count)
