"""bash: one command line, run in the lane that its verdict chose."""

from __future__ import annotations

import os
from typing import Annotated

from pydantic import Field, field_validator
from pydantic.json_schema import SkipJsonSchema

from sandbox.errors import ToolError
from sandbox.model import Captured, Effect, Ending, Finished, Lane, Limits, Note, Process, Remedy, Status
from sandbox.policy import Intent, PolicyContext
from sandbox.shell import analyse, exports
from sandbox.text import plural, size
from sandbox.tools.base import Outcome, Tool, ToolArguments, ToolContext

MAX_STREAM = 30_000
"""Bytes of each stream that a result holds."""


class BashArguments(ToolArguments):
    command: str = Field(description="The bash command line.")
    timeout: float | None = Field(
        None, gt=0, allow_inf_nan=False, description="Seconds before the command is stopped. Usually 60."
    )
    cwd: str | None = Field(None, description="The folder to run in, for this call only.")
    background: bool = Field(False, description="Start it as a job, such as a server, and return at once.")
    tty: bool = Field(False, description="Give the job a terminal, to drive a REPL or a debugger with job_input.")
    direct: bool = Field(
        False, description="Run on the real workspace, beside the jobs, and not on a preview. May need approval."
    )
    network: bool = Field(False, description="Run directly, and with the network. May need approval.")
    files: list[str] = Field([], description="Hidden files, or folders outside, that it needs. May need approval.")
    ports: list[Annotated[int, Field(ge=1, le=65535)]] = Field(
        [], description="Ports on the user's machine that it needs. May need approval."
    )
    variables: SkipJsonSchema[dict[str, str | None]] = {}  # noqa: RUF012
    """What earlier calls exported or unset. The pipeline fills it in."""

    @field_validator("variables")
    @classmethod
    def _refuse_odd_variables(cls, variables: dict[str, str | None]) -> dict[str, str | None]:
        if exports.is_too_much(variables) or not all(exports.can_carry_over(*each) for each in variables.items()):
            raise ValueError("leave it out, and use `export` in the command")
        return variables

    @field_validator("files")
    @classmethod
    def _refuse_odd_paths(cls, paths: list[str]) -> list[str]:
        if not all(path and b"\0" not in os.fsencode(path) for path in paths):
            raise ValueError("each must be a path, such as .env or ../library")
        return paths

    @field_validator("command", "cwd")
    @classmethod
    def _refuse_nul(cls, text: str | None) -> str | None:
        if text is not None and b"\0" in os.fsencode(text):
            raise ValueError("bash cannot take a NUL character; write it as an escape, as in printf '\\0'")
        return text


class Bash(Tool[BashArguments]):
    name = "bash"
    description = (
        "Run a bash command in the sandbox. The working directory and exported variables carry over to the next "
        "call. Read-only commands run at once. The policy may run others offline on a preview of the "
        "workspace, and the result then says whether their changes were kept. /tmp is free scratch space. Stdin is "
        "empty. To read, search or edit files, prefer the tools made for that."
    )
    arguments = BashArguments
    later_arguments = frozenset({"tty", "files", "ports", "variables"})
    effect = Effect.UNKNOWN

    def intent(self, args: BashArguments, policy_context: PolicyContext) -> Intent:
        if not args.command.strip():
            raise ToolError("command is empty. Send the bash command line to run.")
        if args.tty and not args.background:
            raise ToolError("Only a job can have a terminal. Set background=true too, and type with job_input.")
        return Intent(
            self.name,
            self.effect,
            command=args.command,
            cwd=policy_context.cwd
            if args.cwd is None
            else policy_context.resolve(os.path.join(policy_context.cwd, args.cwd)),
            direct=args.direct,
            network=args.network,
            files=tuple(args.files),
            ports=tuple(args.ports),
            background=args.background,
            prelude=_judged_prelude(args, policy_context),
        )

    def run(self, args: BashArguments, context: ToolContext) -> Outcome:
        limits = context.policy.limits
        process = Process(
            args.command,
            context.intent.cwd or context.cwd,
            min(args.timeout or limits.timeout, limits.max_timeout),
            keep=MAX_STREAM,
            keep_children=context.lane is Lane.WRITE,
            on_output=context.on_output,
            exact_output=context.exact_output,
            cancel=context.cancel,
            prelude=exports.prelude_to_run(args.variables),
            tty=args.tty,
        )
        if args.background:
            job = context.runner.start(process)
            typing = " Type into it with job_input." if args.tty else ""
            return Outcome(_job_started(job.id).worded() + typing, data={"job": job.id}, job=job.id)
        return _outcome(context.runner.run(process), process, limits, args.variables, carry_cwd=args.cwd is None)


