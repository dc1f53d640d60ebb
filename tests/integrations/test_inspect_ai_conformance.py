"""Inspect's own checks of a provider, on each backend and in an image. What must fail is listed with the reason."""

import pytest
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from sandbox import places
from sandbox.integrations.inspect_ai import Config, Environment
from tests.images import CACHE, debian
from tests.support import write

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

CONFIGS = {
    "in scratch on docker": Config(backend="docker"),
    "in the workspace on bubblewrap": Config(backend="bubblewrap", scratch=False),
    "in a task's image": None,
}
NEED_ROOT = ("test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user")


@pytest.fixture(autouse=True)
def private_state(shared_state):
    return shared_state


def with_a_compose_file(folder):
    """Its user is not root, since three checks expect a file's mode to bind."""
    (CACHE / "images").mkdir(mode=0o700, exist_ok=True)
    (places.state_dir() / "images").symlink_to(CACHE / "images")
    service = {"image": debian(), "user": "www-data", "working_dir": "/var/tmp"}
    return str(write(folder / "compose.yaml", {"services": {"default": service}}))


@pytest.fixture(scope="module", params=CONFIGS)
async def environment(request, shared_state, tmp_path_factory):
    config = CONFIGS[request.param] or with_a_compose_file(tmp_path_factory.mktemp("task"))
    environments = await Environment.sample_init("conformance", config, {})
    yield environments["default"]
    await Environment.sample_cleanup("conformance", config, environments, False)
    await Environment.task_cleanup("conformance", config, True)


@pytest.fixture
def sandbox_env(request, environment):
    if request.node.originalname in NEED_ROOT and CONFIGS[request.node.callspec.params["environment"]]:
        reason = "It becomes root to add a user, and without an image nothing can."
        request.node.add_marker(pytest.mark.xfail(reason=reason, raises=SandboxUserUnsupportedError, strict=True))
    return environment
