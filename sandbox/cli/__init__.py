"""The command line."""


def main() -> int:
    from sandbox.cli.commands import run

    return run()
