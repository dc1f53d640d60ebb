"""Real workers on the loopback, with the real port to which they replicate."""

import json
import ssl
import subprocess
from ipaddress import ip_address
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import pytest

from sandbox import Status
from sandbox.audit.database import log_path
from sandbox.audit.query.logs import Log, workspace_of
from sandbox.errors import SandboxError
from sandbox.fleet import trust, worker_protocol
from sandbox.lanes.network.addresses import Target
from sandbox.lanes.network.reserved_ports import ANY_PRIVATE_HOST, is_reserved, reserved
from sandbox.policy.merging import AuditTarget
from sandbox.remote.wire import CUT_OFF
from tests.fleet.workers import ReplicaPort, WorkerProcess, certificate_files, free_port
from tests.installed import SANDBOX
from tests.receivers import Collector, Receiver
from tests.server.serving import InThread
from tests.support import bash, until, write

OFFERED = ("--policy=default", "--policy=evaluation")


@pytest.fixture
def gateway(tmp_path):
    port = ReplicaPort(tmp_path / "gateway").start()
    yield port
    port.stop()


@pytest.fixture
def start(tmp_path, gateway):
    started = []

    def start(*options, folder=tmp_path):
        started.append(WorkerProcess(folder / f"pod{len(started)}", gateway, *(options or OFFERED)))
        return started[-1].start()

    yield start
    for worker in started:
        if worker.process.returncode is None:
            code, printed = worker.stop()
            assert code == 0 and "File " not in printed, printed


def policy_file(tmp_path, text):
    (tmp_path / "own.yaml").write_text(text)
    return f"--policy={tmp_path / 'own.yaml'}"


def test_a_worker_obeys_only_the_gateway_and_is_claimed_once(start, gateway, tmp_path):
    worker = start()
    stranger = trust.GatewayIdentity(*certificate_files(tmp_path / "stranger"))
    itself = trust.GatewayIdentity(str(worker.root / "worker/identity.pem"), None)
    for tls in (trust.pinning(None), stranger.introducing, itself.introducing):
        with pytest.raises((httpx.TransportError, ssl.SSLError)):
            worker.http("GET", "/v1/worker", tls=tls)
    with pytest.raises(httpx.ConnectError):  # as when another pod has been given a sandbox's address
        worker.http("GET", "/v1/worker", tls=gateway.identity.context_for(Path(gateway.certificate).read_text()))
    introduction = worker_protocol.Introduction(**worker.http("GET", "/v1/worker").json())
    with pytest.raises(SandboxError, match="Another pod"):
        trust.certificate_of(introduction, "another pod's")

    assert worker.http("GET", f"/v1/sandboxes/{worker.id}").status_code == 404
    assert worker.try_claim({"../a": ""}).status_code == 422
    assert worker.try_claim(policy="auto").status_code == 409
    ids = [worker.id, "second", "third"]
    claims = [InThread(lambda id=id: worker.try_claim({id: "one\n"}, id=id)) for id in ids]
    statuses = [claim.outcome().status_code for claim in claims]
    assert sorted(statuses) == [201, 409, 409]
    worker.id = ids[statuses.index(201)]
    assert bash(worker.claim({"ignored": ""}), "ls").output == f"{worker.id}\n"
    other = {"Authorization": "Bearer other:admin:admin"}
    for method, path in (("GET", f"/v1/sandboxes/{worker.id}"), ("DELETE", "/v1/operations/key")):
        assert worker.http(method, path, headers=other).status_code == 404


def test_a_sandbox_goes_on_after_its_worker_is_killed(start, gateway):
    worker = start()
    box = worker.claim({"a.txt": "one\n"})
    first, second = (bash(box, f"echo {word} > {word}.txt") for word in ("two", "three"))
    assert [entry.request.id for entry in gateway.waiting(worker.id)] == [first.id, second.id]
    worker.client("approver").answer(first.id, True)
    assert [entry.request.id for entry in gateway.waiting(worker.id)] == [second.id]
    assert box.resume(first.id).status is Status.OK

    def slow_call():
        body = json.dumps({"tool": "bash", "args": {"command": "sleep 600"}})
        return worker.http("POST", f"/v1/sandboxes/{worker.id}/calls", headers={"Idempotency-Key": "k"}, content=body)

    cut_off = InThread(slow_call)
    until(lambda: gateway.statuses(worker.id) == ["ok", "pending", "running"])
    worker.kill()
    assert isinstance(cut_off.outcome(), httpx.TransportError)
    worker.pod_uid = "a new pod on the same volume"
    worker.start()

    until(lambda: gateway.statuses(worker.id) == ["ok", "pending", "interrupted"])
    assert slow_call().json()["type"] == CUT_OFF
    assert worker.try_claim(id="other").status_code == 409
    worker.client("approver").answer(second.id, True)
    resumed = box.resume(second.id)
    assert resumed.status is Status.OK and "restarted" in resumed.output
    assert box.undo(first.id).status is Status.OK
    assert bash(box, "cat *.txt").output == "one\nthree\n"
    assert worker.stop() == (0, "")
    assert gateway.statuses(worker.id) == ["ok", "ok", "interrupted", "ok", "ok"]


