"""From a call to the policy's answer. `_judge` is the one function that gives a call its verdict.

Nothing here runs, records or changes anything. What shows only while a call runs is judged then: a host in egress.py,
and a path behind a link in /tmp or a look-alike name in tools/path_lookup.py.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic import BaseModel

from sandbox.approval import Request
from sandbox.errors import ToolError
from sandbox.fs.paths import covered, within
from sandbox.model import Action, Call, Change, Effect, Lane, Part, Verdict
from sandbox.pipeline.special_tools import ExternalTool, UndoTool
from sandbox.policy import Intent, Policy, PolicyContext
from sandbox.policy.command_rules import cannot_use_extras
from sandbox.policy.judge_bash import judge_previewed
from sandbox.policy.judge_paths import name_in_workspace
from sandbox.shell import Command, analyse, host_in, is_harmless_variable
from sandbox.tools.base import BaseTool
from sandbox.tools.registry import Registry, validate
from sandbox.workspace.changes.change_store import IRREVERSIBLE
from sandbox.workspace.door import Workspace
from sandbox.workspace.git import checkout_around

_UNDO = Verdict(Effect.MUTATING, Action.ALLOW, "Undo is the user's own action.", lane=Lane.HOST)
_TO_A_REMOTE = ("push", "fetch", "pull", "ls-remote")
_USER = re.compile(r"\w[\w.@$-]{0,63}(:\w[\w.@$-]{0,63})?", re.ASCII)
_HOST_AND_PATH = re.compile(r"([A-Za-z0-9][\w.-]*):(?![/:]{2}|:)", re.ASCII)


@dataclass(frozen=True, slots=True)
class Decision:
    """A valid call, what it would do, and what the policy says of that."""

    call: Call
    tool: BaseTool[Any]
    args: BaseModel
    policy: Policy
    context: PolicyContext
    intent: Intent
    verdict: Verdict

    def commands_if_it_has(self, text: str) -> Sequence[Command]:
        """The commands of a line that has this text. Any other line is not analysed."""
        line, context = self.intent.command or "", self.context
        if text not in line:
            return ()
        return analyse(
            line, self.intent.cwd or context.cwd, context.home, context.workspace, alias=context.alias
        ).commands

    def binding(self, *details: bytes | None) -> str:
        """A digest of the call and of what it would be given, so that an approval fits nothing else.

        Pending requests store it, so what goes into it is part of their format.
        """
        unused = self.tool.later_arguments.difference(self.args.model_dump(exclude_defaults=True))
        verdict, arguments = self.verdict, self.args.model_dump(exclude=set(unused))
        what = (self.call.tool, arguments, self.intent, verdict.lane, verdict.access, verdict.hosts)
        details += (self.call.run_as.encode(),) if self.call.run_as else ()
        digests = [detail and hashlib.sha256(detail).hexdigest() for detail in details]
        return hashlib.sha256(ascii((what, digests)).encode()).hexdigest()


def decide(
    workspace: Workspace, policy: Policy, call: Call, tool: BaseTool[Any], context: PolicyContext | None = None
) -> Decision:
    """Validate the arguments, classify the call, and judge it. Raises `ToolError` for one that is not valid.

    Only a replay gives a `context`, since its calls were not made on this machine as it is now.
    """
    args = validate(tool, call.args)
    context = context or workspace.policy_context(call.cwd)
    intent = tool.intent(args, context)
    if call.run_as:
        intent = replace(intent, run_as=_checked_user(call.run_as, intent, context))
    decision = Decision(call, tool, args, policy, context, intent, _judge(workspace, policy, tool, intent, context))
    if decision.verdict.action is Action.DENY:
        return without_reads(workspace, decision, Action.DENY) or decision
    return decision


def _checked_user(run_as: str, intent: Intent, context: PolicyContext) -> str:
    if not _USER.fullmatch(run_as):
        raise ToolError("run_as takes a user's name or id, with or without a group, such as `www-data` or `1000:1000`.")
    if not context.private_root:
        raise ToolError("run_as needs a writable root, as `Sandbox.from_image` gives. Here there is only one user.")
    if intent.on_host:
        raise ToolError(f"{intent.tool} runs on the host, so run_as cannot apply to it.")
    return run_as


def decide_again(workspace: Workspace, decision: Decision, intent: Intent, policy: Policy | None = None) -> Decision:
    """The same call with another intent, or under a later policy."""
    policy = policy or decision.policy
    verdict = _judge(workspace, policy, decision.tool, intent, decision.context)
    return replace(decision, policy=policy, intent=intent, verdict=verdict)


def without_reads(workspace: Workspace, decision: Decision, *actions: Action) -> Decision | None:
    """The call less the reads that get one of these actions, if it can be split and the rest gets none of them."""
    if not decision.tool.separable(decision.args):
        return None

    def reading(*paths: str) -> Decision:
        return decide_again(workspace, decision, replace(decision.intent, reads=paths))

    rest = reading(*(path for path in decision.intent.reads if reading(path).verdict.action not in actions))
    return None if rest.verdict.action in actions else rest


def judge_preview(decision: Decision, changes: Sequence[Change], cut_short: bool = False) -> Verdict:
    """The verdict on what a preview changed. No rule is enough for what is `cut_short`, or could not be taken back."""
    verdict = judge_previewed(decision.policy.book, decision.intent, changes, decision.context)
    # A command that is allowed, and ran on a view only for the sake of undo, may do what it could in the write lane.
    allowed = (decision.verdict.action, decision.verdict.lane) == (Action.ALLOW, Lane.PREVIEW)
    if allowed and verdict.action is Action.ASK and not verdict.rule and not any(c.protected for c in changes):
        verdict = decision.verdict
    if verdict.action is not Action.ALLOW:
        return verdict
    if cut_short:
        why = "The command was stopped before it ended, so its changes may be half made."
    elif lost := next((change for change in changes if IRREVERSIBLE in change.detail), None):
        why = f"The change to {lost.path} {IRREVERSIBLE}: what it replaces does not fit in the policy's `undo.size`."
    else:
        return verdict
    return replace(verdict, action=Action.ASK if decision.policy.prompts else Action.DENY, reason=why, rule=None)


def would_allow(workspace: Workspace, tools: Registry, request: Request, policy: Policy) -> bool:
    """Whether another policy would spare a person this request. The rules offered in a prompt must pass this."""
    if request.host:
        return policy.judge_host(request.host, request.port or None).action is Action.ALLOW
    if request.changes and request.command is None:
        rule = policy.book.tool_rule(request.tool, Action.ASK)
        on_changes = policy.judge_changes(request.changes, workspace.policy_context(request.cwd))
        return on_changes.action is Action.ALLOW and (rule is None or rule.action is Action.ALLOW)
    try:
        decision = decide(
            workspace, policy, Call(request.id, request.tool, request.args, request.cwd), tools[request.tool]
        )
    except ToolError:  # An agent's own tool, whose arguments are not ours. The rules name the very paths that it uses.
        return True
    if request.changes and decision.verdict.action in (Action.ALLOW, Action.PREVIEW):
        return judge_preview(decision, request.changes).action is Action.ALLOW
    if request.verdict.access.readable and decision.verdict.lane is Lane.PREVIEW:
        return not decision.verdict.access.readable  # The folders were the question. Its changes are another.
    return decision.verdict.action is Action.ALLOW


def _judge(
    workspace: Workspace, policy: Policy, tool: BaseTool[Any], intent: Intent, context: PolicyContext
) -> Verdict:
    if isinstance(tool, UndoTool):
        return _UNDO
    if isinstance(tool, ExternalTool):
        return _judge_external(workspace, policy, tool, intent, context)
    if context.private_root:  # What follows asks git on the host.
        return policy.judge(intent, context)
    if intent.command is not None:
        context = replace(context, can_preview_git=partial(_can_preview_git, workspace), is_folder=workspace.is_folder)
    verdict = policy.judge(intent, context)
    if verdict.access.network and verdict.action is not Action.DENY:
        where = (intent.cwd or context.cwd, context.home, context.workspace)
        commands = analyse(intent.command or "", *where, prelude=intent.prelude).commands
        verdict = _with_git_credentials(verdict, commands, workspace)
        if verdict.action is Action.ASK:
            verdict = _with_remote_hosts(verdict, commands, workspace, policy)
    return verdict


def _can_preview_git(workspace: Workspace, command: Command) -> bool:
    """A view covers the workspace and its git folder, and has git's configuration without its credentials."""
    if command.cwd is None or workspace.guarded_paths().listings:
        return False
    # A local clone links the objects, and git refuses a link whose source the view has had to copy.
    if any(word.text == "clone" for word in command.words[command.subcommand or 0 :][:1]):
        return False
    checkout = checkout_around(workspace.resolve(command.cwd))
    written = (*command.writes, *(path for path in command.needs if path.startswith("/")))
    if not all(within(workspace.resolve(path), workspace.path) for path in written):
        return False
    if checkout and not all(within(path, workspace.path) for path in checkout):
        # Outside the workspace, a preview may change only git's state, and so not the configuration.
        return not command.needs and workspace.views.cover(checkout.common_dir)
    return not (command.needs and workspace.secrets.git_credentials())


