"""Runs a tool in its lane. Only a command that has been given more, or that meets jobs, pays for the wiring."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from sandbox.model import Lane

if TYPE_CHECKING:
    from sandbox.lanes.pool import Lease
    from sandbox.pipeline.judged import Judged
    from sandbox.tools.base import Outcome


def run(judged: Judged, visit: Lease, lane: Lane) -> Outcome:
    parts, access = judged.parts, judged.verdict.access
    if judged.intent.command is None:
        outcome = judged.run(visit, lane)
        if parts.has_jobs and "running" in outcome.data and not outcome.data["running"]:
            parts.switchboard.update()  # a job is over, so its ports are free by the time that the model hears of it
        return outcome
    if access.network or access.env or access.files or access.ports or access.ssh_agent:
        return _supplied(judged, visit, lane)
    if lane is Lane.WRITE and parts.has_jobs:
        with parts.switchboard.joined(visit.lane):
            return judged.run(visit, lane)
    outcome = judged.run(visit, lane)
    if outcome.data.get("job"):
        parts.switchboard.add(visit.lane)
    return outcome


def _supplied(judged: Judged, visit: Lease, lane: Lane) -> Outcome:
    from sandbox.pipeline.supplied import Supplied

    runner = Supplied(judged, visit)
    try:
        outcome = judged.run(runner, lane, runner.masking)
    finally:
        notes = runner.end()
    return replace(outcome, notes=outcome.notes + notes, host_ports=runner.host_ports)
