"""What the `read` and `edit` rules say about the paths that a command line names.

The mounts enforce those rules whatever a command does. Judging its words only makes the answer earlier and clearer,
and tells which hidden or protected paths to open for it once it is approved. git writes files that it does not name,
so the end of this file works out which tracked files a git command is about to rewrite.
"""

from __future__ import annotations

import os
from dataclasses import replace

from sandbox.fs.paths import covered, within
from sandbox.model import Action, Effect, Part
from sandbox.policy.context import PolicyContext
from sandbox.policy.judge_paths import guarded_by, name_in_workspace, path_part, read_part
from sandbox.policy.merging import BUILT_IN_SOURCE, ActiveRule
from sandbox.policy.rulebook import Rulebook
from sandbox.shell import Command

_LANE_ONLY_FOLDERS = ("/dev/", "/proc/", "/sys/", "/sandbox/")
MAX_PATH_LENGTH = 4096
EVERYTHING = "*"
_MOVES_THE_TREE = frozenset({"switch", "checkout", "merge", "rebase", "cherry-pick", "revert", "restore"})
_NEW_BRANCH = frozenset({"-b", "-B", "-c", "-C", "--create"})


class CommandPathJudge:
    """Collects the parts of a verdict that a line's paths add, and the access that the line needs to them."""

    def __init__(self, book: Rulebook, context: PolicyContext, given: tuple[str, ...], direct: bool) -> None:
        """`given` are the hidden files that a rule's `with` reveals to this line."""
        self._book, self._context, self._direct = book, context, direct
        self._given = tuple(path for path in given if not covered(path, book.own_folders)) if given else ()
        self.parts: list[Part] = []
        self.revealed = dict.fromkeys(self._given)
        """Hidden paths that the line gets to read, if it runs."""
        self.readable: dict[str, None] = {}
        """Paths outside the workspace to mount for it."""
        self.protected: dict[str, Part] = {}
        """Protected paths that the line needs to write, each with the part that asks for it."""
        self.unguarded: list[tuple[str, Command]] = []
        """Written paths that no rule protects."""
        self.scratch = False
        """Whether the line writes in the sandbox's own /tmp."""

    def judge_names(self, command: Command, effect: Effect) -> None:
        context = self._context
        if context.private_root and not (self._book.by_kind["read"] or self._book.by_kind["edit"]):
            return  # Each link would be a question to a lane.
        reads, writes = frozenset(command.reads), frozenset(command.writes)
        thorough = self._direct or self._book.has_conditional_reads
        for name in command.names:
            inside = context.in_workspace(name)
            # Following links is the slowest step of a verdict, so it is left out where it cannot change one.
            matters = thorough or name in writes or (inside and name in reads)
            if (inside and not matters) or len(name) > MAX_PATH_LENGTH:
                continue
            path = context.resolve(name) if inside or (matters and not name.startswith(_LANE_ONLY_FOLDERS)) else name
            if name in writes:
                self._add_written(path, command)
            if active := self._book.hiding_either(path, context):
                self._add_hidden(
                    active, path, command, name in reads or (active.action is Action.ASK and effect != "read_only")
                )
            elif thorough and name not in writes:
                self._add_outside(path, command)

    def judge_host_code(self) -> None:
        """Ask the repository about the written paths that no rule guards. A preview's changes are judged anyway."""
        for path, command in self.unguarded:
            if active := self._book.guarding(path, self._context):
                self._add_protected(active, path, command)

    def judge_git_writes(self, command: Command, allowed: bool, alone: bool) -> None:
        """Judge the protected paths that git writes without naming them. `alone` means that no other command writes."""
        book, context = self._book, self._context
        for need in command.needs:
            given = context.resolve(os.path.join(command.cwd or context.cwd, need))
            # A clone needs its whole folder, for it brings its own .vscode and .envrc.
            path = given + "/.git" if need in command.writes and not need.endswith("/.git") else given
            controls = (path + "/config", path + "/hooks") if path.endswith("/.git") else (path,)
            active = next(filter(None, (book.guarding(control, context) for control in controls)), None)
            if active and context.in_workspace(path):
                opened = given if alone or given != context.workspace else path
                self._add_needed(active, opened, name_in_workspace(path, context), command)
        revisions = _revisions(command, allowed and not self._direct)
        for path in _rewritten(command, revisions, context) if revisions is not None else ():
            active = book.guarding(path, context)
            if active and (active.action is Action.ASK or revisions != (EVERYTHING,)):
                self._add_needed(active, path, name_in_workspace(path, context), command)

    def for_write_lane(self, parts: list[Part]) -> list[Part]:
        """The parts for a line that gets no preview: the rules of its protected paths must ask before it runs."""
        asking = {(part.text, part.rule): part for part in self.protected.values()}
        return [part for part in parts if (part.text, part.rule) not in asking] + list(asking.values())

    def _add_hidden(self, active: ActiveRule, path: str, command: Command, read: bool) -> None:
        """Add a part for a hidden path, unless the command shows nothing of it, as with `ls .env`."""
        visible = self._book.is_visible(path, self._context)
        if active.origin.file != BUILT_IN_SOURCE:
            guessed = path != _fixed_folder(path) and (active.shipped or active.action is Action.ASK)
            if guessed or covered(path, self._given) or (visible and not read):
                return
        self.parts.append(replace(read_part(self._book, path, self._context), span=command.span))
        self.revealed[path] = None
        if not visible:
            self.readable[path] = None

    def _add_outside(self, path: str, command: Command) -> None:
        """Add a part for a path outside the workspace, if a rule allows it or the call asks for the write lane.

        Otherwise the line runs without the path, and its result says so.
        """
        book, context = self._book, self._context
        folder = _fixed_folder(path)
        if book.is_visible(folder, context) or (folder + "/").startswith(_LANE_ONLY_FOLDERS):
            return
        if within(context.workspace, folder) or within(context.home, folder):
            return
        part = read_part(book, folder, context)
        if (part.action is Action.ALLOW or (self._direct and part.action is Action.ASK)) and not context.mounted(
            folder
        ):
            self.parts.append(replace(part, span=command.span))
            self.readable[folder] = None

    def _add_written(self, path: str, command: Command) -> None:
        book, context = self._book, self._context
        if context.in_scratch(path):
            self.scratch = True
            return
        if active := book.guarded_edits.find(path) or book.guarded_edits.find(path, True, whole=True):
            self._add_protected(active, path, command)
        else:
            self.unguarded.append((path, command))

    def _add_protected(self, active: ActiveRule, path: str, command: Command) -> None:
        book, context = self._book, self._context
        part = replace(path_part(active, name_in_workspace(path, context), Effect.MUTATING), span=command.span)
        if active.action is Action.DENY:
            self.parts.append(part)
        elif context.in_workspace(path):
            self.parts.append(replace(part, action=Action.PREVIEW))
            # `rm *.sql` must not open the whole workspace.
            if path == _fixed_folder(path) or book.guarded_edits.find(_fixed_folder(path), True) is active:
                self.protected[_fixed_folder(path)] = part

    def _add_needed(self, active: ActiveRule, path: str, text: str, command: Command) -> None:
        part = path_part(active, text, Effect.MUTATING)
        reason = f"it needs to write {text}, which {guarded_by(active)}"
        self.protected[path] = part = replace(part, reason=reason, span=command.span)
        # A preview shows whether the path really changes, and the same rule then judges that.
        self.parts.append(replace(part, action=Action.PREVIEW) if active.action is Action.ASK else part)


def _fixed_folder(path: str) -> str:
    """For a path that is a pattern, the folder that holds whatever it matches."""
    while "*" in path or "?" in path:
        path = os.path.dirname(path)
    return path


def _revisions(command: Command, allowed: bool) -> tuple[str, ...] | None:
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


def _rewritten(command: Command, found: tuple[str, ...], context: PolicyContext) -> list[str]:
    paths = context.rewrites(command.cwd or context.cwd, found)
    texts = [word.text for word in command.words]
    if ("restore" in texts or "--" in texts) and command.names and all(word.known for word in command.words):
        names = frozenset(command.names)
        return [path for path in paths if covered(path, names)]
    return list(paths)
