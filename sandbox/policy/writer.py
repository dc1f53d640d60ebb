"""Policies as YAML text."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import partial

import yaml

from sandbox.policy.schema import VERSION, Rule

_PLAIN = re.compile(r"(?!(?i:true|false|yes|no|on|off|null)$)(?:[A-Za-z]|\.[a-hj-mo-z]|~/)[\w ./*-]*(?<! )", re.ASCII)


class _Dumper(yaml.SafeDumper):
    """Spells out line breaks and whatever a terminal would act on."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if data.isprintable() else '"')

    def represent_none(self, data: None) -> yaml.ScalarNode:
        """To the reader, `null` is a word like any other."""
        return self.represent_scalar("tag:yaml.org,2002:null", "")


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(type(None), _Dumper.represent_none)
_dump = partial(yaml.dump, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 30)


def dump(data: object) -> str:
    return str(_dump(data))


def inline(value: object) -> str:
    """A value as YAML on one line. Ordinary text skips the dumper, as every new audit log stores the merged policy."""
    if isinstance(value, str) and value.isprintable():
        return value if _PLAIN.fullmatch(value) else "'" + value.replace("'", "''") + "'"
    if isinstance(value, list):
        return f"[{', '.join(map(inline, value))}]"
    return str(_dump([value], default_flow_style=True)).strip()[1:-1]


def dump_rules(rules: Iterable[Rule]) -> str:
    """A whole policy file that allows these rules."""
    return dump({"version": VERSION, "allow": [rule.data() for rule in rules]})
