"""What every part shares: taking turns, printing, and the workspaces and sandboxes to measure on.

A rival is a function of one number that it is never given twice, so that no cache flatters it. It may be async.
"""

import inspect
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sandbox import Sandbox
from sandbox.fs import nofollow

SOURCE = "".join(f"def function_{n}(value):\n    return value + {n}  # and a remark\n" for n in range(200))
"""400 lines."""

_numbers = itertools.count(1)


@dataclass(frozen=True)
class Target:
    text: str
    limit: Callable[[dict[str, float]], float]
    """The most milliseconds allowed, given every rival's median."""


def at_most(factor, rival, plus=0):
    text = f"{factor:g}x {rival}" + (f" + {plus:g} ms" if plus else "")
    return Target(text, lambda medians: factor * medians[rival] + plus)


def within(milliseconds):
    return Target(f"{milliseconds:g} ms", lambda _: milliseconds)


async def milliseconds(rival):
    number, began = next(_numbers), time.perf_counter()
    if inspect.isawaitable(work := rival(number)):
        await work
    return 1000 * (time.perf_counter() - began)


async def race(rivals, rounds, burst=1, pause=0.0, warm=1, before=None):
    """Each rival's times. In each round it runs `burst` times, each after `pause` seconds and an untimed `before`."""
    times = {name: [] for name in rivals}
    for count in [1] * warm + [burst] * rounds:
        for name, rival in rivals.items():
            for _ in range(count):
                if before:
                    before()
                if pause:
                    time.sleep(pause)
                times[name].append(await milliseconds(rival))
    return {name: taken[warm:] for name, taken in times.items()}


def heading(title):
    print(f"\n{title}", flush=True)


def figure(label, text):
    print(f"  {label:<44}{text}", flush=True)


def process(*words, expect=None, **options):
    """Run a program to its end, and give what it printed."""
    done = subprocess.run(words, input=options.pop("input", ""), capture_output=True, text=True, **options)
    assert done.returncode == 0 and expect in (None, done.stdout), done
    return done.stdout


def bash(command, cwd=None):
    return subprocess.run(["bash", "-c", command], cwd=cwd, capture_output=True, check=True).stdout


def call(box, tool, lane=None, **arguments):
    result = box.call(tool, arguments)
    assert result.status == "ok" and lane in (None, result.lane), result
    return result


@contextmanager
def private_folder():
    """For workspaces, and for the state and settings of every sandbox and peer."""
    root = Path(tempfile.mkdtemp(prefix="sandbox-bench-")).resolve()
    for variable in ("XDG_STATE_HOME", "XDG_CONFIG_HOME", "CLAUDE_CONFIG_DIR", "CODEX_HOME"):
        os.environ[variable] = str(root / variable.lower())
        os.mkdir(os.environ[variable])
    try:
        yield root
    finally:
        nofollow.remove(root)


class Bench:
    """One run. What a part puts on `stack` is closed when the part ends."""

    def __init__(self, root, options):
        self.root, self.options, self.backends = root, options, options.backends
        self.stack = None
        self.misses = []
        self._trees = {}

    def workspace(self, files=()):
        """A new repository with these texts, by path."""
        folder = Path(tempfile.mkdtemp(dir=self.root))
        for name, text in dict(files).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        process("git", "init", "-q", cwd=folder)
        return folder

    def tree(self, count):
        """A workspace that parts share. Half of its files are Python, 20 hold `needle` and a tenth hold `common`."""
        if count not in self._trees:
            self._trees[count] = folder = self.workspace(
                (
                    f"package_{n // 1000}/module_{n // 50}/file_{n}.{'md' if n % 2 else 'py'}",
                    SOURCE[:2000] + "\nneedle\n" * (n % (count // 20) == 0) + "\ncommon\n" * (n % 10 == 0),
                )
                for n in range(count)
            )
            process("git", "add", "package_0", cwd=folder)
            os.sync()
        return self._trees[count]

    def policy(self, text):
        path = self.root / f"policy-{next(_numbers)}.yaml"
        path.write_text(text)
        return str(path)

    def boxes(self, workspace, policy="default", **options):
        """A sandbox for each backend."""
        return {
            name: self.stack.enter_context(Sandbox(workspace, policy, backend=name, **options))
            for name in self.backends
        }

    def command_line(self, workspace):
        """Runs `sandbox` there. Its service is stopped when the part ends."""

        def run(*words, **options):
            return process(str(Path(sys.executable).with_name("sandbox")), *words, cwd=workspace, **options)

        self.stack.callback(run, "stop")
        return run

    async def compare(self, title, others, ours, *targets, **pace):
        """Race the baselines and peers in `others` against `ours`, which the targets bind. Gives the medians."""
        times = await race(others | ours, **pace)
        medians = {name: statistics.median(taken) for name, taken in times.items()}
        heading(title)
        for name, taken in times.items():
            worst = sorted(taken)[int(0.99 * len(taken))]
            ratio = f"{medians[name] / next(iter(medians.values())):8.2f}x" if others else ""
            figure(name, f"{medians[name]:10.3f} ms   mean {statistics.mean(taken):9.2f}   p99 {worst:9.2f}{ratio}")
        for target in targets:
            limit = target.limit(medians)
            self.judge(title, f"{target.text} ({limit:.2f} ms)", [name for name in ours if medians[name] > limit])
        return medians

    def judge(self, title, target, missed_by):
        print(f"  target: {target}: {'MISSED by ' + '; '.join(missed_by) if missed_by else 'met'}")
        self.misses += [f"{title}: {name}: {target}" for name in missed_by]


def each(subjects, action):
    """A rival for each of the named subjects, which calls `action(subject, number)`."""
    return {name: lambda n, it=subject: action(it, n) for name, subject in subjects.items()}
