"""What a secret looks like. Every pattern runs on RE2, so that no text can make matching slow.

A secret is known by its place, such as a header or a command's option, or by a provider's token format. Knowing one
more is one more row.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import re2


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


_PLACES = (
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
    Pattern(r"(?i)x(?:ox[a-z]|app)-\d[\w-]+"),  # Slack's tokens, whose parts can all be short
)

_ASSIGNED = r"""(?:key|pwd?|pass(?:word)?|token)["']?\]? *(?:[:=]{1,2}|=>| ) *["']?"""
_FORMATS = {
    "a long value of a key, as IBM Cloud's": Pattern(rf"(?i){_ASSIGNED}([\w-]{{44,}})"),
    "age": Pattern(r"\bAGE-SECRET-KEY-1\w+"),
    "Anthropic, OpenAI": Pattern(r"\bsk-[\w-]{20,}"),
    "Artifactory key": Pattern(r"\bAKC[A-Za-z0-9]{10,}"),
    "Artifactory password": Pattern(r"(?s)(?i:artif|jfrog|buildkit).{0,202}?\b(AP[0-9A-F][A-Za-z0-9]{8,})"),
    "AWS key id": Pattern(r"\b(?:A[KSB]IA|ACCA|A3T[A-Z0-9])[A-Z0-9]{16}\b"),
    "AWS secret": Pattern(r"(?i)aws.{0,20}?(?:key|pwd?|pass(?:word)?|token).{0,20}?\b([a-z0-9/+]{40})\b"),
    "Azure storage": Pattern(r"[A-Za-z0-9+/]{86,}=="),
    "Cloudant": Pattern(rf"(?i)cl(?:ou|oudant)?[_-]?(?:api)?{_ASSIGNED}([a-z]{{24,}})"),
    "DigitalOcean, Groq, Hugging Face, Linear, Notion, Replicate, Shopify": Pattern(
        r"\b(?:dop_v1|gsk|hf|lin_api|ntn|r8|shpat)_[A-Za-z0-9]{30,}"
    ),
    "Discord": Pattern(r"[M-O][\w-]{23,25}\.[\w-]{6}\.[\w-]{27,}"),
    "GitHub": Pattern(r"\b(?:gh[pousr]|github_pat)_\w{20,}|gh[pousr]_\w{36,}"),
    "GitLab": Pattern(r"\bgl(?:pat|dt|rt|ptt|cbt)-[\w.-]{20,}"),
    "Google": Pattern(r"\bAIza[\w-]{30,}|\bya29\.[\w-]{20,}"),
    "JSON Web Token": Pattern(r"eyJ[\w=-]+\.[\w=-][\w.+/=-]*"),
    "Mailchimp": Pattern(r"[a-z0-9]{32}-us\d\d?"),
    "npm": Pattern(r"npm_[A-Za-z0-9-]{36,}"),
    "npm, before 2021": Pattern(r"(?s)(?:_authToken|NPM[ _-]?TOKEN).{0,5}?(?:NpmToken\.)?([a-z0-9-]{36,})"),
    "Perplexity, Tavily, xAI": Pattern(r"\b(?:pplx|tvly|xai)-[A-Za-z0-9]{30,}"),
    "PyPI": Pattern(r"\bpypi-AgE[\w-]{20,}"),
    "SendGrid": Pattern(r"SG\.[\w-]{22}\.[\w-]{43}"),
    "Slack webhook": Pattern(r"(?i)https://hooks\.slack\.com/(?:services|workflows|triggers)/[\w/]+"),
    "SoftLayer": Pattern(r"(?i)softlayer\.com/soap/v[\d.]+/([a-z0-9]{64})"),
    "Square": Pattern(r"sq0(?:csp|atp)-[\w\\-]{22,}"),
    "Stripe": Pattern(r"\b[rs]k_(?:live|test)_\w{16,}|[rs]k_live_\w{24,}|\bwhsec_\w{20,}"),
    "Telegram": Pattern(r"\b\d{8,10}:AA[\w-]{33}"),
    "Twilio": Pattern(r"(?:AC|SK)[a-z0-9]{32}"),
    "Vault": Pattern(r"\bhvs\.[\w-]{24,}"),
}
"""By whose format it is. These are tried only on text with a long run of token characters."""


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
def matcher(formats: bool) -> Matcher:
    return Matcher([*_PLACES, *(_FORMATS.values() if formats else ())])
