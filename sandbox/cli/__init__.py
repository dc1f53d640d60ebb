"""The command line.

`main` sends the subcommands in `SERVED` to the workspace's resident service unparsed, and prints what comes back. All
others, and those that the service hands back, go to `commands.run`. A warm `sandbox run` must cost little more than
Python's own start, so this module imports only what the path that is taken needs.
"""

import sys

_IF_RUNNING = ("check", "undo", "rewind", "checkpoint")
"""These need no lane, so they start no service. They use one that is running, which has its modules loaded."""
SERVED = ("run", "call", "resume", "hook", *_IF_RUNNING)
"""The subcommands that the resident service carries out. See `served`."""


def main() -> int:
    argv = sys.argv[1:]
    if argv and argv[0] in SERVED and "--help" not in argv and "-h" not in argv:
        if argv[0] == "hook":
            return _hook(argv[1:])
        from sandbox.service.thin_client import INTERRUPTED, forward

        try:
            code = forward(argv, may_start=argv[0] not in _IF_RUNNING)
        except KeyboardInterrupt:
            return INTERRUPTED
        except Exception as error:
            from sandbox.cli.commands import error_message
            from sandbox.errors import FAILED, SandboxError

            if not isinstance(error, SandboxError | OSError):
                raise
            sys.stderr.write(error_message(error))
            return FAILED
        if code is not None:
            return code

    import gc

    from sandbox.cli.commands import run

    code = run(argv)
    gc.freeze()  # The process is about to end, so its last search for garbage would be wasted.
    return code


def _hook(words: list[str]) -> int:
    """Agents go on after any exit code but 2, so even a broken installation must end in that one."""
    try:
        from sandbox.integrations.hooks import client

        return client.main(words)
    except BaseException as error:
        sys.stderr.write(f"sandbox: refused, because the hook failed: {error!r}\n")
        return 2
