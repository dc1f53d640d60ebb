"""The sandbox's tools for the OpenAI Agents SDK. What needs approval becomes one of the run's interruptions."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

from sandbox.approval import Request, render, yes
from sandbox.errors import ToolError
from sandbox.integrations.deferred import DeferredCalls
from sandbox.integrations.extras import extra
from sandbox.integrations.prompt import SYSTEM_PROMPT, system_prompt
from sandbox.integrations.results import with_status
from sandbox.integrations.schemas import definition
from sandbox.model import Action, Result
from sandbox.remote.boxes import AnyAsyncSandbox
from sandbox.text import visible
from sandbox.tools.registry import decode_arguments

with extra("openai-agents"):
    from agents import FunctionTool, RunContextWrapper, Tool, ToolApprovalItem, ToolOutputImage, ToolOutputText
    from agents.tool_context import ToolContext

_VIA = "openai-agents"
_NO_CALL = "a call that was never made"
"""An id that counts as approved only if all calls of the tool are."""


class SandboxTools(list[Tool]):
    """An agent's `tools`."""

    instructions = SYSTEM_PROMPT

    def __init__(self, box: AnyAsyncSandbox) -> None:
        self._box, self._calls = box, DeferredCalls(box, _VIA)
        self.instructions = system_prompt(box.policy)
        self._done: dict[tuple[str, str], Result] = {}
        """Calls that turned out to need no approval only once they had been previewed."""
        super().__init__(
            FunctionTool(
                name=spec.name,
                description=spec.description,
                params_json_schema=spec.parameters,
                strict_json_schema=spec.strict,
                on_invoke_tool=partial(self._invoke, spec.name),
                needs_approval=partial(self._needs_approval, spec.name),
                is_enabled=partial(self._note_rejections, spec.name),
            )
            for spec in (definition(tool, strict=True) for tool in box.tools)
        )

    def request(self, interruption: ToolApprovalItem) -> Request | None:
        """What an interruption asks, with its changes. None if it is not the sandbox's."""
        return self._calls.request(interruption.call_id or "")

    def describe(self, interruption: ToolApprovalItem) -> str:
        """The text to show a person: the call, why it is asked, and its diff. It is safe to print."""
        request = self.request(interruption)
        return render(request) if request else visible(f"{interruption.name}({interruption.arguments})")

    async def _needs_approval(self, tool: str, _: object, args: dict[str, Any], call_id: str) -> bool:
        """The SDK asks this before it invokes a tool. Only a preview can tell, so the call is started here."""
        if _key(call_id, tool, args) in self._done:
            return False
        waiting = self._calls.request(call_id)
        if waiting and waiting.is_about(tool, args):
            return True
        if (await self._box.check(tool, args)).action in (Action.ALLOW, Action.DENY):
            return False
        started = await self._calls.start(call_id, tool, args)
        if isinstance(started, Result):
            self._done[_key(call_id, tool, args)] = started
        return isinstance(started, Request)

    async def _invoke(self, tool: str, context: ToolContext[Any], arguments: str) -> object:
        call_id, result = context.tool_call_id, None
        try:
            args = decode_arguments(arguments)
        except ToolError:
            pass  # The call below reports and records that.
        else:
            result = self._done.pop(_key(call_id, tool, args), None)
            if result is None and context.is_tool_approved(tool, call_id):
                result = await self._calls.approve(call_id, tool, args)
        if result is None:
            always = context.is_tool_approved(tool, _NO_CALL)  # The person chose `always_approve`.
            result = await self._box.call(tool, arguments, approver=yes if always else self._box.approver, via=_VIA)
        text, pictures = with_status(result)
        images = [ToolOutputImage(image_url=picture.url) for picture in pictures]
        return [ToolOutputText(text=text), *images] if images else text

    async def _note_rejections(self, tool: str, context: RunContextWrapper[Any], _: object) -> bool:
        """The SDK calls this before each turn, which is the one chance to learn of a rejection."""

        def refusal(call_id: str) -> str | None:
            if context.is_tool_approved(tool, call_id) is not False:
                return None
            request = self._calls.request(call_id)
            return (context.get_rejection_message(tool, call_id) or "") if request and request.tool == tool else None

        await self._calls.record_refusals(refusal)
        return True


def _key(call_id: str, tool: str, args: object) -> tuple[str, str]:
    return call_id, json.dumps([tool, args], sort_keys=True)
