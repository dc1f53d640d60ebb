"""The job_output tool."""

from dataclasses import asdict

from pydantic import Field

from sandbox.model import Effect
from sandbox.policy import Intent, PolicyContext
from sandbox.tools.base import Arguments, Outcome, Tool, ToolContext
from sandbox.tools.list_jobs import describe
from sandbox.tools.output import KEEP, stream_text


class JobOutputArguments(Arguments):
    job: str = Field(coerce_numbers_to_str=True, description="The job's id.")
    wait: float = Field(0, ge=0, le=60, description="Seconds to wait if there is nothing new yet.")


class JobOutput(Tool[JobOutputArguments]):
    name = "job_output"
    description = "Read what a background job has written since you last read it."
    arguments = JobOutputArguments
    effect = Effect.READ_ONLY

    def intent(self, args: JobOutputArguments, scene: PolicyContext) -> Intent:
        return Intent(self.name, self.effect)

    def run(self, args: JobOutputArguments, context: ToolContext) -> Outcome:
        job, captured = context.jobs.output(args.job, args.wait, KEEP)
        text = stream_text(captured)
        return Outcome(f"{describe(job)}\n{text or '(no new output)'}", data=asdict(job), stdout=text, job=job.id)


TOOL = JobOutput()
