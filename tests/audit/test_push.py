import gzip
import json
import os
import sqlite3
import ssl
import subprocess
import sys
from contextlib import closing

import pytest

from sandbox import places
from sandbox.audit import database, push
from sandbox.errors import PolicyError
from sandbox.policy import PolicySource
from tests.receivers import Collector, Receiver
from tests.server.serving import Served
from tests.support import bash, until, write, write_certificate


def name_collector(url, file=None, **more):
    return write(file or places.config_dir() / "policy.yaml", {"audit": {"endpoint": url, **more}})


@pytest.fixture
def collector(tmp_path, monkeypatch):
    monkeypatch.setattr(push, "DELAY", 0.01)
    monkeypatch.setattr(push, "MAX_DELAY", 0.05)
    monkeypatch.setattr(push, "FLUSH_TIMEOUT", 60)
    with Collector(tmp_path / "collected.jsonl") as started:
        name_collector(started.url)
        yield started
        started.status = 200
        started.answering.set()
        until(lambda: not any(each._running for each in push._pushers.values()))


@pytest.fixture
def unpushed(collector, recorders, workspace, monkeypatch):
    """A recorder whose records wait for `audit push`."""
    monkeypatch.setattr(push, "catch_up", lambda *_: None)
    return recorders(workspace)


def chain_holds(collector):
    """Checks the chain from the collector's copy alone, and gives its length."""
    bodies, hashes = {}, {}
    for body, facts in collector.events("record"):
        number = facts["sandbox.audit.record"]
        bodies.setdefault(number, {})[facts.get("sandbox.audit.part", 1)] = body
        hashes[number] = facts["sandbox.audit.hash"]
    previous = database.GENESIS
    for number in range(1, len(bodies) + 1):
        previous = database.chain_hash(previous, "".join(part for _, part in sorted(bodies[number].items())).encode())
        assert previous == hashes[number]
    assert collector.events("head")[-1][0] == f"{len(bodies)}:{previous}"
    return len(bodies)


def test_a_sandbox_pushes_its_records_and_their_head_before_it_closes(collector, open_box, workspace, audit):
    with open_box() as box:
        bash(box, "echo 'é \udcff'; echo PASSWORD=hunter2hunter2")
        bash(box, "sudo true")
    assert chain_holds(collector) == 4
    assert [facts["sandbox.audit.kind"] for _, facts in collector.events("record")] == ["call", "outcome"] * 2
    assert "hunter2" not in collector.file.read_text()
    resource = {a.key: a.value.string_value for a in collector.requests[0].resource_logs[0].resource.attributes}
    assert (resource["service.name"], resource["sandbox.workspace"]) == ("sandbox", str(workspace))
    assert "pushed heads hold up to record 4" in audit("verify", "--pushed", collector.file).out


def test_calls_do_not_wait_for_a_collector_that_hangs(collector, recorders, workspace):
    recorder = recorders(workspace)
    collector.answering.clear()
    recorder.call()
    until(lambda: collector.arrived)
    for _ in range(5):
        recorder.call()
    assert collector.numbers == []
    collector.answering.set()
    until(lambda: collector.numbers == list(range(1, 13)))


@pytest.mark.parametrize("status", [503, 401, 302])
def test_it_catches_up_after_an_outage_and_warns_once(collector, recorders, workspace, caplog, status):
    recorder = recorders(workspace)
    recorder.call()
    until(lambda: collector.numbers == [1, 2])
    with Receiver() as elsewhere:
        collector.status, collector.reply_headers = status, {"Location": elsewhere.url}
        recorder.call()
        until(lambda: len(collector.refused) >= 3)
        recorder.call()
        collector.status = 200
        until(lambda: collector.numbers == [1, 2, 3, 4, 5, 6])
        assert not elsewhere.arrived
    assert [f"status {status}" in line for line in caplog.messages] == [True]


