"""One policy file: reading it into a validated `Document`, and writing policies as YAML.

Reading takes the parser's events and not `yaml.safe_load`, so that every value keeps its line for error messages, no
word such as `yes` turns into a boolean, a repeated key is an error, and aliases cannot expand without bound.
"""

from __future__ import annotations

import os
import re
import shlex
import stat
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml
from pydantic import ValidationError

from sandbox.errors import PolicyError
from sandbox.fs.nofollow import NoFollowDir
from sandbox.model import Action
from sandbox.policy import schema
from sandbox.policy.schema import VERSION, Document, Rule
from sandbox.text import size, visible

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails


MAX_BYTES = 4 << 20
MAX_DEPTH = 16
MAX_VALUES = 500_000
MAX_ERRORS = 10
_NO_ALIAS = "YAML takes `*` for an alias. Put a pattern that starts with it in quotes"

_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_MODELS: dict[str, type[schema.Section]] = {
    "allow": Rule,
    "ask": Rule,
    "deny": Rule,
    "with": schema.Extras,
    "examples": schema.Examples,
    "defaults": schema.Defaults,
    "limits": schema.LimitSettings,
    "approvals": schema.ApprovalSettings,
    "undo": schema.UndoSettings,
    "mounts": schema.MountSetting,
}
_OTHER_NAMES = {"write": "edit", "command": "bash", "shell": "bash", "domain": "host", "block": "deny", "path": "read"}
_PLAIN = re.compile(r"(?!(?i:true|false|yes|no|on|off|null)$)(?:[A-Za-z]|\.[a-hj-mo-z]|~/)[\w ./*-]*(?<! )", re.ASCII)

Place = tuple[str | int, ...]
"""The keys and list positions that lead to a value, such as `("deny", 0, "except")`."""


class PolicyFile(NamedTuple):
    path: str
    document: Document
    lines: dict[Place, int]

    def line(self, *place: str | int) -> int:
        return line_of(self.lines, place)

    def error(self, cause: str, *place: str | int) -> PolicyError:
        return error_at(self.path, self.line(*place), cause)


