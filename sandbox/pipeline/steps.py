"""The last step of a call, in its five forms.

    Run       run a tool in its lane
    Write     write the change that a file tool has drafted
    Apply     apply the changes that a preview has made
    Undo      take an earlier call back
    External  let an agent's own tool run

`prepare_step` does all that needs no approval to arrive at one, and changes nothing in the workspace. Only `take` does,
and only after the record is on disk. Whether a step may be taken is for call.py to say.
"""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any

from sandbox.approval import Request
from sandbox.errors import ChangeError, SandboxError, ToolError
from sandbox.external import ExternalReport
from sandbox.lanes.pool import Lease
from sandbox.model import (
    NO_ACCESS,
    Action,
    Change,
    Effect,
    Ending,
    Lane,
    Note,
    Result,
    Runner,
    Status,
    Verdict,
)
from sandbox.pipeline import messages
from sandbox.pipeline.access import RunnerWithAccess
from sandbox.pipeline.decide import Decision, decide_again, judge_preview, without_reads
from sandbox.pipeline.services import Caller, Services
from sandbox.pipeline.special_tools import ExternalTool, UndoArguments, UndoTool
from sandbox.tools.base import Draft, EditingTool, Outcome, Tool, ToolContext
from sandbox.workspace.changes.change_store import HeldChanges
from sandbox.workspace.door import OwnConflict, Preview
from sandbox.workspace.git import in_git_folder
from sandbox.workspace.mounts.quarantine import permit
from sandbox.workspace.secrets.masking import Masking
from sandbox.workspace.tmp import is_trusted, named_in
from sandbox.workspace.tmp_sync import Stamps
from sandbox.workspace.view_pool import NoView

_NEEDED_A_WRITE = re.compile(r"(?i)read-only file system|unable to open database file|write a readonly database")


class Outdated(Exception):
    """A preview conflicts with another call of ours, so it is worth running again. `result` stands if it is not."""

    def __init__(self, result: Result) -> None:
        self.result = result


def prepare_step(services: Services, caller: Caller, decision: Decision) -> Step | Result:
    """Do all that needs no approval. A preview that changed nothing is already the result."""
    tool, verdict, secrets = decision.tool, decision.verdict, services.workspace.secrets
    if isinstance(tool, UndoTool):
        return Undo(services, caller, decision)
    if isinstance(tool, ExternalTool):
        return External(services, caller, decision).propose(tool)
    if verdict.action is Action.DENY:
        return Run(services, caller, decision)
    if verdict.effect is not Effect.READ_ONLY or verdict.scratch:
        secrets.refuse_masks(decision.call.args)
    if isinstance(tool, EditingTool):
        secrets.refuse_edits(decision.intent.edits)
        return Write(services, caller, decision).draft(tool)
    if verdict.lane is Lane.PREVIEW:
        return Apply(services, caller, decision).run_preview()
    return Run(services, caller, decision)


def resumed_step(services: Services, caller: Caller, decision: Decision, request: Request) -> Step:
    """The step that a deferred request was made from, as it would be now. No preview is run again."""
    if request.previewed:
        return Apply(services, caller, decision).restore(request)
    if isinstance(decision.tool, EditingTool) and decision.verdict.action is not Action.DENY:
        return Write(services, caller, decision).draft(decision.tool)
    if decision.verdict.lane is Lane.PREVIEW:  # It was asked about because no view could be made.
        return Apply(services, caller, decision).directly()
    return Run(services, caller, decision)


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

    def _tool_context(self, runner: Runner, lane: Lane, own: Masking | None = None) -> ToolContext:
        """`own` is masked in this call's output, beside the secrets that are masked in every call's."""
        decision, caller, secrets = self.decision, self._caller, self._workspace.secrets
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
        )

    def _run_tool(self, runner: Runner, lane: Lane, own: Masking | None = None) -> Outcome:
        tool = self.decision.tool
        assert isinstance(tool, Tool)
        try:
            outcome = tool.run(self.decision.args, self._tool_context(runner, lane, own))
            self._workspace.secrets.refuse_bytes(outcome.data)
        except ToolError as error:
            return messages.outcome_of(error, self._caller.phrases)
        return outcome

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
            notes += self._workspace.hints(verdict, intent.command, cwd, outcome.stdout + outcome.stderr)
        return replace(outcome, notes=outcome.notes + notes) if notes else outcome

    def _result(
        self, outcome: Outcome, lane: Lane, *notes: Note, status: Status | None = None, applied: bool = False
    ) -> Result:
        """The outcome as a result. The working directory moves unless the call was refused."""
        status = status or outcome.status
        if outcome.cwd and self._caller.cwd is None and status not in (Status.DENIED, Status.PENDING):
            unmoved = outcome.cwd == self.decision.call.cwd
            self._services.cwd = outcome.cwd if unmoved else self._workspace.resolve(outcome.cwd)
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


