import csv
import io
import json
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from sandbox import Sandbox
from sandbox.approval import Answer
from sandbox.audit.query import logs
from sandbox.audit.query.display import CSV_COLUMNS
from sandbox.model import Change, ChangeKind, Lane, Origin

SUDO = Origin("bash: sudo", "/policies/default.yaml", 12)
HOSTILE = "=cmd|' /C calc'!A0 \x1b[2J\x1b]0;x\x07\u202e\x9b\r\nstatus      ok\x7f\udcff"


@pytest.fixture
def ids(recorder):
    edit = Change("src/[id]/app.py", ChangeKind.MODIFIED, "@@ -1 +1 @@\n-old\n+new\n", added=1, removed=1)
    found = {
        "read": recorder.call("cat docs/Café.md", run="r1", agent="a1"),
        "sudo": recorder.call("sudo ls", {"status": "denied", "lane": None}, action="deny", rule=SUDO),
        "edit": recorder.begin(tool="edit_file", args={"path": edit.path}, action="preview"),
    }
    recorder.log.approval(found["edit"], Answer("once", by="user", channel="terminal"), 4, None)
    recorder.finish(found["edit"], changes=(edit,), applied=True, lane=Lane.WRITE)
    found["make"] = recorder.call("make 100%", {"status": "error", "exit_code": 2, "lane": Lane.WRITE}, action="ask")
    found["bad"] = recorder.call(tool="nope", args={"raw": "{"}, action=None, result={"status": "error", "lane": None})
    found["slow"] = recorder.begin("sleep 9")
    return found


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", "read sudo edit make bad slow"),
        ("-n 2", "bad slow"),
        ("--since 2h", "read sudo edit make bad slow"),
        ("--until 2h", ""),
        ("--since yesterday --until 2999-01-01 --tool edit_file,nope", "edit bad"),
        ("--action deny --action invalid", "sudo bad"),
        ("--status error --tool bash", "make"),
        ("--status running,Denied", "sudo slow"),
        ("--status interrupted", ""),
        ("--asked", "edit"),
        ("--run r1 --agent a1", "read"),
        ("--text CAFÉ", "read"),
        ("--text %", "make"),
        ("--text *", ""),
        ("--text ';--", ""),
        ("--path src", "edit"),
        ("--path ./src/", "edit"),
        ("--path sr", ""),
        ("--path src/[id]/app.py", "edit"),
        ("--path app.py", "edit"),
        ("--path *.py", "edit"),
        ("--path src/*.md", ""),
        ("--path docs/Café.md", "read"),
    ],
)
def test_log_filters(audit, ids, words, expected):
    found = audit("log", "--json", *words.split()).objects
    assert [call["id"] for call in found] == [ids[name] for name in expected.split()]


def test_log_shows_verdict_rule_approver_and_outcome_on_one_line(audit, ids):
    lines = [" ".join(line.split()[3:]) for line in audit("log").out.splitlines()]
    assert lines == [
        "allow ok [read_only] bash: cat docs/Café.md",
        "deny denied [bash: sudo at default.yaml:12] bash: sudo ls",
        "preview ok [mutating; approved by user via terminal; 1 path changed] edit_file: src/[id]/app.py",
        "ask error 2 [mutating; changes not observed] bash: make 100%",
        'invalid error [no verdict] nope: {"raw":"{"}',
        "allow running [read_only] bash: sleep 9",
    ]


def test_text_shows_the_last_screenful_and_says_so_while_json_has_every_call(audit, recorder, monkeypatch):
    monkeypatch.setattr(logs, "_PAGE", 7)
    made = [recorder.call() for _ in range(60)]
    shown = audit("log")
    assert [line.split()[2] for line in shown.out.splitlines()] == made[10:] and "--limit 0" in shown.err
    assert [call["id"] for call in audit("log", "--json").objects] == made


def test_log_shows_this_workspace_unless_asked_for_all(audit, recorder, recorders, tmp_path):
    other = recorders(tmp_path / "other")
    made = [recorder.call(), other.call(), recorder.call()]
    assert [call["id"] for call in audit("log", "--json").objects] == made[::2]
    assert [call["id"] for call in audit("log", "--json", "--workspace", other.workspace).objects] == made[1:2]
    assert [call["id"] for call in audit("log", "--json", "--all").objects] == made


def test_show_gives_one_call_whole(audit, ids, recorder):
    shown = audit("show", ids["edit"][:8]).out
    for expected in ("approved by user via terminal (once) after 4.0 s", "changed     src/[id]/app.py", "  │ +new"):
        assert expected in shown
    assert "changed     not observed" in audit("show", ids["make"]).out
    assert "changed     none" in audit("show", ids["read"]).out
    assert audit("show", ids["sudo"], "--json").objects[0]["rule_line"] == 12
    assert audit("show", ids["sudo"], "--policy-text").out == recorder.policy.text()


