"""What the `read` and `edit` rules say about the paths that a command line names.

The mounts enforce those rules whatever a command does. Looking at its words only makes the answer earlier and clearer.
"""

from __future__ import annotations

import os
from dataclasses import replace

from sandbox.model import Action, Effect, Part
from sandbox.policy.entries import BUILT_IN, Entry
from sandbox.policy.judge_paths import path_part, read_part, shown
from sandbox.policy.rulebook import Rulebook
from sandbox.policy.scene import Scene, within
from sandbox.shell import Command

_LANES_OWN = ("/dev/", "/proc/", "/sys/")


class PathFindings:
    def __init__(self, book: Rulebook, scene: Scene, given: tuple[str, ...], direct: bool) -> None:
        """`given` are the hidden files that a rule's `with` reveals to this line."""
        self._book, self._scene, self._direct = book, scene, direct
        self.parts: list[Part] = []
        self.revealed = dict.fromkeys(p for p in given if not any(within(p, own) for own in book.own_folders))
        self._given = tuple(self.revealed)
        self.readable: dict[str, None] = {}
        self.protected: dict[str, Part] = {}
        """Protected paths that the line needs to write, each with the part that asks for it."""
        self.scratch = False
        """Whether the line writes in the sandbox's own /tmp."""

    def look_at(self, command: Command, effect: Effect) -> None:
        for name in command.names:
            path = name if name.startswith(_LANES_OWN) else self._scene.resolve(name)
            if name in command.writes:
                self._written(path, command)
            self._named(path, name, command, effect)
        for need in command.needs:
            self._needed(os.path.join(self._scene.workspace, need), command)

    def for_write_lane(self, parts: list[Part]) -> list[Part]:
        """No preview will show these changes, so their rules ask now."""
        asking = list(self.protected.values())
        return [part for part in parts if not any(_same_path(part, other) for other in asking)] + asking

    def _named(self, path: str, name: str, command: Command, effect: Effect) -> None:
        book, scene = self._book, self._scene
        visible = book.is_visible(path, scene)
        entry = book.hiding_either(path, scene)
        if entry:
            if self._binds(entry, path, name in command.reads, visible, effect):
                self._add(read_part(book, path, scene), command)
                self.revealed[path] = None
                if not visible:
                    self.readable[path] = None
        elif not visible and name not in command.writes and not (path + "/").startswith(_LANES_OWN):
            # Unless the call asks for more, it runs without the path, and its result says so.
            part = read_part(book, path, scene)
            too_wide = within(scene.workspace, path) or within(scene.home, path)
            if (part.action is Action.ALLOW or (self._direct and part.action is Action.ASK)) and not too_wide:
                self._add(part, command)
                self.readable[_fixed_part(path)] = None

    def _binds(self, entry: Entry, path: str, read: bool, visible: bool, effect: Effect) -> bool:
        """Whether naming a hidden path decides the call. `ls .env` and `echo x > .env` show nothing of it."""
        if entry.origin.file == BUILT_IN:
            return True
        if any(within(path, given) for given in self._given):
            return False
        if path != _fixed_part(path) and (entry.shipped or entry.action is Action.ASK):
            return False
        return read or not visible or (entry.action is Action.ASK and effect is not Effect.READ_ONLY)

    def _written(self, path: str, command: Command) -> None:
        book, scene = self._book, self._scene
        if scene.in_scratch(path):
            self.scratch = True
            return
        entry = book.guarded_edits.find(path) or book.guarded_edits.find(path, True, whole=True)
        if entry is None:
            return
        part = replace(path_part(entry, shown(path, scene), Effect.MUTATING), span=command.span)
        if entry.action is Action.DENY:
            self.parts.append(part)
        elif scene.in_workspace(path):
            self.parts.append(replace(part, action=Action.PREVIEW))
            self.protected[_fixed_part(path)] = part

    def _needed(self, path: str, command: Command) -> None:
        book, scene = self._book, self._scene
        inside = (path + "/config", path + "/hooks") if path.endswith("/.git") else (path,)
        entry = next(filter(None, map(book.guarded_edits.find, inside)), None)
        if entry and not scene.in_scratch(path):
            part = path_part(entry, shown(path, scene), Effect.MUTATING)
            reason = f"it needs to write {part.text}, which {part.reason.removeprefix(part.text + ' ')}"
            self.protected[path] = part = replace(part, reason=reason, span=command.span)
            self.parts.append(part)

    def _add(self, part: Part, command: Command) -> None:
        self.parts.append(replace(part, span=command.span))


def _fixed_part(path: str) -> str:
    """For a path that is a pattern, the folder that holds whatever it matches."""
    while "*" in path or "?" in path:
        path = os.path.dirname(path)
    return path


def _same_path(one: Part, other: Part) -> bool:
    return one.text == other.text and one.rule == other.rule
