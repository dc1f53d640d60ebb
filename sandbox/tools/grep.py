"""grep: the lines that match a regex, a page at a time."""

from __future__ import annotations

import heapq
import os
import re
from collections.abc import Callable
from typing import Any, Literal

from pydantic import Field

from sandbox.errors import ToolError
from sandbox.fs.globs import Glob, expand, names_of, split_fixed
from sandbox.lanes.lane_files import FileKind
from sandbox.model import Effect
from sandbox.policy import Intent, PolicyContext
from sandbox.text import plural
from sandbox.tools.base import Outcome, Tool, ToolArguments, ToolContext
from sandbox.tools.file_messages import (
    INCLUDE_IGNORED_HELP,
    MAX_PAGE,
    OFFSET_HELP,
    call_text,
    display_path,
    display_paths,
    lines_that_fit,
    next_arguments,
    page_footer,
)
from sandbox.tools.path_lookup import PathOrPattern, kind_at, resolve_path
from sandbox.tools.search.engines import Findings, Query
from sandbox.tools.search.scope import SKIPPED_HINT, Scope
from sandbox.tools.search.searcher import Searcher, clipped_lines, hits_between

MAX_MATCHES_PER_FILE = 5
"""Matches that are listed of each file when they do not all fit, so that one file cannot found out the rest."""
MAX_CONTEXT = 100
_SPECIAL = re.compile(r"[\\.+*?()|\[\]{}^$]")
_ATOM = re.compile(r"\\.|\[\^?\]?(?:\\.|\[:\w+:\]|[^\]]|(?!))*+\]?|\n", re.DOTALL)
_WORD = re.compile(r"[A-Z]{3,}(?![a-z])|[A-Z][a-z]{2,}|[^\W_A-Z]{3,}")


# The names that `file_type` takes. We keep our own, so that a lane without ripgrep knows them too.
_TYPES = {
    "c": "*.c *.h",
    "clojure": "*.clj *.cljc *.cljs",
    "cmake": "*.cmake CMakeLists.txt",
    "config": "*.cfg *.conf *.config *.ini",
    "cpp c++": "*.cpp *.cc *.cxx *.h *.hh *.hpp *.hxx *.inl",
    "cs csharp c#": "*.cs",
    "css": "*.css *.scss",
    "docker dockerfile": "*Dockerfile*",
    "elixir": "*.ex *.exs *.eex *.heex",
    "erlang": "*.erl *.hrl",
    "fortran": "*.f *.F *.f90 *.F90 *.f95",
    "go golang": "*.go",
    "groovy": "*.groovy *.gradle",
    "haskell": "*.hs *.lhs",
    "html": "*.html *.htm *.ejs",
    "java": "*.java *.jsp",
    "js javascript": "*.js *.jsx *.mjs *.cjs *.vue",
    "julia": "*.jl",
    "jupyter": "*.ipynb",
    "kotlin": "*.kt *.kts",
    "make makefile": "Makefile makefile GNUmakefile *.mk *.mak",
    "md markdown": "*.md *.markdown *.mdx",
    "objc": "*.m *.h",
    "ocaml": "*.ml *.mli",
    "perl": "*.pl *.pm *.t",
    "php": "*.php *.phtml",
    "protobuf": "*.proto",
    "ps powershell": "*.ps1 *.psm1 *.psd1",
    "py python": "*.py *.pyi",
    "r": "*.r *.R *.Rmd",
    "readme": "README*",
    "ruby": "*.rb *.gemspec *.rake Gemfile Rakefile",
    "rust": "*.rs",
    "sass": "*.sass *.scss",
    "scala": "*.scala *.sbt",
    "sh shell bash": "*.sh *.bash *.zsh .bashrc .zshrc .profile",
    "tex latex": "*.tex *.bib *.sty *.cls",
    "tf terraform": "*.tf *.tfvars",
    "ts typescript": "*.ts *.tsx *.mts *.cts",
    "txt text": "*.txt",
    "xml": "*.xml *.xsd *.xsl *.xslt",
    "yaml yml": "*.yaml *.yml",
}
_BY_NAME = {name: tuple(patterns.split()) for names, patterns in _TYPES.items() for name in names.split()}


