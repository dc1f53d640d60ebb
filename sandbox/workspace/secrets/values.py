"""Which texts are secret, given variables and the content of files. This module does no I/O.

Masking what turns up everywhere would garble output, and give the value away besides. So a value is judged by its own
look and by its name. A password that is also an ordinary word is *weak*, and is masked in fewer places.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote

from sandbox.fs.encoding import encoding_of
from sandbox.text import visible

_MIN_LENGTH = 4
_MIN_GIVEN_WORD = 6
_TRIVIA = re.compile(
    r"true|false|none|null|default|enabled|disabled|debug|info|warn|warning|error|trace|verbose|utf-?8|json|text|https?"
    r"|test|testing|local|development|staging|production|main|master|root|admin|user|password|secret|token|bearer"
    r"|required|optional|undefined|example|placeholder|change[_-]?me|replace[_-]?me|todo|x+|your[_-].*|<.*>"
    r"|(api|access|secret|private|auth)[_-]?(key|token)|authorization|x-oauth-basic|(?-i:\$[A-Z_]+)|\$\{.*\}|\$\(.*"
    r"|postgres|postgresql|mysql|redis|sqlite3?|(\w+://)?(localhost|127\.0\.0\.1|0\.0\.0\.0)(:\d+)?/?|-----.*-----",
    re.IGNORECASE,
)
_SECRET_NAME = re.compile(
    r"pass(?!port|enger)|pwd|secret|token(?!iz)|key(?!word|board|space|cloak)|auth(?!or(?!iz))|cred|salt|private|cookie"
    r"|signing|signature|(?<![a-z])(pin|pw)(?![a-z])",
    re.IGNORECASE,
)
_PASSWORD_NAME = re.compile(r"pass|pwd|secret", re.IGNORECASE)
_SETTING_NAME = re.compile(
    r"(host|port|user|login|name|env|environment|level|mode|region|zone|lang|locale|tz|db|database|schema|type|dir"
    r"|directory|folder|path|file|root|module|class|driver|provider|backend|engine|method|algorithm|header|prefix|model"
    r"|version|image|tag|branch|bucket|queue|topic|table|index|project|profile|domain|title|format|theme|scope|origin"
    r"|url|uri|endpoint|registry|email|timeout|ttl|expiry|expires|expires_in|length|size|limit"
    r"|count|enabled|second|minute|hour|day|max_token|lifetime|max_age|charset|encoding|target|platform|(?<![a-z])log"
    r"|flag|runner|realm|scheme|grant|policy|strategy|samesite|redirect|callback|server|issuer|audience)s?$",
    re.IGNORECASE,
)
_WEAK = re.compile(r"[A-Za-z][a-z]{0,8}|[A-Z]{1,9}|[\d.]{1,7}[a-z]{0,2}|.{1,5}")
_ORDINARY = re.compile(
    r"[A-Za-z][a-z]*\d{0,1}|[A-Z]+|([A-Z][a-z]+)+|[a-z]+([A-Z][a-z]+)+|[\d.]{1,7}[a-z]{0,2}|[\d.]*\.\d+|\W+|.{1,5}"
    r"|[a-z\d_-]{1,10}(?<![a-z]\d\d)|[<\[{(@#*].*|.*[\s/.,:(].*"
)
"""Words, names from code, numbers, short identifiers, markup, and phrases, paths, hosts and URLs."""
_LOCATION = re.compile(
    r"https?://[a-z\d.-]+(:\d+)?/?|(\.{1,2}|~|/[a-z]+)(/[a-z._-]+\d?)+/?"
    r"|([\w.-]+/)*[\w.-]+\.(json|ya?ml|pem|key|crt|p8|p12|pfx|jks)"
)
"""A site or a path, which says where a secret is or is used, as in `SSL_KEY=certs/server.key`."""
_IDENTIFIER = re.compile(r"([A-Z]+|[A-Z]?[a-z]+)([_=-]([A-Z]+|[A-Z]?[a-z]+))+")
"""Words joined as in code and headers: `static_folder`, `X-API-Key`."""
_SETTING = re.compile(r"[A-Za-z_./-]{1,24}\d{0,2}|[\d.]+[a-z]{0,2}")
_RUN = re.compile(r"[A-Za-z0-9]{8,}")
_KIND_CHANGE = re.compile(r"(?=[a-z][A-Z]|[A-Za-z]\d|\d[A-Za-z])")
_CODE = re.compile(r"[A-Za-z_][\w.]*[(\[].*[(\[)\]]|(self|this|os|process|settings|config)\.[\w.]+")
_LABEL = re.compile(r"[\w.-]{1,40}")

_PAIR = re.compile(r"""(?:export\s+|-\s+)?["']?(?P<name>[\w./@:-]+?)["']?\s*(?:=|:(?=\s|$))\s*(?P<value>.*)""")
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]{8,}={1,2}")
_BASE64_LINE = re.compile(r"[A-Za-z0-9+/]+=*")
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
_MAX_SEARCHED = 4096


