"""A job's notes: those that its command would have had in the foreground, each once, as its output comes."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from sandbox.errors import ToolError
from sandbox.model import Action, Effect, Lane, Note, Verdict
from sandbox.policy import Intent
from sandbox.workspace.door import Workspace
from sandbox.workspace.tmp import named_in


def job_notes(workspace: Workspace, job: str, output: str, environ: Mapping[str, str]) -> tuple[Note, ...]:
    """For a result that starts a job, or that holds some of its output."""
    jobs = workspace.lanes.jobs
    with suppress(ToolError):  # The job has been forgotten meanwhile.
        process, access = jobs.started_as(job)
        command, failed = jobs.get(job).command, bool(jobs.get(job).exit_code)
        verdict = Verdict(Effect.UNKNOWN, Action.ALLOW, "", lane=Lane.WRITE, access=access)
        notes = workspace.explain(verdict, command, process.cwd, output, environ, process.prelude)
        if workspace.root:
            return jobs.not_yet_told(job, notes)
        named = named_in(Intent("bash", Effect.UNKNOWN, command, process.cwd), workspace.policy_context(process.cwd))
        return jobs.not_yet_told(job, notes + workspace.tmp.explain(named, output, failed))
    return ()
