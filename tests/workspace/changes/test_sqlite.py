"""Previews beside a program that uses a SQLite database."""

import shlex
import sqlite3
import time
from contextlib import closing

import pytest

from sandbox import Sandbox
from sandbox.errors import ChangeError, ConflictError
from tests.support import Person, bash, running
from tests.workspace.changes.overlays import snapshot, summary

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
    approver = Person(True)
    with closing(sqlite3.connect(workspace / "app.db", isolation_level=None)) as app:
        app.executescript(SCHEMA)
        with Sandbox(workspace, approver=approver, backend=backend) as box:
            read, wrote = bash(box, sql("select * from t")), bash(box, sql(INSERT))
        assert (read.status, read.lane, read.changes, read.notes) == ("ok", "preview", (), ())
        assert (wrote.status, wrote.applied, approver.asked) == ("error", False, [])
        assert "are open for writing or locked by" in wrote.output
        assert "direct=true" in wrote.output
        # Had the app lost its locks to our reading, this would take itself for the last connection and delete the log.
        with running(workspace, "c = sqlite3.connect('app.db'); c.execute('select * from t'); c.close()"):
            assert (workspace / "app.db-wal").exists()
        app.execute(INSERT)
    assert rows(workspace) == 2


@pytest.mark.parametrize("reader", ENDINGS)
@pytest.mark.parametrize("writer", ENDINGS)
def test_a_read_is_no_change_and_a_write_is(project, writer, reader):
    project.sh(sql(f"{SCHEMA}; {INSERT}; pragma wal_checkpoint; update t set x = 'log was restarted'", writer))
    assert project.hold(sql("select * from t", reader)) is None
    assert ("checkpoint" in "".join(project.notes)) == ((writer, reader) == ("dies", "closes"))
    assert summary(project.hold(sql("select * from t", reader) + "; touch out").changes) == ["created out"]
    before = snapshot(project.workspace)
    assert project.hold(sql("update t set x = 'log was RESTARTED'", reader))
    project.apply(sql(INSERT, reader))
    project.sh("cp -a . ../twin")
    assert rows(project.workspace.parent / "twin") == 3
    project.store.undo()
    assert snapshot(project.workspace) == before


def test_a_read_is_no_change_although_the_app_commits_meanwhile(project):
    with closing(sqlite3.connect(project.workspace / "app.db", isolation_level=None)) as app:
        app.executescript(SCHEMA)
        view = project.view(sql("select * from t"))
        app.execute(INSERT)
        assert project.hold(view) is None


@pytest.mark.parametrize("script", ["rm app.db-wal", "echo junk > app.db-wal", "rm app.db*", "touch notes notes-wal"])
def test_what_is_no_mere_read_is_shown(project, script):
    project.sh(sql(SCHEMA, "dies"))
    assert project.hold(script)


@pytest.mark.parametrize(
    ("stage", "ours", "theirs", "path"),
    [
        *((stage, "closes", "dies", "app.db-wal") for stage in ("run", "wait", "undo")),
        *((stage, "dies", "closes", "app.db") for stage in ("run", "wait")),
    ],
)
def test_a_commit_to_another_file_of_the_database_is_a_conflict(project, stage, ours, theirs, path):
    project.sh(sql(SCHEMA))
    view = project.view(sql(INSERT, ours))
    held = None if stage == "run" else project.hold(view)
    if stage == "undo":
        held.apply()
    time.sleep(0.02)  # File times lag the clock.
    project.sh(sql(f"{INSERT}; {INSERT}", theirs))
    with pytest.raises(ConflictError) as caught:
        {"run": lambda: project.hold(view), "wait": lambda: held.apply(), "undo": project.store.undo}[stage]()
    assert path in caught.value.paths
    assert rows(project.workspace) == 3 + (stage == "undo")


def test_no_log_is_put_beside_a_database_that_is_open(project):
    project.sh(sql(SCHEMA))
    held = project.hold(sql(INSERT, "dies"))
    assert summary(held.changes) == ["created app.db-shm", "created app.db-wal"]
    app = running(project.workspace, "c = sqlite3.connect('app.db')")
    with app, pytest.raises(ChangeError, match=r"app\.db is open"):
        held.apply()