class GrepArguments(ToolArguments):
    pattern: PathOrPattern = Field(
        description="A regex in ripgrep's syntax, which has no look-around or backreferences."
    )
    path: PathOrPattern = Field(".", description="The folder or file to search.")
    glob: PathOrPattern | None = Field(
        None, description="Only files that match, such as `*.{ts,tsx}`. A leading `!` excludes."
    )
    file_type: PathOrPattern | None = Field(
        None, description="Only files of a language, such as py, js, ts, go or rust."
    )
    case_insensitive: bool = Field(False, description="Ignore case.")
    literal: bool = Field(False, description="The pattern is plain text.")
    multiline: bool = Field(False, description="A match may span lines, and `.` matches a line break.")
    context: int = Field(0, ge=0, le=MAX_CONTEXT, description="Lines to show on both sides of each match.")
    context_before: int | None = Field(None, ge=0, le=MAX_CONTEXT, description="Lines to show before each match.")
    context_after: int | None = Field(None, ge=0, le=MAX_CONTEXT, description="Lines to show after each match.")
    output_mode: Literal["content", "files_with_matches", "count"] = Field(
        "content", description="Matching lines, the names of the files that have any, or their number in each file."
    )
    limit: int = Field(100, ge=1, description="The most matching lines, or files, to return.")
    offset: int = Field(0, ge=0, description=OFFSET_HELP)
    include_ignored: bool = Field(False, description=INCLUDE_IGNORED_HELP)


class Grep(Tool[GrepArguments]):
    name = "grep"
    description = (
        "Search the contents of files. Gives `file:line: text`, sorted by path. "
        "Skips binary files, and ignored files and dependency folders unless you name them."
    )
    arguments = GrepArguments
    effect = Effect.READ_ONLY

    def intent(self, args: GrepArguments, policy_context: PolicyContext) -> Intent:
        return Intent(self.name, self.effect, reads=(resolve_path(args.path, policy_context),))

    def run(self, args: GrepArguments, context: ToolContext) -> Outcome:
        searcher, query = Searcher(context), _query(args)
        root, kind, remark = kind_at(context.intent.reads[0], context, "search")
        scope = None
        if kind is FileKind.FOLDER:
            scope, names, wanted = _selection(searcher, root, args)
            root, findings = scope.root, searcher.search_folder(query, scope, names)
            if wanted:
                findings.counts = {path: count for path, count in findings.counts.items() if wanted(path)}
                findings.binary = list(filter(wanted, findings.binary))
        else:
            binary = searcher.files.probe([root], sniff=True)[0].kind is FileKind.BINARY
            root, name = os.path.split(root)
            findings = searcher.search_files(query, root, [name])
            if binary:
                findings = Findings(binary=list(findings.counts))

        if args.output_mode == "content":
            lines, data = _content_page(searcher, root, findings, query, args, per_file_cap=scope is not None)
        else:
            lines, data = _files_page(root, findings, args, context.cwd)
        if not findings.counts:
            lines = _no_match_lines(searcher, scope, args)
        left_out = ([os.path.join(root, path) for path in paths] for paths in (findings.binary, findings.unreadable))
        lines += [*filter(None, [remark]), *searcher.not_searched(*left_out)]
        data["skipped"] = {"binary": len(findings.binary), "unreadable": len(findings.unreadable)}
        return Outcome("\n".join(lines), data=data)


