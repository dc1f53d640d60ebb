"""The OpenAPI description and the manual are true, and no request made from the description gets a server error."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from tests.server.serving import Served
from tests.support import bash, write

ROOT = Path(__file__).parent.parent.parent


def test_real_responses_fit_the_description(served, create):
    box, described = create({"a": "one\n"}), served.http("GET", "/v1/openapi.json").json()
    box.checkpoint("mark")
    bash(box, "echo two > a")
    for route, body in (
        ("post /v1/sandboxes/{id}/calls", {"tool": "bash", "args": {"command": "echo three > a"}}),
        ("get /v1/sandboxes/{id}/state", None),
        ("get /v1/sandboxes/{id}/history", None),
        ("get /v1/sandboxes", None),
        ("get /v1/requests", None),
    ):
        method, path = route.split()
        operation = described["paths"][path][method]
        schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
        answer = served.http(method, path.format(id=box.id), json=body).json()
        jsonschema.validate(answer, schema | {"components": described["components"]})
        assert answer and operation["security"] == [{"token": []}]


def test_the_manuals_example_runs(served, create):
    (code,) = re.findall(r"^```py\n(.*?)^```$", (ROOT / "docs/server.md").read_text(), re.MULTILINE | re.DOTALL)
    env = {"SANDBOX_URL": served.url, "AGENT": served.tokens["agent"], "APPROVER": served.tokens["approver"]}
    without_extra = "import sys; sys.modules.update(dict.fromkeys(['fastapi', 'starlette', 'uvicorn', 'mcp']))\n"
    done = subprocess.run([sys.executable, "-c", without_extra + code], env=os.environ | env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_schemathesis_finds_no_server_error(tmp_path):
    """Under `read-only`, a call that it makes up can change nothing and reach no host."""
    with Served(tmp_path, "--policy=read-only", "--max-rate=100000") as served:
        box = served.client("admin").create({"a": "one\n"})
        write(tmp_path / "schemathesis.toml", f'[parameters]\n"path.id" = "{box.id}"\n')
        done = subprocess.run(
            [
                *(Path(sys.executable).with_name("schemathesis"), "run", f"{served.url}/v1/openapi.json"),
                f"--header=Authorization: Bearer {served.tokens['admin']}",
                "--checks=not_a_server_error,response_schema_conformance,ignored_auth",
                *("--seed=1", "--max-examples=25", "--phases=coverage,fuzzing", "--generation-database=none"),
                # It would take away the sandbox on which all other routes are tried. The table of roles covers it.
                "--exclude-operation-id=remove_sandbox",
            ],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert len(served.client("admin").audit(sandbox=box.id)) > 20
