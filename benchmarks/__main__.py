"""Times the sandbox and its peers by turns, so that all see the same load. Policy and audit are always on.

The peers come with the `bench` dependency group. Each row gives the median, the mean, the 99th percentile (the worst,
with under 100 samples) and the median's ratio to the first row.
"""

import argparse
import asyncio
import os
import platform
import signal
import sys
import time
from contextlib import AsyncExitStack
from importlib import import_module
from pathlib import Path

from benchmarks.harness import Bench, private_folder

PARTS = {
    "calls": "warm bash through the Python API and MCP, beside every peer",
    "processes": "a new Python process, the command line and the hook",
    "load": "batches, 100 MB of output, a test suite, a build, an idle lane",
    "files": "the file tools, beside SWE-ReX and ripgrep",
    "preview": "what a preview adds; applying and undoing",
    "platforms": "a warm call and a preview on old bubblewrap, rootless Docker, Podman and gVisor",
    "history": "a checkpoint beside a shadow repository; saving for undo; a rewind; the cap",
    "fork": "a fork and its first result, beside docker commit and docker run; a checkpoint and a rewind",
    "ways": "every tool through every way in, at three sizes; every other subcommand",
    "classify": "verdicts on a corpus of commands, beside Dippy",
    "rules": "a verdict with 10 rules and with 1,000",
    "mounts": "the check before each call",
    "network": "the proxy, and masking secrets",
    "frameworks": "the Inspect provider, beside Inspect's own",
    "samples": "200 Inspect samples on the test cluster, while a node is killed",
    "server": "a remote call beside SWE-ReX, a new sandbox beside docker run, many live sandboxes",
    "fleet": "on a two-node cluster: a claim beside a cold pod, a warm call beside kubectl exec",
    "audit": "writing, querying and verifying a large log",
}


def parse():
    listing = "parts:\n" + "\n".join(f"  {name:<12}{summary}" for name, summary in PARTS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks", None, __doc__, listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--backends", nargs="+", default=["bubblewrap", "docker"], metavar="NAME")
    parser.add_argument("--trees", nargs="+", type=int, default=[2000, 100_000], metavar="FILES")
    parser.add_argument("--records", type=int, default=1_000_000, help="in the large audit log")
    parser.add_argument("--sandboxes", type=int, default=500, help="that the server keeps live")
    parser.add_argument("--corpus", type=Path, metavar="FILE", help="JSON lines with the key `command`; none is run")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    return options


async def main(options):
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every new process would compile all that it imports
    sys.dont_write_bytecode = False
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    print(f"{os.cpu_count()} cores, {platform.platform()}, Python {platform.python_version()}")
    with private_folder() as root:
        bench = Bench(root, options)
        for name in options.parts or PARTS:
            print(f"\n# {name} (load {os.getloadavg()[0]:.1f})")
            began = time.monotonic()
            async with AsyncExitStack() as bench.stack:
                await import_module(f"benchmarks.{name}").run(bench)
            print(f"({time.monotonic() - began:.0f} s)")
    print("\n# Targets missed", *bench.misses or ["None."], sep="\n")


signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the peers' containers are removed
asyncio.run(main(parse()))
