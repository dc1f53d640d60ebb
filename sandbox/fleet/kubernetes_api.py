"""All that the gateway asks of Kubernetes, through its official client. Every method blocks.

The operator's chart decides what a worker's pod looks like. The gateway only fills in a template, and sets two labels.
"""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple, Self

import yaml
from kubernetes import client, config, watch
from kubernetes.client.exceptions import ApiException
from urllib3.exceptions import HTTPError

from sandbox.errors import SandboxError, SetupError

STATE, SANDBOX_ID = "sandbox-state", "sandbox-id"
"""Labels. A pool's Deployment selects the state `warm`, so it lets go of a pod that is `claimed`, and makes another."""
_IMAGE, _WORKDIR = "sandbox-image", "sandbox-workdir"
"""Annotations, since a label cannot hold either."""
_DATA = "data"
"""The pod's volume that has the workspace and its state."""
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_REQUEST_TIMEOUT, _WATCH_FOR = 20, 120
_CONNECTIONS = 64
_CANNOT_START = ("CrashLoopBackOff", "CreateContainerConfigError", "ErrImageNeverPull", "InvalidImageName")
_CANNOT_PULL = ("ErrImagePull", "ErrImageNeverPull", "ImagePullBackOff")

Manifest = dict[str, Any]


class KubernetesError(SandboxError):
    """The API server refused a request, or could not be reached. Then `status` is None."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class PodKind(NamedTuple):
    """What a pod is made for. Both are empty for the product's own image."""

    image: str = ""
    workdir: str = ""


@dataclass(frozen=True, slots=True)
class Pod:
    """What the gateway needs to know of a worker's pod."""

    name: str
    uid: str
    kind: PodKind
    sandbox: str | None
    """None while it is in a pool."""
    in_stateful_set: bool
    node: str | None
    address: tuple[str, int] | None
    accepted: bool
    """Whether its node has taken notice of it."""
    ready: bool
    ended: bool
    """Whether it is being deleted or was evicted. It then never runs again."""
    failed: bool
    """Whether a container has failed, or cannot be started as it is."""
    has_image: bool
    """False once an attempt to get it has failed."""
    trouble: str
    """What Kubernetes says is wrong with it, if anything."""

    @property
    def is_warm(self) -> bool:
        return bool(self.ready and self.address and not self.sandbox and not self.ended)

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        metadata, spec, status = manifest["metadata"], manifest["spec"], manifest.get("status", {})
        annotations = metadata.get("annotations", {})
        ports = [
            each["containerPort"] for each in spec["containers"][0].get("ports", ()) if each.get("name") == "worker"
        ]
        conditions = {each["type"]: each for each in status.get("conditions", ())}
        containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
        states = [each.get(key, {}) for each in containers for key in ("state", "lastState")]
        exits = [state["terminated"] for state in states if state.get("terminated", {}).get("exitCode")]
        waits = {state["waiting"].get("reason"): state["waiting"] for state in states if "waiting" in state}
        blocked = [waits[reason] for reason in (*_CANNOT_START, *_CANNOT_PULL) if reason in waits]
        remarks = [status, conditions.get("DisruptionTarget", {}), *exits, *blocked, conditions.get("PodScheduled", {})]
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            kind=PodKind(annotations.get(_IMAGE, ""), annotations.get(_WORKDIR, "")),
            sandbox=metadata["labels"].get(SANDBOX_ID),
            in_stateful_set=any(owner["kind"] == "StatefulSet" for owner in metadata.get("ownerReferences", ())),
            node=spec.get("nodeName"),
            address=(status["podIP"], ports[0]) if status.get("podIP") and ports else None,
            accepted="startTime" in status,
            ready=conditions.get("Ready", {}).get("status") == "True",
            ended="deletionTimestamp" in metadata or status.get("phase") in ("Failed", "Succeeded"),
            failed=bool(exits) or any(reason in waits for reason in _CANNOT_START),
            has_image=not any(reason in waits for reason in _CANNOT_PULL),
            trouble=next(filter(None, (each.get("message") or each.get("reason") for each in remarks)), "").strip(),
        )


class PodTemplates:
    """The chart's folder of templates. Each is read when it is needed, so an upgrade counts without a restart."""

    def __init__(self, folder: Path) -> None:
        self._pod, self._image_pod, self._volume = (folder / f"{name}.yaml" for name in ("pod", "image-pod", "volume"))
        self.pod(PodKind())

    @property
    def has_volumes(self) -> bool:
        return self._volume.exists()

    def pod(self, kind: PodKind) -> Manifest:
        template = _load(self._image_pod if kind.image else self._pod)
        filled: Manifest = _filled(template, {"__IMAGE__": kind.image, "__WORKDIR__": kind.workdir})
        if not (isinstance(filled.get("metadata"), dict) and isinstance(filled.get("spec"), dict)):
            raise SetupError(f"The templates in {self._pod.parent} must each have a pod's `metadata` and `spec`.")
        return filled

    def volume(self) -> Manifest:
        return _load(self._volume)


