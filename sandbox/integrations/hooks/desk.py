"""Answers the events of agents' hooks, in the resident service. It translates; the pipeline decides."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from sandbox.api import Options, Sandbox
from sandbox.approval import Answer, Approver, Choice, Pending, Request, render
from sandbox.cancel import Cancel
from sandbox.errors import FAILED, SandboxError, ToolError
from sandbox.integrations.hooks import prompt, shell
from sandbox.integrations.hooks.agent import Agent, Environ, Reply
from sandbox.integrations.hooks.events import Edit, EventError, Fields, Json, Moment, Other, Read, Search, Shell
from sandbox.integrations.hooks.ledger import Ledger, Open
from sandbox.integrations.hooks.mirror import Mirror
from sandbox.integrations.hooks.tickets import Ticket, published
from sandbox.integrations.hooks.uses import Reach
from sandbox.model import Status
from sandbox.pipeline.call import CallExecution
from sandbox.places import user_name
from sandbox.text import visible
from sandbox.tools.base import Outcome

_NOT_RUN = "The agent did not go on with this call: its user or its own rules said no."
_NO_REPORT = "The agent's turn ended without a report on this call. It failed, or was refused."
_BYPASSED = "The agent ran something else than the rewritten command, outside the sandbox. Another hook may rewrite it."
_WHERE_TO_ANSWER = " The user answers in another terminal, with `sandbox watch` or `sandbox approve`."


@dataclass(frozen=True, slots=True)
class Hook:
    """One run of a hook."""

    agent: Agent
    event: Fields
    environ: Environ
    cancel: Cancel
    program: str
    """The `sandbox` command, as the agent's shell can run it."""

    @property
    def session(self) -> str:
        return self.event.text("session_id", default="")

    @property
    def yes(self) -> Answer:
        return Answer(Choice.ONCE, by=user_name(), channel=self.agent.name)


class _Queue(Approver):
    """Waits for `sandbox watch` or `sandbox approve`. A running command waits only while somebody is watching."""

    channel = "queue"

    def ask(self, requests: Sequence[Request], cancel: Cancel) -> list[Answer]:
        pending, connecting = Pending(requests[0].workspace), bool(requests[0].host)
        if connecting and not pending.watched():
            why = "Only `sandbox watch` can ask while a command runs, and it is not open. Name the host in the command."
            return [Answer(Choice.NO, why, channel="none")] * len(requests)
        return pending.ask(requests, cancel, while_watched=connecting)


