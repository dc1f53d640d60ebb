"""What a secret looks like. Every pattern runs on RE2, so that no text can make matching slow.

Vendors' token formats come from the detect-secrets plugins. The rows here add what a scanner of source files has no
need for (command lines, headers, bare values) and the tokens of services that agents use.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import re2

from sandbox.audit.store import decode, encode, private
from sandbox.places import state_dir


class Pattern(NamedTuple):
    source: str
    """The secret is the last group that took part, or else the whole match."""
    accepts: Callable[[bytes], object] = bool


_NAME = (
    r"(?:pass(?:word|wd|phrase)|[_.-]pass|_pwd|secret|token|credentials?|_auth"
    r"|(?:api|access|secret|private|account|signing|encryption|license|master|client|auth|app)[_.-]?key"
    r"|(?-i:_KEY))(?:[_-]?(?:base|data|value|\d+))?"
)
_QUOTED = r"""\\"([^"\\\n]+)\\"|"((?:[^"\\\n]|\\.)+)"|'([^'\n]+)'"""
_VALUE = rf"""(?:{_QUOTED}|["']?([^\s"'`;&|<>]+))"""
_AFTER_COLON = r"""(?:"[^:"]*:([^"]+)|'[^:']*:([^']+)|[^\s:]*:([^\s;&|]+))"""
_SAME_COMMAND = r"\b(?:[^\n;&|]|\\\n)*?\s"
_BASE64 = r"[A-Za-z0-9+/=]"
_KEY_BODY = r"""[A-Za-z0-9+/=\s\\"',:-]"""

_REFERENCE = re.compile(rb"\$\{?[A-Za-z_]\w*\}?$|\$\(|\$\{|\$$|`|\{\{|\{\w*\}$|%s$|\[redacted|\*+$|<[\w -]+>$")
_CODE = re.compile(
    rb"(?i:none|null|nil|true|false|undefined|str|string|bytes|int|bool|boolean|number|any|await|new|read|write)\W*$"
    rb"|[A-Za-z_][\w.:]*[(\[]|(?:self|this|process|os|args|config|settings|options)\.|[=({\[]"
)


def _is_literal(value: bytes) -> bool:
    return not _REFERENCE.match(value)


def _is_operand(value: bytes) -> bool:
    return _is_literal(value) and not value.startswith(b"-")


def _is_data(value: bytes) -> bool:
    return _is_literal(value) and not _CODE.match(value)


def _is_random(value: bytes) -> bool:
    """Tells base64 from long paths, names and hexadecimal digests."""
    upper, lower = (len(re.findall(letters, value)) for letters in (rb"[A-Z]", rb"[a-z]"))
    return min(upper, lower) > len(value) / 5


_OWN = (
    Pattern(rf"""(?i){_NAME}\\?["']?\]?[ \t]*(?::\s*\w+\s*=|:=|=>|[:=])[ \t]*(?:{_QUOTED})""", _is_literal),
    Pattern(rf"""(?i){_NAME}=["']?([^\s"'`;&|<>]+)""", _is_data),
    Pattern(rf"""(?i){_NAME}["']?(?:[ \t]*:[ \t]+|[ \t]+=[ \t]*)["']?([^\s"'`]+)""", _is_data),
    Pattern(rf"(?i)(?:\s--?(?:[\w-]*{_NAME}|pass)|\bset\s+\S*{_NAME})[ =]+{_VALUE}", _is_operand),
    Pattern(r"""(?i)authorization\\?["']?\s*[:=]\s*\\?["']?(?:[a-z]+ +)?([^\s"'\\]{6,})""", _is_data),
    Pattern(r"(?i)\bbearer +([\w.~+/=-]{16,})"),
    Pattern(r"""(?i)\bcookie: *([\w.-]+=[^\n"']+)"""),
    Pattern(r"""(?i)(?:x-[\w-]*(?:key|token|secret)|private-token):([^\s"']+)""", _is_literal),
    Pattern(r"""(?i)"auth"\s*:\s*"([^"\n]+)\""""),
    Pattern(r"""://[^\s:/@"']*:([^\s/"']+)@""", _is_literal),
    Pattern(r"://([\w-]{20,})@"),
    Pattern(r"(?i)[?&](?:key|sig|[\w-]*signature)=([\w%+/=.-]{12,})"),
    Pattern(rf"\bcurl{_SAME_COMMAND}(?:-[a-zA-Z]*[uU]|--(?:proxy-)?user)[ =]*{_AFTER_COLON}", _is_literal),
    Pattern(rf"\b(?:mysql|mariadb)[\w-]*{_SAME_COMMAND}-p{_VALUE}", _is_literal),
    Pattern(rf"\b(?:sshpass\s+|login{_SAME_COMMAND})-p *{_VALUE}", _is_literal),
    Pattern(rf"\bredis-cli{_SAME_COMMAND}-a +{_VALUE}", _is_literal),
    Pattern(rf"(?:\s-pass(?:in|out)? +pass:|\blogin +\S+\s+password +){_VALUE}", _is_literal),
    Pattern(rf"(?i)(?:identified by|with password) +(?:{_QUOTED})", _is_literal),
    Pattern(rf"PRIVATE KEY(?: BLOCK)?-----\s*({_KEY_BODY}+?)\s*-----END"),
    Pattern(rf"BEGIN[A-Z ]* PRIVATE KEY(?: BLOCK)?-----\s*((?:{_KEY_BODY}{{0,12}}?{_BASE64}{{16,}})+)"),
    Pattern(rf"({_BASE64}+)(?:[\s\d+-]|\\[nr])*-----END[A-Z ]* PRIVATE KEY"),
    Pattern(rf"{_BASE64}{{60,}}", _is_random),
    Pattern(r"\bsk-[\w-]{20,}|\b[rs]k_(?:live|test)_\w{16,}|\bwhsec_\w{20,}|\bAIza[\w-]{30,}|\bya29\.[\w-]{20,}"),
    Pattern(r"\b(?:gh[pousr]|github_pat)_\w{20,}|\bgl(?:pat|dt|rt|ptt|cbt)-[\w.-]{20,}|\bpypi-AgE[\w-]{20,}"),
    Pattern(r"\b(?:hf|gsk|r8|dop_v1|shpat|lin_api|ntn)_[A-Za-z0-9]{30,}|\b(?:xai|pplx|tvly)-[A-Za-z0-9]{30,}"),
    Pattern(r"x(?:ox[a-z]|app)-\d[\w-]+|\bhvs\.[\w-]{24,}|\bAGE-SECRET-KEY-1\w+|\b\d{8,10}:AA[\w-]{33}"),
)


class Matcher:
    """One pass says which patterns may occur. Only those are then run for their places."""

    def __init__(self, patterns: list[Pattern]) -> None:
        self._options = re2.Options()
        self._options.encoding = re2.Options.Encoding.LATIN1
        self._options.log_errors = False
        self._options.max_mem = 32 << 20
        self._set = re2.Set.SearchSet(self._options)
        self._patterns = patterns
        for pattern in patterns:
            # Counting out a gap multiplies the states of the joint automaton, and this pass may well match too much.
            self._set.Add(re.sub(r"\.\{0,\d+\}", ".*", pattern.source).encode())
        self._set.Compile()
        self._compiled = cache(lambda index: re2.compile(patterns[index].source.encode(), self._options))

    def spans(self, data: bytes) -> Iterator[tuple[int, int]]:
        for index in self._set.Match(data) or ():
            expression = self._compiled(index)
            for match in expression.finditer(data):
                places = (match.span(group) for group in range(expression.groups, -1, -1))
                start, end = next(place for place in places if place[0] >= 0)
                if self._patterns[index].accepts(data[start:end]):
                    yield start, end


@cache
def matcher(vendors: bool) -> Matcher:
    return Matcher([*_OWN, *map(Pattern, _vendor_patterns() if vendors else ())])


def _vendor_patterns() -> list[str]:
    """Importing the library takes as long as starting a sandbox, so its patterns are kept until it is upgraded."""
    spec = find_spec("detect_secrets")
    assert spec and spec.origin
    installed = os.stat(spec.origin)
    kept = state_dir() / f"secret-patterns-1-{installed.st_ino}-{installed.st_mtime_ns}.json"
    with suppress(OSError, ValueError):
        return list(decode(kept.read_bytes()))
    sources = list(library_patterns())
    with suppress(OSError), open(kept, "wb", opener=private) as file:
        file.write(encode(sources))
    return sources


def library_patterns() -> Iterator[str]:
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class

    # Our own rows cover these two, and also know where the secret ends and what is only a variable's name.
    covered = {"Private Key", "Basic Auth Credentials"}
    plugins: dict[str, type] = get_mapping_from_secret_type_to_class()
    for name, plugin in plugins.items():
        for expression in () if name in covered else getattr(plugin(), "denylist", ()):
            yield ("(?i)" if expression.flags & re.IGNORECASE else "") + _for_re2(expression.pattern)


def _for_re2(source: str) -> str:
    """RE2 has no look-around; without it a pattern only matches more. A group of mere prefixes is not the secret."""
    source = re.sub(r"\(\?<?[=!][^()]*\)", "", source)
    return re.sub(r"^\((?=[\w|]+\))", "(?:", source).removesuffix(".*")