def _judged_prelude(args: BashArguments, context: PolicyContext) -> str:
    """An active virtualenv's PATH is left out for a line of plain readers, none of which the virtualenv can replace.

    They then keep the read lane, and are spared a preview. VIRTUAL_ENV still keeps any allow rule from covering them.
    """
    folder = exports.virtualenv_programs(args.variables)
    if folder and context.in_workspace(context.resolve(folder)):
        without = exports.prelude({name: value for name, value in args.variables.items() if name != "PATH"})
        script = analyse(args.command, context.cwd, context.home, context.workspace, prelude=without)
        programs = context.names_in(folder) if script.effect is Effect.READ_ONLY else None
        named = {command.program for command in script.commands}
        if programs and named.isdisjoint(programs) and not exports.replaces_a_plain_tool(programs):
            return without
    return exports.prelude(args.variables)


def _outcome(
    finished: Finished, process: Process, limits: Limits, before: exports.Variables, *, carry_cwd: bool
) -> Outcome:
    stdout, stderr = stream_text(finished.stdout), stream_text(finished.stderr)
    notes = []
    if finished.ending is not Ending.EXIT:
        notes.append(_why_ended(finished.ending, process.timeout, limits))
    if finished.job:
        notes.append(_job_started(finished.job))
    if finished.killed_children:
        left = plural(finished.killed_children, "process", "processes")
        notes.append(Note(f"{left} outlived the command and had to end. To keep one running,", Remedy.BACKGROUND))

    sections = [stdout] if stdout else []
    if stderr:
        sections.append(f"[stderr]\n{stderr}")
    if not sections:
        sections.append("(no output)")
    if finished.exit_code:
        sections.append(f"[exit code {finished.exit_code}]")
    output = "".join(section.removesuffix("\n") + "\n" for section in sections[:-1]) + sections[-1]

    status = Status.OK if finished.exit_code == 0 and finished.ending is Ending.EXIT else Status.ERROR
    variables = finished.variables and {n: v for n, v in finished.variables.items() if exports.can_carry_over(n, v)}
    return Outcome(
        output,
        Status.TIMEOUT if finished.ending is Ending.TIMEOUT else status,
        data={
            "ending": finished.ending.value,
            "job": finished.job,
            "stdout_bytes": finished.stdout.size,
            "stderr_bytes": finished.stderr.size,
            "stdout_file": finished.stdout.file,
            "stderr_file": finished.stderr.file,
            **({} if variables is None or variables == before else {"variables": variables}),
        },
        exit_code=finished.exit_code,
        stdout=stdout,
        stderr=stderr,
        notes=tuple(notes),
        cwd=finished.cwd if carry_cwd else None,
        ending=finished.ending,
        job=finished.job,
    )


def _job_started(job: str) -> Note:
    return Note(f"Running in the background as job {job}.", Remedy.FOLLOW_JOB)


def _why_ended(ending: Ending, timeout: float, limits: Limits) -> Note:
    if ending is Ending.CANCELLED:
        return Note("The call was cancelled, and the command was stopped.")
    if ending is Ending.TIMEOUT:
        stopped = f"Timed out after {timeout:g} s, and the command was stopped."
        if timeout < limits.max_timeout:
            return Note(f"{stopped} A call can have up to {limits.max_timeout:g} s.", Remedy.LONGER_TIMEOUT)
        return Note(f"{stopped} That is the most that the policy's limits.max_timeout allows.", Remedy.BACKGROUND)
    if ending is Ending.EXPOSED:
        return Note(
            "The command was stopped, because a hidden or protected file was created or replaced outside the sandbox "
            "while it ran. Run it again."
        )
    limit = {
        Ending.MEMORY: f"{size(limits.memory)} of memory",
        Ending.PROCESSES: plural(limits.processes, "process", "processes"),
        Ending.SCRATCH: f"{size(limits.scratch)} of scratch space",
        Ending.VIEW: f"{size(limits.view)} of changes in a preview",
    }[ending]
    return Note(f"The command hit the sandbox's limit of {limit}. The user can raise limits.{ending} in the policy.")


def stream_text(stream: Captured) -> str:
    """A captured stream as text for the model: all of it, or its head and tail around a note on what was cut."""
    cut = stream.size - len(stream.head) - len(stream.tail)
    if cut <= 0:
        return (stream.head + stream.tail).decode(errors="replace")
    head = stream.head.decode(errors="replace")
    tail = stream.tail.decode(errors="replace")
    what = f"The first {size(stream.saved)} are" if 0 < stream.saved < stream.size else "The whole is"
    where = f" {what} in {stream.file}: use read_file or grep on it." if stream.file else ""
    return f"{head}\n[sandbox: {size(cut)} of {size(stream.size)} cut here.{where}]\n{tail}"
