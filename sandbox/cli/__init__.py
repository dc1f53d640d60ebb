"""The command line. A warm `sandbox run` passes through here, so this module imports next to nothing."""

import sys

_IF_RUNNING = ("check", "undo")
"""These need no lane, so they start no service. One that is there already spares them their imports."""
SERVED = ("run", "call", "resume", "hook", *_IF_RUNNING)
"""The subcommands that the resident service carries out. See `served`."""


def main() -> int:
    argv = sys.argv[1:]
    if argv and argv[0] in SERVED and "--help" not in argv and "-h" not in argv:
        if argv[0] == "hook":
            return _hook(argv[1:])
        from sandbox.service.client import INTERRUPTED, forward

        try:
            code = forward(argv, may_start=argv[0] not in _IF_RUNNING)
        except KeyboardInterrupt:
            return INTERRUPTED
        except Exception as error:
            from sandbox.cli.commands import complaint
            from sandbox.errors import FAILED, SandboxError

            if not isinstance(error, SandboxError | OSError):
                raise
            sys.stderr.write(complaint(error))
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
