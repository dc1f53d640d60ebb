"""A job's view lies on a copy. The local engine stands in for a guest's, unless `../test_platforms.py` runs these."""

import os
import sqlite3
from contextlib import closing

import pytest

from sandbox import Status, places
from tests.support import Person, bash, on_host, until, write
from tests.workspace.test_write_views import start_shell

pytestmark = pytest.mark.usefixtures("as_if_in_a_guest")


def bases(workspace):
    return list((places.workspace_state_dir(str(workspace)) / "views").glob("*/0"))


def test_a_job_outlasts_edits_to_all_that_it_has_seen_and_the_next_job_reuses_its_copy(open_box, workspace):
    on_host(workspace, "mkdir src; echo 1 | tee held src/a src/gone >/dev/null; echo KEY=marker >.env")
    box = open_box(person := Person(True), backend="docker")
    job, run = start_shell(box)
    assert "undone" not in person.asked[0].verdict.reason
    assert run("exec 5<held 6<src; cat held src/*; cat .env 2>&- || echo hidden").split() == [*"111", "hidden"]
    (base,) = bases(workspace)
    assert (base / ".env").read_text() == ""

    on_host(workspace, "rm -r src; mkdir src; echo 2 >src/a; mkdir new; for n in {1..150}; do echo 4 >new/$n; done")
    assert box.call("write_file", {"path": "held", "content": "3\n"}).status is Status.OK
    box.checkpoint()
    assert run("cat src/* held new/1; ls new | wc -l").split() == [*"234", "150"]
    assert len(os.listdir(base / "new")) == 150
    box.call("stop_job", {"job": job})

    on_host(workspace, "echo 5 >src/a; rm -r new")
    started = bash(box, "ls; cat src/a held; sleep 600 &", direct=True)
    assert started.job and started.stdout.split() == ["held", "src", "5", "3"] and bases(workspace) == [base]
    assert sorted(os.listdir(base)) == [".env", "held", "src"]
    box.close()
    assert bases(workspace) == []


def test_a_job_keeps_its_database_open_while_its_writes_are_applied_and_they_can_be_undone(open_box, workspace):
    def rows():
        with closing(sqlite3.connect(f"file:{workspace}/app.db?immutable=1", uri=True)) as database:
            return database.execute("select count(*) from t").fetchone()[0]

    with closing(sqlite3.connect(workspace / "app.db")) as database:
        database.execute("create table t (n)")
    program = """if True:
        import os, sqlite3, time
        database = sqlite3.connect("app.db", isolation_level=None)
        for n in range(2):
            database.execute("insert into t values (1)")
            while not os.path.exists(f"go-{n}"):
                time.sleep(0.1)
    """
    write(workspace / "app.py", program)
    box = open_box(Person(True), backend="docker")
    mark, job = box.checkpoint(), bash(box, "python3 app.py", background=True).job
    for n in range(2):
        until(lambda n=n: box.call("list_jobs", {}) and rows() == n + 1)
        bash(box, "sleep 1.2")  # By then a share has forgotten the file that was replaced.
        write(workspace / f"go-{n}", "")
    until(lambda: not box.call("list_jobs", {}).data["jobs"][0]["running"])
    assert "exited with 0" in box.call("job_output", {"job": job}).output
    assert box.rewind(mark.id).status is Status.OK and rows() == 0


def test_without_a_copy_a_job_is_told_so_and_the_next_runs_in_the_write_lane(open_box, workspace, monkeypatch):
    monkeypatch.setattr("sandbox.fs.system.clone_file", lambda *_: None)
    write(workspace / "large", "x" * (2 << 20))
    box = open_box(person := Person(True), "limits: {view: 1MiB}", "docker")
    first = bash(box, "sleep 600", background=True)
    assert "would take more than `limits.view`" in first.output and bases(workspace) == []
    assert bash(box, "sleep 601", background=True).job
    assert ["cannot be undone" in request.verdict.reason for request in person.asked] == [False, True]
