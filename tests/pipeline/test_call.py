import json
import subprocess
import sys
from contextlib import suppress

import pytest

from sandbox import Answer, Choice, Sandbox, SandboxError
from sandbox.approval.approvals import Approvals
from sandbox.audit import AuditLog
from sandbox.errors import AuditError
from sandbox.workspace.changes.change_store import ChangeStore
from tests.support import Person, bash


def test_a_read_runs_at_once_in_the_read_lane(open_box, workspace, backend):
    (workspace / "a.txt").write_text("hello\n")
    you = Person(False)
    result = bash(open_box(you, backend=backend), "cat a.txt | tr a-z A-Z")
    assert (result.status, result.output, result.exit_code, result.lane) == ("ok", "HELLO\n", 0, "read")
    assert you.asked == []


def test_with_no_approver_a_write_is_denied_and_keeps_its_output(open_box, workspace, backend):
    result = bash(open_box(backend=backend), "touch notes.txt; echo made")
    assert (result.status, result.exit_code, result.applied) == ("denied", 0, False)
    assert result.output.startswith("made\n")
    assert "dropped" in result.output
    assert list(workspace.iterdir()) == []


def test_an_accepted_preview_is_applied_without_running_again(open_box, workspace, backend):
    you = Person(True)
    box = open_box(you, backend=backend)
    result = bash(box, "date +%N | tee stamp.txt")
    assert (result.status, result.applied) == ("ok", True)
    assert (workspace / "stamp.txt").read_text() == result.stdout
    assert [(change.path, change.kind) for change in you.asked[0].changes] == [("stamp.txt", "created")]
    assert box.undo().status == "ok"
    assert list(workspace.iterdir()) == []


def test_the_third_answer_runs_the_command_for_real(open_box, workspace):
    result = bash(open_box(Person(Choice.DIRECT)), "echo once >> log.txt")
    assert (result.status, result.lane) == ("ok", "write")
    assert (workspace / "log.txt").read_text() == "once\n"


def test_a_denied_command_never_reaches_the_approver(open_box):
    you = Person(True)
    result = bash(open_box(you), "sudo ls")
    assert (result.status, result.exit_code, you.asked) == ("denied", None, [])
    assert result.verdict.reason.rstrip(".") in result.output


def test_the_model_gets_the_message_of_a_no(open_box):
    result = bash(open_box(Person(Answer("no", "Use the staging branch"))), "touch x", direct=True)
    assert result.status == "denied"
    assert "Use the staging branch." in result.output


def test_a_denied_path_drops_all_of_a_previews_changes(open_box, workspace):
    you = Person(True)
    box = open_box(you, "deny:\n  - edit: '*.lock'\n    reason: Use the package manager.\n")
    result = bash(box, """python3 -c "open('ok.txt', 'w'); open('a.lock', 'w')" """)
    assert (result.status, you.asked, list(workspace.iterdir())) == ("denied", [], [])
    assert "Use the package manager." in result.output


def test_no_rule_applies_a_preview_that_timed_out(open_box, workspace):
    result = bash(open_box(rules="extends: accept-edits\n"), "touch half; sleep 30", timeout=1)
    assert (result.status, result.applied, list(workspace.iterdir())) == ("timeout", False, [])


def test_the_directory_and_exports_carry_over_and_options_do_not(open_box, workspace):
    (workspace / "sub").mkdir()
    box = open_box()
    commands = ("cd sub; export KEEP=1", "set -euo pipefail; false", "exit 7", 'false; echo "alive $KEEP ${PWD##*/}"')
    results = [bash(box, command) for command in commands]
    assert [result.exit_code for result in results] == [0, 1, 7, 0]
    assert results[-1].stdout == "alive 1 sub\n"


def test_a_working_directory_that_has_gone_is_named_and_left(open_box, workspace):
    (workspace / "sub").mkdir()
    box = open_box()
    bash(box, "cd sub")
    (workspace / "sub").rmdir()
    result = bash(box, "pwd")
    assert result.stdout == f"{workspace}\n"
    assert "is gone" in result.output


def test_a_declined_command_does_not_move_the_directory(open_box, workspace):
    box = open_box()
    assert bash(box, "mkdir new && cd new").status == "denied"
    assert box.cwd == str(workspace)


