"""The Inspect provider against Inspect's `local`, which isolates nothing, and on an image against its `docker`.

That one refuses Debian 12's engine, so its half runs under `scripts/platform new-docker`, which needs root.
"""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from types import SimpleNamespace

from inspect_ai.util._sandbox.docker.docker import DockerSandboxEnvironment
from inspect_ai.util._sandbox.local import LocalSandboxEnvironment

from benchmarks.harness import Bench, each, private_folder
from sandbox.integrations.inspect_ai import Config, Environment
from tests import images

ROOT = Path(__file__).parents[1]


async def execute(environment, n):
    assert (await environment.exec(["bash", "-c", f"echo {n}"])).stdout == f"{n}\n"


async def write_and_read(environment, n):
    await environment.write_file("a.txt", str(n))
    assert await environment.read_file("a.txt") == str(n)


async def sample(provider, n):
    kind, config = provider
    environments = await kind.sample_init("benchmark", config, {})
    await execute(environments["default"], n)
    await kind.sample_cleanup("benchmark", config, environments, False)


async def compare(bench, title, providers):
    for kind, config in providers.values():
        await kind.task_init("benchmark", config)
        bench.stack.push_async_callback(kind.task_cleanup, "benchmark", config, True)
    await bench.compare(
        f"{title}: a sample of one command, from start to removal", each(providers, sample), {}, rounds=5
    )
    started = {name: [] for name in providers}

    async def start(name, _):
        kind, config = providers[name]
        environments = await kind.sample_init("benchmark", config, {})
        bench.stack.push_async_callback(kind.sample_cleanup, "benchmark", config, environments, False)
        started[name].append(environments["default"])
        await execute(environments["default"], 0)

    await bench.compare(
        f"{title}: a sample's start and first result", each({n: n for n in providers}, start), {}, rounds=5
    )
    for step, action in (("exec", execute), ("write_file and read_file", write_and_read)):
        rivals = each({name: environments[0] for name, environments in started.items()}, action)
        await bench.compare(f"{title}: {step}", rivals, {}, rounds=5, burst=10)


async def run(bench):
    providers = {"local": (LocalSandboxEnvironment, None)}
    await compare(bench, "Inspect", providers | {name: (Environment, Config(backend=name)) for name in bench.backends})
    images.base_archive()  # The platform has no network to make it with.
    subprocess.run([ROOT / "scripts/platform", "new-docker", sys.executable, "-m", __name__], cwd=ROOT, check=True)


async def beside_docker():
    """One compose file for both, with what Inspect itself writes for a Dockerfile."""
    service = {"image": images.debian(), "x-local": True, "command": "tail -f /dev/null", "init": True}
    service |= {"network_mode": "none", "stop_grace_period": "1s"}
    with private_folder() as root:
        os.environ["XDG_DATA_HOME"] = str(root / "data")
        (file := root / "compose.yaml").write_text(json.dumps({"services": {"default": service}}))
        bench = Bench(root, SimpleNamespace(backends=()))
        async with AsyncExitStack() as bench.stack:
            providers = {"docker": (DockerSandboxEnvironment, str(file)), "sandbox": (Environment, str(file))}
            await compare(bench, "Inspect on Debian", providers)


if __name__ == "__main__":
    asyncio.run(beside_docker())
