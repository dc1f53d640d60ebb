"""What a model should know about the sandbox before its first call. How commands run depends on the policy."""

from __future__ import annotations

from typing import Protocol

from sandbox.model import Commands


class PolicyFacts(Protocol):
    """Of a `Policy`, or of a remote sandbox's."""

    @property
    def commands(self) -> Commands: ...

    @property
    def prompts(self) -> bool: ...


HOW_COMMANDS_RUN = {
    Commands.PREVIEWED: "Read-only bash commands run at once. Most others run offline on a preview of the workspace. "
    "If nothing changed, you just get the output. Otherwise the policy or the user accepts or drops the changes, and "
    "the result says which. /tmp is free scratch space.",
    Commands.DIRECT: "bash commands and file edits run at once, on the real workspace, and usually offline. "
    "/tmp is free scratch space, and nothing else outside the workspace can be changed.",
    Commands.READ_ONLY: "Read-only bash commands run at once. Whatever would change the workspace is denied, unless a "
    "rule allows it. /tmp is free scratch space.",
    Commands.IN_ROOT: "bash commands run in a private container, usually as root. Any file in it can be changed, and "
    "the file tools take any path. The network is a proxy, which reaches only the hosts that the policy allows.",
}
_ANY_POLICY = (
    "Read-only bash commands run at once. The policy may run others offline on a preview of the workspace, and then "
    "the result says whether their changes were kept. /tmp is free scratch space."
)
_TEMPLATE = """\
Your tools run in a sandbox, under the user's policy.

- To look at files, use read_file, grep, glob, list_directory and directory_tree, not cat, grep, find or ls in bash. \
They run at once, so ask for all that you need in one turn.
- {commands}
{asking}\
- Exported variables and an activated virtualenv carry over. Unset what you no longer need, since rules that allow a \
command may not cover it with them. The working directory carries over only from a call that is alone in its turn.
- Any command reaches your background jobs on localhost. Drive a REPL or a debugger with tty=true and job_input.
- Lines like [sandbox: ...] say how the sandbox may have shaped a result. Read them before you conclude anything.
- A denied call changed nothing in the workspace. Follow the reason given{or_ask}. Never seek the same effect \
by another route.{pending}
"""
_NETWORK = "If a command needs the network, set network=true."
_DIRECT = "If it must run on the real workspace, set direct=true."
_NO_ARGUMENT = "Where bash has no such argument, make {} the command's first line."


def system_prompt(policy: PolicyFacts | None = None) -> str:
    """Without a policy, it says only what holds under all of them."""
    commands, prompts = (policy.commands, policy.prompts) if policy else (None, True)
    asking = []
    if commands is Commands.DIRECT:
        asking = [_NETWORK, _NO_ARGUMENT.format("`# sandbox: network`")]
    elif commands in (Commands.PREVIEWED, None):
        asking = [_NETWORK, _DIRECT, _NO_ARGUMENT.format("`# sandbox: network` or `# sandbox: direct`")]
    if asking and prompts:
        asking.append("That may interrupt the user, so do it only when needed.")
    return _TEMPLATE.format(
        commands=HOW_COMMANDS_RUN[commands] if commands else _ANY_POLICY,
        asking=f"- {' '.join(asking)}\n" if asking else "",
        or_ask=", or ask the user" if prompts else "",
        pending=" A pending call waits for the user: tell them, and do not repeat it." if prompts else "",
    )


SYSTEM_PROMPT = system_prompt()
