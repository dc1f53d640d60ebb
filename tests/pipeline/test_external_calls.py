"""An agent's own tools, through the API alone."""

from sandbox.external import (
    ExternalCall,
    ExternalEdit,
    ExternalOther,
    ExternalRead,
    ExternalReport,
    ExternalSearch,
    FileEdit,
)
from sandbox.model import Status

DONE = ExternalReport(Status.OK, "done")


def writing(path):
    return ExternalCall("write_file", ExternalEdit((FileEdit.writing(str(path), "two\n"),)))


def test_a_file_in_tmp_goes_out_when_the_call_is_handed_over_and_comes_back_when_it_finishes(open_box, scratch):
    box = open_box()
    box.call("bash", {"command": f"echo one > {scratch}"})
    call = box.prepare(writing(scratch))
    assert not scratch.exists()
    assert call.hand_over() is None
    assert scratch.read_text() == "one\n"
    scratch.write_text("two\n")
    result = box.finish(call, report=DONE)
    assert (result.status, result.output, result.fault) == ("ok", "done", False)
    assert box.call("bash", {"command": f"cat {scratch}"}).stdout == "two\n"


def test_nothing_goes_out_for_a_call_that_is_denied(open_box, scratch):
    box = open_box(rules="deny: [{tool: write_file}]")
    box.call("bash", {"command": f"echo one > {scratch}"})
    assert box.prepare(writing(scratch)).hand_over().status == "denied"
    assert not scratch.exists()


def test_the_report_stands_if_a_file_cannot_come_back(open_box, scratch):
    box = open_box()
    call = box.prepare(writing(scratch))
    call.hand_over()
    scratch.write_text("two\n")
    box.call("bash", {"command": f"mkdir {scratch}"})
    result = box.finish(call, report=DONE)
    assert (result.status, result.fault, "is a folder" in result.notes[0]) == ("ok", True, True)


def test_an_obstacle_is_given_alone_and_a_rule_is_named(open_box):
    box = open_box(rules="deny: [{tool: Banned}]")

    def refusal(name):
        return box.prepare(ExternalCall(name, ExternalOther(obstacle="It is a shell."))).hand_over().output

    assert refusal("Shell") == "It is a shell."
    assert refusal("Banned").startswith("Denied by the policy.")


def test_the_instructions_hold_a_tool_to_what_was_judged(open_box, workspace):
    (workspace / ".env").write_text("a\n")
    box = open_box()

    def instructions(use, **more):
        call = box.prepare(ExternalCall("read_file", use, **more), {"glob": "*"})
        assert call.hand_over() is None
        box.finish(call, report=DONE)
        return call.instructions

    search = instructions(ExternalSearch(((".", "*"),), contents=True, pin="path", exclude="glob"))
    assert search.arguments == {"path": str(workspace), "glob": "* !**/.env"}
    assert (".env" in search.note.text, search.agent_decides) == (True, False)
    assert instructions(ExternalRead("/var/plans/a.md"), agent_owns=lambda path, writing: True).agent_decides
    assert instructions(ExternalOther()).agent_decides
