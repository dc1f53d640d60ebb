"""Walks a script's tree in the order that bash would run it, and lists its commands."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from sandbox.model import Effect
from sandbox.shell import builtins, indirect, placing, prepass, rows
from sandbox.shell.classify import classify
from sandbox.shell.expansion import Expander
from sandbox.shell.finding import Finding, Inner
from sandbox.shell.placing import Surroundings
from sandbox.shell.script import Command, Redirect, Word
from sandbox.shell.state import LOST, State
from sandbox.shell.syntax import (
    MAX_COMMANDS,
    Binding,
    Body,
    Budget,
    Kind,
    Leaf,
    RawRedirect,
    RawWord,
    Text,
    TooBig,
    Tree,
    Unreadable,
)

_PIECES_A_COMMAND = 10
"""Loops and functions are walked more than once, so walking is charged too."""
_INERT_SETTINGS = re.compile(r"(?:GIT_|GH_|MAN)?PAGER=(?:cat|)|GIT_(?:SEQUENCE_)?EDITOR=(?:true|:)")
"""Variables that name a program, set to one that does nothing."""

Span = tuple[int, int]
Redirection = tuple[str, str, Word]
"""A descriptor, an operator and a target."""

_WHOLLY_EXPANDED = re.compile(r"[$`]|\S*$")
"""Matches a script that is not written out, such as `$(cat)` or the `{}` of xargs."""
_LITERAL = Word("")[1:]
"""A known word's fields after its text. Building the tuple directly takes a third of the time of `Word(text)`."""


