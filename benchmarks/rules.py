"""What the number of rules costs a verdict, and what the path rules cost each file of a large tree."""

import json
import os

from benchmarks.harness import at_most, each
from sandbox.model import Effect
from sandbox.policy import Intent, PolicyContext, PolicySource
from sandbox.workspace.policy_context import resolver

RULES = [
    ("allow", "bash", "tool{n} build"),
    ("allow", "bash", "npm run task{n}"),
    ("ask", "bash", "git push remote{n}"),
    ("deny", "bash", "git log --option{n}"),
    ("deny", "bash", "make target{n}*"),
    ("deny", "read", "src/private{n}/**"),
    ("deny", "read", "*.kind{n}"),
    ("ask", "edit", "src/**/generated{n}_*"),
    ("allow", "edit", "docs/part{n}/**"),
    ("allow", "host", "*.service{n}.example.com"),
]
COMMANDS = [
    "echo hello{n}",
    "git log --oneline -{n} -- src/main.py | head",
    "npm run task1 -- --shard {n}",
    "cd src && grep -rn word{n} lib/a.py tests | wc -l",
    "make -j{n} all",
    "sed -i s/a/b{n}/ src/app/main.py",
    "git push origin topic{n}",
    "curl https://example.com/{n}",
]


def document(count):
    sections = {}
    for n in range(count):
        section, kind, pattern = RULES[n % len(RULES)]
        sections.setdefault(section, []).append({kind: pattern.format(n=n)})
    return json.dumps(sections)


async def run(bench):
    workspace = str(bench.workspace())
    scene = PolicyContext(workspace, workspace, os.path.expanduser("~"), True, resolver(workspace), lambda path: False)
    few, many = ({f"{n:,} rules": PolicySource(workspace, bench.policy(document(n))).current()} for n in (10, 1000))
    paths = [f"{workspace}/src/package{n // 1000}/module{n // 20}/file{n}.py" for n in range(100_000)]

    def judge(policy, n):
        policy.judge(Intent("bash", Effect.UNKNOWN, COMMANDS[n % len(COMMANDS)].format(n=n)), scene)

    def scan(policy, _):
        for path in paths:
            policy.hidden(path, scene)
            policy.protected(path)

    title, target = "A verdict, each command seen once", at_most(2, "10 rules")
    await bench.compare(title, each(few, judge), each(many, judge), target, rounds=500, burst=len(COMMANDS))
    await bench.compare("Hidden and protected, 100,000 files", each(few, scan), each(many, scan), rounds=1, warm=0)
