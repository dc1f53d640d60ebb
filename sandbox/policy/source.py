"""`Policy`, the one object that the rest of the sandbox asks, and `PolicySource`, which keeps it up to date.

Before each call, the source compares the stamps of all the files that the last load looked for, and loads again if one
has changed, appeared or gone.
"""

from __future__ import annotations

import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

from sandbox.fs.files import Stamp, stamp
from sandbox.model import Change, Origin, Verdict
from sandbox.places import host_home
from sandbox.policy import judge_paths
from sandbox.policy.context import Intent, PolicyContext
from sandbox.policy.examples import require_examples
from sandbox.policy.judge_bash import judge_bash
from sandbox.policy.layers import Layer, Loader, find_policy_file
from sandbox.policy.path_patterns import PathPattern, composed, parse_pattern
from sandbox.policy.policy_file import Place, PolicyFile
from sandbox.policy.rule_index import PathIndex
from sandbox.policy.rulebook import Rulebook
from sandbox.policy.schema import Document, Rule
from sandbox.policy.show import merged_text


class Policy:
    """A workspace's merged policy. It is immutable, and safe to share between threads."""

    def __init__(self, layers: Sequence[Layer], workspace: str, environ: Mapping[str, str] = os.environ) -> None:
        self.layers = tuple(layers)
        self.workspace = workspace
        self.digest = self.digest_of(layers)
        self.book = Rulebook(layers, workspace, host_home())
        settings = self.book.settings
        self.limits = settings.limits
        self.approvals = settings.approvals
        self.undo = settings.undo
        self.prompts = settings.prompts
        self.image = settings.image
        self.env = self.env_from(environ)
        self.mounts = tuple(settings.mounts.values())
        self.publish = settings.publish
        self.ignored = tuple(settings.ignored)
        """What the workspace's file says to no effect until it is trusted, each as `file:line: key`."""

    @staticmethod
    def digest_of(layers: Sequence[Layer]) -> str:
        facts = [(layer.file.path, layer.digest, layer.trusted) for layer in layers]
        return hashlib.sha256(ascii(facts).encode()).hexdigest()

    def env_from(self, environ: Mapping[str, str]) -> dict[str, str]:
        """The variables that every command gets, given the caller's own."""
        return self.book.settings.variables(self.workspace, environ)

    def granting(self, rules: Iterable[Rule]) -> Policy:
        """This policy as it would be with some more saved approvals."""
        return Policy([*self.layers, session_layer(tuple(rules))], self.workspace)

    def judge(self, intent: Intent, context: PolicyContext) -> Verdict:
        if intent.command is not None:
            return judge_bash(self.book, intent.command, intent, context)
        return judge_paths.judge_tool(self.book, intent, context)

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
        found = (parse_pattern(t, self.workspace, self.book.home, anywhere=False) for t in self.book.settings.caches)
        return PathIndex((patterns, patterns) for patterns in found)

    def text(self) -> str:
        """The merged result, as a policy file whose comments say where each rule came from."""
        return self._text

    @cached_property
    def _text(self) -> str:
        return merged_text(self.book, self.layers)


def session_layer(rules: tuple[Rule, ...]) -> Layer:
    """The allow rules that a person gave for this session alone."""
    lines: dict[Place, int] = {("allow", index): index + 1 for index in range(len(rules))}
    file = PolicyFile("this session", Document(allow=rules), lines)
    return Layer(file, hashlib.sha256(ascii(rules).encode()).hexdigest(), granted=True)


_CLOCK_TICK_NS = 20_000_000

LayerSource = Callable[[dict[str, Stamp | None]], list[Layer]]
"""Reads further layers. Before it opens a file or a folder, it adds that one's stamp to the dictionary."""


class PolicySource:
    """Safe to share between threads. Nothing is read before the first `current()`."""

    def __init__(
        self,
        workspace: str | os.PathLike[str],
        policy: str | os.PathLike[str] = "default",
        environ: Mapping[str, str] = os.environ,
    ) -> None:
        self.workspace = os.path.realpath(workspace)
        self.name = os.fspath(policy)
        self._chosen = find_policy_file(self.name, "")
        self._environ = environ
        self._lock = threading.Lock()
        self._session: tuple[Rule, ...] = ()
        self._more: LayerSource | None = None
        self._policy: Policy | None = None
        self._stamps: tuple[tuple[str, Stamp | None], ...] | None = None

    def current(self) -> Policy:
        """The same object until a layer changes. While a file is broken, every call raises `PolicyError`."""
        with self._lock:
            if self._policy is not None and self._stamps is not None:
                for path, seen in self._stamps:
                    # Most layers do not exist, and `access` says so without the cost of an exception.
                    if stamp(path) != seen if seen else os.access(path, os.F_OK):
                        break
                else:
                    return self._policy
            return self._load()

    def include(self, more: LayerSource) -> None:
        """Follow rules that are kept elsewhere too, such as in an agent's own settings."""
        with self._lock:
            self._more, self._stamps = more, None

    def allow_for_session(self, rules: Iterable[Rule]) -> None:
        with self._lock:
            self._session += tuple(rule for rule in rules if rule not in self._session)
            self._stamps = None

    def accept_edits_for_session(self) -> None:
        self.allow_for_session([Rule(edit="**")])

    def _load(self) -> Policy:
        self._stamps = None
        started = time.time_ns()
        loader = Loader(self.workspace)
        layers: list[Layer] = loader.layers(self._chosen)
        if self._more:
            layers += self._more(loader.stamps)
        if self._session:
            layers.append(session_layer(self._session))
        if self._policy is None or self._policy.digest != Policy.digest_of(layers):
            require_examples(layers, self.workspace)
            self._policy = Policy(layers, self.workspace, self._environ)
        # A file written within this tick of the file system's clock could change again and keep its stamp.
        if not any(seen and abs(started - seen.ctime_ns) < _CLOCK_TICK_NS for seen in loader.stamps.values()):
            self._stamps = tuple(loader.stamps.items())
        return self._policy
