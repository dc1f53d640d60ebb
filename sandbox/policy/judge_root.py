"""What a private root adds to a verdict: the part for `run_as`, and the lane that all calls share."""

from __future__ import annotations

import shlex
from dataclasses import replace

from sandbox import shell
from sandbox.model import Action, Lane, Part, Verdict
from sandbox.policy.context import Intent, PolicyContext
from sandbox.policy.rulebook import Rulebook


def in_private_root(book: Rulebook, verdict: Verdict, intent: Intent, context: PolicyContext) -> Verdict:
    """In the one lane even `ls` may be a program that the agent wrote, so no call there passes for a mere reader."""
    lane, access, parts = verdict.lane, verdict.access, verdict.parts
    if book.one_lane and lane is not Lane.HOST:
        lane, access = Lane.WRITE, replace(access, network=intent.command is not None)
    if intent.run_as:
        parts += (_run_as_part(book, verdict, intent.run_as, context),)
    verdict = book.verdict(parts, lane, access, verdict.hosts, effect=verdict.effect, scratch=verdict.scratch)
    if intent.run_as and verdict.action is Action.ASK:  # The call's arguments, which a prompt shows, do not say so.
        return replace(verdict, reason=f"As the user {intent.run_as}: {verdict.reason}")
    return verdict


def _run_as_part(book: Rulebook, verdict: Verdict, run_as: str, context: PolicyContext) -> Part:
    """The deny and ask rules for `su USER` apply, or the option would be a way round them."""
    user, text = run_as.partition(":")[0], f"run_as={run_as}"
    line = shlex.join(["su", user if user.strip("0") else "root"])
    guards, _ = book.commands.guarding(shell.analyse(line, context.cwd, context.home, context.workspace).commands[0])
    if guards:
        return replace(guards[0].part(text, verdict.effect), reason=f"{text} counts as `{line}`: {guards[0].reason}")
    return Part(text, verdict.effect, Action.ALLOW, f"it acts as the root's user {run_as}")
