"""Schema, layers, matching and verdicts. Pure, but for loading."""

from sandbox.pathnames import within
from sandbox.policy.layers import SHIPPED, grants_file, workspace_file
from sandbox.policy.paths import escape_pattern
from sandbox.policy.policy import Policy
from sandbox.policy.reader import read_rules
from sandbox.policy.scene import Intent, Scene, resolver
from sandbox.policy.schema import Rule
from sandbox.policy.settings import ExtraMount
from sandbox.policy.source import PolicySource
from sandbox.policy.writer import dump_rules

__all__ = [
    "SHIPPED",
    "ExtraMount",
    "Intent",
    "Policy",
    "PolicySource",
    "Rule",
    "Scene",
    "dump_rules",
    "escape_pattern",
    "grants_file",
    "read_rules",
    "resolver",
    "within",
    "workspace_file",
]
