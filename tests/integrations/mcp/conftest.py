"""The official client, over stdio, against `sandbox mcp` as a process."""

import asyncio
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from mcp import Client, StdioServerParameters
from mcp_types import ElicitResult

from tests.installed import SANDBOX
from tests.support import sleep_marker, sleepers


class FormFiller:
    """Fills each form with the next answer: a choice, a whole result, or an async function that gives one."""

    def __init__(self):
        self.answers, self.forms = [], []

    async def __call__(self, context, form):
        self.forms.append(form)
        answer = self.answers.pop(0)
        answer = await answer() if callable(answer) else answer
        return ElicitResult(action="accept", content={"choice": answer}) if isinstance(answer, str) else answer


@pytest.fixture(params=["2025-11-25", "2026-07-28"])
def protocol(request):
    return request.param


@pytest.fixture
def person():
    return FormFiller()


@pytest.fixture
def connect(workspace, protocol):
    def connect(*options, person=None, command=(SANDBOX, "mcp", "--backend", "bubblewrap"), **client):
        server = StdioServerParameters(
            command=command[0], args=[*command[1:], *map(str, options)], cwd=workspace, env=dict(os.environ)
        )
        mode = "legacy" if protocol < "2026" else "auto"
        return Client(server, mode=mode, elicitation_callback=person, read_timeout_seconds=60, **client)

    return connect


@pytest.fixture
def user(tmp_path):
    """Runs a line as the user would type it, in a terminal that is not in the workspace."""

    def user(line):
        path = f"{Path(SANDBOX).parent}:{os.environ['PATH']}"
        return subprocess.check_output(["bash", "-c", line], cwd=tmp_path, env=os.environ | {"PATH": path}, text=True)

    return user


@pytest.fixture
def eventually():
    async def eventually(condition):
        async with asyncio.timeout(30):
            while not condition():
                await asyncio.sleep(0.02)

    return eventually


@pytest.fixture
def sleeper():
    """A command that only this test runs, and whether a process of it exists."""
    marker = sleep_marker()
    return SimpleNamespace(command=f"sleep {marker}", running=lambda: bool(sleepers(marker)))
