"""`Policy`, the one object that the rest of the sandbox asks for verdicts, guarded paths and settings."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from sandbox.fs.alias import NO_ALIAS, Alias
from sandbox.model import Action, Change, Commands, Effect, Origin, Verdict
from sandbox.places import host_home
from sandbox.policy import judge_paths
from sandbox.policy.context import Intent, PolicyContext
from sandbox.policy.host_variables import pointing_into
from sandbox.policy.judge_bash import judge_bash
from sandbox.policy.judge_root import in_private_root
from sandbox.policy.judge_typing import judge_typing
from sandbox.policy.layers import Layer
from sandbox.policy.managed import ManagedPolicy
from sandbox.policy.merging import WRITABLE
from sandbox.policy.path_patterns import PathPattern, composed, parse_pattern
from sandbox.policy.policy_file import Place, PolicyFile
from sandbox.policy.rule_index import PathIndex
from sandbox.policy.rulebook import Rulebook
from sandbox.policy.schema import Document, Rule
from sandbox.policy.show import merged_text


class Policy:
    """A workspace's merged policy. It is immutable, and safe to share between threads."""

    def __init__(
        self,
        layers: Sequence[Layer],
        workspace: str,
        environ: Mapping[str, str] = os.environ,
        home: str | None = None,
        alias: Alias = NO_ALIAS,
    ) -> None:
        """`home` is what `~` means in rules, if that is not the user's own home folder."""
        self.layers = tuple(layers)
        self.workspace, self.alias = workspace, alias
        self.digest = self.digest_of(layers)
        self.managed = ManagedPolicy(layers)
        self.book = Rulebook(self.managed.admit(layers), workspace, home or host_home(), alias)
        settings = self.book.settings
        self.limits = settings.limits
        self.approvals = settings.approvals
        self.undo = settings.undo
        self.audit = settings.audit
        self.prompts = settings.prompts
        self.image = settings.image
        self.runtime = settings.runtime
        self.root = settings.root
        self.env = self.env_from(environ)
        self.mounts = tuple(settings.mounts.values())
        self.publish = settings.publish
        self.ignored = tuple(settings.ignored)
        """What the workspace's file says to no effect until it is trusted, each as `file:line: key`."""

    @staticmethod
    def digest_of(layers: Sequence[Layer]) -> str:
        facts = [(layer.file.path, layer.digest, layer.trusted) for layer in layers]
        return hashlib.sha256(ascii(facts).encode()).hexdigest()

    @property
    def commands(self) -> Commands:
        """For telling a model what to expect."""
        if self.root == WRITABLE:
            return Commands.IN_ROOT
        mutating, unknown = self.book.defaults[Effect.MUTATING], self.book.defaults[Effect.UNKNOWN]
        if mutating is Action.DENY:
            return Commands.READ_ONLY
        return Commands.DIRECT if mutating is unknown is Action.ALLOW else Commands.PREVIEWED

    def env_from(self, environ: Mapping[str, str]) -> dict[str, str]:
        """The variables that every command gets, given the caller's own."""
        settings, workspace = self.book.settings, self.alias.in_lane(self.workspace)
        own = {} if settings.image or settings.root == WRITABLE else pointing_into(workspace, self.book.home, environ)
        return own | settings.variables(workspace, environ)

    def granting(self, rules: Iterable[Rule]) -> Policy:
        """This policy as it would be with some more saved approvals."""
        return Policy([*self.layers, session_layer(tuple(rules))], self.workspace, {}, self.book.home, self.alias)

    def judge(self, intent: Intent, context: PolicyContext) -> Verdict:
        if intent.command is not None:
            verdict = judge_bash(self.book, intent.command, intent, context)
        elif intent.typed:
            verdict = judge_typing(self.book, intent, context)
        else:
            verdict = judge_paths.judge_tool(self.book, intent, context)
        if context.private_root:
            verdict = in_private_root(self.book, verdict, intent, context)
        if self.managed and (parts := list(self.managed.objections(verdict.access, self.book, context))):
            parts += (part for part in verdict.parts if part not in parts)
            lane, access, hosts = verdict.lane, verdict.access, verdict.hosts
            return self.book.verdict(parts, lane, access, hosts, effect=verdict.effect, scratch=verdict.scratch)
        return verdict

    @cached_property
    def managed_alone(self) -> Policy | None:
        """The managed policy with nothing else in force, if there is one. What it asks, only a person can answer."""
        return Policy(self.managed.alone(), self.workspace, {}, self.book.home, self.alias) if self.managed else None

    def judge_changes(self, changes: Iterable[Change], context: PolicyContext) -> Verdict:
        """Allow, ask or deny for what a preview changed, with a part for each change that a rule decided."""
        return judge_paths.judge_changes(self.book, changes, context)

    def judge_host(self, host: str, port: int | None = None) -> Verdict:
        return self.book.verdict([self.book.host_part(host, port)], hosts=(host,))

    def names_address(self, host: str, port: int | None = None) -> bool:
        """Whether a trusted allow or ask rule names this host exactly, as a private address needs."""
        return self.book.names_address(host, port)

    def hidden(self, path: str, context: PolicyContext, folder: bool = False) -> Origin | None:
        """The `read` rule, under deny or ask, that masks a path. For a folder, it must mask all that is in it."""
        active = self.book.hiding(path, context, folder)
        return active.origin if active else None

    def protected(self, path: str, folder: bool = False) -> Origin | None:
        """The `edit` rule, under deny or ask, that guards a path. For a folder, it must guard all of it."""
        active = self.book.guarded_edits.find(path, folder, whole=True)
        return active.origin if active else None

    def protects(self, path: str, context: PolicyContext, folder: bool = False) -> bool:
        """Whether a rule protects a path, or the host would run what is written there."""
        return self.protected(path, folder) is not None or context.host_runs(path)

    def is_cache(self, relative_path: str, folder: bool = False) -> bool:
        path = composed(os.path.join(self.workspace, relative_path))
        return any(p.matches(path, folder) for patterns in self._caches.candidates(path) for p in patterns)

    @cached_property
    def _caches(self) -> PathIndex[tuple[PathPattern, ...]]:
        found = (
            parse_pattern(t, self.workspace, self.book.home, anywhere=False, alias=self.alias)
            for t in self.book.settings.caches
        )
        return PathIndex((patterns, patterns) for patterns in found)

    def text(self) -> str:
        """The merged result, as a policy file whose comments say where each rule came from."""
        return self._text

    @cached_property
    def _text(self) -> str:
        return merged_text(self.book, self.layers, self.managed.held_back)


def session_layer(rules: tuple[Rule, ...]) -> Layer:
    """The allow rules that a person gave for this session alone."""
    lines: dict[Place, int] = {("allow", index): index + 1 for index in range(len(rules))}
    file = PolicyFile("this session", Document(allow=rules), lines)
    return Layer(file, hashlib.sha256(ascii(rules).encode()).hexdigest(), granted=True)