def _query(args: GrepArguments) -> Query:
    query = Query(args.pattern, args.case_insensitive, args.literal, args.multiline)
    if args.multiline:  # read_file does not show the \r of CRLF, so a line break in the pattern stands for both
        regex = _SPECIAL.sub(r"\\\g<0>", args.pattern) if args.literal else args.pattern
        regex = _ATOM.sub(lambda atom: r"(?:\r?\n)" if atom[0] in ("\n", r"\n") else atom[0], regex)
        query = query._replace(pattern=regex, literal=False)
    if args.output_mode != "content":
        return query._replace(max_count=1 if args.output_mode == "files_with_matches" else None)
    before, after = (args.context if lines is None else lines for lines in (args.context_before, args.context_after))
    return query._replace(before=before, after=after)


def _selection(
    searcher: Searcher, root: str, args: GrepArguments
) -> tuple[Scope, tuple[str, ...], Callable[[str], bool] | None]:
    """Where to search, the file names that the engine can pick out itself, and a test for what it cannot."""
    texts = [text.strip() for text in expand("{" + (args.glob or "") + ",}") if text.strip()]  # `*.c,*.h` is a list
    starts = (root.rstrip("/") + "/", os.path.relpath(root, searcher.context.cwd) + "/")
    including = [_anchored(text, starts) for text in texts if not text.startswith("!")]
    excluding = [Glob(_anchored(text[1:], starts) + end) for text in texts if text[:1] == "!" for end in ("", "/**")]
    fixed, lead = {split_fixed(text)[0] for text in including}, ""
    if len(fixed) == 1 and (folder := fixed.pop()) and ".." not in folder.split("/"):
        inner = os.path.normpath(os.path.join(root, folder))
        if searcher.files.probe([inner])[0].kind is FileKind.FOLDER:
            root, lead = inner, folder
    globs = [Glob(text.removeprefix(lead)) for text in including]
    types = [Glob("**/" + name) for name in _names_of_type(args.file_type)] if args.file_type else []
    named = list(dict.fromkeys(folder for glob in globs for folder in glob.folders))
    scope = searcher.scope(root, args.include_ignored, named)

    def wanted(path: str) -> bool:
        fits = all(not group or any(glob.regex.fullmatch(path) for glob in group) for group in (globs, types))
        return fits and not any(glob.regex.fullmatch(lead + path) for glob in excluding)

    by_engine = not excluding and not (globs and types) and all(glob.by_name_alone for glob in (*globs, *types))
    return scope, names_of(types) or names_of(globs), None if by_engine else wanted


def _anchored(text: str, starts: tuple[str, ...]) -> str:
    """A glob from the folder that is searched. One with no slash is for names at any depth."""
    if "/" not in text.rstrip("/"):
        return "**/" + text + ("**" if text.endswith("/") else "")
    text = text.removeprefix("./")
    text = next((text.removeprefix(start) for start in starts if text.startswith(start)), text)
    return text.lstrip("/") + ("**" if text.endswith("/") else "")