@pytest.mark.slow
def test_lanes_that_were_started_ahead_follow_the_claims_policy_and_files(start, tmp_path):
    worker = start("--policy=evaluation", policy_file(tmp_path, "extends: evaluation\ndeny: [{read: notes.txt}]\n"))
    files = {"notes.txt": "marker", ".env": "KEY=marker", ".git/HEAD": "ref: refs/heads/main\n", ".git/config": ""}
    box = worker.claim(files | {"try.sh": "cat notes.txt .env; echo x >> .git/config; touch made"}, "own")
    for command in ("sh try.sh", "cat note* .en*"):
        assert "marker" not in bash(box, command).output
    workspace = worker.root / "workspace"
    assert (workspace / "made").exists()
    assert {path: (workspace / path).read_text() for path in files} == files


def hand_over(parent, twin):
    archive = parent.http("GET", "/v1/worker/archive", params={"twin": twin.id})
    assert archive.status_code == 200, archive.text
    assert twin.http("PUT", "/v1/worker/archive", content=archive.content).status_code == 204


@pytest.mark.slow
def test_a_fork_gets_its_parents_files_or_is_refused(start, gateway):
    parent, twin = start("--policy=evaluation"), start("--policy=evaluation")
    box = parent.claim({"a.txt": "one\n"}, "evaluation")
    digest = bash(box, "head -c 2M /dev/urandom > big; export KEPT=yes; sha256sum big").stdout
    assert twin.try_claim(policy="evaluation", forked_from=parent.id).status_code == 409
    hand_over(parent, twin)
    assert twin.try_claim(policy="evaluation").status_code == 409
    copy = twin.claim(policy="evaluation", forked_from=parent.id, restrict={"deny": [{"read": "a.txt"}]})
    assert bash(copy, "echo $KEPT; sha256sum big; echo two > b.txt").stdout == f"yes\n{digest}"
    assert bash(copy, "cat a.txt").status is Status.DENIED
    assert bash(box, "ls").stdout == "a.txt\nbig\n"
    assert twin.http("PUT", "/v1/worker/archive", content=b"").status_code == 409
    for worker in (parent, twin):
        forks = [call.args for call in gateway.calls(worker.id) if call.tool == "fork"]
        assert forks == [{"parent": parent.id, "twin": twin.id}]


@pytest.mark.slow
def test_a_private_root_outlasts_its_worker_and_is_forked(start, busybox_image):
    parent, twin = start("--policy=default", "--policy=task"), start("--policy=default", "--policy=task")
    asked = {"policy": "task", "image": busybox_image, "workdir": "/app"}
    box = parent.claim({"a.txt": "one\n"}, **asked)
    assert bash(box, "echo two > /etc/made; pwd").stdout == f"{box.workdir}\n" == "/app\n"
    parent.kill()
    parent.start()
    hand_over(parent, twin)
    copy = twin.claim(forked_from=parent.id, **asked)
    assert bash(copy, "cat a.txt /etc/made; rm /etc/made").stdout == "one\ntwo\n"
    assert bash(box, "cat /etc/made").stdout == "two\n"


