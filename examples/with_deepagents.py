"""A deep agent in the sandbox. The sandbox's approver asks, with the diff."""

from deepagents import create_deep_agent
from langchain_openai import ChatOpenAI
from offline import confirm, last_result, setting

from sandbox import Sandbox
from sandbox.approval import render
from sandbox.integrations.deepagents import SandboxBackend
from sandbox.integrations.scripted import ToolCall

SCRIPT = [
    ToolCall("execute", {"command": "echo 'Hello, world' > hello.txt"}),
    ToolCall("read_file", {"file_path": "hello.txt"}),
    last_result,
]


def main(given):
    model = ChatOpenAI(model=given.model, base_url=given.url, api_key=given.key)
    with Sandbox(given.workspace, approver=lambda request: confirm(render(request))) as box:
        backend = SandboxBackend(box)
        agent = create_deep_agent(model, backend=backend, system_prompt=backend.system_prompt)
        print(agent.invoke({"messages": [("user", given.task)]})["messages"][-1].text)


if __name__ == "__main__":
    with setting(__doc__, SCRIPT) as given:
        main(given)
