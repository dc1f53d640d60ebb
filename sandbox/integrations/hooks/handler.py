"""Answers the events of agents' hooks, in the resident service. It translates, and the pipeline decides.

An agent starts `sandbox hook` before and after each tool call. That process (client.py) only forwards the event to the
service, where `HookHandler.answer` gets it. A hook cannot give the agent a tool's result. It can only refuse a call,
change its arguments, or have the user asked. So a call is prepared in one process's request and finished in another's,
and waits in `OpenCalls` in between.

A shell command is ours to run, and takes a second process:

    hook, before   `prepare` judges and previews it. We issue a ticket (tickets.py), and rewrite the command to
                   `sandbox hook --collect TICKET`.
    the agent      asks its user if we said so, and runs the rewritten command in its own shell.
    --collect      opens the ticket. That counts as the user's yes: `finish` runs or applies the call, and the output
                   and the exit code go back through the ticket.

Any other tool is the agent's to run, on the host:

    hook, before   `prepare` judges an `ExternalCall`. We reply with the instructions that it gives.
    the agent      asks its user if we said so, and runs its tool.
    hook, after    `finish` records the agent's report, which counts as the user's yes.

Where the agent cannot ask its user, the first hook waits for an answer from the pending queue, which `sandbox ui` and
`sandbox watch` show, before it replies.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace

from sandbox.api import Options, Sandbox
from sandbox.approval import NO_CHANNEL, Answer, Approver, Choice, Pending, Request
from sandbox.approval.grants import asked_by_name, closed_addresses
from sandbox.audit.redact import Redactor
from sandbox.cancel import Cancel
from sandbox.errors import FAILED, SandboxError, ToolError
from sandbox.external import ExternalCall, ExternalOther, ExternalReport, ExternalUse
from sandbox.fs.paths import within
from sandbox.integrations.hooks.agent import Agent, Environ, EventError, EventKind, Fields, Json, Reply, ShellCall
from sandbox.integrations.hooks.claude_code import ClaudeCode, prompt_description, prompt_reason
from sandbox.integrations.hooks.client import CWD
from sandbox.integrations.hooks.codex import Codex
from sandbox.integrations.hooks.gemini import Gemini
from sandbox.integrations.hooks.open_calls import OnEnd, OpenCall, OpenCalls
from sandbox.integrations.hooks.tickets import Ticket, published
from sandbox.model import Lane, Result, Status
from sandbox.pipeline.call import CallExecution
from sandbox.places import user_name
from sandbox.policy import Directive, read_directive
from sandbox.service.exits import KILLED, exit_code
from sandbox.text import visible

AGENTS: dict[str, Agent] = {agent.name: agent for agent in (ClaudeCode(), Codex(), Gemini())}

_NOT_RUN = "The agent did not go on with this call: its user or its own rules said no."
_NO_REPORT = "The agent's turn ended without a report on this call. It failed, or was refused."
_BYPASSED = "The agent ran something else than the rewritten command, outside the sandbox. Another hook may rewrite it."
_WHERE_TO_ANSWER = " The user answers with `sandbox ui`, `sandbox watch` or `sandbox approve`."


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
    def run(self) -> str:
        return self.environ.get("SANDBOX_RUN") or self.session

    @property
    def arguments(self) -> Json:
        return self.event.inner("tool_input").values

    @property
    def yes(self) -> Answer:
        """What the user must have answered in the agent's prompt, if the agent went on with a call."""
        return Answer(Choice.ONCE, by=user_name(), channel=self.agent.name)


