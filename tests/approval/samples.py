"""Requests to show and to answer."""

from sandbox.approval import Request
from sandbox.model import Action, Change, ChangeKind, Effect, Part, Role, Verdict


def asking(command="git push", *, marked=None, id="c1", workspace="/ws", verdict=None, **fields):
    marked = marked or command
    start = command.index(marked)
    part = Part(marked, Effect.MUTATING, Action.ASK, "it needs the network", span=(start, start + len(marked)))
    judged = Verdict(Effect.MUTATING, Action.ASK, part.reason, parts=(part,), **(verdict or {}))
    return Request(id, str(workspace), "bash", {"command": command}, str(workspace), judged, **fields)


def change(path, kind="modified", role="file", **fields):
    return Change(path, ChangeKind(kind), role=Role(role), **fields)
