"""What a scripted model says, and how each API spells that, whole and as a stream."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: Mapping[str, Any] | str = field(default_factory=dict)
    """Text is sent to OpenAI's clients as it is, so it can be broken JSON."""
    id: str = ""
    """Made up if empty."""

    @property
    def text(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else json.dumps(dict(self.arguments))


Piece = str | ToolCall | Json
"""A dictionary is one content block, output item or tool call in the API's own form."""
Turn = Piece | Sequence[Piece] | Callable[[Json], Piece | Sequence[Piece]]
"""One response. A function makes it from the request's body."""


def _id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(12).hex()}"


def chat(pieces: Sequence[Piece], model: str) -> Json:
    def call(piece: ToolCall) -> Json:
        function = {"name": piece.name, "arguments": piece.text}
        return {"id": piece.id or _id("call"), "type": "function", "function": function}

    calls = [call(piece) if isinstance(piece, ToolCall) else piece for piece in pieces if not isinstance(piece, str)]
    text = "".join(piece for piece in pieces if isinstance(piece, str))
    message = {"role": "assistant", "content": text or None, **({"tool_calls": calls} if calls else {})}
    return {
        "id": _id("chatcmpl"),
        "object": "chat.completion",
        "created": 0,
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}],
        "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
    }


def chat_events(whole: Json) -> Iterator[Json | str]:
    choice = whole["choices"][0]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(delta["tool_calls"])]
    chunk = whole | {"object": "chat.completion.chunk"}
    yield chunk | {"usage": None, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    yield "[DONE]"


def responses(pieces: Sequence[Piece], model: str) -> Json:
    def item(piece: Piece) -> Json:
        if isinstance(piece, str):
            text = {"type": "output_text", "text": piece, "annotations": []}
            return {"type": "message", "id": _id("msg"), "role": "assistant", "status": "completed", "content": [text]}
        if isinstance(piece, ToolCall):
            call = {"call_id": piece.id or _id("call"), "name": piece.name, "arguments": piece.text}
            return {"type": "function_call", "id": _id("fc"), "status": "completed", **call}
        return piece

    return {
        "id": _id("resp"),
        "object": "response",
        "created_at": 0,
        "model": model,
        "status": "completed",
        "output": list(map(item, pieces)),
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": 1,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": 1,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": 2,
        },
    }


def responses_events(whole: Json) -> Iterator[Json | str]:
    events: list[tuple[str, Json]] = [("created", {"response": whole | {"status": "in_progress", "output": []}})]
    for index, item in enumerate(whole["output"]):
        at = {"output_index": index, "item_id": item.get("id")}
        empties: dict[str, Json] = {"message": {"content": []}, "function_call": {"arguments": ""}}
        events.append(("output_item.added", {"output_index": index, "item": item | empties.get(item["type"], {})}))
        if item["type"] == "function_call":
            events.append(("function_call_arguments.delta", at | {"delta": item["arguments"]}))
            events.append(("function_call_arguments.done", at | {"arguments": item["arguments"], "name": item["name"]}))
        for number, part in enumerate(item["content"] if item["type"] == "message" else ()):
            within = at | {"content_index": number}
            events.append(("content_part.added", within | {"part": part | {"text": ""}}))
            events.append(("output_text.delta", within | {"delta": part["text"], "logprobs": []}))
            events.append(("output_text.done", within | {"text": part["text"], "logprobs": []}))
            events.append(("content_part.done", within | {"part": part}))
        events.append(("output_item.done", {"output_index": index, "item": item}))
    events.append(("completed", {"response": whole}))
    for number, (kind, fields) in enumerate(events):
        yield {"type": f"response.{kind}", "sequence_number": number, **fields}


def messages(pieces: Sequence[Piece], model: str) -> Json:
    def block(piece: Piece) -> Json:
        if isinstance(piece, ToolCall):
            call = {"id": piece.id or _id("toolu"), "name": piece.name, "input": json.loads(piece.text)}
            return {"type": "tool_use", **call}
        return {"type": "text", "text": piece} if isinstance(piece, str) else piece

    content = list(map(block, pieces))
    return {
        "id": _id("msg"),
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": content,
        "stop_reason": "tool_use" if any(block["type"] == "tool_use" for block in content) else "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": 1, "output_tokens": 1},
    }


def messages_events(whole: Json) -> Iterator[Json | str]:
    yield {"type": "message_start", "message": whole | {"content": [], "stop_reason": None}}
    for index, block in enumerate(whole["content"]):
        delta = None
        if block["type"] == "text":
            block, delta = block | {"text": ""}, {"type": "text_delta", "text": block["text"]}
        elif block["type"] == "tool_use":
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            block = block | {"input": {}}
        yield {"type": "content_block_start", "index": index, "content_block": block}
        if delta:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": 1}}
    yield {"type": "message_stop"}


def offers_tools(request: Json) -> bool:
    """Codex's code mode lists its tools in an item of the input."""
    items = request.get("input")
    return any(holder.get("tools") for holder in (request, *(items if isinstance(items, list) else ())))


def results_in(request: Json) -> Iterator[tuple[str, str]]:
    """The id and the text of each tool result in a request to any of the APIs."""
    history = request.get("messages") or request.get("input")
    for item in history if isinstance(history, list) else ():
        if item.get("role") == "tool":
            yield item["tool_call_id"], _text(item["content"])
        elif str(item.get("type")).endswith("_call_output"):
            yield item["call_id"], _text(item.get("output"))
        elif isinstance(item.get("content"), list):
            for block in item["content"]:
                if block.get("type") == "tool_result":
                    yield block["tool_use_id"], _text(block.get("content"))


def _text(content: str | list[Json] | None) -> str:
    if isinstance(content, list):
        return "".join(part.get(key, "") for part in content for key in ("text", "stdout", "stderr"))
    return content or ""
