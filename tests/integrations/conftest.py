import pytest

from sandbox.audit.query.logs import Logs
from sandbox.integrations.scripted import ScriptedModel


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch, private_state):
    monkeypatch.setenv("XDG_DATA_HOME", str(private_state / "data"))  # where Inspect keeps its traces
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "true")


@pytest.fixture(scope="module")
def shared_state(tmp_path_factory):
    """State and settings for a sandbox that all tests of a module use."""
    root = tmp_path_factory.mktemp("xdg")
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("XDG_STATE_HOME", "XDG_CONFIG_HOME", "XDG_CONFIG_DIRS"):
            patch.setenv(variable, str(root / variable))
        yield root


@pytest.fixture
async def harness(request, workspace):
    """The test module's `Harness`: a framework's agent, on a sandbox and a scripted model."""
    with ScriptedModel([]) as model:
        harness = request.module.Harness(workspace, model)
        async with harness.box:
            yield harness


@pytest.fixture
def audit_entries():
    def entries(workspace):
        with Logs.of(str(workspace)) as logs:
            return list(logs.entries())

    return entries


@pytest.fixture
def png():
    return b"\x89PNG\r\n\x1a\n" + bytes(24)