class HookHandler:
    """Thread-safe. One serves all the hooks of a service."""

    def __init__(self) -> None:
        self._calls = OpenCalls()

    def answer(self, hook: Hook, sandbox: Callable[[], AbstractContextManager[Sandbox]]) -> Json | None:
        """What the hook is to print, if anything. Raises `SandboxError` if the event cannot be handled."""
        agent, event, calls = hook.agent, hook.event, self._calls
        name = event.text("hook_event_name")
        match agent.events.get(name):
            case EventKind.BEFORE:
                with ExitStack() as held:
                    reply = self._before(hook, held.enter_context(sandbox()), held)
                return agent.refusal(reply.reason) if reply.decision == "deny" else agent.format_reply(reply)
            case EventKind.AFTER | EventKind.FAILED as kind:
                report = event.values.get("tool_response", event.values.get("error", ""))
                failed = kind is EventKind.FAILED or (isinstance(report, dict) and bool(report.get("error")))
                text = report if isinstance(report, str) else json.dumps(report, ensure_ascii=False)
                calls.report(hook.session, agent.key(event), Status.ERROR if failed else Status.OK, text)
            case EventKind.BATCH_ENDED:
                if keys := {agent.key(Fields(name, call)) for call in event.values.get("tool_calls") or ()}:
                    calls.abandon(calls.find(hook.session, keys), Status.DENIED, _NOT_RUN)
            case EventKind.PROMPTED:
                calls.abandon([call for call in calls.find(hook.session) if call.asked], Status.DENIED, _NOT_RUN)
                with sandbox() as box:
                    box.checkpoint(_checkpoint_name(event), run=hook.run)
            case EventKind.TURN_ENDED:
                calls.abandon(calls.find(hook.session), Status.ERROR, _NO_REPORT)
            case None:
                raise EventError(f"{name[:80]!r} is none of the events {', '.join(agent.events)}.")
        return None

    def _before(self, hook: Hook, box: Sandbox, held: ExitStack) -> Reply:
        """`held` keeps the sandbox open. A call that stays open takes it over."""
        agent, event = hook.agent, hook.event
        tool = event.text("tool_name")
        arguments = Fields(tool, hook.arguments)
        _ = box.backend  # This raises if the machine has none, which refuses every call.
        folder = box.host_folder(event.path("cwd", default="."))
        cwd, translated = folder.path, agent.translate(tool, arguments, folder, hook.environ)
        options: Options = {
            "approver": _WatchApprover(),
            "cwd": os.path.join(cwd, translated.cwd) if isinstance(translated, ShellCall) else cwd,
            "shell": f"{hook.session}/{event.text('agent_id', default='')}",
            "cancel": Cancel(),  # The call outlives this hook, so the hook's own cancels it only until the reply.
            "environ": hook.environ,
            "run": hook.run,
            "agent": hook.environ.get("SANDBOX_AGENT") or event.text("agent_id", default="") or agent.name,
            "via": agent.name,
            "phrases": agent.phrases,
        }
        with hook.cancel.calling(options["cancel"].cancel):
            if isinstance(translated, ShellCall):
                return self._before_command(hook, box, held, options, translated)
            return self._before_own_tool(hook, box, held, options, *translated)

    def _before_command(self, hook: Hook, box: Sandbox, held: ExitStack, options: Options, shell: ShellCall) -> Reply:
        ticket, arguments = Ticket(options["cancel"]), _bash_arguments(shell)
        options |= {"on_output": ticket, "exact_output": True}
        call = box.prepare("bash", arguments, **options)
        if refusal := _hand_over(call, hook.agent, box):
            return refusal
        request = call.request

        def on_collect() -> int:
            if not self._calls.take(open_call):
                return FAILED
            with open_call.held:
                try:
                    return _deliver(box, box.finish(call, hook.yes), ticket, call.cancel, shell.moves)
                except (SandboxError, ToolError) as error:
                    ticket("stderr", _as_lines([str(error)]))
                    return FAILED

        def on_abandon(status: Status, why: str) -> None:
            ticket.revoke()
            call.abandon(status, why)

        def on_report(status: Status, output: str) -> None:
            """A collected call is no longer open, so this one never opened its ticket."""
            on_abandon(Status.ERROR, _BYPASSED if status is Status.OK else output)

        changed = {"command": ticket.command(hook.program, shell.command, shell.moves), **shell.settings}
        asked, background = request is not None, "background" in arguments
        open_call = self._keep_open(hook, box, held, changed, on_report, on_abandon, asked, background)
        try:
            ticket.issue(on_collect)
        except OSError as error:
            self._calls.abandon([open_call], Status.ERROR, str(error))
            raise
        if request is None:
            return Reply("allow", arguments=hook.arguments | changed)
        shown = prompt_description(request, lambda text: open_call.held.enter_context(published(request.id, text)))
        return Reply("ask", prompt_reason(request), hook.arguments | changed | {"description": shown})

    def _before_own_tool(
        self, hook: Hook, box: Sandbox, held: ExitStack, options: Options, tool: str, use: ExternalUse
    ) -> Reply:
        agent, event, environ = hook.agent, hook.event, hook.environ
        external = ExternalCall(
            tool,
            use,
            lambda path, writing: agent.owns(path, writing, event, environ),
            agent.scratch_folders(event, environ),
        )
        # The log's queries look for a file under `path`, as our own tools name it.
        recorded = hook.arguments if isinstance(use, ExternalOther) else {"path": use.path, **hook.arguments}
        call = box.prepare(external, recorded, **options)
        if refusal := _hand_over(call, agent, box):
            return refusal
        request, instructions = call.request, call.instructions

        def on_report(status: Status, output: str) -> None:
            result = box.finish(call, hook.yes, ExternalReport(status, output))
            if result.fault:
                raise SandboxError(" ".join(result.notes) or result.output)

        changed = dict(instructions.arguments)
        self._keep_open(hook, box, held, changed, on_report, call.abandon, request is not None)
        arguments = hook.arguments | changed if changed else None
        note = instructions.note.worded(agent.phrases) if instructions.note else ""
        if request:
            return Reply("ask", f"sandbox: {visible(request.verdict.reason)}", arguments, note)
        # An `allow` would override the agent's plan mode too.
        agent_decides = instructions.agent_decides or event.values.get("permission_mode") == "plan"
        return Reply("pass" if agent_decides else "allow", arguments=arguments, note=note)

    def _keep_open(
        self,
        hook: Hook,
        box: Sandbox,
        held: ExitStack,
        changed: Json,
        on_report: OnEnd,
        on_abandon: OnEnd,
        asked: bool,
        background: bool = False,
    ) -> OpenCall:
        """Keep a call under two keys, since an agent may report on it with its old arguments or the `changed` ones."""
        event = hook.event
        later = replace(event, values=event.values | {"tool_input": hook.arguments | changed})
        keys, asked = {hook.agent.key(event), hook.agent.key(later)}, asked and not event.values.get("agent_id")
        expiry = box.policy.approvals.expiry
        call = OpenCall(hook.session, keys, held.pop_all(), on_report, on_abandon, background, asked)
        self._calls.add(call, expiry)
        return call


