import ipaddress
import os
import socket
import ssl
import subprocess

import pytest

from sandbox import Sandbox
from tests.lanes.network.servers import OUTSIDE, Handler, Web
from tests.support import until, write_certificate


@pytest.fixture(autouse=True)
def looked_up(monkeypatch):
    """The names that were looked up. Those under .test are at `OUTSIDE`, no others exist, and no query is sent."""
    names, real = [], socket.getaddrinfo

    def look_up(host, *arguments, **options):
        if host.endswith(".test"):
            names.append(host)
            host = OUTSIDE
        elif not host.replace(".", "").isdigit() or not ipaddress.ip_address(host).is_loopback:
            names.append(host)
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return real(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return names


@pytest.fixture
def backend():
    """The proxy and the masking work on the host. A test of what crosses into a lane is marked `on_each_backend`."""
    return "bubblewrap"


@pytest.fixture
def serve():
    servers = []

    def start(handler=Handler, address=OUTSIDE, tls=None):
        servers.append(Web(handler, address, tls))
        return servers[-1]

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def web(serve):
    return serve()


@pytest.fixture
def tls(workspace, tmp_path):
    """For a server called site.test, whose certificate is in the workspace as ca.crt."""
    key, certificate = tmp_path / "site.key", workspace / "ca.crt"
    write_certificate(certificate, key, "DNS:site.test")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    return tls


@pytest.fixture
def secure_web(serve, tls):
    return serve(tls=tls)


class ProxiedSandbox(Sandbox):
    """Its person says yes to every call. `on_host` answers for hosts that come up while one runs."""

    def __init__(self, workspace, policy, backend, on_host, environ):
        self.asked = []

        def person(request):
            self.asked.append(request)
            return on_host(request) if request.host else True

        super().__init__(workspace, policy, person, backend, environ=environ)

    @property
    def hosts_asked(self):
        return [request.host for request in self.asked if request.host]

    def bash(self, command, **arguments):
        return self.call("bash", {"command": command, **arguments})

    def online(self, command, **arguments):
        return self.bash(command, network=True, **arguments)

    def look_around(self):
        """All that later calls find in their environment and in the places for secrets, whichever lane they are in."""
        with open(f"{self.workspace}/look.sh", "w") as file:
            file.write("env; cat .env ~/token ~/.ssh/* /dev/shm/.sandbox/* /proc/*/environ; ssh-add -L")
        calls = (
            self.bash("env"),
            self.bash("sh look.sh"),
            self.bash("sh look.sh", direct=True),
            self.online("sh look.sh"),
        )
        assert [(call.lane, "PATH=" in call.stdout) for call in calls] == [
            (lane, True) for lane in ("read", "preview", "write", "write")
        ]
        return "".join(call.output for call in calls)

    def read_until(self, job, wanted):
        """All that the model reads of a job, up to this text."""
        seen = []

        def arrived():
            seen.append(self.call("job_output", {"job": job, "wait": 1}))
            return wanted in "".join(result.stdout for result in seen)

        until(arrived)
        return seen


@pytest.fixture
def proxied_box(workspace, tmp_path, backend):
    """The policy opens `OUTSIDE` as an address, which leaves each name that points there to the test's own rules."""
    boxes = []

    def make(rules="", on_host=lambda request: False, opened=True, **environ):
        base, policy = tmp_path / "base.yaml", tmp_path / f"policy-{len(boxes)}.yaml"
        base.write_text(f"allow: [{{host: {OUTSIDE}}}]")
        policy.write_text(f"extends: {base if opened else 'default'}\n{rules}")
        inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        inherited.pop("SSH_AUTH_SOCK", None)
        boxes.append(ProxiedSandbox(workspace, policy, backend, on_host, inherited | environ))
        return boxes[-1]

    yield make
    for box in boxes:
        box.close()


@pytest.fixture
def daemon():
    """Starts a server's process, and ends it after the test."""
    processes = []

    def start(*command, **options):
        processes.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, **options))
        return processes[-1]

    yield start
    for process in processes:
        process.terminate()
        process.wait(60)
