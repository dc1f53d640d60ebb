"""A real `sandbox worker` as a process on the loopback, and the gateway's port for workers in this process."""

import os
import socket
import subprocess
import uuid
from contextlib import ExitStack

import httpx

from sandbox import connect
from sandbox.approval import Pending
from sandbox.audit.database import LogFile, log_path
from sandbox.audit.query.logs import Log
from sandbox.audit.verify import verify
from sandbox.fleet import trust, worker_protocol
from sandbox.fleet.replicas import Replicas
from sandbox.remote.wire import NewSandbox, dumps
from sandbox.server.listener import HttpListener, Tls
from sandbox.server.sandbox_registry import new_info
from sandbox.server.tokens import Principal, TokenRole
from tests.installed import SANDBOX


def certificate_files(folder):
    """A new certificate, and a file that has its key too."""
    folder.mkdir(parents=True, exist_ok=True)
    key, certificate = folder / "tls.key", folder / "tls.crt"
    certificate.write_text(trust.own_certificate(key, "sandbox gateway"))
    return str(certificate), str(key)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


class ReplicaPort:
    """All of a gateway that a worker needs. It can be stopped, and started again on the same state."""

    def __init__(self, folder, **options):
        self.folder, self.options, self.port = folder, options, 0
        self.certificate, self.key = certificate_files(folder)
        self.identity = trust.GatewayIdentity(self.certificate, self.key)
        self._running = ExitStack()

    def start(self):
        self.replicas = Replicas(self.folder, **self.options)
        self._running.callback(self.replicas.close)
        listener = HttpListener(f"127.0.0.1:{self.port}", Tls(self.certificate, self.key))
        self.url, self.port = listener.url, listener.socket.getsockname()[1]
        self._running.enter_context(listener.serving(self.replicas.app))
        return self

    def stop(self):
        self._running.close()

    def calls(self, id):
        """Those in its copy of a sandbox's log, which must verify."""
        path = log_path(self.replicas.path(id))
        if not path.exists():
            return []
        with LogFile(path) as file, Log(path) as log:
            assert verify(file).problems == ()
            return list(log.entries())

    def statuses(self, id):
        return [call.status for call in self.calls(id)]

    def waiting(self, id):
        return Pending(self.replicas.path(id)).unanswered()


class WorkerProcess:
    """`gateway` has the `url` of the port for workers, the file `certificate`, and an `identity`."""

    def __init__(self, folder, gateway, *options):
        self.root, self.gateway, self.options = folder / "root", gateway, options
        folder.mkdir(parents=True, exist_ok=True)
        self.pod_uid, self.id, self.port, self.process = str(uuid.uuid4()), os.urandom(8).hex(), 0, None
        self._log, self._pinned = folder / "output", None

    def start(self):
        words = [SANDBOX, "worker", f"--listen=127.0.0.1:{self.port}", f"--root={self.root}", *self.options]
        words += [f"--gateway={self.gateway.url}", f"--gateway-cert={self.gateway.certificate}"]
        with self._log.open("a") as log:
            environ = os.environ | {"SANDBOX_POD_UID": self.pod_uid}
            self.process = subprocess.Popen(words, env=environ, stdout=subprocess.PIPE, stderr=log, text=True)
        line = self.process.stdout.readline()
        if not line.startswith("Listening on "):
            self.stop()
            raise AssertionError(self.logged)
        self.url = line.split()[-1]
        self.port = int(self.url.rpartition(":")[2])
        return self

    @property
    def logged(self):
        return self._log.read_text()

    def kill(self):
        with self.process:
            self.process.kill()

    def stop(self):
        """Gives its exit code, and all that it printed after its first line."""
        self.process.terminate()
        printed = self.process.communicate()[0]
        return self.process.returncode, printed + self.logged

    def token(self, role="agent"):
        return worker_protocol.authorization(self.id, Principal(role, TokenRole(role))).removeprefix("Bearer ")

    @property
    def pinned(self):
        if self._pinned is None:
            answer = self.http("GET", "/v1/worker", tls=self.gateway.identity.introducing)
            certificate = trust.certificate_of(worker_protocol.Introduction(**answer.json()), self.pod_uid)
            self._pinned = self.gateway.identity.context_for(certificate)
        return self._pinned

    def http(self, method, path, tls=None, headers=(), **options):
        headers = {"Authorization": f"Bearer {self.token()}", "Content-Type": "application/json", **dict(headers)}
        with httpx.Client(base_url=self.url, verify=tls or self.pinned, trust_env=False, timeout=120) as client:
            return client.request(method, path, headers=headers, **options)

    def try_claim(self, files=(), policy="default", **asked):
        info = new_info(self.id, "agent", "", policy, NewSandbox()).model_copy(update=asked)
        files = {path: text.encode() for path, text in dict(files).items()}
        credential = self.gateway.replicas.credential(info.id)
        return self.http(
            "POST", "/v1/worker/claim", content=dumps({"info": info, "credential": credential, "files": files})
        )

    def claim(self, files=(), policy="default", **asked):
        """Gives the sandbox, as the gateway would pass it on to an agent. `asked` are fields of `SandboxInfo`."""
        answer = self.try_claim(files, policy, **asked)
        assert answer.status_code == 201, answer.text
        return self.client().open(self.id)

    def client(self, role="agent"):
        return connect(self.url, self.token(role), tls=self.pinned)
