"""Our entries in an agent's settings."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence

from sandbox.integrations.hooks.agent import Agent
from sandbox.integrations.hooks.events import Json, Moment
from sandbox.integrations.hooks.settings import Place, Settings

TIMEOUT = 3600
"""Seconds for a preview and then a person's answer. The policy's own limits usually end the wait long before."""
_MARGIN = 30
_AFTERWARDS = 60
_LAST_RESORT = "|| { echo 'sandbox: the hook failed, so this call is refused.' >&2; exit 2; }"


def handlers(agent: Agent, program: str, options: Sequence[str]) -> dict[str, Json]:
    """By event. The shell refuses for us if the program is gone, or is killed."""

    def handler(moment: Moment) -> Json:
        gate = moment is Moment.BEFORE
        seconds = TIMEOUT if gate else _AFTERWARDS
        command = shlex.join([program, "hook", agent.name, *options, "--deadline", str(seconds - _MARGIN)])
        return agent.handler(f"{command} {_LAST_RESORT}" if gate else command, seconds, gate)

    return {event: handler(moment) for event, moment in agent.moments.items()}


def install(settings: Settings, agent: Agent, wanted: dict[str, Json]) -> None:
    """Ours go last, since Codex keeps its trust in hooks by their position."""
    if not (agent.takes_comments or settings.is_plain):
        raise settings.error(
            f"{agent.title} ignores a file with comments or trailing commas, so hooks in this one would never run"
        )
    if not agent.takes_bom:
        settings.drop_bom()
    for event, handler in wanted.items():
        hooks = settings.value.get("hooks", {})
        groups = hooks.get(event, []) if isinstance(hooks, dict) else None
        if not isinstance(groups, list):
            raise settings.error(f"`hooks` must be an object, and `hooks.{event}` a list")
        group = {"hooks": [handler]}
        if group in groups and len(_ours(groups, agent)) == 1:
            continue
        _remove(settings, agent, event)
        if "hooks" not in settings.value:
            settings.add((), {event: [group]}, "hooks")
        elif event not in settings.value["hooks"]:
            settings.add(("hooks",), [group], event)
        else:
            settings.add(("hooks", event), group)
    if agent.denial:
        _deny(settings, agent.denial)


def _deny(settings: Settings, rule: str) -> None:
    permissions = settings.value.get("permissions", {})
    rules = permissions.get("deny", []) if isinstance(permissions, dict) else None
    if not isinstance(rules, list):
        raise settings.error("`permissions` must be an object, and `permissions.deny` a list")
    if "permissions" not in settings.value:
        settings.add((), {"deny": [rule]}, "permissions")
    elif "deny" not in permissions:
        settings.add(("permissions",), [rule], "deny")
    elif rule not in rules:
        settings.add(("permissions", "deny"), rule)


def uninstall(settings: Settings, agent: Agent) -> None:
    """What held nothing but our entries goes with them."""
    hooks, permissions = settings.value.get("hooks"), settings.value.get("permissions")
    events = list(reversed(hooks)) if isinstance(hooks, dict) else []
    rules = permissions.get("deny") if isinstance(permissions, dict) else None
    installed = any(_ours(settings.value["hooks"][event], agent) for event in events)
    if installed and agent.denial and isinstance(rules, list) and agent.denial in rules:
        settings.remove(("permissions", "deny", rules.index(agent.denial)))
        _prune(settings, ("permissions", "deny"))
    for event in events:
        if _remove(settings, agent, event):
            _prune(settings, ("hooks", event))


def _prune(settings: Settings, place: Place) -> None:
    while place and settings.is_empty(place):
        settings.remove(place)
        place = place[:-1]


def _remove(settings: Settings, agent: Agent, event: str) -> bool:
    found = _ours(settings.value.get("hooks", {}).get(event), agent)
    for group, index in reversed(found):
        alone = len(settings.value["hooks"][event][group]["hooks"]) == 1
        settings.remove(("hooks", event, group) if alone else ("hooks", event, group, "hooks", index))
    return bool(found)


def _ours(groups: object, agent: Agent) -> list[tuple[int, int]]:
    return [
        (number, index)
        for number, group in enumerate(groups if isinstance(groups, list) else ())
        if isinstance(group, dict) and isinstance(group.get("hooks"), list)
        for index, handler in enumerate(group["hooks"])
        if isinstance(handler, dict) and _is_ours(str(handler.get("command")), agent)
    ]


def _is_ours(command: str, agent: Agent) -> bool:
    """The program may have been installed under another name, and then the option that we always add tells."""
    try:
        program, *words = shlex.split(command)
    except ValueError:
        return False
    return words[:2] == ["hook", agent.name] and (os.path.basename(program) == "sandbox" or "--deadline" in words)
