"""The verdict for a bash call.

`shell.analyse` splits the line into simple commands, and each is judged by itself first. A deny or ask rule that
matches it decides. Otherwise an allow rule does, if it covers all that the command may do. Otherwise the default for
the command's effect applies. The paths and hosts that the commands name add further parts to the verdict.

The whole line runs in one lane, which can make a command's own result stricter in three ways:

- What a rule's `with` gives to one command, the others could use too, so a person is asked.
- If one command writes, the others lose the read lane's read-only mounts, so those that only seem to read are doubted.
- If one command cannot be previewed, none can, so "preview" becomes "ask".

An allow rule with `only` is what an answer of "always" saves. It never takes a command off its preview. It answers the
question that would be asked about the line, provided that the line needs nothing beyond what the rule lists.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sandbox import shell
from sandbox.model import NO_ACCESS, Access, Action, Change, Effect, Lane, Part, Verdict
from sandbox.policy.asked_access import AskedAccess, extras_of, revealed_by
from sandbox.policy.command_paths import CommandPathJudge
from sandbox.policy.command_rules import (
    CommandMatcher,
    cannot_use_extras,
    is_intended_program,
    names_inner_command,
    unnamed_escape,
    why_not_covered,
    why_reader_needs_mounts,
)
from sandbox.policy.context import NO_DIRECTIVE, OWN_HOST, Intent, PolicyContext, read_directive
from sandbox.policy.git_parts import (
    SIGNING,
    key_to_ask_for,
    may_share_signing,
    signing_part,
    with_unnamed_writes,
    worktree_parts,
)
from sandbox.policy.judge_paths import explain_default, judge_changes
from sandbox.policy.merging import ActiveRule
from sandbox.policy.rulebook import Rulebook, is_saved, strictest, worst
from sandbox.policy.schema import Extras
from sandbox.shell import Command
from sandbox.text import shortened

MAX_SHOWN = 200
"""Characters of a command that a reason quotes."""


def judge_bash(book: Rulebook, text: str, intent: Intent, context: PolicyContext) -> Verdict:
    directive = read_directive(text)
    if directive is not NO_DIRECTIVE:
        intent = replace(
            intent,
            direct=intent.direct or directive.direct,
            network=intent.network or directive.network,
            files=intent.files + directive.files,
            ports=intent.ports + directive.ports,
        )
    script = _analyse(text, intent.cwd or context.cwd, context, intent.prelude)
    if script.too_big:
        reason = f"The command is too big to judge: {script.problem}. Split it, or put it in a script file."
        return book.verdict([Part(shortened(text, MAX_SHOWN), Effect.UNKNOWN, Action.DENY, reason)])
    return _LineJudge(book, text, script, intent, context).verdict()


def judge_previewed(book: Rulebook, intent: Intent, changes: Sequence[Change], context: PolicyContext) -> Verdict:
    """The verdict on what the preview of a call changed."""
    return judge_changes(book, changes, context, _git_parts(book, intent, changes, context) if changes else ())


def _git_parts(book: Rulebook, intent: Intent, changes: Sequence[Change], context: PolicyContext) -> list[Part]:
    """For a previewed line, a part for each command that changes git's state: `allow` if that needs no approval."""
    if intent.command is None:
        return []
    script = _analyse(intent.command, intent.cwd or context.cwd, context, intent.prelude)
    if not any(command.git_state for command in script.commands):
        return []
    discards = any(change.discards for change in changes)
    parts = []
    for judged in _LineJudge(book, intent.command, script, intent, context).judge_each():
        if judged.command.git_state:
            if not discards:
                judged.answer(frozenset({"git"}))
            if judged.action is Action.PREVIEW:
                # Where the words of a command cannot be checked, its changes can, and the default decides on those.
                allowed = book.defaults[Effect.MUTATING] is Action.ALLOW
                judged.action = Action.ALLOW if allowed else Action.ASK
                if judged.effect is Effect.UNKNOWN:
                    judged.reason = f"{judged.command.program} changes git's state, and {judged.reason}"
            parts.append(judged.part())
    return parts


def needs_of(commands: Sequence[Command], *, direct: bool, network: bool, background: bool) -> frozenset[str]:
    """What a line that gets no preview needs, in the words of a rule's `only`."""
    acting = [command for command in commands if command.effect is not Effect.READ_ONLY]
    needs = {
        "network": network or any(command.network for command in commands),
        "jobs": background or any(command.local for command in acting),
        "write": direct or background or not all(map(_only_connects, acting)),
    }
    return frozenset(need for need, needed in needs.items() if needed)


