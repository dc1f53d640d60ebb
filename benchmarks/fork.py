"""A fork and its first result, beside `docker commit` and `docker run` on the same files; and resetting an episode.

Before each fork or commit, the parent changes one file, which the twin must then show.
"""

import os
import shutil
import time
from contextlib import ExitStack

from benchmarks.harness import at_most, call, process
from sandbox import Sandbox
from tests import images

DOCKER = "docker commit, docker run"
FIRST = "the same, with no earlier copy"


def writing(count):
    """A command that writes files of 2 kB, fifty to a folder."""
    program = (
        'BEGIN { text = sprintf("%2000s", ""); for (n = 0; n < COUNT; n++) { '
        'file = "tree/" int(n / 50) "/" n; print text > file; close(file) } }'
    )
    folders = f"seq 0 {count // 50} | sed s,^,tree/, | xargs mkdir -p"
    return f"{folders} && awk -v COUNT={count} '{program}'"


class Container:
    """A running container, and the images that are made of it."""

    def __init__(self, stack, image, command="true"):
        self.id = process("docker", "run", "-d", "--pull=never", "--network=none", image, "sleep", "86400").strip()
        stack.callback(process, "docker", "rm", "-f", self.id)
        self.run(command)

    def run(self, command):
        process("docker", "exec", self.id, "sh", "-c", command)

    def commit(self, stack):
        image = process("docker", "commit", self.id).strip()
        stack.callback(process, "docker", "rmi", "--no-prune", image)
        return image


async def race(bench, title, container, box, targets, copies=False):
    """Removing a twin is not timed, on either side. A sandbox that `copies` is also timed with no copy to reuse."""
    with ExitStack() as twins, ExitStack() as fresh:
        marks, parents = [], {}

        def change():
            twins.close()
            marks.append(os.urandom(4).hex())
            container.run(f"echo {marks[-1]} > mark")
            call(box, "bash", command=f"echo {marks[-1]} > mark")
            if copies:
                fresh.close()
                parents[FIRST] = fresh.enter_context(Sandbox(box.workspace, "evaluation", backend=box.backend))
                call(parents[FIRST], "bash", command="true")

        def docker(_):
            name = f"sandbox-bench-{marks[-1]}"
            words = ("--pull=never", "--network=none", "--name", name, container.commit(twins), "cat", "mark")
            process("docker", "run", *words, expect=f"{marks[-1]}\n")
            twins.callback(process, "docker", "rm", name)

        def fork(parent):
            assert call(twins.enter_context(parent.fork()), "bash", command="cat mark").stdout == f"{marks[-1]}\n"

        ours = {"fork, first result": lambda _: fork(box)} | ({FIRST: lambda _: fork(parents[FIRST])} if copies else {})
        await bench.compare(title, {DOCKER: docker}, ours, *targets, rounds=3, pause=0.5, before=change)


async def episodes(bench, box, where):
    mark = box.checkpoint()

    def rewind(_):
        assert box.rewind(mark.id).status == "ok"
        call(box, "bash", command="test ! -e episode")

    await bench.compare(
        f"An episode that wrote one file, {where}",
        {},
        {"checkpoint": lambda _: box.checkpoint(), "rewind, first result": rewind},
        rounds=9,
        before=lambda: call(box, "bash", command="date > episode"),
    )


async def run(bench):
    for count in bench.options.trees:
        where, targets = f"{count:,} files", [at_most(0.1, DOCKER)] * (count >= 100_000)
        with ExitStack() as stack:
            container = Container(stack, images.busybox(), writing(count))
            with Sandbox.from_image(images.busybox()) as box:
                call(box, "bash", command=writing(count), timeout=600)
                await race(bench, f"{where}, written by a command", container, box, targets)
                await episodes(bench, box, where)

            folder = bench.workspace()
            process("sh", "-c", writing(count), cwd=folder)
            time.sleep(2)  # A copy of a file that has only just been written is never reused.
            with Sandbox(folder, "evaluation", backend="bubblewrap") as box:
                await race(bench, f"{where}, in a plain workspace", container, box, targets, copies=True)
            shutil.rmtree(folder)

            image = container.commit(stack)
            with Sandbox.from_image(image) as box:
                await race(bench, f"{where}, in the image", Container(stack, image), box, targets)