def test_stats_ranks_what_was_asked_and_denied(audit, recorder):
    for command, choice in [("npm run lint -- a", "once"), ("npm run lint -- b", "once"), ("git push -f", "no")]:
        call = recorder.begin(command, action="ask")
        recorder.log.approval(call, Answer(choice), 3, None)
        recorder.finish(call, "ok" if choice == "once" else "denied")
    for _ in range(2):
        recorder.call("sudo -i", {"status": "denied"}, action="deny", rule=SUDO)
    recorder.begin()
    assert audit("stats", "--json").objects == [
        {
            "calls": 6,
            "prompts": 3,
            "approved": 2,
            "median_wait": 3,
            "by_tool": {"bash": 6},
            "by_status": {"denied": 3, "ok": 2, "running": 1},
            "by_action": {"ask": 3, "deny": 2, "allow": 1},
            "most_asked": [
                {"what": "npm run lint", "count": 2, "approved": 2},
                {"what": "git push", "count": 1, "approved": 0},
            ],
            "most_denied": [
                {"what": "sudo", "count": 2, "by": "bash: sudo"},
                {"what": "git push", "count": 1, "by": "declined"},
            ],
        }
    ]
    assert "npm run lint" in audit("stats").out and "npm" not in audit("stats", "--action", "deny").out


def test_an_agents_text_stays_text_in_the_terminal_and_the_spreadsheet(audit, recorder):
    change = Change(HOSTILE, ChangeKind.CREATED, HOSTILE, HOSTILE)
    result = {"status": "denied", "output": HOSTILE, "changes": (change,), "applied": True, "notes": (HOSTILE,)}
    call = recorder.call(HOSTILE, result, action="deny", run="@" + HOSTILE, agent=" -1+1")
    recorder.call(tool=HOSTILE, args={HOSTILE: [HOSTILE]}, result=result)
    for words in (["log"], ["log", "--json"], ["log", "--csv"], ["show", call], ["stats"]):
        out = audit(*words).out
        assert "calc" in out and out.replace("\r\n", "").replace("\n", "").isprintable()
    assert len(audit("log").out.splitlines()) == 2
    assert "\nstatus" not in audit("show", call).out
    header, *rows = csv.reader(io.StringIO(audit("log", "--csv").out))
    assert (tuple(header), len(rows)) == (CSV_COLUMNS, 2)
    assert not [cell for row in rows for cell in row if cell.lstrip().startswith(tuple("=+-@"))]


def test_follow_prints_each_call_once_as_it_ends_until_interrupted(recorder):
    script = "import signal, sys; signal.signal(2, signal.default_int_handler)\n"
    script += "from sandbox.cli.commands import run; sys.exit(run())"
    words = ["audit", "log", "--follow", "--json", "--text", "wanted", "--workspace", recorder.workspace]
    first = recorder.call("echo wanted")
    with subprocess.Popen([sys.executable, "-c", script, *words], stdout=subprocess.PIPE) as process:
        try:
            assert json.loads(process.stdout.readline())["id"] == first
            recorder.call("echo other")
            second = recorder.call("echo wanted too")
            assert json.loads(process.stdout.readline())["id"] == second
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.stdout.read(), process.wait()) == (b"", 0)


def test_verify_and_head_work_together(audit, ids, recorder, tmp_path):
    anchor = audit("head").out
    (tmp_path / "anchor").write_text(anchor.strip() + "\r\n", encoding="utf-8-sig")
    recorder.call()
    assert audit("verify", "--head", anchor).code == audit("verify", "--head", tmp_path / "anchor").code == 0
    with closing(sqlite3.connect(recorder.path)) as db, db:
        db.execute("UPDATE calls SET status = 'ok' WHERE status = 'denied'")
    broken = audit("verify")
    assert broken.code == 1 and "record 3 was edited in the list of calls: status" in broken.out
    assert "evidence" in audit("prune", "--before", "0s").err
    recorder.log.close()
    recorder.path.unlink()
    assert (audit("verify").code, audit("verify", "--head", anchor).code) == (0, 1)


@pytest.mark.parametrize("damage", ["emptied", "cut", "garbled", "index"])
def test_a_damaged_file_fails_verify_and_gives_queries_a_message(audit, ids, recorder, damage):
    recorder.log.close()
    data = recorder.path.read_bytes()
    if damage == "index":
        with closing(sqlite3.connect(recorder.path)) as db:
            db.execute("CREATE INDEX extra ON calls (status)")
    else:
        garbled = data[:2048] + b"\xff" * (len(data) - 2048)
        recorder.path.write_bytes({"emptied": b"", "cut": data[:5000], "garbled": garbled}[damage])
    assert audit("verify").code == 1
    assert audit("log").code == 125


