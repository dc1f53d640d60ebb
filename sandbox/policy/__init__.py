"""Decides whether a call is allowed, previewed, asked about or denied. It runs nothing, and reads only policy files.

Loading, in the order of the steps:

    schema.py           what a policy file may say
    policy_file.py      reads one file, and reports mistakes with their lines
    layers.py           finds the files that make up a policy, and decides which of them are trusted
    merging.py          adds the layers up to one list of rules and one set of settings
    policy.py           `Policy`, the result, which the other packages ask
    source.py           `PolicySource`, which loads it again when a file changes

Judging:

    context.py          what a verdict is given: the call's `Intent`, and facts about the workspace
    rulebook.py         the rules by kind, and how the parts of a verdict combine
    judge_paths.py      verdicts for file tools and for a preview's changes, with path_patterns.py and path_rules.py
    judge_bash.py       verdicts for bash, with command_match.py, command_rules.py and command_paths.py
    asked_access.py     the hidden files, folders and ports that a command asks for by name

Deny beats ask, and ask beats allow. Where no rule matches, `defaults` decides.
"""

from sandbox.fs.paths import within
from sandbox.policy.context import Directive, Intent, PolicyContext, read_directive
from sandbox.policy.layers import SHIPPED, grants_file, workspace_file
from sandbox.policy.merging import ExtraMount
from sandbox.policy.path_patterns import escape_pattern
from sandbox.policy.policy import Policy
from sandbox.policy.policy_file import dump_rules, read_rules
from sandbox.policy.schema import Rule
from sandbox.policy.source import PolicySource

__all__ = [
    "SHIPPED",
    "Directive",
    "ExtraMount",
    "Intent",
    "Policy",
    "PolicyContext",
    "PolicySource",
    "Rule",
    "dump_rules",
    "escape_pattern",
    "grants_file",
    "read_directive",
    "read_rules",
    "within",
    "workspace_file",
]
