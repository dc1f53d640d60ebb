"""One call's searches: ripgrep if the lane has it, else the fallback, and then what git tracks in ignored places."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, TypeVar

from sandbox.errors import ToolError
from sandbox.lanes.lane_files import FileKind, Files
from sandbox.text import plural
from sandbox.tools.search.engine import Engine, Findings, Missing, Query
from sandbox.tools.search.globs import with_names
from sandbox.tools.search.links import LinkWalk
from sandbox.tools.search.programs import Programs
from sandbox.tools.search.ripgrep import Ripgrep
from sandbox.tools.search.scope import Scope
from sandbox.tools.wording import shown

if TYPE_CHECKING:
    from sandbox.tools.base import ToolContext

T = TypeVar("T")

_FEW = 4000
"""Entries that one thread lists before several have started."""
_FOR_A_HINT = 2.0


class Searcher:
    def __init__(self, context: ToolContext) -> None:
        self.context = context
        self.files = Files(context.runner)
        self._programs = Programs(context)
        self._engine: Engine = Ripgrep(self._programs)

    def scope(self, root: str, everything: bool, named: Sequence[str] = ()) -> Scope:
        return Scope(root, self.context, self._programs, everything, named)

    def list_files(self, scope: Scope, names: Sequence[str], depth: int | None = None) -> tuple[list[str], list[str]]:
        """As `Engine.list_files`, with the links that lead to no folder. `depth` may be overstepped."""
        walk = LinkWalk(scope.twin(), self._programs, depth)
        walk.step()
        few = not walk.rest and walk.size < _FEW
        with _meanwhile(walk.finish) if walk.rest else nullcontext():
            paths, unreadable = self._using(lambda engine: engine.list_files(scope, names, depth, few))
        paths += walk.links(names)
        if extra := self._extra(scope, names, sniff=False).get(FileKind.FILE):
            paths = list(dict.fromkeys(paths + extra))
        return paths, unreadable

    def search_folder(self, query: Query, scope: Scope, names: Sequence[str]) -> Findings:
        findings = self._using(lambda engine: engine.search_folder(query, scope, names))
        if isinstance(self._engine, Ripgrep) and (extra := self._extra(scope, names, sniff=True)):
            findings.unreadable += extra.get(FileKind.UNREADABLE, ())
            findings.add(self.search_files(query, scope.root, extra.get(FileKind.FILE, ())))
            binary = extra.get(FileKind.BINARY, ())
            findings.binary += self.search_files(query._replace(most=1), scope.root, binary).counts
        return findings

    def search_files(self, query: Query, root: str, paths: Sequence[str]) -> Findings:
        return self._using(lambda engine: engine.search_files(query, root, paths))

    @contextmanager
    def for_a_hint(self) -> Iterator[None]:
        """Round a search that the call did not ask for. It gets little time, and if it fails, the block just ends."""
        self._programs.hurry(_FOR_A_HINT)
        with suppress(ToolError):
            yield

    def not_searched(self, binary: Sequence[str], unreadable: Sequence[str]) -> list[str]:
        """A line that owns up to what was left out, given the absolute paths."""
        scene, policy = self.context.scene, self.context.policy
        hidden = {path for path in unreadable if policy.hidden(path, scene) or policy.hidden(path, scene, folder=True)}
        groups = (
            ("binary file", binary, " that matched"),
            ("unreadable path", set(unreadable) - hidden, ""),
            ("unreadable path", hidden, " hidden by the policy"),
        )
        told = [
            f"{plural(len(paths), noun)}{which} ({', '.join(shown(path, scene) for path in sorted(paths)[:3])}"
            f"{', ...' * (len(paths) > 3)})"
            for noun, paths, which in groups
            if paths
        ]
        return [f"[Skipped {'; '.join(told)}.]"] if told else []

    def _extra(self, scope: Scope, names: Sequence[str], *, sniff: bool) -> dict[FileKind, list[str]]:
        paths = with_names(scope.tracked_but_ignored(), names)
        by_kind: dict[FileKind, list[str]] = {}
        for path, facts in zip(paths, self.files.probe([scope.prefix + p for p in paths], sniff=sniff), strict=True):
            by_kind.setdefault(facts.kind, []).append(path)
        return by_kind

    def _using(self, work: Callable[[Engine], T]) -> T:
        try:
            return work(self._engine)
        except Missing:
            from sandbox.tools.search.gnu import Gnu

            self._engine = Gnu(self._programs, self.files)
            return work(self._engine)


@contextmanager
def _meanwhile(work: Callable[[], None]) -> Iterator[None]:
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(work)
        yield
        done.result()
