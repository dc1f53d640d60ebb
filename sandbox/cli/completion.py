"""`sandbox completion`: print a completion script for a shell."""

from argparse import Action, ArgumentParser, Namespace, RawDescriptionHelpFormatter, _SubParsersAction
from collections.abc import Iterator

import shtab

from sandbox import model
from sandbox.audit.query.audited_call import INVALID, STATUSES
from sandbox.cli.commands import COMMANDS, parser_for
from sandbox.tools.registry import BUILT_IN_TOOLS

_PLACES = {
    "bash": "~/.local/share/bash-completion/completions/sandbox",
    "zsh": "~/.zfunc/_sandbox  # with fpath+=~/.zfunc before compinit",
    "fish": "~/.config/fish/completions/sandbox.fish",
}
_PATHS = {"DIR": shtab.DIRECTORY} | dict.fromkeys(("FILE", "BUNDLE", "NAME|FILE", "PATH", "ANCHOR"), shtab.FILE)
"""What to offer for an argument, by its metavar."""
_WORDS = {"tool": (*BUILT_IN_TOOLS,), "status": STATUSES, "action": (*map(str, model.Action), INVALID)}
"""The same by its name, where the parser leaves the choice open."""


def configure_completion(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=tuple(_PLACES), help="the shell to print it for")
    parser.formatter_class = RawDescriptionHelpFormatter
    saving = (f"  sandbox completion {shell} > {place}" for shell, place in _PLACES.items())
    parser.epilog = "\n".join(("Save it where your shell looks:", *saving))
    parser.set_defaults(run=_completion)


def _completion(args: Namespace) -> int:
    parser = parser_for(tuple(COMMANDS))
    for argument in _arguments(parser):
        if argument.dest in _WORDS:
            argument.choices = argument.choices or _WORDS[argument.dest]
        elif paths := _PATHS.get(str(argument.metavar or argument.dest.upper())):
            vars(argument)["complete"] = paths
        elif args.shell == "zsh" and not (argument.option_strings or argument.choices):
            vars(argument)["complete"] = {"zsh": "()"}  # With no list at all, zsh completes no option in its place.
    print(shtab.complete(parser, args.shell))
    return 0


def _arguments(parser: ArgumentParser) -> Iterator[Action]:
    for action in parser._actions:
        if isinstance(action, _SubParsersAction):
            for command in action.choices.values():
                yield from _arguments(command)
        else:
            yield action
