"""Bash text -> simple commands -> effect. Pure: the answer depends on the arguments alone, and nothing is run."""

from sandbox.shell.analysis import analyse
from sandbox.shell.classify import runs_anything
from sandbox.shell.placing import TOP_OF_REPOSITORY
from sandbox.shell.rows import flag_spellings
from sandbox.shell.script import Command, Redirect, Script, Word
from sandbox.shell.synonyms import PROGRAM_SYNONYMS, synonyms
from sandbox.shell.variables import HARMLESS_VARIABLES, is_harmless_variable

__all__ = [
    "HARMLESS_VARIABLES",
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
]
