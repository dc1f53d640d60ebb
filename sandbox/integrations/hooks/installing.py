"""Adds our hooks to an agent's settings, and removes them.

The file is the user's own. `Settings` edits its text in place, so that its comments, order, indentation and line ends
stay, and uninstalling gives back the same bytes.
"""

from __future__ import annotations

import codecs
import json
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import tree_sitter_javascript
from tree_sitter import Language, Node, Parser

from sandbox.errors import SetupError
from sandbox.fs.files import replacing, sync
from sandbox.integrations.hooks.agent import Agent, EventKind, Json

Place = tuple[str | int, ...]

MAX_SETTINGS_BYTES = 8 << 20
MAX_DEPTH = 100

_LINE_END = re.compile(rb",?[ \t]*\r?\n")
_PUNCTUATION = ("comment", "{", "}", "[", "]", ",")

TIMEOUT = 3600
"""Seconds for a preview and then a person's answer. The policy's own limits usually end the wait long before."""
_MARGIN = 30
_TIMEOUT_AFTER = 60
_LAST_RESORT = "|| { echo 'sandbox: the hook failed, so this call is refused.' >&2; exit 2; }"


def hook_entries(agent: Agent, program: str, options: Sequence[str]) -> dict[str, Json]:
    """Our entry for each event. The shell refuses for us if the program is gone, or is killed."""

    def entry(kind: EventKind) -> Json:
        gate = kind is EventKind.BEFORE
        seconds = TIMEOUT if gate else _TIMEOUT_AFTER
        command = shlex.join([program, "hook", agent.name, *options, "--deadline", str(seconds - _MARGIN)])
        return agent.hook_entry(f"{command} {_LAST_RESORT}" if gate else command, seconds, gate)

    return {event: entry(kind) for event, kind in agent.events.items()}


def install(settings: Settings, agent: Agent, wanted: dict[str, Json]) -> None:
    """Add or update our entries. They go last, since Codex keeps its trust in hooks by their position."""
    if not (agent.takes_comments or settings.is_plain):
        raise settings.error(
            f"{agent.title} ignores a file with comments or trailing commas, so hooks in this one would never run"
        )
    if not agent.takes_bom:
        settings.drop_bom()
    for event, entry in wanted.items():
        hooks = settings.value.get("hooks", {})
        groups = hooks.get(event, []) if isinstance(hooks, dict) else None
        if not isinstance(groups, list):
            raise settings.error(f"`hooks` must be an object, and `hooks.{event}` a list")
        group = {"hooks": [entry]}
        if group in groups and len(_ours(groups, agent)) == 1:
            continue
        _remove(settings, agent, event)
        if "hooks" not in settings.value:
            settings.add((), {event: [group]}, "hooks")
        elif event not in settings.value["hooks"]:
            settings.add(("hooks",), [group], event)
        else:
            settings.add(("hooks", event), group)
    if agent.denial:
        _deny(settings, agent.denial)


def _deny(settings: Settings, rule: str) -> None:
    permissions = settings.value.get("permissions", {})
    rules = permissions.get("deny", []) if isinstance(permissions, dict) else None
    if not isinstance(rules, list):
        raise settings.error("`permissions` must be an object, and `permissions.deny` a list")
    if "permissions" not in settings.value:
        settings.add((), {"deny": [rule]}, "permissions")
    elif "deny" not in permissions:
        settings.add(("permissions",), [rule], "deny")
    elif rule not in rules:
        settings.add(("permissions", "deny"), rule)


def uninstall(settings: Settings, agent: Agent) -> None:
    """Remove our entries, and any list or object that held nothing else."""
    hooks, permissions = settings.value.get("hooks"), settings.value.get("permissions")
    events = list(reversed(hooks)) if isinstance(hooks, dict) else []
    rules = permissions.get("deny") if isinstance(permissions, dict) else None
    installed = any(_ours(settings.value["hooks"][event], agent) for event in events)
    if installed and agent.denial and isinstance(rules, list) and agent.denial in rules:
        settings.remove(("permissions", "deny", rules.index(agent.denial)))
        _prune(settings, ("permissions", "deny"))
    for event in events:
        if _remove(settings, agent, event):
            _prune(settings, ("hooks", event))


