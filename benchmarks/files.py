"""The file tools through the Python API, with policy and audit on, beside SWE-ReX and bare ripgrep.

    python benchmarks/files.py [--backend docker] [--trees 2000 100000] [--only read search huge]

Needs `pip install swe-rex aiohttp`. SWE-ReX is used as it is deployed, through its HTTP server, which here runs on
loopback with no container. Rivals take turns, so both see the same load. Each figure is a median.
"""

import argparse
import asyncio
import os
import resource
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from sandbox import Sandbox

SOURCE = "".join(f"def function_{n}(value):\n    return value + {n}  # and a remark\n" for n in range(200))


def race(rounds, *rivals):
    """The median milliseconds of each rival, after a warm-up."""
    taken = [[] for _ in rivals]
    for _ in range(rounds + 2):
        for rival, times in zip(rivals, taken, strict=True):
            started = time.perf_counter()
            rival()
            times.append(time.perf_counter() - started)
    return [1000 * statistics.median(times[2:]) for times in taken]


def calling(box, tool, args, **expected):
    def call():
        result = box.call(tool, args)
        assert result.status == "ok", result.output
        assert {key: result.data[key] for key in expected} == expected, result.output

    return call


@contextmanager
def swe_rex_reading(path):
    from swerex.runtime.abstract import ReadFileRequest
    from swerex.runtime.remote import RemoteRuntime

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token = secrets.token_hex()
    command = [sys.executable, "-m", "swerex.server", "--host=127.0.0.1", f"--port={port}", f"--auth-token={token}"]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        with asyncio.Runner() as loop:
            runtime = RemoteRuntime(host="http://127.0.0.1", port=port, auth_token=token)
            loop.run(runtime.wait_until_alive())

            def read():
                assert loop.run(runtime.read_file(ReadFileRequest(path=str(path)))).content == SOURCE

            yield read
    finally:
        server.terminate()
        server.wait()


def read(folder, options):
    (folder / "module.py").write_text(SOURCE)
    with Sandbox(folder, backend=options.backend) as box, swe_rex_reading(folder / "module.py") as peer:
        ours, theirs = race(300, calling(box, "read_file", {"path": "module.py"}, content=SOURCE), peer)
    print(f"400-line read: {ours:.2f} ms, SWE-ReX {theirs:.2f} ms, ratio {ours / theirs:.2f} (aim: 0.5)")


def search(folder, options):
    for count in options.trees:
        tree = folder / str(count)
        for n in range(count):
            path = tree / f"package_{n // 1000}" / f"module_{n // 50}" / f"file_{n}.{'md' if n % 2 else 'py'}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(SOURCE[:2000] + "\nneedle\n" * (n % (count // 20) == 0) + "\ncommon\n" * (n % 10 == 0))
        subprocess.run(["git", "init", "-q"], cwd=tree, check=True)
        subprocess.run(["git", "add", "package_0"], cwd=tree, check=True)
        jobs = [
            ("glob", "**/*.py", count // 2, ["--files", "--glob=*.py"]),
            ("glob", "**/file_7.*", 1, ["--files", "--glob=file_7.*"]),
            ("glob", "*/module_1*/*.py", None, ["--files", "--glob=*/module_1*/*.py"]),
            ("grep", "needle", 20, ["--line-number", "needle"]),
            ("grep", "common", count // 10, ["--line-number", "common"]),
            ("grep", "absent", 0, ["--line-number", "absent"]),
        ]
        with Sandbox(tree, backend=options.backend) as box:
            for tool, pattern, total, flags in jobs:

                def bare(flags=flags, tree=tree):
                    subprocess.run(["rg", *flags], cwd=tree, stdin=subprocess.DEVNULL, capture_output=True)

                expected = {} if total is None else {"total": total}
                ours, theirs = race(
                    41 if count < 20_000 else 5, calling(box, tool, {"pattern": pattern}, **expected), bare
                )
                aim = 1.25 * theirs + 2
                print(f"{count:,} files, {tool} {pattern}: {ours:.1f} ms, rg {theirs:.1f} ms (aim: {aim:.1f} ms)")


def huge(folder, options):
    with (folder / "huge.log").open("wb") as file:
        for _ in range(1024):
            file.write(b"one row of a very long log file\n" * (1 << 15))
    with Sandbox(folder, backend=options.backend) as box:
        box.call("list_directory", {})
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        [first] = race(20, calling(box, "read_file", {"path": "huge.log"}, end_line=2000))
        [last] = race(1, calling(box, "read_file", {"path": "huge.log", "offset": 1 << 25}, next=None))
        grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    print(f"1 GiB file: first 2,000 lines {first:.1f} ms (aim: 20 ms), last line {last:.0f} ms")
    print(f"1 GiB file: the host's peak memory grew by {grown:.1f} MiB")


def main():
    parts = {"huge": huge, "read": read, "search": search}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--trees", type=int, nargs="+", default=[2000, 100_000])
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    for name in options.only:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_STATE_HOME"] = f"{scratch}/state"
            folder = Path(scratch, "project")
            folder.mkdir()
            parts[name](folder, options)


if __name__ == "__main__":
    main()
