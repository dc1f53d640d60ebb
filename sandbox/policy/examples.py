"""The `examples` of rules: a policy's own tests."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sandbox import shell
from sandbox.errors import PolicyError
from sandbox.model import Action, Origin
from sandbox.places import host_home
from sandbox.policy.command_match import Match
from sandbox.policy.command_rules import CommandMatcher, with_composed_words
from sandbox.policy.hosts import HostPattern
from sandbox.policy.layers import Layer
from sandbox.policy.merging import ActiveRule, host_path
from sandbox.policy.path_patterns import composed
from sandbox.policy.path_rules import PathMatcher
from sandbox.policy.policy_file import unquoted_error
from sandbox.policy.rulebook import names_host, names_tool
from sandbox.policy.schema import SECTIONS
from sandbox.text import visible


class RuleProblem(NamedTuple):
    """Something wrong with a rule."""

    file: str
    line: int
    problem: str

    def __str__(self) -> str:
        return visible(f"{self.file}:{self.line}: {self.problem}.", one_line=True)


def run_examples(layers: Iterable[Layer], workspace: str) -> Iterator[RuleProblem | None]:
    """Yield one result for each example: None if it holds, or else the problem."""
    home = host_home()
    for layer in layers:
        file = layer.file
        for action in SECTIONS:
            for index, rule in enumerate(file.document.rules(action)):
                for key, examples in rule.examples or ():
                    for number, example in enumerate(examples):
                        line = file.line(action, index, "examples", key, number)
                        active = ActiveRule(rule, action, Origin(rule.text, file.path, line))
                        problem = _problem(active, example, key == "match", workspace, home)
                        yield RuleProblem(file.path, line, problem) if problem else None


def require_examples(layers: Iterable[Layer], workspace: str) -> None:
    """Raise if an example fails. Those of the shipped files would slow every start, and are left to the tests."""
    failures: list[str] = []
    for layer in layers:
        if layer.shipped:
            continue
        found = [str(finding) for finding in run_examples([layer], workspace) if finding]
        if found and not layer.quotable:
            raise unquoted_error(layer.file.path)
        failures += found
    if failures:
        raise PolicyError("\n".join(failures))


def _problem(active: ActiveRule, example: str, expected: bool, workspace: str, home: str) -> str:
    try:
        if _matches(active, example, workspace, home) == expected:
            return ""
    except ValueError as error:
        return f"the example `{example}` is not valid: {error}"
    verb = "does not match its example" if expected else "matches its `no_match` example"
    return f"`{active.rule.text}` {verb} `{example}`. Change the rule or the example"


def _matches(active: ActiveRule, example: str, workspace: str, home: str) -> bool:
    kind = active.rule.kind
    if kind == "bash":
        script = shell.analyse(example, workspace, home, workspace)
        if not script.complete:
            raise ValueError(script.problem)
        matcher = CommandMatcher.of(active, home)
        commands = list(script.commands)
        if active.action is not Action.ALLOW:
            commands += (guess for command in script.commands for guess in command.may_run)
        return any(matcher.match(with_composed_words(command)) is Match.YES for command in commands)
    if kind == "host":
        return names_host(active, *HostPattern.parse(example))
    if kind == "tool":
        return names_tool(active, example)
    path = "/" + host_path(example, workspace, home).lstrip("/")
    return PathMatcher.of(active, workspace, home).matches(composed(path), example.endswith(os.sep))
