"""Commands and jobs of the write lane where it cannot be logged. Under gVisor and in the guest nothing is faked."""

import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from sandbox import Status
from sandbox.model import Process
from sandbox.workspace.logged_calls import LoggedCalls
from tests.support import GUEST, OWN_KERNEL, Person, bash, git, on_host, until, write
from tests.workspace.changes.overlays import snapshot

AS_SOMEBODY = "git -c user.name=test -c user.email=test@example.com"


@pytest.fixture
def person():
    return Person(lambda request: request.host in (None, "", "127.0.0.1", "localhost"))


@pytest.fixture
def open_on_views(open_box, person, monkeypatch):
    backend = "docker" if OWN_KERNEL else "bubblewrap"
    if not OWN_KERNEL:
        monkeypatch.setattr(LoggedCalls, "lanes_can_log", False)
    return lambda rules=None, **options: open_box(person, rules, backend, **options)


def direct(box, command, **arguments):
    return bash(box, command, direct=True, **arguments)


def start_shell(box):
    """A job that runs what it is sent through a file in /tmp, and a function that has it do so."""
    loop = "while sleep 0.05; do [ -e /tmp/next ] && { mv /tmp/next /tmp/now; . /tmp/now 2>&1; echo END; }; done"
    job = bash(box, loop, background=True).job
    lane = box._services.workspace.lanes.jobs.lanes().pop()

    def run(script):
        lane.run(Process(("sh", "-c", "cat >/tmp/draft; mv /tmp/draft /tmp/next"), "/", 60, stdin=script.encode()))
        said = []
        until(lambda: said.append(box.call("job_output", {"job": job, "wait": 1}).stdout) or "END" in "".join(said))
        return "".join(said).removesuffix("END\n")

    return job, run


def test_a_direct_command_is_asked_about_once_with_no_warning_and_can_be_undone(open_on_views, workspace, person):
    on_host(workspace, "mkdir -p old __pycache__; echo 1 >old/a; echo 2 >kept; touch __pycache__/a.pyc; git init -q")
    box, before = open_on_views(), snapshot(workspace)
    script = f"rm -r old __pycache__; echo 3 >>kept; ln -s /usr/bin/env link; git add -A; {AS_SOMEBODY} commit -qm one"
    result = direct(box, f"{script}; git init -q inner")
    assert (result.status, result.lane, result.applied, result.notes) == (Status.OK, "write", True, ()), result.output
    assert len(person.asked) == 1 and "undone" not in person.asked[0].verdict.reason
    assert sorted(os.listdir(workspace)) == [".git", "inner", "kept", "link"]
    assert (workspace / "inner/.git/config").exists() and git(workspace, "diff-index", "--name-only", "HEAD") == ""
    assert box.undo().status is Status.OK
    outside_git = lambda tree: {path: node for path, node in tree.items() if ".git" not in str(path)}  # noqa: E731
    assert outside_git(snapshot(workspace)) == outside_git(before) and git(workspace, "branch") == ""


