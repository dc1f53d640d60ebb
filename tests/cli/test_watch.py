"""`sandbox watch`, on a real terminal."""

import shlex

from tests.approval.tmux import terminal
from tests.installed import deferred


def test_watch_shows_calls_and_answers_for_callers_with_no_terminal(sandbox, workspace):
    with terminal(workspace, lines=70) as screen:
        screen.enter("sandbox watch; echo ended $?")
        screen.wait("Watching")
        sandbox.run("echo seen live")
        screen.wait("echo seen live")

        waiting = sandbox.begin("touch first")
        screen.prompt("│ touch first")
        screen.enter("y")
        assert waiting.wait() == 0

        id = deferred(sandbox, "touch later")
        screen.prompt("│ touch later")
        screen.enter("y")
        screen.wait(f"resume {id}")

        leaving = sandbox.begin("touch second")
        screen.prompt("│ touch second")
        leaving.kill()
        screen.wait("withdrawn")

        deserted = sandbox.begin("touch third")
        screen.prompt("│ touch third")
        id = deferred(sandbox, "touch fourth")
        screen.press("C-d")
        screen.wait("ended 0")
        assert deserted.wait() == 126
    assert sandbox("pending").stdout.startswith(id)
    assert [path.name for path in workspace.iterdir()] == ["first"]


def test_watch_tells_of_a_quarantined_path_while_the_command_runs_and_while_a_question_is_open(sandbox, workspace):
    def told(name):
        return f"Moved to the quarantine. If it is yours: sandbox restore --workspace {workspace} ./{name}"

    script = "until [ -e go ]; do sleep 0.05; done; echo marker > .mcp.json; sleep 600"
    (workspace / "make.sh").write_text(f"echo marker > .envrc; {script}")
    with terminal(workspace, columns=250, lines=70) as screen:
        screen.enter("sandbox watch")
        screen.wait("Watching")
        assert sandbox.run("--yes", "--background", "sh make.sh").returncode == 0
        screen.wait(told(".envrc"))

        waiting = sandbox.begin("touch asked")
        screen.prompt("│ touch asked")
        (workspace / "go").touch()
        screen.wait(told(".mcp.json"))
        shown = screen.prompt()  # The question comes again, and still takes its answer.
        assert "│ touch asked" in shown.partition(told(".mcp.json"))[2] and shown.count(told(".envrc")) == 1
        screen.enter("y")
        assert waiting.wait() == 0
    assert sandbox(*shlex.split(told(".envrc").partition(": sandbox")[2])).returncode == 0
    assert (workspace / ".envrc").read_text() == "marker\n"