@pytest.mark.parametrize(
    ("tool", "args", "says"),
    [
        ("read_fil", {"path": "a"}, "Did you mean read_file?"),
        ("Bash", {"command": "ls"}, "Did you mean bash?"),
        (None, {}, "There is no tool named"),
        ("bash", {}, "command is required"),
        ("bash", {"comand": "ls"}, "Did you mean command?"),
        ("bash", {"command": ["ls"]}, "command: Input should be a valid string"),
        ("bash", {"command": "ls", "timeout": -1}, "timeout: Input should be greater than 0"),
        ("bash", {"command": "ls\0"}, "NUL"),
        ("bash", {"command": "  "}, "command is empty"),
        ("bash", {"command": object()}, "command: Input should be a valid string"),
        ("bash", {1: 2}, "Wrong arguments"),
        ("bash", '{"command": "ls"', "not valid JSON"),
        pytest.param("bash", "[" * 100_000, "not valid JSON", id="deep"),
        ("bash", '["ls"]', "must be a JSON object"),
    ],
)
def test_a_bad_call_is_an_error_that_the_model_can_correct(open_box, tool, args, says):
    box = open_box()
    result = box.call(tool, args)
    assert (result.status, result.fault, result.verdict) == ("error", False, None)
    assert says in result.output
    assert box.check(tool, args).action == "deny"


def test_null_stands_for_an_argument_left_out(open_box):
    assert open_box().call("bash", '{"command": "echo hi", "timeout": null, "direct": null}').output == "hi\n"


WRITES = [
    ("bash", {"command": "touch x"}),
    ("bash", {"command": "touch x", "direct": True}),
    ("write_file", {"path": "x", "content": "x"}),
]
READS = [("bash", {"command": "cat a"}), ("read_file", {"path": "a"})]


@pytest.mark.parametrize(("step", "calls"), [("sync", WRITES), ("approval", WRITES), ("begin", WRITES + READS)])
def test_a_call_that_cannot_be_recorded_does_not_run(open_box, workspace, monkeypatch, step, calls):
    def full(*_):
        raise AuditError("The disk is full.")

    box = open_box(Person(True))
    (workspace / "a").write_text("MARKER")
    monkeypatch.setattr(AuditLog, step, full)
    for tool, args in calls:
        result = box.call(tool, args)
        assert (result.status, result.fault, result.output) == ("error", True, "The disk is full.")
        assert list(workspace.iterdir()) == [workspace / "a"]


def test_a_policy_that_breaks_stops_calls_until_it_is_mended(open_box, tmp_path):
    box = open_box(rules="deny:\n  - bash: date\n")
    policy = tmp_path / "policy-0.yaml"
    policy.write_text("denny: []\n")
    result = bash(box, "date")
    assert (result.status, result.fault) == ("error", True)
    assert "denny" in result.output
    policy.write_text("deny: []\n")
    assert bash(box, "date").status == "ok"


@pytest.mark.parametrize(
    "call",
    [
        ("bash", {"command": "touch x"}),
        ("bash", {"command": "touch x", "direct": True}),
        ("write_file", {"path": "x", "content": "x"}),
    ],
)
def test_a_deny_added_while_the_prompt_is_open_beats_the_approval(open_box, workspace, tmp_path, call):
    def approve(_):
        (tmp_path / "policy-0.yaml").write_text("deny:\n  - edit: x\n    reason: Not any more.\n")
        return True

    result = open_box(approve, rules="deny: []\n").call(*call)
    assert (result.status, list(workspace.iterdir())) == ("denied", [])
    assert "Not any more." in result.output


def test_a_question_that_cannot_be_put_is_a_fault_and_changes_nothing(open_box, workspace, monkeypatch):
    monkeypatch.setattr(Approvals, "ask", lambda *_: 1 / 0)
    result = bash(open_box(Person(True)), "touch x")
    assert (result.status, result.fault, list(workspace.iterdir())) == ("error", True, [])


@pytest.mark.parametrize(("error", "says"), [(OSError("no disk"), "no disk"), (KeyboardInterrupt(), "interrupted")])
def test_an_undo_that_breaks_off_closes_its_record(open_box, workspace, monkeypatch, error, says):
    def broken(*_):
        raise error

    monkeypatch.setattr(ChangeStore, "undo", broken)
    with suppress(KeyboardInterrupt):
        assert open_box().undo().fault
    listing = [sys.executable, "-c", "from sandbox.cli import main; main()", "audit", "log", "--json"]
    entry = json.loads(subprocess.run(listing, cwd=workspace, capture_output=True, check=True).stdout)
    assert (entry["status"], entry["changed_paths"]) == ("error", None)
    assert says in entry["output_excerpt"]


def test_a_missing_workspace_and_a_closed_sandbox_are_the_programs_errors(open_box, workspace):
    with pytest.raises(SandboxError, match="does not exist"):
        Sandbox(workspace / "nowhere")
    box = open_box()
    box.close()
    with pytest.raises(SandboxError, match="closed"):
        bash(box, "true")


def test_importing_the_package_loads_nothing_else():
    code = "import sys; before = set(sys.modules); import sandbox; print(set(sys.modules) - before)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "{'sandbox'}\n"


def test_warming_starts_the_read_lane_and_a_call_may_overtake_it(open_box, backend):
    box = open_box(backend=backend)
    box.warm()
    assert bash(box, "echo hi").output == "hi\n"
    assert len(box._services.workspace.lanes._open) == 1
