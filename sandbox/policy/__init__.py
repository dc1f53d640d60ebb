"""Schema, layers, matching and verdicts. Pure, but for loading."""

from sandbox.fs.paths import within
from sandbox.policy.context import Directive, Intent, PolicyContext, read_directive, resolver
from sandbox.policy.layers import SHIPPED, grants_file, workspace_file
from sandbox.policy.merging import ExtraMount
from sandbox.policy.path_patterns import escape_pattern
from sandbox.policy.policy_file import dump_rules, read_rules
from sandbox.policy.schema import Rule
from sandbox.policy.source import Policy, PolicySource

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
    "resolver",
    "within",
    "workspace_file",
]