class Run(Step):
    """Run the tool in the lane of its verdict."""

    def __init__(self, services: Services, caller: Caller, decision: Decision, tmp_digest: str | None = None) -> None:
        """`tmp_digest` is the digest of the files in /tmp which a person's answer is for. None until one is asked."""
        super().__init__(services, caller, decision)
        self._tmp_digest = tmp_digest
        self._own_tmp = is_trusted(self.verdict.lane, self.verdict.access)
        self._in_tmp = named_in(decision.intent, decision.context)

    def binding(self) -> str:
        if self._tmp_digest is None and self._own_tmp and self._in_tmp.paths:
            self._tmp_digest = self._workspace.tmp.digest(self._in_tmp)
        return self.decision.binding(self._tmp_digest.encode()) if self._tmp_digest else self.decision.binding()

    def request(self) -> Request:
        request, secrets = super().request(), self._workspace.secrets
        if not self._tmp_digest:
            return request
        return replace(request, tmp_files=secrets.masked(self._workspace.tmp.describe(self._in_tmp, secrets.excerpt)))

    def take(self) -> Result:
        workspace, lane = self._workspace, self.verdict.lane
        writes = lane is Lane.WRITE or (lane is Lane.HOST and self.verdict.effect is not Effect.READ_ONLY)
        with self._lock(writes):
            if self._own_tmp:
                workspace.tmp.admit(self._in_tmp, self._tmp_digest)
            if writes:
                self._services.audit.sync()
                self.touched = None
            lease = workspace.lease(Lane.READ if lane is Lane.HOST else lane, self.verdict.access)
            lease.names_tmp = bool(self._in_tmp.paths)
            try:
                with lease:
                    outcome = self._run_in(lease, lane)
            finally:
                if lane is Lane.WRITE:  # A call that touched nothing must not stand in undo's way.
                    self.touched = lease.touched
                    workspace.store.remember_direct(self.decision.call.id, changed=self.touched != ())
        notes: tuple[Note, ...] = lease.notes
        if self._own_tmp and outcome.exit_code is not None:
            notes += workspace.tmp.explain(self._in_tmp, outcome.output, outcome.exit_code != 0)
        if lane is Lane.READ and self._needed_a_write(outcome) and (again := self._read_on_a_view(notes)):
            return again
        return self._result(self._with_hints(outcome, lane, notes), lane)

    def refuse(self, why: str) -> Result:
        """Of several files to read, those that the policy allows by themselves are still read."""
        rest = without_reads(self._workspace, self.decision, Action.ASK, Action.DENY)
        if rest is None or self._caller.cancel.cancelled:
            return super().refuse(why)
        return messages.noted(Run(self._services, self._caller, rest).take(), (Note(why),))

    def _lock(self, writes: bool) -> AbstractContextManager[object]:
        """A user's own tool is a program on the host like any other, so it does not hold up other sandboxes."""
        workspace, cancel = self._workspace, self._caller.cancel
        if self.verdict.lane is Lane.WRITE:
            return workspace.writing(cancel)
        if writes or not self.decision.tool.concurrent:
            return workspace.lock.write(cancel)
        return workspace.lock.read(cancel)

    def _run_in(self, lease: Lease, lane: Lane) -> Outcome:
        """Only a command that has been given more, or that meets jobs, pays for the connections to its lane."""
        access, ports = self.verdict.access, self._workspace.ports
        if self.decision.intent.command is None:
            outcome = self._run_tool(lease, lane)
            if outcome.job and ports.busy:
                ports.update()  # If the job is over, its ports are free by the time that the model hears of it.
            return outcome
        if access.network or access.env or access.files or access.ports or access.ssh_agent:
            runner = RunnerWithAccess(self._services, self._caller, self.decision, lease)
            try:
                outcome = self._run_tool(runner, lane, runner.give_secrets())
            finally:
                notes = runner.end()
            return replace(outcome, notes=outcome.notes + notes, host_ports=runner.host_ports)
        if lane is Lane.WRITE and ports.busy:
            with ports.joined(lease.lane):
                return self._run_tool(lease, lane)
        outcome = self._run_tool(lease, lane)
        if outcome.job:
            ports.add(lease.lane)
        return outcome

    def _needed_a_write(self, outcome: Outcome) -> bool:
        """Whether a reader may have failed only because the workspace is read-only, and can be run a second time."""
        command, verdict = self.decision.intent.command, self.verdict
        if command is None or verdict.access != NO_ACCESS or (verdict.scratch and ">>" in command):
            return False
        silenced = "2>" in command and "sqlite3" in command and (outcome.exit_code or not outcome.stdout)
        errors = outcome.stderr + outcome.stdout if "2>&1" in command or "|&" in command else outcome.stderr
        return bool(silenced or _NEEDED_A_WRITE.search(errors)) and self.decision.context.can_preview

    def _read_on_a_view(self, notes: tuple[Note, ...]) -> Result | None:
        """Run a reader again where it can write, and drop what it writes. None unless all of that was incidental.

        SQLite's side files and caches are no changes in the first place. What git keeps for itself is incidental too.
        """
        try:
            preview = Run(self._services, replace(self._caller, on_output=None), self.decision)._run_on_a_view()
        except NoView:
            return None
        outcome, held = preview.outcome, preview.held
        if preview.error:
            return None
        if held and not all(in_git_folder(change.path) for change in held.changes):
            self._workspace.drop(held)
            return None
        if held:
            held.drop()
            self._workspace.keep_tmp(held.id)
        if show := self._caller.on_output:
            notes += (messages.READ_AGAIN,)
            show("stdout", outcome.stdout)
            show("stderr", outcome.stderr)
        return self._result(outcome, Lane.READ, *notes)


