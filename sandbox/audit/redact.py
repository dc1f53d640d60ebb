"""Make an agent's text fit to store in the audit log: secrets are taken out, and its size is bounded.

A secret is recognized in one of three ways: by its value, if the sandbox knows it or the same call showed it earlier;
by its context, such as a header or a command's option; or by a provider's token format. The tables for the last two
end this file. They run on RE2, so that no text can make matching slow.
"""

import hashlib
import math
import re
import string
from collections.abc import Callable, Iterator, Mapping
from functools import cache, lru_cache
from itertools import islice
from typing import Any, NamedTuple

MARK = "[redacted]"

MAX_COMMAND = 64 << 10
MAX_ARGUMENT = 4 << 10
MAX_ALL_ARGUMENTS = 32 << 10
"""Characters kept of a command, of any other string, and of all those others together."""
MAX_VALUES = 500
MAX_DEPTH = 12
_MARGIN = 1024
"""How far past a cut we look for a secret that lies across it."""
MAX_REMEMBERED = 32

# Every secret that the patterns know comes with one of these words, or has a long run of token characters.
_CUES = re.compile(
    b"pass|pwd|secret|token|key|credential|auth|bearer|cookie|://|sig|"
    b"curl|mysql|mariadb|login|redis-cli|identified|xox|xapp"
)
_TOKEN_CHARACTERS = (string.ascii_letters + string.digits + "_+-").encode()
_SHAPE = bytes(ord("x") if byte in _TOKEN_CHARACTERS else ord(" ") for byte in range(256))
_LONG_RUN = b"x" * 20
_SECRET_NAME = re.compile(
    r"(?i)(?:pass(?:word|wd|phrase)|pwd|secret|token|credentials?|authorization|cookie"
    r"|(?:api|access|secret|private)[_-]?key)$"
)


def fingerprint(text: str) -> dict[str, Any]:
    """The size and SHA-256 of the text as UTF-8, without a second copy of it in memory."""
    digest, size = hashlib.sha256(), 0
    for start in range(0, len(text), 1 << 18):
        chunk = _bytes(text[start : start + (1 << 18)])
        digest.update(chunk)
        size += len(chunk)
    return {"bytes": size, "sha256": digest.hexdigest()}


