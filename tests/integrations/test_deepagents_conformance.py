"""LangChain's own tests of a sandbox backend. Those that are expected to fail are listed with the reason."""

import os

import pytest
from deepagents.backends.sandbox import BaseSandbox
from langchain_tests.integration_tests import sandboxes

from sandbox import Sandbox
from sandbox.integrations.deepagents import SandboxBackend

pytestmark = pytest.mark.anyio

RELATIVE = "It expects relative paths from glob. deepagents' protocol says that they are always absolute."
OUTDATED = {
    "test_write_existing_file_fails": "deepagents' protocol says that write replaces an existing file.",
    "test_glob_with_directories": "deepagents' protocol says that glob never matches directories.",
    "test_glob": RELATIVE,
    "test_glob_basic_pattern": RELATIVE,
    "test_glob_hidden_files_explicitly": RELATIVE,
    "test_glob_with_character_class": RELATIVE,
    "test_glob_with_question_mark": RELATIVE,
}


@pytest.fixture(autouse=True)
def private_state(shared_state):
    return shared_state


class Conformance(sandboxes.SandboxIntegrationTests):
    @pytest.fixture
    def sandbox_backend(self, sandbox):
        """The suite's own is an instance method of class scope, which pytest deprecates."""
        return sandbox

    @pytest.fixture(autouse=True)
    def outdated(self, request):
        if reason := OUTDATED.get(request.node.originalname):
            request.node.add_marker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))


class TestInScratchOnDocker(Conformance):
    """As the suite comes: in /tmp. Under the default policy that asks nobody."""

    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, tmp_path_factory, shared_state):
        with Sandbox(tmp_path_factory.mktemp("project"), backend="docker") as box:
            yield SandboxBackend(box)


class TestInTheWorkspaceOnBubblewrap(Conformance):
    """Here every write is previewed or drafted, and approved."""

    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, tmp_path_factory, shared_state):
        with Sandbox(tmp_path_factory.mktemp("project"), approver=lambda _: True, backend="bubblewrap") as box:
            yield SandboxBackend(box)

    @pytest.fixture(autouse=True)
    def sandbox_test_root(self, request, sandbox):
        return os.path.join(sandbox.box.workspace, request.node.name)


class Theirs(BaseSandbox):
    """deepagents' own file operations, over our shell."""

    id = "theirs"

    def __init__(self, ours):
        self.ours = ours

    def execute(self, command, *, timeout=None):
        return self.ours.execute(command, timeout=timeout)

    def upload_files(self, files):
        return self.ours.upload_files(files)

    def download_files(self, paths):
        return self.ours.download_files(paths)


def test_what_is_expected_to_fail_also_fails_on_deepagents_own_implementation(workspace):
    suite = TestInScratchOnDocker()
    with Sandbox(workspace, "evaluation", backend="bubblewrap") as box:
        theirs = Theirs(SandboxBackend(box))
        for name in ("test_write_new_file", "test_glob_recursive_pattern"):
            getattr(suite, name)(theirs, f"/tmp/{name}")
        for name in OUTDATED:
            with pytest.raises(AssertionError):
                getattr(suite, name)(theirs, f"/tmp/{name}")
