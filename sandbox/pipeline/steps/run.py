"""The step that runs a tool in the lane of its verdict."""

from __future__ import annotations

import re
from contextlib import AbstractContextManager
from dataclasses import replace

from sandbox.approval import Request
from sandbox.lanes.pool import Lease
from sandbox.model import (
    NO_ACCESS,
    Action,
    Effect,
    Lane,
    Note,
    Result,
)
from sandbox.pipeline import messages
from sandbox.pipeline.access import RunnerWithAccess
from sandbox.pipeline.decide import Decision, without_reads
from sandbox.pipeline.services import Caller, Services
from sandbox.pipeline.steps.step import Step
from sandbox.tools.base import Outcome
from sandbox.workspace.git import in_git_folder
from sandbox.workspace.tmp import is_trusted, named_in
from sandbox.workspace.view_pool import NoView

_NEEDED_A_WRITE = re.compile(
    r"(?i)read-only file system|unable to open database file|write a readonly database|to run `git update-index`"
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
        if access.network or access.env or access.files or access.ports or access.ssh_agent or access.signing:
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
