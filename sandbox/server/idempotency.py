"""A request that is sent again under the same `Idempotency-Key` runs once, and that key can cancel it.

The key is stored before the request runs, and the response as it is sent. A repeat waits for the first to end, and
gets its response. A key with no response, and no request in flight, was cut off by the end of an earlier server.
"""

from __future__ import annotations

import asyncio
import hashlib
import re
import sqlite3
import time
from dataclasses import dataclass, field
from pathlib import Path

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sandbox.cancel import Cancel
from sandbox.errors import SetupError
from sandbox.remote.wire import CUT_OFF, IDEMPOTENCY_KEY
from sandbox.server.responses import Problem
from sandbox.text import size

VERSION = 1
KEYS_KEPT, RESPONSES_KEPT = 86400, 3600
"""Seconds."""
MAX_STORED = 4 << 20
"""Bytes of one response."""
_MAX_EARLY_CANCELS = 1024
_PRUNE_EVERY = 1.0
_KEY = re.compile(r"[!-~]{1,128}")
_CUT_OFF = (
    "The server stopped while this was running, so it was cut off, and may have done part of its work. "
    "It was not run again. Look at the workspace before you repeat it."
)
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS requests (
    owner TEXT, key TEXT, digest BLOB, began REAL, status INTEGER, type TEXT, body BLOB, UNIQUE (owner, key)
);
CREATE INDEX IF NOT EXISTS by_age ON requests (body IS NULL, began);
PRAGMA user_version = {VERSION};
"""

Key = tuple[str, str]
"""A token's name, and the key that it sent. One token's keys mean nothing to another."""


@dataclass(slots=True)
class _InFlight:
    cancel: Cancel = field(default_factory=Cancel)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class RequestLog:
    """Only the event loop's thread uses it. A write waits for no disk, and so outlives the process at once."""

    def __init__(self, path: Path) -> None:
        path.touch(0o600)
        self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        try:
            if self._db.execute("PRAGMA user_version").fetchone()[0] > VERSION:
                raise SetupError(f"{path} is from a newer release. Upgrade sandbox to serve this root.")
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
            self._db.executescript(_SCHEMA)
        except sqlite3.Error as error:
            raise SetupError(f"Cannot open {path}: {error}. If it is damaged, delete it.") from None
        self.in_flight: dict[Key, _InFlight] = {}
        self._cancelled_early: dict[Key, None] = {}
        self._pruned = 0.0

    def begin(self, key: Key, digest: bytes) -> _InFlight | None:
        """None if the key has been used."""
        now = time.time()
        if abs(now - self._pruned) > _PRUNE_EVERY:
            self._prune(now)
        row = (*key, digest, now)
        if not self._db.execute("INSERT OR IGNORE INTO requests VALUES (?, ?, ?, ?, NULL, NULL, NULL)", row).rowcount:
            return None
        running = self.in_flight[key] = _InFlight()
        if key in self._cancelled_early:
            running.cancel.cancel()
        return running

    def store(self, key: Key, status: int, media_type: str, body: bytes) -> None:
        if 400 <= status < 500:  # Nothing ran, so it may be tried again.
            self._db.execute("DELETE FROM requests WHERE owner = ? AND key = ?", key)
        else:
            row = (time.time(), status, media_type, body if len(body) <= MAX_STORED else None, *key)
            self._db.execute("UPDATE requests SET began=?, status=?, type=?, body=? WHERE owner=? AND key=?", row)

    async def repeated(self, key: Key, digest: bytes) -> Response | None:
        """The answer to a request that came before. None if that was refused meanwhile."""
        query = "SELECT digest, status, type, body FROM requests WHERE owner = ? AND key = ?"
        while row := self._db.execute(query, key).fetchone():
            first_digest, status, media_type, body = row
            if first_digest != digest:
                raise Problem(422, f"That {IDEMPOTENCY_KEY} was used for another request. Give each its own.")
            if running := self.in_flight.get(key):
                await running.ended.wait()
            elif status is None:
                raise Problem(409, _CUT_OFF, kind=CUT_OFF)
            elif body is None:
                kept = f"Only a response of up to {size(MAX_STORED)} is kept, for {RESPONSES_KEPT // 60} minutes."
                raise Problem(410, f"This request has already run, and was not run again. {kept}")
            else:
                return Response(body, status, {"Idempotent-Replayed": "true"}, media_type or None)
        return None

    def cancel(self, key: Key) -> None:
        """A cancellation can overtake its request, so one that finds nothing is remembered."""
        if running := self.in_flight.get(key):
            asyncio.get_running_loop().run_in_executor(None, running.cancel.cancel)
            return
        self._cancelled_early[key] = None
        if len(self._cancelled_early) > _MAX_EARLY_CANCELS:
            del self._cancelled_early[next(iter(self._cancelled_early))]

    def close(self) -> None:
        self._db.close()

    def _prune(self, now: float) -> None:
        self._pruned = now
        self._db.execute("UPDATE requests SET body=NULL WHERE (body IS NULL)=0 AND began<?", [now - RESPONSES_KEPT])
        self._db.execute("DELETE FROM requests WHERE (body IS NULL)=1 AND began<?", [now - KEYS_KEPT])


class IdempotencyMiddleware:
    """It stands behind authentication. It gives a request that has a key its `Cancel`, as `scope["cancel"]`."""

    def __init__(self, app: ASGIApp, log: RequestLog) -> None:
        self._app, self._log = app, log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        changes = scope.get("method") in ("POST", "PUT", "DELETE") and not scope["path"].endswith("/mcp")
        if not changes or (given := Headers(scope=scope).get(IDEMPOTENCY_KEY)) is None:
            return await self._app(scope, receive, send)
        key = scope["principal"].name, given
        try:
            if not _KEY.fullmatch(given):
                raise Problem(400, f"An {IDEMPOTENCY_KEY} is 1 to 128 visible ASCII characters.")
            body = await Request(scope, receive).body()
            asked = hashlib.sha256(ascii((scope["method"], scope["path"], scope["query_string"])).encode())
            asked.update(body)
            while (running := self._log.begin(key, asked.digest())) is None:
                if response := await self._log.repeated(key, asked.digest()):
                    return await response(scope, receive, send)
        except Problem as problem:
            return await problem.response()(scope, receive, send)
        except HTTPException as error:
            return await Problem(error.status_code, error.detail).response()(scope, receive, send)
        except ClientDisconnect:
            return None
        scope["cancel"] = running.cancel
        try:
            await self._app(scope, _with_body(body, receive), self._storing(key, send))
        finally:
            del self._log.in_flight[key]
            running.ended.set()

    def _storing(self, key: Key, send: Send) -> Send:
        """Of a stream only the last line is stored, which has the outcome. Any other response comes in one piece."""
        status, media_type = 0, ""

        async def send_and_store(message: Message) -> None:
            nonlocal status, media_type
            await send(message)
            if message["type"] == "http.response.start":
                status, media_type = message["status"], Headers(raw=message["headers"]).get("content-type", "")
            elif not message.get("more_body"):
                self._log.store(key, status, media_type, message.get("body", b""))

        return send_and_store


def _with_body(body: bytes, receive: Receive) -> Receive:
    """Gives the body that has been read already, and from then on what the client sends."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    return receive_again
