"""Exported variables carry over, and are judged, shown and recorded as if they stood before the command."""

import subprocess
import sys

import pytest

from sandbox.approval import Answer, Choice, Pending, defer, render
from sandbox.model import Lane, Status
from sandbox.shell.exports import may_change_variables
from tests.support import Person, bash, on_each_backend, on_host, write

ODD_VALUES = ["", "a b", "it's", 'say "x"', "$HOME `id` \\", "\\\\n\\", "one\ntwo\n", "tab\t\x1b[0m'\\E", "é 日本"]


@pytest.fixture
def virtualenv(workspace):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", workspace / ".venv"], check=True)
    write(next(workspace.glob(".venv/lib/*/site-packages")) / "only_here.py", "N = 7")
    return workspace / ".venv"


@on_each_backend
def test_exports_and_unsets_reach_every_lane(open_box, backend):
    box = open_box(Person(True), backend=backend)
    bash(box, "export CI=1 GONE=1; plain=1; unset PYTHONUNBUFFERED")
    bash(box, "unset GONE; CI=2")
    show = 'echo "$CI ${GONE-no} ${plain-no} ${PYTHONUNBUFFERED-no}"'
    results = [bash(box, show), bash(box, f"python3 -c 0; {show}"), bash(box, show, direct=True)]
    assert {result.lane: result.output for result in results} == dict.fromkeys(
        (Lane.READ, Lane.PREVIEW, Lane.WRITE), "2 no no no\n"
    )
    job = bash(box, show, background=True).job
    assert box.call("job_output", {"job": job, "wait": 30}).stdout == "2 no no no\n"


def test_any_value_comes_back_exactly(open_box, workspace):
    box = open_box()
    for number, value in enumerate(ODD_VALUES):
        (workspace / f"value{number}").write_text(value)
    bash(box, "; ".join(f"IFS= read -rd '' V{n} <value{n}; export V{n}" for n in range(len(ODD_VALUES))))
    printed = bash(box, "printf '%s|' " + " ".join(f'"$V{n}"' for n in range(len(ODD_VALUES))))
    assert printed.stdout.split("|")[:-1] == ODD_VALUES


def test_a_virtualenv_stays_active_until_it_is_deactivated(open_box, virtualenv):
    box = open_box(person := Person(False))
    path = bash(box, "echo $PATH").stdout
    for _ in range(2):
        assert bash(box, "source .venv/bin/activate").output == "(no output)"
    assert bash(box, "python3 -c 'import only_here; print(only_here.N)'").output == "7\n"
    assert bash(box, "echo $PATH").stdout == f"{virtualenv}/bin:{path}"
    assert bash(box, "deactivate").exit_code == 0
    assert bash(box, "python3 -c 'import only_here'").exit_code == 1
    assert bash(box, "echo $PATH").stdout == path
    assert not person.asked


def test_readers_keep_the_read_lane_unless_the_virtualenv_could_replace_one(open_box, virtualenv):
    box = open_box(rules="allow: [{bash: touch}]")
    bash(box, "source .venv/bin/activate")

    def lanes():
        return [box.check("bash", {"command": each}).lane for each in ("ls | grep x", "python3 -V", "touch x")]

    assert lanes() == [Lane.READ, Lane.PREVIEW, Lane.PREVIEW]
    write(virtualenv / "bin/gzip", "")
    assert lanes() == [Lane.PREVIEW] * 3


def test_the_prompt_shows_the_variables(open_box):
    box = open_box(person := Person(False))
    bash(box, "export " + " ".join(f"V{n}=1" for n in range(20)) + " PAD=$(printf %09000d 0) PATH=/tmp/bin:$PATH")
    bash(box, "make", direct=True)
    shown = render(person.asked[0])
    assert 'export PATH=/tmp/bin:"$PATH"' in shown
    assert all(name in shown for name in ("V0", "V19", "PAD"))
    assert len(shown.splitlines()) < 30


def test_the_users_variables_are_kept_if_they_point_into_the_workspace(open_box, workspace):
    write(workspace / "src/mylib.py", "")
    kept = {
        "PYTHONPATH": "src",
        "LD_LIBRARY_PATH": f"{workspace}/lib:/opt/lib",
        "CFLAGS": f"-O2 -I{workspace}/include",
        "DATABASE_URL": f"sqlite:///{workspace}/dev.db",
    }
    left = {
        "OTHER_DIR": "/opt",
        "OTHER_PATH": f"{workspace}-old",
        "OTHER_URL": f"postgres://me:password@db/x?sslrootcert={workspace}/ca.pem",
        "WORD": "src",
        "BASH_ENV": f"{workspace}/rc",
        "GIT_DIR": f"{workspace}/.git",
    }
    box = open_box(environ=kept | left)
    seen = dict(line.partition("=")[::2] for line in bash(box, "env").stdout.splitlines())
    assert {name: seen[name] for name in seen.keys() & (kept | left).keys()} == kept
    assert bash(box, "python3 -c 'import mylib'").exit_code == 0


@pytest.mark.parametrize(
    "setting",
    ["export PATH=$PWD/bin:$PATH", "export LD_PRELOAD=x.so", "export BASH_ENV=x", "export GIT_DIR=x", "unset HOME"],
)
def test_a_remembered_variable_does_not_bend_an_allow_rule(open_box, workspace, setting):
    box = open_box(person := Person(False), "allow: [{bash: touch}]")
    before = box.check("bash", {"command": f"{setting}; touch x"})
    bash(box, setting)
    verdict = box.check("bash", {"command": "touch x"})
    assert (verdict.action, verdict.lane) == (before.action, Lane.PREVIEW)
    assert bash(box, "touch x").status is Status.DENIED
    assert len(person.asked) == 1
    assert not (workspace / "x").exists()


