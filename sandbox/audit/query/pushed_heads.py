"""Which of the heads that a collector stored belong to which log."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from sandbox.audit import database
from sandbox.audit.otlp import LogSource
from sandbox.audit.push import GATEWAY
from sandbox.audit.query.audited_call import AuditedCall
from sandbox.audit.query.logs import Log
from sandbox.audit.verify import Anchor, telling_anchors
from sandbox.errors import AuditError
from sandbox.places import state_dir, user_name, workspace_key


class PushedHeads:
    def __init__(self, heads: Mapping[LogSource, set[Anchor]]) -> None:
        self._heads = heads
        self._local = {_live_log(source.workspace): source for source in filter(_is_from_here, heads)}
        """What was pushed by this user on this machine, by where its log should be."""

    def anchors(self, path: Path) -> list[Anchor]:
        """A live log is known by its place, whatever it says of itself. Any other is known by its latest call.

        A bundle from a gateway has calls that name a pod, so it is known by a head that it holds.
        """
        source = self._local.get(path)
        with suppress(AuditError), Log(path) as log:  # `verify` reports a log that cannot be read.
            source = source or self._source_of(log.latest_call()) or self._gateway_source_of(log)
            return telling_anchors(log, self._heads[source]) if source else []
        return [max(self._heads[source])] if source else []

    def _source_of(self, call: AuditedCall | None) -> LogSource | None:
        """The user only breaks a tie, since the calls of a service name their tokens."""
        if call is None:
            return None
        place = (database.storable(call.machine), database.storable(call.workspace))
        return max((each for each in self._heads if each[1:] == place), key=lambda s: s.user == call.user, default=None)

    def _gateway_source_of(self, log: Log) -> LogSource | None:
        copies = (source for source in self._heads if source.machine == GATEWAY)
        return next((each for each in copies if any(log.hash_at(seq) == mark for seq, mark in self._heads[each])), None)

    def without_log(self, workspace: str | None) -> Iterator[tuple[LogSource, Anchor]]:
        """What was pushed from a workspace here, or from any, that has no log now. Each comes with its latest head."""
        for path, source in self._local.items():
            if workspace in (None, source.workspace) and not path.exists():
                yield source, max(self._heads[source])


def _is_from_here(source: LogSource) -> bool:
    if source.machine == GATEWAY:
        return os.path.isdir(os.path.dirname(source.workspace))
    return source[:2] == (user_name(), os.uname().nodename)


def _live_log(workspace: str) -> Path:
    """Unlike `log_path`, it makes no folder."""
    return state_dir() / "workspaces" / workspace_key(workspace) / database.FILE_NAME
