"""Which texts are secret, given the variables and the files that a command gets."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from urllib.parse import unquote

from sandbox.errors import ToolError
from sandbox.text import size, visible
from sandbox.tools.content.encoding import encoding_of

SHORTEST = 4
MOST_VALUES = 5_000
MOST_TEXT = 4 << 20
MOST_FILES = 1_000

_TRIVIA = re.compile(
    r"true|false|none|null|default|enabled|disabled|debug|info|warn|warning|error|trace|verbose|utf-?8|json|text|https?"
    r"|test|testing|local|development|staging|production|main|master|root|admin|user|password|secret|token|bearer"
    r"|postgres|postgresql|mysql|redis|sqlite3?|(\w+://)?(localhost|127\.0\.0\.1|0\.0\.0\.0)(:\d+)?/?|-----.*-----",
    re.IGNORECASE,
)
_SECRET_NAME = re.compile(r"pass|pwd|secret|token|key|auth|cred|salt|private|sign|cookie|hook|(?<![a-z])pin", re.I)
_SETTING_NAME = re.compile(
    r"(host|hostname|port|user|username|login|name|env|level|mode|region|lang|tz|timezone|db|database|schema|dir|type)$",
    re.IGNORECASE,
)
_WORD = re.compile(r"[A-Za-z_./-]{1,24}\d{0,2}")
_NUMBER_OR_MARKS = re.compile(r"[\d.]{1,7}[a-z]{0,2}|\W+", re.IGNORECASE)
_LABEL = re.compile(r"[\w.-]{1,40}")

_PAIR = re.compile(r"""(?:export\s+|-\s+)?["']?(?P<name>[\w./@:-]+?)["']?\s*(?:=|:(?=\s|$))\s*(?P<value>.*)""")
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]{8,}={1,2}")
_QUOTED = re.compile(r""""((?:[^"\\]|\\.)*)"|'([^']*)'""")
_IN_LINE = (
    re.compile(r"://[^/:@\s]*:([^/\s]+)@"),
    re.compile(r"://([^/:@\s]{16,})[:@]"),
    re.compile(r"(?:password|passwd|pwd|token|secret|key|sig)=([^&;\s\"']+)", re.IGNORECASE),
    re.compile(r"(?:\bpassword|\bbearer|\bbasic) +([^\s\"']+)", re.IGNORECASE),
    re.compile(r"<\w*(?:password|passphrase|token|secret|key)>([^<]+)<", re.IGNORECASE),
    re.compile(r"^[^:\s]+:(?:\d+|\*):[^:]+:[^:]+:(.+)"),
)
"""Passwords in URLs, connection strings, headers, .netrc, XML and .pgpass."""
_LONGEST_SEARCHED = 4096


def secrets_of(variables: Mapping[str, str], paths: Iterable[str]) -> dict[str, str]:
    """Each secret text, with the name to show in its place. Raises `ToolError` if there are too many to mask."""
    pairs = [(name, value, name) for name, value in variables.items()]
    for path, text in _texts(paths):
        file = visible(os.path.basename(path), one_line=True)
        pairs += ((name, value, name if _LABEL.fullmatch(name) else file) for name, value in values_in(text))
    found: dict[str, str] = {}
    for name, value, label in pairs:
        for secret in _secret_parts(name, value):
            found.setdefault(secret, label)
    if len(found) > MOST_VALUES:
        raise _too_much(f"{MOST_VALUES:,} values")
    return found


def is_secret(name: str, value: str) -> bool:
    """Masking what turns up everywhere would garble the output, and give the value away besides."""
    if len(value) < SHORTEST or _TRIVIA.fullmatch(value):
        return False
    if _SECRET_NAME.search(name):
        return True
    return not (_NUMBER_OR_MARKS.fullmatch(value) or (_SETTING_NAME.search(name) and _WORD.fullmatch(value)))


def values_in(text: str) -> Iterator[tuple[str, str]]:
    """Names and values, from JSON or from lines as in dotenv, INI, TOML and YAML. Any other line is a value."""
    with suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(text), dict | list):
            yield from list(_leaves("", document))
            return
    for line in map(str.strip, text.splitlines()):
        comment = line.startswith(("#", ";"))
        pair = None if _BASE64.fullmatch(line) else _PAIR.fullmatch(line.lstrip("#; "))
        if pair and (not comment or _SECRET_NAME.search(pair["name"]) or "://" in pair["value"]):
            yield from ((pair["name"], value) for value in _readings(pair["value"]))
        elif not comment and not re.fullmatch(r"\[.*\]", line):
            yield from (("", value) for value in _readings(line.removeprefix("- ")))


def _readings(written: str) -> Iterator[str]:
    """A value as it is written, and as the programs that read such files may take it."""
    quoted = _QUOTED.match(written)
    if not quoted:
        yield re.split(r"\s#", written)[0].strip("\"', ")
        yield from (found[1] or found[2] or "" for found in _QUOTED.finditer(written[:_LONGEST_SEARCHED]))
        return
    yield quoted[1] or quoted[2] or ""
    with suppress(ValueError):
        yield json.loads(quoted[0], strict=False)
    if (rest := written[quoted.end() :].strip(" ,;")) and not rest.startswith("#"):
        yield written


def _leaves(name: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(key, inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(name, inner)
    else:
        yield name, str(value)


def _secret_parts(name: str, value: str) -> Iterator[str]:
    """Each line by itself, since programs indent and re-end them, and what is secret within a line."""
    if value.startswith("{"):
        with suppress(ValueError, RecursionError):
            for inner in _leaves(name, json.loads(value)):
                yield from _secret_parts(*inner)
    for line in map(str.strip, value.splitlines()):
        if is_secret(name, line):
            yield line
        inside = (part for pattern in _IN_LINE for part in pattern.findall(line[:_LONGEST_SEARCHED]))
        yield from (text for part in inside for text in (part, unquote(part)) if is_secret("password", text))


def _texts(paths: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The text files at or under these paths. What the user cannot read, no lane can."""
    room = MOST_TEXT
    for count, path in enumerate(_files(paths)):
        if count >= MOST_FILES:
            raise _too_much(f"{MOST_FILES:,} files")
        with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            data = file.read(room + 1)
            encoding = encoding_of(data[:32])
            if encoding.wide or b"\0" not in data[:8192]:
                room -= len(data)
                if room < 0:
                    raise _too_much(f"{size(MOST_TEXT)} of text")
                errors = "replace" if encoding.wide else "surrogateescape"
                yield path, data[len(encoding.bom) :].decode(encoding.codec, errors)


def _files(paths: Iterable[str]) -> Iterator[str]:
    for path in paths:
        inner = (f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names)
        yield from filter(os.path.isfile, inner if os.path.isdir(path) else [path])


def _too_much(limit: str) -> ToolError:
    return ToolError(
        f"Not run: the rule's `with` reveals more than {limit}, which is too much to mask in the output. "
        "The user can name just the files that the command needs."
    )
