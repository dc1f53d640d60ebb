import hashlib
import os
import random
import signal
import sqlite3
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from sandbox.approval import Answer
from sandbox.audit import AuditLog
from sandbox.audit.query.logs import Log
from sandbox.errors import AuditError
from sandbox.model import Action, Change, ChangeKind, Effect, Lane, Origin, Result, Status, Verdict
from sandbox.workspace.repository import Repository

WRITER = """
import itertools, sys, types
from sandbox.audit import AuditLog
from sandbox.workspace.repository import Repository
from sandbox.model import Call, Result, Status
workspace, name, count = sys.argv[1:]
policy = types.SimpleNamespace(audit=(), digest="d", layers=(), text=lambda: "version: 1")
log = AuditLog(Repository(workspace))
print("ready", flush=True)
for number in range(int(count)):
    log.begin(Call(f"{name}-{number}", "bash", {"command": "true"}, workspace), None, policy)
    print(f"{name}-{number}", flush=True)
    if name == "stuck":
        sys.stdin.read()
    log.finish(Result(Status.OK, "", id=f"{name}-{number}"), None)
log.close()
"""


def writer(workspace, name, count):
    command = [sys.executable, "-c", WRITER, str(workspace), name, str(count)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_a_call_is_recorded_with_who_what_why_and_outcome(workspace, recorders):
    subprocess.run(["git", "init", "-qb", "topic", workspace], check=True)
    recorder = recorders(workspace)
    rule = Origin("bash: npm publish", "/etc/policy.yaml", 7)
    call = recorder.begin("npm publish", action="ask", rule=rule, run="run-1", agent="builder", via="mcp")
    recorder.log.approval(call, Answer("once", by="user", channel="terminal"), 2.5, None)
    for _ in range(3):
        recorder.log.connection(call, "example.com", 443, "allowed", None)
    recorder.finish(call, "error", "é\n", ("dist/a.tgz",), Lane.WRITE, exit_code=3, duration=1.25)

    (entry,) = recorder.entries()
    expected = {
        "id": call,
        "tool": "bash",
        "args": {"command": "npm publish"},
        "effect": "mutating",
        "action": "ask",
        "rule": "bash: npm publish",
        "rule_file": "/etc/policy.yaml",
        "rule_line": 7,
        "lane": "write",
        "approved_by": "user",
        "approval_channel": "terminal",
        "approval_seconds": 2.5,
        "status": "error",
        "exit_code": 3,
        "duration": 1.25,
        "changed_paths": ["dist/a.tgz"],
        "hosts": ["example.com"],
        "output_bytes": 3,
        "output_sha256": hashlib.sha256("é\n".encode()).hexdigest(),
        "output_excerpt": "é\n",
        "repository": str(workspace),
        "branch": "topic",
        "run": "run-1",
        "agent": "builder",
        "via": "mcp",
        "machine": os.uname().nodename,
    }
    assert {key: entry.json()[key] for key in expected} == expected
    assert len(entry.connections) == 1
    assert abs(entry.time.timestamp() - time.time()) < 60
    with Log(recorder.path) as log:
        assert log.policy(entry.policy) == recorder.policy.text()


def test_each_call_has_the_branch_of_its_own_moment(recorder):
    git = ["git", "-C", recorder.workspace]
    for step in (["--version"], ["init", "-qb", "one"], ["--version"], ["switch", "-qc", "second"]):
        subprocess.run(git + step, check=True, capture_output=True)
        recorder.call()
    assert [entry.branch for entry in recorder.entries()] == [None, "one", "one", "second"]


def test_the_rule_that_decided_on_a_previews_changes_is_the_rule_shown(recorder):
    call = recorder.begin("make", action="preview")
    decided = Verdict(Effect.MUTATING, Action.DENY, "Locked.", Origin("edit: *.lock", "p.yaml", 3))
    recorder.log.finish(Result(Status.DENIED, "", id=call, lane=Lane.PREVIEW), (), decided)
    (entry,) = recorder.entries()
    assert (entry.action, entry.rule, entry.reason) == ("preview", "edit: *.lock", "Locked.")


CHANGE = (Change("a.txt", ChangeKind.CREATED, "+a\n"),)


@pytest.mark.parametrize(
    ("result", "changed"),
    [
        ({"lane": Lane.WRITE, "touched": None}, None),
        ({"lane": Lane.WRITE, "touched": ()}, []),
        ({"lane": Lane.HOST}, None),
        ({"lane": None, "touched": ()}, None),
        ({"lane": None, "status": "error", "touched": None}, None),
        ({"lane": None, "status": "denied"}, []),
        ({"lane": Lane.PREVIEW, "status": "denied", "changes": CHANGE}, []),
        ({"lane": Lane.PREVIEW, "changes": CHANGE, "applied": True}, ["a.txt"]),
    ],
)
def test_not_observed_is_never_none(recorder, result, changed):
    recorder.call("make", result, action="ask")
    assert recorder.entries()[0].changed_paths == changed


def test_a_call_runs_while_its_process_lives_and_is_interrupted_once_that_dies(recorder):
    with writer(recorder.workspace, "stuck", 1) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["ready\n", "stuck-0\n"]
        recorder.begin()
        assert [entry.status for entry in recorder.entries()] == ["running", "running"]
        process.kill()
    assert [entry.status for entry in recorder.entries()] == ["interrupted", "running"]
    assert [entry.id for entry in recorder.entries(statuses=("interrupted",))] == ["stuck-0"]
    recorder.log.close()
    assert [entry.status for entry in recorder.entries()] == ["interrupted", "interrupted"]


def test_a_pending_call_is_finished_by_another_writer(recorder, recorders):
    call = recorder.call("make", {"status": "pending", "changes": CHANGE, "lane": Lane.PREVIEW}, action="preview")
    recorder.log.close()
    assert [entry.status for entry in recorder.entries(asked=True)] == ["pending"]
    other = recorders(recorder.workspace)
    other.log.approval(call, Answer("once", by="other", channel="queue"), 60, None)
    assert [entry.status for entry in recorder.entries()] == ["running"]
    other.finish(call, changes=CHANGE, applied=True, lane=Lane.PREVIEW)
    assert [(entry.status, entry.approved_by, entry.applied) for entry in recorder.entries()] == [("ok", "other", True)]
    assert recorder.problems() == []


def test_a_background_jobs_late_questions_leave_its_call_finished(recorder):
    call = recorder.call("npm start", action="ask")
    recorder.log.approval(call, Answer("once"), 1, None)
    recorder.log.connection(call, "example.com", 443, "allowed", None)
    assert [(entry.status, entry.hosts) for entry in recorder.entries()] == [("ok", ["example.com"])]
    assert recorder.problems() == []


def test_threads_and_processes_start_and_write_one_log_without_loss(recorder):
    processes = [writer(recorder.workspace, f"p{number}", 150) for number in range(4)]
    for process in processes:
        process.stdout.readline()
    with ThreadPoolExecutor(8) as pool:
        ours = list(pool.map(lambda number: recorder.call(durable=number % 50 == 0), range(400)))
    theirs = [name for process in processes for name in process.communicate()[0].split()]
    assert [process.returncode for process in processes] == [0] * 4
    entries = recorder.entries()
    assert len(entries) == 1000 and {entry.status for entry in entries} == {"ok"}
    assert {entry.id for entry in entries} >= {*ours, *theirs}
    assert recorder.problems() == []


def test_a_kill_at_any_moment_leaves_a_log_that_verifies_and_has_every_call_that_began(recorders, tmp_path):
    delays = random.Random(7)
    for round in range(12):
        recorder = recorders(tmp_path / f"workspace-{round // 2}")
        with writer(recorder.workspace, f"r{round}", 10**6) as process:
            process.stdout.readline()
            time.sleep(delays.uniform(0, 0.08 if round % 2 else 0.01))
            process.send_signal(signal.SIGKILL)
            begun = [line.strip() for line in process.stdout if line.endswith("\n")]
        assert {entry.id for entry in recorder.entries()} >= set(begun)
        assert not recorder.path.exists() or recorder.problems() == []


def test_only_a_durable_record_waits_for_the_disk_and_only_once(recorder, monkeypatch):
    recorder.call()
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (synced.append(file.name), fsync(file)))
    recorder.call()
    assert synced == []
    call = recorder.begin(durable=True)
    recorder.log.sync()
    recorder.finish(call)
    assert synced == [f"{recorder.path}-wal"]


