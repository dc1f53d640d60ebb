"""The prompt in a real terminal."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.approval.tmux import ROOT, terminal
from tests.support import until

PROGRAM = """
import sys, time, pathlib, threading
sys.path.insert(0, {root!r})
from sandbox.approval import *
from sandbox.cancel import Cancel
from tests.approval.samples import *
cancel = Cancel()
{before}
answers = Terminal().ask({requests}, cancel)
print("ANSWERS", *(f"{{a.choice}}:{{a.message}}" for a in answers), "END")
"""
PREVIEW = "[asking('make', changes=(change('dist/a', diff='+x'),), grants=(Grant('edit', 'dist/**'),))]"
BATCH = "[asking(f'git push r{n}') for n in (1, 2, 3)]"


@pytest.fixture
def ask(tmp_path):
    with ExitStack() as stack:

        def start(requests="[asking()]", before="", line="python ask.py", **size):
            (tmp_path / "ask.py").write_text(PROGRAM.format(root=str(ROOT), before=before, requests=requests))
            screen = stack.enter_context(terminal(tmp_path, **size))
            screen.enter(line)
            return screen

        yield start


def answers(screen):
    return screen.wait(" END").split("ANSWERS ")[1].split(" END")[0]


@pytest.mark.parametrize(
    ("typed", "choice"),
    [("y", "once"), (" YES ", "once"), ("s", "session"), ("a", "always"), ("e", "accept_edits"), ("r", "direct")],
)
def test_each_key_gives_its_answer_while_stdin_and_stdout_are_pipes(ask, typed, choice):
    screen = ask(PREVIEW, line="yes | python ask.py | cat")
    assert "edit: dist/**" in screen.prompt()
    screen.enter(typed)
    assert answers(screen) == f"{choice}:"


def test_enter_alone_and_answers_that_were_not_offered_never_approve(ask):
    screen = ask()
    assert "always" not in screen.prompt()
    for count, typed in enumerate(["", "a", "r", "yy", "1"], 1):
        screen.enter(typed)
        until(lambda count=count: screen.prompt().count("Type one of") == count)
    screen.enter("n")
    assert answers(screen) == "no:"


@pytest.mark.parametrize(("typed", "paths"), [("1 3", "a.py src/c.py"), ("src", "src/b.py src/c.py"), ("1-3", "None")])
def test_files_are_picked_by_number_or_path_and_a_slip_picks_none(ask, typed, paths):
    changes = "tuple(map(change, ['a.py', 'src/b.py', 'src/c.py']))"
    before = "import atexit; atexit.register(lambda: print('PATHS', *answers[0].paths or [None], 'DONE'))"
    screen = ask(f"[asking('make', changes={changes})]", before)
    screen.prompt()
    screen.enter("p")
    assert "2  1 modified  src/b.py" in screen.wait("Apply only:")
    screen.enter("4")
    screen.wait("changes nothing at '4'")
    screen.enter(typed)
    assert f"PATHS {paths} DONE" in screen.wait(" DONE")


def test_a_refusal_can_carry_a_message(ask):
    screen = ask()
    screen.prompt()
    screen.enter("m")
    screen.wait("Message for the model:")
    screen.enter("Use a Branch, señor")
    assert answers(screen) == "no:Use a Branch, señor"


def test_what_was_typed_ahead_does_not_answer(ask, tmp_path):
    screen = ask(before="print('busy')\nwhile not pathlib.Path('go').exists(): time.sleep(0.02)")
    screen.wait("busy")
    screen.enter("y")
    screen.press("y")
    screen.wait("y\ny")
    (tmp_path / "go").touch()
    screen.prompt()
    screen.enter()
    screen.prompt("Type one of")
    screen.enter("n")
    assert answers(screen) == "no:"


def test_a_prompt_waits_until_typing_stops(ask):
    screen = ask(before="import sandbox.approval.terminal as c; c.QUIET = 2; print('soon')")
    screen.wait("soon")
    for _ in range(10):
        screen.enter("y")
    screen.prompt()
    screen.enter("n")
    assert answers(screen) == "no:"


def test_end_of_input_and_cancellation_mean_no(ask):
    screen = ask()
    screen.prompt()
    screen.press("C-d")
    assert answers(screen).startswith("no:The prompt was closed")
    assert answers(ask(before="threading.Timer(0.4, cancel.cancel).start()")).startswith("no:")


def test_a_terminal_in_raw_mode_works_and_is_left_as_it_was(ask):
    screen = ask(line="stty raw -echo; A=$(stty -g); python ask.py; [ $A = $(stty -g) ] && echo SAME$?; stty sane")
    screen.prompt()
    screen.enter("y")
    assert answers(screen) == "once:"
    screen.wait("SAME0")


def test_earlier_output_cannot_hide_or_disguise_the_prompt(ask):
    screen = ask(before=r"print('\x1b[8m\x1b(0\x1b[1;2r\x1b]0;unfinished', end='', flush=True)")
    assert "sandbox: Run this command?\n  │ git push" in screen.prompt()
    assert "\x1b[8m" not in screen.text("-e").split("sandbox")[0].rpartition("\n")[2]


def test_a_request_taller_than_the_screen_says_so_and_repeats_what_matters(ask):
    changes = "(change('notes', diff='+All is well. [y] yes\\n' * 900), change('thesis.tex', 'deleted'))"
    command = "'./tidy; ' + '\\n' * 500 + 'echo harmless'"
    screen = ask(f"[asking({command}, marked='./tidy', changes={changes})]", columns=80, lines=24)
    shown = screen.prompt()
    assert "more than fit on this screen" in shown and "./tidy" in shown and "! deleted  thesis.tex" in shown
    assert "sandbox: Apply this command's changes?" in shown


def test_everything_can_be_paged_through_before_answering(ask):
    screen = ask("[asking('make', changes=tuple(change(f'out/f{n:02}', 'created') for n in range(50)))]")
    assert "out/f00" not in screen.prompt()
    screen.enter("v")
    assert "out/f00" in screen.wait("Enter: more")
    screen.enter()
    assert "out/f49" in screen.wait("Enter: back")
    screen.enter("y")  # Any key goes back; none answers from here.
    screen.prompt()
    screen.enter("n")
    assert answers(screen) == "no:"


@pytest.mark.parametrize(
    ("typed", "expected"),
    [("y", "once: once: once:"), ("n", "no: no: no:"), ("1, 3", "once: no: once:"), ("2-3", "no: once: once:")],
)
def test_a_batch_is_answered_together(ask, typed, expected):
    screen = ask(BATCH)
    shown = screen.prompt("3 calls need approval")
    assert all(f"git push r{n}" in shown for n in (1, 2, 3))
    screen.enter("1 4")
    screen.prompt("Type one of")
    screen.enter(typed)
    assert answers(screen) == expected


def test_a_batch_can_be_answered_one_by_one(ask):
    screen = ask(BATCH, lines=80)
    for count, typed in enumerate("onyn", 1):
        until(lambda count=count: screen.prompt().count("[v]") == count)
        screen.enter(typed)
    assert answers(screen) == "no: once: no:"


def test_two_processes_on_one_terminal_take_turns(ask):
    screen = ask("[asking(sys.argv[1])]", line="(python ask.py first & python ask.py second; wait) | sort")
    assert screen.prompt().count("Run this command?") == 1
    screen.enter("n")
    until(lambda: screen.prompt().count("Run this command?") == 2)
    screen.enter("y")
    screen.wait("ANSWERS no: END\nANSWERS once: END")


def test_without_a_terminal_the_answer_is_no_whatever_stdin_says():
    program = PROGRAM.format(root=str(ROOT), before="", requests="[asking()]")
    done = subprocess.run([sys.executable, "-c", program], input=b"y\n", capture_output=True, start_new_session=True)
    assert done.stdout.startswith(b"ANSWERS no:There is no terminal")


def test_one_prompt_answers_a_real_batch(workspace, tmp_path):
    (tmp_path / "batch.py").write_text(
        "from sandbox import Sandbox, Terminal\n"
        "calls = [('write_file', {'path': name, 'content': name}) for name in 'abc'] + [('list_directory', {})]\n"
        "with Sandbox(approver=Terminal(), backend='bubblewrap') as box:\n"
        "    print('ANSWERS', *(result.status for result in box.call_many(calls)), 'END')\n"
    )
    with terminal(workspace, lines=60) as screen:
        screen.enter("python ../batch.py")
        assert "+b" in screen.prompt("3 calls need approval")
        screen.enter("1 3")
        assert answers(screen) == "ok denied ok ok"
    assert sorted(path.name for path in workspace.iterdir()) == ["a", "c"]
