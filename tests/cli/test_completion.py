import subprocess
from argparse import _SubParsersAction

import pytest

from sandbox.cli.commands import COMMANDS, parser_for, run
from sandbox.policy import SHIPPED


def offered_by_bash(script, line):
    words = 'read -ra COMP_WORDS <<< "$2"; COMP_CWORD=$((${#COMP_WORDS[@]} - 1))'
    call = '$(complete -p sandbox | sed -E "s/.*-F ([^ ]+).*/\\1/"); printf "%s\\n" "${COMPREPLY[@]}"'
    return output("bash", "-c", f'. "$1"; {words}; {call}', "-", script, line).split()


def offered_by_fish(script, line):
    said = output("fish", "--no-config", "-c", "source $argv[1]; complete -C $argv[2]", script, line)
    return [row.split("\t")[0] for row in said.splitlines()]


def offered_by_zsh(script, line):
    """zsh completes only in its line editor, so this types a tab into one and has it print the line."""
    typing = r"""
        zmodload zsh/zpty; zpty shell zsh -f -i
        zpty -w shell "fpath=(${1:h} \$fpath); autoload -U compinit; compinit -u -D; bindkey -e"
        zpty -w shell 'show() { print -r -- "<<"$BUFFER">>" }; zle -N show; bindkey "^T" show; print REA""DY'
        zpty -r shell seen '*READY*'; zpty -w -n shell "$2"$'\t\C-t'
        zpty -r shell seen '*<<sandbox*>>*'; print -r -- "${${seen##*<<}%%>>*}"; zpty -d shell
    """
    return output("zsh", "-f", "-c", typing, "-", script, line).split()[-1:]


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout


SHELLS = {"bash": offered_by_bash, "fish": offered_by_fish, "zsh": offered_by_zsh}


@pytest.mark.parametrize("shell", SHELLS)
def test_a_real_shell_completes_commands_options_and_values(shell, tmp_path, monkeypatch, capsys):
    assert run(["completion", shell]) == 0
    script = tmp_path / "_sandbox"
    script.write_text(capsys.readouterr().out)
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for line, word in {
        "sandbox doc": "doctor",
        "sandbox audit ver": "verify",
        "sandbox policy sch": "schema",
        "sandbox run --def": "--defer",
        "sandbox run --backend bub": "bubblewrap",
        "sandbox call read_f": "read_file",
        "sandbox audit log --status interr": "interrupted",
        "sandbox doctor --workspace proj": "project",
    }.items():
        assert [each.rstrip("/") for each in SHELLS[shell](script, line)] == [word], line


def test_every_command_and_argument_has_help():
    parsers = [parser_for(tuple(COMMANDS))]
    for parser in parsers:
        assert parser.description in " ".join(parser.format_help().split()), parser.prog
        for action in parser._actions:
            if isinstance(action, _SubParsersAction):
                parsers += action.choices.values()
            else:
                assert action.help, f"{parser.prog}: {action.dest}"


def test_the_help_names_every_shipped_policy(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    with pytest.raises(SystemExit):
        run(["check", "--help"])
    assert ", ".join(SHIPPED) in capsys.readouterr().out
