"""200 Inspect samples on the test cluster, one of whose two nodes is killed half way."""

from benchmarks.harness import figure, heading
from tests.fleet.clusters import running_cluster
from tests.fleet.samples import check, release_for_samples, run_samples

SAMPLES, AT_ONCE, WARM = 200, 8, 4


async def run(bench):
    cluster = bench.stack.enter_context(running_cluster())
    release = bench.stack.enter_context(release_for_samples(cluster, WARM))
    done = await run_samples(release, bench.root, SAMPLES, AT_ONCE, kill_after=SAMPLES // 2)
    heading(f"{SAMPLES} Inspect samples, {AT_ONCE} at once, each in a pod of its own")
    figure("in all", f"{done.seconds:10.0f} s")
    for node, count in sorted(done.scored_by_node.items()):
        figure(f"scored on node {node}", f"{count:10}")
    figure("ended by a fault", f"{len(done.faults):10}")
    figure("the fault of the one that was cut off", done.faults.get(done.cut_off))
    check(done, release, SAMPLES)
    print("  Every score is right, every fault is a lost sandbox of node 2, and the audit logs verify.")
