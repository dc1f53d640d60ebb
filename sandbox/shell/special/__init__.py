"""The few programs about which a row cannot say it all."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from sandbox.shell.arguments import Arguments
from sandbox.shell.finding import Finding
from sandbox.shell.script import Word
from sandbox.shell.special import git, operands, wrappers

SHELLS = ("bash", "sh", "dash", "ash", "zsh", "ksh", "mksh", "fish")

READERS: dict[str, Callable[[Sequence[Word], Finding], None]] = {
    "find": wrappers.find,
    "eval": wrappers.evaluate,
    "trap": wrappers.trap,
    "test": operands.test,
    "[": operands.test,
    "printf": operands.printf,
    "dd": operands.dd,
    **dict.fromkeys(SHELLS, wrappers.shell),
}
"""Programs whose words are read here instead of by a row."""

REFINERS: dict[str, Callable[[Arguments, Finding], None]] = {
    "xargs": wrappers.xargs,
    "flock": wrappers.flock,
    "command": wrappers.command,
    "builtin": wrappers.command,
    "watch": wrappers.watch,
    "tar": operands.tar,
    "date": operands.date,
    "sysctl": operands.sysctl,
    "unzip": operands.unzip,
    "rsync": operands.remote_copy,
    "scp": operands.remote_copy,
    "sqlite3": operands.sqlite,
    "ln": operands.link,
    "mktemp": operands.mktemp,
    "git init": git.init,
    "git submodule foreach": git.foreach,
    "git clone": git.clone,
    "gh repo clone": git.clone,
    **dict.fromkeys(("git branch", "git checkout", "git switch"), git.branches),
    **dict.fromkeys(("git worktree add", "git worktree remove", "git submodule deinit"), git.checkouts),
    **dict.fromkeys(("env", "cross-env"), wrappers.env),
    **dict.fromkeys(("fd", "fdfind"), wrappers.fd),
    **dict.fromkeys(("make", "gmake"), operands.make),
    **dict.fromkeys(("python", "pypy"), wrappers.python),
    **dict.fromkeys(("npx", "bunx", "npm exec", "npm x", "bun x"), wrappers.package_runner),
}
"""Programs whose row is read first."""

RESPELLERS = {
    "tar": operands.respell_tar,
    "jq": operands.respell_jq,
    "cargo": operands.respell_cargo,
    **dict.fromkeys(("npm", "pnpm"), operands.respell_npm),
}
"""Programs whose words are first spelled as getopt would have them."""
