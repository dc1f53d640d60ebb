"""A complete agent behind the sandbox, with two tools of its own. It needs `pip install openai`.

Offline, with a scripted model, in a scratch folder:
    python examples/agent.py
With a real model, in this folder. It reads OPENAI_API_KEY:
    python examples/agent.py --model MODEL 'Fix the tests'
    python examples/agent.py --model MODEL --base-url http://localhost:8000/v1 'Fix the tests'
"""

import argparse
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from openai import OpenAI, OpenAIError

from sandbox import Sandbox, SandboxError, Terminal, ToolError, tool
from sandbox.approval import render, yes
from sandbox.integrations.openai import OpenAIChat
from sandbox.integrations.scripted import ScriptedModel, ToolCall
from sandbox.text import visible

MOST_TURNS = 50
CELSIUS = {"lisbon": 21, "oslo": 4, "tokyo": 13}


@tool(read_only=True)
def get_weather(city: str) -> dict[str, object]:
    """The temperature in a city. This is a stub: its figures are made up.

    Args:
        city: Such as Oslo.
    """
    if city.lower() not in CELSIUS:
        raise ToolError(f"There is no station in {city}. Try one of: {', '.join(map(str.title, CELSIUS))}.")
    return {"city": city, "celsius": CELSIUS[city.lower()]}


@tool(read_only=True)
def calculator(operation: Literal["add", "subtract", "multiply", "divide"], a: float, b: float) -> float:
    """Do one step of arithmetic on a and b."""
    if operation == "divide":
        if b == 0:
            raise ToolError("b is 0, and nothing can be divided by it.")
        return a / b
    return {"add": a + b, "subtract": a - b, "multiply": a * b}[operation]


def work(client: OpenAI, model: str, box: Sandbox, task: str) -> str:
    api = OpenAIChat(box)
    messages = [{"role": "system", "content": api.system_prompt}, {"role": "user", "content": task}]
    for _ in range(MOST_TURNS):
        response = client.chat.completions.create(model=model, messages=messages, tools=api.tools)
        message, replies = response.choices[0].message, api.run(response)
        if not replies:
            return message.content or message.refusal or ""
        messages += [message, *replies]
        for call, result in zip(message.tool_calls, replies.results, strict=True):
            line = f"{call.function.name} {call.function.arguments[:100]} -> {result.status}: {result.output[:100]}"
            print(visible(line, one_line=True))
    raise SystemExit(f"The model had not finished after {MOST_TURNS} turns.")


DEMO_TASK = "How much warmer is it in Lisbon than where I live? Put the answer in answer.txt."
DEMO_SCRIPT = [
    ToolCall("read_file", {"path": "home.txt"}),
    [ToolCall("get_weather", {"city": "Lisbon"}), ToolCall("get_weather", {"city": "Oslo"})],
    ToolCall("calculator", {"operation": "subtract", "a": 21, "b": 4}),
    ToolCall("bash", {"command": "echo 17 | sudo tee answer.txt"}),
    ToolCall("bash", {"command": "echo 17 > answer.txt"}),
    ToolCall("bash", {"command": "cat answer.txt"}),
    "Lisbon is 17 degrees warmer than Oslo.",
]


def show_and_approve(request) -> bool:
    """Stands in for the user in the scripted run."""
    print(f"\n{render(request)}(the demo says yes)\n")
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", nargs="?")
    parser.add_argument("--model", help="without one, a scripted model plays a fixed demo")
    parser.add_argument("--base-url", help="of any server that speaks OpenAI's Chat API")
    parser.add_argument("--workspace", default=".", help="for a real model (default: this folder)")
    parser.add_argument("--yes", action="store_true", help="approve without asking")
    args = parser.parse_args()
    if bool(args.model) != bool(args.task) or (args.base_url and not args.model):
        parser.error("give both --model and a task, or nothing for the offline demo")

    with ExitStack() as stack:
        if args.model:
            key = os.environ.get("OPENAI_API_KEY") or ("unused" if args.base_url else None)
            client = OpenAI(base_url=args.base_url, api_key=key)
            workspace, approver = args.workspace, yes if args.yes else Terminal()
        else:
            client = OpenAI(base_url=stack.enter_context(ScriptedModel(DEMO_SCRIPT)).openai_url, api_key="unused")
            workspace, approver = stack.enter_context(tempfile.TemporaryDirectory()), show_and_approve
            Path(workspace, "home.txt").write_text("I live in Oslo.\n")
        box = stack.enter_context(Sandbox(workspace, approver=approver, tools=[get_weather, calculator]))
        print(visible(work(client, args.model or "scripted", box, args.task or DEMO_TASK)))


if __name__ == "__main__":
    try:
        main()
    except (OpenAIError, SandboxError) as error:
        sys.exit(f"agent: {visible(str(error))}")
