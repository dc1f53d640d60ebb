"""A real server that offers task images, a package repository, and a guard against every other host."""

import os
import subprocess
from typing import NamedTuple

import pytest

from sandbox.integrations.evaluation import compose
from sandbox.integrations.evaluation.sandbox_placement import CA_FILE, POLICY, SERVER, TOKEN
from tests import images
from tests.integrations.evaluation.examples import example_on, serving_image
from tests.lanes.network.servers import OUTSIDE, Handler, Web
from tests.server.serving import Served
from tests.support import write

ONLY_LOOPBACK = """
import os, sys

def guard(event, args):
    address = args[1] if event == "socket.connect" else args if event == "socket.getaddrinfo" else None
    if isinstance(address, tuple) and address[0] and not os.fsdecode(address[0]).startswith("127."):
        print("It tried to reach", address[0], file=sys.stderr, flush=True)
        os._exit(1)

sys.addaudithook(guard)
"""


class Repository(NamedTuple):
    url: str
    policy: str
    """A file that extends `task`, and allows that host."""


@pytest.fixture(autouse=True)
def on_this_machine(monkeypatch, shared_image_store):
    for name in (SERVER, TOKEN, CA_FILE, POLICY):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def guarded_environ(tmp_path):
    """For a framework's process, which then ends if it tries to reach beyond loopback."""
    write(tmp_path / "guard/sitecustomize.py", ONLY_LOOPBACK)
    kept = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    return kept | {"PYTHONPATH": str(tmp_path / "guard"), "COLUMNS": "300"}


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """Serves apt one package, `greeter`."""
    folder = tmp_path_factory.mktemp("repository")
    control = "Package: greeter\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: Greets\n"
    write(folder / "greeter/DEBIAN/control", control)
    write(folder / "greeter/usr/bin/greeter", "#!/bin/sh\necho greetings\n")
    subprocess.run("chmod -R 755 greeter && dpkg-deb --root-owner-group -b greeter", shell=True, cwd=folder, check=True)
    package = (folder / "greeter.deb").read_bytes()
    digest = subprocess.check_output(["sha256sum", folder / "greeter.deb"], text=True).split()[0]
    index = f"{control}Filename: greeter.deb\nSize: {len(package)}\nSHA256: {digest}\n"
    with Web(Handler, OUTSIDE, None) as web:
        web.pages |= {"/./Packages": index.encode(), "/greeter.deb": package}
        write(folder / "policy.yaml", f"extends: task\nallow:\n  - host: {OUTSIDE}:{web.port}\n")
        yield Repository(f"http://{OUTSIDE}:{web.port}/", str(folder / "policy.yaml"))
        web.shutdown()


@pytest.fixture(scope="session")
def greeting_task(tmp_path_factory):
    """The example of a Harbor task, on a base that this machine has."""
    return example_on(images.busybox(), "harbor_task", tmp_path_factory.mktemp("example") / "edit")


@pytest.fixture(scope="session")
def task_server(tmp_path_factory, repository, greeting_task):
    """It offers the example's image under a name of its operator's."""
    build = compose.from_path(greeting_task).build
    build.run()
    images.docker("tag", build.image, renamed := f"registry.example.com/tasks:{build.tag}", check=True)
    offered = [f"--image={image}" for image in (images.busybox(), images.debian(), serving_image(), renamed)]
    offered += [f"--policy={policy}" for policy in ("task", "evaluation", f"packages={repository.policy}")]
    served = Served(tmp_path_factory.mktemp("served"), *offered)
    (images.CACHE / "images").mkdir(mode=0o700, exist_ok=True)
    os.symlink(images.CACHE / "images", f"{served.env['XDG_STATE_HOME']}/sandbox/images")
    with served:
        yield served


@pytest.fixture(params=["here", "on a server"])
def server(request, monkeypatch):
    """Runs a test in both places. It is None for this machine."""
    if request.param == "here":
        return None
    served = request.getfixturevalue("task_server")
    monkeypatch.setenv(SERVER, served.url)
    monkeypatch.setenv(TOKEN, served.tokens["agent"])
    return served
