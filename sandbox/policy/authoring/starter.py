"""The policy file that `sandbox init` writes.

`ProjectNeeds` reads a project's files for the secrets and services that its commands need, and proposes an `ask` rule
for each. It reports the names of variables and files, and never a secret's value.
"""

from __future__ import annotations

import configparser
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from sandbox.errors import PolicyError
from sandbox.policy.context import PolicyContext
from sandbox.policy.policy import Policy
from sandbox.policy.policy_file import inline, read_bytes
from sandbox.policy.schema import VERSION, Extras, Rule
from sandbox.text import visible

_LOOPBACK = r"(?:localhost|127\.0\.0\.1|\[::1\])"
_SERVICE_PORTS = {"postgres": 5432, "mysql": 3306, "mariadb": 3306, "redis": 6379, "mongodb": 27017, "amqp": 5672}
_COMPOSE_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
_LOCK_FILES = {"pnpm-lock.yaml": "pnpm", "yarn.lock": "yarn", "bun.lock": "bun", "bun.lockb": "bun"}
_PYTEST_SIGNS = ("pytest.ini", "conftest.py", "*/conftest.py", ".venv/bin/pytest", "venv/bin/pytest")
_PYTHON_SETTINGS = ("pyproject.toml", "setup.cfg", "tox.ini", "noxfile.py", "Pipfile", "*requirements*.txt")
_PYTHON_TESTS = ("tests/test_*.py", "test/test_*.py", "test_*.py")
MAX_FILES_PER_PATTERN = 20
_TEST_COMMANDS = {"go.mod": "go test", "Cargo.toml": "cargo test", "mix.exs": "mix test", ".rspec": "bundle exec rspec"}
_FORGE_TOKENS = {"gh": ("GH_TOKEN", "GITHUB_TOKEN"), "glab": ("GITLAB_TOKEN",)}


class Proposal(NamedTuple):
    why: str
    rules: tuple[Rule, ...]


class ProjectNeeds:
    def __init__(
        self, policy: Policy, context: PolicyContext, git_config: str | None, environ: Mapping[str, str]
    ) -> None:
        self._policy, self._context, self._environ = policy, context, environ
        self._root = Path(context.workspace)
        self._git = configparser.RawConfigParser(strict=False, allow_no_value=True)
        with suppress(configparser.Error):
            self._git.read_string(re.sub(r"(?m)^[ \t]+", "", self._text(git_config)) if git_config else "")

    def proposals(self) -> list[Proposal]:
        return [*self._for_tests(), *self._for_packages(), *self._for_git(), *self._for_forges()]

    def test_commands(self) -> list[str]:
        commands = []
        if re.search(r'"test"\s*:', self._text("package.json")):
            commands += [f"{self._node_manager()} test", f"{self._node_manager()} run test"]
        commands += self._python_test_commands()
        if (self._root / "manage.py").exists():
            commands.append("python* manage.py test")
        commands += [command for name, command in _TEST_COMMANDS.items() if (self._root / name).exists()]
        if re.search(r"(?m)^test\s*:", self._text("Makefile")):
            commands.append("make test")
        return commands

    def _python_test_commands(self) -> list[str]:
        """The name test_*.py does not tell the runner, but imports do. Only pytest runs bare functions."""
        settings, tests = (
            "\n".join(map(self._text, self._matching(kind))) for kind in (_PYTHON_SETTINGS, _PYTHON_TESTS)
        )
        if (
            self._matching(_PYTEST_SIGNS)
            or re.search(r"(?m)^[^#\n]*\bpytest\b", settings)
            or re.search(r"(?m)^((import|from) pytest\b|(async )?def test_)", tests)
        ):
            return ["pytest", "python* -m pytest"]
        return ["python* -m unittest"] if re.search(r"(?m)^(import|from) unittest\b", tests) else []

    def _matching(self, patterns: tuple[str, ...]) -> list[str]:
        return [str(path) for pattern in patterns for path in islice(self._root.glob(pattern), MAX_FILES_PER_PATTERN)]

    def hosts(self) -> list[str]:
        """The hosts of the repository's remotes."""
        return list(dict.fromkeys(host for _, host in self._remotes()))

    def _for_tests(self) -> Iterator[Proposal]:
        found = sorted(path.name for path in self._root.glob(".env*") if path.is_file())
        # Tests have no business with what is kept for a deployment.
        files = [name for name in found if self._is_hidden(name) and not re.search("prod|stag|live|envrc", name)]
        ports = sorted({*(port for name in files for port in _local_ports(self._text(name))), *self._compose_ports()})
        if (files or ports) and (commands := self.test_commands()):
            extras = Extras(files=tuple(files), ports=tuple(ports))
            needs = [f"read {' and '.join(files)}"] if files else []
            if ports:
                needs.append("use services on this machine")
            yield _proposal(f"If the tests {' and '.join(needs)}.", commands, extras)

    def _for_packages(self) -> Iterator[Proposal]:
        names = tuple(dict.fromkeys(re.findall(r"\$\{([A-Za-z_]\w*)\}", self._text(".npmrc"), re.ASCII)))
        files = (".npmrc",) if (self._root / ".npmrc").is_file() and self._is_hidden(".npmrc") else ()
        if names or files:
            manager = self._node_manager()
            commands = [f"{manager} install", *(["npm ci"] if manager == "npm" else [])]
            yield _proposal(".npmrc says how to reach the packages.", commands, Extras(env=names, files=files))

    def _for_git(self) -> Iterator[Proposal]:
        commands = ["git push", "git fetch", "git pull"]
        helpers = " ".join(
            self._git.get(s, "helper", fallback="") or "" for s in self._git if s.startswith("credential")
        )
        names = tuple(dict.fromkeys(re.findall(r"\$\{?([A-Z][A-Z0-9_]+)", helpers)))
        schemes = {scheme for scheme, _ in self._remotes()}
        stored = os.path.isfile(os.path.join(self._context.home, ".git-credentials")) and not names
        over_http = bool(schemes & {"http", "https"})
        extras = Extras(
            ssh_agent="ssh" in schemes,
            env=names if over_http else (),
            files=("~/.git-credentials",) if over_http and stored else (),
        )
        if extras.data():
            yield _proposal("The repository's remotes may want to know who you are.", commands, extras)

    def _for_forges(self) -> Iterator[Proposal]:
        signs = {"gh": ("github", ".github"), "glab": ("gitlab", ".gitlab-ci.yml")}
        for program, tokens in _FORGE_TOKENS.items():
            word, path = signs[program]
            if any(word in host for host in self.hosts()) or (self._root / path).exists():
                names = tuple(name for name in tokens if name in self._environ) or tokens[:1]
                yield _proposal(f"{program} takes its token from the environment.", [program], Extras(env=names))

    def _remotes(self) -> Iterator[tuple[str, str]]:
        """The scheme and the host of each git remote."""
        for section in self._git:
            for key in ("url", "pushurl") if section.startswith("remote ") else ():
                url = (self._git.get(section, key, fallback="") or "").strip('"')
                with suppress(ValueError):
                    parts = urlsplit(url if "://" in url else re.sub(r"^([^/:]+):", r"ssh://\1/", url))
                    if parts.hostname and re.fullmatch(r"[a-z0-9][a-z0-9._-]*", parts.hostname):
                        yield "ssh" if "ssh" in parts.scheme else parts.scheme, parts.hostname

    def _compose_ports(self) -> Iterator[int]:
        """The host's side of each port that a known service publishes."""
        text = "\n".join(map(self._text, _COMPOSE_FILES))
        for outer, inner in re.findall(r"([0-9]{2,5})\}?:([0-9]{2,5})\b", text):
            if int(inner) in _SERVICE_PORTS.values() and 0 < int(outer) < 65536:
                yield int(outer)

    def _node_manager(self) -> str:
        return next((manager for name, manager in _LOCK_FILES.items() if (self._root / name).exists()), "npm")

    def _is_hidden(self, name: str) -> bool:
        return name.isprintable() and self._policy.hidden(str(self._root / name), self._context) is not None

    def _text(self, name: str) -> str:
        """A file's text. One that cannot be read counts as empty, since it would only have led to a proposal."""
        with suppress(PolicyError):
            return (read_bytes(str(self._root / name)) or b"").decode("utf-8-sig", "replace")
        return ""