class Desk:
    def __init__(self) -> None:
        self._ledger = Ledger()
        self._mirrors: WeakKeyDictionary[Sandbox, Mirror] = WeakKeyDictionary()

    def answer(self, hook: Hook, sandbox: Callable[[], AbstractContextManager[Sandbox]]) -> Json | None:
        """What to print, if anything. Raises `SandboxError` if the call cannot be judged."""
        agent, event = hook.agent, hook.event
        name = event.text("hook_event_name")
        match agent.moments.get(name):
            case Moment.BEFORE:
                with ExitStack() as held:
                    return self._before(hook, held.enter_context(sandbox()), held)
            case Moment.AFTER | Moment.FAILED as moment:
                report = event.values.get("tool_response", event.values.get("error", ""))
                failed = moment is Moment.FAILED or (isinstance(report, dict) and bool(report.get("error")))
                text = report if isinstance(report, str) else json.dumps(report, ensure_ascii=False)
                self._ledger.ran(hook.session, agent.key(event), Status.ERROR if failed else Status.OK, text)
            case Moment.SETTLED:
                if keys := {agent.key(Fields(name, call)) for call in event.values.get("tool_calls") or ()}:
                    self._ledger.settle(hook.session, keys, Status.DENIED, _NOT_RUN)
            case Moment.PROMPTED:
                self._ledger.dismiss(hook.session, _NOT_RUN)
            case Moment.OVER:
                self._ledger.settle(hook.session, None, Status.ERROR, _NO_REPORT)
            case None:
                raise EventError(f"{name[:80]!r} is none of the events {', '.join(agent.moments)}.")
        return None

    def _before(self, hook: Hook, box: Sandbox, held: ExitStack) -> Json | None:
        agent, event = hook.agent, hook.event
        tool, arguments = event.text("tool_name"), event.inner("tool_input")
        _ = box.backend  # With none, that is the answer to everything.
        cwd = os.path.realpath(os.path.join(box.workspace, event.path("cwd", default=".")))
        meaning = agent.meaning(tool, replace(arguments, name=tool), cwd, hook.environ)
        run = hook.environ.get("SANDBOX_RUN") or hook.session
        who = hook.environ.get("SANDBOX_AGENT") or event.text("agent_id", default="") or agent.name
        options: Options = {"approver": _Queue(), "cwd": cwd, "cancel": Cancel(), "environ": hook.environ}
        options |= {"run": run, "agent": who, "via": agent.name, "phrases": agent.phrases}
        with hook.cancel.calling(options["cancel"].cancel):
            if isinstance(meaning, Shell):
                reply = self._shell(hook, box, cwd, options, held, meaning)
            else:
                reply = self._own_tool(hook, box, cwd, options, held, meaning)
        return agent.refusal(reply) if isinstance(reply, str) else agent.spell(reply)

    def _shell(
        self, hook: Hook, box: Sandbox, cwd: str, options: Options, held: ExitStack, meaning: Shell
    ) -> Reply | str:
        agent, ticket, arguments = hook.agent, Ticket(options["cancel"]), shell.arguments(meaning)
        options |= {"cwd": os.path.join(cwd, meaning.cwd), "on_output": ticket, "exact_output": True}
        command = box.prepare("bash", arguments, **options)
        if refusal := _refusal(command, agent):
            return refusal
        request = command.request

        def opened() -> int:
            if not self._ledger.take(call):
                return FAILED
            with call.held:
                try:
                    result = box.finish(command, hook.yes)
                    return shell.deliver(box, result, ticket, command.cancel, meaning.moves)
                except (SandboxError, ToolError) as error:
                    ticket("stderr", f"sandbox: {visible(str(error))}\n")
                    return FAILED

        def dropped(status: Status, why: str) -> None:
            ticket.revoke()
            command.abandon(status, why)

        def ran(status: Status, output: str) -> None:
            dropped(Status.ERROR, _BYPASSED if status is Status.OK else output)

        rewritten = {"command": ticket.command(hook.program, meaning.command, meaning.moves), **meaning.settings}
        call = self._open(hook, box, held, rewritten, ran, dropped, request is not None, "background" in arguments)
        try:
            ticket.issue(opened)
        except OSError as error:
            self._ledger.end([call], Status.ERROR, str(error))
            raise
        rewritten = hook.event.values["tool_input"] | rewritten
        if request:
            shown = prompt.description(request, lambda text: call.held.enter_context(published(request.id, text)))
            return Reply("ask", render(request, width=prompt.WIDTH), rewritten | {"description": shown})
        return Reply("allow", arguments=rewritten)

    def _own_tool(
        self,
        hook: Hook,
        box: Sandbox,
        cwd: str,
        options: Options,
        held: ExitStack,
        meaning: Read | Edit | Search | Other,
    ) -> Reply | str:
        agent, event, given = hook.agent, hook.event, hook.event.values["tool_input"]
        _ = box.policy
        reach = Reach(
            box._services.workspace,
            cwd,
            self._mirrors.setdefault(box, Mirror()),
            lambda path, writing: agent.owns(path, writing, event, hook.environ),
            agent.scratch_folders(event, hook.environ),
        )
        tool, judged_arguments = reach.use(event.text("tool_name"), given, meaning)
        call = box.prepare(tool, judged_arguments, **options)
        if refusal := _refusal(call, agent):
            return refusal

        def ran(status: Status, output: str) -> None:
            try:
                reach.conclude()
            finally:
                tool.report = Outcome(output, status)
                box.finish(call, hook.yes)

        try:
            reach.prepare()
        except Exception as error:
            call.abandon(Status.ERROR, str(error))
            raise
        self._open(hook, box, held, reach.arguments, ran, call.abandon, call.needs_answer)
        arguments = given | reach.arguments if reach.arguments else None
        if call.needs_answer and call.step:
            return Reply("ask", f"sandbox: {visible(call.step.verdict.reason)}", arguments, reach.note)
        # Where we have not judged all that is at stake, the agent's own permissions still get their say.
        theirs = isinstance(meaning, Other) or reach.agents_own or event.values.get("permission_mode") == "plan"
        return Reply("pass" if theirs else "allow", arguments=arguments, note=reach.note)

    def _open(
        self,
        hook: Hook,
        box: Sandbox,
        held: ExitStack,
        changed: Json,
        ran: Callable[[Status, str], None],
        dropped: Callable[[Status, str], None],
        asked: bool,
        lingers: bool = False,
    ) -> Open:
        """An agent may report on a call with its old arguments, or with the new ones."""
        event = hook.event
        later = replace(event, values=event.values | {"tool_input": event.values["tool_input"] | changed})
        keys, asked = {hook.agent.key(event), hook.agent.key(later)}, asked and not event.values.get("agent_id")
        call = Open(hook.session, keys, held.pop_all(), ran, dropped, lingers, asked)
        self._ledger.add(call, box.policy.approvals.expiry)
        return call


def _refusal(call: CallExecution, agent: Agent) -> str:
    """Why the call ends here, or nothing if the agent may go on. For one that cannot ask, a person answers first."""
    if call.needs_answer and not agent.prompts:
        call.ask()
    result = call.hand_over()
    if result is None:
        return ""
    unanswered = call.answer is not None and call.answer.channel == "none" and not call.cancel.cancelled
    return result.output + _WHERE_TO_ANSWER if unanswered else result.output
