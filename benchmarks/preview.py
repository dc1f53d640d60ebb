"""What a preview adds to a call, and that its cost follows the change and not the workspace.

    python benchmarks/preview.py [--backend docker|bubblewrap] [--files 2000 100000] [--calls 15]

"Added" is the median of a previewed call less the median of the same work in the read lane, in the same run.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

from sandbox import Sandbox

READ = "bash -c true"
PREVIEW = "bash ./nothing.sh"


def populate(workspace, files):
    for number in range(files):
        folder = workspace / f"src/package{number // 2500}/module{number // 50}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"file{number}.py").write_text(f"value = {number}\n")
    (workspace / "nothing.sh").write_text("true\n")


def timed(call):
    started = time.perf_counter()
    result = call()
    assert result.status == "ok", result.output
    return result, 1000 * (time.perf_counter() - started)


def median(box, command, lane, calls, pause):
    times = []
    for _ in range(calls):
        time.sleep(pause)
        result, took = timed(lambda: box.call("bash", {"command": command}))
        assert result.lane == lane, result.verdict
        times.append(took)
    return statistics.median(times)


def measure(workspace, backend, calls):
    with Sandbox(workspace, "accept-edits", backend=backend) as box:
        for command in (READ, PREVIEW):
            box.call("bash", {"command": command})
        for label, pause in (("a second apart", 1), ("back to back", 0)):
            base = median(box, READ, "read", calls, pause / 10)
            yield f"no change, {label}: added", median(box, PREVIEW, "preview", calls * (3 - 2 * pause), pause) - base
        yield "one line appended, applied", median(box, "echo >> src/package0/module0/file0.py", "preview", 5, 1)
        for label, command in (
            ("1,000 files created", "mkdir new; cd new; for n in {1..1000}; do echo $n > $n; done"),
            ("1,000 files edited", "sed -i s/value/other/ src/package0/module{0..19}/*"),
            ("1,000 files deleted", "rm -r src/package0/module{0..19}"),
        ):
            time.sleep(1)
            result, took = timed(lambda command=command: box.call("bash", {"command": command}))
            assert result.applied, result.output
            yield f"{label}, applied", took
            yield f"{label}, undone", timed(box.undo)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", nargs="+", default=["bubblewrap", "docker"])
    parser.add_argument("--files", nargs="+", type=int, default=[2000, 100_000])
    parser.add_argument("--calls", type=int, default=15)
    args = parser.parse_args()
    for files in args.files:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(XDG_STATE_HOME=f"{folder}/state", XDG_CONFIG_HOME=f"{folder}/config")
            workspace = Path(folder, "project")
            populate(workspace, files)
            os.sync()
            for backend in args.backend:
                print(f"{backend}, {files:,} files")
                for label, took in measure(workspace, backend, args.calls):
                    print(f"  {label:<36}{took:9.1f} ms", flush=True)


if __name__ == "__main__":
    main()
