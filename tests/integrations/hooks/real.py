"""Runs a real agent program against a scripted model. Start it in a network namespace that has only loopback.

Standard input gives the agent, the model's calls and the person's answers. Standard output tells what each one saw.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from sandbox.approval import Answer, Pending, render
from sandbox.integrations.scripted import ScriptedModel, ToolCall


async def claude_code(model, answers, prompts):
    from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient, PermissionResultAllow, PermissionResultDeny

    async def own_prompt(tool, arguments, context):
        prompts.append(context.decision_reason)
        return PermissionResultAllow() if answers.pop(0) else PermissionResultDeny(message="The user said no.")

    env = {"ANTHROPIC_BASE_URL": model.url, "ANTHROPIC_API_KEY": "dummy"}
    options = ClaudeAgentOptions(
        can_use_tool=own_prompt,
        permission_mode="default",
        setting_sources=["project", "local"],
        tools=["Bash", "Read", "Write", "Edit", "Grep", "Glob", "Workflow"],
        env=env | {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"},
    )
    async with ClaudeSDKClient(options) as client:
        await client.query("Go.")
        async for _ in client.receive_response():
            pass


def codex(model, answers, prompts, code_mode):
    from codex_cli_bin import bundled_codex_path

    def person():
        pending = Pending(os.getcwd())
        while answers:
            time.sleep(0.05)
            for request in pending.all():
                prompts.append(render(request))
                pending.answer(request.id, Answer("once" if answers.pop(0) else "no", by="person"))

    threading.Thread(target=person, daemon=True).start()
    settings = Path.home() / ".codex/config.toml"
    settings.parent.mkdir(exist_ok=True)
    top = subprocess.check_output(["git", "rev-parse", "--show-toplevel"], text=True).strip()
    chosen = "" if code_mode else 'model = "gpt-5.5"'
    settings.write_text(
        f'{chosen}\nmodel_provider = "scripted"\n[projects."{top}"]\ntrust_level = "trusted"\n'
        f'[model_providers.scripted]\nname = "scripted"\nbase_url = "{model.openai_url}"\nenv_key = "DUMMY"\n'
    )
    # Without its terminal there is no /hooks to trust them in. Its own sandbox stays on.
    command = [bundled_codex_path(), "exec", "--dangerously-bypass-hook-trust", "--sandbox", "workspace-write", "Go."]
    subprocess.run(command, env=os.environ | {"DUMMY": "dummy"}, stdin=subprocess.DEVNULL, stdout=2, check=True)


def turn(tool, arguments, code_mode):
    """Codex's default model has one tool, which runs JavaScript. The others are functions in that."""
    if code_mode:
        tool, arguments = "exec", f"text(await tools.{tool}({json.dumps(arguments)}))"
    if tool in ("apply_patch", "exec"):
        return {"type": "custom_tool_call", "call_id": os.urandom(8).hex(), "name": tool, "input": arguments}
    return ToolCall(tool, arguments)


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    agent, calls, answers, code_mode = json.load(sys.stdin)
    prompts = []
    with ScriptedModel([*(turn(*call, code_mode) for call in calls), "Done."]) as model:
        if agent == "codex":
            codex(model, answers, prompts, code_mode)
        else:
            asyncio.run(claude_code(model, answers, prompts))
    json.dump([model.results, prompts], sys.stdout)
