"""An agent, an editor, git and a SQLite writer on one workspace at once. Nothing that was reported saved is missing."""

import itertools
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

APP = """
import sqlite3, sys
database = sqlite3.connect("app.db", isolation_level=None, timeout=30)
for line in sys.stdin:
    if line == "reopen\\n":
        database.close()
        database = sqlite3.connect("app.db", isolation_level=None, timeout=30)
    else:
        database.execute("insert into t values(?)", [line.strip()])
    print(flush=True)
"""


def run(workspace, *words):
    return subprocess.run(words, cwd=workspace, capture_output=True, text=True, check=True).stdout


def agent(box, choose, saved):
    for number in range(15):
        line = f"agent-{number}"
        place, tool, args = choose(
            [
                ("notes", "edit_file", {"path": "notes", "insert_line": 0, "new_string": f"{line}\n"}),
                ("notes", "bash", {"command": f"echo {line} >> notes"}),
                ("draft", "bash", {"command": f"echo {line} > new; cat new >> draft; rm new"}),
                ("rows", "bash", {"command": f"sqlite3 app.db \"insert into t values('{line}')\""}),
                (None, "bash", {"command": "sqlite3 app.db 'select count(*) from t' && python3 -V"}),
                (None, "bash", {"command": "sh snapshot.sh"}),
            ]
        )
        result = box.call(tool, args)
        assert not result.fault, result.output
        if result.applied and place is None and "snapshot" in args["command"]:
            box.undo(result.id)
        elif result.applied and result.status == "ok" and place:
            saved[place].append(line)


def editor(workspace, number, saved):
    with open(workspace / "notes", "a") as notes:
        notes.write(f"editor-{number}\n")
    saved["notes"].append(f"editor-{number}")
    (workspace / "mine.tmp").write_text(f"{number}\n")
    (workspace / "mine.tmp").replace(workspace / "mine")


def committer(workspace, number, saved):
    (workspace / "tracked").write_text(f"{number}\n")
    if subprocess.run(["git", "commit", "-qm", f"git-{number}", "tracked"], cwd=workspace).returncode == 0:
        saved["commits"].append(f"git-{number}")


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.slow
def test_nothing_that_anyone_saved_is_lost(open_box, workspace, backend, seed):
    for name in ("notes", "draft", "tracked"):
        (workspace / name).write_text("")
    (workspace / "snapshot.sh").write_text("git hash-object -w tracked > snapshot")
    run(workspace, "sqlite3", "app.db", "pragma journal_mode=wal; create table t(x)")
    run(
        workspace,
        "sh",
        "-c",
        "git init -q && git add tracked && git config user.name T && git config user.email t@example.com",
    )
    saved = {"notes": [], "draft": [], "rows": [], "commits": []}
    done = threading.Event()

    def repeat(act, pause):
        dice = random.Random(seed)
        for number in itertools.takewhile(lambda _: not done.wait(dice.random() * pause), itertools.count()):
            act(workspace, number, saved)

    def application(_, number, saved):
        for line in (f"app-{number}", "reopen") if number % 2 else (f"app-{number}",):
            print(line, file=app.stdin, flush=True)
            assert app.stdout.readline() == "\n"
        saved["rows"].append(f"app-{number}")

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", APP], cwd=workspace, **pipes) as app, ThreadPoolExecutor(3) as pool:
        others = [pool.submit(repeat, *pair) for pair in ((editor, 0.3), (committer, 0.5), (application, 0.5))]
        try:
            agent(open_box(lambda request: not request.host, backend=backend), random.Random(seed).choice, saved)
        finally:
            done.set()
        for other in others:
            other.result()

    found = {
        "notes": (workspace / "notes").read_text(),
        "draft": (workspace / "draft").read_text(),
        "rows": run(workspace, "sqlite3", "app.db", "select x from t"),
        "commits": run(workspace, "git", "log", "--format=%s"),
    }
    assert [line for place, lines in saved.items() for line in lines if line not in found[place].split()] == []
    assert all(saved.values())
    assert run(workspace, "sqlite3", "app.db", "pragma integrity_check") == "ok\n"
    run(workspace, "git", "fsck", "--full")
