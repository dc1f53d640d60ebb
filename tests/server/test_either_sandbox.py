"""The API behaves alike on this machine and on a server, with and without asyncio. Every test here runs on all four."""

import asyncio
import inspect
import threading
from pathlib import Path

import pytest

from sandbox import Answer, AsyncSandbox, Cancel, Choice, Sandbox, SandboxError, defer
from sandbox.approval import Approver, Pending
from sandbox.remote.boxes import AsyncRemoteSandbox, RemoteSandbox
from tests.server.serving import InThread
from tests.support import Person, bash, sleep_marker, sleepers, until, write


class Blocking:
    """An async sandbox, for a test that is written without `await`."""

    def __init__(self, box):
        self.awaited = box

    def __getattr__(self, name):
        found = getattr(self.awaited, name)
        return (
            (lambda *args, **more: asyncio.run(found(*args, **more))) if inspect.iscoroutinefunction(found) else found
        )


@pytest.fixture(params=["local", "remote", "remote-async", pytest.param("local-async", marks=pytest.mark.slow)])
def make(request, workspace, strict_policy):
    """Gives a sandbox with these files, and its folder. `make.answer` answers a pending call from elsewhere."""
    kind, opened = request.param, []

    def local(approver, files, policy):
        for name, text in files.items():
            write(workspace / name, text)
        policy = strict_policy if policy == "strict" else policy
        return (Sandbox if kind == "local" else AsyncSandbox)(workspace, policy, approver, "bubblewrap")

    def remote(approver, files, policy):
        box = request.getfixturevalue("create")(files, "admin", policy=policy, approver=approver)
        client = request.getfixturevalue("served").async_client("admin")
        return box if kind == "remote" else asyncio.run(client.open(box.id, approver=approver))

    def make(approver=None, files=None, policy="default"):
        opened.append(Blocking((local if kind.startswith("local") else remote)(approver, files or {}, policy)))
        here = kind.startswith("local")
        return opened[-1], workspace if here else request.getfixturevalue("served").folder_of(opened[-1])

    def answer(id, answer):
        if kind.startswith("local"):
            Pending(str(workspace)).answer(id, answer)
        else:
            request.getfixturevalue("served").client("approver").answer(id, answer)

    make.answer = answer
    yield make
    for box in opened:
        box.close()


@pytest.mark.parametrize(("local", "remote"), [(Sandbox, RemoteSandbox), (AsyncSandbox, AsyncRemoteSandbox)])
def test_a_remote_sandbox_has_every_method_with_the_same_parameters(local, remote):
    # Two serve hooks and the resident service, and one is the client's `create`. The others are attributes, or refuse.
    only_here = {"host_folder", "has_variables", "from_image", "workspace", "workdir", "tools", "register"}
    for name in {name for name in dir(local) if not name.startswith("_")} - only_here:
        ours, theirs = getattr(local, name), getattr(remote, name)
        assert inspect.iscoroutinefunction(ours) == inspect.iscoroutinefunction(theirs), name
        if callable(ours):
            expected = [each for each in inspect.signature(ours).parameters if each != "report"]
            assert list(inspect.signature(theirs).parameters) == expected, name


def test_reads_run_at_once_and_mistakes_are_results(make):
    box, _ = make(you := Person(False), {"a.txt": "hello\n", "sub/b.txt": "", ".env": "KEY=marker-3141592653\n"})
    result = bash(box, "cat a.txt | tr a-z A-Z; echo oops >&2; exit 3")
    assert (result.status, result.stdout, result.stderr, result.exit_code) == ("error", "HELLO\n", "oops\n", 3)
    assert (result.lane, result.verdict.action) == ("read", "allow")
    assert "hello" in box.call("read_file", '{"path": "a.txt"}').output
    for tool, args in (
        ("nothing", {}),
        ("bash", "{"),
        ("bash", [1]),
        ("bash", {"comand": "ls"}),
        ("bash", {"command": Path("ls")}),
    ):
        assert box.call(tool, args).status == "error"
    assert bash(box, "sudo ls").status == box.call("read_file", {"path": ".env"}).status == "denied"
    assert "marker" not in bash(box, "grep -r KEY .").output
    assert [box.check("bash", {"command": each}).action for each in ("ls", "touch x", "sudo x")] == [
        "allow",
        "preview",
        "deny",
    ]
    bash(box, "cd sub")
    assert box.cwd == f"{box.workspace}/sub"
    assert box.call("bash", {"command": "ls"}, cwd=".").stdout == "a.txt\nsub\n"
    assert (you.asked, box.backend, box.policy.limits.timeout) == ([], "bubblewrap", 60)


