"""Expands a word into arguments, as far as that can be done before the script runs.

Quotes, braces, `~` and `$HOME` give exact text. For a variable, a substitution or a file pattern, the `Word` is marked
as not known, and keeps what is sure about it: its prefix, its suffix, and whether it can become several arguments.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping

from sandbox.shell.parse.syntax import Budget, Expansion, ExpansionShape, LiteralText, RawWord, Unreadable, WordPart
from sandbox.shell.script import Word

MAX_BRACE_WORDS = 256
"""A word with more brace expansions than this counts as known only at run time."""
PIPE_PREFIX = "/dev/fd/"
PLACEHOLDER = "1"
"""Stands for an unknown value in a guess. It fits in a path, a URL, a number and a sed address."""

MAX_GUESS = 4096
_WILDCARD = re.compile(r"[*?\[]")
_ASSIGNED = re.compile(r"[A-Za-z_]\w*+\+?=", re.ASCII)
_BRACE_TOKEN = re.compile(r"([{,}])")
_NUMBER_RANGE = re.compile(r"(0|-?[1-9]\d{0,8})\.\.(0|-?[1-9]\d{0,8})", re.ASCII)
_OPEN, _COMMA, _CLOSE = LiteralText("{", False), LiteralText(",", False), LiteralText("}", False)


class _Unlisted(Exception):
    """A brace expansion that we do not spell out."""


class Expander:
    def __init__(self, home: str, budget: Budget) -> None:
        self.home: str | None = home
        """None once the script may have changed it."""
        self.budget = budget
        self.known_expansions: Mapping[str, str] = {}
        """What expansions such as `$PWD` are sure to give, by how they are written."""
        self.guesses: dict[str, str] = {"TMPDIR": "/tmp"}
        """The value that each variable was last given. Control flow is ignored, so nothing certain rests on it."""

    def words(self, raw: RawWord) -> list[Word]:
        """The arguments for one word of a command."""
        if isinstance(raw, str):
            return [Word(raw)]
        if not any(type(part) is LiteralText and not part.quoted and "{" in part.text for part in raw):
            return [self._word(raw, splits=True)]
        try:
            return [self._word(parts, splits=True) for parts in self._braces(raw) if parts]
        except _Unlisted:
            text = "".join(part.text for part in raw)
            return [Word(text, False, many=True, guess=text)]

    def value(self, raw: RawWord) -> Word:
        """A word that is neither split nor matched against files, such as an assignment."""
        return Word(raw) if isinstance(raw, str) else self._word(raw, splits=False)

    def remember(self, name: str, value: str) -> None:
        self.guesses[name] = value if len(value) <= MAX_GUESS else PLACEHOLDER
        if name == "HOME":
            self.home = None

    def _word(self, raw: tuple[WordPart, ...], *, splits: bool) -> Word:
        parts = self._home(raw)
        text = "".join([part.text for part in parts])
        first, last, offset = len(text), 0, 0  # the stretch of `text` that is not literal
        anything = pattern = expanded = False
        for part in parts:
            end = offset + len(part.text)
            if isinstance(part, Expansion):
                first, last, expanded = min(first, offset), max(last, end), True
                anything |= splits and (
                    part.shape is ExpansionShape.LIST or (part.shape is ExpansionShape.TEXT and not part.quoted)
                )
            elif splits and not part.quoted and (match := _WILDCARD.search(part.text)):
                closer = text.rfind("]", offset) if "[" in part.text else -1
                stop = max(offset + max(part.text.rfind("*"), part.text.rfind("?")), closer) + 1
                if stop > offset + match.start():
                    first, last, pattern = min(first, offset + match.start()), max(last, stop), True
            offset = end
        if not expanded:
            return Word(text, False, text[:first], text[last:], True, True, text) if pattern else Word(text)
        guessed = [_guess(part, self.guesses) if isinstance(part, Expansion) else part.text for part in parts]
        self.budget.spend(sum(map(len, guessed)) // 256)
        guess = "".join(guessed)
        if anything:
            return Word(text, False, many=True, guess=guess)
        is_pipe = isinstance(parts[0], Expansion) and parts[0].shape is ExpansionShape.PIPE
        return Word(text, False, PIPE_PREFIX if is_pipe else text[:first], text[last:], pattern, False, guess)

    def _home(self, raw: tuple[WordPart, ...]) -> list[WordPart]:
        """The parts with `~`, `$HOME` and `places` filled in."""
        home = self.home
        parts: list[WordPart] = []
        assigns = type(raw[0]) is LiteralText and not raw[0].quoted and _ASSIGNED.match(raw[0].text)
        for index, part in enumerate(raw):
            if isinstance(part, Expansion):
                path = home if part.name == "HOME" else self.known_expansions.get(part.text)
                parts.append(
                    LiteralText(path, True) if path and (part.quoted or not re.search(r"[\s*?\[]", path)) else part
                )
            elif part.quoted or "~" not in part.text:
                parts.append(part)
            elif index == 0 and home and (part.text.startswith("~/") or raw == (LiteralText("~", False),)):
                parts += [LiteralText(home, True), LiteralText(part.text[1:], False)]
            elif index == 0 and assigns and home and re.fullmatch(r"=~/[^~]*", part.text[assigns.end() - 1 :]):
                parts += [LiteralText(assigns[0] + home, True), LiteralText(part.text[assigns.end() + 1 :], False)]
            elif (index == 0 and part.text[0] == "~") or (assigns and re.search("[=:]~", part.text)):
                at = part.text.index("~")
                parts += [LiteralText(part.text[:at], False)] if at else []
                parts.append(Expansion(part.text[at:], not _WILDCARD.search(part.text)))
            else:
                parts.append(part)
        return parts

    def _braces(self, raw: tuple[WordPart, ...]) -> list[tuple[WordPart, ...]]:
        tokens: list[WordPart] = []
        for part in raw:
            if type(part) is LiteralText and not part.quoted:
                self.budget.spend(sum(map(part.text.count, "{,}")))
                tokens += [LiteralText(piece, False) for piece in _BRACE_TOKEN.split(part.text) if piece]
            else:
                tokens.append(part)
        if not any(token == _COMMA or ".." in token.text for token in tokens):
            return [raw]
        # Braces are expanded first, so `{$,}{x@P}` would make an expansion that was never written.
        if any(type(token) is LiteralText and not token.quoted and "$" in token.text for token in tokens):
            raise Unreadable("a brace expansion may build another expansion")
        for token in tokens:
            ends = re.match(r"([A-Za-z])\.\.([A-Za-z])(?:\.\.|$)", token.text)
            if ends and not token.quoted and ends[1].isupper() != ends[2].isupper():
                raise Unreadable("a range of characters includes quotes")
        done: list[tuple[WordPart, ...]] = []
        pending = [tokens]
        while pending:
            current = pending.pop()
            self.budget.spend(len(current))
            choices = _first_brace(current)
            if choices is None:
                done.append(_merged(current))
            else:
                pending += reversed(choices)
            if len(done) + len(pending) > MAX_BRACE_WORDS:
                raise _Unlisted
        return done


def _first_brace(tokens: list[WordPart]) -> list[list[WordPart]] | None:
    """The word once for each choice of its first brace expansion. None if it has none."""
    if _OPEN not in tokens:
        return None
    start = tokens.index(_OPEN)
    cuts, level = [start], 0
    for index in range(start, len(tokens)):
        level += (tokens[index] == _OPEN) - (tokens[index] == _CLOSE)
        if level == 0 or (level == 1 and tokens[index] == _COMMA):
            cuts.append(index)
        if level == 0:
            break
    inside = tokens[start + 1 : cuts[-1]]
    if level == 0 and len(cuts) > 2:
        choices = [tokens[left + 1 : right] for left, right in itertools.pairwise(cuts)]
    elif level == 0 and len(inside) == 1 and not inside[0].quoted and (ends := _NUMBER_RANGE.fullmatch(inside[0].text)):
        low, high = int(ends[1]), int(ends[2])
        if abs(high - low) > MAX_BRACE_WORDS:
            raise _Unlisted
        step = 1 if low <= high else -1
        choices = [[LiteralText(str(number), False)] for number in range(low, high + step, step)]
    elif _CLOSE not in tokens[start:] or (
        _COMMA not in tokens[start:] and _is_literal_brace(tokens[start:], inside if level == 0 else None)
    ):
        return None
    else:
        raise _Unlisted
    return [tokens[:start] + choice + tokens[cuts[-1] + 1 :] for choice in choices]


def _is_literal_brace(tokens: list[WordPart], inside: list[WordPart] | None) -> bool:
    """Whether no brace holds a range, as in `HEAD@{1}..HEAD@{2}`."""
    return inside is not None and not re.search(r"\{[^}]*\.\.", "".join(token.text for token in tokens))


def _merged(tokens: list[WordPart]) -> tuple[WordPart, ...]:
    parts: list[WordPart] = []
    for token in tokens:
        previous = parts[-1] if parts else None
        if type(token) is not LiteralText or token.quoted or previous is None or previous.quoted:
            parts.append(token)
        elif isinstance(previous, LiteralText):
            parts[-1] = LiteralText(previous.text + token.text, False)
        elif previous.text[-1] != "}" and previous.name and re.match(r"\w", token.text):
            raise _Unlisted  # `$a{b,c}` is `$ab $ac`
        else:
            parts.append(token)
    return tuple(parts)


def _guess(part: Expansion, guesses: Mapping[str, str]) -> str:
    if part.shape is ExpansionShape.PIPE:
        return PIPE_PREFIX + "63"
    if re.fullmatch(r"(?:\$\(|`)mktemp(?: -[dqu]+| -t \S+| /tmp/\S+| --suffix[= ]\S+)*[)`]", part.text):
        return "/tmp/tmp." + PLACEHOLDER
    if part.text.startswith("${TMPDIR:-"):
        return guesses["TMPDIR"]
    return guesses.get(part.name, PLACEHOLDER)
