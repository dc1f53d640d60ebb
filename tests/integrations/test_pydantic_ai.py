import base64
import json

import pytest
from pydantic_ai import Agent, DeferredToolRequests, ModelMessagesTypeAdapter, ToolApproved, ToolDenied
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from sandbox import AsyncSandbox
from sandbox.approval import Pending, PendingError
from sandbox.integrations.pydantic_ai import SandboxToolset
from sandbox.integrations.scripted import ToolCall
from sandbox.places import workspace_state_dir

pytestmark = pytest.mark.anyio

WRITE = ToolCall("bash", {"command": "echo $RANDOM$RANDOM > a.txt"}, id="one")


class Harness:
    def __init__(self, workspace, model):
        self.model, self.box = model, AsyncSandbox(workspace, backend="bubblewrap")
        self.toolset = SandboxToolset(self.box)
        chat = OpenAIChatModel("scripted", provider=OpenAIProvider(base_url=model.openai_url, api_key="none"))
        self.agent = Agent(chat, toolsets=[self.toolset], output_type=[str, DeferredToolRequests])

    async def start(self, *script, **options):
        self.model.script.extend([*script, "Done."])
        return await self.agent.run("Go.", **options)

    async def answer(self, paused, answer):
        history = ModelMessagesTypeAdapter.validate_json(paused.all_messages_json())
        results = paused.output.build_results(approvals={"one": answer})
        return await self.agent.run(message_history=history, deferred_tool_results=results)


async def test_reads_failures_and_previews_that_change_nothing_never_stop_the_run(harness, workspace, audit_entries):
    commands = ["python3 -c 'print(6 * 7)'", "sudo true", "exit 3", "exit 4", "exit 5"]
    result = await harness.start(*(ToolCall("bash", {"command": command}) for command in commands))
    assert result.output == "Done."
    previewed, denied, *failed = harness.model.results
    assert previewed == "42\n" and "Denied by the policy" in denied and "exit code 5" in failed[-1]
    assert [entry.via for entry in audit_entries(workspace)] == ["pydantic-ai"] * 5


async def test_a_saved_run_applies_exactly_the_diff_that_was_shown_in_another_sandbox(
    harness, workspace, audit_entries
):
    paused = await harness.start(WRITE)
    shown = harness.toolset.request("one").changes[0].diff.splitlines()[-1]
    assert shown in paused.output.metadata["one"]["prompt"]
    assert not (workspace / "a.txt").exists()
    await harness.box.close()

    later = Harness(workspace, harness.model)
    async with later.box:
        assert (await later.answer(paused, True)).output == "Done."
    assert f"+{(workspace / 'a.txt').read_text()}" == f"{shown}\n"
    [entry] = audit_entries(workspace)
    assert (entry.status, entry.applied, entry.approval_channel) == ("ok", True, "pydantic-ai")


@pytest.mark.parametrize("inline", [False, True])
async def test_a_denial_drops_the_changes_and_is_recorded(harness, workspace, audit_entries, inline):
    no = ToolDenied("Not there.")
    if inline:
        handler = HandleDeferredToolCalls(lambda _, asked: asked.build_results(approvals={"one": no}))
        await harness.start(WRITE, capabilities=[handler])
    else:
        await harness.answer(await harness.start(WRITE), no)
    [entry] = audit_entries(workspace)
    assert (entry.status, entry.approvals[0]["message"]) == ("denied", "Not there.")
    assert not (workspace / "a.txt").exists() and Pending(str(workspace)).all() == []


async def test_changed_arguments_are_judged_again(harness, workspace, audit_entries):
    await harness.answer(await harness.start(WRITE), ToolApproved(override_args={"command": "sudo touch b.txt"}))
    assert "Denied by the policy" in harness.model.results[0]
    assert [entry.status for entry in audit_entries(workspace)] == ["denied", "denied"]
    assert list(workspace.iterdir()) == []


async def test_changed_arguments_that_write_are_asked_about_with_their_own_diff(harness, workspace):
    override = ToolApproved(override_args={"command": "echo other > b.txt"})
    again = await harness.answer(await harness.start(WRITE), override)
    assert "+other" in again.output.metadata["one"]["prompt"] and list(workspace.iterdir()) == []
    await harness.answer(again, override)
    assert [path.name for path in workspace.iterdir()] == ["b.txt"]


async def test_an_image_reaches_the_model(harness, workspace, png):
    (workspace / "dot.png").write_bytes(png)
    await harness.start(ToolCall("read_file", {"path": "dot.png"}))
    assert f"data:image/png;base64,{base64.b64encode(png).decode()}" in json.dumps(harness.model.requests[-1])


async def test_a_file_that_a_crash_left_empty_stops_no_later_run(harness, workspace):
    await harness.start(WRITE)
    [link] = workspace_state_dir(str(workspace)).glob("deferred/*/*.json")
    link.write_text("")
    assert (await harness.start()).output == "Done."


async def test_what_version_1_stored_still_opens_and_a_newer_version_is_refused(harness, workspace):
    request = (await harness.start(WRITE)).output.metadata["one"]["request"]
    link = workspace_state_dir(str(workspace)) / "deferred/pydantic-ai/596c9c01a0c84f8b03b774cb6d44921f.json"
    assert link.exists()
    link.write_text(f'{{"version": 1, "call": "one", "request": "{request}"}}')
    assert harness.toolset.request("one").id == request
    link.write_text('{"version": 2}')
    with pytest.raises(PendingError, match="newer release"):
        harness.toolset.request("one")
