import json
import os

from sandbox import Sandbox


def test_diff_shows_a_call_and_undo_takes_it_back_on_record(sandbox, workspace):
    (workspace / "f").write_text("old\n")
    with Sandbox(workspace, "accept-edits", backend="bubblewrap") as box:
        call = box.call("bash", {"command": "printf 'new\\033[2J\\n' > f; ln -s f link"})
    shown = sandbox("diff", call.id[:8])
    assert shown.stdout == "modified f\n--- a/f\n+++ b/f\n@@ -1 +1 @@\n-old\n+new\\x1b[2J\nlink link (-> f)\n"
    assert json.loads(sandbox("diff", "--json").stdout)["id"] == call.id

    undone = sandbox("undo")
    assert (undone.returncode, call.id in undone.stdout) == (0, True)
    assert (os.listdir(workspace), (workspace / "f").read_text()) == (["f"], "old\n")
    again = sandbox("undo", call.id)
    assert (again.returncode, "undone already" in again.stderr) == (1, True)
    log = [json.loads(line) for line in sandbox("audit", "log", "--json").stdout.splitlines()]
    assert sorted(entry["tool"] for entry in log) == ["bash", "undo", "undo"]


def test_a_file_tools_write_is_undone_and_a_direct_command_is_not(sandbox, workspace):
    with Sandbox(workspace, approver=lambda request: True, backend="bubblewrap") as box:
        write = box.call("write_file", {"path": "new/f", "content": "text\n"})
        direct = box.call("bash", {"command": "touch g", "direct": True})
    for words in (["undo"], ["diff", direct.id]):
        refused = sandbox(*words)
        assert (refused.returncode, "ran with no copies kept" in refused.stderr) == (1, True)
    assert json.loads(sandbox("undo", write.id, "--json").stdout)["status"] == "ok"
    assert os.listdir(workspace) == ["g"]