def test_bytes_that_are_not_text_arrive_whole(make, png=b"\x89PNG\r\n\x1a\n" + bytes(range(256))):
    box, folder = make(Person(True))
    (folder / "a.png").write_bytes(png)
    assert [image.data for image in box.call("read_file", {"path": "a.png"}).images] == [png]
    streamed = []
    box.call(
        "bash", {"command": r"printf 'a\xffé'"}, on_output=lambda _, text: streamed.append(text), exact_output=True
    )
    assert "".join(streamed).encode(errors="surrogateescape") == b"a\xff\xc3\xa9"
    assert [change.path for change in bash(box, r"touch $'caf\xe9'").changes] == ["caf\udce9"]


def test_an_approver_sees_the_diff_and_each_answer_counts(make):
    you = Person(Answer("no", "Use the staging branch"), True, Answer("once", paths=["b"]), Choice.ACCEPT_EDITS)
    box, folder = make(you, {"a.txt": "one\n"}, "strict")
    assert "Use the staging branch." in bash(box, "echo two > a.txt").output
    assert (folder / "a.txt").read_text() == "one\n"
    assert bash(box, "echo two > a.txt").applied
    assert "-one\n+two" in you.asked[1].changes[0].diff
    bash(box, "touch b c")
    assert sorted(path.name for path in folder.iterdir()) == ["a.txt", "b"]
    assert [bash(box, f"touch {name}").status for name in "de"] == ["ok", "ok"]
    assert "Use the package manager." in bash(box, "touch a.lock").output
    assert len(you.asked) == 4


def test_a_deferred_call_waits_for_its_answer_and_runs_once(make):
    box, folder = make(defer)
    waiting = bash(box, "date +%N | tee stamp")
    assert (waiting.status, box.resume(waiting.id).status, list(folder.iterdir())) == ("pending", "pending", [])
    resumed = InThread(lambda: box.resume(waiting.id, 60))
    make.answer(waiting.id, Answer("once"))
    assert resumed.outcome().applied
    assert (folder / "stamp").read_text() == waiting.stdout
    assert [box.resume(id).status for id in (waiting.id, "", "../x")] == ["error"] * 3


def test_a_prepared_call_does_nothing_until_it_is_finished(make):
    box, folder = make()
    first, second = (box.prepare("write_file", {"path": name, "content": "x"}) for name in "ab")
    assert ([change.path for change in first.request.changes], list(folder.iterdir())) == (["a"], [])
    assert (box.finish(first, Answer("once")).status, box.finish(second).status) == ("ok", "denied")
    assert [path.name for path in folder.iterdir()] == ["a"]


def test_a_batch_keeps_its_order_and_later_calls_see_approved_writes(make):
    box, _ = make(Person(True))
    calls = [("bash", {"command": f"echo {n}"}) for n in range(5)]
    calls += [("write_file", {"path": "a", "content": "new\n"}), ("nothing", None), ("bash", {"command": "cat a"})]
    results = box.call_many(calls)
    assert [result.stdout for result in results] == ["0\n", "1\n", "2\n", "3\n", "4\n", "", "", "new\n"]
    assert (results[6].status, box.call_many([])) == ("error", [])


def test_a_batchs_questions_are_put_together(make):
    class AllAtOnce(Approver):
        channel = "test"

        def ask(self, requests, cancel):
            asked.append(len(requests))
            return [Answer("once"), Answer("no")]

    asked, (box, folder) = [], make(AllAtOnce())
    box.call_many([("write_file", {"path": name, "content": ""}) for name in "ab"])
    assert (asked, [path.name for path in folder.iterdir()]) == ([2], ["a"])


