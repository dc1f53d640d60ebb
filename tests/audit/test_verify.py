import json
import shutil
import sqlite3
import tracemalloc
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from sandbox.approval import Answer
from sandbox.audit import database, retention
from sandbox.audit.query.logs import Log
from sandbox.audit.verify import Anchor, verify
from sandbox.model import Lane


@pytest.fixture
def filled(recorder):
    """Five calls: call n is records 2n-1 and 2n."""
    for number in range(1, 6):
        recorder.call(f"echo {number}", {"touched": (f"file{number}",), "lane": Lane.WRITE}, run="r", agent="a")
    return recorder


def tamper(recorder, script):
    with closing(sqlite3.connect(recorder.path)) as db:
        db.executescript(script)


def head(recorder):
    with Log(recorder.path) as log:
        return Anchor(*log.head())


def prune(recorder, before=None, **options):
    with Log(recorder.path) as log:
        return retention.prune(log, before or datetime.now(UTC), **options)


@pytest.mark.parametrize(
    ("script", "problems"),
    [
        ("", []),
        ("UPDATE records SET body = replace(body, 'echo 2', 'echo 9')", ["record 3 was edited"]),
        ("UPDATE records SET body = replace(body, 'echo 1', 'echo 9')", ["record 1 was edited"]),
        ("UPDATE records SET body = body || ' ' WHERE seq = 10", ["record 10 was edited"]),
        ("UPDATE records SET hash = 'x' WHERE seq = 4", ["record 4 was edited"]),
        ("UPDATE records SET body = x'ff00' WHERE seq = 4", ["record 4 was edited, and is no longer a record"]),
        ("DELETE FROM records WHERE seq = 4", ["record 4 was removed"]),
        ("DELETE FROM records WHERE seq IN (5, 6); DELETE FROM calls WHERE seq = 5", ["records 5 to 6 were removed"]),
        ("DELETE FROM records WHERE seq = 10", ["record 10 was removed from the end"]),
        (
            "DELETE FROM records WHERE seq < 3; DELETE FROM calls WHERE seq < 3",
            ["records before 3 were removed, and no prune accounts for them"],
        ),
        (
            "UPDATE records SET seq = -seq WHERE seq IN (3, 7); UPDATE records SET seq = 10 + seq WHERE seq < 0",
            [
                "record 3 is out of order: it was written as record 7",
                "record 7 is out of order: it was written as record 3",
            ],
        ),
        ("DELETE FROM calls WHERE seq = 3", ["record 3 is hidden from queries: the list of calls was edited"]),
        ("UPDATE calls SET records = '3,6' WHERE seq = 3", ["record 3 was edited in the list of calls: records"]),
        ("UPDATE calls SET last = 6 WHERE seq = 3", ["record 3 was edited in the list of calls: last"]),
        (
            "UPDATE calls SET last = 3, records = '3', status = 'open', paths = '' WHERE seq = 3",
            ["record 4 is hidden from queries: the list of calls was edited"],
        ),
        ("DELETE FROM policies", ["record 1 names a policy whose text was edited or removed"]),
    ],
)
def test_verify_says_which_record_was_edited_removed_or_moved(filled, script, problems):
    tamper(filled, script)
    assert filled.problems() == problems


def test_an_edit_to_any_column_of_any_table_is_found(filled):
    filled.log.close()
    sound = filled.path.read_bytes()
    with closing(sqlite3.connect(filled.path)) as db:
        tables = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        columns = [(table, row[1], row[2]) for table in tables for row in db.execute(f"PRAGMA table_info({table})")]
    assert len(columns) > 15
    for table, column, kind in columns:
        if table != "running":  # empty but in bundles
            filled.path.write_bytes(sound)
            edited = f"{column} || '1'" if kind == "TEXT" else f"{column} + 100"
            tamper(filled, f"UPDATE {table} SET {column} = {edited} WHERE rowid = 1")
            assert filled.problems(), (table, column)


def test_an_invented_call_is_found(filled):
    tamper(
        filled,
        "CREATE TEMP TABLE t AS SELECT * FROM calls LIMIT 1; UPDATE t SET seq = 2; INSERT INTO calls SELECT * FROM t",
    )
    assert filled.problems() == ["record 2 was edited in the list of calls: seq"]


