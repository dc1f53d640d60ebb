"""The adapters for model APIs and frameworks take a remote sandbox."""

import pytest

from sandbox.integrations.scripted import ScriptedModel, ToolCall
from tests.support import Person

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "true")


async def test_a_models_calls_are_answered_with_and_without_asyncio(served, create):
    from sandbox.integrations.anthropic import AnthropicMessages

    box = create({"a.txt": "one\n"})
    calls = [{"type": "tool_use", "id": c, "name": "bash", "input": {"command": c}} for c in ("cat a.txt", "touch b")]
    awaited = await AnthropicMessages(await served.async_client().open(box.id)).run(calls)
    for replies in (AnthropicMessages(box).run(calls), awaited):
        assert [(result.status, result.stdout) for result in replies.results] == [("ok", "one\n"), ("pending", "")]
    assert {call["via"] for call in served.client().audit(sandbox=box.id)} == {"http:anthropic"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("token", "approver_says", "framework_says", "written"),
    [
        ("admin", None, True, True),
        ("agent", None, True, False),
        ("agent", True, True, True),
        ("agent", True, False, False),
    ],
)
async def test_a_frameworks_yes_counts_only_with_the_right_to_approve(
    served, create, token, approver_says, framework_says, written
):
    from pydantic_ai import Agent, DeferredToolRequests
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from sandbox.integrations.pydantic_ai import SandboxToolset

    box = await served.async_client(token).open(create().id)
    with ScriptedModel([ToolCall("bash", {"command": "touch made"}, id="one"), "Done."]) as model:
        chat = OpenAIChatModel("scripted", provider=OpenAIProvider(base_url=model.openai_url, api_key="none"))
        agent = Agent(chat, toolsets=[toolset := SandboxToolset(box)], output_type=[str, DeferredToolRequests])
        paused = await agent.run("Go.")
        request = toolset.request("one")
        assert [change.path for change in request.changes] == ["made"]
        if approver_says:
            served.client("approver").answer(request.id, approver_says)
        results = paused.output.build_results(approvals={"one": framework_says})
        await agent.run(message_history=paused.all_messages(), deferred_tool_results=results)
    assert (await box.call("bash", {"command": "ls"})).stdout == ("made\n" if written else "")


@pytest.mark.slow
async def test_the_openai_agents_sdk_interrupts_and_goes_on(served, create):
    from agents import Agent, OpenAIChatCompletionsModel, Runner
    from openai import AsyncOpenAI

    from sandbox.integrations.openai_agents import SandboxTools

    box = await served.async_client("admin").open(create().id)
    with ScriptedModel([ToolCall("bash", {"command": "echo hi > made"}), "Done."]) as model:
        chat = OpenAIChatCompletionsModel("scripted", AsyncOpenAI(base_url=model.openai_url, api_key="none"))
        agent = Agent("coder", model=chat, tools=SandboxTools(box))
        paused = await Runner.run(agent, "Go.")
        state = paused.to_state()
        state.approve(*paused.interruptions)
        assert (await Runner.run(agent, state)).final_output == "Done."
    assert await box.download("made") == b"hi\n"


@pytest.mark.slow
def test_deep_agents_works_on_the_servers_files(create):
    from sandbox.integrations.deepagents import SandboxBackend

    backend = SandboxBackend(create({"src/a.py": "x = 1\n"}, "admin", approver=Person(True)))
    assert backend.edit("src/a.py", "1", "2").error is None
    assert backend.execute("cat src/a.py", timeout=0).output == "x = 2\n"
    assert len(backend.grep("x = 2").matches) == len(backend.glob("**/*.py").matches) == 1
    assert backend.download_files([f"{backend.box.workspace}/src/a.py"])[0].content == b"x = 2\n"
