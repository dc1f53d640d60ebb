"""One cluster, and one release that is for all tests that leave it as they found it."""

from contextlib import suppress
from pathlib import Path
from subprocess import check_output

import pytest

from tests.fleet.clusters import ON_NODE_1, running_cluster
from tests.server.conftest import STRICT, anyio_backend, create, strict_policy  # noqa: F401

SETTINGS = (
    *("vm/overcommit_*", "vm/panic_on_oom", "kernel/panic*", "kernel/keys/*", "kernel/hostname", "fs/inotify/*"),
    *("net/netfilter/nf_conntrack_max", "net/netfilter/*timeout*", "net/ipv4/conf/all/*", "net/bridge/*", "user/*"),
)
"""The kernel's settings that parts of Kubernetes write, and their neighbours."""


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.slow)
    item.add_marker(pytest.mark.timeout(900))  # The first also waits for the cluster.


def state_of_this_machine():
    """Other tests run containers meanwhile, so it has only such links, rules and mounts as a cluster makes."""
    found = {str(path): path.read_text() for pattern in SETTINGS for path in Path("/proc/sys").glob(pattern)}
    lines = check_output("iptables-save 2>&1; ip -oneline link; ip route; findmnt --raw", shell=True, text=True)
    signs = ("KUBE-", "CNI-", ": node", ": cni", "10.244.", "10.99.", "kubelet", "sandbox-cluster-")
    return found | {"lines": [line for line in lines.splitlines() if any(sign in line for sign in signs)]}


def processes_of(cluster):
    for file in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if f"KUBECONFIG={cluster.folder}/".encode() in file.read_bytes():
                yield file.parent.name


@pytest.fixture(scope="package")
def cluster():
    before = state_of_this_machine()
    with running_cluster() as running:
        cgroups = (running.folder / "cgroups").read_text().split()
        yield running
        assert state_of_this_machine() == before
    if not (running.folder / "pid").exists():
        left = [path for path in (running.folder, *map(Path, cgroups)) if path.exists()]
        assert (left, list(processes_of(running)), state_of_this_machine()) == ([], [], before)


@pytest.fixture(scope="package")
def served(cluster):
    """It has the name, the policies and the tokens of the server's fixture, so that the same tests run on it."""
    policies = ["default", "evaluation", "accept-edits", {"name": "strict", "policy": STRICT}, "task"]
    with cluster.release(policies=policies, gateway=ON_NODE_1, check={"enabled": True}) as release:
        release.new_token("other")
        yield release


def pytest_collection_modifyitems(items):
    """Of the server's tests that run on several kinds of sandbox, each runs here once, on its first remote kind."""
    seen = set()

    def is_wanted(item):
        if not item.path.is_relative_to(Path(__file__).parent) or "make" not in item.fixturenames:
            return True
        first = item.callspec.params["make"].startswith("remote") and item.originalname not in seen
        seen.update([item.originalname] * first)
        return first

    items[:] = filter(is_wanted, items)
