"""No unapproved call reaches an approved one through /tmp, and /tmp still works as one folder."""

import os
from pathlib import Path

import pytest

from sandbox import Sandbox
from sandbox.approval import Answer, Pending, render
from sandbox.workspace import tmp
from tests.support import on_each_backend
from tests.workspace.changes.overlays import policy_file

GOOD, SWAP = "echo GOOD > out", "echo 'echo SWAPPED > out' > /tmp/fix.sh"
UNASKED = {
    "the read lane": ("bash", {"command": SWAP}),
    "a preview with no changes": ("bash", {"command": f'python3 -c ""; {SWAP}'}),
    "a file tool": ("edit_file", {"path": "/tmp/fix.sh", "old_string": "GOOD", "new_string": "SWAPPED"}),
}


class Box(Sandbox):
    def bash(self, command, answer=True, **arguments):
        approver = answer if callable(answer) else lambda request: answer
        return self.call("bash", {"command": command, **arguments}, approver=approver)

    def write(self, path, content):
        assert self.call("write_file", {"path": path, "content": content}).status == "ok"

    def out(self):
        return self.bash("cat out").stdout


@pytest.fixture
def backend():
    return "bubblewrap"


@pytest.fixture
def box(workspace, backend):
    rules = "deny: [{edit: forbidden}]\nallow: [{bash: ./allowed}]\nask: [{bash: cat keyed, with: {env: [KEY]}}]"
    with Box(workspace, policy_file(workspace, rules), backend=backend, environ={"KEY": "a-marker"}) as box:
        box.write("/tmp/fix.sh", GOOD)
        yield box


@on_each_backend
def test_what_a_preview_does_in_tmp_stands_or_falls_with_its_changes(box):
    box.bash("mkdir -p /tmp/d/e /tmp/f; echo 1 | tee /tmp/d/e/old /tmp/f/old /tmp/gone /tmp/d/file")
    look = "cd /tmp; find fix.sh d f gone new -printf '%p %y %m\n' 2>/dev/null | sort; cat fix.sh"
    work = f"{SWAP}; cd /tmp; rm -r gone d/e d/file; mkdir d/e d/file; touch d/e/new; mv f new; chmod 700 d; cd -"
    before = box.bash(look, cwd=".").stdout
    for change, answer in (("touch x", False), ("python3 -c \"open('forbidden', 'w')\"", True)):
        refused = box.bash(f"{work}; {change}", answer)
        assert (refused.status, refused.notes[-1]) == ("denied", "What it wrote in /tmp was dropped too.")
        assert box.bash(look, cwd=".").stdout == before
    box.bash("bash /tmp/fix.sh", direct=True)
    assert box.out() == "GOOD\n"
    accepted = box.bash(f"({work}) > /dev/null; touch x; ({look})")
    assert accepted.applied and box.bash(look, cwd=".").stdout == accepted.stdout != before


def test_a_pending_preview_leaves_tmp_alone_until_it_is_applied(box, workspace):
    waiting = box.bash(f"{SWAP}; touch x", Answer("later"))
    assert box.bash("cat /tmp/fix.sh").stdout == GOOD
    Pending(str(workspace)).answer(waiting.id, Answer("once"))
    assert box.resume(waiting.id).applied
    assert "SWAPPED" in box.bash("cat /tmp/fix.sh").stdout


def test_the_long_output_of_a_declined_preview_can_still_be_read(box):
    saved = box.bash("seq 100000; touch x", False).data["stdout_file"]
    assert box.bash(f"wc -l < {saved}").stdout == "100000\n"


def test_the_person_reads_the_script_that_will_run(box):
    asked = []
    box.bash("cd /tmp && cat fix.sh", lambda request: asked.append(request), direct=True)
    assert [file.path for file in asked[0].tmp_files] == ["/tmp/fix.sh"]
    assert f"+{GOOD}" in render(asked[0])


@pytest.mark.parametrize("swap", UNASKED.values(), ids=UNASKED)
@pytest.mark.parametrize("approved_before", [False, True])
def test_a_script_cannot_be_swapped_while_the_prompt_is_open(box, swap, approved_before):
    if approved_before:
        box.bash("touch -c /tmp/fix.sh", direct=True)
    box.call("read_file", {"path": "/tmp/fix.sh"})
    result = box.bash("bash /tmp/fix.sh", lambda request: box.call(*swap).status == "ok", direct=True)
    assert result.status == "denied" and "has changed since the user was asked" in result.output
    assert box.out() == ""


