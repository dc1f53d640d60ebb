"""Calls of Anthropic's built-in text editor, as calls of the file tools."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sandbox.errors import ToolError
from sandbox.integrations.model_api import Asked, field
from sandbox.model import Result, Status
from sandbox.tools.registry import decode

NAME = "str_replace_based_edit_tool"
NAMES = (NAME, "str_replace_editor")
"""The second is its name in older versions."""


def translate(arguments: object) -> Asked | Result:
    """The call to make, or an error in the editor's own terms."""
    try:
        return _translate(decode(arguments))
    except ToolError as error:
        return Result(Status.ERROR, str(error))


def follow_up(asked: Asked | Result, result: Result) -> Asked | Result:
    """`view` also takes a folder, and only the lane knows which a path is."""
    if not isinstance(asked, Result) and asked[0] == "read_file" and result.data.get("errno") == "EISDIR":
        return "directory_tree", {"path": field(asked[1], "path"), "depth": 2}
    return result


def _translate(given: Mapping[str, Any]) -> Asked:
    command = given.get("command")

    def needed(name: str, *other_names: str) -> Any:
        for key in (name, *other_names):
            if given.get(key) is not None:
                return given[key]
        raise ToolError(f"{command} needs {name}.")

    match command:
        case "view":
            return "read_file", {"path": needed("path"), **_lines(given.get("view_range"))}
        case "create":
            return "write_file", {"path": needed("path"), "content": needed("file_text")}
        case "str_replace":
            new = "" if given.get("new_str") is None else given["new_str"]
            return "edit_file", {"path": needed("path"), "old_string": needed("old_str"), "new_string": new}
        case "insert":
            where = {"path": needed("path"), "insert_line": needed("insert_line")}
            return "edit_file", {**where, "new_string": needed("insert_text", "new_str")}
    raise ToolError(f"command must be view, create, str_replace or insert, not {command!r:.80}.")


def _lines(view_range: object) -> dict[str, int]:
    match view_range:
        case None | []:
            return {}
        case [int(first), -1] if first >= 0:
            return {"offset": first}
        case [int(first), int(last)] if 0 <= first <= last > 0:
            return {"offset": first, "limit": last - max(first, 1) + 1}
    raise ToolError("view_range must be [first, last]: lines counted from 1, and -1 as last for the end of the file.")