@pytest.mark.slow
def test_the_gateway_takes_every_kind_of_record_that_a_worker_writes(start, gateway):
    worker = start("--policy=auto")
    box = worker.claim(policy="auto")
    mark = box.checkpoint()
    box.call("no\0such\udcfftool", {"\udcff": [1e308, None]})
    box.call("bash", "not JSON")
    bash(box, "printf '\\377\\0' | tee $'\\377\\n'; mkdir many; cd many; seq 300 | xargs touch")
    job = box.call("bash", {"command": "touch late", "background": True, "direct": True})
    if job.status is Status.PENDING:
        worker.client("approver").answer(job.id, True)
        job = box.resume(job.id)
    box.call("job_output", {"job": job.job, "wait": 30})
    box.call_many([("bash", {"command": "sudo ls"}), ("read_file", {"path": "missing"})])
    assert box.rewind(mark.id).status is Status.OK
    assert worker.http("POST", "/v1/worker/flush").status_code == 204
    (own,) = worker.root.glob("state/sandbox/workspaces/*/audit.db")
    with Log(own) as log:
        assert gateway.calls(worker.id) == list(log.entries())
        kinds = {kind for (kind,) in log.db.execute("SELECT json_extract(body, '$.kind') FROM records")}
    assert kinds >= {"call", "outcome", "changes"}


def test_a_port_can_be_reserved_at_every_private_address():
    def is_refused(address, port):
        return is_reserved(Target(address, port), [ip_address(address)])

    with reserved(Target(ANY_PRIVATE_HOST, 8400)):
        assert all(is_refused(address, 8400) for address in ("10.244.1.5", "100.64.0.9", "fd00::5"))
        assert not is_refused("10.244.1.5", 8402) and not is_refused("93.184.215.14", 8400)


@pytest.mark.slow
def test_a_volume_whose_files_are_nobodys_is_left_alone(start, tmp_path):
    kept = write(tmp_path / "pod0/root/workspace/a.txt", "one")
    with pytest.raises(AssertionError, match="nobody's sandbox"):
        start()
    assert kept.read_text() == "one"


@pytest.mark.slow
def test_a_call_in_a_pod_that_is_being_stopped_ends_as_a_fault(start, gateway):
    worker = start("--policy=evaluation")
    box = worker.claim(policy="evaluation")
    calling = InThread(lambda: bash(box, "touch begun; sleep 600"))
    until((worker.root / "workspace/begun").exists)
    assert worker.stop() == (0, "")
    result, (recorded,) = calling.outcome(), gateway.calls(worker.id)
    assert result.fault and "is being stopped" in result.output
    assert (recorded.status, recorded.fault) == ("error", True)


def test_a_change_waits_for_the_gateway_and_a_read_does_not(start, gateway):
    worker = start()
    box = worker.claim({"a.txt": "one\n"}, "evaluation")
    assert bash(box, "touch first").status is Status.OK
    gateway.stop()
    assert bash(box, "cat a.txt").output == "one\n"
    writing = InThread(lambda: bash(box, "touch second"))
    until(lambda: "cannot be reached" in worker.logged)
    writing.join(0.5)
    assert writing.is_alive() and not (worker.root / "workspace/second").exists()
    gateway.start()
    assert writing.outcome().status is Status.OK
    until(lambda: gateway.statuses(worker.id) == ["ok"] * 3)


@pytest.mark.slow
def test_no_call_runs_once_the_gateway_has_been_away_for_too_long(start, gateway):
    worker = start("--policy=evaluation", "--policy=accept-edits", "--gateway-wait=1s")
    box = worker.claim(policy="evaluation")
    gateway.stop()
    results = [bash(box, "touch made")]
    until(lambda: bash(box, "true").fault)
    results += [box.call("write_file", {"path": "made", "content": ""}), bash(box, "ls")]
    for result in results:
        assert result.fault and "cannot be put on record outside its pod" in result.output
    assert not (worker.root / "workspace/made").exists()
    gateway.start()
    assert bash(box, "touch made").status is Status.OK
    assert gateway.statuses(worker.id)[0] == "error"

    gateway.replicas.remove(worker.id)
    assert "does not know this sandbox" in bash(box, "touch again").output
    assert not (worker.root / "workspace/again").exists()


@pytest.mark.slow
def test_a_question_in_mid_command_shows_at_the_gateway_across_its_restart(start, gateway, tmp_path):
    with Receiver() as server:
        rules = f"allow: [{{bash: sh}}]\nask: [{{host: '127.0.0.1:{server.server_port}'}}]\n"
        worker = start(policy_file(tmp_path, rules + "defaults: {unknown: allow, unclear: allow}"))
        box = worker.claim({"post": f"curl -s --noproxy '' -d x {server.url}"}, "own")
        calling = InThread(lambda: bash(box, "sh post", network=True))
        (asked,) = until(lambda: gateway.waiting(worker.id), lambda: calling.is_alive() or calling.outcome(), 30)
        assert asked.awaited and asked.request.host
        gateway.stop()
        gateway.start()
        assert gateway.waiting(worker.id) == [asked]
        worker.client("approver").answer(asked.request.id, True)
        assert calling.outcome().stdout == "{}"
    assert gateway.waiting(worker.id) == []


