"""Jobs with a terminal: driving real programs, and what the policy says of typing."""

import pytest

from sandbox.approval import Answer, Choice, Pending, defer, render
from sandbox.model import Action, Status
from tests.support import Person, bash, git, on_each_backend, on_host, until, write

TRUSTED_TYPING = "allow: [{tool: job_input}]\ndeny: [{bash: touch forbidden}]"
SHELL = "PS1='ready> ' bash --norc -i"


class Session:
    def __init__(self, box, command, prompt):
        self.box, self.job, self.seen = box, bash(box, command, background=True, tty=True).job, ""
        self.expect(prompt)

    def type(self, text):
        result = self.box.call("job_input", {"job": int(self.job), "text": text, "wait": 0})
        self.seen += result.stdout
        return result

    def expect(self, text):
        """All that the job has written up to and including this."""

        def has_it():
            if text not in self.seen:
                self.seen += self.box.call("job_output", {"job": self.job, "wait": 1}).stdout
            return text in self.seen

        until(has_it, lambda: self.seen)
        before, _, self.seen = self.seen.partition(text)
        return before + text

    def answer(self, text, prompt):
        assert self.type(text).status is Status.OK
        return self.expect(prompt)

    def exit_code(self):
        until(lambda: not self.box.jobs[-1].running)
        return self.box.jobs[-1].exit_code


@on_each_backend
def test_a_python_repl_answers_in_plain_text(open_box, backend):
    box = open_box(Person(True), backend=backend)
    python = Session(box, "python3 -qi", ">>> ")
    assert box.call("job_input", {"job": 1, "text": "6 * 7\n", "wait": 30}).stdout.startswith("6 * 7")
    python.answer("'a' + 'b'\n", "'ab'\n>>> ")
    assert python.answer("print('\\x1b[31mred\\x1b[0m', 'x' * 500)\n", ">>> ").endswith(f"\nred {'x' * 500}\n>>> ")
    python.answer("import time; print('a' + 'sleep'); time.sleep(600)\n", "asleep\n")
    assert "KeyboardInterrupt" in python.answer("\x03", ">>> ")
    python.answer("0\n", ">>> ")
    python.type("\x04")
    assert python.exit_code() == 0


def test_pdb_and_gdb_can_be_driven(open_box, workspace):
    write(workspace / "bug.py", "x = 6 * 7\nbreakpoint()\nprint('done')\n")
    box = open_box(person := Person(True), TRUSTED_TYPING)
    pdb = Session(box, "python3 bug.py", "(Pdb) ")
    assert pdb.answer("p x\n", "(Pdb) ") == "p x\n42\n(Pdb) "
    pdb.answer("c\n", "done")
    write(workspace / "m.c", "int main(void) {\n  int n = 42;\n  return n - 42;\n}\n")
    on_host(workspace, "cc -g m.c -o m")
    gdb = Session(box, "gdb -q ./m", "(gdb) ")
    gdb.answer("break 3\n", "(gdb) ")
    assert "return n - 42;" in gdb.answer("run\n", "(gdb) ")
    assert gdb.answer("print (n)\n", "(gdb) ") == "print (n)\n$1 = 42\n(gdb) "
    assert len(person.asked) == 2


def test_git_add_p_stages_one_hunk(open_box, workspace):
    on_host(workspace, "git init -q; seq 30 >f; git add f; git commit -qm one; sed -i 's/^2$/two/; s/^29$/last/' f")
    adding = Session(open_box(Person(True)), "git add -p", "Stage this hunk")
    adding.expect("]? ")
    hunk = adding.answer("y\n", "]? ")
    assert "-29\n+last\n" in hunk
    assert "\x1b" not in hunk
    adding.type("n\n")
    assert adding.exit_code() == 0
    staged = git(workspace, "diff", "--cached")
    assert ("+two" in staged, "+last" in staged) == (True, False)


def test_typing_is_asked_about_and_recorded_until_it_is_allowed(open_box, audit):
    box = open_box(person := Person(True, False, Answer(Choice.SESSION)))
    python = Session(box, "python3 -qi", ">>> ")
    declined = python.type("'de' + 'clined'\n")
    assert declined.status is Status.DENIED
    assert python.type("\x03").status is Status.OK
    assert "declined" not in python.answer("1 + 1\n", "\n2\n")
    python.answer("2 + 2\n", "\n4\n")
    assert [request.tool for request in person.asked] == ["bash", "job_input", "job_input"]
    assert "'de' + 'clined'" in audit("show", declined.id).out


