"""The rules in force, indexed by kind, and the steps that every judgement shares."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property

from sandbox.fs.alias import NO_ALIAS, Alias
from sandbox.fs.paths import within
from sandbox.model import NO_ACCESS, SEVERITY, STRICTNESS, Access, Action, Effect, Lane, Part, Verdict
from sandbox.policy.command_rules import CommandRules
from sandbox.policy.context import SCRATCH, PolicyContext
from sandbox.policy.hosts import HostPattern, canonical
from sandbox.policy.layers import Layer
from sandbox.policy.merging import (
    BUILT_IN_SOURCE,
    HOST_RUNS,
    WRITABLE,
    ActiveRule,
    MergedSettings,
    active_rules,
    own_folders,
)
from sandbox.policy.path_rules import PathRules, in_toolchain
from sandbox.policy.schema import KINDS

_LANE_FOLDERS = "/sandbox"


class Rulebook:
    """Here "guarded" stands for deny and ask rules together, which hide what is read and protect what is edited."""

    def __init__(self, layers: Sequence[Layer], workspace: str, home: str, alias: Alias = NO_ALIAS) -> None:
        self.workspace, self._alias = workspace, alias
        self.home = home
        self.settings = MergedSettings.merged(layers, alias.in_lane(workspace), home)
        self.defaults = self.settings.defaults
        self.least_if_irreversible = self.defaults.get("irreversible", Action.ALLOW)
        private_root = self.settings.root == WRITABLE
        open_defaults = {
            self.defaults.get(Effect.MUTATING),
            self.defaults.get(Effect.UNKNOWN),
            self.least_if_irreversible,
        }
        self.one_lane = private_root and open_defaults == {Action.ALLOW}
        """Whether all calls share the write lane and the proxy. Further lanes would keep nothing from any of them."""
        self.rules = active_rules(layers, workspace, private_root)
        self.own_folders = () if private_root else own_folders()
        self.by_kind: dict[str, list[ActiveRule]] = {kind: [] for kind in KINDS}
        for active in self.rules:
            self.by_kind[active.rule.kind].append(active)
        self.guarded_reads, self.allowed_reads = self._path_rules("read")
        self.guarded_edits, self.allowed_edits = self._path_rules("edit")
        self._mounted = tuple(os.path.realpath(path) for path in self.settings.mounts)
        self.has_conditional_reads = (
            any(active.action is not Action.DENY for active in self.by_kind["read"])
            or self.defaults["outside"] is Action.ALLOW
            or any(within(folder, workspace) for folder in self.own_folders)
        )
        """Whether a path that a command merely names can change its verdict or its mounts."""
        self._tools: dict[str, list[ActiveRule]] = {}
        self._hosts: dict[str, list[tuple[int, ActiveRule, HostPattern]]] = {}
        for number, active in enumerate(self.by_kind["host"]):
            pattern = HostPattern.parse(active.rule.pattern)
            key = pattern.name.rpartition("*")[2].partition(".")[2] if "*" in pattern.name else pattern.name
            self._hosts.setdefault(key, []).append((number, active, pattern))

    def _path_rules(self, kind: str) -> tuple[PathRules, PathRules]:
        found, places = self.by_kind[kind], (self.workspace, self.home)
        return (
            PathRules((e for e in found if e.action is not Action.ALLOW), *places, self.settings.exempt, self._alias),
            PathRules((e for e in found if e.action is Action.ALLOW), *places, (), self._alias),
        )

    @cached_property
    def commands(self) -> CommandRules:
        return CommandRules(self.by_kind["bash"], self.settings.read_only, self.home)

    @cached_property
    def given_paths(self) -> tuple[str, ...]:
        """The paths outside that a person's answers allow to be read. Every lane is shown the folders among them."""
        saved = (matcher for matcher in self.allowed_reads.matchers if is_saved(matcher.active))
        return tuple(pattern.base for matcher in saved for pattern in matcher.patterns if not pattern.glob.strip("/"))

    def hiding(self, path: str, context: PolicyContext, folder: bool = False) -> ActiveRule | None:
        """The rule that keeps a path from being read freely. The sandbox's own /tmp holds nothing of the host's."""
        active = self.guarded_reads.find(path, folder, whole=True, spared=context.spared)
        if active and active.origin.file != BUILT_IN_SOURCE and context.in_scratch(path):
            return None
        return active

    def hiding_either(self, path: str, context: PolicyContext) -> ActiveRule | None:
        """`hiding` for a path that a call names, where it is not known whether that is a file or a folder."""
        if not self.guarded_reads.may_match(path):
            return None
        return self.hiding(path, context) or self.hiding(path, context, folder=True)

    def hiding_by_choice(self, path: str) -> ActiveRule | None:
        """The rule that hides a file, leaving out the shipped ones, which only guess at what is secret."""
        return self.guarded_reads.find(path, spared=lambda _: True)

    def guarding(
        self, path: str, context: PolicyContext, folder: bool = False, default: Action = Action.ASK
    ) -> ActiveRule | None:
        """The rule that keeps a path from being changed freely."""
        active = self.guarded_edits.find(path, folder, default=default)
        return HOST_RUNS if active is None and HOST_RUNS.decides(default) and context.host_runs(path) else active

    def is_visible(self, path: str, context: PolicyContext) -> bool:
        """Whether every lane has this path without being given it."""
        if context.private_root:
            return context.in_workspace(path) or path == os.devnull
        return (
            within(path, context.workspace)
            or (within(path, SCRATCH) and context.in_scratch(path))
            or in_toolchain(path)
            or path == os.devnull
            or within(path, _LANE_FOLDERS)
            or any(within(path, mount) for mount in self._mounted)
        )

    def tool_rule(self, name: str, default: Action) -> ActiveRule | None:
        found = self._tools.get(name)
        if found is None:
            found = self._tools[name] = [active for active in self.by_kind["tool"] if names_tool(active, name)]
        for active in found:
            if active.decides(default):
                return active
        return None

    def host_part(self, host: str, port: int | None) -> Part:
        """Judge a host. With no port, it is allowed if any port is, since the proxy judges each connection again."""
        default = self.defaults["host"]
        text = host if port is None else f"{host}:{port}"
        for active, _ in self.host_rules(canonical(host), port):
            if active.decides(default):
                return active.part(text, Effect.MUTATING)
        return Part(text, Effect.MUTATING, default, f"no rule names the host {host}")

    def names_address(self, host: str, port: int | None) -> bool:
        return any(
            active.trusted and active.action is not Action.DENY and "*" not in pattern.name
            for active, pattern in self.host_rules(canonical(host), port)
        )

    def host_rules(self, host: str, port: int | None) -> list[tuple[ActiveRule, HostPattern]]:
        """The rules that match a canonical host, strictest first."""
        labels = host.split(".")
        keys = {".".join(labels[start:]) for start in range(len(labels) + 1)}
        found = sorted(rule for key in keys for rule in self._hosts.get(key, ()))
        return [
            (active, pattern)
            for _, active, pattern in found
            if names_host(active, host, pattern.port if port is None and active.action is Action.ALLOW else port)
        ]

    def verdict(
        self,
        parts: Sequence[Part],
        lane: Lane = Lane.WRITE,
        access: Access = NO_ACCESS,
        hosts: tuple[str, ...] = (),
        *,
        effect: Effect | None = None,
        scratch: bool = False,
    ) -> Verdict:
        """Combine parts. The strictest wins; among equals, one that a rule decided, then the worst effect."""
        top = parts[0] if len(parts) == 1 else max(parts, key=_weight)
        if top.action is Action.ASK and not self.settings.prompts:
            parts = [_denied_for_lack_of_prompts(part) if part.action is Action.ASK else part for part in parts]
            top = _denied_for_lack_of_prompts(top)
        if top.action is Action.DENY:
            access = NO_ACCESS
        effect = effect or worst(*(part.effect for part in parts))
        return Verdict(effect, top.action, top.reason, top.rule, tuple(parts), lane, access, hosts, scratch)


