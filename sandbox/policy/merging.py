"""What the layers add up to: the rules in force, and the merged settings.

Every layer's deny and ask rules apply. Its allow rules apply only if it is trusted and no later layer is `sealed`.
The sandbox adds a few rules of its own, which no file can lift. Of the other settings, a later layer wins, but an
untrusted one only where it is stricter.
"""

from __future__ import annotations

import os
import string
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sandbox import places
from sandbox.fs import cgroups
from sandbox.fs.paths import outermost, within
from sandbox.fs.system import usable_cpus
from sandbox.model import STRICTNESS, Action, Effect, Limits, Origin, Part
from sandbox.policy.layers import Layer, absolute_pattern, find_policy_file
from sandbox.policy.path_patterns import as_path, escape_pattern
from sandbox.policy.schema import SECTIONS, Document, Extras, Rule

BUILT_IN_SOURCE = "built in"
READ_ONLY, WRITABLE = "read-only", "writable"
"""The values of `root`."""

_GIB = 1 << 30
ONLY_IF_TRUSTED = (
    *("allow", "read_only", "exempt", "caches", "approvals", "undo", "audit"),
    *("image", "runtime", "env", "mounts", "publish"),
)
_PARTICIPLES = {Action.ALLOW: "allowed", Action.ASK: "asked about", Action.DENY: "denied"}


@dataclass(frozen=True, slots=True, eq=False)
class ActiveRule:
    """A rule in force, with where it came from and what its layer may do."""

    rule: Rule
    action: Action
    origin: Origin
    shipped: bool = False
    trusted: bool = True
    lifts_denial: bool = False
    """Whether it may allow or ask where `defaults` deny. Shipped, untrusted and saved rules may not."""
    managed: bool = False

    @property
    def extras(self) -> Extras | None:
        return self.rule.with_ if self.trusted else None

    @property
    def reason(self) -> str:
        return self.rule.reason or f"{_PARTICIPLES[self.action]} by the rule `{self.origin.text}`"

    def part(self, text: str, effect: Effect, span: tuple[int, int] | None = None) -> Part:
        return Part(text, effect, self.action, self.reason, self.origin, span)

    def decides(self, default: Action) -> bool:
        """Whether it overrides this default. Only some rules can lift a denial."""
        return self.lifts_denial or default is not Action.DENY or self.action is Action.DENY


HOST_RUNS = ActiveRule(
    Rule.model_construct(edit="**", reason="git or the sandbox, on the host, would run or obey it."),
    Action.ASK,
    Origin("edit: what the host runs", BUILT_IN_SOURCE, 0),
)
"""The rule for paths that only the repository can name: `core.hooksPath`, included configs and `.git` files."""


def active_rules(layers: Sequence[Layer], workspace: str, private_root: bool = False) -> list[ActiveRule]:
    """Deny rules first, then ask, then allow; within each, the later layer first.

    The built-in rules and the default policy's guard the user's machine. A private root holds nothing of that.
    """
    seal = max((index for index, layer in enumerate(layers) if layer.file.document.sealed), default=0)
    found = [] if private_root else list(_built_in(layers, workspace))
    for position, layer in reversed(list(enumerate(layers))):
        if private_root and layer.shipped and layer.file.path == find_policy_file("default", ""):
            continue
        in_force = layer.trusted and position >= seal
        lifts = in_force and not layer.shipped and not layer.granted
        for action in SECTIONS if in_force else (Action.DENY, Action.ASK):
            for index, rule in enumerate(layer.file.document.rules(action)):
                origin = Origin(rule.text, layer.file.path, layer.file.line(action, index))
                lifts_denial = lifts and rule.kind not in layer.denied_kinds
                found.append(
                    ActiveRule(rule, action, origin, layer.shipped, layer.trusted, lifts_denial, layer.managed)
                )
    return sorted(found, key=lambda active: SECTIONS.index(active.action))


def own_folders() -> tuple[str, ...]:
    """The folders that hold the sandbox's state and settings."""
    folders = (places.state_dir(), places.config_dir(), *places.system_config_dirs(), places.MANAGED_POLICY.parent)
    return tuple(dict.fromkeys(os.path.realpath(folder) for folder in folders))


