import tempfile
from pathlib import Path

import pytest

from sandbox import Sandbox


@pytest.mark.parametrize("approved", [True, False])
def test_a_path_that_is_denied_or_declined_does_not_fail_the_others(workspace, approved):
    (workspace / "a").write_text("inside")
    asked = []
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as outside,
        Sandbox(workspace, approver=lambda request: asked.append(request) or approved, backend="bubblewrap") as box,
    ):
        note, secret = Path(outside).resolve() / "note", Path(outside).resolve() / ".env"
        note.write_text("outside")
        secret.write_text("marker")
        result = box.call("read_file", {"paths": [str(secret), "a", str(note)]})
    assert result.status == "ok"
    assert [file.get("content") for file in result.data["files"]] == [None, "inside", "outside" if approved else None]
    assert ("is hidden" in result.output, "The user declined" in result.output) == (True, not approved)
    assert [request.verdict.access.readable for request in asked] == [(str(note),)]