class Write(Step):
    """Write what a file tool has drafted, so that the diff is what gets approved."""

    def draft(self, tool: EditingTool[Any]) -> Write:
        """Work the change out in the read lane. Raises `ToolError`."""
        decision, workspace = self.decision, self._workspace
        with workspace.lock.read(self._caller.cancel), workspace.lease(Lane.READ) as lease:
            draft = tool.draft(decision.args, self._tool_context(lease, Lane.READ))
        self._tool, self._notes = tool, tuple(lease.notes)
        self._draft: Draft = draft
        if draft.before == draft.after:
            self.verdict = replace(self.verdict, action=Action.ALLOW)
        elif decision.context.in_workspace(draft.path):
            self.changes = (replace(draft.change, protected=decision.policy.protects(draft.path, decision.context)),)
        return self

    def binding(self) -> str:
        return self.decision.binding(self._draft.before, self._draft.after)

    def take(self) -> Result:
        workspace, draft, call_id, lane = self._workspace, self._draft, self.decision.call.id, self.verdict.lane
        if draft.before == draft.after:
            return self._result(draft.outcome, Lane.READ, *self._notes)
        cancel = self._caller.cancel
        # A draft with no `changes` is of a file in the sandbox's own /tmp, which no other sandbox writes.
        with workspace.writing(cancel) if self.changes else workspace.lock.write(cancel):
            if self.changes:
                workspace.refuse_open_files([change.path for change in self.changes])
                self._services.audit.sync()
                workspace.store.remember(call_id, draft.path, draft.before, draft.after, draft.change)
            try:
                with workspace.lease(lane, self.verdict.access) as lease:
                    self._tool.commit(draft, self._tool_context(lease, lane))
            except ToolError:
                workspace.store.forget(call_id)
                raise
        return self._result(draft.outcome, lane, *self._notes, *lease.notes, applied=bool(self.changes))


