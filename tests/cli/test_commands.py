import subprocess
import sys
from pathlib import Path

import pytest

from sandbox.cli.commands import parser_for, run


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("rnu ls", "sandbox: There is no subcommand `rnu`. Did you mean `run`?"),
        ("ls", "sandbox: There is no subcommand `ls`. To run a program, use `sandbox run 'COMMAND'`."),
        ("--policy ci run ls", "sandbox: Options follow the subcommand, as in `sandbox run --policy ...`."),
        ("run ls -la", "sandbox run: unrecognized arguments: -la. Put the whole command in quotes."),
        ("check rm x", "sandbox check: unrecognized arguments: x. Put the whole command in quotes."),
        ("stop \x1b[2J", "sandbox stop: unrecognized arguments: \\x1b[2J."),
    ],
)
def test_a_mistyped_command_line_is_told_what_to_type(line, said, capsys):
    with pytest.raises(SystemExit, match="125"):
        run(line.split())
    assert capsys.readouterr().err.splitlines()[0] == said


@pytest.mark.parametrize("words", [[], ["run"], ["audit", "log"]])
def test_help_is_also_a_word(words, capsys):
    with pytest.raises(SystemExit, match="0"):
        run(["help", *words])
    assert capsys.readouterr().out.startswith(" ".join(["usage: sandbox", *words, "[-h]"]))


@pytest.mark.parametrize("line", ["audit log", "doctor", "pending", "undo", "grants"])
def test_a_state_folder_that_cannot_be_made_is_a_message(line, workspace, monkeypatch, capsys):
    (workspace / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(workspace / "file"))
    assert run([*line.split(), "--workspace", str(workspace)]) == 125
    said = capsys.readouterr().err
    assert f"{workspace}/file" in said and "Not a directory" in said


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("call grep --json {1}", "arguments", "{1}"),
        ("call grep --json", "arguments", "{}"),
        ("grants revoke --json 2", "rules", ["2"]),
        ("grants --json", "action", "list"),
    ],
)
def test_options_may_stand_between_words(line, name, value):
    assert vars(parser_for(line.split()[:1]).parse_args(line.split()))[name] == value


def test_closed_streams_are_taken_for_empty_ones(workspace):
    line = ["sh", "-c", '"$0" check <&- >&-', Path(sys.executable).with_name("sandbox")]
    done = subprocess.run(line, cwd=workspace, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("line", ["audit log", "pending", "stop"])
def test_a_subcommand_that_needs_no_policy_does_not_wait_for_one_to_load(line, workspace):
    code = "import sys; from sandbox.cli import main; sys.exit(main() or 'pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, *line.split()], cwd=workspace).returncode == 0
