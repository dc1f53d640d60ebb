"""The Inspect provider against Inspect's `local`, which isolates nothing."""

from inspect_ai.util._sandbox.local import LocalSandboxEnvironment

from benchmarks.harness import each
from sandbox.integrations.inspect_ai import Config, Environment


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


async def run(bench):
    providers = {"local": (LocalSandboxEnvironment, None)}
    providers |= {name: (Environment, Config(backend=name)) for name in bench.backends}
    bench.stack.push_async_callback(Environment.task_cleanup, "benchmark", None, True)
    await bench.compare("Inspect: a sample of one command", each(providers, sample), {}, rounds=3)
    started = {}
    for name, (kind, config) in providers.items():
        environments = await kind.sample_init("benchmark", config, {})
        bench.stack.push_async_callback(kind.sample_cleanup, "benchmark", config, environments, False)
        started[name] = environments["default"]
    for title, step in (("exec", execute), ("write_file and read_file", write_and_read)):
        await bench.compare(f"Inspect: {title}", each(started, step), {}, rounds=10, burst=10)
