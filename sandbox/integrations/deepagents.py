"""A backend for LangChain's deepagents. Each of its operations is a call of the tool made for that.

Its own `BaseSandbox` sends generated scripts through the shell instead, in which no rule could see a path.
"""

from __future__ import annotations

import asyncio
import os
import shlex
from base64 import b64encode
from collections.abc import Iterator
from typing import Any

from sandbox.cancel import Cancel
from sandbox.errors import SetupError
from sandbox.fs.encoding import encoding_of, spelled
from sandbox.fs.paths import within
from sandbox.integrations.extras import extra
from sandbox.integrations.prompt import HOW_COMMANDS_RUN
from sandbox.integrations.results import file_bytes, followed_by_notes, is_look_alike, output_streams
from sandbox.model import Commands, Result, Status
from sandbox.places import workspace_key
from sandbox.remote.boxes import AnySandbox
from sandbox.service.exits import exit_code

with extra("deepagents"):
    from deepagents.backends.protocol import (
        DeleteResult,
        EditResult,
        ExecuteResponse,
        FileDownloadResponse,
        FileInfo,
        FileUploadResponse,
        GlobResult,
        GrepMatch,
        GrepResult,
        LsResult,
        ReadResult,
        SandboxBackendProtocol,
        WriteResult,
    )
    from deepagents.backends.sandbox import MAX_BINARY_BYTES
    from deepagents.backends.utils import compile_grep_include_glob

MAX_OUTPUT = 1 << 20
"""Bytes of each of a command's streams that are returned whole."""
MAX_FOUND = 10_000
"""Files or lines from one search."""

_VIA = "deepagents"
_ARTIFACTS = ("large_tool_results", "conversation_history", "blobs")
"""Folders that deepagents keeps at the root of the file system. No lane can write there, so they move to /tmp."""
_ARTIFACTS_ROOT = "/tmp/deepagents"
_ERRORS = {
    "ENOENT": "file_not_found",
    "EISDIR": "is_directory",
    "ENOTDIR": "invalid_path",
    **dict.fromkeys(("EACCES", "EPERM", "EROFS"), "permission_denied"),
}

_PROMPT = """\
Your tools run in a sandbox, under the user's policy. The project is in {workspace}, where each command starts.

- {commands}
- Where a result tells you to, make `# sandbox: network` or `# sandbox: direct` a command's first line. That asks for \
the network, or for the real workspace and its background jobs, and may interrupt the user.
- glob and grep skip hidden secrets, ignored files and dependency folders. To search such a folder, give it as the path.
- Lines like [sandbox: ...] say how the sandbox may have shaped a result. A denied call changed nothing: follow the \
reason given, and never seek the same effect by another route.
"""