def test_every_file_is_private_whatever_the_umask(recorder):
    before = os.umask(0)
    try:
        recorder.begin("echo " + "a1" * 20)
    finally:
        os.umask(before)
    files = [path for path in recorder.path.parent.rglob("*") if path.is_file()]
    assert len(files) >= 4 and {path.stat().st_mode & 0o777 for path in files} == {0o600}


def test_undecodable_names_and_lone_surrogates_come_back_as_they_were(recorders, tmp_path):
    name = os.fsdecode(b"caf\xe9") + "\ud83d"
    recorder = recorders(tmp_path / os.fsdecode(b"w\xff"))
    result = {"output": name + "\0", "changes": (Change(name, ChangeKind.CREATED, name),), "applied": True}
    recorder.call(tool=name, args={name: name, "path": name}, result=result, run=name, agent=name)
    (entry,) = recorder.entries(path=name, text=name, tools=(name,), runs=(name,))
    assert (entry.args, entry.changed_paths, entry.output_excerpt) == ({name: name, "path": name}, [name], name + "\0")
    assert recorder.problems() == []


def test_a_huge_argument_is_cut_and_known_by_size_and_hash_without_being_copied(recorder):
    content = "start " + "x " * (10 << 20) + "end"
    recorder.call()
    tracemalloc.start()
    recorder.call(tool="write_file", args={"content": content, "path": "big.txt"}, result={"output": content})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    entry = recorder.entries()[-1]
    digest = hashlib.sha256(content.encode()).hexdigest()
    assert entry.args_cut == {"content": {"bytes": len(content), "sha256": digest}}
    assert entry.args["content"].startswith("start") and entry.args["content"].endswith("end")
    assert (entry.args["path"], entry.output_sha256) == ("big.txt", digest)
    assert peak < 2 << 20 and len(recorder.stored()) < 300_000