def _only_connects(command: Command) -> bool:
    """Whether it is mutating only because it talks to a server, so that it works on a read-only workspace."""
    changes_files = command.writes or command.writes_unnamed or command.git_state
    changes_files = changes_files or any(redirect.writes for redirect in command.redirects)
    return command.effect is Effect.MUTATING and command.connects and not changes_files


def _analyse(text: str, cwd: str, context: PolicyContext, prelude: str) -> shell.Script:
    """Analyse the line. Asking git for its top folder or its aliases is slow, so that is done only where needed."""
    root = context.git_root(cwd) if shell.TOP_OF_REPOSITORY in text else None
    facts = (text, cwd, context.home, context.workspace, root if root and context.in_workspace(root) else None)
    script = shell.analyse(*facts, prelude=prelude, alias=context.alias)
    commands = (each for command in script.commands for each in (command, *command.may_run))
    folders = {command.cwd or cwd for command in commands if shell.unknown_git_subcommand(command)}
    aliases = context.git_aliases(folders) if folders else ()
    return shell.analyse(*facts, aliases, prelude, context.alias) if aliases else script


@dataclass(slots=True)
class _JudgedCommand:
    """A simple command with its result so far, which the rest of the line may still make stricter."""

    command: Command
    effect: Effect
    action: Action
    reason: str
    active: ActiveRule | None = None
    covers: Sequence[CommandMatcher] = ()
    """The allow rules that cover it."""
    extras: tuple[Extras, ...] = ()
    doubt: str = ""
    """Why it must not run in the write lane unasked, even if it may run in the read lane."""

    def answer(self, needs: frozenset[str]) -> None:
        """Allow the command, if only a default has decided and a rule's `only` lists all these needs."""
        fitting = [cover.active for cover in self.covers if needs.issubset(cover.active.rule.only)]
        if fitting and self.active is None and self.action is not Action.DENY:
            self.active = max(fitting, key=lambda active: "write" in active.rule.only)
            self.action, self.reason = Action.ALLOW, self.active.reason

    def part(self) -> Part:
        origin = self.active.origin if self.active else None
        return Part(self.command.text, self.effect, self.action, self.reason, origin, self.command.span)


