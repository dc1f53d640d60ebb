"""What is known about each program, one row each. `sandbox.shell.rows` explains the notation."""

from sandbox.shell.programs import development, files, git, network, system, text

ROWS = [row for table in (files, text, system, git, network, development) for row in table.ROWS.items()]
DEVELOPMENT_PROGRAMS = frozenset(name for key in development.ROWS for name in key.split()[0].split("|"))
