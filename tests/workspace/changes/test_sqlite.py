"""Previews beside a program that uses a SQLite database."""

import shlex
import sqlite3
import time
from contextlib import closing

import pytest

from sandbox import Sandbox
from sandbox.errors import ChangeError, ConflictError
from tests.fs.test_open_files import running
from tests.workspace.changes.support import snapshot, summary
from tests.workspace.changes.test_preview import Approver, bash

SCHEMA = "pragma journal_mode=wal; create table t(x); insert into t values('first')"
INSERT = "insert into t values(randomblob(9000))"
ENDINGS = {"closes": "c.close()", "dies": "os._exit(0)"}


def sql(statements, ending="closes"):
    code = f"import os, sqlite3; c = sqlite3.connect('app.db'); c.executescript({statements!r}); {ENDINGS[ending]}"
    return f"python3 -c {shlex.quote(code)}"


def rows(workspace):
    with closing(sqlite3.connect(workspace / "app.db")) as connection:
        assert connection.execute("pragma integrity_check").fetchall() == [("ok",)]
        return connection.execute("select count(*) from t").fetchone()[0]


def test_a_running_app_loses_nothing_to_a_read_or_a_write_and_nobody_is_asked(workspace, backend):
    approver = Approver()
    with closing(sqlite3.connect(workspace / "app.db", isolation_level=None)) as app:
        app.executescript(SCHEMA)
        with Sandbox(workspace, approver=approver, backend=backend) as box:
            read, wrote = bash(box, sql("select * from t")), bash(box, sql(INSERT))
        assert (read.status, read.lane, read.changes, read.notes) == ("ok", "preview", (), ())
        assert (wrote.status, wrote.applied, approver.requests) == ("error", False, [])
        assert "are open for writing or locked by" in wrote.output
        assert "direct=true" in wrote.output
        # Had the app lost its locks to our reading, this would take itself for the last connection and delete the log.
        with running(workspace, "c = sqlite3.connect('app.db'); c.execute('select * from t'); c.close()"):
            assert (workspace / "app.db-wal").exists()
        app.execute(INSERT)
    assert rows(workspace) == 2


@pytest.mark.parametrize("reader", ENDINGS)
@pytest.mark.parametrize("writer", ENDINGS)
def test_a_read_is_no_change_and_a_write_is(bench, writer, reader):
    bench.sh(sql(f"{SCHEMA}; {INSERT}; pragma wal_checkpoint; update t set x = 'log was restarted'", writer))
    assert bench.hold(sql("select * from t", reader)) is None
    assert ("checkpoint" in "".join(bench.notes)) == ((writer, reader) == ("dies", "closes"))
    assert summary(bench.hold(sql("select * from t", reader) + "; touch out").changes) == ["created out"]
    before = snapshot(bench.workspace)
    assert bench.hold(sql("update t set x = 'log was RESTARTED'", reader))
    bench.apply(sql(INSERT, reader))
    bench.sh("cp -a . ../twin")
    assert rows(bench.workspace.parent / "twin") == 3
    bench.store.undo()
    assert snapshot(bench.workspace) == before


def test_a_read_is_no_change_although_the_app_commits_meanwhile(bench):
    with closing(sqlite3.connect(bench.workspace / "app.db", isolation_level=None)) as app:
        app.executescript(SCHEMA)
        visit = bench.view(sql("select * from t"))
        app.execute(INSERT)
        assert bench.hold(visit) is None


@pytest.mark.parametrize("script", ["rm app.db-wal", "echo junk > app.db-wal", "rm app.db*", "touch notes notes-wal"])
def test_what_is_no_mere_read_is_shown(bench, script):
    bench.sh(sql(SCHEMA, "dies"))
    assert bench.hold(script)


@pytest.mark.parametrize(
    ("stage", "ours", "theirs", "path"),
    [
        *((stage, "closes", "dies", "app.db-wal") for stage in ("run", "wait", "undo")),
        *((stage, "dies", "closes", "app.db") for stage in ("run", "wait")),
    ],
)
def test_a_commit_to_another_file_of_the_database_is_a_conflict(bench, stage, ours, theirs, path):
    bench.sh(sql(SCHEMA))
    visit = bench.view(sql(INSERT, ours))
    held = None if stage == "run" else bench.hold(visit)
    if stage == "undo":
        held.apply()
    time.sleep(0.02)  # File times lag the clock.
    bench.sh(sql(f"{INSERT}; {INSERT}", theirs))
    with pytest.raises(ConflictError) as caught:
        {"run": lambda: bench.hold(visit), "wait": lambda: held.apply(), "undo": bench.store.undo}[stage]()
    assert path in caught.value.paths
    assert rows(bench.workspace) == 3 + (stage == "undo")


def test_no_log_is_put_beside_a_database_that_is_open(bench):
    bench.sh(sql(SCHEMA))
    held = bench.hold(sql(INSERT, "dies"))
    assert summary(held.changes) == ["created app.db-shm", "created app.db-wal"]
    app = running(bench.workspace, "c = sqlite3.connect('app.db')")
    with app, pytest.raises(ChangeError, match=r"app\.db is open"):
        held.apply()