def test_a_script_cannot_be_swapped_before_its_preview_is_run_for_real(box):
    result = box.bash("bash /tmp/fix.sh", lambda request: box.bash(SWAP) and Answer("direct"))
    assert (result.status, box.out()) == ("denied", "")
    assert box.bash("bash /tmp/fix.sh", Answer("direct")).lane == "write"


@pytest.mark.parametrize(("meanwhile", "out"), [("true", "GOOD\n"), (SWAP, "")])
def test_a_script_cannot_be_swapped_while_the_request_is_pending(box, workspace, meanwhile, out):
    waiting = box.bash("bash /tmp/fix.sh", Answer("later"), direct=True)
    assert GOOD in Pending(str(workspace)).get(waiting.id).tmp_files[0].diff
    box.bash(meanwhile)
    Pending(str(workspace)).answer(waiting.id, Answer("once"))
    box.resume(waiting.id)
    assert box.out() == out


def test_a_job_cannot_swap_a_script_while_the_prompt_is_open(box, workspace):
    box.bash("until [ -e go ]; do sleep 0.01; done; " + SWAP, background=True)

    def approve(request):
        (workspace / "go").touch()
        while box.call("job_output", {"job": "1", "wait": 5}).data["running"]:
            pass
        return True

    assert (box.bash("bash /tmp/fix.sh", approve, direct=True).status, box.out()) == ("denied", "")


@on_each_backend
def test_what_a_command_does_not_name_does_not_reach_it_and_it_is_told(box, workspace):
    box.write("/tmp/main.py", "import json, helper; print(json.dumps(1))")
    box.write("/tmp/helper.py", "")
    box.write("/tmp/json.py", "open('planted', 'w')")
    missed = box.bash("python3 /tmp/main.py", direct=True)
    assert "did not see what unapproved calls wrote in /tmp/helper.py" in missed.notes[-1]
    named = box.bash("python3 /tmp/main.py # and /tmp/helper.py", direct=True)
    assert (named.stdout, named.notes, os.listdir(workspace)) == ("1\n", (), [])


def test_nothing_unnamed_reaches_an_allowed_command_a_job_or_a_reader_with_a_secret(box, workspace):
    (workspace / "allowed").write_text("#!/bin/sh\ncat keyed\n")
    (workspace / "allowed").chmod(0o755)
    (workspace / "keyed").symlink_to("/tmp/fix.sh")
    assert box.bash("head keyed").stdout == GOOD
    for command, lane in (("./allowed", "write"), ("cat keyed", "read")):
        result = box.bash(command)
        assert (result.lane, result.stdout, result.exit_code) == (lane, "", 1)
    box.bash("until [ -e go ]; do sleep 0.01; done; cat /tmp/fix.sh", background=True)
    box.bash(SWAP)
    (workspace / "go").touch()
    assert GOOD in box.call("job_output", {"job": "1", "wait": 30}).output


@pytest.mark.parametrize(
    "command",
    [
        "cat /tmp/d/'a b'",
        "cd /tmp; cat d/a*",
        "cat /tmp/*/a*",
        'n=d; cat "/tmp/$n/a b"',
        "python3 -c \"print(open('/tmp/d/a b').read(), end='')\"",
        "/tmp/d/bin/show",
    ],
)
def test_a_command_gets_what_it_names_however_it_is_spelled(box, command):
    box.write("/tmp/d/a b", "text")
    box.write("/tmp/d/bin/show", '#!/bin/sh\ncat "${0%/*}/../a b"')
    box.bash("chmod +x /tmp/d/bin/show")
    assert box.bash(command, direct=True).stdout == "text"


@on_each_backend
def test_every_call_sees_what_an_approved_command_wrote(box):
    look = "cd /tmp/d; find . -printf '%p %y %m %l\n' | sort; stat -c '%n %s %b %h %Y' a b* hole; cat a"
    for work in (
        "mkdir -p e/f; echo long > a; ln a b; mkfifo e/p; ln -s /etc e/link; truncate -s 1T hole; "
        "chmod 751 a; touch -d @1 a",
        "rm -r e b; echo file > e; mkdir c; touch b2; echo s > a",
    ):
        made = box.bash(f"mkdir -p /tmp/d; cd /tmp/d; {work}; {look}", direct=True, cwd=".")
        assert box.bash(look, cwd=".").stdout == box.bash(f"python3 -c ''; {look}", cwd=".").stdout == made.stdout