class SandboxBackend(SandboxBackendProtocol):
    """The `backend` for `create_deep_agent`. The sandbox's approver is asked, and its owner closes it."""

    def __init__(self, box: AnySandbox) -> None:
        if not isinstance(box, AnySandbox):
            raise SetupError(f"SandboxBackend takes a Sandbox, for async agents too, not {type(box).__name__}.")
        self.box = box
        self._commands = box.policy.commands
        self.system_prompt = _PROMPT.format(workspace=box.workdir, commands=HOW_COMMANDS_RUN[self._commands])

    @property
    def id(self) -> str:
        return f"sandbox-{workspace_key(self.box.workspace)}"

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return self._execute(command, timeout, Cancel())

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        cancel = Cancel()
        try:
            return await asyncio.to_thread(self._execute, command, timeout, cancel)
        except asyncio.CancelledError:
            cancel.cancel()
            raise

    def ls(self, path: str) -> LsResult:
        entries: list[FileInfo] = []
        for page in self._pages("list_directory", path=self._sandbox_path(path), limit=MAX_FOUND):
            if page.status is not Status.OK:
                return LsResult(error=_error_text(path, page))
            for row in page.data["entries"]:
                entry = FileInfo(path=self._absolute(page.data["path"], row["name"]), is_dir=row["kind"] == "folder")
                if "size" in row:
                    entry["size"] = row["size"]
                entries.append(entry)
        return LsResult(entries=entries)

    def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> ReadResult:
        if limit <= 0:
            return ReadResult(file_data={"content": "", "encoding": "utf-8"}, no_lines_requested=True)
        path = self._sandbox_path(file_path)
        page = self._call("read_file", path=path, offset=max(offset, 0) + 1, limit=limit, raw=True)
        if page.status is not Status.OK:
            return ReadResult(error=_error_text(file_path, page))
        data, binary = page.data, page.data["type"] != "text"
        if binary and data["size"] > MAX_BINARY_BYTES:
            why = f"Binary file exceeds maximum preview size of {MAX_BINARY_BYTES} bytes"
            return ReadResult(error=f"File '{file_path}': {why}")
        text = data.get("content", "").removesuffix("\n")
        if binary or data["clipped"]:
            whole = self._call("read_file", path=path, encoding="base64")
            if whole.status is not Status.OK:
                return ReadResult(error=_error_text(file_path, whole))
            if binary:
                return ReadResult(file_data={"content": whole.data["content"], "encoding": "base64"})
            text = _lines(file_bytes(whole), data["start_line"], data["end_line"])
        if data["end_line"] < data["start_line"]:
            return ReadResult(file_data={"content": "", "encoding": "utf-8"})
        return ReadResult(
            file_data={"content": text, "encoding": "utf-8"},
            total_lines=data["total_lines"],
            start_line=data["start_line"],
            end_line=data["end_line"],
            next_offset=data["end_line"] if data["next"] else None,
        )

    def write(self, file_path: str, content: str) -> WriteResult:
        path = self._sandbox_path(file_path)
        result = self._call("write_file", path=path, content=content)
        return WriteResult(path=path) if result.status is Status.OK else WriteResult(error=result.output)

    def edit(self, file_path: str, old_string: str, new_string: str, replace_all: bool = False) -> EditResult:
        path = self._sandbox_path(file_path)
        change = {"old_string": old_string, "new_string": new_string, "replace_all": replace_all}
        result = self._call("edit_file", path=path, fuzzy=False, raw=True, **change)
        if result.status is Status.OK:
            return EditResult(path=path, occurrences=result.data["replacements"])
        if result.data.get("matches", 0) > 1:
            return EditResult(error=f"The string appears multiple times. {result.output}")
        return EditResult(error=_error_text(file_path, result))

    def delete(self, file_path: str) -> DeleteResult:
        path = self._sandbox_path(file_path)
        result = self._call("bash", command=shlex.join(["rm", "-r", "--", path]))
        return DeleteResult(path=path) if result.status is Status.OK else DeleteResult(error=result.output)

    def glob(self, pattern: str, path: str | None = None) -> GlobResult:
        root = self._sandbox_path(path or ".")
        pattern = "/" + pattern.removeprefix(f"{root}/") if pattern.startswith(f"{root}/") else pattern
        try:
            fits = compile_grep_include_glob(pattern)  # Their globs differ from ours on names with a leading dot.
        except ValueError as error:
            return GlobResult(error=str(error))
        ours = "./" + pattern.lstrip("/") if "/" in pattern else f"**/{pattern}"
        matches: list[FileInfo] = []
        for page in self._pages("glob", pattern=ours, path=root, limit=MAX_FOUND):
            if page.status is not Status.OK:
                return GlobResult(error=_error_text(root, page))
            start = self.box.resolve(root).rstrip("/") + "/"
            found = (self._absolute(name) for name in page.data["files"])
            matches += [{"path": file, "is_dir": False} for file in found if fits(file.removeprefix(start))]
            if len(matches) >= MAX_FOUND and page.data["next"]:
                return GlobResult(matches=matches, truncated=True, truncation_reason="budget")
        return GlobResult(matches=matches)

    def grep(
        self, pattern: str, path: str | None = None, glob: str | None = None, *, max_count: int | None = None
    ) -> GrepResult:
        root, max_matches = self._sandbox_path(path or "."), MAX_FOUND if max_count is None else max(max_count, 0)
        matches: list[GrepMatch] = []
        # When the matches exceed its limit, grep lists only a few lines of each file. So set one that none reach.
        for page in self._pages("grep", pattern=pattern, path=root, glob=glob, literal=True, limit=1 << 40):
            if page.status is not Status.OK:
                return GrepResult(error=_error_text(root, page))
            for hit in page.data["matches"]:
                matches.append({"path": self._absolute(hit["path"]), "line": hit["line"], "text": hit["text"]})
            if len(matches) >= max_matches:
                break
        return GrepResult(matches=matches[:max_matches], truncated=page.data["total"] > max_matches)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        results = self._transfer("write_file", [(path, {"content": b64encode(data).decode()}) for path, data in files])
        return [
            FileUploadResponse(path, _transfer_error(result)) for (path, _), result in zip(files, results, strict=True)
        ]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        results = self._transfer("read_file", [(path, {}) for path in paths])
        return [
            FileDownloadResponse(path, None, error)
            if (error := _transfer_error(result))
            else FileDownloadResponse(path, file_bytes(result))
            for path, result in zip(paths, results, strict=True)
        ]

    def _execute(self, command: str, timeout: int | None, cancel: Cancel) -> ExecuteResponse:
        seconds = self.box.policy.limits.max_timeout if timeout == 0 else timeout
        result = self._call("bash", cancel, command=command, timeout=seconds)
        if result.ending is None:
            return ExecuteResponse(result.output, exit_code(result))
        streams = output_streams(result)
        for index, stream in enumerate(streams):
            if arguments := stream.read_arguments(MAX_OUTPUT):
                streams[index] = stream.completed(self._call("read_file", **arguments))
        stdout, stderr = (stream.text for stream in streams)
        output = stdout.removesuffix("\n") + "\n" + stderr if stdout and stderr else stdout + stderr
        return ExecuteResponse(
            followed_by_notes(output, result), exit_code(result), not all(stream.whole for stream in streams)
        )

    def _transfer(self, tool: str, files: list[tuple[str, dict[str, str]]]) -> list[Result]:
        """Upload or download as one batch, so that a person is asked once. The protocol refuses relative paths."""
        calls = [
            (tool, {"path": self._sandbox_path(path), "encoding": "base64", **args})
            for path, args in files
            if os.path.isabs(path)
        ]
        results = iter(self.box.call_many(calls, cwd=self.box.workdir, via=_VIA))
        return [next(results) if os.path.isabs(path) else Result(Status.ERROR, "invalid_path") for path, _ in files]

    def _call(self, tool: str, cancel: Cancel | None = None, /, **args: Any) -> Result:
        return self.box.call(tool, args, cwd=self.box.workdir, via=_VIA, cancel=cancel or Cancel())

    def _pages(self, tool: str, **args: Any) -> Iterator[Result]:
        """The result of a call, and then of each call that the one before names as its next page."""
        while args:
            page = self._call(tool, **args)
            yield page
            args = page.data.get("next") or {}

    def _sandbox_path(self, path: str) -> str:
        """The absolute path that deepagents means.

        It puts a slash before every path, so a path is taken to be in the workspace unless it is plainly the host's.
        """
        top = path.lstrip("/").partition("/")[0]
        is_plain = self._commands is Commands.IN_ROOT or within(path, self.box.workdir)
        if is_plain or not os.path.isabs(path) or (top and self._is_host_path(path, top)):
            return os.path.join(self.box.workdir, path).removesuffix("/.")
        base = _ARTIFACTS_ROOT if top in _ARTIFACTS else self.box.workdir
        return base + path.rstrip("/")

    def _is_host_path(self, path: str, top: str) -> bool:
        """Whether a path, whose first folder is `top`, is the host's. A project's own `lib` or `bin` comes first."""
        workspace = self.box.workspace
        if top == "tmp" or not os.path.lexists(f"{workspace}/{top}"):
            return os.path.lexists(f"/{top}")
        return os.path.lexists(path) and not os.path.lexists(workspace + path)

    def _absolute(self, *names: str) -> str:
        return os.path.normpath(os.path.join(self.box.workdir, *names))


def _lines(data: bytes, first: int, last: int) -> str:
    return spelled("\n".join(encoding_of(data).decode(data).split("\n", last)[first - 1 : last]))


def _error_text(path: str, result: Result) -> str:
    return f"'{path}' was not found. {result.output}" if result.data.get("errno") == "ENOENT" else result.output


def _transfer_error(result: Result) -> str | None:
    """The protocol's name for a failed transfer, or our own words where it has none."""
    if result.status is Status.OK:
        return "file_not_found" if is_look_alike(result) else None
    if result.status is Status.DENIED:
        return "permission_denied"
    return _ERRORS.get(result.data.get("errno", ""), result.output)
