"""The sandbox's tools for pydantic-ai. What needs approval becomes one of the run's deferred tool requests."""

from __future__ import annotations

from base64 import b64decode
from copy import copy
from typing import Any, Self

from sandbox.approval import Request, render
from sandbox.integrations.deferred import DeferredCalls
from sandbox.integrations.extras import extra
from sandbox.integrations.prompt import system_prompt
from sandbox.integrations.results import encodable, for_model
from sandbox.integrations.schemas import definition
from sandbox.model import Effect, Status
from sandbox.remote.boxes import AnyAsyncSandbox

with extra("pydantic-ai"):
    from pydantic_ai import ApprovalRequired, BinaryContent, RunContext, ToolDefinition, ToolReturn
    from pydantic_ai.exceptions import ToolFailed
    from pydantic_ai.messages import ModelMessage, ToolReturnPart
    from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
    from pydantic_core import SchemaValidator, core_schema

_ANY_OBJECT = SchemaValidator(core_schema.dict_schema())
"""The pipeline checks the arguments, and records a call that fails the check."""


class SandboxToolset(AbstractToolset[Any]):
    """One of an agent's `toolsets`. Each request's metadata has `prompt`, the text to show, and `request`, our id."""

    def __init__(self, box: AnyAsyncSandbox, *, id: str = "sandbox") -> None:
        self._calls, self._id = DeferredCalls(box, "pydantic-ai"), id
        self._instructions = system_prompt(box.policy)
        self._messages: list[ModelMessage] = []
        self._definitions = [
            ToolDefinition(
                name=tool.name,
                description=tool.description,
                parameters_json_schema=definition(tool).parameters,
                sequential=tool.effect is not Effect.READ_ONLY or not tool.concurrent,
            )
            for tool in box.tools
        ]

    @property
    def id(self) -> str:
        return self._id

    def request(self, tool_call_id: str) -> Request | None:
        """What a deferred call asks, with its changes. None if it is not the sandbox's."""
        return self._calls.request(tool_call_id)

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        return copy(self)

    async def __aexit__(self, *_: object) -> None:
        await self._calls.record_refusals(self._refusal)

    async def get_instructions(self, ctx: RunContext[Any]) -> str:
        return self._instructions

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        self._messages = ctx.messages
        await self._calls.record_refusals(self._refusal)
        return {
            spec.name: ToolsetTool(toolset=self, tool_def=spec, max_retries=ctx.max_retries, args_validator=_ANY_OBJECT)
            for spec in self._definitions
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> ToolReturn | str:
        call_id = ctx.tool_call_id or ""
        approved = await self._calls.approve(call_id, name, tool_args) if ctx.tool_call_approved else None
        # With `override_args` it is a new call, whose changes nobody has seen.
        result = approved or await self._calls.start(call_id, name, tool_args)
        if isinstance(result, Request):
            raise ApprovalRequired({"prompt": encodable(render(result)), "request": result.id})
        text, pictures = for_model(result)
        if result.status is not Status.OK:
            raise ToolFailed(text)
        images = [BinaryContent(b64decode(picture.base64), media_type=picture.mime_type) for picture in pictures]
        return ToolReturn(text, content=images) if images else text

    def _refusal(self, call_id: str) -> str | None:
        parts = (part for message in reversed(self._messages) for part in message.parts)
        last = next((part for part in parts if getattr(part, "tool_call_id", None) == call_id), None)
        return str(last.content) if isinstance(last, ToolReturnPart) and last.outcome == "denied" else None
