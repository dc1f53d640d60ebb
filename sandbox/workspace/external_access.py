"""Works out what a call of an agent's own tool would touch on the host, so that the policy can judge it.

No mount stands between such a tool and the files. So a path is resolved in every way in which a tool might resolve it,
and all the results are judged. A search is kept from hidden files by leaving them out where the tool can be told to,
and otherwise by an obstacle, which denies the call. Nothing here changes a file.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from sandbox.errors import ToolError
from sandbox.external import (
    ExternalCall,
    ExternalEdit,
    ExternalInstructions,
    ExternalOther,
    ExternalSearch,
    FileEdit,
    is_unicode,
)
from sandbox.fs.diffs import MAX_FILE, Excerpt
from sandbox.fs.globs import Glob, expand, is_fixed, split_fixed
from sandbox.fs.paths import is_folder, read_regular, within
from sandbox.model import Change, Note
from sandbox.policy import Policy, PolicyContext
from sandbox.policy.judge_paths import name_in_workspace
from sandbox.text import first_few
from sandbox.workspace.tmp_sync import TmpSync

MAX_EXCLUDED = 200
MAX_WALKED = 50_000

_USE_THE_SHELL = "Narrow it, or use the shell (rg, grep, find), where hidden files cannot be read."
_BEYOND_OUR_GLOBS = re.compile(r"[(){}]")


@dataclass(frozen=True, slots=True)
class HostFolder:
    """A folder in which an agent works, for a hook that must work out what a name means to that agent's tools.

    A name may be relative to the folder, or absolute. Links are followed as the host follows them.
    """

    path: str

    def resolve(self, name: str) -> str:
        return os.path.realpath(os.path.join(self.path, name))

    def has(self, name: str, *, follow: bool = True) -> bool:
        """Without `follow`, a link that leads nowhere counts too."""
        return (os.path.exists if follow else os.path.lexists)(os.path.join(self.path, name))

    def has_file(self, name: str) -> bool:
        return os.path.isfile(os.path.join(self.path, name))

    def has_folder(self, name: str) -> bool:
        return os.path.isdir(os.path.join(self.path, name))


@dataclass(frozen=True, slots=True)
class ExternalAccess:
    """What an agent's own tool would do on the host. Paths are absolute, and resolved as the host does."""

    instructions: ExternalInstructions
    reads: tuple[str, ...] = ()
    edits: tuple[str, ...] = ()
    changes: Callable[[], tuple[Change, ...]] = tuple
    """What to record, and to show if a person is asked. It reads the files, so it is never called for a denied call."""
    hosts: tuple[str, ...] = ()
    understood: bool = True
    """If not, only a rule that denies the tool or asks about it applies."""
    host_tmp_paths: frozenset[str] = frozenset()
    """Those of its paths in /tmp that are the host's own, and no copy of the sandbox's."""
    tmp_contents: Mapping[str, bytes | None] = field(default_factory=dict)
    """What the sandbox has at its other paths in /tmp, to be copied out before the tool runs."""
    obstacle: str = ""
    """Why the tool cannot be held to the rules, if it cannot."""


