"""Programs that may start another one, and where in their words that one stands. Only deny and ask rules use this.

A row is a pattern for a command's words. Flags and `NAME=value` words may stand anywhere in it, and a flag that the
program's own row does not list is tried both with a value and without. So a row here need not know any flags.

    exec|x      one of these words
    !rm|link    the next word is none of these
    _           any one word that is no flag
    *           any number of words
    COMMAND     the remaining words are a command, or a shell script if the first holds blanks or operators
    ITSELF      the remaining words are given to the same program again
    INPUT       no word is left, and the program runs its input as a shell script
"""

_ARCHITECTURES = "setarch|linux32|linux64|i386|x86_64|uname26"
_SHELL_BY_DEFAULT = "unshare|nsenter|fakeroot|fakeroot-sysv|fakeroot-tcp|sudo|doas|pkexec|systemd-run|firejail|proot"
_VERSION_MANAGERS = "pyenv|rbenv|nodenv|goenv|jenv|plenv|phpenv|luaenv|asdf"
_NOT_A_PACKAGE = "!rm|link|unlink|ls|env|patch|install|test|init|info|login|help|set|config|version|which"
"""Subcommands of pnpm, yarn and bun that are also the names of programs."""

LAUNCHERS = (
    # coreutils, util-linux, shadow and debianutils
    "env|nice|nohup|stdbuf|ionice|setsid|time|chrt|choom|uclampset|prlimit|setpriv|setpgid|runcon|enosys COMMAND",
    "timeout|chroot|chrt|taskset|flock|runcon|sg|logsave|faketime|setlock _ COMMAND",
    f"{_ARCHITECTURES}|{_SHELL_BY_DEFAULT} COMMAND",
    f"{_ARCHITECTURES}|{_SHELL_BY_DEFAULT}|su|script|newgrp|parallel|batch INPUT",
    "setarch _ COMMAND",
    "setarch|chroot|su|runuser|sg|newgrp|script _ INPUT",
    "at * INPUT",
    "source|. _ INPUT",
    "runuser * -u|--user _ COMMAND",
    "su|runuser|scriptlive|capsh * -c|--command|--session-command COMMAND",
    "coresched|pipesz|schroot * -- COMMAND",
    "switch_root _ COMMAND",
    # moreutils
    "chronic|ifne|zrun COMMAND",
    "lckdo _ COMMAND",
    "pee|mispipe|concurrently * COMMAND",
    # Sessions, tracers and other tools of a distribution
    "strace|ltrace|valgrind|heaptrack|catchsegv|eatmydata|fakechroot|nocache|numactl|cpulimit|trickle COMMAND",
    "ssh-agent|dbus-run-session|dbus-launch|xvfb-run|systemd-cat|systemd-inhibit|aa-exec|cgexec COMMAND",
    "torsocks|proxychains|proxychains4|rlwrap|sshpass|unbuffer|daemonize|dumb-init|tini|caffeinate|retry COMMAND",
    "ccache|sccache|distcc|bear|scan-build|entr|watchexec|run-one|annotate-output|toybox|sem COMMAND",
    "gosu|su-exec|setuidgid|envdir _ COMMAND",
    "bwrap|rr|lldb * -- COMMAND",
    "gdb * --args COMMAND",
    "perf stat|record|trace COMMAND",
    "ip netns|vrf exec _ COMMAND",
    "tmux new|new-session|new-window|neww|split-window|splitw|run-shell|run|send-keys|send COMMAND",
    "screen COMMAND",
    "csh|tcsh|nix-shell * -c|--run|--command COMMAND",
    "nix develop|shell * -c|--command COMMAND",
    "git for-each-repo ITSELF",
    # JavaScript
    "corepack|npx|pnpx|pnx|bunx|cross-env|cross-env-shell|env-cmd|dotenv|nyc|c8 COMMAND",
    "npm|pnpm|yarn|bun exec|x|dlx COMMAND",
    "npm explore _ COMMAND",
    f"pnpm|yarn|bun {_NOT_A_PACKAGE} COMMAND",
    "pnpm|yarn|bun run COMMAND",
    "pnpm recursive|multi|m ITSELF",
    "yarn workspace _ ITSELF",
    "yarn workspaces foreach ITSELF",
    "yarn workspaces ITSELF",
    "yarn npm ITSELF",
    "lerna|nx exec COMMAND",
    "nodemon * -x|--exec COMMAND",
    # Python
    "python|pypy -m COMMAND",
    "coverage run -m COMMAND",
    "uv|poetry|pipenv|pdm|rye|pixi|hatch|pipx|conda|mamba|micromamba run COMMAND",
    "uv tool run|uvx COMMAND",
    "uvx COMMAND",
    "pixi|tox exec COMMAND",
    "hatch env run COMMAND",
    "poetry|pipenv|pixi|hatch shell INPUT",
    # Rust, Go, Ruby and others
    "rustup run _ COMMAND",
    "cargo watch * -s|--shell|-- COMMAND",
    "cargo watch * -x|--exec ITSELF",
    "cargo hack|llvm-cov|miri ITSELF",
    "go run|tool COMMAND",
    "go run|test|build|vet|install * -exec|-toolexec COMMAND",
    "bundle|bundler|gem|composer|opam|cabal|stack|carton exec|exe|ex|e COMMAND",
    "dotnet tool run COMMAND",
    "xcrun COMMAND",
    # Version and environment managers
    f"{_VERSION_MANAGERS}|nvm|fnm|perlbrew exec COMMAND",
    "asdf env _ COMMAND",
    "nvm|n|direnv exec _ COMMAND",
    "volta|devbox|op|doppler|infisical|dotenvx run COMMAND",
    "mise|rtx exec|x * --|-c|--command COMMAND",
    "rvm * do|exec COMMAND",
    "chruby-exec * -- COMMAND",
    "aws-vault exec _ COMMAND",
)