class Apply(Step):
    """Apply exactly the changes that a preview made, without running the command again."""

    _tmp_digest: str | None = None
    """The digest of the files in /tmp which the command names, as the preview found them."""

    def run_preview(self) -> Step | Result:
        """Run the command on a view. Where none can be made, a person is asked about running it for real."""
        tmp_digest = self._workspace.tmp.digest(named_in(self.decision.intent, self.decision.context))
        try:
            preview = self._run_on_a_view()
        except NoView:
            return self.directly()
        outcome = preview.outcome
        if preview.held:
            return self._holding(outcome, preview.held, preview.token, tmp_digest)
        if preview.error is None:
            return self._result(outcome, Lane.PREVIEW)
        status = Status.TIMEOUT if outcome.status is Status.TIMEOUT else Status.ERROR
        return self._failed(outcome, preview.error, status)

    def restore(self, request: Request) -> Apply:
        """Take up the preview that a deferred request showed."""
        held = self._workspace.store.held(request.id)
        if held is None:
            raise ToolError("The command's changes are no longer held. Make the call again.")
        stored = request.context
        return self._holding(_load(stored["outcome"]), held, bytes.fromhex(stored.get("token", "")), stored.get("tmp"))

    def directly(self) -> Run:
        """The same call, for real, in the write lane."""
        decision = decide_again(self._workspace, self.decision, replace(self.decision.intent, direct=True))
        return Run(self._services, self._caller, decision, self._tmp_digest)

    def run_directly(self) -> Run:
        """Drop the preview in favour of `directly`."""
        self._workspace.drop(self._held)
        return self.directly()

    def binding(self) -> str:
        return self._held.digest

    def request(self) -> Request:
        outcome = self._workspace.secrets.masked(self._outcome)
        context = {"outcome": _save(outcome, self._caller), "token": self._token.hex(), "tmp": self._tmp_digest}
        return replace(
            super().request(),
            context=context,
            exit_code=outcome.exit_code,
            output=outcome.output,
            timed_out=outcome.cut_short,
        )

    def take(self) -> Result:
        self._services.audit.sync()
        try:
            notes = self._workspace.apply(self._held, self._token, self._caller.cancel)
        except ChangeError as error:
            return self._failed(self._outcome, error, Status.ERROR)
        return self._result(self._outcome, Lane.PREVIEW, messages.applied(self.changes), *notes, applied=True)

    def refuse(self, why: str) -> Result:
        return self.stopped(Status.TIMEOUT if self._outcome.status is Status.TIMEOUT else Status.DENIED, why)

    def stopped(self, status: Status, why: str) -> Result:
        if status is Status.PENDING:
            notes: tuple[Note, ...] = (Note(f"{why} It would apply: {messages.listing(self.changes)}."),)
        else:
            notes = (messages.dropped(self.changes, why), *self._workspace.drop(self._held))
        return self._result(self._outcome, Lane.PREVIEW, *notes, status=status)

    def clean_up(self, result: Result) -> None:
        if not result.applied and result.status is not Status.PENDING:
            self._workspace.drop(self._held)

    def _holding(self, outcome: Outcome, held: HeldChanges, token: bytes, tmp_digest: str | None) -> Apply:
        self._outcome, self._held, self._token, self._tmp_digest = outcome, held, token, tmp_digest
        self.changes = held.changes
        self.verdict = judge_preview(self.decision, held.changes, outcome.cut_short)
        return self

    def _failed(self, outcome: Outcome, error: ChangeError, status: Status) -> Result:
        """Raises `Outdated` if running the preview again may help. The working directory then stays where it is."""
        note = Note(str(error), error.remedy)
        if isinstance(error, OwnConflict):
            self._workspace.tmp.drop(self.decision.call.id)
            raise Outdated(self._result(replace(outcome, cwd=None), Lane.PREVIEW, note, status=status))
        return self._result(outcome, Lane.PREVIEW, note, status=status)


