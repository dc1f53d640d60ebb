"""`sandbox ui`: the page for one person's own workspaces, whose calls other processes make.

It listens on loopback, where other users and the browser's other sites can reach it too. So it has a token, which is
new each time, is worth nothing once it has ended, and reaches the browser in the fragment of a link.
"""

from __future__ import annotations

import hmac
import os
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from threading import Event, Thread

from fastapi import FastAPI

from sandbox.api import Sandbox
from sandbox.approval import Pending
from sandbox.audit import database
from sandbox.audit.query.logs import every_log, workspace_of
from sandbox.fs.files import FileLock
from sandbox.fs.paths import within
from sandbox.places import host_home, user_name
from sandbox.server.app import create_app
from sandbox.server.review import routers
from sandbox.server.tokens import Principal, TokenRole
from sandbox.server.workspaces import ServedWorkspace, Workspaces

_WATCH_POLL = 0.5


class OwnWorkspaces(Workspaces):
    """Every workspace in which this user has made a call. Thread-safe."""

    def __init__(self) -> None:
        self._known: dict[Path, ServedWorkspace] = {}
        """By the path of its audit log."""

    def all(self) -> list[ServedWorkspace]:
        return [workspace for workspace in self._on_record().values() if os.path.isdir(workspace.path)]

    def recorded(self, principal: Principal, only: str | None = None) -> list[ServedWorkspace]:
        return [workspace for workspace in self._on_record().values() if only in (None, workspace.id)]

    def opened(self, workspace: ServedWorkspace) -> AbstractContextManager[Sandbox]:
        return Sandbox(workspace.path)

    def _on_record(self) -> dict[Path, ServedWorkspace]:
        home = host_home()
        for log in every_log():
            if log not in self._known and (path := workspace_of(log)):
                name = "~" + path.removeprefix(home) if within(path, home) else path
                self._known[log] = ServedWorkspace(log.parent.name, path, name, owner="")
        return dict(self._known)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """During the block, the sandboxes that are open know that a person is there to answer."""
        stop = Event()
        thread = Thread(target=self._watch, args=[stop], name="sandbox-watch", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def _watch(self, stop: Event) -> None:
        """Only workspaces in use are locked, since each lock takes a descriptor."""
        locks: dict[str, FileLock] = {}
        while True:
            active = {each.path for log, each in self._on_record().items() if database.has_writers(log)}
            for path in active - locks.keys():
                with suppress(OSError):
                    locks[path] = Pending(path).watching()
            stopped = stop.wait(_WATCH_POLL)
            for path in [path for path in locks if stopped or path not in active]:
                locks.pop(path).release()
            if stopped:
                return


def personal_app(workspaces: OwnWorkspaces) -> tuple[FastAPI, str]:
    """The application, and the one token that opens it. That token can make no calls."""
    token, person = secrets.token_urlsafe(32), Principal(user_name(), TokenRole.APPROVER)

    def authenticate(given: str) -> Principal | None:
        return person if hmac.compare_digest(given.encode(), token.encode()) else None

    return create_app(workspaces, authenticate, routers), token