def _proposal(why: str, commands: list[str], extras: Extras) -> Proposal:
    return Proposal(why, tuple(Rule.model_validate({"bash": command, "with": extras}) for command in commands))


def _local_ports(text: str) -> set[int]:
    text = re.sub(r"(?m)^[ \t]*#.*", "", text)
    ports = {int(port) for port in re.findall(rf"{_LOOPBACK}:([0-9]{{1,5}})\b", text)}
    for scheme in re.findall(rf"\b([a-z]{{1,12}})[+\w]{{0,20}}://(?:[^\s/]{{0,200}}@)?{_LOOPBACK}(?![:\w.])", text):
        ports |= {port for service, port in _SERVICE_PORTS.items() if scheme.startswith(service)}
    for prefix in set(re.findall(rf"\b(\w+)HOST=[\"']?{_LOOPBACK}", text)):
        ports |= {int(port) for port in re.findall(rf"\b{prefix}PORT=[\"']?([0-9]{{1,5}})\b", text)}
    return {port for port in ports if 0 < port < 65536}


_TEMPLATE = """\
# This project's rules, added to the default policy. deny beats ask, and ask beats allow.
# Until you run `sandbox trust`, and again after every edit, this file can only tighten.
# Try a command with `sandbox check 'COMMAND'`, and the file with `sandbox policy test`.
version: {version}
extends: {extends}

# Runs with no prompt. Reading needs no rule, and nor do tests or scripts that change nothing.
allow:
  # - edit: docs/**
  # - edit: target/**   # a build's output is a change, so without a rule each build asks
  # - bash: git commit
{hosts}
# A person sees the call first. `with` gives that one command what no other gets.
ask:
  # - edit: migrations/**
{proposals}
# Refused. The model reads the reason, so tell it what to do instead.
deny:
  # - bash: git push --force
  #   reason: Open a pull request instead.
  #   examples: {{match: [git push origin main -f], no_match: [git push origin login-fix]}}
  # - read: secrets/**
  #   except: [secrets/README.md]
"""


def starter_text(needs: ProjectNeeds, extends: str) -> str:
    lines = []
    for proposal in needs.proposals():
        lines.append(f"\n  # {visible(proposal.why, one_line=True)}")
        for rule in proposal.rules:
            lines += [f"  - bash: {inline(rule.bash)}", f"    with: {inline(rule.data()['with'])}"]
    hosts = "".join(f"  # - host: {host}\n" for host in needs.hosts() or ["packages.example.com"])
    proposals = "".join(line + "\n" for line in lines)
    return _TEMPLATE.format(version=VERSION, extends=inline(extends), hosts=hosts, proposals=proposals)
