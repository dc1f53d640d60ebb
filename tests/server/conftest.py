import pytest

from tests.server.serving import Served

STRICT = """\
deny:
  - {edit: "*.lock", reason: Use the package manager.}
ask:
  - {read: notes/}
"""


@pytest.fixture(scope="session")
def strict_policy(tmp_path_factory):
    path = tmp_path_factory.mktemp("policies") / "strict.yaml"
    path.write_text(STRICT)
    return path


@pytest.fixture(scope="session")
def served(tmp_path_factory, strict_policy):
    """One server for all tests that neither stop it nor need its limits."""
    offered = [f"--policy={policy}" for policy in ("default", "evaluation", "accept-edits", strict_policy)]
    with Served(tmp_path_factory.mktemp("served"), *offered) as running:
        yield running


@pytest.fixture
def create(served):
    """Makes sandboxes on that server, and removes them after the test."""
    with served.client("admin") as admin:
        before = {info.id for info in admin.sandboxes()}
        yield lambda files=None, token="agent", **options: served.client(token).create(files, **options)
        for id in {info.id for info in admin.sandboxes()} - before:
            admin.remove(id)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"
