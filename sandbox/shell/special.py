"""The few programs whose arguments are a language of their own, so that a row cannot say it all."""

from __future__ import annotations

import itertools
import os.path
import re
from collections.abc import Callable, Sequence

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
_BASH_ONLY = re.compile(r"""\$['"\[]|\[\[|\(\(|&>|\{.*(?:,|\.\.)|\$\{|\b(?:function|time|select)\b|\w\+=|\w\[|\d\d>""")
_SHELL_FLAGS = re.compile(r"[-+][celuxvfCsp]*o?|--(?:login|noprofile|norc|verbose)")
_SQL_QUERY = re.compile(
    r"\s*+(?:(?:select|explain)\b(?!.*(?:writefile|edit|load_extension)\W*\().*"
    r"|pragma\s+(?:table|index|foreign_key)_\w*(?:info|list)\b[^=]*|\.(?:tables|schema|indexes|dump|headers|mode)\b[^\n]*|)",
    re.IGNORECASE | re.DOTALL,
)
_REMOTE_FILE = re.compile(r"(\w+://)?(?:[^/@:]+@)?([\w.-]+)(?(1)[:/]|:)")
_PYTHON_MODULES = frozenset({"pip", "uv", "pytest", "json.tool", "http.server", "pre_commit", "poetry", "twine"})
_HARMLESS_GIT_SETTINGS = re.compile(
    r"(?i:color\.[\w.]+|advice\.\w+|user\.(?:name|email)|core\.(?:quotepath|abbrev|autocrlf)|init\.defaultbranch"
    r"|diff\.(?:renames|renamelimit|noprefix|algorithm|context|mnemonicprefix)|log\.(?:date|decorate))=.*"
    r"|(?i:core\.pager|pager\.\w+)=(?:cat|false|)|(?i:core\.editor)=true|(?i:commit\.gpgsign|core\.fsmonitor)=false"
)


def find(words: Sequence[Word], finding: Finding) -> None:
    index = 1
    while index < len(words) and re.fullmatch(r"-[HLP]|-O\d|--", words[index].text):
        index += 1
    starts: list[Word] = []
    while index < len(words) and not re.match(r"-.|[(!]$", words[index].likely):
        starts.append(words[index])
        index += 1
    finding.paths += [("path", start) for start in starts]
    suspects = starts.copy()
    while index < len(words):
        word, value = words[index], words[index + 1 : index + 2]
        index += 1
        if not word.known:
            suspects.append(word)
        if word.likely in _FIND_RUNS:
            index = _find_runs(words, index, starts, finding)
        elif word.likely == "-delete":
            finding.paths += [("out", start) for start in starts or [Word(".")]]
        elif word.likely in _FIND_WRITES:
            finding.paths += [("out", file) for file in value]
        elif value and _FIND_VALUED.fullmatch(word.text):
            index += 1
            if value[0].many or value[0].text in _FIND_HARM or not finding.certain:
                suspects += value
            if value[0].many:  # it may vanish, and then each later value is a primary
                suspects += [later for later in words[index:] if not later.known]
    for word in suspects:
        if any(map(word.could_be, _FIND_HARM)):
            finding.doubt(f"{word.text} is known only at run time, and could be an action of find")
            finding.opaque |= (word.many and not word.glob) or any(other.text in (";", "+") for other in words)


def _find_runs(words: Sequence[Word], start: int, starts: list[Word], finding: Finding) -> int:
    elsewhere = words[start - 1].likely.endswith("dir")
    beginnings = [word.text if word.known else word.prefix for word in starts or [Word(".")]]
    prefix = os.path.commonprefix(beginnings)  # noqa: RUF071
    if any(word.text == "-files0-from" for word in words):
        prefix = ""
    sample = "./1" if elsewhere or not starts else f"{starts[0].likely}/1"
    found = Word("{}", False, "./" if elsewhere else prefix, guess=sample)
    command: list[Word] = []
    for word in words[start:]:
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
        finding.inner += (Inner(tuple(command), directory=ANYWHERE if elsewhere else None),)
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
    finding.inner = (Inner(command),)


def env(arguments: Arguments, finding: Finding) -> None:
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
    finding.inner = (Inner(command[count:], tuple(names)),) if command[count:] else ()
    finding.wrapper = bool(finding.inner)


def command(arguments: Arguments, finding: Finding) -> None:
    if arguments.has("-v"):
        finding.inner, finding.wrapper = (), False
    finding.inner = tuple(inner._replace(same_shell=True) for inner in finding.inner)


def watch(arguments: Arguments, finding: Finding) -> None:
    if arguments.command and not arguments.has("-x"):
        finding.inner = (Inner(_one_script(arguments.command)),)
        finding.doubt("watch gives its words to sh")


