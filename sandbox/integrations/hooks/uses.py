"""From what an agent's own tool was told to the paths that it will reach on the host."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from sandbox.errors import ToolError
from sandbox.fs.diffs import MAX_FILE
from sandbox.fs.files import Stamp, stamp
from sandbox.fs.paths import read_regular
from sandbox.integrations.hooks import searches
from sandbox.integrations.hooks.events import Edit, EventError, FileEdit, Json, Other, Read, Search, is_unicode
from sandbox.model import Change
from sandbox.pipeline.special_tools import ExternalAccess, ExternalTool
from sandbox.policy.judge_paths import display_path

if TYPE_CHECKING:
    from sandbox.integrations.hooks.mirror import Mirror
    from sandbox.workspace.door import Workspace


class Reach:
    """Works out one call. Nothing is changed before `prepare`."""

    def __init__(
        self,
        workspace: Workspace,
        cwd: str,
        mirror: Mirror,
        owns: Callable[[str, bool], bool],
        own_scratch: tuple[str, ...],
    ) -> None:
        self._workspace, self._mirror, self._owns, self._own_scratch = workspace, mirror, owns, own_scratch
        self._scene = workspace.policy_context(cwd)
        self._reads: dict[str, None] = {}
        self._edits: dict[str, None] = {}
        self._strangers: set[str] = set()
        self._outgoing: dict[str, bytes | None] = {}
        self._incoming: dict[str, Stamp | None] = {}
        self.arguments: Json = {}
        """Those to set in the agent's call."""
        self.note = ""
        self.agents_own = False
        """Whether it reaches something that is the agent's to guard."""

    def use(self, tool: str, arguments: Json, meaning: Read | Edit | Search | Other) -> tuple[ExternalTool, Json]:
        if isinstance(meaning, Other):
            return ExternalTool(
                tool, ExternalAccess(hosts=_hosts(meaning.urls), understood=False, obstacle=meaning.obstacle)
            ), arguments
        obstacle, files = "", meaning.files if isinstance(meaning, Edit) else ()
        if isinstance(meaning, Edit):
            first = files[0].path
        else:
            first = meaning.path if isinstance(meaning, Read) else meaning.places[0][0] if meaning.places else "."
        try:
            if isinstance(meaning, Search):
                self._search(meaning, arguments)
            elif isinstance(meaning, Read):
                self._add(meaning.path)
            for file in files:
                self._add(file.path, writing=True)
        except ToolError as error:
            obstacle = str(error)
        if meaning.pin and self._absolute(first) != arguments.get(meaning.pin):
            self.arguments[meaning.pin] = pinned = self._resolved(first)
            if not is_unicode(pinned):
                obstacle = f"{first} leads to a name that is not UTF-8. Use a shell command."
        access = ExternalAccess(
            tuple(self._reads),
            tuple(self._edits),
            lambda: tuple(map(self._change, files)),
            host_tmp_paths=frozenset(self._strangers),
            obstacle=obstacle,
        )
        return ExternalTool(meaning.tool, access), {"path": first, **arguments}

    def prepare(self) -> None:
        """Just before the tool may run."""
        for path, content in self._outgoing.items():
            self._mirror.copy_out(path, content)
        self._incoming = {path: stamp(path) for path in self._edits if self._scene.in_scratch(path)}

    def conclude(self) -> None:
        """After the tool has run."""
        for path, was in self._incoming.items():
            self._mirror.copy_in(self._workspace, path, was)

    def _absolute(self, text: str) -> str:
        return os.path.join(self._scene.cwd, text)

    def _resolved(self, text: str) -> str:
        return os.path.realpath(self._scene.home + text[1:] if f"{text}/"[:2] == "~/" else self._absolute(text))

    def _add(self, text: str, writing: bool = False) -> None:
        """Tools differ on whether `..` or a link is followed first, and some act on a link itself. All are judged."""
        plain = os.path.normpath(self._absolute(text))
        paths = [self._resolved(text)]
        if ".." in text or text.startswith("~"):
            paths += [os.path.realpath(self._absolute(text)), os.path.realpath(plain)]
        if os.path.islink(plain):
            link = os.path.join(os.path.realpath(os.path.dirname(plain)), os.path.basename(plain))
            paths += [link] * self._scene.in_workspace(link)
        for path in dict.fromkeys(paths):
            outside = not self._scene.in_workspace(path)
            if outside and self._owns(path, writing) and not self._workspace.policy.hidden(path, self._scene):
                self.agents_own = True
                continue
            (self._edits if writing else self._reads)[path] = None
            if self._scene.in_scratch(path):
                self._bridge(path, writing)

    def _bridge(self, path: str, writing: bool) -> None:
        content = self._mirror.inside(self._workspace, path)
        if self._mirror.is_free(self._workspace, path, self._own_scratch):
            self._outgoing[path] = content
        elif content is None or writing:
            if writing or os.path.lexists(path):
                self._strangers.add(path)
        elif content != read_regular(path, len(content)):
            raise ToolError(
                f"The sandbox has its own {path}, but this tool would look at the host's. Use a shell command."
            )

    def _search(self, search: Search, arguments: Json) -> None:
        for folder, pattern in search.places:
            for start, names in searches.starts(folder, pattern):
                self._add(start)
                root = self._resolved(start)
                if not os.path.isdir(root):
                    continue
                hidden = self._workspace.lanes.guard.hidden_under(root)
                if not search.exclude:
                    searches.refuse_if_reached(hidden, names, search.contents, self._scene.workspace)
                elif hidden:
                    globs = searches.exclusions(hidden, root, self._scene.cwd)
                    self.arguments[search.exclude] = " ".join(
                        [str(arguments.get(search.exclude) or ""), *globs]
                    ).strip()
                    left_out = ", ".join(display_path(path, self._scene) for path in hidden[:5]) + ", ..." * (
                        len(hidden) > 5
                    )
                    self.note = (
                        f"The sandbox left hidden paths, and any of the same name, out of this search: {left_out}."
                    )
                for link in searches.links_among(root, names) if search.follows_links else ():
                    self._add(link)

    def _change(self, file: FileEdit) -> Change:
        path = self._resolved(file.path)
        before = read_regular(path, MAX_FILE)
        if before is None and os.path.exists(path):
            before = b"\0"  # Shown as a file with no diff.
        return file.describe(display_path(path, self._scene), before)


def _hosts(urls: tuple[str, ...]) -> tuple[str, ...]:
    with suppress(ValueError):
        # The agents read URLs as browsers do.
        plain = (re.sub(r"^\s*(\w+):/*", r"\1://", url.replace("\\", "/")) for url in urls)
        return tuple(unquote(host) for url in plain if (host := urlsplit(url).hostname))
    raise EventError("That is not a URL.")