# Commands that reach a git remote


def _with_git_credentials(verdict: Verdict, commands: Sequence[Command], workspace: Workspace) -> Verdict:
    """Give git's real configuration to a line in which git uses the network, as a rule's `with` would."""
    online = (c.network and (c.program == "git" or (c.program == "gh" and c.git_state)) for c in commands)
    if not any(online) or not (files := workspace.secrets.git_credentials()):
        return verdict
    verdict = replace(verdict, access=replace(verdict.access, files=(*verdict.access.files, *files)))
    other = next((c for c in commands if c.program not in ("git", "gh") and not cannot_use_extras(c)), None)
    other = other or next((c for c in commands if not all(map(is_harmless_variable, c.variables))), None)
    if other is None or verdict.action is not Action.ALLOW:
        return verdict
    why = "it would also get the credential in git's configuration. Run git by itself, with no variable set"
    parts = (Part(other.text, other.effect, Action.ASK, why), *verdict.parts)
    return replace(verdict, action=Action.ASK, reason=f"`{other.program}`: {why}", rule=None, parts=parts)


def _with_remote_hosts(verdict: Verdict, commands: Sequence[Command], workspace: Workspace, policy: Policy) -> Verdict:
    """`git push` and `gh` name no host, yet it is known beforehand. Showing it in the call's prompt saves a second one.

    A wrong guess costs only the prompt that it meant to save.
    """
    found = (host for command in commands for host in (*_git_hosts(command, workspace), *_gh_hosts(command)))
    for host in dict.fromkeys(found):
        judged = policy.judge_host(host)
        if host not in verdict.hosts and judged.action is not Action.DENY:
            verdict = replace(verdict, hosts=(*verdict.hosts, host), parts=verdict.parts + judged.parts)
    return verdict


