"""The OpenAPI description is true, and no request made from it gets a server error."""

import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from tests.server.serving import Served
from tests.support import bash, write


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
