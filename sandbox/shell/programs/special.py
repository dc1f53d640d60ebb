"""Code for the few programs that a row cannot describe, such as `find`, `xargs`, `tar` and the shells.

Each function is named after its program, and adds what it finds to the command's `CommandFacts`. The three tables at
the end say when each is called.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence

from sandbox.model import Effect
from sandbox.shell.parse.expansion import PIPE_PREFIX
from sandbox.shell.programs.arguments import ParsedArguments, word_from
from sandbox.shell.programs.rows import find_row
from sandbox.shell.script import UNKNOWN_DIRECTORY, CommandFacts, InnerCommand, Word
from sandbox.shell.state import is_steering_variable

_FIND_RUNS = ("-exec", "-execdir", "-ok", "-okdir")
_FIND_WRITES = ("-fprint", "-fprint0", "-fprintf", "-fls")
_FIND_HARM = (*_FIND_RUNS, *_FIND_WRITES, "-delete")
_FIND_VALUED = re.compile(
    r"-(?:i?(?:name|path|regex|wholename|lname)|[acm](?:min|time)|[ac]?newer\w*|x?type|m(?:ax|in)depth|size|perm|user"
    r"|group|[ug]id|inum|links|fstype|samefile|used|printf|regextype|context|files0-from|D)"
)
_BASH_ONLY = re.compile(r"""\$['"\[]|\[\[|\(\(|&>|\{[^\s}]|\b(?:function|time|select)\b|\w\+=|\w\[|\d\d>""")
_SHELL_FLAGS = re.compile(r"[-+][celuxvfCsp]*o?|--(?:login|noprofile|norc|verbose)")
_PYTHON_MODULES = {
    **{name: name for name in ("pip", "uv", "pytest", "json.tool", "http.server", "poetry", "twine")},
    "pre_commit": "pre-commit",
    "build": "pyproject-build",
}
"""The modules that `python -m` is seen through to, each with the name of its row."""

_SQL_QUERY = re.compile(
    r"\s*+(?:(?:select|explain|with\b(?!.*\b(?:insert|update|delete|replace)\b))\b"
    r"(?!.*(?:writefile|edit|load_extension)\W*\().*"
    r"|pragma\s+(?:table|index|foreign_key)_\w*(?:info|list)\b[^=]*|\.(?:tables|schema|indexes|dump|headers|mode)\b[^\n]*|)",
    re.IGNORECASE | re.DOTALL,
)
_SHELL_SYNTAX = re.compile(r"[$`;&|<>\n]")
_NPM_FLAG = re.compile(r"-+(?:config\.)?([a-z-]{3,})(=.*)?", re.DOTALL)
_REMOTE_FILE = re.compile(r"(\w+://)?(?:[^/@:]+@)?([\w.-]+)(?(1)[:/]|:)")

_HARMLESS_GIT_SETTINGS = re.compile(
    r"(?i:color\.[\w.]+|advice\.\w+|user\.(?:name|email)|core\.(?:quotepath|abbrev|autocrlf)|init\.defaultbranch"
    r"|diff\.(?:renames|renamelimit|noprefix|algorithm|context|mnemonicprefix)|log\.(?:date|decorate))=.*"
    r"|(?i:safe\.directory|http\.postbuffer|pull\.(?:rebase|ff)|merge\.(?:ff|conflictstyle)|rebase\.auto\w+)=.*"
    r"|(?i:core\.pager|pager\.\w+)=(?:cat|false|)|(?i:core\.editor)=true|(?i:commit\.gpgsign|core\.fsmonitor)=false"
)


# Programs that run a command or a script from their arguments


def find(words: Sequence[Word], facts: CommandFacts) -> None:
    index = 1
    while index < len(words) and re.fullmatch(r"-[HLP]|-O\d|--", words[index].text):
        index += 1
    starts: list[Word] = []
    while index < len(words) and not re.match(r"-.|[(!]$", words[index].likely):
        starts.append(words[index])
        index += 1
    facts.paths += [("path", start) for start in starts]
    texts = {word.text for word in words}
    beginnings = [word.text if word.known else word.prefix for word in starts or [Word(".")]]
    shared = itertools.takewhile(lambda letters: len(set(letters)) == 1, zip(*beginnings, strict=False))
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
            index = _find_runs(words, index, found, facts)
        elif word.likely == "-delete":
            deletes = True
        elif word.likely in _FIND_WRITES:
            facts.redirect(f"find {word.likely}", value[0] if value else Word(""))
        elif value and _FIND_VALUED.fullmatch(word.text):
            index += 1
            shifted |= value[0].many
            if shifted or value[0].text in _FIND_HARM:
                suspects += value
    if deletes:
        facts.escapes.append("find -delete removes files")
        facts.paths += [("out", start) for start in starts or [Word(".")]]
    for word in suspects:
        if any(map(word.could_be, _FIND_HARM)):
            facts.doubt(f"{word.text} is known only at run time, and could be an action of find")
            facts.opaque |= (word.many and not word.glob) or ";" in texts or "+" in texts


def _find_runs(words: Sequence[Word], start: int, found: Word, facts: CommandFacts) -> int:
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
            facts.doubt(f"{word.text} is known only at run time, and could end the command that find runs")
            facts.opaque = True
        command.append(_with_placeholder(word, "{}", found))
    if command:
        facts.inner.append(InnerCommand(tuple(command), directory=UNKNOWN_DIRECTORY if elsewhere else None))
    return start + len(command) + 1


def _with_placeholder(word: Word, mark: str, value: Word) -> Word:
    """The word once `value` has been put in the place of each `mark`."""
    if not word.known:
        return word._replace(prefix="", suffix="", glob=False)
    if mark not in word.text:
        return word
    prefix = word.text.partition(mark)[0] + value.prefix
    return Word(word.text, False, prefix, word.text.rpartition(mark)[2], guess=word.text.replace(mark, value.guess))


def xargs(arguments: ParsedArguments, facts: CommandFacts) -> None:
    marks = [mark or Word("{}") for _, flag, mark in arguments.flags if flag.spellings[0] in ("-I", "-i")]
    command = arguments.command
    if not command:
        return
    if len(marks) > 1 or not all(mark.known and mark.text for mark in marks):
        facts.opaque = True
        facts.doubt("what xargs replaces is known only at run time")
    elif marks:
        command = tuple(_with_placeholder(word, marks[-1].text, Word("", False, guess="1")) for word in command)
    if not marks or any(map(arguments.has, ("-L", "-l", "-n"))):  # these can cancel -I
        command += (Word("<input>", False, many=True, guess="1"),)
    facts.inner = [InnerCommand(command)]


def fd(arguments: ParsedArguments, facts: CommandFacts) -> None:
    if arguments.command:
        facts.inner = [InnerCommand((*arguments.command, Word("<found>", False, many=True, guess="1")))]


def flock(arguments: ParsedArguments, facts: CommandFacts) -> None:
    """Its `-c` follows the lock, where the command would stand."""
    command = arguments.command
    if len(command) > 1 and command[0].text in ("-c", "--command"):
        facts.inner = [InnerCommand(command[1])]


def env(arguments: ParsedArguments, facts: CommandFacts) -> None:
    if arguments.has("-S"):  # it splits that text by rules of its own, and adds the remaining words
        facts.opaque = True
        facts.inner = [InnerCommand(_one_script([*arguments.values("-S"), *arguments.command]))]
        return
    command = arguments.command
    names = [word.text for word in arguments.values("-u")]
    if arguments.has("-i") or command[:1] == (Word("-"),):
        names.append("HOME")  # and so no settings; PATH falls back to the system's folders
    if command[:1] == (Word("-"),):
        command = command[1:]
    count = 0
    for word in command:
        name, equals, _ = word.text.partition("=")
        if not equals or not (word.known or name.isidentifier()):
            break
        if not word.known and (word.many or "=" not in word.prefix):
            facts.opaque = True
            facts.doubt(f"{word.text} is known only at run time, and could hold a command")
        names.append(name)
        count += 1
    facts.inner = [InnerCommand(command[count:], tuple(names))] if command[count:] else []
    facts.wrapper &= bool(facts.inner)


def command(arguments: ParsedArguments, facts: CommandFacts) -> None:
    if arguments.has("-v"):
        facts.inner, facts.wrapper = [], False
    facts.inner = [inner._replace(same_shell=True) for inner in facts.inner]


def watch(arguments: ParsedArguments, facts: CommandFacts) -> None:
    if arguments.command and not arguments.has("-x"):
        facts.inner = [InnerCommand(_one_script(arguments.command))]
        facts.doubt("watch gives its words to sh")


def eval_(words: Sequence[Word], facts: CommandFacts) -> None:
    facts.wrapper = True
    facts.inner = [InnerCommand(_one_script(words[2:] if words[1:2] == (Word("--"),) else words[1:]), same_shell=True)]


def _one_script(words: Sequence[Word]) -> Word:
    return Word(" ".join(word.text for word in words), all(word.known for word in words))


def trap(words: Sequence[Word], facts: CommandFacts) -> None:
    actions = words[2:] if words[1:2] == (Word("--"),) else words[1:]
    if actions and actions[0].known and actions[0].text.startswith("-"):
        return
    if len(actions) > 1 or (actions and not actions[0].known):
        facts.wrapper = True
        facts.inner = [InnerCommand(actions[0], directory=UNKNOWN_DIRECTORY)]
        facts.doubt("a trap runs later, when names may mean something else")


def shell(words: Sequence[Word], facts: CommandFacts) -> None:
    name = words[0].text.rpartition("/")[2]
    index, letters = 1, ""
    while index < len(words) and words[index].known and words[index].text.startswith(("-", "+")):
        flag = words[index].text
        index += 1
        if flag in ("--", "-"):
            break
        letters += "" if flag.startswith("--") else flag[1:]
        option = words[index].text if flag[-1] in "oO" and flag[1] != "-" and index < len(words) else ""
        if option:
            index += 1
        plain = _SHELL_FLAGS.fullmatch(flag) and option in ("", "pipefail", "errexit", "nounset", "xtrace")
        if not plain and flag != "-n":
            facts.worsen(Effect.UNKNOWN, f"{name} {flag} changes how the script is read")
            facts.opaque = True
    operands = words[index:]
    if words[1:2] == (Word("-n"),) and index == 2 and not any(word.could_be_flag for word in operands):
        facts.paths += [("in", word) for word in operands[:1]]
        facts.doubt(f"{name} -n only checks syntax")
    elif "c" in letters and operands:
        facts.wrapper = True
        facts.inner = [InnerCommand(operands[0])]
        facts.paths += [("path", word) for word in operands[2:]]
        if name != "bash" and (name not in ("sh", "dash", "ash") or _BASH_ONLY.search(operands[0].text)):
            facts.doubt(f"{name} may not read this script as bash does")
            facts.opaque = True
    elif operands and "s" not in letters:
        facts.worsen(Effect.UNKNOWN, f"{name} runs a script that the command does not show")
        facts.may_run_input = not operands[0].known or operands[0].text.startswith(("/dev/", "/proc/"))
        facts.opaque |= facts.may_run_input
        facts.paths += [("in", operands[0]), *(("path", word) for word in operands[1:])]
    else:
        facts.worsen(Effect.UNKNOWN, f"{name} runs whatever it is given as input")
        facts.opaque = facts.runs_input = True


def python(arguments: ParsedArguments, facts: CommandFacts) -> None:
    """Sees through `python -m pip` and the like. A file in the directory can stand in for the module."""
    words = arguments.command
    facts.inner = []
    modules = arguments.values("-m")
    if arguments.has("-V") and not (words or modules or arguments.has("-c")):
        facts.doubt("python should only describe itself")
        return
    if not modules or modules[0].text not in _PYTHON_MODULES or arguments.has("-c"):
        facts.worsen(Effect.UNKNOWN, "python runs code that we cannot see into")
        facts.paths += [("path", word) for word in words if not word.text.startswith("-")]
        facts.paths += [("path", word_from(word, word.text.index("=") + 1)) for word in words if "=/" in word.text]
        return
    facts.wrapper = True
    facts.inner = [InnerCommand((Word(_PYTHON_MODULES[modules[0].text]), *words))]
    if modules[0].text != "pytest":  # which runs the directory's code in any case
        facts.doubt("python -m prefers a module in the directory")


def package_runner(arguments: ParsedArguments, facts: CommandFacts) -> None:
    """`npx tool@2` has to ask the registry; `npx tool` usually finds the project's own."""
    facts.network |= any("@" in word.text[1:] for word in arguments.command[:1])


# Programs whose operands are a language of their own


def test(words: Sequence[Word], facts: CommandFacts) -> None:
    """`test -v 'a[$(x)]'` runs x."""
    for word, after in itertools.pairwise([*words[1:], Word("")]):
        if word.many or (word.could_be("-v") and (not after.known or "[" in after.text)):
            facts.doubt(f"{word.text} could make test evaluate a subscript")
            if word.known and after.known:
                facts.worsen(Effect.UNKNOWN, "test -v evaluates a subscript")
                facts.opaque = True


def printf(words: Sequence[Word], facts: CommandFacts) -> None:
    for index, word in enumerate(words[1:], 1):
        if words[index - 1].text == "-v":
            facts.assigned.append(word)
        elif not word.known:
            if word.could_be_flag or index + 1 < len(words):  # the format `%n` sets a variable too
                facts.doubt(f"{word.text} is known only at run time, and could make printf set a variable")
            return
        elif word.text.startswith("-v") and word.text != "-v":
            facts.assigned.append(word_from(word, 2))
        elif word.text not in ("-v", "--"):
            if re.search(r"%[^%a-zA-Z]*+[hlLjzt]*+n", word.text.replace("%%", "")):
                facts.assigned += words[index + 1 :]
            return


def dd(words: Sequence[Word], facts: CommandFacts) -> None:
    for word in words[1:]:
        if word.likely.startswith(("if=", "of=")):
            facts.paths.append(("in" if word.likely[0] == "i" else "out", word_from(word, 3)))
        if not word.known and "of=".startswith(word.prefix[:3]):
            facts.doubt(f"{word.text} is known only at run time, and could name a file to write")


def tar(arguments: ParsedArguments, facts: CommandFacts) -> None:
    archives = arguments.values("-f")
    directories, facts.directories = facts.directories, []
    writes = any(map(arguments.has, ("-c", "-r", "-u", "-A", "--delete")))
    facts.paths += [("out" if writes else "in", archive) for archive in archives if archive.text != "-"]
    if arguments.has("-x") and not arguments.has("-O"):
        facts.paths += [("out", directory) for directory in directories or [Word(".")]]
    else:
        facts.paths += [("path", directory) for directory in directories]
    if any(not archive.known or ":" in archive.text for archive in archives):
        facts.doubt("tar reaches an archive with a colon in its name through a remote shell")
    if any(archive.known and _REMOTE_FILE.match(archive.text) for archive in archives):
        facts.connect("tar")


def make(arguments: ParsedArguments, facts: CommandFacts) -> None:
    """`make CC=x` picks a program, and a recipe hands `make T='; x'` to the shell."""
    if any(
        word.likely == "-" or word.likely.startswith("/dev/") or word.prefix == PIPE_PREFIX
        for word in arguments.values("-f")
    ):
        facts.escape("make -f takes its recipes from the command line")
    for word in arguments.operands:
        name, equals, value = word.text.partition("=")
        if equals and (not name.isidentifier() or is_steering_variable(name) or _SHELL_SYNTAX.search(value)):
            facts.escape(f"make {name}= can name a program to run")


def date(arguments: ParsedArguments, facts: CommandFacts) -> None:
    if any(re.fullmatch(r"\d{8,12}(?:\.\d\d)?", word.text) for word in arguments.operands) and not arguments.has("-j"):
        facts.worsen(Effect.MUTATING, "date sets the clock")


def sysctl(arguments: ParsedArguments, facts: CommandFacts) -> None:
    if any("=" in word.text for word in arguments.operands):
        facts.worsen(Effect.MUTATING, "sysctl changes a setting")


def unzip(arguments: ParsedArguments, facts: CommandFacts) -> None:
    if not any("dry" in flag.traits for _, flag, _ in arguments.flags) and not arguments.has("-d"):
        facts.paths.append(("out", Word(".")))


def link(arguments: ParsedArguments, facts: CommandFacts) -> None:
    if len(arguments.operands) == 1 and not arguments.has("-t"):
        facts.paths.append(("out", Word(".")))


def mktemp(arguments: ParsedArguments, facts: CommandFacts) -> None:
    facts.doubt("mktemp writes in /tmp")
    if not any(map(arguments.has, ("-t", "-p", "--tmpdir"))):
        facts.paths += [("out", word) for word in arguments.operands]


def sqlite(arguments: ParsedArguments, facts: CommandFacts) -> None:
    statements = [part for word in arguments.operands[1:] for part in re.split(r";|\n(?=\.)", word.likely)]
    if not statements or not all(map(_SQL_QUERY.fullmatch, statements)):
        facts.worsen(Effect.UNKNOWN, "sqlite3 runs statements that may write")
    facts.doubt("sqlite3 only runs queries")


def remote_copy(arguments: ParsedArguments, facts: CommandFacts) -> None:
    for word in arguments.operands:
        if remote := _REMOTE_FILE.match(word.likely):
            facts.connect(arguments.row.name)
            if word.known:
                facts.hosts.append(remote[2].lower())


def respell_tar(words: Sequence[Word]) -> Sequence[Word]:
    """`tar czf a b` is `tar -c -z -f a b`."""
    if len(words) > 1 and words[1].known and words[1].text.isalpha():
        values = iter(words[2:])
        flags: list[Word] = []
        for letter in words[1].text:
            flags.append(Word("-" + letter))
            if letter in "bCfFgHIKLNTVX":
                flags += itertools.islice(values, 1)
        return [words[0], *flags, *values]
    return words


def respell_npm(words: Sequence[Word]) -> Sequence[Word]:
    """A long flag may have any number of dashes: `-script-shell`. pnpm also takes `--config.script-shell`."""
    row = find_row("npm")
    spelled = list(words)
    for index, word in enumerate(words):
        flag = _NPM_FLAG.fullmatch(word.text) if word.known else None
        if row and flag and any(spelling.startswith("--" + flag[1]) for spelling in row.flags):
            spelled[index] = Word("--" + word.text[flag.start(1) :])
    return spelled


def respell_cargo(words: Sequence[Word]) -> Sequence[Word]:
    """In `cargo +nightly publish`, the toolchain is no subcommand."""
    if len(words) > 1 and words[1].known and words[1].text.startswith("+"):
        return [words[0], Word("--toolchain=" + words[1].text[1:]), *words[2:]]
    return words


def respell_jq(words: Sequence[Word]) -> Sequence[Word]:
    """Some flags take a name and a value. Drop the name."""
    pairs = ("--arg", "--argjson", "--slurpfile", "--rawfile")
    return [words[0], *(word for before, word in itertools.pairwise(words) if before.text not in pairs)]


# git, where what it needs depends on the value of an argument


def git_init(arguments: ParsedArguments, facts: CommandFacts) -> None:
    folder = arguments.operands[0] if arguments.operands else Word(".")
    facts.paths.append(("need", folder._replace(text=f"{folder.text}/.git")))


def git_clone(arguments: ParsedArguments, facts: CommandFacts) -> None:
    if arguments.operands:
        source, *folders = arguments.operands
        name = re.split("[/:]", source.text.rstrip("/").removesuffix("/.git"))[-1].removesuffix(".git")
        folder = folders[0] if folders else Word(name, source.known)
        facts.paths += [("need", folder), ("out", folder)]
        if source.known and source.text.startswith(("/", ".", "file://")):
            facts.network, facts.reason = False, "git clone makes a repository"


def git_foreach(arguments: ParsedArguments, facts: CommandFacts) -> None:
    """One word is a script for sh, several are a command. Either runs in each submodule."""
    command = arguments.command
    facts.inner = (
        [InnerCommand(command[0] if len(command) == 1 else command, directory=UNKNOWN_DIRECTORY)] if command else []
    )


def git_branches(arguments: ParsedArguments, facts: CommandFacts) -> None:
    """A branch that starts from a remote one records it in the configuration."""
    starts = [word.text for word in arguments.operands if word.text.startswith(("origin/", "upstream/"))]
    creates = arguments.row.name == "git branch" or arguments.has("-b") or arguments.has("-c") or arguments.has("-B")
    if starts and creates and facts.git_state and not arguments.has("--no-track"):
        facts.needs = [".git/config"]


def git_checkouts(arguments: ParsedArguments, facts: CommandFacts) -> None:
    """A worktree or a submodule comes and goes whole, with its `.git` file and its own .vscode."""
    git_branches(arguments, facts)
    folders = arguments.operands[:1] if arguments.row.name == "git worktree add" else arguments.operands
    facts.paths += [("need", folder) for folder in folders]


def git_settings(arguments: ParsedArguments, facts: CommandFacts) -> None:
    for given, _, setting in arguments.flags:
        if given == "git -c" and setting and not (setting.known and _HARMLESS_GIT_SETTINGS.fullmatch(setting.text)):
            facts.escape(f"git -c {setting.text.partition('=')[0]} can name a program to run")
            facts.opaque |= not setting.known or setting.text.lower().startswith("alias.")


# Which function serves which program


SHELLS = ("bash", "sh", "dash", "ash", "zsh", "ksh", "mksh", "fish")

READERS: dict[str, Callable[[Sequence[Word], CommandFacts], None]] = {
    "find": find,
    "eval": eval_,
    "trap": trap,
    "test": test,
    "[": test,
    "printf": printf,
    "dd": dd,
    **dict.fromkeys(SHELLS, shell),
}
"""Programs whose words are read here instead of by a row."""

REFINERS: dict[str, Callable[[ParsedArguments, CommandFacts], None]] = {
    "xargs": xargs,
    "flock": flock,
    "command": command,
    "builtin": command,
    "watch": watch,
    "tar": tar,
    "date": date,
    "sysctl": sysctl,
    "unzip": unzip,
    "rsync": remote_copy,
    "scp": remote_copy,
    "sqlite3": sqlite,
    "ln": link,
    "mktemp": mktemp,
    "git init": git_init,
    "git submodule foreach": git_foreach,
    "git clone": git_clone,
    "gh repo clone": git_clone,
    **dict.fromkeys(("git branch", "git checkout", "git switch"), git_branches),
    **dict.fromkeys(("git worktree add", "git worktree remove", "git submodule deinit"), git_checkouts),
    **dict.fromkeys(("env", "cross-env"), env),
    **dict.fromkeys(("fd", "fdfind"), fd),
    **dict.fromkeys(("make", "gmake"), make),
    **dict.fromkeys(("python", "pypy"), python),
    **dict.fromkeys(("npx", "bunx", "npm exec", "npm x", "bun x"), package_runner),
}
"""Programs whose row is read first."""

RESPELLERS = {
    "tar": respell_tar,
    "jq": respell_jq,
    "cargo": respell_cargo,
    **dict.fromkeys(("npm", "pnpm"), respell_npm),
}
"""Programs whose words are first spelled as getopt would have them."""
