"""The managed policy: what an administrator sets, and no later layer may loosen.

There is one principle. Whatever key the managed file sets, later layers can only tighten. An allow rule lifts a
default, so a managed default also sets aside the later allow rules that could lift it. `ManagedPolicy.admit` rewrites
each later layer accordingly before anything is merged, so the rest of the engine needs no second way to judge.

Deny and ask rules add up anyway. The one way round them is a rule's `with`, which `ManagedPolicy.objections` closes.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from sandbox.model import STRICTNESS, Access, Action, Effect, Origin, Part
from sandbox.policy.context import PolicyContext
from sandbox.policy.judge_paths import name_in_workspace, path_part
from sandbox.policy.layers import Layer
from sandbox.policy.merging import READ_ONLY
from sandbox.policy.path_patterns import composed
from sandbox.policy.policy_file import Place, PolicyFile
from sandbox.policy.rulebook import Rulebook, strictest
from sandbox.policy.schema import Defaults, Document, Section

_EFFECTS = ("read_only", "mutating", "unknown")
_CALLS = (*_EFFECTS, "irreversible")
_LIFTED_BY = {"bash": _CALLS, "tool": _CALLS, "edit": ("mutating",), "read": ("outside",), "host": ("host",)}
"""For each kind of rule, the defaults that it can take the place of."""
_ALSO_CLOSED_BY = {"read_only": ("mutating", "unknown"), "mounts": ("outside",)}
"""Lists that get round a default, and so are closed by a managed one."""
_ORDERED = ("defaults", "limits")
_ADD_UP = ("version", "extends", "allow", "ask", "deny", "sealed", "audit")
"""Keys that set no bound, since no later layer can take away from them."""


class ManagedPolicy:
    """The settings of the managed layers. With no such layer it is false, and holds nothing back."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = tuple(layer for layer in layers if layer.managed)
        self.held_back: list[str] = []
        """What `admit` has set aside, each as `file:line: what, by file:line: key`."""
        self.forbids_root: Origin | None = None
        """The managed `root: read-only`, once `admit` has set a trusted layer's `root: writable` aside for it."""
        self._settings: dict[Place, tuple[Any, Origin]] = {}
        for layer in self.layers:
            for place, value in _settings_in(layer.file.document):
                self._settings[place] = value, Origin(_name(place), layer.file.path, layer.file.line(*place))

    def __bool__(self) -> bool:
        return bool(self.layers)

    def admit(self, layers: Sequence[Layer]) -> list[Layer]:
        """The layers, less all that those after the managed ones would loosen."""
        start = max((index + 1 for index, layer in enumerate(layers) if layer.managed), default=len(layers))
        return [*layers[:start], *map(self._admitted, layers[start:])]

    def origin_of(self, key: str) -> Origin | None:
        """Where the managed policy sets a top-level key, if it does."""
        return self._settings[key,][1] if (key,) in self._settings else None

    def alone(self) -> list[Layer]:
        """The layers of a policy that allows everything about which the managed one is silent."""
        document = Document(defaults=Defaults.model_validate(dict.fromkeys(Defaults.model_fields, "allow")))
        return [Layer(PolicyFile("", document, {}), ""), *self.layers]

    def objections(self, access: Access, book: Rulebook, context: PolicyContext) -> Iterator[Part]:
        """A part for each thing that a call would be given against the managed policy, whichever rule gives it."""
        hiding = [matcher for matcher in book.guarded_reads.matchers if matcher.active.managed]
        for path in access.files:
            text, subject = name_in_workspace(path, context), composed(path)
            folder = context.private_root or os.path.isdir(path)
            for matcher in hiding:
                below = folder and any(pattern.may_match_below(subject) for pattern in matcher.patterns)
                if below or matcher.matches(subject, folder):
                    yield path_part(matcher.active, f"a file in {text}" if below else text, Effect.READ_ONLY)
            if not book.is_visible(path, context) and not book.allowed_reads.find(path, True):
                yield from self._by_default("outside", text)
        for port in access.ports:
            if not any(active.managed for active, _ in book.host_rules("localhost", port)):
                yield from self._by_default("host", f"localhost:{port}")
            elif (part := book.host_part("localhost", port)).action is not Action.ALLOW:
                yield part

    def _by_default(self, key: str, text: str) -> Iterator[Part]:
        action, origin = self._strictest_default((key,))
        if origin:
            yield Part(text, Effect.MUTATING, action, f"the managed policy sets `{origin.text}` for {text}", origin)

    def _strictest_default(self, keys: Sequence[str]) -> tuple[Action, Origin | None]:
        """The strictest of these defaults, as far as they are managed. It has no origin if it is `allow`."""
        found = [self._settings[place] for key in keys if (place := ("defaults", key)) in self._settings]
        action, origin = max(found, key=lambda setting: STRICTNESS[setting[0]], default=(Action.ALLOW, None))
        return Action(action), None if action == Action.ALLOW else origin

    def _admitted(self, layer: Layer) -> Layer:
        file, document = layer.file, layer.file.document
        changed: dict[str, Any] = {}

        def hold_back(what: str, place: Place, by: Origin) -> None:
            self.held_back.append(f"{file.path}:{file.line(*place)}: {what}, by {by.file}:{by.line}: {by.text}")

        for place, value in _settings_in(document):
            kept, by = self._bounded(place, value)
            if by and kept != value:
                hold_back(_name(place), place, by)
                key = str(place[0])
                if key == "root" and layer.trusted:
                    self.forbids_root = by
                section = changed.get(key, getattr(document, key))
                changed[key] = section.model_copy(update={place[1]: kept}) if place[1:] else kept

        floors = {kind: self._strictest_default(keys) for kind, keys in _LIFTED_BY.items()}
        lines = {place: line for place, line in file.lines.items() if place[:1] != ("allow",)}
        changed["allow"] = ()
        for index, rule in enumerate(document.allow):
            if by := floors[rule.kind][1]:
                hold_back(f"allow {rule.text}", ("allow", index), by)
            else:
                lines["allow", len(changed["allow"])] = file.line("allow", index)
                changed["allow"] += (rule,)
        denied = frozenset(kind for kind, (action, _) in floors.items() if action is Action.DENY)
        admitted = PolicyFile(file.path, document.model_copy(update=changed), lines)
        return replace(layer, file=admitted, denied_kinds=denied)

    def _bounded(self, place: Place, value: Any) -> tuple[Any, Origin | None]:
        """What counts of a later layer's setting, and the managed setting that bounds it."""
        key = str(place[0])
        unset: tuple[Any, Origin | None] = (None, None)
        bound, by = self._settings.get(place, unset)
        if by is None and place == ("limits", "timeout"):  # A long timeout raises `max_timeout` with it.
            bound, by = self._settings.get(("limits", "max_timeout"), unset)
        if by is None and (by := self._strictest_default(_ALSO_CLOSED_BY.get(key, ()))[1]):
            return (), by
        if by is None or value == bound:
            return value, None
        if key in _ORDERED:
            return (strictest(value, bound) if key == "defaults" else min(value, bound)), by
        if key == "prompts":
            return value and bound, by
        if key == "root":
            return READ_ONLY, by
        if isinstance(value, tuple):
            return tuple(item for item in value if item in bound), by
        return bound, by


def _settings_in(document: Document) -> Iterator[tuple[Place, Any]]:
    """Each setting that a file gives, an empty list included. Those of a section, such as `limits`, come one by one."""
    for key, value in document:
        if key in _ADD_UP or key not in document.model_fields_set or value is None:
            continue
        if isinstance(value, Section):
            yield from (((key, name), inner) for name, inner in value if inner is not None)
        else:
            yield (key,), value


def _name(place: Place) -> str:
    return ".".join(map(str, place))