class _LineJudge:
    """The state of one verdict while it is worked out."""

    def __init__(self, book: Rulebook, text: str, script: shell.Script, intent: Intent, context: PolicyContext) -> None:
        self.book, self.text, self.script, self.intent, self.context = book, text, script, intent, context
        self.forced = intent.direct or intent.network or intent.background
        """Whether the call itself asks for the write lane."""
        self.network = intent.network or any(command.network for command in script.commands)
        self.commands: list[_JudgedCommand] = []
        self.others: list[Part] = []
        """The parts that are about a path, a host or the call as a whole."""

    def judge_each(self) -> list[_JudgedCommand]:
        for command in self.script.commands:  # each comes after the one that runs it
            self.commands.append(self._judge(command))
        return self.commands

    def verdict(self) -> Verdict:
        book, intent = self.book, self.intent
        commands = self.judge_each()
        self._judge_whole_call(commands)
        effect = Effect.READ_ONLY if self.script.complete else Effect.UNKNOWN
        extras: list[Extras] = []
        named: list[str] = []
        for judged in commands:
            if judged.effect is not effect:
                effect = worst(effect, judged.effect)
            extras += judged.extras
            named += judged.command.hosts
        ruled = bool(extras)
        given = [path for extra in extras for path in revealed_by(extra, self.context)]
        readable: list[str] = []
        if intent.files or intent.ports:
            asked = AskedAccess(book, intent, self.context, given, [port for e in extras for port in e.ports])
            self.others += asked.parts
            given, readable = given + asked.files, asked.readable
            extras += [Extras(ports=tuple(asked.ports))] if asked.parts else []
        if signing := self._signing(commands, extras):
            self.others.append(signing)
            extras.append(SIGNING)
        if effect is Effect.READ_ONLY and (self.forced or (extras and any(e.ports or e.ssh_agent for e in extras))):
            effect = Effect.MUTATING
        writes = effect is not Effect.READ_ONLY

        paths = self._paths(commands, tuple(given))
        paths.readable |= dict.fromkeys(readable)
        if paths.unguarded and not self._will_preview(commands, extras, paths):
            paths.judge_host_code()
        self.others += paths.parts
        hosts = tuple(host for host in dict.fromkeys(named) if host != OWN_HOST or not self.context.private_root)
        if hosts:
            self.others += [book.host_part(host, None) for host in hosts]
        actions = self._actions(commands)
        if ruled:
            self._keep_extras_apart(commands)
            actions = self._actions(commands)
        if writes and actions == {Action.ALLOW}:
            self._doubt_readers(commands)
            actions = self._actions(commands)

        lane = Lane.WRITE if writes else Lane.READ
        obstacle = self._why_no_preview(commands, extras, actions) if Action.PREVIEW in actions else ""
        if obstacle is None:
            lane = Lane.PREVIEW
        elif actions != {Action.ALLOW}:
            if any(judged.covers and not judged.active for judged in commands):
                lane = self._answer_by_rules(commands, lane)
            self._ask_instead(commands, obstacle)
        parts = [judged.part() for judged in commands] + self.others
        if lane is Lane.WRITE and paths.protected:
            parts = paths.for_write_lane(parts)
        access = _access(self.network, extras, paths, lane)
        return book.verdict(parts, lane, access, hosts, effect=effect, scratch=paths.scratch and not writes)

    def _signing(self, commands: list[_JudgedCommand], extras: list[Extras]) -> Part | None:
        """The part that asks for the user's signing key, if the line needs it and no rule gives it."""
        keys = (key_to_ask_for(judged.command, judged.action is Action.ALLOW, self.context) for judged in commands)
        key = next(filter(None, keys), "their key" if read_directive(self.text).signing else "")
        return signing_part(self.book, key) if key and not any(extra.signing for extra in extras) else None

    def _answer_by_rules(self, commands: list[_JudgedCommand], lane: Lane) -> Lane:
        """Apply the rules that have `only`. One without `write` is held to that by the read lane's mounts."""
        intent, open_before = self.intent, [judged for judged in commands if not judged.active]
        needs = needs_of(
            self.script.commands, direct=intent.direct, network=intent.network, background=intent.background
        )
        for judged in open_before:
            judged.answer(needs)
        if self._actions(commands) != {Action.ALLOW}:
            return lane
        if any(judged.active and "write" not in judged.active.rule.only for judged in open_before):
            return Lane.READ
        self._doubt_readers(commands)
        return lane

    def _paths(self, commands: list[_JudgedCommand], given: tuple[str, ...]) -> CommandPathJudge:
        paths = CommandPathJudge(self.book, self.context, given, self.forced)
        writers = None
        for judged in commands:
            command = with_unnamed_writes(self.book, judged.command, judged.action is Action.ALLOW, self.context)
            paths.parts += worktree_parts(self.book, command, self.context)
            if command.names:
                paths.judge_names(command, judged.effect)
            if (command.git_state or command.needs) and judged.action is not Action.DENY:
                writers = writers or sum(other.effect is not Effect.READ_ONLY for other in commands)
                paths.judge_git_writes(command, judged.action is Action.ALLOW, alone=writers == 1)
        return paths

    def _will_preview(self, commands: list[_JudgedCommand], extras: list[Extras], paths: CommandPathJudge) -> bool:
        actions = self._actions(commands) | {part.action for part in paths.parts}
        return Action.PREVIEW in actions and self._why_no_preview(commands, extras, actions) is None

    def _actions(self, commands: list[_JudgedCommand]) -> set[Action]:
        return {judged.action for judged in commands} | {part.action for part in self.others}

    def _judge(self, command: Command) -> _JudgedCommand:
        """Judge one command by itself: by deny and ask rules, then by allow rules, then by the default."""
        book = self.book
        judged = _JudgedCommand(command, command.effect, Action.ALLOW, command.reason)
        if judged.effect is not Effect.READ_ONLY and self._is_declared_read_only(command):
            judged.effect, judged.reason = Effect.READ_ONLY, "the policy declares it read-only"
            judged.doubt = "only the policy says that it writes nothing"
        default = judged.action = self._default(judged.effect)
        guards, possible, matchers = book.commands.matching(command)
        own_guards = guards
        if command.may_run:
            indirect, doubt = book.commands.guarding_indirectly(command)
            guards = sorted(guards + indirect, key=lambda active: active.action is not Action.DENY)
            possible = possible or doubt
        if (
            not (guards or possible or matchers or command.opaque)
            and command.parent is None
            and default is not Action.DENY
        ):
            return judged
        guards = [active for active in guards if active.decides(default)]
        if guards and guards[0].action is Action.DENY:
            judged.action, judged.reason, judged.active = Action.DENY, guards[0].reason, guards[0]
            return judged

        matchers = [m for m in matchers or self._inherited(command) if m.active.decides(default)]
        if command.connects and (command.writes or command.writes_unnamed) and not command.git_state:
            # Earlier releases saved `bash: curl` for a plain request, and that was no yes to `curl -o FILE`.
            matchers = [m for m in matchers if not is_saved(m.active) or m.active.rule.exact]
        uncovered = ""
        if possible:
            uncovered = judged.doubt = f"at run time it may turn out to match `{possible.origin.text}`"
        elif matchers or command.opaque:
            uncovered = (
                why_not_covered(command, self.context) if self.script.complete else "the rest was not understood"
            )
        if matchers and not uncovered and command.escapes:
            uncovered = unnamed_escape(matchers[0].pattern, command)
            if fitting := [m for m in matchers if not unnamed_escape(m.pattern, command)]:
                matchers, uncovered = fitting, ""
        if matchers and not uncovered:
            judged.covers = matchers
            if active := next((m.active for m in matchers if not m.active.rule.only), None):
                judged.action, judged.reason, judged.active, judged.doubt = Action.ALLOW, active.reason, active, ""
        elif uncovered and judged.effect is not Effect.READ_ONLY:
            # What a rule gives is never given unasked to a command that the rule does not cover.
            least = Action.PREVIEW if any(m.active.extras for m in matchers) else Action.ALLOW
            judged.action = strictest(strictest(default, least), book.defaults["unclear"])
            if matchers:
                judged.reason += f"; `{matchers[0].active.origin.text}` does not cover it, as {uncovered}"
            elif possible:
                judged.reason += f"; {uncovered}"
        if guards:
            judged.action, judged.reason, judged.active = Action.ASK, guards[0].reason, guards[0]
        elif not judged.active:
            judged.reason = explain_default(judged.reason, judged.effect, judged.action)

        # What an allow rule adds goes to a command that it does not cover only if a person is asked.
        if (guards or matchers) and judged.action is not Action.DENY:
            named = (active for active in guards if active in own_guards)
            givers = [active for active in named if is_intended_program(active.rule, command, self.context)]
            givers += [m.active for m in matchers if not uncovered or judged.effect is not Effect.READ_ONLY]
            given = (extras_of(book, active, self.context, self.intent) for active in givers)
            judged.extras = tuple(filter(None, given))
        return judged

    def _default(self, effect: Effect) -> Action:
        """Every command of a line can use the network if one of them gets it."""
        default = self.book.defaults[effect]
        reaches_out = self.network and effect is not Effect.READ_ONLY
        return strictest(default, self.book.least_if_irreversible) if reaches_out else default

    def _is_declared_read_only(self, command: Command) -> bool:
        return (
            bool(self.book.settings.read_only)
            and self.book.commands.is_declared_read_only(command)
            and not (command.network or command.local or command.git_state or command.opaque)
            and all(self.context.in_scratch(path) for path in command.writes)
            and not any(redirect.writes and not redirect.target.known for redirect in command.redirects)
            and all(map(shell.is_harmless_variable, command.variables))
        )

    def _inherited(self, command: Command) -> list[CommandMatcher]:
        """The allow rules of the command that runs this one, if they name this one too."""
        if command.parent is None:
            return []
        outer = self.commands[command.parent]
        return [cover for cover in outer.covers if names_inner_command(cover.pattern, outer.command, command)]

    def _judge_whole_call(self, commands: list[_JudgedCommand]) -> None:
        """Add the parts for text that was not understood, for `tool` rules, and for a request for the write lane."""
        book, intent, script = self.book, self.intent, self.script
        if not script.complete:
            action = strictest(book.defaults[Effect.UNKNOWN], book.defaults["unclear"])
            reason = explain_default(f"not all of it was understood: {script.problem}", Effect.UNKNOWN, action)
            text = shortened(self.text, MAX_SHOWN)
            self.others.append(Part(text, Effect.UNKNOWN, action, reason))
            # Only a rule for every command can match what has no words.
            guards, _ = book.commands.guarding(Command((), text, (0, 0), Effect.UNKNOWN, ""))
            self.others += [active.part(text, Effect.UNKNOWN) for active in guards[:1] if active.decides(action)]
        elif not commands:
            self.others.append(Part("", Effect.READ_ONLY, book.defaults[Effect.READ_ONLY], "there is nothing to run"))
        if book.by_kind["tool"]:
            active = book.tool_rule(intent.tool, book.defaults[script.effect])
            if active and active.action is not Action.ALLOW:
                self.others.append(active.part(intent.tool, script.effect))
        # The model says that a line which only seems to read needs more. Then "read-only" is no reason to allow it.
        if (
            self.forced
            and all(judged.effect is Effect.READ_ONLY for judged in commands)
            and not all(s.active for s in commands)
        ):
            action = self._default(Effect.MUTATING)
            request = "network" if intent.network else "background" if intent.background else "direct"
            reason = explain_default(self._why_forced(), Effect.MUTATING, action)
            self.others.append(Part(f"{request}=true", Effect.MUTATING, action, reason))

    def _doubt_readers(self, commands: list[_JudgedCommand]) -> None:
        """The line runs in the write lane, where no mount stops a command that only looks read-only from writing."""
        defaults = self.book.defaults
        anything_goes = defaults[Effect.MUTATING] is defaults[Effect.UNKNOWN] is Action.ALLOW
        for judged in commands:
            if judged.effect is Effect.READ_ONLY and judged.action is Action.ALLOW and not judged.active:
                doubt = judged.doubt or ("" if anything_goes else why_reader_needs_mounts(judged.command, self.context))
                if doubt:
                    judged.action = strictest(defaults["unclear"], defaults[Effect.UNKNOWN])
                    fact = f"it shares a line with a command that writes, and {doubt}"
                    judged.reason = explain_default(fact, Effect.UNKNOWN, judged.action)

    def _keep_extras_apart(self, commands: list[_JudgedCommand]) -> None:
        """Ask about each command that could use the extras which a rule gives only to another in the line."""
        everything = {extra for judged in commands for extra in judged.extras}
        giver = next(judged for judged in commands if judged.extras)
        text = shortened(giver.command.text, MAX_SHOWN)
        reason = f"it would also get what the policy gives only to `{text}`. Run that by itself"
        for judged in commands:
            shares = set(judged.extras) != everything and not cannot_use_extras(judged.command)
            shares = shares and not (everything == {SIGNING} and may_share_signing(judged.command))
            if shares and judged.action is not Action.DENY:
                judged.action, judged.reason, judged.active = Action.ASK, reason, giver.active
        if self.script.expands_elsewhere and giver.action is Action.ALLOW and any(extra.env for extra in everything):
            giver.action = Action.ASK
            giver.reason = "the rest of the line could read the variables that the policy gives it. Run it by itself"

    def _why_no_preview(self, commands: list[_JudgedCommand], extras: list[Extras], actions: set[Action]) -> str | None:
        """Why the line cannot be previewed, or None if it can. Empty where another part already asks or denies."""
        if self.forced:
            return self._why_forced()
        for judged in commands:
            if need := self._unpreviewable_need(judged.command):
                return f"`{shortened(judged.command.text, MAX_SHOWN)}` {need}" if len(commands) > 1 else f"it {need}"
        if extras:
            return "it signs with the user's key" if SIGNING in extras else "it gets more than a preview has"
        if not self.context.can_preview:
            return "this machine cannot preview it"
        return "" if Action.ASK in actions or Action.DENY in actions else None

    def _why_forced(self) -> str:
        if self.intent.network:
            return "the call asks for the network"
        return "the call starts a background job" if self.intent.background else "the call asks for the write lane"

    def _ask_instead(self, commands: list[_JudgedCommand], obstacle: str) -> None:
        """Turn each "preview" into "ask", and add why to its reason."""
        for judged in commands:
            if judged.action is Action.PREVIEW:
                judged.action = Action.ASK
                command = judged.command
                if command.network and not self.forced:
                    judged.reason += "" if "network" in judged.reason else "; it needs the network"
                elif obstacle and (self.forced or not self._unpreviewable_need(command)):
                    judged.reason += f"; {obstacle}"
        self.others = [replace(p, action=Action.ASK) if p.action is Action.PREVIEW else p for p in self.others]

    def _unpreviewable_need(self, command: Command) -> str:
        """What a command needs that a preview does not have. Empty if nothing."""
        if command.network:
            return "needs the network"
        if command.git_state and not self.context.can_preview_git(command):
            return "changes git's own state, which a preview does not hold"
        touches_jobs = command.local and not command.client and command.effect is not Effect.READ_ONLY
        return "needs the write lane's jobs and services" if touches_jobs else ""


def _access(network: bool, extras: list[Extras], paths: CommandPathJudge, lane: Lane) -> Access:
    writable = tuple(paths.protected) if lane is Lane.WRITE else ()
    if not (network or extras or writable or paths.revealed or paths.readable):
        return NO_ACCESS
    return Access(
        network=network,
        env=tuple(dict.fromkeys(name for extra in extras for name in extra.env)),
        files=tuple(paths.revealed),
        ports=tuple(dict.fromkeys(port for extra in extras for port in extra.ports)),
        ssh_agent=any(extra.ssh_agent for extra in extras),
        signing=any(extra.signing for extra in extras),
        writable=writable,
        readable=tuple(paths.readable),
    )
