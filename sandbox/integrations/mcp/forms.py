"""A request as an elicitation form, and the filled form as an answer."""

from __future__ import annotations

import mcp_types as types

from sandbox.approval import Answer, Choice, Request, label, render
from sandbox.places import user_name
from sandbox.text import visible

_LATER = "decide in a terminal, with `sandbox pending`"


def form(request: Request) -> types.ElicitRequestFormParams:
    """The choice is required and has no default, since some clients accept a form without fields by themselves."""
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


def answer(request: Request, filled: object) -> Answer:
    """Anything but an accepted form with one of the offered choices is a no."""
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
