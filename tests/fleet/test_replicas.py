"""What the gateway takes from a worker, and what it refuses."""

import json
from contextlib import closing
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from sandbox import Sandbox
from sandbox.approval import Answer, Choice, Pending
from sandbox.approval.pending import digest_of
from sandbox.audit import database
from sandbox.audit.database import LogFile
from sandbox.audit.retention import prune
from sandbox.errors import AuditError
from sandbox.fleet import replicas, trust
from sandbox.fleet.replicator import Replicator
from sandbox.fleet.worker_protocol import REPLICA_PATH, ReplicaState, ReplicaUpdate
from sandbox.lanes.network.addresses import Target
from sandbox.server.responses import Problem
from tests.fleet.workers import ReplicaPort
from tests.support import bash

START = ReplicaState().head


@pytest.fixture
def gateway(tmp_path):
    port = ReplicaPort(tmp_path / "gateway").start()
    for id in "ab":
        port.replicas.credential(id)
    yield port
    port.stop()


@pytest.fixture
def first_update(workspace):
    """The records of a real log: a call that was denied, and one that was prepared and has not ended."""
    with Sandbox(workspace, backend="bubblewrap") as box:
        bash(box, "sudo ls")
        box.prepare("bash", {"command": "true"})
        with LogFile(database.log_path(box.workspace)) as log:
            return ReplicaUpdate(
                after=START,
                records=[body for (body,) in log.db.execute("SELECT body FROM records")],
                policies=dict(log.db.execute("SELECT digest, text FROM policies")),
                writers=list(log.live_writers()),
            )


def test_a_credential_opens_one_copy_and_only_until_it_is_removed(gateway, first_update):
    def post(credential):
        headers = {"Authorization": f"Bearer {credential}"}
        with httpx.Client(verify=trust.pinning(None), trust_env=False, headers=headers) as client:
            return client.post(gateway.url + REPLICA_PATH, content=first_update.model_dump_json()).status_code

    own = gateway.replicas.credential("a")
    assert [post(each) for each in ("a.", "b", "b" + own[1:], own, own)] == [401, 401, 401, 200, 200]
    assert (gateway.statuses("a"), gateway.statuses("b")) == (["denied", "running"], [])
    gateway.stop()
    gateway.start()
    assert gateway.statuses("a") == ["denied", "running"]
    gateway.replicas.interrupted("a")
    assert gateway.statuses("a") == ["denied", "interrupted"]
    gateway.replicas.remove("a")
    gateway.stop()
    gateway.start()
    assert post(own) == 401 and gateway.statuses("a") == ["denied", "interrupted"]


def test_a_worker_can_neither_rewrite_its_past_nor_make_it_unreadable(gateway, first_update):
    head = gateway.replicas.update("a", first_update).head
    before = gateway.calls("a")
    call, outcome, _ = map(json.loads, first_update.records)
    other_text = dict.fromkeys(first_update.policies, "other text")
    rewritten = ReplicaUpdate(after=START, records=[json.dumps(call | {"tool": "other"})], writers=first_update.writers)
    for update in (rewritten, rewritten.model_copy(update={"after": head, "records": [], "policies": other_text})):
        assert gateway.replicas.update("a", update).head == head
    for record, why in (
        (call, "out of order"),
        (outcome | {"seq": 4, "status": "ok"}, "already ended"),
        (outcome | {"seq": 4, "of": 2}, "belongs to no call"),
        ({"seq": 4, "kind": "prune", "through": 2, "hash": head[1]}, "none of that kind"),
        (call | {"seq": 4, "policy": "unknown"}, "unknown policy"),
        (call | {"seq": 4, "time": 1e300}, "malformed"),
        (outcome | {"seq": 4, "of": 3, "changes": [3]}, "malformed"),
        ([], "malformed"),
    ):
        with pytest.raises(Problem, match=why):
            gateway.replicas.update("a", ReplicaUpdate(after=head, records=[json.dumps(record)]))
    assert gateway.calls("a") == before


def test_a_log_has_a_limit_and_is_pruned_only_once_its_sandbox_is_gone(gateway, first_update, tmp_path, monkeypatch):
    monkeypatch.setattr(replicas, "_OPEN_LOGS", 1)
    for id in "aba":
        gateway.replicas.update(id, first_update)
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    with LogFile(database.log_path(gateway.replicas.path("a"))) as log:
        assert prune(log, tomorrow).calls == 0
        gateway.replicas.remove("a")
        assert prune(log, tomorrow).calls == 2
    with closing(replicas.Replicas(tmp_path / "small", max_log=1000)) as small:
        small.credential("c")
        with pytest.raises(Problem, match="audit log can have"):
            small.update("c", first_update)


def test_a_request_that_cannot_be_shown_is_left_out(gateway, workspace):
    with Sandbox(workspace, backend="bubblewrap") as box:
        box.finish(box.prepare("write_file", {"path": "a", "content": "é"}), Answer(Choice.LATER))
    (good,) = Pending(str(workspace)).files()
    stored = json.loads(good)
    changed = ({"id": "../escaped"}, {"id": "other", "tool": 3}, {"id": "other", "changes": [{}]})
    bad = [stored | {"request": stored["request"] | each} for each in changed] + [stored | {"created": "now"}, []]
    files = [*(json.dumps(each).encode() for each in bad), good]
    gateway.replicas.update("a", ReplicaUpdate(after=START, waiting={digest_of(data): data.decode() for data in files}))
    assert gateway.waiting("a") == Pending(str(workspace)).unanswered()


def test_a_worker_whose_log_is_behind_the_gateways_runs_nothing(gateway, first_update, workspace):
    gateway.replicas.update("a", first_update)
    with closing(database.open_for_writing(database.log_path(str(workspace)))) as db:
        db.execute("DELETE FROM records WHERE seq = 3")
    replicator = Replicator(str(workspace), Target("127.0.0.1", gateway.port), trust.pinning(None), 60)
    with closing(replicator), pytest.raises(AuditError, match="Was its volume restored"):
        replicator.start(gateway.replicas.credential("a"), is_new=False)
        replicator.wait_for(3)