def _prune(settings: Settings, place: Place) -> None:
    while place and settings.is_empty(place):
        settings.remove(place)
        place = place[:-1]


def _remove(settings: Settings, agent: Agent, event: str) -> bool:
    found = _ours(settings.value.get("hooks", {}).get(event), agent)
    for group, index in reversed(found):
        alone = len(settings.value["hooks"][event][group]["hooks"]) == 1
        settings.remove(("hooks", event, group) if alone else ("hooks", event, group, "hooks", index))
    return bool(found)


def _ours(groups: object, agent: Agent) -> list[tuple[int, int]]:
    return [
        (number, index)
        for number, group in enumerate(groups if isinstance(groups, list) else ())
        if isinstance(group, dict) and isinstance(group.get("hooks"), list)
        for index, entry in enumerate(group["hooks"])
        if isinstance(entry, dict) and _is_ours(str(entry.get("command")), agent)
    ]


def _is_ours(command: str, agent: Agent) -> bool:
    """The program may have been installed under another name, and then the option that we always add tells."""
    try:
        program, *words = shlex.split(command)
    except ValueError:
        return False
    return words[:2] == ["hook", agent.name] and (os.path.basename(program) == "sandbox" or "--deadline" in words)


# Editing the file


class Settings:
    """JSON, with the comments and trailing commas that editors allow, read as the JavaScript that it is."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._original = self._read()
        self._bom = codecs.BOM_UTF8 if self._original.startswith(codecs.BOM_UTF8) else b""
        text = self._original.removeprefix(self._bom)
        self._newline = b"\r\n" if b"\r\n" in text else b"\n"
        self._indent = found[1] if (found := re.search(rb'\n([ \t]+)"', text)) else b"  "
        if all(node.type == "comment" for node in _parse(text).children):
            text += (self._newline if text.strip() else b"") + b"{}" + self._newline
        self._load(text)
        self._unchanged = self._bom + self._text

    @property
    def is_plain(self) -> bool:
        """Whether it is free of comments and trailing commas."""
        try:
            json.loads(self._text)
        except ValueError:
            return False
        return True

    def drop_bom(self) -> None:
        self._bom = b""

    def is_empty(self, place: Place) -> bool:
        """Whether an array or an object holds nothing, not even a comment."""
        return self._node(place).child_count == 2

    def add(self, place: Place, value: object, key: str | None = None) -> None:
        """Put a value at the end of an array, or with a `key`, of an object."""
        container, text = self._node(place), self._text
        start, end = container.start_byte - 1, container.end_byte - 2
        items = _items(container)
        outer = self._margin(start)
        inner = outer + self._indent
        if items and b"\n" in text[start : items[0].start_byte - 1]:
            inner = self._margin(items[0].start_byte - 1)
        new = json.dumps(value, indent=self._indent.decode())
        if key is not None:
            new = f"{json.dumps(key)}: {new}"
        added = (b"\n" + new.encode()).replace(b"\n", self._newline + inner)
        at = len(text[:end].rstrip())
        if not items:
            closing = b"" if b"\n" in text[at:end] else self._newline + outer
            self._load(text[:at] + added + closing + text[at:])
        elif _comma_after(items[-1]):
            self._load(text[:at] + added + b"," + text[at:])
        else:
            last = items[-1].end_byte - 1
            self._load(text[:last] + b"," + text[last:at] + added + text[at:])

    def remove(self, place: Place) -> None:
        """The reverse of `add`."""
        container, node, text = self._node(place[:-1]), self._node(place), self._text
        item = node.parent if node.parent and node.parent.type == "pair" else node
        items = _items(container)
        start, end = len(text[: item.start_byte - 1].rstrip()), item.end_byte - 1
        if not _after_code(item) and not _LINE_END.match(text, end):
            start = item.start_byte - 1  # The comment before it must keep its line break.
        cuts = [(start, end)]
        if comma := _comma_after(item) or (len(items) > 1 and _comma_after(items[-2])):
            cuts.append((comma.start_byte - 1, comma.end_byte - 1))
        if len(container.children) == 3:
            cuts = [(container.start_byte, container.end_byte - 2)]
        for first, last in sorted(cuts, reverse=True):
            text = text[:first] + text[last:]
        self._load(text)

    def save(self) -> bool:
        """Replace the file whole, through any link to it. Returns whether anything had changed.

        A file that is back to what stands in for a missing one is removed.
        """
        content, target = self._bom + self._text, os.path.realpath(self.path)
        if content == self._unchanged:
            return False
        try:
            if content == b"{}\n" and not os.path.islink(self.path):
                self._refuse_if_changed()
                os.unlink(target)
                return True
            os.makedirs(os.path.dirname(target), exist_ok=True)
            with replacing(target, durable=False) as draft:
                Path(draft).write_bytes(content)
                sync(draft)  # Here, so that nothing slow stands between the check and the rename.
                with suppress(FileNotFoundError):
                    shutil.copymode(target, draft)
                    status = os.stat(target)
                    with suppress(PermissionError):
                        os.chown(draft, status.st_uid, status.st_gid)
                self._refuse_if_changed()
        except OSError as error:
            raise SetupError(f"Cannot write {self.path}: {error.strerror}. It is as it was.") from None
        return True

    def error(self, cause: str, node: Node | None = None) -> SetupError:
        line = f":{node.start_point.row + 1}" if node else ""
        return SetupError(f"{self.path}{line}: {cause}. Mend that and try again; the file is as it was.")

    def _refuse_if_changed(self) -> None:
        if self._read() != self._original:
            raise SetupError(f"{self.path} changed meanwhile, and was left alone. Try again.")

    def _read(self) -> bytes:
        try:
            if os.stat(self.path).st_size > MAX_SETTINGS_BYTES or not os.path.isfile(self.path):
                raise self.error(f"this is no file of at most {MAX_SETTINGS_BYTES >> 20} MiB")
            with open(self.path, "rb") as file:
                data = file.read()
            data.decode()
        except FileNotFoundError:
            return b""
        except UnicodeError:
            raise self.error("this is not UTF-8") from None
        except OSError as error:
            raise SetupError(f"Cannot read {self.path}: {error.strerror}.") from None
        return data

    def _load(self, text: bytes) -> None:
        """Parse the text inside `( )`, where braces are an object and no block. That moves each node on by a byte."""
        node = program = _parse(b"(" + text + b"\n)")
        if program.has_error:
            while inner := next((child for child in node.children if child.has_error), None):
                node = inner
            raise self.error("this is not JSON", node)
        for kind in ("expression_statement", "parenthesized_expression", "object"):
            children = [child for child in node.named_children if child.type != "comment"]
            if [child.type for child in children] != [kind]:
                raise self.error("the settings must be one JSON object")
            node = children[0]
        self._text, self._root = text, node
        self.value: dict[str, Any] = self._value(node, 0)

    def _value(self, node: Node, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise self.error(f"this is nested more than {MAX_DEPTH} deep", node)
        if node.type == "array":
            return [self._value(item, depth + 1) for item in _items(node)]
        if node.type == "object":
            return {key: self._value(value, depth + 1) for key, value in self._members(node).items()}
        try:
            return json.loads(node.text or b"")
        except ValueError:
            raise self.error("this is not JSON", node) from None

    def _members(self, node: Node) -> dict[str, Node]:
        """Of a key that is given twice, the last counts, as it does for the agents."""
        members = {}
        for pair in _items(node):
            key, value = pair.child_by_field_name("key"), pair.child_by_field_name("value")
            if pair.type != "pair" or not key or not value or key.type != "string":
                raise self.error("this is not JSON", pair)
            members[self._value(key, 0)] = value
        return members

    def _node(self, place: Place) -> Node:
        node = self._root
        for step in place:
            node = _items(node)[step] if isinstance(step, int) else self._members(node)[step]
        return node

    def _margin(self, at: int) -> bytes:
        line = self._text[self._text.rfind(b"\n", 0, at) + 1 : at]
        return line[: len(line) - len(line.lstrip())]


def _parse(text: bytes) -> Node:
    return Parser(Language(tree_sitter_javascript.language())).parse(text).root_node


def _items(container: Node) -> list[Node]:
    return [child for child in container.children if child.type not in _PUNCTUATION]


def _after_code(item: Node) -> bool:
    return item.prev_sibling is not None and item.prev_sibling.type != "comment"


def _comma_after(item: Node) -> Node | None:
    node = item.next_sibling
    while node and node.type == "comment":
        node = node.next_sibling
    return node if node and node.type == "," else None
