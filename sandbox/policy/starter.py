"""The file that `sandbox init` writes."""

from sandbox.policy.schema import VERSION
from sandbox.policy.survey import Survey
from sandbox.policy.writer import inline
from sandbox.text import visible

_TEMPLATE = """\
# This project's rules, added to the default policy. deny beats ask, and ask beats allow.
# Until you run `sandbox trust`, and again after every edit, this file can only tighten.
# Try a command with `sandbox check 'COMMAND'`, and the file with `sandbox policy test`.
version: {version}
extends: {extends}

# Runs with no prompt. Reading needs no rule, and nor do tests or scripts that change nothing.
allow:
  # - edit: docs/**
  # - edit: target/**   # a build's output is a change, so without a rule each build asks
  # - bash: git commit
{hosts}
# A person sees the call first. `with` gives that one command what no other gets.
ask:
  # - edit: migrations/**
{proposals}
# Refused. The model reads the reason, so tell it what to do instead.
deny:
  # - bash: git push --force
  #   reason: Open a pull request instead.
  #   examples: {{match: [git push origin main -f], no_match: [git push origin login-fix]}}
  # - read: secrets/**
  #   except: [secrets/README.md]
"""


def starter_text(survey: Survey, extends: str) -> str:
    lines = []
    for proposal in survey.proposals():
        lines.append(f"\n  # {visible(proposal.why, one_line=True)}")
        for rule in proposal.rules:
            lines += [f"  - bash: {inline(rule.bash)}", f"    with: {inline(rule.data()['with'])}"]
    hosts = "".join(f"  # - host: {host}\n" for host in survey.hosts() or ["packages.example.com"])
    proposals = "".join(line + "\n" for line in lines)
    return _TEMPLATE.format(version=VERSION, extends=inline(extends), hosts=hosts, proposals=proposals)
