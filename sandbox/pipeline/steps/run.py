"""The step that runs a tool in the lane of its verdict."""

from __future__ import annotations

import re
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from sandbox.approval import Request
from sandbox.lanes.pool import Lease
from sandbox.model import (
    NO_ACCESS,
    Action,
    Effect,
    Lane,
    Note,
    Result,
    Status,
)
from sandbox.pipeline import messages
from sandbox.pipeline.access import RunnerWithAccess
from sandbox.pipeline.decide import Decision, without_reads
from sandbox.pipeline.services import Caller, Services
from sandbox.pipeline.steps.step import Step
from sandbox.pipeline.undoable import CannotKeep, is_strict
from sandbox.tools.base import Outcome
from sandbox.workspace.changes.change_store import Written
from sandbox.workspace.git import in_git_folder
from sandbox.workspace.logged_calls import unsaved_note
from sandbox.workspace.secrets.masking import Masking
from sandbox.workspace.tmp import is_trusted, named_in
from sandbox.workspace.view_pool import NoView

_NEEDED_A_WRITE = re.compile(
    r"(?i)read-only file system|unable to open database file|write a readonly database|to run `git update-index`"
)
_CANNOT_LOG = "Not run: this machine's lanes cannot keep copies for undo. Make the same call again."
_JUDGED_AGAIN = Note("This machine's lanes cannot keep copies for undo, so commands run on a view or are asked about.")
_TRIED_AGAIN = Note("The command replaces more than `undo.size` can hold, so a first run was stopped and taken back.")


class Run(Step):
    """Run the tool in the lane of its verdict."""

    def __init__(self, services: Services, caller: Caller, decision: Decision, tmp_digest: str | None = None) -> None:
        """`tmp_digest` is the digest of the files in /tmp which a person's answer is for. None until one is asked."""
        super().__init__(services, caller, decision)
        self._tmp_digest = tmp_digest
        self._own_masking = Masking()
        self._own_tmp = not self._workspace.root and is_trusted(self.verdict.lane, self.verdict.access)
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
        if workspace.root:
            return self._take_in_root(lane, writes)
        with self._lock(writes):
            if self._own_tmp:
                workspace.tmp.admit(self._in_tmp, self._tmp_digest)
            if writes:
                self._services.audit.sync()
                self.touched = None
            lease = self._lease_on_workspace(lane)
            lease.names_tmp = bool(self._in_tmp.paths)
            is_command = lane is Lane.WRITE and self.decision.intent.command is not None
            outcome, logged = None, None
            try:
                with lease:
                    logged = self._begin_log(lease) if is_command else False
                    outcome = self._run_in(lease, lane)
            finally:
                if lane is Lane.WRITE:
                    self.touched = lease.touched
                written = self._end_log(outcome, logged) if is_command else Written()
            notes = lease.notes + self._on_written(written)
        if self._own_tmp and outcome.exit_code is not None:
            notes += workspace.tmp.explain(self._in_tmp, outcome.output, outcome.exit_code != 0)
        if lane is Lane.READ and self._needed_a_write(outcome) and (again := self._read_on_a_view(notes)):
            return again
        return self._result(self._with_hints(outcome, lane, notes), lane, applied=bool(self.changes))

    def refuse(self, why: str) -> Result:
        """Of several files to read, those that the policy allows by themselves are still read."""
        rest = without_reads(self._workspace, self.decision, Action.ASK, Action.DENY)
        if rest is None or self._caller.cancel.cancelled:
            return super().refuse(why)
        return messages.noted(Run(self._services, self._caller, rest).take(), (Note(why),))

    def _take_in_root(self, lane: Lane, writes: bool) -> Result:
        """A private root's history is its layers. With no log for undo to keep apart, commands run side by side."""
        lock, alone = self._workspace.lock, writes and lane is Lane.HOST
        with (lock.write if alone or not self.decision.tool.concurrent else lock.read)(self._caller.cancel):
            if writes:
                self._services.audit.sync()
                self.touched = None
            with self._lease(Lane.READ if lane is Lane.HOST else lane, self.verdict.access) as lease:
                outcome = self._run_in(lease, lane)
        cwd, never_ran = self.decision.call.cwd, outcome.status is Status.ERROR and not outcome.ending
        if never_ran and self._caller.cwd is None and not self._workspace.is_folder(cwd):  # Even `workdir` can go.
            moved = Note(f"The working directory {cwd} is gone. It is now /.")
            outcome = replace(outcome, cwd="/", notes=(*outcome.notes, moved))
        return self._result(self._with_hints(outcome, lane, lease.notes), lane)

    def _lease_on_workspace(self, lane: Lane) -> Lease:
        if lane is Lane.WRITE and not self.decision.call.tool.startswith("job_"):
            self._workspace.mounts.check_direct_commands()
        return self._lease(Lane.READ if lane is Lane.HOST else lane, self.verdict.access)

    def _begin_log(self, lease: Lease) -> bool:
        """Have the lane save what the command replaces. Where it cannot, a strict call is judged again."""
        decision, strict = self.decision, is_strict(self.decision)
        if self._workspace.logged_calls.begin(lease.lane, decision.call.id, decision.intent.command or "", strict):
            return True
        if strict:
            raise CannotKeep(Result(Status.ERROR, _CANNOT_LOG), _JUDGED_AGAIN)
        return False

    def _end_log(self, outcome: Outcome | None, logged: bool | None) -> Written:
        """`logged` is None if the command never started. A job's changes are taken when it ends."""
        workspace, call_id = self._workspace, self.decision.call.id
        if logged and outcome and outcome.job:
            workspace.lanes.jobs.when_over(outcome.job, partial(workspace.logged_calls.end_job, call_id))
            self.touched = ()
        elif logged:
            written = workspace.logged_calls.end(call_id)
            self.touched = ()
            return written
        elif logged is not None:  # A call that touched nothing must not stand in undo's way.
            workspace.store.remember_direct(call_id, changed=self.touched != ())
        return Written()

    def _on_written(self, written: Written) -> tuple[Note, ...]:
        """Raises `CannotKeep` if the lane refused the command something, and the rest could be taken back."""
        own, strict = self._own_masking, is_strict(self.decision)
        self.changes = tuple(replace(c, diff=own.text(c.diff)) for c in written.changes) if own else written.changes
        if not written.unsaved:
            return messages.changed(self.changes)
        note = unsaved_note(written.unsaved, strict)
        if strict and self.verdict.access == NO_ACCESS and self._workspace.store.take_back(self.decision.call.id):
            self.changes = ()
            raise CannotKeep(Result(Status.ERROR, f"Nothing was changed. {note.text}"), _TRIED_AGAIN)
        return (*messages.changed(self.changes), note)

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
        if access.network or access.env or access.files or access.ports or access.ssh_agent or access.signing:
            runner = RunnerWithAccess(self._services, self._caller, self.decision, lease)
            job = None
            try:
                self._own_masking = runner.give_secrets()
                outcome = self._run_tool(runner, lane, self._own_masking)
                job = outcome.job
            finally:
                notes = runner.end(job)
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