def _built_in(layers: Sequence[Layer], workspace: str) -> Iterator[ActiveRule]:
    """What the sandbox needs for its own safety. No file can lift these."""
    for folder in own_folders():
        yield _built_in_rule(
            Action.DENY, "read", folder, "The sandbox's own state and settings are out of every tool's reach."
        )
    copies = str(places.throwaway_dir())
    hidden = _built_in_rule(Action.DENY, "read", copies, "It is another sandbox's copy of a project.")
    if within(workspace, copies):
        own = absolute_pattern(f"{copies}/{workspace[len(copies) + 1 :].partition('/')[0]}")
        hidden = replace(hidden, rule=hidden.rule.model_copy(update={"except_": (own,)}))
    yield hidden
    code = [os.path.dirname(places.__file__)]
    for prefix in {os.path.realpath(sys.prefix), os.path.realpath(sys.base_prefix)}:
        parts = ("bin", "lib", "lib64", "pyvenv.cfg") if prefix == workspace else ("",)
        code += [os.path.join(prefix, part) for part in parts]
    for path in _outermost_in_workspace(code, workspace):
        yield _built_in_rule(Action.ASK, "edit", path, "The sandbox itself runs from here, on the host.")
    for path in _outermost_in_workspace([layer.file.path for layer in layers], workspace):
        yield _built_in_rule(Action.ASK, "edit", path, "This file is part of the policy in force.")


def _outermost_in_workspace(paths: list[str], workspace: str) -> list[str]:
    """The paths that lie in the workspace, as spelled or as resolved, less those that lie beneath another."""
    spellings = {spell(path) for path in paths for spell in (os.path.normpath, os.path.realpath)}
    return outermost(path for path in spellings if within(path, workspace) and path != workspace)


def _built_in_rule(action: Action, kind: str, path: str, reason: str) -> ActiveRule:
    rule = Rule.model_construct(
        None, **{kind: "/" + escape_pattern(os.fsencode(path).decode(errors="surrogateescape")), "reason": reason}
    )
    return ActiveRule(rule, action, Origin(f"{kind}: {path}", BUILT_IN_SOURCE, 0))


@dataclass(frozen=True, slots=True)
class ExtraMount:
    path: str
    """Absolute, and the same in a lane as on the host. It may not exist."""
    writable: bool = False
    """In the write lane. The other lanes only read it."""


@dataclass(frozen=True, slots=True)
class ApprovalLimits:
    timeout: float = 600.0
    """Seconds that an approver has to answer."""
    expiry: float = 3600.0
    """Seconds for which a pending request, or its answer, stays valid."""


@dataclass(frozen=True, slots=True)
class UndoLimits:
    size: int = _GIB
    age: float = 14 * 86400.0


@dataclass(frozen=True, slots=True)
class AuditTarget:
    """A collector to which the audit log is pushed. The paths are absolute."""

    endpoint: str
    headers_file: str | None = None
    ca_file: str | None = None


def machine_limits() -> Limits:
    """Half the memory, within reason, and every processor. Inside a container, that is of what the container has."""
    ours, cpus = cgroups.own_limits(), usable_cpus()
    gibibytes = min(max(round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2 / _GIB), 1), 32)
    memory, processes = min(gibibytes * _GIB, ours.memory / 2), min(max(1024, 256 * cpus), ours.processes / 2)
    return Limits(memory=int(memory) >> 20 << 20, cpus=min(float(cpus), ours.cpus), processes=int(processes))