class AccessResolver:
    """Works out one call."""

    def __init__(
        self,
        call: ExternalCall,
        arguments: Mapping[str, Any],
        policy: Policy,
        context: PolicyContext,
        tmp: TmpSync,
        hidden_under: Callable[[str], Sequence[str]],
        excerpt: Excerpt,
    ) -> None:
        self._call, self._arguments, self._policy, self._context = call, arguments, policy, context
        self._tmp, self._hidden_under, self._excerpt = tmp, hidden_under, excerpt
        self._reads: dict[str, None] = {}
        self._edits: dict[str, None] = {}
        self._host_tmp_paths: set[str] = set()
        self._tmp_contents: dict[str, bytes | None] = {}
        self._new_arguments: dict[str, str] = {}
        self._note: Note | None = None
        self._agent_decides = False

    def access(self) -> ExternalAccess:
        use = self._call.use
        if isinstance(use, ExternalOther):
            instructions = ExternalInstructions(agent_decides=True)
            return ExternalAccess(instructions, hosts=use.hosts, understood=False, obstacle=use.obstacle)
        obstacle, files = "", use.files if isinstance(use, ExternalEdit) else ()
        try:
            if isinstance(use, ExternalSearch):
                self._add_search(use)
            elif isinstance(use, ExternalEdit):
                for file in files:
                    self._add(file.path, writing=True)
            else:
                self._add(use.path)
        except ToolError as error:
            obstacle = str(error)
        if use.pin and self._absolute(use.path) != self._arguments.get(use.pin):
            self._new_arguments[use.pin] = pinned = self._resolved(use.path)
            if not is_unicode(pinned):
                obstacle = f"{use.path} leads to a name that is not UTF-8. Use a shell command."
        return ExternalAccess(
            ExternalInstructions(self._new_arguments, self._note, self._agent_decides),
            tuple(self._reads),
            tuple(self._edits),
            lambda: tuple(map(self._change, files)),
            host_tmp_paths=frozenset(self._host_tmp_paths),
            tmp_contents=self._tmp_contents,
            obstacle=obstacle,
        )

    def _add(self, text: str, writing: bool = False) -> None:
        """Tools differ on whether `..` or a link is followed first, and some act on a link itself. All are judged."""
        context, plain = self._context, os.path.normpath(self._absolute(text))
        paths = [self._resolved(text)]
        if ".." in text or text.startswith("~"):
            paths += [os.path.realpath(self._absolute(text)), os.path.realpath(plain)]
        if os.path.islink(plain):
            link = os.path.join(os.path.realpath(os.path.dirname(plain)), os.path.basename(plain))
            if context.in_workspace(link):
                paths.append(link)
        for path in dict.fromkeys(paths):
            outside = not context.in_workspace(path)
            if outside and self._call.agent_owns(path, writing) and not self._policy.hidden(path, context):
                self._agent_decides = True
                continue
            (self._edits if writing else self._reads)[path] = None
            if context.in_scratch(path):
                self._add_in_tmp(path, writing)

    def _add_in_tmp(self, path: str, writing: bool) -> None:
        """Plan to copy the sandbox's file out. Where the host has its own, the policy must judge that one."""
        content = self._tmp.read_inside(path)
        if self._tmp.is_free(path, self._call.agent_scratch):
            self._tmp_contents[path] = content
        elif content is None or writing:
            if writing or os.path.lexists(path):
                self._host_tmp_paths.add(path)
        elif content != read_regular(path, len(content)):
            raise ToolError(
                f"The sandbox has its own {path}, but this tool would look at the host's. Use a shell command."
            )

    def _add_search(self, search: ExternalSearch) -> None:
        for folder, pattern in search.places:
            for start, names in _starts(folder, pattern):
                self._add(start)
                root = self._resolved(start)
                if not os.path.isdir(root):
                    continue
                hidden = self._hidden_under(root)
                if not search.exclude:
                    _refuse_if_found(hidden, names, search.contents, self._context.workspace)
                elif hidden:
                    self._exclude(hidden, root, search.exclude)
                if search.follows_links:
                    for link in filter(os.path.islink, filter(_matcher(names), _walk(root))):
                        self._add(link)

    def _exclude(self, hidden: Sequence[str], root: str, argument: str) -> None:
        """Add globs for ripgrep, which matches them against paths as seen from the root or from its own directory."""
        if len(hidden) > MAX_EXCLUDED:
            raise ToolError(f"This search could reach {len(hidden):,} hidden paths. {_USE_THE_SHELL}")
        bases = (root, self._context.cwd)
        names = (os.path.relpath(path, base) for path in hidden for base in bases if within(path, base))
        globs = dict.fromkeys(f"!**/{_literal(name)}" for name in names)
        self._new_arguments[argument] = " ".join([str(self._arguments.get(argument) or ""), *globs]).strip()
        left_out = first_few(name_in_workspace(path, self._context) for path in hidden)
        self._note = Note(f"The sandbox left hidden paths, and any of the same name, out of this search: {left_out}.")

    def _change(self, file: FileEdit) -> Change:
        path = self._resolved(file.path)
        before = read_regular(path, MAX_FILE)
        if before is None and os.path.exists(path):
            before = b"\0"  # It is shown as a file with no diff.
        return file.describe(name_in_workspace(path, self._context), before, self._excerpt)

    def _absolute(self, text: str) -> str:
        return os.path.join(self._context.cwd, text)

    def _resolved(self, text: str) -> str:
        return os.path.realpath(self._context.home + text[1:] if f"{text}/"[:2] == "~/" else self._absolute(text))


def _starts(folder: str, pattern: str) -> Iterator[tuple[str, str]]:
    """Where each alternative of a glob starts, and a glob for the names that it can match below there."""
    for alternative in expand(pattern):
        fixed, rest = split_fixed(re.sub(r"[@+!]?\(", "*(", alternative))
        if ".." in rest.split("/")[:-1] or rest.endswith("/.."):
            raise ToolError("A search cannot have .. after a wildcard. Name the folder to start from.")
        start = os.path.join(folder, os.path.expanduser(fixed) if fixed.startswith("~/") else fixed)
        if is_fixed(rest) and os.path.isdir(os.path.join(start, rest)):
            start, rest = os.path.join(start, rest), "*"
        name = rest.rpartition("/")[2]
        yield start, "*" if _BEYOND_OUR_GLOBS.search(rest) or rest.startswith("!") or name in ("", "**") else name


def _refuse_if_found(hidden: Sequence[str], names: str, contents: bool, workspace: str) -> None:
    """Raise `ToolError` if a search would read a hidden file, or list a hidden folder. A file's name is no secret."""
    matches = _matcher(names)
    for path in hidden:
        if is_folder(path):
            found = (contents and matches(path)) or any(map(matches, _walk(path)))
        else:
            found = contents and (matches(path) or matches(os.path.dirname(path)))
        if found:
            name = path.removeprefix(f"{workspace}/")
            raise ToolError(f"This search could reach {name}, which is hidden. {_USE_THE_SHELL}")


def _literal(name: str) -> str:
    """A glob for this name. It has no space or comma, since the agent splits its list of globs at those."""
    escaped = re.sub(r"[*?\[\]{}\\!]", r"\\\g<0>", name)
    return re.sub(r"[\s,\ufeff\ud800-\udfff]+", "*", escaped)


def _matcher(names: str) -> Callable[[str], bool]:
    regex = Glob(names.casefold()).regex
    return lambda path: regex.fullmatch(os.path.basename(path).casefold()) is not None


def _walk(folder: str) -> list[str]:
    found = (f"{top}/{name}" for top, folders, files in os.walk(folder) for name in (*folders, *files))
    paths = list(islice(found, MAX_WALKED + 1))
    if len(paths) > MAX_WALKED:
        raise ToolError(f"{folder} is too large to check for hidden files. {_USE_THE_SHELL}")
    return paths