def evaluate(words: Sequence[Word], finding: Finding) -> None:
    finding.wrapper = True
    finding.inner = (Inner(_one_script(words[2:] if words[1:2] == (Word("--"),) else words[1:]), same_shell=True),)


def _one_script(words: Sequence[Word]) -> Word:
    return Word(" ".join(word.text for word in words), all(word.known for word in words))


def trap(words: Sequence[Word], finding: Finding) -> None:
    actions = words[2:] if words[1:2] == (Word("--"),) else words[1:]
    if actions and actions[0].known and actions[0].text.startswith("-"):
        return
    if len(actions) > 1 or (actions and not actions[0].known):
        finding.wrapper = True
        finding.inner = (Inner(actions[0], directory=ANYWHERE),)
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
        finding.inner = (Inner(operands[0]),)
        finding.paths += [("path", word) for word in operands[2:]]
        if name != "bash" and (name not in ("sh", "dash", "ash") or _BASH_ONLY.search(operands[0].text)):
            finding.doubt(f"{name} may not read this script as bash does")
            finding.opaque = True
    elif operands and "s" not in letters:
        finding.worsen(Effect.UNKNOWN, f"{name} runs a script that the command does not show")
        finding.opaque |= not operands[0].known or operands[0].text.startswith(("/dev/", "/proc/"))
        finding.paths += [("in", operands[0]), *(("path", word) for word in operands[1:])]
    else:
        finding.worsen(Effect.UNKNOWN, f"{name} runs whatever it is given as input")
        finding.opaque = finding.runs_input = True


def test(words: Sequence[Word], finding: Finding) -> None:
    """`test -v 'a[$(x)]'` runs x."""
    for word, after in itertools.pairwise([*words[1:], Word("")]):
        if word.many or (word.could_be("-v") and (not after.known or "[" in after.text)):
            finding.doubt(f"{word.text} could make test evaluate a subscript")
            if word.known and after.known:
                finding.worsen(Effect.UNKNOWN, "test -v evaluates a subscript")
                finding.opaque = True


def printf(words: Sequence[Word], finding: Finding) -> None:
    for index, word in enumerate(words[1:], 1):
        if words[index - 1].text == "-v":
            finding.assigned.append(word)
        elif not word.known:
            if word.could_be_flag or index + 1 < len(words):  # the format `%n` sets a variable too
                finding.doubt(f"{word.text} is known only at run time, and could make printf set a variable")
            return
        elif word.text.startswith("-v") and word.text != "-v":
            finding.assigned.append(rest(word, 2))
        elif word.text not in ("-v", "--"):
            if re.search(r"%[^%a-gi-km-su-y]*[tz]*n", word.text.replace("%%", "")):
                finding.assigned += words[index + 1 :]
            return


def dd(words: Sequence[Word], finding: Finding) -> None:
    for word in words[1:]:
        if word.likely.startswith(("if=", "of=")):
            finding.paths.append(("in" if word.likely[0] == "i" else "out", rest(word, 3)))
        if not word.known and "of=".startswith(word.prefix[:3]):
            finding.doubt(f"{word.text} is known only at run time, and could name a file to write")


def python(arguments: Arguments, finding: Finding) -> None:
    """Sees through `python -m pip` and the like. A file in the directory can stand in for the module."""
    words = arguments.command
    finding.inner = ()
    modules = arguments.values("-m")
    if not modules or modules[0].text not in _PYTHON_MODULES or arguments.has("-c"):
        finding.worsen(Effect.UNKNOWN, "python runs code that we cannot see into")
        finding.paths += [("path", word) for word in words if not word.text.startswith("-")]
        finding.paths += [("path", rest(word, word.text.index("=") + 1)) for word in words if "=/" in word.text]
        return
    finding.wrapper = True
    finding.inner = (Inner((Word(modules[0].text.replace("_", "-")), *words)),)
    if modules[0].text != "pytest":  # which runs the directory's code in any case
        finding.doubt("python -m prefers a module in the directory")


def tar(arguments: Arguments, finding: Finding) -> None:
    archives = arguments.values("-f")
    directories, finding.directories = finding.directories, ()
    writes = any(map(arguments.has, ("-c", "-r", "-u", "-A", "--delete")))
    finding.paths += [("out" if writes else "in", archive) for archive in archives if archive.text != "-"]
    if arguments.has("-x") and not arguments.has("-O"):
        finding.paths += [("out", directory) for directory in directories or [Word(".")]]
    else:
        finding.paths += [("path", directory) for directory in directories]
    if any(not archive.known or ":" in archive.text for archive in archives):
        finding.doubt("tar reaches an archive with a colon in its name through a remote shell")


def unzip(arguments: Arguments, finding: Finding) -> None:
    if not any("dry" in flag.traits for _, flag, _ in arguments.flags) and not arguments.has("-d"):
        finding.paths.append(("out", Word(".")))


