"""The file tools through the Python API, beside SWE-ReX and bare ripgrep."""

import subprocess

from benchmarks import peers
from benchmarks.harness import SOURCE, at_most, call, each, within


def calling(boxes, tool, arguments, **expected):
    def once(box, _):
        result = call(box, tool, **arguments)
        assert {key: result.data[key] for key in expected} == expected, result.output

    return each(boxes, once)


async def read(bench):
    from swerex.runtime.abstract import ReadFileRequest

    workspace = bench.workspace({"module.py": SOURCE})
    boxes, runtime = bench.boxes(workspace), await peers.swe_rex_runtime(bench)
    peer = {"SWE-ReX": lambda _: runtime.read_file(ReadFileRequest(path=str(workspace / "module.py")))}
    ours = calling(boxes, "read_file", {"path": "module.py"}, content=SOURCE)
    await bench.compare("read_file, 400 lines", peer, ours, at_most(0.5, "SWE-ReX"), rounds=30, burst=10)

    with (workspace / "huge.log").open("wb") as file:
        file.writelines([b"one row of a very long log file\n" * (1 << 15)] * 1024)
    ours = calling(boxes, "read_file", {"path": "huge.log"}, end_line=2000)
    await bench.compare("read_file, the first 2,000 lines of 1 GiB", {}, ours, within(20), rounds=20)
    ours = calling(boxes, "read_file", {"path": "huge.log", "offset": 1 << 25}, next=None)
    await bench.compare("read_file, the last line of 1 GiB", {}, ours, rounds=1, warm=0)
    (workspace / "huge.log").unlink()


async def search(bench, count):
    tree = bench.tree(count)
    boxes = bench.boxes(tree)
    for box in boxes.values():
        call(box, "list_directory")
    first = calling(boxes, "glob", {"pattern": "**/*.py"}, total=count // 2)
    await bench.compare(f"A lane's first glob, {count:,} files", {}, first, rounds=1, warm=0)
    for tool, pattern, total, flags in (
        ("glob", "**/*.py", count // 2, ["--files", "--glob=*.py"]),
        ("glob", "**/file_7.*", 1, ["--files", "--glob=file_7.*"]),
        ("grep", "needle", 20, ["--line-number", "needle"]),
        ("grep", "common", count // 10, ["--line-number", "common"]),
    ):

        def bare(_, flags=flags):
            subprocess.run(["rg", *flags], cwd=tree, stdin=subprocess.DEVNULL, capture_output=True, check=True)

        ours = calling(boxes, tool, {"pattern": pattern}, total=total)
        title, rounds = f"{tool} {pattern}, {count:,} files", 31 if count < 20_000 else 5
        await bench.compare(title, {"rg": bare}, ours, at_most(1.25, "rg", plus=2), rounds=rounds)


async def run(bench):
    await read(bench)
    for count in bench.options.trees:
        await search(bench, count)