def test_output_comes_while_the_command_runs_and_cancelling_stops_it(make):
    box, _ = make()
    marker, cancel, started = sleep_marker(), Cancel(), threading.Event()
    args = {"command": f"echo started; sleep {marker}", "timeout": 170}
    call = InThread(lambda: box.call("bash", args, cancel=cancel, on_output=lambda *_: started.set()))
    assert started.wait(60)
    until(lambda: sleepers(marker))
    cancel.cancel()
    assert (call.outcome().ending, call.outcome().stdout) == ("cancelled", "started\n")
    until(lambda: not sleepers(marker))
    assert box.call("bash", args, cancel=cancel).status != "ok"


def test_history_diff_rewind_and_undo(make):
    box, folder = make(files={"a.txt": "one\n"}, policy="accept-edits")
    mark = box.checkpoint("before")
    edits = [bash(box, command) for command in ("echo two > a.txt", "touch b")]
    assert [(change.path, change.kind) for change in box.diff(mark.id)] == [("a.txt", "modified"), ("b", "created")]
    assert [entry.id for entry in box.history()][-3:] == [mark.id, edits[0].id, edits[1].id]
    assert "a.txt" in box.call("changes", {"action": "list"}).output
    assert box.rewind(mark.id).status == "ok"
    assert [(path.name, path.read_text()) for path in folder.iterdir()] == [("a.txt", "one\n")]
    assert box.undo().status == "ok"
    assert (folder / "a.txt").read_text() == "two\n"
    with pytest.raises(SandboxError):
        box.diff("never")


@pytest.mark.parametrize("make", ["local", "remote"], indirect=True)
def test_following_a_job_gives_its_bytes_and_its_exit_code(make):
    box, written = make(policy="evaluation")[0], []
    started = bash(box, r"until [ -e go ]; do sleep 0.02; done; printf 'a\xff'; exit 4", background=True)
    bash(box, "touch go")
    assert (box.follow(started.job, written.append, Cancel()), b"".join(written)) == (4, b"a\xff")


@pytest.mark.parametrize("make", ["local-async", "remote-async"], indirect=True)
def test_an_async_approver_runs_on_the_callers_loop_and_cancelling_the_task_stops_the_command(make):
    marker, threads = sleep_marker(), []

    async def approve(request):
        threads.append(threading.get_ident())
        return True

    async def main():
        call = asyncio.create_task(box.call("bash", {"command": f"sleep {marker}", "direct": True, "timeout": 170}))
        await asyncio.to_thread(until, lambda: sleepers(marker))
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call

    box = make(approve)[0].awaited
    asyncio.run(main())
    until(lambda: not sleepers(marker))
    assert threads == [threading.get_ident()]


def test_each_shell_has_its_variables_and_a_terminal_takes_input(make):
    box, _ = make(policy="evaluation")

    def seen(**options):
        return box.call("bash", {"command": "echo $A"}, **options).stdout

    bash(box, "export A=1")
    box.call("bash", {"command": "export A=2"}, shell="other")
    assert [seen(), seen(shell="other"), seen(shell=None), seen(cwd=".")] == ["1\n", "2\n", "\n", "\n"]
    job = bash(box, "read -r n; echo $((n * 7)) > answer", background=True, tty=True).job
    assert box.call("job_input", {"job": job, "text": "6\n"}).status == "ok"
    until(lambda: bash(box, "cat answer").stdout == "42\n")


def test_closing_ends_jobs_and_keeps_files(make):
    box, folder = make(files={"a": ""}, policy="evaluation")
    marker = sleep_marker()
    started = bash(box, f"sleep {marker}", background=True)
    assert [(job.id, job.running) for job in box.jobs] == [(started.job, True)]
    until(lambda: sleepers(marker))
    box.close()
    assert (sleepers(marker), (folder / "a").exists()) == ([], True)
    with pytest.raises(SandboxError, match="closed"):
        bash(box, "true")
