"""The Inspect provider against Inspect's `local`, which isolates nothing. Run: python benchmarks/frameworks.py"""

import asyncio
import os
import tempfile
from statistics import median
from time import perf_counter

from inspect_ai.util._sandbox.local import LocalSandboxEnvironment

from sandbox.integrations.inspect_ai import Config, Environment

SAMPLES, CALLS = 5, 40


async def timed(times, work):
    started = perf_counter()
    value = await work
    times.append(1000 * (perf_counter() - started))
    return value


async def main():
    providers = {
        "local (no isolation)": (LocalSandboxEnvironment, None),
        "bubblewrap": (Environment, Config(backend="bubblewrap")),
        "docker": (Environment, Config(backend="docker")),
    }
    steps = ("start", "exec", "write_file", "read_file", "clean up")
    times = {name: {step: [] for step in steps} for name in providers}

    async def start(provider, config):
        environments = await provider.sample_init("benchmark", config, {})
        await environments["default"].write_file("first", "x")
        await environments["default"].exec(["true"])
        return environments

    for _ in range(SAMPLES):
        for name, (provider, config) in providers.items():
            spent = times[name]
            environments = await timed(spent["start"], start(provider, config))
            env = environments["default"]
            for number in range(CALLS):
                result = await timed(spent["exec"], env.exec(["bash", "-c", f"echo {number}"]))
                assert result.stdout == f"{number}\n"
                await timed(spent["write_file"], env.write_file("a.txt", str(number)))
                assert await timed(spent["read_file"], env.read_file("a.txt")) == str(number)
            await timed(spent["clean up"], provider.sample_cleanup("benchmark", config, environments, False))
    await Environment.task_cleanup("benchmark", None, True)

    print(f"{'median ms':22}" + "".join(f"{step:>12}" for step in steps))
    for name, spent in times.items():
        print(f"{name:22}" + "".join(f"{median(spent[step]):12.1f}" for step in steps))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as state:
        os.environ["XDG_STATE_HOME"] = state
        asyncio.run(main())
