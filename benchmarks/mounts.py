"""What guarding a workspace costs: the first plan, and the check before each call. Starts no container."""

import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks.harness import figure, milliseconds, within
from sandbox.model import Lane
from sandbox.policy import PolicySource
from sandbox.workspace.mounts.mount_supervisor import MountSupervisor
from sandbox.workspace.repository import Repository
from sandbox.workspace.tmp import Tmp


async def measure(bench, count):
    tree = bench.tree(count)
    scratch = Path(tempfile.mkdtemp(dir=bench.root))
    tmp = Tmp.create(scratch, lambda: False)
    supervisor = MountSupervisor(Repository(str(tree)), PolicySource(tree).current(), scratch, tmp)
    bench.stack.enter_context(closing(supervisor))

    def check(_):
        supervisor.plan(Lane.READ)

    def observed(_):
        with supervisor.observe():
            supervisor.plan(Lane.WRITE)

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