def read_bytes(path: str, resolved: str | None = None) -> bytes | None:
    """Read a file, or return None if there is none. A FIFO or a device is an error, never a wait.

    A caller that has checked where `path` leads passes that as `resolved`. No link is then followed, so one that is
    swapped in after the check cannot lead elsewhere.
    """

    def opener(name: str, flags: int) -> int:
        if resolved is None:
            return os.open(name, flags | os.O_NONBLOCK)
        with NoFollowDir("/") as tree:
            return os.open(tree.at(resolved[1:]), flags | os.O_NONBLOCK | os.O_NOFOLLOW)

    try:
        with open(path, "rb", opener=opener) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise error_at(path, None, "a policy must be a regular file")
            content = file.read(MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        if os.path.islink(path):
            raise error_at(path, None, "this link leads nowhere") from None
        return None
    except OSError as error:
        raise error_at(path, None, f"cannot read the policy: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise error_at(path, None, f"a policy can be at most {size(MAX_BYTES)}")
    return content


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that a misspelled word most likely means."""
    return next(iter(get_close_matches(word.lower(), list(choices), n=1)), None)


def line_of(lines: dict[Place, int], place: Place) -> int:
    while place and place not in lines:
        place = place[:-1]
    return lines.get(place, 1)


def error_at(path: str, line: int | None, cause: str) -> PolicyError:
    return PolicyError(visible(f"{path}:{line}: {cause}." if line else f"{path}: {cause}.", one_line=True))


def unquoted_error(path: str) -> PolicyError:
    """The error for a file that a workspace's policy extends. That may be a secret, so nothing of it is quoted."""
    command = shlex.join(["sandbox", "policy", "test", "--policy", path])
    return error_at(path, None, f"this is not a valid policy. `{command}` shows the line and the cause")


@lru_cache(maxsize=16)
def parse(content: bytes, path: str) -> PolicyFile:
    """Validate a file. A reload reads every layer again, so the result is remembered for the same bytes."""
    builder = _YamlBuilder(path)
    try:
        data = builder.document(yaml.parse(content, _Loader))
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, error) from None
    except yaml.YAMLError as error:
        line = content[: getattr(error, "position", 0)].count(b"\n") + 1
        raise error_at(path, line, "this is not text in UTF-8, or in UTF-16 with a BOM. Save it as UTF-8") from None
    lines = builder.lines
    version = str(data.get("version", "")) if isinstance(data, dict) else ""
    if re.fullmatch(r"[0-9]{1,9}", version) and int(version) > schema.VERSION:
        cause = f"this is format version {version}, and this release reads up to {schema.VERSION}. Upgrade sandbox"
        raise error_at(path, lines["version",], cause)
    try:
        file = PolicyFile(path, Document.model_validate({} if data is None else data), lines)
    except ValidationError as error:
        found = sorted(((line_of(lines, fault["loc"]), _cause(fault)) for fault in error.errors()), key=lambda f: f[0])
        raise PolicyError("\n".join(str(error_at(path, *fault)) for fault in found[:MAX_ERRORS])) from None
    _check_sections(file)
    return file


def read_rules(path: str | os.PathLike[str]) -> list[Rule]:
    """The allow rules of one file, such as the saved approvals. Empty if it does not exist."""
    content = read_bytes(os.fspath(path))
    return [] if content is None else list(parse(content, os.fspath(path)).document.allow)


class _YamlBuilder:
    """Builds plain data from YAML's events. Every scalar stays text, so `bash: yes` means that program."""

    def __init__(self, path: str) -> None:
        self.lines: dict[Place, int] = {}
        self._path = path
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = 0

    def document(self, events: Iterator[Any]) -> Any:
        data = None
        for event in events:
            if isinstance(event, yaml.NodeEvent):
                value = self._value(event, events, ())
                if data is not None and value is not None:
                    raise self._fail(event, "a policy is one YAML document. Remove the `---` before this line")
                data = data if value is None else value
        return data

    def _value(self, event: Any, events: Iterator[Any], place: Place) -> Any:
        self.lines.setdefault(place, _line_number(event))
        before = self._values
        value: Any
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._fail(event, _NO_ALIAS)
            value, count = self._anchors[event.anchor]
            self._count(event, count)
            return value
        self._count(event, 1)
        if event.tag:
            raise self._fail(event, "YAML takes `!` for a tag. To spare something from a rule, use `except`")
        if len(place) > MAX_DEPTH:
            raise self._fail(event, f"a policy can nest at most {MAX_DEPTH} deep")
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.value or event.style else None
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := next(events), yaml.SequenceEndEvent):
                value.append(self._value(item, events, (*place, len(value))))
        else:
            value = self._mapping(events, place)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _mapping(self, events: Iterator[Any], place: Place) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        seen: dict[str, int] = {}
        while not isinstance(event := next(events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise self._fail(event, "a key must be a plain word")
            key = event.value
            if key in seen:
                raise self._fail(event, f"`{key}` is given twice, first on line {seen[key]}. Join the two")
            seen[key] = self.lines[*place, key] = _line_number(event)
            value = self._value(next(events), events, (*place, key))
            # A key with nothing under it, such as `deny:` with its rules commented out, says nothing.
            if value is not None or place == ("env",) or key not in _keys(place) or key in schema.KINDS:
                mapping[key] = value
        return mapping

    def _count(self, event: Any, count: int) -> None:
        self._values += count
        if self._values > MAX_VALUES:
            raise self._fail(event, f"a policy can hold at most {MAX_VALUES:,} values")

    def _fail(self, event: Any, cause: str) -> PolicyError:
        return error_at(self._path, _line_number(event), cause)


def _check_sections(file: PolicyFile) -> None:
    for index, rule in enumerate(file.document.deny):
        if rule.with_:
            raise file.error("a denied command never runs, so it takes no `with`", Action.DENY, index, "with")
    for action in (Action.DENY, Action.ASK):
        for index, rule in enumerate(file.document.rules(action)):
            if rule.exact:
                raise file.error("`exact` is for allow rules: one more flag would slip past this one", action, index)
            if rule.only:
                raise file.error("`only` is for allow rules", action, index)
    for index, rule in enumerate(file.document.allow):
        if rule.tool == "bash":
            raise file.error('to allow every command, write `bash: "*"`', Action.ALLOW, index)
    for index, words in enumerate(file.document.read_only):
        try:
            Rule(bash=words)
        except ValidationError as error:
            raise file.error(_cause(error.errors()[0]), "read_only", index) from None


def _line_number(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _keys(place: Place) -> list[str]:
    section = next((step for step in reversed(place) if isinstance(step, str)), "")
    return [field.alias or name for name, field in _MODELS.get(section, Document).model_fields.items()]


def _syntax_error(path: str, error: yaml.MarkedYAMLError) -> PolicyError:
    cause = f"{error.problem} {error.context or ''}".strip()
    mark = error.problem_mark
    if "alias" in cause:
        cause = _NO_ALIAS
    elif "cannot start any token" in cause or "tab character" in cause:
        cause += ". Indent with spaces, never tabs, and quote a value that starts with a symbol"
    elif "mapping values" in cause:
        cause += ". Check the indentation, and quote a value that holds `: `"
    elif "quoted scalar" in cause or "simple key" in cause or "flow" in cause:
        mark = error.context_mark or mark
    return error_at(path, mark.line + 1 if mark else 1, cause)


def _cause(fault: ErrorDetails) -> str:
    place, kind, given = fault["loc"], fault["type"], fault["input"]
    key = next((step for step in reversed(place) if isinstance(step, str) and step != "[key]"), "")
    if kind == "extra_forbidden":
        return _unknown_key(key, place[:-1])
    if kind == "model_type":
        keys = _keys(place)
        if "bash" in keys and isinstance(given, str):
            prefix, _, rest = given.partition(":")
            written = f"{prefix}: {rest}" if prefix in schema.KINDS else f"bash: {given}"
            return f"a rule starts with one of {', '.join(schema.KINDS)}, a colon and a space, as in `- {written}`"
        return f"{f'`{key}`' if key else 'a policy'} must hold keys with values, such as {', '.join(keys[:5])}"
    if kind == "tuple_type":
        return f"`{key}` must be a list. Start each item with `- `, or put them in [ ]"
    if kind == "string_type":
        hint = "Write one rule for each" if key in schema.KINDS and isinstance(given, list) else "Put it in quotes"
        return f"`{key}` needs a value here" if given is None else f"`{key}` takes one piece of text. {hint}"
    if kind == "literal_error":
        choices = re.findall(r"'([\w-]+)'", fault["ctx"]["expected"])
        guess = nearest(str(given), choices)
        return f"`{key}` must be one of {', '.join(choices)}" + (f". Use `{guess}`" if guess else "")
    message = fault["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    message = message.partition(", unable to")[0]
    return message if not key or key in schema.SECTIONS else f"`{key}`: {message}"


def _unknown_key(key: str, place: Place) -> str:
    keys = _keys(place)
    guess = _OTHER_NAMES.get(key.lower(), key.lower())
    homes = [f"under `{section}`" for section in _MODELS if key in _keys((section,))]
    if guess not in keys and (homes or key in _keys(())):
        return f"unknown key `{key}` here. It belongs {homes[0] if homes else 'at the top, with no indentation'}"
    near = guess if guess in keys else nearest(key, keys)
    return f"unknown key `{key}`. " + (f"Use `{near}`" if near else f"The keys here are {', '.join(keys)}")


class _Dumper(yaml.SafeDumper):
    """Spells out line breaks and whatever a terminal would act on."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if data.isprintable() else '"')

    def represent_none(self, data: None) -> yaml.ScalarNode:
        """To the reader, `null` is a word like any other."""
        return self.represent_scalar("tag:yaml.org,2002:null", "")


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(type(None), _Dumper.represent_none)
_dump = partial(yaml.dump, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 30)


def dump(data: object) -> str:
    return str(_dump(data))


def inline(value: object) -> str:
    """A value as YAML on one line. Ordinary text skips the dumper, as every new audit log stores the merged policy."""
    if isinstance(value, str) and value.isprintable():
        return value if _PLAIN.fullmatch(value) else "'" + value.replace("'", "''") + "'"
    if isinstance(value, list):
        return f"[{', '.join(map(inline, value))}]"
    return str(_dump([value], default_flow_style=True)).strip()[1:-1]


def dump_rules(rules: Iterable[Rule]) -> str:
    """A whole policy file that allows these rules."""
    return dump({"version": VERSION, "allow": [rule.data() for rule in rules]})
