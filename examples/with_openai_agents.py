"""An agent of the OpenAI Agents SDK in the sandbox. The SDK's own interruptions ask for approval, with the diff."""

import asyncio

from agents import Agent, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
from offline import confirm, last_result, setting
from openai import AsyncOpenAI

from sandbox import AsyncSandbox
from sandbox.integrations.openai_agents import SandboxTools
from sandbox.integrations.scripted import ToolCall

SCRIPT = [
    ToolCall("bash", {"command": "echo 'Hello, world' > hello.txt"}),
    ToolCall("read_file", {"path": "hello.txt"}),
    last_result,
]


async def main(given):
    model = OpenAIChatCompletionsModel(given.model, AsyncOpenAI(base_url=given.url, api_key=given.key))
    async with AsyncSandbox(given.workspace) as box:
        tools = SandboxTools(box)
        agent = Agent("Coder", instructions=tools.instructions, tools=tools, model=model)
        result = await Runner.run(agent, given.task)
        while result.interruptions:
            state = result.to_state()
            for interruption in result.interruptions:
                if confirm(tools.describe(interruption)):
                    state.approve(interruption)
                else:
                    state.reject(interruption)
            result = await Runner.run(agent, state)
        print(result.final_output)


if __name__ == "__main__":
    set_tracing_disabled(True)
    with setting(__doc__, SCRIPT) as given:
        asyncio.run(main(given))
