"""The installed `sandbox` command, as a user runs it."""

import json
import os
import subprocess
import sys
from pathlib import Path

from sandbox.fs import system
from sandbox.service import ipc

SANDBOX = str(Path(sys.executable).with_name("sandbox"))


class InstalledCommand:
    """Runs it in a workspace, with no terminal."""

    def __init__(self, workspace):
        self.workspace = workspace
        self.started = []

    def start(self, *words, env=None, **options):
        options = {"cwd": self.workspace, "stdin": subprocess.DEVNULL} | options
        process = subprocess.Popen(
            [SANDBOX, *map(str, words)],
            env=os.environ | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            **options,
        )
        self.started.append(process)
        return process

    def __call__(self, *words, **options):
        process = self.start(*words, **options)
        stdout, stderr = process.communicate()
        return subprocess.CompletedProcess(words, process.returncode, stdout, stderr)

    def run(self, *words, **options):
        """On the backend that starts fastest, since the service treats both alike."""
        return self("run", "--backend", "bubblewrap", *words, **options)

    def begin(self, *words, **options):
        return self.start("run", "--backend", "bubblewrap", *words, **options)

    def sockets(self):
        return [path for path in Path(ipc.socket_folder()).glob("*") if path.is_socket()]

    def services(self):
        """Process ids."""
        found = []
        for path in self.sockets():
            if connection := ipc.connect(str(path)):
                found.append(system.peer_credentials(connection)[0])
                connection.close()
        return found


def deferred(sandbox, command):
    """The id of a call that now waits for an answer."""
    done = sandbox.run("--defer", "--json", command)
    assert json.loads(done.stdout)["status"] == "pending"
    return json.loads(done.stdout)["id"]
