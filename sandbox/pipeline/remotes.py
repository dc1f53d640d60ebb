"""What a command needs to reach a git remote: its host, and the credentials in the repository's configuration.

`git push` and `gh` name no host, yet it is known beforehand. Showing it in the call's prompt saves a second one.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from sandbox.model import Action, Part, Verdict
from sandbox.policy.coverage import is_bystander
from sandbox.shell import Command, analyse, host_in
from sandbox.workspace.git import checkout_around

if TYPE_CHECKING:
    from sandbox.policy import Intent, Policy, PolicyContext
    from sandbox.workspace.repository import Repository
    from sandbox.workspace.secrets.known import Secrets

_TO_A_REMOTE = ("push", "fetch", "pull", "ls-remote")
_HOST_AND_PATH = re.compile(r"([A-Za-z0-9][\w.-]*):(?![/:]{2}|:)", re.ASCII)


def with_remotes(
    verdict: Verdict, intent: Intent, policy: Policy, scene: PolicyContext, repository: Repository
) -> Verdict:
    """For a call that will be asked about. A wrong guess costs only the prompt that it meant to save."""
    script = analyse(intent.command or "", intent.cwd or scene.cwd, scene.home, scene.workspace)
    found = (host for command in script.commands for host in (*_of_git(command, scene, repository), *_of_gh(command)))
    for host in dict.fromkeys(found):
        judged = policy.judge_host(host)
        if host not in verdict.hosts and judged.action is not Action.DENY:
            verdict = replace(verdict, hosts=(*verdict.hosts, host), parts=verdict.parts + judged.parts)
    return verdict


def with_credentials(verdict: Verdict, intent: Intent, scene: PolicyContext, secrets: Secrets) -> Verdict:
    """Give git's real configuration to a line in which git uses the network, as a rule's `with` would."""
    commands = analyse(intent.command or "", intent.cwd or scene.cwd, scene.home, scene.workspace).commands
    online = (c.network and (c.program == "git" or (c.program == "gh" and c.git_state)) for c in commands)
    if not any(online) or not (files := secrets.git_credentials()):
        return verdict
    verdict = replace(verdict, access=replace(verdict.access, files=(*verdict.access.files, *files)))
    other = next((c for c in commands if c.program not in ("git", "gh") and not is_bystander(c)), None)
    if other is None or verdict.action is not Action.ALLOW:
        return verdict
    why = "it would also get the credential in git's configuration. Run the git command by itself"
    part = Part(other.text, other.effect, Action.ASK, why)
    return replace(
        verdict, action=Action.ASK, reason=f"`{other.program}`: {why}", rule=None, parts=(part, *verdict.parts)
    )


def _of_gh(command: Command) -> tuple[str, ...]:
    elsewhere = "GH_HOST" in command.variables or any(word.text.startswith("--hostname") for word in command.words)
    if command.program != "gh" or not command.network or elsewhere:
        return ()
    return ("api.github.com", "github.com") if command.git_state else ("api.github.com",)


def _of_git(command: Command, scene: PolicyContext, repository: Repository) -> Iterator[str]:
    words = [word.text for word in command.words[command.subcommand or 0 :]]
    if command.program != "git" or words[0] not in _TO_A_REMOTE or command.hosts:
        return
    checkout = checkout_around(command.cwd) if command.cwd and scene.in_workspace(command.cwd) else None
    if checkout is None:
        return
    settings = {key: value for _, key, value in repository.settings(checkout)}
    remote = f"remote.{next((word for word in words[1:] if f'remote.{word}.url' in settings), 'origin')}"
    url = (words[0] == "push" and settings.get(f"{remote}.pushurl")) or settings.get(f"{remote}.url", "")
    if host := host_in(url, bare=False):
        yield host
    elif short := _HOST_AND_PATH.match(url):
        yield short[1].lower()