def _content_page(
    searcher: Searcher, root: str, findings: Findings, query: Query, args: GrepArguments, *, per_file_cap: bool
) -> tuple[list[str], dict[str, Any]]:
    """One page of matching lines with their context, and its data."""
    counts = findings.counts
    total = sum(counts.values())
    cap = MAX_MATCHES_PER_FILE if per_file_cap and total > args.limit else total
    page: list[tuple[str, int, int]] = []
    at, end = 0, args.offset + args.limit
    for path in sorted(counts):
        listed = min(counts[path], cap)
        if at + listed > args.offset:
            page.append((path, max(0, args.offset - at), min(listed, end - at)))
        at += listed
        if at >= end:
            break
    if unlisted := [(path, stop) for path, _, stop in page if path not in findings.listings]:
        max_count = max(stop for _, stop in unlisted)
        findings.listings |= searcher.search_files(
            query._replace(max_count=max_count), root, [p for p, _ in unlisted]
        ).listings

    lines: list[str] = []
    matches: list[dict[str, Any]] = []
    room, count, cut = MAX_PAGE, 0, None
    for path, start, stop in page:
        if path not in findings.listings:
            raise ToolError("The matching lines are too many to hold, or have just changed. Narrow the search.")
        full = os.path.join(root, path)
        name, previous = display_path(full, searcher.context.cwd), None
        hits = hits_between(findings.listings[path], start, stop, query)
        for hit, text in zip(hits, clipped_lines(hits, full, searcher.context), strict=True):
            if room < 0 and matches:
                break
            if (query.before or query.after) and lines and previous != hit.number - 1:
                lines.append("--")
            previous = hit.number
            lines.append(f"{name}:{hit.number}: {text}" if hit.column else f"{name}-{hit.number}- {text}")
            room -= len(lines[-1]) + 4
            if hit.column:
                matches.append({"path": name, "line": hit.number, "text": text})
        if room < 0 and len(matches) < count + stop - start:
            count = len(matches)
            break
        count += stop - start
        if stop == cap < counts[path]:
            lines.append(f"{name}: +{counts[path] - cap} more")
            room -= len(lines[-1])
            cut = cut or name

    listed = total if cap == total else sum(min(number, cap) for number in counts.values())
    closing, data = page_footer(Grep.name, args, args.offset, count, listed, "lines" if listed < total else "matches")
    if listed < total:
        rest = (
            f" For the rest of a file: {call_text(Grep.name, next_arguments(args, path=cut, offset=cap))}"
            if cut
            else ""
        )
        found = f"{total} matches in {plural(len(counts), 'file')}"
        closing.insert(0, f"[{found}, so at most {cap} lines a file are listed.{rest}]")
    data |= {"matches": matches, "total": total, "file_count": len(counts)}
    data["truncated"] |= listed < total
    return lines + closing, data


def _files_page(root: str, findings: Findings, args: GrepArguments, cwd: str) -> tuple[list[str], dict[str, Any]]:
    """One page of the names of the files that match, with their counts in `count` mode, and its data."""
    paths = sorted(findings.counts)[args.offset : args.offset + args.limit]
    names = lines_that_fit(display_paths(root, paths, cwd))
    closing, data = page_footer(Grep.name, args, args.offset, len(names), len(findings.counts), "files")
    if args.output_mode != "count":
        return names + closing, {"files": names, **data}
    counts = [{"path": name, "count": findings.counts[path]} for name, path in zip(names, paths, strict=False)]
    total = sum(findings.counts.values())
    lines = [f"{row['path']}: {row['count']}" for row in counts]
    return [*lines, f"[{total} matching {'line' if total == 1 else 'lines'} in all.]", *closing], {
        "counts": counts,
        "match_count": total,
        **data,
    }


def _no_match_lines(searcher: Searcher, scope: Scope | None, args: GrepArguments) -> list[str]:
    lines = ["No matches."]
    if scope is None:
        return lines
    if args.file_type:
        lines.append(f"[file_type covered {', '.join(_names_of_type(args.file_type))}.]")
    with searcher.for_a_hint():
        if fit := _named_like(args.pattern, searcher, scope):
            lines.append(f"Files whose names fit: {', '.join(display_paths(scope.root, fit, searcher.context.cwd))}")
    return lines if args.include_ignored else [*lines, f"[{SKIPPED_HINT}]"]


def _named_like(pattern: str, searcher: Searcher, scope: Scope) -> list[str]:
    """A few files whose names hold the pattern's longest word, whatever its case. Those with more words come first."""
    words = [word.lower() for word in _WORD.findall(re.sub(r"\\[a-zA-Z]", " ", pattern))[:8]]
    if not words:
        return []
    letters = (f"[{c}{c.upper()}]" if c.isascii() and c.isalpha() else c for c in max(words, key=len)[:30])
    paths, _ = searcher.list_files(scope, [f"*{''.join(letters)}*"])
    return heapq.nsmallest(5, paths, key=lambda path: (-sum(word in path.lower() for word in words), path))


def _names_of_type(file_type: str) -> tuple[str, ...]:
    """Patterns for file names. A type that is not listed is taken for an extension."""
    extension = file_type.lstrip("*.")
    return _BY_NAME.get(extension.lower(), (f"*.{extension}",))
