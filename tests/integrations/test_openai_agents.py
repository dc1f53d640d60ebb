import base64

import pytest
from agents import Agent, OpenAIResponsesModel, RunConfig, Runner, RunState
from openai import AsyncOpenAI

from sandbox import AsyncSandbox, Sandbox, SetupError
from sandbox.approval import Answer, Pending
from sandbox.integrations.openai_agents import SandboxTools
from sandbox.integrations.scripted import ToolCall

pytestmark = pytest.mark.anyio

WRITE = ToolCall("bash", {"command": "echo $RANDOM$RANDOM > a.txt", "timeout": None})  # Strict mode sends nulls.


class Harness:
    def __init__(self, workspace, model):
        self.model, self.box = model, AsyncSandbox(workspace, backend="bubblewrap")
        self.tools = SandboxTools(self.box)
        client = AsyncOpenAI(base_url=model.openai_url, api_key="none")
        self.agent = Agent("Coder", tools=self.tools, model=OpenAIResponsesModel("scripted", client))

    async def start(self, *script):
        self.model.script.extend([*script, "Done."])
        return await self.run("Go.")

    async def run(self, given):
        return await Runner.run(self.agent, given, run_config=RunConfig(tracing_disabled=True))


async def test_reads_denials_and_previews_that_change_nothing_interrupt_nobody(harness, workspace, audit_entries):
    result = await harness.start(
        ToolCall("bash", {"command": "echo read"}),
        ToolCall("bash", {"command": "python3 -c 'print(6 * 7)'"}),
        ToolCall("bash", {"command": "sudo true"}),
        ToolCall("bash", {"comand": "true"}),
    )
    assert result.final_output == "Done."
    read, previewed, denied, wrong = harness.model.results
    assert (read, previewed) == ("read\n", "42\n")
    assert denied.startswith("[denied]") and "Did you mean command?" in wrong
    assert [(entry.status, entry.via) for entry in audit_entries(workspace)] == [
        (status, "openai-agents") for status in ("ok", "ok", "denied", "error")
    ]


async def test_a_saved_run_applies_exactly_the_diff_that_was_shown_in_another_sandbox(
    harness, workspace, audit_entries
):
    paused = await harness.start(WRITE)
    shown = harness.tools.request(paused.interruptions[0]).changes[0].diff.splitlines()[-1]
    assert shown in harness.tools.describe(paused.interruptions[0])
    assert not (workspace / "a.txt").exists()
    await harness.box.close()

    later = Harness(workspace, harness.model)
    async with later.box:
        state = await RunState.from_string(later.agent, paused.to_state().to_string())
        state.approve(state.get_interruptions()[0])
        assert (await later.run(state)).final_output == "Done."
    assert f"+{(workspace / 'a.txt').read_text()}" == f"{shown}\n"
    [entry] = audit_entries(workspace)
    assert (entry.status, entry.applied, entry.approval_channel) == ("ok", True, "openai-agents")


@pytest.mark.parametrize("approved_elsewhere", [False, True])
async def test_a_rejection_drops_the_changes_and_is_recorded(harness, workspace, audit_entries, approved_elsewhere):
    paused = await harness.start(WRITE)
    pending, state = Pending(str(workspace)), paused.to_state()
    if approved_elsewhere:
        pending.answer(harness.tools.request(paused.interruptions[0]).id, Answer("once"))
    state.reject(paused.interruptions[0], rejection_message="Not there.")
    await harness.run(state)
    [entry] = audit_entries(workspace)
    assert (entry.status, entry.approvals[0]["message"]) == ("denied", "Not there.")
    assert harness.model.results == ["Not there."]
    assert not (workspace / "a.txt").exists() and pending.entry(entry.id) is None


async def test_each_call_of_a_turn_gets_its_own_answer(harness, workspace):
    paused = await harness.start([ToolCall("write_file", {"path": name, "content": name}) for name in "abc"])
    state = paused.to_state()
    state.approve(paused.interruptions[0])
    state.reject(paused.interruptions[1])
    paused = await harness.run(state)
    [left] = paused.interruptions
    assert harness.tools.request(left).args["path"] == "c"
    state = paused.to_state()
    state.approve(left)
    await harness.run(state)
    assert sorted(path.name for path in workspace.iterdir()) == ["a", "c"]


async def test_always_approve_covers_later_calls_of_that_tool_but_never_a_denial(harness, workspace):
    later = [ToolCall("bash", {"command": command}) for command in ("touch b.txt", "sudo touch c.txt")]
    paused = await harness.start(WRITE, *later)
    state = paused.to_state()
    state.approve(paused.interruptions[0], always_approve=True)
    assert (await harness.run(state)).final_output == "Done."
    assert sorted(path.name for path in workspace.iterdir()) == ["a.txt", "b.txt"]


async def test_an_approval_whose_request_is_gone_changes_nothing(harness, workspace):
    paused = await harness.start(WRITE)
    Pending(str(workspace)).withdraw(harness.tools.request(paused.interruptions[0]).id)
    state = paused.to_state()
    state.approve(paused.interruptions[0])
    await harness.run(state)
    assert harness.model.results[0].startswith("[denied]") and not (workspace / "a.txt").exists()


async def test_an_image_reaches_the_model(harness, workspace, png):
    (workspace / "dot.png").write_bytes(png)
    await harness.start(ToolCall("read_file", {"path": "dot.png"}))
    image = harness.model.requests[-1]["input"][-1]["output"][1]
    assert image["image_url"] == f"data:image/png;base64,{base64.b64encode(png).decode()}"


def test_a_sync_sandbox_is_refused_by_name(workspace):
    with Sandbox(workspace) as box, pytest.raises(SetupError, match="take an AsyncSandbox"):
        SandboxTools(box)
