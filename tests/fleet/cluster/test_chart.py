"""What the chart promises an operator."""

import base64
import json
import os
import re

import pytest
import yaml
from cryptography import x509

from sandbox import RemoteError, __version__
from tests.fleet.clusters import NODES, ROOT, ClusterError
from tests.support import bash, until, write

MARKER = "marker-1414213562373095"


def account_of(release):
    return f"system:serviceaccount:{release.name}:{release.name}-gateway"


def test_the_chart_has_the_packages_version():
    chart = yaml.safe_load((ROOT / "charts/sandbox/Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("image.repository=", "images/kubernetes.Dockerfile"),
        ("managedpolicy.prompts=false", "managedpolicy"),
        ("worker.runtimeClass=kata", "runtimeClass"),
        ("tls.enabled=false", "in the clear"),
        ("publicUrl=http://sandbox.example.com", "publicUrl"),
        ("images[0].name=tasks/*,images[0].warm=1", "is a pattern"),
        ("gateway.env[0].name=SANDBOX_WEBHOOK_URL", "Set publicUrl"),
        ("identity.secretName=own", "identity.certificate"),
    ],
)
def test_values_that_would_not_do_what_they_seem_to_are_refused(cluster, setting, complaint):
    with pytest.raises(ClusterError, match=complaint):
        cluster.script("helm", "template", ROOT / "charts/sandbox", "--set=image.repository=example", "--set", setting)


def test_the_api_server_takes_what_the_manuals_values_give(cluster):
    (values,) = re.findall(r"^```yml\n(.*?)^```$", (ROOT / "docs/kubernetes.md").read_text(), re.MULTILINE | re.DOTALL)
    options = ("--set=image.repository=example", "--no-hooks", "--values=-")
    manifests = cluster.script("helm", "template", ROOT / "charts/sandbox", *options, input=values)
    assert cluster.kubectl("create", "--dry-run=server", "--filename=-", input=manifests).count("-pool-") == 2
    assert "image: registry.example.com/tasks/python:3.12-sandbox-" in manifests


def test_no_pod_has_a_privilege_and_a_worker_has_no_secret(served, create):
    worker = served.pod_of(create())
    for pod in served.get("pods"):
        assert not {"hostNetwork", "hostPID", "hostIPC"} & set(pod["spec"])
        assert not any("hostPath" in volume for volume in pod["spec"]["volumes"])
    kinds = {kind for volume in worker["spec"]["volumes"] for kind in volume}
    assert kinds == {"name", "emptyDir", "configMap"}
    assert "PRIVATE KEY" not in json.dumps(served.get("configmaps"))

    look = "grep -E '^(Uid|CapBnd|NoNewPrivs)' /proc/1/status | cut -f2; test -w /home/sandbox || echo read-only"
    unprivileged = ["1000", "0" * 16, "1", "read-only"]
    assert served.in_gateway("sh", "-c", look).split() == unprivileged
    look += "; test -e /var/run/secrets || echo no-token; cat /proc/1/uid_map"
    *found, _, first_id_on_node, _ = served.kubectl("exec", worker["metadata"]["name"], "--", "sh", "-c", look).split()
    assert (found, int(first_id_on_node) > 0) == ([*unprivileged, "no-token"], True)


def test_commands_are_refused_the_system_calls_that_a_runtimes_profile_would_refuse(create):
    code = """
import ctypes, errno
libc = ctypes.CDLL(None, use_errno=True)
for call in (lambda: libc.syscall(425, 1, None), lambda: libc.socket(40, 99, 0), lambda: libc.unshare(0x10000000)):
    print(call(), errno.errorcode[ctypes.get_errno()])
"""
    result = bash(create({"calls.py": code}, policy="evaluation"), "python3 calls.py")
    assert result.stdout == "-1 EPERM\n" * 3, result.output


def test_no_command_or_output_reaches_a_pods_log(served, create):
    box = create({"a.txt": MARKER}, policy="evaluation")
    commands = ["cat a.txt; cat a.txt >&2", f"echo {MARKER} > b.txt; false", "cat a.txt > /proc/1/fd/1 > /proc/1/fd/2"]
    results = [bash(box, command) for command in commands]
    bash(box, "cat a.txt", background=True)
    box.call(MARKER, {MARKER: MARKER})
    served.http("POST", f"/v1/sandboxes/{box.id}/calls", content=MARKER)
    assert (results[0].stdout, results[0].stderr) == (MARKER, MARKER)
    logs = served.kubectl("logs", f"--selector=sandbox-id={box.id}", "--tail=-1")
    logs += served.kubectl("logs", f"deployment/{served.name}-gateway")
    assert (logs.count("Listening on"), MARKER in logs) == (2, False)


def test_the_gateway_uses_each_of_its_rights_and_lacks_none(served, create):
    """The API server's audit log has what it did: as it started, for a warm pod, and for a volume."""
    served.wait_for_pools()
    for box in (create(), create(volume=True)):
        assert bash(box, "true").status == "ok"
        box.remove()
    with pytest.raises(RemoteError, match="absent"):  # No pool has this image, so it makes a pod.
        create(image="localhost/absent:1")

    (role,) = served.get("roles")
    granted = {(resource, verb) for rule in role["rules"] for resource in rule["resources"] for verb in rule["verbs"]}
    events = map(json.loads, (served.cluster.folder / "logs/api-audit.jsonl").read_text().split("\n")[:-1])
    own = [event for event in events if event["user"]["username"] == account_of(served)]
    assert {(event["objectRef"]["resource"], event["verb"]) for event in own} == granted
    assert [event["requestURI"] for event in own if event["responseStatus"]["code"] == 403] == []


