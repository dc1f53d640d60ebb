"""Adds to a call's arguments what earlier calls left behind and this one depends on.

That is a command's variables, and the terminal that text is typed into. The verdict, the prompt, the record, a pending
request's binding and a replay then all have it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from sandbox.errors import LaneError, ToolError
from sandbox.model import NO_ACCESS
from sandbox.pipeline.services import Caller, Services
from sandbox.places import host_home
from sandbox.policy.context import JobTerminal
from sandbox.shell.keystrokes import is_interactive_shell, may_start_a_shell


def with_state(services: Services, caller: Caller, tool: str, args: Mapping[str, Any]) -> Mapping[str, Any]:
    if tool == "bash" and (variables := services.shells.variables(caller.shell)):
        return {**args, "variables": dict(variables)}
    if tool == "job_input":  # Whatever the caller says of the terminal is replaced.
        try:
            return {**args, "terminal": asdict(_terminal(services, str(args.get("job"))))}
        except (ToolError, LaneError) as error:
            return {**args, "terminal": str(error)}
    return args


def _terminal(services: Services, job: str) -> JobTerminal:
    facts = services.workspace.lanes.jobs.terminal(job)
    shells = [cwd for cwd, words in facts.readers if is_interactive_shell(words) and cwd.startswith("/")]
    is_shell = bool(shells) or may_start_a_shell(facts.command, facts.cwd, host_home())
    return JobTerminal(facts.command, (facts.cwd, *shells)[-1], is_shell, facts.unsent, facts.access != NO_ACCESS)