def test_any_shape_of_arguments_makes_a_bounded_record(recorder):
    loop = []
    loop += [loop] * 50
    wide = {str(number): "y " * 5000 for number in range(5000)}
    for args in ({"a": loop}, wide, {"a": wide}, {"a": [float("nan"), 10**5000, b"x", object(), {1: 2}]}):
        recorder.call(tool="custom", args=args)
    assert recorder.entries()[-1].args["a"] == ["nan", "[a number of 16,610 bits]", "[bytes]", "[object]", {"1": 2}]
    assert all(len(str(entry.json())) < 300_000 for entry in recorder.entries())
    assert recorder.problems() == []


def test_diffs_and_paths_are_bounded_and_what_was_left_out_is_counted(recorder):
    changes = tuple(Change(f"f{number}", ChangeKind.CREATED, "+line\n" * 5000) for number in range(10_005))
    recorder.call(result={"changes": changes, "applied": True})
    (entry,) = recorder.entries()
    assert (len(entry.changed_paths), entry.paths_cut) == (10_000, 5)
    assert sum(len(change["diff"]) for change in entry.changes) < 256_000


def test_a_log_that_cannot_be_written_is_an_error_and_is_left_alone(recorder):
    recorder.path.write_bytes(b"not a database" * 100)
    with pytest.raises(AuditError, match="No call runs without a record"):
        recorder.begin()
    assert recorder.path.read_bytes() == b"not a database" * 100


def test_a_newer_format_is_refused_by_writers_and_readers(recorder):
    recorder.call()
    recorder.log.close()
    with closing(sqlite3.connect(recorder.path)) as db:
        db.execute("PRAGMA user_version = 2")
    for use in (recorder.begin, recorder.entries):
        with pytest.raises(AuditError, match=r"format 2.*Upgrade"):
            use()


def test_a_log_deleted_under_a_writer_is_started_anew(recorder):
    recorder.call("echo old")
    lost = recorder.begin("echo lost")
    recorder.path.unlink()
    recorder.finish(lost)
    recorder.call("echo new")
    assert [entry.command for entry in recorder.entries()] == ["echo new"]
    assert recorder.problems() == []


def test_closing_a_log_that_never_wrote_creates_nothing(recorder):
    log = AuditLog(Repository(recorder.workspace))
    log.sync()
    log.close()
    assert not recorder.path.exists()


def test_an_ordinary_first_call_loads_no_patterns(recorder):
    script = f"""
import sys
from sandbox.audit import AuditLog
from sandbox.workspace.repository import Repository
from sandbox.model import Call
from sandbox.policy import PolicySource
call = Call("1", "bash", {{"command": "ls"}}, "/")
AuditLog(Repository({recorder.workspace!r})).begin(call, None, PolicySource({recorder.workspace!r}).current())
print(*{{"re2", "opentelemetry", "sandbox.audit.query"}} & sys.modules.keys())
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"


def test_a_forked_child_that_exits_leaves_its_parents_call_running(recorder):
    script = f"""
import os, sys
from sandbox.audit import AuditLog
from sandbox.model import Call
from sandbox.policy import PolicySource
from sandbox.workspace.repository import Repository
log = AuditLog(Repository({recorder.workspace!r}))
log.begin(Call("1", "bash", {{"command": "ls"}}, "/"), None, PolicySource({recorder.workspace!r}).current())
if os.fork():
    os.wait()
    print(flush=True)
    sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        assert [entry.status for entry in recorder.entries()] == ["running"]


def test_changes_that_come_after_the_outcome_or_without_one_belong_to_their_call(recorder, recorders):
    job, killed = recorder.call("serve", {"lane": Lane.WRITE}, action="ask"), recorder.begin("make", action="ask")
    recorder.log.changed(job, [Change("log/a", ChangeKind.CREATED, "+PASSWORD=hunter2hunter2\n")])
    recorder.log.close()
    later = recorders(recorder.workspace)
    later.log.changed(job, [Change("log/b", ChangeKind.CREATED)])
    later.log.changed(killed, [Change("out", ChangeKind.CREATED)])
    assert [(each.status, each.changed_paths, each.applied) for each in later.entries()] == [
        ("ok", ["log/a", "log/b"], True),
        ("interrupted", ["out"], True),
    ]
    assert [each.id for each in later.entries(path="log")] == [job]
    assert (later.problems(), b"hunter2" in later.stored()) == ([], False)
