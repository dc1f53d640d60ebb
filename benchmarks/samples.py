"""200 Inspect samples on the test cluster, one of whose two nodes is killed half way."""

from benchmarks.harness import figure, heading
from tests.fleet.clusters import ON_NODE_1, running_cluster
from tests.fleet.samples import check, run_samples
from tests.images import busybox

SAMPLES, AT_ONCE, WARM = 200, 8, 4


async def run(bench):
    cluster = bench.stack.enter_context(running_cluster())
    image = cluster.pack(busybox())
    values = {"policies": ["task"], "warm": 0, "images": [{"name": image, "warm": WARM}], "gateway": ON_NODE_1}
    release = bench.stack.enter_context(cluster.release(**values))
    done = await run_samples(release, image, bench.root, SAMPLES, AT_ONCE, kill_after=SAMPLES // 2)
    heading(f"{SAMPLES} Inspect samples, {AT_ONCE} at once, each in a pod of its own")
    figure("in all", f"{done.seconds:10.0f} s")
    for node, count in sorted(done.scored_by_node.items()):
        figure(f"scored on node {node}", f"{count:10}")
    figure("ended by a fault", f"{len(done.faults):10}")
    figure("the fault of the one that was cut off", done.faults.get(done.cut_off))
    check(done, release, SAMPLES)
    print("  Every score is right, every fault is a lost sandbox of node 2, and the audit logs verify.")
