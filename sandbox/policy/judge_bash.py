"""The verdict for a bash call: each simple command by itself, and then the line as a whole."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sandbox import shell
from sandbox.model import NO_ACCESS, Access, Action, Effect, Lane, Part, Verdict
from sandbox.policy import coverage
from sandbox.policy.command_paths import PathFindings
from sandbox.policy.command_rules import CommandMatcher
from sandbox.policy.context import Intent, PolicyContext, read_directive
from sandbox.policy.judge_paths import explain_default
from sandbox.policy.merging import ActiveRule, host_path
from sandbox.policy.rulebook import Rulebook, strictest, worst
from sandbox.policy.schema import Extras
from sandbox.shell import Command

_SHOWN = 200


def judge_bash(book: Rulebook, text: str, intent: Intent, scene: PolicyContext) -> Verdict:
    directive = read_directive(text)
    if directive.direct or directive.network:
        intent = replace(intent, direct=True, network=intent.network or directive.network)
    script = _analyse(text, intent.cwd or scene.cwd, scene)
    if script.too_big:
        reason = f"The command is too big to judge: {script.problem}. Split it, or put it in a script file."
        return book.verdict([Part(_clipped(text), Effect.UNKNOWN, Action.DENY, reason)])
    return _Line(book, text, script, intent, scene).verdict()


def _analyse(text: str, cwd: str, scene: PolicyContext) -> shell.Script:
    """git is asked for its top folder and its aliases only where the text needs them."""
    root = scene.git_root(cwd) if shell.TOP_OF_REPOSITORY in text else None
    facts = (text, cwd, scene.home, scene.workspace, root if root and scene.in_workspace(root) else None)
    script = shell.analyse(*facts)
    commands = (each for command in script.commands for each in (command, *command.may_run))
    folders = {command.cwd or cwd for command in commands if shell.unknown_git_subcommand(command)}
    aliases = scene.git_aliases(folders) if folders else ()
    return shell.analyse(*facts, aliases) if aliases else script


@dataclass(slots=True)
class _Step:
    """A simple command, as it stands judged so far."""

    command: Command
    effect: Effect
    action: Action
    reason: str
    entry: ActiveRule | None = None
    covers: Sequence[CommandMatcher] = ()
    """The allow rules that cover it."""
    extras: tuple[Extras, ...] = ()
    doubt: str = ""
    """Why it must not reach the write lane unasked, though the read lane may take it."""

    def part(self) -> Part:
        origin = self.entry.origin if self.entry else None
        return Part(self.command.text, self.effect, self.action, self.reason, origin, self.command.span)


class _Line:
    def __init__(self, book: Rulebook, text: str, script: shell.Script, intent: Intent, scene: PolicyContext) -> None:
        self.book, self.text, self.script, self.intent, self.scene = book, text, script, intent, scene
        self.forced = intent.direct or intent.network or intent.background
        self.steps: list[_Step] = []
        self.others: list[Part] = []
        """Parts that are no simple command."""

    def verdict(self) -> Verdict:
        book = self.book
        steps = self.steps
        for command in self.script.commands:  # each comes after the one that runs it
            steps.append(self._judge(command))
        self._judge_whole_call(steps)
        effect = Effect.READ_ONLY if self.script.complete else Effect.UNKNOWN
        network = self.intent.network
        extras: list[Extras] = []
        named: list[str] = []
        for step in steps:
            if step.effect is not effect:
                effect = worst(effect, step.effect)
            network = network or step.command.network
            extras += step.extras
            named += step.command.hosts
        if effect is Effect.READ_ONLY and (self.forced or (extras and any(e.ports or e.ssh_agent for e in extras))):
            effect = Effect.MUTATING
        writes = effect is not Effect.READ_ONLY

        paths = self._paths(steps, extras)
        if paths.unguarded and not self._will_preview(steps, extras, paths):
            paths.look_for_host_code()
        self.others += paths.parts
        hosts = tuple(dict.fromkeys(named))
        if hosts:
            self.others += [book.host_part(host, None) for host in hosts]
        actions = self._actions(steps)
        if extras:
            self._keep_extras_apart(steps)
            actions = self._actions(steps)
        if writes and actions == {Action.ALLOW}:
            self._distrust_readers(steps)
            actions = self._actions(steps)

        lane = Lane.WRITE if writes else Lane.READ
        if Action.PREVIEW in actions:
            obstacle = self._obstacle(steps, extras, actions)
            if obstacle is None:
                lane = Lane.PREVIEW
            else:
                self._ask_instead(steps, obstacle)
        parts = [step.part() for step in steps] + self.others
        if lane is Lane.WRITE and paths.protected:
            parts = paths.for_write_lane(parts)
        access = _access(network, extras, paths, lane)
        return book.verdict(parts, lane, access, hosts, effect=effect, scratch=paths.scratch and not writes)

    def _paths(self, steps: list[_Step], extras: list[Extras]) -> PathFindings:
        book, scene = self.book, self.scene
        given: tuple[str, ...] = ()
        for extra in extras:
            given += tuple(scene.resolve(host_path(file, scene.workspace, book.home)) for file in extra.files)
        paths = PathFindings(book, scene, given, self.forced)
        writers = None
        for step in steps:
            command = step.command
            if command.names:
                paths.look_at(command, step.effect)
            if (command.git_state or command.needs) and step.action is not Action.DENY:
                writers = writers or sum(other.effect is not Effect.READ_ONLY for other in steps)
                paths.look_at_git(command, step.action is Action.ALLOW, alone=writers == 1)
        return paths

    def _will_preview(self, steps: list[_Step], extras: list[Extras], paths: PathFindings) -> bool:
        actions = self._actions(steps) | {part.action for part in paths.parts}
        return Action.PREVIEW in actions and self._obstacle(steps, extras, actions) is None

    def _actions(self, steps: list[_Step]) -> set[Action]:
        return {step.action for step in steps} | {part.action for part in self.others}

    def _judge(self, command: Command) -> _Step:
        book = self.book
        step = _Step(command, command.effect, Action.ALLOW, command.reason)
        if step.effect is not Effect.READ_ONLY and self._is_declared_read_only(command):
            step.effect, step.reason = Effect.READ_ONLY, "the policy declares it read-only"
            step.doubt = "only the policy says that it writes nothing"
        default = step.action = book.defaults[step.effect]
        guards, possible, matchers = book.commands.speaking_for(command)
        own_guards = guards
        if command.may_run:
            indirect, doubt = book.commands.guarding_indirectly(command)
            guards = sorted(guards + indirect, key=lambda entry: entry.action is not Action.DENY)
            possible = possible or doubt
        if (
            not (guards or possible or matchers or command.opaque)
            and command.parent is None
            and default is not Action.DENY
        ):
            return step
        guards = [entry for entry in guards if entry.decides(default)]
        if guards and guards[0].action is Action.DENY:
            step.action, step.reason, step.entry = Action.DENY, guards[0].reason, guards[0]
            return step

        matchers = [m for m in matchers or self._inherited(command) if m.entry.decides(default)]
        gap = ""
        if possible:
            gap = step.doubt = f"at run time it may turn out to match `{possible.origin.text}`"
        elif matchers or command.opaque:
            gap = coverage.gap(command, self.scene) if self.script.complete else "the rest was not understood"
        if matchers and not gap and command.escapes:
            gap = coverage.unspoken_escape(matchers[0].pattern, command)
            if fitting := [m for m in matchers if not coverage.unspoken_escape(m.pattern, command)]:
                matchers, gap = fitting, ""
        if matchers and not gap:
            step.covers, step.entry, step.doubt = matchers, matchers[0].entry, ""
            step.action, step.reason = Action.ALLOW, step.entry.reason
        elif gap and step.effect is not Effect.READ_ONLY:
            # What a rule gives is never given unasked to a command that the rule does not cover.
            least = Action.PREVIEW if any(m.entry.extras for m in matchers) else Action.ALLOW
            step.action = strictest(strictest(default, least), book.defaults["unclear"])
            step.reason += f"; `{matchers[0].entry.origin.text}` does not cover it, as {gap}" if matchers else ""
            step.reason += f"; {gap}" if possible and not matchers else ""
        if guards:
            step.action, step.reason, step.entry = Action.ASK, guards[0].reason, guards[0]
        elif not step.entry:
            step.reason = explain_default(step.reason, step.effect, step.action)

        # What an allow rule adds goes to a command that it does not cover only if a person is asked.
        if (guards or matchers) and step.action is not Action.DENY:
            named = (entry for entry in guards if entry in own_guards)
            givers = [entry for entry in named if coverage.is_the_program(entry.rule, command, self.scene)]
            givers += [m.entry for m in matchers if not gap or step.effect is not Effect.READ_ONLY]
            step.extras = tuple(entry.extras for entry in givers if entry.extras)
        return step

    def _is_declared_read_only(self, command: Command) -> bool:
        return (
            bool(self.book.settings.read_only)
            and self.book.commands.is_declared_read_only(command)
            and not (command.network or command.local or command.git_state or command.opaque)
            and all(self.scene.in_scratch(path) for path in command.writes)
            and not any(redirect.writes and not redirect.target.known for redirect in command.redirects)
            and all(map(shell.is_harmless_variable, command.variables))
        )

    def _inherited(self, command: Command) -> list[CommandMatcher]:
        if command.parent is None:
            return []
        outer = self.steps[command.parent]
        return [cover for cover in outer.covers if coverage.spells_out(cover.pattern, outer.command, command)]

    def _judge_whole_call(self, steps: list[_Step]) -> None:
        book, intent, script = self.book, self.intent, self.script
        if not script.complete:
            action = strictest(book.defaults[Effect.UNKNOWN], book.defaults["unclear"])
            reason = explain_default(f"not all of it was understood: {script.problem}", Effect.UNKNOWN, action)
            text = _clipped(self.text)
            self.others.append(Part(text, Effect.UNKNOWN, action, reason))
            # Only a rule for every command can match what has no words.
            guards, _ = book.commands.guarding(Command((), text, (0, 0), Effect.UNKNOWN, ""))
            self.others += [entry.part(text, Effect.UNKNOWN) for entry in guards[:1] if entry.decides(action)]
        elif not steps:
            self.others.append(Part("", Effect.READ_ONLY, book.defaults[Effect.READ_ONLY], "there is nothing to run"))
        if book.by_kind["tool"]:
            entry = book.tool_rule(intent.tool, book.defaults[script.effect])
            if entry and entry.action is not Action.ALLOW:
                self.others.append(entry.part(intent.tool, script.effect))
        # The model says that a line which only seems to read needs more. Then "read-only" is no reason to allow it.
        if self.forced and all(step.effect is Effect.READ_ONLY for step in steps) and not all(s.entry for s in steps):
            action = book.defaults[Effect.MUTATING]
            request = "network" if intent.network else "background" if intent.background else "direct"
            reason = explain_default(self._request(), Effect.MUTATING, action)
            self.others.append(Part(f"{request}=true", Effect.MUTATING, action, reason))

    def _distrust_readers(self, steps: list[_Step]) -> None:
        """The whole line leaves the read lane, so a command that looks read-only has no kernel behind it."""
        defaults = self.book.defaults
        anything_goes = defaults[Effect.MUTATING] is defaults[Effect.UNKNOWN] is Action.ALLOW
        for step in steps:
            if step.effect is Effect.READ_ONLY and step.action is Action.ALLOW and not step.covers:
                doubt = step.doubt or ("" if anything_goes else coverage.doubt_about_reader(step.command, self.scene))
                if doubt:
                    step.action = strictest(defaults["unclear"], defaults[Effect.UNKNOWN])
                    fact = f"it shares a line with a command that writes, and {doubt}"
                    step.reason = explain_default(fact, Effect.UNKNOWN, step.action)

    def _keep_extras_apart(self, steps: list[_Step]) -> None:
        """A lane gives the same to every command of a line, so a person must agree to any other that could use it."""
        everything = {extra for step in steps for extra in step.extras}
        giver = next(step for step in steps if step.extras)
        gift = f"it would also get what the policy gives only to `{_clipped(giver.command.text)}`. Run that by itself"
        for step in steps:
            shares = set(step.extras) != everything and not coverage.is_bystander(step.command)
            if shares and step.action is not Action.DENY:
                step.action, step.reason, step.entry = Action.ASK, gift, giver.entry
        if self.script.expands_elsewhere and giver.action is Action.ALLOW and any(extra.env for extra in everything):
            giver.action = Action.ASK
            giver.reason = "the rest of the line could read the variables that the policy gives it. Run it by itself"

    def _obstacle(self, steps: list[_Step], extras: list[Extras], actions: set[Action]) -> str | None:
        """Why the line cannot run on a view. None if it can."""
        if self.forced:
            return self._request()
        for step in steps:
            if need := _need(step.command):
                return f"`{_clipped(step.command.text)}` {need}" if len(steps) > 1 else f"it {need}"
        if extras:
            return "a rule gives it more than a preview has"
        if not self.scene.can_preview:
            return "this machine cannot preview it"
        return "" if Action.ASK in actions or Action.DENY in actions else None

    def _request(self) -> str:
        if self.intent.network:
            return "the call asks for the network"
        return "the call starts a background job" if self.intent.background else "the call asks for the write lane"

    def _ask_instead(self, steps: list[_Step], obstacle: str) -> None:
        for step in steps:
            if step.action is Action.PREVIEW:
                step.action = Action.ASK
                command = step.command
                if command.network and not self.forced:
                    step.reason += "" if "network" in step.reason else "; it needs the network"
                elif obstacle and (self.forced or not _need(command)):
                    step.reason += f"; {obstacle}"
        self.others = [replace(p, action=Action.ASK) if p.action is Action.PREVIEW else p for p in self.others]


def _clipped(text: str) -> str:
    return text if len(text) <= _SHOWN else text[:_SHOWN] + "..."


def _need(command: Command) -> str:
    if command.network:
        return "needs the network"
    if command.git_state:
        return "changes git's own state"
    touches_jobs = command.local and command.effect is not Effect.READ_ONLY
    return "needs the write lane's jobs and services" if touches_jobs else ""


def _access(network: bool, extras: list[Extras], paths: PathFindings, lane: Lane) -> Access:
    writable = tuple(paths.protected) if lane is Lane.WRITE else ()
    if not (network or extras or writable or paths.revealed or paths.readable):
        return NO_ACCESS
    return Access(
        network=network,
        env=tuple(dict.fromkeys(name for extra in extras for name in extra.env)),
        files=tuple(paths.revealed),
        ports=tuple(dict.fromkeys(port for extra in extras for port in extra.ports)),
        ssh_agent=any(extra.ssh_agent for extra in extras),
        writable=writable,
        readable=tuple(paths.readable),
    )