class Redactor:
    """Redacts the texts of one call. A secret that is recognized once is also taken out wherever else it turns up."""

    __slots__ = ("_known", "_mask_values", "_room", "_values_left", "cut")

    def __init__(self, mask_values: Callable[[str], str] = str) -> None:
        """`mask_values` first takes out the secrets that are known by value."""
        self._known: list[str] = []
        self._mask_values = mask_values

    def text(self, text: str, limit: int = 1024) -> str:
        """At most about `limit` characters: the whole, or its head and tail."""
        text = self._mask_values(text)
        if len(text) <= limit:
            return self._mask(
                text, _cached_secret_spans(text) if len(text) <= 256 else _secret_spans(text), 0, len(text)
            )
        keep = limit // 2
        front, back = text[: keep + _MARGIN], text[-(keep + _MARGIN) :]
        head = self._mask(front, _secret_spans(front), 0, keep)
        tail = self._mask(back, _secret_spans(back), len(back) - keep, len(back))
        return f"{head}\n[{len(text) - 2 * keep:,} characters cut]\n{tail}"

    def arguments(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments as JSON values. Afterwards `cut` has the size and hash of each string that was cut."""
        self.cut: dict[str, Any] = {}
        self._room, self._values_left = MAX_ALL_ARGUMENTS, MAX_VALUES
        kept = self._object(args, "", 0)
        if self._known:
            kept = self._mask_remembered(kept)
        return kept

    def _object(self, value: Mapping[Any, Any], place: str, depth: int) -> dict[str, Any]:
        kept: dict[str, Any] = {}
        for key, item in value.items():
            if (self._values_left <= 0 and depth) or len(kept) >= MAX_VALUES:
                kept["..."] = f"[{len(value) - len(kept):,} more cut]"
                break
            name = self.text(str(key), 128)
            if _names_a_secret(name) and isinstance(item, str | int) and not isinstance(item, bool) and item != "":
                self._remember(str(item))
                kept[name] = MARK
            else:
                kept[name] = self._value(item, f"{place}.{name}" if place else name, depth + 1)
        return kept

    def _value(self, value: object, place: str, depth: int) -> Any:
        self._values_left -= 1
        if isinstance(value, str):
            limit = (
                MAX_COMMAND
                if place == "command"
                else MAX_ARGUMENT
                if place in ("path", "cwd")
                else self._take_room(value)
            )
            if len(value) > limit:
                self.cut[place] = fingerprint(value)
            return self.text(value, limit)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int):
            return int(value) if value.bit_length() < 64 else f"[a number of {value.bit_length():,} bits]"
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else str(value)
        if depth > MAX_DEPTH:
            return "[nested too deeply, cut]"
        if isinstance(value, Mapping):
            return self._object(value, place, depth)
        if isinstance(value, list | tuple):
            kept: list[Any] = []
            for item in value:
                if self._values_left <= 0:
                    return [*kept, f"[{len(value) - len(kept):,} more cut]"]
                kept.append(self._value(item, f"{place}.{len(kept)}", depth + 1))
            return kept
        return f"[{type(value).__name__}]"

    def _take_room(self, value: str) -> int:
        limit = max(64, min(MAX_ARGUMENT, self._room))
        self._room -= min(len(value), limit)
        return limit

    def _mask_remembered(self, value: Any) -> Any:
        """Take out what was kept in an earlier argument before a later one showed it to be secret."""
        if isinstance(value, dict):
            return {key: self._mask_remembered(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._mask_remembered(item) for item in value]
        return self._mask(value, (), 0, len(value)) if isinstance(value, str) else value

    def _remember(self, secret: str) -> None:
        if 6 <= len(secret) <= _MARGIN and len(self._known) < MAX_REMEMBERED and secret not in self._known:
            self._known.append(secret)

    def _mask(self, text: str, spans: tuple[tuple[int, int], ...], start: int, stop: int) -> str:
        """`text[start:stop]`, with a mark for each stretch of secrets that overlaps it."""
        if not spans and not self._known:
            return text[start:stop]
        for begin, end in islice(spans, MAX_REMEMBERED):
            self._remember(text[begin:end])
        places = [*spans, *(match.span() for secret in self._known for match in re.finditer(re.escape(secret), text))]
        pieces: list[str] = []
        for begin, end in sorted(places):
            if begin < stop and end > start:
                if begin > start or not pieces:
                    pieces += text[start:begin], MARK
                start = end
        return "".join(pieces) + text[start:stop]


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _secret_spans(text: str) -> tuple[tuple[int, int], ...]:
    """Where the tables below find secrets in a text."""
    data = text.encode("ascii", "replace")  # one byte a character, so that places in it are places in the text
    long_run = _LONG_RUN in data.translate(_SHAPE)
    if not long_run and not _CUES.search(data.lower()):
        return ()
    return tuple(_matcher(long_run).spans(data))


_cached_secret_spans = lru_cache(maxsize=2048)(_secret_spans)


@lru_cache(maxsize=256)
def _names_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


class _Shape(NamedTuple):
    """One way in which a secret can be written. Knowing one more is one more row in a table below."""

    source: str
    """An RE2 pattern. The secret is the last group that took part, or else the whole match."""
    accepts: Callable[[bytes], object] = bool
    """Whether what matched is a secret, and not, say, the name of a variable that holds one."""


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

_REFERENCE = re.compile(
    rb"\$\{?[A-Za-z_]\w*\}?$|\$\(|\$\{|\$$|`|\{\{|\{\w*\}$|%s$|\[redacted|\[masked:|\*+$|<[\w -]+>$"
)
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


_BY_CONTEXT = (
    _Shape(rf"""(?i){_NAME}\\?["']?\]?[ \t]*(?::\s*\w+\s*=|:=|=>|[:=])[ \t]*(?:{_QUOTED})""", _is_literal),
    _Shape(rf"""(?i){_NAME}=["']?([^\s"'`;&|<>]+)""", _is_data),
    _Shape(rf"""(?i){_NAME}["']?(?:[ \t]*:[ \t]+|[ \t]+=[ \t]*)["']?([^\s"'`]+)""", _is_data),
    _Shape(rf"(?i)(?:\s--?(?:[\w-]*{_NAME}|pass)|\bset\s+\S*{_NAME})[ =]+{_VALUE}", _is_operand),
    _Shape(r"""(?i)authorization\\?["']?\s*[:=]\s*\\?["']?(?:[a-z]+ +)?([^\s"'\\]{6,})""", _is_data),
    _Shape(r"(?i)\bbearer +([\w.~+/=-]{16,})"),
    _Shape(r"""(?i)\bcookie: *([\w.-]+=[^\n"']+)"""),
    _Shape(r"""(?i)(?:x-[\w-]*(?:key|token|secret)|private-token):([^\s"']+)""", _is_literal),
    _Shape(r"""(?i)"auth"\s*:\s*"([^"\n]+)\""""),
    _Shape(r"""://[^\s:/@"']*:([^\s/"']+)@""", _is_literal),
    _Shape(r"://([\w-]{20,})@"),
    _Shape(r"(?i)[?&](?:key|sig|[\w-]*signature)=([\w%+/=.-]{12,})"),
    _Shape(rf"\bcurl{_SAME_COMMAND}(?:-[a-zA-Z]*[uU]|--(?:proxy-)?user)[ =]*{_AFTER_COLON}", _is_literal),
    _Shape(rf"\b(?:mysql|mariadb)[\w-]*{_SAME_COMMAND}-p{_VALUE}", _is_literal),
    _Shape(rf"\b(?:sshpass\s+|login{_SAME_COMMAND})-p *{_VALUE}", _is_literal),
    _Shape(rf"\bredis-cli{_SAME_COMMAND}-a +{_VALUE}", _is_literal),
    _Shape(rf"(?:\s-pass(?:in|out)? +pass:|\blogin +\S+\s+password +){_VALUE}", _is_literal),
    _Shape(rf"(?i)(?:identified by|with password) +(?:{_QUOTED})", _is_literal),
    _Shape(rf"PRIVATE KEY(?: BLOCK)?-----\s*({_KEY_BODY}+?)\s*-----END"),
    _Shape(rf"BEGIN[A-Z ]* PRIVATE KEY(?: BLOCK)?-----\s*((?:{_KEY_BODY}{{0,12}}?{_BASE64}{{16,}})+)"),
    _Shape(rf"({_BASE64}+)(?:[\s\d+-]|\\[nr])*-----END[A-Z ]* PRIVATE KEY"),
    _Shape(rf"{_BASE64}{{60,}}", _is_random),
    _Shape(r"(?i)x(?:ox[a-z]|app)-\d[\w-]+"),  # Slack's tokens, whose parts can all be short
)

