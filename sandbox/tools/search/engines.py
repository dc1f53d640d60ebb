"""The two search engines: ripgrep, and GNU find and grep for a lane that lacks it.

Both run in the lane, whose mounts keep hidden files from them, and both give the same answers. Paths here are
relative to the folder that is searched.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from sandbox.errors import ToolError
from sandbox.fs.globs import with_names
from sandbox.lanes.lane_files import FileKind, Files
from sandbox.tools.search.programs import ProgramOutput, Programs, batches
from sandbox.tools.search.scope import Scope

MIN_WIDTH = 600
"""Characters of a line that an engine brings back at least."""


RIPGREP = "rg"
_WALK = ("--hidden", "--no-require-git", "--no-ignore-dot", "--no-ignore-global", "--no-ignore-exclude")
_LISTING = ("--heading", "--line-number", "--column", f"--max-columns={MIN_WIDTH}", "--max-columns-preview")
_UNREADABLE = re.compile(r"^(?:rg: )?\./(.*?): .*\(os error \d+\)$", re.MULTILINE)
_BINARY = re.compile(r"(?:\A|\n)\./([^\0]*?): binary file matches \(found .*\)\n?\Z")
_CARRIAGE_RETURN = re.compile(r"\r|\\r(?!\?\\n)")
_MATCH = re.compile(r"^\d+:", re.MULTILINE)
_COUNT = re.compile(r"\./([^\0]*)\0(\d+)\r?\n")

_GREP_COUNT = re.compile(r"\./([^\0]*)\0(\d+)\n")
_GREP_LINE = re.compile(r"\./([^\0]*)\0(\d+)([:-])([^\n]*)\n")
_GREP_SPAN = re.compile(r"(\d+):([^\0]*)\0")
_DENIED = re.compile(r"^(?:grep|find): '?\./(.*?)'?: Permission denied$", re.MULTILINE)


class Query(NamedTuple):
    """What to search for."""

    pattern: str
    case_insensitive: bool = False
    literal: bool = False
    multiline: bool = False
    before: int = 0
    after: int = 0
    max_count: int | None = None
    """Matching lines of one file after which an engine may stop."""


@dataclass(slots=True)
class Findings:
    """What a search found, by file."""

    counts: dict[str, int] = field(default_factory=dict)
    """The number of matching lines in each file that has any."""
    listings: dict[str, str] = field(default_factory=dict)
    """Lines as `7:3:text` for a match at byte 3, and `8-text` for context. Missing if there were too many to hold."""
    binary: list[str] = field(default_factory=list)
    """Skipped, although they match."""
    unreadable: list[str] = field(default_factory=list)

    def add(self, other: Findings) -> None:
        self.counts |= other.counts
        self.listings |= other.listings
        self.binary += other.binary
        self.unreadable += other.unreadable


class RipgrepMissing(Exception):
    """The lane has no ripgrep."""


class SearchEngine(Protocol):
    def list_files(
        self, scope: Scope, names: Sequence[str], depth: int | None, few: bool
    ) -> tuple[list[str], list[str]]:
        """The regular files whose own name fits one of `names`, if any are given, and the unreadable folders.

        `few` says that there is so little to walk that one thread is fastest.
        """

    def search_folder(self, query: Query, scope: Scope, names: Sequence[str]) -> Findings: ...

    def search_files(self, query: Query, root: str, paths: Sequence[str]) -> Findings:
        """Search these as text, whatever they hold."""


class Ripgrep:
    def __init__(self, programs: Programs) -> None:
        self._programs = programs

    def list_files(
        self, scope: Scope, names: Sequence[str], depth: int | None, few: bool
    ) -> tuple[list[str], list[str]]:
        limits = [f"--max-depth={depth}"] if depth else []
        if few:
            limits.append("--threads=1")
        ran = self._run(["--files", *limits, *_walk_options(scope, names)], scope.root, _ignore_file(scope))
        text = ran.all_text()
        paths = text[2:-1].split("\0./") if text else []
        if ignored := scope.missed_by_ripgrep(paths):
            paths = [path for path in paths if path not in ignored]
        return paths, _UNREADABLE.findall(ran.errors)

    def search_folder(self, query: Query, scope: Scope, names: Sequence[str]) -> Findings:
        findings = self._search(query, "--binary", _walk_options(scope, names), scope.root, _ignore_file(scope))
        for path in scope.missed_by_ripgrep(findings.counts):
            del findings.counts[path]
        return findings

    def search_files(self, query: Query, root: str, paths: Sequence[str]) -> Findings:
        findings = Findings()
        for batch in batches(paths):
            findings.add(self._search(query, "--text", batch, root, None))
        return findings

    def _search(self, query: Query, binaries: str, where: list[str], root: str, rules: str | None) -> Findings:
        matching = _match_options(query)
        context = (f"--before-context={query.before}", f"--after-context={query.after}")
        ran = self._run([*matching, binaries, *_LISTING, *context, *where], root, rules)
        findings = Findings(unreadable=_UNREADABLE.findall(ran.errors))
        if ran.whole:
            _read_listings(ran.text, bool(query.before or query.after), findings)
        else:
            as_text = [binaries] if binaries == "--text" else []
            counted = self._run([*matching, *as_text, "--count", *where], root, rules).all_text()
            findings.counts = {path: int(count) for path, count in _COUNT.findall(counted)}
        return findings

    def _run(self, options: list[str], root: str, rules: str | None) -> ProgramOutput:
        command = [RIPGREP, "--no-config", "--no-ignore-messages", "--null", "--with-filename", *options]
        ran = self._programs.run(command, root, rules)
        if ran.code in (126, 127):
            raise RipgrepMissing
        if ran.code == 2 and not ran.text and ran.errors and not ran.errors.startswith(("./", "rg: ./")):
            raise ToolError(_pattern_error(ran.errors))
        return ran


def _walk_options(scope: Scope, names: Sequence[str]) -> list[str]:
    # `.git` may also be a file. Every other name is skipped only as a folder.
    options = [*_WALK, *("--glob=!.git" if name == ".git" else f"--glob=!{name}/" for name in scope.always_skipped())]
    options += (f"--glob=!{path}/" for path in scope.never_entered)
    if _ignore_file(scope):
        options.append("--ignore-file=/dev/stdin")
    if not scope.obeys_gitignore:
        options.append("--no-ignore-vcs")
    if scope.root == scope.top:
        options.append("--no-ignore-parent")
    if names:
        # A type narrows the walk. A --glob without `!` would also override what is ignored.
        options += [*(f"--type-add=named:{name}" for name in names), "--type=named"]
    return [*options, "./"]


def _ignore_file(scope: Scope) -> str | None:
    """An ignore file for the names that are skipped only in some places, which --glob cannot say."""
    tracked = [path for path in scope.tracked_generated_folders() if os.path.basename(path) in scope.skipped_names]
    names = sorted({os.path.basename(path) + "/" for path in tracked})
    return "\n".join([*names, *("!/" + re.sub(r"([^\w/])", r"\\\1", path) + "/" for path in tracked)]) or None


def _match_options(query: Query) -> list[str]:
    options = ["--regexp", query.pattern]
    if query.case_insensitive:
        options.append("--ignore-case")
    if query.literal:
        options.append("--fixed-strings")
    elif "$" in query.pattern and not _CARRIAGE_RETURN.search(query.pattern):
        options.append("--crlf")
    if query.multiline:
        options += ["--multiline", "--multiline-dotall"]
    elif query.max_count:
        options.append(f"--max-count={query.max_count}")
    return options


def _read_listings(text: str, with_context: bool, findings: Findings) -> None:
    """Parse ripgrep's output. Each file is its path, a NUL and its lines, and an empty line stands between files."""
    part_of_name = ""
    for block in text.removesuffix("\n").replace("\n\r\n", "\n\n").split("\n\n") if text else ():
        path, nul, listing = block.partition("\0")
        if block.endswith(")") and (binary := _BINARY.search(block, max(0, block.rfind("\n./")))):
            findings.binary.append(path[2:] if nul else binary[1])
        elif not nul:
            part_of_name += block + "\n\n"
            continue
        else:
            path = (part_of_name + path)[2:]
            findings.listings[path] = listing
            findings.counts[path] = len(_MATCH.findall(listing)) if with_context else listing.count("\n") + 1
        part_of_name = ""


