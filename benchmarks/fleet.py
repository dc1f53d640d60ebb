"""The chart on the cluster of `scripts/cluster`, beside Kubernetes' own ways to get a pod and to run a command in it.

Our calls go through a load balancer, the gateway and the worker, with TLS on both inner hops. kubectl has no hop before
the API server.
"""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import at_most, call, figure, heading, process
from benchmarks.server import echo
from tests.fleet.clusters import running_cluster

BUSY_SANDBOXES, CALLS_EACH = 8, 100
_TICKS_OF_OTHER_PROCESSES = """
import glob, json, os
own = [folder for folder in glob.glob("/proc/[0-9]*") if folder != f"/proc/{os.getpid()}"]
print(json.dumps(sum(sum(map(int, open(f"{each}/stat").read().rpartition(")")[2].split()[11:13])) for each in own)))
"""


async def run(bench):
    cluster = bench.stack.enter_context(running_cluster())
    release = bench.stack.enter_context(cluster.release(warm=2, policies=["default", "evaluation"]))
    client = bench.stack.enter_context(release.client())
    # Without the script, whose own start would count against kubectl.
    network = f"--net=/proc/{(cluster.folder / 'pid').read_text().strip()}/ns/net"
    options = (f"--kubeconfig={cluster.folder}/kubeconfig", f"--cache-dir={cluster.folder}/cache", "-n", release.name)

    def kubectl(*words, **more):
        return process("nsenter", network, cluster.folder / "programs/bin/kubectl", *options, *words, **more)

    await first_result(bench, release, client, kubectl)
    await warm_call(bench, release, client, kubectl)
    costs(release, client)


async def first_result(bench, release, client, kubectl):
    image = release.cluster.script("image").strip()

    def bare_pod(n):
        quick_to_end = json.dumps({"spec": {"terminationGracePeriodSeconds": 0, "automountServiceAccountToken": False}})
        options = (f"--image={image}", "--labels=bare=yes", f"--overrides={quick_to_end}")
        kubectl("run", f"bare-{n}", *options, "--command", "--", "sleep", "infinity")
        kubectl("wait", "--for=condition=Ready", "--timeout=120s", f"pod/bare-{n}")

    def ours(**options):
        return lambda n: echo(client.create({"a.txt": b"one\n"}, **options), n)

    def settle():
        for info in client.sandboxes():
            client.remove(info.id)
        kubectl("delete", "pods", "--selector=bare=yes")
        release.wait_for_pools()
        time.sleep(1)

    title, cold = "A new sandbox and its first result", {"a cold pod that only sleeps": bare_pod}
    target = at_most(0.1, *cold)
    await bench.compare(title, cold, {"from the warm pool": ours()}, target, rounds=9, before=settle)
    others = {"from the pool, with another policy": ours(policy="evaluation"), "on a volume": ours(volume=True)}
    await bench.compare(f"{title}, in other ways", {}, others, rounds=3, warm=0, before=settle)
    release.upgrade(warm=0)
    await bench.compare(f"{title}, with no pool", cold, {"create": ours()}, rounds=3, before=settle)


async def warm_call(bench, release, client, kubectl):
    box, free = client.create(), client.create(policy="evaluation")
    pod = release.pod_of(box)["metadata"]["name"]
    theirs = {"kubectl exec": lambda n: kubectl("exec", pod, "--", "bash", "-c", f"echo {n}", expect=f"{n}\n")}
    pace = {"rounds": 6, "burst": 10, "pause": 0.005, "warm": 5}
    await bench.compare("A warm echo", theirs, {"connect": lambda n: echo(box, n)}, at_most(0.1, *theirs), **pace)
    ours = {
        "an allowed command": lambda n: call(free, "bash", command=f"echo {n} > a.txt"),
        "write_file": lambda n: call(free, "write_file", path=f"{n}.txt", content="one\n"),
    }
    await bench.compare("A change, which waits for the gateway's disk", theirs, ours, **pace)


def costs(release, client):
    """What the sums for a large fleet in docs/kubernetes.md start from."""

    def gateway_seconds():
        return json.loads(release.in_gateway("python3", "-c", _TICKS_OF_OTHER_PROCESSES)) / os.sysconf("SC_CLK_TCK")

    def megabytes(pod):
        """Without the cache of files, which the pods of a node share."""
        lines = release.kubectl("exec", pod, "--", "cat", "/sys/fs/cgroup/memory/memory.stat").splitlines()
        return int(dict(map(str.split, lines))["total_rss"]) / 1e6

    gateway = f"deployment/{release.name}-gateway"
    heading(f"{BUSY_SANDBOXES} sandboxes at once")
    with ThreadPoolExecutor(BUSY_SANDBOXES) as threads:
        before = gateway_seconds()
        boxes = list(threads.map(lambda _: client.create(policy="evaluation"), range(BUSY_SANDBOXES)))
        figure("the gateway's CPU for a new sandbox", f"{1000 * (gateway_seconds() - before) / len(boxes):10.1f} ms")
        for what, command in {"a read": "echo {}", "a change": "echo {} > a.txt"}.items():

            def keep_busy(box, command=command):
                for n in range(CALLS_EACH):
                    call(box, "bash", command=command.format(n))

            before, began = gateway_seconds(), time.perf_counter()
            list(threads.map(keep_busy, boxes))
            rate = (count := len(boxes) * CALLS_EACH) / (time.perf_counter() - began)
            each = 1000 * (gateway_seconds() - before) / count
            figure(f"the gateway's CPU for {what}", f"{each:10.2f} ms   at {rate:.0f} calls a second")
    figure("a worker's memory", f"{megabytes(release.pod_of(boxes[0])['metadata']['name']):10.0f} MB")
    figure("the gateway's memory", f"{megabytes(gateway):10.0f} MB")