class Kubernetes:
    """One release's worker pods, in one namespace. Thread-safe."""

    def __init__(self, release: str, namespace: str | None, templates: PodTemplates, owner: str | None) -> None:
        """`owner` names a ConfigMap of the release. Pods are deleted with it, so an uninstall leaves none."""
        self.release, self.templates = release, templates
        self._namespace = namespace or (_OWN_NAMESPACE.read_text().strip() if _OWN_NAMESPACE.exists() else "default")
        self._labels = {"app.kubernetes.io/instance": release, "app.kubernetes.io/component": "worker"}
        self._selector = ",".join(f"{name}={value}" for name, value in self._labels.items())
        api = client.ApiClient(_configuration())
        self._core, self._apps = client.CoreV1Api(api), client.AppsV1Api(api)
        self._owners = []
        if owner:
            uid = self._call(self._core.read_namespaced_config_map, name=owner)["metadata"]["uid"]
            self._owners.append({"apiVersion": "v1", "kind": "ConfigMap", "name": owner, "uid": uid})

    def pods(self) -> tuple[list[Pod], str]:
        """All of them, and the version from which to follow their changes."""
        found = self._call(self._core.list_namespaced_pod, label_selector=self._selector)
        return [Pod.of(each) for each in found["items"]], found["metadata"]["resourceVersion"]

    def follow_pods(
        self, version: str, listed: Callable[[list[Pod]], None], changed: Callable[[Pod, bool], None], stop: Event
    ) -> None:
        """Report each change, and whether the pod still exists. Where some were missed, all are `listed` again."""
        since: str | None = version
        while not stop.is_set():
            try:
                if since is None:
                    pods, since = self.pods()
                    listed(pods)
                for event in watch.Watch().stream(  # type: ignore[no-untyped-call]
                    self._core.list_namespaced_pod,
                    namespace=self._namespace,
                    label_selector=self._selector,
                    resource_version=since,
                    allow_watch_bookmarks=True,
                    timeout_seconds=_WATCH_FOR,
                    _request_timeout=(_REQUEST_TIMEOUT, _WATCH_FOR + _REQUEST_TIMEOUT),
                    deserialize=False,
                ):
                    since = event["object"]["metadata"]["resourceVersion"]
                    if event["type"] != "BOOKMARK":
                        changed(Pod.of(event["object"]), event["type"] != "DELETED")
            except Exception as error:  # Whatever it was, the gateway is blind until the pods are listed again.
                since = None
                if not stop.wait(1):
                    logging.getLogger("sandbox").warning("Lost track of the pods, and will list them again: %s", error)

    def claim(self, pod: Pod, sandbox: str) -> bool:
        """Take a pod out of its pool. False if it has been taken or deleted meanwhile."""
        patch = [
            {"op": "test", "path": "/metadata/uid", "value": pod.uid},
            {"op": "test", "path": f"/metadata/labels/{STATE}", "value": "warm"},
            {"op": "replace", "path": f"/metadata/labels/{STATE}", "value": "claimed"},
            {"op": "add", "path": f"/metadata/labels/{SANDBOX_ID}", "value": sandbox},
            {"op": "add", "path": "/metadata/ownerReferences", "value": self._owners},
        ]
        try:
            return not Pod.of(self._call(self._core.patch_namespaced_pod, name=pod.name, body=patch)).ended
        except KubernetesError as error:
            if error.status not in (404, 409, 422):
                raise
            return False

    def create_pod(self, sandbox: str, kind: PodKind, avoid: Collection[str]) -> str:
        """Gives the pod's name. It goes to one of the nodes in `avoid` only if no other will do."""
        pod, name = self._template(sandbox, kind, avoid), self._name(sandbox)
        pod["metadata"] |= {"name": name, "ownerReferences": self._owners}
        self._call(self._core.create_namespaced_pod, body={"apiVersion": "v1", "kind": "Pod", **pod})
        return name

    def create_stateful_set(self, sandbox: str, kind: PodKind, avoid: Collection[str]) -> str:
        """Gives the name of its pod. Kubernetes starts the next only once the last is known to have stopped.

        It has no owner, so the volume outlasts an uninstall, as the gateway's own does.
        """
        pod, name = self._template(sandbox, kind, avoid), self._name(sandbox)
        pod["spec"]["volumes"] = [each for each in pod["spec"].get("volumes", ()) if each["name"] != _DATA]
        labels = {**self._labels, SANDBOX_ID: sandbox}
        spec = {
            "replicas": 1,
            "serviceName": name,
            "selector": {"matchLabels": labels},
            "template": pod,
            "volumeClaimTemplates": [{"metadata": {"name": _DATA}, "spec": self.templates.volume()}],
            "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Delete", "whenScaled": "Retain"},
        }
        metadata = {"name": name, "labels": labels}
        body = {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": metadata, "spec": spec}
        self._call(self._apps.create_namespaced_stateful_set, body=body)
        return f"{name}-0"

    def stateful_sets(self) -> list[str]:
        """The ids of the sandboxes that have one."""
        found = self._call(self._apps.list_namespaced_stateful_set, label_selector=f"{self._selector},{SANDBOX_ID}")
        return [each["metadata"]["labels"][SANDBOX_ID] for each in found["items"]]

    def delete_pod(self, name: str) -> None:
        """Never by force, which would let a second pod start while the first may still run."""
        self._delete(self._core.delete_namespaced_pod, name)

    def delete_stateful_set(self, sandbox: str) -> None:
        """Its pod and its volume go with it."""
        self._delete(self._apps.delete_namespaced_stateful_set, self._name(sandbox))

    def _name(self, sandbox: str) -> str:
        return f"{self.release[:30].rstrip('-.')}-{sandbox}"  # A StatefulSet's name can have 52 characters.

    def _template(self, sandbox: str, kind: PodKind, avoid: Collection[str]) -> Manifest:
        pod = self.templates.pod(kind)
        _part(pod, "metadata", "labels").update({**self._labels, STATE: "claimed", SANDBOX_ID: sandbox})
        if avoid:
            fields = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in avoid]
            nodes = _part(pod, "spec", "affinity", "nodeAffinity")
            preferred = nodes.setdefault("preferredDuringSchedulingIgnoredDuringExecution", [])
            preferred.append({"weight": 100, "preference": {"matchFields": fields}})
        return pod

    def _delete(self, method: Callable[..., Any], name: str) -> None:
        try:
            self._call(method, name=name)
        except KubernetesError as error:
            if error.status != 404:
                raise

    def _call(self, method: Callable[..., Any], **arguments: object) -> Any:
        """The answer as plain JSON, since the client takes longer to build its models than the request takes."""
        try:
            how = {"_preload_content": False, "_request_timeout": _REQUEST_TIMEOUT}
            return json.loads(method(namespace=self._namespace, **how, **arguments).data)
        except ApiException as error:
            why = error.reason
            with suppress(ValueError, KeyError, TypeError):
                why = json.loads(error.body or "")["message"]
            raise KubernetesError(f"Kubernetes refused the gateway: {why}.", error.status) from None
        except (HTTPError, OSError) as error:
            raise KubernetesError(f"The gateway cannot reach Kubernetes: {error}.") from None


