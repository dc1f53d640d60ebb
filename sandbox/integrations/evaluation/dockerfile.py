"""A task's Dockerfile: the image name that its content gives it, and building that image.

The name is the same on every machine, so a client finds the image among a server's with no word from the operator.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
import stat
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path, PurePosixPath

# Not on first use: samples start in many threads, which can deadlock over the SDK's circular imports.
from docker.utils.build import exclude_paths

from sandbox.errors import SetupError
from sandbox.text import visible

REPOSITORY = "sandbox-task"

_LINES_OF_A_FAILURE = 20
_HEREDOC = re.compile(r"(?<!<)<<-?[\"']?([A-Za-z_]\w*)")


@dataclass(frozen=True)
class Build:
    dockerfile: Path
    context: Path
    arguments: tuple[tuple[str, str], ...] = ()
    target: str | None = None
    network: str | None = None

    @property
    def image(self) -> str:
        return f"{REPOSITORY}:{self.tag}"

    @cached_property
    def tag(self) -> str:
        """A digest of the Dockerfile, its arguments and the files that it copies.

        The rest of the context is left out, since a task's folder also collects logs and bytecode.
        """
        copied = [(name, _fingerprint(self.context / name)) for name in self._copied_files()]
        content = [self._text, sorted(self.arguments), self.target, copied]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:20]

    def run(self, *, fresh: bool = False) -> None:
        """Docker's cache makes a repeat quick, and notices a base image that has changed."""
        options = [f"--build-arg={name}={value}" for name, value in self.arguments]
        options += [f"--target={self.target}"] if self.target else []
        options += [f"--network={self.network}"] if self.network else []
        options += ["--no-cache"] if fresh else []
        files = f"--file={self.dockerfile}", str(self.context)
        done = _docker("build", "--force-rm", f"--tag={self.image}", *options, *files)
        if done.returncode:
            ending = "\n".join((done.stdout + done.stderr).splitlines()[-_LINES_OF_A_FAILURE:])
            raise SetupError(f"{self.dockerfile} was not built:\n{visible(ending)}")

    @cached_property
    def _text(self) -> str:
        try:
            return self.dockerfile.read_text(errors="surrogateescape")
        except OSError as error:
            raise SetupError(f"Cannot read {self.dockerfile}: {error.strerror}.") from None

    @cached_property
    def _instructions(self) -> list[tuple[str, str]]:
        uncommented = re.sub(r"(?m)^[ \t]*(#.*)?\n", "", self._text + "\n")
        lines, found = iter(re.sub(r"\\[ \t]*\n", "", uncommented).splitlines()), []
        for line in lines:
            keyword, rest = [*line.split(None, 1), "", ""][:2]
            found.append((keyword.upper(), rest.strip()))
            for end in _HEREDOC.findall(rest):
                # What only looks like a heredoc has no end, and must not hide the instructions after it.
                if re.search(rf"(?m)^\s*{end}$", uncommented):
                    next((each for each in lines if each.strip() == end), None)
        return found

    def _sources(self) -> list[str]:
        """The patterns of what the build reads in its context. Where the text cannot tell, that is everything."""
        sources: list[str] = []
        for keyword, rest in self._instructions:
            flags, rest = re.findall(r"(?s)^((?:--\S+\s+)*)(.*)", rest)[0]
            if keyword in ("COPY", "ADD") and "--from=" not in flags:
                try:
                    sources += (_json_form(rest) or shlex.split(rest))[:-1]
                except ValueError:
                    return ["."]
            elif keyword == "RUN" and re.search(r"--mount=(?!\S*(type=(cache|tmpfs|secret|ssh)|from=))", flags):
                return ["."]
        return ["."] if any("$" in source or "**" in source for source in sources) else sources

    def _copied_files(self) -> list[str]:
        if not self.context.is_dir():
            raise SetupError(f"The build context {self.context} is not a folder.")
        ignore_files = Path(f"{self.dockerfile}.dockerignore"), self.context / ".dockerignore"
        lines = next((file.read_text().splitlines() for file in ignore_files if file.is_file()), [])
        ignored = [line.strip() for line in lines if line.strip() and not line.startswith("#")]
        sources = self._sources()
        # A source that is a link brings what it leads to.
        sources += [os.path.relpath((self.context / each).resolve(), self.context.resolve()) for each in sources]
        patterns = {PurePosixPath(os.path.normpath(f"/{source.lstrip('/')}")).parts[1:] for source in sources}

        def is_copied(name: str) -> bool:
            parts = name.split("/")
            return any(len(parts) >= len(each) and all(map(fnmatchcase, parts, each)) for each in patterns)

        return sorted(filter(is_copied, exclude_paths(str(self.context), ignored))) if patterns else []


def docker_has(image: str) -> bool:
    done = _docker("image", "inspect", "--format={{.Id}}", "--", image)
    if done.returncode == 0 or re.search("no such image|image not known", done.stderr, re.IGNORECASE):
        return done.returncode == 0
    raise SetupError(f"Docker could not look up the image {image}: {visible(done.stderr.strip())}")


def _docker(*words: str) -> subprocess.CompletedProcess[str]:
    """Docker's own command, since only that has BuildKit, which many Dockerfiles need."""
    try:
        return subprocess.run(
            ["docker", *words], stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except FileNotFoundError:
        raise SetupError("A task's image needs the `docker` command. Install it, or use a server.") from None


def _json_form(text: str) -> list[str]:
    with suppress(ValueError):
        if isinstance(words := json.loads(text), list):
            return list(map(str, words))
    return []


def _fingerprint(path: Path) -> str:
    """Of a mode, only what git keeps counts, so that every checkout agrees."""
    mode = path.lstat().st_mode
    if not stat.S_ISREG(mode):
        return f"link {os.readlink(path)}" if stat.S_ISLNK(mode) else "folder"
    with path.open("rb") as file:
        return f"{'program' if mode & stat.S_IXUSR else 'file'} {hashlib.file_digest(file, 'sha256').hexdigest()}"
