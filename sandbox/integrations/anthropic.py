"""Anthropic's Messages API. The SDK itself is not needed.

Calls of Anthropic's built-in bash and text editor are translated into calls of the sandbox's own tools.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from sandbox.errors import ToolError
from sandbox.integrations.model_api import (
    CUT_OFF,
    Box,
    Json,
    ModelApi,
    ModelCall,
    Plan,
    SandboxCall,
    batch,
    field,
    listed,
)
from sandbox.integrations.results import for_model
from sandbox.integrations.schemas import definition
from sandbox.model import Result, Status
from sandbox.tools.registry import decode_arguments

_CUT_SHORT = ("max_tokens", "model_context_window_exceeded", "refusal")
_REPLACED = ("bash", "write_file", "edit_file")
"""The tools that are not offered beside the built-in ones."""
_EDITOR = "str_replace_based_edit_tool"
_EDITOR_NAMES = (_EDITOR, "str_replace_editor")
"""The second is its name in older versions."""


class AnthropicMessages(ModelApi[Box]):
    _via = "anthropic"

    def __init__(self, box: Box, *, built_in: bool = False) -> None:
        """With `built_in`, `tools` offers Anthropic's own bash and text editor. `run` takes their calls either way."""
        super().__init__(box)
        self._built_in = built_in

    @property
    def tools(self) -> list[Any]:
        # Never strict: the API compiles all strict tools into one grammar, and refuses a request if that is too large.
        ours = [definition(tool) for tool in self.box.tools if not (self._built_in and tool.name in _REPLACED)]
        theirs = [{"type": "bash_20250124", "name": "bash"}, {"type": "text_editor_20250728", "name": _EDITOR}]
        return [
            *(theirs if self._built_in else ()),
            *({"name": tool.name, "description": tool.description, "input_schema": tool.parameters} for tool in ours),
        ]

    def _calls(self, response: object) -> list[ModelCall]:
        content = field(response, "content") if field(response, "role") or not field(response, "type") else None
        if isinstance(content, str):
            return []
        blocks = listed(response if content is None else content, "a message or its content blocks")
        # The SDK also parses the arguments of a call that was cut off. Running it could write half a file.
        cut = blocks[-1] if blocks and field(response, "stop_reason") in _CUT_SHORT else None
        return [
            ModelCall(field(block, "id"), field(block, "name"), field(block, "input"), complete=block is not cut)
            for block in blocks
            if field(block, "type") == "tool_use"
        ]

    def _plan(self, calls: Sequence[ModelCall]) -> Plan:
        results: list[Result] = []
        for restarts, group in groupby(calls, _restarts):
            if restarts:
                for call in group:
                    results += yield from self._restart(call)
            else:
                results += yield from self._run_batch(list(group))
        return results

    def _run_batch(self, calls: Sequence[ModelCall]) -> Plan:
        asked = list(map(self._translated, calls))
        results = yield from batch(asked)
        again = (
            _view_as_folder(first, result) if self._is_editor_call(call) else result
            for call, first, result in zip(calls, asked, results, strict=True)
        )
        return (yield from batch(list(again)))

    def _translated(self, call: ModelCall) -> SandboxCall | Result:
        if not call.complete:
            return CUT_OFF
        if self._is_editor_call(call):
            return _editor_call(call.arguments)
        return call.name, _without_restart(call) if call.name == "bash" else call.arguments

    def _is_editor_call(self, call: ModelCall) -> bool:
        return call.name in _EDITOR_NAMES and call.name not in self.box.tools

    def _restart(self, call: ModelCall) -> Plan:
        """Go back to the workspace's top. Each command has a new shell, so there is nothing else to reset."""
        [result] = yield [("bash", {"command": f"cd {shlex.quote(self.box.workdir)}"})]
        if result.status is not Status.OK:
            return [result]
        if field(call.arguments, "command"):
            return (yield [("bash", _without_restart(call))])
        return [replace(result, output=f"The shell was restarted in {self.box.workdir}. Background jobs go on.")]

    def _messages(self, answered: Sequence[tuple[ModelCall, Result]]) -> Iterator[Json]:
        yield {"role": "user", "content": [_tool_result(call, result) for call, result in answered]}


def _restarts(call: ModelCall) -> bool:
    return call.complete and call.name == "bash" and field(call.arguments, "restart") is True


def _without_restart(call: ModelCall) -> Any:
    if not isinstance(call.arguments, dict):
        return call.arguments
    return {name: value for name, value in call.arguments.items() if name != "restart"}


def _tool_result(call: ModelCall, result: Result) -> Json:
    text, pictures = for_model(result)
    images = [
        {"type": "image", "source": {"type": "base64", "media_type": picture.mime_type, "data": picture.base64}}
        for picture in pictures
    ]
    return {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": text}, *images] if images else text,
        "is_error": result.status is not Status.OK,
    }


def _editor_call(arguments: object) -> SandboxCall | Result:
    """The file tool's call for a call of the text editor, or an error in the editor's own terms."""
    try:
        return _editor_command(decode_arguments(arguments))
    except ToolError as error:
        return Result(Status.ERROR, str(error))


def _view_as_folder(asked: SandboxCall | Result, result: Result) -> SandboxCall | Result:
    """The call that lists a folder, if the editor's `view` turned out to name one. Otherwise the result as it is."""
    if not isinstance(asked, Result) and asked[0] == "read_file" and result.data.get("errno") == "EISDIR":
        return "directory_tree", {"path": field(asked[1], "path"), "depth": 2}
    return result


def _editor_command(given: Mapping[str, Any]) -> SandboxCall:
    command = given.get("command")

    def needed(name: str, *other_names: str) -> Any:
        for key in (name, *other_names):
            if given.get(key) is not None:
                return given[key]
        raise ToolError(f"{command} needs {name}.")

    match command:
        case "view":
            return "read_file", {"path": needed("path"), **_view_lines(given.get("view_range"))}
        case "create":
            return "write_file", {"path": needed("path"), "content": needed("file_text")}
        case "str_replace":
            new = "" if given.get("new_str") is None else given["new_str"]
            return "edit_file", {"path": needed("path"), "old_string": needed("old_str"), "new_string": new}
        case "insert":
            where = {"path": needed("path"), "insert_line": needed("insert_line")}
            return "edit_file", {**where, "new_string": needed("insert_text", "new_str")}
    raise ToolError(f"command must be view, create, str_replace or insert, not {command!r:.80}.")


def _view_lines(view_range: object) -> dict[str, int]:
    match view_range:
        case None | []:
            return {}
        case [int(first), -1] if first >= 0:
            return {"offset": first}
        case [int(first), int(last)] if 0 <= first <= last > 0:
            return {"offset": first, "limit": last - max(first, 1) + 1}
    raise ToolError("view_range must be [first, last]: lines counted from 1, and -1 as last for the end of the file.")
