"""Anthropic's Messages API. The SDK itself is not needed."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from sandbox.integrations import text_editor
from sandbox.integrations.content import for_model
from sandbox.integrations.model_api import CUT_OFF, Asked, Box, Json, ModelApi, ModelCall, Plan, batch, field, listed
from sandbox.integrations.schemas import definition
from sandbox.model import Result, Status

_CUT_SHORT = ("max_tokens", "model_context_window_exceeded", "refusal")
_REPLACED = ("bash", "write_file", "edit_file")


class AnthropicMessages(ModelApi[Box]):
    _via = "anthropic"

    def __init__(self, box: Box, *, built_in: bool = False) -> None:
        """With `built_in`, `tools` offers Anthropic's own bash and text editor. `run` takes their calls either way."""
        super().__init__(box)
        self._built_in = built_in

    @property
    def tools(self) -> list[Any]:
        # Never strict: the API compiles all strict tools into one grammar, and refuses a request if that is too large.
        ours = [definition(tool) for tool in self.box.tools if not (self._built_in and tool.name in _REPLACED)]
        theirs = [{"type": "bash_20250124", "name": "bash"}, {"type": "text_editor_20250728", "name": text_editor.NAME}]
        return [
            *(theirs if self._built_in else ()),
            *({"name": tool.name, "description": tool.description, "input_schema": tool.parameters} for tool in ours),
        ]

    def _calls(self, response: object) -> list[ModelCall]:
        content = field(response, "content") if field(response, "role") or not field(response, "type") else None
        if isinstance(content, str):
            return []
        blocks = listed(response if content is None else content, "a message or its content blocks")
        # The SDK makes a dictionary of half a call too, which could write half a file.
        cut = blocks[-1] if blocks and field(response, "stop_reason") in _CUT_SHORT else None
        return [
            ModelCall(field(block, "id"), field(block, "name"), field(block, "input"), complete=block is not cut)
            for block in blocks
            if field(block, "type") == "tool_use"
        ]

    def _plan(self, calls: Sequence[ModelCall]) -> Plan:
        results: list[Result] = []
        for restarts, group in groupby(calls, _restarts):
            if restarts:
                for call in group:
                    results += yield from self._restart(call)
            else:
                results += yield from self._together(list(group))
        return results

    def _together(self, calls: Sequence[ModelCall]) -> Plan:
        asked = list(map(self._translated, calls))
        results = yield from batch(asked)
        again = (
            text_editor.follow_up(first, result) if self._for_editor(call) else result
            for call, first, result in zip(calls, asked, results, strict=True)
        )
        return (yield from batch(list(again)))

    def _translated(self, call: ModelCall) -> Asked | Result:
        if not call.complete:
            return CUT_OFF
        if self._for_editor(call):
            return text_editor.translate(call.arguments)
        return call.name, _without_restart(call) if call.name == "bash" else call.arguments

    def _for_editor(self, call: ModelCall) -> bool:
        return call.name in text_editor.NAMES and call.name not in self.box.tools

    def _restart(self, call: ModelCall) -> Plan:
        """The working directory is all that one command leaves to the next."""
        [result] = yield [("bash", {"command": f"cd {shlex.quote(self.box.workspace)}"})]
        if result.status is not Status.OK:
            return [result]
        if field(call.arguments, "command"):
            return (yield [("bash", _without_restart(call))])
        return [replace(result, output=f"The shell was restarted in {self.box.workspace}. Background jobs go on.")]

    def _messages(self, answered: Sequence[tuple[ModelCall, Result]]) -> Iterator[Json]:
        yield {"role": "user", "content": [_tool_result(call, result) for call, result in answered]}


def _restarts(call: ModelCall) -> bool:
    return call.complete and call.name == "bash" and field(call.arguments, "restart") is True


def _without_restart(call: ModelCall) -> Any:
    if not isinstance(call.arguments, dict):
        return call.arguments
    return {name: value for name, value in call.arguments.items() if name != "restart"}


def _tool_result(call: ModelCall, result: Result) -> Json:
    text, pictures = for_model(result)
    images = [
        {"type": "image", "source": {"type": "base64", "media_type": picture.mime_type, "data": picture.base64}}
        for picture in pictures
    ]
    return {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": text}, *images] if images else text,
        "is_error": result.status is not Status.OK,
    }