def _pattern_error(errors: str) -> str:
    said = errors.removeprefix("rg: ").strip().partition("\n\n")[0]
    if len(said) > 600:
        said = f"{said[:300]} [...] {said[-300:]}"
    if "not allowed in a regex" in said:
        return f"The pattern is not valid: {said}. To match across lines, set multiline=true."
    return f"The pattern is not valid: {said}\nEscape special characters with a backslash, or set literal=true."


class GnuTools:
    def __init__(self, programs: Programs, files: Files) -> None:
        self._programs, self._files = programs, files

    def list_files(
        self, scope: Scope, names: Sequence[str], depth: int | None, few: bool = False
    ) -> tuple[list[str], list[str]]:
        command = ["find", ".", "-mindepth", "1", *(["-maxdepth", str(depth)] if depth else [])]
        for name in scope.always_skipped():
            command += ["-name", name, "-type", "d", "-prune", "-o"]
        for path in scope.never_entered:
            command += ["-path", f".{path}", "-prune", "-o"]
        ran = self._run([*command, "-type", "f", "-printf", r"%P\0"], scope.root, locale="C")
        paths = ran.all_text().split("\0")[:-1]
        scope.gitignored = {scope.prefix + path[:-11] for path in paths if path.endswith("/.gitignore")}
        denied = [path for path in _DENIED.findall(ran.errors) if scope.enters(path)]
        return list(filter(scope.covers, with_names(paths, names))), denied

    def search_folder(self, query: Query, scope: Scope, names: Sequence[str]) -> Findings:
        self._grep(query, ["--quiet", "/dev/null"], scope.root)  # a bad pattern is an error, even with no files
        paths, unreadable = self.list_files(scope, names, None)
        findings = self._counts(query, scope.root, paths)
        findings.unreadable += unreadable
        matching = list(findings.counts)
        facts = self._files.probe([scope.prefix + path for path in matching], sniff=True)
        findings.binary = [path for path, (kind, _, _) in zip(matching, facts, strict=True) if kind is FileKind.BINARY]
        for path in findings.binary:
            del findings.counts[path]
        if query.multiline:
            findings.add(self.search_files(query, scope.root, list(findings.counts)))
        return findings

    def search_files(self, query: Query, root: str, paths: Sequence[str]) -> Findings:
        findings = Findings()
        if query.multiline:
            for path in paths:
                self._across_lines(query, root, path, findings)
            return findings
        findings = self._counts(query, root, paths)
        options = ["--line-number", "--no-group-separator", f"-B{query.before}", f"-A{query.after}"]
        options += [f"--max-count={query.max_count}"] if query.max_count else []
        for batch in batches(list(findings.counts)):
            ran = self._grep(query, [*options, *batch], root)
            if not ran.whole:
                continue
            lines = _GREP_LINE.findall(ran.text)
            columns = self._columns(query, root, [text for _, _, sign, text in lines if sign == ":"])
            listings: dict[str, list[str]] = {}
            for path, number, sign, text in lines:
                column = f"{columns.get(text, 1)}:" if sign == ":" else ""
                listings.setdefault(path, []).append(f"{number}{sign}{column}{text[: MIN_WIDTH + 1]}")
            findings.listings |= {path: "\n".join(listing) for path, listing in listings.items()}
        return findings

    def _counts(self, query: Query, root: str, paths: Sequence[str]) -> Findings:
        findings = Findings()
        options = ["--count", *([f"--max-count={query.max_count}"] if query.max_count else [])]
        for batch in batches(paths):
            ran = self._grep(query, [*options, *batch], root)
            findings.counts.update((path, int(count)) for path, count in _GREP_COUNT.findall(ran.text) if count != "0")
            findings.unreadable += _DENIED.findall(ran.errors)
        return findings

    def _columns(self, query: Query, root: str, lines: list[str]) -> dict[str, int]:
        """The column of the first match in each line that may be clipped. grep gives it only in a second run."""
        long = [line for line in dict.fromkeys(lines) if len(line) > MIN_WIDTH // 8]
        if not long:
            return {}
        options = ["--no-filename", "--line-number", "--byte-offset", "--only-matching"]
        found = self._grep(query, options, root, "\n".join(long) + "\n").text
        firsts = dict(reversed(re.findall(r"^(\d+):(\d+):", found, re.MULTILINE)))
        columns, start = {}, 0
        for number, line in enumerate(long, 1):
            columns[line] = int(firsts.get(str(number), start)) - start + 1
            start += len(line.encode(errors="surrogateescape")) + 1
        return columns

    def _across_lines(self, query: Query, root: str, path: str, findings: Findings) -> None:
        """grep gives the byte ranges of the matches, and we find the lines that they touch."""
        found = self._grep(query, ["--no-filename", "--byte-offset", "--only-matching", "./" + path], root).all_text()
        try:
            data = self._files.load(os.path.join(root, path))[0] if found else b""
        except OSError:
            findings.unreadable.append(path)
            return
        columns: dict[int, int] = {}
        row = seen = 0
        for offset, text in _GREP_SPAN.findall(found):
            row, seen = row + data.count(b"\n", seen, int(offset)), int(offset)
            if row not in columns:
                columns[row] = seen - data.rfind(b"\n", 0, seen)
            columns.update((row + more, 1) for more in range(1, text.removesuffix("\n").count("\n") + 1))
        lines = data.removesuffix(b"\n").split(b"\n")
        rows = {near for row in columns for near in range(max(0, row - query.before), row + query.after + 1)}
        listing = (
            f"{row + 1}{f':{columns[row]}:' if row in columns else '-'}"
            + lines[row][: 4 * MIN_WIDTH].decode(errors="surrogateescape")
            for row in sorted(rows)
            if row < len(lines)
        )
        if columns:
            findings.counts[path], findings.listings[path] = len(columns), "\n".join(listing)

    def _grep(self, query: Query, options: list[str], root: str, stdin: str | None = None) -> ProgramOutput:
        pattern = query.pattern
        if "\n" in pattern and not query.multiline:
            raise ToolError("The pattern holds a line break. To match across lines, set multiline=true.")
        if query.literal:
            pattern = re.sub(r"([ -/:-@\[-`{-~])", r"\\\1", pattern)
        pattern = "(*UCP)(*ANYCRLF)(?m)" + ("(?s)" if query.multiline else "") + pattern.replace("\n", "\\n")
        command = ["grep", "--perl-regexp", "--text", "--null", "--with-filename", f"--regexp={pattern}"]
        if query.case_insensitive:
            command.append("--ignore-case")
        if query.multiline:
            command.append("--null-data")
        ran = self._run([*command, *options], root, stdin)
        if ran.code == 2 and (fault := re.search(r"^grep: (?!\./)(.*)|(exceeded PCRE.*)", ran.errors, re.MULTILINE)):
            raise ToolError(
                f"The pattern cannot be used: {fault[1] or fault[2]}. Simplify it, "
                "escape special characters with a backslash, or set literal=true."
            )
        return ran

    def _run(self, command: list[str], root: str, stdin: str | None = None, locale: str = "C.UTF-8") -> ProgramOutput:
        ran = self._programs.run(command, root, stdin, locale)
        if ran.code in (126, 127):
            raise ToolError(f"Searching needs ripgrep or GNU {command[0]}, and the sandbox has neither. Install one.")
        return ran
