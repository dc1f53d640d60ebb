"""What a sed script does besides editing its input."""

from __future__ import annotations

import re

from sandbox.shell.finding import Finding
from sandbox.shell.script import Word

_PRINTS_LINES = re.compile(r"\d+(?:,(?:\d+|\$))?p")
"""Nearly every script that an agent gives to sed."""
_GAP = re.compile(r"[\s;]*")
_LINE_ADDRESS = re.compile(r"[ \t]*(?:[+~]?\d+(?:[ \t]*~[ \t]*\d+)?|\$)?")
_MODIFIERS = re.compile(r"[ \tIM]*")
_NEGATION = re.compile(r"[ \t!]*")
_BRACKET = re.compile(r"\[\^?\]?(?:\[([:.=])[^\n\]]{0,20}?\1\]|[^\]\n]|(?!))*+\]")
_PLAIN = re.compile(r"[^\\\[\n!-/:-@\]-`{-~]+")
_REST_OF_LINE = re.compile(r"[ \t]*([^\n]*)")
_TEXT = re.compile(r"(?:[^\\\n]++|\\.?|(?!))*+", re.DOTALL)
_LABEL = re.compile(r"[ \t]*[^\s;}#]*")
_NUMBER = re.compile(r"[ \t]*\d*")
_SUBSTITUTE_FLAGS = re.compile(r"[ \tgpiImMe\d]*")
_END = re.compile(r"[ \t]*(?:[;\n}#]|\Z)")
_LONGEST = 1 << 18


class _Invalid(Exception):
    pass


def examine(script: str, finding: Finding) -> None:
    if _PRINTS_LINES.fullmatch(script):
        return
    try:
        if len(script) > _LONGEST:
            raise _Invalid
        _Script(script, finding).read()
    except _Invalid:
        finding.escape("the sed script is not understood")


class _Script:
    def __init__(self, text: str, finding: Finding) -> None:
        self.text = text
        self.position = 0
        self.finding = finding
        self.last_harm = max(map(text.rfind, "wWe"))
        """Past this position, no reading of the script can write or run anything."""

    def read(self) -> None:
        while self._skip(_GAP).end() < len(self.text):
            self._address()
            if self.text.startswith(",", self.position):
                self.position += 1
                self._address()
            self._skip(_NEGATION)
            self._command(self._character())

    def _skip(self, pattern: re.Pattern[str]) -> re.Match[str]:
        match = pattern.match(self.text, self.position)
        if not match:
            raise _Invalid
        self.position = match.end()
        return match

    def _character(self) -> str:
        if self.position >= len(self.text):
            raise _Invalid
        self.position += 1
        return self.text[self.position - 1]

    def _address(self) -> None:
        if not self._skip(_LINE_ADDRESS)[0].strip() and self.text.startswith(("/", "\\"), self.position):
            self._until("/" if self._character() == "/" else self._character(), regex=True)
        self._skip(_MODIFIERS)

    def _until(self, delimiter: str, *, regex: bool) -> None:
        if delimiter in "\\\n[]" or not delimiter.isascii():
            raise _Invalid
        while (character := self._character()) != delimiter:
            if character == "\\":
                self._character()
            elif character == "[" and regex:
                self.position -= 1
                if delimiter in self._skip(_BRACKET)[0] and self.position <= self.last_harm:
                    self.finding.doubt("versions of sed disagree on a delimiter in brackets")
            elif not (delimiter.isalnum() or delimiter.isspace()) and (run := _PLAIN.match(self.text, self.position)):
                self.position = run.end() if delimiter not in run[0] else self.position

    def _command(self, command: str) -> None:
        if command == "s":
            delimiter = self._character()
            self._until(delimiter, regex=True)
            self._until(delimiter, regex=False)
            if "e" in self._skip(_SUBSTITUTE_FLAGS)[0]:
                self.finding.escape("the sed flag e runs a command")
            if self.text.startswith("w", self.position):
                self._command(self._character())
        elif command == "y":
            delimiter = self._character()
            self._until(delimiter, regex=False)
            self._until(delimiter, regex=False)
        elif command in "wWrR":
            file = Word(self._skip(_REST_OF_LINE)[1])
            if command in "wW":
                self.finding.redirect("the sed script", file)
            else:
                self.finding.paths.append(("in", file))
        elif command == "e":
            self._skip(_TEXT)
            self.finding.escape("the sed command e runs a command")
        elif command in "aic":
            if re.search("[wWe]", self._skip(_TEXT)[0].partition("\n")[2]):
                self.finding.doubt("versions of sed disagree on where added text ends")
        elif command == "#":
            self._skip(_REST_OF_LINE)
        elif command in ":btTv":
            if self.text.startswith(("#", "}"), self._skip(_LABEL).end()) and self.position <= self.last_harm:
                self.finding.doubt("versions of sed disagree on where a label ends")
            return
        elif command in "qQlL":
            self._skip(_NUMBER)
        elif command == "{":
            return
        elif command not in "}=dDgGhHnNpPxzF":
            raise _Invalid
        if not _END.match(self.text, self.position):
            raise _Invalid