def link(arguments: Arguments, finding: Finding) -> None:
    if len(arguments.operands) == 1 and not arguments.has("-t"):
        finding.paths.append(("out", Word(".")))


def mktemp(arguments: Arguments, finding: Finding) -> None:
    finding.doubt("mktemp writes in /tmp")
    if not any(map(arguments.has, ("-t", "-p", "--tmpdir"))):
        finding.paths += [("out", word) for word in arguments.operands]


def git_init(arguments: Arguments, finding: Finding) -> None:
    folder = arguments.operands[0] if arguments.operands else Word(".")
    finding.paths.append(("need", folder._replace(text=f"{folder.text}/.git")))


def git_clone(arguments: Arguments, finding: Finding) -> None:
    if arguments.operands:
        source, *folders = arguments.operands
        name = re.split("[/:]", source.text.rstrip("/").removesuffix("/.git"))[-1].removesuffix(".git")
        folder = folders[0] if folders else Word(name, source.known)
        finding.paths += [("need", folder), ("out", folder)]
        if source.known and source.text.startswith(("/", ".", "file://")):
            finding.network = False


def git_branches(arguments: Arguments, finding: Finding) -> None:
    """A branch that starts from a remote one records it in the configuration."""
    starts = [word.text for word in arguments.operands if word.text.startswith(("origin/", "upstream/"))]
    creates = arguments.row.name == "git branch" or arguments.has("-b") or arguments.has("-c") or arguments.has("-B")
    if starts and creates and finding.git_state and not arguments.has("--no-track"):
        finding.needs = (".git/config",)


def git_settings(arguments: Arguments, finding: Finding) -> None:
    for given, _, setting in arguments.flags:
        if given == "git -c" and setting and not (setting.known and _HARMLESS_GIT_SETTINGS.fullmatch(setting.text)):
            finding.worsen(Effect.UNKNOWN, "git -c can name a program to run")
            finding.opaque |= not setting.known or setting.text.lower().startswith("alias.")


def sqlite(arguments: Arguments, finding: Finding) -> None:
    statements = [part for word in arguments.operands[1:] for part in re.split(r";|\n(?=\.)", word.likely)]
    if not statements or not all(map(_SQL_QUERY.fullmatch, statements)):
        finding.worsen(Effect.UNKNOWN, "sqlite3 runs statements that may write")
    finding.doubt("sqlite3 only runs queries")


def remote_copy(arguments: Arguments, finding: Finding) -> None:
    for word in arguments.operands:
        if remote := _REMOTE_FILE.match(word.likely):
            finding.network = True
            finding.hosts += (remote[2].lower(),) if word.known and remote[2].lower() not in finding.hosts else ()


def package_runner(arguments: Arguments, finding: Finding) -> None:
    """`npx tool@2` has to ask the registry; `npx tool` usually finds the project's own."""
    finding.network |= any("@" in word.text[1:] for word in arguments.command[:1])


def respell(program: str, words: Sequence[Word]) -> Sequence[Word]:
    """Spell an unusual command line as getopt would have it."""
    if program == "tar" and len(words) > 1 and words[1].known and words[1].text.isalpha():
        values = list(words[2:])
        flags: list[Word] = []
        for letter in words[1].text:
            flags.append(Word("-" + letter))
            if letter in "bCfFgHIKLNTVX" and values:
                flags.append(values.pop(0))
        return [words[0], *flags, *values]
    if program == "jq":  # these take a name and a value
        pairs = ("--arg", "--argjson", "--slurpfile", "--rawfile")
        return [words[0], *(word for before, word in itertools.pairwise(words) if before.text not in pairs)]
    return words


RESPELLED = frozenset({"tar", "jq"})
SHELLS = ("bash", "sh", "dash", "ash", "zsh", "ksh", "mksh", "fish")

READERS: dict[str, Callable[[Sequence[Word], Finding], None]] = {
    "find": find,
    "eval": evaluate,
    "trap": trap,
    "test": test,
    "[": test,
    "printf": printf,
    "dd": dd,
    **dict.fromkeys(SHELLS, shell),
}
"""Programs whose words are read here instead of by a row."""

REFINERS: dict[str, Callable[[Arguments, Finding], None]] = {
    "xargs": xargs,
    "env": env,
    "command": command,
    "builtin": command,
    "watch": watch,
    "tar": tar,
    "unzip": unzip,
    "rsync": remote_copy,
    "scp": remote_copy,
    "sqlite3": sqlite,
    "ln": link,
    "mktemp": mktemp,
    "git init": git_init,
    "git clone": git_clone,
    **dict.fromkeys(("git branch", "git checkout", "git switch", "git worktree add"), git_branches),
    **dict.fromkeys(("python", "pypy"), python),
    **dict.fromkeys(("npx", "bunx", "npm exec", "bun x"), package_runner),
}
"""Programs whose row is read first."""
