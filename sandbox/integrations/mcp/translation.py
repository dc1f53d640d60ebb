"""The sandbox's values in MCP's terms: tools, results, and requests for approval as elicitation forms."""

from __future__ import annotations

import shlex
from typing import Any

import mcp_types as types
from pydantic import Field

from sandbox.approval import Answer, Choice, Request, label, render
from sandbox.integrations.results import encodable, for_model
from sandbox.integrations.schemas import definition
from sandbox.model import Effect, Result, Status
from sandbox.places import user_name
from sandbox.policy import Intent, PolicyContext
from sandbox.text import visible
from sandbox.tools.base import BaseTool, ToolArguments
from sandbox.tools.registry import BUILT_IN_TOOLS, Registry

_IDEMPOTENT = ("write_file", "stop_job")
_LATER = "decide in a terminal, with `sandbox pending`"


class ResumeArguments(ToolArguments):
    id: str = Field(description="The id that the pending result gave.")
    wait: float = Field(30, ge=0, le=600, description="Seconds to wait for the user's answer.")


class ResumeCall(BaseTool[ResumeArguments]):
    """The one tool that only this server has. It stands for `Sandbox.resume`, which judges the call again."""

    name = "resume_call"
    description = (
        "Finish a call that is pending, once a person has answered it. "
        "This cannot approve anything: with no answer, the call stays pending."
    )
    arguments = ResumeArguments
    effect = Effect.UNKNOWN

    def intent(self, args: ResumeArguments, policy_context: PolicyContext) -> Intent:
        return Intent(self.name, self.effect)


RESUME = ResumeCall()


def tool_list(registry: Registry) -> list[types.Tool]:
    listed = []
    for tool in (*registry, RESUME):
        spec, read_only = definition(tool), tool.effect is Effect.READ_ONLY
        hints = types.ToolAnnotations(
            read_only_hint=read_only,
            destructive_hint=not read_only,
            idempotent_hint=read_only or tool.name in _IDEMPOTENT,
            # bash can be granted the network, and a user's own tool runs on the host.
            open_world_hint=tool.name == "bash" or tool.name not in BUILT_IN_TOOLS,
        )
        listed.append(
            types.Tool(name=spec.name, description=spec.description, input_schema=spec.parameters, annotations=hints)
        )
    return listed


def tool_result(result: Result, how_to_answer: str = "") -> dict[str, Any]:
    """A `CallToolResult` in its wire form, which is the one that the SDK validates.

    It has no `structuredContent`, which some clients give the model in place of the text.
    """
    text, pictures = for_model(result)
    if result.status is Status.PENDING:
        then = f'Then call {RESUME.name}(id="{result.id}") to finish it. Do not repeat the call.'
        text += encodable(f"\n\n{how_to_answer}\n{then}")
    images = [{"type": "image", "data": picture.base64, "mimeType": picture.mime_type} for picture in pictures]
    facts = {"id": result.id, "status": result.status.value, "exit_code": result.exit_code, "applied": result.applied}
    return {
        "resultType": "complete",
        "content": [{"type": "text", "text": text}, *images],
        "isError": result.status is not Status.OK,
        "_meta": {"sandbox": facts},
    }


def how_to_answer_in_a_terminal(call_id: str, workspace: str) -> str:
    where = f"{call_id} --workspace {shlex.quote(workspace)}"
    return (
        "Only the user can answer. Ask them to type in a terminal of their own:\n"
        f"  sandbox pending {where}   # to see it\n"
        f"  sandbox approve {where}   # or: sandbox reject"
    )


def approval_form(request: Request) -> types.ElicitRequestFormParams:
    """The form for a request. Its choice is required, since some clients accept a form with no fields unasked."""
    title, _, body = render(request).partition("\n")
    if request.grants:
        rules = visible(", ".join(map(str, request.grants)), one_line=True)
        body += f"\n  `session` and `always` allow  {rules}\n"
    choices = _choices(request)
    return types.ElicitRequestFormParams(
        # Fenced, so that a client that renders Markdown neither hides nor reflows any of it.
        message=f"{title}\n```\n{body}```",
        requested_schema={
            "type": "object",
            "properties": {
                "choice": {
                    "type": "string",
                    "title": "Answer",
                    "enum": [choice.value for choice in choices],
                    "enumNames": [_LATER if choice is Choice.LATER else label(choice) for choice in choices],
                },
                "message": {"type": "string", "title": "Message for the model"},
            },
            "required": ["choice"],
        },
    )


def form_answer(request: Request, filled: object) -> Answer:
    """The answer in a filled form. Anything but an accepted form with one of the offered choices is a no."""
    choice, message = Choice.NO, "The form was dismissed without an answer. Ask the user how to go on."
    if isinstance(filled, types.ElicitResult) and filled.action == "decline":
        message = ""
    elif isinstance(filled, types.ElicitResult) and filled.action == "accept":
        content = filled.content or {}
        if content.get("choice") in _choices(request):
            choice, message = Choice(str(content["choice"])), str(content.get("message") or "")
        else:
            message = "The form came back without one of its choices, which counts as no."
    return Answer(choice, message, user_name(), "mcp")


def _choices(request: Request) -> tuple[Choice, ...]:
    return request.choices if request.host else (*request.choices, Choice.LATER)
