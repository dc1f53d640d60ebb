from sandbox.shell import analyse
from sandbox.shell.programs.launchers import LAUNCHERS


def test_every_launcher_row_leads_to_its_command():
    for row in LAUNCHERS:
        *terms, kind = row.split()
        words = ["a" if term == "_" else term.split("|")[-1] for term in terms]
        command = " ".join(word for word, term in zip(words, terms, strict=True) if term[0] not in "*!")
        text = f"echo hit | {command}".replace(" . a", " . /dev/stdin") if kind == "INPUT" else f"{command} hit"
        script = analyse(text, "/ws", "/home/me")
        found = [each.words for outer in script.commands for each in (outer, *outer.may_run)]
        expected = [words[0], "hit"] if kind == "ITSELF" else ["hit"]
        assert expected in [[word.text for word in each] for each in found], row
