"""A real `sandbox serve`, as a process of its own on a free port of the loopback, with its own state and tokens."""

import os
import subprocess
import threading
from pathlib import Path
from unittest import mock

import httpx

from sandbox import connect, connect_async
from sandbox.server.tokens import TokenRole, TokenStore
from tests.installed import SANDBOX

ROLES = {"agent": "agent", "other": "agent", "approver": "approver", "admin": "admin"}
"""By a token's name."""


class Service:
    """The ways to talk to a server or a gateway. A subclass gives `url`, `tokens` by name, and `_http`."""

    def client(self, name="agent"):
        return connect(self.url, self.tokens[name])

    def async_client(self, name="agent"):
        return connect_async(self.url, self.tokens[name])

    def headers(self, name="agent", **more):
        named = {key.replace("_", "-"): value for key, value in more.items()}
        return ({"Authorization": f"Bearer {self.tokens[name]}"} if name else {}) | named

    def http(self, method, path, name="agent", headers=(), **options):
        return self._http.request(method, path, headers=self.headers(name, **dict(headers)), **options)

    def stream(self, method, path, name="agent", headers=(), **options):
        return self._http.stream(method, path, headers=self.headers(name, **dict(headers)), **options)


class Served(Service):
    def __init__(self, folder, *options):
        self.folder, self.root, self.options = folder, folder / "root", options
        self.env = {f"XDG_{kind}": str(folder / kind.lower()) for kind in ("STATE_HOME", "CONFIG_HOME", "CONFIG_DIRS")}
        with mock.patch.dict(os.environ, self.env):
            self.store = TokenStore()
        self.tokens = {name: self.store.create(name, TokenRole(role)) for name, role in ROLES.items()}
        self.port, self.process = 0, None
        self._log = folder / "stderr"

    def start(self):
        words = [SANDBOX, "serve", "--listen", f"127.0.0.1:{self.port}", "--root", self.root, *self.options]
        with self._log.open("a") as log:
            self.process = subprocess.Popen(words, env=os.environ | self.env, stdout=-1, stderr=log, text=True)
        line = self.process.stdout.readline()
        assert line.startswith("Listening on "), self.logged
        self.url = line.split()[-1]
        self.port = int(self.url.rpartition(":")[2])
        self._http = httpx.Client(base_url=self.url, trust_env=False, timeout=120, verify=False)
        return self

    @property
    def logged(self):
        return self._log.read_text()

    def kill(self):
        self._http.close()
        with self.process:
            self.process.kill()

    def stop(self):
        self._http.close()
        with self.process:
            self.process.terminate()
        return self.process.returncode

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        assert self.stop() == 0, self.logged
        assert "Traceback" not in self.logged, self.logged

    def folder_of(self, box):
        return Path(box.workspace)

    def new_token(self, name, role="agent", lifetime=None):
        self.tokens[name] = self.store.create(name, TokenRole(role), lifetime)
        return name


class InThread(threading.Thread):
    """Runs a function at once. `outcome` waits for what it returns or raises."""

    def __init__(self, function):
        super().__init__(daemon=True)
        self._function = function
        self.start()

    def run(self):
        try:
            self._outcome = self._function()
        except Exception as error:
            self._outcome = error

    def outcome(self):
        self.join(120)
        return self._outcome