def test_a_remembered_variable_does_not_get_gits_credential_unasked(open_box, workspace):
    on_host(workspace, "git init -q; git remote add origin https://me:k8Jq2LmZx94TbW@example.com/x")
    box = open_box(rules="defaults: {mutating: allow, unknown: allow}")
    assert box.check("bash", {"command": "git fetch"}).action == "allow"
    bash(box, "export LD_PRELOAD=x.so")
    assert box.check("bash", {"command": "git fetch"}).action == "ask"


def test_a_harmless_variable_leaves_an_allow_rule_in_force(open_box):
    box = open_box(Person(False), "allow: [{bash: touch}]")
    bash(box, "export CI=1")
    assert bash(box, "touch x").lane is Lane.WRITE


def test_a_policy_that_runs_no_unknown_code_still_lets_a_variable_be_unset(open_box):
    box = open_box(rules="defaults: {unknown: deny}")
    bash(box, "export LD_PRELOAD=x.so")
    assert bash(box, "ls").status is Status.DENIED
    assert bash(box, "unset LD_PRELOAD").status is Status.OK
    assert bash(box, "ls").status is Status.OK


def test_a_preview_exports_nothing_unless_it_stands(open_box):
    box = open_box(Person(False, True))
    bash(box, "export A=declined; touch x")
    assert bash(box, "echo ${A-no}").stdout == "no\n"
    bash(box, "export A=applied; touch x")
    assert bash(box, "echo $A").stdout == "applied\n"


def test_a_pending_call_keeps_the_variables_that_it_showed(open_box, workspace):
    box = open_box(defer)
    bash(box, "export A=shown")
    pending = bash(box, "echo $A >x; export B=1", direct=True)
    assert Pending(str(workspace)).get(pending.id).args["variables"] == {"A": "shown"}
    bash(box, "export A=later")
    Pending(str(workspace)).answer(pending.id, Answer(Choice.ONCE))
    assert box.resume(pending.id).status is Status.OK
    assert (workspace / "x").read_text() == "shown\n"
    assert bash(box, "echo $A $B").stdout == "later 1\n"


def test_the_record_has_the_variables(open_box, audit):
    box = open_box()
    bash(box, "export MODE=fast")
    assert '"MODE": "fast"' in audit("show", bash(box, "ls").id, "--json").out.replace('":"', '": "')


def test_nothing_carries_over_from_a_command_that_was_given_a_secret(open_box, workspace):
    write(workspace / "login.sh", "export COPY=$(echo $API_KEY | rev) N_$API_KEY=1")
    rules = "allow: [{bash: source login.sh, with: {env: [API_KEY]}}]"
    box = open_box(Person(True), rules, environ={"API_KEY": "k8Jq2LmZx94TbW"})
    result = bash(box, "source login.sh")
    assert "was given a secret" in result.output
    assert not result.data["variables"]
    listed = bash(box, "env").stdout
    assert not any(name in listed for name in ("COPY=", "API_KEY", "\nN_"))


def test_a_variable_that_holds_a_hidden_value_is_not_kept(open_box, workspace):
    write(workspace / ".env", "TOKEN=k8Jq2LmZx94TbW\n")
    write(workspace / "copy.txt", "k8Jq2LmZx94TbW")
    box = open_box()
    assert "T would hold a secret" in bash(box, "export T=$(cat copy.txt) CI=1").output
    assert bash(box, "echo ${T-no} $CI").stdout == "no 1\n"


def test_each_shell_has_its_own_and_a_caller_with_a_folder_has_none(open_box):
    box = open_box()
    box.call("bash", {"command": "export A=one"}, shell="first")
    box.call("bash", {"command": "export A=folder"}, cwd=".")
    echo = {"command": "echo ${A-no}"}
    assert [box.call("bash", echo, **each).stdout for each in ({"shell": "first"}, {}, {"cwd": "."})] == [
        "one\n",
        "no\n",
        "no\n",
    ]


def test_a_batch_sees_what_its_earlier_calls_exported(open_box):
    commands = ["export A=1", "echo $A", "export A=2; true", "echo $A"]
    results = open_box().call_many(("bash", {"command": command}) for command in commands)
    assert [result.stdout for result in results] == ["", "1\n", "", "2\n"]


def test_readers_that_only_mention_such_words_still_run_side_by_side():
    assert not any(map(may_change_variables, ["find . -name x", "grep -r export source", "grep a=b f"]))
    assert all(map(may_change_variables, ["cd a && . env.sh", "A=1", "ls\nunset A", "if x; then export A; fi"]))


def test_too_much_is_not_kept_and_the_result_says_so(open_box):
    box = open_box()
    assert "do not carry over" in bash(box, "export BIG=$(printf %070000d 0)").output
    assert bash(box, "echo ${#BIG}").stdout == "0\n"


def test_the_command_line_remembers(sandbox):
    sandbox("run", "export A=kept")
    assert sandbox("run", "echo $A").stdout == "kept\n"
    assert sandbox("run", "--run-id", "other", "echo ${A-no}").stdout == "no\n"