def is_saved(active: ActiveRule) -> bool:
    """Whether an allow rule comes from an answer to a prompt."""
    return active.action is Action.ALLOW and not active.shipped and not active.lifts_denial


def names_tool(active: ActiveRule, name: str) -> bool:
    rule = active.rule
    return fnmatchcase(name, rule.pattern) and not any(fnmatchcase(name, spared) for spared in rule.except_)


def names_host(active: ActiveRule, host: str, port: int | None) -> bool:
    if not HostPattern.parse(active.rule.pattern).matches(host, port):
        return False
    spared = map(HostPattern.parse, active.rule.except_)
    tightens = active.action is not Action.ALLOW
    return not any(p.matches(host, p.port if port is None and tightens else port) for p in spared)


def worst(*effects: Effect) -> Effect:
    return max(effects, key=SEVERITY.__getitem__)


def strictest(*actions: Action) -> Action:
    return max(actions, key=STRICTNESS.__getitem__)


def _weight(part: Part) -> tuple[int, bool, int]:
    return STRICTNESS[part.action], part.rule is not None, SEVERITY[part.effect]


def _denied_for_lack_of_prompts(part: Part) -> Part:
    reason = f"{part.reason.rstrip('.')}. That needs a person's approval, and this policy never prompts."
    return replace(part, action=Action.DENY, reason=reason)
