"""`PolicySource` loads a workspace's `Policy`, and keeps it up to date.

Before each call, the source compares the stamps of all the files that the last load looked for, and loads again if one
has changed, appeared or gone.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping

from sandbox.fs.alias import NO_ALIAS, Alias
from sandbox.fs.files import Stamp, stamp
from sandbox.policy.examples import require_examples
from sandbox.policy.layers import Layer, Loader, find_policy_file
from sandbox.policy.policy import Policy, session_layer
from sandbox.policy.schema import Rule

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
        workdir: str | None = None,
        home: str | None = None,
        alias: Alias = NO_ALIAS,
        project: str | None = None,
    ) -> None:
        """On an image, rules take its `workdir` for the workspace and its user's `home` for `~`.

        A fork of a user's `project` follows that one's policy files for as long as it exists.
        """
        self._alias, self._project = alias, project
        self.workspace = os.path.realpath(workspace)
        self._workdir, self._home = workdir or self.workspace, home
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

    @property
    def chosen(self) -> str:
        """The file of the policy that was named, which stays the same if this process changes its directory."""
        return self._chosen

    @property
    def session(self) -> tuple[Rule, ...]:
        return self._session

    def choose(self, policy: str) -> None:
        """Follow another shipped policy or file from now on."""
        with self._lock:
            self.name, self._chosen, self._stamps = policy, find_policy_file(policy, ""), None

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
        governing = self._project if self._project and os.path.isdir(self._project) else self.workspace
        loader = Loader(governing, self.workspace)
        layers: list[Layer] = loader.layers(self._chosen)
        if self._more:
            layers += self._more(loader.stamps)
        if self._session:
            layers.append(session_layer(self._session))
        if self._policy is None or self._policy.digest != Policy.digest_of(layers):
            require_examples(layers, governing)
            self._policy = Policy(layers, self._workdir, self._environ, self._home, self._alias)
        # A file written within this tick of the file system's clock could change again and keep its stamp.
        if not any(seen and abs(started - seen.ctime_ns) < _CLOCK_TICK_NS for seen in loader.stamps.values()):
            self._stamps = tuple(loader.stamps.items())
        return self._policy
