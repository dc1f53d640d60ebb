"""Every test gets its own state and settings, and a test that takes `backend` runs on each real backend."""

import gc
import io
import json
import logging
import os
import sys
import uuid
from pathlib import Path
from typing import NamedTuple

import pytest

from sandbox import Sandbox
from sandbox.cli import commands
from sandbox.fs import nofollow
from sandbox.fs.paths import within
from sandbox.lanes import backends, cache_layers
from sandbox.service.launch import stop as stop_services
from tests.images import busybox_image, debian_image, shared_image_store  # noqa: F401
from tests.installed import InstalledCommand
from tests.support import PLATFORM, write

ON_CLUSTER = "tests/fleet/cluster/"
SLOW_MODULES = (
    "tests/cli/test_completion.py",
    "tests/fleet/test_worker.py",
    "tests/integrations/hooks/test_commands.py",
    "tests/integrations/hooks/test_real_agents.py",
    "tests/integrations/mcp/test_elicitation.py",
    "tests/integrations/mcp/test_process.py",
    "tests/integrations/test_examples.py",
    "tests/lanes/network/test_real_work.py",
    "tests/server/review/test_page.py",
    "tests/shell/test_against_bash.py",
    "tests/test_installing.py",
)
"""Their tests start whole programs, such as agents, shells, servers and a browser."""


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the long tests, and every test on Docker")


def is_slow(item):
    """Beyond the tests of lanes and views, a run on Docker repeats one on bubblewrap, and takes five times as long."""
    on_docker = hasattr(item, "callspec") and item.callspec.params.get("backend") == "docker"
    repeats = on_docker and not item.nodeid.startswith(("tests/lanes/", "tests/workspace/changes/test_preview.py"))
    return repeats or item.nodeid.startswith(SLOW_MODULES) or item.get_closest_marker("slow")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """As `--dist loadscope`, but one worker gets all the tests that need the cluster, so that only one is started."""
    from xdist.scheduler import LoadScopeScheduling

    class Scheduling(LoadScopeScheduling):
        def _split_scope(self, nodeid):
            return ON_CLUSTER if nodeid.startswith(ON_CLUSTER) else super()._split_scope(nodeid)

    return Scheduling(config, log) if config.getvalue("dist") == "loadscope" else None


def pytest_collection_modifyitems(config, items):
    # The longest must not start last.
    items.sort(key=lambda item: (not item.nodeid.startswith(ON_CLUSTER), item.path.name != "test_platforms.py"))
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=list(filter(is_slow, items)))
        items[:] = [item for item in items if not is_slow(item)]


def pytest_collection_finish():
    gc.freeze()  # Every full collection would otherwise walk all that the frameworks have imported.


@pytest.fixture(autouse=True)
def no_foreign_log_handler():
    """Inspect leaves one behind, which prints every later test's warnings on stdout."""
    yield
    root = logging.getLogger()
    for handler in [each for each in root.handlers if type(each).__module__.startswith("inspect_ai")]:
        root.removeHandler(handler)


@pytest.fixture(autouse=True, scope="session")
def no_lane_follows_this_machines_caches():
    """Some tests install with uv, which would replace the warm lanes of those that run beside them."""
    changed_since, caches = cache_layers._changed_since, os.path.realpath(Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            cache_layers, "_changed_since", lambda path, time: not within(path, caches) and changed_since(path, time)
        )
        yield


@pytest.fixture(autouse=True)
def private_state(tmp_path_factory, monkeypatch):
    root = tmp_path_factory.mktemp("xdg")
    for variable, name in (("XDG_STATE_HOME", "state"), ("XDG_CONFIG_HOME", "config"), ("XDG_CONFIG_DIRS", "system")):
        monkeypatch.setenv(variable, str(root / name))
    monkeypatch.setattr("sandbox.places.SYSTEM_CONFIG_DIR", root / "etc" / "sandbox")
    monkeypatch.setattr("sandbox.places.MANAGED_POLICY", root / "etc" / "managed" / "managed.yaml")
    if PLATFORM == "gvisor":
        write(root / "etc/sandbox/policy.yaml", "runtime: runsc")
    yield root
    stop_services()


@pytest.fixture(params=backends.NAMES)
def backend(request):
    return request.param


@pytest.fixture
def workspace(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    return folder


class Printed(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def objects(self):
        """The JSON lines of a command that succeeded."""
        assert self.code == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def command_line(workspace, monkeypatch, capsys):
    """Runs `sandbox ...` in the workspace, inside this process."""
    monkeypatch.chdir(workspace)

    def run(*words, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        try:
            code = commands.run(list(map(str, words)))
        except SystemExit as exit:
            code = exit.code
        return Printed(code, *capsys.readouterr())

    return run


@pytest.fixture
def audit(command_line):
    return lambda *words: command_line("audit", *words)


@pytest.fixture
def sandbox(workspace):
    """Runs the installed `sandbox ...` in the workspace, as a process of its own."""
    command = InstalledCommand(workspace)
    yield command
    for process in command.started:
        with process:
            process.kill()


@pytest.fixture
def scratch():
    """A name at the top of the host's /tmp that nothing has."""
    path = Path(f"/tmp/sandbox-test-{uuid.uuid4().hex}")
    yield path
    nofollow.remove(path)


@pytest.fixture
def open_box(workspace, tmp_path):
    """Makes sandboxes, and closes them after the test. The rules of the first are in `tmp_path/policy-0.yaml`."""
    boxes = []

    def make(approver=None, rules=None, backend="bubblewrap", **options):
        policy = "default"
        if rules:
            policy = tmp_path / f"policy-{len(boxes)}.yaml"
            policy.write_text(rules)
        boxes.append(Sandbox(workspace, policy, approver, backend, **options))
        return boxes[-1]

    yield make
    for box in boxes:
        box.close()
