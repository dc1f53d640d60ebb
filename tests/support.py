"""What tests of any package share, other than fixtures."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest

from sandbox import places
from sandbox.lanes import backends
from sandbox.policy import PolicySource
from sandbox.workspace.door import Workspace

on_each_backend = pytest.mark.parametrize("backend", backends.NAMES)
"""For a test in a folder whose others run on bubblewrap alone, since they check what no backend sees."""

PLATFORM = os.environ.get("PLATFORM", "")
"""Set by `scripts/platform`."""
GVISOR, GUEST = PLATFORM == "gvisor", PLATFORM == "vm"
OWN_KERNEL = GVISOR or GUEST
"""Whether lanes run on another kernel than the tests, which then cannot see their processes."""
not_under_gvisor = pytest.mark.skipif(GVISOR, reason="it reaches into a process of the lane from outside")

_GIT_IDENTITY = ("-c", "user.name=test", "-c", "user.email=test@example.com")


class Person:
    """An approver that gives its answers in turn, repeating the last, and remembers what it was asked."""

    def __init__(self, *answers):
        self.answers = list(answers)
        self.asked = []

    def __call__(self, request):
        self.asked.append(request)
        answer = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
        return answer(request) if callable(answer) else answer


def bash(box, command, **arguments):
    return box.call("bash", {"command": command, **arguments})


def door_for(workspace, backend):
    return closing(Workspace(str(workspace), PolicySource(str(workspace)).current(), backend))


def write(path, content):
    """Make a file and its folders. Content that is not text is written as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def git(folder, *words):
    """The output of a git command on the host, which must succeed. It can commit whatever the user's settings."""
    return subprocess.check_output(["git", *_GIT_IDENTITY, *words], cwd=folder, text=True).strip()


def on_host(folder, script):
    """The output of a bash script on the host, which must succeed. Its git can commit too."""
    with_identity = f'git() {{ command git {" ".join(_GIT_IDENTITY)} "$@"; }}; {script}'
    return subprocess.check_output(["bash", "-ec", with_identity], cwd=folder, text=True)


def write_certificate(certificate, key, name="IP:127.0.0.1"):
    """A server's self-signed certificate, and its key."""
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    options = ["-addext", f"subjectAltName={name}", "-out", certificate, "-keyout", key]
    subprocess.run([*request.split(), *options], check=True, capture_output=True)


def until(condition, describe=lambda: "", timeout=60):
    """The condition's first true value. `describe` gives what to show if it never has one."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting\n{describe()}"
        time.sleep(0.2 if OWN_KERNEL else 0.02)  # A look into such a lane takes processor time from it.
    return value


@contextmanager
def running(folder, code):
    """A program that has run `code`, and lives to the end of the block."""
    code = f"import fcntl, mmap, os, sqlite3, sys; {code}; print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", code], cwd=folder, stdin=-1, stdout=-1) as program:
        assert program.stdout.readline()
        yield program


def sleep_marker():
    """A number of seconds to sleep, by which a test finds its own processes."""
    return f"600.{int.from_bytes(os.urandom(4))}"


def beside_the_engine(script):
    """The words that a shell script prints on the machine that runs the containers, which may be the guest."""
    if not GUEST:
        return subprocess.run(["sh", "-c", script], stdout=subprocess.PIPE, text=True).stdout.split()
    with socket.create_connection(("127.0.0.1", 2376)) as shell, shell.makefile() as said:
        shell.sendall(f"{script}\nexit\n".encode())
        return said.read().split()


def in_every_lane(command):
    """The words that a command prints in each container of the platform's own engine, by container."""
    while True:
        found = {}
        for container in subprocess.check_output(["docker", "ps", "--quiet"], text=True).split():
            script = ["docker", "exec", container, "sh", "-c", f"{command}; echo end"]
            found[container] = subprocess.run(script, capture_output=True, text=True).stdout.split()
        if all(words[-1:] == ["end"] for words in found.values()):  # Or one has gone, or its runner ended the stranger.
            return {container: words[:-1] for container, words in found.items()}


def sleepers(marker):
    """The ids of the processes that run `sleep <marker>`: the host's, unless lanes have their own kernel."""
    if GUEST:
        return beside_the_engine(f"pgrep -xf 'sleep {marker}'")
    if GVISOR:
        return [pid for pids in in_every_lane(f"pgrep -xf 'sleep {marker}'").values() for pid in pids]
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if Path(f"/proc/{pid}/cmdline").read_bytes() == f"sleep\0{marker}\0".encode():
                found.append(int(pid))
    return found


def quarantined(workspace):
    folder = places.workspace_state_dir(str(workspace)) / "quarantine"
    return sorted("/".join(path.relative_to(folder).parts[1:]) for path in folder.rglob("*") if not path.is_dir())
