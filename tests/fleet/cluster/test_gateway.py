"""What the gateway does in its own way, beyond the server's tests: forks, the page, and keys that pods keep."""

import os

import pytest

from sandbox import RemoteError
from tests.support import bash


def test_a_fork_has_the_same_files_in_a_pod_of_its_own(served, create):
    box = create({"a.txt": "one\n"}, policy="evaluation", expires_after_idle=600)
    digest = bash(box, "head -c 20M /dev/urandom > large; ln -s a.txt link; sha256sum large").stdout
    twin = box.fork()
    assert (twin.info.forked_from, twin.info.policy, twin.info.expires_after_idle) == (box.id, "evaluation", 600)
    assert bash(twin, "sha256sum large; echo two > link").stdout == digest
    assert (box.download("a.txt"), twin.download("a.txt")) == (b"one\n", b"two\n")

    box.remove()
    assert bash(twin, "readlink link").stdout == "a.txt\n"
    for each in (box, twin):
        assert [call["user"] for call in served.client().audit(sandbox=each.id, tool="fork")] == ["agent"]
    with pytest.raises(RemoteError, match="no sandbox"):
        served.client("other").open(twin.id)


def test_the_page_shows_answers_and_rewinds_what_is_in_a_pod(served, create):
    def page(method, path, **body):
        response = served.http(method, f"/v1{path}", "approver", **({"json": body} if body else {}))
        assert response.status_code < 300, response.text
        return response.content and response.json()

    box = create({"a.txt": "one\n"}, name="on the page")
    mark, waiting = box.checkpoint(), bash(box, "echo two > a.txt")
    assert [item["id"] for item in page("GET", "/inbox")["requests"]] == [waiting.id]
    page("POST", f"/requests/{waiting.id}/answer", answer={"choice": "once", "channel": "web"})
    assert page("GET", "/inbox")["requests"] == []
    assert box.resume(waiting.id).applied

    assert [(each["name"], each["active"] > 0) for each in page("GET", "/workspaces")] == [("on the page", True)]
    assert [entry["id"] for entry in page("GET", f"/workspaces/{box.id}/timeline")] == [mark.id, waiting.id]
    shown = page("GET", f"/workspaces/{box.id}/diff?since={mark.id}")
    page("POST", f"/workspaces/{box.id}/rewind", to=mark.id, latest=shown["latest"])
    assert bash(box, "cat a.txt").output == "one\n"
    latest = page("GET", "/audit/view?limit=2")["calls"]
    assert [(call["source"], call["tool"]) for call in latest] == [("on the page", "bash"), ("on the page", "rewind")]


def test_a_cancellation_that_overtakes_its_call_reaches_the_pod(served, create):
    box, key = create(policy="evaluation"), os.urandom(8).hex()
    assert served.http("DELETE", f"/v1/operations/{key}").status_code == 204
    body = {"tool": "bash", "args": {"command": "sleep 100; touch ran", "timeout": 170}}
    result = served.http("POST", f"/v1/sandboxes/{box.id}/calls", headers={"Idempotency-Key": key}, json=body).json()
    assert (result["status"], "cancelled" in result["output"], bash(box, "ls").stdout) == ("error", True, "")
