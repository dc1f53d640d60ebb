"""The chart's check before an install or an upgrade: that this cluster can run a worker's pod, and lanes in it.

A cluster can refuse at three points: its API server refuses the pod, a node cannot start it, or the kernel refuses a
lane inside it. A hook's own pod would only time out at the second. So the hook is an ordinary pod that runs `watch`:
it makes a trial pod from the worker's template, follows it, and prints the cause and the remedy for Helm to show.

    python -m sandbox.fleet.install_check watch POD_FILE SECONDS
    python -m sandbox.fleet.install_check trial [--policy=[NAME=]POLICY]...
"""

from __future__ import annotations

import json
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandbox.errors import SandboxError, SetupError

_USER_NAMESPACES = (
    "Workers need `hostUsers: false` and `procMount: Unmasked`. That takes Kubernetes 1.33 (before it, the feature "
    "gates UserNamespacesSupport and ProcMountType), containerd 2 or CRI-O, and Linux 6.3. If only some nodes have "
    "these, name them in worker.nodeSelector."
)
_REMEDIES = {
    "^A policy": "Correct it in `policies` or `managedPolicy`.",
    "PodSecurity": (
        "Pod Security refuses the unmasked /proc that lanes need, though the pod is not root and has no capabilities. "
        "Keep the namespace for this release, and run: "
        "kubectl label --overwrite namespace NAMESPACE pod-security.kubernetes.io/enforce=privileged"
    ),
    "RuntimeClass|no runtime for": "Set worker.runtimeClassName to a class that the nodes have, or leave it empty.",
    "seccomp": "Put the profile that worker.seccompProfile names on every node, or leave that value empty.",
    "quota|LimitRange|m(in|ax)imum .* usage": "Raise the namespace's quota or limits, or change worker.resources.",
    "admission webhook|AdmissionPolicy|security context constraint": (
        "Exempt the namespace from that rule. Workers need `hostUsers: false`, `procMount: Unmasked`, and a seccomp "
        "profile other than RuntimeDefault. They need no root, no capability and no host path."
    ),
    "nodes are available": "Change worker.resources, worker.nodeSelector or worker.tolerations, or add a node.",
    "^Lanes": (
        "The pod must be able to make user namespaces and mount in them. If you set worker.seccompProfile, it must "
        "allow that. Else check that user.max_user_namespaces is not 0 on the nodes, that AppArmor or SELinux does not "
        "forbid it (worker.appArmorProfile, worker.seLinuxOptions), and that the runtime is not gVisor."
    ),
    "^Previews": "The kubelet's folder must be able to hold an overlay's upper layer, as on ext4 or XFS.",
    "[Pp]ull": "Check image.repository, image.tag and image.pullSecrets.",
    "hostUsers|procMount|user namespace|idmap": _USER_NAMESPACES,
}
"""By a pattern in the cause. The first that matches counts."""
_OTHERWISE = "See `kubectl get events --namespace NAMESPACE`. If the nodes are only slow, raise check.timeoutSeconds."
_LASTING = 3
"""How often a node must report the same failure before we take it for more than a passing one."""


def trial(*options: str) -> None:
    """In the trial pod, do what a worker would. Raises `SandboxError` with the cause."""
    from sandbox.fleet.pod_filter import filter_system_calls
    from sandbox.policy import PolicySource
    from sandbox.workspace.checkup import examine

    filter_system_calls()
    os.environ["XDG_STATE_HOME"] = "/work/state"
    os.mkdir(workspace := "/work/workspace")
    try:
        policies = [PolicySource(workspace, option.rpartition("=")[2]).current() for option in options]
    except SandboxError as error:
        raise SetupError(f"A policy cannot be used: {error}") from None
    for finding in examine("bubblewrap", workspace, policies[0]).findings:
        if finding.subject in ("lanes", "previews") and finding.state != "ok":
            raise SetupError(f"{finding.subject.capitalize()} do not work in the pod: {finding.text}")


def watch(pod_file: str, seconds: str) -> None:
    """Run the trial pod to its end. Raises `SandboxError` with the cause and the remedy."""
    from kubernetes import client, config

    config.load_incluster_config()  # type: ignore[no-untyped-call]
    core, wanted = client.CoreV1Api(), json.loads(Path(pod_file).read_bytes())
    namespace = wanted["metadata"]["namespace"]

    def call(method: Callable[..., Any], **arguments: object) -> Any:
        try:
            return json.loads(method(namespace=namespace, _preload_content=False, **arguments).data)
        except client.ApiException as error:
            raise SetupError(json.loads(error.body)["message"] if error.body else error.reason) from None

    try:
        pod = call(core.create_namespaced_pod, body=wanted)
        name, about_it = pod["metadata"]["name"], f"involvedObject.uid={pod['metadata']['uid']},type=Warning"
        try:
            _require_fields_kept(pod["spec"])
            _wait_for_success(
                lambda: call(core.read_namespaced_pod, name=name)["status"],
                lambda: call(core.list_namespaced_event, field_selector=about_it)["items"],
                float(seconds),
            )
        finally:
            with suppress(SetupError):
                call(core.delete_namespaced_pod, name=name)
    except SetupError as error:
        remedy = next((remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, str(error))), _OTHERWISE)
        # Helm would show a line break or a double quote as an escape.
        cause, remedy = " ".join(str(error).replace('"', "'").split()), remedy.replace("NAMESPACE", namespace)
        raise SetupError(f"Sandboxes would not work here. Cause: {cause.rstrip('.')}. Remedy: {remedy}") from None


def _require_fields_kept(spec: dict[str, Any]) -> None:
    """An API server drops, without a word, the fields of features that are off."""
    if spec.get("hostUsers") is not False or spec["containers"][0]["securityContext"].get("procMount") != "Unmasked":
        raise SetupError("The API server dropped hostUsers or procMount from the pod.")


def _wait_for_success(status_of_pod: Callable[[], Any], warnings_about_pod: Callable[[], Any], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while (status := status_of_pod())["phase"] != "Succeeded":
        if status["phase"] == "Failed":
            ends = [each["state"].get("terminated", {}) for each in status.get("containerStatuses", ())]
            said = (each.get("message") or each.get("reason") for each in (*ends, status))
            raise SetupError(next(filter(None, said), "The trial pod failed.").strip())
        warnings = sorted(warnings_about_pod(), key=lambda event: event.get("count", 0))
        if warnings and warnings[-1].get("count", 0) >= _LASTING:
            raise SetupError(warnings[-1]["message"])
        if time.monotonic() > deadline:
            raise SetupError(warnings[-1]["message"] if warnings else f"The trial pod did not end in {seconds:g} s.")
        time.sleep(0.3)


if __name__ == "__main__":
    steps: dict[str, Callable[..., None]] = {"watch": watch, "trial": trial}
    try:
        steps[sys.argv[1]](*sys.argv[2:])
    except SandboxError as failure:
        sys.exit(str(failure))
