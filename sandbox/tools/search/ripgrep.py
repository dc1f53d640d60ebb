"""Searching with the lane's ripgrep."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from sandbox.errors import ToolError
from sandbox.tools.search.engine import WIDTH, Findings, Missing, Query
from sandbox.tools.search.programs import Programs, Ran, batches
from sandbox.tools.search.scope import Scope

PROGRAM = "rg"

_WALK = ("--hidden", "--no-require-git", "--no-ignore-dot", "--no-ignore-global", "--no-ignore-exclude")
_LISTING = ("--heading", "--line-number", "--column", f"--max-columns={WIDTH}", "--max-columns-preview")
_UNREADABLE = re.compile(r"^(?:rg: )?\./(.*?): .*\(os error \d+\)$", re.MULTILINE)
_BINARY = re.compile(r"(?:\A|\n)\./([^\0]*?): binary file matches \(found .*\)\n?\Z")
_CARRIAGE_RETURN = re.compile(r"\r|\\r(?!\?\\n)")
_MATCH = re.compile(r"^\d+:", re.MULTILINE)
_COUNT = re.compile(r"\./([^\0]*)\0(\d+)\r?\n")


class Ripgrep:
    def __init__(self, programs: Programs) -> None:
        self._programs = programs

    def list_files(
        self, scope: Scope, names: Sequence[str], depth: int | None, few: bool
    ) -> tuple[list[str], list[str]]:
        limits = [f"--max-depth={depth}"] * bool(depth) + ["--threads=1"] * few
        ran = self._run(["--files", *limits, *_walking(scope, names)], scope.root, _exceptions(scope))
        text = ran.all_text()
        paths = text[2:-1].split("\0./") if text else []
        if ignored := scope.overlooked(paths):
            paths = [path for path in paths if path not in ignored]
        return paths, _UNREADABLE.findall(ran.errors)

    def search_folder(self, query: Query, scope: Scope, names: Sequence[str]) -> Findings:
        findings = self._search(query, "--binary", _walking(scope, names), scope.root, _exceptions(scope))
        for path in scope.overlooked(findings.counts):
            del findings.counts[path]
        return findings

    def search_files(self, query: Query, root: str, paths: Sequence[str]) -> Findings:
        findings = Findings()
        for lot in batches(paths):
            findings.add(self._search(query, "--text", lot, root, None))
        return findings

    def _search(self, query: Query, binaries: str, where: list[str], root: str, rules: str | None) -> Findings:
        matching = _matching(query)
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

    def _run(self, options: list[str], root: str, rules: str | None) -> Ran:
        command = [PROGRAM, "--no-config", "--no-ignore-messages", "--null", "--with-filename", *options]
        ran = self._programs.run(command, root, rules)
        if ran.code in (126, 127):
            raise Missing
        if ran.code == 2 and not ran.text and ran.errors and not ran.errors.startswith(("./", "rg: ./")):
            raise ToolError(_fault(ran.errors))
        return ran


def _walking(scope: Scope, names: Sequence[str]) -> list[str]:
    options = [*_WALK, *(f"--glob=!{name}{'/' * (name != '.git')}" for name in scope.always_skipped())]
    if _exceptions(scope):
        options.append("--ignore-file=/dev/stdin")
    if not scope.obeys_gitignore:
        options.append("--no-ignore-vcs")
    if scope.root == scope.top:
        options.append("--no-ignore-parent")
    if names:
        # A type narrows the walk. A --glob without `!` would also override what is ignored.
        options += [*(f"--type-add=named:{name}" for name in names), "--type=named"]
    return [*options, "./"]


def _exceptions(scope: Scope) -> str | None:
    """An ignore file for the names that are skipped only in some places, which --glob cannot say."""
    spared = [path for path in scope.spared() if os.path.basename(path) in scope.skipped_names]
    names = sorted({os.path.basename(path) + "/" for path in spared})
    return "\n".join([*names, *("!/" + re.sub(r"([^\w/])", r"\\\1", path) + "/" for path in spared)]) or None


def _matching(query: Query) -> list[str]:
    options = ["--regexp", query.pattern]
    if query.case_insensitive:
        options.append("--ignore-case")
    if query.literal:
        options.append("--fixed-strings")
    elif "$" in query.pattern and not _CARRIAGE_RETURN.search(query.pattern):
        options.append("--crlf")
    if query.multiline:
        options += ["--multiline", "--multiline-dotall"]
    elif query.most:
        options.append(f"--max-count={query.most}")
    return options


def _read_listings(text: str, with_context: bool, findings: Findings) -> None:
    """Each file is its path, a NUL and its lines, and an empty line stands between files."""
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


def _fault(errors: str) -> str:
    said = errors.removeprefix("rg: ").strip().partition("\n\n")[0]
    if len(said) > 600:
        said = f"{said[:300]} [...] {said[-300:]}"
    if "not allowed in a regex" in said:
        return f"The pattern is not valid: {said}. To match across lines, set multiline=true."
    return f"The pattern is not valid: {said}\nEscape special characters with a backslash, or set literal=true."
