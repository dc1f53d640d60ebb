"""Bash text -> simple commands -> effect. Pure: the answer depends on the arguments alone, and nothing is run."""

from typing import TYPE_CHECKING

from sandbox import lazy

__all__ = [
    "COMBINED_FLAGS",
    "PROGRAM_SYNONYMS",
    "TOP_OF_REPOSITORY",
    "Command",
    "Redirect",
    "Script",
    "Word",
    "analyse",
    "flag_spellings",
    "is_harmless_variable",
    "runs_anything",
    "synonyms",
    "unknown_git_subcommand",
]

if TYPE_CHECKING:
    from sandbox.shell.analysis import analyse
    from sandbox.shell.classify import runs_anything
    from sandbox.shell.equivalents import COMBINED_FLAGS, PROGRAM_SYNONYMS, synonyms
    from sandbox.shell.indirect import unknown_git_subcommand
    from sandbox.shell.placing import TOP_OF_REPOSITORY
    from sandbox.shell.rows import flag_spellings
    from sandbox.shell.script import Command, Redirect, Script, Word
    from sandbox.shell.variables import is_harmless_variable
else:
    __getattr__ = lazy.exports(
        __name__,
        {
            "analysis": ("analyse",),
            "classify": ("runs_anything",),
            "placing": ("TOP_OF_REPOSITORY",),
            "rows": ("flag_spellings",),
            "script": ("Command", "Redirect", "Script", "Word"),
            "equivalents": ("COMBINED_FLAGS", "PROGRAM_SYNONYMS", "synonyms"),
            "indirect": ("unknown_git_subcommand",),
            "variables": ("is_harmless_variable",),
        },
    )
