"""The service's open sandboxes. Callers share one only if they agree on all that shapes it."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Lock

from sandbox.api import Sandbox
from sandbox.policy.source import LayerSource

MAX_UNUSED = 4
"""Unused sandboxes to keep warm."""
LONGER_WITH_VARIABLES = 32
"""How many times longer an idle sandbox stays if a shell has variables, so that a break does not end a virtualenv."""


class WrongWorkspace(Exception):
    """The call belongs to another workspace's service."""

    def __init__(self, workspace: str) -> None:
        self.workspace = workspace


@dataclass(slots=True, eq=False)
class _Pooled:
    box: Sandbox
    options: tuple[str, str, LayerSource | None]
    users: int = 0
    used: float = 0.0

    def is_idle(self, seconds: float) -> bool:
        return time.monotonic() - self.used > seconds * (LONGER_WITH_VARIABLES if self.box.has_variables else 1)


class SandboxPool:
    def __init__(self, workspace: str) -> None:
        self.workspace = workspace
        self._lock = Lock()
        self._open: list[_Pooled] = []

    @contextmanager
    def using(
        self, workspace: str, policy: str, backend: str, environ: Mapping[str, str], rules: LayerSource | None = None
    ) -> Iterator[Sandbox]:
        """Borrow a sandbox. Enter this before any side effect: after `WrongWorkspace`, the whole call is repeated.

        `policy` is a shipped name or an absolute path. `rules` are an agent's own, and shape the lanes' mounts too.
        """
        if workspace != self.workspace:
            raise WrongWorkspace(workspace)
        options = policy, backend, rules
        with self._lock:
            entry = next((e for e in self._open if e.options == options and _has_same_variables(e.box, environ)), None)
            if entry is None:
                entry = _Pooled(
                    Sandbox(workspace, policy=policy, backend=backend, environ=environ, rules=rules), options
                )
                self._open.append(entry)
            entry.users += 1
        try:
            yield entry.box
        finally:
            with self._lock:
                entry.users -= 1
                entry.used = time.monotonic()

    def any_open(self) -> bool:
        return bool(self._open)

    def close_unused(self, idle: float) -> None:
        """A running job counts as use, so that there is time to read its output after it ends."""
        with self._lock:
            unused = []
            for entry in self._open:
                if entry.users or any(job.running for job in entry.box.jobs):
                    entry.used = time.monotonic()
                else:
                    unused.append(entry)
            unused.sort(key=lambda entry: -entry.used)
            closing = [e for rank, e in enumerate(unused) if rank >= MAX_UNUSED or e.is_idle(idle)]
            self._open = [entry for entry in self._open if entry not in closing]
        for entry in closing:
            entry.box.close()

    def close(self) -> None:
        with self._lock:
            closing, self._open = self._open, []
        for entry in closing:
            entry.box.close()


def _has_same_variables(box: Sandbox, environ: Mapping[str, str]) -> bool:
    """Whether the variables that the policy passes on to every command are this caller's too."""
    policy = box.policy
    return policy.env_from(environ) == policy.env
