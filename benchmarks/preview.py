"""What a preview adds to a call, and that its cost follows the change and not the workspace."""

import time

from benchmarks.harness import at_most, call, figure, heading, milliseconds

CHANGES = {
    "one line appended": "echo >> package_0/module_0/file_0.py",
    "1,000 files created": "mkdir new; cd new; for n in {1..1000}; do echo $n > $n; done; cd ..",
    "1,000 files edited": "sed -i s/value/other/ package_0/*/*",
    "1,000 files deleted": "rm -r package_0",
}


async def measure(bench, where, box):
    plain = {"read lane": lambda n: call(box, "bash", "read", command=f"bash -c 'true {n}'")}
    previewed = {"preview": lambda n: call(box, "bash", "preview", command=f"bash ./nothing.sh {n}")}
    target = [at_most(1, "read lane", plus=25)]
    await bench.compare(f"No change, a second apart, {where}", plain, previewed, *target, rounds=4, pause=0.5)
    await bench.compare(f"No change, back to back, {where}", plain, previewed, rounds=1, burst=15)

    def apply(command):
        assert call(box, "bash", command=command).applied

    def undo(_):
        assert box.undo().applied

    heading(f"Previewed and applied, then undone, {where}")
    for label, command in CHANGES.items():
        time.sleep(0.6)
        applied = await milliseconds(lambda _, command=command: apply(command))
        figure(label, f"{applied:10.1f} ms   undo {await milliseconds(undo):8.1f} ms")


async def run(bench):
    for count in bench.options.trees:
        tree = bench.tree(count)
        (tree / "nothing.sh").write_text("true\n")
        for backend, box in bench.boxes(tree, "accept-edits").items():
            with box:
                await measure(bench, f"{backend}, {count:,} files", box)
