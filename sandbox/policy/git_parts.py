"""The parts of a verdict for what git does beyond the workspace: using a signing key, and adding a worktree."""

from __future__ import annotations

from collections.abc import Iterator

from sandbox.fs.paths import covered
from sandbox.model import Action, Effect, Part
from sandbox.policy.context import PolicyContext
from sandbox.policy.rulebook import Rulebook, strictest
from sandbox.policy.schema import Extras
from sandbox.shell import Command

SIGNING = Extras(signing=True)
SIGNS = "signing=true"
"""The text of the part that asks for the key."""


def signing_part(book: Rulebook, key: str) -> Part:
    """A key is a secret, so no default is enough to allow its use."""
    action = strictest(Action.ASK, book.defaults[Effect.MUTATING])
    return Part(SIGNS, Effect.MUTATING, action, f"git signs as the user, with {key}")


def key_to_ask_for(command: Command, allowed: bool, context: PolicyContext) -> str:
    """The key that a command will use, if any. An allowed pull is not asked about on the mere chance of a merge."""
    if command.effect is Effect.READ_ONLY or (allowed and _subcommand(command)[:1] == ["pull"]):
        return ""
    return context.signing_key(command)


def with_unnamed_writes(book: Rulebook, command: Command, allowed: bool, context: PolicyContext) -> Command:
    """The command with all that it needs. An allowed install is asked about only while its hooks are not set up."""
    if command.effect is Effect.READ_ONLY or not book.settings.prompts:
        return command
    more = context.unnamed_writes(command, not allowed)
    return command._replace(needs=(*command.needs, *more)) if more else command


def may_share_signing(command: Command) -> bool:
    """Whether it can stand beside a command that a rule lets sign, since it can sign nothing else."""
    plain = command.certain and not command.escapes and not command.opaque
    return plain and (command.effect is Effect.READ_ONLY or (command.program == "git" and command.git_state))


def worktree_parts(book: Rulebook, command: Command, context: PolicyContext) -> Iterator[Part]:
    """Refuse a worktree where no lane can write. git would fail only after it had made the branch."""
    if not command.git_state or _subcommand(command)[:2] != ["worktree", "add"]:
        return
    writable = [context.resolve(path) for path, mount in book.settings.mounts.items() if mount.writable]
    for path in map(context.resolve, command.writes):
        # Beside a workspace that lies in /tmp, the user expects it on their machine and not in the sandbox's /tmp.
        is_scratch = context.in_scratch(path) and not any(word.text.startswith("../") for word in command.words)
        if not (context.in_workspace(path) or is_scratch or covered(path, writable)):
            name = path.rpartition("/")[2]
            reason = (
                f"{path} is outside the workspace, where nothing can be written, so nothing was run. "
                f"Put the worktree inside, such as at .claude/worktrees/{name}"
            )
            yield Part(command.text, Effect.MUTATING, Action.DENY, reason, span=command.span)


def _subcommand(command: Command) -> list[str]:
    start = command.subcommand if command.program == "git" else None
    return [word.text for word in command.words[start:]] if start else []
