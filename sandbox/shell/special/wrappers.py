"""Programs that run a command or a script given among their arguments."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import takewhile

from sandbox.model import Effect
from sandbox.shell.arguments import Arguments, rest
from sandbox.shell.finding import ANYWHERE, Finding, Inner
from sandbox.shell.script import Word

_FIND_RUNS = ("-exec", "-execdir", "-ok", "-okdir")
_FIND_WRITES = ("-fprint", "-fprint0", "-fprintf", "-fls")
_FIND_HARM = (*_FIND_RUNS, *_FIND_WRITES, "-delete")
_FIND_VALUED = re.compile(
    r"-(?:i?(?:name|path|regex|wholename|lname)|[acm](?:min|time)|[ac]?newer\w*|x?type|m(?:ax|in)depth|size|perm|user"
    r"|group|[ug]id|inum|links|fstype|samefile|used|printf|regextype|context|files0-from|D)"
)
_BASH_ONLY = re.compile(r"""\$['"\[]|\[\[|\(\(|&>|\{[^\s}]|\b(?:function|time|select)\b|\w\+=|\w\[|\d\d>""")
_SHELL_FLAGS = re.compile(r"[-+][celuxvfCsp]*o?|--(?:login|noprofile|norc|verbose)")
_PYTHON_MODULES = frozenset({"pip", "uv", "pytest", "json.tool", "http.server", "pre_commit", "poetry", "twine"})


def find(words: Sequence[Word], finding: Finding) -> None:
    index = 1
    while index < len(words) and re.fullmatch(r"-[HLP]|-O\d|--", words[index].text):
        index += 1
    starts: list[Word] = []
    while index < len(words) and not re.match(r"-.|[(!]$", words[index].likely):
        starts.append(words[index])
        index += 1
    finding.paths += [("path", start) for start in starts]
    texts = {word.text for word in words}
    beginnings = [word.text if word.known else word.prefix for word in starts or [Word(".")]]
    shared = takewhile(lambda letters: len(set(letters)) == 1, zip(*beginnings, strict=False))
    prefix = "" if "-files0-from" in texts else "".join(letters[0] for letters in shared)
    found = Word("{}", False, prefix, guess=f"{starts[0].likely if starts else '.'}/1")
    suspects = starts.copy()
    deletes = False
    shifted = False  # after a value that may vanish or multiply, any value may be a primary
    while index < len(words):
        word, value = words[index], words[index + 1 : index + 2]
        index += 1
        if not word.known:
            suspects.append(word)
        if word.likely in _FIND_RUNS:
            index = _find_runs(words, index, found, finding)
        elif word.likely == "-delete":
            deletes = True
        elif word.likely in _FIND_WRITES:
            finding.redirect(f"find {word.likely}", value[0] if value else Word(""))
        elif value and _FIND_VALUED.fullmatch(word.text):
            index += 1
            shifted |= value[0].many
            if shifted or value[0].text in _FIND_HARM:
                suspects += value
    if deletes:
        finding.escapes.append("find -delete removes files")
        finding.paths += [("out", start) for start in starts or [Word(".")]]
    for word in suspects:
        if any(map(word.could_be, _FIND_HARM)):
            finding.doubt(f"{word.text} is known only at run time, and could be an action of find")
            finding.opaque |= (word.many and not word.glob) or ";" in texts or "+" in texts


def _find_runs(words: Sequence[Word], start: int, found: Word, finding: Finding) -> int:
    elsewhere = words[start - 1].likely.endswith("dir")
    found = Word("{}", False, "./", guess="./1") if elsewhere else found
    command: list[Word] = []
    for word in map(words.__getitem__, range(start, len(words))):
        if word.known and word.text == ";":
            break
        if word.known and word.text == "+" and command and command[-1].text == "{}":
            command[-1] = command[-1]._replace(many=True)
            break
        if not word.known and (word.could_be(";") or word.could_be("+")):
            finding.doubt(f"{word.text} is known only at run time, and could end the command that find runs")
            finding.opaque = True
        command.append(_with_placeholder(word, "{}", found))
    if command:
        finding.inner.append(Inner(tuple(command), directory=ANYWHERE if elsewhere else None))
    return start + len(command) + 1


def _with_placeholder(word: Word, mark: str, value: Word) -> Word:
    """The word once `value` has been put in the place of each `mark`."""
    if not word.known:
        return word._replace(prefix="", suffix="", glob=False)
    if mark not in word.text:
        return word
    prefix = word.text.partition(mark)[0] + value.prefix
    return Word(word.text, False, prefix, word.text.rpartition(mark)[2], guess=word.text.replace(mark, value.guess))


def xargs(arguments: Arguments, finding: Finding) -> None:
    marks = [mark or Word("{}") for _, flag, mark in arguments.flags if flag.spellings[0] in ("-I", "-i")]
    command = arguments.command
    if not command:
        return
    if len(marks) > 1 or not all(mark.known and mark.text for mark in marks):
        finding.opaque = True
        finding.doubt("what xargs replaces is known only at run time")
    elif marks:
        command = tuple(_with_placeholder(word, marks[-1].text, Word("", False, guess="1")) for word in command)
    if not marks or any(map(arguments.has, ("-L", "-l", "-n"))):  # these can cancel -I
        command += (Word("<input>", False, many=True, guess="1"),)
    finding.inner = [Inner(command)]


def fd(arguments: Arguments, finding: Finding) -> None:
    if arguments.command:
        finding.inner = [Inner((*arguments.command, Word("<found>", False, many=True, guess="1")))]


def flock(arguments: Arguments, finding: Finding) -> None:
    """Its `-c` follows the lock, where the command would stand."""
    command = arguments.command
    if len(command) > 1 and command[0].text in ("-c", "--command"):
        finding.inner = [Inner(command[1])]


def env(arguments: Arguments, finding: Finding) -> None:
    if arguments.has("-S"):  # it splits that text by rules of its own, and adds the remaining words
        finding.opaque = True
        finding.inner = [Inner(_one_script([*arguments.values("-S"), *arguments.command]))]
        return
    command = arguments.command
    names = [word.text for word in arguments.values("-u")]
    if arguments.has("-i") or command[:1] == (Word("-"),):
        names.append("HOME")  # and so no settings; PATH falls back to the system's folders
        command = command[command[:1] == (Word("-"),) :]
    count = 0
    for word in command:
        name, equals, _ = word.text.partition("=")
        if not equals or not (word.known or name.isidentifier()):
            break
        if not word.known and (word.many or "=" not in word.prefix):
            finding.opaque = True
            finding.doubt(f"{word.text} is known only at run time, and could hold a command")
        names.append(name)
        count += 1
    finding.inner = [Inner(command[count:], tuple(names))] if command[count:] else []
    finding.wrapper &= bool(finding.inner)


def command(arguments: Arguments, finding: Finding) -> None:
    if arguments.has("-v"):
        finding.inner, finding.wrapper = [], False
    finding.inner = [inner._replace(same_shell=True) for inner in finding.inner]


def watch(arguments: Arguments, finding: Finding) -> None:
    if arguments.command and not arguments.has("-x"):
        finding.inner = [Inner(_one_script(arguments.command))]
        finding.doubt("watch gives its words to sh")


def evaluate(words: Sequence[Word], finding: Finding) -> None:
    finding.wrapper = True
    finding.inner = [Inner(_one_script(words[2:] if words[1:2] == (Word("--"),) else words[1:]), same_shell=True)]


def _one_script(words: Sequence[Word]) -> Word:
    return Word(" ".join(word.text for word in words), all(word.known for word in words))


def trap(words: Sequence[Word], finding: Finding) -> None:
    actions = words[2:] if words[1:2] == (Word("--"),) else words[1:]
    if actions and actions[0].known and actions[0].text.startswith("-"):
        return
    if len(actions) > 1 or (actions and not actions[0].known):
        finding.wrapper = True
        finding.inner = [Inner(actions[0], directory=ANYWHERE)]
        finding.doubt("a trap runs later, when names may mean something else")


def shell(words: Sequence[Word], finding: Finding) -> None:
    name = words[0].text.rpartition("/")[2]
    index, letters = 1, ""
    while index < len(words) and words[index].known and words[index].text.startswith(("-", "+")):
        flag = words[index].text
        index += 1
        if flag in ("--", "-"):
            break
        letters += "" if flag.startswith("--") else flag[1:]
        option = words[index].text if flag[-1] in "oO" and flag[1] != "-" and index < len(words) else ""
        index += bool(option)
        plain = _SHELL_FLAGS.fullmatch(flag) and option in ("", "pipefail", "errexit", "nounset", "xtrace")
        if not plain and flag != "-n":
            finding.worsen(Effect.UNKNOWN, f"{name} {flag} changes how the script is read")
            finding.opaque = True
    operands = words[index:]
    if words[1:2] == (Word("-n"),) and index == 2 and not any(word.could_be_flag for word in operands):
        finding.paths += [("in", word) for word in operands[:1]]
        finding.doubt(f"{name} -n only checks syntax")
    elif "c" in letters and operands:
        finding.wrapper = True
        finding.inner = [Inner(operands[0])]
        finding.paths += [("path", word) for word in operands[2:]]
        if name != "bash" and (name not in ("sh", "dash", "ash") or _BASH_ONLY.search(operands[0].text)):
            finding.doubt(f"{name} may not read this script as bash does")
            finding.opaque = True
    elif operands and "s" not in letters:
        finding.worsen(Effect.UNKNOWN, f"{name} runs a script that the command does not show")
        finding.may_run_input = not operands[0].known or operands[0].text.startswith(("/dev/", "/proc/"))
        finding.opaque |= finding.may_run_input
        finding.paths += [("in", operands[0]), *(("path", word) for word in operands[1:])]
    else:
        finding.worsen(Effect.UNKNOWN, f"{name} runs whatever it is given as input")
        finding.opaque = finding.runs_input = True


def python(arguments: Arguments, finding: Finding) -> None:
    """Sees through `python -m pip` and the like. A file in the directory can stand in for the module."""
    words = arguments.command
    finding.inner = []
    modules = arguments.values("-m")
    if arguments.has("-V") and not (words or modules or arguments.has("-c")):
        finding.doubt("python should only describe itself")
        return
    if not modules or modules[0].text not in _PYTHON_MODULES or arguments.has("-c"):
        finding.worsen(Effect.UNKNOWN, "python runs code that we cannot see into")
        finding.paths += [("path", word) for word in words if not word.text.startswith("-")]
        finding.paths += [("path", rest(word, word.text.index("=") + 1)) for word in words if "=/" in word.text]
        return
    finding.wrapper = True
    finding.inner = [Inner((Word(modules[0].text.replace("_", "-")), *words))]
    if modules[0].text != "pytest":  # which runs the directory's code in any case
        finding.doubt("python -m prefers a module in the directory")


def package_runner(arguments: Arguments, finding: Finding) -> None:
    """`npx tool@2` has to ask the registry; `npx tool` usually finds the project's own."""
    finding.network |= any("@" in word.text[1:] for word in arguments.command[:1])
