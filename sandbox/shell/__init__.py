"""Bash text -> simple commands -> effect. Pure: nothing here reads a file or starts a process."""

from sandbox.shell.script import Command, Redirect, Script, Word
from sandbox.shell.variables import HARMLESS_VARIABLES, is_harmless_variable

__all__ = ["HARMLESS_VARIABLES", "Command", "Redirect", "Script", "Word", "is_harmless_variable"]
