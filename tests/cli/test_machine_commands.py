import json
import os

from sandbox import places
from sandbox.cli.commands import run
from sandbox.lanes.backends import user_namespace
from sandbox.lanes.images import store_entries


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
    assert "note  images     Nothing supplies them" in said
    assert said.endswith("Calls will use bubblewrap.\n")
    assert run(["doctor", "--workspace", str(workspace), "--backend", "docker"]) == 125


def task_image_findings(workspace, capsys):
    assert run(["doctor", "--workspace", str(workspace), "--backend", "bubblewrap", "--json"]) == 0
    assert not list(places.state_dir().glob("trial-root-*"))
    return {
        each["subject"]: (each["state"], each["text"]) for each in json.loads(capsys.readouterr().out)["task_images"]
    }


def test_doctor_says_that_task_images_work_and_with_how_many_ids(workspace, monkeypatch, capsys):
    found = task_image_findings(workspace, capsys)
    assert (found["images"][0], found["root"][0]) == ("ok", "ok")
    if os.getuid() == 0:
        assert found["users"] == ("ok", "A root has 65,536 ids.")
    monkeypatch.setitem(user_namespace._made, True, store_entries.namespace(many_ids=False))
    state, text = task_image_findings(workspace, capsys)["users"]
    assert state == "limited" and "one id" in text and "/etc/subuid" in text


def test_doctor_says_why_a_root_cannot_be_mounted(workspace, monkeypatch, capsys):
    command = user_namespace.UserNamespace.command
    monkeypatch.setattr(
        user_namespace.UserNamespace,
        "command",
        lambda self, words: command(self, [str(word).replace(",volatile", ",unheard-of") for word in words]),
    )
    found = task_image_findings(workspace, capsys)
    assert found["root"][0] == "limited" and "an overlay needs Linux 5.11" in found["root"][1]
    assert "users" not in found


def test_doctor_says_why_there_are_no_previews(workspace, monkeypatch, capsys):
    monkeypatch.setenv("XDG_STATE_HOME", str(workspace / "state"))
    assert run(["doctor", "--workspace", str(workspace), "--backend", "bubblewrap"]) == 0
    assert "is inside the workspace. Set XDG_STATE_HOME" in capsys.readouterr().out
