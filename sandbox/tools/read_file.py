"""read_file: a page of a file, its outline, its matching parts, or its bytes."""

from __future__ import annotations

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from sandbox.errors import ToolDenied, ToolError
from sandbox.model import Effect, Status
from sandbox.policy import Intent, PolicyContext
from sandbox.tools.base import Arguments, Outcome, Tool, ToolContext
from sandbox.tools.paths import Word, located
from sandbox.tools.reading import Reading
from sandbox.tools.wording import call_text, following, shown

_BUDGET = 150_000
"""Characters of file text in one result."""
_LEAST = 4_000


class ReadFileArguments(Arguments):
    path: Word | None = Field(None, description="The file, absolute or from the working directory.")
    paths: list[Word] | None = Field(None, max_length=100, description="Several files to read in one call.")
    offset: int = Field(1, ge=0, le=1 << 48, description="The first line to show, counted from 1.")
    limit: int = Field(2000, ge=1, description="The most lines to show.")
    byte_offset: int = Field(
        0, ge=0, le=1 << 48, description="For the rest of a clipped line: the byte within line `offset` to go on from."
    )
    outline: bool = Field(False, description="List the classes and functions, with line numbers, in place of the text.")
    search: Word | None = Field(None, description="A regex. Show only the lines that match it, and those around them.")
    context_lines: int = Field(5, ge=0, le=100, description="Lines to show on both sides of each match of `search`.")
    encoding: Literal["text", "base64"] = Field(
        "text", description="`base64` is for programs: it puts the file's bytes in the result's data, and shows none."
    )

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.path is None and not self.paths:
            raise ValueError("give path or paths")
        if self.outline + bool(self.search) + (self.encoding == "base64") > 1:
            raise ValueError("outline, search and base64 exclude each other")
        if self.encoding == "base64" and self.paths:
            raise ValueError("base64 reads one path at a time")
        return self

    @property
    def named(self) -> list[str]:
        return list(dict.fromkeys([*filter(None, [self.path]), *(self.paths or ())])) or [""]


class ReadFile(Tool[ReadFileArguments]):
    name = "read_file"
    description = (
        "Read text files, with line numbers that are not part of the text, or look at an image. "
        "For a large file, start with outline or search."
    )
    arguments = ReadFileArguments
    effect = Effect.READ_ONLY
    max_result = 2 * _BUDGET

    def intent(self, args: ReadFileArguments, scene: PolicyContext) -> Intent:
        paths = tuple(located(name, scene).path for name in args.named)
        if len(paths) > 1:
            # Those that the lane already has are judged one by one as they are read, so one denial spares the rest.
            paths = tuple(path for path in paths if not scene.in_workspace(path))
        return Intent(self.name, self.effect, reads=paths)

    def separable(self, args: ReadFileArguments) -> bool:
        return len(args.named) > 1

    def run(self, args: ReadFileArguments, context: ToolContext) -> Outcome:
        names = args.named
        if len(names) == 1 and not args.paths:
            path = context.intent.reads[0]
            remark = "" if context.scene.in_workspace(path) else located(names[0], context.scene).remark
            return Reading(args, context, _BUDGET).of(path, remark)
        texts: list[str] = []
        files: list[dict[str, Any]] = []
        outcomes: list[Outcome] = []
        room, denied, more = _BUDGET, 0, None
        for index, name in enumerate(names):
            if room < _LEAST or sum(len(outcome.images) for outcome in outcomes) >= 10:
                more = following(args, path=None, paths=names[index:])
                texts.append(f"[No room for the other files. Next: {call_text(self.name, more)}]")
                break
            path, _, remark = located(name, context.scene)
            try:
                outcomes.append(Reading(args, context, room).of(path, remark))
                text, data = outcomes[-1].output, dict(outcomes[-1].data)
            except ToolError as error:
                denied += isinstance(error, ToolDenied)
                text, data = str(error), {"path": shown(path, context.scene), "error": str(error), **error.data}
            texts.append(f"==> {data['path']} <==\n{text}")
            files.append(data)
            room -= len(texts[-1])
        status = Status.OK if outcomes else Status.DENIED if denied == len(names) else Status.ERROR
        images = tuple(image for outcome in outcomes for image in outcome.images)
        return Outcome("\n\n".join(texts), status, {"files": files, "next": more}, images)


TOOL = ReadFile()
