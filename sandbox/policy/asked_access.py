"""What a command asks for by name: hidden files, paths outside the workspace, and ports of the host's loopback.

The shipped rules only guess at what is secret, so a person can overrule them from the prompt. A deny rule that someone
wrote is a decision, and beats both the request and an answer that was saved before it.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator

from sandbox.errors import ToolError
from sandbox.fs.paths import covered, within
from sandbox.model import Action, Effect, Part
from sandbox.policy.context import MAX_NAMED, Intent, PolicyContext
from sandbox.policy.judge_paths import explain_default, name_in_workspace, path_part, read_part
from sandbox.policy.merging import ActiveRule, host_path
from sandbox.policy.rulebook import Rulebook, is_saved
from sandbox.policy.schema import Extras

FILES, PORTS = "files=", "ports="
"""How the text of a part starts that asks for a hidden file, or for a port. The name follows."""
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class AskedAccess:
    """The parts that a call's `files` and `ports` add to its verdict, and what the call gets if it runs."""

    def __init__(
        self, book: Rulebook, intent: Intent, context: PolicyContext, files: Collection[str], ports: Collection[int]
    ) -> None:
        """`files` and `ports` are what rules give the line already."""
        if max(len(intent.files), len(intent.ports)) > MAX_NAMED:
            raise ToolError(f"A call can ask for at most {MAX_NAMED} files and {MAX_NAMED} ports.")
        self._book, self._context = book, context
        self.parts: list[Part] = []
        self.files: list[str] = []
        self.readable: list[str] = []
        self.ports = [port for port in dict.fromkeys(intent.ports) if port not in ports]
        self.parts += (_port_part(book, port) for port in self.ports)
        start = intent.cwd or context.cwd
        spelled = (context.home + name[1:] if name.partition("/")[0] == "~" else name for name in intent.files)
        for path in dict.fromkeys(context.resolve(os.path.join(start, name)) for name in spelled):
            if not covered(path, files):
                self._add_path(path)

    def _add_path(self, path: str) -> None:
        book, context = self._book, self._context
        if hidden := book.hiding_either(path, context):
            self.parts.append(self._hidden_part(path, hidden))
            self.files.append(path)
        elif not (book.is_visible(path, context) or context.mounted(path)):
            if within(context.workspace, path) or within(context.home, path):
                why = f"{path} holds the workspace or the home folder. Ask for the folder that the command needs"
                self.parts.append(Part(path, Effect.READ_ONLY, Action.DENY, why))
                return
            part = read_part(book, path, context)
            if part.action is not Action.ALLOW or not covered(path, tuple(filter(context.is_folder, book.given_paths))):
                self.parts.append(part)
                self.readable.append(path)

    def _hidden_part(self, path: str, hidden: ActiveRule) -> Part:
        book, context = self._book, self._context
        name = name_in_workspace(path, context)
        chosen = book.hiding_by_choice(path)
        if chosen and chosen.action is Action.DENY:
            return path_part(chosen, name, Effect.READ_ONLY)
        if context.is_folder(path):  # It would show whatever other rules hide in it.
            why = f"{name} is a hidden folder. Ask for the files in it that the command needs"
            return Part(name, Effect.READ_ONLY, Action.DENY, why, hidden.origin)
        keys = ("mutating",) if book.is_visible(path, context) else ("mutating", "outside")
        return _asking(book, FILES + name, f"it asks for {name}, which is hidden as it may hold secrets", keys, chosen)


def _port_part(book: Rulebook, port: int) -> Part:
    ruled = [active for host in _LOOPBACK for active, _ in book.host_rules(host, port) if active.action != Action.ALLOW]
    if denying := next((active for active in ruled if active.action is Action.DENY), None):
        return denying.part(f"localhost:{port}", Effect.MUTATING)
    fact = f"it asks for port {port} of the user's machine"
    return _asking(book, f"{PORTS}{port}", fact, ("mutating", "host", "outside"), next(iter(ruled), None))


def _asking(book: Rulebook, text: str, fact: str, keys: tuple[str, ...], rule: ActiveRule | None) -> Part:
    """A question for a person, unless one of these defaults denies. No default is enough to allow it."""
    if key := next((key for key in keys if book.defaults[key] is Action.DENY), None):
        return Part(text, Effect.MUTATING, Action.DENY, explain_default(fact, key, Action.DENY))
    return Part(text, Effect.MUTATING, Action.ASK, fact, rule.origin if rule else None)


def extras_of(book: Rulebook, active: ActiveRule, context: PolicyContext, intent: Intent) -> Extras | None:
    """What a rule's `with` gives. A saved answer loses whatever a rule that was written since would guard.

    One that leaves words open, as for `curl`, gives a port only to a call that names it. Others keep their preview.
    """
    extras = active.extras
    if extras is None or not is_saved(active):
        return extras
    paths = zip(extras.files, revealed_by(extras, context), strict=True)
    files = tuple(file for file, path in paths if not (book.hiding_by_choice(path) or context.is_folder(path)))
    named = (p for p in extras.ports if active.rule.exact or p in intent.ports or str(p) in (intent.command or ""))
    parts = ((port, _port_part(book, port)) for port in named)
    ports = tuple(port for port, part in parts if part.action is Action.ASK and not part.rule)
    kept = extras.model_copy(update={"files": files, "ports": ports})
    return None if kept == Extras() else kept


def revealed_by(extras: Extras, context: PolicyContext) -> Iterator[str]:
    return (context.resolve(host_path(file, context.workspace, context.home)) for file in extras.files)
