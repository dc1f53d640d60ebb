"""TLS, and that no lane reaches the service. All traffic goes to servers that these tests start on the loopback."""

import http.server
import socket
import ssl
from ipaddress import ip_address

import pytest
from starlette.applications import Starlette

from sandbox import RemoteError, Sandbox, SetupError, connect
from sandbox.lanes.network.addresses import Target
from sandbox.lanes.network.reserved_ports import is_reserved, reserved
from sandbox.server.listener import HttpListener, Tls
from tests.server.serving import InThread, Served
from tests.support import Person, bash, until, write, write_certificate


@pytest.mark.parametrize(
    ("address", "tls", "message"),
    [
        ("0.0.0.0:0", Tls(), "needs TLS"),
        ("[::]:0", Tls(), "needs TLS"),
        ("0.0.0.0:0", Tls(proxy_url="http://sandbox.example.com"), "must be like https"),
        ("8400", Tls(), "not HOST:PORT"),
        ("127.0.0.1:65536", Tls(), "not HOST:PORT"),
    ],
)
def test_an_address_that_is_wrong_or_unsafe_is_refused(address, tls, message):
    with pytest.raises(SetupError, match=message):
        HttpListener(address, tls)


@pytest.fixture
def tls(tmp_path):
    certificate, key = f"{tmp_path}/certificate", f"{tmp_path}/key"
    write_certificate(certificate, key)
    return Tls(certificate, key)


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_it_stops_cleanly_while_a_tls_connection_is_closing(tls):
    listener, context = HttpListener("127.0.0.1:0", tls), ssl.create_default_context(cafile=tls.certificate)
    with context.wrap_socket(socket.socket(), server_hostname="127.0.0.1") as client, listener.serving(Starlette()):
        client.connect(listener.socket.getsockname())
        client.sendall(b"GET / HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n")
        with client.makefile("rb") as answer:
            assert answer.read().startswith(b"HTTP/1.1 404")  # The server now waits for our half of the close.


@pytest.mark.slow
def test_with_its_own_certificate_it_speaks_only_tls(tmp_path, tls):
    with Served(tmp_path, f"--tls-cert={tls.certificate}", f"--tls-key={tls.key}") as served:
        client = connect(served.url, served.tokens["agent"], tls=ssl.create_default_context(cafile=tls.certificate))
        assert (served.url[:6], bash(client.create(), "echo hi").stdout) == ("https:", "hi\n")
        with pytest.raises(RemoteError, match="certificate verify failed"):
            served.client().sandboxes()
        client.close()


def test_a_reservation_covers_its_host_and_this_machine_while_it_is_held():
    def reaches(host, port, *addresses):
        return not is_reserved(Target(host, port), map(ip_address, addresses))

    with reserved(Target("192.0.2.7", 8443)):  # An address for documentation. Nothing is sent to it.
        assert not reaches("192.0.2.7", 8443)
        for address in ("192.0.2.7", "::ffff:192.0.2.7", "127.0.0.1", "127.9.9.9", "::1", "0.0.0.0"):
            assert not reaches("alias.example.com", 8443, address)
        assert reaches("192.0.2.8", 8443, "192.0.2.8") and reaches("localhost", 8444, "127.0.0.1")
    assert reaches("localhost", 8443, "127.0.0.1")


class Hello(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"status":"ok"}')

    def log_message(self, *_):
        pass


@pytest.fixture
def other_port():
    with http.server.HTTPServer(("127.0.0.1", 0), Hello) as server:
        InThread(lambda: server.serve_forever(0.02))
        yield server.server_port
        server.shutdown()


def test_no_lane_reaches_the_service_whatever_a_rule_or_a_person_allows(tmp_path, other_port, workspace, monkeypatch):
    policy = write(tmp_path / "open.yaml", "")
    with Served(tmp_path, f"--policy={policy}") as served:
        policy.write_text(
            f"allow:\n- {{bash: curl -sm30 --noproxy, with: {{ports: [{served.port}, {other_port}]}}}}\n"
            "- host: localhost\n- host: 127.0.0.1\n"
        )
        for name, value in served.env.items():
            monkeypatch.setenv(name, value)
        you = Person(lambda request: not request.host)
        with Sandbox(workspace, policy, you, "bubblewrap") as in_another_process:
            for box in (served.client("admin").create(approver=you), in_another_process):
                for command in (
                    "curl -sm30 --noproxy '*' http://127.0.0.1:{}/health",
                    "curl -s http://127.0.0.1:{}/health",
                    "curl -s http://localhost:{}/health",
                    "curl -s --proxytunnel http://0x7f.1:{}/health",
                ):
                    network = "noproxy" not in command
                    assert '"ok"' in bash(box, command.format(other_port), network=network).stdout
                    result = bash(box, command.format(served.port), network=network)
                    assert ('"ok"' in result.stdout, "own service" in result.output) == (False, True)
        for port in (served.port, other_port):  # A served sandbox cannot even ask for a port of the machine.
            assert bash(served.client().create(), f"# sandbox: ports={port}\ntrue; touch x").status == "denied"
        assert "health" not in served.http("GET", "/metrics", "admin").text


@pytest.mark.slow
def test_a_host_is_asked_about_in_the_inbox_while_its_command_waits(tmp_path, other_port):
    rules = {"allow": [{"bash": "sh"}], "ask": [{"host": f"127.0.0.1:{other_port}"}]}
    policy = write(tmp_path / "asks.yaml", rules | {"defaults": {"unknown": "allow", "unclear": "allow"}})
    with Served(tmp_path, f"--policy={policy}") as served:
        box = served.client().create({"get": f"curl -s --noproxy '' http://127.0.0.1:{other_port}/"})
        approver, call = served.client("approver"), InThread(lambda: bash(box, "sh get", network=True))
        (request,) = until(approver.pending, lambda: call.is_alive() or call.outcome(), 30)
        assert (request.host, request.port) == ("127.0.0.1", other_port)
        approver.answer(request.id, True)
        assert call.outcome().stdout == '{"status":"ok"}'