def _checkpoint_name(event: Fields) -> str | None:
    """The user's message on one line, less whatever looks like a credential."""
    message = event.values.get("prompt")
    return " ".join(Redactor().text(message).split()) if isinstance(message, str) else None


def _hand_over(call: CallExecution, agent: Agent, box: Sandbox) -> Reply | None:
    """The refusal, if the call ends here. For an agent that cannot ask its user, a person answers first.

    An agent's own prompt can only say "once". So a request for access goes to the queue too, while that is watched.
    """
    if request := call.request:
        closed = closed_addresses(request, box.policy) if request.command is not None else []
        if not agent.prompts or ((closed or any(asked_by_name(request))) and Pending(request.workspace).watched()):
            call.ask()
        elif closed:
            why = f"Only a rule can open an address that is not public. The user can allow `host: {closed[0]}`."
            return Reply("deny", box.finish(call, Answer.unanswered(why)).output + _WHERE_TO_ANSWER)
    result = call.hand_over()
    if result is None:
        return None
    unanswered = call.answer is not None and call.answer.channel == NO_CHANNEL and not call.cancel.cancelled
    return Reply("deny", result.output + _WHERE_TO_ANSWER if unanswered else result.output)


class _WatchApprover(Approver):
    """Waits for an answer from the pending queue. A running command waits only while somebody watches that."""

    channel = "queue"

    def ask(self, requests: Sequence[Request], cancel: Cancel) -> list[Answer]:
        pending, connecting = Pending(requests[0].workspace), bool(requests[0].host)
        if connecting and not pending.watched():
            why = "A running command can ask only while `sandbox ui` or `sandbox watch` is open. Name the host in it."
            return [Answer.unanswered(why)] * len(requests)
        return pending.ask(requests, cancel, while_watched=connecting)


def _bash_arguments(shell: ShellCall) -> Json:
    """A first line such as `# sandbox: network timeout=300` gives what the agent's tool has no argument for."""
    try:
        directive = read_directive(shell.command)
    except ToolError:  # The pipeline reads the line too, and puts what is wrong with it on record.
        directive = Directive()
    flags = {
        "direct": directive.direct,
        "network": directive.network,
        "background": directive.background or shell.background,
    }
    timeout = shell.timeout if directive.timeout is None else directive.timeout
    return {"command": shell.command, "timeout": timeout} | {flag: True for flag, wanted in flags.items() if wanted}


def _deliver(box: Sandbox, result: Result, ticket: Ticket, cancel: Cancel, moves: bool) -> int:
    """Send the collecting process what has not been streamed to it, and return its exit code."""
    notes = list(result.notes)
    code = exit_code(result)
    if result.ending and not result.fault:
        if result.lane is Lane.PREVIEW:
            ticket("stdout", result.stdout)
            ticket("stderr", result.stderr)
    elif result.status is Status.OK and result.job:
        ticket("stderr", _as_lines(notes))
        ended = box.follow(result.job, lambda data: ticket.write(1, data), cancel)
        return KILLED if ended is None else ended
    else:
        notes = [result.output]
    if moves and not code and (cwd := result.cwd):
        top = box.host_folder(".")
        if within(cwd, top.path) and top.has_folder(cwd) and within(top.resolve(cwd), top.path):
            ticket.write(CWD, os.fsencode(cwd) + b"/")  # The slash keeps a last line break from being cut.
        else:
            notes.append(f"The next command does not start in {cwd}: only folders of the workspace carry over.")
    ticket("stderr", _as_lines(notes))
    return code


def _as_lines(notes: list[str]) -> str:
    return "".join(f"sandbox: {visible(note)}\n" for note in notes)
