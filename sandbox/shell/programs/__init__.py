"""What is known about each program.

To add a program, add a row to `utilities.py` or `development.py`, in the notation that `rows.py` explains. If it starts
other programs, add a pattern to `launchers.py` too, so that deny rules see through it. `arguments.py` reads a command's
words by its row. `special.py` and `sed_awk.py` hold code for the few programs that a row cannot describe.
"""
