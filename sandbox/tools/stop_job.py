"""The stop_job tool."""

from dataclasses import asdict

from pydantic import Field

from sandbox.model import Effect
from sandbox.policy import Intent, PolicyContext
from sandbox.tools.base import Arguments, Outcome, Tool, ToolContext
from sandbox.tools.list_jobs import describe


class StopJobArguments(Arguments):
    job: str = Field(coerce_numbers_to_str=True, description="The job's id.")


class StopJob(Tool[StopJobArguments]):
    name = "stop_job"
    description = "Stop a background job, and every process that it started."
    arguments = StopJobArguments
    effect = Effect.MUTATING
    concurrent = False

    def intent(self, args: StopJobArguments, scene: PolicyContext) -> Intent:
        # Ending the sandbox's own job changes nothing in the workspace or outside, so nobody is asked.
        return Intent(self.name, Effect.READ_ONLY)

    def run(self, args: StopJobArguments, context: ToolContext) -> Outcome:
        job = context.jobs.stop(args.job)
        return Outcome(describe(job), data=asdict(job), job=job.id)


TOOL = StopJob()