@pytest.mark.parametrize(
    "pieces",
    [
        ["touch forbidden\n"],
        ["true; /bin/touch -m forbidden\r"],
        ["tou", "ch forb", "idden", "\n"],
        ["touch forbiddeX\x7fn\n"],
        ["ouch forbidden\x01t\n"],
        ["echo \x15touch forbidden\n"],
        ["touch forbiden\x1b[D\x1b[Dd\n"],
        ["touch forbidden\x0f"],
        ["touch forbid\\\n", "den\n"],
        ["echo 'a\n", "'; touch forbidden #'\n"],
        ["x=forbidden\n", "touch $x\n"],
        ["alias t=touch\n", "t forbidden\n"],
        ['t() { touch "$@"; }\n', "t forbidden\n"],
        ["echo forbidden\n", "touch !$\n"],
        ["touch -c allowed\n", "^-c allowed^forbidden\n"],
        ["echo touch forbidden | sh\n"],
        ["touch forbidden\n\x03"],
    ],
)
def test_typing_into_a_shell_does_not_get_round_a_deny_rule(open_box, workspace, pieces):
    shell = Session(open_box(Person(True, False), TRUSTED_TYPING), SHELL, "ready> ")
    assert any(shell.type(piece).status is Status.DENIED for piece in pieces)

    def has_caught_up():  # bash may lose keys that come right after Ctrl-C.
        shell.type("\x03")
        return "42\n" in shell.box.call("job_input", {"job": 1, "text": " echo $((6 * 7))\n"}).stdout

    until(has_caught_up)
    assert not (workspace / "forbidden").exists()


def test_ordinary_lines_in_a_shell_need_no_prompt_once_typing_is_allowed(open_box, workspace):
    shell = Session(open_box(person := Person(True, False), TRUSTED_TYPING), SHELL, "ready> ")
    for piece in ("mkdir a && cd a\n", "su", "m </dev/null\n", "for n in 1 2; do echo >f$n; done; echo $((6 * 7))\n"):
        assert shell.type(piece).status is Status.OK
    shell.expect("\n42\n")
    assert (workspace / "a/f2").exists()
    assert len(person.asked) == 1


def test_a_shell_that_another_program_starts_is_judged_as_one(open_box):
    python = Session(box := open_box(Person(True), TRUSTED_TYPING), "python3 -qi", ">>> ")

    def action(text):
        return box.check("job_input", {"job": 1, "text": text}).action

    assert [action("1\x7f2\n"), action("print('a', (1))\n"), action("!touch forbidden\n")] == ["allow", "allow", "ask"]
    python.answer("import os; os.system('PS1=rea' + 'dy- bash --norc -i')\n", "ready-")
    assert [action("1\x7f2\n"), action("touch forbidden\n")] == [Action.ASK, Action.DENY]


def test_a_caller_cannot_describe_the_terminal_itself(open_box):
    shell = Session(box := open_box(Person(True), TRUSTED_TYPING), SHELL, "ready> ")
    shell.type("touch forb")
    claim = {"command": SHELL, "cwd": "/", "shell": False}
    assert box.call("job_input", {"job": 1, "text": "idden\n", "terminal": claim}).status is Status.DENIED


def test_an_approval_fits_only_the_line_that_it_showed(open_box, workspace):
    shell = Session(box := open_box(Person(True), TRUSTED_TYPING), SHELL, "ready> ")
    pending = box.call("job_input", {"job": 1, "text": "\x05idden\n"}, approver=defer)
    shell.type("touch forb")
    Pending(str(workspace)).answer(pending.id, Answer(Choice.ONCE))
    assert "Nothing was typed" in box.resume(pending.id).output


def test_a_secret_stays_masked_and_typing_beside_one_is_always_asked_about(open_box):
    rules = "allow: [{tool: job_input}, {bash: python3 -qi, with: {env: [API_KEY]}}]"
    box = open_box(person := Person(True), rules, environ={"API_KEY": "k8Jq2LmZx94TbW"})
    python = Session(box, "python3 -qi", ">>> ")
    python.answer("import os; k = os.environ['API_KEY']\n", ">>> ")
    coloured, wrapped = "k[:7] + '\\x1b[1m' + k[7:]", "'.' * 153 + k"
    shown = python.answer(f"print({coloured}); print({wrapped})\n", ">>> ")
    assert shown.count("[masked: API_KEY]") == 2
    assert "k8Jq" not in shown
    assert len(person.asked) == 2


def test_mistakes_get_a_clear_error(open_box):
    box = open_box(Person(True))
    assert "background=true" in bash(box, "python3", tty=True).output
    assert "no job '1'" in box.call("job_input", {"job": 1, "text": "x"}).output
    bash(box, "sleep 600", background=True)
    assert "tty=true" in box.call("job_input", {"job": 1, "text": "x"}).output
    box.call("stop_job", {"job": 1})
    assert "is over" in box.call("job_input", {"job": 1, "text": "x"}).output


@pytest.mark.slow
def test_tmux_can_be_driven_too(open_box):
    box = open_box(Person(True))
    bash(box, "tmux new -d -s repl 'python3 -q'")
    bash(box, "tmux send-keys -t repl '6*7' Enter")
    until(lambda: "42" in bash(box, "tmux capture-pane -p -t repl").stdout)
    assert not bash(box, "tmux capture-pane -p -t repl").notes


def test_the_prompt_shows_the_whole_line_and_the_job(open_box):
    shell = Session(open_box(person := Person(True)), SHELL, "ready> ")
    shell.type("echo a")
    shell.type("b\x1b[D\n")
    assert "with a terminal" in render(person.asked[0])
    assert all(text in render(person.asked[-1]) for text in ("into job 1", "echo ab\\u001b[D\\n", "bash --norc"))