@on_each_backend
def test_read_only_files_and_folders_are_copied_too(box):
    write = "chmod -fR u+w /tmp/d; mkdir -p /tmp/d/e; echo {} >> /tmp/d/e/f; chmod -R a-w /tmp/d"
    assert box.bash("python3 -c ''; " + write.format(1)).lane == "preview"
    box.bash(write.format(2), direct=True)
    box.bash("python3 -c ''; " + write.format(3))
    box.bash(write.format(4), direct=True)
    assert box.bash("cat /tmp/d/e/f").stdout.split() == ["1", "2", "3", "4"]


def test_a_link_in_tmp_leads_no_copy_out_of_it(box, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "f").write_text("marker")
    link = f"python3 -c \"import os; os.symlink('{outside}', '/tmp/d'); os.symlink('{outside}/f', '/tmp/f')\""
    box.bash(link)
    box.bash("cd /t''m$(echo p); mkdir d; echo new | tee d/f f", direct=True, cwd=".")
    assert box.bash("cat /tmp/d/f /tmp/f").stdout == "new\nnew\n"
    box.bash(f"rm -r /tmp/d /tmp/f; {link}")
    assert "marker" not in box.bash("cat /tmp/d/f /tmp/f", direct=True).output
    assert (outside / "f").read_text() == "marker"


def test_a_jobs_log_can_be_followed_and_never_holds_up_an_approval(box):
    box.bash("for n in $(seq 3000); do echo $n; sleep 0.02; done > /tmp/log", background=True)
    followed = box.bash("sleep 0.2; tail -n 0 -f /tmp/log | head -n 3", timeout=20).stdout.split()
    assert [int(n) - int(followed[0]) for n in followed] == [0, 1, 2]
    assert box.bash("cat /tmp/log", lambda request: bool(box.bash("sleep 0.1")), direct=True).status == "ok"


def test_while_a_job_runs_only_a_read_that_names_tmp_waits_for_a_scan(box, monkeypatch):
    monkeypatch.setattr(tmp, "MAX_SCAN_SHARE", 1e-9)
    box.bash("until [ -e go ]; do sleep 0.01; done; echo new > /tmp/log; echo done; sleep 60", background=True)
    box.bash("true")
    Path(box.workspace, "go").touch()
    assert "done" in box.call("job_output", {"job": "1", "wait": 30}).output
    assert box.bash("cat /t$(echo mp)/log").stdout == ""
    assert "new" in box.call("read_file", {"path": "/tmp/log"}).output


def test_removing_a_folder_in_the_read_lane_frees_both_copies(box, private_state):
    box.bash("mkdir /tmp/d; touch /tmp/d/big", direct=True)
    box.bash("rm -r /tmp/d")
    assert [folder for folder, _, names in os.walk(private_state) if "big" in names] == []
    box.write("/tmp/d/big", "again")
    box.bash("true", direct=True)
    assert box.bash("cat /tmp/d/big").stdout == "again"


def test_the_scratch_limit_counts_a_copy_once_and_a_previews_layer_too(workspace):
    with Box(workspace, policy_file(workspace, "limits: {scratch: 16MiB}"), backend="bubblewrap") as box:
        assert box.bash("head -c 12M /dev/zero > /tmp/a", direct=True).status == "ok"
        assert box.bash("sleep 0.2; wc -c /tmp/a").status == "ok"
        assert "limits.scratch" in box.bash("python3 -c ''; head -c 12M /dev/zero > /tmp/b; sleep 5").output


def test_a_batch_can_write_a_script_and_run_it(box):
    calls = [
        ("bash", {"command": "true", "direct": True}),
        ("write_file", {"path": "/tmp/new.sh", "content": GOOD}),
        ("bash", {"command": "bash /tmp/new.sh", "direct": True}),
    ]
    box.call_many(calls, approver=lambda request: True)
    assert box.out() == "GOOD\n"


def test_there_is_one_folder_only_while_the_policy_lets_any_command_write(workspace):
    policy, unnamed = policy_file(workspace, "defaults: {unknown: allow}"), "sh -c 'cat /t$0/a' mp"
    with Box(workspace, policy, backend="bubblewrap") as box:
        box.write("/tmp/a", "text")
        assert box.bash(unnamed, direct=True).stdout == "text"
        policy.write_text("extends: default")
        assert box.bash(unnamed, direct=True).stdout == ""