def test_only_an_anchor_finds_a_cleanly_cut_tail(filled):
    anchor = head(filled)
    filled.call()
    assert filled.problems(anchor) == []
    tamper(filled, "DELETE FROM records WHERE seq > 8; DELETE FROM calls WHERE seq > 8")
    assert filled.problems() == []
    assert filled.problems(anchor) == ["the log ends at record 8, before the anchor's 10: its tail was cut"]


def test_only_an_anchor_finds_a_rebuilt_chain(filled):
    anchor = head(filled)
    with closing(sqlite3.connect(filled.path)) as db, db:
        bodies = [json.loads(body.replace("echo 2", "echo 9")) for (body,) in db.execute("SELECT body FROM records")]
        db.execute("DELETE FROM records")
        db.execute("DELETE FROM calls")
        for body in bodies:
            database.append(db, body)
    assert filled.problems() == []
    assert filled.problems(anchor) == ["record 10 is not the anchor's: the chain was rebuilt, or this is another log"]


def test_verify_reports_progress_in_flat_memory(recorder):
    peaks = []
    for count in (200, 2000):
        for _ in range(count):
            recorder.call()
        steps = []
        with Log(recorder.path) as log:
            tracemalloc.start()
            verify(log, progress=lambda done, total: steps.append(done / total))  # noqa: B023
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peaks[1] < peaks[0] + 20_000
    assert steps == sorted(steps) and len(steps) > 5 and steps[-1] == 1


def test_prune_drops_old_calls_from_the_disk_and_the_rest_verifies(filled):
    old, middle = head(filled), datetime.now(UTC)
    filled.call("echo kept")
    anchor = head(filled)
    assert prune(filled, middle, dry_run=True).calls == 5 and len(filled.entries()) == 6
    assert prune(filled, middle) == retention.Pruned(calls=5, kept_back=0)
    filled.call("echo later")
    assert [entry.command for entry in filled.entries()] == ["echo kept", "echo later"]
    assert b"echo 3" not in filled.stored()
    assert filled.problems(old, anchor) == []
    assert filled.problems(Anchor(4, "0" * 64)) == [
        "the anchor's record 4 was pruned, so it proves nothing; use a later anchor"
    ]
    tamper(filled, "UPDATE records SET body = replace(body, 'kept', 'kelp')")
    assert filled.problems() == ["record 11 was edited"]


def test_removing_more_after_a_prune_is_found(filled):
    prune(filled, filled.entries()[1].time - timedelta(microseconds=2))
    tamper(filled, "DELETE FROM records WHERE seq < 5; DELETE FROM calls WHERE seq < 5")
    assert filled.problems() == ["records before 5 were removed, and no prune accounts for them"]


def test_pruning_everything_again_and_again_in_batches_leaves_a_sound_log(filled, monkeypatch):
    monkeypatch.setattr(retention, "MAX_CALLS_AT_ONCE", 2)
    for calls in (5, 1):
        assert prune(filled).calls == calls
        assert (filled.entries(), filled.problems()) == ([], [])
        filled.call()
    assert filled.problems() == []


def test_prune_never_splits_a_call_or_drops_a_running_one(recorder):
    recorder.call("echo old")
    slow = recorder.begin("sleep 9")
    recorder.call("echo beside")
    assert prune(recorder) == retention.Pruned(calls=1, kept_back=2)
    middle = datetime.now(UTC)
    recorder.finish(slow)
    assert prune(recorder, middle) == retention.Pruned(calls=0, kept_back=2)
    assert ([entry.status for entry in recorder.entries()], recorder.problems()) == (["ok", "ok"], [])


def test_prune_keeps_a_pending_call_so_that_it_never_runs_off_the_record(recorder):
    call = recorder.call("make", {"status": "pending"}, action="ask")
    assert prune(recorder).calls == 0
    recorder.log.approval(call, Answer("once"), 1, None)
    recorder.finish(call)
    assert [entry.status for entry in recorder.entries()] == ["ok"]


def test_a_bundle_of_format_1_still_opens_and_takes_more_calls(recorder):
    shutil.copy(Path(__file__).with_name("format-1.audit"), recorder.path)
    recorder.call("echo new")
    found = [(entry.command, entry.status, entry.approved_by, entry.changed_paths) for entry in recorder.entries()]
    assert found == [
        ("sudo ls", "denied", None, []),
        ("touch notes.txt", "ok", "user", ["notes.txt"]),
        ("sleep 30", "interrupted", None, None),
        ("echo new", "ok", None, []),
    ]
    assert recorder.problems() == []
