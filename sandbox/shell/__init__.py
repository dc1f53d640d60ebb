"""Works out what a line of bash would do, from its text alone. Nothing is run, and no file is read.

`analyse` takes the text and returns a `Script`: every simple command in it, with its effect, paths and hosts.
The policy decides from that. A line passes through these steps, which are also a good order to read them in:

    script.py       the values that go in and come out
    parse/          turns the text into a tree of simple commands, and expands their words
    walk.py         visits the tree in the order that bash would, and calls the steps below for each command
    state.py        follows `cd`, variables and functions from one command to the next
    classify.py     finds a command's effect, from what `programs/` says about its program
    placement.py    makes its paths absolute, and adds the effect of its redirects and variables

Whatever is not understood makes a command `unknown` or not `certain`. It never makes one look safer.
"""

from sandbox.shell.classify import host_in, runs_anything
from sandbox.shell.placement import TOP_OF_REPOSITORY
from sandbox.shell.programs.launchers import unknown_git_subcommand
from sandbox.shell.programs.rows import COMBINED_FLAGS, PROGRAM_SYNONYMS, find_row, flag_spellings, synonyms
from sandbox.shell.script import Command, Redirect, Script, Word
from sandbox.shell.state import is_harmless_variable
from sandbox.shell.walk import analyse

__all__ = [
    "COMBINED_FLAGS",
    "PROGRAM_SYNONYMS",
    "TOP_OF_REPOSITORY",
    "Command",
    "Redirect",
    "Script",
    "Word",
    "analyse",
    "find_row",
    "flag_spellings",
    "host_in",
    "is_harmless_variable",
    "runs_anything",
    "synonyms",
    "unknown_git_subcommand",
]