_ASSIGNED = r"""(?:key|pwd?|pass(?:word)?|token)["']?\]? *(?:[:=]{1,2}|=>| ) *["']?"""
_BY_FORMAT = {
    "a long value of a key, as IBM Cloud's": _Shape(rf"(?i){_ASSIGNED}([\w-]{{44,}})"),
    "age": _Shape(r"\bAGE-SECRET-KEY-1\w+"),
    "Anthropic, OpenAI": _Shape(r"\bsk-[\w-]{20,}"),
    "Artifactory key": _Shape(r"\bAKC[A-Za-z0-9]{10,}"),
    "Artifactory password": _Shape(r"(?s)(?i:artif|jfrog|buildkit).{0,202}?\b(AP[0-9A-F][A-Za-z0-9]{8,})"),
    "AWS key id": _Shape(r"\b(?:A[KSB]IA|ACCA|A3T[A-Z0-9])[A-Z0-9]{16}\b"),
    "AWS secret": _Shape(r"(?i)aws.{0,20}?(?:key|pwd?|pass(?:word)?|token).{0,20}?\b([a-z0-9/+]{40})\b"),
    "Azure storage": _Shape(r"[A-Za-z0-9+/]{86,}=="),
    "Cloudant": _Shape(rf"(?i)cl(?:ou|oudant)?[_-]?(?:api)?{_ASSIGNED}([a-z]{{24,}})"),
    "DigitalOcean, Groq, Hugging Face, Linear, Notion, Replicate, Shopify": _Shape(
        r"\b(?:dop_v1|gsk|hf|lin_api|ntn|r8|shpat)_[A-Za-z0-9]{30,}"
    ),
    "Discord": _Shape(r"[M-O][\w-]{23,25}\.[\w-]{6}\.[\w-]{27,}"),
    "GitHub": _Shape(r"\b(?:gh[pousr]|github_pat)_\w{20,}|gh[pousr]_\w{36,}"),
    "GitLab": _Shape(r"\bgl(?:pat|dt|rt|ptt|cbt)-[\w.-]{20,}"),
    "Google": _Shape(r"\bAIza[\w-]{30,}|\bya29\.[\w-]{20,}"),
    "JSON Web Token": _Shape(r"eyJ[\w=-]+\.[\w=-][\w.+/=-]*"),
    "Mailchimp": _Shape(r"[a-z0-9]{32}-us\d\d?"),
    "npm": _Shape(r"npm_[A-Za-z0-9-]{36,}"),
    "npm, before 2021": _Shape(r"(?s)(?:_authToken|NPM[ _-]?TOKEN).{0,5}?(?:NpmToken\.)?([a-z0-9-]{36,})"),
    "Perplexity, Tavily, xAI": _Shape(r"\b(?:pplx|tvly|xai)-[A-Za-z0-9]{30,}"),
    "PyPI": _Shape(r"\bpypi-AgE[\w-]{20,}"),
    "SendGrid": _Shape(r"SG\.[\w-]{22}\.[\w-]{43}"),
    "Slack webhook": _Shape(r"(?i)https://hooks\.slack\.com/(?:services|workflows|triggers)/[\w/]+"),
    "SoftLayer": _Shape(r"(?i)softlayer\.com/soap/v[\d.]+/([a-z0-9]{64})"),
    "Square": _Shape(r"sq0(?:csp|atp)-[\w\\-]{22,}"),
    "Stripe": _Shape(r"\b[rs]k_(?:live|test)_\w{16,}|[rs]k_live_\w{24,}|\bwhsec_\w{20,}"),
    "Telegram": _Shape(r"\b\d{8,10}:AA[\w-]{33}"),
    "Twilio": _Shape(r"(?:AC|SK)[a-z0-9]{32}"),
    "Vault": _Shape(r"\bhvs\.[\w-]{24,}"),
}
"""Each provider's format. These are tried only on text with a long run of token characters."""


class _ShapeMatcher:
    """One pass says which patterns may occur. Only those are then run to find where."""

    def __init__(self, patterns: list[_Shape]) -> None:
        import re2  # It is slow to load, and most calls have no text that could be a secret.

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
def _matcher(with_formats: bool) -> _ShapeMatcher:
    return _ShapeMatcher([*_BY_CONTEXT, *(_BY_FORMAT.values() if with_formats else ())])
