import threading
from concurrent.futures import ThreadPoolExecutor

from sandbox import Answer, tool
from sandbox.approval import Approver
from sandbox.policy import Policy
from tests.support import Person


def bash(command, **args):
    return ("bash", {"command": command, **args})


class Together(Approver):
    channel = "test"

    def __init__(self, refuse=()):
        self.prompts, self.refuse = [], refuse

    def ask(self, requests, cancel):
        names = [request.args.get("path") or request.args["command"] for request in requests]
        self.prompts.append(names)
        return [Answer("no" if name in self.refuse else "once") for name in names]


def test_reads_run_side_by_side(open_box):
    everyone = threading.Barrier(16)

    @tool(read_only=True)
    def meet(n: int):
        everyone.wait(30)
        return n

    results = open_box(tools=[meet]).call_many([("meet", {"n": n}) for n in range(16)])
    assert [result.output for result in results] == [str(n) for n in range(16)]


def test_a_read_sees_the_writes_before_it_and_one_failure_sinks_nothing(open_box, backend):
    calls = [
        bash("cat a.txt"),
        ("write_file", {"path": "a.txt", "content": "one\n"}),
        bash("cat a.txt"),
        ("no_such_tool", {}),
        bash("sudo ls"),
        bash("echo two >> a.txt"),
        bash("cat a.txt"),
    ]
    results = open_box(Person(True), backend=backend).call_many(calls)
    assert [result.status for result in results] == ["error", "ok", "ok", "error", "denied", "ok", "ok"]
    assert (results[2].output, results[6].output) == ("one\n", "one\ntwo\n")


def test_a_read_waits_for_an_earlier_write_to_scratch(open_box):
    results = open_box().call_many([bash("sleep 0.3; echo late > /tmp/note"), bash("cat /tmp/note")])
    assert results[1].output == "late\n"


def test_a_batch_does_not_move_the_directory(open_box, workspace):
    (workspace / "sub").mkdir()
    box = open_box()
    assert box.call_many([bash("cd sub"), bash("pwd")])[1].stdout == f"{workspace}\n"
    assert box.cwd == str(workspace)


def test_questions_that_are_known_beforehand_are_put_together(open_box, workspace):
    you = Together(refuse=["b"])
    writes = [("write_file", {"path": name, "content": name}) for name in "abc"]
    results = open_box(you).call_many([writes[0], bash("ls"), *writes[1:], bash("touch d", direct=True)])
    assert you.prompts == [["a", "b", "c", "touch d"]]
    assert [result.status for result in results] == ["ok", "ok", "denied", "ok", "ok"]
    assert results[1].output == "a\n"
    assert sorted(path.name for path in workspace.iterdir()) == ["a", "c", "d"]


def test_an_edit_is_not_drafted_before_the_calls_that_it_builds_on(open_box, workspace):
    you = Together()
    results = open_box(you).call_many(
        [
            bash("echo red green > a", direct=True),
            ("edit_file", {"path": "a", "old_string": "red", "new_string": "RED"}),
            ("edit_file", {"path": "a", "old_string": "RED green", "new_string": "RED GREEN"}),
        ]
    )
    assert [result.status for result in results] == ["ok"] * 3
    assert (workspace / "a").read_text() == "RED GREEN\n"


def test_many_separate_questions_do_not_judge_the_later_calls_over_and_over(open_box, workspace, monkeypatch):
    judged, judge = [], Policy.judge
    monkeypatch.setattr(Policy, "judge", lambda *args: judged.append(args) or judge(*args))
    (workspace / "a").write_text("<0>")
    you = Together()
    edits = [("edit_file", {"path": "a", "old_string": f"<{n}>", "new_string": f"<{n + 1}>"}) for n in range(30)]
    open_box(you).call_many(edits)
    assert ((workspace / "a").read_text(), len(you.prompts)) == ("<30>", 30)
    assert len(judged) <= 3 * len(edits)


def test_edits_of_one_file_from_many_threads_all_land(open_box, workspace):
    (workspace / "a").write_text("".join(f"<{n}>\n" for n in range(12)))
    box = open_box(Person(True))

    def edit(n):
        return box.call("edit_file", {"path": "a", "old_string": f"<{n}>", "new_string": f"[{n}]"}).status

    with ThreadPoolExecutor(12) as threads:
        assert set(threads.map(edit, range(12))) == {"ok"}
    assert (workspace / "a").read_text() == "".join(f"[{n}]\n" for n in range(12))


def test_an_open_prompt_holds_up_no_other_call(open_box):
    def look_around(request):
        with ThreadPoolExecutor(1) as thread:
            others = thread.submit(box.call_many, [bash("ls"), bash("python3 -c 'print(1)'")]).result(60)
        return [result.stdout for result in others] == ["", "1\n"]

    box = open_box(Person(look_around))
    assert box.call(*bash("touch x")).applied
