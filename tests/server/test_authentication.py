"""Tokens, the limits on requests, and the metrics."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sandbox import Cancel, RemoteError, SandboxError, SetupError, connect
from sandbox.places import state_dir
from sandbox.server.tokens import TokenRole, TokenStore
from tests.server.serving import InThread, Served
from tests.support import bash, sleep_marker, sleepers, until


def test_a_token_is_printed_alone_stored_hashed_listed_and_revoked(command_line):
    created = command_line("token", "create", "ci", "--role", "agent", "--expires", "90d")
    (token,) = created.out.splitlines()
    assert (created.code, created.err, TokenStore().authenticate(token).name) == (0, "", "ci")
    files = [path for path in state_dir().rglob("*") if path.is_file()]
    assert [(token[4:] in f"{path} {path.read_text()}", path.stat().st_mode & 0o77) for path in files] == [(False, 0)]
    (listed,) = command_line("token", "list", "--json").objects
    assert (listed["name"], listed["role"], round(listed["expires"] - listed["created"])) == ("ci", "agent", 90 * 86400)
    assert command_line("token", "list").out.startswith("ci  agent")
    for words in (["ci", "--role", "admin"], ["a b", "--role", "agent"], ["x"], ["x", "--role=agent", "--expires=0"]):
        assert command_line("token", "create", *words)[:2] == (125, "")
    assert [command_line("token", "revoke", "ci").code for _ in range(2)] == [0, 125]
    assert TokenStore().authenticate(token) is None


def test_an_installers_token_is_taken_once_and_a_new_one_replaces_it():
    store, first, second = TokenStore(), "sbx_" + "a" * 43, "sbx_" + "b" * 43
    store.adopt("agent", TokenRole.AGENT, first)
    store.adopt("agent", TokenRole.AGENT, second)
    assert (store.authenticate(first), store.authenticate(second).name) == (None, "agent")
    store.revoke("agent")
    store.adopt("agent", TokenRole.AGENT, second)
    assert store.all() == []
    with pytest.raises(SandboxError, match="at least 32"):
        store.adopt("agent", TokenRole.AGENT, "sbx_short")


def test_a_token_stops_at_once_when_it_is_revoked_or_expires(served, create):
    box = create(token=served.new_token("leaving"))
    assert bash(box, "true").status == "ok"
    served.store.revoke("leaving")
    with pytest.raises(RemoteError) as refused:
        bash(box, "true")
    assert refused.value.status == 401
    assert [info.id for info in served.client(served.new_token("leaving")).sandboxes()] == [box.id]
    served.new_token("brief", lifetime=0.01)
    until(lambda: served.http("GET", "/v1/sandboxes", "brief").status_code == 401)
    for how in ({"params": {"token": served.tokens["admin"]}}, {"auth": ("", served.tokens["admin"])}):
        assert served.http("GET", "/v1/sandboxes", None, **how).status_code == 401


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    limits = "--max-body=64KiB --max-rate=20 --max-open=2 --max-sandboxes=3 --max-sandboxes-per-token=2"
    with Served(tmp_path_factory.mktemp("small"), *limits.split()) as running:
        yield running


@pytest.mark.parametrize("key", [{}, {"Idempotency-Key": "large"}])
def test_a_large_body_is_refused_before_it_is_sent(small, key):
    with socket.create_connection(("127.0.0.1", small.port)) as sock:
        lines = [f"{name}: {value}" for name, value in (small.headers() | key).items()]
        sock.sendall(
            "\r\n".join(["POST /v1/sandboxes HTTP/1.1", "Content-Length: 9999999999", *lines, "\r\n"]).encode()
        )
        assert sock.recv(12) == b"HTTP/1.1 413"
    headers = {"Content-Type": "application/json", **key}
    assert small.http("POST", "/v1/sandboxes", "agent", headers, content=iter([b" " * 40_000] * 3)).status_code == 413
    with pytest.raises(RemoteError, match="at most 6"):
        small.client().create({"a": bytes(8 << 20)})


def test_headers_without_end_are_cut_short(small):
    with socket.create_connection(("127.0.0.1", small.port)) as sock, pytest.raises(ConnectionError):
        sock.sendall(b"GET /health HTTP/1.1\r\nLong: " + b"x" * (64 << 20))


def test_sandboxes_and_open_requests_are_limited(small):
    def try_to_create(token):
        return small.http("POST", "/v1/sandboxes", token, json={}).status_code

    assert [try_to_create(name) for name in ("agent",) * 3 + ("other",) * 2] == [201, 201, 429, 201, 429]
    client, marker, cancel = small.client(), sleep_marker(), Cancel()
    first, second = client.sandboxes()
    client.remove(first.id)
    assert try_to_create("other") == 201
    box, args = client.open(second.id), {"command": f"sleep {marker}", "timeout": 170}
    calls = [InThread(lambda: box.call("bash", args, cancel=cancel)) for _ in range(2)]
    until(lambda: len(sleepers(marker)) == 2)
    assert [small.http("GET", "/v1/offer", name).status_code for name in ("agent", "other")] == [429, 200]
    cancel.cancel()
    assert [call.outcome().ending for call in calls] == ["cancelled"] * 2


def test_a_token_that_is_too_quick_is_told_to_wait_and_the_client_does(small):
    name = small.new_token("quick")
    refused = until(lambda: [r for _ in range(50) if (r := small.http("GET", "/v1/offer", name)).status_code != 200])
    assert {(response.status_code, response.headers["Retry-After"]) for response in refused} == {(429, "1")}
    assert small.http("GET", "/v1/offer", "approver").status_code == 200
    with ThreadPoolExecutor(2) as threads:
        assert len(list(threads.map(lambda _: small.client(name).offer(), range(4)))) == 4


def test_metrics_count_requests_calls_and_what_waits(served, create):
    def samples():
        families = text_string_to_metric_families(served.http("GET", "/metrics", "approver").text)
        return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}

    before, box = samples(), create()
    box.call_many([("bash", {"command": "true"}), ("bash", {"command": "touch x"})])
    served.http("GET", "/v1/sandboxes", None)
    grown = {key: value - before.get(key, 0) for key, value in samples().items()}
    for key in (
        ("sandbox_sandboxes",),
        ("sandbox_requests_waiting",),
        ("sandbox_calls_total", "false", "read", "ok"),
        ("sandbox_request_seconds_count", "call_many", "200"),
        ("sandbox_request_seconds_count", "none", "401"),
    ):
        assert grown[key] == 1, key
    assert box.id not in str(grown)


def test_the_client_names_what_is_wrong_before_a_token_is_sent():
    for url in ("http://sandbox.example.com", "sandbox.example.com", "ftp://localhost", "http://[", "http://a:b"):
        with pytest.raises(SetupError):
            connect(url, "token")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(RemoteError, match="Cannot reach"):
            connect(f"http://127.0.0.1:{unused.getsockname()[1]}", "token").sandboxes()