def test_prune_does_not_guess_between_minutes_and_months(audit, ids):
    assert "'0 minutes' or '0 months'" in audit("prune", "--before", "0m").err
    assert audit("prune", "--before", "6 months", "--json").objects[0]["calls"] == 0
    assert audit("prune", "--before", "0 minutes").out.startswith("Dropped 5 calls")


def test_prune_says_what_it_dropped(audit, ids):
    assert audit("prune", "--before", "30d", "--json").objects[0]["calls"] == 0
    assert audit("prune", "--older-than", "0s").out.startswith("Dropped 5 calls")
    assert [call["id"] for call in audit("log", "--json").objects] == [ids["slow"]]
    assert audit("verify").code == 0


def test_bundles_verify_elsewhere_and_are_read_together(audit, recorder, recorders, tmp_path, monkeypatch):
    other, team = recorders(tmp_path / "ci"), tmp_path / "team ?#%"
    made = [recorder.call(), other.call(), recorder.begin("sleep 1"), other.begin("sleep 2")]
    assert audit("export", "--all", team).code == 0
    recorder.finish(made[2])
    anchor = audit("export", team / "later.audit", "--json").objects[0]["head"]
    assert anchor == audit("head").out.strip()
    other.log.close()

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "elsewhere"))
    assert [each["ok"] for each in audit("verify", team, "--json").objects] == [True] * 3
    assert audit("verify", team / "later.audit", "--head", anchor).code == 0
    found = [(call["id"], call["status"]) for call in audit("log", "--json", "--from", team).objects]
    assert found == list(zip(made, ["ok", "ok", "ok", "running"], strict=True))
    assert audit("stats", "--json", "--from", *team.iterdir()).objects[0]["calls"] == 4
    assert {(path.suffix, path.stat().st_mode & 0o777) for path in team.iterdir()} == {(".audit", 0o600)}


def test_bundles_from_before_and_after_a_prune_make_the_whole_history(audit, recorder, tmp_path):
    made = [recorder.call(), recorder.begin()]
    audit("export", tmp_path / "a.audit")
    audit("prune", "--before", "0s")
    recorder.finish(made[1])
    assert "would lose" in audit("export", tmp_path / "a.audit").err
    assert audit("export", tmp_path / "b.audit").code == audit("export", tmp_path / "b.audit").code == 0
    found = audit("log", "--json", "--from", tmp_path / "a.audit", tmp_path / "b.audit").objects
    assert [(call["id"], call["status"]) for call in found] == [(made[0], "ok"), (made[1], "ok")]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("log --since soonish", "Try 2h"),
        ("log --since 1h --until 2h", "is not before"),
        ("log --status fine", "Choose from: ok"),
        ("log -n -1", "not a count"),
        ("log --json --csv", "Choose one"),
        ("log --from missing.audit", "no audit log or bundle"),
        ("log --from notes.txt", "Cannot read notes.txt"),
        ("log --from .", "no *.audit bundles"),
        ("show zzz", "No call here"),
        ("verify --head abc", "no anchor"),
        ("export notes.txt", "Choose another name"),
        ("export no/such/folder.audit", "Cannot write"),
        ("report notes.txt", "Choose another name"),
        ("replay --policy missing.yaml", "missing.yaml"),
    ],
)
def test_bad_input_gets_a_message_and_costs_nothing(audit, ids, workspace, words, message):
    (workspace / "notes.txt").write_text("my notes")
    ran = audit(*words.split())
    assert ran.code == 125 and message in ran.err
    assert (workspace / "notes.txt").read_text() == "my notes"


@pytest.mark.parametrize("words", ["log", "stats", "verify", "head", "suggest", "replay --policy ci", "report"])
def test_a_workspace_without_calls_is_no_error(audit, words):
    assert audit(*words.split()).code == 0


def test_a_log_is_found_by_its_workspace_after_that_is_gone(workspace, audit):
    with Sandbox(workspace, backend="bubblewrap") as box, box.fork() as twin:
        call = twin.call("bash", {"command": "echo twin"})
    where = ("--workspace", twin.workspace)
    assert [each["tool"] for each in audit("log", "--json", *where).objects] == ["fork", "bash"]
    assert "echo twin" in audit("show", call.id, *where).out
    assert audit("verify", *where).out.startswith("ok")
    assert audit("replay", "--policy", "default", *where).code == 0
    assert "does not exist" in audit("log", "--workspace", workspace / "misspelt").err
