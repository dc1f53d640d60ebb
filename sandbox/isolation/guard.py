"""Decides what each lane sees, and keeps that true while the workspace changes."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandbox.isolation.plan import Mode, Mount, Plan
from sandbox.model import NO_ACCESS, Access, Lane, Verdict

_WORKSPACE_MODE = {Lane.READ: Mode.READ, Lane.PREVIEW: Mode.VIEW, Lane.WRITE: Mode.WRITE}


@dataclass(slots=True)
class Observation:
    touched: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()


class Guard:
    def __init__(self, workspace: str, policy: Any, scratch: Path) -> None:
        self._workspace, self._policy, self._scratch = workspace, policy, scratch
        self._plans: dict[Lane, Plan] = {}

    def use(self, policy: Any) -> None:
        self._policy = policy

    def plan(self, lane: Lane, access: Access = NO_ACCESS) -> Plan:
        if lane not in self._plans:
            self._plans[lane] = self._build(lane)
        return self._plans[lane]

    @contextmanager
    def observe(self, access: Access = NO_ACCESS) -> Iterator[Observation]:
        yield Observation()

    def explain(self, verdict: Verdict, command: str, cwd: str, outcome_text: str) -> tuple[str, ...]:
        return ()

    def close(self) -> None:
        self._plans.clear()

    def _build(self, lane: Lane) -> Plan:
        mounts = [Mount(self._workspace, self._workspace, _WORKSPACE_MODE[lane])]
        for name, target in (("tmp", "/tmp"), (f"{lane}/home", "/sandbox/home"), (f"{lane}/tmp", "/sandbox/tmp")):
            (self._scratch / name).mkdir(parents=True, exist_ok=True)
            mounts.append(Mount(str(self._scratch / name), target, Mode.WRITE))
        shown = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache", "/etc/passwd"]
        for path in filter(os.path.exists, shown):
            link = os.path.islink(path)
            mounts.append(Mount(os.readlink(path), path, Mode.LINK) if link else Mount(path, path))
        python = os.path.realpath(sys.executable)
        if not sys.base_prefix.startswith("/usr"):
            mounts.append(Mount(sys.base_prefix, sys.base_prefix))
        env = {"HOME": "/sandbox/home", "TMPDIR": "/sandbox/tmp", "LANG": "C.UTF-8", "TERM": "dumb"}
        env |= {"PATH": f"{os.path.dirname(python)}:/usr/local/bin:/usr/bin:/bin", "PAGER": "cat", "EDITOR": "false"}
        return Plan(tuple(sorted(mounts, key=lambda mount: mount.target.count("/"))), tuple(env.items()), python)
