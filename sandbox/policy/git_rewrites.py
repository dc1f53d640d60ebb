"""Which tracked files a git command is about to rewrite, so that a prompt can name the protected ones."""

from __future__ import annotations

from sandbox.fs.paths import covered
from sandbox.policy.context import PolicyContext
from sandbox.shell import Command

EVERYTHING = "*"
_MOVES_THE_TREE = frozenset({"switch", "checkout", "merge", "rebase", "cherry-pick", "revert", "restore"})
_NEW_BRANCH = frozenset({"-b", "-B", "-c", "-C", "--create"})


def revisions(command: Command, allowed: bool) -> tuple[str, ...] | None:
    """The revisions, besides HEAD, whose files the command may put in the work tree. None if it leaves that alone.

    What a pull brings is not known yet. One that a rule allows is not asked about on the mere chance.
    """
    if command.program != "git" or command.subcommand is None or command.subcommand >= len(command.words):
        return None
    subcommand, *rest = (word.text for word in command.words[command.subcommand :])
    flags = {word for word in rest if word.startswith("-") and word != "-"}
    operands = [word for word in rest if word not in flags]
    if subcommand == "pull":
        return ("@{upstream}",) if allowed else (EVERYTHING,)
    if subcommand == "stash":
        verb = operands[0] if operands and operands[0] == rest[0] else "push"
        if verb in ("list", "show", "drop", "clear"):
            return None
        return () if verb in ("push", "save") else ("stash", *operands)
    if subcommand == "reset":
        moves = not flags.isdisjoint(("--hard", "--merge", "--keep"))
    elif subcommand == "restore":
        moves = flags.isdisjoint(("--staged", "-S")) or not flags.isdisjoint(("--worktree", "-W"))
    else:
        moves = subcommand in _MOVES_THE_TREE and (len(operands) > 1 or flags.isdisjoint(_NEW_BRANCH))
    if not moves:
        return None
    if not all(word.known or word.glob for word in command.words):
        return (EVERYTHING,)
    sources = [flag.partition("=")[2] for flag in flags if flag.startswith("--source=")]
    return (*operands, *sources, *(["ORIG_HEAD"] if "--abort" in flags else []))


def rewritten(command: Command, found: tuple[str, ...], scene: PolicyContext) -> list[str]:
    paths = scene.rewrites(command.cwd or scene.cwd, found)
    texts = [word.text for word in command.words]
    if ("restore" in texts or "--" in texts) and command.names and all(word.known for word in command.words):
        names = frozenset(command.names)
        return [path for path in paths if covered(path, names)]
    return list(paths)