@pytest.mark.parametrize("kind", ["Pod", "StatefulSet"])
def test_the_gateways_account_can_make_no_pod_with_more_than_a_worker_has(served, kind):
    (templates,) = [each["data"] for each in served.get("configmaps") if "pod.yaml" in each.get("data", ())]

    def dry_run(text):
        pod = yaml.safe_load(text)
        owner = {"spec": {"template": pod, "selector": {"matchLabels": pod["metadata"]["labels"]}}}
        manifest = pod | {"apiVersion": "v1"} if kind == "Pod" else owner | {"apiVersion": "apps/v1"}
        manifest |= {"kind": kind, "metadata": {"name": "trial"}}
        options = ["--dry-run=server", "--validate=false", f"--as={account_of(served)}"]
        return served.kubectl("create", *options, "--filename=-", input=json.dumps(manifest))

    assert "created" in dry_run(templates["pod.yaml"])
    for old, new in (
        ("automountServiceAccountToken: false", "automountServiceAccountToken: true"),
        ("emptyDir: {}", "hostPath: {path: /nonexistent}"),
        ("drop: [ALL]", "drop: [ALL], add: [CHOWN]"),
    ):
        with pytest.raises(ClusterError, match="denied request: A worker"):
            dry_run(templates["pod.yaml"].replace(old, new))


def test_an_upgrade_keeps_secrets_and_sandboxes_and_an_uninstall_ends_the_pods(cluster):
    def secrets():
        found = release.get("secrets", "app.kubernetes.io/name=sandbox")
        return {(each["metadata"]["name"], key): text for each in found for key, text in each["data"].items()}

    def status(box, command):
        return bash(box, command).status

    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "plain"}, "handler": "runc"}
    cluster.kubectl("apply", "--filename=-", input=json.dumps(runtime))
    values = {"warm": 1, "worker": {"runtimeClassName": "plain"}, "managedPolicy": {"deny": [{"bash": "date"}]}}
    with cluster.release(**values) as release:
        box, before = release.client().create(), secrets()
        pod, waiting = release.pod_of(box), bash(box, "touch made")
        assert (pod["spec"]["runtimeClassName"], status(box, "date"), status(box, "id")) == ("plain", "denied", "ok")
        release.in_gateway("sandbox", "token", "revoke", "admin")

        release.upgrade(managedPolicy="deny: [{bash: id}]", tls={"hosts": ["sandbox.example.com"]})
        renewed = {name: text for name, text in secrets().items() if text != before[name]}
        assert set(renewed) == {(f"{release.name}-tls", key) for key in ("tls.crt", "tls.key")}
        certificate = x509.load_pem_x509_certificate(base64.b64decode(renewed[f"{release.name}-tls", "tls.crt"]))
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        assert x509.DNSName("sandbox.example.com") in names
        release.client("approver").answer(waiting.id, True)
        assert box.resume(waiting.id).applied
        assert release.http("GET", "/v1/sandboxes", "admin").status_code == 401
        # The kubelet looks at a pod's ConfigMaps once a minute, and whenever the pod changes.
        release.kubectl("annotate", "pod", pod["metadata"]["name"], "changed=yes")
        until(lambda: status(box, "id") == "denied", timeout=150)

        cluster.script("helm", "uninstall", release.name, "--namespace", release.name)
        until(lambda: not release.get("pods"), lambda: release.kubectl("get", "pods"))
        assert (len(release.get("persistentvolumeclaims")), secrets().keys()) == (1, before.keys())


@pytest.fixture
def refusal(cluster):
    """What Helm prints when the check stops an install, in a namespace with these labels. Nothing may be left."""
    name = f"test-{os.urandom(3).hex()}"

    def install(*labels, **values):
        cluster.kubectl("create", "namespace", name)
        cluster.kubectl("label", "namespace", name, "refused=yes", *labels)
        with pytest.raises(ClusterError) as refused:
            cluster.script("install", name, "--values=-", input=json.dumps(values))
        kinds = "deployments,roles,persistentvolumeclaims"
        assert cluster.kubectl("get", kinds, "--namespace", name, "--output=name") == ""
        return str(refused.value).replace(name, "NAME")

    yield install
    cluster.kubectl("delete", "namespace", name, "--wait=false")


def test_an_install_fails_with_the_remedy_where_the_api_server_refuses_a_worker(refusal):
    printed = refusal("pod-security.kubernetes.io/enforce=restricted")
    assert ("violates PodSecurity" in printed, "procMount" in printed) == (True, True), printed
    assert "kubectl label --overwrite namespace NAME pod-security.kubernetes.io/enforce=privileged" in printed


def test_an_install_fails_with_the_remedy_where_a_node_cannot_start_a_worker(refusal):
    printed = refusal(worker={"seccompProfile": "absent.json"})
    assert ("cannot load seccomp profile" in printed, "Remedy: Put the profile" in printed) == (True, True), printed


def test_an_install_fails_with_the_remedy_where_the_kernel_refuses_a_lane(cluster, refusal):
    profile = {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["mount"], "action": "SCMP_ACT_ERRNO"}]}
    for node in NODES:
        write(cluster.folder / f"node{node}/lib/kubelet/seccomp/no-mounts.json", profile)
    printed = refusal(worker={"seccompProfile": "no-mounts.json"})
    assert ("Cause: Lanes do not work" in printed, "Remedy: The pod must be able" in printed) == (True, True), printed


def test_an_install_fails_where_a_policy_is_broken(refusal):
    printed = refusal(managedPolicy={"denny": []})
    assert ("managed.yaml" in printed, "denny" in printed, "Remedy: Correct it" in printed) == (True,) * 3, printed