def _gh_hosts(command: Command) -> tuple[str, ...]:
    elsewhere = "GH_HOST" in command.variables or any(word.text.startswith("--hostname") for word in command.words)
    if command.program != "gh" or not command.network or elsewhere:
        return ()
    return ("api.github.com", "github.com") if command.git_state else ("api.github.com",)


def _git_hosts(command: Command, workspace: Workspace) -> Iterator[str]:
    words = [word.text for word in command.words[command.subcommand or 0 :]]
    if command.program != "git" or words[0] not in _TO_A_REMOTE or command.hosts:
        return
    url = workspace.repository.remote_url(command.cwd, words[1:], push=words[0] == "push") if command.cwd else ""
    if host := host_in(url, bare=False):
        yield host
    elif short := _HOST_AND_PATH.match(url):
        yield short[1].lower()


# An agent's own tools


def _judge_external(
    workspace: Workspace, policy: Policy, tool: ExternalTool, intent: Intent, context: PolicyContext
) -> Verdict:
    """No mount stands behind this verdict, so it takes in what the mounts would add: other names of guarded files."""
    book, name, effect, access, obstacle = policy.book, intent.tool, intent.effect, tool.access, tool.obstacle
    if not access.understood:
        parts = [rule.part(name, effect)] if (rule := book.tool_rule(name, Action.ASK)) else []
        parts += (part for host in access.hosts if (part := book.host_part(host, None)).rule)
        parts.append(Part(name, effect, Action.ALLOW, "it is left to the agent's own permissions"))
        if obstacle:
            parts.append(obstacle)
        return book.verdict(parts, Lane.HOST, hosts=access.hosts, effect=effect)

    guarded, host_runs = workspace.guarded_paths(), context.host_runs
    context = replace(context, host_runs=lambda path: host_runs(path) or covered(path, guarded.protected))
    verdict = policy.judge(intent, context)
    if obstacle and verdict.action is not Action.DENY:
        return book.verdict([obstacle], verdict.lane)
    parts = []
    for path in (*access.reads, *access.edits):
        if covered(path, guarded.hidden) and not book.hiding_either(path, context):
            why = next(why for hidden, why in guarded.hidden.items() if covered(path, (hidden,)))
            text = name_in_workspace(path, context)
            parts.append(Part(text, effect, Action.DENY, f"{text} is hidden: {why}"))
    if access.host_tmp_paths:
        on_host = replace(context, host_tmp=True)
        parts += policy.judge(Intent(name, Effect.READ_ONLY, reads=tuple(access.host_tmp_paths)), on_host).parts
    for path in sorted(access.host_tmp_paths.intersection(access.edits)):
        action = Action.DENY if book.defaults[Effect.MUTATING] is Action.DENY else Action.ASK
        why = "lies among the host's own files in /tmp. A new name at the top of /tmp needs no approval"
        parts.append(Part(path, Effect.MUTATING, action, f"{path} {why}"))
    return book.verdict([*parts, *verdict.parts], verdict.lane, verdict.access) if parts else verdict
