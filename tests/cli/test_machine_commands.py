import json
import os

from sandbox.cli.commands import run


def test_doctor_tries_the_backend_and_says_what_enforces_each_limit(workspace, backend, capsys):
    assert run(["doctor", "--workspace", str(workspace), "--backend", backend, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    findings = {each["subject"]: each for each in report["backends"][backend]["findings"]}
    assert (report["backend"], findings["lanes"]["state"], findings["previews"]["state"]) == (backend, "ok", "ok")
    assert all("enforced" in findings[limit]["text"] for limit in ("memory", "processes", "cpus"))
    assert os.listdir(workspace) == []


def test_doctor_says_how_to_mend_a_missing_engine(workspace, monkeypatch, capsys):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{workspace}/none")
    assert run(["doctor", "--workspace", str(workspace)]) == 0
    said = capsys.readouterr().out
    assert "Start one, or install Docker." in said
    assert said.endswith("Calls will use bubblewrap.\n")
    assert run(["doctor", "--workspace", str(workspace), "--backend", "docker"]) == 125


def test_doctor_says_why_there_are_no_previews(workspace, monkeypatch, capsys):
    monkeypatch.setenv("XDG_STATE_HOME", str(workspace / "state"))
    assert run(["doctor", "--workspace", str(workspace), "--backend", "bubblewrap"]) == 0
    assert "is inside the workspace. Set XDG_STATE_HOME" in capsys.readouterr().out
