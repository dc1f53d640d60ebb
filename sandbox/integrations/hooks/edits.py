"""What the agents' editing tools would change, for a person to see."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import partial

from sandbox.fs import diffs
from sandbox.integrations.hooks.events import EventError, FileEdit
from sandbox.model import Change, ChangeKind

_HEADER = re.compile(r"\s*\*\*\* (Add File|Update File|Delete File|Move to):(.*)", re.DOTALL)
_MARK = re.compile(r"\s*\*\*\* (Begin Patch|End Patch|End of File)\s*")
_SPACE = " \t\r\x0b\x0c\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
"""What Codex trims from a path, which is less than Python's `strip` does."""


def writing(path: str, content: str) -> FileEdit:
    return FileEdit(path, lambda name, before: diffs.describe(name, before, _bytes(content)))


def replacing(path: str, old: str, new: str, everywhere: bool) -> FileEdit:
    def describe(name: str, before: bytes | None) -> Change:
        if before is None and not old:
            return diffs.describe(name, None, _bytes(new))
        if before and old and _bytes(old) in before:
            return diffs.describe(name, before, before.replace(_bytes(old), _bytes(new), -1 if everywhere else 1))
        change = diffs.describe(name, _bytes(old + "\n"), _bytes(new + "\n"))
        return _as_given(name, change.diff.splitlines(), "the agent will look for the nearest match")

    return FileEdit(path, describe)


def somehow(path: str) -> FileEdit:
    return FileEdit(path, lambda name, _: Change(name, ChangeKind.MODIFIED, detail="the agent works out the change"))


@dataclass
class _Section:
    verb: str
    path: str
    lines: list[str] = field(default_factory=list)


def patching(patch: str) -> tuple[FileEdit, ...]:
    """Every file that one of Codex's patches touches. Whatever could be taken for a header counts as one."""
    sections: list[_Section] = []
    for line in patch.split("\n"):
        if header := _HEADER.fullmatch(line):
            path = header[2].strip(_SPACE)
            if not path or "\0" in path:
                raise EventError(f"A line of the patch names no file: {line[:80]!r}.")
            sections.append(_Section(header[1], path))
        elif line.startswith("***") and not _MARK.fullmatch(line):
            raise EventError(f"The patch has a line that the sandbox does not understand: {line[:80]!r}.")
        elif sections and not _MARK.fullmatch(line):
            sections[-1].lines.append(line)
    if not sections:
        raise EventError("The patch names no file. Each needs an Add File, Update File or Delete File line.")
    edits = []
    for section, following in zip(sections, [*sections[1:], None], strict=True):
        if section.verb == "Add File":
            edits.append(writing(section.path, "".join(f"{line[1:]}\n" for line in section.lines if line[:1] == "+")))
        elif section.verb == "Delete File":
            edits.append(FileEdit(section.path, lambda name, before: diffs.describe(name, before or b"", None)))
        elif following and following.verb == "Move to" and not section.lines:
            edits.append(FileEdit(section.path, partial(_moved, following.path)))
        else:
            edits.append(FileEdit(section.path, partial(_updated, section)))
    return tuple(edits)


def _moved(target: str, name: str, _: bytes | None) -> Change:
    return Change(name, ChangeKind.DELETED, detail=f"moved to {target}")


def _updated(section: _Section, name: str, before: bytes | None) -> Change:
    if section.verb != "Move to":
        return _as_given(name, section.lines, "")
    if before is None:
        return _as_given(name, section.lines, "moved here", ChangeKind.CREATED)
    return _as_given(name, section.lines, "replaced by the moved file")


def _as_given(name: str, lines: list[str], detail: str, kind: ChangeKind = ChangeKind.MODIFIED) -> Change:
    diff = "\n".join(lines).rstrip("\n")
    if len(diff) > diffs.MAX_DIFF:
        diff, detail = diff[: diffs.MAX_DIFF], "diff cut"
    added, removed = (sum(line.startswith(sign) for line in lines) for sign in "+-")
    return Change(name, kind, diff and diff + "\n", detail, added, removed)


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")
