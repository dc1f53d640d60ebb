"""The file tools are tested through a real sandbox. Only what rests on mounts is run on each backend."""

import os

import pytest

from sandbox import Sandbox
from sandbox.tools.search import engines
from tests.support import Person, git


class Project:
    """A workspace, and a sandbox on it whose approver says yes."""

    def __init__(self, root, backend):
        self.root = root
        self.person = Person(self._approve)
        self.while_asking = lambda: None
        self.box = Sandbox(root, approver=self.person, backend=backend)

    def _approve(self, request):
        self.while_asking()
        return True

    def put(self, files):
        for name, content in files.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(os.fsencode(content))

    def bytes(self, name):
        return (self.root / name).read_bytes()

    def git(self, *words):
        git(self.root, *words)

    def call(self, tool, **args):
        return self.box.call(tool, args)

    def ok(self, tool, **args):
        result = self.call(tool, **args)
        assert result.status == "ok", result.output
        return result

    def error(self, tool, **args):
        result = self.call(tool, **args)
        assert (result.status, result.fault) == ("error", False), result.output
        return result.output

    def pages(self, tool, **args):
        while args:
            result = self.ok(tool, **args)
            yield result
            args = result.data["next"]


@pytest.fixture
def backend():
    return "bubblewrap"


@pytest.fixture
def project(workspace, backend):
    made = Project(workspace, backend)
    with made.box:
        yield made


@pytest.fixture(params=["ripgrep", "gnu"])
def engine(request, monkeypatch):
    """`gnu` is a lane in which the program that we take for ripgrep does not exist."""
    if request.param == "gnu":
        monkeypatch.setattr(engines, "RIPGREP", "rg-is-not-installed")
    return request.param
