"""What every step has: its verdict, its request, and how a tool's outcome becomes a result."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Protocol, cast

from sandbox.approval import Request
from sandbox.errors import ToolError
from sandbox.fs.paths import within
from sandbox.lanes.lane import LiveLane
from sandbox.lanes.pool import Lease
from sandbox.model import (
    NO_ACCESS,
    Access,
    Change,
    Effect,
    Lane,
    Note,
    Remedy,
    Result,
    Runner,
    Status,
    Verdict,
)
from sandbox.pipeline import messages
from sandbox.pipeline.decide import Decision
from sandbox.pipeline.job_notes import job_notes
from sandbox.pipeline.services import Caller, Services
from sandbox.pipeline.shell_memory import without_secrets
from sandbox.shell import analyse
from sandbox.shell.exports import Variables
from sandbox.tools.base import Outcome, Tool, ToolContext
from sandbox.workspace.door import Preview
from sandbox.workspace.secrets.masking import Masking
from sandbox.workspace.watched_files import about_to_replace


class _InLane(Protocol):
    """Every runner that a command is given."""

    @property
    def lane(self) -> LiveLane: ...


class Step(ABC):
    changes: tuple[Change, ...] = ()
    """What the step would change, where that is known beforehand."""
    touched: tuple[str, ...] | None = ()
    """After `take`: the paths that changed beyond `changes`, or None if they could not be observed."""
    already_taken = False
    """Whether it is out of our hands, so that it is too late to refuse, and no model reads our result."""

    def __init__(self, services: Services, caller: Caller, decision: Decision) -> None:
        self._services, self._workspace, self._caller = services, services.workspace, caller
        self.decision = decision
        self.verdict = decision.verdict
        """Whether the step is allowed, asked or denied. After a preview, it is the verdict on the changes."""

    @abstractmethod
    def take(self) -> Result: ...

    def binding(self) -> str:
        """A digest of exactly what `take` would do."""
        return self.decision.binding()

    def request(self) -> Request:
        call, changes = self.decision.call, self._workspace.secrets.masked(self.changes)
        path = self._workspace.path
        return Request(call.id, path, call.tool, call.args, call.cwd, self.verdict, changes, binding=self.binding())

    def hand_over(self) -> None:  # noqa: B027
        """An agent is about to be told to go on. Most steps are still ours to take, when it comes back."""

    def deny(self, verdict: Verdict) -> Result:
        return self.refuse(messages.denied(verdict))

    def refuse(self, why: str) -> Result:
        return self.stopped(Status.DENIED, why)

    def stopped(self, status: Status, why: str) -> Result:
        """The result of not taking the step."""
        return Result(status, why, changes=self.changes)

    def clean_up(self, result: Result) -> None:  # noqa: B027
        """Free what the step holds, however the call has ended."""

    def _lease(self, lane: Lane, access: Access = NO_ACCESS) -> Lease:
        return self._workspace.lease(lane, access, self.decision.call.run_as)

    def _tool_context(self, runner: Runner, lane: Lane, own: Masking | None = None) -> ToolContext:
        """`own` is masked in this call's output, beside the secrets that are masked in every call's."""
        decision, caller, secrets = self.decision, self._caller, self._workspace.secrets
        if decision.intent.edits and lane is Lane.WRITE and not self._workspace.root:
            top = self._workspace.path
            about_to_replace(top, (path[len(top) + 1 :] for path in decision.intent.edits if within(path, top)))
        if (command := decision.intent.command) is not None:
            may_run_git = "git" in command or decision.verdict.effect is not Effect.READ_ONLY
            runner = secrets.runner(runner, may_run_git, own)
        return ToolContext(
            decision.context,
            decision.policy,
            decision.intent,
            lane,
            runner,
            secrets.jobs,
            self._workspace.repository,
            secrets.masking,
            self._services.seen,
            caller.on_output,
            caller.cancel,
            caller.loop,
            caller.exact_output,
            self._workspace.lanes.jobs.type,
        )

    def _run_tool(self, runner: Runner, lane: Lane, own: Masking | None = None) -> Outcome:
        tool = self.decision.tool
        assert isinstance(tool, Tool)
        try:
            with self._reaching_jobs(runner, lane):
                outcome = tool.run(self.decision.args, self._tool_context(runner, lane, own))
            self._workspace.secrets.refuse_bytes(outcome.data)
        except ToolError as error:
            return messages.outcome_of(error, self._caller.phrases)
        if self.decision.intent.command is not None and "variables" in outcome.data:
            access, mask = self.decision.verdict.access, self._workspace.secrets.text
            kept, notes = without_secrets(self._variables, outcome.data["variables"], access, mask)
            notes = () if self._caller.shell is None else notes
            return replace(outcome, data={**outcome.data, "variables": kept}, notes=outcome.notes + notes)
        return outcome

    def _reaching_jobs(self, runner: Runner, lane: Lane) -> AbstractContextManager[None]:
        """Let a command in a read lane or a view reach the jobs' ports. A plain reader is spared the cost."""
        intent, context, ports = self.decision.intent, self.decision.context, self._workspace.ports
        if intent.command is None or lane is Lane.WRITE or not ports.busy:
            return nullcontext()
        script = analyse(intent.command, intent.cwd or context.cwd, context.home, context.workspace)
        if lane is Lane.READ and script.effect is Effect.READ_ONLY and not any(c.local for c in script.commands):
            return nullcontext()
        return ports.joined(cast("_InLane", runner).lane, approved=False)

    @property
    def _variables(self) -> Variables:
        """Those that the command starts with."""
        return getattr(self.decision.args, "variables", {})

    def _run_on_a_view(self) -> Preview[Outcome]:
        """Raises `NoView` if nothing could run."""
        call, cancel = self.decision.call, self._caller.cancel
        preview = self._workspace.preview(call.id, lambda runner: self._run_tool(runner, Lane.PREVIEW), cancel)
        return replace(preview, outcome=self._with_hints(preview.outcome, Lane.PREVIEW, preview.notes))

    def _with_hints(self, outcome: Outcome, lane: Lane, notes: tuple[Note, ...]) -> Outcome:
        """Add the lane's notes, and say where the sandbox may have shaped what a command printed."""
        intent, verdict = self.decision.intent, self.decision.verdict
        if intent.command is not None and outcome.ending:
            if verdict.lane is not lane or outcome.host_ports:
                access = replace(verdict.access, ports=outcome.host_ports or verdict.access.ports)
                verdict = replace(verdict, lane=lane, access=access)
            cwd = intent.cwd or self.decision.call.cwd
            output, environ = outcome.stdout + outcome.stderr, self._caller.environ
            notes += self._workspace.explain(verdict, intent.command, cwd, output, environ, intent.prelude)
            may_connect = lane is not Lane.WRITE and verdict.effect is not Effect.READ_ONLY
            if may_connect and (why := self._workspace.ports.why_unreached(f"{intent.command}\n{output}")):
                notes = (*(note for note in notes if note.remedy is not Remedy.PORTS), *why)
        if outcome.job:
            of_the_job = job_notes(self._workspace, outcome.job, outcome.stdout + outcome.stderr, self._caller.environ)
            notes += tuple(note for note in of_the_job if note not in notes)
        if (outcome.job or outcome.ending) and not self._workspace.root:  # It has no folder in which to publish.
            notes += self._workspace.ports.announce()
        return replace(outcome, notes=outcome.notes + notes) if notes else outcome

    def _result(
        self, outcome: Outcome, lane: Lane, *notes: Note, status: Status | None = None, applied: bool = False
    ) -> Result:
        """The outcome as a result. The shell's directory and variables carry over unless the call was refused."""
        status = status or outcome.status
        stands, shell = status not in (Status.DENIED, Status.PENDING), self._caller.shell
        if stands and shell is not None and outcome.ending and "variables" in outcome.data:
            notes += self._services.shells.update(shell, self._variables, outcome.data["variables"])
        if stands and outcome.cwd and self._caller.cwd is None:
            is_resolved = outcome.cwd == self.decision.call.cwd or self._workspace.root
            self._services.cwd = outcome.cwd if is_resolved else self._workspace.resolve(outcome.cwd)
        worded = messages.worded(outcome.notes + notes, self._caller.phrases)
        output, most = outcome.output, self.decision.tool.max_result
        if len(output) > most:
            output = messages.without_middle(self._workspace.secrets.text(output), most)
        return Result(
            status,
            messages.with_notes(output, worded),
            outcome.exit_code,
            self.changes,
            applied,
            stdout=outcome.stdout,
            stderr=outcome.stderr,
            notes=worded,
            data=outcome.data,
            images=outcome.images,
            lane=lane,
            ending=outcome.ending,
            job=outcome.job,
            cwd=outcome.cwd,
        )
