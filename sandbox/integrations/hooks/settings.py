"""Edits a JSON settings file in place, so that its comments, order, indentation and line ends stay."""

from __future__ import annotations

import codecs
import json
import os
import re
import shutil
import tempfile
from contextlib import suppress
from typing import Any

import tree_sitter_javascript
from tree_sitter import Language, Node, Parser

from sandbox.errors import SetupError

Place = tuple[str | int, ...]

MAX_SIZE = 8 << 20
MAX_DEPTH = 100

_LINE_END = re.compile(rb",?[ \t]*\r?\n")
_PUNCTUATION = ("comment", "{", "}", "[", "]", ",")


class Settings:
    """JSON, with the comments and trailing commas that editors allow, read as the JavaScript that it is."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._original = self._read()
        self._bom = codecs.BOM_UTF8 if self._original.startswith(codecs.BOM_UTF8) else b""
        text = self._original.removeprefix(self._bom)
        self._newline = b"\r\n" if b"\r\n" in text else b"\n"
        self._indent = found[1] if (found := re.search(rb'\n([ \t]+)"', text)) else b"  "
        blank = all(node.type == "comment" for node in _parse(text).children)
        self._load(text + self._newline * bool(text.strip()) + b"{}" + self._newline if blank else text)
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
        new = (json.dumps(key) + ": ") * (key is not None) + json.dumps(value, indent=self._indent.decode())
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
        if self._bom + self._text == self._unchanged:
            return False
        target, draft = os.path.realpath(self.path), None
        try:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            descriptor, draft = tempfile.mkstemp(dir=os.path.dirname(target), prefix=".sandbox-")
            with open(descriptor, "wb") as file:
                file.write(self._bom + self._text)
                file.flush()
                os.fsync(descriptor)
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
                status = os.stat(target)
                with suppress(PermissionError):
                    os.chown(draft, status.st_uid, status.st_gid)
            if self._read() != self._original:
                raise SetupError(f"{self.path} changed meanwhile, and was left alone. Try again.")
            if self._bom + self._text == b"{}\n" and not os.path.islink(self.path):
                os.unlink(target)
            else:
                os.replace(draft, target)
                draft = None
        except OSError as error:
            raise SetupError(f"Cannot write {self.path}: {error.strerror}. It is as it was.") from None
        finally:
            if draft:
                os.unlink(draft)
        return True

    def error(self, cause: str, node: Node | None = None) -> SetupError:
        line = f":{node.start_point.row + 1}" if node else ""
        return SetupError(f"{self.path}{line}: {cause}. Mend that and try again; the file is as it was.")

    def _read(self) -> bytes:
        try:
            if os.stat(self.path).st_size > MAX_SIZE or not os.path.isfile(self.path):
                raise self.error(f"this is no file of at most {MAX_SIZE >> 20} MiB")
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
        """In brackets, braces are an object and no block. So each node stands one byte later than in the text."""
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
