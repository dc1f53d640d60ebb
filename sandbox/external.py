"""A call of an agent's own tool, in words that are the same for every agent.

The agent runs such a tool itself, on the host. Its hook describes the call as an `ExternalCall` and passes that to
`Sandbox.prepare`. If the call may go on, the hook passes the `ExternalInstructions` to the agent, and later brings the
agent's `ExternalReport` to `Sandbox.finish`. Paths are as the model gave them, and nothing here looks at a file.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from sandbox.fs import diffs
from sandbox.model import Change, ChangeKind, Note, Status


@dataclass(frozen=True, slots=True)
class ExternalRead:
    """It reads one file, or lists one folder."""

    path: str
    pin: str = ""
    """The argument to replace by the path that was judged, where the tool might read it otherwise."""


@dataclass(frozen=True, slots=True)
class ExternalEdit:
    """It writes, moves or deletes files."""

    files: tuple[FileEdit, ...]
    pin: str = ""

    @property
    def path(self) -> str:
        return self.files[0].path


@dataclass(frozen=True, slots=True)
class ExternalSearch:
    """It goes through the files beneath some folders."""

    places: tuple[tuple[str, str], ...]
    """Each a folder or file, and a glob for what is looked at in it."""
    contents: bool
    """Whether it reads files, and not only their names."""
    follows_links: bool = False
    pin: str = ""
    exclude: str = ""
    """The argument that takes ripgrep's globs, if there is one."""

    @property
    def path(self) -> str:
        return self.places[0][0] if self.places else "."


@dataclass(frozen=True, slots=True)
class ExternalOther:
    """We cannot tell what it does, beyond the hosts that it names."""

    hosts: tuple[str, ...] = ()
    obstacle: str = ""
    """Why it must not run at all, if it must not."""


ExternalUse = ExternalRead | ExternalEdit | ExternalSearch | ExternalOther


@dataclass(frozen=True, slots=True)
class ExternalCall:
    name: str
    """Our name for the tool where we have one, so that `tool` rules bind it."""
    use: ExternalUse
    agent_owns: Callable[[str, bool], bool] = lambda path, writing: False
    """Whether the agent itself guards reading, or writing, a resolved path outside the workspace, such as its plans."""
    agent_scratch: tuple[str, ...] = ()
    """Folders that the agent makes in the host's /tmp for its model to write in."""


@dataclass(frozen=True, slots=True)
class ExternalInstructions:
    """What the agent must be told with a call that may go on."""

    arguments: Mapping[str, str] = field(default_factory=dict)
    """Those to set in its call, which hold the tool to what was judged."""
    note: Note | None = None
    agent_decides: bool = False
    """Whether more is at stake than was judged, so that the agent's own permissions must still have their say."""


@dataclass(frozen=True, slots=True)
class ExternalReport:
    """What the agent says came of its tool."""

    status: Status
    output: str


@dataclass(frozen=True, slots=True)
class FileEdit:
    """What a tool means to do to one file, for a person to see and for the record."""

    path: str
    describe: Callable[[str, bytes | None, diffs.Excerpt], Change]
    """Gives the change, from the name to show and what the file holds now."""

    @classmethod
    def writing(cls, path: str, content: str) -> FileEdit:
        return cls(path, lambda name, before, excerpt: diffs.describe(name, before, _bytes(content), excerpt))

    @classmethod
    def replacing(cls, path: str, old: str, new: str, everywhere: bool) -> FileEdit:
        def describe(name: str, before: bytes | None, excerpt: diffs.Excerpt) -> Change:
            if before is None and not old:
                return diffs.describe(name, None, _bytes(new), excerpt)
            if before and old and _bytes(old) in before:
                after = before.replace(_bytes(old), _bytes(new), -1 if everywhere else 1)
                return diffs.describe(name, before, after, excerpt)
            change = diffs.describe(name, _bytes(old + "\n"), _bytes(new + "\n"), excerpt)
            return change_as_given(name, change.diff.splitlines(), "the agent will look for the nearest match")

        return cls(path, describe)

    @classmethod
    def deleting(cls, path: str) -> FileEdit:
        return cls(path, lambda name, before, excerpt: diffs.describe(name, before or b"", None, excerpt))

    @classmethod
    def unknown(cls, path: str) -> FileEdit:
        return cls(path, lambda name, *_: Change(name, ChangeKind.MODIFIED, detail="the agent works out the change"))


def change_as_given(name: str, lines: Sequence[str], detail: str, kind: ChangeKind = ChangeKind.MODIFIED) -> Change:
    """A change whose diff is these lines, which have not been matched against the file."""
    diff = "\n".join(lines).rstrip("\n")
    if len(diff) > diffs.MAX_DIFF:
        diff, detail = diff[: diffs.MAX_DIFF], "diff cut"
    added, removed = (sum(line.startswith(sign) for line in lines) for sign in "+-")
    return Change(name, kind, diff and diff + "\n", detail, added, removed)


def is_unicode(path: str) -> bool:
    """Whether a path can be written in JSON. If not, the agent and we would take it for different files."""
    try:
        path.encode()
    except UnicodeError:
        return False
    return True


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")
