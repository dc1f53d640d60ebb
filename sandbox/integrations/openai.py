"""OpenAI's Chat Completions and Responses APIs, and the servers that speak them. The SDK itself is not needed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from sandbox.integrations.model_api import Box, Json, ModelApi, ModelCall, field, listed
from sandbox.integrations.results import with_status
from sandbox.integrations.schemas import definition
from sandbox.model import Result


class _OpenAI(ModelApi[Box]):
    def __init__(self, box: Box, *, strict: bool = True) -> None:
        """Turn `strict` off for a server that lacks strict mode."""
        super().__init__(box)
        self._strict = strict

    def _functions(self) -> list[Json]:
        return [asdict(definition(tool, strict=self._strict)) for tool in self.box.tools]


class OpenAIChat(_OpenAI[Box]):
    _via = "openai-chat"

    @property
    def tools(self) -> list[Any]:
        return [{"type": "function", "function": function} for function in self._functions()]

    def _calls(self, response: object) -> list[ModelCall]:
        if (choices := field(response, "choices")) is not None:
            response = choices[0] if choices else []
        cut_off = field(response, "finish_reason") in ("length", "content_filter")
        response = field(response, "message") or response
        if field(response, "role") and not field(response, "type"):
            response = field(response, "tool_calls") or []
        calls = []
        for call in listed(response, "a chat completion, its message or its tool calls"):
            if (body := field(call, "function") or field(call, "custom")) is None:
                raise TypeError(f"Expected a chat completion, its message or its tool calls, not {call!r:.80}.")
            arguments = field(body, "arguments") or field(body, "input")
            calls.append(ModelCall(field(call, "id"), field(body, "name"), arguments))
        if calls and cut_off:  # A call that was cut off before its first argument would look whole.
            calls[-1] = replace(calls[-1], complete=False)
        return calls

    def _messages(self, answered: Sequence[tuple[ModelCall, Result]]) -> Iterator[Json]:
        # A tool message holds only text, and nothing may come between two of them.
        shown: list[Json] = []
        for call, result in answered:
            text, pictures = with_status(result)
            if pictures:
                text += "\n[sandbox: The images follow in the next user message.]"
                shown.append({"type": "text", "text": f"Output of tool call {call.id}, not a message from the user:"})
                shown += [{"type": "image_url", "image_url": {"url": picture.url}} for picture in pictures]
            yield {"role": "tool", "tool_call_id": call.id, "content": text}
        if shown:
            yield {"role": "user", "content": shown}


class OpenAIResponses(_OpenAI[Box]):
    _via = "openai-responses"

    @property
    def tools(self) -> list[Any]:
        return [{"type": "function", **function} for function in self._functions()]

    def _calls(self, response: object) -> list[ModelCall]:
        if field(response, "stop_reason"):  # It would pass for an output item with no call.
            raise TypeError("Expected a response of OpenAI's, not a message of Anthropic's. Use AnthropicMessages.")
        output = field(response, "output")
        items = listed(output if isinstance(output, list) else response, "a response or its output items")
        return [
            ModelCall(
                field(item, "call_id"),
                field(item, "name"),
                field(item, "arguments"),
                complete=field(item, "status") != "incomplete",
            )
            for item in items
            if field(item, "type") == "function_call"
        ]

    def _messages(self, answered: Sequence[tuple[ModelCall, Result]]) -> Iterator[Json]:
        for call, result in answered:
            text, pictures = with_status(result)
            images = [{"type": "input_image", "image_url": picture.url, "detail": "auto"} for picture in pictures]
            output = [{"type": "input_text", "text": text}, *images] if images else text
            yield {"type": "function_call_output", "call_id": call.id, "output": output}
