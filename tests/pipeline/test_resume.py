import asyncio

import pytest

from sandbox import Answer, AsyncSandbox, defer
from sandbox.approval import Pending
from sandbox.model import Access, Action, Call, Effect, Verdict
from sandbox.pipeline.decide import Decision
from sandbox.policy import Intent
from sandbox.tools.registry import Registry, validate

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


@pytest.mark.parametrize(
    ("args", "intent", "details", "stored"),
    [
        ({"command": "git push"}, Intent("bash", Effect.UNKNOWN, "git push", "/w"), (), "64aa9af51e6c5f98"),
        (
            {"path": "a", "content": "x"},
            Intent("write_file", Effect.MUTATING, edits=("/w/a",)),
            (None, b"x"),
            "0da65ed0deac684c",
        ),
        ({"path": "a"}, Intent("read_file", Effect.READ_ONLY, reads=("/w/a",)), (), "9d166e2c5a73c757"),
        (
            {"path": "a", "old_string": "b", "new_string": "c"},
            Intent("edit_file", Effect.MUTATING, edits=("/w/a",)),
            (),
            "4f1e28bd2293f2a7",
        ),
    ],
)
def test_a_request_that_was_stored_in_format_1_still_fits_its_call(args, intent, details, stored):
    tool = Registry()[intent.tool]
    verdict = Verdict(Effect.MUTATING, Action.ASK, "", access=Access(network=True), hosts=("example.com",))
    decision = Decision(Call("1", tool.name, args, "/w"), tool, validate(tool, args), None, None, intent, verdict)
    assert decision.binding(*details).startswith(stored)


@pytest.mark.parametrize(("given", "status"), [(Answer("once"), "ok"), (Answer("no"), "denied"), (None, "denied")])
def test_a_prepared_call_changes_nothing_until_it_is_finished_with_a_yes(open_box, workspace, call, given, status):
    box = open_box()
    prepared = box.prepare(*call)
    assert (prepared.request.tool, list(workspace.iterdir())) == (call[0], [])
    result = box.finish(prepared, given)
    assert (result.status, (workspace / "a.txt").exists()) == (status, status == "ok")
    assert box.finish(prepared, Answer("once")) is result
    assert (workspace / "a.txt").exists() == (status == "ok")


def test_a_call_that_needs_no_answer_has_no_request_and_yields_to_a_later_deny_rule(open_box, tmp_path):
    box = open_box(rules="deny: []\n")
    first, second = (box.prepare("bash", {"command": "date"}) for _ in range(2))
    assert (first.request, box.finish(first).status) == (None, "ok")
    (tmp_path / "policy-0.yaml").write_text("deny: [{bash: date}]\n")
    assert box.finish(second).status == "denied"


def test_an_async_sandbox_prepares_and_finishes_too(workspace, call):
    async def main():
        async with AsyncSandbox(workspace, backend="bubblewrap") as box:
            return await box.finish(await box.prepare(*call), Answer("once"))

    assert (asyncio.run(main()).status, (workspace / "a.txt").read_text()) == ("ok", "new\n")
