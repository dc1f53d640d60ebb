"""list_jobs, job_output and stop_job: the tools for the background jobs that bash starts."""

from dataclasses import asdict

from pydantic import Field

from sandbox.model import Effect, Job
from sandbox.policy import Intent, PolicyContext
from sandbox.tools.base import Outcome, Tool, ToolArguments, ToolContext
from sandbox.tools.bash import MAX_STREAM, stream_text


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
        text = stream_text(captured)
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
