"""The command line. A warm `sandbox run` passes through here, so this module imports next to nothing."""

import sys

SERVED = ("run", "call", "resume")
"""The subcommands that the resident service carries out. See `served`."""


def main() -> int:
    argv = sys.argv[1:]
    if argv and argv[0] in SERVED and "--help" not in argv and "-h" not in argv:
        from sandbox.service.client import INTERRUPTED, forward

        try:
            code = forward(argv)
        except KeyboardInterrupt:
            return INTERRUPTED
        except Exception as error:
            from sandbox.cli.served import complaint

            sys.stderr.write(complaint(error))
            return 125
        if code is not None:
            return code

    from sandbox.cli.commands import run

    return run(argv)
