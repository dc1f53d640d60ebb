"""What belongs to whoever makes a call, and not to the sandbox."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sandbox.cancel import Cancel

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from sandbox.approval import AnyApprover
    from sandbox.model import OnOutput


@dataclass(frozen=True, slots=True)
class Caller:
    approver: AnyApprover | None = None
    cwd: str | None = None
    """Where the call starts. None uses, and moves, the sandbox's own working directory."""
    on_output: OnOutput | None = None
    exact_output: bool = False
    cancel: Cancel = field(default_factory=Cancel)
    environ: Mapping[str, str] = field(default_factory=lambda: os.environ)
    """Where a rule's `with` finds its variables and the SSH agent."""
    run: str = ""
    agent: str = ""
    via: str = "api"
    loop: AbstractEventLoop | None = None
    """Where async approvers and tools run."""
