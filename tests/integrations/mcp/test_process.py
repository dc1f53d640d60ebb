"""The server's life as a process, seen on its pipes."""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import docker
import pytest

from sandbox.audit.query.logs import Logs

pytestmark = pytest.mark.anyio

COMMAND = [str(Path(sys.executable).with_name("sandbox")), "mcp"]


@contextmanager
def started(workspace, *options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, *options], cwd=workspace, text=True, **pipes) as server:
        try:
            client = {"name": "test", "version": "1"}
            send(server, "initialize", 0, protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
            assert receive(server)["result"]["serverInfo"]["name"] == "sandbox"
            send(server, "notifications/initialized")
            yield server
        finally:
            server.kill()


def send(server, method, id=None, **params):
    message = {"jsonrpc": "2.0", "method": method, "params": params} | ({} if id is None else {"id": id})
    print(json.dumps(message), file=server.stdin, flush=True)


def receive(server):
    return json.loads(server.stdout.readline())


def containers(workspace):
    with closing(docker.from_env()) as engine:
        ours = engine.api.containers(all=True, filters={"label": "agent-tool-sandbox"})
    return [each for each in ours if any(mount["Destination"] == str(workspace) for mount in each["Mounts"])]


@pytest.mark.parametrize("ending", ["EOF", "SIGTERM"])
async def test_the_end_stops_commands_closes_their_records_and_leaves_nothing(
    workspace, backend, ending, sleeper, eventually
):
    with started(workspace, "--backend", backend, "--yes") as server:
        send(server, "tools/call", 1, name="bash", arguments={"command": sleeper.command, "background": True})
        assert "background" in receive(server)["result"]["content"][0]["text"]
        send(server, "tools/call", 2, name="bash", arguments={"command": "touch up; sleep 50", "direct": True})
        await eventually((workspace / "up").exists)
        assert bool(containers(workspace)) == (backend == "docker")
        server.stdin.close() if ending == "EOF" else server.send_signal(signal.SIGTERM)
        assert server.wait(20) == 0
        assert all(json.loads(line)["jsonrpc"] == "2.0" for line in server.stdout)
        assert server.stderr.read() == ""
    await eventually(lambda: not containers(workspace) and not sleeper.running())
    with Logs.of(str(workspace)) as logs:
        assert [entry.status for entry in logs.entries()] == ["ok", "error"]


async def test_a_lane_is_warm_before_the_first_call_and_nothing_is_recorded(workspace, eventually):
    with started(workspace, "--backend", "docker") as server:
        await eventually(lambda: containers(workspace))
        server.stdin.close()
        assert server.wait(20) == 0
    await eventually(lambda: not containers(workspace))
    with Logs.of(str(workspace)) as logs:
        assert list(logs.entries()) == []


def test_a_client_that_dies_in_mid_call_causes_no_traceback(workspace):
    with started(workspace, "--backend", "bubblewrap") as server:
        server.stdout.close()
        send(server, "tools/call", 1, name="bash", arguments={"command": "sleep 50"})
        send(server, "ping", 2)
        server.stdin.close()
        assert (server.wait(20), server.stderr.read()) == (0, "")


def test_a_client_that_only_stops_reading_ends_the_server(workspace):
    with started(workspace, "--backend", "bubblewrap") as server:
        server.stdout.close()
        send(server, "ping", 1)
        assert (server.wait(20), server.stderr.read()) == (0, "")


async def test_a_cancellation_counts_while_replies_wait_to_be_read(workspace, sleeper, eventually):
    with started(workspace, "--backend", "bubblewrap") as server:
        send(server, "tools/call", 1, name="bash", arguments={"command": sleeper.command})
        await eventually(sleeper.running)
        send(server, "ping", "longer than a pipe holds" * 10_000)
        os.read(server.stdout.fileno(), 1)
        send(server, "notifications/cancelled", requestId=1)
        await eventually(lambda: not sleeper.running())


def test_requests_can_come_from_a_file_and_each_gets_its_reply(workspace, tmp_path):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    messages = [
        {"id": 0, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": None, "method": "tools/list"},
        {"id": 1, "method": "tools/list"},
    ]
    (tmp_path / "lines").write_text("".join(json.dumps({"jsonrpc": "2.0", **each}) + "\n\n" for each in messages))
    with (tmp_path / "lines").open() as lines:
        said = subprocess.check_output([*COMMAND, "--backend", "bubblewrap"], cwd=workspace, stdin=lines, timeout=60)
    replies = {reply["id"]: "result" in reply for reply in map(json.loads, said.splitlines())}
    assert replies == {0: True, None: False, 1: True}


def test_a_line_that_is_no_message_gets_one_error_and_a_blank_line_gets_none(workspace):
    with started(workspace, "--backend", "bubblewrap") as server:
        print("not json", '{"jsonrpc": "2.0", "id": 1, "meth', " ", "42", "[]", sep="\n", file=server.stdin)
        send(server, "ping", 2)
        replies = iter(lambda: receive(server), {"jsonrpc": "2.0", "id": 2, "result": {}})
        errors = [(reply["id"], reply["error"]["code"]) for reply in replies]
    assert errors == [(None, -32700), (None, -32700), (None, -32600), (None, -32600)]


def test_bad_lines_and_a_policy_that_breaks_are_answered_and_the_server_goes_on(workspace, tmp_path):
    policy = tmp_path / "policy.yaml"
    policy.write_text("extends: default\n")
    with started(workspace, "--backend", "bubblewrap", "--policy", policy) as server:

        def call(id, command):
            send(server, "tools/call", id, name="bash", arguments={"command": command})
            while (reply := receive(server)).get("id") != id:
                assert "error" in reply
            return reply

        print("not json", file=server.stdin, flush=True)
        assert "error" in call(1, "echo \ud83d")
        policy.write_text("extends: default\nalow: []\n")
        assert f"{policy}:2" in call(2, "echo hi")["result"]["content"][0]["text"]
        policy.write_text("extends: default\n")
        assert call(3, "echo hi")["result"]["content"][0]["text"] == "hi\n"


@pytest.mark.parametrize(("option", "says"), [("--policy", "wrong:1"), ("--workspace", "is not a folder")])
def test_a_bad_start_is_one_message_on_stderr(workspace, option, says):
    (workspace / "wrong").write_text("alow: []\n")
    done = subprocess.run(
        [*COMMAND, option, f".{os.sep}wrong"], cwd=workspace, input="", capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (125, "")
    assert says in done.stderr and "Traceback" not in done.stderr
