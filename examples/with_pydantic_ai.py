"""A pydantic-ai agent in the sandbox. Its own deferred tool requests ask for approval, with the diff."""

import asyncio

from offline import confirm, last_result, setting
from pydantic_ai import Agent, DeferredToolRequests
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from sandbox import AsyncSandbox
from sandbox.integrations.pydantic_ai import SandboxToolset
from sandbox.integrations.scripted import ToolCall

SCRIPT = [
    ToolCall("bash", {"command": "echo 'Hello, world' > hello.txt"}),
    ToolCall("read_file", {"path": "hello.txt"}),
    last_result,
]


async def main(given):
    model = OpenAIChatModel(given.model, provider=OpenAIProvider(base_url=given.url, api_key=given.key))
    async with AsyncSandbox(given.workspace) as box:
        agent = Agent(model, toolsets=[SandboxToolset(box)], output_type=[str, DeferredToolRequests])
        result = await agent.run(given.task)
        while isinstance(asked := result.output, DeferredToolRequests):
            answers = {call_id: confirm(about["prompt"]) for call_id, about in asked.metadata.items()}
            results = asked.build_results(approvals=answers)
            result = await agent.run(message_history=result.all_messages(), deferred_tool_results=results)
        print(result.output)


if __name__ == "__main__":
    with setting(__doc__, SCRIPT) as given:
        asyncio.run(main(given))
