"""The cluster of `scripts/cluster`, and releases of the chart on it, for tests and benchmarks.

With $CLUSTER set to the folder of a cluster that runs, that one is used and left running, which saves two minutes.
"""

import json
import os
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.server.serving import Service
from tests.support import until

ROOT = Path(__file__).parents[2]
NODES = (1, 2)
ON_NODE_1 = {"nodeSelector": {"kubernetes.io/hostname": "node1"}}
"""For the value `gateway`, so that a test can take node 2 away."""


class ClusterError(Exception):
    """A command failed. It has all that the command printed."""


class Cluster:
    def __init__(self, folder):
        self.folder = Path(folder)

    def script(self, *words, input=""):
        """What `scripts/cluster` prints."""
        words, env = [ROOT / "scripts/cluster", *map(str, words)], os.environ | {"CLUSTER": str(self.folder)}
        done = subprocess.run(words, input=input, env=env, capture_output=True, text=True)
        if done.returncode:
            raise ClusterError(done.stdout + done.stderr)
        return done.stdout

    def kubectl(self, *words, input=""):
        return self.script("kubectl", *words, input=input)

    def pack(self, image):
        """Give the nodes a task image of Docker's. Gives the name by which a release offers it."""
        subprocess.run(["docker", "tag", image, name := f"localhost/{image.removeprefix('localhost/')}"], check=True)
        self.script("pack", name)
        return name

    @contextmanager
    def killed(self, node):
        """The node loses its power, with no word to its peers. It is booted again after the block."""
        self.script("kill-node", node)
        try:
            yield
        finally:
            self.script("start-node", node)

    @contextmanager
    def unplugged(self, node):
        """The node has no network during the block, and its pods go on running."""
        self.script("unplug-node", node)
        try:
            yield
        finally:
            self.script("plug-node", node)
            self.kubectl("wait", "--for=condition=Ready", "--timeout=120s", f"node/node{node}")

    @contextmanager
    def release(self, **values):
        """A release with these values, in a namespace of its own. The chart's check is off unless asked for."""
        release = Release(self, f"test-{os.urandom(3).hex()}", {"check": {"enabled": False}} | values)
        try:
            yield release.upgrade()
        finally:
            release.remove()


@contextmanager
def running_cluster():
    if folder := os.environ.get("CLUSTER"):
        yield Cluster(folder)
        return
    cluster = Cluster(tempfile.mkdtemp(prefix="sandbox-cluster-", dir="/var/tmp"))
    try:
        cluster.script("start")
        yield cluster
    finally:
        cluster.script("down")


class Release(Service):
    """It has what `Served` has for clients, and its `url` is plain HTTP on loopback. Its namespace has its name."""

    def __init__(self, cluster, name, values):
        self.cluster, self.name, self.values = cluster, name, values
        self.tokens, self._http = {}, None

    def upgrade(self, **values):
        """Install or upgrade it, and wait until all is ready. These values replace its own of the same names."""
        values = self.values | values
        printed = json.loads(self.cluster.script("install", self.name, "--values=-", input=json.dumps(values)))
        self.values, self.url, self.port = values, printed["url"], int(printed["url"].rpartition(":")[2])
        self.tokens |= printed["tokens"]
        self._http = self._http or httpx.Client(base_url=self.url, trust_env=False, timeout=120)
        return self

    def remove(self):
        if self._http:
            self._http.close()
        self.cluster.kubectl("delete", "namespace", self.name, "--wait=false", "--ignore-not-found")

    def kubectl(self, *words, input=""):
        return self.cluster.kubectl("--namespace", self.name, *words, input=input)

    def get(self, kind, selector=""):
        return json.loads(self.kubectl("get", kind, f"--selector={selector}", "--output=json"))["items"]

    def in_gateway(self, *words):
        """Run a command in the gateway's pod, such as `sandbox audit verify --all`."""
        return self.kubectl("exec", f"deployment/{self.name}-gateway", "--", *words)

    def new_token(self, name, role="agent"):
        self.tokens[name] = self.in_gateway("sandbox", "token", "create", name, "--role", role).strip()
        return name

    def pod_of(self, box):
        """The manifest of the sandbox's pod, or None."""
        return next(iter(self.get("pods", f"sandbox-id={box.id}")), None)

    def node_of(self, box):
        return int(self.pod_of(box)["spec"]["nodeName"].removeprefix("node"))

    def folder_of(self, box):
        """Where this machine has the workspace of a sandbox that is not on a volume. It goes with the pod."""
        if not (pod := self.pod_of(box)):
            return self.cluster.folder / "no-such-pod"
        kubelet = self.cluster.folder / pod["spec"]["nodeName"] / "lib/kubelet"
        return kubelet / "pods" / pod["metadata"]["uid"] / "volumes/kubernetes.io~empty-dir/data/workspace"

    def wait_for_pools(self):
        """Until every warm pool is full."""

        def full():
            time.sleep(0.3)  # Each look starts kubectl, which would take a core from the pods.
            warm = self.get("pods", "sandbox-state=warm")
            ready = [pod for pod in warm if "deletionTimestamp" not in pod["metadata"] and _is_ready(pod)]
            return len(ready) >= wanted

        wanted = sum(pool["spec"]["replicas"] for pool in self.get("deployments", "app.kubernetes.io/component=worker"))
        until(full, lambda: self.kubectl("get", "pods"), timeout=150)


def _is_ready(pod):
    return any((each["type"], each["status"]) == ("Ready", "True") for each in pod["status"].get("conditions", ()))