@pytest.fixture
def outside_tmp():
    """A lane has a /tmp of its own, which would hide a folder there whatever the worker did."""
    with TemporaryDirectory(dir="/var/tmp", prefix="sandbox-test-") as folder:
        yield Path(folder)


def test_a_lane_reaches_neither_the_worker_nor_the_gateway_nor_their_secrets(outside_tmp, start, gateway, tmp_path):
    port, rules = free_port(), "extends: evaluation\nallow: [{host: 127.0.0.1}, {read: //**}]\n"
    offered = policy_file(tmp_path, f"{rules}mounts: [{outside_tmp}]")
    worker = start(offered, f"--reserve=127.0.0.1:{port}", folder=outside_tmp)
    write(outside_tmp / "beside", "in plain sight")
    own = worker.root / "worker"
    script = f"cat {outside_tmp}/beside {own}/identity.pem {own}/claim.json; ls -R {worker.root}; cat /proc/*/environ"
    box = worker.claim({"look.sh": script}, "own")
    with Receiver() as server:
        ports = (server.server_port, worker.port, gateway.port, port)
        allowed, *refused = (bash(box, f"curl -s -d x http://127.0.0.1:{each}/", network=True) for each in ports)
    assert allowed.stdout == "{}"
    assert all("the sandbox's own service" in result.output for result in refused)
    seen = bash(box, "sh look.sh").output + box.call("read_file", {"path": str(own / "identity.pem")}).output
    assert "in plain sight" in seen and "HOME=" in seen
    for secret in ("PRIVATE KEY", gateway.replicas.credential(worker.id), worker.pod_uid, "audit.db"):
        assert secret not in seen


@pytest.mark.slow
def test_the_gateway_pushes_its_copy_to_the_collector_and_the_pod_pushes_nothing(start, gateway, tmp_path, audit):
    with Collector(tmp_path / "collected") as collector, Receiver() as unused:
        gateway.stop()
        gateway.options["targets"] = lambda id: (AuditTarget(collector.url),)
        gateway.start()
        worker = start(policy_file(tmp_path, f"extends: default\naudit:\n  endpoint: {unused.url}\n"))
        bash(worker.claim(policy="own"), "echo hello")
        assert worker.stop() == (0, "")
        until(lambda: collector.numbers == [1, 2])
        assert unused.arrived == 0
    copy, bundle = gateway.replicas.path(worker.id), str(tmp_path / "one.audit")
    assert workspace_of(log_path(copy)) == copy
    audit("export", "--workspace", copy, bundle)
    for which in ("--all", bundle):
        assert "pushed heads hold up to record 2" in audit("verify", which, "--pushed", str(collector.file)).out
    gateway.stop()
    log_path(copy).unlink()
    assert "the log is gone" in audit("verify", "--all", "--pushed", str(collector.file)).out


def test_a_pods_log_has_where_a_fault_happened_and_none_of_its_text():
    script = """
import logging, subprocess, sys, threading
from sandbox.fleet.quiet_output import silence_output
silence_output()
text = sys.argv[1]
def fail():
    raise ValueError(text)
print(text), print(text, file=sys.stderr), subprocess.run(["echo", text])
logging.getLogger("asyncio").error(text)
(thread := threading.Thread(target=fail)).start(), thread.join()
fail()
"""
    python = Path(SANDBOX).with_name("python")
    done = subprocess.run([python, "-c", script, "marker"], capture_output=True, text=True)
    assert done.stdout == "" and "marker" not in done.stderr
    assert done.stderr.count("in fail\nValueError") == 2 and "Its text is not shown" in done.stderr


@pytest.mark.slow
def test_a_worker_with_a_broken_policy_never_becomes_ready(start, tmp_path):
    with pytest.raises(AssertionError, match=r"own\.yaml"):
        start("--policy=default", policy_file(tmp_path, "allow: 3\n"))
