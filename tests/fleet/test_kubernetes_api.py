"""Reading what Kubernetes says of a pod, and filling in the chart's templates. Neither needs a cluster."""

import pytest

from sandbox.errors import SetupError
from sandbox.fleet.kubernetes_api import Pod, PodKind, PodTemplates


def pod(**status):
    containers = [{"ports": [{"name": "other", "containerPort": 1}, {"name": "worker", "containerPort": 8400}]}]
    metadata = {"name": "a", "uid": "1", "labels": {}}
    return Pod.of({"metadata": metadata, "spec": {"containers": containers}, "status": status})


def waiting(reason, **more):
    return {"containerStatuses": [{"state": {"waiting": {"reason": reason, "message": f"in {reason}"}}, **more}]}


UNSCHEDULABLE = {"type": "PodScheduled", "status": "False", "message": "no node has room"}
CRASHED = {"terminated": {"exitCode": 125, "reason": "Error", "message": "No lane can be started.\n"}}


@pytest.mark.parametrize(
    ("status", "failed", "has_image", "ended", "trouble"),
    [
        ({}, False, True, False, ""),
        ({"conditions": [UNSCHEDULABLE]}, False, True, False, "no node has room"),
        (waiting("ContainerCreating"), False, True, False, ""),
        (waiting("ImagePullBackOff"), False, False, False, "in ImagePullBackOff"),
        (waiting("ErrImageNeverPull"), True, False, False, "in ErrImageNeverPull"),
        (waiting("CrashLoopBackOff", lastState=CRASHED), True, True, False, "No lane can be started."),
        ({"phase": "Failed", "reason": "Evicted", "message": "over its disk"}, False, True, True, "over its disk"),
    ],
)
def test_a_pod_says_what_is_wrong_with_it(status, failed, has_image, ended, trouble):
    read = pod(**status)
    assert (read.failed, read.has_image, read.ended, read.trouble) == (failed, has_image, ended, trouble)


def test_a_pod_is_reached_at_its_workers_port():
    assert (pod().address, pod(podIP="192.0.2.1").address) == (None, ("192.0.2.1", 8400))


def test_what_a_client_names_stays_one_value_in_a_template(tmp_path):
    for name in ("pod", "image-pod"):
        (tmp_path / f"{name}.yaml").write_text("metadata: {}\nspec: {image: a/__IMAGE__, args: [__WORKDIR__]}")
    filled = PodTemplates(tmp_path).pod(PodKind("x, hostPID: true, y: __WORKDIR__", "/$(SANDBOX_POD_UID)"))
    assert filled["spec"] == {"image": "a/x, hostPID: true, y: __WORKDIR__", "args": ["/$$(SANDBOX_POD_UID)"]}


@pytest.mark.parametrize("text", [None, "[]", "a: [", "metadata: {}"])
def test_a_broken_template_is_refused_at_the_start(tmp_path, text):
    if text:
        (tmp_path / "pod.yaml").write_text(text)
    with pytest.raises(SetupError, match="template"):
        PodTemplates(tmp_path)
