"""What the gateway does when pods, nodes and the gateway itself are lost. Pods are dear, so a test checks much."""

import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sandbox import RemoteError
from tests.server.serving import InThread
from tests.server.test_mcp_endpoint import mcp_client
from tests.support import bash, sleep_marker, sleepers, until

CLAIM_FROM_EIGHT_THREADS = """
import sys
from concurrent.futures import ThreadPoolExecutor
from sandbox.fleet.kubernetes_api import Kubernetes

kubernetes = Kubernetes(sys.argv[1], sys.argv[1], None, None)
pod = next(pod for pod in kubernetes.pods()[0] if pod.is_warm)
print(pod.name, sum(ThreadPoolExecutor(8).map(lambda n: kubernetes.claim(pod, f"racer{n}"), range(8))))
"""


class LongCall:
    """A command that counts its runs in the file `runs`, and then sleeps until it is woken."""

    def __init__(self, served, box, **options):
        self._served, self._box, self.marker = served, box, sleep_marker()
        self.args = {"command": f"echo run >> runs; echo began; sleep {self.marker}; echo woken", "timeout": 170}
        self.outcome = InThread(lambda: self._send(**options)).outcome
        until(lambda: sleepers(self.marker))

    def _send(self, **options):
        return self._box.call("bash", self.args, **options)

    def wake(self):
        os.kill(int(sleepers(self.marker)[0]), signal.SIGTERM)

    def status_on_record(self):
        (call,) = self._served.client().audit(sandbox=self._box.id, text=self.marker)
        return call["status"]


class KeyedCall(LongCall):
    """The same as a bare request, which a test can send again."""

    def _send(self):
        body, key = {"tool": "bash", "args": self.args}, {"Idempotency-Key": self.marker}
        return self._served.http("POST", f"/v1/sandboxes/{self._box.id}/calls", headers=key, json=body)

    def again(self):
        return self._send()

    def again_once_reached(self):
        """A busy machine can take longer to start a worker than the gateway waits for one."""
        (response,) = until(lambda: [response] if (response := self.again()).status_code != 503 else [])
        return response


def claimed(served):
    """The ids that Kubernetes has a pod or a StatefulSet for."""
    found = served.get("pods,statefulsets", "sandbox-id")
    return {each["metadata"]["labels"]["sandbox-id"] for each in found}


def refusal(box):
    """Why a call is refused. One that meets a connection before it has failed is cut off, and is made again."""

    def refused():
        try:
            assert bash(box, "true").fault
        except RemoteError as error:
            return error
        return None

    return until(refused)


def kill_program(pod, word):
    """Kill the program of one of our pods from outside, as the kernel does when memory runs out."""
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            words, cgroups = (folder / "cmdline").read_bytes().split(b"\0"), (folder / "cgroup").read_text()
        except OSError:
            continue
        if pod["metadata"]["uid"] in cgroups and b"python" in words[0] and word in words:
            return os.kill(int(folder.name), signal.SIGKILL)
    raise AssertionError(f"{pod['metadata']['name']} has no such program.")


def test_racing_claims_never_share_a_pod_and_a_pod_that_nobody_has_is_deleted(cluster, served, create):
    served.wait_for_pools()
    orphan, winners = cluster.script("run", sys.executable, "-c", CLAIM_FROM_EIGHT_THREADS, served.name).split()
    assert winners == "1"

    boxes = list(ThreadPoolExecutor(3).map(lambda n: create({"n": str(n)}), range(3)))
    assert [bash(box, "cat n").output for box in boxes] == ["0", "1", "2"]
    pods = [served.pod_of(box)["metadata"] for box in boxes]
    assert len({pod["name"] for pod in pods}) == 3
    assert {"-pool-" in pod["name"] for pod in pods} == {True, False}
    assert {owner["kind"] for pod in pods for owner in pod["ownerReferences"]} == {"ConfigMap"}
    until(lambda: orphan not in served.kubectl("get", "pods"))


def test_an_image_that_the_nodes_lack_is_refused_with_the_remedy_and_leaves_nothing(served, create):
    with pytest.raises(RemoteError, match=r"cannot start.*sandbox image pack.*localhost/missing"):
        create(image="localhost/missing:1")
    until(lambda: not claimed(served), lambda: served.kubectl("get", "pods"))


@pytest.mark.anyio
async def test_a_lost_pod_cuts_its_call_off_and_leaves_its_log(served, create):
    box, printed = create(policy="evaluation", name="mcp"), []
    call = LongCall(served, box, on_output=lambda _, text: printed.append(text))
    until(lambda: printed and call.status_on_record() == "running")
    pod = served.pod_of(box)
    served.kubectl("delete", "pod", pod["metadata"]["name"], "--grace-period=0", "--force")

    result = call.outcome()
    assert (result.status, result.fault, "cut off" in result.output) == ("error", True, True), result
    refused = refusal(box)
    assert (refused.status, "Create another" in str(refused)) == (410, True), refused
    until(lambda: call.status_on_record() != "running")
    assert call.status_on_record() in ("interrupted", "error")
    assert "sandbox_sandboxes_lost 1.0" in served.http("GET", "/metrics", "approver").text

    async with mcp_client(served, "/mcp", "auto") as client:  # Its client could not create another.
        told, fresh = [await client.call_tool("bash", {"command": "ls"}) for _ in range(2)]
    assert (told.is_error, "pod was lost" in told.content[0].text, fresh.is_error) == (True, True, False)
    assert box.id not in [info.id for info in served.client().sandboxes()]


