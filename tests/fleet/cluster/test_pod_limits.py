"""A pod's own limit on memory, which its worker shares with all of its commands."""

from tests.fleet.clusters import ON_NODE_1
from tests.support import bash, until


def holding(mebibytes):
    return f"""python3 -c 'import time; held = b"x" * ({mebibytes} << 20); open("held", "w"); time.sleep(600)'"""


def test_commands_that_use_too_much_memory_never_take_the_worker_with_them(cluster):
    worker = {"resources": {"limits": {"memory": "512Mi"}}}
    with cluster.release(warm=0, policies=["evaluation"], gateway=ON_NODE_1, worker=worker) as release:
        box = release.client().create()
        assert box.policy.limits.memory == 256 << 20
        many_small = bash(box, f"for each in $(seq 40); do {holding(20)} & done; wait")
        assert "of memory" in many_small.output and not many_small.fault
        bash(box, "rm -f held")
        bash(box, holding(220), background=True)
        until((release.folder_of(box) / "held").exists)
        in_another_lane = bash(box, "head -c 200M /dev/zero | tail -c 200M | sleep 10")
        assert in_another_lane.lane == "read" and "close to the 512 MiB of memory" in in_another_lane.output
        assert bash(box, "echo alive").stdout == "alive\n"
        assert release.pod_of(box)["status"]["containerStatuses"][0]["restartCount"] == 0
