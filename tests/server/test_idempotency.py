"""A request that is sent again runs once: beside the first, after it, and after the server was killed."""

import json
import socket
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from sandbox import RemoteError, connect
from sandbox.server import idempotency
from sandbox.server.responses import Problem
from tests.server.serving import InThread, Served
from tests.support import bash, sleep_marker, sleepers, until

APPEND = {"tool": "bash", "args": {"command": "date +%N | tee -a log"}}


def test_a_repeat_gets_the_first_response(served, create):
    box = create(policy="evaluation")

    def send(key, body=APPEND, token="agent"):
        return served.http("POST", f"/v1/sandboxes/{box.id}/calls", token, {"Idempotency-Key": key}, json=body)

    together = [InThread(lambda: send("one")) for _ in range(8)]
    (stamp,) = {each.outcome().json()["stdout"] for each in together} | {send("one").json()["stdout"]}
    assert box.download("log").decode() == stamp
    assert send("one", {"tool": "bash", "args": {"command": "true"}}).status_code == 422
    assert (send("one", token="other").status_code, send("a b").status_code) == (404, 400)
    assert (send("two", {}).status_code, send("two").status_code) == (422, 200)
    assert box.download("log").count(b"\n") == 2
    created = [served.http("POST", "/v1/sandboxes", headers={"Idempotency-Key": "new"}, json={}) for _ in range(2)]
    assert created[0].json() == created[1].json()
    assert len(served.client().sandboxes()) == 2


class DroppingProxy:
    """Passes connections on to the server, and cuts the first one that is answered once `drop` is set."""

    def __init__(self, port):
        self.socket, self._port, self.drop = socket.create_server(("127.0.0.1", 0)), port, threading.Event()
        InThread(self._accept)

    def _accept(self):
        while True:
            near, far = self.socket.accept()[0], socket.create_connection(("127.0.0.1", self._port))
            InThread(lambda near=near, far=far: self._copy(near, far, False))
            InThread(lambda near=near, far=far: self._copy(far, near, True))

    def _copy(self, source, sink, answers):
        with source:
            while (data := source.recv(1 << 16)) and not (answers and self.drop.is_set()):
                sink.sendall(data)
            if data:
                self.drop.clear()
            sink.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()


@pytest.mark.parametrize("options", [{}, {"on_output": print}], ids=["plain", "streamed"])
def test_the_client_sends_again_when_an_answer_is_lost(served, create, options):
    with closing(DroppingProxy(served.port)) as proxy:
        client = connect(f"http://127.0.0.1:{proxy.socket.getsockname()[1]}", served.tokens["agent"])
        box = client.open(create(policy="evaluation").id)
        proxy.drop.set()
        result = box.call("bash", APPEND["args"], **options)
        assert (proxy.drop.is_set(), box.download("log").decode()) == (False, result.stdout)


def test_a_call_without_a_key_ends_when_its_client_leaves(served, create):
    marker = sleep_marker()
    body = {"tool": "bash", "args": {"command": f"echo up; sleep {marker}", "timeout": 170}}
    accept = {"Accept": "application/x-ndjson"}
    with served.stream("POST", f"/v1/sandboxes/{create().id}/calls", headers=accept, json=body) as response:
        lines = response.iter_lines()
        assert json.loads(next(lines)) == {"output": {"stream": "stdout", "text": "up\n"}}
        until(lambda: sleepers(marker))
    until(lambda: not sleepers(marker))


def test_a_question_whose_client_is_gone_goes_to_the_inbox(served, create):
    body = {"tool": "bash", "args": {"command": "touch x"}, "questions": True}
    headers = {"Accept": "application/x-ndjson", "Idempotency-Key": "asks"}
    with served.stream("POST", f"/v1/sandboxes/{create().id}/calls", headers=headers, json=body) as response:
        (asked,) = json.loads(next(response.iter_lines()))["question"]["requests"]
    assert [request.id for request in until(served.client("approver").pending)] == [asked["id"]]


def test_after_a_kill_all_is_there_and_the_call_that_was_cut_off_says_so(tmp_path):
    with Served(tmp_path, "--policy=default", "--policy=evaluation") as served:
        client, marker = served.client(), sleep_marker()
        box, busy, removed = client.create({"a": "one\n"}), client.create(policy="evaluation"), client.create()
        removed.remove()
        mark, first = box.checkpoint("start"), bash(box, "echo two > a")
        served.client("approver").answer(first.id, True)
        assert box.resume(first.id).applied
        waiting = bash(box, "date +%N | tee stamp")

        def keyed():
            return served.http("POST", f"/v1/sandboxes/{busy.id}/calls", headers={"Idempotency-Key": "k"}, json=APPEND)

        before = keyed().json()
        call = InThread(lambda: bash(busy, f"echo once >> cut; sleep {marker}", timeout=170))
        until(lambda: sleepers(marker))
        drafts = until(lambda: list(served.root.glob("records/*.draft")))
        served.kill()
        until(lambda: not sleepers(marker))
        served.start()

        result = call.outcome()
        if isinstance(result, RemoteError):  # The restart took longer than a client waits.
            assert "may have run" in str(result)
        else:
            assert (result.status, result.fault, "cut off" in result.output) == ("error", True, True)
        assert (keyed().json(), busy.download("cut")) == (before, b"once\n")
        assert "interrupted" in [each["status"] for each in client.audit(sandbox=busy.id)]
        assert [info.id for info in client.sandboxes()] == [box.id, busy.id]
        assert [request.id for request in served.client("approver").pending()] == [waiting.id]
        served.client("approver").answer(waiting.id, True)
        resumed = client.open(box.id).resume(waiting.id)
        assert (resumed.applied, "server was restarted" in resumed.output) == (True, True)
        assert box.download("stamp").decode() == waiting.stdout
        assert (box.rewind(mark.id).status, box.download("a")) == ("ok", b"one\n")
        assert not any(path.exists() or Path(served.root, "workspaces", path.stem).exists() for path in drafts)


@pytest.mark.anyio
async def test_what_is_too_old_or_too_large_to_repeat_is_still_not_run_again(tmp_path, monkeypatch):
    async def status_of_repeat(key):
        try:
            return (await log.repeated(("agent", key), b"")).status_code
        except Problem as problem:
            return problem.details.status

    with closing(idempotency.RequestLog(tmp_path / "log")) as log:
        for key, body in (("small", b"{}"), ("large", bytes(idempotency.MAX_STORED + 1)), ("cut", None)):
            log.begin(("agent", key), b"")
            if body:
                log.store(("agent", key), 200, "application/json", body)
        log.in_flight.clear()
        assert [await status_of_repeat(key) for key in ("small", "large", "cut")] == [200, 410, 409]
        now = time.time()
        monkeypatch.setattr(time, "time", lambda: now + idempotency.RESPONSES_KEPT + 5)
        assert (log.begin(("agent", "small"), b""), await status_of_repeat("small")) == (None, 410)
        monkeypatch.setattr(time, "time", lambda: now + idempotency.KEYS_KEPT + 5)
        assert log.begin(("agent", "small"), b"")