@dataclass(slots=True)
class Values:
    """Secret texts, each with the name to show in its place."""

    strong: dict[str, str] = field(default_factory=dict)
    weak: dict[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.strong) + len(self.weak)

    def add(self, name: str, value: str, label: str, suspected: bool = False) -> None:
        """Take in each line of a value by itself, as programs indent lines, and any password within a line.

        `suspected` says that there is cause to take the value for a secret, though its name may not say so.
        """
        if value.startswith("{"):
            with suppress(ValueError, RecursionError):
                for inner_name, inner in list(_leaves(name, json.loads(value))):
                    self.add(inner_name, inner, label)
                return
        for line in map(str.strip, value.splitlines()):
            embedded = [text for pattern in _IN_LINE for text in pattern.findall(line[:_MAX_SEARCHED])]
            for text in (*embedded, *map(unquote, embedded)):
                self._judge("password", text, label, suspected=True)
            if not (embedded and "://" in line):  # the rest of a URL is no secret, and helps to understand an error
                self._judge(name, line, label, suspected and not embedded)

    def add_variable(self, name: str, value: str) -> None:
        """Take in a variable that a rule gives. Even an ordinary word is then masked everywhere, if not short."""
        self.add(name, value, name, suspected=True)
        if len(value) >= _MIN_GIVEN_WORD and value in self.weak:
            self.strong.setdefault(value, self.weak.pop(value))

    def add_file(self, path: str, content: bytes) -> bool:
        """Take in JSON, or lines as in dotenv, INI, TOML and YAML. Returns false for a binary file."""
        encoding = encoding_of(content[:32])
        if not encoding.wide and b"\0" in content[:8192]:
            return False
        text = content[len(encoding.bom) :].decode(encoding.codec, "replace" if encoding.wide else "surrogateescape")
        file = visible(os.path.basename(path), one_line=True).replace("]", "?")
        alone = "\n" not in text.strip()
        for name, value in _values_in(text):
            self.add(name, value, name if _LABEL.fullmatch(name) else file, suspected=alone and not name)
        return True

    def remove(self, public: Values) -> None:
        for text in (*public.strong, *public.weak):
            self.strong.pop(text, None)
            self.weak.pop(text, None)

    def _judge(self, name: str, text: str, label: str, suspected: bool) -> None:
        if len(text) < _MIN_LENGTH or _TRIVIA.fullmatch(text) or "\n" in text:
            return
        # A person can choose a password that looks like a path or like a name from code.
        free_form = suspected or len(text) > _MAX_SEARCHED or _PASSWORD_NAME.search(name)
        if _looks_random(text):
            self.strong.setdefault(text, label)
        elif not free_form and _LOCATION.fullmatch(text):
            return
        elif _SETTING_NAME.search(name):
            plain = _ORDINARY.fullmatch(text) or (not free_form and _IDENTIFIER.fullmatch(text))
            doubtful = not plain and _SECRET_NAME.search(name)
            if doubtful or (suspected and not _SETTING.fullmatch(text)):
                self.strong.setdefault(text, label)
        elif suspected or _SECRET_NAME.search(name):
            (self.weak if _WEAK.fullmatch(text) else self.strong).setdefault(text, label)
        elif not _ORDINARY.fullmatch(text):
            two_words = name == label and _IDENTIFIER.fullmatch(text) and len(re.split("[_=-]", text)) == 2
            (self.weak if two_words else self.strong).setdefault(text, label)


def _looks_random(text: str) -> bool:
    """Whether it has a run in which digits and cases alternate more often than they do in names."""
    runs = _RUN.findall(text[:_MAX_SEARCHED])
    return any(len(_KIND_CHANGE.findall(run)) >= max(4, len(run) / 4) for run in runs)


def _values_in(text: str) -> Iterator[tuple[str, str]]:
    """Names and values. A line that is no assignment is a value with no name."""
    with suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(text), dict | list):
            yield from list(_leaves("", document))
            return
    open_name = ""
    """The name of a value that goes on over several lines, as a quoted one or a PEM block does."""
    for line in map(str.strip, text.splitlines()):
        comment = line.startswith(("#", ";"))
        pair = None if _BASE64.fullmatch(line) else _PAIR.fullmatch(line[: 16 * _MAX_SEARCHED].lstrip("#; "))
        if pair and " = " in line and _CODE.fullmatch(pair["value"]):
            continue
        if pair and (not comment or _SECRET_NAME.search(pair["name"]) or "://" in pair["value"]):
            yield from ((pair["name"], value) for value in _readings(pair["value"]))
            open_name = pair["name"] if pair["value"].count('"') == 1 else ""
        elif not comment and not re.fullmatch(r"\[.*\]", line):
            name = open_name or ("key line" if _BASE64_LINE.fullmatch(line) and "-----BEGIN" in text[:200] else "")
            yield from ((name, value) for value in _readings(line.removeprefix("- ")))
            open_name = "" if '"' in line else open_name


def _readings(written: str) -> Iterator[str]:
    """A value as it is written, and as the programs that read such files may take it."""
    quoted = _QUOTED.match(written)
    if not quoted:
        yield re.split(r"\s#", written)[0].strip("\"', ")
        yield from (found[1] or found[2] or "" for found in _QUOTED.finditer(written[:_MAX_SEARCHED]))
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
