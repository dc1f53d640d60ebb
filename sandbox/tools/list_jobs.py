"""The list_jobs tool."""

from dataclasses import asdict

from sandbox.model import Effect, Job
from sandbox.policy import Intent, PolicyContext
from sandbox.tools.base import Arguments, Outcome, Tool, ToolContext


def describe(job: Job) -> str:
    ended = "stopped" if job.exit_code is None else f"exited with {job.exit_code}"
    return f"Job {job.id}, {'running' if job.running else ended}: {job.command[:200]}"


class ListJobs(Tool[Arguments]):
    name = "list_jobs"
    description = "List the background jobs that bash started, and whether each still runs."
    arguments = Arguments
    effect = Effect.READ_ONLY

    def intent(self, args: Arguments, scene: PolicyContext) -> Intent:
        return Intent(self.name, self.effect)

    def run(self, args: Arguments, context: ToolContext) -> Outcome:
        jobs = context.jobs.all()
        text = "\n".join(map(describe, jobs)) or "There are no jobs. Start one with bash and background=true."
        return Outcome(text, data={"jobs": [asdict(job) for job in jobs]})


TOOL = ListJobs()