class Walk:
    def __init__(self, text: str, surroundings: Surroundings, state: State, budget: Budget) -> None:
        self.text = text
        self.surroundings = surroundings
        self.budget = budget
        self.expander = Expander(surroundings.home, self.budget)
        self.asks_where = "PWD" in text or "pwd" in text or surroundings.root is not None
        self.state = state
        self.commands: list[Command] = []
        self.parent: int | None = None
        self.span: Span = (0, len(text))
        """Of the last command that stands in the script's own text."""
        self.arrived: State | None = None
        """If the last command was `cd`, the state given that it worked."""
        self.jobs: list[int] = []
        """The commands that this shell has put in the background and not waited for."""
        self.uncalled: dict[int, tuple[Tree, Body]] = {}
        self.running: set[str] = set()
        self.expands_elsewhere = False
        self.git_aliases: indirect.GitAliases = ()
        self.expanding: frozenset[str] = frozenset()
        """The git aliases that led here. git refuses one that leads to itself."""
        self.inputs: tuple[range, ...] = ()
        """The commands whose output or heredoc may be the input here: earlier in a pipe, or running this one."""
        self.leaf_start = 0
        """The index of the first command of the current leaf, counting its substitutions."""

    def script(self, text: str) -> None:
        body = prepass.read(text, self.budget)
        self._shell(body.tree, body, keeps_state=True)

    def uncalled_functions(self) -> None:
        """A function that no command names may still be run, by a trap or by another shell."""
        while self.uncalled:
            self.state = self.state.or_else(LOST)
            self._shell(*self.uncalled.popitem()[1])

    def _shell(self, tree: Tree, body: Body, *, keeps_state: bool = False) -> None:
        """Walk a tree in a shell of its own."""
        state, jobs, self.jobs = self.state, self.jobs, []
        self._node(tree, body)
        for index in self.jobs:
            command = self.commands[index]
            if command.effect is Effect.READ_ONLY:
                reason = f"{command.program or 'it'} is left running in the background"
                command = command._replace(effect=Effect.MUTATING, reason=reason)
            self.commands[index] = command._replace(local=True)
        self.jobs = jobs
        if not keeps_state:
            self.state = state

    def _node(self, tree: Tree, body: Body) -> None:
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
                if isinstance(child, int) and body.leaves[child].kind is Kind.REDIRECTS:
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
        self.budget.depth -= nests

    def _chain(self, children: list[Any], body: Body) -> None:
        """After `cd x &&` the directory is sure, until a `||` or the end of the chain."""
        failures: frozenset[str | None] = frozenset()
        for index in range(0, len(children), 2):
            after_or = index > 0 and children[index - 1] == "||"
            if after_or and failures:
                self.state = self.state.or_else(failures)
            self.arrived = None
            self._node(children[index], body)
            if self.arrived and isinstance(children[index], int) and not after_or:
                failures |= self.state.others
                self.state = self.arrived
        if failures:
            self.state = self.state.or_else(failures)

    def _loop(self, children: list[Any], body: Body) -> None:
        """If one round changes the state, the next round starts from somewhere else: walk it again."""
        before, first, jobs = self.state, len(self.commands), len(self.jobs)
        self._node(["list", *children], body)
        after = self.state
        if after != before:
            del self.commands[first:], self.jobs[jobs:]
            moved = (after.cwd, after.others) != (before.cwd, before.others)
            self.state = after._replace(cwd=before.cwd, others=LOST) if moved else after
            self._node(["list", *children], body)

    def _define(self, leaf: Leaf, tree: Tree, body: Body) -> None:
        name = self.expander.value(leaf.words[0]).text
        function = (tree, body)
        self.uncalled[id(function)] = function
        self.budget.spend(len(self.state.functions) // 16)
        self.state = self.state._replace(functions={**self.state.functions, name: function})

    def _leaf(self, leaf: Leaf, body: Body) -> None:
        self.budget.spend(len(leaf.words) // 4 + _PIECES_A_COMMAND)
        if body.source is self.text:
            self.span = (leaf.start, leaf.end)
        span, text = self.span, body.source[leaf.start : leaf.end]
        start = len(self.commands)
        if leaf.inner:
            self._side_effects(leaf, text)
        self.span, self.leaf_start = span, start
        if self.asks_where:
            self.expander.places = self.surroundings.places(self.state)
        if leaf.assignments or leaf.kind is not Kind.COMMAND:
            raws = [*(raw for _, raw in leaf.assignments), *(() if leaf.kind is Kind.COMMAND else leaf.words)]
            self.expands_elsewhere |= any(
                not isinstance(part, Text) for raw in raws if not isinstance(raw, str) for part in raw
            )
        words = self._words(leaf) if leaf.kind is Kind.COMMAND else ()
        redirects = [self._redirect(redirect) for redirect in leaf.redirects] if leaf.redirects else []
        if words:
            self._run(words, text, leaf.assignments, redirects)
        elif leaf.kind is not Kind.WORDS:
            self._without_program(leaf, text, redirects)

    def _without_program(self, leaf: Leaf, text: str, redirects: list[Redirection]) -> None:
        finding = Finding()
        assignments = [(name, self.expander.value(raw).likely.partition("=")[2]) for name, raw in leaf.assignments]
        if leaf.kind is Kind.LOOP and leaf.words:
            values = [word.likely for raw in leaf.words[1:] for word in self._expand(raw)]
            assignments = [(self.expander.value(leaf.words[0]).text, values[0] if values else "")]
        for name, value in assignments:
            self.state = builtins.assign(name, value, self.state, finding, self.expander)
        if leaf.kind is not Kind.LOOP or finding.effect is not Effect.READ_ONLY:
            finding.reason = finding.reason or ("sets a variable" if assignments else "")
            self._emit((), text, "", finding, redirects, self.state)

    def _side_effects(self, leaf: Leaf, text: str) -> None:
        """Walk what expanding a leaf's words sets off. Arithmetic that may do harm is listed as a command."""
        finding = Finding()
        outer, span = self.state, self.span
        # A substitution in an assignment or a redirect may see the assignments before it.
        for name, _ in leaf.assignments if leaf.redirects else leaf.assignments[:-1]:
            self.state = builtins.assign(name, "1", self.state, Finding(), self.expander)
        for item in leaf.inner:
            if isinstance(item, Body):
                self.budget.descend()
                self._shell(item.tree, item)
                self.budget.depth -= 1
            elif isinstance(item, Binding):
                self.state = builtins.assign(item.name, None, self.state, finding, self.expander)
                outer = builtins.assign(item.name, None, outer, finding, self.expander)
            else:
                builtins.evaluate(item.text, finding, self.expander)
        self.state, self.span, self.arrived = outer, span, None
        if not finding.certain or finding.effect is not Effect.READ_ONLY:
            self._emit((), text, "", finding, [], self.state)

    def _words(self, leaf: Leaf) -> tuple[Word, ...]:
        words: list[Word] = []
        for raw in leaf.words:
            if isinstance(raw, str):
                words.append(tuple.__new__(Word, (raw, *_LITERAL)))
            elif leaf.words[0] in builtins.DECLARATIONS and _is_plain_assignment(raw):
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
        program, finding = classify(words)
        name, state = words[0].text, self.state
        for variable, raw in assignments:
            if not (isinstance(raw, str) and _INERT_SETTINGS.fullmatch(raw)) and (variable, name) != ("IFS", "read"):
                state = builtins.export(variable, state)
                state = builtins.assign(variable, "", state, finding, Expander("", self.budget))
        if in_project and not finding.wrapper:
            finding.worsen(Effect.UNKNOWN, f"the project's environment decides what {name} runs")
        function = state.functions.get(name)
        if function:
            if not rows.find(name):
                finding = Finding()
                finding.wrapper = True
            finding.opaque = True
            finding.doubt(f"{name} is a function, if its definition ran")
        after = self._builtin(words, finding, state)
        if finding.runs_input:
            finding.inner += [Inner(word) for _, operator, word in redirects if operator in ("<<", "<<<")]
        if finding.inner and any(isinstance(inner.what, Word) and not inner.what.known for inner in finding.inner):
            finding.doubt("the script is known only at run time")
            finding.opaque = True
        arrived = self.arrived
        self._emit(words, text, program, finding, redirects, state)
        self._guess(finding, state)
        if finding.inner or function:
            before, self.state = self.state, state
            inputs, self.inputs = self.inputs, (*self.inputs, range(self.leaf_start, len(self.commands)))
            self._descend(finding, name, function)
            self.inputs = inputs
            after, arrived = self.state if self.state is not state else before, None
        self.state, self.arrived = after, arrived

    def _guess(self, finding: Finding, state: State) -> None:
        """Fill in the last command's `may_run`. Each guess is walked apart, and need not be valid bash."""
        command = self.commands[-1]
        if command.program == "git":
            self.git_aliases += indirect.defined_git_aliases(command.words)
        found: list[Command] = []
        for guess, alias in self._guesses(command, finding):
            walk = Walk("", self.surroundings, state._replace(functions={}), self.budget)
            walk.git_aliases, walk.expanding = self.git_aliases, self.expanding | {alias}
            if not isinstance(guess, Word):  # a launcher hands its input on
                walk.commands = self._sources()
                walk.inputs, walk.leaf_start = (range(len(walk.commands)),), len(walk.commands)
            first, problems = len(walk.commands), len(self.budget.problems)
            self.budget.spend(_PIECES_A_COMMAND + first)
            outer = Finding()
            outer.inner, outer.directories = [Inner(guess)], finding.directories
            walk._descend(outer, "", None)
            walk.uncalled_functions()
            del self.budget.problems[problems:]
            found += (each for inner in walk.commands[first:] for each in (inner._replace(may_run=()), *inner.may_run))
        if found:
            self.commands[-1] = command._replace(may_run=tuple(found))

    def _guesses(self, command: Command, finding: Finding) -> Iterator[tuple[indirect.Guess, str]]:
        """Each with the git alias that it comes from, if any. What is walked in any case is left out."""
        shown = [inner.what for inner in finding.inner]
        yield from ((guess, "") for guess in indirect.launched(command.words) if guess not in shown)
        if (alias := indirect.unknown_git_subcommand(command)) and alias not in self.expanding:
            self.budget.spend(len(self.git_aliases) // 16)
            for value in dict.fromkeys(value for name, value in self.git_aliases if name == alias):
                yield indirect.expanded_git_alias(command, value), alias
        is_unwritten = any(isinstance(s, Word) and not s.known and _WHOLLY_EXPANDED.match(s.text) for s in shown)
        if (
            finding.runs_input
            or finding.may_run_input
            or is_unwritten
            or indirect.launches_input(command.program, command.words)
        ):
            sources = self._sources()
            self.budget.spend(len(sources))
            written = {script.text for script in shown if isinstance(script, Word)}
            yield from ((text, "") for each in sources for text in indirect.printed(each) if text.text not in written)

    def _sources(self) -> list[Command]:
        """The commands whose literal text may reach the last command, which is among them."""
        stretches = (*self.inputs, range(self.leaf_start, len(self.commands)))
        return [self.commands[index] for index in sorted(set().union(*stretches))]

    def _builtin(self, words: tuple[Word, ...], finding: Finding, own: State) -> State:
        """The shell's state after these words. `own` has the variables that are set for them alone."""
        name, state = words[0].text, self.state
        self.arrived = None
        for word in finding.assigned:
            state = builtins.assign_word(word, state, finding, self.expander)
        if name in builtins.CHANGES_DIRECTORY:
            moved = state.moved(builtins.destination(words, own, self.expander.home))
            self.arrived = None if name in state.functions else moved
            return moved.or_else(state.others | {state.cwd})
        if name == "wait" and len(words) == 1:
            self.jobs.clear()
        change = builtins.BUILTINS.get(name)
        return change(words, state, finding, self.expander) if change else state

    def _descend(self, finding: Finding, name: str, function: tuple[Tree, Body] | None) -> None:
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
        for inner in finding.inner:
            state, self.span = self.state, span
            for directory in (*finding.directories, *([inner.directory] if inner.directory else [])):
                self.state = self.state.moved(directory)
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
        finding: Finding,
        redirects: list[Redirection],
        state: State,
    ) -> None:
        if len(self.commands) >= 2 * MAX_COMMANDS:
            raise TooBig(f"it has more than {MAX_COMMANDS:,} commands")
        self.budget.spend(len(finding.paths) * len(state.cwd or "") // 512)
        described: tuple[Redirect, ...] = ()
        if redirects:
            described = tuple([placing.redirect(*redirect, finding) for redirect in redirects])
        self.commands.append(
            placing.command(words, text, self.span, program, finding, described, state, self.parent, self.surroundings)
        )


def _is_plain_assignment(raw: RawWord) -> bool:
    """Whether `export` takes the word as an assignment, which is not split. Braces undo that."""
    first = raw[0]
    if not isinstance(first, Text) or first.quoted or not first.text.partition("=")[0].isidentifier():
        return False
    return "=" in first.text and not any(
        isinstance(part, Text) and not part.quoted and "{" in part.text for part in raw
    )


def _spelling(word: Word) -> str:
    """A word of an inner command, for people to read."""
    if not word.known or re.fullmatch(r"[\w@%+=:,./-]+", word.text):
        return word.text
    return "'" + word.text.replace("'", "'\\''") + "'"
