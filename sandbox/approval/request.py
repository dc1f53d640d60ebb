"""What a person is asked, and what they can answer."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from sandbox.model import Change, Verdict

NO_CHANNEL = "none"
"""The `Answer.channel` of a no that nobody gave: there was nobody to ask, or nobody answered in time."""


class Choice(StrEnum):
    ONCE = "once"
    SESSION = "session"
    """Yes, and allow the request's rules until this sandbox closes."""
    ALWAYS = "always"
    """Yes, and save the request's rules for this workspace."""
    ACCEPT_EDITS = "accept_edits"
    """Yes, and accept all ordinary edits until this sandbox closes."""
    DIRECT = "direct"
    """Drop the preview's changes, and run the command again in the write lane."""
    NO = "no"
    LATER = "later"
    """Leave the call pending."""


@dataclass(frozen=True, slots=True)
class Answer:
    choice: Choice
    message: str = ""
    """For the model."""
    by: str = ""
    channel: str = ""
    """How the answer came, such as terminal, callback, flag or queue. See also `NO_CHANNEL`."""
    paths: Sequence[str] | None = None
    """Approves only the changes at or under these paths, and drops the others. None is the whole request."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "choice", Choice(self.choice))
        if self.paths is None:
            return
        paths = None if isinstance(self.paths, str | bytes) else tuple(map(os.fspath, self.paths))
        if paths is None or not all(isinstance(path, str) and path for path in paths):
            raise ValueError("`paths` must be a list of paths.")
        if self.choice is not Choice.ONCE:
            raise ValueError(f"`paths` goes only with the answer `once`, not with `{self.choice}`.")
        object.__setattr__(self, "paths", paths)

    @classmethod
    def unanswered(cls, why: str) -> Answer:
        """The no that stands in for an answer that nobody gave."""
        return cls(Choice.NO, why, channel=NO_CHANNEL)

    @property
    def approved(self) -> bool:
        return self.choice not in (Choice.NO, Choice.LATER)


@dataclass(frozen=True, slots=True, order=True)
class Grant:
    """An allow rule that an answer can add."""

    kind: str
    """bash, edit, read, host or tool."""
    pattern: str
    exact: bool = False
    """Whether a `bash` rule allows no further words."""
    only: tuple[str, ...] = ()
    """All that a `bash` rule answers for: network, jobs, write or git."""
    files: tuple[str, ...] = ()
    """The hidden files that its command gets."""
    ports: tuple[int, ...] = ()
    spared: tuple[str, ...] = ()
    """The rule's `except`."""
    signing: bool = False

    def __str__(self) -> str:
        given = [*self.files, *(f"port {port}" for port in self.ports), *["signing"] * self.signing]
        limits = ["exactly"] if self.exact else []
        lists = {"only": self.only, "with": given, "not": self.spared}
        limits += [f"{word} {', '.join(items)}" for word, items in lists.items() if items]
        return f"{self.kind}: {self.pattern}" + (f" ({'; '.join(limits)})" if limits else "")


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    """The call's id."""
    workspace: str
    tool: str
    args: Mapping[str, Any]
    cwd: str
    verdict: Verdict
    """Why a person is asked: the verdict on the changes where there are some, else on the call."""
    changes: tuple[Change, ...] = ()
    exit_code: int | None = None
    output: str = ""
    """What the preview printed."""
    binding: str = ""
    """A digest of exactly what would happen."""
    host: str = ""
    """Set when a running call wants to connect to a host that no rule names."""
    port: int = 0
    timed_out: bool = False
    """Whether the preview was cut short, so that its changes may be half done."""
    grants: tuple[Grant, ...] = ()
    """What `session` and `always` would allow. `Approvals` fills it in."""
    context: Mapping[str, Any] = field(default_factory=dict)
    """JSON values that the pipeline needs to resume the call. Never shown."""
    tmp_files: tuple[Change, ...] = ()
    """The files in /tmp that the command names and that unapproved calls wrote. It gets exactly these."""
    futile: tuple[str, ...] = ()
    """The choices that would not do what they say here, and so are not offered. `Approvals` fills it in."""

    @property
    def command(self) -> str | None:
        command = self.args.get("command") if self.tool == "bash" else None
        return command if isinstance(command, str) else None

    def is_about(self, tool: str, args: Mapping[str, Any]) -> bool:
        """Whether it comes from such a call. The pipeline may have added the shell's state to the arguments."""
        added = {name: self.args[name] for name in ("variables", "terminal") if name in self.args}
        return (self.tool, self.args) == (tool, {**added, **args})

    @property
    def start(self) -> str:
        """The folder in which the command starts."""
        return os.path.normpath(os.path.join(self.cwd, str(self.args.get("cwd") or "")))

    @property
    def previewed(self) -> bool:
        return self.command is not None and bool(self.changes)

    @property
    def selectable(self) -> tuple[Change, ...]:
        """The changes of which a person can approve some and not others. Only a preview's can be told apart."""
        return self.changes if self.previewed and len(self.changes) > 1 else ()

    def resolve(self, answer: Answer) -> Answer:
        """The answer with its `paths` spelled as the exact paths of the changes that they cover, or None for all.

        Raises `ValueError` unless just those can be applied, so that a part is never taken for the whole.
        """
        if answer.paths is None:
            return answer
        if not self.changes:
            raise ValueError("This request shows no changes, so it cannot be approved in part.")
        if not answer.paths:
            raise ValueError("The answer approves none of the changes.")
        named = {os.path.relpath(os.path.join(self.workspace, path), self.workspace) for path in answer.paths}
        covering = {change.path: named.intersection(with_folders(change.path)) for change in self.changes}
        if unknown := sorted(named.difference(*covering.values())):
            raise ValueError(f"The request changes nothing at {unknown[0]!r:.200}.")
        chosen = tuple(path for path, names in covering.items() if names)
        if len(chosen) == len(covering):
            return replace(answer, paths=None)
        if not self.selectable:
            raise ValueError("These changes can be approved only as a whole.")
        return replace(answer, paths=chosen)

    @property
    def choices(self) -> tuple[Choice, ...]:
        """The answers that make sense here, in the order in which to offer them."""
        discards = any(change.discards for change in self.changes)
        offered = {
            Choice.ONCE: True,
            Choice.SESSION: bool(self.grants),
            # Typing can do anything that the job can, so a yes to it does not outlast the session's jobs.
            Choice.ALWAYS: bool(self.grants) and self.tool != "job_input",
            Choice.ACCEPT_EDITS: any(not change.protected for change in self.changes) and not discards,
            Choice.DIRECT: self.previewed,
            Choice.NO: True,
        }
        return tuple(choice for choice, fits in offered.items() if fits and choice not in self.futile)


def with_folders(path: str) -> Iterator[str]:
    """A change's path, then each folder above it."""
    while path:
        yield path
        path = path.rpartition("/")[0]
