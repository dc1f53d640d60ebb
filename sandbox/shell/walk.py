"""`analyse`, which parses a script and lists its commands in the order that bash would run them.

The walk enters substitutions, loops, functions and whatever a wrapper such as `bash -c` runs. It carries a `ShellState`
from each command to the next, so that a command is judged in the directory and with the variables that it would have.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any

from sandbox.fs.alias import NO_ALIAS, Alias
from sandbox.model import SEVERITY, Effect
from sandbox.shell.classify import classify
from sandbox.shell.parse.expansion import Expander
from sandbox.shell.parse.prepass import parse_script
from sandbox.shell.parse.syntax import (
    MAX_COMMANDS,
    MAX_TEXT,
    Binding,
    Budget,
    Leaf,
    LeafKind,
    LiteralText,
    ParsedScript,
    RawRedirect,
    RawWord,
    SyntaxTree,
    TooBig,
    Unreadable,
)
from sandbox.shell.placement import Directories, make_command, make_redirect
from sandbox.shell.programs.launchers import (
    GitAliases,
    Guess,
    defined_git_aliases,
    expanded_git_alias,
    launched_commands,
    launches_input,
    printed_text,
    unknown_git_subcommand,
)
from sandbox.shell.programs.rows import find_row
from sandbox.shell.script import Command, CommandFacts, InnerCommand, Redirect, Script, Word
from sandbox.shell.state import (
    ANY_DIRECTORY,
    BUILTINS,
    CHANGES_DIRECTORY,
    DECLARATIONS,
    ShellState,
    assign,
    assign_word,
    cd_destination,
    export_variable,
    note_arithmetic,
)
from sandbox.text import size

FAULT = "the analysis failed"
"""`Script.problem` starts with this if the cause is a bug here, and not the script."""

MAX_CACHED_TEXT = 16 << 10

_PIECES_PER_COMMAND = 10
"""Loops and functions are walked more than once, so walking is charged too."""
_INERT_SETTINGS = re.compile(r"(?:GIT_|GH_|MAN)?PAGER=(?:cat|)|GIT_(?:SEQUENCE_)?EDITOR=(?:true|:)")
"""Variables that name a program, set to one that does nothing."""

Span = tuple[int, int]
Redirection = tuple[str, str, Word]
"""A descriptor, an operator and a target."""

_WHOLLY_EXPANDED = re.compile(r"[$`]|\S*$")
"""Matches a script that is not written out, such as `$(cat)` or the `{}` of xargs."""


def analyse(
    text: str,
    cwd: str,
    home: str,
    workspace: str | None = None,
    root: str | None = None,
    git_aliases: GitAliases = (),
    prelude: str = "",
    alias: Alias = NO_ALIAS,
) -> Script:
    """What a script does, as far as its text shows. Never raises.

    `workspace` defaults to `cwd`. It tells writes in the sandbox's own /tmp from those in a workspace below /tmp.
    `root` is what `TOP_OF_REPOSITORY` gives in `cwd`, and `git_aliases` are those of git's configuration.
    `prelude` only sets variables. Its own commands are not listed, but the script's have the state that it leaves.
    """
    run = _cached if len(text) <= MAX_CACHED_TEXT else _analyse
    return run(text, Directories(cwd, home, workspace or cwd, root, alias), git_aliases, prelude)


def _analyse(text: str, directories: Directories, git_aliases: GitAliases, prelude: str) -> Script:
    if len(text) > MAX_TEXT:
        return Script((), Effect.UNKNOWN, False, f"it is longer than {size(MAX_TEXT)}", too_big=True)
    walk = Walker(text, directories, ShellState(directories.cwd), Budget())
    walk.git_aliases = git_aliases
    problems = walk.budget.problems
    try:
        if prelude:
            walk.script(prelude)
            walk.commands.clear()
        walk.script(text)
        if walk.uncalled:
            walk.uncalled_functions()
    except TooBig as problem:
        walk.budget.excess = str(problem)
    except Exception as error:  # fail closed, also when the caller's stack is nearly full
        problems.insert(0, f"{FAULT}: {error!r}")
    if "\0" in text:
        problems.append("it holds a NUL character")
    commands = tuple(walk.commands)
    if walk.budget.excess:
        return Script(commands, Effect.UNKNOWN, False, walk.budget.excess, too_big=True)
    if problems:
        return Script(commands, Effect.UNKNOWN, False, problems[0])
    effect = max((command.effect for command in commands), key=SEVERITY.__getitem__, default=Effect.READ_ONLY)
    return Script(commands, effect, expands_elsewhere=walk.expands_elsewhere)


_cached = functools.lru_cache(maxsize=256)(_analyse)


class Walker:
    """One pass over a script. `commands` is the result, and `state` is the shell as the last command left it."""

    def __init__(self, text: str, directories: Directories, state: ShellState, budget: Budget) -> None:
        self.text = text
        self.directories = directories
        self.budget = budget
        self.expander = Expander(directories.home, self.budget)
        self.mentions_directory = "PWD" in text or "pwd" in text or directories.root is not None
        self.state = state
        self.commands: list[Command] = []
        self.parent: int | None = None
        self.span: Span = (0, len(text))
        """The position of the last command that stands in the script's own text."""
        self.after_cd: ShellState | None = None
        """If the last command was `cd`, the state given that it worked."""
        self.jobs: list[int] = []
        """The commands that this shell has put in the background and not waited for."""
        self.uncalled: dict[int, tuple[SyntaxTree, ParsedScript]] = {}
        self.running: set[str] = set()
        self.expands_elsewhere = False
        self.git_aliases: GitAliases = ()
        self.expanding: frozenset[str] = frozenset()
        """The git aliases that led here. git refuses one that leads to itself."""
        self.inputs: tuple[range, ...] = ()
        """The commands whose output or heredoc may be the input here: earlier in a pipe, or running this one."""
        self.leaf_start = 0
        """The index of the first command of the current leaf, counting its substitutions."""

    def script(self, text: str) -> None:
        body = parse_script(text, self.budget)
        self._shell(body.tree, body, keeps_state=True)

    def uncalled_functions(self) -> None:
        """A function that no command names may still be run, by a trap or by another shell."""
        while self.uncalled:
            self.state = self.state.or_else(ANY_DIRECTORY)
            self._shell(*self.uncalled.popitem()[1])

    def _shell(self, tree: SyntaxTree, body: ParsedScript, *, keeps_state: bool = False) -> None:
        """Walk a tree in a shell of its own."""
        state, jobs, self.jobs = self.state, self.jobs, []
        self._node(tree, body)
        for index in self.jobs:
            command = self.commands[index]
            if command.effect is Effect.READ_ONLY:
                reason = f"{command.program or 'it'} is left running in the background"
                command = command._replace(effect=Effect.MUTATING, reason=reason)
            self.commands[index] = command._replace(local=True, client=False, background=True)
        self.jobs = jobs
        if not keeps_state:
            self.state = state

    def _node(self, tree: SyntaxTree, body: ParsedScript) -> None:
        if isinstance(tree, int):
            self._leaf(body.leaves[tree], body)
            return
        kind, *children = tree
        nests = kind not in ("list", "chain", "pipe")
        if nests:
            self.budget.descend()
        first, inputs = len(self.commands), self.inputs
        if kind == "list":
            for child in children:
                self._node(child, body)
                if isinstance(child, int) and body.leaves[child].kind is LeafKind.REDIRECTS:
                    self.inputs = (*inputs, range(first, len(self.commands)))
        elif kind == "chain":
            self._chain(children, body)
        elif kind == "loop":
            self._loop(children, body)
        elif kind == "function":
            self._define(body.leaves[children[0]], children[1], body)
        else:
            for child in children:
                self._shell(child, body)
                self.inputs = (*inputs, range(first, len(self.commands)))
            if kind == "background":
                self.jobs += range(first, len(self.commands))
        self.inputs = inputs
        if nests:
            self.budget.depth -= 1

    def _chain(self, children: list[Any], body: ParsedScript) -> None:
        """After `cd x &&` the directory is sure, until a `||` or the end of the chain."""
        failures: frozenset[str | None] = frozenset()
        for index in range(0, len(children), 2):
            after_or = index > 0 and children[index - 1] == "||"
            if after_or and failures:
                self.state = self.state.or_else(failures)
            self.after_cd = None
            self._node(children[index], body)
            if self.after_cd and isinstance(children[index], int) and not after_or:
                failures |= self.state.other_cwds
                self.state = self.after_cd
        if failures:
            self.state = self.state.or_else(failures)

    def _loop(self, children: list[Any], body: ParsedScript) -> None:
        """If one round changes the state, the next round starts from somewhere else: walk it again."""
        before, first, jobs = self.state, len(self.commands), len(self.jobs)
        self._node(["list", *children], body)
        after = self.state
        if after != before:
            del self.commands[first:], self.jobs[jobs:]
            moved = (after.cwd, after.other_cwds) != (before.cwd, before.other_cwds)
            self.state = after._replace(cwd=before.cwd, other_cwds=ANY_DIRECTORY) if moved else after
            self._node(["list", *children], body)

    def _define(self, leaf: Leaf, tree: SyntaxTree, body: ParsedScript) -> None:
        name = self.expander.value(leaf.words[0]).text
        function = (tree, body)
        self.uncalled[id(function)] = function
        self.budget.spend(len(self.state.functions) // 16)
        self.state = self.state._replace(functions={**self.state.functions, name: function})

    def _leaf(self, leaf: Leaf, body: ParsedScript) -> None:
        self.budget.spend(len(leaf.words) // 4 + _PIECES_PER_COMMAND)
        if body.source is self.text:
            self.span = (leaf.start, leaf.end)
        span, text = self.span, body.source[leaf.start : leaf.end]
        start = len(self.commands)
        if leaf.inner:
            self._side_effects(leaf, text)
        self.span, self.leaf_start = span, start
        if self.mentions_directory:
            self.expander.known_expansions = self.directories.known_expansions(self.state)
        if leaf.assignments or leaf.kind is not LeafKind.COMMAND:
            raws = [*(raw for _, raw in leaf.assignments), *(() if leaf.kind is LeafKind.COMMAND else leaf.words)]
            self.expands_elsewhere |= any(
                not isinstance(part, LiteralText) for raw in raws if not isinstance(raw, str) for part in raw
            )
        words = self._words(leaf) if leaf.kind is LeafKind.COMMAND else ()
        redirects = [self._redirect(redirect) for redirect in leaf.redirects] if leaf.redirects else []
        if words:
            self._run(words, text, leaf.assignments, redirects)
        elif leaf.kind is not LeafKind.WORDS:
            self._without_program(leaf, text, redirects)

    def _without_program(self, leaf: Leaf, text: str, redirects: list[Redirection]) -> None:
        """Add a leaf that runs no program: an assignment, a redirect, a test or the head of a loop."""
        facts = CommandFacts()
        assignments = [(name, self.expander.value(raw).likely.partition("=")[2]) for name, raw in leaf.assignments]
        if leaf.kind is LeafKind.LOOP and leaf.words:
            values = [word.likely for raw in leaf.words[1:] for word in self._expand(raw)]
            assignments = [(self.expander.value(leaf.words[0]).text, values[0] if values else "")]
        for name, value in assignments:
            self.state = assign(name, value, self.state, facts, self.expander)
        if leaf.kind is not LeafKind.LOOP or facts.effect is not Effect.READ_ONLY:
            facts.reason = facts.reason or ("sets a variable" if assignments else "")
            self._emit((), text, "", facts, redirects, self.state)

    def _side_effects(self, leaf: Leaf, text: str) -> None:
        """Walk the substitutions in a leaf's words. Arithmetic that may do harm is listed as a command."""
        facts = CommandFacts()
        outer, span = self.state, self.span
        # A substitution in an assignment or a redirect may see the assignments before it.
        for name, _ in leaf.assignments if leaf.redirects else leaf.assignments[:-1]:
            self.state = assign(name, "1", self.state, CommandFacts(), self.expander)
        for item in leaf.inner:
            if isinstance(item, ParsedScript):
                self.budget.descend()
                self._shell(item.tree, item)
                self.budget.depth -= 1
            elif isinstance(item, Binding):
                self.state = assign(item.name, None, self.state, facts, self.expander)
                outer = assign(item.name, None, outer, facts, self.expander)
            else:
                note_arithmetic(item.text, facts, self.expander)
        self.state, self.span, self.after_cd = outer, span, None
        if not facts.certain or facts.effect is not Effect.READ_ONLY:
            self._emit((), text, "", facts, [], self.state)

    def _words(self, leaf: Leaf) -> tuple[Word, ...]:
        words: list[Word] = []
        for raw in leaf.words:
            if isinstance(raw, str):
                words.append(Word(raw))
            elif leaf.words[0] in DECLARATIONS and _is_plain_assignment(raw):
                words.append(self.expander.value(raw))
            else:
                words += self._expand(raw)
        return tuple(words)

    def _expand(self, raw: RawWord) -> list[Word]:
        try:
            return self.expander.words(raw)
        except Unreadable as problem:
            self.budget.problems.append(str(problem))
            return [self.expander.value(raw)._replace(known=False, many=True)]

    def _redirect(self, raw: RawRedirect) -> Redirection:
        words = [] if raw.operator in ("<<", "<<<") else self._expand(raw.target)
        return raw.descriptor, raw.operator, words[0] if len(words) == 1 else self.expander.value(raw.target)

    def _run(
        self,
        words: tuple[Word, ...],
        text: str,
        assignments: list[tuple[str, RawWord]],
        redirects: list[Redirection],
        *,
        in_project: bool = False,
    ) -> None:
        """Add a command that has a program, and then whatever that program runs."""
        program, facts = classify(words)
        name, state = words[0].text, self.state
        for variable, raw in assignments:
            if not (isinstance(raw, str) and _INERT_SETTINGS.fullmatch(raw)) and (variable, name) != ("IFS", "read"):
                state = export_variable(variable, state)
                state = assign(variable, "", state, facts, Expander("", self.budget))
        if in_project and not facts.wrapper:
            facts.worsen(Effect.UNKNOWN, f"the project's environment decides what {name} runs")
        function = state.functions.get(name)
        if function:
            if not find_row(name):
                facts = CommandFacts()
                facts.wrapper = True
            facts.opaque = True
            facts.doubt(f"{name} is a function, if its definition ran")
        after = self._builtin(words, facts, state)
        if facts.runs_input:
            facts.inner += [InnerCommand(word) for _, operator, word in redirects if operator in ("<<", "<<<")]
        if facts.inner and any(isinstance(inner.what, Word) and not inner.what.known for inner in facts.inner):
            facts.doubt("the script is known only at run time")
            facts.opaque = True
        after_cd = self.after_cd
        self._emit(words, text, program, facts, redirects, state)
        self._guess(facts, state)
        if facts.inner or function:
            before, self.state = self.state, state
            inputs, self.inputs = self.inputs, (*self.inputs, range(self.leaf_start, len(self.commands)))
            self._descend(facts, name, function)
            self.inputs = inputs
            after, after_cd = self.state if self.state is not state else before, None
        self.state, self.after_cd = after, after_cd

    def _guess(self, facts: CommandFacts, state: ShellState) -> None:
        """Fill in the last command's `may_run`. Each guess is walked apart, and need not be valid bash."""
        command = self.commands[-1]
        if command.program == "git":
            self.git_aliases += defined_git_aliases(command.words)
        found: list[Command] = []
        for guess, alias in self._guesses(command, facts):
            walk = Walker("", self.directories, state._replace(functions={}), self.budget)
            walk.git_aliases, walk.expanding = self.git_aliases, self.expanding | {alias}
            if not isinstance(guess, Word):  # a launcher hands its input on
                walk.commands = self._sources()
                walk.inputs, walk.leaf_start = (range(len(walk.commands)),), len(walk.commands)
            first, problems = len(walk.commands), len(self.budget.problems)
            self.budget.spend(_PIECES_PER_COMMAND + first)
            outer = CommandFacts()
            outer.inner, outer.directories = [InnerCommand(guess)], facts.directories
            walk._descend(outer, "", None)
            walk.uncalled_functions()
            del self.budget.problems[problems:]
            found += (each for inner in walk.commands[first:] for each in (inner._replace(may_run=()), *inner.may_run))
        if found:
            self.commands[-1] = command._replace(may_run=tuple(found))

    def _guesses(self, command: Command, facts: CommandFacts) -> Iterator[tuple[Guess, str]]:
        """Each with the git alias that it comes from, if any. What is walked in any case is left out."""
        shown = [inner.what for inner in facts.inner]
        yield from ((guess, "") for guess in launched_commands(command.words) if guess not in shown)
        if (alias := unknown_git_subcommand(command)) and alias not in self.expanding:
            self.budget.spend(len(self.git_aliases) // 16)
            for value in dict.fromkeys(value for name, value in self.git_aliases if name == alias):
                yield expanded_git_alias(command, value), alias
        is_unwritten = any(isinstance(s, Word) and not s.known and _WHOLLY_EXPANDED.match(s.text) for s in shown)
        if facts.runs_input or facts.may_run_input or is_unwritten or launches_input(command.program, command.words):
            sources = self._sources()
            self.budget.spend(len(sources))
            written = {script.text for script in shown if isinstance(script, Word)}
            yield from ((text, "") for each in sources for text in printed_text(each) if text.text not in written)

    def _sources(self) -> list[Command]:
        """The commands whose literal text may reach the last command, which is among them."""
        stretches = (*self.inputs, range(self.leaf_start, len(self.commands)))
        return [self.commands[index] for index in sorted(set().union(*stretches))]

    def _builtin(self, words: tuple[Word, ...], facts: CommandFacts, own: ShellState) -> ShellState:
        """The shell's state after these words. `own` has the variables that are set for them alone."""
        name, state = words[0].text, self.state
        self.after_cd = None
        for word in facts.assigned:
            state = assign_word(word, state, facts, self.expander)
        if name in CHANGES_DIRECTORY:
            moved = self.directories.moved(state, cd_destination(words, own, self.expander.home))
            self.after_cd = None if name in state.functions else moved
            return moved.or_else(state.other_cwds | {state.cwd})
        if name == "wait" and len(words) == 1:
            self.jobs.clear()
        change = BUILTINS.get(name)
        return change(words, state, facts, self.expander) if change else state

    def _descend(self, facts: CommandFacts, name: str, function: tuple[SyntaxTree, ParsedScript] | None) -> None:
        """Walk what the last command runs."""
        self.budget.descend()
        parent, self.parent = self.parent, len(self.commands) - 1
        span = self.span
        if function and name not in self.running:
            self.running.add(name)
            self.uncalled.pop(id(function), None)
            self._node(*function)
            self.running.discard(name)
        elif function:
            self.budget.problems.append(f"the function {name} calls itself")
        for inner in facts.inner:
            state, self.span = self.state, span
            for directory in (*facts.directories, *([inner.directory] if inner.directory else [])):
                self.state = self.directories.moved(self.state, directory)
            self.state = self.state.exporting(*inner.variables)
            if isinstance(inner.what, Word):
                self.budget.spend(len(inner.what.text) // 256)
                self.script(inner.what.text)
            else:
                self.budget.spend(len(inner.what) // 4)
                self._run(inner.what, " ".join(map(_spelling, inner.what)), [], [], in_project=inner.in_project)
            if not inner.same_shell:
                self.state = state
        self.parent, self.span = parent, span
        self.budget.depth -= 1

    def _emit(
        self,
        words: tuple[Word, ...],
        text: str,
        program: str,
        facts: CommandFacts,
        redirects: list[Redirection],
        state: ShellState,
    ) -> None:
        if len(self.commands) >= 2 * MAX_COMMANDS:
            raise TooBig(f"it has more than {MAX_COMMANDS:,} commands")
        self.budget.spend(len(facts.paths) * len(state.cwd or "") // 512)
        described: tuple[Redirect, ...] = ()
        if redirects:
            described = tuple([make_redirect(*redirect, facts) for redirect in redirects])
        self.commands.append(
            make_command(words, text, self.span, program, facts, described, state, self.parent, self.directories)
        )


def _is_plain_assignment(raw: RawWord) -> bool:
    """Whether `export` takes the word as an assignment, which is not split. Braces undo that."""
    first = raw[0]
    if not isinstance(first, LiteralText) or first.quoted or not first.text.partition("=")[0].isidentifier():
        return False
    return "=" in first.text and not any(
        isinstance(part, LiteralText) and not part.quoted and "{" in part.text for part in raw
    )


def _spelling(word: Word) -> str:
    """A word of an inner command, for people to read."""
    if not word.known or re.fullmatch(r"[\w@%+=:,./-]+", word.text):
        return word.text
    return "'" + word.text.replace("'", "'\\''") + "'"
