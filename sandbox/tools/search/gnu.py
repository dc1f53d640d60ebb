"""Searching with GNU find and grep, in a lane that has no ripgrep."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from sandbox.errors import ToolError
from sandbox.lanes.lane_files import FileKind, Files
from sandbox.tools.search.engine import WIDTH, Findings, Query
from sandbox.tools.search.globs import with_names
from sandbox.tools.search.programs import Programs, Ran, batches
from sandbox.tools.search.scope import Scope

_FILE = re.compile(r"\./([^\0]*)\0(\d+)\n")
_LINE = re.compile(r"\./([^\0]*)\0(\d+)([:-])([^\n]*)\n")
_SPAN = re.compile(r"(\d+):([^\0]*)\0")
_DENIED = re.compile(r"^(?:grep|find): '?\./(.*?)'?: Permission denied$", re.MULTILINE)


class Gnu:
    def __init__(self, programs: Programs, files: Files) -> None:
        self._programs, self._files = programs, files

    def list_files(
        self, scope: Scope, names: Sequence[str], depth: int | None, few: bool = False
    ) -> tuple[list[str], list[str]]:
        command = ["find", ".", "-mindepth", "1", *(["-maxdepth", str(depth)] if depth else [])]
        for name in scope.always_skipped():
            command += ["-name", name, "-type", "d", "-prune", "-o"]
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
        options += [f"--max-count={query.most}"] if query.most else []
        for lot in batches(list(findings.counts)):
            ran = self._grep(query, [*options, *lot], root)
            if not ran.whole:
                continue
            lines = _LINE.findall(ran.text)
            columns = self._columns(query, root, [text for _, _, sign, text in lines if sign == ":"])
            listings: dict[str, list[str]] = {}
            for path, number, sign, text in lines:
                column = f"{columns.get(text, 1)}:" if sign == ":" else ""
                listings.setdefault(path, []).append(f"{number}{sign}{column}{text[: WIDTH + 1]}")
            findings.listings |= {path: "\n".join(listing) for path, listing in listings.items()}
        return findings

    def _counts(self, query: Query, root: str, paths: Sequence[str]) -> Findings:
        findings = Findings()
        options = ["--count", *([f"--max-count={query.most}"] if query.most else [])]
        for lot in batches(paths):
            ran = self._grep(query, [*options, *lot], root)
            findings.counts.update((path, int(count)) for path, count in _FILE.findall(ran.text) if count != "0")
            findings.unreadable += _DENIED.findall(ran.errors)
        return findings

    def _columns(self, query: Query, root: str, lines: list[str]) -> dict[str, int]:
        """Where the first match stands in each line that may be clipped. grep tells only by a second look."""
        long = [line for line in dict.fromkeys(lines) if len(line) > WIDTH // 8]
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
        for offset, text in _SPAN.findall(found):
            row, seen = row + data.count(b"\n", seen, int(offset)), int(offset)
            if row not in columns:
                columns[row] = seen - data.rfind(b"\n", 0, seen)
            columns.update((row + more, 1) for more in range(1, text.removesuffix("\n").count("\n") + 1))
        lines = data.removesuffix(b"\n").split(b"\n")
        rows = {near for row in columns for near in range(max(0, row - query.before), row + query.after + 1)}
        listing = (
            f"{row + 1}{f':{columns[row]}:' if row in columns else '-'}"
            + lines[row][: 4 * WIDTH].decode(errors="surrogateescape")
            for row in sorted(rows)
            if row < len(lines)
        )
        if columns:
            findings.counts[path], findings.listings[path] = len(columns), "\n".join(listing)

    def _grep(self, query: Query, options: list[str], root: str, stdin: str | None = None) -> Ran:
        pattern = query.pattern
        if "\n" in pattern and not query.multiline:
            raise ToolError("The pattern holds a line break. To match across lines, set multiline=true.")
        if query.literal:
            pattern = re.sub(r"([ -/:-@\[-`{-~])", r"\\\1", pattern)
        pattern = "(*UCP)(*ANYCRLF)(?m)" + "(?s)" * query.multiline + pattern.replace("\n", "\\n")
        command = ["grep", "--perl-regexp", "--text", "--null", "--with-filename", f"--regexp={pattern}"]
        command += ["--ignore-case"] * query.case_insensitive + ["--null-data"] * query.multiline
        ran = self._run([*command, *options], root, stdin)
        if ran.code == 2 and (fault := re.search(r"^grep: (?!\./)(.*)|(exceeded PCRE.*)", ran.errors, re.MULTILINE)):
            raise ToolError(
                f"The pattern cannot be used: {fault[1] or fault[2]}. Simplify it, "
                "escape special characters with a backslash, or set literal=true."
            )
        return ran

    def _run(self, command: list[str], root: str, stdin: str | None = None, locale: str = "C.UTF-8") -> Ran:
        ran = self._programs.run(command, root, stdin, locale)
        if ran.code in (126, 127):
            raise ToolError(f"Searching needs ripgrep or GNU {command[0]}, and the sandbox has neither. Install one.")
        return ran