def _configuration() -> Any:
    found = client.Configuration()
    try:
        if path := os.environ.get("KUBECONFIG"):
            config.load_kube_config(path, client_configuration=found)  # type: ignore[no-untyped-call]
        else:
            config.load_incluster_config(found)  # type: ignore[no-untyped-call]
    except config.ConfigException as error:
        raise SetupError(
            f"Found no cluster: {error} Run this in a pod, as the chart does, or set KUBECONFIG."
        ) from None
    found.connection_pool_maxsize = _CONNECTIONS
    return found


def _load(path: Path) -> Manifest:
    try:
        loaded = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (OSError, yaml.YAMLError) as error:
        raise SetupError(f"Cannot read the template {path}: {error}") from None
    if not isinstance(loaded, dict):
        raise SetupError(f"The template {path} must be a mapping.")
    return loaded


def _filled(value: Any, words: Mapping[str, str]) -> Any:
    """Words are replaced inside parsed strings, so nothing that a client names can add a field to a pod."""
    if isinstance(value, dict):
        return {key: _filled(each, words) for key, each in value.items()}
    if isinstance(value, list):
        return [_filled(each, words) for each in value]
    if isinstance(value, str):
        # Kubernetes would expand $(NAME).
        return re.sub("|".join(words), lambda word: words[word[0]].replace("$", "$$"), value)
    return value


def _part(manifest: Manifest, *keys: str) -> Manifest:
    """The mapping under these keys, which is made if it is missing or null."""
    for key in keys:
        manifest[key] = manifest.get(key) or {}
        manifest = manifest[key]
    return manifest
