"""list_jobs, job_output, job_input and stop_job: the tools for the background jobs that bash starts."""

import os
from dataclasses import asdict
from time import monotonic

from pydantic import Field, field_validator
from pydantic.json_schema import SkipJsonSchema

from sandbox.errors import ToolError
from sandbox.model import Effect, Job
from sandbox.policy import Intent, PolicyContext
from sandbox.policy.context import JobTerminal
from sandbox.shell.keystrokes import unsent_after
from sandbox.tools.base import Outcome, Tool, ToolArguments, ToolContext
from sandbox.tools.bash import MAX_STREAM, stream_text

MAX_TYPED = 32_000
"""Characters that one call types, with those of the same command that earlier calls typed."""
_CHECK_CANCEL_EVERY = 2.0


def _describe(job: Job) -> str:
    ended = "stopped" if job.exit_code is None else f"exited with {job.exit_code}"
    return f"Job {job.id}, {'running' if job.running else ended}: {job.command[:200]}"


class ListJobs(Tool[ToolArguments]):
    name = "list_jobs"
    description = "List the background jobs that bash started, and whether each still runs."
    arguments = ToolArguments
    effect = Effect.READ_ONLY

    def intent(self, args: ToolArguments, policy_context: PolicyContext) -> Intent:
        return Intent(self.name, self.effect)

    def run(self, args: ToolArguments, context: ToolContext) -> Outcome:
        jobs = context.jobs.all()
        text = "\n".join(map(_describe, jobs)) or "There are no jobs. Start one with bash and background=true."
        return Outcome(text, data={"jobs": [asdict(job) for job in jobs]})


class JobArguments(ToolArguments):
    job: str = Field(coerce_numbers_to_str=True, description="The job's id.")


class JobOutputArguments(JobArguments):
    wait: float = Field(0, ge=0, le=60, description="Seconds to wait if there is nothing new yet.")


class JobOutput(Tool[JobOutputArguments]):
    name = "job_output"
    description = "Read what a background job has written since you last read it."
    arguments = JobOutputArguments
    effect = Effect.READ_ONLY

    def intent(self, args: JobOutputArguments, policy_context: PolicyContext) -> Intent:
        return Intent(self.name, self.effect)

    def run(self, args: JobOutputArguments, context: ToolContext) -> Outcome:
        job, captured = context.jobs.output(args.job, args.wait, MAX_STREAM)
        return _with_output(job, stream_text(captured))


class JobInputArguments(JobArguments):
    text: str = Field(
        min_length=1,
        max_length=MAX_TYPED,
        description="The keys to type. \\n is Enter, \\u0003 Ctrl-C, \\u0004 Ctrl-D.",
    )
    wait: float = Field(2, ge=0, le=60, description="The most seconds to wait for the answer.")
    terminal: SkipJsonSchema[JobTerminal | str] = "There is no such job."
    """The job's terminal, or why it has none. The pipeline fills it in."""

    @field_validator("text")
    @classmethod
    def _refuse_broken_text(cls, text: str) -> str:
        os.fsencode(text)
        return text


class JobInput(Tool[JobInputArguments]):
    name = "job_input"
    description = (
        "Type into a job that bash started with tty=true, and read what it has written since you last read it. "
        "Send whole lines where you can."
    )
    arguments = JobInputArguments
    effect = Effect.UNKNOWN
    concurrent = False

    def intent(self, args: JobInputArguments, policy_context: PolicyContext) -> Intent:
        if isinstance(args.terminal, str):
            raise ToolError(args.terminal)
        if len(unsent_after(args.terminal.unsent, args.text, args.terminal.shell)) > MAX_TYPED:
            raise ToolError(f"One command can have at most {MAX_TYPED:,} characters. Type Ctrl-C to drop it.")
        return Intent(self.name, self.effect, typed=(args.text, args.terminal))

    def run(self, args: JobInputArguments, context: ToolContext) -> Outcome:
        terminal = args.terminal
        assert isinstance(terminal, JobTerminal)
        assert context.type_into
        if not any(job.id == args.job and job.command == terminal.command for job in context.jobs.all()):
            raise ToolError(f"Nothing was typed: job {args.job} belonged to a sandbox that has closed.")
        then_unsent = unsent_after(terminal.unsent, args.text, terminal.shell)
        context.type_into(args.job, args.text, terminal.unsent, then_unsent)
        text, deadline = "", monotonic() + args.wait
        while True:
            wait = min(max(deadline - monotonic(), 0), _CHECK_CANCEL_EVERY)
            job, captured = context.jobs.output(args.job, wait, MAX_STREAM)
            text += stream_text(captured)
            # A program that waits for more has its cursor after a prompt, or somewhere on a full screen.
            answered = not job.running or len(text) >= MAX_STREAM or text[-1:] not in ("", "\n")
            if answered or monotonic() >= deadline or (context.cancel and context.cancel.cancelled):
                return _with_output(job, text)


def _with_output(job: Job, text: str) -> Outcome:
    return Outcome(f"{_describe(job)}\n{text or '(no new output)'}", data=asdict(job), stdout=text, job=job.id)


class StopJob(Tool[JobArguments]):
    name = "stop_job"
    description = "Stop a background job, and every process that it started."
    arguments = JobArguments
    effect = Effect.MUTATING
    concurrent = False

    def intent(self, args: JobArguments, policy_context: PolicyContext) -> Intent:
        # Ending the sandbox's own job changes nothing in the workspace or outside, so nobody is asked.
        return Intent(self.name, Effect.READ_ONLY)

    def run(self, args: JobArguments, context: ToolContext) -> Outcome:
        job = context.jobs.stop(args.job)
        return Outcome(_describe(job), data=asdict(job), job=job.id)
