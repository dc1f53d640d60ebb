"""The builtins that change the shell's own state."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence

from sandbox.model import Effect
from sandbox.shell.expansion import Expander
from sandbox.shell.finding import ANYWHERE, Finding
from sandbox.shell.script import Word
from sandbox.shell.state import State
from sandbox.shell.variables import is_evaluated_variable, is_steering_variable

_PLAIN_ARITHMETIC = re.compile(
    r"(?:[\s\d+\-*/%()<>=!&|^~?:,;\"]|\$[?#$]|\$\{#\w+(?:\[[@*]\])?\}|0[xX][\da-fA-F]+|(?!))*+"
)
_COMMAND_IN_SUBSCRIPT = re.compile(r"\w\[[^\]]{0,200}(?:\$\(|`)")
_DECLARED = re.compile(r"([A-Za-z_]\w*+)(?:\[(.*?)\])?(?:(\+?=)(.*))?", re.ASCII | re.DOTALL)
_SET_FLAGS = re.compile(r"[-+][euxvfCETnbhm]*o?")
_SET_OPTIONS = frozenset({"errexit", "nounset", "pipefail", "xtrace", "verbose", "noglob", "noclobber", "errtrace"})
_SHOPT_OPTIONS = frozenset({"globstar", "nullglob", "dotglob", "failglob", "nocasematch", "inherit_errexit", "extglob"})
_MAX_VARIABLES = 200


def evaluate(text: str, finding: Finding, expander: Expander) -> None:
    """Account for arithmetic. It evaluates each variable in it, and a value such as `a[$(x)]` then runs x."""
    if _PLAIN_ARITHMETIC.fullmatch(text):
        return
    finding.doubt("bash evaluates a value that is known only at run time")
    names = set(re.findall(r"[A-Za-z_]\w*", text))
    shown = [text, *(expander.guesses.get(name, "") for name in names)]
    if any(map(_COMMAND_IN_SUBSCRIPT.search, shown)):
        finding.worsen(Effect.UNKNOWN, "bash evaluates a subscript that holds a command")
        finding.opaque = True


def assign(name: str, value: str | None, state: State, finding: Finding, expander: Expander) -> State:
    """The state after a variable is set or unset without `export`."""
    expander.remember(name, value or "1")
    if is_evaluated_variable(name):
        finding.doubt(f"bash acts on what is assigned to {name}")
        if name.startswith("BASH_") or not (value or "").isdigit():
            finding.worsen(Effect.UNKNOWN, finding.reason)
            return state._replace(confused=name)
    return export(name, state) if state.exports_all or is_steering_variable(name) else state


def export(name: str, state: State) -> State:
    return state.exporting(name) if len(state.variables) < _MAX_VARIABLES else state._replace(confused="export")


def assign_word(word: Word, state: State, finding: Finding, expander: Expander, *, exported: bool = False) -> State:
    """The same for an argument that names the variable, such as `x`, `x[1]` or `x=1`."""
    match = _DECLARED.fullmatch(word.text)
    if not match or (not word.known and (word.many or not word.prefix.startswith(word.text[: match.end(3)]))):
        if not word.known or "[" in word.text:
            evaluate(word.likely + " name", finding, expander)
            return state._replace(confused=word.text)
        return state
    if match[2] is not None:
        evaluate(match[2], finding, expander)
        if "$(" in match[2] or "`" in match[2]:
            evaluate(word.text, finding, expander)
    state = assign(match[1], word.likely.partition("=")[2] if match[3] else None, state, finding, expander)
    return export(match[1], state) if exported else state


def declare(words: Sequence[Word], state: State, finding: Finding, expander: Expander) -> State:
    name = words[0].text
    letters = "".join(word.text[1:] for word in words[1:] if word.known and word.text.startswith(("-", "+")))
    if set(letters) - set("-aAfFgprx" + ("n" if name == "export" else "")):
        finding.doubt(f"{name} -{letters} changes what later assignments do")
        state = state._replace(confused=f"{name} -{letters}")
    for word in words[1:]:
        if word.known and word.text.startswith(("-", "+")):
            continue
        value = word.text.partition("=")[2]
        if word.many and value.startswith("(") and word.text.partition("=")[0].isidentifier():
            word = Word(word.text.partition("=")[0])  # an array, whose words have been read already
        elif value.startswith("(") or (not word.known and (name != "export" or letters)):
            evaluate(f"a[{value}]" if word.known else "value", finding, expander)  # it may be read again, as an array
        state = assign_word(word, state, finding, expander, exported=name == "export" or "x" in letters)
    return state


def set_options(words: Sequence[Word], state: State, finding: Finding, expander: Expander) -> State:
    for before, word in itertools.pairwise(words):
        if word.known and word.text in ("--", "-"):
            break
        is_option = before is not words[0] and before.text.endswith("o")
        if word.known and (word.text == "allexport" if is_option else word.text in ("-a", "+a")):
            state = state._replace(exports_all=True)
        elif not word.known or not (word.text in _SET_OPTIONS if is_option else _SET_FLAGS.fullmatch(word.text)):
            if word.known and not is_option and not word.text.startswith(("-", "+")):
                break
            return state._replace(confused=f"set {word.text}")
    return state


def shell_options(words: Sequence[Word], state: State, finding: Finding, expander: Expander) -> State:
    texts = {word.text for word in words[1:]}
    if "extglob" in texts or not texts - {"-s", "-u", "-q", "-p"} <= _SHOPT_OPTIONS:
        return state._replace(confused="shopt")
    return state


def rename(words: Sequence[Word], state: State, finding: Finding, expander: Expander) -> State:
    """`alias`, `hash` and `enable` can give a name another meaning."""
    name = words[0].text
    for word in words[1:]:
        if not word.known or name == "enable" or "=" in word.text or re.match(r"-\w*p", word.text):
            finding.worsen(Effect.UNKNOWN, f"{name} changes what a name runs")
            return state._replace(confused=name)
    return state


def let(words: Sequence[Word], state: State, finding: Finding, expander: Expander) -> State:
    for word in words[1:]:
        evaluate(word.text if word.known else f"{word.text} value", finding, expander)
    return state


def destination(words: Sequence[Word], state: State, home: str | None) -> Word:
    """Where `cd`, `pushd` or `popd` goes."""
    name = words[0].text
    operands = [word for word in words[1:] if word.text not in ("--", "-L")]
    if not operands:
        return Word(home) if name == "cd" and home and "HOME" not in state.variables else ANYWHERE
    if len(operands) > 1 or name == "popd" or "CDPATH" in state.variables or operands[0].text[:1] in ("+", "-"):
        if operands[0].text == "-" and state.previous:
            return Word(state.previous, False, guess=state.previous)
        return ANYWHERE
    return operands[0] if operands[0].text else Word(".")


DECLARATIONS = frozenset({"export", "declare", "typeset", "local", "readonly"})
CHANGES_DIRECTORY = frozenset({"cd", "pushd", "popd"})

BUILTINS: dict[str, Callable[[Sequence[Word], State, Finding, Expander], State]] = {
    **dict.fromkeys(DECLARATIONS, declare),
    **dict.fromkeys(("alias", "hash", "enable"), rename),
    "set": set_options,
    "shopt": shell_options,
    "let": let,
}