def test_a_command_has_its_network_and_its_secret(open_on_views, workspace):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200), self.end_headers(), self.wfile.write(self.path[::-1].encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        rules = f"allow: [{{host: '{host}'}}, {{bash: curl, with: {{env: [MARKER]}}}}]"
        box = open_on_views(rules, environ={"MARKER": "marker-of-the-test"})
        result = bash(box, f'curl -s --noproxy "" -o got "http://{host}/$MARKER"', network=True)
    assert result.applied and (workspace / "got").read_text() == "tset-eht-fo-rekram/", result.output
    assert box.undo().status is Status.OK and os.listdir(workspace) == []


def test_a_protected_or_hidden_path_changes_only_if_the_call_was_granted_it(open_on_views, workspace):
    on_host(workspace, "git init -q; git init -q inner; echo A=1 >.env; echo 1 >inner/a")
    box, config = open_on_views("ask: [{edit: .env}]"), (workspace / ".git/config").read_text()
    script = """
        echo 1 >plain; cat .env; rm -rf inner; echo '[core] fsmonitor = x' >>.git/config; echo x >.git/hooks/pre-commit
        git init -q new; git -C new config core.fsmonitor x; mkdir d; echo {} >d/tasks.json; ln -s d .vscode
    """
    write(workspace / "script", script)
    result = direct(box, "sh script")
    assert "Permission denied" in result.stderr and "was not kept, as that is protected" in result.output
    assert (workspace / "plain").exists() and (workspace / ".git/config").read_text() == config
    assert (workspace / "inner/.git/config").exists() and not (workspace / "inner/a").exists()
    planted = (".git/hooks/pre-commit", "new/.git/config", ".vscode/tasks.json")
    assert [path for path in planted if (workspace / path).exists()] == []

    granted = direct(box, "git config gc.auto 7; echo B=2 >>.env", files=[".env"])
    assert git(workspace, "config", "gc.auto") == "7" and (workspace / ".env").read_text() == "A=1\nB=2\n", (
        granted.output
    )
    assert "A=1" not in repr(box.history())


def test_what_the_user_saves_meanwhile_stands(open_on_views, workspace):
    box = open_on_views()
    save = lambda *_: write(workspace / "a", "the user's")  # noqa: E731
    result = box.call(
        "bash", {"command": "echo 1 >a; echo 1 >b; echo written; sleep 1", "direct": True}, on_output=save
    )
    assert result.status is Status.ERROR and not result.applied
    assert os.listdir(workspace) == ["a"] and (workspace / "a").read_text() == "the user's"


def test_what_a_view_cannot_do_is_asked_about_for_the_write_lane(open_on_views, workspace, person):
    (workspace / "a").mkdir()
    box, command = open_on_views(), "python3 -c \"import os; os.rename('a', 'b')\""
    assert "make the same call again" in direct(box, command).output
    assert direct(box, command).status is Status.OK and os.listdir(workspace) == ["b"]
    assert "cannot be undone" in person.asked[1].verdict.reason


def test_a_job_sees_later_edits_and_its_writes_arrive_and_can_be_taken_back(open_on_views, workspace):
    on_host(
        workspace, "git init -q; echo 1 | tee replaced edited removed both >/dev/null; git add .; git commit -qm one"
    )
    box = open_on_views()
    mark, (job, run) = box.checkpoint(), start_shell(box)
    read = "cat replaced edited removed new folder/new both 2>/dev/null; git log --format=%s"
    assert run(f"{read}; echo job >both; mkdir out; echo 1 >out/a; echo 1 >out/b").split() == [*"1111", "one"]
    assert bash(box, "cat both out/a").stdout == "job\n1\n"

    on_host(workspace, "echo 2 >t; mv t replaced; echo 3 >edited; rm removed; git commit -qam two; echo 6 >both")
    box.call("write_file", {"path": "new", "content": "4\n"})
    assert direct(box, "mkdir folder; echo 5 >folder/new").applied
    box.checkpoint()
    assert run(f"{read}; rm out/a; echo 2 >>out/b").split() == [*"23456", "two", "one"]
    until(lambda: os.listdir(workspace / "out") == ["b"])

    assert box.undo().status is Status.OK and not (workspace / "folder").exists()  # It passes the job over.
    run("echo x >.git/hooks/pre-commit; trap 'echo last >last; exit' TERM")
    box.call("stop_job", {"job": job})
    assert [(workspace / name).read_text() for name in ("out/b", "last", "both")] == ["1\n2\n", "last\n", "6\n"]
    assert not (workspace / ".git/hooks/pre-commit").exists() and git(workspace, "diff", "--name-only") == "both"
    box.rewind(mark.id)
    assert not (workspace / "out").exists() and (workspace / "edited").read_text() == "3\n"


def test_a_job_leaves_alone_what_the_user_adds_where_nothing_watches(open_on_views, workspace):
    write(workspace / "node_modules/a/index.js", "1")
    box = open_on_views()
    _, run = start_shell(box)
    run("rm -r node_modules; mkdir -p node_modules/b")
    until(lambda: [path.name for path in workspace.glob("node_modules/*")] == ["b"])
    write(workspace / "node_modules/c/index.js", "2")
    run("touch again")
    box.close()
    assert (workspace / "node_modules/c/index.js").exists() and (workspace / "again").exists()


def test_a_job_is_stopped_when_a_hidden_file_appears(open_on_views, workspace):
    box = open_on_views()
    job = bash(box, "echo 1 >a; sleep 600 &", direct=True).job
    write(workspace / ".env", "A=1")
    until(lambda: not box.call("list_jobs", {}).data["jobs"][0]["running"])
    assert job and (workspace / "a").exists()


def stopped_with(box):
    """All that the results say until the only job has ended."""
    said = []
    until(lambda: said.append(box.call("list_jobs", {}).output) or "running" not in said[-1].partition(":")[0])
    return "".join(said)


def test_a_job_is_stopped_when_it_outgrows_its_view(open_on_views, workspace):
    box = open_on_views("limits: {view: 1MiB}")
    started = bash(box, "head -c 2M /dev/zero >large; sleep 600", background=True)
    assert "`limits.view`" in started.output + stopped_with(box)
    assert all(path.stat().st_size <= 1 << 20 for path in workspace.iterdir())  # Its first part may have been applied.


@pytest.mark.skipif(GUEST, reason="the view lies on a copy there, and the job goes on")
def test_a_job_is_stopped_when_it_can_no_longer_list_a_folder(open_on_views, workspace):
    write(workspace / "src/a", "1")
    box = open_on_views()
    start_shell(box)[1]("exec 5<src")
    on_host(workspace, "rm -r src; mkdir src; echo 2 >src/b")
    assert "removed and made again" in stopped_with(box) and os.listdir(workspace / "src") == ["b"]
