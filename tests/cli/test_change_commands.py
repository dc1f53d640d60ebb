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


def test_history_checkpoint_diff_and_rewind(sandbox, workspace):
    (workspace / "f").write_text("old\n")
    mark = sandbox("checkpoint", "before").stdout.strip()
    with Sandbox(workspace, approver=lambda request: True, backend="bubblewrap", run="one") as box:
        write = box.call("write_file", {"path": "new/g", "content": "text\n"})
        direct = box.call("bash", {"command": "echo $'new\\033' > f; rm -r new", "direct": True})
    entries = [json.loads(line) for line in sandbox("history", "--json").stdout.splitlines()]
    assert [(entry["kind"], entry["tool"], entry["run"]) for entry in entries] == [
        ("checkpoint", "", ""),
        ("checkpoint", "", "one"),
        ("change", "write_file", "one"),
        ("change", "bash", "one"),
    ]
    assert [entries[0]["id"], entries[2]["id"], entries[3]["id"]] == [mark, write.id, direct.id]
    assert sandbox("history").stdout.splitlines()[2].endswith("write_file  new/g  [created new/g]")
    assert sandbox("diff", "--since", "before").stdout == "modified f\n--- a/f\n+++ b/f\n@@ -1 +1 @@\n-old\n+new\\x1b\n"

    assert sandbox("rewind", mark[:8]).stdout == f"Went back to {mark}. The rewind itself: modified f.\n"
    assert ((workspace / "f").read_text(), sandbox("diff", "--since", mark).stdout) == ("old\n", "")
    assert sandbox("undo").returncode == 0
    assert (workspace / "f").read_text() == "new\033\n"
    for words in (["rewind", "nope"], ["diff", "--since", "nope"]):
        refused = sandbox(*words)
        assert (refused.returncode, "There is no checkpoint or call 'nope'" in refused.stderr) == (1, True)
