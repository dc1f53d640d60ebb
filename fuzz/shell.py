"""Coverage-guided fuzzing of the bash analysis. It is not part of CI, and it runs no command.

    pip install atheris
    python fuzz/shell.py -max_total_time=600 -timeout=5 -max_len=400

Turn whatever it finds into a case in tests/shell/.
"""

import sys
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

with atheris.instrument_imports(include=["sandbox"]):
    from sandbox.shell import analyse
    from sandbox.shell.programs.rows import row_names
    from sandbox.shell.walk import FAULT

from tests.shell import generators

OWN_WORDS = " ".join(generators.ARGUMENTS.values()).split()
PROGRAMS = [*generators.ARGUMENTS, "cd", "export", "set", "trap", "bash -c", "git", "python", "curl"]
PIECES = [*map(chr, range(32, 127)), *generators.FRAGMENTS, *(f"{word} " for word in PROGRAMS)][:254]
WORD, ROW = 254, 255
"""These bytes make the next two choose a flag, or a program or subcommand that has a row."""
NAMES = row_names()


def script_from(data):
    pieces, stream = [], iter(data)
    for byte in stream:
        if byte in (WORD, ROW):
            choices = OWN_WORDS if byte == WORD else NAMES
            pieces.append(choices[(next(stream, 0) * 256 + next(stream, 0)) % len(choices)] + " ")
        else:
            pieces.append(PIECES[byte % len(PIECES)])
    return "".join(pieces)


def check(data):
    text = script_from(data)
    script = analyse(text, "/ws", "/home/me")
    assert not script.problem.startswith(FAULT), (text, script.problem)
    assert script.complete or script.effect == "unknown", text
    for index, command in enumerate(script.commands):
        assert 0 <= command.span[0] <= command.span[1] <= len(text), text
        assert command.parent is None or command.parent < index, text
        assert all(name.startswith("/") for name in command.names), text
        assert not (command.network or command.git_state) or command.effect != "read_only", text


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