def test_the_next_sandbox_pushes_what_a_killed_process_left(collector, workspace, open_box):
    collector.status = 503
    code = (
        "import os, sandbox; b = sandbox.Sandbox('.'); b.call('bash', {'command': 'sudo x'}); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=workspace).returncode == -9
    collector.status = 200
    open_box()
    until(lambda: collector.numbers == [1, 2])


def test_a_huge_record_goes_in_parts_and_no_request_is_large(collector, unpushed, audit):
    unpushed.call(result={"touched": tuple(f"{number}/{'ü' * 200}" for number in range(6000))})
    for _ in range(120):
        unpushed.call()
    assert audit("push").code == 0
    assert chain_holds(collector) == 242
    assert len(collector.posts) > 2
    assert max(len(gzip.decompress(body)) for _, _, body in collector.posts) < 4 * push.MAX_REQUEST
    sent = len(collector.posts)
    assert audit("push", "--all", "--json").objects[0]["head"] == audit("head").out.strip()
    assert len(collector.posts) == sent


def test_push_says_what_is_wrong(collector, unpushed, audit):
    unpushed.call()
    collector.status = 503
    assert audit("push")[:2] == (
        1,
        f"BEHIND: {collector.url} ({unpushed.workspace}). {collector.url[7:]} answered with status 503.\n",
    )
    collector.status, collector.reply = 200, b'{"partialSuccess": {"rejectedLogRecords": "2"}}'
    assert "It has dropped 2 events." in audit("push").out
    (places.config_dir() / "policy.yaml").unlink()
    assert "names no collector" in audit("push").err


def cut(recorder):
    recorder.log.close()
    with closing(sqlite3.connect(recorder.path)) as db, db:
        db.execute("DELETE FROM records WHERE seq > 4")
        db.execute("DELETE FROM calls WHERE seq > 4")


def delete(recorder):
    recorder.log.close()
    recorder.path.unlink()


@pytest.mark.parametrize(
    ("harm", "calls_after", "found"),
    [
        (cut, 0, "its tail was cut"),
        (cut, 3, "record 6 is not the anchor's"),
        (delete, 0, "records up to 6 were pushed, and the log is gone"),
        (delete, 1, "its tail was cut"),
        (delete, 5, "record 6 is not the anchor's"),
    ],
)
def test_verify_finds_a_log_that_was_cut_or_replaced_also_once_that_is_pushed(
    collector, unpushed, audit, harm, calls_after, found
):
    for _ in range(3):
        unpushed.call()
    assert audit("push").code == audit("verify", "--pushed", collector.file).code == 0
    harm(unpushed)
    for _ in range(calls_after):
        unpushed.call("echo other")
    assert audit("verify").code == audit("push").code == 0
    for scope in ((), ("--all",)):
        printed = audit("verify", "--pushed", collector.file, *scope)
        assert (printed.code, found in printed.out) == (1, True), printed


def test_verify_gives_each_log_and_bundle_its_own_heads(collector, unpushed, recorders, audit, tmp_path):
    other, never = recorders(tmp_path / "other"), recorders(tmp_path / "never")
    unpushed.call(user="a-token")
    other.call("pwd")
    assert audit("push", "--all").code == audit("export", "--all", tmp_path / "bundles").code == 0
    assert audit("verify", "--all", "--pushed", collector.file).out.count("pushed heads hold up to record 2") == 2
    assert audit("verify", tmp_path / "bundles", "--pushed", collector.file).code == 0
    other.call()
    assert audit("push", "--all").code == 0
    assert audit("verify", tmp_path / "bundles", "--pushed", collector.file).out.count("its tail was cut") == 1
    never.call()
    assert audit("verify", "--all", "--pushed", collector.file).out.count("none of the pushed heads") == 1


def test_verify_reads_stored_files_as_they_really_are(collector, unpushed, audit, tmp_path):
    unpushed.call()
    audit("push")
    line, folder = collector.file.read_text().strip(), tmp_path / "rotated"
    others = json.dumps({"resourceSpans": []}), json.dumps({"resourceLogs": [{"scopeLogs": [{"logRecords": [{}]}]}]})
    write(folder / "now.jsonl", "\r\n".join([*others, "", line[:100]]))
    (folder / "earlier.jsonl.gz").write_bytes(gzip.compress(f"\ufeff{line}\r\n".encode()))
    assert audit("verify", "--pushed", folder).code == 0
    assert "now.jsonl:1 is not OTLP JSON" in audit("verify", "--pushed", write(folder / "now.jsonl", "2:abc")).err
    assert "No such file" in audit("verify", "--pushed", tmp_path / "missing").err


def test_prune_keeps_what_a_collector_lacks_and_the_rest_still_verifies(collector, unpushed, audit):
    unpushed.call()
    audit("push")
    unpushed.call()
    assert f"Kept what {collector.url} lacks" in audit("prune", "--before", "0s").out
    assert len(unpushed.entries()) == 1
    assert audit("push").code == audit("prune", "--before", "0s").code == audit("push").code == 0
    assert unpushed.entries() == []
    assert chain_holds(collector) == 6
    assert audit("verify", "--pushed", collector.file).code == 0


def test_only_a_trusted_policy_names_a_collector_and_none_can_drop_one(collector, workspace, tmp_path, open_box):
    with Collector(tmp_path / "second.jsonl") as second, Receiver() as untrusted:
        name_collector(untrusted.url, workspace / ".sandbox" / "policy.yaml")
        with open_box(rules=json.dumps({"audit": {"endpoint": f"{second.url}/v1/logs"}})) as box:
            bash(box, "sudo true")
            assert [each.rpartition(" ")[2] for each in box.policy.ignored] == ["audit"]
        assert (collector.numbers, second.numbers, untrusted.arrived) == ([1, 2], [1, 2], 0)


@pytest.mark.parametrize(
    ("url", "why"),
    [
        ("http://collector.example.com:4318", "needs https"),
        ("collector.example.com:4318", "expected an address"),
        ("https://a:b@collector.example.com", "user name or a password"),
        ("https://collector.example.com:port", "Port"),
    ],
)
def test_a_bad_address_is_a_policy_error(workspace, url, why):
    name_collector(url)
    with pytest.raises(PolicyError, match=why):
        PolicySource(str(workspace)).current()


def test_it_uses_tls_and_headers_from_the_policy_and_nothing_from_the_environment(
    unpushed, audit, tmp_path, monkeypatch
):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    write_certificate(certificate, key)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    headers = write(tmp_path / "headers", "\ufeff# The key.\r\nAuthorization: Bearer a-key-of-ours\r\n")
    unpushed.call()
    with Collector(tmp_path / "tls.jsonl", tls) as secure, Receiver() as elsewhere:
        for name in ("OTEL_EXPORTER_OTLP_ENDPOINT", "https_proxy"):
            monkeypatch.setenv(name, elsewhere.url)
        name_collector(secure.url)
        assert "CERTIFICATE_VERIFY_FAILED" in audit("push").out
        name_collector(secure.url, ca_file=str(certificate), headers_file=str(headers))
        assert audit("push").code == 0
        assert (secure.posts[0][1]["Authorization"], elsewhere.arrived) == ("Bearer a-key-of-ours", 0)
        write(headers, "a-key-alone")
        unpushed.call()
        printed = audit("push").out
        assert "headers:1 is not a header" in printed and "a-key-alone" not in printed


def test_a_managed_collector_is_used_whatever_policy_is_chosen(collector, workspace, monkeypatch, tmp_path):
    monkeypatch.setattr("sandbox.policy.layers._ADMINISTRATORS", (0, os.getuid()))
    (places.config_dir() / "policy.yaml").unlink()
    name_collector(collector.url, places.MANAGED_POLICY)
    policy = write(tmp_path / "mine.yaml", f"{{extends: evaluation, audit: {{endpoint: '{collector.url}/moved'}}}}")
    targets = PolicySource(str(workspace), policy).current().audit
    assert {target.endpoint for target in targets} == {collector.url, f"{collector.url}/moved"}


@pytest.mark.slow
def test_the_service_catches_up_after_an_outage_and_a_kill_with_no_further_call(collector, tmp_path):
    served = Served(tmp_path, "--backend", "bubblewrap")
    name_collector(collector.url, tmp_path / "config_home" / "sandbox" / "policy.yaml")
    collector.status = 503
    served.start()
    try:
        with served.client() as client:
            bash(client.create(), "echo hi")
    finally:
        served.kill()
    collector.status = 200
    with served:
        until(lambda: collector.numbers == [1, 2])
    assert json.loads(collector.events("record")[0][0])["user"] == "agent"
