"""The HTTP side of a scripted model."""

from __future__ import annotations

import json
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import urlsplit

from sandbox.integrations.scripted import turns
from sandbox.integrations.scripted.turns import Json, Piece, Turn

_APIS = {
    "completions": (turns.chat, turns.chat_events),
    "responses": (turns.responses, turns.responses_events),
    "messages": (turns.messages, turns.messages_events),
}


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
        aside: Callable[[Json], bool] = lambda request: not turns.offers_tools(request),
    ) -> None:
        self.requests: list[Json] = []
        """The body of each request that was no aside."""
        self.script = deque(script)
        """The turns still to come."""
        self._aside = aside
        self._server = ThreadingHTTPServer(("127.0.0.1", port), partial(_Handler, self))
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        """The `base_url` for Anthropic's clients."""
        self.openai_url = f"{self.url}/v1"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), name="scripted-model", daemon=True).start()

    @property
    def results(self) -> list[str]:
        """The text of each tool result that the agent has sent, in order."""
        return list(dict(pair for request in self.requests for pair in turns.results_in(request)).values())

    def answer(self, request: Json) -> Sequence[Piece] | None:
        if self._aside(request):
            return ["OK"]
        self.requests.append(request)
        try:
            turn = self.script.popleft()
        except IndexError:
            return None
        said = turn(request) if callable(turn) else turn
        return [said] if isinstance(said, str | turns.ToolCall | dict) else said

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Handler(BaseHTTPRequestHandler):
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
        spell, events = _APIS[endpoint]
        whole = spell(pieces, request.get("model", "scripted"))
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
