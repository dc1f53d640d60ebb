"""Schema, layers, matching and verdicts. Pure, but for loading."""

from sandbox.fs.paths import within
from sandbox.policy.context import Directive, Intent, PolicyContext, read_directive, resolver
from sandbox.policy.layers import SHIPPED, grants_file, workspace_file
from sandbox.policy.path_patterns import escape_pattern
from sandbox.policy.policy import Policy
from sandbox.policy.reader import read_rules
from sandbox.policy.schema import Rule
from sandbox.policy.settings import ExtraMount
from sandbox.policy.source import PolicySource
from sandbox.policy.writer import dump_rules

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
