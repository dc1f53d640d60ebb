"""The tools that a sandbox offers, and the checking of a model's arguments against them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from pkgutil import resolve_name
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from sandbox.errors import SetupError, ToolError
from sandbox.tools.base import BaseTool

BUILT_IN_TOOLS = {
    "bash": "bash:Bash",
    "read_file": "read_file:ReadFile",
    "write_file": "write_file:WriteFile",
    "edit_file": "edit_file:EditFile",
    "glob": "glob:GlobTool",
    "grep": "grep:Grep",
    "list_directory": "list_directory:ListDirectory",
    "directory_tree": "directory_tree:DirectoryTree",
    "list_jobs": "job_tools:ListJobs",
    "job_output": "job_tools:JobOutput",
    "job_input": "job_tools:JobInput",
    "stop_job": "job_tools:StopJob",
    "changes": "changes:ChangesTool",
}
"""The module and the class of each built-in tool. The module is imported when the tool is first used."""

MAX_PROBLEMS = 5
"""Wrong arguments that one error names."""


class Registry:
    """One sandbox's tools by name: those that are built in, and then the user's own."""

    def __init__(self, tools: Iterable[BaseTool[Any]] = ()) -> None:
        self._tools: dict[str, BaseTool[Any] | None] = dict.fromkeys(BUILT_IN_TOOLS)
        for tool in tools:
            self.add(tool)

    def add(self, tool: BaseTool[Any]) -> None:
        if not isinstance(tool, BaseTool):
            raise SetupError(f"{tool!r} is not a tool. Decorate the function with @sandbox.tool.")
        if tool.name in self._tools or tool.name in ("undo", "rewind"):
            raise SetupError(f"There is already a tool named {tool.name}. Choose another with @tool(name=...).")
        self._tools[tool.name] = tool

    def __iter__(self) -> Iterator[BaseTool[Any]]:
        return (self[name] for name in list(self._tools))

    def added(self) -> list[BaseTool[Any]]:
        """The user's own."""
        return [self[name] for name in self._tools if name not in BUILT_IN_TOOLS]

    def __contains__(self, name: str) -> bool:
        return name in self._tools

    def __getitem__(self, name: str) -> BaseTool[Any]:
        if name not in self._tools:
            names = list(self._tools)
            raise ToolError(f"There is no tool named {name[:80]!r}.{_suggest(name, names)} Tools: {', '.join(names)}.")
        tool = self._tools[name]
        if tool is None:
            tool = self._tools[name] = resolve_name(f"sandbox.tools.{BUILT_IN_TOOLS[name]}")()
        return tool


def decode_arguments(arguments: object) -> Mapping[str, Any]:
    """The arguments that a model sent, which may be JSON text, as a mapping."""
    if isinstance(arguments, str | bytes):
        try:
            arguments = json.loads(arguments) if arguments.strip() else None
        except (ValueError, RecursionError) as error:
            raise ToolError(f"The arguments are not valid JSON: {error}. Send one JSON object.") from None
    if arguments is None:
        return {}
    if not isinstance(arguments, Mapping):
        raise ToolError(f"The arguments must be a JSON object of names and values, not {type(arguments).__name__}.")
    return dict(arguments)


def validate(tool: BaseTool[Any], arguments: Mapping[str, Any]) -> BaseModel:
    """Check the arguments. Null stands for an optional one left out, as strict function calling sends it."""
    model: type[BaseModel] = tool.arguments
    if any(value is None for value in arguments.values()):
        required = {field.alias or name for name, field in model.model_fields.items() if field.is_required()}
        arguments = {name: value for name, value in arguments.items() if value is not None or name in required}
    try:
        return model.model_validate(arguments)
    except ValidationError as error:
        names = [field.alias or name for name, field in model.model_fields.items()]
        problems = [_problem(detail, names) for detail in error.errors()[:MAX_PROBLEMS]]
        takes = ", ".join(names) or "no arguments"
        raise ToolError(f"Wrong arguments for {tool.name}. {' '.join(problems)} It takes: {takes}.") from None


def _problem(detail: ErrorDetails, names: list[str]) -> str:
    field = ".".join(map(str, detail["loc"]))[:80]
    if detail["type"] == "missing":
        return f"{field} is required."
    if detail["type"] == "extra_forbidden":
        return f"{field} is not an argument.{_suggest(field, names)}"
    message = detail["msg"].removeprefix("Value error, ").removesuffix(".")
    return f"{field}: {message}." if field else f"{message}."


def _suggest(name: str, names: list[str]) -> str:
    nearest = get_close_matches(name[:80].lower(), names, n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""
