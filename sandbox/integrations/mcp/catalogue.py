"""Tools and results in MCP's terms."""

from __future__ import annotations

import shlex
from typing import Any

import mcp_types as types
from pydantic import Field

from sandbox.integrations.content import encodable, for_model
from sandbox.integrations.schemas import definition
from sandbox.model import Effect, Result, Status
from sandbox.policy import Intent, PolicyContext
from sandbox.tools.base import Arguments, BaseTool
from sandbox.tools.registry import BUILT_IN, Registry

_IDEMPOTENT = ("write_file", "stop_job")


class ResumeArguments(Arguments):
    id: str = Field(description="The id that the pending result gave.")
    wait: float = Field(30, ge=0, le=600, description="Seconds to wait for the user's answer.")


class Resume(BaseTool[ResumeArguments]):
    """Describes `Sandbox.resume`, in which the pipeline judges the pending call again."""

    name = "resume_call"
    description = (
        "Finish a call that is pending, once the user has answered it in their terminal. "
        "This cannot approve anything: with no answer, the call stays pending."
    )
    arguments = ResumeArguments
    effect = Effect.UNKNOWN

    def intent(self, args: ResumeArguments, scene: PolicyContext) -> Intent:
        return Intent(self.name, self.effect)


RESUME = Resume()


def listing(registry: Registry) -> list[types.Tool]:
    listed = []
    for tool in (*registry, RESUME):
        told, read_only = definition(tool), tool.effect is Effect.READ_ONLY
        hints = types.ToolAnnotations(
            read_only_hint=read_only,
            destructive_hint=not read_only,
            idempotent_hint=read_only or tool.name in _IDEMPOTENT,
            # bash can be granted the network, and a user's own tool runs on the host.
            open_world_hint=tool.name == "bash" or tool.name not in BUILT_IN,
        )
        listed.append(
            types.Tool(name=told.name, description=told.description, input_schema=told.parameters, annotations=hints)
        )
    return listed


def tool_result(result: Result, workspace: str) -> dict[str, Any]:
    """A `CallToolResult` as it travels, which is the form that the SDK validates.

    It has no `structuredContent`, which some clients give the model in place of the text.
    """
    text, pictures = for_model(result)
    if result.status is Status.PENDING:
        text += encodable(_next_steps(result.id, workspace))
    images = [{"type": "image", "data": picture.base64, "mimeType": picture.mime_type} for picture in pictures]
    facts = {"id": result.id, "status": result.status.value, "exit_code": result.exit_code, "applied": result.applied}
    return {
        "resultType": "complete",
        "content": [{"type": "text", "text": text}, *images],
        "isError": result.status is not Status.OK,
        "_meta": {"sandbox": facts},
    }


def _next_steps(call_id: str, workspace: str) -> str:
    where = f"{call_id} --workspace {shlex.quote(workspace)}"
    return (
        "\n\nOnly the user can answer. Ask them to type in a terminal of their own:\n"
        f"  sandbox pending {where}   # to see it\n"
        f"  sandbox approve {where}   # or: sandbox reject\n"
        f'Then call {RESUME.name}(id="{call_id}") to finish it. Do not repeat the call.'
    )