@dataclass(slots=True)
class MergedSettings:
    """Everything in the layers that is not a rule."""

    defaults: dict[str, Action] = field(default_factory=dict)
    limits: Limits = field(default_factory=machine_limits)
    approvals: ApprovalLimits = ApprovalLimits()
    undo: UndoLimits = UndoLimits()
    audit: tuple[AuditTarget, ...] = ()
    """A later layer can add a collector, and can neither move nor drop one."""
    prompts: bool = True
    image: str | None = None
    runtime: str | None = None
    root: str = READ_ONLY
    env: dict[str, str | None] = field(default_factory=dict)
    """As written: None passes the host's value on."""
    mounts: dict[str, ExtraMount] = field(default_factory=dict)
    publish: tuple[int, ...] = ()
    read_only: tuple[str, ...] = ()
    exempt: tuple[str, ...] = ()
    caches: tuple[str, ...] = ()
    ignored: list[str] = field(default_factory=list)
    """What untrusted layers say to no effect, each as `file:line: key`."""

    @classmethod
    def merged(cls, layers: Iterable[Layer], workspace: str, home: str) -> MergedSettings:
        settings = cls()
        for layer in layers:
            if layer.trusted:
                settings._adopt(layer.file.document, workspace, home)
            else:
                settings._tighten(layer)
        return settings

    def _adopt(self, document: Document, workspace: str, home: str) -> None:
        self.defaults |= {key: Action(action) for key, action in _given(document, "defaults").items()}
        limits = _given(document, "limits")
        if "max_timeout" not in limits:
            limits["max_timeout"] = max(self.limits.max_timeout, limits.get("timeout", 0))
        self._limit(limits)
        self.approvals = replace(self.approvals, **_given(document, "approvals"))
        self.undo = replace(self.undo, **_given(document, "undo"))
        if audit := document.audit:
            files = (path and host_path(path, workspace, home) for path in (audit.headers_file, audit.ca_file))
            self.audit = tuple(dict.fromkeys([*self.audit, AuditTarget(audit.endpoint, *files)]))
        self.prompts = self.prompts if document.prompts is None else document.prompts
        self.image = document.image or self.image
        self.runtime = document.runtime or self.runtime
        if document.root == WRITABLE and self.root == READ_ONLY:
            self.mounts = {}  # Those of earlier layers are for the user's own projects.
        self.root = document.root or self.root
        self.env |= document.env
        for mount in document.mounts:
            path = host_path(mount.path, workspace, home)
            self.mounts[path] = ExtraMount(path, mount.writable)
        for key in ("publish", "read_only", "exempt", "caches"):
            setattr(self, key, tuple(dict.fromkeys(getattr(self, key) + getattr(document, key))))

    def _tighten(self, layer: Layer) -> None:
        """Take from an untrusted layer what is stricter, and list the rest in `ignored`."""
        file, document = layer.file, layer.file.document
        loosening: list[tuple[str | int, ...]] = [(key,) for key in ONLY_IF_TRUSTED if getattr(document, key)]
        loosening += [("ask", index, "with") for index, rule in enumerate(document.ask) if rule.with_]
        for key, action in _given(document, "defaults").items():
            if STRICTNESS[action] >= STRICTNESS[self.defaults[key]]:
                self.defaults[key] = Action(action)
            else:
                loosening.append(("defaults", key))
        limits = _given(document, "limits")
        loosening += [("limits", key) for key, value in limits.items() if value > getattr(self.limits, key)]
        self._limit({key: min(value, getattr(self.limits, key)) for key, value in limits.items()})
        if document.prompts and not self.prompts:
            loosening.append(("prompts",))
        self.prompts &= document.prompts is not False
        if document.root == READ_ONLY:
            self.root = READ_ONLY
        elif document.root and self.root == READ_ONLY:
            loosening.append(("root",))
        for place in sorted(loosening, key=lambda place: file.line(*place)):
            name = ".".join(step for step in place if isinstance(step, str))
            self.ignored.append(f"{file.path}:{file.line(*place)}: {name}")

    def _limit(self, values: Mapping[str, Any]) -> None:
        limits = replace(self.limits, **values)
        cpus = min(limits.cpus, machine_limits().cpus)
        self.limits = replace(limits, timeout=min(limits.timeout, limits.max_timeout), cpus=cpus)

    def variables(self, workspace: str, environ: Mapping[str, str]) -> dict[str, str]:
        """`env` with its values filled in from the host's."""
        known = defaultdict(str, environ, WORKSPACE=workspace)
        return {
            name: environ[name] if value is None else string.Template(value).safe_substitute(known)
            for name, value in self.env.items()
            if value is not None or name in environ
        }


def host_path(text: str, workspace: str, home: str) -> str:
    """A path as a policy gives it: absolute, from `~`, or from the top of the workspace."""
    text = as_path(text)
    return os.path.normpath(os.path.join(workspace, home + text[1:] if text.split("/")[0] == "~" else text))


def _given(document: Document, key: str) -> dict[str, Any]:
    return {name: value for name, value in getattr(document, key) or () if value is not None}
