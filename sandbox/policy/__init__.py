"""Schema, layers, matching and verdicts. Pure, but for loading."""

from typing import TYPE_CHECKING

from sandbox import lazy
from sandbox.pathnames import within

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

if TYPE_CHECKING:
    from sandbox.policy.layers import SHIPPED, grants_file, workspace_file
    from sandbox.policy.paths import escape_pattern
    from sandbox.policy.policy import Policy
    from sandbox.policy.reader import read_rules
    from sandbox.policy.scene import Intent, Scene, resolver
    from sandbox.policy.schema import Rule
    from sandbox.policy.settings import ExtraMount
    from sandbox.policy.source import PolicySource
    from sandbox.policy.writer import dump_rules
else:
    __getattr__ = lazy.exports(
        __name__,
        {
            "layers": ("SHIPPED", "grants_file", "workspace_file"),
            "paths": ("escape_pattern",),
            "policy": ("Policy",),
            "reader": ("read_rules",),
            "scene": ("Intent", "Scene", "resolver"),
            "schema": ("Rule",),
            "settings": ("ExtraMount",),
            "source": ("PolicySource",),
            "writer": ("dump_rules",),
        },
    )
