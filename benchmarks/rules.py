"""What the number of rules costs a verdict, and what the path rules cost each file of a large tree.

python benchmarks/rules.py
"""

import json
import os
import statistics
import tempfile
import time

from sandbox.model import Effect
from sandbox.policy import Intent, PolicySource, Scene, resolver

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
CALLS = 4000
FILES = 100_000


def load(workspace, count):
    document = {}
    for n in range(count):
        section, kind, pattern = RULES[n % len(RULES)]
        document.setdefault(section, []).append({kind: pattern.format(n=n)})
    path = os.path.join(workspace, f"{count}.yaml")
    with open(path, "w") as file:
        json.dump(document, file)
    return PolicySource(workspace, path).current()


def seconds(job, *arguments):
    start = time.perf_counter()
    job(*arguments)
    return time.perf_counter() - start


def scan(policy, scene, paths):
    for path in paths:
        policy.hidden(path, scene)
        policy.protected(path)


def main(workspace):
    scene = Scene(workspace, workspace, os.path.expanduser("~"), True, resolver(workspace), lambda path: False)
    policies = {count: load(workspace, count) for count in (10, 1000)}
    times = {count: [] for count in policies}
    for n in range(CALLS):
        for count, policy in policies.items():
            command = COMMANDS[n % len(COMMANDS)].format(n=n * 10_000 + count)
            times[count].append(seconds(policy.judge, Intent("bash", Effect.UNKNOWN, command), scene))
    few, many = (statistics.median(times[count]) for count in policies)
    print(f"verdict, each command seen once: {few * 1e6:.0f} us with 10 rules, {many * 1e6:.0f} us with 1,000")
    print(f"ratio: {many / few:.2f} (target: at most 2)")
    paths = [f"{workspace}/src/package{n // 1000}/module{n // 20}/file{n}.py" for n in range(FILES)]
    for count, policy in policies.items():
        print(f"hidden and protected for {FILES:,} files, {count:,} rules: {seconds(scan, policy, scene, paths):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for variable in ("XDG_STATE_HOME", "XDG_CONFIG_HOME"):
            os.environ[variable] = os.path.join(folder, variable)
        os.mkdir(os.path.join(folder, "project"))
        main(os.path.realpath(os.path.join(folder, "project")))