def _save(outcome: Outcome, caller: Caller) -> dict[str, Any]:
    """A preview's outcome as a pending request stores it, in format 1."""
    plain = {name: getattr(outcome, name) for name in ("output", "status", "exit_code", "stdout", "stderr", "cwd")}
    return plain | {"data": dict(outcome.data), "notes": messages.worded(outcome.notes, caller.phrases)}


def _load(stored: Mapping[str, Any]) -> Outcome:
    plain = {name: stored[name] for name in ("output", "data", "exit_code", "stdout", "stderr", "cwd")}
    notes, ending = tuple(map(Note, stored["notes"])), Ending(stored["data"]["ending"])
    return Outcome(status=Status(stored["status"]), notes=notes, ending=ending, **plain)


class Undo(Step):
    """Take back an applied preview or a file tool's write."""

    def take(self) -> Result:
        args, workspace = self.decision.args, self._workspace
        assert isinstance(args, UndoArguments)
        self._services.audit.sync()
        with workspace.writing(self._caller.cancel):
            self.touched = None
            try:
                undone = workspace.store.undo(args.id)
            except ChangeError as error:
                self.touched = ()
                return Result(Status.ERROR, Note(str(error), error.remedy).worded(self._caller.phrases), lane=Lane.HOST)
        self.touched, self.changes = (), undone.changes
        text = f"Took back call {undone.id}. The undo itself: {messages.listing(undone.changes)}."
        return self._result(Outcome(text, data={"undone": undone.id}), Lane.HOST, *undone.notes, applied=True)


class External(Step):
    """Let an agent's own tool run on the host. What it then changes is not observed.

    The tool runs between `hand_over` and `take`, so those copy its files in /tmp out to the host and back in.
    """

    report = ExternalReport(Status.ERROR, "The agent did not report on this call.")

    def propose(self, tool: ExternalTool) -> External:
        """Work out what the tool means to change, which can be done only before it runs."""
        self._tool, self._permits = tool, ExitStack()
        self._in_tmp: Stamps = {}
        self.instructions = tool.access.instructions
        policy, context = self.decision.policy, self.decision.context
        if self.verdict.action is not Action.DENY:
            self.changes = tuple(
                replace(change, protected=policy.protects(os.path.join(context.workspace, change.path), context))
                for change in tool.access.changes()
            )
        return self

    def hand_over(self) -> None:
        if self.verdict.effect is not Effect.READ_ONLY:
            self._services.audit.sync()
        access, in_scratch = self._tool.access, self.decision.context.in_scratch
        self._in_tmp = self._workspace.tmp_sync.copy_out(access.tmp_contents, filter(in_scratch, access.edits))
        if protected := self.verdict.access.writable:  # Otherwise the quarantine might take what appears there.
            self._permits.enter_context(permit(self._workspace.path, protected))
        self.already_taken = True

    def take(self) -> Result:
        report = self.report
        if report.status is Status.OK and self.verdict.effect is Effect.MUTATING:
            self._workspace.store.remember_direct(self.decision.call.id)
        result = self.stopped(report.status, report.output)
        try:
            self._workspace.tmp_sync.copy_in(self._in_tmp)
        except (ToolError, SandboxError, OSError) as error:  # The tool has run all the same, and the record says so.
            note = Note(f"Commands will not see what this tool changed in /tmp. {error}")
            return messages.noted(result, (note,), fault=True)
        return result

    def deny(self, verdict: Verdict) -> Result:
        """An obstacle is no rule of the policy, so its reason is given alone."""
        if verdict.rule is None and self._tool.obstacle in verdict.parts:
            return self.refuse(verdict.reason)
        return super().deny(verdict)

    def stopped(self, status: Status, why: str) -> Result:
        self.touched = () if status is Status.DENIED else None
        return super().stopped(status, why)

    def clean_up(self, result: Result) -> None:
        self._permits.close()