def test_a_worker_that_crashes_keeps_its_files_and_runs_nothing_again(served, create):
    box = create(policy="evaluation")
    call = KeyedCall(served, box)
    kill_program(served.pod_of(box), b"worker")
    assert call.outcome().json()["type"] == call.again_once_reached().json()["type"] == "urn:sandbox:cut-off"
    assert bash(box, "cat runs").stdout == "run\n"
    assert call.status_on_record() == "interrupted"


def test_a_volume_outlasts_its_pod_with_its_history_and_requests_and_goes_with_its_sandbox(served, create):
    box, approver = create({"a.txt": "one\n"}, volume=True), served.client("approver")
    assert (box.info.volume, box.info.expires_after_idle) == (True, None)
    mark, waiting = box.checkpoint(), bash(box, "echo two > a.txt")
    served.kubectl("delete", "pod", served.pod_of(box)["metadata"]["name"])
    until(lambda: served.http("GET", f"/v1/sandboxes/{box.id}/history").status_code == 200)

    approver.answer(waiting.id, True)
    assert box.resume(waiting.id).applied
    assert box.download("a.txt") == b"two\n"
    assert served.http("POST", f"/v1/workspaces/{box.id}/rewind", "approver", json={"to": mark.id}).status_code == 200
    assert box.download("a.txt") == b"one\n"

    assert box.id in served.kubectl("get", "persistentvolumeclaims")
    box.remove()
    until(lambda: box.id not in served.kubectl("get", "pods,statefulsets,persistentvolumeclaims"))


def test_an_unused_sandbox_expires_with_its_pod_unless_a_job_runs(served, create):
    busy = create(policy="evaluation", expires_after_idle=4)
    marker = sleep_marker()
    assert bash(busy, f"sleep {marker}", background=True).job
    idle = create(expires_after_idle=4)
    until(lambda: idle.id not in claimed(served))
    assert [info.id for info in served.client().sandboxes()] == [busy.id]
    os.kill(int(sleepers(marker)[0]), signal.SIGTERM)
    until(lambda: not served.client().sandboxes())


def test_a_kill_and_an_upgrade_of_the_gateway_lose_no_sandbox_call_or_request(served, create):
    asking, working, approver = create({"a.txt": "one\n"}), create(policy="evaluation"), served.client("approver")
    assert asking.info.expires_after_idle == 24 * 3600  # the chart's default
    waiting = bash(asking, "echo two > a.txt")
    calls = [LongCall(served, working, on_output=lambda *_: None)]

    creating = InThread(lambda: create(volume=True))
    (half_made,) = until(lambda: served.get("statefulsets"))
    kill_program(*served.get("pods", "app.kubernetes.io/component=gateway"), b"gateway")
    made = creating.outcome()
    calls[0].wake()
    assert calls[0].outcome().stdout.endswith("woken\n")

    calls.append(LongCall(served, working))
    changed = {"annotations": {"example.com/upgraded": "yes"}}
    served.upgrade(gateway=served.values["gateway"] | changed, worker=changed, check={"enabled": False})
    calls[1].wake()
    assert calls[1].outcome().stdout == "began\nwoken\n"
    assert (working.download("runs"), [call.status_on_record() for call in calls]) == (b"run\nrun\n", ["ok", "ok"])

    assert [request.id for request in approver.pending()] == [waiting.id]
    approver.answer(waiting.id, True)
    assert asking.resume(waiting.id).applied
    # The kill mostly comes before the third sandbox is on record. Either way, there is a volume only if it is.
    on_record = {info.id for info in served.client().sandboxes()}
    assert isinstance(made, RemoteError) or half_made["metadata"]["labels"]["sandbox-id"] == made.id
    until(lambda: claimed(served) == on_record)


def test_a_silent_node_gives_faults_and_never_a_second_run_or_a_second_pod(cluster, served, create):
    served.wait_for_pools()
    cluster.kubectl("cordon", "node1")
    try:
        served.kubectl("delete", "pods", "--selector=sandbox-state=warm", "--field-selector=spec.nodeName=node1")
        plain, durable = ThreadPoolExecutor().map(lambda on: create(policy="evaluation", volume=on), (False, True))
        served.wait_for_pools()
    finally:
        cluster.kubectl("uncordon", "node1")
    assert served.node_of(plain) == served.node_of(durable) == 2
    in_plain, in_durable, first = LongCall(served, plain), KeyedCall(served, durable), served.pod_of(durable)

    with cluster.unplugged(2):
        # Kubernetes still calls the warm pods ready, and would give a new pod to that node.
        elsewhere = InThread(create)
        result = in_plain.outcome()
        assert (result.fault, "node stopped answering" in result.output) == (True, True), result
        assert in_durable.outcome().json()["type"] == "urn:sandbox:cut-off"
        assert [call.status_on_record() for call in (in_plain, in_durable)] == ["interrupted"] * 2
        assert re.search("its node does not answer|pod was lost", str(refusal(plain)))
        assert served.node_of(elsewhere.outcome()) == 1

        until(lambda: all("deletionTimestamp" in served.pod_of(box)["metadata"] for box in (plain, durable)))
        until(lambda: refusal(plain).status == 410)
        plain.remove()
        assert in_durable.again().status_code == 503
        assert [pod["metadata"]["uid"] for pod in served.get("pods", f"sandbox-id={durable.id}")] == [
            first["metadata"]["uid"]
        ]

    until(lambda: (pod := served.pod_of(durable)) and pod["metadata"]["uid"] != first["metadata"]["uid"])
    assert not sleepers(in_durable.marker)
    assert in_durable.again_once_reached().status_code in (200, 409)  # the first run's outcome, or that it has none
    assert bash(durable, "cat runs").stdout == "run\n"
    served.in_gateway("sandbox", "audit", "verify", "--all")
