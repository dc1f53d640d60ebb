"""Tells a chat or a pager that a request waits: a link, and nothing of what the request is about.

Messages are signed as the Standard Webhooks specification says, so that its libraries can verify them.
"""

from __future__ import annotations

import base64
import binascii
import hmac
import json
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from threading import Event, Thread

from sandbox.errors import SetupError
from sandbox.http_post import DeliveryError, checked_address, post_json
from sandbox.server.review.inbox import Inbox, Waiting
from sandbox.server.workspaces import Workspaces

URL_VARIABLE, SECRET_VARIABLE = "SANDBOX_WEBHOOK_URL", "SANDBOX_WEBHOOK_SECRET"
"""Both are secrets, which a command line would show to every user of the machine."""
MIN_SECRET_BYTES = 24
POLL = 0.5
MAX_DELAY = 60.0


@dataclass(frozen=True, slots=True)
class Webhook:
    url: str = field(repr=False)
    secret: bytes = field(repr=False)

    @classmethod
    def configured(cls, environ: Mapping[str, str]) -> Webhook | None:
        """None if no address is set. Raises `SetupError` rather than send anything unsigned."""
        if not (url := environ.get(URL_VARIABLE, "").strip()):
            return None
        try:
            checked_address(url)
        except ValueError as error:
            raise SetupError(f"Cannot use ${URL_VARIABLE}: {error}.") from None
        try:
            secret = base64.b64decode(environ.get(SECRET_VARIABLE, "").strip().removeprefix("whsec_"), validate=True)
        except (binascii.Error, ValueError):
            secret = b""
        if len(secret) < MIN_SECRET_BYTES:
            raise SetupError(
                f"A webhook needs ${SECRET_VARIABLE}: at least {MIN_SECRET_BYTES} random bytes in base64. "
                "`openssl rand -base64 32` makes one."
            )
        return cls(url, secret)

    def send(self, waiting: Waiting, page_url: str) -> None:
        """The message's id is the same each time that one request is sent, also after a restart."""
        entry, link = waiting.entry, f"{page_url}/#/inbox/{waiting.entry.request.id}"
        message = {
            "type": "request.waiting",
            "timestamp": datetime.fromtimestamp(entry.created, UTC).isoformat(timespec="seconds"),
            "text": f"A request waits for approval: {link}",
            "data": {"id": entry.request.id, "sandbox": waiting.workspace.id, "url": link},
        }
        id, now, body = f"msg_{entry.digest}", str(int(time.time())), json.dumps(message)
        signature = base64.b64encode(hmac.digest(self.secret, f"{id}.{now}.{body}".encode(), "sha256")).decode()
        headers = {"webhook-id": id, "webhook-timestamp": now, "webhook-signature": f"v1,{signature}"}
        post_json(self.url, body.encode(), headers)


@contextmanager
def announcing(webhook: Webhook | None, workspaces: Workspaces, page_url: str) -> Iterator[None]:
    """During the block, send each request once. One that fails is sent again for as long as it waits."""
    stop = Event()
    if webhook:
        arguments = (webhook, workspaces, page_url, stop)
        Thread(target=_announce, args=arguments, name="sandbox-webhook", daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def _announce(webhook: Webhook, workspaces: Workspaces, page_url: str, stop: Event) -> None:
    inbox, sent, delay = Inbox(), set[str](), POLL
    while not stop.wait(delay):
        try:
            waiting, _ = inbox.waiting(workspaces.all())
            sent &= {each.entry.digest for each in waiting}
            for each in waiting:
                if each.entry.digest not in sent:
                    webhook.send(each, page_url)
                    sent.add(each.entry.digest)
            delay = POLL
        except (DeliveryError, OSError) as error:
            if delay == POLL:
                logging.getLogger("sandbox").warning("sandbox: The webhook failed, and will be tried again. %s", error)
            delay = min(2 * delay, MAX_DELAY)
