import pytest

from sandbox import Answer, defer
from sandbox.approval import Pending

CALLS = {
    "preview": ("bash", {"command": "echo new > a.txt"}),
    "direct": ("bash", {"command": "echo new > a.txt", "direct": True}),
    "edit": ("write_file", {"path": "a.txt", "content": "new\n"}),
}


@pytest.fixture(params=CALLS)
def call(request):
    return CALLS[request.param]


def answer(workspace, result, choice):
    Pending(str(workspace)).answer(result.id, Answer(choice))


def test_a_deferred_call_is_resumed_once_by_any_sandbox(open_box, workspace, call):
    first = open_box(defer)
    pending = first.call(*call)
    assert (pending.status, list(workspace.iterdir())) == ("pending", [])
    assert f"sandbox approve {pending.id}" in pending.output
    assert first.resume(pending.id).status == "pending"
    first.close()

    answer(workspace, pending, "once")
    second = open_box()
    done = second.resume(pending.id)
    assert (done.status, done.id) == ("ok", pending.id)
    assert (workspace / "a.txt").read_text() == "new\n"
    assert second.resume(pending.id).status == "error"


def test_a_rejected_call_changes_nothing(open_box, workspace, call):
    box = open_box(defer)
    pending = box.call(*call)
    answer(workspace, pending, "no")
    assert (box.resume(pending.id).status, list(workspace.iterdir())) == ("denied", [])


def test_a_deny_added_meanwhile_beats_the_approval(open_box, workspace, call):
    pending = open_box(defer).call(*call)
    answer(workspace, pending, "once")
    result = open_box(rules="deny:\n  - edit: a.txt\n").resume(pending.id)
    assert (result.status, list(workspace.iterdir())) == ("denied", [])


@pytest.mark.parametrize("kind", ["preview", "edit"])
def test_work_done_on_the_host_meanwhile_is_not_overwritten(open_box, workspace, kind):
    box = open_box(defer)
    pending = box.call(*CALLS[kind])
    (workspace / "a.txt").write_text("mine\n")
    answer(workspace, pending, "once")
    assert not box.resume(pending.id).applied
    assert (workspace / "a.txt").read_text() == "mine\n"


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize(("how", "ends_in"), [("alone", "a"), ("in a batch", "."), ("overtaken", "b")])
def test_a_resumed_call_moves_the_working_directory_as_it_would_have_at_once(open_box, workspace, direct, how, ends_in):
    for name in "ab":
        (workspace / name).mkdir()
    box, call = open_box(defer), ("bash", {"command": "cd a && touch new", "direct": direct})
    pending = box.call_many([call])[0] if how == "in a batch" else box.call(*call)
    if how == "overtaken":
        box.call("bash", {"command": "cd b"})
    answer(workspace, pending, "once")
    assert box.resume(pending.id).status == "ok"
    assert (box.cwd, (workspace / "a/new").exists()) == (str(workspace / ends_in), True)
