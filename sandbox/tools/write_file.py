"""write_file: a whole file, made or replaced."""

from __future__ import annotations

import base64
import errno
import re
from dataclasses import replace
from typing import Literal

from pydantic import Field

from sandbox.errors import ToolError
from sandbox.fs.encoding import UTF8, encoding_of, is_legacy, refuse_mixing, unspelled
from sandbox.fs.paths import parents
from sandbox.lanes.lane_files import FileKind
from sandbox.text import plural, size
from sandbox.tools.base import Draft, Outcome, ToolContext
from sandbox.tools.content.notebook import is_notebook, require_valid
from sandbox.tools.editing import FileArguments, FileEditor, change_of
from sandbox.tools.file_messages import FileError, display_path, file_error, printable
from sandbox.tools.path_lookup import PathOrPattern, look_alike, require_permitted, use_permitted

_MAY_HAVE_LOOK_ALIKE = re.compile(r"""[^!-~]|['"\\]""")


class WriteFileArguments(FileArguments):
    path: PathOrPattern = Field(
        description="The file, absolute or from the working directory. Missing folders are made."
    )
    content: str = Field(description="All that the file is to hold.")
    encoding: Literal["text", "utf-8", "base64"] = Field(
        "text",
        description="`text` keeps an existing file's BOM, UTF-16 and CRLF line endings. `utf-8` writes content "
        "exactly as given. With `base64`, content is the file's bytes in base64.",
    )


class WriteFile(FileEditor[WriteFileArguments]):
    name = "write_file"
    description = (
        "Create a file, or replace all of one. To change part of a file, use edit_file. "
        "Fails if the file changed since you last read it."
    )
    arguments = WriteFileArguments

    def draft(self, args: WriteFileArguments, context: ToolContext) -> Draft:
        if args.path.endswith(("/", "/.", "/..")):
            raise FileError(f"{printable(args.path)} names a directory. Give the path of a file.", errno.EISDIR)
        path, before, version, remarks = _existing_file(self.target(args.path, context), context)
        name = display_path(path, context.cwd)
        if before is not None and context.seen.get(path, version) != version:
            raise FileError(
                f"{name} has changed since you last read it, so it was not overwritten. "
                "Read it again, then repeat the write.",
                errno.ESTALE,
            )
        if args.encoding == "text" and args.content and is_notebook(path):
            advice = ' To change cells, use edit_file. To write it all the same, set encoding="utf-8".'
            require_valid(name, args.content.removeprefix("\ufeff"), advice=advice)
        if args.encoding == "base64":
            after = _decoded(args.content)
        elif args.encoding == "text" and before:
            after = _in_the_style_of(before, args.content, remarks)
        else:
            after = UTF8.encode(args.content)
        change = change_of(path, before, after, context)
        if before is None and (folder := _new_folder(path, context)):
            change = replace(change, detail="; ".join(filter(None, (change.detail, f"makes the folder {folder}/"))))
            remarks.append(f"[Made the folder {folder}/]")
        counted = change.added or change.removed
        lines = f", {plural(change.added, 'line')} added, {change.removed:,} removed" if counted else ""
        if before is None:
            summary = f"Created {name} ({size(len(after))}{lines})."
        else:
            summary = f"{name} was overwritten ({size(len(after))}{', unchanged' if before == after else lines})."
        data = {"path": name, "created": before is None, "size": len(after), "encoding": args.encoding}
        data |= {"added": change.added, "removed": change.removed}
        outcome = Outcome("\n".join([summary, *remarks]), data=data)
        return Draft(path, before, after, change, outcome, known_to_model=args.encoding != "base64")


def _existing_file(path: str, context: ToolContext) -> tuple[str, bytes | None, str, list[str]]:
    """The file that the write means, what it holds, its version, and what to say about its name."""
    files = context.files

    def load(name: str) -> tuple[bytes | None, str]:
        try:
            return files.load(name, to_replace=True)
        except FileNotFoundError:
            return None, ""

    try:
        (before, version), path = use_permitted(path, context, load)
        twin = look_alike(path, files.names)[0] if before is None and _MAY_HAVE_LOOK_ALIKE.search(path) else None
        if twin is None:
            return path, before, version, []
        name = display_path(twin, context.cwd)
        if twin not in context.seen:
            return path, None, "", [f"[A separate file with a look-alike name also exists: {name}]"]
        require_permitted(twin, context)
        return twin, *load(twin), ["[No file has exactly that name, so this is the look-alike that you read.]"]
    except OSError as error:
        raise file_error("write", display_path(path, context.cwd), error) from None


def _new_folder(path: str, context: ToolContext) -> str | None:
    """The outermost folder in the workspace that has to be made for a new file."""
    above = [folder for folder in parents(path) if folder.startswith(context.workspace + "/")]
    found = zip(above, context.files.probe(above), strict=True)
    missing = [folder for folder, facts in found if facts.kind is FileKind.MISSING]
    return display_path(missing[-1], context.cwd) if missing else None


def _decoded(content: str) -> bytes:
    try:
        return base64.b64decode("".join(content.split()), validate=True)
    except ValueError as error:
        raise ToolError(f"content is not base64: {error}.") from None


def _in_the_style_of(before: bytes, content: str, remarks: list[str]) -> bytes:
    """Encode the content with what read_file does not show of the old file: its BOM, its encoding and CRLF."""
    encoding = encoding_of(before)
    try:
        text = encoding.decode(before)
    except ToolError:
        text = "\0"
    if "\0" in text:
        return UTF8.encode(content)
    kept = []
    if is_legacy(text) and (raw := unspelled(content, text)) != content:
        refuse_mixing(raw, text)
        content = raw
        kept.append("bytes that are not UTF-8")
    elif is_legacy(text) and not content.isascii():
        remarks.append("[The old file was not UTF-8. The new one is.]")
    if encoding.bom:
        content = content.removeprefix("\ufeff")
        kept.append(f"encoding ({encoding.label})")
    if "\n" in content and "\r" not in content and 0 < text.count("\r\n") == text.count("\n"):
        content = content.replace("\n", "\r\n")
        kept.append("CRLF line endings")
    if kept:
        remarks.append(f'[Kept the file\'s {" and ".join(kept)}. To write content exactly, set encoding="utf-8".]')
    return encoding.encode(content)
