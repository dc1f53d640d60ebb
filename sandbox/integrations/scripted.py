"""A model server on loopback that replays a script, to run an agent offline. It needs only the standard library.

A script is a list of turns. For each API, one function below writes a turn as a whole response, and another cuts that
response into the events of a stream.
"""

from __future__ import annotations

import json
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import urlsplit

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: Mapping[str, Any] | str = field(default_factory=dict)
    """Text is sent to OpenAI's clients as it is, so it can be broken JSON."""
    id: str = ""
    """If it is empty, a random one is used."""

    @property
    def text(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else json.dumps(dict(self.arguments))


Piece = str | ToolCall | Json
"""A dictionary is one content block, output item or tool call in the API's own form."""
Turn = Piece | Sequence[Piece] | Callable[[Json], Piece | Sequence[Piece]]
"""One response. A function makes it from the request's body."""


class ScriptedModel:
    """Serves OpenAI's Chat and Responses APIs and Anthropic's Messages API, streamed or not, with any key.

    Each request takes the script's next turn, and one past its end is an HTTP 400. A request for which `aside` is
    true, by default one that offers no tools, is answered with "OK": agents send those for titles and summaries.
    """

    def __init__(
        self,
        script: Iterable[Turn],
        *,
        port: int = 0,
        aside: Callable[[Json], bool] = lambda request: not offers_tools(request),
    ) -> None:
        self.requests: list[Json] = []
        """The body of each request that was no aside."""
        self.script = deque(script)
        """The turns still to come."""
        self._aside = aside
        self._server = ThreadingHTTPServer(("127.0.0.1", port), partial(_ModelRequestHandler, self))
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        """The `base_url` for Anthropic's clients."""
        self.openai_url = f"{self.url}/v1"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), name="scripted-model", daemon=True).start()

    @property
    def results(self) -> list[str]:
        """The text of each tool result that the agent has sent, in order."""
        return list(dict(pair for request in self.requests for pair in results_in(request)).values())

    def answer(self, request: Json) -> Sequence[Piece] | None:
        """The pieces of the response to a request, or None if the script has run out."""
        if self._aside(request):
            return ["OK"]
        self.requests.append(request)
        try:
            turn = self.script.popleft()
        except IndexError:
            return None
        said = turn(request) if callable(turn) else turn
        return [said] if isinstance(said, str | ToolCall | dict) else said

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _ModelRequestHandler(BaseHTTPRequestHandler):
    def __init__(self, model: ScriptedModel, *args: Any) -> None:
        self._model = model
        super().__init__(*args)

    def do_GET(self) -> None:
        self._refuse(404, f"A scripted model does not serve {self.command} {self.path}.")

    do_HEAD = do_GET

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        endpoint = urlsplit(self.path).path.rpartition("/")[2]
        if endpoint == "count_tokens":
            return self._send(200, json.dumps({"input_tokens": 1}))
        if endpoint not in _APIS:
            return self.do_GET()
        try:
            request = json.loads(body)
        except ValueError as error:
            return self._refuse(400, f"The body is not JSON: {error}.")
        pieces = self._model.answer(request)
        if pieces is None:
            return self._refuse(400, "The script has no more turns.")
        respond, events = _APIS[endpoint]
        whole = respond(pieces, request.get("model", "scripted"))
        if request.get("stream"):
            return self._send(200, "".join(map(_event, events(whole))), "text/event-stream")
        return self._send(200, json.dumps(whole))

    def log_message(self, *_: Any) -> None:
        pass

    def _refuse(self, status: int, why: str) -> None:
        self._send(status, json.dumps({"type": "error", "error": {"type": "invalid_request_error", "message": why}}))

    def _send(self, status: int, text: str, kind: str = "application/json") -> None:
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def _event(event: Json | str) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


def _id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(12).hex()}"


def chat(pieces: Sequence[Piece], model: str) -> Json:
    """A response of OpenAI's Chat Completions API."""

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
    """A response of OpenAI's Responses API."""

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
    """A response of Anthropic's Messages API."""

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
    """Whether a request offers the model any tool. Codex's code mode lists its tools in an item of the input."""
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


_APIS = {
    "completions": (chat, chat_events),
    "responses": (responses, responses_events),
    "messages": (messages, messages_events),
}
"""By the last word of the URL's path."""
