"""Inspect's own checks of a provider, on each backend. Those that are expected to fail are listed with the reason."""

import pytest
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from sandbox.integrations.inspect_ai import Config, Environment

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

CONFIGS = {
    "in scratch on docker": Config(backend="docker"),
    "in the workspace on bubblewrap": Config(backend="bubblewrap", scratch=False),
}
NEED_ROOT = ("test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user")


@pytest.fixture(autouse=True)
def private_state(shared_state):
    return shared_state


@pytest.fixture(scope="module", params=CONFIGS)
async def environment(request, shared_state):
    config = CONFIGS[request.param]
    environments = await Environment.sample_init("conformance", config, {})
    yield environments["default"]
    await Environment.sample_cleanup("conformance", config, environments, False)
    await Environment.task_cleanup("conformance", config, True)


@pytest.fixture
def sandbox_env(request, environment):
    if request.node.originalname in NEED_ROOT:
        reason = "It becomes root to add a user, and nothing in the sandbox can."
        request.node.add_marker(pytest.mark.xfail(reason=reason, raises=SandboxUserUnsupportedError, strict=True))
    return environment
